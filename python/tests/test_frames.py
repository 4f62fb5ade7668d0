"""pandas and Dask."""

import subprocess
import sys

import dask.dataframe
import fsspec
import pandas
import pytest
from distributed import Client, LocalCluster
from pandas.testing import assert_frame_equal


@pytest.fixture
def frame():
    numbers = range(40_000)
    return pandas.DataFrame(
        {"n": numbers, "part": [n % 4 for n in numbers], "text": [f"é{n}" for n in numbers]}
    )


@pytest.mark.parametrize("name", ["frame.csv", "frame.csv.gz", "frame.parquet"])
def test_pandas_writes_and_reads(server, frame, name):
    url, options = f"{server.url}/{name}", server.options(transport="roce")
    kind = name.split(".")[1]
    getattr(frame, f"to_{kind}")(url, index=False, storage_options=options)
    read = getattr(pandas, f"read_{kind}")
    assert_frame_equal(read(server.root / name), frame)
    assert_frame_equal(read(url, storage_options=options), frame)


def test_pandas_needs_no_import_for_parquet_and_may_be_imported_first(server, frame):
    frame.to_parquet(server.root / "frame.parquet")
    script = f"""
import pandas
url, options = "{server.url}/frame", {server.options()}
frame = pandas.read_parquet(url + ".parquet", storage_options=options)
import flitfs
frame.to_csv(url + ".csv", index=False, storage_options=options)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert_frame_equal(pandas.read_csv(server.root / "frame.csv"), frame)


def test_a_partition_that_is_a_symlink_is_read(server, frame):
    frame.to_parquet(server.root / "set", partition_cols=["part"])
    (server.root / "set/part=1").rename(server.root / "elsewhere")
    (server.root / "set/part=1").symlink_to("../elsewhere")
    url, options = f"{server.url}/set", server.options()
    expected = pandas.read_parquet(server.root / "set")
    assert len(expected) == len(frame)
    assert_frame_equal(pandas.read_parquet(url, storage_options=options), expected)
    for path in [url, f"{url}/*/*.parquet", f"{url}/**/*.parquet"]:
        data = dask.dataframe.read_parquet(path, storage_options=options)
        assert data.n.sum().compute(scheduler="sync") == frame.n.sum()


def test_a_partition_outside_the_export_is_an_error(server, frame):
    frame.to_parquet(server.root / "set", partition_cols=["part"])
    (server.root / "set/part=1").rename(server.home / "elsewhere")
    (server.root / "set/part=1").symlink_to("../../elsewhere")

    def check_fails(library, path):
        with pytest.raises(OSError, match="leads out of the export"):
            len(library.read_parquet(f"{server.url}/{path}", storage_options=server.options()))

    check_fails(dask.dataframe, "set")
    check_fails(dask.dataframe, "set/*/*.parquet")
    check_fails(pandas, "set")
    (server.root / "set/part=1").rename(server.root / "set/rest")
    check_fails(pandas, "set")


def test_dask_workers_read_and_write_a_partitioned_data_set_over_rdma(server, frame):
    # RDMA is all that this server offers for NFS.
    server.transports = "roce"
    server.restart()
    options = server.options(transport="roce")
    frame.to_parquet(f"{server.url}/set", partition_cols=["part"], storage_options=options)
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    )
    with cluster, Client(cluster) as client:
        data = dask.dataframe.read_parquet(f"{server.url}/set", storage_options=options)
        assert data.npartitions == 4
        for worker in client.nthreads():
            assert client.compute(data.n.sum(), workers=[worker]).result() == frame.n.sum()
        data[["n", "text"]].to_parquet(f"{server.url}/out", storage_options=options)
        url, fs = server.url, fsspec.filesystem("nfs", **options)
        used = client.run(lambda: fs.connection(url)["transport"])
        assert list(used.values()) == ["roce", "roce"]
    written = pandas.read_parquet(server.root / "out").sort_values("n", ignore_index=True)
    assert_frame_equal(written, frame[["n", "text"]], check_dtype=False)
