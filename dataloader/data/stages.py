"""Transforms, and how a list of them is applied to a batch's samples."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from dataloader.data import fields
from dataloader.data.authorship import is_ours
from dataloader.data.batch import Fields
from dataloader.data.context import notify
from dataloader.data.fields import Ragged, Samples
from dataloader.data.timing import Stopwatch
from dataloader.errors import ConfigError


class Transform(ABC):
    """A step of a pipeline, for `dataset.map`.

    Attributes:
        level: What `apply` gets and returns: one sample ("samples") or a batch's "fields".
        random: Set it to False if `apply` never draws from the global generators of `random`,
            numpy or torch, to save seeding them. `rng()` works either way.
        rowwise: Set it to True if `apply` draws no random numbers, a row's result does not
            depend on the other rows, and all results have the same types and shapes. Several
            batches are then made in one pass.
    """

    level: Literal["samples", "fields"] = "samples"
    random = True
    rowwise = False
    # What built-in transforms promise or admit:
    _separable = False  # an error is one sample's, even at the level of fields
    _reads_only = False  # it never edits what it is given
    _draws = False  # it always uses `rng()`
    _mixes_rows = False  # a sample's result depends on the others in its batch

    @abstractmethod
    def apply(self, value: Any, /) -> Any: ...

    def __call__(self, value: Any, /) -> Any:
        return self.apply(value)

    def _fused_with(self, following: "Transform") -> "Transform | None":
        """One transform that gives what these two do, in less time.

        Neither may edit its input, because after a failure they are run again, one by one.
        """
        return None

    def _check_after(self, earlier: "Transform") -> None:  # noqa: B027
        """Warn if the two are unlikely to be meant together."""

    def _on_batch(self, columns: Fields) -> Any:
        """What a stage calls. Users may call the transform itself with one sample's fields too."""
        return self(columns)


class TensorTransform(Transform):
    """Rewrites one field and leaves the rest. `apply` gets that field for the whole batch."""

    level: Literal["samples", "fields"] = "fields"
    field = "data"
    _takes_ragged = False

    def __init__(self, field: str = "data") -> None:
        self.field = field

    def __call__(self, value: Any, /) -> Fields:
        columns = fields.as_fields(value)
        if type(column := fields.named(columns, self.field)) is Ragged and not self._takes_ragged:
            raise column.refusal(self.field)
        return fields.replaced(columns, self.field, self.apply(column))


class StageFailure(Exception):
    """User code raised the `__cause__`.

    `row` is the sample's place in the batch, if known. `separable` says that the stage treats
    each sample on its own, so that trying them one at a time finds the bad one.
    """

    def __init__(self, stage: str, *, separable: bool = False, row: int | None = None) -> None:
        super().__init__(stage)
        self.stage, self.separable, self.row = stage, separable, row

    def __str__(self) -> str:
        return f"{self.stage} raised {type(self.__cause__).__name__}: {self.__cause__}"


