"""This project, with its default settings."""

from typing import Any

import numpy as np

from ..consumer import epochs
from ..workloads import MEAN, SCALE, STD, InMemory
from .registry import Run, contender

OURS = "dataloader"


@contender(OURS, module="dataloader")
def built_in(work: InMemory, workers: int) -> Run:
    import dataloader as dl

    dataset = dl.datasets.Arrays(data=work.data, label=work.label)
    if work.normalize:
        dataset = dataset.map(dl.transforms.Normalize(MEAN, STD, scale=SCALE))
    return _load(dataset, work.batch_size, workers)


@contender("dataloader, user's numpy dataset", module="dataloader")
def user_written(work: InMemory, workers: int, promise: bool = False) -> Run:
    """Runs the peers' own numpy code: no `dl.empty`, so each batch is copied once more."""
    import dataloader as dl

    class Images(dl.RandomDataset):
        rowwise = promise

        def size(self) -> int:
            return len(work)

        def next(self, indices: np.ndarray) -> dict[str, np.ndarray]:
            data, label = work.read(indices)
            return {"data": data, "label": label}

    return _load(Images(), work.batch_size, workers)


@contender("dataloader, user's rowwise dataset", module="dataloader", workloads=["small"])
def user_written_rowwise(work: InMemory, workers: int) -> Run:
    return user_written(work, workers, promise=True)


def _load(dataset: Any, batch_size: int, workers: int) -> Run:
    import dataloader as dl

    with dl.Loader(dataset, batch_size=batch_size, shuffle=True, workers=workers) as loader:
        for batch in epochs(loader):
            yield batch["data"], batch["label"]
