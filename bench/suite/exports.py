"""The files that are served. Each is made once, when a table first needs it."""

import os
import shutil
from pathlib import Path

from .system import AS_USER, WORK, run, user_directory

EXPORT = WORK / "export"


def large_file(export: Path = EXPORT) -> Path:
    path = user_directory(export) / "file"
    if not path.exists():
        # The size of the writes that create a file sets the page cache's folio size, and with it
        # the speed of every server.
        run(*AS_USER, "dd", "if=/dev/urandom", f"of={path}", "bs=4k", "count=256k", "conv=fsync")
    return path


def small_files(name: str, count: int, export: Path = EXPORT) -> Path:
    """A directory of 4 KiB files, named 0 to `count` - 1."""
    directory = user_directory(export) / name
    if not directory.exists():
        user_directory(directory)
        for number in range(count):
            (directory / str(number)).write_bytes(os.urandom(4096))
            shutil.chown(directory / str(number), "nobody", "nogroup")
        run("sync", "--file-system", directory)
    return directory


def settle(path: Path) -> None:
    """Sees that a run neither pays for earlier writes nor finds the file out of the cache."""
    run("sync", path)
    run("dd", f"if={path}", "of=/dev/null", "bs=1M")
