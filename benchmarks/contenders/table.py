"""The table workloads' contenders. Each delivers an array per column, or two for lists."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..consumer import epochs
from ..table import OnDisk
from .ours import OURS
from .registry import Run, contender

Columns = list[np.ndarray]


@contender(OURS, module="dataloader", workloads=["table", "wide"])
def built_in(work: OnDisk, workers: int) -> Run:
    import dataloader as dl

    dataset = dl.datasets.Hive(work.root)
    with dl.Loader(dataset, work.batch_size, shuffle=True, workers=workers) as loader:
        for batch in epochs(loader):
            yield list(batch.values())


@contender(OURS, module="dataloader", workloads=["lists"])
def offsets(work: OnDisk, workers: int) -> Run:
    import dataloader as dl

    dataset = dl.datasets.Hive(work.root, lists="offsets")
    with dl.Loader(dataset, work.batch_size, shuffle=True, workers=workers) as loader:
        for batch in epochs(loader):
            yield [
                part for each in batch.values() for part in (each["offsets"][1:], each["values"])
            ]


@contender("dataloader, Python lists of arrays", module="dataloader", workloads=["lists"])
def rows(work: OnDisk, workers: int) -> Run:
    import dataloader as dl

    dataset = dl.datasets.Hive(work.root)
    with dl.Loader(dataset, work.batch_size, shuffle=True, workers=workers) as loader:
        for batch in epochs(loader):
            yield [np.empty(batch.size), *(column[-1] for column in batch.values())]


@contender("torch workers, row groups", module="torch", workloads=["table", "wide", "lists"])
def arrays(work: OnDisk, workers: int) -> Run:
    """Pickled arrays: as tensors, each column of each batch would cost a shared-memory file."""
    return _load(work, workers, list)


@contender("torch workers, row groups, one tensor", module="torch", workloads=["table", "wide"])
def packed(work: OnDisk, workers: int) -> Run:
    """Every column is four bytes wide, so a batch can travel as one tensor in shared memory."""
    for tensor in _load(work, workers, _pack):
        block = tensor.numpy()
        floats = block.view(np.float32)
        yield [*floats] if work.root.name == "wide" else [block[0], *floats[1:14], *block[14:]]


def _pack(columns: Columns) -> Any:
    import torch

    rows = [torch.from_numpy(column.view(np.int32)) for column in columns]
    return torch.utils.data.default_collate(rows)  # stacks straight into shared memory


def _load(work: OnDisk, workers: int, collate: Callable[[Columns], Any]) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

    paths = sorted(work.root.glob("*.parquet"))
    footers = {path: pq.read_metadata(path) for path in paths}
    groups = [(path, n) for path in paths for n in range(footers[path].num_row_groups)]

    class RowGroups(IterableDataset):
        """Row groups are dealt to the workers in a new order each epoch, and each is shuffled."""

        epoch = 0

        def __iter__(self) -> Iterator[Columns]:
            self.epoch += 1
            rng = np.random.default_rng(self.epoch)
            for number in rng.permutation(len(groups))[get_worker_info().id :: workers]:
                path, group = groups[number]
                with pq.ParquetFile(path, metadata=footers[path]) as file:
                    rows = file.read_row_group(group, use_threads=False)
                order = rng.permutation(len(rows))
                if pa.types.is_list(rows.schema.types[0]):
                    yield from _list_batches(rows.take(order), work.batch_size)
                    continue
                columns = [column.to_numpy().take(order) for column in rows.columns]
                for start in range(0, len(rows), work.batch_size):
                    yield [column[start : start + work.batch_size] for column in columns]

    yield from epochs(
        DataLoader(
            RowGroups(),
            batch_size=None,
            collate_fn=collate,
            num_workers=workers,
            persistent_workers=True,
            # A row group's batches, so that decoding the next one is hidden.
            prefetch_factor=-(-footers[paths[0]].row_group(0).num_rows // work.batch_size),
        )
    )


def _list_batches(rows: Any, batch_size: int) -> Iterator[Columns]:
    """For each column, where each row's values end, and the values."""
    arrays = [column.combine_chunks() for column in rows.columns]
    columns = [(array.offsets.to_numpy(), array.values.to_numpy()) for array in arrays]
    for start in range(0, len(rows), batch_size):
        batch = []
        for offsets, values in columns:
            ends = offsets[start : start + batch_size + 1]
            batch += ends[1:] - ends[0], values[ends[0] : ends[-1]]
        yield batch
