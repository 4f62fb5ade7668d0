"""Finding files: all that is below a directory, or all that a pattern matches.

fsspec's own methods take any path with ``*``, ``?`` or ``[`` for a pattern, so that ``run[1]``
means ``run1``. Here a name that exists is taken literally. Other patterns work as in fsspec.
"""

from __future__ import annotations

import errno
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from glob import has_magic
from itertools import takewhile

from fsspec.utils import glob_translate

from ._trees import ABSENT, Entry, Stat, Tree

OnError = Callable[[OSError], object]


def ignoring(numbers: Collection[int]) -> OnError:
    def on_error(error: OSError) -> None:
        if error.errno not in numbers:
            raise error

    return on_error


skip_absent = ignoring(ABSENT)
#: As in a shell, nothing matches in a directory that may not be listed.
skip_unreadable = ignoring(ABSENT | {errno.EACCES})


def check_depth(maxdepth: int | None) -> None:
    if maxdepth is not None and maxdepth < 1:
        raise ValueError("maxdepth must be at least 1")


@dataclass(frozen=True)
class Pattern:
    """A path, split before its first wildcard."""

    root: str
    #: The names from there on. There are none if the path is meant literally.
    names: tuple[str, ...] = ()

    @classmethod
    def parse(cls, tree: Tree, path: str, star_is_wild: bool = False) -> Pattern:
        """With `star_is_wild`, a file that is called ``*.csv`` does not hide the other ones."""
        return cls._split(path, partial(_exists, tree), star_is_wild)

    @classmethod
    def parse_all(cls, tree: Tree, paths: list[str]) -> list[Pattern]:
        """Like `parse`, but a directory that the paths share is looked up only once."""
        exists = cache(partial(_exists, tree))
        return [cls._split(path, exists, star_is_wild=False) for path in paths]

    @classmethod
    def _split(cls, path: str, exists: Callable[[str], bool], star_is_wild: bool) -> Pattern:
        names = path.split("/")
        for index, name in enumerate(names[1:], 1):
            if not has_magic(name):
                continue
            if (star_is_wild and "*" in name) or not exists("/".join(names[: index + 1])):
                return cls("/".join(names[:index]), tuple(names[index:]))
        return cls(path)


def _exists(tree: Tree, path: str) -> bool:
    try:
        return tree.lexists(path)
    except PermissionError:
        return False


