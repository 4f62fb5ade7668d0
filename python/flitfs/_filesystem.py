"""The fsspec file system."""

from __future__ import annotations

import errno
import os
import posixpath
import shutil
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from glob import has_magic
from typing import TYPE_CHECKING, Any, Literal

from fsspec import AbstractFileSystem
from fsspec.callbacks import DEFAULT_CALLBACK, Callback
from fsspec.utils import isfilelike, stringify_path

from ._calls import fetch, outcomes, results
from ._copies import LOCAL, Side, copy_all
from ._core import Client, Stat
from ._file import NFSFile, open_file, os_error, without_umask
from ._servers import Servers

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, StrPath

Info = dict[str, Any]
Paths = str | list[str]
Pairs = list[tuple[str, str]]


class NFSFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """Files on NFS servers, at ``nfs://HOST[:PORT]/PATH``. The scheme may be left out.

    With `auto_mkdir`, opening a new file makes the directories above it. The other options are
    those of the ``flitfs`` command. Each process connects when it first needs to, so an instance
    can be pickled, or used after a fork.
    """

    protocol = "nfs"

    def __init__(
        self,
        *,
        transport: Literal["auto", "verbs", "roce", "iwarp", "opa", "tcp"] = "auto",
        nfs_version: Literal["3", "4.1", "4.2"] | float | None = None,
        rdma_port: int | None = None,
        udp_port: int | None = None,
        opa_port: int | None = None,
        mount_port: int | None = None,
        uid: int | None = None,
        gid: int | None = None,
        timeout: float | None = None,
        auto_mkdir: bool = False,
        **fsspec_options: object,
    ) -> None:
        if unknown := fsspec_options.keys() - _FSSPEC_OPTIONS:
            raise TypeError(f"nfs:// has no option {min(unknown)!r}")
        super().__init__(**fsspec_options)
        self.auto_mkdir = auto_mkdir
        self._servers = Servers(
            {
                "transport": transport,
                "nfs_version": nfs_version,
                "rdma_port": rdma_port,
                "udp_port": udp_port,
                "opa_port": opa_port,
                "mount_port": mount_port,
                "uid": uid,
                "gid": gid,
                "timeout": timeout,
            }
        )
        self._remote = Side(
            locate=self._servers.locate,
            kinds=self._kinds,
            makedirs=lambda path: self.makedirs(path, exist_ok=True),
        )

    def connection(self, path: StrPath) -> dict[str, str]:
        """The ``transport`` and ``nfs_version`` over which this process reaches `path`."""
        client, _ = self._servers.locate(self._strip_protocol(path))
        return {"transport": client.transport, "nfs_version": client.nfs_version}

    # Looking. fsspec's defaults take any failure, Ctrl-C included, to mean that nothing is there.

    def info(self, path: StrPath, **kwargs: object) -> Info:
        name = self._strip_protocol(path)
        stat = self._servers.start(name, Client.stat, False).result()
        if stat.kind != "link":
            return _info(name, stat)
        return _info(name, self._servers.start(name, Client.stat, True).result(), is_link=True)

    def ls(self, path: StrPath, detail: bool = True, **kwargs: object) -> list[Info] | list[str]:
        name = self._strip_protocol(path)
        try:
            listed = self._servers.start(name, Client.list).result()
        except NotADirectoryError:
            return [self.info(name)] if detail else [self.info(name)["name"]]
        stats = {f"{name}/{child}": stat for child, stat in listed}
        if not detail:
            return sorted(stats)
        links = self._follow_to_files(stats)
        return [_info(child, stats[child], child in links) for child in sorted(stats)]

    def _follow_to_files(self, stats: dict[str, Stat]) -> set[str]:
        """Put files in place of the symlinks to them, and return the paths of all symlinks.

        One to a directory stays a link, so that no walk goes round in circles or leaves its tree.
        """
        links = [path for path, stat in stats.items() if stat.kind == "link"]
        targets = outcomes(lambda path: self._servers.start(path, Client.stat, True), links)
        for link, target in zip(links, targets, strict=True):
            if isinstance(target, TimeoutError):
                raise target
            if isinstance(target, Stat) and target.kind == "file":
                stats[link] = target
        return set(links)

    def _kinds(self, paths: list[str]) -> list[str | OSError]:
        found = outcomes(lambda path: self._servers.start(path, Client.stat, False), paths)
        pairs = list(zip(paths, found, strict=True))
        stats = {path: stat for path, stat in pairs if isinstance(stat, Stat)}
        self._follow_to_files(stats)
        return [stats[path].kind if isinstance(it, Stat) else it for path, it in pairs]

    def _kind(self, path: StrPath, follow: bool = True) -> str | None:
        try:
            stat = self._servers.start(self._strip_protocol(path), Client.stat, follow).result()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return stat.kind

    def exists(self, path: StrPath, **kwargs: object) -> bool:
        return self._kind(path) is not None

    def lexists(self, path: StrPath, **kwargs: object) -> bool:
        return self._kind(path, follow=False) is not None

    def isdir(self, path: StrPath) -> bool:
        return self._kind(path) == "directory"

    def isfile(self, path: StrPath) -> bool:
        return self._kind(path) == "file"

    def sizes(self, paths: Sequence[StrPath]) -> list[int]:
        names = self._strip_protocol(list(paths))
        stats = results(lambda name: self._servers.start(name, Client.stat, True), names)
        return [stat.size for stat in stats]

    def modified(self, path: StrPath) -> datetime:
        return datetime.fromtimestamp(self.info(path)["mtime"], UTC)

    def walk(
        self,
        path: StrPath,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: str | Callable[[OSError], object] | None = None,
        **kwargs: object,
    ) -> Iterator[tuple[str, Any, Any]]:
        """By default, a directory that exists and cannot be listed is an error."""
        on_error = on_error or _ignoring(FileNotFoundError, NotADirectoryError)
        # fsspec hands `on_error` down to no subdirectory, so each is walked from here.
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        for top, dirs, files in super().walk(path, 1, True, on_error, **kwargs):
            if topdown:
                yield top, dirs, files
            for name in dirs if maxdepth != 1 else ():
                depth = maxdepth and maxdepth - 1
                yield from self.walk(f"{top}/{name}", depth, topdown, on_error, **kwargs)
            if not topdown:
                yield top, dirs, files

    def glob(self, path: str, maxdepth: int | None = None, **kwargs: object) -> Any:
        """As in a shell, nothing matches in a directory that may not be listed."""
        absent = _ignoring(FileNotFoundError, NotADirectoryError, PermissionError)
        return super().glob(path, maxdepth, **{"on_error": absent, **kwargs})

    # Reading and writing.

    def _open(
        self,
        path: str,
        mode: str = "rb",
        block_size: int | Literal["default"] | None = None,
        autocommit: bool = True,
        **kwargs: object,
    ) -> NFSFile:
        if block_size is None or block_size == "default" or block_size == 0:
            block_size = 128 << 10 if mode == "rb" else 1 << 20
        if self.auto_mkdir and "r" not in mode:
            self.makedirs(self._parent(path), exist_ok=True)
        return open_file(self, path, mode, block_size, autocommit)

    def cat_file(
        self, path: StrPath, start: int | None = None, end: int | None = None, **kwargs: object
    ) -> bytes:
        (data,) = fetch(self._servers, [(self._strip_protocol(path), start, end)])
        if isinstance(data, OSError):
            raise data
        return data

    def cat_ranges(
        self,
        paths: list[str],
        starts: Sequence[int | None] | int | None,
        ends: Sequence[int | None] | int | None,
        max_gap: int | None = None,
        on_error: str = "return",
        **kwargs: object,
    ) -> list[bytes | OSError]:
        """Fetch the ranges concurrently, each by itself whatever `max_gap` says."""
        if not isinstance(paths, list):
            raise TypeError("paths must be a list")
        starts = starts if isinstance(starts, Sequence) else [starts] * len(paths)
        ends = ends if isinstance(ends, Sequence) else [ends] * len(paths)
        ranges = list(zip(self._strip_protocol(paths), starts, ends, strict=True))
        fetched = []
        for data in fetch(self._servers, ranges):
            if isinstance(data, OSError) and on_error == "raise":
                raise data
            fetched.append(data)
        return fetched

    def cat(
        self,
        path: Paths,
        recursive: bool = False,
        on_error: str = "raise",
        start: int | None = None,
        end: int | None = None,
        **kwargs: object,
    ) -> bytes | dict[str, bytes | OSError]:
        paths = self.expand_path(path, recursive=recursive, **kwargs)
        if not isinstance(path, list) and paths == [self._strip_protocol(path)]:
            return self.cat_file(paths[0], start, end)
        fetched = zip(paths, self.cat_ranges(paths, start, end, on_error=on_error), strict=True)
        return {name: it for name, it in fetched if isinstance(it, bytes) or on_error == "return"}

    def pipe_file(
        self, path: StrPath, value: ReadableBuffer, mode: str = "overwrite", **kwargs: object
    ) -> None:
        data = memoryview(value)  # A wrong type is refused before the file is emptied.
        with self.open(path, "xb" if mode == "create" else "wb", **kwargs) as file:
            file.write(data if data.c_contiguous else data.tobytes())

    def touch(self, path: StrPath, truncate: bool = True, **kwargs: object) -> None:
        if truncate or not self.exists(path):
            self.open(path, "wb" if truncate or self._intrans else "ab", **kwargs).close()
        else:
            self._servers.start(self._strip_protocol(path), Client.touch).result()

    # Names.

    def mkdir(self, path: StrPath, create_parents: bool = True, **kwargs: object) -> None:
        name = self._strip_protocol(path)
        if create_parents and not self.exists(name):
            self.makedirs(posixpath.dirname(name), exist_ok=True)
        self._servers.start(name, Client.make_dir, without_umask(0o777), False).result()

    def makedirs(self, path: StrPath, exist_ok: bool = False) -> None:
        if not exist_ok:
            return self.mkdir(path)
        name = self._strip_protocol(path)
        self._servers.start(name, Client.make_dir, without_umask(0o777), True).result()

    def rmdir(self, path: StrPath) -> None:
        self._servers.start(self._strip_protocol(path), Client.remove_dir).result()

    def rm_file(self, path: StrPath) -> None:
        self._servers.start(self._strip_protocol(path), Client.remove, False).result()

    def rm(self, path: Paths, recursive: bool = False, maxdepth: int | None = None) -> None:
        """Remove files or trees. Of a symlink, this removes the link."""
        if recursive and maxdepth is not None:
            raise NotImplementedError("a tree is removed whole; leave out maxdepth")
        paths = self.expand_path(path, maxdepth=maxdepth)
        if recursive:
            paths = _outermost(paths)
        results(lambda name: self._servers.start(name, Client.remove, recursive), paths)

    def mv(self, path1: Paths, path2: Paths, *args: object, **kwargs: object) -> None:
        """Rename within one export, or move into a directory, as mv(1) does."""
        if isinstance(path2, list):
            pairs = list(zip(self._strip_protocol(path1), self._strip_protocol(path2), strict=True))
        else:
            sources, dest = _outermost(self.expand_path(path1)), self._strip_protocol(path2)
            if sources == [dest]:
                return
            is_many = isinstance(path1, list) or has_magic(stringify_path(path1))
            if is_many or stringify_path(path2).endswith("/"):
                self.makedirs(dest, exist_ok=True)
            pairs = [(sources[0], dest)]
            if self.isdir(dest):
                pairs = [(source, f"{dest}/{posixpath.basename(source)}") for source in sources]
        if len({dest for _, dest in pairs}) < len(pairs):
            raise ValueError("several files would get the same name")
        for source, dest in pairs:
            (client, old), (other, new) = self._servers.locate(source), self._servers.locate(dest)
            if client is not other:
                raise os_error(errno.EXDEV, dest)
            client.rename(old, new).result()

    # Copies. fsspec's methods work out the pairs, which `_pairs` collects instead of copying them.

    def get(
        self,
        rpath: Paths,
        lpath: Paths,
        recursive: bool = False,
        callback: Callback = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **kwargs: object,
    ) -> None:
        pairs: Pairs = []
        super().get(rpath, lpath, recursive, maxdepth=maxdepth, _pairs=pairs, **kwargs)
        copy_all(self._remote, LOCAL, pairs, _count_files(callback, pairs))

    def put(
        self,
        lpath: Paths,
        rpath: Paths,
        recursive: bool = False,
        callback: Callback = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **kwargs: object,
    ) -> None:
        pairs: Pairs = []
        super().put(lpath, rpath, recursive, maxdepth=maxdepth, _pairs=pairs, **kwargs)
        copy_all(LOCAL, self._remote, pairs, _count_files(callback, pairs))

    def copy(
        self,
        path1: Paths,
        path2: Paths,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        **kwargs: object,
    ) -> None:
        pairs: Pairs = []
        super().copy(path1, path2, recursive, maxdepth, _pairs=pairs, **kwargs)
        count = _count_files(DEFAULT_CALLBACK, pairs)
        copy_all(self._remote, self._remote, pairs, count, skip_missing=on_error == "ignore")

    def get_file(
        self,
        rpath: str,
        lpath: Any = None,
        callback: Callback = DEFAULT_CALLBACK,
        outfile: Any = None,
        _pairs: Pairs | None = None,
        **kwargs: object,
    ) -> None:
        if outfile is not None or isfilelike(lpath):
            super().get_file(rpath, lpath, callback, outfile)
        else:
            pair = self._strip_protocol(rpath), os.fspath(lpath)
            _copy(self._remote, LOCAL, pair, callback, _pairs)

    def put_file(
        self,
        lpath: StrPath,
        rpath: str,
        callback: Callback = DEFAULT_CALLBACK,
        mode: str = "overwrite",
        _pairs: Pairs | None = None,
        **kwargs: object,
    ) -> None:
        pair = os.fspath(lpath), self._strip_protocol(rpath)
        if (mode != "create" and not self._intrans) or os.path.isdir(lpath):
            return _copy(LOCAL, self._remote, pair, callback, _pairs)
        with open(lpath, "rb") as source:
            self.makedirs(self._parent(rpath), exist_ok=True)
            with self.open(rpath, "xb" if mode == "create" else "wb") as dest:
                shutil.copyfileobj(source, dest, 1 << 20)

    def cp_file(
        self, path1: str, path2: str, _pairs: Pairs | None = None, **kwargs: object
    ) -> None:
        pair = self._strip_protocol(path1), self._strip_protocol(path2)
        _copy(self._remote, self._remote, pair, DEFAULT_CALLBACK, _pairs)


