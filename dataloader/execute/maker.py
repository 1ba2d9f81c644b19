"""Making batches from an order: read the samples, transform them, and stack them in the arena.

`PipelineMaker._run` does that for some rows. `_write_batch` calls it for one batch, and again
without any bad samples. `_write_run` calls it once for several batches, where that gives the same
bytes.
"""

import math
import sys
import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import numpy as np

from dataloader.data import fields, joining, stages
from dataloader.data.adapters import origin
from dataloader.data.batch import Fields, Indices
from dataloader.data.context import Borrowed, Key, Scope, is_generator, listener
from dataloader.data.dataset import Indexed, RandomDataset
from dataloader.data.failure import Failed, Failure, Notice, NoticeKind
from dataloader.data.pipeline import Pipeline
from dataloader.data.stages import StageFailure, is_rowwise, not_rowwise
from dataloader.data.streams import Rearranged
from dataloader.data.timing import Stopwatch
from dataloader.execute.bad_samples import BadSamples
from dataloader.execute.cache import Cache
from dataloader.execute.frozen import FrozenPipeline
from dataloader.execute.generators import borrowed_by
from dataloader.execute.interface import Maker
from dataloader.execute.lanes import chains_of
from dataloader.execute.rows import IndexRows, LaneRows, Rows, index_reader
from dataloader.execute.torchvision import V2, watching_v2
from dataloader.plan.orders import Cut, Mark, Order, Scan, Scanned
from dataloader.plan.signature import code_digest
from dataloader.plan.stream.chains import UNFOLD
from dataloader.plan.stream.reader import Readers
from dataloader.plan.stream.windows import Reporter
from dataloader.transport import codec
from dataloader.transport.codec import Arena
from dataloader.transport.messages import MAX_BYTES

WATCHED = 4  # of a worker's first batches, in which torchvision's transforms are looked at
WRAP_FIRST = (
    "To give these verbs to another library's dataset, wrap it: "
    "dl.datasets.wrap(dataset).collate(f)"
)


