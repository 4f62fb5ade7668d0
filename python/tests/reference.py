"""What test_differential.py expects: `LocalFileSystem`, but for the exceptions listed here.

`LocalFileSystem` does worse in these, and `Reference` corrects it:

1. It takes an existing name with ``*``, ``?`` or ``[`` for a pattern. So the files that it is given
   have other characters in their place; see `plain`.
2. `find` and `glob` leave out what lies behind a symlink to a directory.
3. Listings give every symlink the type "other". One to a file must be a "file", and others "link".
   To `find` and `glob`, one that may not be followed is a "file" too, so that it is not skipped.
4. What it may not look at does not exist for it, and a directory that it may not list is empty.
5. `du` fails at a symlink that leads nowhere.
6. A copy makes an empty directory of a symlink to one, fails at one that leads nowhere or skips it,
   and skips a missing source.
7. A copy writes through a symlink in its way.
8. A copy opens a private file or directory to everybody.
9. `mv` destroys a file by moving a symlink to it onto it, and after any failed rename it copies.
10. A transaction resets a file's mode, and replaces a file that may not be written.
11. `rm` ignores `maxdepth`, and removes the whole tree. (Tested in test_trees.py.)
12. Some of its errors have no errno; see `errno_of`.

It differs without doing worse in these:

13. It makes the directories above a copy only with `auto_mkdir`.
14. A copy writes into the old file, where ours replaces it, so that no file is ever partial. That
    needs the right to change the directory, and other hard links keep the old contents.
15. `rm` and `mv` take no patterns, `mv` takes no lists, and it ignores a final slash. (Tested in
    test_names.py and test_trees.py.)
16. If a call lacks a permission and is also wrong in itself, such as reading a directory, it may
    report the other of the two faults; see `is_other_fault`.
17. `rm` fails at an empty directory that it may not list. Ours may remove it, as rm(1) does.
"""

import errno
import os
import shutil
import stat
from contextlib import contextmanager, suppress
from glob import has_magic
from pathlib import Path
from unittest import mock

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

UMASK = 0o022


def plain(name):
    """`name` without the characters of patterns. It sorts in the same place."""
    return name.translate(str.maketrans("*?[", "+@\\"))


def errno_of(error):
    if isinstance(error, Refused):
        return error.__cause__.errno
    if getattr(error, "errno", None):
        return error.errno
    for kind, text, number in [
        (FileNotFoundError, "", errno.ENOENT),
        (FileExistsError, "", errno.EEXIST),
        (ValueError, "Cannot delete directory", errno.EISDIR),
        (shutil.Error, "already exists", errno.EEXIST),
        (shutil.Error, "", errno.EINVAL),
    ]:
        if isinstance(error, kind) and text in str(error):
            return number
    return None


def is_other_fault(got, expected):
    if expected == errno.EACCES:
        return got in [errno.EISDIR, errno.ENOTDIR, errno.EPERM, errno.ENAMETOOLONG]
    return got == errno.EACCES and expected in [errno.EINVAL, errno.ENOTDIR, errno.EEXIST]


def error(number):
    return OSError(number, os.strerror(number))


class Refused(Exception):
    """It carries an `OSError` past code that would swallow it."""


class NoVerdict(Exception):
    """The reference has no answer. It has changed nothing, and the step is left out."""


@contextmanager
def unswallowed(kind=PermissionError):
    try:
        yield
    except kind as cause:
        raise Refused from cause


