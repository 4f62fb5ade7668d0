"""Whether memory grows with the size of a copy."""

from . import report, servers
from .exports import EXPORT
from .system import AS_USER, WORK, run


def measure() -> None:
    report.table("Peak RSS of a copy over RoCE, in MiB", "File", "`cp` up", "`cp` down", "Server")
    local = WORK / "large"
    for gib in (1, 10):
        run(*AS_USER, "dd", "if=/dev/zero", f"of={local}", "bs=1M", f"count={gib}k")
        with servers.flitfs() as server:
            up = peak_mib(local, server.url("large"))
            local.unlink()
            down = peak_mib(server.url("large"), local)
            peaks = (up, down, server.process.memory_mib("VmHWM"))
            report.row(f"{gib} GiB", *(f"{peak:.1f}" for peak in peaks))
        local.unlink()
        (EXPORT / "large").unlink()


def peak_mib(source: object, dest: object) -> float:
    peak = WORK / "peak"
    run("time", "-f%M", "-o", peak, *AS_USER, "flitfs", "cp", "--transport", "roce", source, dest)
    return int(peak.read_text()) / 1024
