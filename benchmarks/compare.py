"""`python -m benchmarks.compare`: our throughput beside the peers'."""

import json
import platform
import statistics
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import click
from rich import box
from rich.console import Console
from rich.table import Table

from .contenders import CONTENDERS, OURS, Contender
from .isolation import MeasurementError, isolated
from .machine import cores
from .measure import samples_per_second
from .workloads import WORKLOADS

BEFORE = " (baseline)"
NOT_INSTALLED, FAILED = "not installed", "failed"


@dataclass
class Result:
    rates: list[float] = field(default_factory=list)
    problem: str | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.rates)


def race(
    workload: str, contenders: list[Contender], workers: int, rounds: int, seconds: float
) -> dict[str, Result]:
    """Measure the contenders in turn, so that a slow spell of the machine falls on all of them."""
    results = {c.name: Result(problem=None if c.installed else NOT_INSTALLED) for c in contenders}
    for round_ in range(1, rounds + 1):
        for contender in contenders:
            result = results[contender.name]
            if result.problem:
                continue
            args = (workload, contender.name.removesuffix(BEFORE), workers, seconds)
            try:
                rate = isolated(samples_per_second, *args, env=contender.env, timeout=seconds + 300)
            except MeasurementError as error:
                result.problem, outcome = FAILED, str(error)
            else:
                result.rates.append(rate)
                outcome = f"{rate:,.0f}"
            click.echo(f"{workload} {round_}/{rounds} {contender.name}: {outcome}", err=True)
    return results


def tabulate(workload: str, results: dict[str, Result]) -> Table:
    table = Table("", title=f"{workload}: {WORKLOADS[workload].__doc__}", box=box.MARKDOWN)
    for heading in ("samples/s", "range", "our ratio"):
        table.add_column(heading, justify="right", no_wrap=True)
    ours = results.get(OURS)
    for name, result in results.items():
        if result.problem:
            table.add_row(name, result.problem)
            continue
        spread = f"{min(result.rates):,.0f}-{max(result.rates):,.0f}"
        ratio = f"{ours.median / result.median:.2f}x" if ours and not ours.problem else ""
        table.add_row(name, f"{result.median:,.0f}", spread, ratio)
    return table


@click.command(context_settings={"show_default": True})
@click.argument("workloads", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--workers", default=2, type=click.IntRange(1), help="Workers or threads for each.")
@click.option("--rounds", default=3, type=click.IntRange(1), help="Measurements of each.")
@click.option("--seconds", default=2.0, type=click.FloatRange(0.01), help="Length of each.")
@click.option("--only", multiple=True, metavar="SUBSTRING", help="Select by name; repeatable.")
@click.option(
    "--baseline",
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    help="Another checkout of this project, to measure beside this one.",
)
@click.option("--json", "path", type=click.Path(dir_okay=False), help="Save every measurement.")
def main(
    workloads: tuple[str, ...],
    workers: int,
    rounds: int,
    seconds: float,
    only: tuple[str, ...],
    baseline: str | None,
    path: str | None,
) -> None:
    """Run every contender on the workloads given (all by default), and print the medians."""
    entered = {
        workload: [c for c in CONTENDERS[workload].values() if _selected(c.name, only)]
        for workload in workloads or WORKLOADS
    }
    if not any(entered.values()):
        raise click.BadParameter("no contender has that in its name", param_hint="--only")

    console = Console(highlight=False, width=100)
    console.print(f"{workers} workers on {cores()} cores; medians of {rounds} x {seconds:g} s")
    results = {}
    for workload, contenders in entered.items():
        ours = [c for c in contenders if baseline and c.module == "dataloader"]
        contenders += [replace(c, name=c.name + BEFORE, baseline=baseline) for c in ours]
        contenders.sort(
            key=lambda c: (not c.name.startswith(OURS), c.name if c.module == "dataloader" else "")
        )
        results[workload] = race(workload, contenders, workers, rounds, seconds)
        console.print(tabulate(workload, results[workload]))

    if path:
        machine = {"platform": platform.platform(), "cores": cores()}
        report = {**machine, "workers": workers, "seconds": seconds, "results": results}
        Path(path).write_text(json.dumps(report, indent=2, default=asdict) + "\n")
    failed = (name for t in results.values() for name, r in t.items() if r.problem == FAILED)
    if any(not name.endswith(BEFORE) for name in failed):  # an older checkout may lack a feature
        raise SystemExit(1)


def _selected(name: str, only: tuple[str, ...]) -> bool:
    return not only or any(part.lower() in name.lower() for part in only)


if __name__ == "__main__":
    main()
