"""Paths, directories, copies and errors."""

import errno
import os
import socket
import stat

import fsspec
import pytest
from conftest import Server, noise
from fsspec.callbacks import Callback


def test_names_are_bytes_and_taken_literally(server, each_fs, tmp_path):
    names = sorted(os.fsdecode(name) for name in [b"\xff\xfe", b"a%20b #?", b"\xc3\xa9", b"a\nb"])
    for name in names:
        each_fs.pipe_file(f"{server.url}/{name}", os.fsencode(name))
    assert sorted(os.listdir(server.root)) == names
    assert each_fs.ls(server.url, detail=False) == [f"{server.host}/{name}" for name in names]
    each_fs.get(f"{server.url}/", str(tmp_path), recursive=True)
    assert all((tmp_path / name).read_bytes() == os.fsencode(name) for name in names)
    with pytest.raises(FileNotFoundError) as caught:
        each_fs.info(f"{server.url}/\udc80")
    assert caught.value.filename == f"{server.url}/\udc80"


def test_errors_are_the_usual_ones(server, each_fs):
    fs, url = each_fs, server.url
    server.file("dir/file", 1)
    (server.root / "loop").symlink_to("loop")
    for number, kind, attempt in [
        (errno.ENOENT, FileNotFoundError, lambda: fs.open(f"{url}/none")),
        (errno.ENOENT, FileNotFoundError, lambda: fs.open(f"{url}/none/new", "wb")),
        (errno.ENOENT, FileNotFoundError, lambda: fs.rm(f"{url}/none", recursive=True)),
        (errno.EEXIST, FileExistsError, lambda: fs.open(f"{url}/dir/file", "xb")),
        (errno.EEXIST, FileExistsError, lambda: fs.makedirs(f"{url}/dir")),
        (errno.EISDIR, IsADirectoryError, lambda: fs.open(f"{url}/dir")),
        (errno.EISDIR, IsADirectoryError, lambda: fs.open(f"{url}/dir", "wb")),
        (errno.EISDIR, IsADirectoryError, lambda: fs.rm(f"{url}/dir")),
        (errno.ENOTDIR, NotADirectoryError, lambda: fs.info(f"{url}/dir/file/x")),
        (errno.ENOTDIR, NotADirectoryError, lambda: fs.rmdir(f"{url}/dir/file")),
        (errno.ENOTEMPTY, OSError, lambda: fs.rmdir(f"{url}/dir")),
        (errno.ENAMETOOLONG, OSError, lambda: fs.touch(f"{url}/{'x' * 300}")),
        (errno.ELOOP, OSError, lambda: fs.cat_file(f"{url}/loop")),
        (errno.EBUSY, OSError, lambda: fs.rm(url, recursive=True)),
        (errno.EINVAL, OSError, lambda: fs.mv(f"{url}/dir", f"{url}/dir/below")),
    ]:
        with pytest.raises(OSError) as caught:
            attempt()
        assert (caught.value.errno, caught.type) == (number, kind)
    assert (server.root / "dir/file").exists()


def test_refusals(server, fs):
    url, data = server.file("closed/file", 1)
    server.root.chmod(0o755)
    (server.root / "closed").chmod(0o700)
    stranger = server.fs(transport="tcp", uid=4321, gid=4321)
    for attempt in [stranger.open, stranger.exists, lambda _: stranger.find(server.url)]:
        with pytest.raises(PermissionError):
            attempt(url)
    assert stranger.glob(f"{server.url}/*/*") == []
    server.restart(server.root, "--no-root-squash")
    with pytest.raises(OSError, match="read-only") as caught:
        fs.open(url, "wb")
    assert (caught.value.errno, fs.cat(url)) == (errno.EROFS, data)


def test_a_server_that_is_down_is_not_taken_for_an_empty_one(fs):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"nfs://127.0.0.1:{unused.getsockname()[1]}/dir"
        for look in [fs.exists, fs.isdir, fs.isfile, fs.find, lambda url: fs.glob(f"{url}/*")]:
            with pytest.raises(ConnectionRefusedError):
                look(url)


def test_bad_arguments_are_named(server, fs):
    wrong = dict(transport="udp", nfs_version=4, uid=-1, timeout=0, udp_port=0, connections=17)
    for name, value in wrong.items():
        with pytest.raises(ValueError, match=name):
            fsspec.filesystem("nfs", **{name: value})
    with pytest.raises(TypeError, match="trnasport"):
        fsspec.filesystem("nfs", trnasport="tcp")
    for path, fault in [
        ("/a", "no server"),
        ("127.0.0.1:x/", "port"),
        (f"{server.url}/\0", "null"),
    ]:
        with pytest.raises(ValueError, match=fault):
            fs.ls(path)
    url, data = server.file("file", 5)
    with pytest.raises(TypeError):
        fs.pipe_file(url, "text")
    with pytest.raises(ValueError, match="mode"):
        fs.open(url, "wrb")
    assert fs.cat(url) == data


def test_info_agrees_with_stat_and_the_umask_applies(server, fs):
    umask = os.umask(0o027)
    try:
        fs.mkdir(f"{server.url}/a/b")
        fs.pipe(f"{server.url}/a/file", b"abc")
    finally:
        os.umask(umask)
    os.utime(server.root / "a/file", (5, 5))
    directory, file = fs.ls(f"{server.url}/a")
    assert (directory["type"], directory["mode"]) == ("directory", stat.S_IFDIR | 0o750)
    assert (file["size"], file["mode"], file["mtime"]) == (3, stat.S_IFREG | 0o640, 5)
    assert [file] == [fs.info(file["name"])] == fs.ls(file["name"])
    fs.touch(file["name"], truncate=False)
    assert fs.modified(file["name"]).year > 2000 and fs.sizes([file["name"]]) == [3]


