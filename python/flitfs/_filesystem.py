"""The fsspec file system."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from stat import S_ISLNK, S_ISREG
from typing import TYPE_CHECKING, Any, Literal

from fsspec import AbstractFileSystem
from fsspec.callbacks import DEFAULT_CALLBACK, Callback
from fsspec.implementations.local import LocalFileSystem, make_path_posix
from fsspec.utils import isfilelike, stringify_path

from ._cached_file import CachedFile
from ._calls import fetch, results
from ._copies import Copier, Job, count_files
from ._core import Client
from ._file import NFSFile, open_file
from ._info import Info, describe
from ._moves import move, move_pairs, remove
from ._search import OnError, Pattern, Search, check_depth, ignoring, skip_absent, skip_unreadable
from ._servers import Servers
from ._trees import LOCAL, Entry, RemoteTree

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, StrPath
    from typing_extensions import TypeIs

    Paths = StrPath | Sequence[StrPath]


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
        connections: int | None = None,
        server_key: str | None = None,
        clear_rdma: bool = False,
        tls_ca: StrPath | None = None,
        tls_cert: StrPath | None = None,
        tls_key: StrPath | None = None,
        sec: Literal["sys", "krb5", "krb5i", "krb5p"] | None = None,
        auto_mkdir: bool = False,
        **fsspec_options: object,
    ) -> None:
        if "fo" in fsspec_options:  # fsspec passes the part of a URL after `::` as `fo`.
            raise ValueError(
                "fsspec splits a URL at '::', so write an IPv6 address without it, "
                "as in nfs://[fd00:0:0:0:0:0:0:1]/PATH"
            )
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
                "connections": connections,
                "server_key": server_key,
                "clear_rdma": clear_rdma,
                "tls_ca": tls_ca,
                "tls_cert": tls_cert,
                "tls_key": tls_key,
                "sec": sec,
            }
        )
        self._tree = RemoteTree(self._servers)

    def connection(self, path: StrPath) -> dict[str, str]:
        """The ``transport`` and ``nfs_version`` over which this process reaches `path`."""
        client, _ = self._servers.locate(self._strip_protocol(path))
        return {"transport": client.transport, "nfs_version": client.nfs_version}

    # Queries. These replace fsspec's, which take any failure, even Ctrl-C, for a missing file.

    def info(self, path: StrPath, **kwargs: object) -> Info:
        entry = self._tree.entry(self._strip_protocol(path))
        if entry.stat is None:
            entry = replace(entry, stat=self._tree.stat(entry.path))  # This raises the reason.
        return describe(self._servers, [entry], follow=True)[entry.path]

    def ls(self, path: StrPath, detail: bool = True, **kwargs: object) -> list[Info] | list[str]:
        name = self._strip_protocol(path)
        try:
            if not detail:
                return sorted(f"{name}/{child}" for child, _ in self._tree.scan(name))
            children = self._tree.children(name)
        except NotADirectoryError:
            return [self.info(name)] if detail else [self.info(name)["name"]]
        return list(describe(self._servers, children, follow=False).values())

    def exists(self, path: StrPath, **kwargs: object) -> bool:
        return self._tree.stat_or_none(self._strip_protocol(path)) is not None

    def lexists(self, path: StrPath, **kwargs: object) -> bool:
        return self._tree.lexists(self._strip_protocol(path))

    def isdir(self, path: StrPath) -> bool:
        return self._tree.isdir(self._strip_protocol(path))

    def isfile(self, path: StrPath) -> bool:
        stat = self._tree.stat_or_none(self._strip_protocol(path))
        return stat is not None and S_ISREG(stat.st_mode)

    def islink(self, path: StrPath) -> bool:
        lstat = self._tree.stat_or_none(self._strip_protocol(path), follow=False)
        return lstat is not None and S_ISLNK(lstat.st_mode)

    def sizes(self, paths: Sequence[StrPath]) -> list[int]:
        names = self._strip_protocol(list(paths))
        stats = results(lambda name: self._servers.start(name, Client.stat, True), names)
        return [stat.st_size for stat in stats]

    def modified(self, path: StrPath) -> datetime:
        return datetime.fromtimestamp(self.info(path)["mtime"], UTC)

    def created(self, path: StrPath) -> datetime:
        """The ctime, as `LocalFileSystem` gives it on Linux."""
        return datetime.fromtimestamp(self.info(path)["created"], UTC)

    def walk(
        self,
        path: StrPath,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: str | OnError | None = None,
        **kwargs: object,
    ) -> Iterator[tuple[str, Any, Any]]:
        """By default, a directory that exists and cannot be listed is an error."""
        check_depth(maxdepth)
        on_error = _handler(on_error, skip_absent)
        # fsspec hands `on_error` down to no subdirectory, so each is walked from here.
        for top, dirs, files in super().walk(path, 1, True, on_error, **kwargs):
            if topdown:
                yield top, dirs, files
            for name in dirs if maxdepth != 1 else ():
                depth = maxdepth and maxdepth - 1
                yield from self.walk(f"{top}/{name}", depth, topdown, on_error, **kwargs)
            if not topdown:
                yield top, dirs, files

    def find(
        self,
        path: StrPath,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        on_error: str | OnError | None = None,
        **kwargs: object,
    ) -> list[str] | dict[str, Info]:
        """Symlinks to directories are entered, since pyarrow and Dask list data sets with this."""
        search = Search(self._tree, follow=True, on_error=_handler(on_error, skip_absent))
        entries = search.find(self._strip_protocol(path), maxdepth)
        return self._listing([it for it in entries if withdirs or not it.leads_to_dir], detail)

    def du(
        self,
        path: StrPath,
        total: bool = True,
        maxdepth: int | None = None,
        withdirs: bool = False,
        on_error: str | OnError | None = None,
        **kwargs: object,
    ) -> int | dict[str, int]:
        name = self._strip_protocol(path)
        search = Search(self._tree, follow=False, on_error=_handler(on_error, skip_absent))
        sizes = {
            entry.path: entry.size
            for entry in search.find(name, maxdepth)
            if withdirs or not (entry.leads_to_dir if entry.path == name else entry.is_dir)
        }
        return sum(sizes.values()) if total else dict(sorted(sizes.items()))

    def glob(
        self,
        path: StrPath,
        maxdepth: int | None = None,
        detail: bool = False,
        withdirs: bool = True,
        on_error: str | OnError | None = None,
        **kwargs: object,
    ) -> list[str] | dict[str, Info]:
        """As in a shell, nothing matches in a directory that may not be listed."""
        pattern = Pattern.parse(self._tree, self._strip_protocol(path), star_is_wild=True)
        search = Search(self._tree, follow=True, on_error=_handler(on_error, skip_unreadable))
        entries = search.glob(pattern, maxdepth)
        if pattern.names and stringify_path(path).endswith("/"):
            entries = [entry for entry in entries if entry.leads_to_dir]
        if pattern.names and not withdirs:
            entries = [entry for entry in entries if not entry.leads_to_dir]
        return self._listing(entries, detail)

    def expand_path(
        self,
        path: Paths,
        recursive: bool = False,
        maxdepth: int | None = None,
        assume_literal: bool = False,
        **kwargs: object,
    ) -> list[str]:
        check_depth(maxdepth)
        names: set[str] = set()
        paths = self._names(path)
        patterns = map(Pattern, paths) if assume_literal else Pattern.parse_all(self._tree, paths)
        for pattern in patterns:
            if not pattern.names and not recursive:
                names.add(pattern.root)
            elif pattern.names or self.exists(pattern.root):
                search = Search(self._tree, True, skip_absent if recursive else skip_unreadable)
                names.update(entry.path for entry in search.expand(pattern, recursive, maxdepth))
        if not names:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return sorted(names)

    def _listing(self, entries: list[Entry], detail: bool) -> list[str] | dict[str, Info]:
        entries = sorted(entries, key=lambda entry: entry.path)
        if detail:
            return describe(self._servers, entries, follow=True)
        return [entry.path for entry in entries]

    def _names(self, paths: Paths) -> list[str]:
        return [self._strip_protocol(path) for path in ([paths] if _is_one(paths) else paths)]

    # Reading and writing.

    def _open(
        self,
        path: str,
        mode: str = "rb",
        block_size: int | Literal["default"] | None = None,
        autocommit: bool = True,
        cache_type: str | None = None,
        cache_options: dict[str, object] | None = None,
        **kwargs: object,
    ) -> NFSFile | CachedFile:
        if block_size == "default" or block_size == 0:
            block_size = None
        if mode == "rb" and cache_type is not None:
            return CachedFile(self, path, block_size, cache_type, cache_options)
        if block_size is None:
            block_size = 128 << 10 if mode == "rb" else 1 << 20
        if "r" not in mode:
            self._auto_mkdir(path)
        return open_file(self, path, mode, block_size, autocommit)

    def _auto_mkdir(self, path: StrPath) -> None:
        if self.auto_mkdir and (parent := self._parent(path)):
            self._tree.makedirs(parent)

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
        maxdepth: int | None = None,
        **kwargs: object,
    ) -> bytes | dict[str, bytes | OSError]:
        paths = self.expand_path(path, recursive, maxdepth)
        if _is_one(path) and paths == [self._strip_protocol(path)]:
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

    def chmod(self, path: StrPath, mode: int) -> None:
        self._servers.start(self._strip_protocol(path), Client.set_mode, mode & 0o7777).result()

    # Creating, moving and removing.

    def mkdir(
        self, path: StrPath, create_parents: bool = True, mode: int = 0o777, **kwargs: object
    ) -> None:
        if create_parents:
            self._tree.makedirs(self._strip_protocol(path), mode, exist_ok=False)
        else:
            self._tree.mkdir(self._strip_protocol(path), mode)

    def makedirs(self, path: StrPath, exist_ok: bool = False) -> None:
        self._tree.makedirs(self._strip_protocol(path), exist_ok=exist_ok)

    def symlink(self, src: StrPath, dst: StrPath, **kwargs: object) -> None:
        """Make `dst` a symlink that holds the server's own path of `src`."""
        client, target, link = self._tree.locate_both(*self._names([src, dst]))
        client.symlink(link, target).result()

    def link(self, src: StrPath, dst: StrPath, **kwargs: object) -> None:
        """Make `dst` a hard link to `src`."""
        self._tree.link(self._strip_protocol(src), self._strip_protocol(dst))

    def rmdir(self, path: StrPath) -> None:
        self._servers.start(self._strip_protocol(path), Client.remove_dir).result()

    def rm_file(self, path: StrPath) -> None:
        self._tree.unlink(self._strip_protocol(path))

    def rm(self, path: Paths, recursive: bool = False, maxdepth: int | None = None) -> None:
        """Remove files or trees. Of a symlink, this removes the link."""
        remove(self._tree, self._names(path), recursive, maxdepth)

    def mv(self, path1: Paths, path2: Paths, *args: object, **kwargs: object) -> None:
        """Rename, or move into a directory, as `shutil.move` does."""
        sources = self._names(path1)
        if not _is_one(path2):
            return move_pairs(self._tree, sources, self._names(path2))
        self._auto_mkdir(path2)
        is_dir = stringify_path(path2).endswith("/")
        paths = sources[0] if _is_one(path1) else sources
        move(self._tree, paths, self._strip_protocol(path2), is_dir)

    # Copies.

    def get(
        self,
        rpath: Paths,
        lpath: Paths,
        recursive: bool = False,
        callback: Callback = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **kwargs: object,
    ) -> None:
        copier = Copier(self._tree, LOCAL)
        jobs = copier.plan(_each(_remote, rpath), _each(_local, lpath), recursive, maxdepth)
        copier.run(jobs, count_files(callback, len(jobs)))

    def put(
        self,
        lpath: Paths,
        rpath: Paths,
        recursive: bool = False,
        callback: Callback = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        mode: str = "overwrite",
        **kwargs: object,
    ) -> None:
        copier = self._uploader(mode)
        jobs = copier.plan(_each(_local, lpath), _each(_remote, rpath), recursive, maxdepth)
        copier.run(jobs, count_files(callback, len(jobs)))

    def copy(
        self,
        path1: Paths,
        path2: Paths,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        **kwargs: object,
    ) -> None:
        copier = Copier(self._tree, self._tree, skip_missing=on_error == "ignore")
        jobs = copier.plan(_each(_remote, path1), _each(_remote, path2), recursive, maxdepth)
        copier.run(jobs, count_files(DEFAULT_CALLBACK, len(jobs)))

    def get_file(
        self,
        rpath: StrPath,
        lpath: Any = None,
        callback: Callback = DEFAULT_CALLBACK,
        outfile: Any = None,
        **kwargs: object,
    ) -> None:
        if outfile is not None or isfilelike(lpath):
            super().get_file(rpath, lpath, callback, outfile)
        else:
            Copier(self._tree, LOCAL).copy_one(_remote(rpath), _local(lpath), callback)

    def put_file(
        self,
        lpath: StrPath,
        rpath: StrPath,
        callback: Callback = DEFAULT_CALLBACK,
        mode: str = "overwrite",
        **kwargs: object,
    ) -> None:
        self._uploader(mode).copy_one(_local(lpath), _remote(rpath), callback)

    def cp_file(self, path1: StrPath, path2: StrPath, **kwargs: object) -> None:
        Copier(self._tree, self._tree).copy_one(_remote(path1), _remote(path2), DEFAULT_CALLBACK)

    def _uploader(self, mode: str) -> Copier:
        """Only an open file can be created exclusively, or be part of a transaction."""

        def upload(job: Job) -> None:
            access = "xb" if mode == "create" else "wb"
            with open(job.entry.path, "rb") as source:
                permissions = LOCAL.permissions(job.entry.path).result()
                with open_file(self, job.to, access, 1 << 20, not self._intrans, permissions) as to:
                    if self._intrans:
                        self.transaction.files.append(to)
                    shutil.copyfileobj(source, to, 1 << 20)

        needs_open_file = mode == "create" or self._intrans
        return Copier(LOCAL, self._tree, copy_file=upload if needs_open_file else None)


def _is_one(paths: Paths) -> TypeIs[StrPath]:
    return isinstance(paths, str | os.PathLike)


def _each(convert: Callable[[StrPath], str], paths: Paths) -> str | list[str]:
    return convert(paths) if _is_one(paths) else [convert(path) for path in paths]


def _remote(path: StrPath) -> str:
    """Strip the scheme, but keep a final slash."""
    name: str = NFSFileSystem._strip_protocol(path)
    return f"{name}/" if stringify_path(path).endswith("/") else name


def _local(path: StrPath) -> str:
    """Make a path absolute, but keep a final slash."""
    name: str = LocalFileSystem._strip_protocol(path)
    return f"{name}/" if make_path_posix(path).endswith("/") else name


def _handler(on_error: str | OnError | None, default: OnError) -> OnError:
    """The function that one of fsspec's `on_error` values stands for."""
    if on_error == "raise":
        return ignoring(())
    if isinstance(on_error, str):
        return lambda error: None
    return on_error or default


#: What fsspec and its users pass to any file system. Nothing is cached here.
_FSSPEC_OPTIONS = {
    "asynchronous",
    "listings_expiry_time",
    "loop",
    "max_paths",
    "skip_instance_cache",
    "use_listings_cache",
}
