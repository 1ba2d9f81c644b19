"""The iterator for `num_workers=0`: it makes each batch in the trainer, when it is wanted."""

import copy
from contextlib import suppress
from functools import partial
from typing import Any

from torch.utils import data

from dataloader.data.context import get_globals, keeping_generators, set_globals
from dataloader.torch import pickling, samplers
from dataloader.torch.fetching import Fetcher, not_replayable
from dataloader.torch.iterators import DATAPIPES, Iterator, Step
from dataloader.torch.progress import Progress
from dataloader.torch.requests import Request
from dataloader.torch.snapshots import batches_before, may_make_a_stateful_iterator


class Inline(Iterator):
    _fetcher: Fetcher

    def _begin(self, loader: Any, progress: Progress) -> None:
        if self._timeout != 0:
            raise AssertionError("_SingleProcessDataLoaderIter requires timeout == 0")
        super()._begin(loader, progress)
        if isinstance(self._dataset, DATAPIPES):
            data.graph_settings.apply_sharding(self._dataset, self._world_size, self._rank)
        self._job, self._random = self._new_job(loader, progress), None
        self._firsts: dict[int, bytes] = {}  # a digest of the first batch read from each number
        self._fetching: int | None = None  # the batch that was last begun
        self._draw_to_save = may_make_a_stateful_iterator(samplers.unbatched(loader))
        if self._iterable:
            self._random = get_globals()
            self._open(progress)
            progress.states = [self._fetcher.dataset.opening]
        else:
            self._fetcher = Fetcher(self._job, progress.epoch)

    def _open(self, progress: Progress) -> None:
        self._opened_at = batches_before(progress.states[0])
        self._fetcher = Fetcher(self._job, progress.epoch, progress.states[0])

    def catch_up(self, trainers: list[Any]) -> None:
        """Read an iterable dataset up to its next batch, from the global generators as they began.

        It goes on with those that it has drawn from. The others return to `trainers`, their states
        before the resume, or the trainer's dropout would repeat the start of the epoch.
        """
        assert self._random
        self.has_next()
        states = zip(self._random, get_globals(), trainers, strict=True)
        digest = pickling.digest
        set_globals([own if digest(now) == digest(began) else now for began, now, own in states])

    def prepare_to_save(self) -> None:
        if self._draw_to_save and self._fetching is None and not self.place.progress.count():
            with self.lock:
                self.draw(0)  # torch's BatchSampler makes the sampler's iterator only then

    def _prepare(self, progress: Progress) -> Step | None:
        number = progress.turns[0] if self._iterable else progress.delivered
        if self._fetching != number:
            if (drawn := self.draw(0 if self._iterable else number)) is None:
                return None
            self._indices = drawn[0]
        elif self._random:  # an interrupt has cost the dataset's iterator a batch
            if not batches_before(progress.states[0]):
                set_globals(self._random)
            self._open(progress)
        self._fetching = later = number
        while progress.is_delivered(later := later + 1):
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
        snapshot = None  # a map-style dataset's is taken by `state_dict`, since it is at hand
        if self._iterable:
            first = self._firsts.setdefault(self._opened_at, self._fetcher.first)
            if self._fetcher.replayed and self._fetcher.first != first:
                raise not_replayable("the DataLoader", self._dataset, "an interrupt")
            snapshot = self._fetcher.snapshot()
            with suppress(Exception):  # a copy outlasts a read that is interrupted
                snapshot = copy.deepcopy(snapshot)
        return Step(progress, self._counted(progress, 0, number, snapshot), batch, error)

    def _at_end(self, progress: Progress) -> Progress:
        end = super()._at_end(progress)
        end.dataset = self._fetcher.dataset.between_epochs() if self._iterable else None
        return end