def _copy(
    source: Side, dest: Side, pair: tuple[str, str], callback: Callback, later: Pairs | None
) -> None:
    if later is not None:
        return later.append(pair)
    copy_all(source, dest, [pair], lambda path, to, size: _count_bytes(callback, size))


def _count_files(callback: Callback, pairs: Pairs) -> Callable[[str, str, int], None]:
    def count(path: str, to: str, size: int) -> None:
        with callback.branched(path, to) as child:
            _count_bytes(child, size)
        callback.relative_update(1)

    callback.set_size(len(pairs))
    return count


def _count_bytes(callback: Callback, size: int) -> None:
    callback.set_size(size)
    callback.relative_update(size)


def _info(name: str, stat: Stat, is_link: bool = False) -> Info:
    return {
        "name": name,
        "size": stat.size,
        "type": stat.kind,
        "islink": is_link,
        "mode": stat.mode,
        "uid": stat.uid,
        "gid": stat.gid,
        "ino": stat.ino,
        "nlink": stat.nlink,
        "mtime": stat.mtime,
        "ctime": stat.ctime,
    }


def _outermost(paths: list[str]) -> list[str]:
    """Those of `paths` that lie below no other."""
    kept: list[str] = []
    for path in sorted(paths, key=lambda path: path.split("/")):
        if not kept or not path.startswith(kept[-1] + "/"):
            kept.append(path)
    return kept


def _ignoring(*kinds: type[OSError]) -> Callable[[OSError], None]:
    def on_error(error: OSError) -> None:
        if not isinstance(error, kinds):
            raise error

    return on_error


#: What fsspec and its users pass to any file system. Nothing is cached here.
_FSSPEC_OPTIONS = {
    "asynchronous",
    "listings_expiry_time",
    "loop",
    "max_paths",
    "skip_instance_cache",
    "use_listings_cache",
}
