"""Random operations on ``nfs://`` and on a local directory give the same results, errnos and trees.

reference.py lists the exceptions. `SEEDS=100..2000` runs other seeds than the usual ones.
"""

import io
import os
import random
import shutil
import stat
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from glob import has_magic
from pathlib import Path

import pytest
from conftest import UNPRIVILEGED, Server, unprivileged
from reference import UMASK, NoVerdict, Reference, Refused, errno_of, is_other_fault, plain

SEEDS = range(*map(int, os.environ.get("SEEDS", "0..20").split("..")))
STEPS = 100

NAMES = ["a", "b", "ab", "run1", "run[1]", "*", "a?", "[a", ".h", "x y", "é\n", "\udcff", "a::b"]
PATTERNS = ["*", "**", "*1", "*/a", "*/*", "**/a", "**/*b", "run?", "[ab]", "[!a]*"]
FILE_MODES = [0o644, 0o644, 0o644, 0o666, 0o600, 0o755, 0o444, 0o200, 0o000]
DIRECTORY_MODES = [0o755] * 12 + [0o700, 0o700, 0o555, 0o300, 0o000]


@dataclass
class World:
    """A file system over `home`/remote, and `home`/local for it to put from and get to."""

    fs: object
    home: Path
    #: What stands before `home` in the file system's paths.
    host: str = ""

    def spell(self, name):
        return name if self.host else plain(name)

    def disk(self, name):
        return f"{self.home}/{self.spell(name)}"

    def path(self, name):
        """The argument for a name below `home`, for a `Glob`, or for a list of either."""
        if isinstance(name, list):
            return [self.path(it) for it in name]
        if isinstance(name, Glob):
            return f"{self.path(name.directory)}/{name.pattern}"
        return (self.host if name.startswith("remote") else "") + self.disk(name)

    def open(self, name, mode, buffering):
        if self.host:
            return self.fs.open(self.path(name), mode, block_size=buffering)
        return open(self.path(name), mode, buffering)

    def normal(self, value):
        """`value`, without what is bound to differ between the worlds."""
        match value:
            case str():
                return plain(value.replace(self.host, "").replace(str(self.home), ""))
            case {"islink": _}:
                keys = ["name", "type", "islink", "destination", "size", "mode", "uid", "nlink"]
                return {key: self.normal(value.get(key)) for key in keys} | {
                    "keys": {"gid", "ino", "mtime", "created"} <= value.keys()
                }
            case dict():
                return {self.normal(key): self.normal(it) for key, it in value.items()}
            case list() | tuple():
                return [self.normal(it) for it in value]
            case io.UnsupportedOperation():
                return "unsupported"
            case Exception():
                return Failure(errno_of(value) or type(value))
        return value

    def outcome(self, step):
        try:
            return self.normal(step(self))
        except (OSError, ValueError, Refused) as error:
            return self.normal(error)

    def snapshot(self, name=""):
        """The mode, link count and contents of each file, by name."""
        path, files = f"{self.home}/{name}", {}
        found = os.lstat(path)
        if stat.S_ISLNK(found.st_mode):
            return {name: ("link", self.normal(os.readlink(path)))}
        with permitted(path, found.st_mode):
            if stat.S_ISREG(found.st_mode):
                return {name: (oct(found.st_mode), found.st_nlink, Path(path).read_bytes())}
            for child in sorted(os.listdir(path)):
                files |= self.snapshot(os.path.join(name, child))
        return {name: (oct(found.st_mode),)} | files

    def clear(self):
        for directory, names, _ in os.walk(self.home):
            for path in [f"{directory}/{name}" for name in names]:
                if not os.path.islink(path):
                    os.chmod(path, 0o700)
        for side in self.home.iterdir():
            shutil.rmtree(side)


@dataclass
class Failure:
    """An errno, or the class of an exception that has none. Ours stands left of the `==`."""

    reason: object

    def __eq__(self, other):
        if not isinstance(other, Failure):
            return False
        return self.reason == other.reason or is_other_fault(self.reason, other.reason)


@dataclass
class Glob:
    directory: str
    pattern: str


@contextmanager
def permitted(path, mode):
    needed = 0o500 if stat.S_ISDIR(mode) else 0o400
    if mode & needed != needed:
        os.chmod(path, mode | needed)
    yield
    if mode & needed != needed:
        os.chmod(path, mode)


