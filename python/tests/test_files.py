"""Reading and writing."""

import errno
import io
import os
import pickle
import random
import zipfile

import fsspec
import numpy
import pytest
from conftest import UNPRIVILEGED, noise

MIB = 1 << 20


def test_files_of_awkward_lengths_go_both_ways(server, each_fs):
    for size in [0, 1, 4097, MIB - 1, MIB, 3 * MIB + 5]:
        url, data = server.file("down", size)
        assert each_fs.cat_file(url) == data
        with each_fs.open(url) as file:
            assert (file.size, file.read(), file.read(), file.read(1)) == (size, data, b"", b"")
        each_fs.pipe_file(f"{server.url}/up", data[::-1])
        assert (server.root / "up").read_bytes() == data[::-1]


@pytest.mark.parametrize("mode", ["rb", "r+b", "wb", "w+b", "ab", "a+b"])
@pytest.mark.parametrize("block_size", [1, 5000, None])
def test_a_file_behaves_as_a_local_one(server, fs, tmp_path, mode, block_size):
    url, data = server.file("file", 5 * MIB + 17)
    (tmp_path / "model").write_bytes(data)
    chance = random.Random(f"{mode}{block_size}")

    def read_into(file, size):
        buffer = bytearray(size)
        return buffer[: file.readinto(buffer)]

    with fs.open(url, mode, block_size) as ours, open(tmp_path / "model", mode, 0) as model:
        steps = [lambda file, size: file.seek(size * 7 % len(data))]
        steps += [lambda file, size: file.seek(0, os.SEEK_END)]
        if model.readable():
            steps += [lambda file, size: file.read(size), read_into] * 6
        if model.writable():
            steps += [lambda file, size: file.write(data[size : 2 * size])] * 4
            steps += [lambda file, size: (file.flush(), file.truncate(size * 3))]
        for _ in range(120):
            step, size = chance.choice(steps), chance.randrange(1 << chance.randrange(1, 22))
            assert step(ours, size) == step(model, size)
            if "a" in mode:
                ours.flush()  # Python's buffer knows nothing of appending.
    assert (server.root / "file").read_bytes() == (tmp_path / "model").read_bytes()


def test_reading_on_sees_what_was_appended_and_stops_where_the_file_was_cut(server, fs):
    url, data = server.file("file", 4 * MIB)
    with fs.open(url) as file:
        assert b"".join(iter(lambda: file.read(50_000), b"")) == data
        with open(server.root / "file", "ab") as local:
            local.write(b"more")
        assert file.read(100) == b"more"
        os.truncate(server.root / "file", MIB + 1)
        file.seek(0)
        assert file.read(4 * MIB) == data[: MIB + 1]


@pytest.mark.parametrize("version", ["3", "4.2"])
def test_the_owner_cannot_write_a_write_protected_file(server, version):
    server.root.chmod(0o777)
    fs, url = server.fs(transport="tcp", nfs_version=version, **UNPRIVILEGED), f"{server.url}/file"
    fs.pipe(url, b"kept")
    (server.root / "file").chmod(0o444)
    for mode in ["wb", "ab", "r+b"]:
        with pytest.raises(PermissionError):
            fs.open(url, mode)
    with pytest.raises(PermissionError), fs.transaction:
        fs.pipe(url, b"changed")
    assert fs.cat(f"{server.url}/*") == {f"{server.host}/file": b"kept"}


@pytest.mark.parametrize("cache", ["blockcache", "filecache", "simplecache"])
def test_fsspec_s_caches_keep_what_was_read(server, tmp_path, cache):
    url, data = server.file("file", 3 * MIB)
    options = {"nfs": server.options(), cache: {"cache_storage": str(tmp_path)}}
    for _ in range(2):
        with fsspec.open(f"{cache}::{url}", **options) as file:
            file.seek(2 * MIB)
            assert file.read(10) == data[2 * MIB : 2 * MIB + 10]
        (server.root / "file").write_bytes(bytes(len(data)))


@pytest.mark.parametrize("cache_type", ["none", "readahead", "blockcache", "background", "all"])
def test_each_cache_type_gives_the_right_bytes(server, fs, cache_type):
    url, data = server.file("file", 100_000)
    with fs.open(url, block_size=1000, cache_type=cache_type) as file:
        for offset in random.Random(0).choices(range(len(data)), k=100):
            file.seek(offset)
            assert file.read(1500) == data[offset : offset + 1500]


