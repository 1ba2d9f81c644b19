"""Stages that note what goes into them and what comes out, for `dataloader check`."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dataloader.data import fields
from dataloader.data.columns import Lists
from dataloader.data.dataset import Dataset, unwrap, wrap
from dataloader.data.fields import Samples
from dataloader.data.stages import Stage

_PLAIN = str | bytes | bytearray | int | float | complex | None


class Field(NamedTuple):
    name: str
    kind: str
    shape: str
    digest: bytes


class Snapshot(NamedTuple):
    """The samples after a stage. Number 0 is the dataset, and -1 the finished batch."""

    number: int
    stage: str
    fields: list[Field]


# A loader runs a copy of its pipeline, so a list inside the stages would be a copy too.
SNAPSHOTS: list[Snapshot] = []


@dataclass(frozen=True)
class Traced(Stage):
    number: int

    def __call__(self, samples: Samples) -> Samples:
        if self.number == 1:
            SNAPSHOTS.append(Snapshot(0, "", describe(samples)))
        samples = super().__call__(samples)
        SNAPSHOTS.append(Snapshot(self.number, self.name, describe(samples)))
        return samples


def traced(dataset: Dataset) -> Dataset:
    """Stages that run in lanes see windows and not batches, so they are left as they are."""
    pipeline = unwrap(dataset)
    before, after = pipeline.stages[: pipeline.in_lanes], pipeline.stages[pipeline.in_lanes :]
    stages = (Traced(s.verb, s.function, n) for n, s in enumerate(after, start=1))
    return wrap(replace(pipeline, stages=(*before, *stages)))


def describe(samples: Samples) -> list[Field]:
    if not isinstance(samples, list):
        named = fields.map_leaves(_as_seen, samples)
        return [_field(name, column) for name, column in fields.leaves(named)]
    columns: dict[str, list[Any]] = {}
    for sample in samples:
        try:
            named = fields.as_fields(sample)
        except TypeError:  # a later stage may yet make fields of it
            named = {"(sample)": sample}
        for name, value in fields.leaves(named):
            columns.setdefault(name, []).append(value)
    return [_field(name, column) for name, column in columns.items()]


def _as_seen(column: Any) -> Any:
    return dict(column) if type(column) is Lists else column


def _field(name: str, column: Any) -> Field:
    values = column if isinstance(column, list) else [column]
    kinds = dict.fromkeys(str(getattr(v, "dtype", type(v).__name__)) for v in values)
    shapes = {tuple(getattr(value, "shape", ())) for value in values}
    if len(set(map(len, shapes))) > 1:
        sizes = ["..."]
    else:
        sizes = [_span(min(axis), max(axis)) for axis in zip(*shapes, strict=True)]
    if isinstance(column, list):
        sizes.insert(0, str(len(column)))
    digest = hashlib.sha256()
    for part in _contents(column):
        digest.update(part)
    shape = f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"
    return Field(name, " or ".join(kinds), shape, digest.digest())


def _span(least: int, most: int) -> str:
    return str(least) if least == most else f"{least}..{most}"


def _contents(value: Any) -> Iterator[bytes]:
    """Other objects count as equal: they have no bytes of their own until a stage gives some."""
    if isinstance(value, _PLAIN):
        yield repr(value).encode()
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.items() if isinstance(value, Mapping) else value:
            yield from _contents(inner)
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        yield from _contents(array.tolist()) if array.dtype.hasobject else [array.tobytes()]
