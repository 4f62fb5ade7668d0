"""`flitfs sync` beside an rsync daemon, on a tree of small files."""

import itertools
import random
import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path

from . import report, servers
from .load import Settings
from .system import AS_USER, WORK, mounted, run, timed, user_directory

FILES_PER_DIRECTORY = 100
# What `flitfs sync` keeps: symlinks, modes and times. Neither sends differences within a file.
RSYNC = ("rsync", "--recursive", "--links", "--perms", "--times", "--whole-file")
TOOLS = ("flitfs", "rsync")


def measure(settings: Settings) -> None:
    export = user_directory(WORK / "small-export")
    local = user_directory(WORK / "small-local")
    tree = make_tree(export / "tree", settings.files)
    disk = run("findmnt", "--noheadings", "--output=FSTYPE", "--target", WORK).strip()
    numbers = itertools.count()
    title = f"{settings.files:,} files of 2 to 14 KiB"
    report.table(title, "Copy", "flitfs, s", "rsync, s", "Times rsync's speed")
    with (
        servers.flitfs(export) as server,
        servers.rsync(export) as module,
        mounted("tmpfs", "size=90%", WORK / "tmpfs") as tmpfs,
    ):

        def time(tool: str, source: Path, dest: Path, flush: bool = False) -> float:
            """Paths in `export` are reached through the tool's server."""

            def name(path: Path) -> str:
                if not path.is_relative_to(export):
                    return str(path)
                rest = str(path.relative_to(export))
                return server.url(rest) if tool == "flitfs" else f"{module}/{rest}"

            if tool == "flitfs":
                line = shlex.join(["flitfs", "sync", name(source), name(dest)])
            else:
                line = shlex.join([*RSYNC, f"{name(source)}/", name(dest)])
                line += f" && sync --file-system {shlex.quote(str(dest))}" if flush else ""
            run("sync")
            return timed(*AS_USER, "sh", "-c", line)

        def pull_to_tmpfs(tool: str) -> float:
            run("rm", "-rf", tmpfs / tool)
            return time(tool, tree, tmpfs / tool)

        # Each copy on the disk gets a new name and stays, because ext4 can be slow to make files
        # where others have just been deleted.
        def pull_to_disk(tool: str) -> float:
            return time(tool, tree, local / f"{tool}-{next(numbers)}", flush=True)

        def push(tool: str) -> float:
            return time(tool, local / "tree", export / f"{tool}-{next(numbers)}", flush=True)

        def compare(title: str, copy: Callable[[str], float]) -> None:
            times = settings.alternate({tool: partial(copy, tool) for tool in TOOLS})
            ours, theirs = (times[tool] for tool in TOOLS)
            spreads = report.spread(ours, 2), report.spread(theirs, 2)
            report.row(title, *spreads, report.times(theirs, ours))

        run("cp", "--archive", tree, local)
        for tool in TOOLS:
            pull_to_tmpfs(tool)
        compare("Pull to tmpfs", pull_to_tmpfs)
        compare("Pull, nothing changed", lambda tool: time(tool, tree, tmpfs / tool))
        compare(f"Pull to {disk}; rsync is followed by `sync -f`", pull_to_disk)
        compare(f"Push to {disk}, the same", push)
        for top in (tmpfs, local, export):
            for tool in TOOLS:
                run("diff", "--recursive", tree, max(top.glob(f"{tool}*")))
    run("rm", "-r", export, local)


def make_tree(top: Path, count: int) -> Path:
    noise = random.Random(1)
    for number in range(count):
        file = top / str(number // FILES_PER_DIRECTORY) / str(number)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(noise.randbytes(noise.randint(2 << 10, 14 << 10)))
    run("chown", "--recursive", "nobody:nogroup", top)
    return top
