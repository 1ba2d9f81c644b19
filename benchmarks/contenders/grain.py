"""Grain, in the trainer's process."""

import numpy as np

from ..workloads import InMemory
from .registry import Run, contender


@contender("Grain", module="grain", workloads=["small"])
def inline(work: InMemory, workers: int) -> Run:
    """On cheap batches Grain's threads fight for the GIL, and nearly halve its rate."""
    return threads(work, 0)


@contender("Grain", module="grain", workloads=["large"])
def threads(work: InMemory, workers: int) -> Run:
    import grain

    # Batching indices leaves one gather per batch, and no per-sample copy.
    indices = grain.MapDataset.range(len(work)).shuffle(seed=0).repeat()
    batches = indices.batch(work.batch_size, batch_fn=np.array).map(work.read)
    # A deeper buffer measured no faster.
    options = grain.ReadOptions(num_threads=workers, prefetch_buffer_size=workers)
    yield from batches.to_iter_dataset(options)