class Steps:
    """Each method named in `KINDS` draws its arguments, and returns a function of a `World`."""

    KINDS = ["look", "search", "read", "write", "use_files", "change", "remove", "move"] + [
        "copy"
    ] * 2

    def __init__(self, chance, ours, files):
        self.chance, self.ours, self.files = chance, ours, files
        self.pick = chance.choice
        #: Whether a failure may leave any part of the work done.
        self.is_bulk = False
        self.text = ""

    def draw(self):
        return getattr(self, self.pick(self.KINDS))()

    def name(self, side="remote", new=0.3):
        name = self.pick([it for it in self.files if it.startswith(side)])
        while name == side or self.chance.random() < new:
            name += "/" + ("n" * 300 if self.chance.random() < 0.02 else self.pick(NAMES))
            new = 0.15
        return name

    def directory(self, side="remote"):
        names = [it for it in self.files if it.startswith(side)]
        names = [it for it in names if os.path.isdir(self.ours.disk(it))]
        return self.pick(names) if self.chance.random() < 0.85 else self.name(side)

    def literal(self, name):
        """`name`, if it cannot be taken for a pattern. That it can is tested in test_trees.py."""
        parts = name.split("/")
        for end, part in enumerate(parts, 1):
            if has_magic(part) and not os.path.lexists(self.ours.disk("/".join(parts[:end]))):
                raise NoVerdict
        return name

    def glob(self, side="remote"):
        glob = Glob(self.literal(self.directory(side)), self.pick(PATTERNS))
        if any(it.endswith("/*") for it in self.files if it.startswith(side)):
            # A file of that name would be meant, and not the pattern.
            glob.pattern = self.pick([it for it in PATTERNS if it.split("/")[0] != "*"])
        return glob

    def sources(self, side="remote"):
        return self.pick(
            [
                lambda: self.literal(self.name(side, new=0.1)),
                lambda: self.literal(self.directory(side)) + self.pick(["", "/"]),
                lambda: self.glob(side),
                lambda: [self.literal(self.name(side, new=0.05)) for _ in range(2)],
            ]
        )()

    def data(self):
        return bytes(self.chance.choices(b"abc\n", k=self.pick([0, 1, 5, 40])))

    def options(self, **choices):
        return {name: self.pick(values) for name, values in choices.items()}

    def call(self, method, paths, *args, then=lambda result: result, **options):
        self.text = f"{method} {paths} {args} {options}"
        return lambda world: then(getattr(world.fs, method)(*world.path(paths), *args, **options))

    def look(self):
        methods = ["info", "exists", "lexists", "isdir", "isfile", "islink", "size", "sizes"]
        varying = ["modified", "created", "checksum", "ukey"]
        method = self.pick(methods + varying)
        if method in varying:
            return self.call(method, [self.name()], then=lambda value: type(value).__name__)
        return self.call(method, [[self.name(), self.name()] if method == "sizes" else self.name()])

    def search(self):
        top, depth, either = self.directory(), [None, None, 1, 2], [False, True]
        match self.pick(["ls", "walk", "find", "du", "glob", "glob", "expand_path"]):
            case "ls" if self.pick(either):
                return self.call("ls", [top], then=sorted, detail=False)
            case "ls":
                return self.call("ls", [top], then=by_name, detail=True)
            case "walk":
                options = self.options(maxdepth=depth, topdown=either)
                return self.call("walk", [top], then=sorted_walk, **options)
            case "find":
                options = self.options(maxdepth=depth, withdirs=either)
                return self.call("find", [top], **options, **self.pick([{}, {"detail": True}]))
            case "du":
                options = self.options(maxdepth=depth, withdirs=either, total=either)
                return self.call("du", [top], **options)
            case "glob":
                glob = Glob(self.literal(top), self.pick(PATTERNS + ["*/", "**/"]))
                path = glob if self.chance.random() < 0.8 else self.literal(self.name())
                if "*" in getattr(path, "directory", path):
                    raise NoVerdict  # To `glob`, this is always a wildcard.
                return self.call("glob", [path], **self.options(maxdepth=depth, detail=either))
        options = self.options(maxdepth=depth, recursive=either)
        return self.call("expand_path", [self.sources()], **options)

    def read(self):
        name = self.name(new=0.1)
        start, end = self.pick([None, 0, 2]), self.pick([None, 3, 99])
        match self.pick(["cat", "cat_file", "cat_ranges", "read_text", "read_block", "head"]):
            case "cat":
                on_error = self.pick(["raise", "omit", "return"])
                return self.call("cat", [self.sources()], on_error=on_error)
            case "cat_file":
                return self.call(
                    "cat_file", [name], self.pick([start, -3]) if not end else start, end
                )
            case "cat_ranges":
                return self.call("cat_ranges", [[name, self.name()]], start, end)
            case "read_text":
                return self.call("read_text", [name])
            case "read_block":
                return self.call("read_block", [name], 0, 4, b"\n")
        return self.call(self.pick(["head", "tail"]), [name], 3)

    def write(self):
        name, data = self.name(new=0.5), self.data()
        match self.pick(["pipe", "create", "write_text", "append_text", "touch", "transaction"]):
            case "pipe":
                return self.call("pipe", [name], data)
            case "create":
                self.text = f"create {name!r}"
                return lambda world: world.open(name, "xb", 64).close()
            case "write_text":
                return self.call("write_text", [name], data.decode())
            case "append_text":
                return self.call("open", [name], "a", then=lambda file: print_and_close(file, data))
            case "touch":
                return self.call("touch", [name], truncate=self.pick([False, True]))

        def transaction(world):
            if not world.host:
                return world.fs.pipe_in_transaction(world.path(name), data)
            with world.fs.transaction:
                world.fs.pipe_file(world.path(name), data)

        self.text = f"transaction {name!r}"
        return transaction

    def use_files(self):
        """Opens one file, or the same one twice, and calls random methods."""
        name, buffering = self.name(), self.pick([2, 16, 4096])
        modes = [self.pick(["rb", "r+b", "wb", "w+b", "ab", "a+b", "xb", "xb+", "rwb"])]
        calls = [("write", self.data()) for _ in range(4)] + [("tell",), ("flush",)]
        calls += [("writelines", [self.data(), self.data()])]
        calls += [("seek", self.pick([0, 3, 50, -1, -4]), whence) for whence in range(3)]
        calls += [("truncate",), ("truncate", self.pick([0, 4, 70, -1]))]
        if self.chance.random() < 0.4:
            modes.append(self.pick(["ab", "ab", "wb", "r+b"]))
        else:
            calls += [("read",), ("read", 3), ("readline",), ("readlines",), ("close",)]
            calls += [("readinto", bytearray(4)), ("readable",), ("writable",), ("seekable",)]
        script = [(self.chance.randrange(len(modes)), *self.pick(calls)) for _ in range(12)]

        def run(world):
            files, results = [], []
            try:
                for mode in modes:
                    files.append(world.open(name, mode, buffering))
                for index, method, *args in script:
                    call = getattr(files[index], method)
                    results.append(world.outcome(lambda _: call(*args)))  # noqa: B023
                    if len(files) > 1:
                        files[index].flush()
            finally:
                for file in files:
                    file.close()
            return results

        self.text = f"open {name!r} {modes} {buffering} {script}"
        return run

    def change(self):
        name, either = self.name(new=0.8), [False, True]
        match self.pick(["mkdir", "makedirs", "chmod", "symlink", "link"]):
            case "mkdir":
                return self.call("mkdir", [name], create_parents=self.pick(either))
            case "makedirs":
                return self.call("makedirs", [name], exist_ok=self.pick(either))
            case "chmod":
                name = self.name(new=0.1)
                if os.path.realpath(self.ours.disk(name)) == self.ours.disk("remote"):
                    raise NoVerdict
                modes = DIRECTORY_MODES if os.path.isdir(self.ours.disk(name)) else FILE_MODES
                return self.call("chmod", [name], self.pick(modes))
            case method:
                return self.call(method, [self.name(new=0.1), name])

    def remove(self):
        method, name = self.pick(["rm", "rm", "rm_file", "rmdir"]), self.name(new=0.15)
        if method != "rm":
            return self.call(method, [name])
        recursive = self.pick([False, True])
        names = [name, self.name(new=0.15)][: self.pick([1, 2])]
        for it in names:
            if "*" in it or "?" in it:
                self.literal(it)
        real = [f"{os.path.realpath(self.ours.disk(it))}/" for it in names]
        for a, b in [names, real] if len(names) > 1 else []:
            if a.startswith(b) or b.startswith(a):
                raise NoVerdict  # Ours takes no offence at a name that goes with its directory.
        self.is_bulk = recursive or len(names) > 1
        return self.call("rm", [names if len(names) > 1 else name], recursive=recursive)

    def move(self):
        name = self.name(new=0.1)
        if "*" in name or "?" in name:
            self.literal(name)
        return self.call("mv", [name, self.name(new=0.5)])

    def copy(self):
        method, one, source, dest = self.pick(
            [
                ("copy", "cp_file", "remote", "remote"),
                ("get", "get_file", "remote", "local"),
                ("put", "put_file", "local", "remote"),
            ]
        )
        if self.chance.random() < 0.25:
            return self.call(one, [self.name(source, new=0.1), self.name(dest, new=0.5)])
        self.is_bulk = True
        sources = self.sources(source)
        to = self.pick([self.directory(dest), self.name(dest, new=0.7)]) + self.pick(["", "", "/"])
        if isinstance(sources, list) and self.pick([False, True]):
            to = [self.name(dest, new=0.7) for _ in sources]
        options = self.options(recursive=[False, True, True], maxdepth=[None, None, None, 1, 2])
        return self.call(method, [sources, to], **options)


