"""Appending, which NFS cannot do.

As in Linux's client, a writer asks where the file ends and writes there, while the other writers
on this machine wait. Its data is on stable storage before the next one asks. Otherwise a crash of
the server could shorten the file, and two writers would then hold data for one offset.

The lock is the name of an abstract Unix socket, which only one socket can be bound to. It needs no
writable directory, is the same for all users, and ends with its process. Only the inode number is
in that name, since nothing else is the same under every name of the server and version of NFS.
"""

from __future__ import annotations

import errno
import os
import socket
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from . import _core


class Appender:
    """Appends to one open file. `timeout` is how long the client waits for a silent server."""

    def __init__(self, file: _core.File, timeout: float) -> None:
        self._file = file
        self._wait_seconds = timeout + _GRACE_SECONDS
        #: The offset and data of an append that failed, but may be in the file, whole or in part.
        self._failed: tuple[int, bytes] | None = None

    def append(self, data: memoryview) -> tuple[int, int]:
        """Append all of `data`, or its start. Returns the offset and the count."""
        with _locked(self._file.stat.st_ino, self._wait_seconds) as lock:
            offset = max(self._file.size(), lock.end)
            # A buffered file offers the same bytes again, which must not arrive twice.
            if self._failed and self._can_resume(*self._failed, data, offset):
                offset, data = self._failed[0], memoryview(self._failed[1])
            self._failed = None
            lock.end = max(lock.end, offset + len(data))
            try:
                self._file.write(offset, data)
                self._file.commit()
            except BaseException:
                self._file.forget_writes()  # Without the lock, the offset is no longer ours.
                self._failed = offset, bytes(data)
                raise
        return offset, len(data)

    def _can_resume(self, offset: int, failed: bytes, data: memoryview, size: int) -> bool:
        """Whether `data` repeats a failed append, and no other writer has taken its place."""
        if offset >= size or data[: len(failed)] != failed:
            return False
        try:
            return failed.startswith(self._file.read(offset, len(failed)))
        except PermissionError:
            return False


@dataclass
class _Lock:
    #: The end of the data that the lock's holder has begun to write.
    end: int = 0


@contextmanager
def _locked(inode: int, wait_seconds: float) -> Iterator[_Lock]:
    """Keep this machine's other threads and processes from appending to a file."""
    holder = threading.get_ident(), inode
    if holder in _held:
        yield _held[holder]  # A signal handler or finalizer cannot wait for its own thread.
        return
    with _listener() as listener:
        _bind(listener, f"\0flitfs-append-{inode}", wait_seconds)
        try:
            _held[holder] = _Lock()
            listener.listen(socket.SOMAXCONN)
            yield _held[holder]
        finally:
            _held.pop(holder, None)


def _bind(listener: socket.socket, name: str, wait_seconds: float) -> None:
    """Bind `name` once it is free. Fail if one holder, such as a stopped process, keeps it."""
    deadline, holder = time.monotonic() + wait_seconds, "another process"
    while True:
        try:
            return listener.bind(name)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        if (seconds := deadline - time.monotonic()) <= 0:
            text = f"{holder} has kept the lock for appends, @{name[1:]}, for {wait_seconds:g} s"
            raise TimeoutError(errno.ETIMEDOUT, text)
        with socket.socket(socket.AF_UNIX) as waiter, suppress(TimeoutError):
            waiter.settimeout(seconds)
            if waiter.connect_ex(name):
                time.sleep(0.001)  # The holder is not listening yet, or has just gone.
                continue
            credentials = waiter.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            holder = "process {} of user {}".format(*struct.unpack("iII", credentials))
            try:
                waiter.recv(1)
            except ConnectionResetError:  # The holder never accepts, so it has closed the lock.
                deadline, holder = time.monotonic() + wait_seconds, "another process"


@contextmanager
def _listener() -> Iterator[socket.socket]:
    """A socket that is closed in a forked child, whose copy would otherwise keep the lock."""
    with _no_fork:
        listener = socket.socket(socket.AF_UNIX)
        _listeners.add(listener)
    try:
        yield listener
    finally:
        with _no_fork:
            listener.close()
            _listeners.discard(listener)


def _drop_inherited_locks() -> None:
    while _listeners:
        _listeners.pop().close()
    _held.clear()
    _no_fork.release()


#: A holder may wait this much longer than the timeout, for the grace period of a restarted server.
_GRACE_SECONDS = 180
#: This process's locks, by thread and inode.
_held: dict[tuple[int, int], _Lock] = {}
_listeners: set[socket.socket] = set()
_no_fork = threading.RLock()
os.register_at_fork(
    before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_drop_inherited_locks
)
