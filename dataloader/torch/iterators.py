"""One `for` over a loader. torch's base class draws the seeds, so they are torch's.

An interrupt may come at any instruction. So the next batch is first prepared, in steps that can be
repeated, and then counted and returned in one.
"""

import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch.utils import data
from torch.utils.data import dataloader as stock
from torch.utils.data._utils.pin_memory import pin_memory

from dataloader.data.context import get_globals, keeping_generators, set_globals
from dataloader.torch.draws import Draws
from dataloader.torch.fetching import Fetcher, Job, not_replayable
from dataloader.torch.progress import Progress
from dataloader.torch.requests import Request

DATAPIPES = data.IterDataPipe, data.MapDataPipe


@dataclass
class Place:
    """Where an iterator stands. Its loader holds this, and so need not keep the iterator alive."""

    progress: Progress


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


class Iterator(Giver, stock._BaseDataLoaderIter):
    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._iterable = isinstance(loader.dataset, data.IterableDataset)
        self._slots = max(1, loader.num_workers)
        self.lock = threading.RLock()

    def _source(self) -> "Iterator":
        return self

    def begin(self, loader: Any, progress: Progress) -> None:
        """Start the epoch, from wherever `progress` is."""
        if self._iterable and not progress.turns:
            progress.states, progress.starts = [None] * self._slots, [None] * self._slots
            progress.turns = [0] * self._slots
        self.place, self._num_yielded = Place(progress), progress.count()
        self.step: Step | None = None
        self._draws = Draws(loader, self._sampler_iter)
        # A sampler that was restored from its state starts after the delivered batches.
        self._undrawn = 0 if progress.sampler is None else progress.delivered
        self._sampler_states: dict[int, Any] = {}

    def draw(self, number: int) -> tuple[Any] | None:
        """The indices of the epoch's batch with that number, if it has one."""
        if (drawn := self._draws.get(number - self._undrawn)) is None:
            return None
        if drawn[1] is not None and not self._iterable:
            self._sampler_states[number] = drawn[1]
        return drawn[:1]

    def has_next(self) -> bool:
        with self.lock:
            if self.step is None:
                self.step = self._prepare(self.place.progress)
            if self.step is None:
                self.place.progress.finished = True
                self._finish()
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

    def _finish(self) -> None:
        """The epoch has ended."""

    def _counted(self, progress: Progress, slot: int, number: int, state: Any) -> Progress:
        if self._iterable:
            return progress.after_turn(slot, number, state)
        for old in [old for old in self._sampler_states if old < progress.delivered]:
            del self._sampler_states[old]
        return progress.after_batch(number, self._sampler_states)

    def _job(self, progress: Progress, worker_init_fn: Any = None) -> Job:
        return Job(
            self._dataset,
            self._iterable,
            self._auto_collation,
            self._collate_fn,
            self._drop_last,
            worker_init_fn,
            self._num_workers,
            self._rank,
            self._shared_seed,
            progress.copy(),
        )


class Inline(Iterator):
    """`num_workers=0`."""

    def begin(self, loader: Any, progress: Progress) -> None:
        if self._timeout != 0:
            raise AssertionError("_SingleProcessDataLoaderIter requires timeout == 0")
        super().begin(loader, progress)
        if isinstance(self._dataset, DATAPIPES):
            data.graph_settings.apply_sharding(self._dataset, self._world_size, self._rank)
        self._opening, self._random = progress.copy(), get_globals() if self._iterable else []
        self._fetcher = Fetcher(self._job(progress), 0, progress.epoch)
        with suppress(Exception):  # it is only wanted if the first batch is interrupted
            self._opening.states = [self._fetcher.state()]
        self._first = b""  # a digest of the first batch
        self._fetching: int | None = None  # the batch that was last begun

    def _prepare(self, progress: Progress) -> Step | None:
        number = progress.turns[0] if self._iterable else progress.delivered
        if self._fetching != number:
            if (drawn := self.draw(0 if self._iterable else number)) is None:
                return None
            self._indices = drawn[0]
        elif self._iterable:
            self._open_again(progress)
        self._fetching = later = number
        while (later := later + 1) in progress.beyond:
            self.draw(later)  # it came before a checkpoint, but the sampler's state must pass it
        request = Request(progress.epoch, number, self._indices, self._shared_seed)
        fetch, batch, error = partial(self._fetcher.fetch, request), None, None
        try:
            batch = fetch() if self._iterable else keeping_generators(fetch)
        except StopIteration:
            self._fetching = None
            return None
        except Exception as raised:
            error = raised
        if self._fetcher.replayed and self._first and self._fetcher.first != self._first:
            raise not_replayable("the DataLoader", self._dataset, "an interrupt")
        self._first = self._first or self._fetcher.first
        after = self._counted(progress, 0, number, self._fetcher.state())
        return Step(progress, after, batch, error)

    def _open_again(self, progress: Progress) -> None:
        """An interrupt has cost the dataset's iterator a batch, so resume as from a checkpoint."""
        if progress.turns == self._opening.turns:
            progress = self._opening
        if progress.states[0] is None:
            set_globals(self._random)
        self._fetcher = Fetcher(self._job(progress), 0, progress.epoch)
