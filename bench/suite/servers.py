"""The servers, as a client finds them."""

import contextlib
import os
import re
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .exports import EXPORT
from .system import AS_USER, PROJECT, WORK, Command, Process, user_directory


@dataclass(frozen=True)
class Server:
    process: Process
    address: str
    port: int
    mount_port: int
    export: str
    # What a flitfs client needs besides the URL.
    options: Command = ()
    # The flitfs binary whose client is used against it.
    client: str = "flitfs"
    opa_port: int = 4793

    def url(self, name: str) -> str:
        return f"nfs://{self.address}:{self.port}{self.export.rstrip('/')}/{name}"


@contextlib.contextmanager
def flitfs(
    export: Path = EXPORT,
    *,
    prefix: Command = AS_USER,
    address: str = "",
    port_offset: int = 0,
    program: str = "flitfs",
) -> Iterator[Server]:
    """A server with default settings, apart from `--rw` and Omni-Path."""
    name = f"{export.name}-{port_offset}"
    ready = WORK / f"{name}.ready"
    port, opa_port = 2049 + port_offset, 4793 + port_offset
    ports = ["--rdma-port", 20049 + port_offset, "--udp-port", 4791 + port_offset]
    command = [*prefix, program, "serve", user_directory(export), "--rw", "--port", port, *ports]
    command += ["--transport", "tcp,roce,iwarp,opa", "--opa-port", opa_port]
    command += ["--ready-file", ready, "--state-dir", WORK / f"{name}.state"]
    if address:
        command += ["--listen", address, "--allow", f"{address}/32,{address[:-1]}0/24"]
    elif not prefix:
        # A root server acts as its caller, so that is the owner of the files.
        command += ["--allow", "127.0.0.1"]
    with Process(command, WORK / f"{name}.log") as process:
        process.wait_until(ready.exists)
        yield Server(process, address or "127.0.0.1", port, port, "/", ports, program, opa_port)


@contextlib.contextmanager
def flitfs_with_key(key: str) -> Iterator[Server]:
    """A server that admits only `key`, over TLS."""
    ready, port = WORK / "keyed.ready", 2050
    command = [*AS_USER, "flitfs", "serve", EXPORT, "--rw", "--port", port, "--allow-key", key]
    command += ["--ready-file", ready, "--state-dir", WORK / "keyed.state"]
    with Process(command, WORK / "keyed.log") as process:
        process.wait_until(ready.exists)
        yield Server(process, "127.0.0.1", port, port, "/")


@contextlib.contextmanager
def flitfs_with_exports(*exports: Path) -> Iterator[Server]:
    """A root server of an exports file. The names in its URLs start at `WORK`."""
    file, ready = WORK / "exports", WORK / "exports.ready"
    file.write_text("".join(f"{path} 127.0.0.1(rw,insecure)\n" for path in exports))
    command = ["flitfs", "serve", "--exports", file, "--no-rpcbind", "--ready-file", ready]
    with Process(
        [*command, "--state-dir", WORK / "exports.state"], WORK / "exports.log"
    ) as process:
        process.wait_until(ready.exists)
        yield Server(process, "127.0.0.1", 2049, 2049, str(WORK))


@contextlib.contextmanager
def slow_disk(path: Path) -> Iterator[Process]:
    """The daemon of a FUSE file system at `path` that takes 100 ms a call."""
    command = ["slow-disk", "-f", "-oallow_other", user_directory(path)]
    with Process(command, WORK / "slow.log") as daemon:
        daemon.wait_until((path / "file").exists)
        yield daemon


@contextlib.contextmanager
def bucket(latency_ms: int) -> Iterator[Server]:
    """The example that serves a bucket."""
    with Process([*AS_USER, "bucket", latency_ms], WORK / "bucket.log") as process:
        process.wait_until(lambda: "Press Enter" in process.log.read_text())
        port, rdma_port, udp_port = re.findall(r"\d+", process.log.read_text())[-3:]
        ports = ["--rdma-port", rdma_port, "--udp-port", udp_port]
        yield Server(process, "127.0.0.1", int(port), int(port), "/", ports)


@contextlib.contextmanager
def ganesha() -> Iterator[Server]:
    template = (PROJECT / "bench/ganesha.conf").read_text()
    config = WORK / "ganesha.conf"
    cores = len(os.sched_getaffinity(0))
    config.write_text(re.sub(r"(?<=RPC_Ioq_ThrdMax = )\d+", str(cores), template))
    log = WORK / "ganesha.log"
    command = ["ganesha.nfsd", "-F", "-f", config, "-L", "STDERR", "-N", "EVENT"]
    with Process([*command, "-p", "/run/ganesha.pid"], log) as process:
        process.wait_until(lambda: is_listening(12049) and is_listening(12048))
        yield Server(process, "127.0.0.1", 12049, 12048, str(EXPORT))


@contextlib.contextmanager
def rsync(export: Path) -> Iterator[str]:
    """An rsync daemon that runs as the same user as flitfs. Yields the URL of its module."""
    config = WORK / "rsyncd.conf"
    config.write_text(
        f"use chroot = no\nreverse lookup = no\n[export]\npath = {export}\nread only = no\n"
    )
    command = [*AS_USER, "rsync", "--daemon", "--no-detach", "--config", config]
    with Process([*command, "--address=127.0.0.1", "--port=10873"], WORK / "rsyncd.log") as process:
        process.wait_until(lambda: is_listening(10873))
        yield "rsync://127.0.0.1:10873/export"


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
