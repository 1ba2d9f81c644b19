"""`dataloader bench`: a pipeline's rate by worker count, with a trainer that takes no time."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import click

import dataloader as dl
from dataloader.cli import config
from dataloader.cli.screen import counted, show, table, text
from dataloader.transport.host import usable_cores
from dataloader.workers.sizing import MOST

WARM_UP = 0.25  # of the measured time
GAIN = 1.25  # past the cores, workers are doubled for as long as that gives this much
ENOUGH = 0.95  # of the best rate


@dataclass
class Result:
    workers: int
    samples: float  # a second
    batches: float
    stages: dict[str, float]  # seconds per batch


def run(file: Path, counts: Sequence[int], seconds: float) -> None:
    logging.getLogger("dataloader").setLevel(logging.WARNING)  # or each pool would announce itself
    results: list[Result] = []
    with config.load(file) as keywords:
        for workers in sorted(set(counts)) or _counts(results):
            click.echo(f"Measuring {counted(workers, 'worker')} for {seconds:g} s", err=True)
            with config.loader(keywords, workers) as loader:
                results.append(_measure(loader, workers, seconds))
    click.echo(err=True)
    _show(results)


def _counts(results: list[Result]) -> Iterator[int]:
    """Powers of two up to the cores, then on while it pays, as it does when reads wait."""
    cores = usable_cores()
    yield from sorted({2**power for power in range(cores.bit_length())} | {cores, 2 * cores})
    while results[-1].samples > GAIN * results[-2].samples and 2 * results[-1].workers <= MOST:
        yield 2 * results[-1].workers


def _measure(loader: dl.Loader, workers: int, seconds: float) -> Result:
    sizes = _sizes(loader)
    next(sizes)
    _read(sizes, WARM_UP * seconds, workers)
    before = loader.stats()
    samples, batches = _read(sizes, seconds, workers)
    after = loader.stats()
    if after["batches"] == before["batches"]:  # all had been made ahead
        before = {"batches": 0, "stages": []}
    earlier = {stage["name"]: stage["seconds"] for stage in before["stages"]}
    spent = {s["name"]: s["seconds"] - earlier.get(s["name"], 0) for s in after["stages"]}
    made = max(1, after["batches"] - before["batches"])
    return Result(workers, samples, batches, {k: v / made for k, v in spent.items() if v})


def _sizes(loader: dl.Loader) -> Iterator[int]:
    while True:
        batch = None
        for batch in loader:
            yield batch.size
        if batch is None:
            raise dl.ConfigError(f"epoch {loader.epoch - 1} has no batches to measure")


def _read(sizes: Iterator[int], seconds: float, workers: int) -> tuple[float, float]:
    """Samples and batches a second. Slow batches come in waves, so each worker gives two."""
    began, samples, batches, passed = time.perf_counter(), 0, 0, 0.0
    while passed < seconds or batches < 2 * workers:
        samples += next(sizes)
        batches, passed = batches + 1, time.perf_counter() - began
    return samples / passed, batches / passed


def _show(results: list[Result]) -> None:
    most = max(result.samples for result in results)
    best = next(result for result in results if result.samples >= ENOUGH * most)
    whole = sum(best.stages.values())
    rates = [
        (r.workers, f"{r.samples:,.0f}", f"{r.batches:,.1f}", f"{r.samples / most:.0%}")
        for r in results
    ]
    stages = [
        (name, f"{spent * 1000:,.3f}", f"{spent / whole:.0%}")
        for name, spent in sorted(best.stages.items(), key=lambda item: -item[1])
    ]
    show(
        table(["Workers", "Samples/s", "Batches/s", "Of best"], rates, names=0),
        text(f"The fewest within {1 - ENOUGH:.0%} of the best: {counted(best.workers, 'worker')}."),
        table(["Stage", "ms/batch", "Share"], stages),
    )
