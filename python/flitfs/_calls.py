"""Many calls at once."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import TypeVar

from . import _core
from ._servers import Servers

_Item = TypeVar("_Item")
_T = TypeVar("_T")

#: A path and the bounds of a slice of it.
Range = tuple[str, int | None, int | None]


def outcomes(
    start: Callable[[_Item], _core.Call[_T]], items: Iterable[_Item], at_once: int = 64
) -> Generator[_T | OSError, None, None]:
    """Start a call for each item, and yield what each returns or raises, in order."""
    window: deque[_core.Call[_T] | OSError] = deque()

    def next_outcome() -> _T | OSError:
        call = window.popleft()
        try:
            return call if isinstance(call, OSError) else call.result()
        except OSError as error:
            return error

    try:
        for item in items:
            try:
                window.append(start(item))
            except FileNotFoundError as error:
                # The path is in no export. Any other failure would recur for every item.
                window.append(error)
            if len(window) == at_once:
                yield next_outcome()
        while window:
            yield next_outcome()
    finally:
        # Otherwise a traceback would hold the calls, and keep them running.
        window.clear()


def results(
    start: Callable[[_Item], _core.Call[_T]],
    items: Sequence[_Item],
    at_once: int = 64,
    each: Callable[[_Item, _T], None] = lambda item, result: None,
) -> list[_T]:
    """Like `outcomes`, but after a failure no more calls are started.

    The failure is raised once the running calls have ended, so that nothing changes afterwards.
    """
    done = []
    failures: list[OSError] = []
    running = outcomes(start, takewhile(lambda _: not failures, items), at_once)
    try:
        for item, outcome in zip(items, running, strict=False):
            if isinstance(outcome, OSError):
                failures.append(outcome)
            else:
                each(item, outcome)
                done.append(outcome)
    finally:
        running.close()
    if failures:
        raise failures[0]
    return done


def fetch(servers: Servers, ranges: Sequence[Range]) -> Iterator[bytes | OSError]:
    """Yield the bytes of each range, or why they cannot be had."""
    for first in range(0, len(ranges), _BATCH):
        yield from _fetch_batch(servers, ranges[first : first + _BATCH])


def _fetch_batch(servers: Servers, ranges: Sequence[Range]) -> list[bytes | OSError]:
    paths = list(dict.fromkeys(path for path, _, _ in ranges))
    opened = outcomes(lambda path: servers.start(path, _core.Client.open, "r"), paths)
    files = dict(zip(paths, opened, strict=True))
    wanted = []
    for path, start, end in ranges:
        if isinstance(file := files[path], _core.File):
            start, end, _ = slice(start, end).indices(file.stat.st_size)
            wanted.append((file, start, max(0, end - start)))
    data = iter(_core.read_ranges(wanted))
    found = (files[path] for path, _, _ in ranges)
    return [file if isinstance(file, OSError) else next(data) for file in found]


#: The most files that are open at once.
_BATCH = 512
