"""Running torch's own fetchers, in a worker or in the trainer."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import _DatasetKind, default_collate

from dataloader.data.context import Allocate, Scope
from dataloader.torch import pickling
from dataloader.torch.progress import Progress, is_stateful
from dataloader.torch.requests import Request


@dataclass
class Job:
    """What torch would give its workers."""

    dataset: Any
    iterable: bool
    batched: bool
    collate_fn: Callable[[Any], Any]
    drop_last: bool
    worker_init_fn: Callable[[int], None] | None
    workers: int
    rank: int
    shared_seed: int | None
    start: Progress  # of their first epoch


class Fetcher:
    """One epoch of one worker. An iterable dataset is opened here, and raises `StopIteration`."""

    def __init__(self, job: Job, slot: int, epoch: int) -> None:
        self._job, self.epoch = job, epoch
        self._allocate: Allocate = np.empty
        self._turn = 0  # an iterable dataset's next
        self.first = b""  # a digest of its first batch
        self.replayed = False  # it has passed over batches that were given before
        resumed = job.iterable and epoch == job.start.epoch and job.start.states[slot]
        own, iterator, ended = resumed or (None, None, False)
        if own is not None:
            job.dataset.load_state_dict(own)
        kind = _DatasetKind.Iterable if job.iterable else _DatasetKind.Map
        create: Any = _DatasetKind.create_fetcher
        self._torch = create(kind, job.dataset, job.batched, self._collate, job.drop_last)
        if iterator is not None:
            self._torch.dataset_iter.load_state_dict(iterator)
        if resumed:
            self._turn, self._torch.ended = job.start.turns[slot], ended

    def fetch(self, request: Request, allocate: Allocate = np.empty) -> Any:
        job = self._job
        if not job.iterable:
            self._allocate = allocate
            with Scope((b"torch", job.start.seed, self.epoch, request.number, job.rank)) as scope:
                scope.seed()
                return self._torch.fetch(request.indices)
        self._allocate = np.empty
        # These were delivered by a worker that has died, or before a checkpoint.
        while self._turn < request.number:
            self.replayed = True
            with suppress(Exception):
                self._next(request.indices)
        self._allocate = allocate
        return self._next(request.indices)

    def _next(self, indices: Any) -> Any:
        self._turn += 1
        wanted = not self.first
        self.first = self.first or b"no batch"
        try:
            batch = self._torch.fetch(indices)
        except StopIteration:
            self._torch.ended = True
            raise
        if wanted:
            self.first = pickling.digest(batch) or self.first
        return batch

    def _collate(self, samples: Any) -> Any:
        if self._job.collate_fn is not default_collate:
            return self._job.collate_fn(samples)  # it might keep what it makes, so it gets no slab
        with Scope((b"collate",), self._allocate):
            return default_collate(samples)

    def state(self) -> Any:
        """Of an iterable dataset and its iterator, if either has one."""
        if not self._job.iterable:
            return None
        dataset, iterator = self._job.dataset, self._torch.dataset_iter
        own = dataset.state_dict() if is_stateful(dataset) else None
        inner = iterator.state_dict() if iterator is not dataset and is_stateful(iterator) else None
        return None if own is None and inner is None else (own, inner, self._torch.ended)


def not_replayable(who: str, dataset: Any, cause: str) -> RuntimeError:
    return RuntimeError(
        f"{who} had to read {type(dataset).__name__} again after {cause}, and its first batch was "
        "different, so going on would lose or repeat samples. To recover, __iter__ must give the "
        "same samples for the same seed"
    )
