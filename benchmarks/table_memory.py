"""`python -m benchmarks.table_memory`: peak memory over a table, and over one ten times as long."""

import click

import dataloader as dl

from .consumer import touch
from .isolation import isolated
from .machine import memory_mb
from .table import OnDisk, written


def peak_mb(rows: int, workers: int, delivered: int) -> float:
    """The trainer and the whole service, while that many rows are delivered."""
    work, peak = OnDisk(written(rows)), 0.0
    dataset = dl.datasets.Hive(work.root)
    with dl.Loader(dataset, work.batch_size, shuffle=True, workers=workers) as loader:
        for _ in range(delivered // rows):
            for batch in loader:
                touch(list(batch.values()))
                if batch.step % 100 == 50:
                    peak = max(peak, memory_mb())
    return max(peak, memory_mb())


@click.command(context_settings={"show_default": True})
@click.option("--rows", default=1_000_000, type=click.IntRange(250_000), help="The smaller table.")
@click.option("--workers", default=2, type=click.IntRange(1))
def main(rows: int, workers: int) -> None:
    """Read the same number of rows from each table, shuffled, and print the peak of summed PSS."""
    for size in (rows, 10 * rows):
        on_disk = sum(path.stat().st_size for path in written(size).glob("*.parquet")) / 1e6
        peak = isolated(peak_mb, size, workers, 10 * rows)
        click.echo(f"{size:>13,} rows, {on_disk:>7,.0f} MB on disk: {peak:,.0f} MB of memory")


if __name__ == "__main__":
    from . import table_memory  # `isolated` needs the module under its real name

    table_memory.main()
