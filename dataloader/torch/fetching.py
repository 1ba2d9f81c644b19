"""Running torch's own fetchers, in a worker or in the trainer."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import _DatasetKind, default_collate

from dataloader.data.context import Allocate, Scope
from dataloader.torch import pickling
from dataloader.torch.notes import Notes
from dataloader.torch.progress import Progress
from dataloader.torch.requests import Request
from dataloader.torch.snapshots import Role, Snapshot, Tracked, batches_before, is_due


@dataclass
class Job:
    """What torch would give its workers, and where they are to begin."""

    dataset: Any
    iterable: bool
    batched: bool
    collate_fn: Callable[[Any], Any]
    drop_last: bool
    worker_init_fn: Callable[[int], None] | None
    workers: int
    rank: int
    shared_seed: int | None  # a datapipe's
    seed: int  # torch's base seed
    snapshot_every: int | None
    as_torchdata: bool
    loaded: set[Role]
    first_epoch: int  # of these workers
    start: Progress  # of the epoch in which a worker is started, which is later for a replacement
    notes: Notes | None = None  # if the dataset is iterable, and read by workers


class Fetcher:
    """One epoch of one worker. An iterable dataset is opened here, and raises `StopIteration`."""

    def __init__(self, job: Job, epoch: int, saved: Snapshot | None = None) -> None:
        self._job, self.epoch = job, epoch
        self._allocate: Allocate = np.empty
        self._turn = batches_before(saved)  # an iterable dataset's next
        self.first = b""  # a digest of its first batch
        self.replayed = False  # it has passed over batches that were given before
        self.dataset = Tracked(job.dataset, "dataset", job.loaded)
        self.dataset.loads_before_iter = not job.as_torchdata
        self.dataset.restore(saved)
        kind = _DatasetKind.Iterable if job.iterable else _DatasetKind.Map
        source = self.dataset if job.iterable else job.dataset
        create: Any = _DatasetKind.create_fetcher
        self._torch = create(kind, source, job.batched, self._collate, job.drop_last)

    def fetch(self, request: Request, allocate: Allocate = np.empty) -> Any:
        job = self._job
        if not job.iterable:
            self._allocate = allocate
            with Scope((b"torch", job.seed, self.epoch, request.number, job.rank)) as scope:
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

    def snapshot(self) -> Snapshot | None:
        """Of an iterable dataset after the last batch, if it has a state and one is due."""
        due = is_due(self._turn, self._job.snapshot_every)
        return self.dataset.snapshot(self._turn) if due else None


def not_replayable(who: str, dataset: Any, cause: str) -> RuntimeError:
    return RuntimeError(
        f"{who} had to read {type(dataset).__name__} again after {cause}, and its first batch was "
        "different, so going on would lose or repeat samples. To recover, __iter__ must give the "
        "same samples for the same seed"
    )
