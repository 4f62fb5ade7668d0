"""The directory trees of the servers and of this machine, behind one interface."""

from __future__ import annotations

import errno
import math
import os
import posixpath
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISDIR, S_ISLNK, S_ISREG

from . import _core
from ._calls import outcomes
from ._core import Client, Permissions
from ._servers import Servers

Stat = os.stat_result

#: The errors that mean that there is no file at a path.
ABSENT = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG}
#: The errors that mean that a symlink may lead to something, but we cannot get there.
_UNREACHABLE = {errno.EACCES, errno.EXDEV}


@dataclass(frozen=True, slots=True)
class Entry:
    """A name that exists."""

    path: str
    lstat: Stat
    #: The attributes with symlinks followed, or `None` for a dangling symlink.
    stat: Stat | None
    #: Whether it is a symlink that leads out of the export, or through a forbidden directory.
    is_unreachable: bool = False

    @property
    def is_link(self) -> bool:
        return S_ISLNK(self.lstat.st_mode)

    @property
    def is_dir(self) -> bool:
        """Whether it is a directory itself, and no symlink to one."""
        return S_ISDIR(self.lstat.st_mode)

    @property
    def leads_to_dir(self) -> bool:
        return self.stat is not None and S_ISDIR(self.stat.st_mode)

    @property
    def leads_to_file(self) -> bool:
        return self.stat is not None and S_ISREG(self.stat.st_mode)

    @property
    def size(self) -> int:
        return self.stat.st_size if self.stat else 0


class Tree(ABC):
    """Paths have no final slash, and their first name is the server's, or empty on this machine."""

    @abstractmethod
    def locate(self, path: str) -> tuple[Client | None, str]:
        """The client that reaches `path`, or none for this machine, and the path there."""

    @abstractmethod
    def stats(self, paths: Sequence[str], follow: bool) -> Iterable[Stat | OSError]:
        """The attributes of each path, or why they cannot be had."""

    @abstractmethod
    def scan(self, path: str) -> Iterable[tuple[str, Stat]]:
        """The names in a directory, each with its own attributes."""

    @abstractmethod
    def mkdir(self, path: str, mode: int) -> None:
        """Make one directory. The umask applies."""

    @abstractmethod
    def unlink(self, path: str) -> None:
        """Remove anything but a directory."""

    @abstractmethod
    def error(self, number: int, path: str, text: str | None = None) -> OSError:
        """The exception for an errno at `path`."""

    def stat(self, path: str, follow: bool = True) -> Stat:
        (found,) = self.stats([path], follow)
        if isinstance(found, OSError):
            raise found
        return found

    def stat_or_none(self, path: str, follow: bool = True) -> Stat | None:
        """`None` means that nothing is there. A refusal or a silent server is still an error."""
        try:
            return self.stat(path, follow)
        except OSError as error:
            if error.errno not in ABSENT:
                raise
            return None

    def lexists(self, path: str) -> bool:
        return self.stat_or_none(path, follow=False) is not None

    def isdir(self, path: str) -> bool:
        found = self.stat_or_none(path)
        return found is not None and S_ISDIR(found.st_mode)

    def entry(self, path: str) -> Entry:
        return self._follow_links({path: self.stat(path, follow=False)})[path]

    def entries(self, paths: Sequence[str]) -> list[Entry | OSError]:
        found = list(zip(paths, self.stats(paths, follow=False), strict=True))
        lstats = {path: it for path, it in found if not isinstance(it, OSError)}
        entries = self._follow_links(lstats)
        return [it if isinstance(it, OSError) else entries[path] for path, it in found]

    def children(self, path: str) -> list[Entry]:
        """A directory's entries, sorted."""
        lstats = {f"{path}/{name}": lstat for name, lstat in sorted(self.scan(path))}
        return list(self._follow_links(lstats).values())

    def _follow_links(self, lstats: dict[str, Stat]) -> dict[str, Entry]:
        links = [path for path, lstat in lstats.items() if S_ISLNK(lstat.st_mode)]
        entries = {path: Entry(path, lstat, lstat) for path, lstat in lstats.items()}
        for link, target in zip(links, self.stats(links, follow=True), strict=True):
            if not isinstance(target, OSError):
                entries[link] = Entry(link, lstats[link], target)
            elif target.errno in ABSENT | _UNREACHABLE:
                entries[link] = Entry(link, lstats[link], None, target.errno in _UNREACHABLE)
            else:
                raise target
        return entries

    def permissions(self, path: str) -> _core.Call[Permissions]:
        return _core.permissions(self.locate(path))

    def makedirs(self, path: str, mode: int = 0o777, exist_ok: bool = True) -> None:
        """Like `os.makedirs`."""
        self._makedirs(path, lambda: self.mkdir(path, mode), exist_ok)

    def makedirs_for(self, path: str, sources: Sequence[Permissions]) -> None:
        """Like `makedirs`, but a new `path` lets in nobody whom one of `sources` shuts out."""

        def make() -> None:
            _core.make_dir_copy(self.locate(path), sources, umask()).result()

        self._makedirs(path, make, exist_ok=True)

    def _makedirs(self, path: str, make: Callable[[], None], exist_ok: bool) -> None:
        if exist_ok and self.isdir(path):
            return
        try:
            self._make_with_parents(path, make)
        except FileExistsError:
            if not (exist_ok and self.isdir(path)):
                raise

    def _make_with_parents(self, path: str, make: Callable[[], None]) -> None:
        parent = posixpath.dirname(path)
        try:
            return make()
        except FileNotFoundError:
            if "/" not in parent:
                raise
        with suppress(FileExistsError):
            self._make_with_parents(parent, lambda: self.mkdir(parent, 0o777))
        make()


