"""fsspec's own suite."""

import posixpath
import tempfile
from pathlib import Path

import pytest
from conftest import Server
from fsspec.tests import abstract


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as server:
        yield server


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self, server):
        return server.fs(transport="roce", auto_mkdir=True)

    @pytest.fixture
    def fs_join(self):
        return posixpath.join

    @pytest.fixture
    def fs_path(self, server):
        return f"{server.host}/{Path(tempfile.mkdtemp(dir=server.root)).name}"


class TestCopy(abstract.AbstractCopyTests, Fixtures):
    pass


class TestGet(abstract.AbstractGetTests, Fixtures):
    pass


class TestPut(abstract.AbstractPutTests, Fixtures):
    pass


class TestOpen(abstract.AbstractOpenTests, Fixtures):
    pass


class TestPipe(abstract.AbstractPipeTests, Fixtures):
    pass
