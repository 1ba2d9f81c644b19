"""The samples of one batch or run, by their row in it, for both access policies."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from dataloader.data import fields, joining
from dataloader.data.batch import Indices
from dataloader.data.context import set_row_epochs
from dataloader.data.failure import Failed, Failure
from dataloader.data.fields import Samples
from dataloader.data.stages import StageFailure
from dataloader.errors import ConfigError
from dataloader.plan.orders import Cut, Piece
from dataloader.plan.spec import Spec
from dataloader.plan.stream.reader import Readers


class Rows(Protocol):
    """Rows past the end are neighbouring samples, to stand in when all are skipped."""

    count: int
    alike: bool  # they are stacked in the same way, however many are read at once

    def read(self, rows: Indices) -> Samples: ...
    def indices(self, rows: Indices) -> Indices | None: ...
    def name(self, rows: Indices) -> str: ...


def index_reader(dataset: Any, threads: int) -> Callable[[Indices], Samples]:
    """`dataset.next`, checked, and shared among threads if the dataset allows it."""

    def read(indices: Indices) -> Samples:
        samples = fields.as_samples(dataset.next(indices))
        if (count := fields.count(samples)) != len(indices):
            raise ConfigError(f"next() returned {count} samples for {len(indices)} indices")
        return samples

    if threads == 1 or not dataset.thread_safe:
        return read
    executor = ThreadPoolExecutor(threads)  # it starts none before its first use, in a worker

    def read_in_parts(indices: Indices) -> Samples:
        parts = np.array_split(indices, min(threads, len(indices)))
        return joining.join(list(executor.map(read, parts)))

    return read_in_parts


class IndexRows:
    def __init__(
        self, spec: Spec, read: Callable[[Indices], Samples], cut: Cut, indices: Indices
    ) -> None:
        self._spec, self._read, self._cut, self._indices = spec, read, cut, indices
        self.count, self.alike = len(indices), True

    def indices(self, rows: Indices) -> Indices:
        if (beyond := rows.item(0) - len(self._indices)) >= 0:
            first = self._indices[-1] + 1 + beyond
            return np.full(len(rows), first % self._spec.identity["size"])
        return self._indices.take(rows)

    def read(self, rows: Indices) -> Samples:
        cut, size = self._cut, self._spec.size
        runs_on = size and cut.count and cut.start + cut.count > size  # into the next epoch
        if size and runs_on and not self._spec.grouped:
            set_row_epochs(cut.epoch + (cut.start + np.minimum(rows, cut.count - 1)) // size)
        try:
            return self._read(self.indices(rows))
        except Exception as error:
            raise StageFailure(f"{self._spec.name}.next", separable=True) from error

    def name(self, rows: Indices) -> str:
        indices = self.indices(rows).tolist()
        if len(indices) == 1:
            return f"sample {indices[0]}"
        return f"samples {', '.join(map(str, indices[:8]))}{', ...' * (len(indices) > 8)}"


class LaneRows:
    """`carried` has the samples of the first pieces, where other workers have read and sent them.

    Unless it `copies`, what it gives may be the reader's own, and must not be changed.
    """

    def __init__(
        self,
        readers: Readers,
        cut: Cut,
        pieces: Sequence[Piece],
        carried: Sequence[Samples | None],
        copies: bool,
        grouped: bool,
        sparse: bool,
    ) -> None:
        self._readers, self._cut, self._last, self._copies = readers, cut, pieces[-1], copies
        parts = []
        for piece, sent in zip(pieces, carried, strict=False):
            parts += readers.reread(piece) if sent is None else [sent]
        for piece in pieces[len(carried) :]:
            parts += readers.read(piece)
        if carried:
            parts = [fields.unpack(part, lists=False) for part in parts]
        self._parts, self._grouped = parts, grouped
        self._join = joining.join_sparse if sparse else joining.join
        self.count = sum(map(fields.count, parts))
        if self.count != sum(piece.stop - piece.start for piece in pieces):
            message = "a stream was shorter on a second reading; set repeatable = False on it"
            raise Failed(Failure(message))
        if grouped:  # the lane's one sample is a list of the batch's
            self._parts = parts[0]  # type: ignore[assignment]
            self.count = len(self._parts[0])
        self.alike = joining.alike(self._parts)

    @cached_property
    def _samples(self) -> Samples:
        try:
            return self._join(self._parts)
        except ValueError as error:
            raise Failed(
                Failure.of(error, "joining a batch's samples", f"epoch {self._cut.epoch}")
            ) from error

    def indices(self, rows: Indices) -> None:
        return None

    def read(self, rows: Indices) -> Samples:
        if (beyond := int(rows[0]) - self.count) < 0:
            whole = np.array_equal(rows, np.arange(self.count))
            if whole and not self._copies:
                return self._samples
            if whole and self.alike:
                return joining.concatenated(self._parts)
            return fields.take(self._samples, None if whole else rows)
        found = (self._readers.read(piece) for piece in self._readers.near(self._last, beyond))
        near: Any = next(filter(None, found))[0]
        return fields.take(near[0] if self._grouped else near, np.zeros(len(rows), np.int64))

    def name(self, rows: Indices) -> str:
        first = f"position {self._cut.start + rows[0]} of epoch {self._cut.epoch}"
        if self._grouped:
            first = f"row {rows[0]} of batch {self._cut.start} of epoch {self._cut.epoch}"
        return (
            f"the sample at {first}" if len(rows) == 1 else f"the {len(rows)} samples from {first}"
        )