@dataclass(frozen=True)
class Search:
    """A way to go through a tree."""

    tree: Tree
    #: Whether symlinks to directories are entered.
    follow: bool
    #: Called with the error for each directory that cannot be listed.
    on_error: OnError = skip_absent

    def find(self, path: str, maxdepth: int | None) -> list[Entry]:
        """What `path` leads to, and all that is below it."""
        check_depth(maxdepth)
        top = self._top(path)
        return [top, *self.below(top, maxdepth)] if top else []

    def below(self, top: Entry, maxdepth: int | None) -> Iterator[Entry]:
        """All that is below `top`. A symlink to one of its own ancestors counts as dangling."""
        if not top.leads_to_dir or maxdepth == 0:
            return
        pending = [(top, [_id(top.stat)])]
        above_top: set[_FileId] | None = None
        routes: Counter[_FileId] = Counter()
        while pending:
            directory, ancestors = pending.pop()
            for child in self._children(directory):
                if self.follow and child.is_link and child.leads_to_dir:
                    if above_top is None:
                        above_top = self._ancestors(top.path)
                    routes[_id(child.lstat)] += 1
                    is_circle = _id(child.stat) in ancestors or _id(child.stat) in above_top
                    if is_circle or routes[_id(child.lstat)] > _ROUTES_MAX:
                        child = replace(child, stat=None)
                yield child
                if len(ancestors) != maxdepth and self._enters(child):
                    pending.append((child, [*ancestors, _id(child.stat)]))

    def glob(self, pattern: Pattern, maxdepth: int | None) -> list[Entry]:
        """What matches. `maxdepth` limits the levels from the first ``**`` on."""
        check_depth(maxdepth)
        names = list(takewhile(lambda name: name != "**", pattern.names))
        regexes = [re.compile(glob_translate(name)) for name in names]
        rest = pattern.names[len(names) :]
        rest_regex = re.compile(glob_translate("/".join(["", *rest])))

        top = self._top(pattern.root)
        found = [top] if top else []
        for name, regex in zip(names, regexes, strict=True):
            parents = [entry for entry in found if entry is top or self._enters(entry)]
            found = [child for parent in parents for child in self._match(parent, name, regex)]
        if not rest:
            return found

        matches = []
        for parent in found:
            if parent.leads_to_dir and (parent is top or self._enters(parent)):
                for entry in [parent, *self.below(parent, maxdepth)]:
                    slash = "/" if rest[-1] == "**" and entry is parent else ""
                    if rest_regex.match(entry.path.removeprefix(parent.path) + slash):
                        matches.append(entry)
        return matches

    def _match(self, parent: Entry, name: str, regex: re.Pattern[str]) -> list[Entry]:
        if not parent.leads_to_dir:
            return []
        children = {posixpath.basename(child.path): child for child in self._children(parent)}
        if name in children and "*" not in name:
            return [children[name]]
        return [child for its_name, child in children.items() if regex.match(its_name)]

    def expand(self, pattern: Pattern, recursive: bool, maxdepth: int | None) -> list[Entry]:
        """What fsspec's `expand_path` selects, sorted.

        `follow` applies only to the pattern and to what it matches, which then stands as a
        directory. No symlink further down is entered.
        """
        check_depth(maxdepth)
        if pattern.names:
            tops = self.glob(pattern, maxdepth)
            maxdepth = maxdepth and maxdepth - 1
        else:
            tops = [self.tree.entry(pattern.root)]
        found: dict[str, Entry] = {}
        for top in sorted(tops, key=lambda entry: entry.path):
            if maxdepth is None and top.is_dir and top.path in found:
                continue  # It lies below an earlier match, so it has been listed.
            found[top.path] = as_directory(top) if self.follow else top
            if recursive and self._enters(top):
                below = replace(self, follow=False).below(top, maxdepth)
                found.update((entry.path, entry) for entry in below)
        return [found[path] for path in sorted(found)]

    def _enters(self, entry: Entry) -> bool:
        if self.follow and entry.is_unreachable and "=" in posixpath.basename(entry.path):
            # The name is that of a partition of a data set, which Dask would silently leave out.
            self._top(entry.path)  # This reports the reason.
        return entry.leads_to_dir if self.follow else entry.is_dir

    def _top(self, path: str) -> Entry | None:
        try:
            top = self.tree.entry(path)
            return top if top.stat else replace(top, stat=self.tree.stat(path))
        except OSError as error:
            self.on_error(error)
            return None

    def _children(self, directory: Entry) -> list[Entry]:
        try:
            return self.tree.children(directory.path)
        except OSError as error:
            self.on_error(error)
            return []

    def _ancestors(self, path: str) -> set[_FileId]:
        """The directories above `path`, up to the top of its export."""
        ancestors: set[_FileId] = set()
        while True:
            path += "/.."
            (parent,) = self.tree.stats([path], follow=True)
            if isinstance(parent, OSError) or _id(parent) in ancestors:
                return ancestors
            ancestors.add(_id(parent))


def as_directory(entry: Entry) -> Entry:
    """Put a directory in place of a symlink to it. Any other entry stays as it is."""
    return replace(entry, lstat=entry.stat) if entry.stat and entry.leads_to_dir else entry


#: How often one symlink may be entered. Directories that link to each other, as packages do, have
#: exponentially many paths.
_ROUTES_MAX = 16

_FileId = tuple[int, int] | None


def _id(stat: Stat | None) -> _FileId:
    return (stat.st_dev, stat.st_ino) if stat else None
