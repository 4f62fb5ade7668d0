"""flitfs beside NFS-Ganesha, on each transport."""

import contextlib
from functools import partial

from . import exports, report, servers
from .load import TRANSPORT_NAMES, Load, Sample, Settings, cpu, rates
from .plot import Bars
from .servers import Server


def loads(settings: Settings) -> list[Load]:
    cases = [(workload, settings.depth) for workload in settings.workloads]
    if ("read-4k", 16) in cases:
        cases.append(("read-4k", 1))
    return [Load(workload, depth, settings.seconds) for workload, depth in cases]


def measure(settings: Settings) -> Bars:
    file = exports.large_file()
    columns = ("Workload", "Server", "Rate", "Times Ganesha", "Server, µs a call", "Client busy")
    more = ("The other flitfs", "Times the other") if settings.beside else ()
    report.table("Beside NFS-Ganesha", *columns, *more)
    bars: Bars = {}

    def run(load: Load, server: Server, transport: str) -> Sample:
        exports.settle(file)
        return load.on(server, transport)

    second = servers.flitfs(program=settings.beside, port_offset=1) if settings.beside else None
    with (
        servers.ganesha() as ganesha,
        servers.flitfs() as flitfs,
        second or contextlib.nullcontext() as other,
    ):
        for load in loads(settings):
            contenders = {"ganesha": partial(run, load, ganesha, "tcp")}
            for transport in TRANSPORT_NAMES:
                contenders[transport] = partial(run, load, flitfs, transport)
                if other:
                    contenders[f"other {transport}"] = partial(run, load, other, transport)
            samples = settings.alternate(contenders)
            baseline = samples.pop("ganesha")
            title = f"{load.workload}, depth {load.depth}"
            rate = f"{report.spread(rates(baseline))} {load.unit}"
            report.row(title, "Ganesha, TCP", rate, "", *cpu(baseline), *("" for _ in more))
            for transport, name in TRANSPORT_NAMES.items():
                runs = samples[transport]
                times = report.ratio(rates(runs), rates(baseline))
                cells = [report.spread(rates(runs)), f"{times:.2f}", *cpu(runs)]
                if other:
                    others = rates(samples[f"other {transport}"])
                    cells += [report.spread(others), report.times(rates(runs), others)]
                report.row("", f"flitfs, {name}", *cells)
                bars.setdefault(title, {})[name] = times
        ours, theirs = (server.process.memory_mib("VmHWM") for server in (flitfs, ganesha))
        print(f"\nPeak RSS: flitfs {ours:.0f} MiB, Ganesha {theirs:.0f} MiB.")
    return bars