class Reference(LocalFileSystem):
    cachable = False
    #: The state of the search or copy that is under way.
    follows, skips_unreadable, is_strict = False, False, False

    @contextmanager
    def set(self, **values):
        with mock.patch.multiple(self, create=True, **values):
            yield

    # Exceptions 2 to 5.

    def ls(self, path, detail=False, **kwargs):
        try:
            infos = super().ls(path, detail, **kwargs)
        except PermissionError as cause:
            if self.skips_unreadable:
                raise
            raise Refused from cause
        return [self._listed(info) for info in infos] if detail else infos

    def _listed(self, info):
        path = info["name"]
        if not info["islink"]:
            return info
        if os.path.isfile(path):
            return self.info(path)
        if self.follows and _is_closed(path):
            return info | {"type": "file"}
        if not (self.follows and os.path.isdir(path)):
            return info | {"type": "link"}
        names = path.split("/")
        above = [os.path.realpath("/".join(names[:end])) for end in range(2, len(names))]
        if any(f"{it}/".startswith(f"{os.path.realpath(path)}/") for it in above):
            raise NoVerdict  # Circles are tested in test_trees.py.
        return self.info(path)

    def _look(self, path, follow=True):
        with suppress(OSError), unswallowed(() if self.skips_unreadable else PermissionError):
            return os.stat(path, follow_symlinks=follow).st_mode
        return 0

    def exists(self, path, **kwargs):
        return bool(self._look(path))

    def lexists(self, path, **kwargs):
        return bool(self._look(path, follow=False))

    def isdir(self, path):
        return stat.S_ISDIR(self._look(path))

    def isfile(self, path):
        return stat.S_ISREG(self._look(path))

    def islink(self, path):
        return stat.S_ISLNK(self._look(path, follow=False))

    def find(self, path, *args, **kwargs):
        # `expand_path` passes `detail=False` for the trees that it adds.
        with self.set(follows=kwargs.get("detail") is not False):
            return super().find(path, *args, **kwargs)

    def glob(self, path, *args, **kwargs):
        try:
            with self.set(skips_unreadable=not (self.is_strict and has_magic(path))):
                return super().glob(path, *args, **kwargs)
        except Refused:
            raise NoVerdict from None  # It also lists directories in which nothing can match.

    def du(self, path, total=True, maxdepth=None, withdirs=False):
        found = AbstractFileSystem.find(self, path, maxdepth, withdirs, detail=True)
        sizes = {name: info["size"] for name, info in found.items()}
        return sum(sizes.values()) if total else sizes

    def expand_path(self, path, recursive=False, maxdepth=None, assume_literal=False, **kwargs):
        if assume_literal:  # These are a pattern's matches.
            found = set(path)
            for match in filter(os.path.isdir, path):
                found.update(self.find(match, maxdepth, withdirs=True, detail=False))
            return sorted(found)
        with self.set(is_strict=self.is_strict or recursive):
            return super().expand_path(path, recursive, maxdepth, **kwargs)

    def rm(self, path, recursive=False):
        for top in path if isinstance(path, list) else [path]:
            if recursive and not os.path.islink(top):
                list(os.walk(top, onerror=_no_verdict_if_empty))  # Exception 17.
        # To remove a symlink, there is no need to look at its target.
        with self.set(skips_unreadable=True):
            super().rm(path, recursive)

    # Exceptions 6 to 8, 13 and 14.

    def copy(self, path1, path2, recursive=False, maxdepth=None):
        sources = path1 if isinstance(path1, list) else [path1]
        dests = path2 if isinstance(path2, list) else [path2]
        with self.set(is_strict=recursive or "**" in str(path1)):
            named = set()
            for source in sources:
                if not has_magic(source):
                    os.stat(source.rstrip("/"))
                named.update(self.glob(source.rstrip("/"), maxdepth))
            pairs = []
            with self.set(cp_file=lambda *pair: pairs.append(pair), isdir=os.path.isdir):
                super().copy(path1, path2, recursive, maxdepth)
            if pairs and isinstance(path2, str) and not path2.endswith("/"):
                self._look(path2)
            if pairs and isinstance(path1, str) and (maxdepth or not recursive):
                selected = self.expand_path(path1, recursive, maxdepth)
                pairs = sorted(_parents(pairs, selected, path2.rstrip("/"))) + pairs
        if len(pairs) > 1 and any(_overlap(source, to) for source in named for _, to in pairs):
            raise NoVerdict  # The result would depend on the order of the copies.
        if any(self._leads_back(to) for _, to in pairs if to not in dests):
            raise NoVerdict  # The copy may replace a symlink on the way to its own destination.
        last = {to: source for source, to in pairs if not self._is_directory(source, named)}
        modes = {}
        for source, to in pairs:
            if self._is_directory(source, named):
                modes[to] = modes.get(to, 0o777) & os.stat(source).st_mode
        for source, to in pairs:
            if self._is_directory(source, named) or last[to] == source:
                root = to if to in dests else path2.rstrip("/")
                self._copy(source, to, root, self._is_directory(source, named), modes.get(to))

    def _leads_back(self, path):
        parent = os.path.realpath(os.path.dirname(path))
        return os.path.islink(path) and f"{parent}/".startswith(f"{os.path.realpath(path)}/")

    def _is_directory(self, source, named):
        return os.path.isdir(source) and (source in named or not os.path.islink(source))

    def cp_file(self, path1, path2, **kwargs):
        os.stat(path1)
        self._copy(path1, path2, path2, os.path.isdir(path1), os.stat(path1).st_mode)

    get = put = copy

    def _copy(self, source, to, root, is_directory, directory_mode):
        below = to.removeprefix(root).split("/")[1:]
        for count in range(1, len(below) + 1):
            path = "/".join([root, *below[:count]])
            if os.path.islink(path) and (is_directory or path != to or not os.path.isfile(to)):
                if _overlap(source, path):
                    raise NoVerdict
                os.unlink(path)
        if is_directory and below and os.path.isdir(to):
            readers = [users for users in [0o070, 0o007] if directory_mode & users & 0o044]
            return os.chmod(to, os.stat(to).st_mode & (0o700 | sum(readers)))
        if is_directory:
            return os.makedirs(to, directory_mode & 0o777 | 0o700, exist_ok=True)
        os.makedirs(os.path.dirname(to), exist_ok=True)
        if os.path.isdir(to):
            raise error(errno.EISDIR)
        temporary = f"{os.path.dirname(to)}/temporary"
        if not os.path.isfile(source):
            os.symlink(os.readlink(source), temporary)
            return os.rename(temporary, to)
        mode = stat.S_IMODE(os.stat(source).st_mode)
        if os.path.lexists(to):
            if os.path.samefile(source, to):
                raise error(errno.EINVAL)
            if not os.path.islink(to):
                os.close(os.open(to, os.O_WRONLY))
                readers = [users for users in [0o070, 0o007] if mode & users & 0o044]
                mode = os.stat(to).st_mode & (0o700 | sum(readers))
        with suppress(FileNotFoundError):
            os.lstat(to)
        shutil.copyfile(source, temporary)
        os.chmod(temporary, mode)
        os.rename(temporary, to)

    # Exception 9.

    def mv(self, path1, path2, **kwargs):
        moved = os.lstat(path1)
        if path1 == path2:
            return
        is_into = self.isdir(path2)
        if not is_into and stat.S_ISDIR(moved.st_mode) and not path2.startswith(f"{path1}/"):
            os.makedirs(os.path.dirname(path2), exist_ok=True)  # Its copy would make them.
        if is_into and _is_same(path1, path2):
            raise NoVerdict  # This is meant for file systems that ignore case.
        if os.path.islink(path1) and not os.path.islink(path2) and _is_same(path1, path2):
            raise error(errno.EINVAL)
        with mock.patch("os.rename", unswallowed(OSError)(os.rename)):
            super().mv(path1, path2)

    # Exception 10.

    def pipe_in_transaction(self, path, data):
        try:
            os.close(os.open(path, os.O_WRONLY))
            mode = stat.S_IMODE(os.stat(path).st_mode)
        except FileNotFoundError:
            mode = 0o666 & ~UMASK
        temporary = f"{os.path.dirname(path)}/temporary"
        self.pipe_file(temporary, data)
        os.chmod(temporary, mode)
        os.rename(temporary, path)


def _parents(pairs, selected, root):
    """The selected directories that the copies make on their way. Their modes matter too."""
    return {
        (str(source), str(to))
        for pair in pairs
        for source, to in zip(Path(pair[0]).parents, Path(pair[1]).parents, strict=False)
        if str(source) in selected and to.is_relative_to(root)
    }


def _no_verdict_if_empty(error):
    if isinstance(error, PermissionError) and os.path.isdir(error.filename):
        mode = os.stat(error.filename).st_mode
        os.chmod(error.filename, 0o700)
        names = os.listdir(error.filename)
        os.chmod(error.filename, mode)
        if not names:
            raise NoVerdict


def _is_closed(path):
    try:
        os.stat(path)
    except OSError as cause:
        return cause.errno == errno.EACCES
    return False


def _is_same(a, b):
    return os.path.exists(a) and os.path.exists(b) and os.path.samefile(a, b)


def _overlap(a, b):
    a, b = f"{os.path.realpath(a)}/", f"{os.path.realpath(b)}/"
    return a.startswith(b) or b.startswith(a)
