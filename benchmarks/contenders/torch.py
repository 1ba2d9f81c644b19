"""torch.utils.data.DataLoader.

From a worker, a small batch is three times faster as a pickled numpy array than as a tensor, which
costs a shared-memory file each. A large batch is over twice as fast as a tensor.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..consumer import epochs
from ..workloads import InMemory
from .registry import Run, contender


@contender("torch workers, __getitem__", module="torch", workloads=["small"])
def per_sample_arrays(work: InMemory, workers: int) -> Run:
    return _load(_PerSample(work), workers, _stack)


@contender("torch workers, __getitem__", module="torch", workloads=["large"])
@contender("torch workers, __getitem__, tensors", module="torch", workloads=["small"])
def per_sample_tensors(work: InMemory, workers: int) -> Run:
    """As most people write it. The default collation stacks straight into shared memory."""
    return _as_arrays(_load(_PerSample(work), workers, None))


@contender("torch workers, __getitems__", module="torch", workloads=["small"])
def batched_arrays(work: InMemory, workers: int) -> Run:
    return _load(_Batched(work), workers, tuple)


@contender("torch workers, __getitems__", module="torch", workloads=["large"])
@contender("torch workers, __getitems__, tensors", module="torch", workloads=["small"])
def batched_tensors(work: InMemory, workers: int) -> Run:
    return _as_arrays(_load(_Batched(work), workers, _to_tensors))


@contender("torch, no workers", module="torch")
def inline(work: InMemory, workers: int) -> Run:
    """Nothing is prefetched, so a real trainer would wait for all of this work."""
    # numpy's gather is twice as fast as `index_select` on small batches, and level on large ones.
    return _load(_Batched(work), 0, tuple)


class _PerSample:
    def __init__(self, work: InMemory) -> None:
        self.work = work

    def __len__(self) -> int:
        return len(self.work)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.work.read_one(index)


class _Batched(_PerSample):
    def __getitems__(self, indices: list[int]) -> tuple[np.ndarray, np.ndarray]:
        return self.work.read(np.array(indices))


def _load(dataset: _PerSample, workers: int, collate: Callable[[Any], Any] | None) -> Run:
    from torch.utils.data import DataLoader

    loader = DataLoader(
        dataset,
        batch_size=dataset.work.batch_size,
        shuffle=True,
        collate_fn=collate,
        num_workers=workers,
        # Or every epoch starts new processes. A `prefetch_factor` of 8 measured the same as 2.
        persistent_workers=workers > 0,
    )
    yield from epochs(loader)


def _stack(samples: list[tuple[np.ndarray, np.ndarray]]) -> list[np.ndarray]:
    return [np.array(column) for column in zip(*samples, strict=True)]


def _to_tensors(fields: tuple[np.ndarray, np.ndarray]) -> list[Any]:
    import torch

    return [torch.from_numpy(field) for field in fields]


def _as_arrays(batches: Any) -> Run:
    for data, label in batches:
        yield data.numpy(), label.numpy()
