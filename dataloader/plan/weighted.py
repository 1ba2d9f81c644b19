"""Samplers that take a number for each sample: its weight, or its length."""

import zlib
from typing import Any

import numpy as np

from dataloader.data.batch import Array, Indices
from dataloader.data.context import digest
from dataloader.data.registry import register
from dataloader.errors import ConfigError, whole
from dataloader.plan.samplers import SeededSampler
from dataloader.plan.shuffle import permute
from dataloader.sources.arrays import Arrays


@register("weighted")
class WeightedSampler(SeededSampler):
    """Draws samples with chances in proportion to their weights.

    Args:
        weights: One for each sample of the dataset, or the path of a `.npy` file of them.
        size: Draws per epoch. By default, as many as there are weights.
        replacement: False draws no sample twice in an epoch.
        seed: The loader's, unless given.
    """

    def __init__(
        self,
        weights: Any,
        size: int | None = None,
        replacement: bool = True,
        seed: int | None = None,
    ) -> None:
        self._weights, self._replacement = _per_sample("weights", weights), replacement
        super().__init__(len(self._weights) if size is None else size, seed)
        if not (possible := np.count_nonzero(self._weights)):
            raise ConfigError("weights needs a value above 0")
        if not replacement and self._size > possible:
            raise ConfigError(
                f"cannot draw {self._size} samples without replacement from the {possible} whose "
                "weight is above 0; lower size="
            )

    def fingerprint(self) -> str:
        return f"weights {_checksum(self._weights)}, replacement={bool(self._replacement)}"

    def indices(self, epoch: int = 0) -> Indices:
        possible: Indices = np.flatnonzero(self._weights)
        weights = self._weights[possible].astype(np.float64)
        # numpy keeps a bit generator's output the same in every version, but not `choice`'s.
        bits = np.random.PCG64(int.from_bytes(digest(*self._key(b"weighted", epoch))))
        count = self._size if self._replacement else len(possible)
        uniform = ((bits.random_raw(count) >> np.uint64(12)) + 0.5) / 2.0**52
        if self._replacement:
            edges = np.cumsum(weights / weights.max())
            drawn: Indices = edges[:-1].searchsorted(uniform * edges[-1], "right")
            return possible[drawn]
        # The first to arrive, when each waits an exponential time at the rate of its weight.
        arrivals = np.log(-np.log(uniform)) - np.log(weights)
        return possible[np.argsort(arrivals, kind="stable")[: self._size]]


@register("bucket")
class BucketSampler(SeededSampler):
    """Every sample once, with similar lengths in a batch and the batches in random order.

    Args:
        lengths: One for each sample of the dataset, or the path of a `.npy` file of them.
        batch_size: The loader's, or a multiple of it.
        window: How many batches are sorted together. More gives less padding and less variety.
        seed: The loader's, unless given.
    """

    def __init__(
        self, lengths: Any, batch_size: int, window: int = 100, seed: int | None = None
    ) -> None:
        self._lengths = _per_sample("lengths", lengths)
        super().__init__(len(self._lengths), seed)
        self.batch_size = whole("batch_size", batch_size, 1)
        self.window = whole("window", window, 1)

    def fingerprint(self) -> str:
        return f"lengths {_checksum(self._lengths)}, {self.window} batches of {self.batch_size}"

    def indices(self, epoch: int = 0) -> Indices:
        order = permute(self._key(b"bucket", epoch), self._size)
        # The short batch stays last, or it would shift every later cut. It is set aside before
        # sorting, so that dropping it favours no length.
        full, rest = np.split(order, [self._size - self._size % self.batch_size])
        for start in range(0, len(full), span := self.window * self.batch_size):
            window = full[start : start + span]
            window[:] = window[self._lengths[window].argsort(kind="stable")]
        batches = full.reshape(-1, self.batch_size)
        return np.append(batches[permute(self._key(b"buckets", epoch), len(batches))], rest)


def _checksum(values: Array) -> str:
    return f"{zlib.crc32(np.ascontiguousarray(values, '<f8').data):08x}"


def _per_sample(name: str, values: Any) -> Array:
    array = Arrays(**{name: values}).fields[name]
    if array.ndim != 1 or array.dtype.kind not in "biuf":
        raise ConfigError(f"{name} needs one number per sample, got {array.dtype} {array.shape}")
    if len(bad := np.flatnonzero(~np.isfinite(array) | (array < 0))):
        raise ConfigError(f"{name}[{bad[0]}] is {array[bad[0]]}; it must be finite and at least 0")
    return array
