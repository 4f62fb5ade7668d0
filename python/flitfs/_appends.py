"""Appending, which NFS cannot do.

As in Linux's client, a writer asks where the file ends and writes there, while the other writers
on this machine wait. Its data is on stable storage before the next one asks. Otherwise a crash of
the server could shorten the file, and two writers would then hold data for one offset.
"""

from __future__ import annotations

import errno
import fcntl
import os
import struct
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from . import _core


class Appender:
    """Appends to one open file."""

    def __init__(self, file: _core.File) -> None:
        self._file = file
        #: The offset and data of an append that the server may or may not have carried out.
        self._interrupted: tuple[int, bytes] | None = None

    def append(self, data: memoryview) -> tuple[int, int]:
        """Append all of `data`, or its start. Returns the offset and the count."""
        with _locked(self._file.stat.st_ino):
            offset = self._file.size()
            if self._interrupted:
                # A buffered file offers the same bytes again, which must not arrive twice.
                its_offset, its_data = self._interrupted
                if data[: len(its_data)] == its_data:
                    offset, data = its_offset, memoryview(its_data)
                self._interrupted = None
            try:
                self._file.write(offset, data)
                self._file.commit()
            except BaseException as error:
                if isinstance(error, OSError) and not isinstance(error, TimeoutError):
                    self._file.forget_writes()  # They were refused, so the offset is not ours.
                else:
                    self._interrupted = offset, bytes(data)
                raise
        return offset, len(data)


@contextmanager
def _locked(inode: int) -> Iterator[None]:
    """Keep this user's other threads and processes from appending to a file.

    The lock is one byte of an empty local file. Only the inode number chooses that byte, since
    nothing else is the same under every name of the server and every version of NFS.
    """
    holder = os.getpid(), threading.get_ident(), inode
    if holder in _holders:
        yield  # A signal handler or a finalizer would wait for its own thread for ever.
        return
    path = f"{tempfile.gettempdir()}/flitfs-{os.geteuid()}-append.lock"
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        if os.fstat(fd).st_uid != os.geteuid():
            raise OSError(errno.EACCES, "the lock for appends belongs to another user", path)
        _holders.add(holder)
        _set_lock(fd, fcntl.F_WRLCK, inode)
        yield
    finally:
        _holders.discard(holder)
        _set_lock(fd, fcntl.F_UNLCK, inode)  # Closing would not do, if a child has inherited `fd`.
        os.close(fd)


def _set_lock(fd: int, kind: int, inode: int) -> None:
    flock = struct.pack("hhqqi0q", kind, os.SEEK_SET, inode % (1 << 62), 1, 0)
    fcntl.fcntl(fd, fcntl.F_OFD_SETLKW, flock)


#: The process, thread and inode of each lock that is held or awaited.
_holders: set[tuple[int, int, int]] = set()
