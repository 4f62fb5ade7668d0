"""Open files: Python's own buffered classes over a raw file on the server."""

from __future__ import annotations

import errno
import io
import operator
import os
from typing import TYPE_CHECKING, Any

from . import _core
from ._appends import Appender
from ._core import Client, Permissions
from ._trees import temporary_beside, umask

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

    from ._filesystem import NFSFileSystem

    _Buffered = io.BufferedIOBase
else:
    _Buffered = object  # The real base is mixed in by each subclass.

_INHERITED = "the file was opened for writing before a fork, and stays the parent's"


def open_file(
    fs: NFSFileSystem,
    path: str,
    mode: str,
    buffer_size: int,
    autocommit: bool,
    source: Permissions | None = None,
) -> NFSFile:
    """Open `path` in a binary mode of the built-in `open`.

    With mode ``x`` or in a transaction, the file gets the permissions of a copy of `source`.
    """
    access = "".join(sorted(mode.replace("b", "", 1), reverse=True))
    if access not in {"r", "w", "x", "a", "r+", "w+", "x+", "a+"}:
        raise ValueError(f"invalid mode: {mode!r}")
    if buffer_size < 1:
        raise ValueError(f"block_size is {buffer_size}; give a positive number")
    kind = _Reader if access == "r" else _ReaderWriter if "+" in access else _Writer
    raw = _RawFile(fs, path, access, source, in_transaction=not autocommit and access != "r")
    return kind(raw, buffer_size)


class _RawFile(io.RawIOBase):
    _opened: _core.File | None = None

    def __init__(
        self,
        fs: NFSFileSystem,
        path: str,
        access: str,
        source: Permissions | None,
        in_transaction: bool,
    ) -> None:
        self.fs, self.path, self.access = fs, path, access
        self.name, self.mode = f"nfs://{path}", access[0] + "b" + access[1:]
        self.pid = os.getpid()
        #: Where the contents are until a transaction ends.
        self.temporary = temporary_beside(path) if in_transaction else None
        if self.temporary:
            file = self._create_temporary(self.temporary, source)
        elif access[0] == "r":
            file = self._open()
        elif access[0] == "x":
            file = self._create(path, source)
        else:
            opening = Client.open_or_create
            file = fs._servers.start(path, opening, self._rights, 0o666, umask()).result()
            if access[0] == "w" and not file.is_new:
                file.truncate(0)
        self._opened, self.inode = file, file.stat.st_ino
        self.size = 0 if access[0] == "w" else file.stat.st_size
        self._position = self.size if access[0] == "a" else 0
        self._appender = Appender(file, fs._servers.timeout) if access[0] == "a" else None

    @property
    def _rights(self) -> _core.Access:
        return "rw" if "+" in self.access else "r" if self.access == "r" else "w"

    def _open(self) -> _core.File:
        return self.fs._servers.start(self.path, Client.open, self._rights).result()

    def _create(self, path: str, source: Permissions | None) -> _core.File:
        if source is None:
            return self.fs._servers.start(path, Client.create_new, 0o666, umask()).result()
        return self.fs._servers.start(path, Client.create_copy, source, None).result()

    def _create_temporary(self, temporary: str, source: Permissions | None) -> _core.File:
        """If the new file is to replace another, that must be writable, and gives it its mode."""
        if self.access[0] not in "wx":
            raise ValueError("a transaction can only write whole files, in mode 'w' or 'x'")
        if self.access[0] == "x" and self.fs.lexists(self.path):
            raise self._error(errno.EEXIST)
        try:
            self._open()
        except FileNotFoundError:
            return self._create(temporary, source)
        old = self.fs._tree.permissions(self.path).result()
        return self.fs._servers.start(temporary, Client.create_copy, source or old, old).result()

    def _error(self, number: int) -> OSError:
        return self.fs._tree.error(number, self.path)

    @property
    def is_inherited(self) -> bool:
        return self.pid != os.getpid()

    @property
    def file(self) -> _core.File:
        """The file on this process's own connection."""
        file = self._check_open()
        if self.is_inherited:
            if self.writable():
                raise io.UnsupportedOperation(_INHERITED)
            file = self._open()
            if file.stat.st_ino != self.inode:
                raise self._error(errno.ESTALE)
            self._opened, self.pid = file, os.getpid()
        return file

    def _check_open(self) -> _core.File:
        if self._opened is None:
            raise ValueError("I/O operation on closed file")
        return self._opened

    def readable(self) -> bool:
        self._check_open()
        return self.access == "r" or "+" in self.access

    def writable(self) -> bool:
        self._check_open()
        return self.access != "r"

    def seekable(self) -> bool:
        self._check_open()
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
        file = self.file
        if self._appender:
            offset, count = self._appender.append(memoryview(data))
        else:
            offset, count = self._position, file.write(self._position, data)
        self._position = offset + count
        self.size = max(self.size, self._position)
        return count

    def tell(self) -> int:
        self._check_open()
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._check_open()
        offset = operator.index(offset)
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            self.size = self.file.size()
            offset += self.size
        elif whence != os.SEEK_SET:
            raise ValueError(f"whence value {whence} unsupported")
        if offset < 0:
            raise self._error(errno.EINVAL)
        self._position = offset
        return offset

    def truncate(self, size: int | None = None, /) -> int:
        size = self._position if size is None else size
        if size < 0:
            raise self._error(errno.EINVAL)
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
        self._opened = self._appender = None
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
    _is_complete = False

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
            self._is_complete = True
        finally:
            self._raw.abandon()

    def commit(self) -> None:
        """End a transaction by giving the file its name."""
        self.close()
        if self._raw.temporary:
            if not self._is_complete:
                raise self._raw._error(errno.EIO)
            self.fs._tree.rename(self._raw.temporary, self.path)
            self._raw.temporary = None

    def discard(self) -> None:
        """End a transaction by removing what it wrote."""
        self._raw.abandon()
        if self._raw.temporary:
            self.fs.rm_file(self._raw.temporary)
            self._raw.temporary = None


class _Writer(_Writing, io.BufferedWriter):
    pass


class _ReaderWriter(_Writing, io.BufferedRandom):
    pass
