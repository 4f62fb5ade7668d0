"""Compare reading a cached file from Python with `flitfs cat > /dev/null`, on loopback.

Run it where a release build of the package is installed:

    python -P python/benchmark.py target/release/flitfs
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import flitfs

MIB = 1 << 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flitfs", help="a release build of the command")
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--transports", default="tcp,iwarp,roce")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, serve(args.flitfs, Path(home)) as ports:
        with open(f"{home}/export/file", "wb") as file:
            file.writelines([os.urandom(MIB)] * args.mib)
            file.flush()
            os.fsync(file.fileno())
        for transport in args.transports.split(","):
            rates = measure(readers(args.flitfs, ports, transport, args.mib), args.mib, args.rounds)
            print(f"{transport}: median MiB/s, and median share of the same round's flitfs cat")
            for name, own in rates.items():
                shares = [a / b for a, b in zip(own, rates["flitfs cat"], strict=True)]
                print(f"  {name:28}{statistics.median(own):6.0f}{statistics.median(shares):6.0%}")


@contextmanager
def serve(command: str, home: Path) -> Iterator[dict[str, int]]:
    (home / "export").mkdir()
    ready = home / "ready"
    options = ["--port=0", "--rdma-port=0", "--udp-port=0", "--no-root-squash"]
    options += [f"--state-dir={home}/state", f"--ready-file={ready}"]
    with subprocess.Popen([command, "serve", home / "export", *options]) as server:
        try:
            while not ready.exists() and server.poll() is None:
                time.sleep(0.01)
            yield json.loads(ready.read_text())
        finally:
            flitfs.disconnect()
            server.terminate()


def readers(
    command: str, ports: dict[str, int], transport: str, mib: int
) -> dict[str, Callable[[], int]]:
    """Ways to read the file. Each returns how many bytes it got."""
    url, rdma, udp = (
        f"nfs://127.0.0.1:{ports['tcp_port']}/file",
        ports["rdma_port"],
        ports["udp_port"],
    )
    fs = flitfs.NFSFileSystem(transport=transport, rdma_port=rdma, udp_port=udp)  # type: ignore[arg-type]

    def cat() -> int:
        options = [f"--transport={transport}", f"--rdma-port={rdma}", f"--udp-port={udp}"]
        subprocess.run([command, "cat", *options, url], stdout=subprocess.DEVNULL, check=True)
        return mib * MIB

    def stream(buffer: bytearray) -> int:
        with fs.open(url) as file:
            return sum(iter(lambda: int(file.readinto(buffer)), 0))

    small, whole = bytearray(MIB), bytearray(b"\1") * (mib * MIB)
    return {
        "flitfs cat": cat,
        "readinto, 1 MiB at a time": lambda: stream(small),
        "readinto, all at once": lambda: stream(whole),
        "cat_file, into new bytes": lambda: len(fs.cat_file(url)),
    }


def measure(ways: dict[str, Callable[[], int]], mib: int, rounds: int) -> dict[str, list[float]]:
    """They take turns, so that all meet the same load. Each connects anew, as the command does."""
    rates: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds):
        for name, read in ways.items():
            start = time.perf_counter()
            count = read()
            flitfs.disconnect()
            rates[name].append(mib / (time.perf_counter() - start))
            if count != mib * MIB:
                raise SystemExit(f"{name} read {count} bytes")
    return rates


if __name__ == "__main__":
    main()
