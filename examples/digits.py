"""The demo's dataset and augmentation."""

import numpy as np
from numpy.typing import NDArray

import dataloader as dl


def load(train: bool = True) -> dl.datasets.Arrays:
    """scikit-learn's 1,797 handwritten digits, 8 by 8 pixels from 0 to 16. A fifth are held out."""
    # Imported here, so that workers, which import this module for Noise, start faster.
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    held_out = np.arange(len(labels)) % 5 == 0
    rows = ~held_out if train else held_out
    return dl.datasets.Arrays(data=images[rows].astype(np.float32), label=labels[rows])


class Noise(dl.TensorTransform):
    """Adds Gaussian noise to a whole batch. It is the same noise whichever worker draws it."""

    def __init__(self, amount: float) -> None:
        super().__init__()
        self.amount = amount

    def apply(self, images: NDArray[np.float32]) -> NDArray[np.float32]:
        return images + self.amount * dl.rng().standard_normal(images.shape, np.float32)
