"""Several datasets in fixed proportions.

The mixture is one endless sequence, of which each epoch is the next `size` positions. A repeating
pattern gives each position its source, and that source's count of earlier turns gives the sample.
"""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np

from dataloader.data import context, fields, stages
from dataloader.data.batch import Indices
from dataloader.data.dataset import RandomDataset, fingerprint_of, unwrap
from dataloader.data.fields import Samples
from dataloader.data.registry import create
from dataloader.errors import ConfigError, DataError, whole
from dataloader.plan.shuffle import SORTED_UP_TO, permute
from dataloader.sources.arrays import checked

MAX_PERIOD = 1_000_000  # shares that need a longer pattern are rounded to millionths


def mix(
    datasets: Mapping[str, Any],
    weights: Mapping[str, float] | Sequence[float],
    size: int | None = None,
    shuffle: bool = False,
) -> RandomDataset:
    """Random datasets in exact proportions; each is used up before it repeats.

    Args:
        datasets: Datasets by name, or tables with a `type` and its parameters, as in a config.
        weights: By name, or in the same order. They need not add up to 1.
        size: Samples per epoch. By default, enough to use up every source.
        shuffle: Read each pass over a source in a new order. Unlike the loader's `shuffle`, this
            keeps the proportions in every batch.
    """
    if not isinstance(datasets, Mapping) or not datasets:
        raise ConfigError('mix needs datasets by name, as in mix({"a": a, "b": b}, [3, 1])')
    if not isinstance(weights, Mapping):
        if np.ndim(weights) != 1 or len(weights) != len(datasets):
            raise ConfigError(f"mix needs one weight for each of {list(datasets)}, got {weights!r}")
        weights = dict(zip(datasets, weights, strict=True))
    if weights.keys() != datasets.keys():
        raise ConfigError(f"the weights name {list(weights)}, but the datasets {list(datasets)}")
    for name, weight in weights.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise ConfigError(f"the weight of {name!r} must be a number from 0 up, got {weight!r}")
    if not (used := [name for name in datasets if weights[name]]):
        raise ConfigError("mix needs a weight above 0")
    sources = [Source(name, datasets[name]) for name in used]
    return Mix(sources, _turns([float(weights[name]) for name in used]), size, shuffle)


def _turns(weights: list[float]) -> list[int]:
    """The smallest whole numbers in the same proportions."""
    shares = [weight / math.fsum(weights) for weight in weights]
    ratios = [Fraction(share).limit_denominator(MAX_PERIOD) for share in shares]
    period = min(MAX_PERIOD, math.lcm(*(ratio.denominator for ratio in ratios)))
    if not all(ratios):
        period = MAX_PERIOD
    return [max(1, round(share * period)) for share in shares]


class Source:
    """One dataset of a mixture, with its own transforms."""

    def __init__(self, name: str, dataset: Any) -> None:
        if isinstance(dataset, dict) and "type" in dataset:
            dataset = create(dataset["type"], **{k: v for k, v in dataset.items() if k != "type"})
        pipeline = unwrap(dataset)
        self.dataset = pipeline.source
        if not isinstance(self.dataset, RandomDataset):
            raise ConfigError(f"mix takes random datasets, but {name!r} is a stream")
        if pipeline.max_skipped is not None:
            raise ConfigError(f"move .skip_errors() from {name!r} to the mix itself")
        if pipeline.cached is not None:
            raise ConfigError(f"a mix's sources have no cache; leave .cache() out of {name!r}")
        self.name, self.stages = name, pipeline.stages
        self.size = whole(f"the size of {name!r}", self.dataset.size(), 1)

    def fingerprint(self) -> str:
        return f"{self.name} {self.size} {fingerprint_of(self.dataset) or ''}".strip()

    def read(self, indices: Indices) -> Samples:
        try:
            # A copy, since the dataset may lend its own samples and a stage may edit them.
            samples = fields.detach(fields.as_samples(self.dataset.next(indices)))
            if self.stages:
                samples = fields.detach(stages.apply(self.stages, samples))
        except Exception as error:
            which = f"sample {indices[0]}" if len(indices) == 1 else f"{len(indices)} samples"
            raise DataError(f"{which} of {self.name!r}: {type(error).__name__}: {error}") from error
        if (count := fields.count(samples)) != len(indices):
            raise ConfigError(f"{self.name!r} gave {count} samples for {len(indices)} indices")
        return samples


class Mix(RandomDataset):
    def __init__(
        self, sources: list[Source], turns: list[int], size: int | None, shuffle: bool
    ) -> None:
        self._sources, self._turns, self._shuffle = sources, turns, shuffle
        # Each source's turns are spread evenly over the period.
        order = np.concatenate([(np.arange(n) + 0.5) / n for n in turns]).argsort(kind="stable")
        self._owners = np.repeat(np.arange(len(turns)), turns)[order]
        self._earlier = np.concatenate([np.arange(n) for n in turns])[order]
        needed = max(map(self._used_up, range(len(sources))))
        self._size = needed if size is None else whole("size", size, 1)

    def _used_up(self, number: int) -> int:
        """The positions in which a source's share, and also its actual turns, reach its size."""
        size, turns, period = self._sources[number].size, self._turns[number], len(self._owners)
        periods, turn = divmod(size - 1, turns)
        last = periods * period + int(np.flatnonzero(self._owners == number)[turn])
        return max(last + 1, -(-size * period // turns))

    def size(self) -> int:
        return self._size

    def fingerprint(self) -> str:
        return f"{[s.fingerprint() for s in self._sources]} {self._turns} shuffle={self._shuffle}"

    def open(self) -> None:
        for source in self._sources:
            source.dataset.open()

    def next(self, indices: Indices, /) -> Samples:
        rows = checked(indices, self._size)
        seed, epoch = context.current_pass()
        if (epoch + len(rows) + 1) * self._size >= 2**63:
            raise ConfigError(
                f"a mix of {self._size} samples has no epoch {epoch}; use a lower one"
            )
        epochs = context.row_epochs(len(rows))
        periods, places = np.divmod(epochs * self._size + rows, len(self._owners))
        owners, parts = self._owners[places], []
        for number in np.unique(owners).tolist():
            source, here = self._sources[number], owners == number
            turns = periods[here] * self._turns[number] + self._earlier[places[here]]
            key = (b"mix", seed, number)
            shuffled = self._shuffle and source.size > 1
            own = _shuffled(key, source.size, turns) if shuffled else turns % source.size
            context.set_row_epochs(epochs[here])  # the source may be a mix too
            parts.append(source.read(own))
        context.set_row_epochs(epochs)
        if not parts:
            return []
        return fields.take(fields.join(parts), owners.argsort(kind="stable").argsort())


def _shuffled(key: context.Key, size: int, turns: Indices) -> Indices:
    """The sample for each of a source's turns, with a new permutation for each pass."""
    passes, places = np.divmod(turns, size)
    breaks = np.flatnonzero((np.diff(turns) != 1) | (np.diff(passes) != 0)) + 1
    runs = []
    for first, count in zip([0, *breaks], np.diff([0, *breaks, len(turns)]), strict=True):
        which, start = (*key, int(passes[first])), int(places[first])
        if size <= SORTED_UP_TO:  # any part of these costs as much as the whole
            runs.append(_whole(which, size)[start : start + count])
        else:
            runs.append(permute(which, size, start, start + count))
    return np.concatenate(runs)


_whole = lru_cache(maxsize=64)(permute)
