"""A position as JSON-safe data, with what is needed to refuse it for another pipeline."""

from collections.abc import Mapping
from typing import Any

import msgspec

from dataloader.errors import ConfigError
from dataloader.plan.shares import Count, Position
from dataloader.plan.spec import Spec

VERSION = 1


class State(msgspec.Struct):
    version: int
    epoch: Count
    samples: Count
    pipeline: dict[str, Any]
    skipped: Count = 0


def save(spec: Spec, position: Position, skipped: int) -> dict[str, Any]:
    _refuse_live(spec)
    return msgspec.structs.asdict(State(VERSION, *position, dict(spec.identity), skipped))


def restore(spec: Spec, saved: Mapping[str, Any], strict: bool) -> tuple[Position, int]:
    _refuse_live(spec)
    version = saved.get("version") if isinstance(saved, Mapping) else None
    if isinstance(version, int) and version != VERSION:
        raise ConfigError(
            f"this state has format version {version}, and this release reads version {VERSION}; "
            "upgrade dataloader"
        )
    try:
        state = msgspec.convert(saved, State)
    except msgspec.ValidationError as error:
        raise ConfigError(f"this is not what a loader's state_dict() returned: {error}") from None
    if state.epoch + state.samples > 2**63:
        raise ConfigError(
            f"this state is damaged: no job comes to sample {state.samples} of epoch {state.epoch}"
        )
    then, now = state.pipeline, spec.identity
    changed = [key for key in {**now, **then} if then.get(key) != now.get(key)]
    if changed and strict:
        listing = "; ".join(
            f"{key} was {then.get(key)!r} and is {now.get(key)!r}" for key in changed
        )
        raise ConfigError(
            f"this state is from another pipeline: {listing}. "
            "Pass strict=False to resume at its position anyway"
        )
    samples = state.samples
    if spec.lanes and not spec.repeat and changed:
        samples -= samples % spec.batch_size  # a stream can only be entered between batches
    return Position(state.epoch, samples), state.skipped


def _refuse_live(spec: Spec) -> None:
    if spec.live:
        raise ConfigError(
            f"{spec.name} is a live source (repeatable = False): it has no checkpoint"
        )
