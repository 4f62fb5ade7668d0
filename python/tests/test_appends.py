"""Appends from several writers, and appends that fail."""

import errno
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def test_appends_of_two_files_take_turns(server, each_fs):
    url = f"{server.url}/log"
    with each_fs.open(url, "ab") as first, each_fs.open(url, "ab") as second:
        for file, letter in zip([first, second] * 2, "ABCD", strict=True):
            file.write(letter.encode())
            file.flush()
    assert (server.root / "log").read_bytes() == b"ABCD"


def test_threads_and_processes_that_append_to_one_file_lose_no_line(server):
    def append(writer):
        fs = server.fs(transport="tcp", nfs_version=["3", "4.2"][writer % 2])
        with fs.open(f"{server.url}/log", "ab") as file:
            barrier.wait(120)
            for line in lines[writer::6]:
                file.write(line)
                file.flush()

    lines, context = (
        [b"%d\n" % number for number in range(180)],
        multiprocessing.get_context("fork"),
    )
    barrier = context.Barrier(6)
    workers = [context.Process(target=append, args=[writer], daemon=True) for writer in range(3)]
    for worker in workers:
        worker.start()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(append, range(3, 6)))
    for worker in workers:
        worker.join()
    assert sorted((server.root / "log").read_bytes().splitlines(True)) == sorted(lines)


def test_an_append_that_ctrl_c_interrupts_arrives_once(server, fs):
    def interrupted_commit():
        opened.drain()
        spy.commit.side_effect = None
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), fs.open(f"{server.url}/log", "ab") as file:
        opened = file.raw.file
        spy = file.raw._appender._file = mock.Mock(wraps=opened, stat=opened.stat)
        spy.commit.side_effect = interrupted_commit
        file.write(b"line\n")
        file.flush()
    assert (server.root / "log").read_bytes() == b"line\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a small file system")
def test_an_append_that_met_a_full_disk_overwrites_no_later_one(server, fs):
    server.restart_on_small_disk()
    url, filler = f"{server.url}/log", f"{server.url}/filler"
    fs.pipe(filler, bytes(server.small_disk_bytes))
    with fs.open(url, "ab") as first:
        first.write(b"first\n")
        with pytest.raises(OSError) as caught:
            first.flush()
        assert caught.value.errno == errno.ENOSPC
        fs.touch(filler)
        with fs.open(url, "ab") as second:
            second.write(b"second\n")
    assert fs.cat(url) == b"second\nfirst\n"
