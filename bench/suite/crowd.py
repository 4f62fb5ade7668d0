"""Many clients at once: busy, idle, or waiting for a slow disk."""

import time
from functools import partial

from . import exports, report, servers
from .load import TRANSPORT_NAMES, Load, Settings, median_of, rates
from .system import WORK, Process, run

TRANSPORTS = ("tcp", "roce", "iwarp")
IDLE_CLIENTS = 1000
IDLE_SECONDS = 20


def measure(settings: Settings) -> None:
    exports.settle(exports.large_file())
    busy(settings)
    idle()
    slow(settings)


def busy(settings: Settings) -> None:
    columns = ("16 clients", "256 clients", "Times 16", "Slowest of 256, times the mean")
    report.table("Many clients, 4 calls in flight each", "Workload", "Transport", *columns)
    with servers.flitfs() as server:
        for workload in ("read-1m", "read-4k"):
            load = Load(workload, 4, 2 * settings.seconds)
            for transport in TRANSPORTS:
                bench = partial(load.bench, server, transport, "--warm-up", 1, "--clients")
                samples = settings.alternate({count: partial(bench, count) for count in (16, 256)})
                few, many = rates(samples[16]), rates(samples[256])
                report.row(
                    f"{workload}, {load.unit}",
                    TRANSPORT_NAMES[transport],
                    report.spread(few),
                    report.spread(many),
                    report.times(many, few),
                    f"{median_of(samples[256], 'slowest_share'):.2f}",
                )


def idle() -> None:
    title = f"{IDLE_CLIENTS:,} idle connections, over {IDLE_SECONDS} s"
    report.table(title, "Transport", "Server CPU, % of a core", "Server RSS, MiB")
    for transport in TRANSPORTS:
        with servers.flitfs() as server:
            command = [*Load("read-4k", 1, 600).command(server, transport), "-v"]
            command += ["--clients", IDLE_CLIENTS, "--pause", 600]
            with Process(command, WORK / "idle.log") as clients:
                clients.wait_until(lambda: "measuring" in clients.log.read_text())
                time.sleep(1)
                before = server.process.cpu_seconds()
                time.sleep(IDLE_SECONDS)
                percent = (server.process.cpu_seconds() - before) / IDLE_SECONDS * 100
                memory = server.process.memory_mib("VmRSS")
                clients.ensure_running()
        report.row(TRANSPORT_NAMES[transport], f"{percent:.2f}", f"{memory:.0f}")


def slow(settings: Settings) -> None:
    title = "A cached GETATTR each millisecond, while others wait 100 ms a call for a FUSE disk"
    report.table(title, "The others' workload", "p99, ms", "Worst, ms")
    disk = exports.EXPORT / "slow"
    with servers.slow_disk(disk), servers.flitfs() as server:
        # So many of each that they meet on every event loop.
        clients = ("--clients", 2 * int(run("nproc")))
        for workload in ("read-4k", "write-4k", "sync-4k"):
            waiting = Load(workload, settings.depth, 600, "slow/file").command(server, "tcp")
            with Process([*waiting, *clients], WORK / "waiting.log") as others:
                load = Load("getattr", 1, settings.rounds * settings.seconds)
                sample = load.bench(server, "tcp", *clients, "--pause", 0.001)
                others.ensure_running()
            p99, worst = (sample.figures[name] / 1000 for name in ("p99_us", "max_us"))
            report.row(workload, f"{p99:.2f}", f"{worst:.0f}")
    disk.rmdir()
