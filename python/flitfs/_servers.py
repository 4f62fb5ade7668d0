"""From a path to a connection. All file systems and threads of a process share these."""

from __future__ import annotations

import multiprocessing.util
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Concatenate, ParamSpec, TypeVar

from . import _core

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Servers:
    """Every server, as reached with one set of options."""

    def __init__(self, options: dict[str, object]) -> None:
        self._options = _core.Options(options)
        self.timeout = self._options.timeout
        self._key = frozenset(item for item in options.items() if item[1] is not None)

    def start(
        self,
        path: str,
        method: Callable[Concatenate[_core.Client, str, _P], _core.Call[_T]],
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> _core.Call[_T]:
        """Start a method of the client that reaches `path`."""
        return method(*self.locate(path), *args, **kwargs)

    def locate(self, path: str) -> tuple[_core.Client, str]:
        """Turn ``HOST[:PORT]/PATH`` into a client of the export, and the server's own path."""
        authority, _, rest = path.partition("/")
        if not authority:
            raise ValueError(f"{path!r} names no server; write nfs://HOST[:PORT]/PATH")
        if "\0" in path:
            raise ValueError("embedded null byte")
        rest = "/" + rest
        server = _servers.get((authority, self._key))
        server = server or _servers.setdefault((authority, self._key), _Server())
        if client := server.client_for(rest):
            return client, rest
        with server.connecting:
            client = server.client_for(rest)
            if client is None:
                client = _core.Client(f"nfs://{authority}", rest, self._options)
                server.clients.append(client)
                # A forked worker ends with `os._exit`, which skips `atexit` but not these.
                multiprocessing.util.Finalize(None, disconnect, exitpriority=-1000)
        return client, rest


@dataclass
class _Server:
    clients: list[_core.Client] = field(default_factory=list)
    connecting: threading.Lock = field(default_factory=threading.Lock)

    def client_for(self, path: str) -> _core.Client | None:
        return next((client for client in self.clients if client.covers(path)), None)


def disconnect() -> None:
    """End this process's connections, but for those in use. Later calls connect again.

    This happens by itself at exit, except through ``os._exit``.
    """
    _servers.clear()
    _core.disconnect_unused()


_servers: dict[tuple[str, frozenset[tuple[str, object]]], _Server] = {}
os.register_at_fork(after_in_child=_servers.clear)
