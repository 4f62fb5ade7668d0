"""An unprivileged server beside a root server."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from . import exports, peers, report, servers
from .load import TRANSPORT_NAMES, Load, Sample, Settings, rates
from .servers import Server
from .system import WORK, mounted, user_directory

FILES = 100_000


def measure(settings: Settings) -> None:
    report.table("Without root", "Export", "Workload", "Root", "Unprivileged", "Times root")
    compare(settings, "plain", exports.EXPORT)
    layers = (f"{name}dir={user_directory(WORK / name)}" for name in ("lower", "upper", "work"))
    with mounted("overlay", ",".join(layers), WORK / "overlay") as overlay:
        compare(settings, "overlayfs", overlay)


def compare(settings: Settings, kind: str, export: Path) -> None:
    file = exports.large_file(export)
    many = exports.small_files("many", FILES, export)
    cases = [
        (load, transport)
        for load in peers.loads(settings)
        for transport in peers.TARGETS.get((load.workload, load.depth), ["tcp"])
    ]
    spread = Load("read-4k", settings.depth, settings.seconds, f"{many.name}:{FILES}")
    cases.append((spread, "tcp"))

    def run(load: Load, server: Server, transport: str) -> Sample:
        exports.settle(file)
        return load.on(server, transport)

    with (
        servers.flitfs(export, prefix=(), port_offset=10) as root,
        servers.flitfs(export) as user,
    ):
        for load, transport in cases:
            title = f"{load.workload}, depth {load.depth}, {TRANSPORT_NAMES[transport]}"
            if load is spread:
                title += f", {FILES:,} files"
                # This brings them into the page cache.
                replace(load, seconds=5).on(root, transport)
            contenders = {"root": root, "user": user}
            samples = settings.alternate(
                {name: partial(run, load, server, transport) for name, server in contenders.items()}
            )
            high, low = rates(samples["root"]), rates(samples["user"])
            times = report.at_least(report.ratio(low, high), 0.9)
            report.row(kind, title, report.spread(high), report.spread(low), times)
