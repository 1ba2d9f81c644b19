"""The two ways in which a table is shuffled: wholly in memory, or in strata."""

import copy
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise, tee
from typing import TYPE_CHECKING, Any

import numpy as np

from dataloader.data.background import polling
from dataloader.data.batch import Fields, Indices
from dataloader.data.columns import Lists, offsets_of, pick
from dataloader.data.context import current_pass
from dataloader.data.fields import count as count_of
from dataloader.data.streams import PAGES, Resident, Strata
from dataloader.plan.shuffle import permute
from dataloader.sources.tables.columns import arrow

if TYPE_CHECKING:
    from dataloader.sources.tables.table import Table

MIN_PAGE = 8 << 20  # bytes; a window of rows costs a call for each column of each page
LONG_LIST = 512  # bytes
MIN_STRATA = 32
PATIENCE, POLL = 30.0, 0.002  # seconds for another worker's pages; that worker may be frozen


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
        lists = [field.name for field in inner._schema if _is_list_of_numbers(field.type)]
        long = nbytes >= LONG_LIST * len(lists) * self.size() and not inner._rule.offsets
        self._long = lists if long else []

    def size(self) -> int:
        return int(self._starts[-1])

    def next(self, indices: Indices, /) -> Fields:
        """The rows are taken page by page, and then put back in the order that was asked for."""
        pages = (self._starts.searchsorted(indices, "right") - 1).astype(np.uint8)
        order = pages.argsort(kind="stable")
        rows, counts = indices.take(order), np.bincount(pages)
        spans, used = list(pairwise(offsets_of(counts).tolist())), np.flatnonzero(counts)
        # Workers that start together begin at different pages, and so share the decoding.
        in_turn = np.roll(used, -int(indices[0])).tolist()
        if missing := [page for page in in_turn if page not in self._pages]:
            self._load(missing)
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

    def _load(self, pages: list[int]) -> None:
        """Decode the pages that no other worker has claimed, and take the rest from the store.

        Only a remote page is waited for. A local one that is not there yet is decoded here too.
        """
        store, first = self.store
        for is_late in polling(PATIENCE if self.inner._remote else 0, POLL):
            with ExitStack() as claims:
                self._decode(
                    page
                    for page in pages
                    if (claims.enter_context(store.claim(first + page)) or is_late)
                    and not self._adopt(page, store.get(first + page))
                )
            pages = [page for page in pages if not self._adopt(page, store.get(first + page))]
            if not pages:
                return

    def _decode(self, pages: Iterator[int]) -> None:
        (store, first), blocks = self.store, list[Any]()
        shards, same = tee((p, n) for p in pages for n in range(*self._shards[p : p + 2]))
        readers = self.inner._in_turn(self.inner._typed_blocks(shard) for _, shard in same)
        for reader, (page, shard) in zip(readers, shards, strict=True):
            self.note(self.inner._place(shard))
            blocks += reader
            if shard + 1 == self._shards[page + 1]:
                store.put(first + page, table := arrow().concat_tables(blocks).combine_chunks())
                self._adopt(page, table if (shared := store.get(first + page)) is None else shared)
                blocks = []

    def _adopt(self, page: int, table: Any) -> bool:
        """Whether the page is now at hand."""
        if table is not None and page not in self._pages:
            lists = {name: self.inner._rule.convert(table[name], name) for name in self._long}
            self._pages[page] = table.drop_columns(self._long), lists
        return page in self._pages


def _is_list_of_numbers(kind: Any) -> bool:
    types = arrow().types
    is_list = types.is_list(kind) or types.is_large_list(kind)
    return bool(is_list and types.is_primitive(kind.value_type))


def _rows(lists: Any, rows: Indices) -> list[Any]:
    if type(lists) is not Lists:
        return [lists[row] for row in rows.tolist()]
    values, starts, stops = lists.values, lists.offsets[rows], lists.offsets[rows + 1]
    return [values[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]


class TableStrata(Strata):
    """Equal ranges of rows. A block is the part of a shard that lies in one of them.

    A shard is decoded from its start for each block. So behind URLs, the ranges are whole shards.
    """

    inner: "Table"
    rowwise = True

    def __init__(self, inner: "Table", sizes: Indices, count: int) -> None:
        self.inner, self._starts, self._remote = inner, offsets_of(sizes), inner._remote
        while count % 2 == 0 and count > max(MIN_STRATA, len(sizes)) and not self._remote:
            count //= 2
        self.shards = min(count, len(sizes)) if self._remote else count
        self._table: Any = None  # a copy of `inner`, which is `_left` rows from its block's end
        self._following: Any = None  # another for the next block, if that is being fetched
        self._left = 0

    def shard_size(self, shard: int) -> int:
        return self._edge(shard + 1) - self._edge(shard)

    def _edge(self, shard: int) -> int:
        if self._remote:
            return int(self._starts[(len(self._starts) - 1) * shard // self.shards])
        return int(self._starts[-1]) * shard // self.shards

    def open(self, shard: int) -> None:
        first, last = self._edge(shard), self._edge(shard + 1)
        edges = np.unique(self._starts.clip(first, last))
        blocks = np.stack([edges[:-1], edges[1:]], axis=1)
        if self.shuffled:
            blocks = blocks[permute((b"blocks", *current_pass(), shard), len(blocks))]
        self._blocks = deque(blocks.tolist())

    def _prefetch(self) -> None:
        if self._blocks and self._following is None:
            self._following = self._at(self._blocks[0][0])
            self._following._prefetch()

    def skip(self, count: int) -> None:
        while count and self._in_block():
            self._table.skip(step := min(count, self._left))
            count, self._left = count - step, self._left - step

    def next(self, count: int, /) -> Fields | None:
        """The columns stay packed."""
        if not self._in_block():
            return None
        if self._remote:
            self._prefetch()
        rows: Fields = self._table.next_packed(min(count, self._left))
        self._left -= count_of(rows)
        if not self._left:  # its reader refers back to it, so it would wait for the collector
            self._table._cursor = None
        return rows

    def _in_block(self) -> bool:
        if not self._left and self._blocks:
            start, stop = self._blocks.popleft()
            self._table, self._following = self._following or self._at(start), None
            self._left = stop - start
        return self._left > 0

    def _at(self, row: int) -> "Table":
        shard = int(self._starts.searchsorted(row, "right")) - 1
        table = copy.copy(self.inner)
        table.open(shard)
        table.skip(row - int(self._starts[shard]))
        return table
