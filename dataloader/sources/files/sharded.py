"""What the readers of one shard for each file share."""

import os
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from dataloader.data.file_order import FileOrder
from dataloader.data.streams import EncodedStream, is_built_in
from dataloader.sources.files.file import File, Paths, is_url
from dataloader.sources.files.storage import Storage


class Files(EncodedStream):
    """A stream with one shard for each of its `paths`."""

    def __init__(self, paths: Paths, storage: Storage, suffixes: Collection[str]) -> None:
        self._storage = storage
        found = self._storage.find(paths, suffixes)
        self.paths, self._file_order = list(found), FileOrder.of(found)
        self.shards, self._remote = len(found), any(map(is_url, found))
        self.cheap_to_keep_open = self._file(0).codec in (None, "gzip")  # others take megabytes

    def _file(self, shard: int) -> File:
        return self._storage.file(self.paths[shard])

    def __getstate__(self) -> dict[str, Any]:
        """Each shard is read by a copy. An array is mapped, where a list would be built anew."""
        keep = isinstance(self.paths, _PathArray) or not is_built_in(self)  # a subclass may edit it
        return super().__getstate__() | {"paths": self.paths if keep else _PathArray(self.paths)}


class _PathArray(Sequence[str]):
    def __init__(self, paths: Sequence[str]) -> None:
        self._array = np.array([os.fsencode(path) for path in paths])

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, at: Any) -> Any:
        found = self._array[at]
        return list(map(os.fsdecode, found)) if isinstance(at, slice) else os.fsdecode(found)
