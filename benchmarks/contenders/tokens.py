"""Token windows: ours, and torch datasets that gather a whole batch from a memory map."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..consumer import epochs
from ..tokens import TokenFile
from .ours import OURS
from .registry import Run, contender


@contender(OURS, module="dataloader", workloads=["tokens"])
def built_in(work: TokenFile, workers: int) -> Run:
    import dataloader as dl

    dataset = dl.datasets.Tokens(work.path, work.length)
    with dl.Loader(dataset, work.batch_size, shuffle=True, workers=workers) as loader:
        for batch in epochs(loader):
            yield batch["data"], batch["label"]


@contender("torch workers, __getitems__, tensors", module="torch", workloads=["tokens"])
def tensors(work: TokenFile, workers: int) -> Run:
    """Both fields travel in one tensor, since each tensor costs a shared-memory file."""
    import torch

    for both in _load(work, workers, lambda windows: torch.from_numpy(_split(windows))):
        yield tuple(both.numpy())


@contender("torch workers, __getitems__, widened by trainer", module="torch", workloads=["tokens"])
def narrow(work: TokenFile, workers: int) -> Run:
    """An eighth of the bytes travel, as a pickled array, and the trainer does the rest."""
    for windows in _load(work, workers, np.asarray):
        yield tuple(_split(windows))


@contender("torch, no workers", module="torch", workloads=["tokens"])
def inline(work: TokenFile, workers: int) -> Run:
    for both in _load(work, 0, _split):
        yield tuple(both)


class _Windows:
    def __init__(self, work: TokenFile) -> None:
        ids = np.asarray(np.memmap(work.path, np.uint16, "r"))
        self.rows = np.lib.stride_tricks.sliding_window_view(ids, work.length + 1)[:: work.length]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, indices: list[int]) -> np.ndarray:
        return self.rows[indices]


def _split(windows: np.ndarray) -> np.ndarray:
    return np.stack([windows[:, :-1], windows[:, 1:]], dtype=np.int64)


def _load(work: TokenFile, workers: int, collate: Callable[[np.ndarray], Any]) -> Any:
    from torch.utils.data import DataLoader

    loader = DataLoader(
        _Windows(work),
        batch_size=work.batch_size,
        shuffle=True,
        collate_fn=collate,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    return epochs(loader)
