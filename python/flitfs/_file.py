"""Open files: Python's own buffered classes over a raw file on the server."""

from __future__ import annotations

import errno
import io
import operator
import os
import posixpath
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _core
from ._core import Client

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

    from ._filesystem import NFSFileSystem

    _Buffered = io.BufferedIOBase
else:
    _Buffered = object  # The real base is mixed in by each subclass.

_INHERITED = "the file was opened for writing before a fork, and stays the parent's"


def open_file(
    fs: NFSFileSystem, path: str, mode: str, buffer_size: int, autocommit: bool
) -> NFSFile:
    """Open `path` in a binary mode of the built-in `open`."""
    access = mode.replace("b", "", 1)
    if access not in {"r", "w", "x", "a", "r+", "w+", "x+", "a+"}:
        raise ValueError(f"invalid mode: {mode!r}")
    if buffer_size < 1:
        raise ValueError(f"block_size is {buffer_size}; give a positive number")
    kind = _Reader if access == "r" else _ReaderWriter if "+" in access else _Writer
    raw = _RawFile(fs, path, access, is_draft=not autocommit and access != "r")
    return kind(raw, buffer_size)


def without_umask(mode: int) -> int:
    # `os.umask` can only be read by changing it, for all threads.
    status = Path("/proc/self/status").read_bytes()
    return mode & ~int(status.partition(b"\nUmask:")[2].split()[0], 8)


def os_error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), f"nfs://{path}")


class _RawFile(io.RawIOBase):
    _opened: _core.File | None = None

    def __init__(self, fs: NFSFileSystem, path: str, access: str, is_draft: bool) -> None:
        self.fs, self.path, self.access = fs, path, access
        self.name, self.mode = f"nfs://{path}", access[0] + "b" + access[1:]
        self.pid = os.getpid()
        #: Where the contents are until a transaction ends.
        self.draft = self._draft_path() if is_draft else None
        if access[0] == "r":
            file = fs._servers.start(path, Client.open).result()
        else:
            exclusive = is_draft or access[0] == "x"
            mode = without_umask(0o666)
            file = fs._servers.start(self.draft or path, Client.create, mode, exclusive).result()
        if access[0] == "w" and not file.is_new:
            file.truncate(0)
        self._opened, self.inode = file, file.stat.ino
        self.size = 0 if access[0] == "w" else file.stat.size
        self._position = self.size if access[0] == "a" else 0

    def _draft_path(self) -> str:
        if self.access[0] not in "wx":
            raise ValueError("a transaction can only write whole files, in mode 'w' or 'x'")
        if self.access[0] == "x" and self.fs.lexists(self.path):
            raise os_error(errno.EEXIST, self.path)
        return f"{posixpath.dirname(self.path)}/.flitfs-{secrets.token_hex(8)}.part"

    @property
    def is_inherited(self) -> bool:
        return self.pid != os.getpid()

    @property
    def file(self) -> _core.File:
        """The file on this process's own connection."""
        if self._opened is None:
            raise ValueError("I/O operation on closed file")
        if self.is_inherited:
            if self.writable():
                raise io.UnsupportedOperation(_INHERITED)
            file = self.fs._servers.start(self.path, Client.open).result()
            if file.stat.ino != self.inode:
                raise os_error(errno.ESTALE, self.path)
            self._opened, self.pid = file, os.getpid()
        return self._opened

    def readable(self) -> bool:
        return self.access == "r" or "+" in self.access

    def writable(self) -> bool:
        return self.access != "r"

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer, /) -> int:
        count = self.file.read_into(self._position, buffer)
        self._position += count
        return count

    def readall(self) -> bytes:
        self.size = self.file.size()
        data = self.file.read(self._position, max(0, self.size - self._position))
        self._position += len(data)
        return data

    def write(self, data: ReadableBuffer, /) -> int:
        offset = self.size if self.access[0] == "a" else self._position
        count = self.file.write(offset, data)
        self._position = offset + count
        self.size = max(self.size, self._position)
        return count

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        offset = operator.index(offset)
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            self.size = self.file.size()
            offset += self.size
        elif whence != os.SEEK_SET:
            raise ValueError(f"whence value {whence} unsupported")
        if offset < 0:
            raise os_error(errno.EINVAL, self.path)
        self._position = offset
        return offset

    def truncate(self, size: int | None = None, /) -> int:
        size = self._position if size is None else size
        if size < 0:
            raise os_error(errno.EINVAL, self.path)
        self.file.truncate(size)
        self.size = size
        return size

    def close(self) -> None:
        try:
            if self._opened is not None and self.writable() and not self.is_inherited:
                self._opened.commit()
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Close without waiting for the server."""
        self._opened = None
        super().close()


class NFSFile(_Buffered):
    """What fsspec expects of a file, besides what `io` has."""

    raw: Any

    @property
    def _raw(self) -> _RawFile:
        raw: _RawFile = self.raw
        return raw

    @property
    def fs(self) -> NFSFileSystem:
        return self._raw.fs

    @property
    def path(self) -> str:
        return self._raw.path

    @property
    def full_name(self) -> str:
        return self._raw.name

    @property
    def size(self) -> int:
        """The length when the file was last measured or written."""
        return self._raw.size


class _Reader(NFSFile, io.BufferedReader):
    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _reopen, (self.fs, self.path, self.tell())


def _reopen(fs: NFSFileSystem, path: str, position: int) -> NFSFile:
    file: NFSFile = fs.open(path)
    file.seek(position)
    return file


class _Writing(NFSFile):
    _is_whole = False

    def write(self, data: ReadableBuffer, /) -> int:
        if self._raw.is_inherited:
            raise io.UnsupportedOperation(_INHERITED)
        return super().write(data)

    def flush(self) -> None:
        """Wait until the server has all that was written. Only `close` makes it durable."""
        if not self._raw.is_inherited:
            super().flush()
            self._raw.file.drain()

    def close(self) -> None:
        """Return once all that was written is on the server's stable storage."""
        if self.closed:
            return
        try:
            self.flush()
            self._raw.close()
            self._is_whole = True
        finally:
            self._raw.abandon()

    def commit(self) -> None:
        """End a transaction by giving the file its name."""
        self.close()
        if self._raw.draft:
            if not self._is_whole:
                raise os_error(errno.EIO, self.path)
            client, draft = self.fs._servers.locate(self._raw.draft)
            client.rename(draft, self.fs._servers.locate(self.path)[1]).result()
            self._raw.draft = None

    def discard(self) -> None:
        """End a transaction by removing what it wrote."""
        self._raw.abandon()
        if self._raw.draft:
            self.fs.rm_file(self._raw.draft)
            self._raw.draft = None


class _Writer(_Writing, io.BufferedWriter):
    pass


class _ReaderWriter(_Writing, io.BufferedRandom):
    pass
