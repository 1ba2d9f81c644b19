"""The two ways in which a table is shuffled: wholly in memory, or in strata."""

import copy
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from dataloader.data.batch import Fields, Indices
from dataloader.data.columns import Lists, offsets_of, pick
from dataloader.data.context import current_pass
from dataloader.data.fields import count as count_of
from dataloader.data.streams import PAGES, Resident, Strata
from dataloader.plan.shuffle import permute
from dataloader.sources.columns import arrow

if TYPE_CHECKING:
    from dataloader.sources.table import Table

MIN_PAGE = 8 << 20  # bytes; a window of rows costs a call for each column of each page
LONG_LIST = 512  # bytes
MIN_STRATA = 32


class ResidentTable(Resident):
    """A page is some whole shards, as one Arrow table. It is decoded when it is first needed."""

    inner: "Table"

    def __init__(self, inner: "Table", sizes: Indices, nbytes: int) -> None:
        self.inner, starts = inner, offsets_of(sizes)
        pages = max(1, min(PAGES, nbytes // MIN_PAGE))
        self._shards = np.unique(starts.searchsorted(np.arange(pages + 1) * starts[-1] // pages))
        self._starts = starts[self._shards]
        self._pages: dict[int, tuple[Any, Fields]] = {}
        # Arrow gathers lists value by value. Long ones, such as tokens, are taken as views instead.
        types = arrow().types
        lists = [
            f.name for f in inner._schema if types.is_list(f.type) or types.is_large_list(f.type)
        ]
        lists = [
            name for name in lists if types.is_primitive(inner._schema.field(name).type.value_type)
        ]
        long = nbytes >= LONG_LIST * len(lists) * self.size() and not inner._rule.offsets
        self._long = lists if long else []

    def size(self) -> int:
        return int(self._starts[-1])

    def next(self, indices: Indices, /) -> Fields:
        pages = (self._starts.searchsorted(indices, "right") - 1).astype(np.uint8)
        order = pages.argsort(kind="stable")
        rows, counts = indices.take(order), np.bincount(pages)
        spans, used = list(pairwise(offsets_of(counts).tolist())), np.flatnonzero(counts)
        # Workers that start together begin at different pages, and so share the decoding.
        for page in np.roll(used, -int(indices[0])).tolist():
            self._load(page)
        back = np.empty_like(order)
        back[order] = np.arange(len(order))
        own = {page: rows[slice(*spans[page])] - self._starts[page] for page in used.tolist()}
        ready = {}
        for name in self._long:
            views = [view for page in own for view in _rows(self._pages[page][1][name], own[page])]
            ready[name] = pick(views, back)
        table = arrow().concat_tables([self._pages[page][0].take(own[page]) for page in own])
        if len(own) > 1:
            table = table.take(back)
        return self.inner._convert(table, int(self._shards[pages[0]]), ready)

    def _load(self, page: int) -> None:
        if page in self._pages:
            return
        store, slot = self.store[0], self.store[1] + page
        if (table := store.get(slot)) is None:
            blocks = []
            for shard in range(*self._shards[page : page + 2]):
                for block in self.inner._typed_blocks(shard):
                    self.note(self.inner._place(shard))
                    blocks.append(block)
            store.put(slot, table := arrow().concat_tables(blocks).combine_chunks())
            table = table if (shared := store.get(slot)) is None else shared
        lists = {name: self.inner._rule.convert(table[name], name) for name in self._long}
        self._pages[page] = table.drop_columns(self._long), lists


def _rows(lists: Any, rows: Indices) -> list[Any]:
    if type(lists) is not Lists:
        return [lists[row] for row in rows.tolist()]
    values, starts, stops = lists.values, lists.offsets[rows], lists.offsets[rows + 1]
    return [values[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]


class TableStrata(Strata):
    """Equal ranges of rows. A block is the part of a shard that lies in one of them."""

    inner: "Table"
    rowwise = True

    def __init__(self, inner: "Table", sizes: Indices, count: int) -> None:
        self.inner, self._starts = inner, offsets_of(sizes)
        while count % 2 == 0 and count > max(MIN_STRATA, len(sizes)):
            count //= 2
        self.shards = count
        self._table: Any = None  # a copy of `inner`, which is `_left` rows from its block's end
        self._left = 0

    def shard_size(self, shard: int) -> int:
        return self._edge(shard + 1) - self._edge(shard)

    def _edge(self, shard: int) -> int:
        return int(self._starts[-1]) * shard // self.shards

    def open(self, shard: int) -> None:
        first, last = self._edge(shard), self._edge(shard + 1)
        edges = np.unique(self._starts.clip(first, last))
        blocks = np.stack([edges[:-1], edges[1:]], axis=1)
        if self.shuffled:
            blocks = blocks[permute((b"blocks", *current_pass(), shard), len(blocks))]
        self._blocks: Iterator[list[int]] = iter(blocks.tolist())

    def skip(self, count: int) -> None:
        while count and self._in_block():
            self._table.skip(step := min(count, self._left))
            count, self._left = count - step, self._left - step

    def next(self, count: int, /) -> Fields | None:
        """The columns stay packed."""
        if not self._in_block():
            return None
        rows: Fields = self._table.next_packed(min(count, self._left))
        self._left -= count_of(rows)
        if not self._left:  # its reader refers back to it, so it would wait for the collector
            self._table._cursor = None
        return rows

    def _in_block(self) -> bool:
        if not self._left and (block := next(self._blocks, None)):
            shard = int(self._starts.searchsorted(block[0], "right")) - 1
            self._table, self._left = copy.copy(self.inner), block[1] - block[0]
            self._table.open(shard)
            self._table.skip(block[0] - int(self._starts[shard]))
        return self._left > 0
