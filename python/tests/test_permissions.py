"""Copies and transactions give the modes, owners and groups that `flitfs cp` does."""

import os
import stat
import struct
import subprocess
import warnings
from contextlib import nullcontext

import flitfs
import pytest
from conftest import NOBODY, UNPRIVILEGED

STRANGER, TEAM, OTHER_TEAM = 1234, 2000, 2001
ACCESS_ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
FILE_MODES = [0o600, 0o604, 0o640, 0o644, 0o660, 0o664, 0o750]
DIRECTORY_MODES = [0o700, 0o705, 0o750, 0o751, 0o755]

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files to others")


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture(params=["3", "4.2"])
def version(request):
    return request.param


def set_acl(path, kind, user, stranger, group, mask, other):
    entries = [(1, user, -1), (2, stranger, STRANGER), (4, group, -1), (16, mask, -1)]
    entries.append((32, other, -1))
    packed = b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(path, kind, struct.pack("<I", 2) + packed)


def plain(directory):
    pass


def default_acl(directory):
    set_acl(directory, DEFAULT_ACL, user=7, stranger=7, group=7, mask=7, other=5)


def other_group(directory):
    os.chown(directory, -1, OTHER_TEAM)
    directory.chmod(0o2777)


DESTINATIONS = [plain, default_acl, pytest.param(other_group, marks=needs_root)]


def make_tree(top):
    """A directory of each mode, which holds a file of each mode and one that shuts a user out."""
    for directory_mode in DIRECTORY_MODES:
        directory = top / f"{directory_mode:o}"
        directory.mkdir(parents=True)
        directory.chmod(directory_mode)
        for file_mode in FILE_MODES:
            make_file(directory / f"{file_mode:o}", file_mode)
        make_file(directory / "acl", 0o644)
        set_acl(directory / "acl", ACCESS_ACL, user=6, stranger=0, group=4, mask=4, other=4)


def make_file(path, mode, data=b"secret"):
    path.write_bytes(data)
    path.chmod(mode)


def make_destinations(server, prepare):
    """Two equal directories, for Python and for the command."""
    both = server.root / "ours", server.root / "theirs"
    for directory in both:
        directory.mkdir()
        prepare(directory)
    return both


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def describe(top, bits=0o7777):
    def facts(path):
        acl = os.getxattr(path, ACCESS_ACL) if ACCESS_ACL in os.listxattr(path) else None
        data = path.read_bytes() if path.is_file() else None
        return oct(mode(path) & bits), path.stat().st_uid, path.stat().st_gid, acl, data

    return {str(path.relative_to(top)): facts(path) for path in top.rglob("*")}


def cp(server, source, dest, version, **user):
    options = [f"--{name}={value}" for name, value in user.items()]
    options += ["--transport=tcp", f"--nfs-version={version}"]
    command = [os.environ["FLITFS"], "cp", "-r", *options, source, f"{server.url}/{dest}"]
    subprocess.run(command, check=True)


def copy_tree(server, fs, how):
    """Copies `tree` into `ours`."""
    source = server.url if how in {"get", "copy"} else server.root
    dest = server.root if how == "get" else server.url
    method = {"get": fs.get, "copy": fs.copy}.get(how, fs.put)
    options = {"mode": "create"} if how == "create" else {}
    with fs.transaction if how == "transaction" else nullcontext():
        method(f"{source}/tree", f"{dest}/ours", recursive=True, **options)


@pytest.mark.parametrize("how", ["get", "put", "copy", "create", "transaction"])
@pytest.mark.parametrize("prepare", DESTINATIONS)
def test_a_new_tree_gets_what_cp_gives_it(server, version, prepare, how):
    make_tree(server.root / "tree")
    ours, theirs = make_destinations(server, prepare)
    copy_tree(server, server.fs(transport="tcp", nfs_version=version), how)
    cp(server, server.root / "tree", "theirs", version)
    assert describe(ours) == describe(theirs)
    expected = (0o700, 0o600) if prepare is default_acl else (0o750, 0o640)
    assert (mode(ours / "tree/750") & 0o777, mode(ours / "tree/755/640")) == expected


