"""`python -m benchmarks.streams`: resuming, sharing, scaling, padding and shuffling streams."""

import io
import json
import logging
import os
import tarfile
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import click
import numpy as np

import dataloader as dl

from . import sorted_digits
from .chaos import processes
from .consumer import throughput
from .machine import memory_mb
from .text import EOS, WEIGHTS, text, tokenizer_json


class Counter:
    """Counts across processes, as the length of a file."""

    def __init__(self, folder: str, name: str) -> None:
        self._path, self._before = Path(folder, name), 0
        self._path.touch()

    def add(self, count: int = 1) -> bool:
        with self._path.open("ab", buffering=0) as file:
            file.write(bytes(count))
        return True

    def lap(self) -> int:
        before, self._before = self._before, self._path.stat().st_size
        return self._before - before


class Documents(dl.StreamDataset):
    """Shards of documents of log-normal lengths. It can go on from a state, as a file can."""

    def __init__(self, shards: int, size: int, read: Counter | None = None) -> None:
        self.shards, self._size, self._read = shards, size, read

    def open(self, shard: int) -> None:
        self._at = 0

    def state_dict(self) -> int:
        return self._at

    def load_state_dict(self, state: int) -> None:
        self._at = state

    def next(self, count: int) -> dict[str, Any]:
        count = min(count, self._size - self._at)
        self._at += count
        if self._read:
            self._read.add(count)
        return {"length": dl.rng().lognormal(5.5, 0.9, count).astype(int).clip(1, 1024)}


def tokens(sample: dict[str, Any]) -> dict[str, Any]:
    return {"input_ids": np.ones(sample["length"], np.int32)}


def _job(folder: str) -> tuple[Any, Counter, Counter]:
    """Two sources, filtered, packed and mixed; and counts of what is read, and what is filtered."""
    read, filtered = Counter(folder, "read"), Counter(folder, "filtered")
    source = Documents(64, 10**6, read).filter(lambda _: filtered.add()).map(tokens).pack(1024)
    return dl.datasets.mix(dict.fromkeys(WEIGHTS, source), WEIGHTS), read, filtered


def _take(batches: Iterator[Any], count: int) -> None:
    assert sum(1 for _ in islice(batches, count)) == count


def resuming() -> Iterator[str]:
    """The work for the next 128 batches, which is two from each lane."""
    with tempfile.TemporaryDirectory() as folder:
        data, *counters = _job(folder)
        options: dict[str, Any] = {"shuffle": True, "workers": 2, "prefetch": 64}

        def cost(batches: Iterator[Any], name: str) -> str:
            [each.lap() for each in counters]
            _take(batches, 128)
            read, filtered = (each.lap() for each in counters)
            return f"{name}: {read:,} documents read, {filtered:,} transformed"

        with dl.Loader(data, 8, **options) as loader:
            yield cost(batches := iter(loader), "A fresh start")
            states, step = {}, 128
            for position in 2_000, 20_000:
                _take(batches, position - step)
                states[position], step = loader.state_dict(), position + 256
                yield cost(batches, f"Undisturbed at batch {position:,}")
                next(processes("worker")).kill()
                yield cost(batches, "  with one of 2 workers killed")
        for position, state in states.items():
            with dl.Loader(data, 8, **options) as loader:
                loader.load_state_dict(state)
                yield cost(
                    iter(loader),
                    f"Resumed at batch {position:,} ({len(json.dumps(state)):,} bytes)",
                )


