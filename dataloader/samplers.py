"""The built-in samplers, and the base class for your own."""

from dataloader.pipeline.sampler import BatchSampler, RandomSampler, Sampler, SequentialSampler
from dataloader.pipeline.weighted import BucketSampler, WeightedSampler

__all__ = [
    "BatchSampler",
    "BucketSampler",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "WeightedSampler",
]
