"""An unprivileged server beside a root server."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from . import exports, peers, report, servers
from .load import Load, Sample, Settings, rates
from .servers import Server
from .system import WORK, mounted, user_directory

FILES = 100_000


def measure(settings: Settings) -> None:
    report.table(
        "Without root, over TCP", "Export", "Workload", "Root", "Unprivileged", "Times root"
    )
    compare(settings, "plain", exports.EXPORT)
    layers = (f"{name}dir={user_directory(WORK / name)}" for name in ("lower", "upper", "work"))
    with mounted("overlay", ",".join(layers), WORK / "overlay") as overlay:
        compare(settings, "overlayfs", overlay)


def compare(settings: Settings, kind: str, export: Path) -> None:
    file = exports.large_file(export)
    many = exports.small_files("many", FILES, export)
    # What privilege changes lies below the transport, so one will do.
    loads = peers.loads(settings)
    spread = Load("read-4k", settings.depth, settings.seconds, f"{many.name}:{FILES}")

    def run(load: Load, server: Server) -> Sample:
        exports.settle(file)
        return load.neutral(server)

    with (
        servers.flitfs(export, prefix=(), port_offset=10) as root,
        servers.flitfs(export) as user,
    ):
        for load in [*loads, spread]:
            title = f"{load.workload}, depth {load.depth}"
            if load is spread:
                title += f", {FILES:,} files"
                # This brings them into the page cache.
                replace(load, seconds=5).neutral(root)
            contenders = {"root": root, "user": user}
            samples = settings.alternate(
                {name: partial(run, load, server) for name, server in contenders.items()}
            )
            high, low = rates(samples["root"]), rates(samples["user"])
            times = report.times(low, high)
            report.row(kind, title, report.spread(high), report.spread(low), times)
