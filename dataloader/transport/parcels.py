"""Deliveries as a client holds them: a layout is decoded once, and batches are sliced from it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dataloader.data import fields
from dataloader.data.batch import Array, Fields, Indices
from dataloader.data.columns import Block, Lists, part, without_blocks
from dataloader.plan.orders import Mark
from dataloader.transport import codec
from dataloader.transport.leases import Lease
from dataloader.transport.messages import Delivery, Part
from dataloader.transport.shm.memory import ALIGN, address_of, aligned, private_space

COPIED_TOGETHER = 64 << 10  # bytes of a small column; so a kept one holds no more than this


# A batch's fields, indices, size and pad, and a line for each sample that was skipped in it.
Contents = tuple[Fields, Indices | None, int, int, Sequence[str]]
Slicer = Callable[[int], Any]  # a column's part in a batch, from the batch's place in its parcel


class Parcel:
    """Batches that have arrived, and share one layout."""

    __slots__ = ("_columns", "_part", "_sliced", "lease", "marks", "nbytes", "numbers", "taken")

    def __init__(self, lease: Lease, part: Part, numbers: range, nbytes: int = 0) -> None:
        self.lease, self._part, self.numbers = lease, part, numbers
        self.nbytes = nbytes  # of each batch
        self.marks: Mapping[int, list[Mark]] = {}  # by the number of the batch that they follow
        self.taken: set[int] = set()  # the trainer may have edited these, so they are given once
        self._sliced = len(numbers) > 1  # else each batch is decoded by itself
        self._columns: tuple[Slicer, Slicer, int, int] | None = None

    def open(self, number: int, copy: bool = False) -> Contents:
        """One batch. Its large arrays are views of the lease, unless `copy`."""
        at = self.numbers.index(number)
        if copy or self._columns is None:
            return self._open_afresh(at, copy or not self.lease.may_be_kept())
        named, index, size, pad = self._columns
        return named(at), index(at), size, pad, ()

    def _open_afresh(self, at: int, copy: bool) -> Contents:
        buffer, part = self.lease.buffer, self._part
        if self._sliced:
            named, index, size, pad, skipped = codec.read(buffer, part, copied_below=0)
            if not part.stride or (not skipped and all(map(_repeats, [*named.values(), index]))):
                named, index = self._slicer(named, size, copy), self._slicer(index, size, copy)
                if not copy:
                    self._columns = named, index, size, pad
                return named(at), index(at), size, pad, ()
            self._sliced = False
        copied_below = math.inf if copy else codec.COPIED_BELOW
        named, index, size, pad, skipped = codec.read(buffer, part, at, copied_below)
        return _finished(named), index, size, pad, skipped

    def _slicer(self, column: Any, rows: int, copy: bool) -> Slicer:
        """A function that gives each batch its part of a column, with as little work as can be.

        Take 3 batches of 32 rows. If they were made in one pass, the column has 96 rows, and is
        reshaped to (3, 32, ...). If they were made one by one, it has the first batch's 32, and a
        view with the part's stride gives the same shape. Batch n is then element n of that.
        """
        count, stride, buffer = self._part.count, self._part.stride, self.lease.buffer
        if column is None:
            return lambda at: None
        if isinstance(column, dict):
            blocks = [inner.array for inner in column.values() if type(inner) is Block]
            if copy or any(rows * array.itemsize % ALIGN for array in blocks):
                column, blocks = without_blocks(column), []
            slicers = [(name, self._slicer(inner, rows, copy)) for name, inner in column.items()]
            if blocks:
                return lambda at: without_blocks({name: cut(at) for name, cut in slicers})
            return lambda at: {name: cut(at) for name, cut in slicers}
        if type(column) is Block:
            return lambda at: column[at * rows : (at + 1) * rows]
        if type(column) is Lists and type(column.values) is np.ndarray and not copy:
            return lambda at: _lists(column, at * rows, (at + 1) * rows)
        if not isinstance(column, np.ndarray):
            return lambda at: _finished(column[at * rows : (at + 1) * rows], copy=True)
        if stride:
            offset, strides = address_of(column) - address_of(buffer), (stride, *column.strides)
            batches = np.ndarray((count, *column.shape), column.dtype, buffer, offset, strides)
        else:
            batches = column.reshape(count, rows, *column.shape[1:])
        if copy:
            return lambda at: _aligned_copy(batches[at])
        if batches.nbytes // count >= codec.COPIED_BELOW and not batches.strides[0] % ALIGN:
            return batches.__getitem__
        # A small column is copied out, so that a kept label does not hold its slab.
        step = max(1, COPIED_TOGETHER * count // (batches.nbytes or 1))
        groups = (_private(batches[at : at + step]) for at in range(0, count, step))
        return [each for group in groups for each in group].__getitem__


def parcels(delivery: Delivery, lease: Lease) -> Iterator[Parcel]:
    numbers, each = delivery.span.numbers, len(lease.buffer) // delivery.span.count
    marks = by_batch(delivery.marks)
    for each_part in delivery.parts:
        parcel = Parcel(lease, each_part, numbers[: each_part.count], each)
        parcel.marks = marks
        yield parcel
        numbers = numbers[each_part.count :]


def by_batch(marks: Sequence[tuple[int, Mark]]) -> dict[int, list[Mark]]:
    found: dict[int, list[Mark]] = {}
    for number, mark in marks:
        found.setdefault(number, []).append(mark)
    return found


def _repeats(column: Any) -> bool:
    """Whether the batches of a part with a stride can be sliced from one view of this column."""
    return column is None or (isinstance(column, np.ndarray) and column.ndim > 0 < column.size)


def _lists(lists: Lists, start: int, stop: int) -> Any:
    offsets = lists.offsets[start : stop + 1]
    if not lists.flat:
        return list(Lists(lists.values, offsets, False))
    return {"values": lists.values[offsets[0] : offsets[-1]], "offsets": offsets - offsets[0]}


def _finished(column: Any, copy: bool = False) -> Any:
    """A batch's column as the trainer gets it. This is where Python lists are built."""
    if isinstance(column, dict):
        named = without_blocks(column)  # each column that comes out of a block is copied
        return {name: _finished(inner, copy or name not in column) for name, inner in named.items()}
    if type(column) is not Lists:
        if copy and isinstance(column, np.ndarray):
            return _aligned_copy(column)
        return fields.copied(column) if copy else column
    first, last = column.offsets[0], column.offsets[-1]
    values, offsets = _finished(part(column.values, first, last), copy), column.offsets - first
    if column.flat:
        return {"values": values, "offsets": offsets}
    return list(Lists(values, offsets, False))


def _aligned_copy(array: Array) -> Array:
    return _private(array[None]).reshape(array.shape)


def _private(arrays: Array) -> Array:
    """A copy on this process's heap, in which each of `arrays` is contiguous and aligned."""
    each = aligned(arrays.nbytes // len(arrays))
    strides = [arrays.itemsize]
    for length in arrays.shape[:1:-1]:
        strides.insert(0, strides[0] * length)
    buffer, start = private_space(len(arrays) * each)
    copies = np.ndarray(arrays.shape, arrays.dtype, buffer, start, (each, *strides))
    copies[...] = arrays
    return copies
