"""The drop-in: torch's arguments and attributes, our iterators, and checkpoints."""

import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar, cast

import torch
from torch.utils import data

from dataloader.data.context import keeping_generators
from dataloader.torch import progress as saved
from dataloader.torch.iterators import Giver, Inline, Iterator, Place
from dataloader.torch.parallel import Automatic, Parallel
from dataloader.torch.progress import Progress
from dataloader.torch.service import PrivateService

T_co = TypeVar("T_co", covariant=True)


class DataLoader(data.DataLoader[T_co]):
    """`torch.utils.data.DataLoader`, which also survives its workers and can resume an epoch."""

    # Spelt out, because Lightning reads the signature to rebuild a loader.
    def __init__(
        self,
        dataset: data.Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if prefetch_factor is None and self.prefetch_factor:
            self.prefetch_factor = Automatic(self.prefetch_factor)
        self._idle: list[PrivateService] = []  # coordinators between epochs
        self._place: Place | None = None  # the newest iterator's
        self._restored: Progress | None = None  # until a batch is wanted

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": [], "_iterator": None}

    def __iter__(self) -> Any:
        return _Resumed(self) if self._restored else self._begin()

    def _begin(self, progress: Progress | None = None) -> Iterator:
        """Start an epoch, drawing random numbers in torch's order; or the rest of a saved one."""
        start = progress or self._snapshot()
        iterator: Any = self._iterator
        first = progress.epoch == 0 if progress else iterator is None
        if progress and first:
            self._rewind(progress)
        if iterator is None:
            iterator = self._get_iterator()
        if progress and not first:
            self._rewind(progress)
        if self.num_workers:
            iterator._reset(self)
        if progress is None:
            start.seed, start.epoch = (
                iterator._base_seed,
                0 if first else iterator.place.progress.epoch + 1,
            )
        iterator._base_seed = start.seed
        iterator.begin(self, start)
        self._place, self._iterator = iterator.place, iterator if self.persistent_workers else None
        return iterator  # type: ignore[no-any-return]

    def _get_iterator(self) -> Iterator:
        self.check_worker_number_rationality()
        return Parallel(self) if self.num_workers else Inline(self)

    def _snapshot(self) -> Progress:
        return saved.snapshot(saved.generators(self))

    def _rewind(self, progress: Progress) -> None:
        progress.rewind(saved.generators(self))
        if progress.sampler is not None:
            next(filter(saved.is_stateful, saved.samplers(self))).load_state_dict(progress.sampler)

    def _resume(self, progress: Progress) -> Iterator:
        """An iterator that goes on from a state. It can be called again if it is interrupted."""
        self._iterator, progress = None, progress.copy()
        if progress.finished:
            if self.persistent_workers and progress.epoch >= 0:  # they would have drawn no new seed
                self._iterator = kept = keeping_generators(self._get_iterator)
                kept.place, kept._base_seed = Place(progress), progress.seed
            progress.rewind_owned(saved.generators(self))
            return self._begin()
        if not self.num_workers and isinstance(self.dataset, data.IterableDataset):
            return self._begin(progress)  # it goes on drawing from the trainer's generators
        return keeping_generators(partial(self._begin_drawn, progress))

    def _begin_drawn(self, progress: Progress) -> Iterator:
        iterator = self._begin(progress)
        if not self.num_workers:
            iterator.draw(progress.delivered)  # now, while the saved generators are in place
        return iterator

    def _identity(self) -> dict[str, Any]:
        identity = {"batch_size": self.batch_size, "drop_last": self.drop_last}
        identity["generators"] = len(saved.generators(self))
        if isinstance(self.dataset, data.IterableDataset):
            return identity | {"iterable": True, "num_workers": self.num_workers}
        identity |= {"iterable": False, "length": None}
        with suppress(TypeError, NotImplementedError):  # a sampler can do without it
            identity["length"] = len(cast(Any, self.dataset))
        # The innermost, since frameworks wrap it differently when they resume.
        return identity | {"sampler": type(saved.samplers(self)[-1]).__name__}

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the newest iterator gave."""
        progress = self._restored or (self._place.progress if self._place else None)
        if not self._restored and (progress is None or progress.finished):
            seed, epoch = (progress.seed, progress.epoch) if progress else (0, -1)
            progress = replace(self._snapshot(), seed=seed, epoch=epoch, finished=True)
        elif isinstance(self._iterator, Parallel):
            self._iterator.note_starts()
        assert progress
        if not self._restored:
            progress = replace(progress, shuffler=saved.shuffler(self))
        return progress.save(self._identity())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iterator go on from a state. An empty one changes nothing."""
        if state_dict != {}:
            self._restored = Progress.load(state_dict, self._identity())
            # Or a script that seeds itself would repeat its first epochs' orders. It is done
            # now, so that a trainer that restores the generator afterwards has the last word.
            if self._restored.shuffler is not None:
                torch.set_rng_state(self._restored.shuffler.cpu())


class _Resumed(Giver):
    """Starts at the first `next`: Lightning calls `set_epoch` after `iter`, and `iter` twice."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader, self._lock = loader, threading.RLock()
        self._first: Iterator | None = None
        self._iterator: Iterator | None = None  # that, or the next epoch's if it had no batch left
        self._undo: tuple[Progress, Place | None] | None = None  # for a start that was interrupted

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def _source(self) -> Iterator:
        loader = self._loader
        with self._lock:
            if self._first is None:
                restored = loader._restored
                first = self._start(
                    partial(loader._resume, restored) if restored else loader._begin
                )
                self._first, self._undo, loader._restored = first, None, None
            if self._iterator is None:
                # A state taken after an epoch's last batch resumes at the next epoch.
                ended = self._undo or (
                    self._first.place.progress.count() and not self._first.has_next()
                )
                self._iterator = self._start(loader._begin) if ended else self._first
        return self._iterator

    def _start(self, begin: Callable[[], Iterator]) -> Iterator:
        """Starting an epoch draws random numbers, so a second attempt first takes those back."""
        owned = saved.generators(self._loader)
        if self._undo:
            before, place = self._undo
            before.rewind(owned)
            if self._first is not None and place:
                self._first.place = place
        self._undo = saved.snapshot(owned), getattr(self._first, "place", None)
        return begin()
