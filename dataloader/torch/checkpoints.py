"""A loader's `state_dict` and `load_state_dict`, and starting an iterator after either or neither.

A state from between two epochs is loaded into the dataset and the sampler at once, so that a call
of `set_epoch` afterwards has the last word. One from inside an epoch waits for the first `next`,
as `set_epoch` might rewind what had been loaded.
"""

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar, cast

import torch
from torch.utils import data

from dataloader.data.context import get_globals, keeping_generators
from dataloader.errors import warn
from dataloader.torch import samplers, state_format
from dataloader.torch.carryover import Place
from dataloader.torch.inline import Inline
from dataloader.torch.iterators import Giver, Iterator
from dataloader.torch.maker import LARGEST_STATE
from dataloader.torch.parallel import Parallel
from dataloader.torch.progress import Progress, between_epochs, next_epoch
from dataloader.torch.snapshots import Tracked, is_stateful, may_make_a_stateful_iterator

T = TypeVar("T")


def save(loader: Any) -> dict[str, Any]:
    return state_format.dump(loader._carryover.restored or _position(loader), loader)


def _position(loader: Any) -> Progress:
    place: Place | None = loader._carryover.place
    last = place.position() if place else None
    iterable = isinstance(loader.dataset, data.IterableDataset)
    if last and not last.finished:
        now = last.copy()
    else:
        now = between_epochs(loader, last, same_workers=True)
        now.finished = True
    if now.finished or loader.num_workers or not iterable:
        now.dataset = _dataset(loader).between_epochs(last.dataset if last else None)
    lacking = not now.dataset or any(each and each.own is None for each in now.states)
    if not iterable and lacking and is_stateful(loader.dataset):
        warn(
            f"the loader's state lacks that of {type(loader.dataset).__name__}, whose state_dict() "
            f"failed, cannot be pickled, or gave over {LARGEST_STATE >> 10} KiB in a worker. "
            "StatefulDataLoader has no limit on its size"
        )
    now.shuffler = samplers.shuffler(loader)
    return now


def load(loader: Any, state: Mapping[str, Any]) -> None:
    progress = state_format.load(state, loader)
    map_style = not isinstance(loader.dataset, data.IterableDataset)
    if map_style and len(progress.states) != loader.num_workers:
        if any(progress.states):
            warn(
                f"the state was saved with num_workers={len(progress.states)}, but this loader has "
                f"{loader.num_workers}, so the workers' copies of {type(loader.dataset).__name__} "
                "do not get their own states back"
            )
        progress.states = []
    now = progress if progress.finished else replace(progress, sampler=None)
    keeping_generators(partial(_restore, loader, now))
    loader._carryover.restored, loader._carryover.early, loader._iterator = progress, None, None
    # Or a script that seeds itself would repeat its first epochs' orders. It is done now, so that
    # a trainer that restores the generator afterwards has the last word.
    if progress.shuffler is not None:
        torch.set_rng_state(progress.shuffler.cpu())


def needs_an_iterator_to_save(loader: Any) -> bool:
    """Whether no iterator has been made yet, and the only state might be in one."""
    if loader._carryover.place or loader._carryover.restored:
        return False
    iterable = isinstance(loader.dataset, data.IterableDataset)
    source = loader.dataset if iterable else samplers.unbatched(loader)
    return may_make_a_stateful_iterator(source) and not is_stateful(source)


def _dataset(loader: Any) -> Tracked:
    return Tracked(loader.dataset, "dataset", loader._carryover.loaded)


def _restore(loader: Any, progress: Progress) -> None:
    """Load the snapshots that are not from inside an epoch. An iterator loads the others."""
    _dataset(loader).restore(progress.dataset)
    samplers.tracked(loader).restore(progress.sampler)


def new_iterator(loader: Any) -> Giver:
    return Resumed(loader) if loader._carryover.restored else _fresh(loader)


def _fresh(loader: Any) -> Iterator:
    place: Place | None = loader._carryover.place
    last = place.progress if place else None
    return _iterator(loader, next_epoch(loader, last, same_workers=False))


def _iterator(loader: Any, start: Progress) -> Iterator:
    if not loader.num_workers:
        return Inline(loader, start)
    loader.check_worker_number_rationality()
    return Parallel(loader, start)


def _resume(loader: Any, progress: Progress) -> Iterator:
    """An iterator that goes on from a state. It can be called again if it is interrupted."""
    owned = samplers.generators(loader)
    if progress.finished:
        progress.rewind_owned(owned)
        same_workers = loader.persistent_workers and progress.epoch >= 0
        return _iterator(loader, next_epoch(loader, progress, same_workers))
    iterable = isinstance(loader.dataset, data.IterableDataset)

    def begin() -> Iterator:
        samplers.tracked(loader).restore(progress.sampler)
        progress.rewind(owned)
        iterator = _iterator(loader, progress.copy())
        # The draw is made now, while the saved generators are in place.
        if not loader.num_workers and not iterable and iterator.draw(progress.delivered):
            _dataset(loader).restore(progress.dataset)  # again, if `set_epoch` has changed it
        return iterator

    if loader.num_workers or not iterable:
        return keeping_generators(begin)
    trainers = get_globals()
    iterator = cast(Inline, begin())
    iterator.catch_up(trainers)
    return iterator


class Resumed(Giver):
    """Starts at the first `next`: Lightning calls `set_epoch` after `iter`, and `iter` twice."""

    def __init__(self, loader: Any) -> None:
        self._loader, self._lock = loader, threading.RLock()
        self._first: Iterator | None = None
        self._iterator: Iterator | None = None  # that, or the next epoch's if it had no batch left
        self._undo: tuple[Progress, Place | None] | None = None  # for a start that was interrupted

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader._index_sampler if self._iterator is None else self._iterator)

    def _source(self) -> Iterator:
        with self._lock:
            if self._iterator is None:
                self._iterator = self._start()
            self._loader = None  # which holds a persistent iterator, and must not be held by it
        return self._iterator

    def _start(self) -> Iterator:
        loader, carryover = self._loader, self._loader._carryover
        if self._first is None:
            restored = carryover.restored
            begin = partial(_resume, loader, restored) if restored else partial(_fresh, loader)
            self._first, self._undo, carryover.restored = self._attempt(begin), None, None
        first = self._first
        at_last_step = self._undo or (
            not carryover.as_torchdata and first.place.progress.count() and not first.has_next()
        )
        if not at_last_step:
            return first
        if not loader.persistent_workers:
            return self._attempt(partial(_fresh, loader))
        self._attempt(partial(first._reset, loader))
        return first

    def _attempt(self, begin: Callable[[], T]) -> T:
        """Starting an epoch draws from generators and the sampler, so a retry takes that back."""
        loader = self._loader
        if self._undo:
            before, place = self._undo
            _restore(loader, before)
            before.rewind(samplers.generators(loader))
            if self._first is not None and place:
                self._first.place = place
        else:
            before = between_epochs(loader, None, same_workers=False)
            before.dataset = _dataset(loader).between_epochs()
            self._undo = before, None if self._first is None else self._first.place
        return begin()

    # The hooks of torch's iterators

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        if self._iterator is not None:  # else nothing has been read, and the state still applies
            self._iterator._reset(loader, first_iter)

    @property
    def _workers(self) -> list[Any]:
        return getattr(self._iterator, "_workers", [])

    def _shutdown_workers(self) -> None:
        if self._iterator is not None:
            self._iterator._shutdown_workers()