@needs_root
@pytest.mark.parametrize("how", ["put", "create", "transaction"])
def test_a_tree_that_cannot_get_its_group_loses_the_group_bits(server, version, how):
    make_tree(server.root / "tree")
    for path in (server.root / "tree").rglob("*"):
        os.chown(path, -1, TEAM)
    ours, theirs = make_destinations(server, other_group)
    copy_tree(server, server.fs(transport="tcp", nfs_version=version, **UNPRIVILEGED), how)
    cp(server, server.root / "tree", "theirs", version, **UNPRIVILEGED)
    # Linux clears the set-group-ID bit at a chmod from outside the group, which only `cp` makes.
    assert describe(ours, 0o777) == describe(theirs, 0o777)
    assert (mode(ours / "tree/750"), mode(ours / "tree/755/640")) == (0o2700, 0o600)


@pytest.mark.parametrize("how", ["get", "put"])
@pytest.mark.parametrize("prepare", DESTINATIONS)
def test_an_existing_directory_is_narrowed_as_by_cp(server, version, prepare, how):
    make_tree(server.root / "tree")
    ours, theirs = make_destinations(server, prepare)
    for directory in ours, theirs:
        for directory_mode in DIRECTORY_MODES:
            (directory / f"tree/{directory_mode:o}").mkdir(parents=True)
    copy_tree(server, server.fs(transport="tcp", nfs_version=version), how)
    cp(server, server.root / "tree", "theirs", version)
    assert describe(ours) == describe(theirs)
    assert mode(ours / "tree/700") & 0o777 == 0o700


@pytest.mark.parametrize("prepare", DESTINATIONS)
@pytest.mark.parametrize("owner", [None, pytest.param((NOBODY, TEAM), marks=needs_root)])
def test_a_transaction_replaces_a_file_as_cp_does(server, version, prepare, owner):
    source = server.root / "source"
    source.mkdir()
    ours, theirs = make_destinations(server, plain)
    for new in FILE_MODES:
        for old in FILE_MODES:
            name = f"{new:o}-onto-{old:o}"
            make_file(source / name, new)
            for directory in ours, theirs:
                make_file(directory / name, old, b"old")
                if owner:
                    os.chown(directory / name, *owner)
    prepare(ours)
    prepare(theirs)
    fs = server.fs(transport="tcp", nfs_version=version)
    with fs.transaction:
        for path in source.iterdir():
            # What is written has no source, and so is like a file that everybody can read.
            if mode(path) == 0o644:
                fs.pipe(f"{server.url}/ours/{path.name}", path.read_bytes())
            else:
                fs.put_file(path, f"{server.url}/ours/{path.name}")
    cp(server, f"{source}/.", "theirs", version)
    assert describe(ours) == describe(theirs)
    assert mode(ours / "644-onto-640") == (0o600 if prepare is default_acl else 0o640)


@pytest.mark.parametrize("how", ["get", "put"])
@pytest.mark.parametrize(("mask", "expected"), [(None, 0o750), (7, 0o770), (1, 0o710)])
def test_the_umask_or_a_default_acl_limits_a_new_directory(server, version, how, mask, expected):
    (server.root / "tree").mkdir()
    set_acl(server.root / "tree", ACCESS_ACL, user=7, stranger=7, group=7, mask=7, other=0)
    (server.root / "ours").mkdir()
    if mask:
        set_acl(server.root / "ours", DEFAULT_ACL, user=7, stranger=7, group=7, mask=mask, other=0)
    copy_tree(server, server.fs(transport="tcp", nfs_version=version), how)
    assert mode(server.root / "ours/tree") == expected


@needs_root
@pytest.mark.parametrize(("group", "expected"), [(TEAM, 0o750), (OTHER_TEAM, 0o700)])
def test_directories_that_are_copied_to_one_name_let_in_whom_all_do(server, fs, group, expected):
    for parent, gid in [("a", TEAM), ("b", group)]:
        (server.root / parent / "same").mkdir(0o750, parents=True)
        os.chown(server.root / parent / "same", -1, gid)
    fs.copy([f"{server.url}/a/same", f"{server.url}/b/same"], f"{server.url}/to/", recursive=True)
    assert mode(server.root / "to/same") == expected


def test_what_cp_warns_of_is_a_warning(server, tmp_path):
    (tmp_path / "old").write_text("data")
    os.utime(tmp_path / "old", (-1000, -1000))
    fs = server.fs(transport="tcp", nfs_version="3")
    with pytest.warns(flitfs.NFSWarning, match=r"^nfs://.*cannot carry its time.*can be$"):
        fs.put(str(tmp_path / "old"), f"{server.url}/old")
    assert (server.root / "old").read_text() == "data"
    with warnings.catch_warnings(action="error"):
        fs.copy(f"{server.url}/old", f"{server.url}/quiet")
        with pytest.raises(flitfs.NFSWarning):
            fs.put(str(tmp_path / "old"), f"{server.url}/again")
