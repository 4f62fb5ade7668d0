"""Appends from several writers, and appends that fail."""

import errno
import multiprocessing
import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from conftest import unprivileged
from flitfs import _appends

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


def before_next(method, file, action):
    """Calls `action` in the middle of the next append, before its write or its commit."""

    def once(*args):
        getattr(spy, method).side_effect = None
        opened.drain()
        action()
        return mock.DEFAULT

    opened = file.raw.file
    spy = file.raw._appender._file = mock.Mock(wraps=opened, stat=opened.stat)
    getattr(spy, method).side_effect = once


def append_line(server, line):
    with server.fs(transport="tcp").open(f"{server.url}/log", "ab") as file:
        file.write(line)


@pytest.mark.parametrize(
    ("method", "expected"), [("write", b"second\nfirst\n"), ("commit", b"first\nsecond\n")]
)
def test_an_interrupted_append_arrives_once_and_overwrites_no_other(
    server, each_fs, method, expected
):
    with each_fs.open(f"{server.url}/log", "ab") as file:
        before_next(method, file, mock.Mock(side_effect=KeyboardInterrupt))
        file.write(b"first\n")
        with pytest.raises(KeyboardInterrupt):
            file.flush()
        append_line(server, b"second\n")
    assert (server.root / "log").read_bytes() == expected


def test_a_signal_handler_may_append_in_the_middle_of_an_append(server, fs):
    with fs.open(f"{server.url}/log", "ab") as file:
        before_next("write", file, lambda: append_line(server, b"handler\n"))
        file.write(b"main\n")
    assert (server.root / "log").read_bytes() == b"main\nhandler\n"


def test_appending_needs_no_temporary_directory(server, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/nonexistent")
    append_line(server, b"line\n")
    assert (server.root / "log").read_bytes() == b"line\n"


def test_a_stopped_holder_of_the_lock_is_named_to_any_user_and_nothing_is_lost(server, fs):
    def stop_while_appending():
        with fs.open(f"{server.url}/log", "ab") as file:
            before_next("write", file, lambda: signal.raise_signal(signal.SIGSTOP))
            file.write(b"first\n")

    holder = multiprocessing.get_context("fork").Process(target=stop_while_appending)
    with fs.open(f"{server.url}/log", "ab") as file:
        holder.start()
        try:
            os.waitid(os.P_PID, holder.pid, os.WSTOPPED)
            file.write(b"second\n")
            impatient = mock.patch.object(file.raw._appender, "_wait_seconds", 0.5)
            with impatient, unprivileged(), pytest.raises(TimeoutError, match=str(holder.pid)):
                file.flush()
        finally:
            os.kill(holder.pid, signal.SIGCONT)
    holder.join()
    assert (server.root / "log").read_bytes() == b"first\nsecond\n"


def test_a_child_that_is_forked_during_an_append_does_not_keep_the_lock(server, fs):
    def linger():
        started.set()
        signal.pause()

    context = multiprocessing.get_context("fork")
    started, child = context.Event(), context.Process(target=linger)
    try:
        with fs.open(f"{server.url}/log", "ab") as file:
            before_next("write", file, child.start)
            file.write(b"line\n")
        assert started.wait(120)
        with _appends._locked((server.root / "log").stat().st_ino, wait_seconds=0):
            assert child.is_alive()
    finally:
        child.kill()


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
