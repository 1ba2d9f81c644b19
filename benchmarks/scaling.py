"""`python -m benchmarks.scaling`: how we scale with workers, samples and time. Needs Linux."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import click

from . import probes, tuning
from .contenders import OURS
from .isolation import MeasurementError, isolated
from .machine import cores
from .measure import samples_per_second
from .workloads import WORKLOADS


def sleepers() -> Iterator[str]:
    share = isolated(probes.share_of_linear, 32, 0.05, 10)
    yield f"32 workers whose next sleeps 50 ms: {share:.1%} of linear"


def threads() -> Iterator[str]:
    share = isolated(probes.share_of_ideal, 2, 32, 0.02, 5)
    yield f"2 workers of 32 threads, 20 ms a sample: {share:.1%} of ideal"


def imports() -> Iterator[str]:
    lines = "import numpy", "import dataloader", "from dataloader import Loader"
    rounds = [[_milliseconds_to_run(line) for line in lines] for _ in range(40)]
    for line, runs in zip(lines, zip(*rounds, strict=True), strict=True):
        yield f"{line}: {min(runs):.0f} ms at best, median {statistics.median(runs):.0f}"


def startup() -> Iterator[str]:
    # The small size is the control: with no cost per sample, the two lines agree.
    for power in (3, 9):
        runs = [_time_to_first_batch(10**power) for _ in range(5)]
        seconds, memory = map(statistics.median, zip(*runs, strict=True))
        yield f"First batch of 10^{power} shuffled samples: {seconds:.2f} s, {memory:,.0f} MB"


def sharing() -> Iterator[str]:
    for megabytes in (10, 1000):
        extra = isolated(probes.memory_beyond_trainer, megabytes, 8)
        yield f"{megabytes:,} MB of Arrays, 8 workers: {extra:,.0f} MB beyond the trainer's copy"


def growth() -> Iterator[str]:
    readings = ", ".join(f"{mb:.1f}" for mb in isolated(probes.memory_over_time, 100_000, 10))
    yield f"Memory after each 10,000 of 100,000 batches: {readings} MB"


def idle() -> Iterator[str]:
    yield f"An idle service and its client: {isolated(probes.idle_cpu, 5):.1%} of one core"


def workers() -> Iterator[str]:
    counts = sorted({2**power for power in range(cores().bit_length())} | {cores()})
    for workload in WORKLOADS:
        for count in counts:
            rates = [isolated(samples_per_second, workload, OURS, count, 2) for _ in range(3)]
            yield f"{workload}, workers={count}: {statistics.median(rates):,.0f} samples/s"


def auto() -> Iterator[str]:
    n = cores()
    # Whether it computes, a batch's seconds, the trainer's step, and the counts to beat.
    cases = [
        ("CPU-bound", True, 0.01, 0.005 / n, sorted({max(1, n - 1), n, 2 * n})),
        ("Wait-bound", False, 0.04, 0.005, [8, 16, 32]),
    ]
    for name, *pipeline, counts in cases:
        fixed = {c: isolated(tuning.settled_rate, *pipeline, c, 1, 2)[0] for c in counts}
        rate, size = isolated(tuning.settled_rate, *pipeline, "auto", 5, 3)
        best = max(fixed, key=fixed.__getitem__)
        yield (
            f"{name}: auto settles at {size} workers and {rate:,.0f} batches/s, "
            f"{rate / fixed[best]:.1%} of the best of {counts} workers (which is {best})"
        )


def timing() -> Iterator[str]:
    cost, whole = isolated(tuning.timing_cost, 5)
    yield (
        f"Always-on timing on small: {cost * 1e6:.2f} of {whole * 1e6:.1f} µs of CPU a batch, "
        f"{cost / whole:.2%}"
    )


def _milliseconds_to_run(line: str) -> float:
    source = f"import time; t = time.perf_counter(); {line}; print(time.perf_counter() - t)"
    return 1000 * float(subprocess.check_output([sys.executable, "-c", source]))


def _time_to_first_batch(count: int) -> tuple[float, float]:
    # The clock starts out here, so that the interpreter's start and the imports count.
    launched = time.time()
    arrived, memory = isolated(probes.first_batch, count)
    return arrived - launched, memory


CHECKS: dict[str, Callable[[], Iterator[str]]] = {
    check.__name__: check
    for check in (sleepers, threads, imports, startup, sharing, growth, idle, workers, auto, timing)
}


@click.command()
@click.argument("checks", nargs=-1, type=click.Choice(list(CHECKS)))
def main(checks: tuple[str, ...]) -> None:
    """Run the checks given (all by default). Memory is PSS, summed over every process."""
    failed = False
    for name in checks or CHECKS:
        try:
            for line in CHECKS[name]():
                click.echo(line)
        except MeasurementError as error:
            click.echo(f"{name} failed: {error}", err=True)
            failed = True
    raise SystemExit(int(failed))


if __name__ == "__main__":
    main()
