"""What a stalled export costs the others, and what many waiting calls cost the server."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from functools import partial

from . import exports, report, servers
from .load import TRANSPORT_NAMES, Load, Settings, rates
from .servers import Server
from .system import AS_USER, WORK, Process, run, user_directory

Stall = Callable[[], contextlib.AbstractContextManager[None]]

TRANSPORTS = ("tcp", "roce", "iwarp")
DISK = WORK / "disk"
BUCKET_LATENCY_MS = 50


def measure(settings: Settings) -> None:
    exports.settle(exports.large_file())
    latency(settings)
    memory(settings)
    admission()
    bucket(settings)


def latency(settings: Settings) -> None:
    title = "A cached GETATTR each millisecond, while another export is stalled"
    report.table(title, "The other export", "Transport", "p99, ms", "Worst, ms")
    # So many of each that they meet on every event loop.
    count = 2 * int(run("nproc"))
    probe = Load("getattr", 1, settings.rounds * settings.seconds, "export/file")
    cases = {
        "frozen ext4, with writers": (frozen_disk, Load("write-4k", 2, 600, "disk/file")),
        "hung FUSE, with readers": (hung_disk, Load("read-4k", 32, 600, "disk/file")),
        "FUSE at 100 ms a call, with writers": (slow_disk, Load("write-4k", 4, 600, "disk/file")),
    }
    for name, (disk, load) in cases.items():
        for transport in TRANSPORTS:
            with (
                disk() as stall,
                servers.flitfs_with_exports(exports.EXPORT, DISK) as server,
                clients(load, server, transport, count),
                stall(),
            ):
                sample = probe.bench(server, transport, "--clients", count, "--pause", 0.001)
            p99, worst = (sample.figures[figure] / 1000 for figure in ("p99_us", "max_us"))
            report.row(name, TRANSPORT_NAMES[transport], f"{p99:.2f}", f"{worst:.0f}")


def memory(settings: Settings) -> None:
    report.table("Writers of 1 MiB to FUSE at 100 ms a call", "Writers", "Peak RSS, MiB")
    for transport, count, depth in (("tcp", 100, 32), ("roce", 1000, 4)):
        load = Load("write-1m", depth, 600, "disk/file")
        with (
            slow_disk(),
            servers.flitfs_with_exports(DISK) as server,
            clients(load, server, transport, count),
        ):
            time.sleep(2 * settings.rounds * settings.seconds)
            peak = server.process.memory_mib("VmHWM")
        writers = f"{count:,} over {TRANSPORT_NAMES[transport]}, {depth} calls in flight each"
        report.row(writers, f"{peak:.0f}")


def admission() -> None:
    report.table("Letting in 1,000 clients on loopback", "Transport", "Server CPU, s")
    for transport in TRANSPORTS:
        with servers.flitfs() as server:
            before = server.process.cpu_seconds()
            with clients(Load("getattr", 1, 600), server, transport, 1000, "--pause", 600):
                seconds = server.process.cpu_seconds() - before
        report.row(TRANSPORT_NAMES[transport], f"{seconds:.2f}")


def bucket(settings: Settings) -> None:
    title = f"The bucket example, at {BUCKET_LATENCY_MS} ms a request, from 16 connections"
    report.table(title, "Workload", "Transport", "Calls in flight each", "Calls/s")
    with servers.bucket(BUCKET_LATENCY_MS) as server:
        # A READ takes two requests to the bucket, and RDMA has 64 credits.
        for workload, transport, depth in (
            ("getattr", "tcp", 64),
            ("getattr", "roce", 64),
            ("getattr", "iwarp", 64),
            ("read-4k", "tcp", 128),
        ):
            load = Load(workload, depth, 2 * settings.seconds, "data/zeros")
            bench = partial(load.bench, server, transport, "--clients", 16, "--warm-up", 1)
            runs = rates(settings.alternate({transport: bench})[transport])
            report.row(workload, TRANSPORT_NAMES[transport], depth, report.spread(runs))


@contextlib.contextmanager
def clients(
    load: Load, server: Server, transport: str, count: int, *more: object
) -> Iterator[None]:
    """Keeps `load` going, from when all its clients have connected."""
    command = [*load.command(server, transport), "-v", "--clients", count, *more]
    with Process(command, WORK / "clients.log") as process:
        process.wait_until(lambda: "measuring" in process.log.read_text())
        yield
        process.ensure_running()


@contextlib.contextmanager
def frozen_disk() -> Iterator[Stall]:
    @contextlib.contextmanager
    def freeze() -> Iterator[None]:
        run("fsfreeze", "--freeze", DISK)
        try:
            yield
        finally:
            run("fsfreeze", "--unfreeze", DISK)

    image = WORK / "disk.img"
    run("mkfs.ext4", "-qF", image, "64M")
    run("mount", "--mkdir", "-o", "loop", image, DISK)
    try:
        run(*AS_USER, "truncate", "--size=16M", user_directory(DISK) / "file")
        yield freeze
    finally:
        run("umount", "--lazy", DISK)


@contextlib.contextmanager
def hung_disk() -> Iterator[Stall]:
    @contextlib.contextmanager
    def hang() -> Iterator[None]:
        daemon.child.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            daemon.child.send_signal(signal.SIGCONT)

    with servers.slow_disk(DISK) as daemon:
        yield hang


@contextlib.contextmanager
def slow_disk() -> Iterator[Stall]:
    with servers.slow_disk(DISK):
        yield contextlib.nullcontext
