"""One `for` over a loader. torch's base class draws the seeds, so they are torch's.

An interrupt may come at any instruction. So the next batch is first prepared, in steps that can be
repeated, and then counted and returned in one.
"""

import threading
import weakref
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple

from torch.utils import data
from torch.utils.data import dataloader as stock
from torch.utils.data._utils.pin_memory import pin_memory

from dataloader.torch import samplers
from dataloader.torch.carryover import Place
from dataloader.torch.draws import Draws
from dataloader.torch.fetching import Job
from dataloader.torch.progress import Progress, next_epoch
from dataloader.torch.snapshots import Snapshot

DATAPIPES = data.IterDataPipe, data.MapDataPipe


class Step(NamedTuple):
    """A batch, or the error in its place, that is ready to be given."""

    before: Progress
    after: Progress
    batch: Any = None
    error: Exception | None = None


class Giver(ABC):
    @abstractmethod
    def _source(self) -> "Iterator": ...

    def __next__(self) -> Any:
        source, step = self._source(), None
        try:
            with source.lock:
                batch = stock._BaseDataLoaderIter.__next__(source)
                step = source.step
                assert step
                source.place.progress, source.step = step.after, None
            if step.error:
                raise step.error
            return batch
        except BaseException as error:
            if step and error is not step.error and source.place.progress is step.after:
                source.place.progress, source.step = step.before, step  # it is not returned
            raise


class _WithSampler:
    """A loader as torch's base class is to see it, with another sampler in place of its own."""

    def __init__(self, loader: Any, sampler: Any) -> None:
        self._loader, self._index_sampler = loader, sampler

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class Iterator(Giver, stock._BaseDataLoaderIter):
    """It begins at `start`, with the generators as they were before that epoch."""

    def __init__(self, loader: Any, start: Progress) -> None:
        self._iterable = isinstance(loader.dataset, data.IterableDataset)
        self._slots, self.lock = max(1, loader.num_workers), threading.RLock()
        self._draws = Draws(loader, start.sampler)
        seen: Any = _WithSampler(loader, () if start.epoch else self._draws.sampler)
        super().__init__(seen)
        if start.epoch:  # torch would only have reset an iterator, and drawn none of that
            start.rewind(samplers.generators(loader))
        if start.seed is None:
            start.seed = int(self._base_seed)
        self._base_seed, self._first_shared_seed = start.seed, self._shared_seed
        self._begin(loader, start)
        loader._carryover.place = self.place

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """torch's hook for beginning the next epoch with the same workers."""
        start = next_epoch(loader, self.place.progress, same_workers=True)
        self._draws = Draws(loader, start.sampler)
        self._begin(loader, start)
        loader._carryover.place = self.place

    def _shutdown_workers(self) -> None:
        """torch's hook for ending the workers now."""

    def _source(self) -> "Iterator":
        return self

    def _begin(self, loader: Any, progress: Progress) -> None:
        if self._num_workers or progress.epoch:
            self._index_sampler = self._draws.sampler
            super()._reset(loader)
        self._index_sampler = loader._index_sampler
        self._draws.use(self._sampler_iter)
        if self._iterable:
            progress.turns = progress.turns or [0] * self._slots
            progress.starts = progress.starts or [None] * self._slots
        if self._iterable or self._num_workers:
            progress.states = progress.states or [None] * self._slots
        self.place, self._num_yielded = Place(progress, None, weakref.ref(self)), progress.count()
        self.step: Step | None = None
        self._sampler_after: dict[int, Snapshot] = {}  # by the number of the draw

    def prepare_to_save(self) -> None:
        """Have the opening snapshots taken, if they have not been."""

    def draw(self, number: int) -> tuple[Any] | None:
        """The indices of the epoch's batch with that number, if it has one."""
        if (drawn := self._draws.get(number)) is None:
            return None
        if drawn[1] is not None:
            self._sampler_after[number] = drawn[1]
        if not number:  # the sampler's iterator exists now
            progress = self.place.progress
            progress.sampler = self._draws.or_opening(progress.sampler)
        return drawn[:1]

    def has_next(self) -> bool:
        with self.lock:
            progress = self.place.progress
            if self.step is None and not progress.finished:
                self.step = self._prepare(progress)
                if self.step is None:
                    self.place.progress, self.place.notes = self._at_end(progress), None
            if self.step is None and not self._persistent_workers:
                self._shutdown_workers()
            return self.step is not None

    def _next_data(self) -> Any:
        if not self.has_next():
            raise StopIteration
        assert self.step
        self._num_yielded = self.step.before.count()
        self._look_ahead(self.step.after)
        if not self._pin_memory:
            return self.step.batch
        pin: Any = pin_memory
        return pin(self.step.batch, self._pin_memory_device)

    @abstractmethod
    def _prepare(self, progress: Progress) -> Step | None:
        """The next step, or None at the end of the epoch."""

    def _look_ahead(self, progress: Progress) -> None:
        """A batch is about to be given."""

    def _at_end(self, progress: Progress) -> Progress:
        """What is left to save when the epoch has no more batches."""
        sampler = self._draws.tracked.between_epochs()
        return replace(progress, finished=True, sampler=sampler, states=[], starts=[])

    def _counted(
        self, progress: Progress, slot: int, number: int, snapshot: Snapshot | None
    ) -> Progress:
        if self._iterable:
            after = progress.after_turn(slot, number)
        else:
            while (old := next(iter(self._sampler_after), number)) < progress.delivered:
                del self._sampler_after[old]
            after = progress.after_batch(number, self._sampler_after)
        if snapshot:
            after.states = [*after.states[:slot], snapshot, *after.states[slot + 1 :]]
        return after

    def _new_job(self, loader: Any, progress: Progress) -> Job:
        return Job(
            dataset=self._dataset,
            iterable=self._iterable,
            batched=self._auto_collation,
            collate_fn=self._collate_fn,
            drop_last=self._drop_last,
            worker_init_fn=loader.worker_init_fn,
            workers=self._num_workers,
            rank=self._rank,
            shared_seed=self._shared_seed,
            seed=int(self._base_seed),
            snapshot_every=loader._carryover.snapshot_every,
            as_torchdata=loader._carryover.as_torchdata,
            loaded=loader._carryover.loaded,
            first_epoch=progress.epoch,
            start=progress.copy(),
        )
