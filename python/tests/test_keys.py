"""A server that knows its callers by their keys."""

import os
import subprocess

import flitfs
import fsspec
import pytest
from conftest import Server


@pytest.fixture
def become(tmp_path, monkeypatch):
    """Takes on the key of a user, and returns its public half."""

    def become(user):
        flitfs.disconnect()
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / user))
        return subprocess.check_output([os.environ["FLITFS"], "key"], text=True).strip()

    return become


def test_only_allowed_keys_get_in_and_only_to_a_trusted_server(tmp_path, become):
    colleague, own = become("colleague"), become("me")
    with Server(tmp_path / "server") as server:
        server.restart(server.root, "--allow-key", colleague, "--clear-rdma")
        (server.root / "file").write_bytes(b"data")

        def read(**options):
            fs = fsspec.filesystem("nfs", skip_instance_cache=True, **options)
            return fs.cat_file(f"{server.url}/file")

        assert read() == read(transport="iwarp", clear_rdma=True) == b"data"

        become("colleague")
        with pytest.raises(OSError, match="server_key"):
            read()
        assert read(server_key=own) == b"data"

        become("stranger")
        with pytest.raises(PermissionError, match="--allow-key"):
            read(server_key=own)
