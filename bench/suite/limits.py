"""What the machine can do with no NFS at all."""

from functools import partial

from . import exports, report
from .load import Settings
from .system import run

METHODS = {
    "sendfile": "TCP, `sendfile`",
    "copy": "TCP, `pread` and `write`",
    "gso": "UDP with GSO and GRO, `pread` and 4 KiB packets",
}


def measure(settings: Settings) -> None:
    file = exports.large_file()
    exports.settle(file)
    report.table("Limits of the machine", "The cached file over loopback", "MiB/s")

    def send(method: str) -> float:
        return float(run("limits", method, file, settings.seconds))

    results = settings.alternate({method: partial(send, method) for method in METHODS})
    for method, values in results.items():
        report.row(METHODS[method], report.spread(values))
