"""Moving and removing. Neither goes through a symlink that the caller did not name."""

from __future__ import annotations

import errno
import posixpath
import re
from contextlib import suppress
from pathlib import PurePosixPath

from . import _core
from ._calls import results
from ._core import Client
from ._search import Pattern, Search, check_depth, skip_unreadable
from ._trees import Entry, RemoteTree, may_be_same_file, temporary_beside


def remove(tree: RemoteTree, paths: list[str], recursive: bool, maxdepth: int | None) -> None:
    """Remove files or trees, many at once. After a failure, no more are started."""
    check_depth(maxdepth)
    patterns = _parse(tree, paths)
    if recursive and maxdepth is not None:
        return _remove_levels(tree, patterns, maxdepth)
    names = _select(tree, patterns, maxdepth)
    if recursive:
        names = _outermost(names)
    results(lambda name: tree.servers.start(name, Client.remove, recursive), names)


def _remove_levels(tree: RemoteTree, patterns: list[Pattern], maxdepth: int) -> None:
    """Remove what lies within `maxdepth` levels. A directory that holds anything deeper stays."""
    search = Search(tree, follow=False)
    entries = {it.path: it for pattern in patterns for it in search.expand(pattern, True, maxdepth)}
    if patterns and not entries:
        raise _no_match(tree, patterns[0])
    files = [path for path, entry in entries.items() if not entry.is_dir]
    # Trying each directory first refuses the top of an export before it is emptied.
    directories = [
        path for path in sorted(entries.keys() - files) if not _remove_if_empty(tree, path)
    ]
    results(lambda path: tree.servers.start(path, Client.remove, False), files)
    for path in reversed(directories):
        _remove_if_empty(tree, path)


def _remove_if_empty(tree: RemoteTree, directory: str) -> bool:
    try:
        tree.servers.start(directory, Client.remove_dir).result()
    except OSError as error:
        if error.errno != errno.ENOTEMPTY:
            raise
        return False
    return True


def move(tree: RemoteTree, paths: str | list[str], dest: str, is_dir: bool) -> None:
    """Move `paths` to `dest`, or into it. With `is_dir`, it is made as a directory if need be."""
    patterns = _parse(tree, [paths] if isinstance(paths, str) else paths)
    sources = _outermost(_select(tree, patterns, None))
    is_one = isinstance(paths, str) and not patterns[0].names
    if is_one:
        moved = tree.entry(sources[0])
        if sources == [dest]:
            return
    if is_dir or not is_one:
        tree.makedirs(dest)
    elif not tree.isdir(dest):
        if moved.is_dir and not dest.startswith(f"{sources[0]}/"):
            tree.makedirs(posixpath.dirname(dest))  # `shutil.move` does so too.
        return _move(tree, moved, dest)
    dests = [f"{dest}/{posixpath.basename(source)}" for source in sources]
    if is_one and tree.stat_or_none(dests[0]):
        raise tree.error(errno.EEXIST, dests[0])
    move_pairs(tree, sources, dests)


def move_pairs(tree: RemoteTree, paths: list[str], dests: list[str]) -> None:
    """Give each path its new name, in turn."""
    pairs = list(zip(paths, dests, strict=True))
    if len(set(dests)) < len(dests):
        raise ValueError("several files would get the same name")
    for path, dest in pairs:
        _move(tree, tree.entry(path), dest)


def _move(tree: RemoteTree, moved: Entry, dest: str) -> None:
    if moved.is_link and may_be_same_file(moved.stat, tree.stat_or_none(dest, follow=False)):
        raise tree.error(errno.EINVAL, moved.path, "is a symlink to the file that it would replace")
    try:
        tree.rename(moved.path, dest)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _move_by_copying(tree, moved, dest)


def _move_by_copying(tree: RemoteTree, moved: Entry, dest: str) -> None:
    """The source is removed only once all of its copy is on stable storage, under its name."""
    copy = temporary_beside(dest)
    try:
        _core.copy(tree.locate(moved.path), tree.locate(copy), recursive=True, exact=False).result()
        tree.rename(copy, dest)
    except TimeoutError:
        raise  # Cleaning up would only time out too.
    except BaseException:
        with suppress(OSError):
            tree.servers.start(copy, Client.remove, True).result()
        raise
    # If the two paths are routes to one file, the copy has just taken the source's place.
    if tree.stat(moved.path, follow=False).st_ino == moved.lstat.st_ino:
        tree.servers.start(moved.path, Client.remove, True).result()


def _parse(tree: RemoteTree, paths: list[str]) -> list[Pattern]:
    """Brackets alone make no pattern here, or removing ``run[1]`` twice would remove ``run1``."""
    wild = [path for path in paths if _WILDCARD.search(path)]
    parsed = zip(wild, Pattern.parse_all(tree, wild), strict=True)
    patterns = {path: it for path, it in parsed if any(map(_WILDCARD.search, it.names))}
    return [patterns.get(path, Pattern(path)) for path in paths]


#: The last alternative is what `glob.escape` makes of a bracket.
_WILDCARD = re.compile(r"\*|\?|\[\[]")


def _select(tree: RemoteTree, patterns: list[Pattern], maxdepth: int | None) -> list[str]:
    search = Search(tree, follow=False, on_error=skip_unreadable)
    paths = []
    for pattern in patterns:
        if pattern.names:
            paths += sorted(entry.path for entry in search.glob(pattern, maxdepth))
        else:
            paths.append(pattern.root)
    if patterns and not paths:
        raise _no_match(tree, patterns[0])
    return list(dict.fromkeys(paths))


def _no_match(tree: RemoteTree, pattern: Pattern) -> OSError:
    return tree.error(errno.ENOENT, "/".join([pattern.root, *pattern.names]))


def _outermost(paths: list[str]) -> list[str]:
    """Those of `paths` that lie below no other."""
    normal = {path: PurePosixPath(posixpath.normpath(path)) for path in paths}
    named = set(normal.values())
    return [path for path in paths if named.isdisjoint(normal[path].parents)]