class PipelineMaker(Maker):
    """A worker's copy of a pipeline."""

    def __init__(self, frozen: FrozenPipeline) -> None:
        super().__init__(spec := frozen.spec)
        self._frozen = frozen  # its file stays open for as long as this lives
        self._spool = frozen.spool()
        # The reference is weak because an object store's event loop keeps a copy of the context,
        # with the listener in it, and would so keep the whole pipeline alive.
        self._listener = partial(PipelineMaker._hear, weakref.proxy(self))
        verbs: Pipeline
        verbs, owned = frozen.load("verbs")
        # A stream is loaded again for each shard. Loading it here does its imports before the fork.
        loaded = [frozen.load(f"source {number}") for number in range(len(verbs.leaves()))]
        pipeline = verbs.with_sources(partial(next, (dataset for dataset, _ in loaded)))
        self.code, self._stages, self._owned = code_digest(pipeline), verbs.stages, list(owned)
        functions = [stage.function for each in verbs.walk() for stage in each.stages]
        self.borrowed = borrowed_by(functions, owned)
        self._owned += self.borrowed
        for at, (dataset, owns) in enumerate(loaded):
            borrowed = borrowed_by([origin(dataset)], owns)
            loaded[at] = dataset, [*owns, *borrowed]
            self.borrowed += borrowed
        self._unopened = [each for each, _ in loaded if isinstance(each, RandomDataset)]
        self._owned += [g for each, owns in loaded if isinstance(each, RandomDataset) for g in owns]
        self._reporter = Reporter(
            lambda text: self.note(text, None), self.reading, self.watch, self.notices
        )
        self._cache, self._readers, self._sparse = None, Readers(spec, ()), False
        if spec.lanes:
            chains = chains_of(frozen, pipeline, self._owned, self._reporter)
            self._readers = Readers(spec, chains)
            self._stages, self._sparse = chains[0].per_batch, chains[0].sparse
        else:
            self._read = index_reader(pipeline.source, frozen.settings.threads)
        self._choose_shortcuts(pipeline)
        self._has_verbs = bool(verbs.stages) or type(pipeline.source) is not Indexed
        self._failing: Order | None = None  # the last order that could not be made in one pass
        self._form: list[Any] | None = None  # the last batch's names and size, if it was all arrays
        self._recounting = [stage.name for stage in self._stages if stage.verb == "map_batches"]
        if verbs.cached is not None:
            before, self._stages = self._stages[: verbs.cached], self._stages[verbs.cached :]
            self._cache = Cache(frozen.store(), stages.fused(before), self._stages, self._owned)
        self._stages, self._watched = stages.fused(self._stages), 0
        # A dataset may return its own samples, and a stage that edits those changes later epochs.
        first = self._stages[0] if self._stages and not spec.lanes else None
        self._copies_samples = first is not None and (first.per_sample or first.verb == "collate")

    def _choose_shortcuts(self, pipeline: Pipeline) -> None:
        """Work out what can be spared: seeding, a pass for each batch, and copies."""
        spec, stages, source = self.spec, self._stages, pipeline.source
        source = source.inner if isinstance(source, Rearranged) else source
        self._random = any(stage.random for stage in stages)
        self._random |= not spec.lanes and not (source.thread_safe or is_rowwise(source))
        # What a lane's stages have made is looked at run by run, to see whether it is all alike.
        self._recounted = recounted = pipeline.recounted
        self._rowwise = recounted or is_rowwise(source)
        self._rowwise &= all(is_rowwise(stage.function) for stage in stages)
        may_fail = not recounted or any(stage is not UNFOLD for stage in stages)
        skips = may_fail and spec.max_skipped is not None
        self._one_pass = self._rowwise and not (skips or spec.live or spec.grouped)
        # A stage or the trainer might change a reader's own samples. Unfolded rows are new.
        exposed = bool(stages) or not self._rowwise or recounted
        self._copies_lanes = exposed and not any(stage is UNFOLD for stage in stages)

    def start(self) -> None:
        if self._spool:
            self._spool.join()

    def stop(self) -> None:
        if self._spool:
            self._spool.leave()

    def begin_task(self, marks: Iterable[Mark] = (), jobs: int = 1) -> Stopwatch:
        self._readers.begin(marks, jobs)
        self._reporter.watch = super().begin_task()
        listener.set(self._listener)
        return self.watch

    def _hear(self, kind: NoticeKind, text: str) -> None:
        if kind == "speed":
            self.slowed_by = text
        elif (notice := Notice.of(kind, text)) not in self.notices:
            self.notices.append(notice)

    @property
    def lane_seconds(self) -> float:
        return self._readers.seconds

    def at_once(self, order: Order, at: int) -> int:
        """All that are left, if possible: a cheap pass costs about the same whatever its rows."""
        one_pass = (
            self._one_pass and not (self._unopened or self._owned) and order is not self._failing
        )
        return order.span.count - at if one_pass and len(order.pieces) < 2 else 1

    def write(self, order: Order, at: int, count: int, arena: Arena, careful: bool = False) -> int:
        if self._watched < WATCHED and V2 in sys.modules:
            self._watched += 1
            with watching_v2():
                return self._write(order, at, count, arena, careful)
        return self._write(order, at, count, arena, careful)

    def _write(self, order: Order, at: int, count: int, arena: Arena, careful: bool) -> int:
        if self._unopened:
            self._open()
        if count > 1:
            wanted = arena.wanted
            with suppress(Failed, StageFailure):  # alone, each batch gets its own error
                if self._write_run(order, at, count, arena):
                    return self._mark(order, at, count)
            arena.abandon(wanted)
            self._failing = order
        source = self._rows(order, at, 1, cut := order.cut_at(at))
        if self.spec.grouped:  # to the plan, the whole batch was one sample
            cut = Cut(cut.epoch, cut.start, cut.count * source.count, cut.pad * source.count)
        self._write_batch(source, cut, arena, careful)
        return self._mark(order, at, 1)

    def _mark(self, order: Order, at: int, count: int) -> int:
        """Note where the lanes go on after these batches, and return their count."""
        if order.pieces and self.spec.layouts[order.span.share.layout].marked:
            numbers = order.span.numbers[at : at + count]
            for piece in order.pieces_at(at):
                found = self._readers.marks(piece, count, order.lane_stride)
                self.marks += ((numbers[later], mark) for later, mark in found)
        return count

    def prefetch(self, scans: Iterable[Scan], jobs: int = 1) -> None:
        listener.set(self._listener)
        self._readers.prefetch(scans, jobs)
        self.note("", None)

    def scan(self, scan: Scan, until: float = math.inf) -> Scanned:
        """Read a piece of a lane. If the scan is to `carry` its samples, return those as bytes.

        Where they are too large or not plain data, the worker that needs them reads them again.
        """
        try:
            self._open()
            if not scan.carry:
                return self._readers.scan(scan.piece, until)
            parts = self._readers.read(scan.piece)
        except Failed as failed:
            return Scanned(0, False, failure=failed.failure)
        try:
            data = codec.to_bytes(fields.unpack(joining.join(parts), lists=False))
        except (TypeError, ValueError):
            return Scanned(0, False)
        # All the pieces of one batch must fit in one message.
        share = (scan.piece.stop - scan.piece.start) / self.spec.batch_size
        return Scanned(0, False, data if len(data) <= share * MAX_BYTES / 2 else None)

    def _rows(self, order: Order, at: int, count: int, cut: Cut) -> Rows:
        if not self.spec.lanes:
            each = len(order.indices) // order.span.count
            indices = np.frombuffer(order.indices, np.int64, count * each // 8, at * each)
            return IndexRows(
                self.spec, self._read, cut, indices[indices >= 0] if self.spec.grouped else indices
            )
        pieces = order.pieces_at(at)
        if count > 1 and order.lane_stride == cut.count:  # the run is one stretch of its lane
            (first,) = pieces
            pieces = (msgspec.structs.replace(first, stop=first.start + count * cut.count),)
        else:
            pieces += tuple(order.pieces_at(later)[0] for later in range(at + 1, at + count))
        carried = [None if data is None else codec.from_bytes(data) for data in order.carried]
        rows = LaneRows(
            self._readers, cut, pieces, carried, self._copies_lanes, self.spec.grouped, self._sparse
        )
        self.note("", None)
        return rows

    def _write_run(self, order: Order, at: int, count: int, arena: Arena) -> bool:
        """Several batches in one pass. False if the result cannot be cut into them."""
        cut = order.cut_at(at)
        source, rows = self._rows(order, at, count, cut), np.arange(count * cut.count)
        if self._recounted and not source.alike:
            self._one_pass = False
            return False
        columns = self._run(source, rows, Scope(self._key(cut), arena.allocate))
        self._one_pass = fields.has_rows(columns, len(rows))
        if self._one_pass:
            _send(arena, [columns, source.indices(rows), cut.count, 0, []], count)
        return self._one_pass

    def _write_batch(self, source: Rows, cut: Cut, arena: Arena, careful: bool) -> None:
        """One batch. Repeats of its good rows stand for padding and for skipped samples.

        With 4 samples and a pad of 1, the rows are 0 1 2 3 0. If row 1 fails and may be skipped,
        the batch is made again from the rows 0 2 3 0 2, and its pad is 2.
        """
        key, good, size = self._key(cut), np.arange(max(cut.count, 1)), cut.count + cut.pad
        if careful:
            self._search(source, key).rehearse(good, self.note)
        skipped: list[str] = []
        while True:
            rows = good if len(good) == size else np.resize(good, size)
            had_torch, failure = "torch" in sys.modules, None
            try:
                columns = self._run(source, rows, Scope(key, arena.allocate))
            except StageFailure as error:
                failure = error  # handled outside, or it would be in every later traceback
            if not had_torch and "torch" in sys.modules:
                continue  # it was imported just now, so it was neither seeded nor watched
            if failure is None:
                if self._recounting:
                    self._check_rows(columns, size)
                facts = [size, cut.pad + len(skipped), skipped]
                return self._send_batch(arena, columns, source.indices(rows), facts)
            bad = self._search(source, key).behind(failure, rows)
            skipped += [text for row, text in bad.items() if row < cut.count]
            good = good[~np.isin(good, list(bad))]
            if not len(good):
                good = BadSamples.stand_in(max(*bad, cut.count - 1) + 1, size, bad)

    def _search(self, source: Rows, key: Key) -> BadSamples:
        return BadSamples(self._run, source, key, may_skip=self.spec.max_skipped is not None)

    def _check_rows(self, columns: Fields, size: int) -> None:
        if fields.common_length(columns) not in (None, size):
            text = (
                f"map_batches({', '.join(self._recounting)}) changes the number of rows, but a "
                "batch's .size and .pad count the samples that went in, so its repeats cannot be "
                "told apart. To drop or add samples, use .filter or .flat_map"
            )
            self.notices.append(Notice.of("warning", text))
            self._recounting = []

    def _send_batch(
        self, arena: Arena, columns: Fields, index: Indices | None, facts: list[Any]
    ) -> None:
        """Reuse the last batch's layout if only the arrays' contents differ, as is usual."""
        arrays = [*columns.values()] if index is None else [*columns.values(), index]
        form = [*columns, *facts] if set(map(type, arrays)) == {np.ndarray} else None
        if form is None or form != self._form or not arena.write_alike(arrays):
            _send(arena, [columns, index, *facts], 1)
        self._form = form

    def _key(self, cut: Cut) -> Key:
        return b"batch", self.spec.seed, cut.epoch, cut.start

    def _open(self) -> None:
        while self._unopened:
            name = f"{type(origin(dataset := self._unopened[0])).__name__}.open"
            self.note(name, None)
            try:
                with Scope((b"open", self.spec.seed)) as scope:
                    # What `open` draws from a module's generator is the same for every seed.
                    scope.seed([each for each in self._owned if type(each) is not Borrowed])
                    dataset.open()
            except Exception as error:
                raise Failed(Failure.of(error, name, "a new worker")) from error
            attributes = getattr(origin(dataset), "__dict__", {}).values()
            self._owned += [
                new for new in attributes if is_generator(new) and new not in self._owned
            ]
            self._unopened.pop(0)
            self.note("", None)
            self.watch.lap(name)

    def _run(self, source: Rows, rows: Indices, scope: Scope) -> Fields:
        with scope:
            if self._random or self._owned:
                scope.seed(self._owned)
            if self._cache:
                samples = self._cache.read(source, rows, scope.key, self.watch, self.reading)
            else:
                samples = source.read(rows)
                if self.spec.lanes and self._stages:
                    samples = fields.unpack(samples)
                elif self._copies_samples:
                    samples = fields.unshare(samples)
            self.watch.lap("cache" if self._cache else self.reading)
            if self._stages:
                samples = stages.apply(self._stages, samples, self.watch, self._sparse)
            try:
                columns = fields.stack(fields.with_nulls(samples) if self._sparse else samples)
                fields.refuse_ragged(columns)
            except Exception as error:
                if not self._has_verbs and type(error) in (ValueError, TypeError):
                    error.args = (f"{error}. {WRAP_FIRST}",)
                raise StageFailure("stacking") from error
            if self._rowwise and scope.generator is not None:
                raise StageFailure("rowwise") from not_rowwise()
            self.watch.lap("stacking")
            return columns


def _send(arena: Arena, contents: list[Any], count: int) -> None:
    try:
        arena.write(contents, count)
    except (TypeError, ValueError) as error:
        name = next((name for name, leaf in fields.leaves(contents[0]) if _unsendable(leaf)), "")
        message = f"field {name!r} cannot be sent to the trainer: {error}. Convert it with .map(f)"
        raise Failed(Failure(message, stage="sending")) from error


def _unsendable(value: Any) -> bool:
    try:
        Arena().write(value)
    except (TypeError, ValueError):
        return True
    return False
