"""The drop-in: torch's arguments and attributes, our iterators, and checkpoints."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, Self, TypeVar, cast

import torch
from torch.utils import data

from dataloader.data.context import generators_kept
from dataloader.torch import progress as saved
from dataloader.torch.iterators import Automatic, Inline, Iterator, Parallel
from dataloader.torch.progress import Progress
from dataloader.torch.service import Service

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
        self._idle: list[Service] = []  # coordinators between epochs
        self._progress: Progress | None = None  # the newest iterator's
        self._restored: Progress | None = None  # until a batch is wanted

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": [], "_iterator": None}

    def __iter__(self) -> Any:
        return _Resumed(self) if self._restored else self._begin()

    def _begin(self, progress: Progress | None = None) -> Iterator:
        """Start an epoch, drawing random numbers in torch's order; or the rest of a saved one."""
        start = progress or saved.snapshot(self)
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
                0 if first else iterator.progress.epoch + 1,
            )
        iterator._base_seed = start.seed
        iterator.begin(self, start)
        self._progress, self._iterator = start, iterator if self.persistent_workers else None
        return iterator  # type: ignore[no-any-return]

    def _get_iterator(self) -> Iterator:
        self.check_worker_number_rationality()
        return Parallel(self) if self.num_workers else Inline(self)

    def _rewind(self, progress: Progress) -> None:
        saved.set_globals(progress.globals)
        saved.set_generators(self, progress)
        if progress.sampler is not None:
            next(filter(saved.is_stateful, saved.samplers(self))).load_state_dict(progress.sampler)

    def _resume(self) -> tuple[Iterator, bool]:
        """An iterator from the restored state, and whether it is the rest of an epoch."""
        progress, self._restored = self._restored, None
        if progress is None:
            return self._begin(), False
        self._iterator = None
        if not progress.finished:
            # An iterable dataset without workers goes on drawing from the trainer's generators.
            inline = not self.num_workers and isinstance(self.dataset, data.IterableDataset)
            with nullcontext() if inline else generators_kept():
                iterator = self._begin(progress)
                if not self.num_workers and not inline:
                    iterator.peek()
            return iterator, bool(iterator._num_yielded)
        if self.persistent_workers and progress.epoch >= 0:  # they would have drawn no new seed
            with generators_kept():
                self._iterator = kept = self._get_iterator()
            kept.progress, kept._base_seed = progress, progress.seed
        saved.set_generators(self, progress)
        return self._begin(), False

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
        progress = self._restored or self._progress
        if not self._restored and (progress is None or progress.finished):
            seed, epoch = (progress.seed, progress.epoch) if progress else (0, -1)
            progress = replace(saved.snapshot(self), seed=seed, epoch=epoch, finished=True)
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


class _Resumed:
    """Starts at the first `next`: Lightning calls `set_epoch` after `iter`, and `iter` twice."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._iterator: Iterator | None = None

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._iterator is None:
            self._iterator, partial = self._loader._resume()
            if partial:
                with suppress(StopIteration):
                    return next(self._iterator)
                self._iterator = self._loader._begin()  # the state was taken after the last batch
        return next(self._iterator)
