"""The build backend: maturin's, with the `flitfs` command added to the wheel.

maturin puts either an extension module or a program into a wheel, but not both. The setting
`cargo-args` takes the place of `--release` when the command is built.
"""

import base64
import hashlib
import json
import os
import shlex
import shutil
import stat
import subprocess
import zipfile
from collections.abc import Mapping
from pathlib import Path

import maturin
from maturin import (
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = Mapping[str, str] | None

# maturin would warn that pip does not use it.
os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    program = _build_command(config_settings)
    name: str = maturin.build_wheel(wheel_directory, config_settings, metadata_directory)
    _add_script(Path(wheel_directory, name), program)
    return name


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    program = _build_command(config_settings)
    name: str = maturin.build_editable(wheel_directory, config_settings, metadata_directory)
    _add_script(Path(wheel_directory, name), program)
    return name


def _build_command(settings: Settings) -> Path:
    command = [os.environ.get("CARGO", "cargo"), "build", "--locked", "--bin", "flitfs"]
    if not shutil.which(command[0]):
        raise SystemExit("flitfs is written in Rust, and cargo is not on the path; see rustup.rs")
    command += ["--message-format", "json-render-diagnostics"]
    command += shlex.split((settings or {}).get("cargo-args", "--release"))
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    built = (json.loads(line).get("executable") for line in output.splitlines())
    return next(Path(path) for path in built if path and Path(path).name == "flitfs")


def _add_script(wheel: Path, program: Path) -> None:
    """Add a program for the installer to put on the path, and enter it in the wheel's record."""
    data = program.read_bytes()
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
    with zipfile.ZipFile(wheel) as old:
        files = {entry: old.read(entry) for entry in old.infolist()}
    record = next(entry for entry in files if entry.filename.endswith(".dist-info/RECORD"))
    name = record.filename.replace(".dist-info/RECORD", f".data/scripts/{program.name}")
    script = zipfile.ZipInfo(name, record.date_time)
    script.external_attr = (stat.S_IFREG | 0o755) << 16
    script.compress_type = record.compress_type
    files[record] = f"{name},sha256={digest},{len(data)}\n".encode() + files[record]
    with zipfile.ZipFile(wheel, "w") as new:
        for entry, contents in {script: data, **files}.items():
            new.writestr(entry, contents)
