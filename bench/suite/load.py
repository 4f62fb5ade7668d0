"""Puts a load on a server, and measures it."""

import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from .servers import Server
from .system import AS_USER, Command, run

Key = TypeVar("Key")
Result = TypeVar("Result")

TRANSPORT_NAMES = {"tcp": "TCP", "roce": "RoCE", "iwarp": "iWARP", "opa": "Omni-Path"}


@dataclass(frozen=True)
class Settings:
    rounds: int
    seconds: int
    depth: int
    workloads: Sequence[str]
    # A second flitfs binary for `peers` to measure.
    beside: str | None
    # The size of the tree of `small-files`.
    files: int

    def alternate(self, contenders: Mapping[Key, Callable[[], Result]]) -> dict[Key, list[Result]]:
        """Runs each in turn, there and back, so that drift in the machine hits all alike."""
        results: dict[Key, list[Result]] = {key: [] for key in contenders}
        for number in range(self.rounds):
            for key in list(contenders)[:: -1 if number % 2 else 1]:
                results[key].append(contenders[key]())
        return results


@dataclass(frozen=True)
class Sample:
    """One run."""

    # MiB/s for the 1 MiB workloads, otherwise calls/s.
    rate: float
    server_cpu_us: float
    figures: Mapping[str, float]


@dataclass(frozen=True)
class Load:
    workload: str
    depth: int
    seconds: int
    file: str = "file"

    @property
    def unit(self) -> str:
        return "MiB/s" if self.workload.endswith("-1m") else "calls/s"

    def on(self, server: Server, transport: str) -> Sample:
        """NFSv3: over TCP from the neutral generator, otherwise from `flitfs bench`."""
        return self.neutral(server) if transport == "tcp" else self.bench(server, transport)

    def neutral(self, server: Server) -> Sample:
        where = (server.address, server.port, server.mount_port, server.export, self.file)
        line = run(
            "nfs3-load", *where, self.workload, self.depth, self.seconds, server.process.child.pid
        )
        pairs = (pair.split("=") for pair in line.split()[1:])
        figures = {key: float(value) for key, value in pairs}
        return self.sample(figures["ops/s"], figures["MiB/s"], figures["server_cpu_s"], figures)

    def bench(
        self,
        server: Server,
        transport: str,
        *more: object,
        version: str = "3",
        prefix: Command = (),
    ) -> Sample:
        before = server.process.cpu_seconds()
        figures = json.loads(run(*prefix, *self.command(server, transport, version), *more))
        cpu = server.process.cpu_seconds() - before
        return self.sample(figures["ops_per_s"], figures["mib_per_s"], cpu, figures)

    def command(self, server: Server, transport: str, version: str = "3") -> Command:
        return [
            *(*AS_USER, server.client, "bench", server.url(self.file), *server.options),
            *(("--opa-port", server.opa_port) if transport == "opa" else ()),
            *("--transport", transport, "--nfs-version", version, "--workload", self.workload),
            *("--depth", self.depth, "--seconds", self.seconds, "--overwrite", "--json"),
        ]

    def sample(self, calls: float, mib: float, cpu: float, figures: Mapping[str, float]) -> Sample:
        rate = mib if self.unit == "MiB/s" else calls
        return Sample(rate, cpu * 1e6 / (calls * figures["seconds"]), figures)


def rates(samples: Sequence[Sample]) -> list[float]:
    return [sample.rate for sample in samples]


def median_of(samples: Sequence[Sample], figure: str) -> float:
    return statistics.median(sample.figures[figure] for sample in samples)


def cpu(samples: Sequence[Sample]) -> tuple[str, str]:
    """The server's CPU time for a call, and the share of a core that the client took."""
    server = statistics.median(sample.server_cpu_us for sample in samples)
    client = median_of(samples, "client_cpu_s") / median_of(samples, "seconds")
    return f"{server:.1f}", f"{client:.0%}"
