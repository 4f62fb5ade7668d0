"""Patterns, symlinks and modes in operations on whole trees."""

import errno
import glob
import os
import re
import stat
import struct
import tempfile
import urllib.request
from pathlib import Path

import pytest
from conftest import Server, unprivileged


def make(root, files):
    """Makes a file for each value that is bytes, and a symlink for each that is text."""
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(value, bytes):
            (root / name).write_bytes(value)
        else:
            (root / name).symlink_to(value)


def contents(root):
    """The opposite of `make`."""
    return {
        str(path.relative_to(root)): os.readlink(path) if path.is_symlink() else path.read_bytes()
        for path in root.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("name", ["run[1]", "run?", "run*"])
def test_a_name_that_exists_is_no_pattern(server, fs, tmp_path, name):
    make(server.root, {f"{name}/file": b"meant", "run1/file": b"other"})
    make(tmp_path, {f"{name}/file": b"meant", "run1/file": b"other"})
    url = f"{server.url}/{name}"
    assert fs.cat(f"{url}/file") == b"meant"
    assert fs.cat(f"{url}/f*") == {f"{server.host}/{name}/file": b"meant"}
    fs.get(url, str(tmp_path / "got"), recursive=True)
    assert contents(tmp_path / "got") == {"file": b"meant"}
    fs.put(str(tmp_path / name), f"{server.url}/put", recursive=True)
    fs.copy(url, f"{server.url}/copied", recursive=True)
    fs.mv(url, f"{server.url}/moved", recursive=True)
    fs.copy(f"{server.url}/moved", url, recursive=True)
    fs.rm(url, recursive=True)
    made = {f"{directory}/file": b"meant" for directory in ["put", "copied", "moved"]}
    assert contents(server.root) == made | {"run1/file": b"other"}


def test_brackets_alone_are_a_pattern_only_where_nothing_can_be_lost(server, fs):
    make(server.root, {"run1/file": b"other", "run[2]/file": b""})
    url = f"{server.url}/run[1]"
    assert fs.cat(f"{url}/file") == {f"{server.host}/run1/file": b"other"}
    for change in [lambda: fs.rm(url, recursive=True), lambda: fs.mv(url, f"{server.url}/new")]:
        with pytest.raises(FileNotFoundError):
            change()
    fs.rm(glob.escape(f"{server.url}/run[2]"), recursive=True)
    assert contents(server.root) == {"run1/file": b"other"}


def test_a_file_that_is_named_like_a_pattern_hides_no_other_from_glob(server, fs):
    make(server.root, {"*.csv": b"", "a.csv": b""})
    assert fs.glob(f"{server.url}/*.csv") == [f"{server.host}/*.csv", f"{server.host}/a.csv"]


def test_find_enters_symlinks_but_goes_round_no_circle(server, fs):
    files = {"set/a/file": b"1", "set/a/up": "..", "set/b": "../other", "set/top": ".."}
    make(server.root, files | {"other/file": b"22", "other/back": "../set/b"})
    found = fs.find(f"{server.url}/set", detail=True)
    assert {name.removeprefix(f"{server.host}/set/"): it["type"] for name, it in found.items()} == {
        "a/file": "file",
        "a/up": "link",
        "b/back": "link",
        "b/file": "file",
        "top": "link",
    }
    assert len(fs.glob(f"{server.url}/set/**/file")) == 2


def test_find_does_not_take_every_route_through_a_web_of_symlinks(server, fs):
    links = {f"{level}/{name}": f"../{level + 1}" for level in range(7) for name in "ab"}
    make(server.root, links | {"7/file": b""})
    found = fs.find(f"{server.url}/0")
    assert 0 < sum(path.endswith("/file") for path in found) <= 32


def test_patterns_of_rm_and_mv_go_through_no_symlink(server, fs):
    make(server.root, {"tree/real/file": b"", "tree/link": "../outside", "outside/file": b"kept"})
    fs.mv(f"{server.url}/tree/*/file", f"{server.url}/tree/moved/")
    fs.rm(f"{server.url}/tree/**/file")
    assert contents(server.root) == {"tree/link": "../outside", "outside/file": b"kept"}


def test_rm_with_maxdepth_keeps_what_lies_deeper(server, fs):
    kept = {"tree/a/deep/file": b"", "outside/file": b""}
    make(server.root, kept | {"tree/a/file": b"", "tree/b/file": b"", "tree/link": "../outside"})
    fs.rm(f"{server.url}/tree", recursive=True, maxdepth=2)
    assert contents(server.root) == kept
    assert os.listdir(server.root / "tree") == ["a"]


def test_rm_with_maxdepth_empties_no_export(server, fs):
    files = {"file": b"", "dir/file": b""}
    make(server.root, files)
    for path in [server.url, f"{server.url}/dir/..", f"{server.url}/dir/."]:
        with pytest.raises(OSError):
            fs.rm(path, recursive=True, maxdepth=2)
    assert contents(server.root) == files


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_mv_loses_no_file_to_itself_or_its_symlink(server, fs, host):
    files = {"dir/file": b"only copy", "link": "dir/file"}
    make(server.root, files)
    other = f"nfs://{host}:{server.ports['tcp_port']}"
    for source, dest in [("link", "dir/file"), ("dir", "dir/below")]:
        with pytest.raises(OSError) as caught:
            fs.mv(f"{server.url}/{source}", f"{other}/{dest}")
        assert caught.value.errno == errno.EINVAL
    fs.mv(f"{server.url}/dir/file", f"{other}/dir/file")
    assert contents(server.root) == files


def test_mv_between_servers_keeps_modes_and_symlinks(server, fs, tmp_path):
    files = {"tree/dir/file": b"data", "tree/link": "dir/file", "file": b"new"}
    make(server.root, files)
    (server.root / "tree/dir").chmod(0o700)
    with Server(tmp_path) as other:
        make(other.root, {"file": b"old"})
        fs.mv(f"{server.url}/tree", other.url)
        fs.mv(f"{server.url}/file", f"{other.url}/file")
        assert (contents(other.root), os.listdir(server.root)) == (files, [])
        assert mode(other.root / "tree/dir") == 0o700

        os.mkfifo(other.root / "tree/pipe")
        with pytest.raises(OSError, match="pipe"):
            fs.mv(f"{other.url}/tree", server.url)
        assert (contents(other.root), os.listdir(server.root)) == (files, [])


@pytest.mark.parametrize("method", ["get", "put", "copy"])
def test_a_second_copy_writes_nothing_through_a_symlink_of_the_first(server, fs, method):
    source, dest = server.root / "source", server.root / "dest"
    paths = f"{server.root if method == 'put' else server.url}/source/"
    to = f"{server.root if method == 'get' else server.url}/dest"
    make(source, {"one/file": b"1", "latest": "one", "same": "one", "next": "one", "none": "x"})
    getattr(fs, method)(paths, to, recursive=True)
    assert contents(dest) == contents(source)
    for name in ["latest", "next", "none"]:
        (source / name).unlink()
    make(source, {"latest/file": b"2", "next": b"3", "none": b"4"})
    getattr(fs, method)(paths, to, recursive=True)
    assert contents(dest) == contents(source)


def test_copies_between_listed_names_happen_in_turn(server, fs):
    make(server.root, {str(number): b"%d" % number for number in range(8)})
    urls = [f"{server.url}/{number}" for number in reversed(range(9))]
    fs.copy(urls[1:], urls[:-1])
    assert contents(server.root) == {str(n): b"%d" % max(0, n - 1) for n in range(9)}


def test_put_raises_at_a_directory_that_it_cannot_read(server, fs):
    fs.connection(server.url)
    with unprivileged(), tempfile.TemporaryDirectory() as top:
        make(Path(top), {"open/file": b"", "open/closed/file": b""})
        os.chmod(f"{top}/open/closed", 0)
        for source in [top, f"{top}/*", f"{top}/**", [top]]:
            with pytest.raises(PermissionError):
                fs.put(source, f"{server.url}/up", recursive=True)


def test_copies_and_transactions_open_nothing_to_more_people(server, fs, tmp_path):
    url, data = server.file("private/file", 5)
    (server.root / "private").chmod(0o700)
    old = [tmp_path / "got", *(server.root / name for name in ["put", "copied", "piped"])]
    for path in old:
        path.touch(0o600)
    fs.get(url, str(tmp_path / "got"))
    fs.put(str(server.root / "private/file"), f"{server.url}/put")
    fs.copy(url, f"{server.url}/copied")
    with fs.transaction:
        fs.pipe(f"{server.url}/piped", data)
        fs.put(str(tmp_path / "got"), f"{server.url}/new")
    for path in [*old, server.root / "new"]:
        assert (mode(path), path.read_bytes()) == (0o600, data), path
    fs.get(f"{server.url}/private", str(tmp_path), recursive=True)
    assert mode(tmp_path / "private") == 0o700


def test_a_private_directory_stays_private_in_a_copy_of_some_of_its_files(server, fs, tmp_path):
    make(server.root, {"tree/private/file": b"", "tree/file": b""})
    (server.root / "tree/private").chmod(0o700)
    fs.get(f"{server.url}/tree", str(tmp_path / "depth"), recursive=True, maxdepth=2)
    fs.get(f"{server.url}/tree/**", str(tmp_path / "pattern"))
    assert mode(tmp_path / "depth/private") == mode(tmp_path / "pattern/private") == 0o700


def test_directories_that_are_copied_to_one_name_keep_the_narrower_mode(server, fs):
    make(server.root, {"a/same/file": b"", "b/same/other": b""})
    (server.root / "a/same").chmod(0o700)
    fs.copy([f"{server.url}/a/same", f"{server.url}/b/same"], f"{server.url}/to/", recursive=True)
    assert mode(server.root / "to/same") == 0o700


def share_with_one_user(path):
    # user::rwx, user:1234:rwx, group::---, mask::rwx, other::---
    entries = [(1, 7, -1), (2, 7, 1234), (4, 0, -1), (16, 7, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(path, "system.posix_acl_access", acl)


@pytest.mark.parametrize("access", ["overwrite", "create"])
def test_put_gives_the_mask_of_an_acl_to_no_group(server, fs, tmp_path, access):
    make(tmp_path, {"dir/file": b"secret"})
    for name in ["dir", "dir/file"]:
        share_with_one_user(tmp_path / name)
    fs.put(str(tmp_path / "dir"), server.url, recursive=True, mode=access)
    assert mode(server.root / "dir") == mode(server.root / "dir/file") == 0o700


def test_get_and_transactions_give_the_mask_of_an_acl_to_no_group(server, each_fs, tmp_path):
    make(server.root, {"dir/file": b"secret"})
    for name in ["dir", "dir/file"]:
        share_with_one_user(server.root / name)
    each_fs.get(f"{server.url}/dir", str(tmp_path), recursive=True)
    with each_fs.transaction:
        each_fs.pipe(f"{server.url}/dir/file", b"new secret")
    assert mode(tmp_path / "dir") == mode(server.root / "dir/file") == 0o700


def test_a_private_file_that_is_put_in_a_transaction_stays_private(server, fs, tmp_path):
    url, _ = server.file("file", 5)
    (server.root / "file").chmod(0o664)
    (tmp_path / "file").touch(0o600)
    with fs.transaction:
        fs.put(str(tmp_path / "file"), url)
    assert mode(server.root / "file") == 0o600


@pytest.fixture
def calls_of(server):
    """Counts the NFS calls that a method makes."""

    def count():
        with urllib.request.urlopen(metrics) as reply:
            counts = re.findall(rb"^\w*_calls_total{.*} (\d+)$", reply.read(), re.MULTILINE)
        return sum(map(int, counts))

    def calls_of(method, *args, **options):
        before = count()
        method(*args, **options)
        return count() - before

    server.restart(server.root, "--rw", "--no-root-squash", "--metrics", "127.0.0.1:0")
    metrics = f"http://127.0.0.1:{server.ports['metrics_port']}/metrics"
    return calls_of


def test_du_makes_no_more_calls_than_find(server, calls_of):
    make(server.root, {f"{number % 3}/{number}": b"abc" for number in range(90)})
    fs = server.fs(transport="tcp", nfs_version=3)
    assert fs.du(server.url) == 270
    assert 0 < calls_of(fs.du, server.url) <= calls_of(fs.find, server.url) < 20


def test_many_files_take_few_calls_each(server, calls_of, tmp_path):
    make(tmp_path, {str(number): b"abc" for number in range(40)})
    fs, url = server.fs(transport="tcp", nfs_version=3), f"{server.url}/run[1]/"
    fs.put(f"{tmp_path}/", url, recursive=True)
    paths = fs.find(url)
    assert calls_of(fs.put, f"{tmp_path}/", url, recursive=True) < 11 * len(paths)
    assert calls_of(fs.cat, paths) < 4 * len(paths)
    assert calls_of(fs.rm, paths) < 4 * len(paths)
