"""Parts that know their records by position: of tables, and of most other streams."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from dataloader.data import context, fields, joining
from dataloader.data.adapters import origin
from dataloader.data.batch import Fields, Indices
from dataloader.data.columns import offsets_of
from dataloader.data.draws import states_of
from dataloader.data.fields import Samples
from dataloader.data.streams import PackedStream, Resident, Strata, can_skip
from dataloader.sources.derived.parts.base import Part
from dataloader.sources.derived.parts.hashes import HashRange
from dataloader.sources.tables.rearranged import TableStrata

SHARD_BITS = 40  # of a record's number, for its position in its shard
HASHED = 8192  # numbers at a time; so many stay in the CPU's cache
READ = 32  # the most records that are read at once in order to keep fewer
_NONE = np.empty(0, np.int64)


class Numbered(Part):
    """The records that `hashes` keeps, or all, among the first `limits[shard]` of each shard.

    Positions are hashed ahead, thousands at a time. Say that it stands at position 2, keeps 4, 5,
    7 and 9, and is asked for 3 records. If the stream can skip, it skips 2, reads 4 to 7, and drops
    6. Otherwise it reads 2 to 7. Either way, it then stands at 8.

    It never reads beyond the last record that it gives, so its state is a count and its reader's.
    """

    _most_read = READ

    def __init__(
        self, inner: Any, identity: str, limits: Indices | None, hashes: HashRange | None
    ) -> None:
        super().__init__(inner, identity)
        self._limits, self._hashes, self._sizes = limits, hashes, limits
        self._skips = limits is not None and can_skip(inner)
        if limits is not None:
            self.shards = len(limits)
            if hashes:
                counts = (sum(map(len, self._all_kept(shard))) for shard in range(self.shards))
                self._sizes = np.fromiter(counts, np.int64)

    def _first_number(self, shard: int) -> int:
        return shard << SHARD_BITS

    def _kept_among(self, shard: int, start: int, stop: int) -> Indices:
        if not self._hashes:
            return np.arange(start, stop)
        first = self._first_number(shard)
        numbers = np.arange(first + start, first + stop, dtype=np.uint64)
        return np.flatnonzero(self._hashes.keeps(numbers)) + start

    def _all_kept(self, shard: int) -> Iterator[Indices]:
        limit = self._limit(shard)
        for start in range(0, limit, HASHED):
            yield self._kept_among(shard, start, min(start + HASHED, limit))

    def _limit(self, shard: int) -> int:
        return 1 << SHARD_BITS if self._limits is None else int(self._limits[shard])

    def size(self) -> int | None:
        return None if self._sizes is None else int(self._sizes.sum())

    def shard_size(self, shard: int) -> int | None:
        return None if self._sizes is None else int(self._sizes[shard])

    def open(self, shard: int) -> None:
        self._shard, self._stop = shard, self._limit(shard)
        self._at = self._hashed = 0  # the next position to read, and the next to hash
        self._kept = _NONE  # the positions to keep, of those that were hashed last
        self._warning_of_shuffle(partial(self._begin, self.inner, shard))

    def _next_kept(self, count: int) -> tuple[Indices, int]:
        """The positions of up to `count` next records to keep, and the position to read up to."""
        if self._at >= self._hashed:
            self._hashed = min(self._at + max(HASHED, min(count, 8 * HASHED)), self._stop)
            self._kept = self._kept_among(self._shard, self._at, self._hashed)
        rows = self._kept[self._kept.searchsorted(self._at) :][:count]
        return rows, rows.item(-1) + 1 if len(rows) == count else self._hashed

    def skip(self, count: int) -> None:
        if not self._skips:
            return super().skip(count)
        start = self._at
        while count and self._at < self._stop:
            rows, self._at = self._next_kept(count)
            count -= len(rows)
        self._reader.skip(self._at - start)

    def next_undecoded(self, count: int, /) -> Samples | None:
        while self._at < self._stop:
            rows, stop = self._next_kept(count)
            if self._skips and (gap := (rows.item(0) if len(rows) else stop) - self._at):
                self._reader.skip(gap)
                self._at += gap
                if not len(rows):
                    continue
            asked = min(stop - self._at, max(count, self._most_read))
            samples = fields.as_samples(self._warning_of_shuffle(partial(self._read, asked)))
            if not (read := fields.count(samples)):
                if self._limits is not None:
                    raise ValueError(f"it ended after {self._at} samples, short of its size")
                return None
            rows = rows[: rows.searchsorted(self._at + read)] - self._at
            self._at += read
            if len(rows):
                return samples if len(rows) == read else joining.join([samples], rows)
        self._refuse_more()
        return None

    def _refuse_more(self) -> None:
        """As for a whole stream, samples beyond a `shard_size()` must not be lost in silence."""
        promised = self.repeatable and self.inner.shard_size(self._shard) == self._stop
        if promised and fields.count(fields.as_samples(self._read(1))):
            raise ValueError(f"it has more than the {self._stop} samples that shard_size() gave")

    def _warning_of_shuffle(self, call: Callable[[], Any]) -> Any:
        """Make the call, and warn if it draws random numbers at the start of a shard.

        That is when a stream that shuffles itself does so, and its parts would then overlap.
        """
        if self._built_in or self.rowwise or not self._hashes or self._at:
            return call()
        before, result = _draws(self.inner), call()
        if before != _draws(self.inner):
            context.notify(
                "warning",
                f"{type(origin(self)).__name__} draws random numbers, and .split() knows its "
                "samples by their places. If it shuffles them, the parts overlap: read them in "
                "one order, and pass shuffle=True to the loader",
            )
        return result

    def state_dict(self) -> tuple[int, Any]:
        return self._at, self._reader.state_dict()

    def load_state_dict(self, state: tuple[int, Any]) -> None:
        self._at, self._hashed = state[0], 0
        self._reader.load_state_dict(state[1])


def _draws(stream: Any) -> bytes:
    """The states of the generators that a loader seeds for a stream."""
    owned = filter(context.is_generator, getattr(origin(stream), "__dict__", {}).values())
    return states_of([context.rng(), *owned])


class TablePart(Numbered, PackedStream):
    """A table in its own right, so that it is shuffled as one."""

    _most_read = HASHED  # reading many rows costs a table little, since it gives views

    def __init__(
        self, inner: Any, identity: str, limits: Indices, hashes: HashRange | None
    ) -> None:
        self._starts = offsets_of(limits)
        super().__init__(inner, identity, limits, hashes)

    def _first_number(self, shard: int) -> int:
        return int(self._starts[shard])

    def _close(self, nothing: None) -> None:
        self._reader._cursor = nothing

    _cursor = property(fset=_close)  # strata let go of a table's open shard by clearing this

    def next_packed(self, count: int, /) -> Fields | None:
        return self.next_undecoded(count)  # type: ignore[return-value]

    def row_bytes(self) -> int:
        return self.inner.row_bytes()  # type: ignore[no-any-return]

    def resident_rows(self) -> int:
        return self.inner.resident_rows()  # type: ignore[no-any-return]

    def in_strata(self, count: int) -> Strata:
        return TableStrata(self, self._sizes, count)  # type: ignore[arg-type]

    def resident(self, nbytes: int) -> Resident:
        rows, kind = None, np.min_scalar_type(self._starts[-1])
        if self._hashes:  # a few bytes for each row, beside a table that is in memory itself
            kept = (
                (rows + self._starts[shard]).astype(kind)
                for shard in range(self.shards)
                for rows in self._all_kept(shard)
            )
            rows = np.concatenate([np.empty(0, kind), *kept])
        return ResidentPart(self, self.inner.resident(nbytes), rows)


class ResidentPart(Resident):
    def __init__(self, inner: TablePart, table: Resident, rows: Indices | None) -> None:
        self.inner, self._table, self._rows = inner, table, rows

    def size(self) -> int:
        return self.inner.size()  # type: ignore[no-any-return]

    def next(self, indices: Indices, /) -> Any:
        self._table.store, self._table.note = self.store, self.note
        rows = indices if self._rows is None else self._rows.take(indices).astype(np.int64)
        return self._table.next(rows)
