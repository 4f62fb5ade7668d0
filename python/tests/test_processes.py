"""Threads, signals, forks and exits."""

import hashlib
import io
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from conftest import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def remembered_clients(server):
    """How many NFSv4 clients the server would wait for after a restart."""
    return len(list((server.home / "state").glob("clients-*/" + "?" * 32)))


def connection_threads():
    names = []
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # The thread may have ended meanwhile.
            names.append((thread / "comm").read_text())
    return names.count("flitfs-conn\n")


def test_several_connections_have_threads_of_their_own_in_each_process(server):
    fs = server.fs(transport="tcp", connections=3)
    url, data = server.file("file", (8 << 20) + 1)

    def read():
        assert fs.cat(url) == data
        wait_until(lambda: connection_threads() == 3)

    read()
    child = multiprocessing.get_context("fork").Process(target=read)
    child.start()
    child.join()
    assert child.exitcode == 0
    read()


def read_twice(fs, url, file, barrier, digests):
    for _ in range(2):
        file.seek(0)
        digests.put([hashlib.sha256(data).digest() for data in [fs.cat(url), file.read()]])
        barrier.wait(120)
        barrier.wait(120)


@pytest.mark.parametrize(
    "method, transport", [("fork", "roce"), ("fork", "tcp"), ("spawn", "iwarp")]
)
def test_workers_read_after_their_parent_through_a_restart(server, method, transport):
    fs, context = server.fs(transport=transport), multiprocessing.get_context(method)
    url, data = server.file("file", (2 << 20) + 1)
    file = fs.open(url)
    assert (fs.cat(url), file.read(10)) == (data, data[:10])

    barrier, digests = context.Barrier(9), context.SimpleQueue()
    arguments = fs, url, file, barrier, digests
    workers = [context.Process(target=read_twice, args=arguments, daemon=True) for _ in range(8)]
    for worker in workers:
        worker.start()
    for between in [server.restart, lambda: None]:
        barrier.wait(120)
        assert [digests.get() for _ in workers] == [[hashlib.sha256(data).digest()] * 2] * 8
        between()
        barrier.wait(120)
    for worker in workers:
        worker.join()
        assert worker.exitcode == 0
    assert file.read() == data[10:]
    file.close()


def run(server, script):
    prelude = f"""
import fsspec, multiprocessing, os, sys
fs, url = fsspec.filesystem("nfs", **{server.options(transport="tcp")}), "{server.url}"
"""
    command = [sys.executable, "-X", "dev", "-W", "ignore", "-c", prelude + script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_child_that_exits_leaves_its_parent_s_session_and_files_alone(server):
    run(
        server,
        f"""
file = fs.open(url + "/file", "wb")
file.write(b"parent")
def state():
    with open("/proc/net/tcp") as table:
        rows = [row.split() for row in table]
    return [row[1] for row in rows if row[2:4] == ["0100007F:{server.ports["tcp_port"]:04X}", "01"]]
before = state()
if os.fork() == 0:
    fs.pipe(url + "/child", b"child")
    sys.exit()
assert os.wait()[1] == 0
assert fs.cat(url + "/file") == b""
file.close()
assert before and state() == before
""",
    )
    assert [(server.root / name).read_bytes() for name in ["file", "child"]] == [
        b"parent",
        b"child",
    ]


def test_processes_flush_their_files_and_say_goodbye(server):
    run(
        server,
        """
worker = multiprocessing.get_context("fork").Process(target=fs.pipe, args=(url + "/a", b"a"))
worker.start()
worker.join()
file = fs.open(url + "/unclosed", "w")
file.write("text")
""",
    )
    assert (server.root / "unclosed").read_text() == "text"
    assert remembered_clients(server) == 0


def test_a_child_cannot_write_its_parent_s_file_or_read_a_replaced_one(server, fs):
    url, _ = server.file("old", 1)
    with fs.open(f"{server.url}/file", "wb") as written, fs.open(url) as replaced:
        server.file("new", 2)
        (server.root / "new").replace(server.root / "old")

        def child():
            with pytest.raises(io.UnsupportedOperation, match="fork"):
                written.write(b"x")
            with pytest.raises(OSError, match="Stale"):
                replaced.read()

        worker = multiprocessing.get_context("fork").Process(target=child)
        worker.start()
        worker.join()
        assert worker.exitcode == 0


def test_forks_beside_busy_threads(server, fs):
    url, data = server.file("file", 100_000)
    stop = threading.Event()

    def read():
        assert fs.cat(url) == data

    def keep_reading():
        while not stop.is_set():
            read()

    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(keep_reading) for _ in range(3)]
        try:
            for _ in range(20):
                worker = multiprocessing.get_context("fork").Process(target=read, daemon=True)
                worker.start()
                worker.join(120)
                assert worker.exitcode == 0
        finally:
            stop.set()
    for reader in readers:
        reader.result()


@pytest.mark.parametrize("job", ["connect", "exists", "cat", "read", "get", "close"])
def test_ctrl_c_ends_a_wait_and_other_threads_run_meanwhile(server, tmp_path, job):
    fs = server.fs(transport="tcp", timeout=600)
    url, data = server.file("file", 3 << 20)
    with fs.open(url) as file, fs.open(f"{server.url}/new", "wb") as written:
        written.write(b"data")
        attempt = {
            "connect": lambda: server.fs(transport="tcp", timeout=601).ls(url),
            "exists": lambda: fs.exists(url),
            "cat": lambda: fs.cat([url]),
            "read": lambda: file.readinto(bytearray(len(data))),
            "get": lambda: fs.get(url, str(tmp_path)),
            "close": written.close,
        }[job]
        # The timer's thread can send the signal only if the wait has released the GIL.
        with server.frozen(), pytest.raises(KeyboardInterrupt):
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            attempt()
        assert file.read() == data
