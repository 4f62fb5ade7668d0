"""Prints what many file operations give in the empty directory that is its first argument.

Each line begins with the name of its case. A case whose name begins with `v4_` needs NFSv4, and
one with `v42_` needs NFSv4.2. Further arguments are the prefixes of the cases to leave out.
"""

import ctypes
import errno
import fcntl
import hashlib
import mmap
import os
import shutil
import socket
import stat
import subprocess
import sys
from os import O_APPEND, O_CREAT, O_EXCL, O_RDONLY, O_RDWR, O_TRUNC, O_WRONLY
from pathlib import Path

MIB = 1 << 20


def case(function):
    """Runs a case in a directory of its own, and prints each thing that it yields."""
    if function.__name__.startswith(tuple(sys.argv[2:])):
        return
    os.mkdir(function.__name__)
    os.chdir(function.__name__)
    for step, result in enumerate(function()):
        print(function.__name__, step, ascii(result))
    os.chdir("..")


def attempt(function, *arguments):
    try:
        function(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "ok"


def put(name, data=b"data"):
    Path(name).write_bytes(data)


def get(name):
    return Path(name).read_bytes()


def create(name, flags=O_RDWR, mode=0o666):
    return os.open(name, O_CREAT | flags, mode)


def describe(file):
    it = os.stat(file) if isinstance(file, int) else os.lstat(file)
    return stat.filemode(it.st_mode), it.st_nlink, it.st_size


def digest(data):
    return len(data), hashlib.sha256(data).hexdigest()


os.chdir(sys.argv[1])
os.umask(0o027)


@case
def appends():
    first, second = create("f", O_WRONLY | O_APPEND), create("f", O_RDWR | O_APPEND)
    plain = create("f")
    for fd, data in (first, b"a"), (second, b"bb"), (plain, b"P"), (first, b"c" * 5000):
        os.write(fd, data)
        yield os.lseek(fd, 0, os.SEEK_CUR), digest(get("f"))
    os.pwrite(first, b"end", 0)
    yield os.pread(second, 10, 5000)
    os.ftruncate(plain, 2)
    os.write(second, b"z")
    yield get("f")
    for fd in first, second, plain:
        os.close(fd)


@case
def creation():
    fd = create("f", O_RDWR | O_EXCL, 0o444)
    yield os.write(fd, b"read-only"), os.ftruncate(fd, 4), describe(fd)
    os.close(fd)
    yield get("f"), attempt(create, "f", O_EXCL), attempt(os.open, "f", O_WRONLY)
    os.symlink("target", "dangling")
    yield attempt(create, "dangling", O_EXCL), attempt(create, "dangling"), describe("target")
    put("g")
    os.close(create("g", O_WRONLY | O_TRUNC, 0o600))
    yield describe("g")
    os.mknod("node")
    os.mkfifo("fifo")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    os.mkdir("dir", 0o1777)
    yield [describe(name) for name in ("node", "fifo", "socket")], describe("dir")[0]
    yield sorted((it.name, it.is_dir(), it.is_file(), it.is_symlink()) for it in os.scandir())


@case
def hard_links():
    put("a")
    os.link("a", "b")
    yield describe("a"), describe("b"), os.path.samefile("a", "b")
    with open("b", "ab", buffering=0) as file:
        file.write(b"+")
        yield get("a"), describe("a")
    os.rename("a", "b")
    yield sorted(os.listdir())
    os.unlink("a")
    yield describe("b")
    os.symlink("b", "s")
    os.link("s", "t", follow_symlinks=False)
    yield describe("s"), os.readlink("t")


@case
def sizes_and_times():
    fd = create("f")
    os.pwrite(fd, b"far", 3 * MIB)
    yield describe(fd), os.pread(fd, 4, MIB), os.pread(fd, 9, 3 * MIB - 1)
    os.truncate("f", 3 * MIB + 1)
    os.truncate("f", 3 * MIB + 3)
    yield os.pread(fd, 9, 3 * MIB)
    os.write(fd, b"written before the times are set")
    os.utime(fd, ns=(1_000_000_001, 2_000_000_002))
    os.close(fd)
    yield os.stat("f").st_mtime_ns
    with open("f", "r+b", buffering=0) as file:
        file.write(b"x")
        before_close = os.fstat(file.fileno()).st_mtime_ns
    yield before_close > 2_000_000_002, before_close == os.stat("f").st_mtime_ns
    put("empty", b"")
    os.utime("empty", (1, 1))
    put("empty", b"")
    yield os.stat("empty").st_mtime > 1
    fd = create("long")
    os.pwrite(fd, b"x", 1 << 33)
    yield os.lseek(fd, 0, os.SEEK_END), os.pread(fd, 2, (1 << 33) - 1)
    os.ftruncate(fd, 0)
    os.close(fd)


@case
def removed_open_files():
    os.mkdir("d")
    fd = create("d/f")
    os.write(fd, b"before")
    os.unlink("d/f")
    os.write(fd, b" and after")
    os.fsync(fd)
    os.fchmod(fd, 0o600)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    yield os.pread(fd, 99, 0), describe(fd), os.path.exists("d/f")
    yield get(f"/proc/self/fd/{fd}")
    put("d/f", b"new")
    old = os.open("d/f", O_RDONLY)
    put("d/g", b"newer")
    os.rename("d/g", "d/f")
    os.posix_fadvise(old, 0, 0, os.POSIX_FADV_DONTNEED)
    yield os.read(old, 99), get("d/f")
    os.close(fd)
    os.close(old)
    os.unlink("d/f")
    yield attempt(os.rmdir, "d")


@case
def renames():
    os.makedirs("a/b")
    put("a/b/f")
    inner = os.open("a/b", O_RDONLY)
    os.mkdir("c")
    os.rename("a/b", "c/d")
    yield os.listdir(inner), get("c/d/f"), os.path.exists("a/b"), os.path.samefile("c/d/..", "c")
    os.close(inner)
    os.rename("c", "a")
    yield os.listdir(), os.listdir("a")


@case
def listings():
    names = {f"{number:040}" for number in range(700)}
    for name in names:
        os.symlink("x", name)
    yield set(os.listdir()) == names, all(it.inode() == os.lstat(it).st_ino for it in os.scandir())

    libc = ctypes.CDLL(None)
    libc.opendir.restype = libc.readdir64.restype = ctypes.c_void_p
    libc.telldir.restype = ctypes.c_long
    stream = ctypes.c_void_p(libc.opendir(b"."))

    def read():
        entry = libc.readdir64(stream)
        return entry and ctypes.string_at(entry + 19)  # The offset of d_name.

    places = [(libc.telldir(stream), read()) for _ in range(702)]
    yield read(), {b".", b".."} <= {name for _, name in places}
    os.unlink(next(name for _, name in places[5:] if len(name) > 2))
    for index in 650, 20, 400, 701, 399, 0:
        libc.seekdir(stream, ctypes.c_long(places[index][0]))
        yield read() == places[index][1]
    put("late")
    libc.rewinddir(stream)
    yield b"late" in iter(read, None)
    libc.closedir(stream)
    for entry in os.scandir():
        os.unlink(entry)
    yield os.listdir()


@case
def error_numbers():
    os.makedirs("full/inner")
    os.mkdir("empty")
    put("file")
    os.symlink("loop", "loop")
    for call in [
        (os.open, "absent", O_RDONLY),
        (os.open, "file/x", O_RDONLY),
        (os.open, "full", O_WRONLY),
        (os.open, "loop", O_RDONLY),
        (os.stat, "x" * 256),
        (create, "x" * 256),
        (os.mkdir, "x" * 256),
        (os.mkdir, "file"),
        (os.rmdir, "full"),
        (os.rmdir, "file"),
        (os.unlink, "empty"),
        (os.unlink, "absent"),
        (os.rename, "empty", "full"),
        (os.rename, "file", "empty"),
        (os.rename, "empty", "file"),
        (os.rename, "full", "full/inner/x"),
        (os.rename, "file", "x" * 256),
        (os.link, "empty", "x"),
        (os.link, "file", "loop"),
        (os.symlink, "x", "file"),
        (os.readlink, "file"),
        (os.truncate, "empty", 0),
        (os.chown, "file", 1, -1),
    ]:
        yield attempt(*call)


@case
def permissions():
    for mode in 0, 0o100, 0o200, 0o400:
        name = f"{mode:o}"
        put(name)
        os.chmod(name, mode)
        yield [attempt(os.open, name, flags) for flags in (O_RDONLY, O_WRONLY, O_RDWR)]
        yield [os.access(name, wanted) for wanted in (os.R_OK, os.W_OK, os.X_OK)]
        yield attempt(os.truncate, name, 1)
    os.mkdir("d")
    put("d/f")
    for mode in 0, 0o100, 0o400, 0o500, 0o700:
        os.chmod("d", mode)
        yield attempt(os.listdir, "d"), attempt(get, "d/f"), attempt(put, "d/new")
    put("set-id")
    os.chmod("set-id", 0o6755)
    with open("set-id", "ab") as file:
        file.write(b"x")
    yield describe("set-id")


@case
def odd_names():
    names = [
        b" ",
        b"-",
        b"a\nb",
        b"\xff\xfe",
        "é".encode(),
        b"e\xcc\x81",
        b"...",
        b"\\",
        b"n" * 255,
    ]
    for name in names:
        put(os.fsdecode(name), name)
    yield [(name, get(os.fsdecode(name))) for name in sorted(os.listdir(b"."))]
    for number, target in enumerate([b"\xff//./x/", b"t" * 1000]):
        os.symlink(target, b"%d" % number)
        yield os.readlink(b"%d" % number), describe(b"%d" % number)


@case
def executables():
    shutil.copy("/bin/echo", "program")
    yield subprocess.check_output(["./program", "one"])
    shutil.copy("/usr/bin/basename", "program")
    yield subprocess.check_output(["./program", "/one/two"])
    put("script", b"#!/bin/sh\nrm script; echo gone\n")
    yield attempt(subprocess.call, "./script")
    os.chmod("script", 0o700)
    yield subprocess.check_output("./script")


@case
def mappings():
    fd = create("f")
    os.ftruncate(fd, MIB + 10)
    with mmap.mmap(fd, 0) as shared, mmap.mmap(fd, 0, mmap.MAP_PRIVATE) as private:
        shared[4094:4098] = b"both"
        private[:4] = b"mine"
        os.pwrite(fd, b"call", MIB)
        yield os.pread(fd, 4, 4094), shared[MIB:], shared[:4], private[:4]
        os.close(fd)
        shared[-5:] = b"later"
    fd = os.open("f", O_RDONLY)
    os.fsync(fd)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    yield digest(os.read(fd, 2 * MIB))
    os.close(fd)


@case
def copies_and_direct_io():
    put("source", bytes(range(256)) * 9000)
    source, target = os.open("source", O_RDWR), create("target")
    os.pwrite(source, b"unsent", 100)
    os.write(target, b"old" * 1000)
    offset = 7
    while copied := os.copy_file_range(source, target, 1 << 40, offset, offset + 3):
        offset += copied
    yield offset, digest(get("target"))
    direct = os.open("target", O_RDWR | os.O_DIRECT | os.O_SYNC)
    with mmap.mmap(-1, 8192) as aligned:
        yield os.preadv(direct, [aligned], 4096), os.pwritev(direct, [aligned], 0)
    yield digest(get("target"))
    for fd in source, target, direct:
        os.close(fd)


@case
def v4_locks():
    first, second = create("f"), create("f")
    fcntl.flock(first, fcntl.LOCK_SH)
    for kind in fcntl.LOCK_SH, fcntl.LOCK_UN, fcntl.LOCK_EX:
        yield attempt(fcntl.flock, second, kind | fcntl.LOCK_NB)
    copy = os.dup(first)
    os.close(first)
    yield attempt(fcntl.flock, second, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(copy)
    yield attempt(fcntl.flock, second, fcntl.LOCK_EX | fcntl.LOCK_NB)
    results = set()
    for _ in range(300):
        fcntl.flock(second, fcntl.LOCK_UN)
        with open("f") as file:
            results.add(attempt(fcntl.flock, file, fcntl.LOCK_EX | fcntl.LOCK_NB))
        results.add(attempt(fcntl.flock, second, fcntl.LOCK_EX | fcntl.LOCK_NB))
    os.close(second)
    yield results


@case
def v42_xattrs():
    put("f")
    yield os.listxattr("f"), attempt(os.getxattr, "f", "user.a")
    yield attempt(os.setxattr, "f", "user.a", b"1", os.XATTR_REPLACE)
    os.setxattr("f", "user.a", b"\0\xff" * 500)
    os.setxattr("f", "user.empty", b"")
    os.setxattr(".", "user.dir", b"d")
    yield attempt(os.setxattr, "f", "user.a", b"1", os.XATTR_CREATE)
    yield sorted((name, digest(os.getxattr("f", name))) for name in os.listxattr("f"))
    os.removexattr("f", "user.a")
    yield os.listxattr("f"), attempt(os.removexattr, "f", "user.a"), os.getxattr(".", "user.dir")


@case
def v42_holes():
    def extents(fd):
        offset = 0
        while attempt(os.lseek, fd, offset, os.SEEK_DATA) == "ok":
            start = os.lseek(fd, offset, os.SEEK_DATA)
            offset = os.lseek(fd, start, os.SEEK_HOLE)
            yield start, offset

    fd = create("f")
    os.pwrite(fd, b"x" * 3 * MIB, 2 * MIB)
    os.ftruncate(fd, 16 * MIB)
    yield list(extents(fd)), os.lseek(fd, 5, os.SEEK_HOLE), os.fstat(fd).st_blocks < 8 * 1024
    yield [attempt(os.lseek, fd, at, os.SEEK_HOLE) for at in (-1, 16 * MIB - 1, 16 * MIB)]
    subprocess.check_call(["fallocate", "--punch-hole", "-o", "3M", "-l", "1M", "f"])
    yield list(extents(fd)), os.pread(fd, 2, 3 * MIB - 1)
    with mmap.mmap(fd, 0) as shared:
        shared[10 * MIB] = 1
        yield any(start <= 10 * MIB < end for start, end in extents(fd))
    os.posix_fallocate(fd, 16 * MIB, MIB)
    yield describe(fd)
    os.close(fd)