@dataclass(frozen=True)
class Stage:
    """One verb's function. `verb` decides what it is given."""

    verb: Literal[
        "map", "map_batches", "collate", "filter", "flat_map", "pack", "batch_by", "concat"
    ]
    function: Callable[[Any], Any]

    def __post_init__(self) -> None:
        if isinstance(self.function, type) and issubclass(self.function, Transform):
            raise ConfigError(f".{self.verb}() needs an instance: {self.function.__name__}(...)")
        if not callable(self.function):
            raise ConfigError(f".{self.verb}() needs a function, got {self.function!r}")
        if isinstance(self.function, Transform) and self.function.level not in _LEVELS:
            raise ConfigError(f"{self.name}.level is {self.function.level!r}; use one of {_LEVELS}")

    @property
    def name(self) -> str:
        name: str = getattr(self.function, "__name__", type(self.function).__name__)
        if self.regroups or self.verb == "concat":
            return self.verb
        return f"{self.verb}({name})" if self.recounts else name

    @property
    def recounts(self) -> bool:
        if isinstance(self.function, ByPart):
            return any(stage.recounts for stages in self.function.stages for stage in stages)
        return self.verb in ("filter", "flat_map", "pack", "batch_by")

    @property
    def regroups(self) -> bool:
        """Whether several samples then become one row, or one batch."""
        return self.verb in ("pack", "batch_by")

    @property
    def random(self) -> bool:
        if self.verb == "pack" or is_rowwise(self.function):
            return False
        return not isinstance(self.function, Transform) or self.function.random

    @property
    def per_sample(self) -> bool:
        declared = self.function.level if isinstance(self.function, Transform) else "samples"
        return self.verb in ("map", "filter", "flat_map", "batch_by") and declared == "samples"

    @property
    def stacks(self) -> bool:
        """Whether its function is given fields."""
        return self.verb in ("map", "map_batches") and not self.per_sample

    @property
    def keeps_rows(self) -> bool:
        """Whether each sample is known to stay in its place."""
        return self.per_sample or isinstance(self.function, TensorTransform)

    def declares(self, trait: str) -> bool:
        """Whether the function is a `Transform` with one of the traits listed there."""
        return isinstance(self.function, Transform) and getattr(self.function, trait)

    def warn_if_predicate(self, results: list[Any]) -> None:
        if results and self.verb == "map" and type(results[0]) in (bool, np.bool_):
            notify(
                "warning",
                f"{self.name} returns True or False, and .map() makes that the sample. To keep "
                'those for which it is true, use .filter(), or in a config add verb = "filter"',
            )

    def on_sparse(self, samples: Samples, as_rows: bool) -> Samples:
        """Apply it to samples whose fields may differ, stacked with None for what they lack.

        With `as_rows`, those Nones are taken out again. So a stage that rewrites x turns
        [{x: 1}, {x: 2, y: 3}] into [{x: 10}, {x: 20, y: 3}], and the first sample gets no y.
        """
        filled = fields.with_nulls(samples) if self.stacks else samples
        rows = isinstance(samples, list) and all(isinstance(each, dict) for each in samples)
        if not (as_rows and rows and self.stacks and self.keeps_rows):
            return self(filled)
        try:
            columns = fields.stack(filled)
        except Exception as error:
            raise StageFailure(self.name) from error
        result: Any = self(columns)
        # Its own field may have been edited in place.
        own = "" if self.declares("_reads_only") else getattr(self.function, "field", "")
        new = {
            name: each
            for name, each in result.items()
            if name in (own, own.partition(".")[0]) or not _is_same(each, columns.get(name))
        }
        made = fields.split(new) or [{}] * len(samples)
        return [{**row, **more} for row, more in zip(fields.split(samples), made, strict=True)]

    def __call__(self, samples: Samples) -> Samples:
        done: list[Any] = []
        try:
            if self.per_sample:
                for sample in fields.split(samples):
                    done.append(self.function(sample))
                self.warn_if_predicate(done)
                return done
            if self.verb == "collate":
                return fields.as_columns(self.function(fields.split(samples)))
            if self.verb in ("pack", "concat"):
                return self.function(samples)  # type: ignore[no-any-return]
            columns = fields.stack(samples)
            if not isinstance(self.function, TensorTransform):
                fields.refuse_ragged(columns)
            if isinstance(self.function, Transform):
                return fields.as_columns(self.function._on_batch(columns))
            return fields.as_columns(self.function(columns))
        except Exception as error:
            row = len(done) if self.per_sample else None
            separable = self.per_sample or self.declares("_separable")
            separable |= self.verb in ("pack", "concat")
            raise StageFailure(self.name, separable=separable, row=row) from error


_LEVELS = ("samples", "fields")


@dataclass(frozen=True)
class ByPart:
    """The stages of a concat's streams. It is given pairs of a part's number and a sample."""

    stages: tuple[tuple[Stage, ...], ...]
    sparse: tuple[bool, ...]

    def __call__(self, pairs: list[tuple[int, Any]]) -> list[Any]:
        rows: dict[int, list[int]] = {}
        for row, (part, _) in enumerate(pairs):
            rows.setdefault(part, []).append(row)
        made: list[Any] = [None] * len(pairs)
        for part, own in rows.items():
            results = outcomes(self.stages[part], [pairs[row][1] for row in own], self.sparse[part])
            for row, result in zip(own, results, strict=True):
                made[row] = result
        return [sample for result in made for sample in result]

    def fingerprint(self) -> str:
        """Where the parts are filtered."""
        return str([[stage.verb for stage in each if stage.recounts] for each in self.stages])


