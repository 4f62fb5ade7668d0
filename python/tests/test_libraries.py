"""zarr, polars and pyarrow, used as the guide shows."""

import numpy
import polars
import pyarrow.dataset
import pyarrow.parquet
import zarr


def test_zarr_writes_and_reads_an_array(server):
    url, options = f"{server.url}/grid.zarr", server.options(auto_mkdir=True)
    values = numpy.arange(400).reshape(20, 20)
    array = zarr.create_array(
        url, shape=values.shape, chunks=(10, 10), dtype=values.dtype, storage_options=options
    )
    array[:] = values
    assert (zarr.open_array(server.root / "grid.zarr")[:] == values).all()
    assert (zarr.open_array(url, mode="r", storage_options=options)[5:15] == values[5:15]).all()


def test_pyarrow_writes_a_data_set_that_polars_scans(server, fs):
    table = pyarrow.table({"city": ["Oslo", "Lima"], "degrees": [4, 22]})
    path = f"{server.host}/weather"
    pyarrow.parquet.write_to_dataset(table, path, partition_cols=["city"], filesystem=fs)
    local = pyarrow.dataset.dataset(server.root / "weather", partitioning="hive")
    remote = pyarrow.dataset.dataset(path, filesystem=fs, partitioning="hive")
    assert remote.to_table().equals(local.to_table())
    warm = polars.scan_pyarrow_dataset(remote).filter(polars.col("degrees") > 10)
    assert warm.collect().rows() == [(22, "Lima")]


def test_polars_writes_and_reads_an_open_file(server, fs):
    frame = polars.DataFrame({"n": range(1000)})
    with fs.open(f"{server.url}/frame.parquet", "wb") as file:
        frame.write_parquet(file)
    assert polars.read_parquet(server.root / "frame.parquet").equals(frame)
    with fs.open(f"{server.url}/frame.parquet") as file:
        assert polars.read_parquet(file).equals(frame)
