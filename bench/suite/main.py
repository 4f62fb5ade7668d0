"""Builds what is needed, enters namespaces of its own, and prints the tables asked for."""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from . import (
    copies,
    crowd,
    guest,
    isolation,
    limits,
    memory,
    mount,
    network,
    peers,
    plot,
    privilege,
    round_trip,
    small_files,
    tls,
    versions,
)
from .load import Settings
from .system import PROJECT, WORK, BenchError, run, user_directory

WORKLOADS = ["read-1m", "write-1m", "read-4k", "write-4k", "getattr"]
TABLES = {
    "limits": limits.measure,
    "versions": versions.measure,
    "tls": tls.measure,
    "copies": copies.measure,
    "small-files": small_files.measure,
    "round-trip": round_trip.measure,
    "mount": mount.measure,
    "privilege": privilege.measure,
    "network": network.measure,
    "crowd": crowd.measure,
    "isolation": isolation.measure,
    "guest": guest.measure,
    "mount-guest": mount.measure_in_guest,
}
PACKAGES = [
    *("nfs-ganesha", "nfs-ganesha-vfs", "rpcbind", "libnfs-utils", "iproute2", "ethtool"),
    *("nftables", "gcc", "libc6-dev", "libfuse3-dev", "time", "e2fsprogs"),
    *("fuse3", "sshfs", "openssh-sftp-server", "socat", "rsync", "openssl"),
]
PROGRAMS = {
    "nfs3-load": [],
    "limits": [],
    "slow-disk": ["-lfuse3"],
    "small-buffers": ["-shared", "-fPIC"],
}
# The name under which the binary of `--beside` is installed.
BESIDE = "flitfs-beside"


def main() -> None:
    arguments = parse_arguments()
    try:
        if "BENCH_WORK" in os.environ:
            inside(arguments)
        else:
            outside(arguments)
    except BenchError as error:
        sys.exit(f"bench: {error}")


def parse_arguments() -> argparse.Namespace:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise ValueError
        return int(text)

    names = ["peers", *TABLES, *WORKLOADS]
    parser = argparse.ArgumentParser(prog="bench/run")
    parser.add_argument("only", nargs="*", help=f"tables or workloads: {', '.join(names)}")
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--seconds", type=positive, default=1, help="of one run")
    parser.add_argument("--depth", type=positive, default=16, help="calls in flight")
    parser.add_argument("--files", type=positive, default=20_000, help="of `small-files`")
    parser.add_argument("--memory", action="store_true", help="of large copies and of a mount")
    parser.add_argument("--plot", type=os.path.abspath, metavar="FILE", help="draw `peers`")
    parser.add_argument("--flitfs", metavar="FILE", help="measure this binary; build none")
    parser.add_argument("--beside", metavar="FILE", help="compare `peers` with this binary too")
    arguments = parser.parse_args()
    for name in set(arguments.only) - set(names):
        parser.error(f"{name!r} is not a table or workload")
    return arguments


def outside(arguments: argparse.Namespace) -> None:
    """Builds, then runs this again in namespaces whose processes and mounts end with it."""
    if os.geteuid():
        raise BenchError("NFS-Ganesha needs root")
    os.umask(0o022)
    run(PROJECT / "lab/need", *PACKAGES, *(["python3-matplotlib"] if arguments.plot else []))
    parent = os.environ.get("BENCH_DIR", "/var/tmp")
    with tempfile.TemporaryDirectory(prefix="flitfs-bench.", dir=parent) as work:
        install = ["cargo", "install", "--locked", "--path", PROJECT, "--root", work, "--no-track"]
        if arguments.flitfs:
            run("install", "-D", arguments.flitfs, f"{work}/bin/flitfs")
        else:
            run(*install)
        if arguments.beside:
            run("install", arguments.beside, f"{work}/bin/{BESIDE}")
        if "isolation" in chosen_tables(arguments):
            run(*install, "--example", "bucket")
        for name, flags in PROGRAMS.items():
            run("cc", "-O2", "-o", f"{work}/bin/{name}", PROJECT / f"bench/{name}.c", *flags)
        unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
        environment = os.environ | {"BENCH_WORK": work, "LC_ALL": "C.UTF-8"}
        sys.exit(subprocess.call([*unshare, *sys.argv], env=environment))


def inside(arguments: argparse.Namespace) -> None:
    prepare_namespaces()
    workloads = [name for name in arguments.only if name in WORKLOADS]
    beside = BESIDE if arguments.beside else None
    settings = Settings(
        arguments.rounds,
        arguments.seconds,
        arguments.depth,
        workloads or WORKLOADS,
        beside,
        arguments.files,
    )

    print(f"{describe_machine()}\n")
    print(f"Medians of {settings.rounds} alternating runs, ± half their range.")
    for name in chosen_tables(arguments):
        if name in TABLES:
            TABLES[name](settings)
            continue
        bars = peers.measure(settings)
        if arguments.plot:
            plot.draw(bars, Path(arguments.plot))
    if arguments.memory:
        memory.measure()
        mount.measure_memory()


def chosen_tables(arguments: argparse.Namespace) -> list[str]:
    if arguments.only:
        return [name for name in arguments.only if name not in WORKLOADS] or ["peers"]
    return [] if arguments.memory else ["peers", *TABLES]


def prepare_namespaces() -> None:
    run("ip", "link", "set", "lo", "up")
    # This carries no traffic. Without it, Ganesha rejects Bind_Addr or listens on every address.
    run("ip", "address", "add", "fd00::1/128", "dev", "lo")
    run("mount", "-t", "tmpfs", "run", "/run")
    run("mount", "--mkdir", "--bind", os.environ["BENCH_WORK"], WORK)
    os.chdir(user_directory(WORK))
    os.environ["PATH"] = f"{WORK}/bin:{os.environ['PATH']}"
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    Path("/run/rpcbind").mkdir()
    subprocess.run(["rpcbind"], check=True)


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(": ")[1] for line in lines if line.startswith("model name")), "CPU")
    file_system = run("findmnt", "--noheadings", "--output=FSTYPE", "--target", WORK).strip()
    rmem_max = int(Path("/proc/sys/net/core/rmem_max").read_text()) // 1024
    return (
        f"{run('nproc').strip()} cores of {model}, Linux {os.uname().release}, {file_system}, "
        f"rmem_max {rmem_max} KiB."
    )
