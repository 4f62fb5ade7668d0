"""Commands, processes and mounts."""

import contextlib
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

Command = Sequence[object]

PROJECT = Path(__file__).resolve().parents[2]
# Where the working directory is mounted inside the namespaces. ganesha.conf names it too.
WORK = Path("/run/bench")
AS_USER = ("setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups")
MIB = 1 << 20


class BenchError(Exception):
    """A step failed, so that there is no figure to print."""


def run(*command: object, stdin: str = "") -> str:
    """Runs a command to its end and returns its output."""
    words = [str(word) for word in command]
    done = subprocess.run(words, input=stdin, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BenchError(f"{' '.join(words)}\n{done.stdout}{done.stderr}")
    return done.stdout


def timed(*command: object) -> float:
    """The seconds that a command takes."""
    start = time.monotonic()
    run(*command)
    return time.monotonic() - start


class Process:
    """A command in the background, which ends with its `with` block."""

    def __init__(self, command: Command, log: Path) -> None:
        self.log = log
        with log.open("w") as output:
            words = [str(word) for word in command]
            self.child = subprocess.Popen(
                words, stdin=subprocess.PIPE, stdout=output, stderr=output
            )

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self.child.terminate()
        self.child.wait()

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 60
        while not is_ready():
            self.ensure_running()
            if time.monotonic() > deadline:
                raise BenchError(f"{self.child.args!r} is not ready\n{self.log.read_text()}")
            time.sleep(0.05)

    def ensure_running(self) -> None:
        if self.child.poll() is not None:
            raise BenchError(f"{self.child.args!r} ended\n{self.log.read_text()}")

    def cpu_seconds(self) -> float:
        # What clock_getcpuclockid(3) returns on Linux: the time of all threads, dead ones too.
        return time.clock_gettime(~self.child.pid << 3 | 2)

    def memory_mib(self, field: str) -> float:
        """VmRSS or VmHWM."""
        lines = Path(f"/proc/{self.child.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def user_directory(path: Path) -> Path:
    run("install", "-d", "-o", "nobody", "-g", "nogroup", path)
    return path


@contextlib.contextmanager
def mounted(kind: str, options: str, path: Path) -> Iterator[Path]:
    run("mount", "--mkdir", "-t", kind, "-o", options, kind, path)
    try:
        yield user_directory(path)
    finally:
        run("umount", "--lazy", path)
