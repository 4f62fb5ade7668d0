"""A file that is read through one of fsspec's caches."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from fsspec.spec import AbstractBufferedFile

from ._file import open_file

if TYPE_CHECKING:
    from ._filesystem import NFSFileSystem


class CachedFile(AbstractBufferedFile):  # type: ignore[misc]
    """For callers that name a `cache_type`, as ``blockcache`` does before it swaps the cache."""

    def __init__(
        self,
        fs: NFSFileSystem,
        path: str,
        block_size: int | None,
        cache_type: str,
        cache_options: dict[str, object] | None,
    ) -> None:
        self._file = open_file(fs, path, "rb", buffer_size=1, autocommit=True)
        # The `background` cache fetches from a second thread.
        self._fetching = threading.Lock()
        options = {"cache_type": cache_type, "cache_options": cache_options}
        super().__init__(fs, path, "rb", block_size, size=self._file.size, **options)

    def _fetch_range(self, start: int, end: int) -> bytes:
        with self._fetching:
            self._file.seek(start)
            return self._file.read(max(0, min(end, self.size) - start))

    def close(self) -> None:
        if not self.closed:
            self._file.close()
        super().close()
