"""The stages that run in a lane, a small window at a time. A sample that fails may be dropped."""

import math
import reprlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from dataloader.data import fields
from dataloader.data.context import Key, Scope
from dataloader.data.failure import ASSUMED_LENGTH, Failed, Failure, Notice
from dataloader.data.fields import Samples
from dataloader.data.skippable import skippable
from dataloader.data.stages import Stage, StageFailure, made_of
from dataloader.plan.stream.layout import lane_name
from dataloader.plan.stream.windows import Reporter, Slices, Windows

# Inputs at a time. Few, so that the work comes evenly and little is lost with a worker; enough
# that the cost of a window is small beside a tokenizer's.
WINDOW = 32
PACKED_WINDOW = 256  # where packing is all that is done
FEW = 64
_TOO_FEW = (
    f"the stream is read as parallel sequences, and one has ended with under {FEW} samples for "
    ".pack or .batch_by, so its rows or batches may be far from full. If the whole dataset is "
    "small, add .interleave(lanes=1)"
)
_BRIEF = reprlib.Repr()
_BRIEF.maxdict, _BRIEF.maxstring, _BRIEF.maxother, _BRIEF.maxlevel = 8, 60, 60, 2
Origins = list[int] | None  # the input that each sample came from, as long as that is known


@dataclass(frozen=True)
class Staging:
    """What a `Staged` link runs, and how."""

    stages: Sequence[Stage]
    owned: Sequence[Any]  # the generators to seed
    max_skipped: float | None
    sparse: bool  # samples need not all have the same fields
    place: Callable[[Any], str] | None  # names an input, where the source can
    # Told the inputs, as long as nothing has come of them.
    while_barren: Callable[[int, str], None] | None
    wants_many: bool  # rows or batches follow, which a lane with few samples cannot fill


