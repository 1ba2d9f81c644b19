"""The built-in samplers, and the base class for your own."""

from dataloader.plan.samplers import BatchSampler, RandomSampler, Sampler, SequentialSampler
from dataloader.plan.weighted import BucketSampler, WeightedSampler

__all__ = [
    "BatchSampler",
    "BucketSampler",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "WeightedSampler",
]
