"""The command that the wheel installs. Every other test's server is that command too."""

import os
import shutil
import subprocess
import sysconfig
from importlib import metadata
from pathlib import Path

import flitfs
import pytest

COMMAND = Path(sysconfig.get_path("scripts"), "flitfs")


def test_the_command_is_a_program_of_the_package():
    assert COMMAND in {file.locate().resolve() for file in metadata.files("flitfs")}
    with COMMAND.open("rb") as file:
        assert file.read(4) == b"\x7fELF"
    version = subprocess.check_output([COMMAND, "--version"], text=True)
    assert version == f"flitfs {flitfs.__version__}\n"


@pytest.mark.skipif(
    not (os.access("/dev/fuse", os.W_OK) and shutil.which("fusermount3")), reason="needs FUSE"
)
def test_the_command_mounts(server, tmp_path):
    _, data = server.file("file", 5000)
    mount = [COMMAND, "mount", "--transport", "tcp", server.url, tmp_path]
    assert subprocess.check_output([*mount, "--", "cat", tmp_path / "file"]) == data
