"""Making one batch from its order: read, transform, stack; and find the sample when that fails."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataloader.data import fields, stages
from dataloader.data.batch import Fields, Indices
from dataloader.data.context import Allocate, Key, Scope, is_generator
from dataloader.data.dataset import Recipe, origin
from dataloader.data.failure import Failed, Failure, skippable
from dataloader.data.fields import Samples
from dataloader.data.stages import StageFailure
from dataloader.data.timing import Stopwatch
from dataloader.execute.cache import Cache
from dataloader.execute.rows import IndexRows, LaneRows, Rows, index_reader
from dataloader.plan.interface import Order
from dataloader.plan.spec import Spec
from dataloader.plan.stream.reader import Readers
from dataloader.plan.stream.shards import Stream

Load = Callable[[str], tuple[Any, Sequence[Any]]]  # a fresh copy of a part, and its generators
NEIGHBOURS = 64  # tried as a stand-in when every sample of a batch is skipped


class Made(NamedTuple):
    fields: Fields
    indices: Indices | None
    size: int
    pad: int
    skipped: list[str]


class Maker:
    """A worker's copy of a pipeline."""

    def __init__(self, spec: Spec, load: Load, threads: int = 1) -> None:
        self.spec = spec
        # Told what is about to be done and to which sample, in case that kills the process.
        self.note: Callable[[str, int | None], None] = lambda text, index: None
        self.watch = Stopwatch()  # its caller puts a new one here for each task
        recipe: Recipe
        recipe, owned = load("recipe")
        self._stages, self._owned = recipe.stages, list(owned)
        self._random = any(stage.random for stage in self._stages)
        self._cache = None
        if recipe.cached is not None:
            before, self._stages = self._stages[: recipe.cached], self._stages[recipe.cached :]
            self._cache = Cache(load("store")[0], before, self._stages, self._owned)
        self._opened = spec.lanes is not None
        # Whether each row of a batch depends on its own sample alone, and on nothing random.
        self.rowwise = False
        # A dataset may return its own samples, and a stage that edits those changes later epochs.
        first = self._stages[0] if self._stages and not spec.lanes else None
        self._lends = first is not None and (first.per_sample or first.verb == "collate")
        if spec.lanes:
            load("source")  # its imports then happen once, before the workers are forked
            sizes = load("order")[0]
            stream = Stream(spec, sizes, lambda: load("source"), lambda t: self.note(t, None))
            self.readers = Readers(stream)
        else:
            self._dataset, owned = load("source")
            self._owned += owned
            self._read = index_reader(self._dataset, threads)
            self._random |= not self._dataset.thread_safe
            parts = [self._dataset, *(stage.function for stage in recipe.stages)]
            self.rowwise = spec.max_skipped is None and all(map(_is_rowwise, parts))

    @property
    def reading(self) -> str:
        """The name of the stage that reads the dataset."""
        return f"{self.spec.name}.next"

    def make(
        self,
        order: Order,
        allocate: Allocate,
        carried: Sequence[Samples | None] = (),
        careful: bool = False,
    ) -> Made:
        """Raises `Failed`. If `careful`, each sample is first noted and tried alone."""
        cut = order.cut
        if not self._opened:
            self._open()
        source: Rows
        if self.spec.lanes:
            source = LaneRows(self.readers, order, carried)
            self.note("", None)
        else:
            source = IndexRows(self.spec, self._read, order)
        key = (b"batch", self.spec.seed, cut.epoch, cut.start)
        good, size = np.arange(max(cut.count, 1)), cut.count + cut.pad
        if careful:
            self._try_alone(source, good, key, noting=True)
            self.note(f"{source.name(good)} together", None)
        skipped: list[str] = []
        while True:
            rows = good if len(good) == size else np.resize(good, size)
            had_torch, failure = "torch" in sys.modules, None
            try:
                made = self._run(source, rows, Scope(key, allocate))
            except StageFailure as error:
                failure = error  # handled outside, or it would be in every later traceback
            if not had_torch and "torch" in sys.modules:
                continue  # it was imported just now, so it was neither seeded nor watched
            if failure is None:
                pad = size - cut.count + len(skipped)
                return Made(made, source.indices(rows), size, pad, skipped)
            bad = self._blame(source, rows, key, failure)
            skipped += [text for row, text in bad.items() if row < cut.count]
            good = good[~np.isin(good, list(bad))]
            if not len(good):
                good = self._stand_in(source, max(*bad, cut.count - 1) + 1, size, bad)

    def _open(self) -> None:
        self.note(f"{self.spec.name}.open", None)
        try:
            with Scope((b"open", self.spec.seed)) as scope:
                scope.seed(self._owned)
                self._dataset.open()
        except Exception as error:
            raise Failed(Failure.of(error, f"{self.spec.name}.open", "a new worker")) from error
        attributes = getattr(origin(self._dataset), "__dict__", {}).values()
        self._owned += [new for new in attributes if is_generator(new) and new not in self._owned]
        self._opened = True
        self.note("", None)
        self.watch.lap(f"{self.spec.name}.open")

    def _run(self, source: Rows, rows: Indices, scope: Scope) -> Fields:
        with scope:
            if self._random or self._owned:
                scope.seed(self._owned)
            if self._cache:
                samples = self._cache.read(source, rows, scope.key, self.watch, self.reading)
            else:
                samples = source.read(rows)
                samples = fields.unshare(samples) if self._lends else samples
            self.watch.lap("cache" if self._cache else self.reading)
            samples = stages.apply(self._stages, samples, self.watch)
            try:
                columns = fields.stack(samples)
                fields.refuse_ragged(columns)
            except Exception as error:
                raise StageFailure("stacking") from error
            self.watch.lap("stacking")
            return columns

    def _try_alone(
        self, source: Rows, rows: Indices, key: Key, noting: bool = False
    ) -> dict[int, StageFailure]:
        """The failures of the rows that fail by themselves."""
        failures = {}
        for row in np.unique(rows).reshape(-1, 1):
            if noting:
                self.note(source.name(row), _index(source, row))
            try:
                self._run(source, row, Scope(key))
            except StageFailure as failure:
                if failure.separable:
                    failures[int(row[0])] = failure
                    if self.spec.max_skipped is None and not noting:
                        break
        return failures

    def _blame(
        self, source: Rows, rows: Indices, key: Key, failure: StageFailure
    ) -> dict[int, str]:
        """The rows to skip, each with the reason. Raises `Failed` if they cannot be skipped."""
        culprits = {}
        if failure.row is not None:
            culprits = {int(rows[failure.row]): failure}
        elif failure.separable:
            culprits = self._try_alone(source, rows, key)
        if not culprits:
            raise Failed(_report(failure, source, rows)) from failure.__cause__
        reports = {row: _report(why, source, np.array([row])) for row, why in culprits.items()}
        for row, why in culprits.items():
            if self.spec.max_skipped is None or not skippable(why.__cause__):
                raise Failed(reports[row]) from why.__cause__
        return {row: report.message.partition("\n")[0] for row, report in reports.items()}

    def _stand_in(self, source: Rows, row: int, size: int, bad: dict[int, str]) -> Indices:
        if row >= size + NEIGHBOURS:
            last = next(iter(bad.values()))
            raise Failed(Failure(f"a whole batch and {NEIGHBOURS} more samples failed; {last}"))
        return np.array([row])


def _is_rowwise(part: Any) -> bool:
    """Only built-in classes say so, and a subclass may do anything."""
    return "_rowwise" in vars(type(part)) and bool(part._rowwise)


def _report(failure: StageFailure, source: Rows, rows: Indices) -> Failure:
    assert failure.__cause__
    return Failure.of(failure.__cause__, failure.stage, source.name(rows), _index(source, rows))


def _index(source: Rows, rows: Indices) -> int | None:
    indices = source.indices(rows) if len(rows) == 1 else None
    return None if indices is None else int(indices[0])
