"""Software RoCE between two namespaces, on links worse than loopback."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from . import exports, report, servers
from .load import Load, Sample, Settings, rates
from .system import AS_USER, WORK, run

FAR = ("ip", "netns", "exec", "far")
SMALL_BUFFERS = ("env", f"LD_PRELOAD={WORK}/bin/small-buffers")
LOSS = """table inet loss { chain input {
    type filter hook input priority 0
    meta l4proto udp numgen random mod 100 < 1 drop
}; }"""


@dataclass(frozen=True)
class Link:
    title: str
    mtu: int = 9000
    has_small_buffers: bool = False
    # Otherwise packets cross in GSO batches, and are lost a whole batch at a time.
    is_segmented: bool = False


LINKS = [
    Link("MTU 9000"),
    Link("MTU 1500", mtu=1500),
    Link("MTU 9000, 208 KiB buffers", has_small_buffers=True),
    Link("MTU 1500, 208 KiB buffers", mtu=1500, has_small_buffers=True),
    Link("MTU 9000, no offloads", is_segmented=True),
]


def measure(settings: Settings) -> None:
    columns = ("read-1m, MiB/s", "write-1m, MiB/s", "read-1m at 1% loss", "Times lossless")
    report.table("RoCE over veth", "Link", *columns)
    for link in LINKS:
        with veth(link):
            measure_link(settings, link)


def measure_link(settings: Settings, link: Link) -> None:
    file = exports.large_file()
    prefix = SMALL_BUFFERS if link.has_small_buffers else ()
    with servers.flitfs(prefix=(*FAR, *prefix, *AS_USER), address="10.78.0.2") as server:

        def bench(workload: str, is_lossy: bool = False) -> Sample:
            exports.settle(file)
            load = Load(workload, settings.depth, settings.seconds)
            with loss() if is_lossy else contextlib.nullcontext():
                return load.bench(server, "roce", prefix=prefix)

        samples = settings.alternate(
            {
                "read": partial(bench, "read-1m"),
                "lossy": partial(bench, "read-1m", is_lossy=True),
                "write": partial(bench, "write-1m"),
            }
        )
    read, write, lost = (rates(samples[name]) for name in ("read", "write", "lossy"))
    times = report.times(lost, read)
    report.row(link.title, *map(report.spread, (read, write, lost)), times)


@contextlib.contextmanager
def veth(link: Link) -> Iterator[None]:
    run("ip", "netns", "add", "far")
    run("ip", "link", "add", "near", "type", "veth", "peer", "far", "netns", "far")
    for side, name, address in [((), "near", "10.78.0.1/24"), (FAR, "far", "10.78.0.2/24")]:
        run(*side, "ip", "address", "add", address, "dev", name)
        run(*side, "ip", "link", "set", name, "mtu", link.mtu, "up")
        if link.is_segmented:
            run(*side, "ethtool", "--offload", name, "tx-udp-segmentation", "off")
    yield
    run("ip", "link", "delete", "near")
    run("ip", "netns", "delete", "far")


@contextlib.contextmanager
def loss() -> Iterator[None]:
    """Drops 1% of what arrives, in both directions."""
    for side in ((), FAR):
        run(*side, "nft", "-f", "-", stdin=LOSS)
    yield
    for side in ((), FAR):
        run(*side, "nft", "delete table inet loss")
