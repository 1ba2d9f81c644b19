"""What is loaded. To add a workload, write a function and list it in `WORKLOADS`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import drop_in
from .photos import jpeg, jpeg_420, jpeg_cached, jpeg_centre, jpeg_large
from .table import lists, table, wide
from .text import ids, text
from .tokens import tokens

MEAN, STD, SCALE = 0.1307, 0.3081, 1 / 255
# The same normalisation folded into `x * GAIN + BIAS`, which spares the peers two passes.
GAIN, BIAS = SCALE / STD, -MEAN / STD


@dataclass(frozen=True)
class InMemory:
    """Labelled uint8 images in memory, to be read in a new random order each epoch."""

    data: np.ndarray
    label: np.ndarray
    batch_size: int
    normalize: bool

    def __len__(self) -> int:
        return len(self.data)

    def read_one(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self._transform(self.data[index]), self.label[index]

    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._transform(self.data.take(indices, axis=0)), self.label[indices]

    def _transform(self, pixels: np.ndarray) -> np.ndarray:
        if not self.normalize:
            return pixels
        result = pixels.astype(np.float32)
        result *= GAIN
        result += BIAS
        return result


def _images(shape: tuple[int, ...], batch_size: int, normalize: bool) -> InMemory:
    # Random bytes: untouched zeros would all be one page, and always in the cache.
    rng = np.random.default_rng(0)
    data = rng.integers(0, 256, shape, dtype=np.uint8)
    return InMemory(data, rng.integers(0, 10, len(data)), batch_size, normalize)


def small() -> InMemory:
    """60,000 x 28 x 28 uint8, shuffled, normalised to float32, batch 64"""
    return _images((60_000, 28, 28), batch_size=64, normalize=True)


def large() -> InMemory:
    """4,096 x 3 x 224 x 224 uint8, shuffled, batch 128"""
    return _images((4096, 3, 224, 224), batch_size=128, normalize=False)


# A function's docstring is the title of its table.
WORKLOADS: dict[str, Callable[[], Any]] = {"small": small, "large": large, "table": table}
WORKLOADS |= {"wide": wide, "lists": lists, "tokens": tokens}
if "DATALOADER_CORPUS" in os.environ:  # it names the folder that holds photos/ and text/
    WORKLOADS |= {"jpeg": jpeg, "jpeg-centre": jpeg_centre, "jpeg-cached": jpeg_cached}
    WORKLOADS |= {"jpeg-420": jpeg_420, "jpeg-large": jpeg_large, "text": text, "ids": ids}
WORKLOADS |= {"torch-small": drop_in.per_sample(small), "torch-large": drop_in.per_sample(large)}
WORKLOADS |= {"torch-jpeg": drop_in.pillow, "torch-tiny": drop_in.tiny}
WORKLOADS["torch-epochs"] = drop_in.short
