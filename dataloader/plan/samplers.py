"""Samplers: the order in which an epoch visits a random dataset."""

import hashlib
import reprlib
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np

from dataloader.data.batch import Indices
from dataloader.data.context import Key
from dataloader.errors import ConfigError, whole_number
from dataloader.plan.shuffle import permute


class Sampler(ABC):
    """Subclass this with an `indices` that depends on the epoch alone and covers all ranks.

    A loader gives its own seed to a sampler whose `seed` is None.
    """

    seed: int | None = None

    def size(self) -> int:
        """Samples per epoch. Override it to save computing an epoch's indices."""
        indices = self.indices(0)
        return len(indices) if isinstance(indices, Sized) else sum(1 for _ in indices)

    @abstractmethod
    def indices(self, epoch: int = 0) -> Indices | Iterable[int]:
        """The epoch's sample indices, in order."""


class SeededSampler(Sampler):
    """What the built-in samplers share. With no seed and no loader, it draws one of its own."""

    def __init__(self, size: int, seed: int | None = None) -> None:
        self._size = whole_number("size", size)
        self.seed = None if seed is None else whole_number("seed", seed)
        self._drawn = secrets.randbits(63)

    def size(self) -> int:
        return self._size

    def _key(self, purpose: bytes, epoch: int) -> Key:
        seed = self._drawn if self.seed is None else self.seed
        return purpose, seed, whole_number("epoch", epoch)


class SeekableSampler(SeededSampler):
    """A sampler that computes any part of an epoch on its own. See `is_seekable`."""

    def indices(self, epoch: int = 0) -> Indices:
        return self._between(whole_number("epoch", epoch), 0, self._size)

    @abstractmethod
    def _between(self, epoch: int, start: int, stop: int) -> Indices:
        """`indices(epoch)[start:stop]`, for 0 <= start <= stop <= size."""

    def _seeks(self, samples: int | None) -> bool:
        return type(self).indices is SeekableSampler.indices


def is_seekable(sampler: object, samples: int | None = None) -> bool:
    """Whether `_between` can stand in for `indices`, on a dataset of `samples` if that is given.

    It cannot once a subclass overrides `indices`.
    """
    return isinstance(sampler, SeekableSampler) and sampler._seeks(samples)


class SequentialSampler(SeekableSampler):
    """Every sample once, in order."""

    def __init__(self, size: int) -> None:
        super().__init__(size)

    def _between(self, epoch: int, start: int, stop: int) -> Indices:
        return np.arange(start, stop, dtype=np.int64)


class RandomSampler(SeekableSampler):
    """Every sample once, in a new order each epoch."""

    def _between(self, epoch: int, start: int, stop: int) -> Indices:
        return permute(self._key(b"samples", epoch), self._size, start, stop)


class ListSampler(SeekableSampler):
    """The same indices in every epoch, of a dataset of `samples`."""

    def __init__(self, given: Any, samples: int, name: str = "sampler") -> None:
        self._indices = _as_indices(given, samples, name)
        super().__init__(len(self._indices))

    def _between(self, epoch: int, start: int, stop: int) -> Indices:
        return self._indices[start:stop]

    def fingerprint(self) -> str:
        return hashlib.sha256(self._indices.data).hexdigest()[:16]


def is_index_list(given: Any) -> bool:
    return isinstance(given, list | tuple | range) or hasattr(given, "__array__")


def _as_indices(given: Any, samples: int, name: str) -> Indices:
    """A copy, in which negative indices have been counted from the end."""
    try:
        if isinstance(given, range):
            given = np.arange(given.start, given.stop, given.step)
        indices = np.asarray(given)
    except ValueError:  # lists of unequal lists
        indices = np.empty((0, 0))
    if indices.ndim != 1 or (len(indices) and indices.dtype.kind not in "iu"):
        hint = ". For a mask, use np.flatnonzero(mask)" * (indices.dtype == bool)
        raise ConfigError(f"{name} needs a flat list of integers, got {reprlib.repr(given)}{hint}")
    if len(outside := indices[(indices < -samples) | (indices >= samples)]):
        raise ConfigError(f"{name}: index {outside[0]} is outside a dataset of {samples} samples")
    return indices.astype(np.int64) % max(1, samples)


class BatchSampler:
    """Cuts a sampler's indices into batches.

    Subclass it with a `batches` of your own for batches of varying size. Like a sampler's indices,
    they depend on the epoch and `self.seed` alone, and cover all ranks.
    """

    seed: int | None = None

    def __init__(self, sampler: Sampler, batch_size: int, drop_last: bool = False) -> None:
        if not isinstance(sampler, Sampler):
            raise ConfigError(
                f"BatchSampler needs a sampler, such as RandomSampler(size); got {sampler!r}"
            )
        self.sampler = sampler
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.drop_last = drop_last

    def num_batches(self) -> int:
        full, rest = divmod(self.sampler.size(), self.batch_size)
        return full + (rest > 0 and not self.drop_last)

    def batches(self, epoch: int = 0) -> Iterator[Indices]:
        given = self.sampler.indices(epoch)
        indices = np.asarray(given if isinstance(given, Sized) else list(given), dtype=np.int64)
        for start in range(0, self.num_batches() * self.batch_size, self.batch_size):
            yield indices[start : start + self.batch_size]


GivenSampler = Sampler | BatchSampler | Sequence[int] | Indices


def makes_batches(sampler: object) -> bool:
    return isinstance(sampler, BatchSampler) and type(sampler).batches is not BatchSampler.batches
