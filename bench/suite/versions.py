"""NFSv4.2 beside NFSv3, both from `flitfs bench`."""

from functools import partial

from . import exports, report, servers
from .load import TRANSPORT_NAMES, Load, Settings, rates


def measure(settings: Settings) -> None:
    file = exports.large_file()
    report.table("NFSv4.2 beside NFSv3", "Workload", "Transport", "v3", "v4.2", "Times v3")
    with servers.flitfs() as server:
        for workload in ("read-1m", "read-4k"):
            load = Load(workload, settings.depth, settings.seconds)
            for transport in ("tcp", "roce", "iwarp"):
                exports.settle(file)
                run = partial(load.bench, server, transport)
                samples = settings.alternate({v: partial(run, version=v) for v in ("3", "4.2")})
                old, new = rates(samples["3"]), rates(samples["4.2"])
                report.row(
                    f"{workload}, {load.unit}",
                    TRANSPORT_NAMES[transport],
                    report.spread(old),
                    report.spread(new),
                    report.times(new, old),
                )
