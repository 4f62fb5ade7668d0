"""The verbs server beside nfsd, both inside the lab's guest and read by its kernel over rxe."""

import json
import os
import shutil
from functools import partial

from . import report
from .load import Settings
from .system import PROJECT, WORK, run

LAB = ("env", f"LAB_NAME=flitfs-bench-{os.getpid()}", PROJECT / "lab/lab")
JOBS = {"1 MiB, MiB/s": "read --bs=1m", "4 KiB, calls/s": "randread --bs=4k"}
SETUP = """set -e
cp /share/flitfs /usr/bin/
dd if=/dev/zero of=/export/file bs=1M count=256 conv=fsync status=none
flitfs serve /export --listen 10.77.0.2 --allow 10.77.0.2 --transport verbs \
    --port 12049 --rdma-port 12050 --ready-file /run/ready &>/run/flitfs.log &
until [ -e /run/ready ]; do kill -0 $!; sleep 0.2; done
mkdir /mnt/nfsd /mnt/flitfs
mount -t nfs -o rdma,vers=4.2,port=20049 10.77.0.2:/export /mnt/nfsd
mount -t nfs -o rdma,vers=4.2,port=12050 10.77.0.2:/ /mnt/flitfs
"""


def measure(settings: Settings) -> None:
    title = "Linux on rxe, emulated: fio's direct reads over NFSv4.2"
    report.table(title, "Workload", "nfsd", "flitfs, verbs", "Times nfsd")
    try:
        run(*LAB, "up", "rxe")
        shutil.copy(WORK / "bin/flitfs", run(*LAB, "share").strip())
        run(*LAB, "guest", SETUP)
        for name, job in JOBS.items():
            read = partial(fio, settings, job)
            rates = settings.alternate({side: partial(read, side) for side in ("nfsd", "flitfs")})
            times = report.times(rates["flitfs"], rates["nfsd"])
            report.row(name, report.spread(rates["nfsd"]), report.spread(rates["flitfs"]), times)
    finally:
        run(*LAB, "down")


def fio(settings: Settings, job: str, mount: str) -> float:
    """Reads a second."""
    output = run(
        *LAB,
        "guest",
        f"fio --name=job --filename=/mnt/{mount}/file --readonly --direct=1 --rw={job}"
        f" --ioengine=libaio --iodepth={settings.depth} --time_based"
        f" --runtime={3 * settings.seconds} --output-format=json",
    )
    return float(json.loads(output)["jobs"][0]["read"]["iops"])
