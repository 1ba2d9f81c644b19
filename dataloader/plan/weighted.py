"""Samplers that take a number for each sample: its weight, or its length."""

import secrets
import zlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from dataloader.data.arrays import as_column
from dataloader.data.batch import Array, Indices
from dataloader.data.context import digest
from dataloader.data.grouping import batch_ends, check_budget
from dataloader.errors import ConfigError, whole_number
from dataloader.plan.samplers import BatchSampler, SeededSampler, SeekableSampler
from dataloader.plan.shuffle import permute

PART = 1 << 16  # numbers worked on at once, few enough to stay in the CPU's cache
CLASSES = 32  # so that lengths in one class differ by at most a sixteenth


class WeightedSampler(SeekableSampler):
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
        if self._replacement:
            return _look_up(_cumulative(self._weights), self._uniform(epoch, 0, self._size))
        # The first to arrive, when each waits an exponential time at the rate of its weight.
        possible: Indices = np.flatnonzero(self._weights)
        arrivals = np.empty(len(possible))
        for start in range(0, len(possible), PART):
            weights = self._weights[possible[start : start + PART]].astype(np.float64)
            uniform = self._uniform(epoch, start, start + len(weights))
            arrivals[start : start + PART] = np.log(-np.log(uniform)) - np.log(weights)
        return possible[_smallest(arrivals, self._size)]

    def _seeks(self, samples: int | None) -> bool:
        # Surplus weights can give an index outside the dataset, and only whole epochs are checked.
        fits = samples is None or len(self._weights) <= samples
        return type(self).indices is WeightedSampler.indices and bool(self._replacement) and fits

    def _between(self, epoch: int, start: int, stop: int) -> Indices:
        assert self._replacement
        return _look_up(self._edges, self._uniform(epoch, start, stop))

    def _uniform(self, epoch: int, start: int, stop: int) -> Array:
        """Part of an epoch's random numbers, each above 0 and below 1."""
        # numpy keeps a bit generator's output the same in every version, but not `choice`'s.
        bits = np.random.PCG64(int.from_bytes(digest(*self._key(b"weighted", epoch))))
        bits.advance(int(start))
        return ((bits.random_raw(stop - start) >> np.uint64(12)) + 0.5) / 2.0**52

    @cached_property
    def _edges(self) -> Array:
        return _cumulative(self._weights)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the edges, which are large and quick to compute again."""
        return {name: value for name, value in vars(self).items() if name != "_edges"}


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
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.window = whole_number("window", window, 1)

    def fingerprint(self) -> str:
        return f"lengths {_checksum(self._lengths)}, {self.window} batches of {self.batch_size}"

    def indices(self, epoch: int = 0) -> Indices:
        key, order = self._key(b"bucket", epoch), np.empty(self._size, np.int64)
        for start in range(0, self._size, PART):
            order[start : start + PART] = permute(key, self._size, start, start + PART)
        lengths = self._lengths
        if lengths.dtype.kind in "iu" and lengths.max(initial=0) < 1 << 16:
            lengths = lengths.astype(np.uint16)  # numpy sorts these by radix, which is far quicker
        # The short batch stays last, or it would shift every later cut. It is set aside before
        # sorting, so that dropping it favours no length.
        full, rest = np.split(order, [self._size - self._size % self.batch_size])
        for start in range(0, len(full), span := self.window * self.batch_size):
            window = full[start : start + span]
            window[:] = window[lengths[window].argsort(kind="stable")]
        batches = full.reshape(-1, self.batch_size)
        return np.append(batches[permute(self._key(b"buckets", epoch), len(batches))], rest)


class BudgetSampler(BatchSampler):
    """Every sample once, in batches of similar lengths with count x longest at most `budget`.

    Lengths within a few percent of each other count as equal, so that each epoch has other groups
    and yet as many batches.

    Args:
        lengths: One for each sample of the dataset, or the path of a `.npy` file of them.
        budget: In the lengths' unit, such as tokens.
        seed: The loader's, unless given.
    """

    def __init__(self, lengths: Any, budget: float, seed: int | None = None) -> None:
        given = _per_sample("lengths", lengths)
        check_budget(budget)
        if len(over := np.flatnonzero(given > budget)):
            raise ConfigError(
                f"lengths[{over[0]}] is {given[over[0]]}, over the budget of {budget}. Raise the "
                "budget, or cut or leave out such samples"
            )
        self.seed = None if seed is None else whole_number("seed", seed)
        self._drawn = secrets.randbits(63)
        self._fingerprint = f"lengths {_checksum(given)}, budget {budget:g}"
        # A class is a length's leading bits, which unlike a logarithm are exact on every CPU.
        fractions, exponents = np.frexp(given.astype(np.float64))
        leading = np.ldexp(np.floor(fractions * CLASSES), exponents)
        _, self._classes, counts = np.unique(-leading, return_inverse=True, return_counts=True)
        longest = np.zeros(len(counts))
        np.maximum.at(longest, self._classes, given)
        self._classes = self._classes.astype(np.uint16)  # numpy sorts these by radix
        self._edges = np.array([0, *batch_ends(np.repeat(longest, counts), budget)])

    def fingerprint(self) -> str:
        return self._fingerprint

    def num_batches(self) -> int:
        return len(self._edges) - 1

    def __len__(self) -> int:
        return self.num_batches()

    def batches(self, epoch: int = 0) -> Iterator[Indices]:
        key = self._drawn if self.seed is None else self.seed, whole_number("epoch", epoch)
        order = permute((b"budget", *key), len(self._classes))
        order = order[self._classes[order].argsort(kind="stable")]
        for batch in permute((b"budgets", *key), self.num_batches()).tolist():
            yield order[self._edges[batch] : self._edges[batch + 1]]


def _cumulative(weights: Array) -> Array:
    """Where each sample's share ends, up to the last sample that can be drawn."""
    stop = len(weights) - int(np.argmax(weights[::-1] != 0))
    edges = weights[:stop].astype(np.float64)
    edges /= edges.max()  # so that the sum cannot overflow
    return np.cumsum(edges, out=edges)


