"""The measurements behind `scaling`. Each is meant to have a process to itself."""

import time
from contextlib import closing

import numpy as np

import dataloader as dl

from .consumer import epochs, throughput, touch
from .contenders.ours import built_in
from .machine import cpu_seconds, memory_mb
from .workloads import small


class Indices(dl.RandomDataset):
    """Any number of samples at no cost in memory, each batch taking `delay` seconds."""

    def __init__(self, count: int, delay: float = 0) -> None:
        self.count, self.delay = count, delay

    def size(self) -> int:
        return self.count

    def next(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        if self.delay:
            time.sleep(self.delay)
        return {"data": indices}


def share_of_linear(workers: int, delay: float, seconds: float) -> float:
    with dl.Loader(Indices(10**7, delay), batch_size=64, workers=workers) as loader:
        rate = throughput(((batch["data"],) for batch in epochs(loader)), seconds)
    return rate / (64 * workers / delay)


class Remote:
    """Each sample takes `delay` seconds of waiting."""

    thread_safe = True

    def __init__(self, delay: float) -> None:
        self.delay = delay

    def __len__(self) -> int:
        return 10**7

    def __getitem__(self, index: int) -> np.ndarray:
        time.sleep(self.delay)
        return np.full(100, index)


def share_of_ideal(workers: int, threads: int, delay: float, seconds: float) -> float:
    with dl.Loader(Remote(delay), batch_size=64, workers=workers, threads=threads) as loader:
        rate = throughput(((batch["data"],) for batch in epochs(loader)), seconds)
    return rate / (workers * threads / delay)


def first_batch(count: int) -> tuple[float, float]:
    """The wall-clock time at which it came, and the memory in use then."""
    with dl.Loader(Indices(count), batch_size=64, shuffle=True, workers=2) as loader:
        next(iter(loader))
        return time.time(), memory_mb()


def memory_beyond_trainer(megabytes: int, workers: int) -> float:
    """The service's whole cost, interpreters and slabs included, once every sample was read."""
    data = np.random.default_rng(0).integers(0, 256, (megabytes * 1000, 1000), dtype=np.uint8)
    before = memory_mb()
    dataset = dl.datasets.Arrays(data=data)
    with dl.Loader(dataset, batch_size=256, shuffle=True, workers=workers) as loader:
        for batch in loader:
            touch([batch["data"]])
        return memory_mb() - before


def memory_over_time(batches: int, readings: int) -> list[float]:
    memory = []
    with closing(built_in(small(), workers=2)) as run:
        for _ in range(readings):
            for _ in range(batches // readings):
                touch(next(run))
            memory.append(memory_mb())
    return memory


def idle_cpu(seconds: float) -> float:
    """The share of one core used while the trainer asks for nothing."""
    with closing(built_in(small(), workers=2)) as run:
        next(run)
        time.sleep(1)  # prefetching is work, so let it end
        before = cpu_seconds()
        time.sleep(seconds)
        return (cpu_seconds() - before) / seconds
