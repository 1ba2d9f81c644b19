"""`python -m benchmarks.paired`: the drop-in and torch's loader, taking turns epoch by epoch.

`benchmarks.compare` gives each loader seconds to itself, in which the machine's speed can change by
more than two loaders differ. Here neighbouring epochs are compared. A second loader of torch's is
compared with the first in the same way, to show what chance alone gives.
"""

import random
import time

import click
import numpy as np

from .workloads import WORKLOADS


@click.command(context_settings={"show_default": True})
@click.argument("workload", default="torch-jpeg")
@click.option("--epochs", default=70, type=click.IntRange(2), help="Of each loader.")
@click.option("--workers", default=2, type=click.IntRange(1))
def main(workload: str, epochs: int, workers: int) -> None:
    """Print each loader's speed on a torch-* WORKLOAD, as a ratio to torch's."""
    from torch.utils import data

    from dataloader.torch import DataLoader

    script = WORKLOADS[workload]()
    kinds = {"torch": data.DataLoader, "torch again": data.DataLoader, "dataloader": DataLoader}
    loaders = {name: script.loader(kind, workers) for name, kind in kinds.items()}
    seconds: dict[str, list[float]] = {name: [] for name in kinds}
    for _ in range(1 + epochs):
        for name in random.sample(list(kinds), len(kinds)):
            began = time.perf_counter()
            for _ in loaders[name]:
                pass
            seconds[name].append(time.perf_counter() - began)
    for name in list(kinds)[1:]:
        logs = np.log(np.divide(seconds["torch"], seconds[name]))[1:]  # the first starts workers
        margin = 1.96 * logs.std(ddof=1) / epochs**0.5
        low, ratio, high = np.exp(logs.mean() + np.array([-margin, 0, margin]))
        click.echo(f"{name}: {ratio:.3f}x, with a 95% interval of {low:.3f} to {high:.3f}")


if __name__ == "__main__":
    main()