def test_ls_get_and_rm_take_symlinks_to_files_as_files_and_enter_no_other(server, fs, tmp_path):
    _, data = server.file("outside/file", 5)
    (server.root / "tree").mkdir()
    for name, target in dict(file="../outside/file", dir="../outside", none="none").items():
        (server.root / "tree" / name).symlink_to(target)
    listed = fs.ls(f"{server.url}/tree")
    assert [(it["type"], it["islink"]) for it in listed] == [
        ("link", True),
        ("file", True),
        ("link", True),
    ]
    fs.get(f"{server.url}/tree", str(tmp_path), recursive=True)
    assert (tmp_path / "tree/file").read_bytes() == data
    assert os.readlink(tmp_path / "tree/dir") == "../outside"
    fs.rm(f"{server.url}/tree/dir", recursive=True)
    fs.rm(f"{server.url}/tree/**", recursive=True)
    assert fs.find(server.url) == [f"{server.host}/outside/file"]


def test_mv_renames(server, fs):
    for name in ["a/1", "a/2", "b/1"]:
        server.file(name, 3)
    inode = (server.root / "a/1").stat().st_ino
    with pytest.raises(ValueError, match="same name"):
        fs.mv(f"{server.url}/*/1", f"{server.url}/a")
    fs.mv(f"{server.url}/a", f"{server.url}/c", recursive=True)
    fs.mv(f"{server.url}/c/*", f"{server.url}/d")
    fs.mv(f"{server.url}/d/2", f"{server.url}/b")
    assert fs.find(server.url) == [f"{server.host}/{name}" for name in ["b/1", "b/2", "d/1"]]
    assert (server.root / "d/1").stat().st_ino == inode


def test_each_url_means_its_own_server(server, fs, tmp_path):
    with Server(tmp_path) as other:
        url, data = server.file("dir/file", 3 << 20)
        fs.copy(f"{server.url}/dir", other.url, recursive=True)
        assert (other.root / "dir/file").read_bytes() == data
        with pytest.raises(OSError) as caught:
            fs.link(url, f"{other.url}/file")
        assert caught.value.errno == errno.EXDEV
        assert fs.exists(url) and not fs.exists(f"{other.url}/file")


def test_each_path_goes_to_the_export_that_holds_it(server):
    server.file("inner/file", 1)
    server.root.chmod(0o755)
    exports, common = server.home / "exports", "insecure,no_root_squash"
    lines = f"{server.root} 127.0.0.1(ro,{common})", f"{server.root}/inner 127.0.0.1(rw,{common})"
    exports.write_text("\n".join(lines))
    server.restart("--exports", exports)
    fs, outer = server.fs(transport="tcp", nfs_version=3), f"{server.url}{server.root}"
    with pytest.raises(OSError, match="read-only"):
        fs.touch(f"{outer}/new")
    fs.pipe(f"{outer}/inner/file", b"new")
    assert (server.root / "inner/file").read_bytes() == b"new"
    assert not fs.exists(f"{server.url}/in/no/export")


@pytest.mark.parametrize("version", ["3", "4.2"])
def test_a_file_that_is_too_large_or_gone_has_its_own_errno(server, version):
    fs = server.fs(transport="tcp", nfs_version=version)
    with pytest.raises(OSError) as caught, fs.open(f"{server.url}/large", "wb") as file:
        file.seek((1 << 63) - 1)
        file.write(b"past the end")
    assert caught.value.errno == errno.EFBIG
    with fs.open(server.file("gone", 5)[0]) as file, pytest.raises(OSError) as caught:
        (server.root / "gone").unlink()
        file.read()
    assert caught.value.errno == errno.ESTALE


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a small file system")
@pytest.mark.parametrize("version", ["3", "4.2"])
def test_a_full_disk_is_enospc(server, version):
    server.restart_on_small_disk()
    fs, url = server.fs(transport="tcp", nfs_version=version), f"{server.url}/file"
    (server.home / "file").write_bytes(noise(1 << 20))
    for write in [lambda: fs.put(server.home / "file", url), lambda: fs.pipe(url, noise(1 << 20))]:
        with pytest.raises(OSError) as caught:
            write()
        assert caught.value.errno == errno.ENOSPC


def test_an_ipv6_address_is_no_pattern(server, tmp_path):
    server.address, server.transports = "::1", "tcp"
    _, data = server.file("dir/file", 5)
    server.restart()
    port, fs = server.ports["tcp_port"], fsspec.filesystem("nfs")
    host = f"[::1]:{port}"
    assert fs.cat(f"nfs://{host}/dir/file") == data
    fs.copy(f"nfs://{host}/dir", f"nfs://{host}/copy", recursive=True)
    fs.rm(f"nfs://{host}/dir", recursive=True)
    assert fs.glob(f"nfs://{host}/*/*") == [f"{host}/copy/file"]
    with fsspec.open_files(f"nfs://[0:0:0:0:0:0:0:1]:{port}/copy/*") as (file,):
        assert file.read() == data
    with pytest.raises(ValueError, match="IPv6 address without it"):
        fsspec.open(f"nfs://{host}/copy/file")


def test_copies_report_progress(server, fs, tmp_path):
    url, _ = [server.file(f"dir/{size}", size) for size in [3, 4]][1]
    files, size = Callback(), Callback()
    fs.get(f"{server.url}/dir/*", f"{tmp_path}/", callback=files)
    fs.get_file(url, tmp_path / "one", callback=size)
    assert (files.size, files.value, size.size, size.value) == (2, 2, 4, 4)
