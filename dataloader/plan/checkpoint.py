"""A position as JSON-safe data, with what is needed to refuse it for another pipeline."""

import base64
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgspec

from dataloader.data.weights import WeightSteps, check_agreement
from dataloader.errors import ConfigError, warn
from dataloader.plan.orders import Mark
from dataloader.plan.shares import Count, Position
from dataloader.plan.spec import Spec
from dataloader.plan.stream.layout import samples_in_lane

VERSION = 2  # version 1 is the same, with none of the keys after `skipped`


class State(msgspec.Struct, omit_defaults=True):
    version: int
    epoch: Count
    samples: Count
    pipeline: dict[str, Any]
    skipped: Count = 0
    file_order: str = ""
    weights: WeightSteps = []
    late_sources: dict[str, str] = {}
    marks: str = ""  # Base64 of zlib of msgpack: the lanes' stamp, and a list of marks


class Restored(NamedTuple):
    position: Position
    skipped: int
    layout: int
    marks: list[Mark]


def save(
    spec: Spec, position: Position, skipped: int, layout: int, marks: Iterable[Mark]
) -> dict[str, Any]:
    _refuse_live(spec)
    state: dict[str, Any] = {
        "version": VERSION,
        "epoch": position.epoch,
        "samples": position.samples,
    }
    state |= {
        "pipeline": dict(spec.first_identity or {} if layout else spec.identity),
        "skipped": skipped,
    }
    if spec.file_order:
        state["file_order"] = spec.file_order
    if spec.weights:
        state["weights"] = [[start, dict(weights)] for start, weights in spec.weights.steps]
        if spec.weights.late_sources:
            state["late_sources"] = dict(spec.weights.late_sources)
    useful = (mark for mark in marks if spec.endless or mark.epoch >= position.epoch)
    if kept := sorted(useful, key=lambda mark: mark.key):
        data = msgspec.msgpack.encode((spec.layouts[layout].stamp, kept))
        state["marks"] = base64.b64encode(zlib.compress(data)).decode()
    return state


def restore(spec: Spec, saved: Any, strict: bool) -> Restored:
    """`saved` is one state, or a list of several ranks' states at one step."""
    _refuse_live(spec)
    state, *others = map(_parse, saved if isinstance(saved, list | tuple) and saved else [saved])
    for other in others:
        if (other.epoch, other.samples, other.pipeline) != (
            state.epoch,
            state.samples,
            state.pipeline,
        ):
            raise ConfigError(
                "these states are not from one step of one job: they are at sample "
                f"{state.samples} of epoch {state.epoch}, "
                f"and {other.samples} of epoch {other.epoch}"
            )
    # A state from before there was a choice of layouts does not say how its stream was read.
    layout = int(spec.first_identity is not None and "reading" not in state.pipeline)
    then, now = state.pipeline, spec.first_identity or {} if layout else spec.identity
    changed = [key for key in {**now, **then} if then.get(key) != now.get(key)]
    found = [_marks(spec, layout, each) for each in (state, *others)]
    marks = sorted((mark for each in found for mark in each or ()), key=lambda m: (m.have, m.until))
    why = (
        "its record of where reading stood is damaged, or a function that decides which samples "
        "there are has changed"
    )
    usable = None not in found
    try:
        if state.version == 1 and spec.corrections:
            raise ConfigError(
                "this state is from a release that read other samples from these files: "
                + "; ".join(spec.corrections)
            )
        _check_weights(spec, state, marks)
        if changed:
            # How a source is read follows from much else, and would only bury the cause.
            changed = [key for key in changed if not key.endswith("reading")] or changed
            listing = "; ".join(f"{k} was {then.get(k)!r} and is {now.get(k)!r}" for k in changed)
            raise ConfigError(f"this state is from another pipeline: {listing}")
        if state.version > 1 and state.file_order != spec.file_order:
            raise ConfigError(
                "the files are listed in another order than when this state was saved, so samples "
                "would be repeated and lost. Give the list as it was; glob.glob() and os.listdir() "
                "keep no order, unless they are sorted(). If files were only renamed or moved, and "
                "so sort otherwise, the position is still right"
            )
        _check_late_sources(spec, state, marks)
    except ConfigError as error:
        if strict:
            raise ConfigError(
                f"{error}. Pass strict=False to resume at its position anyway"
            ) from None
        marks, usable, why = [], not (state.marks and spec.endless), "it is from another pipeline"
    if not usable:
        warn(f"to resume from this state, the stream is read again: {why}")
    samples = state.samples
    if spec.lanes and not spec.repeat and changed:
        samples -= samples % spec.batch_size  # a stream can only be entered between batches
    epoch = 0 if spec.endless and spec.size is None else state.epoch
    return Restored(
        Position(epoch, samples), max(each.skipped for each in (state, *others)), layout, marks
    )