def outcomes(stages: Sequence[Stage], samples: Samples, sparse: bool) -> list[list[Any]]:
    """For each sample, those that the stages make of it. A stage's own error is raised as it is."""
    results: list[list[Any]] = [[] for _ in range(fields.count(samples))]
    origins = list(range(len(results)))
    for stage in stages:
        if not origins:
            return results
        if stage.recounts:
            made = [made_of(stage, sample) for sample in fields.split(samples)]
            origins = [origin for origin, each in zip(origins, made, strict=True) for _ in each]
            samples = [sample for each in made for sample in each]
            continue
        try:
            samples = stage.on_sparse(samples, as_rows=True) if sparse else stage(samples)
        except StageFailure as failure:
            error = failure.__cause__ or failure
            raise error from error.__cause__
        if fields.count(samples) != len(origins):
            raise ConfigError(
                f"{stage.name} made {fields.count(samples)} rows of {len(origins)} samples. Put it "
                "after the concat or the .take(), or drop and add samples with .filter or .flat_map"
            )
    for origin, sample in zip(origins, fields.split(samples), strict=True):
        results[origin].append(sample)
    return results


def made_of(stage: Stage, sample: Any) -> list[Any]:
    """What one sample becomes, in a stage that may drop it or make several of it."""
    if stage.verb == "filter":
        return [sample] if stage.function(sample) else []
    return yielded(stage.function([sample] if stage.verb == "concat" else sample))


def yielded(result: Any) -> list[Any]:
    """The samples that a function gave to `flat_map`, copied, since it may reuse a buffer."""
    if isinstance(result, dict | str | bytes):  # their keys or letters are not what was meant
        raise TypeError(f"got one {type(result).__name__}; yield the samples, or return a list")
    return [fields.copied(each) for each in result]


@dataclass(frozen=True)
class _FusedStage(Stage):
    parts: tuple[Stage, ...]

    @property
    def name(self) -> str:
        return " + ".join(part.name for part in self.parts)

    def __call__(self, samples: Samples) -> Samples:
        try:
            return super().__call__(samples)
        except StageFailure as error:
            failure = error  # handled outside, or it would be in the next one's traceback
        for part in self.parts:  # so that the error names the one that fails
            samples = part(samples)
        raise failure


def fused(stages: Sequence[Stage]) -> tuple[Stage, ...]:
    """The same work, with those neighbours joined that can be."""
    result: list[Stage] = []
    for stage in stages:
        last = result[-1] if result else None
        if last and (both := _join(last, stage)):
            parts = last.parts if isinstance(last, _FusedStage) else (last,)
            result[-1] = _FusedStage(stage.verb, both, (*parts, stage))
        else:
            result.append(stage)
    return tuple(result)


def _join(first: Stage, second: Stage) -> Transform | None:
    # Other kinds of stage, such as those that `check` looks into, are kept apart.
    if not (type(second) is Stage and type(first) in (Stage, _FusedStage) and first.stacks):
        return None
    if isinstance(first.function, Transform) and isinstance(second.function, Transform):
        return first.function._fused_with(second.function) if second.stacks else None
    return None


def _is_same(column: Any, before: Any) -> bool:
    if isinstance(column, dict) and isinstance(before, dict):
        return all(_is_same(inner, before.get(name)) for name, inner in column.items())
    return column is before


def is_rowwise(part: Any) -> bool:
    """Whether a dataset or function says so. A user's subclass must say so again."""
    if getattr(part, "rowwise", False) is not True:
        return False
    kind = type(part)
    return is_ours(kind) or "rowwise" in vars(kind) or "rowwise" in getattr(part, "__dict__", ())


def not_rowwise() -> ConfigError:
    return ConfigError(
        "dl.rng() was called by a part of the pipeline that has rowwise = True, which promises "
        "no random numbers. Remove rowwise from that part"
    )


def apply(
    stages: Sequence[Stage], samples: Samples, watch: Stopwatch | None = None, sparse: bool = False
) -> Samples:
    """If `sparse`, samples need not all have the same fields."""
    moved = False  # whether a stage may have reordered or dropped samples
    for at, stage in enumerate(stages, start=1):
        try:
            if sparse and stage.stacks and (filled := fields.with_nulls(samples)) is not samples:
                as_rows = not all(later.stacks for later in stages[at:])
                samples = stage.on_sparse(samples if as_rows else filled, as_rows)
            else:
                samples = stage(samples)
        except StageFailure as failure:
            failure.row = None if moved else failure.row
            raise
        if watch:
            watch.lap(stage.name)
        moved |= not stage.keeps_rows
    return samples
