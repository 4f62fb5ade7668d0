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

    def url(self, name: str) -> str:
        return f"nfs://{self.address}:{self.port}{self.export.rstrip('/')}/{name}"


@contextlib.contextmanager
def flitfs(
    export: Path = EXPORT, *, prefix: Command = AS_USER, address: str = "", port_offset: int = 0
) -> Iterator[Server]:
    """A server with default settings, apart from `--rw` and Omni-Path."""
    name = f"{export.name}-{port_offset}"
    ready = WORK / f"{name}.ready"
    port = 2049 + port_offset
    ports = ["--rdma-port", 20049 + port_offset, "--udp-port", 4791 + port_offset]
    command = [*prefix, "flitfs", "serve", user_directory(export), "--rw", "--port", port, *ports]
    command += ["--transport", "tcp,roce,iwarp,opa", "--opa-port", 4793 + port_offset]
    command += ["--ready-file", ready, "--state-dir", WORK / f"{name}.state"]
    if address:
        command += ["--listen", address, "--allow", f"{address}/32,{address[:-1]}0/24"]
    elif not prefix:
        # A root server acts as its caller, so that is the owner of the files.
        command += ["--allow", "127.0.0.1"]
    with Process(command, WORK / f"{name}.log") as process:
        process.wait_until(ready.exists)
        yield Server(process, address or "127.0.0.1", port, port, "/", ports)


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


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
