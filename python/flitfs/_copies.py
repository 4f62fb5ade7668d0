"""Copying many files at once, to the places that fsspec's `copy`, `get` and `put` would choose.

Symlinks are followed in the paths that the caller names. Below those paths, a symlink to a
directory is copied as a symlink, and a symlink that is in the way at the destination is replaced,
so that nothing is written through it.
"""

from __future__ import annotations

import errno
import posixpath
from collections.abc import Callable
from dataclasses import dataclass

from fsspec.callbacks import Callback
from fsspec.utils import other_paths

from . import _core
from ._calls import results
from ._search import Pattern, Search, as_directory, skip_absent, skip_unreadable
from ._trees import ABSENT, Entry, Tree, may_be_same_file

#: One path or several. A final slash is kept, as it marks a directory or its contents.
Paths = str | list[str]


@dataclass(frozen=True)
class Job:
    """One file, directory or symlink to copy."""

    entry: Entry
    to: str
    #: The destination that the caller named: `to` itself, or a directory above it.
    named: str

    @property
    def is_symlink(self) -> bool:
        return self.entry.is_link and not self.entry.leads_to_file


@dataclass(frozen=True)
class Copier:
    """Copies from one tree to another, or within one."""

    source: Tree
    dest: Tree
    #: Whether a source that does not exist is left out, rather than an error.
    skip_missing: bool = False
    #: If given, this copies each regular file, in place of the client's own copy.
    copy_file: Callable[[Job], None] | None = None

    def plan(self, paths: Paths, to: Paths, recursive: bool, maxdepth: int | None) -> list[Job]:
        if isinstance(paths, list) and isinstance(to, list):
            return self.plan_pairs(paths, to)
        directories: dict[str, Entry] = {}
        if isinstance(paths, list):
            entries, keeps_name = self._select_all(paths, recursive, maxdepth), False
        else:
            pattern = Pattern.parse(self.source, paths.rstrip("/"))
            entries = self._select(pattern, recursive, maxdepth)
            if not entries:
                raise self.source.error(errno.ENOENT, paths)
            if not recursive or maxdepth is not None:
                directories = {entry.path: entry for entry in entries if entry.is_dir}
                entries = [entry for entry in entries if not entry.leads_to_dir]
            if pattern.names:
                keeps_name = len(entries) == 1
            else:
                means_contents = posixpath.basename(paths) in {"", ".", ".."}
                may_keep_name = bool(entries) and not means_contents
                keeps_name = may_keep_name and isinstance(to, str) and self._is_dir(to)
        if not entries:
            return []
        sources = [entry.path for entry in entries]
        if isinstance(to, list):
            return self.plan_pairs(sources, to)
        dests = other_paths(sources, to, exists=keeps_name, flatten=isinstance(paths, list))
        jobs = [Job(*pair, to.rstrip("/")) for pair in zip(entries, dests, strict=True)]
        return [*_parents(jobs, directories), *jobs]

    def plan_pairs(self, paths: list[str], dests: list[str]) -> list[Job]:
        """Each path is taken literally, and a directory is copied without its contents."""
        entries = self.source.entries([path.rstrip("/") for path in paths])
        jobs = []
        for entry, to in zip(entries, dests, strict=True):
            if named := self._named(entry):
                jobs.append(Job(named, to.rstrip("/"), to.rstrip("/")))
        return jobs

    def _is_dir(self, to: str) -> bool:
        return to.endswith("/") or self.dest.isdir(to)

    def _select_all(self, paths: list[str], recursive: bool, maxdepth: int | None) -> list[Entry]:
        patterns = Pattern.parse_all(self.source, [path.rstrip("/") for path in paths])
        literal = self.source.entries([it.root for it in patterns if not it.names])
        entries = [named for entry in literal if (named := self._named(entry))]
        directories = [Pattern(entry.path) for entry in entries if recursive and entry.is_dir]
        for pattern in directories + [it for it in patterns if it.names]:
            entries += self._select(pattern, recursive, maxdepth)
        if paths and not entries and not self.skip_missing:
            raise self.source.error(errno.ENOENT, paths[0])
        return [entry for _, entry in sorted({entry.path: entry for entry in entries}.items())]

    def _select(self, pattern: Pattern, recursive: bool, maxdepth: int | None) -> list[Entry]:
        if not pattern.names and not self._named(*self.source.entries([pattern.root])):
            return []
        # The copy of a tree must not leave a directory out in silence.
        on_error = skip_absent if recursive or "**" in pattern.names else skip_unreadable
        return Search(self.source, True, on_error).expand(pattern, recursive, maxdepth)

    def _named(self, entry: Entry | OSError) -> Entry | None:
        """Check a source that the caller named. If it is a symlink, it must lead somewhere."""
        try:
            if isinstance(entry, OSError):
                raise entry
            if entry.stat is None:
                self.source.stat(entry.path)  # This raises the reason.
            return as_directory(entry)
        except OSError as error:
            if self.skip_missing and error.errno in ABSENT:
                return None
            raise

    def copy_one(self, path: str, to: str, callback: Callback) -> None:
        """Copy a file or make a directory. `callback` counts bytes."""
        self.run(self.plan_pairs([path], [to]), lambda job, size: _count_bytes(callback, size))

    def run(self, jobs: list[Job], finished: Callable[[Job, int], None]) -> None:
        """Do the jobs, as if in turn. `finished` is told of each, and of its size."""
        # Of several copies to one name, the last counts.
        files = {job.to: job for job in jobs if not job.entry.is_dir}
        self._make_directories(jobs)
        self._check_named_destinations(list(files.values()))
        left = []
        for job in jobs:
            if files.get(job.to) is not job:
                finished(job, 0)
            elif self.copy_file and job.entry.leads_to_file:
                self.copy_file(job)
                finished(job, job.entry.size)
            else:
                left.append(job)

        def start(job: Job) -> _core.Call[int]:
            source, dest = self.source.locate(job.entry.path), self.dest.locate(job.to)
            return _core.copy(source, dest, job.is_symlink, exact=job.to != job.named)

        overwrites_a_source = any(job.entry.path in files for job in left)
        results(start, left, at_once=1 if overwrites_a_source else 16, each=finished)

    def _check_named_destinations(self, files: list[Job]) -> None:
        """Refuse a directory in a file's place, which the client would put the file into."""
        dests = [job.to for job in files if job.to == job.named]
        for old in self.dest.entries(dests):
            if isinstance(old, Entry) and old.leads_to_dir:
                raise self.dest.error(errno.EISDIR, old.path)

    def _make_directories(self, jobs: list[Job]) -> None:
        sources = {job.to: job.entry for job in jobs if job.entry.is_dir}
        permissions = self._permissions([job for job in jobs if job.entry.is_dir])
        named, below = set(), set()
        for job in jobs:
            path = job.to if job.entry.is_dir else posixpath.dirname(job.to)
            while len(path) > len(job.named) and path != "/":
                below.add(path)
                path = posixpath.dirname(path)
            named.add(path)
        for path in sorted(named):
            self.dest.makedirs_for(path, permissions.get(path, []))
        new = set()
        for path in sorted(below):
            if posixpath.dirname(path) in new or self._make_way(path, sources.get(path)):
                self.dest.makedirs_for(path, permissions.get(path, []))
                new.add(path)
            elif path in permissions:
                _core.narrow_dir(self.dest.locate(path), permissions[path]).result()

    def _permissions(self, jobs: list[Job]) -> dict[str, list[_core.Permissions]]:
        """The permissions of the sources of each destination, of which there may be several."""
        found = results(lambda job: self.source.permissions(job.entry.path), jobs)
        by_name: dict[str, list[_core.Permissions]] = {}
        for job, permissions in zip(jobs, found, strict=True):
            by_name.setdefault(job.to, []).append(permissions)
        return by_name

    def _make_way(self, path: str, source: Entry | None) -> bool:
        """Remove any symlink where a directory is wanted. Returns whether to make the directory."""
        try:
            old = self.dest.entry(path)
        except FileNotFoundError:
            return True
        if old.is_link:
            if source and may_be_same_file(old.stat, source.lstat):
                raise self.dest.error(errno.EINVAL, path, _ONTO_ITSELF)
            self.dest.unlink(path)
        return not old.is_dir


def _parents(jobs: list[Job], directories: dict[str, Entry]) -> list[Job]:
    """Jobs for those of `directories` that `jobs` make anyway, so that they get their modes."""
    parents = {}
    for job in jobs:
        path, to = posixpath.dirname(job.entry.path), posixpath.dirname(job.to)
        while len(to) >= len(job.named) and to != "/":
            if path in directories:
                parents[to] = Job(directories[path], to, job.named)
            path, to = posixpath.dirname(path), posixpath.dirname(to)
    return list(parents.values())


def count_files(callback: Callback, total: int) -> Callable[[Job, int], None]:
    """Count files in fsspec's `callback`, and the bytes of each file in a branch of it."""

    def count(job: Job, size: int) -> None:
        with callback.branched(job.entry.path, job.to) as branch:
            _count_bytes(branch, size)
        callback.relative_update(1)

    callback.set_size(total)
    return count


def _count_bytes(callback: Callback, size: int) -> None:
    callback.set_size(size)
    callback.relative_update(size)


_ONTO_ITSELF = "cannot copy a file onto itself"
