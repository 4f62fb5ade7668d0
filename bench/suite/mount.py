"""`flitfs mount` beside sshfs without encryption, and beside the kernel's client."""

import contextlib
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from . import exports, report, servers
from .exports import EXPORT
from .guest import LAB
from .load import Settings
from .system import AS_USER, WORK, Command, Process, run, timed, user_directory

FILES = 20_000
# The emulated guest takes over a millisecond for each file.
GUEST_FILES = 2_000
# How OpenSSH's sftp-server gets its data on each port: from socat, or from the socket itself.
SFTP_PORTS = {"sshfs, relayed": (2222, ""), "sshfs, direct": (2223, ",nofork")}
MOUNT_POINT = WORK / "mnt"
WRITE = f"dd if=/dev/zero of={MOUNT_POINT}/new bs=1M"
# GNU tar reads no data if its archive is /dev/null.
TAR = "tar -cf - -C {} . | cat >/dev/null"


def measure(settings: Settings) -> None:
    file, tree = exports.large_file(), exports.small_files("tree", FILES)
    workloads = {
        "Read 1 GiB": f"dd if={MOUNT_POINT / file.name} of=/dev/null bs=1M",
        "Write 1 GiB, with `fsync`": f"{WRITE} count=1k conv=fsync",
        f"`tar` of {FILES:,} files": TAR.format(MOUNT_POINT / tree.name),
    }
    ratios = [f"Times {name}" for name in SFTP_PORTS]
    report.table("Fresh mounts, in seconds", "Workload", "Local", *SFTP_PORTS, "flitfs", *ratios)
    with servers.flitfs() as server, contextlib.ExitStack() as stack:
        mounts = {name: stack.enter_context(sftp_server(*it)) for name, it in SFTP_PORTS.items()}
        mounts["flitfs"] = mount_command(server)
        exports.settle(file)
        run("bash", "-c", TAR.format(tree))
        for title, script in workloads.items():
            runs = {name: partial(time_on_fresh_mount, it, script) for name, it in mounts.items()}
            local = partial(time_script, script.replace(str(MOUNT_POINT), str(EXPORT)))
            times = settings.alternate({"local": local} | runs)
            row(title, times, *SFTP_PORTS)


def measure_in_guest(settings: Settings) -> None:
    tree = exports.small_files("guest-tree", GUEST_FILES)
    title = "Fresh mounts in the emulated guest, at a round trip of 2 ms, in seconds"
    report.table(title, "Workload", "Kernel", "flitfs", "Times as fast")
    mounts = {
        "kernel": "mount -t nfs -o vers=4.2,port=2049 10.77.0.1:/ /mnt",
        "flitfs": "flitfs mount nfs://10.77.0.1/ /mnt --transport tcp",
    }

    def time(mount: str) -> float:
        run(*LAB, "guest", mount)
        script = f"TIMEFORMAT=%R; {{ time {TAR.format(f'/mnt/{tree.name}')}; }} 2>&1"
        seconds = float(run(*LAB, "guest", f"set -o pipefail; {script}"))
        run(*LAB, "guest", "umount /mnt")
        return seconds

    try:
        run(*LAB, "up", "rxe")
        shutil.copy(WORK / "bin/flitfs", run(*LAB, "share").strip())
        run(*LAB, "guest", "cp /share/flitfs /usr/bin/ && modprobe fuse")
        run(*LAB, "guest", "tc qdisc add dev eth0 root netem delay 2ms")
        with servers.flitfs(prefix=(*LAB, "host", *AS_USER), address="10.77.0.1"):
            times = settings.alternate({name: partial(time, it) for name, it in mounts.items()})
        row(f"`tar` of {GUEST_FILES:,} files", times, "kernel")
    finally:
        run(*LAB, "down")


def measure_memory() -> None:
    report.table("Peak RSS of a mount, in MiB", "Workload", "`flitfs mount`")
    million = user_directory(EXPORT) / "million"
    for number in range(1000):
        directory = million / str(number)
        directory.mkdir(parents=True)
        for name in range(1000):
            (directory / str(name)).touch()
    workloads = {
        "`find -ls` of a million files": f"find {MOUNT_POINT / million.name} -ls >/dev/null",
        "Write 10 GiB": f"{WRITE} count=10k",
    }
    with servers.flitfs() as server:
        for title, script in workloads.items():
            with mounted(mount_command(server)) as process:
                run(*AS_USER, "bash", "-c", script)
                report.row(title, f"{process.memory_mib('VmHWM'):.0f}")
    (EXPORT / "new").unlink()
    shutil.rmtree(million)


def row(title: str, times: dict[str, list[float]], *rivals: str) -> None:
    ratios = [report.times(times[rival], times["flitfs"]) for rival in rivals]
    report.row(title, *(report.spread(it, 2) for it in times.values()), *ratios)


def mount_command(server: servers.Server) -> Command:
    return ["flitfs", "mount", "--foreground", server.url(""), MOUNT_POINT, *server.options]


def time_on_fresh_mount(mount: Command, script: str) -> float:
    with mounted(mount):
        return time_script(script)


def time_script(script: str) -> float:
    seconds = timed(*AS_USER, "bash", "-o", "pipefail", "-c", script)
    (EXPORT / "new").unlink(missing_ok=True)
    run("sync", "--file-system", EXPORT)
    return seconds


@contextlib.contextmanager
def mounted(command: Command) -> Iterator[Process]:
    """The process of a mount that an ordinary user has made."""
    user_directory(MOUNT_POINT)
    with Process([*AS_USER, *command], WORK / "mount.log") as process:
        process.wait_until(lambda: f" {MOUNT_POINT} " in Path("/proc/self/mounts").read_text())
        yield process
        run("umount", MOUNT_POINT)
        process.child.wait()


@contextlib.contextmanager
def sftp_server(port: int, options: str) -> Iterator[Command]:
    """Serves SFTP without ssh. Yields the command that mounts the export from it."""
    listen = f"TCP-LISTEN:{port},bind=127.0.0.1,reuseaddr,fork,nodelay"
    command = [*AS_USER, "socat", listen, f"EXEC:/usr/lib/openssh/sftp-server{options}"]
    with Process(command, WORK / f"sftp-{port}.log") as process:
        process.wait_until(partial(servers.is_listening, port))
        yield ["sshfs", "-f", "-o", f"directport={port}", f"127.0.0.1:{EXPORT}", MOUNT_POINT]
