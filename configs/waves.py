"""The code that custom.toml names."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import dataloader as dl


class Waves(dl.RandomDataset):
    """Sine waves, labelled with their frequency."""

    def __init__(self, count: int, length: int = 64) -> None:
        self.count = count
        self.angles = np.linspace(0, 2 * np.pi, length, dtype=np.float32)

    def size(self) -> int:
        return self.count

    def next(self, indices: NDArray[np.int64]) -> dl.Example:
        frequency = 1 + indices % 10
        return dl.Example(np.sin(np.outer(frequency, self.angles), dtype=np.float32), frequency)


def add_noise(sample: dict[str, Any], amount: float = 0.1) -> dict[str, Any]:
    noise = dl.rng().standard_normal(sample["data"].shape, np.float32)
    return {**sample, "data": sample["data"] + amount * noise}


class Subset(dl.Sampler):
    """Another share of the samples in each epoch."""

    def __init__(self, size: int, share: float) -> None:
        self.total, self.share = size, share

    def indices(self, epoch: int = 0) -> NDArray[np.int64]:
        order = dl.RandomSampler(self.total, self.seed).indices(epoch)
        return order[: int(self.total * self.share)]
