"""Reads and writes over TLS, beside clear text and the speed of the cipher itself."""

import os
from collections.abc import Callable
from functools import partial

from . import exports, report, servers
from .load import Load, Settings
from .servers import Server
from .system import AS_USER, WORK, run, user_directory

# The most that one TLS record holds.
RECORD_BYTES = 16384


def measure(settings: Settings) -> None:
    file = exports.large_file()
    os.environ["XDG_CONFIG_HOME"] = str(user_directory(WORK / "config"))
    key = run(*AS_USER, "flitfs", "key").strip()
    columns = ("Clear", "TLS", "Times clear", "AES-GCM", "Times AES-GCM")
    report.table("TLS with keys, over TCP", "Workload", *columns)
    with servers.flitfs() as clear, servers.flitfs_with_key(key) as keyed:
        for workload in ("read-1m", "write-1m", "read-4k"):
            load = Load(workload, settings.depth, settings.seconds)
            exports.settle(file)
            contenders: dict[str, Callable[[], float]] = {
                "clear": partial(rate, load, clear),
                "tls": partial(rate, load, keyed),
            }
            if load.unit == "MiB/s":
                contenders["cipher"] = partial(cipher_rate, settings.seconds)
            found = settings.alternate(contenders)
            tls, cipher = found["tls"], found.get("cipher")
            report.row(
                f"{workload}, {load.unit}",
                report.spread(found["clear"]),
                report.spread(tls),
                report.times(tls, found["clear"]),
                report.spread(cipher) if cipher else "",
                report.times(tls, cipher) if cipher else "",
            )


def rate(load: Load, server: Server) -> float:
    return load.bench(server, "tcp").rate


def cipher_rate(seconds: int) -> float:
    """The MiB/s at which one core encrypts with the cipher that flitfs prefers."""
    options = ("-evp", "aes-128-gcm", "-bytes", RECORD_BYTES, "-seconds", seconds)
    lines = run("openssl", "speed", "-mr", "-elapsed", *options).splitlines()
    result = next(line for line in lines if line.startswith("+F:"))
    return float(result.split(":")[-1]) / 2**20