def _look_up(edges: Array, uniform: Array) -> Indices:
    """The sample in whose share each number falls."""
    drawn = np.empty(len(uniform), np.int64)
    for start in range(0, len(uniform), PART):
        # In rising order, each search finds most of its path already in the CPU's cache.
        order = start + uniform[start : start + PART].argsort()
        drawn[order] = edges[:-1].searchsorted(uniform[order] * edges[-1], "right")
    return drawn


def _smallest(values: Array, count: int) -> Indices:
    """`values.argsort(kind="stable")[:count]`, without the cost of a stable sort."""
    if 0 < count < len(values) // 2:
        near: Indices = np.flatnonzero(values <= np.partition(values, count - 1)[count - 1])
        return near[_stable_order(values[near])[:count]]
    return _stable_order(values)[:count]


def _stable_order(values: Array) -> Indices:
    """For float64 values that are seldom equal."""
    # Integers in the same order as the floats. With each place in its key's low bits, a plain sort
    # does the work of a far slower argsort.
    keys = values.view(np.int64) >> 63
    keys &= (1 << 63) - 1
    keys ^= values.view(np.int64)
    low = (1 << len(values).bit_length()) - 1
    keys &= ~low
    keys |= np.arange(len(values))
    keys.sort()
    order: Indices = keys & low
    # Values that differ only in those low bits are still in the order of their places.
    keys &= ~low
    same = keys[1:] == keys[:-1]
    close = np.flatnonzero(np.append(same, False) | np.append(False, same))
    order[close] = order[close][values[order[close]].argsort(kind="stable")]
    return order


def _checksum(values: Array) -> str:
    return f"{zlib.crc32(np.ascontiguousarray(values, '<f8').data):08x}"


def _per_sample(name: str, values: Any) -> Array:
    array = as_column(name, values)
    if array.ndim != 1 or array.dtype.kind not in "biuf":
        raise ConfigError(f"{name} needs one number per sample, got {array.dtype} {array.shape}")
    if len(bad := np.flatnonzero(~np.isfinite(array) | (array < 0))):
        raise ConfigError(f"{name}[{bad[0]}] is {array[bad[0]]}; it must be finite and at least 0")
    return array
