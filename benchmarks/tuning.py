"""The measurements behind `scaling auto` and `scaling timing`."""

import time
import timeit
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any
from unittest import mock

import numpy as np

import dataloader as dl
from dataloader.client.clock import Clock
from dataloader.coordinator.metrics import Metrics
from dataloader.data.timing import Stopwatch
from dataloader.transport import messages as m
from dataloader.transport.reports import SlowBatch

from .consumer import epochs, throughput, touch
from .machine import cpu_seconds
from .probes import Indices
from .workloads import MEAN, SCALE, STD, small


class Computing(Indices):
    def next(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        until = time.thread_time() + self.delay
        while time.thread_time() < until:
            pass
        return {"data": indices}


def settled_rate(
    computes: bool, delay: float, step: float, workers: int | str, settle: float, seconds: float
) -> tuple[float, int]:
    """Batches a second once `settle` seconds have passed, and the workers at the end."""
    dataset = (Computing if computes else Indices)(10**7, delay)
    with dl.Loader(dataset, workers=workers) as loader:

        def trained() -> Iterator[tuple[np.ndarray]]:
            for batch in loader:
                time.sleep(step)  # as when a GPU does the work
                yield (batch["data"],)

        batches, until = trained(), time.monotonic() + settle - 1  # `throughput` warms up for one
        while time.monotonic() < until:
            next(batches)
        return throughput(batches, seconds), loader.stats()["workers"]


def timing_cost(seconds: float) -> tuple[float, float]:
    """CPU seconds per batch of `small`: the timing's, and those of every process together.

    Timing cannot be switched off, so its calls are timed alone and multiplied by how often a real
    run makes them. In a loop they are in the CPU's cache, so they may cost somewhat more in use.
    """
    work = small()
    dataset = dl.datasets.Arrays(data=work.data, label=work.label)
    dataset = dataset.map(dl.transforms.Normalize(MEAN, STD, scale=SCALE))
    with dl.Loader(dataset, work.batch_size, shuffle=True, workers=2) as loader:
        batches = ((batch["data"], batch["label"]) for batch in epochs(loader))
        count = int(throughput(batches, 1) / work.batch_size * seconds)
        before = cpu_seconds()
        for batch in islice(batches, count):
            touch(batch)
        whole = (cpu_seconds() - before) / count
        with (
            mock.patch.object(Clock, "lap", autospec=True, side_effect=Clock.lap) as laps,
            mock.patch.object(Clock, "waited", autospec=True, side_effect=Clock.waited) as waits,
        ):
            for batch in islice(batches, count):
                touch(batch)
        stages = [stage["name"] for stage in loader.stats()["stages"]]
    # A client asks for a run at a time, and a run is one task and one pass of the stages.
    return (laps.call_count * _per_run(stages) + waits.call_count * _per_wait()) / count, whole


def _per_run(stages: list[str]) -> float:
    metrics, clock = Metrics(), Clock()
    clock.waited(time.monotonic())

    def timed() -> None:
        watch = Stopwatch()
        for stage in [*stages, "sending"]:
            watch.lap(stage)
        done = m.Done(1, 1, stages=watch.seconds, slowest=SlowBatch(0, 0, time.monotonic()))
        metrics.advance(time.monotonic(), 2)
        metrics.task(m.decode(m.encode(done), "coordinator"))
        metrics.advance(time.monotonic(), 2)
        metrics.client(m.decode(m.encode(m.Ask([], [], clock.lap())), "coordinator").timing)

    def bare() -> None:
        m.decode(m.encode(m.Done(1, 1)), "coordinator")
        m.decode(m.encode(m.Ask([], [])), "coordinator")

    return _seconds(timed) - _seconds(bare)


def _per_wait() -> float:
    clock = Clock()
    return _seconds(lambda: clock.waited(time.monotonic()))


def _seconds(function: Callable[[], Any]) -> float:
    return timeit.timeit(function, number=20_000, timer=time.process_time) / 20_000
