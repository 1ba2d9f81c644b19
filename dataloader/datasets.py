"""The built-in datasets."""

from dataloader.pipeline.sources.arrays import Arrays
from dataloader.pipeline.sources.generators import from_generator
from dataloader.pipeline.sources.mnist import MNIST
from dataloader.pipeline.sources.producers import RandomOneHot, RawFile, from_producer

__all__ = ["MNIST", "Arrays", "RandomOneHot", "RawFile", "from_generator", "from_producer"]
