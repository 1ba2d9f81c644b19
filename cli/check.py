"""`dataloader check`: make a few batches in this process, twice, and show each stage's result."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from rich.table import Table

import dataloader as dl
from dataloader.cli import config, grid, tracing
from dataloader.cli.screen import counted, show, table, text
from dataloader.cli.tracing import Snapshot
from dataloader.data.dataset import unwrap, wrap
from dataloader.data.pipeline import Mixture, Pipeline
from dataloader.data.weights import Schedule
from dataloader.plan.spec import Spec
from dataloader.plan.stream.layout import Reading

BATCHES = 3
SHOWN_INDICES = 8


@dataclass
class Trace:
    batch: dl.Batch
    snapshots: list[Snapshot]


def run(file: Path, number: int | None, save: Path | None) -> None:
    with config.load(file) as keywords:
        traces, spec, slowed_by = _trace(keywords, range(BATCHES) if number is None else [number])
        _try_later_sources(keywords, pipeline := unwrap(keywords["dataset"]))
    first = next(iter(traces))
    show(
        text(_title(first, traces[first].batch), "bold"), _table(traces[first].snapshots), more=True
    )
    if save:
        name = grid.save([trace.batch for trace in traces.values()], save)
        show(text(f"Drew the field {name!r} in {save}."))
    for name, reading in zip(
        _names(pipeline), spec.lanes.readings if spec.lanes else (), strict=False
    ):
        if reading.shuffled:
            show(text(_mixing(name or reading.name, reading, spec)))
    if slowed_by:
        show(text(f"Speed: {slowed_by}."))
    if spec.live:
        show(text("This is a live source, so its batches cannot be made again and compared."))
        return
    # Built anew and read backwards, since a worker may start at any batch.
    with config.load(file) as keywords:
        again, *_ = _trace(keywords, reversed(traces))
    for number, trace in traces.items():
        _compare(number, trace, again.get(number))
    show(text(f"Reproducible: {counted(len(traces), 'batch', 'es')} came out the same twice."))


def _trace(keywords: config.Table, numbers: Iterable[int]) -> tuple[dict[int, Trace], Spec, str]:
    """Those of the batches that exist, and what slowed them."""
    traces = {}
    with config.loader(keywords, 0, dataset=tracing.traced(keywords["dataset"])) as loader:
        spec, batches, following = loader._settle(), iter(loader), 0
        pipeline = unwrap(keywords["dataset"])
        in_lanes = [stage.name for stage in pipeline.stages[: pipeline.in_lanes]]
        reading = ", ".join([f"{spec.name}.next", *in_lanes])
        for number in numbers:
            if number != following:
                position = {"epoch": 0, "samples": number * spec.batch_size, "marks": ""}
                loader.load_state_dict(loader.state_dict() | position)
                batches = iter(loader)
            tracing.SNAPSHOTS.clear()
            try:
                batch, following = next(batches, None), number + 1
            except dl.DataError as error:
                raise _failure(number, error, reading) from error
            if batch is None:
                break
            # The last of each, since skipping a sample starts the batch again.
            seen = {snapshot.number: snapshot for snapshot in tracing.SNAPSHOTS}
            whole = Snapshot(-1, "the batch" if seen else reading, tracing.describe(batch))
            traces[number] = Trace(batch, [*_named(seen.values(), reading), whole])
        if not traces:
            count = "fewer" if spec.size is None else len(loader)
            raise dl.ConfigError(
                f"there is no batch {number}: they count from 0, and an epoch has {count}"
            )
        return traces, spec, loader.stats()["slowed_by"]


def _try_later_sources(keywords: config.Table, pipeline: Pipeline) -> None:
    """A source that starts at weight 0 might otherwise first fail days into a run."""
    if not isinstance(mixture := pipeline.source, Mixture):
        return
    names = list(mixture.pipelines)
    for name in mixture.schedule.names:
        if not mixture.schedule.steps[0][1].get(name):
            alone = Schedule(names, {each: int(each == name) for each in names}, None)
            dataset = wrap(replace(pipeline, source=replace(mixture, schedule=alone)))
            try:
                with config.loader(keywords, 0, dataset=dataset) as loader:
                    loader.peek()
            except dl.DataError as error:
                raise dl.ConfigError(f"the source {name!r}: {_summary(error)}") from error


def _names(pipeline: Pipeline, name: str = "") -> list[str]:
    """What a mix calls each of the datasets that are read."""
    if not isinstance(mixture := pipeline.source, Mixture):
        return [name]
    return [each for name, inner in mixture.pipelines.items() for each in _names(inner, name)]


def _summary(error: dl.DataError) -> str:
    return str(error).partition("\n\nIn the worker:")[0]


def _mixing(name: str, reading: Reading, spec: Spec) -> str:
    if not reading.shards:
        return f"Shuffle: {name} is read in a fully random order."
    assert spec.lanes
    mixed = reading.shards_in_a_batch
    if not spec.lanes.recounted:
        mixed = min(mixed, spec.batch_size)
    parts = "equal parts" if reading.strata else "shards"
    whole = f"the {reading.shards} {parts} of {name}"
    return f"Shuffle: a typical batch draws from {mixed} of {whole}."


def _named(snapshots: Iterable[Snapshot], reading: str) -> list[Snapshot]:
    return [snapshot._replace(stage=snapshot.stage or reading) for snapshot in sorted(snapshots)]


def _failure(number: int, error: dl.DataError, reading: str) -> dl.ConfigError:
    """Show how far the batch came, and say what stopped it."""
    snapshots: list[Snapshot] = []
    for snapshot in tracing.SNAPSHOTS:
        if snapshots and snapshot.number <= snapshots[-1].number:
            break  # from here on, samples were tried alone to find the bad one
        snapshots.append(snapshot)
    message = f"batch {number}: {_summary(error)}"
    if isinstance(error.__cause__, Exception):
        message += config.users_line(error.__cause__)
    if snapshots := _named(snapshots, reading):
        show(_table(snapshots), more=True)
        if error.stage != reading:
            message += f"\nThe input of {error.stage} came from {snapshots[-1].stage}, shown above."
    return dl.ConfigError(message)


def _title(number: int, batch: dl.Batch) -> str:
    title = f"Batch {number}: {counted(batch.size, 'sample')}"
    if batch.index is None:
        return title
    shown = ", ".join(map(str, batch.index[:SHOWN_INDICES]))
    return f"{title}, at {shown}{', ...' * (batch.size > SHOWN_INDICES)}"


def _table(snapshots: list[Snapshot]) -> Table:
    rows = [
        ("" if row else snapshot.stage, field.name, field.kind, field.shape)
        for snapshot in snapshots
        for row, field in enumerate(snapshot.fields)
    ]
    return table(["After", "Field", "Type", "Shape"], rows, names=4)


def _compare(number: int, first: Trace, second: Trace | None) -> None:
    again = {snapshot.number: snapshot.fields for snapshot in second.snapshots} if second else {}
    if first.snapshots[-1].fields == again.get(-1):
        return  # the stages may differ all the same, as when a cache spares them some samples
    snapshot = next(
        snapshot for snapshot in first.snapshots if snapshot.fields != again.get(snapshot.number)
    )
    changed = {field.name for field in set(snapshot.fields) ^ set(again.get(snapshot.number, []))}
    raise dl.ConfigError(
        f"the pipeline is not reproducible: when batch {number} was made again, {snapshot.stage} "
        f"gave other values for {sorted(changed)}.\nDraw random numbers from dl.rng(), seed those "
        "that a constructor draws, and keep nothing from one batch for the next. Build whatever "
        "has generators, such as an albumentations pipeline, at import or in a constructor."
    )
