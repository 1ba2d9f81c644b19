"""`python -m benchmarks.coordination`: the coordinator's cost per event, at simulated scale."""

import click

from tests.simulation.simulator import KINDS, Source, Trainer, Weather, World

SCALES = (4, 1), (32, 8), (256, 64), (1000, 256)  # workers and ranks
BATCH_SIZE = 32
WORK = 0.02  # seconds per batch: too slow for runs, so that a task is one batch at every scale


def _source(kind: str) -> Source:
    return Source(kind, [1 << 16] * 16, BATCH_SIZE, lanes=8)


def cost(kind: str, workers: int, ranks: int, batches: int) -> tuple[float, float]:
    """The coordinator's CPU seconds per event, and per batch made."""
    world = World(_source(kind), workers, work=WORK, checked=False)
    for rank in range(ranks):
        world.join(Trainer(1 << 30, rank, ranks))
    world.run(lambda: len(world.made) >= 2 * workers)  # past the hellos
    seconds, events, made = world.seconds, world.events, len(world.made)
    world.run(lambda: len(world.made) >= made + batches)
    seconds = world.seconds - seconds
    return seconds / (world.events - events), seconds / (len(world.made) - made)


def batches_made(kind: str, jobs: int, work: float, step_seconds: float, seed: int = 0) -> int:
    """By 4 workers, for independent jobs that start together and take 300 batches each."""
    world = World(_source(kind), 4, seed, Weather(), work, checked=False)
    for _ in range(jobs):
        world.join(Trainer(300, step_seconds=step_seconds))
    world.run()
    return world.made.total()


@click.command(help=__doc__)
@click.option("--batches", default=4000, show_default=True, help="Measured at each scale.")
def main(batches: int) -> None:
    print("Microseconds per event (and per batch), by workers/ranks")
    print(f"{'':10}" + "".join(f"{f'{workers}/{ranks}':>14}" for workers, ranks in SCALES))
    for kind in KINDS:
        costs = [cost(kind, *scale, batches) for scale in SCALES]
        print(f"{kind:10}" + "".join(f"{a * 1e6:8.0f} ({b * 1e6:3.0f})" for a, b in costs))
    print("Batches made for 4 jobs in step, as a multiple of those for one, limited by")
    print(f"{'':10}{'workers':>10}{'trainers':>10}{'(in runs)':>10}")
    for kind in KINDS:
        ratios = [
            batches_made(kind, 4, work, step) / batches_made(kind, 1, work, step)
            for work, step in ((0.02, 0.001), (0.002, 0.005), (0.0001, 0.005))
        ]
        print(f"{kind:10}" + "".join(f"{ratio:10.2f}" for ratio in ratios))


if __name__ == "__main__":
    main()