class RemoteTree(Tree):
    """Every server's exports, at ``HOST[:PORT]/PATH``."""

    def __init__(self, servers: Servers) -> None:
        self.servers = servers

    def locate(self, path: str) -> tuple[Client, str]:
        return self.servers.locate(path)

    def locate_both(self, path: str, other: str) -> tuple[Client, str, str]:
        """Like `locate`, for two paths that must be in one export."""
        (client, first), (its_client, second) = self.locate(path), self.locate(other)
        if client is not its_client:
            raise self.error(errno.EXDEV, other)
        return client, first, second

    def rename(self, path: str, to: str) -> None:
        client, old, new = self.locate_both(path, to)
        client.rename(old, new).result()

    def link(self, path: str, to: str) -> None:
        client, old, new = self.locate_both(path, to)
        try:
            client.hard_link(old, new).result()
        except (IsADirectoryError, PermissionError) as error:
            # link(2) looks for the new name first, and has another errno for a directory.
            if self.lexists(path) and self.lexists(to):
                raise self.error(errno.EEXIST, to) from None
            if error.errno == errno.EISDIR:
                raise self.error(errno.EPERM, path) from None
            raise

    def stats(self, paths: Sequence[str], follow: bool) -> Iterable[Stat | OSError]:
        return outcomes(lambda path: self.servers.start(path, Client.stat, follow), paths)

    def scan(self, path: str) -> Iterable[tuple[str, Stat]]:
        return self.servers.start(path, Client.list).result()

    def mkdir(self, path: str, mode: int) -> None:
        self.servers.start(path, Client.make_dir, mode, umask()).result()

    def unlink(self, path: str) -> None:
        self.servers.start(path, Client.remove, False).result()

    def error(self, number: int, path: str, text: str | None = None) -> OSError:
        return OSError(number, text or os.strerror(number), f"nfs://{path}")


class LocalTree(Tree):
    """This machine's files, at absolute paths."""

    def locate(self, path: str) -> tuple[None, str]:
        return None, path or "/"

    def stats(self, paths: Sequence[str], follow: bool) -> Iterable[Stat | OSError]:
        for path in paths:
            try:
                yield os.stat(path or "/", follow_symlinks=follow)
            except OSError as error:
                yield error

    def scan(self, path: str) -> Iterable[tuple[str, Stat]]:
        with os.scandir(path or "/") as entries:
            for entry in entries:
                try:
                    yield entry.name, entry.stat(follow_symlinks=False)
                except FileNotFoundError:
                    pass  # It was removed after it was listed.

    def mkdir(self, path: str, mode: int) -> None:
        os.mkdir(path, mode)

    def unlink(self, path: str) -> None:
        os.unlink(path)

    def error(self, number: int, path: str, text: str | None = None) -> OSError:
        return OSError(number, text or os.strerror(number), path)


LOCAL = LocalTree()


def may_be_same_file(a: Stat | None, b: Stat | None) -> bool:
    """Whether these may be one file, reached locally or through any name of its server.

    Each route has a device number of its own, so the ctime has to stand in for it.
    """
    if a is None or b is None or a.st_ino != b.st_ino:
        return False
    return a.st_dev == b.st_dev or math.isclose(a.st_ctime, b.st_ctime, rel_tol=1e-14)


def temporary_beside(path: str) -> str:
    return f"{posixpath.dirname(path)}/.flitfs-{secrets.token_hex(8)}.part"


def umask() -> int:
    # `os.umask` can only be read by changing it, for all threads.
    status = Path("/proc/self/status").read_bytes()
    return int(status.partition(b"\nUmask:")[2].split()[0], 8)
