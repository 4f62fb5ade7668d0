"""fsspec's descriptions of files, with the keys that its `LocalFileSystem` gives."""

from __future__ import annotations

from collections.abc import Sequence
from stat import S_IFDIR, S_IFLNK, S_IFMT, S_IFREG
from typing import Any

from ._calls import outcomes
from ._core import Client
from ._servers import Servers
from ._trees import Entry

Info = dict[str, Any]

_TYPES = {S_IFREG: "file", S_IFDIR: "directory", S_IFLNK: "link"}


def describe(servers: Servers, entries: Sequence[Entry], follow: bool) -> dict[str, Info]:
    """A symlink to a regular file is described as its target. With `follow`, every symlink is."""
    infos = {entry.path: _info(entry, follow) for entry in entries}
    links = [entry.path for entry in entries if entry.is_link]
    targets = outcomes(lambda link: servers.start(link, Client.read_link), links)
    for link, target in zip(links, targets, strict=True):
        if isinstance(target, FileNotFoundError):
            continue  # It was removed after it was listed.
        if isinstance(target, OSError):
            raise target
        infos[link]["destination"] = target
    return infos


def _info(entry: Entry, follow: bool) -> Info:
    stat = entry.stat if entry.stat and (follow or entry.leads_to_file) else entry.lstat
    # pyarrow leaves a "link" out of a data set in silence. Opening a "file" gives the reason.
    kind = S_IFREG if follow and entry.is_unreachable else S_IFMT(stat.st_mode)
    return {
        "name": entry.path,
        "size": entry.size,
        "type": _TYPES.get(kind, "other"),
        "islink": entry.is_link,
        "mode": stat.st_mode,
        "uid": stat.st_uid,
        "gid": stat.st_gid,
        "ino": stat.st_ino,
        "nlink": stat.st_nlink,
        "mtime": stat.st_mtime,
        "ctime": stat.st_ctime,
        "created": stat.st_ctime,
    }
