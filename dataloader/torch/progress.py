"""How far an epoch has come: enough to draw its indices again, and pass over those delivered."""

from bisect import bisect_left, insort
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import data

from dataloader.data.context import get_globals, set_globals
from dataloader.torch import samplers
from dataloader.torch.snapshots import Snapshot


@dataclass
class Progress:
    """Its fields are the keys of a saved state, so changing one needs a new format version."""

    globals: list[Any]  # the global generators, before the epoch was started
    generators: list[torch.Tensor]  # the loader's and its samplers', likewise
    seed: int | None = None  # torch's base seed, once it has been drawn
    epoch: int = -1  # among those of the same persistent workers; -1 before the first
    finished: bool = False
    shuffler: torch.Tensor | None = None  # torch's global generator when saved, if it shuffles
    dataset: Snapshot | None = None  # the trainer's own copy, unless it is being iterated
    states: list[Snapshot | None] = field(default_factory=list)  # each worker's copy
    # Of a map-style dataset:
    delivered: int = 0  # batches, without a gap
    beyond: list[int] = field(default_factory=list)  # delivered after a gap, in order
    sampler: Snapshot | None = None  # after `delivered` batches, or fewer
    # Of an iterable one, by worker:
    turns: list[int] = field(default_factory=list)  # batches delivered
    starts: list[Any] = field(default_factory=list)  # its global generators as the epoch began
    slot: int = 0  # whose turn is next

    def count(self) -> int:
        """The batches delivered."""
        return self.delivered + len(self.beyond) + sum(self.turns)

    def copy(self) -> "Progress":
        return Progress(**vars(self))

    def is_delivered(self, number: int) -> bool:
        """Of a map-style dataset's batch."""
        at = bisect_left(self.beyond, number)
        return number < self.delivered or self.beyond[at : at + 1] == [number]

    def after_batch(self, number: int, sampler_after: Mapping[int, Snapshot]) -> "Progress":
        after = self.copy()
        after.beyond = list(self.beyond)
        insort(after.beyond, number)
        while after.beyond and after.beyond[0] == after.delivered:
            after.sampler = sampler_after.get(after.beyond.pop(0), after.sampler)
            after.delivered += 1
        return after

    def after_turn(self, slot: int, number: int) -> "Progress":
        after = self.copy()
        after.turns, after.slot = list(self.turns), slot + 1
        after.turns[slot] = number + 1
        return after

    def rewind(self, owned: Sequence[torch.Generator]) -> None:
        """Put these generators and the global ones back as they were before the epoch."""
        set_globals(self.globals)
        self.rewind_owned(owned)

    def rewind_owned(self, owned: Sequence[torch.Generator]) -> None:
        for generator, state in zip(owned, self.generators, strict=True):
            generator.set_state(state.cpu())


def generators_now(owned: Sequence[torch.Generator]) -> Progress:
    return Progress(get_globals(), [each.get_state() for each in owned])


def between_epochs(loader: Any, last: Progress | None, same_workers: bool) -> Progress:
    """Where a loader stands now, after the epoch that was finished or abandoned at `last`."""
    now = generators_now(samplers.generators(loader))
    now.sampler = samplers.tracked(loader).between_epochs(last.sampler if last else None)
    if last and same_workers:
        now.seed, now.epoch = last.seed, last.epoch
        # The states in an abandoned epoch would lead back into it. The workers leave notes.
        if last.finished or not isinstance(loader.dataset, data.IterableDataset):
            now.states, now.starts = last.states, last.starts
    return now


def next_epoch(loader: Any, last: Progress | None, same_workers: bool) -> Progress:
    start = between_epochs(loader, last, same_workers)
    start.epoch += 1
    return start
