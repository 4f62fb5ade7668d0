"""Copying many files at once. fsspec decides what goes where; this does the rest."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable
from dataclasses import dataclass

from . import _core
from ._calls import results


@dataclass(frozen=True)
class Side:
    """This machine, or the servers."""

    locate: Callable[[str], tuple[_core.Client | None, str]]
    #: For each path: "file", "directory", "link" if it is a symlink to anything but a file, or
    #: another word. A failure comes in its place.
    kinds: Callable[[list[str]], list[str | OSError]]
    makedirs: Callable[[str], None]


def copy_all(
    source: Side,
    dest: Side,
    pairs: list[tuple[str, str]],
    finished: Callable[[str, str, int], None],
    skip_missing: bool = False,
) -> None:
    """Copy files and make directories. `finished` is told of each pair, and its size."""
    entered = {posixpath.dirname(path) for path, _ in pairs}
    directories, files = {}, {}
    for (path, to), kind in zip(pairs, source.kinds([path for path, _ in pairs]), strict=True):
        if isinstance(kind, FileNotFoundError) and skip_missing:
            continue
        if isinstance(kind, OSError):
            raise kind
        if kind == "directory" or (kind == "link" and path in entered):
            directories[to] = path
        else:
            # Of several copies to one name the last counts, as if they ran in turn.
            files[to] = (path, to, kind == "link")
    parents = {posixpath.dirname(to) for to in files}
    for directory in sorted(parents.union(directories)):
        dest.makedirs(directory)
    for to, path in directories.items():
        finished(path, to, 0)
    results(
        lambda job: _core.copy(source.locate(job[0]), dest.locate(job[1]), job[2]),
        list(files.values()),
        at_once=16,
        each=lambda job, size: finished(job[0], job[1], size),
    )


def _local_kind(path: str) -> str | OSError:
    try:
        os.lstat(path)
    except OSError as error:
        return error
    if os.path.isfile(path):
        return "file"
    return "link" if os.path.islink(path) else "directory" if os.path.isdir(path) else "other"


LOCAL = Side(
    locate=lambda path: (None, path),
    kinds=lambda paths: [_local_kind(path) for path in paths],
    makedirs=lambda path: os.makedirs(path or ".", exist_ok=True),
)
