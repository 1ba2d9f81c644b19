"""SPDL's thread pipeline, in the trainer's process."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from ..workloads import InMemory
from .registry import Run, contender

RUN_LENGTH = 16


@contender("SPDL", module="spdl")
def threads(work: InMemory, workers: int) -> Run:
    yield from _pipeline(_index_batches(work), work.read, workers)


@contender(f"SPDL, {RUN_LENGTH} batches a task", module="spdl", workloads=["small"])
def runs(work: InMemory, workers: int) -> Run:
    """Groups cheap batches by hand, as we do unasked, to spread the event loop's cost."""
    batches = _index_batches(work)
    tasks = iter(lambda: list(islice(batches, RUN_LENGTH)), None)
    for run in _pipeline(tasks, lambda task: [work.read(indices) for indices in task], workers):
        yield from run


def _pipeline(tasks: Iterator[Any], read: Callable[[Any], Any], workers: int) -> Iterator[Any]:
    from spdl.pipeline import PipelineBuilder

    pipeline = (
        PipelineBuilder()
        .add_source(tasks)
        # Completion order and a sink of 16 each gain up to a fifth over input order and one of 2.
        .pipe(read, concurrency=workers, output_order="completion")
        .add_sink(16)
        .build(num_threads=workers)
    )
    with pipeline.auto_stop():
        yield from pipeline


def _index_batches(work: InMemory) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    while True:
        order = rng.permutation(len(work))
        for start in range(0, len(order), work.batch_size):
            yield order[start : start + work.batch_size]