def test_an_array_is_filled_in_place(server, each_fs):
    url, data = server.file("file", 3 * MIB)
    array = numpy.zeros((4, MIB // 8))
    with each_fs.open(url) as file:
        assert file.readinto(array) == 3 * MIB
        with pytest.raises(TypeError, match="read-only"):
            file.raw.readinto(b"constant")
        with pytest.raises((TypeError, ValueError), match="contiguous"):
            file.raw.readinto(array[:, ::2])
    assert array.tobytes() == data + bytes(MIB)


def test_ranges_are_slices(server, each_fs):
    files = [server.file(f"{size}", size) for size in [0, 10, 2 * MIB + 1]]
    bounds = [None, 0, 3, -4, MIB + 7, -(1 << 70), 1 << 70]
    cases = [(*file, start, end) for file in files for start in bounds for end in bounds]
    urls, _, starts, ends = map(list, zip(*cases, strict=True))
    assert each_fs.cat_ranges(urls, starts, ends) == [data[a:b] for _, data, a, b in cases]


def test_many_files_are_fetched_and_each_failure_keeps_its_place(server, fs):
    files = dict(server.file(f"many/{size}", size) for size in range(600))
    expected = {url.removeprefix("nfs://"): data for url, data in files.items()}
    assert fs.cat(f"{server.url}/many/*") == expected
    urls = [f"{server.url}/many/{name}" for name in ["5", "none", "", "6"]]
    five, missing, directory, six = fs.cat_ranges(urls, 0, None)
    assert (five, six) == (noise(5), noise(6))
    assert (type(missing), type(directory)) == (FileNotFoundError, IsADirectoryError)
    assert list(fs.cat(urls, on_error="omit").values()) == [five, six]
    with pytest.raises(FileNotFoundError):
        fs.cat(urls[:2])


def test_text_compression_and_archives(server, fs):
    url, options = f"{server.url}/new/text.gz", server.options()
    with fsspec.open(url, "wt", compression="infer", **options) as file:
        file.write("é\n" * 1000)
    with fsspec.open(url, "rt", compression="infer", **options) as file:
        assert list(file) == ["é\n"] * 1000
    with fs.open(f"{server.url}/a.zip", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("member", noise(2 * MIB))
    with fsspec.open(f"zip://member::{server.url}/a.zip", nfs=options) as file:
        assert file.read() == noise(2 * MIB)


def test_a_file_system_and_a_file_that_is_read_can_be_pickled(server, fs):
    url, data = server.file("file", 100)
    assert pickle.loads(pickle.dumps(fs)) == fs
    with fs.open(url) as file:
        file.read(10)
        assert pickle.loads(pickle.dumps(file)).read() == data[10:]
    with fs.open(url, "ab") as file, pytest.raises(TypeError):
        pickle.dumps(file)


def test_a_closed_file_refuses_everything(server, fs):
    for mode in ["wb", "rb", "r+b"]:
        file = fs.open(f"{server.url}/file", mode)
        file.close()
        file.close()
        assert file.closed and isinstance(file, io.BufferedIOBase)
        for use in [file.read, file.flush, lambda: file.write(b"x")]:  # noqa: B023
            with pytest.raises(ValueError):
                use()


def test_a_transaction_shows_all_or_nothing(server, fs):
    url, data = server.file("old", 10)
    with pytest.raises(ZeroDivisionError), fs.transaction:
        fs.pipe({url: b"changed", f"{server.url}/new": b"new"})
        raise ZeroDivisionError
    assert fs.cat(f"{server.url}/*") == {f"{server.host}/old": data}
    with fs.transaction:
        fs.pipe(url, b"changed")
        assert fs.cat(url) == data
    assert fs.cat(f"{server.url}/*") == {f"{server.host}/old": b"changed"}


def test_writes_that_a_crash_lost_are_sent_again(server, each_fs):
    data = noise(3 * MIB)
    with each_fs.open(f"{server.url}/file", "wb") as file:
        file.write(data)
        file.seek(5)
        file.write(b"later")
        file.flush()
        server.kill()
        os.truncate(server.root / "file", 0)  # As if the page cache had gone too.
        server.start()
    assert (server.root / "file").read_bytes() == data[:5] + b"later" + data[10:]


def test_close_fails_without_a_commit(server):
    fs = server.fs(transport="tcp", nfs_version=3, timeout=4)
    file = fs.open(f"{server.url}/file", "wb")
    file.write(b"data")
    file.flush()
    assert (server.root / "file").read_bytes() == b"data"
    with server.frozen(), pytest.raises(TimeoutError) as caught:
        file.close()
    assert caught.value.errno == errno.ETIMEDOUT
    assert fs.cat(f"{server.url}/file") == b"data"


def test_a_file_longer_than_what_is_kept_for_resending(server, fs):
    piece = noise(MIB + 1)
    with fs.open(f"{server.url}/file", "wb") as file:
        file.writelines([piece] * 70)
    assert fs.cat_file(f"{server.url}/file") == piece * 70
