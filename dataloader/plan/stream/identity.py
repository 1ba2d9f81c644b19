"""What a stream's checkpoint must match: all that decides which samples a lane gives.

These names and texts are stored in states, so they cannot change.
"""

from collections.abc import Iterator
from typing import Any

from dataloader.data.adapters import fingerprint_of, origin
from dataloader.data.pipeline import Mixture, Pipeline
from dataloader.data.stages import Stage
from dataloader.data.streams import Strata
from dataloader.data.weights import Schedule
from dataloader.plan.stream.layout import Lanes, Reading


def plain_identity(lanes: Lanes) -> dict[str, Any]:
    """For whole shards in each lane, which is the only layout that states of version 1 know."""
    (reading,) = lanes.readings
    window = reading.window if reading.shuffled else 0
    return {"shards": reading.shards, "lanes": lanes.count, "window": window}


def full_identity(pipeline: Pipeline, lanes: Lanes) -> dict[str, Any]:
    """For any other layout. The keys for a mix's source start with its name, as in "web.verbs"."""
    return {"lanes": lanes.count} | _facts(pipeline, iter(lanes.readings), "")


def lane_stages(pipeline: Pipeline, outermost: bool) -> tuple[Stage, ...]:
    """Those that run in the lanes. For the source of a mix, that is all of them."""
    return pipeline.stages[: pipeline.in_lanes] if outermost else pipeline.stages


def schedule_of(pipeline: Pipeline) -> Schedule | None:
    """The weights, if its source is a mix of either kind."""
    schedule = getattr(origin(pipeline.source), "schedule", None)
    return schedule if isinstance(schedule, Schedule) else None


def _facts(pipeline: Pipeline, readings: Iterator[Reading], prefix: str) -> dict[str, Any]:
    verbs = []
    for stage in lane_stages(pipeline, not prefix):
        if (fingerprint := fingerprint_of(stage.function)) or stage.recounts:
            verbs.append(f"{stage.verb if stage.recounts else stage.name}({fingerprint or ''})")
    verbs += ["cycle()"] * (pipeline.cycled and not prefix)
    facts: dict[str, Any] = {f"{prefix}verbs": " ".join(verbs)} if verbs else {}
    if prefix and (schedule := schedule_of(pipeline)):  # only the outermost weights may change
        facts[f"{prefix}weights"] = str(schedule.steps)
    if not isinstance(source := pipeline.source, Mixture):
        return facts | {f"{prefix}reading": _as_text(source, next(readings))}
    facts[f"{prefix}sources"] = ", ".join(source.pipelines)  # their order settles ties
    for name, inner in source.pipelines.items():
        facts |= _facts(inner, readings, f"{prefix}{name}.")
    return facts


def _as_text(source: Any, reading: Reading) -> str:
    facts = {
        "fingerprint": fingerprint_of(source),
        "bytes": isinstance(source, Strata) and source.contents(),
        "remote": reading.strata and reading.remote,  # remote files are cut into other strata
    }
    numbers = ("size", "shuffled", "block", "window", "shards", "groups", "mixed", "nbytes")
    facts |= {name: getattr(reading, name) for name in numbers}
    return " ".join([reading.name, *(f"{name}={value}" for name, value in facts.items() if value)])
