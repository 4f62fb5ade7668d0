"""Servers for the tests, each on ports of its own. `FLITFS` names the command."""

import gc
import json
import os
import random
import signal
import subprocess
import time
from contextlib import contextmanager

import flitfs
import fsspec
import pytest

NOBODY = 65534
#: The options that make a file system act as the user of `unprivileged`.
UNPRIVILEGED = {"uid": NOBODY, "gid": NOBODY} if os.geteuid() == 0 else {}

# A shell starts a background job with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def unprivileged():
    """Modes mean nothing to root, so root acts as nobody. Connect before this."""
    if os.geteuid() != 0:
        yield
        return
    groups = os.getgroups()
    os.setgroups([])
    os.setegid(NOBODY)
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)
        os.setgroups(groups)


def noise(size):
    return random.Random(size).randbytes(size)


class Server:
    transports = "tcp,roce,iwarp"
    address = "127.0.0.1"
    #: A command that runs the server's.
    wrapper = ()
    small_disk_bytes = 64 << 10

    def __init__(self, home):
        self.home, self.root = home, home / "export"
        self.root.mkdir(parents=True)
        self.ports = {"tcp_port": 0, "rdma_port": 0, "udp_port": 0}
        self.start()
        self.host = f"127.0.0.1:{self.ports['tcp_port']}"
        self.url = f"nfs://{self.host}"

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        gc.collect()  # Tracebacks keep connections in use.
        flitfs.disconnect()
        self.kill()

    def start(self, *what):
        """Starts on the ports that it had before. By default it serves `root`, writable."""
        ready = self.home / "ready"
        ready.unlink(missing_ok=True)
        command = [
            *self.wrapper,
            os.environ["FLITFS"],
            "serve",
            *(what or [self.root, "--rw", "--no-root-squash"]),
        ]
        command += ["--listen", self.address, "--transport", self.transports]
        command += ["--state-dir", self.home / "state", "--ready-file", ready]
        for option, port in zip(
            ["port", "rdma-port", "udp-port"], self.ports.values(), strict=True
        ):
            command.append(f"--{option}={port}")
        self.process = subprocess.Popen(command)
        wait_until(lambda: ready.exists() or self.process.poll() is not None)
        self.ports = json.loads(ready.read_text())

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self, *what):
        self.kill()
        self.start(*what)

    def restart_on_small_disk(self):
        """Only the server sees that disk, in place of `root`."""
        mount = f'mount -t tmpfs -o size={self.small_disk_bytes} tmpfs "$0" && exec "$@"'
        self.wrapper = ["unshare", "--mount", "sh", "-c", mount, self.root]
        self.restart()

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def options(self, **options):
        return {name: self.ports[name] for name in ["rdma_port", "udp_port"]} | options

    def fs(self, **options):
        return fsspec.filesystem("nfs", **self.options(**options))

    def file(self, name, size):
        """Makes a file behind the server's back. Returns its URL and contents."""
        data = noise(size)
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(data)
        return f"{self.url}/{name}", data


@pytest.fixture
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as server:
        yield server


def pytest_collection_finish():
    gc.freeze()  # Or each collection would go through all of pandas.


@pytest.fixture
def fs(server):
    return server.fs(transport="tcp")


@pytest.fixture(params=["tcp-3", "tcp-4.2", "roce-4.1", "iwarp-4.2"])
def each_fs(server, request):
    transport, version = request.param.split("-")
    fs = server.fs(transport=transport, nfs_version=version)
    assert fs.connection(server.url) == {"transport": transport, "nfs_version": version}
    return fs