class Staged(Windows):
    """A mark has how many inputs were taken, which seeds each window, and how many were dropped."""

    def __init__(
        self, inner: Windows, how: Staging, key: Key, lane: int, reporter: Reporter
    ) -> None:
        self._slices, self._how, self._key = Slices(inner), how, key
        self._name, self._reporter = lane_name(lane), reporter
        self._random = bool(how.owned) or any(stage.random for stage in how.stages)
        self._packs = how.stages[0].verb == "pack"
        self._inputs_at_once = PACKED_WINDOW if self._packs else WINDOW
        self._taken = self._dropped = 0
        self._kept, self._last_drop = False, ""

    def mark(self) -> Any:
        return self._slices.mark(), self._taken, self._dropped, self._kept

    def restore(self, mark: Any) -> None:
        inner, self._taken, self._dropped, self._kept = mark
        self._slices.restore(inner)

    def next(self) -> Samples | None:
        inputs = self._slices.take(self._inputs_at_once)
        if inputs is None and self._how.wants_many and 0 < self._taken < FEW:
            self._reporter.notices.append(Notice.of("advice", _TOO_FEW))
        if inputs is None or not (count := fields.count(inputs)):
            return inputs
        self._reporter.watch.lap(self._reporter.reading)
        self._inputs, self._count, dropped = fields.unpack(inputs), count, self._dropped
        had_torch = "torch" in sys.modules
        samples = self._run()
        if not had_torch and "torch" in sys.modules:  # it was imported just now, and not seeded
            self._dropped = dropped
            samples = self._run()
        self._taken += count
        self._kept = self._kept or fields.count(samples) > 0
        if not self._kept and self._how.while_barren:
            self._how.while_barren(self._taken, self._last_drop)
        return samples

    def _run(self) -> Samples:
        # Stages may edit their samples, and other lanes' readers may come back for these.
        samples = self._inputs if self._how.place or self._packs else fields.take(self._inputs)
        origins: Origins = list(range(self._count))
        with Scope((*self._key, self._taken)) as scope:
            if self._random:
                scope.seed(self._how.owned)
            for stage in self._how.stages:
                self._reporter.note(f"{self._window()}, in {stage.name}")
                apply = self._each if stage.per_sample else self._all
                samples, origins = apply(stage, samples, origins)
                self._reporter.watch.lap(stage.name)
                if not self._size(stage, samples):
                    return []
        return samples

    def _size(self, stage: Stage, samples: Samples) -> int:
        try:
            return fields.count(samples)
        except ValueError as error:
            raise Failed(Failure.of(error, stage.name, self._window())) from error

    def _each(self, stage: Stage, samples: Samples, origins: Origins) -> tuple[Samples, Origins]:
        function, verb = stage.function, stage.verb
        uneven = verb in ("filter", "flat_map")
        results: list[Any] = []
        rows: list[int] = []
        for row, sample in enumerate(fields.split(samples)):
            try:
                made = made_of(stage, sample) if uneven else [function(sample)]
            except Exception as error:
                self._drop(stage, error, origins and origins[row])
            else:
                results += made
                rows += [row] * len(made)
        stage.warn_if_predicate(results)
        if verb == "filter" and rows and not isinstance(samples, list):  # columns stay as they are
            return fields.take(samples, np.array(rows)), origins and [origins[row] for row in rows]
        return results, origins and [origins[row] for row in rows]

    def _all(self, stage: Stage, samples: Samples, origins: Origins) -> tuple[Samples, Origins]:
        while True:
            try:
                result = self._call(stage, samples)
            except StageFailure as error:
                failure = error  # handled outside, or it would be in every later traceback
            else:
                return result, origins if stage.keeps_rows else None
            rows = range(count := fields.count(samples))
            good = [
                r for r in rows if not failure.separable or self._passes(stage, samples, r, origins)
            ]
            if len(good) == count:
                assert failure.__cause__
                report = Failure.of(failure.__cause__, stage.name, self._window())
                raise Failed(report) from failure.__cause__
            if not good:
                return [], None
            samples, origins = (
                fields.take(samples, np.array(good)),
                origins and [origins[r] for r in good],
            )

    def _call(self, stage: Stage, samples: Samples) -> Samples:
        if not self._how.sparse:
            return stage(samples)
        # These two have no use for each sample's own fields.
        following = (after.verb for each, after in pairwise(self._how.stages) if each is stage)
        return stage.on_sparse(samples, next(following, "") not in ("pack", "map_batches"))

    def _passes(self, stage: Stage, samples: Samples, row: int, origins: Origins) -> bool:
        """Whether the stage takes this sample by itself. If not, it is dropped."""
        try:
            self._call(stage, fields.take(samples, np.array([row])))
        except StageFailure as failure:
            self._drop(stage, failure.__cause__ or failure, origins and origins[row])
            return False
        return True

    def _drop(self, stage: Stage, error: BaseException, origin: Any) -> None:
        """Raises `Failed` unless `skip_errors` allows it."""
        where, index = f"a sample among {self._window()}", None
        if isinstance(origin, int):
            (record,) = fields.split(fields.view(self._inputs, origin, origin + 1))
            if self._how.place:
                where = self._how.place(record)
                index = int(record["index"]) if isinstance(record, dict) else None
            else:  # its place in a shuffled lane would not help to find it
                where = f"input {self._taken + origin} of {self._name} ({_outline(record)})"
        where = "a sample" if where in str(error) else where
        failure, share = Failure.of(error, stage.name, where, index), self._how.max_skipped
        if share is None or not skippable(error):
            raise Failed(failure) from error
        self._dropped, line = self._dropped + 1, failure.first_line
        if self._dropped > math.ceil(
            share * (inputs := max(ASSUMED_LENGTH, self._taken + self._count))
        ):
            message = (
                f"{self._dropped} samples have failed in {self._name}, more than "
                f"skip_errors(max_share={share:g}) allows of {inputs}. The last: {line}"
            )
            raise Failed(Failure(message, stage=failure.stage)) from error
        self._last_drop = line
        self._reporter.notices.append(Notice.of("sample", line))

    def _window(self) -> str:
        return f"inputs {self._taken} to {self._taken + self._count - 1} of {self._name}"


def _outline(sample: Any) -> str:
    """The start of a sample, on one line."""
    with np.printoptions(threshold=6, legacy="1.21"):
        return " ".join(_BRIEF.repr(sample).split())
