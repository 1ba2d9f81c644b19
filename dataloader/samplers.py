"""The built-in samplers, and the base class for your own."""

from dataloader.plan.samplers import BatchSampler, RandomSampler, Sampler, SequentialSampler
from dataloader.plan.weighted import BucketSampler, BudgetSampler, WeightedSampler

__all__ = [
    "BatchSampler",
    "BucketSampler",
    "BudgetSampler",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "WeightedSampler",
]
