"""flitfs beside NFS-Ganesha, on each transport."""

from functools import partial

from . import exports, report, servers
from .load import TRANSPORT_NAMES, Load, Sample, Settings, cpu, rates
from .plot import Bars
from .servers import Server

# Times NFS-Ganesha over TCP, by workload and depth.
TARGETS = {
    ("read-1m", 16): {"tcp": 1.6, "roce": 0.95, "iwarp": 0.95},
    ("write-1m", 16): {"tcp": 1.25, "roce": 0.85, "iwarp": 0.85},
    ("read-4k", 16): {"tcp": 3.5, "roce": 2.5, "iwarp": 2.5},
    ("write-4k", 16): {"tcp": 3.2},
    ("getattr", 16): {"tcp": 4.2},
    ("read-4k", 1): {"tcp": 1.7},
}


def loads(settings: Settings) -> list[Load]:
    cases = [(workload, settings.depth) for workload in settings.workloads]
    if ("read-4k", 16) in cases:
        cases.append(("read-4k", 1))
    return [Load(workload, depth, settings.seconds) for workload, depth in cases]


def measure(settings: Settings) -> Bars:
    file = exports.large_file()
    columns = ("Workload", "Server", "Rate", "Times Ganesha", "Server, µs a call", "Client busy")
    report.table("Beside NFS-Ganesha", *columns)
    bars: Bars = {}

    def run(load: Load, server: Server, transport: str) -> Sample:
        exports.settle(file)
        return load.on(server, transport)

    with servers.ganesha() as ganesha, servers.flitfs() as flitfs:
        for load in loads(settings):
            contenders = {"ganesha": partial(run, load, ganesha, "tcp")}
            contenders |= {name: partial(run, load, flitfs, name) for name in TRANSPORT_NAMES}
            samples = settings.alternate(contenders)
            baseline = samples.pop("ganesha")
            title = f"{load.workload}, depth {load.depth}"
            rate = f"{report.spread(rates(baseline))} {load.unit}"
            report.row(title, "Ganesha, TCP", rate, "", *cpu(baseline))
            for transport, runs in samples.items():
                name, times = TRANSPORT_NAMES[transport], report.ratio(rates(runs), rates(baseline))
                target = TARGETS.get((load.workload, load.depth), {}).get(transport)
                rate = report.spread(rates(runs))
                report.row("", f"flitfs, {name}", rate, report.at_least(times, target), *cpu(runs))
                bars.setdefault(title, {})[name] = times
        ours, theirs = (server.process.memory_mib("VmHWM") for server in (flitfs, ganesha))
        print(f"\nPeak RSS: flitfs {ours:.0f} MiB, Ganesha {theirs:.0f} MiB.")
    return bars
