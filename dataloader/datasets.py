"""The built-in datasets."""

from dataloader.pipeline.sources.arrays import Arrays
from dataloader.pipeline.sources.mnist import MNIST

__all__ = ["MNIST", "Arrays"]
