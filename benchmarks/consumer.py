"""The stand-in for a trainer, which is the same for every contender."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

PAGE = 4096
WARM_UP_SECONDS = 1.0

T = TypeVar("T")
Batches = Iterator[Sequence[np.ndarray]]
"""Endless batches, each given as its fields."""


def epochs(loader: Iterable[T]) -> Iterator[T]:
    while True:
        yield from loader


def touch(fields: Sequence[np.ndarray]) -> int:
    """Read one byte of every page, so that lazy mappings are paid for; return the batch's size."""
    for field in fields:
        field.ravel().view(np.uint8)[::PAGE].tobytes()
    return len(fields[0])


def throughput(batches: Batches, seconds: float) -> float:
    """Samples per second, once start-up and a warm-up are over."""
    touch(next(batches))
    _consume(batches, max(WARM_UP_SECONDS, seconds / 2))
    return _consume(batches, seconds)


def _consume(batches: Batches, seconds: float) -> float:
    samples, elapsed = 0, 0.0
    start = time.perf_counter()
    while elapsed < seconds:
        samples += touch(next(batches))
        elapsed = time.perf_counter() - start
    return samples / elapsed