def print_and_close(file, value):
    with file:
        print(value, file=file)


def by_name(infos):
    return {info["name"]: info for info in infos}


def sorted_walk(levels):
    return sorted((top, sorted(dirs), sorted(files)) for top, dirs, files in levels)


def populate(world, seed):
    chance = random.Random(seed)
    modes = {}
    for side in ["remote", "local"]:
        os.mkdir(world.disk(side))
        directories, names = [side], [side]
        for _ in range(14):
            parent = chance.choice(directories)
            name, kind = f"{parent}/{chance.choice(NAMES)}", chance.random()
            if name in names:
                continue
            names.append(name)
            if kind < 0.35:
                os.mkdir(world.disk(name))
                directories.append(name)
                modes[name] = chance.choice(DIRECTORY_MODES)
            elif kind < 0.75:
                Path(world.disk(name)).write_bytes(name.encode(errors="replace"))
                modes[name] = chance.choice(FILE_MODES)
            else:
                target = chance.choice([*names[1:], f"{parent}/{chance.choice(NAMES)}"])
                os.symlink(world.spell(os.path.relpath(target, parent)), world.disk(name))
    for name in reversed(modes):
        os.chmod(world.disk(name), modes[name])


def stays_inside(world, files):
    """Whether every symlink leads to the side that it is on, as far as it leads anywhere."""
    for name, (kind, *rest) in files.items():
        if kind == "link":
            target = os.path.normpath(os.path.join("/", os.path.dirname(name), rest[0]))
            real = os.path.realpath(world.disk(name)).removeprefix(str(world.home))
            if {target.split("/")[1], f"{real}/".split("/")[1]} != {name.split("/")[0]}:
                return False
    return True


