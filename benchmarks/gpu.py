"""`python -m benchmarks.gpu`: the large workload onto a GPU, against torch and the link itself."""

import time
from collections.abc import Iterator
from itertools import repeat

import click
import torch

import dataloader as dl

from .consumer import epochs
from .machine import cores
from .workloads import large


def measure(batches: Iterator[torch.Tensor], seconds: float) -> tuple[float, float]:
    """GB/s, and the trainer's CPU in ms per batch. The first half warms up."""
    for _ in range(2):
        count, nbytes, start, cpu = 0, 0, time.perf_counter(), time.process_time()
        while time.perf_counter() - start < seconds:
            count, nbytes = count + 1, nbytes + next(batches).nbytes
        torch.cuda.synchronize()
    return nbytes / (time.perf_counter() - start) / 1e9, (time.process_time() - cpu) / count * 1e3


@click.command()
@click.option("--workers", default=max(1, cores() - 2))
@click.option("--seconds", default=3.0)
def main(workers: int, seconds: float) -> None:
    work = large()
    with dl.Loader(
        dl.datasets.Arrays(data=work.data, label=work.label),
        work.batch_size,
        shuffle=True,
        workers=workers,
        device="cuda",
    ) as ours:
        rate, cpu = measure((batch["data"] for batch in epochs(ours)), seconds)
    tensors = torch.utils.data.TensorDataset(*map(torch.from_numpy, (work.data, work.label)))
    theirs = torch.utils.data.DataLoader(
        tensors,
        work.batch_size,
        True,
        num_workers=workers,
        pin_memory=True,
        persistent_workers=True,
    )
    pinned = torch.from_numpy(work.data[: work.batch_size]).pin_memory()
    click.echo(f"dataloader: {rate:.1f} GB/s, {cpu:.2f} ms of the trainer's CPU per batch")
    for name, source in ("the link", repeat(pinned)), ("torch", (x for x, _ in epochs(theirs))):
        other, _ = measure((batch.cuda(non_blocking=True) for batch in source), seconds)
        click.echo(f"{name}: {other:.1f} GB/s; our ratio {rate / other:.2f}x")


if __name__ == "__main__":
    main()
