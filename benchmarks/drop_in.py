"""The `torch-*` workloads: one dataset and one set of arguments, for torch's loader and ours."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .photos import jpeg


@dataclass(frozen=True)
class Script:
    """A map-style dataset, and the arguments of its loader. All are shuffled."""

    size: int
    read: Callable[[int], Any]
    batch_size: int
    collate_fn: Callable[[Any], Any] | None = None
    persistent_workers: bool = True

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        return self.read(index)

    def loader(self, kind: Any, workers: int) -> Any:
        return kind(
            self,
            self.batch_size,
            shuffle=True,
            num_workers=workers,
            collate_fn=self.collate_fn,
            persistent_workers=self.persistent_workers,
        )


def per_sample(workload: Callable[[], Any]) -> Callable[[], Script]:
    def script() -> Script:
        work = workload()
        return Script(len(work), work.read_one, work.batch_size)

    script.__doc__ = workload.__doc__
    return script


def pillow() -> Script:
    """photos from files, resized to 224 by Pillow, batch 32"""
    from PIL import Image

    paths = jpeg().paths

    def read(index: int) -> tuple[np.ndarray, int]:
        with Image.open(paths[index]) as image:
            return np.array(image.convert("RGB").resize((224, 224))), index

    return Script(len(paths), read, 32)


def tiny() -> Script:
    """batches of 200 separate tensors of 4 floats"""
    import torch

    def collate(samples: list[Any]) -> list[Any]:
        return [torch.zeros(len(samples)), *samples]  # the first field gives the batch's size

    return Script(200_000, lambda index: torch.full((4,), float(index)), 200, collate)


def short() -> Script:
    """epochs of 3 batches of 64, with new workers for each"""
    return Script(192, lambda index: (np.zeros(784, np.float32), index), 64, None, False)
