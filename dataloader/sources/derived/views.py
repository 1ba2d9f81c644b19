"""Other ways to read a random dataset: some of its samples, or all of them as a stream."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataloader.data import copies
from dataloader.data.adapters import Adapter, View
from dataloader.data.batch import Indices
from dataloader.data.context import Key
from dataloader.data.dataset import RandomDataset, StreamDataset
from dataloader.data.stages import is_rowwise
from dataloader.plan.shuffle import permute_at
from dataloader.sources.arrays import in_bounds


class Selected(View, RandomDataset):
    """Its sample i is sample `locate(i)` of `inner`, or without `locate`, sample i."""

    def __init__(
        self,
        inner: RandomDataset,
        size: int,
        locate: Callable[[Indices], Indices] | None,
        identity: str,
    ) -> None:
        self.inner, self._size, self._locate, self._identity = inner, size, locate, identity
        self.thread_safe, self.rowwise = inner.thread_safe, is_rowwise(inner)

    def size(self) -> int:
        return self._size

    def open(self) -> None:
        self.inner.open()

    def _opened_copy(self) -> Any:
        return copies.changed(self, inner=copies.opened(self.inner))

    def next(self, indices: Indices, /) -> Any:
        rows = in_bounds(indices, self._size)
        return self.inner.next(self._locate(rows) if self._locate else rows)


@dataclass(frozen=True)
class Permuted:
    """Locates a part of a split: the stretch from `start` of one permutation of the dataset."""

    key: Key
    size: int
    start: int

    def __call__(self, indices: Indices) -> Indices:
        return permute_at(self.key, self.size, indices + self.start)


class Streamed(Adapter, StreamDataset):
    """A random dataset, read in order."""

    def __init__(self, inner: RandomDataset, shards: int) -> None:
        self.inner, self.shards, self._size = inner, shards, inner.size()
        self._at, self._stop, self.rowwise = 0, self._size, is_rowwise(inner)

    def size(self) -> int:
        return self._size

    def shard_size(self, shard: int) -> int:
        return self._edge(shard + 1) - self._edge(shard)

    def _edge(self, shard: int) -> int:
        return self._size * shard // self.shards

    def open(self, shard: int) -> None:
        self.inner.open()
        self._at, self._stop = self._edge(shard), self._edge(shard + 1)

    def skip(self, count: int) -> None:
        self._at = min(self._at + count, self._stop)

    def next(self, count: int, /) -> Any:
        start = self._at
        self.skip(count)
        return self.inner.next(np.arange(start, self._at)) if start < self._at else None