def ranks() -> Iterator[str]:
    for shards in 8, 10, 100:
        with tempfile.TemporaryDirectory() as folder:
            read, totals = Counter(folder, "read"), []
            data = Documents(shards, 10**6, read).filter(lambda s: s["length"] > 99).cycle()
            for world in 1, 8:
                for rank in range(world):
                    with dl.Loader(
                        data,
                        32,
                        shuffle=True,
                        rank=rank,
                        world_size=world,
                        workers=1,
                        prefetch=512 // world,
                    ) as loader:
                        _take(iter(loader), 16_000 // world)
                totals.append(read.lap())
        yield f"8 ranks on {shards} shards read {totals[1] / totals[0]:.2f}x what one does"


def waiting() -> Iterator[str]:
    def slow(sample: dict[str, Any]) -> bool:
        time.sleep(0.01)
        return bool(dl.rng().random() < 0.5)

    for name, data in {
        "endless": Documents(64, 10**6).cycle(),
        "finite": Documents(64, 10**6),
    }.items():
        for batch_size in 8, 64:
            with dl.Loader(data.filter(slow), batch_size, workers=32) as loader:
                rate = throughput(([batch["length"]] for batch in loader), 20)
            share = rate / (32 * 0.5 / 0.01)
            yield f"32 workers wait in a filter, {name}, batch {batch_size}: {share:.1%} of linear"


def padding() -> Iterator[str]:
    data = Documents(64, 4000).map(tokens)
    lengths = np.random.default_rng(0).lognormal(5.5, 0.9, 100_000).astype(int).clip(1, 1024)
    pad = dl.transforms.Pad("input_ids")
    sampler = dl.samplers.BudgetSampler(lengths, 8192)
    loaders = {
        "pack(1024)": dl.Loader(data.pack(1024), 8, shuffle=True),
        "pack(1024, split=False)": dl.Loader(data.pack(1024, split=False), 8, shuffle=True),
        "batch_by(budget=8192)": dl.Loader(
            data.batch_by(lambda s: len(s["input_ids"]), 8192).map(pad), shuffle=True
        ),
        "BudgetSampler(budget=8192)": dl.Loader(
            dl.datasets.Arrays(length=lengths).map(tokens).map(pad), sampler=sampler
        ),
    }
    for name, loader in loaders.items():
        with loader:
            used, whole = np.sum([(b["input_ids"].sum(), b["input_ids"].size) for b in loader], 0)
        yield f"{name}: {1 - used / whole:.2%} padding"


def shards() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(first := f"{folder}/0.tar", "w") as tar:
            for number in range(50):
                info = tarfile.TarInfo(f"{number}.txt")
                info.size = 1
                tar.addfile(info, io.BytesIO(b"x"))
        for number in range(1, 100_000):
            os.symlink(first, f"{folder}/{number}.tar")
        began = time.perf_counter()
        data = dl.datasets.WebDataset(folder).filter(bool).cycle()
        with dl.Loader(data, 32, shuffle=True, workers=2) as loader:
            next(iter(loader))
            seconds = time.perf_counter() - began
            yield f"100,000 tars, from listing to the first batch: {seconds:.1f} s"


def _packed(texts: Any) -> Any:
    return texts.map(dl.transforms.Tokenize(tokenizer_json())).pack(1024, eos=EOS)


def growth() -> Iterator[str]:
    work, readings = text(), []
    sources = {name: _packed(dl.datasets.JSONL(work.files(name), scan=False)) for name in WEIGHTS}
    with dl.Loader(dl.datasets.mix(sources, WEIGHTS), 8, shuffle=True, workers=2) as loader:
        batches = iter(loader)
        for _ in range(6):
            _take(batches, 20_000)
            readings.append(f"{memory_mb():,.0f} MB, {len(json.dumps(loader.state_dict())):,} B")
    yield f"Memory and state after each 20,000 batches of text: {'; '.join(readings)}"


def document() -> Iterator[str]:
    whole = Path(os.environ["DATALOADER_CORPUS"], "text", "tinyshakespeare.txt").read_text()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "long.jsonl").write_text(json.dumps({"text": whole * 90}) + "\n")
        began = time.perf_counter()
        with dl.Loader(
            _packed(dl.datasets.JSONL(folder, scan=False)), 8, shuffle=True, workers=2
        ) as loader:
            count = sum(np.count_nonzero(batch["segment_ids"]) for batch in loader)
    seconds = time.perf_counter() - began
    yield f"A document of {len(whole) * 90 / 1e6:.0f} MB: {count:,} tokens in {seconds:.0f} s"


CHECKS: dict[str, Callable[[], Iterator[str]]] = {
    check.__name__: check for check in (resuming, ranks, waiting, padding, shards)
}
if "DATALOADER_CORPUS" in os.environ:
    CHECKS |= {"growth": growth, "document": document, "accuracy": sorted_digits.accuracy}


@click.command()
@click.argument("checks", nargs=-1, type=click.Choice(list(CHECKS)))
def main(checks: tuple[str, ...]) -> None:
    """Run the checks given (all by default)."""
    warnings.simplefilter("error")
    logging.getLogger("dataloader").setLevel(logging.ERROR)  # a killed worker would be logged
    for name in checks or CHECKS:
        for line in CHECKS[name]():
            click.echo(line)


if __name__ == "__main__":
    main()