def _parse(saved: Any) -> State:
    version = saved.get("version") if isinstance(saved, Mapping) else None
    if isinstance(version, int) and not 1 <= version <= VERSION:
        raise ConfigError(
            f"this state has format version {version}, and this release reads versions 1 to "
            f"{VERSION}; upgrade dataloader"
        )
    try:
        state = msgspec.convert(saved, State)
    except msgspec.ValidationError as error:
        raise ConfigError(f"this is not what a loader's state_dict() returned: {error}") from None
    if state.epoch + state.samples > 2**63:
        raise ConfigError(
            f"this state is damaged: no job comes to sample {state.samples} of epoch {state.epoch}"
        )
    return state


def _marks(spec: Spec, layout: int, state: State) -> list[Mark] | None:
    """None if they cannot be used."""
    if not state.marks or not spec.layouts:
        return []
    try:
        data = zlib.decompress(base64.b64decode(state.marks))
        stamp, marks = msgspec.msgpack.decode(data, type=tuple[str, list[Mark]])
    except (ValueError, zlib.error, msgspec.DecodeError):
        return None
    return marks if stamp == spec.layouts[layout].stamp else None


def _check_weights(spec: Spec, state: State, marks: list[Mark]) -> None:
    if not (spec.weights and state.weights) or state.weights == spec.weights.steps:
        return
    if spec.weights.told_by == "marks":
        position = Position(state.epoch, state.samples)
        if stale_lanes(
            spec, position, {mark.lane: mark for mark in marks}, range(spec.layouts[0].count)
        ):
            raise ConfigError(
                "the mix's weights have changed, and this state does not say how far all the ranks "
                "had drawn. Load a list of all the ranks' states, with the transforms as they were"
            )
    check_agreement(state.weights, spec.weights.steps, _drawn_up_to(spec, state, marks))


def _check_late_sources(spec: Spec, state: State, marks: list[Mark]) -> None:
    """A source of a mix may be changed on a resume, until the job has begun to draw from it."""
    for name, now in spec.weights.late_sources.items() if spec.weights else ():
        if (then := state.late_sources.get(name, now)) == now:
            continue
        reached = _drawn_up_to(spec, state, marks)
        if any(weights.get(name) for start, weights in state.weights if start < reached):
            raise ConfigError(
                f"the mix has already drawn from {name!r}, whose samples or order of files have "
                f"changed since, so some would be repeated and lost: it was {then!r} and is {now!r}"
            )


def _drawn_up_to(spec: Spec, state: State, marks: list[Mark]) -> int:
    """A position in a mix, from which on the state's job had drawn nothing."""
    assert spec.weights
    size = spec.weights.size
    if spec.weights.told_by == "marks":
        reached = max((mark.mixed for mark in marks), default=0)
    elif spec.weights.told_by == "epochs":
        reached = state.epoch * size + (state.samples > 0)
    else:
        reached = state.epoch * (spec.size or 0) + state.samples
    return -(-reached // size) * size


def stale_lanes(
    spec: Spec, position: Position, marks: Mapping[int, Mark], lanes: Iterable[int], slack: int = 0
) -> list[int]:
    """Those that were begun, and have no mark at the position. A finite stream's is not known."""
    count, size = spec.layouts[0].count, spec.batch_size
    before = position.epoch * (spec.size or 0) * spec.endless + position.samples
    offsets = {lane: samples_in_lane(before, lane, count, size) for lane in lanes}
    return [
        lane
        for lane, offset in offsets.items()
        if offset > slack
        and (lane not in marks or (spec.endless and marks[lane].until < offset - slack))
    ]


def _refuse_live(spec: Spec) -> None:
    if spec.live:
        raise ConfigError(
            f"{spec.name} is a live source (repeatable = False): it has no checkpoint"
        )
