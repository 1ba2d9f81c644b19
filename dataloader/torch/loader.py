"""The drop-ins: torch's and torchdata's arguments and attributes, with our iterators."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from torch.utils import data
from torch.utils.data import dataloader as stock

from dataloader.errors import ConfigError
from dataloader.torch import checkpoints, processes
from dataloader.torch.carryover import Carryover
from dataloader.torch.iterators import Giver
from dataloader.torch.parallel import Automatic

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
        processes.check_context(self.multiprocessing_context)
        self._carryover = Carryover()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_carryover": self._carryover.without_processes(), "_iterator": None}

    def __iter__(self) -> Any:
        early, self._carryover.early = self._carryover.early, None
        iterator = super().__iter__() if early is None else early
        if isinstance(iterator, stock._BaseDataLoaderIter) and not isinstance(iterator, Giver):
            raise ConfigError(
                f"{type(self).__name__}._get_iterator() made a {type(iterator).__name__}, which "
                "this loader can neither speed up nor save. Have it wrap what "
                "super()._get_iterator() returns, or subclass torch's loader"
            )
        return iterator

    def _get_iterator(self) -> Any:
        return checkpoints.new_iterator(self)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the newest iterator gave."""
        return checkpoints.save(self)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iterator go on from a state. An empty one changes nothing."""
        if state_dict != {}:
            checkpoints.load(self, state_dict)


class StatefulDataLoader(DataLoader[T_co]):
    """`DataLoader` with the arguments of torchdata's class, and its rule for an epoch's last step.

    A state that was taken at that step resumes as the end of the same epoch, with no batch left.
    """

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
        snapshot_every_n_steps: int | None = 1,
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
        every = snapshot_every_n_steps
        if every is not None and (not isinstance(every, int) or every < 0):
            raise ConfigError(
                f"snapshot_every_n_steps is {every!r}; pass a number of steps, or None for no "
                "snapshots inside an epoch"
            )
        self.snapshot_every_n_steps = every
        self._carryover = Carryover(as_torchdata=True, snapshot_every=every or None)

    def state_dict(self) -> dict[str, Any]:
        """As in torchdata, it may start the first iterator, which the next `iter` then returns."""
        if checkpoints.needs_an_iterator_to_save(self):
            self._carryover.early = DataLoader.__iter__(self)
        return super().state_dict()