@pytest.fixture(scope="module", params=["3", "4.2"])
def worlds(request, tmp_path_factory):
    umask = os.umask(UMASK)
    # Not below pytest's directory, which is closed to other users.
    with tempfile.TemporaryDirectory() as top, Server(tmp_path_factory.mktemp("server")) as server:
        os.chmod(top, 0o777)
        homes = Path(top, "nfs").resolve(), Path(top, "ref").resolve()
        with unprivileged():
            for home in homes:
                home.mkdir()
        (server.home / "exports").write_text(f"{homes[0]} 127.0.0.1(rw,insecure)")
        server.restart("--exports", server.home / "exports")
        fs = server.fs(transport="tcp", nfs_version=request.param, **UNPRIVILEGED)
        fs.connection(f"{server.host}{homes[0]}")
        yield World(fs, homes[0], server.host), World(Reference(), homes[1])
    os.umask(umask)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_operations_agree_with_a_local_directory(worlds, seed):
    ours, theirs = worlds
    chance, files = random.Random(seed), None
    with unprivileged():
        for index in range(STEPS):
            if files is None or len(files) > 150 or not stays_inside(ours, files):
                for world in worlds:
                    world.clear()
                    populate(world, f"{seed}.{index}")
                files = ours.snapshot()
            steps = Steps(chance, ours, list(files))
            try:
                step = steps.draw()
                expected = theirs.outcome(step)
            except NoVerdict:
                continue
            got = ours.outcome(step)
            context = f"step {index}: {steps.text}\n" + "\n".join(map(repr, files.items()))
            if steps.is_bulk and isinstance(got, Failure) and isinstance(expected, Failure):
                # Which of several faults is met first, and what is done by then, is left open.
                files = None
                continue
            assert got == expected, context
            files = ours.snapshot()
            assert {plain(name): it for name, it in files.items()} == theirs.snapshot(), context
