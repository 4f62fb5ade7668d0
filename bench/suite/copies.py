"""`flitfs cp` with its default settings, down to tmpfs."""

from functools import partial

from . import exports, report, servers
from .load import Settings
from .system import AS_USER, WORK, Command, mounted, run, timed

FILES = 20_000


def measure(settings: Settings) -> None:
    file, tree = exports.large_file(), exports.small_files("tree", FILES)
    report.table("Copies", "Copy", "Seconds", "Compared with", "Seconds", "Times as fast")
    with servers.flitfs() as server, mounted("tmpfs", "size=2g", WORK / "tmpfs") as tmpfs:
        copy = tmpfs / "copy"

        def time(command: Command) -> float:
            seconds = timed(*AS_USER, *command, copy)
            run("rm", "-r", copy)
            return seconds

        def compare(title: str, ours: Command, other: str, theirs: Command) -> None:
            times = settings.alternate({title: partial(time, ours), other: partial(time, theirs)})
            report.row(
                title,
                report.spread(times[title], 2),
                other,
                report.spread(times[other], 2),
                report.times(times[other], times[title]),
            )

        exports.settle(file)
        libnfs = f"nfs://{server.address}//file?nfsport={server.port}&mountport={server.port}"
        ours = ["flitfs", "cp", server.url(file.name)]
        compare("1 GiB", ours, "libnfs's `nfs-cp`", ["nfs-cp", libnfs])
        ours = ["flitfs", "cp", "-r", server.url(tree.name)]
        time(ours)
        compare(f"{FILES:,} files of 4 KiB", ours, "`--max-calls 1`", [*ours, "--max-calls", 1])
