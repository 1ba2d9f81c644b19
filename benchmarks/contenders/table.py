"""The `table` workload's contenders. Each delivers 40 arrays per batch."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..consumer import epochs
from ..table import OnDisk
from .ours import OURS
from .registry import Run, contender

Columns = list[np.ndarray]


@contender(OURS, module="dataloader", workloads=["table"])
def built_in(work: OnDisk, workers: int) -> Run:
    import dataloader as dl

    dataset = dl.datasets.Hive(work.root)
    with dl.Loader(dataset, work.batch_size, shuffle=True, workers=workers) as loader:
        for batch in epochs(loader):
            yield list(batch.values())


@contender("torch workers, row groups", module="torch", workloads=["table"])
def arrays(work: OnDisk, workers: int) -> Run:
    """Pickled arrays: as tensors, each column of each batch would cost a shared-memory file."""
    return _load(work, workers, list)


@contender("torch workers, row groups, one tensor", module="torch", workloads=["table"])
def packed(work: OnDisk, workers: int) -> Run:
    """Every column is four bytes wide, so a batch can travel as one tensor in shared memory."""
    for tensor in _load(work, workers, _pack):
        block = tensor.numpy()
        yield [block[0], *block[1:14].view(np.float32), *block[14:]]


def _pack(columns: Columns) -> Any:
    import torch

    rows = [torch.from_numpy(column.view(np.int32)) for column in columns]
    return torch.utils.data.default_collate(rows)  # stacks straight into shared memory


def _load(work: OnDisk, workers: int, collate: Callable[[Columns], Any]) -> Iterator[Any]:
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
            prefetch_factor=32,  # a row group's batches, so that decoding the next one is hidden
        )
    )
