"""Several datasets in given proportions.

A mix of random datasets is one endless sequence, of which each epoch is the next `size` positions.
A repeating pattern gives each position its source, and that source's count of earlier turns gives
the sample. With the weights 2 and 1, and 3 samples in a:

    position        0  1  2  3  4  5  6
    source          a  b  a  a  b  a  a
    earlier turns   0  0  1  2  1  3  4
    sample of a     0     1  2     0  1     the turn modulo its size, or with `shuffle`, permuted

A mix with a stream in it is read by `plan/stream/mixing.py`.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from dataloader.data import context, fields
from dataloader.data.batch import Indices
from dataloader.data.dataset import is_stream, wrap
from dataloader.data.fields import Samples
from dataloader.data.file_order import FileOrder
from dataloader.data.pipeline import Mixture, Pipeline
from dataloader.data.weights import Schedule, Weights
from dataloader.errors import ConfigError, whole_number
from dataloader.plan.shuffle import permute_at
from dataloader.sources.arrays import in_bounds
from dataloader.sources.derived.combined import Combined, Source, compare_classes, pipeline_of


def mix(
    datasets: Mapping[str, Any],
    weights: Weights,
    size: int | None = None,
    shuffle: bool = False,
    *,
    changes: Mapping[Any, Weights] | None = None,
    source_field: str | None = None,
) -> Any:
    """Datasets in exact proportions; each is used up before it repeats.

    If any is a stream, so is the mix, and it is endless unless it has a `size`.

    Args:
        datasets: Datasets by name, or tables with a `type` and its parameters, as in a config.
        weights: By name, or in the same order. They need not add up to 1.
        size: Samples per epoch. For random datasets, by default enough to use up every one.
        shuffle: Read each pass over a source in a new order. Unlike the loader's `shuffle` for
            random datasets, this keeps the proportions in every batch.
        changes: New weights by position, in samples of the mix over all ranks and epochs.
        source_field: A field to add, with the name of each sample's dataset.
    """
    if not isinstance(datasets, Mapping) or not datasets:
        raise ConfigError('mix needs datasets by name, as in mix({"a": a, "b": b}, [3, 1])')
    if not isinstance(source_field, str | None):
        raise ConfigError(f"source_field must be a field's name, got {source_field!r}")
    schedule = Schedule(list(datasets), weights, changes)
    size = None if size is None else whole_number("size", size, 1)
    pipelines = {name: _pipeline(name, datasets[name]) for name in schedule.names}
    if source_field is None:  # with it, the user can tell their labels apart
        compare_classes(pipelines)
    if not any(map(is_stream, pipelines.values())):
        sources = [Source(name, pipeline) for name, pipeline in pipelines.items()]
        return Mix(sources, schedule, size, shuffle, source_field)
    # Those of weight 0 too, so that a change on a resume can bring them in.
    pipelines = {name: pipelines.get(name) or _pipeline(name, datasets[name]) for name in datasets}
    cycled = {name: replace(each, cycled=True, size=None) for name, each in pipelines.items()}
    mixture = Mixture(cycled, schedule, bool(shuffle), source_field)
    return wrap(Pipeline(mixture, cycled=True, size=size))


def _pipeline(name: str, dataset: Any) -> Pipeline:
    pipeline = pipeline_of(dataset)
    if pipeline.cached is not None:
        raise ConfigError(f"a mix's sources have no cache; leave .cache() out of {name!r}")
    if pipeline.grouped:
        raise ConfigError(f"a mix takes samples; move .batch_by() from {name!r} to the mix itself")
    return pipeline


class Mix(Combined):
    def __init__(
        self,
        sources: list[Source],
        schedule: Schedule,
        size: int | None,
        shuffle: bool,
        source_field: str | None,
    ) -> None:
        turns = [count for count in schedule.pattern(0).turns if count]
        # Sources that join later may be added on a resume, so a state does not depend on them.
        super().__init__(sources, FileOrder.joined(each.dataset for each in sources[: len(turns)]))
        self.schedule, self._shuffle, self._source_field = schedule, shuffle, source_field
        self._turns = turns  # of each source that it starts with, in one period of the pattern
        self._size = size or max(map(self._used_up, range(len(self._turns))))
        self._before = np.zeros((len(schedule.starts), len(sources)), np.int64)  # turns, by step
        for step, (start, stop) in enumerate(pairwise(schedule.starts)):
            per_period, owners, _ = schedule.pattern(step)
            periods, rest = divmod(stop - start, len(owners))
            in_rest = np.bincount(owners[:rest], minlength=len(per_period))
            self._before[step + 1] = self._before[step] + periods * np.array(per_period) + in_rest

    def _used_up(self, number: int) -> int:
        """The positions in which a source's share, and also its actual turns, reach its size."""
        owners = self.schedule.pattern(0).owners
        size, turns, period = self._sources[number].size, self._turns[number], len(owners)
        periods, turn = divmod(size - 1, turns)
        last = periods * period + int(np.flatnonzero(owners == number)[turn])
        return max(last + 1, -(-size * period // turns))

    def later_weights(self) -> Any:
        return self.schedule.steps[1:]

    def size(self) -> int:
        return self._size

    def fingerprint(self) -> str:
        """Of its start. A checkpoint compares the later weights up to its own position."""
        sources = [source.fingerprint() for source in self._sources[: len(self._turns)]]
        return f"{sources} {self._turns} shuffle={self._shuffle}"

    def _late_sources(self) -> dict[str, str]:
        """What `fingerprint` leaves out. A checkpoint compares those that it has drawn from."""
        return {
            each.name: f"{each.fingerprint()} {FileOrder.joined([each.dataset]).checksum}".strip()
            for each in self._sources[len(self._turns) :]
        }

    def _draw(self, positions: Indices) -> tuple[Indices, Indices]:
        """Each position's source, and how many turns that source has had before."""
        owners, turns = np.empty_like(positions), np.empty_like(positions)
        steps = np.searchsorted(self.schedule.starts, positions, "right") - 1
        for step in set(steps.tolist()):
            pattern, here = self.schedule.pattern(step), steps == step
            since = positions[here] - self.schedule.starts[step]
            periods, places = np.divmod(since, len(pattern.owners))
            owners[here] = own = pattern.owners[places]
            earlier = periods * np.take(pattern.turns, own) + pattern.earlier[places]
            turns[here] = self._before[step, own] + earlier
        return owners, turns

    def next(self, indices: Indices, /) -> Samples:
        rows = in_bounds(indices, self._size)
        seed, epoch = context.current_pass()
        if (epoch + len(rows) + 1) * self._size >= 2**63:
            raise ConfigError(
                f"a mix of {self._size} samples has no epoch {epoch}; use a lower one"
            )
        epochs = context.row_epochs(len(rows))
        (owners, all_turns), parts = self._draw(epochs * self._size + rows), []
        for number in np.unique(owners).tolist():
            source, here = self._sources[number], owners == number
            turns, key = all_turns[here], (b"mix", seed, number)
            shuffled = self._shuffle and source.size > 1
            own = _shuffled(key, source.size, turns) if shuffled else turns % source.size
            context.set_row_epochs(epochs[here])  # the source may be a mix too
            parts.append(source.read(own))
            if self._source_field is not None:
                parts[-1] = fields.with_field(
                    parts[-1], self._source_field, [source.name] * len(own)
                )
        context.set_row_epochs(epochs)
        return self._interleaved(parts, owners) if parts else []


def _shuffled(key: context.Key, size: int, turns: Indices) -> Indices:
    """The sample for each of a source's turns, with a new permutation for each pass."""
    passes, places = np.divmod(turns, size)
    breaks = np.flatnonzero((np.diff(turns) != 1) | (np.diff(passes) != 0)) + 1
    runs = pairwise([0, *breaks, len(turns)])
    return np.concatenate(
        [permute_at((*key, passes.item(start)), size, places[start:stop]) for start, stop in runs]
    )
