"""Commands that must not wait for one call at a time, at a round trip of 40 ms."""

import asyncio
import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from . import report, servers
from .load import Settings
from .system import AS_USER, MIB, WORK, mounted, run, timed, user_directory

ROUND_TRIP_SECONDS = 0.04
FILE_BYTES = 25 * MIB
EXTENTS = 200
DIRECTORIES = 200


def measure(settings: Settings) -> None:
    export = user_directory(WORK / "far-export")
    numbers = itertools.count()
    report.table(
        "At a 40 ms round trip", "Command", "Seconds", "Against", "Seconds", "Times as long"
    )
    with (
        servers.flitfs(export) as server,
        delayed(server.port) as port,
        mounted("tmpfs", "size=90%", WORK / "tmpfs") as local,
    ):
        url = f"nfs://127.0.0.1:{port}"
        make_files(export)
        make_files(local)

        def time(*words: object) -> float:
            return timed(*AS_USER, "flitfs", *words, "--transport", "tcp")

        def row(title: str, times: list[float], other: str, baseline: list[float]) -> None:
            spreads = report.spread(times, 2), report.spread(baseline, 2)
            report.row(title, spreads[0], other, spreads[1], report.times(times, baseline))

        def copy(source: str, dest: object) -> Callable[[], float]:
            return lambda: time("cp", source, f"{dest}/{next(numbers)}")

        for way, source, dest in [("down", url, local), ("up", local, url)]:
            times = settings.alternate(
                {name: copy(f"{source}/{name}", dest) for name in ("sparse", "dense")}
            )
            title = f"`cp` of a 25 MiB file of {EXTENTS} extents, {way}"
            row(title, times["sparse"], "A dense one", times["dense"])

        copies, removals = [], []
        for _ in range(settings.rounds):
            copies.append(time("cp", "-r", local / "tree", f"{url}/copy"))
            removals.append(time("rm", "-r", f"{url}/copy"))
        row(f"`rm -r` of {DIRECTORIES} directories", removals, "Copying them", copies)
    run("rm", "-r", export)


def make_files(top: Path) -> None:
    """`dense`, `sparse`, which is half holes, and `tree`, with a file in each directory."""
    (top / "dense").write_bytes(os.urandom(FILE_BYTES))
    stride = FILE_BYTES // EXTENTS
    with (top / "sparse").open("wb") as file:
        for number in range(EXTENTS):
            file.seek(number * stride)
            file.write(os.urandom(stride // 2))
        file.truncate(FILE_BYTES)
    for number in range(DIRECTORIES):
        (top / f"tree/{number}").mkdir(parents=True)
        (top / f"tree/{number}/file").write_bytes(os.urandom(4096))
    run("chown", "--recursive", "nobody:nogroup", top)
    run("sync", "--file-system", top)


@contextlib.contextmanager
def delayed(port: int) -> Iterator[int]:
    """A port that leads to `port` with a delay each way. Not every kernel has netem."""

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port, limit=MIB)
        await asyncio.gather(forward(reader, far_writer), forward(far_reader, writer))

    loop = asyncio.new_event_loop()
    listener = loop.run_until_complete(asyncio.start_server(relay, "127.0.0.1", 0, limit=MIB))
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield listener.sockets[0].getsockname()[1]
    finally:
        # The last connection takes a moment to end.
        asyncio.run_coroutine_threadsafe(asyncio.sleep(5 * ROUND_TRIP_SECONDS), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        listener.close()
        loop.close()


async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    loop = asyncio.get_running_loop()
    delay = ROUND_TRIP_SECONDS / 2
    with contextlib.suppress(ConnectionError):
        while data := await reader.read(MIB):
            loop.call_later(delay, writer.write, data)
    loop.call_later(delay, writer.close)
