"""The built-in samplers, and the base class for your own."""

from dataloader.pipeline.sampler import BatchSampler, RandomSampler, Sampler, SequentialSampler

__all__ = ["BatchSampler", "RandomSampler", "Sampler", "SequentialSampler"]
