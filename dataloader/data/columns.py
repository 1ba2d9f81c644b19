"""Columns that stay packed from a reader to the trainer, so that moving them takes few calls.

A column is an array, a Python list, a dict of columns, or one of the two classes here.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from dataloader.data.batch import Array, Fields, Indices

LONG_ROW = 128  # values; from there on, a call for each row costs less than an index for each value


class Lists:
    """A list in each row: row i is `values[offsets[i]:offsets[i + 1]]`.

    If `flat`, the user has asked for `values` and `offsets`, and gets them by those keys.
    Otherwise it becomes a Python list of arrays before any code of theirs sees it.
    """

    __slots__ = ("flat", "offsets", "values")

    def __init__(self, values: Any, offsets: Indices, flat: bool) -> None:
        self.values, self.offsets, self.flat = values, offsets, flat

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, which: int | slice | str) -> Any:
        if isinstance(which, slice):
            start, stop, _ = which.indices(len(self))
            return Lists(self.values, self.offsets[start : max(start, stop) + 1], self.flat)
        if isinstance(which, str):
            trimmed = self.trimmed()
            return {"values": trimmed.values, "offsets": trimmed.offsets}[which]
        row = range(len(self))[which]
        return part(self.values, self.offsets[row], self.offsets[row + 1])

    def keys(self) -> tuple[str, ...]:
        return "values", "offsets"

    def __contains__(self, key: object) -> bool:
        return key in self.keys()

    def __setitem__(self, key: str, values: Any) -> None:
        """A user's stage may replace the values, one for one."""
        trimmed = self.trimmed()
        if key != "values" or (not isinstance(values, dict) and len(values) != trimmed.offsets[-1]):
            raise ValueError(
                f'only "values" can be replaced in a list column, by {trimmed.offsets[-1]} others. '
                "To change its rows, return a list with an array for each"
            )
        self.values, self.offsets = values, trimmed.offsets

    def __iter__(self) -> Iterator[Any]:
        values, spans = self.values, pairwise(self.offsets.tolist())
        if isinstance(values, dict):
            return (part(values, start, stop) for start, stop in spans)
        return iter([values[start:stop] for start, stop in spans])

    @property
    def nbytes(self) -> int:
        return self.offsets.nbytes + int(getattr(self["values"], "nbytes", 0))

    def trimmed(self) -> "Lists":
        """The same rows, with only their own values and with offsets from 0."""
        first, last = self.offsets[0], self.offsets[-1]
        offsets = self.offsets - first if first else self.offsets
        return Lists(part(self.values, first, last), offsets, self.flat)

    def pick(self, rows: Indices) -> "Lists":
        starts = self.offsets.take(rows)
        lengths = self.offsets[1:].take(rows) - starts
        offsets = offsets_of(lengths)
        if type(self.values) is np.ndarray and offsets[-1] > LONG_ROW * len(rows):
            spans = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
            return Lists(np.concatenate([self.values[a:b] for a, b in spans]), offsets, self.flat)
        # A value's old place is its new one, plus how far its row has moved.
        places = np.repeat(starts - offsets[:-1], lengths)
        places += np.arange(len(places))
        return Lists(pick(self.values, places), offsets, self.flat)

    @staticmethod
    def concatenate(columns: "Sequence[Lists]") -> "Lists":
        offsets = np.zeros(sum(map(len, columns)) + 1, np.int64)
        values, row = [], 0
        for each in columns:
            first, last, stop = each.offsets[0], each.offsets[-1], row + len(each)
            np.add(each.offsets[1:], offsets[row] - first, out=offsets[row + 1 : stop + 1])
            values.append(part(each.values, first, last))
            row = stop
        return Lists(concatenate(values), offsets, columns[0].flat)


class Block:
    """Several columns of one type, as the rows of one array. Its key is the tuple of their names.

    `all_names` has all the fields, those outside this block too, as the user sees them.
    """

    __slots__ = ("all_names", "array")

    def __init__(self, array: Array, all_names: tuple[str, ...]) -> None:
        self.array, self.all_names = array, all_names

    def __len__(self) -> int:
        return int(self.array.shape[1])

    def __getitem__(self, rows: slice) -> "Block":
        return Block(self.array[:, rows], self.all_names)

    @property
    def nbytes(self) -> int:
        return self.array.nbytes

    def pick(self, rows: Indices) -> "Block":
        return Block(self.array.take(rows, axis=1, mode="clip"), self.all_names)

    @staticmethod
    def concatenate(blocks: "Sequence[Block]") -> "Block":
        return Block(np.concatenate([block.array for block in blocks], axis=1), blocks[0].all_names)


PACKED = Lists, Block


def offsets_of(lengths: Array) -> Indices:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    lengths.astype(np.int64, copy=False).cumsum(out=offsets[1:])
    return offsets


def part(column: Any, start: int, stop: int) -> Any:
    if isinstance(column, dict):
        return {name: part(inner, start, stop) for name, inner in column.items()}
    return column[start:stop]


def pick(column: Any, rows: Indices) -> Any:
    """Those rows, which the caller has checked. A Python list's items are not copied."""
    if isinstance(column, np.ndarray):
        return column.take(rows, axis=0, mode="clip")
    if isinstance(column, dict):
        return {name: pick(inner, rows) for name, inner in column.items()}
    if isinstance(column, list):
        return type(column)(map(column.__getitem__, rows.tolist()))
    return column.pick(rows)


def concatenate(columns: Sequence[Any]) -> Any:
    first = columns[0]
    if isinstance(first, dict):
        return {name: concatenate([column[name] for column in columns]) for name in first}
    if any(isinstance(column, list) for column in columns):
        return list(chain(*columns))
    return first.concatenate(columns) if isinstance(first, PACKED) else np.concatenate(columns)


def with_blocks(fields: Fields) -> dict[Any, Any]:
    """The fields, with the columns of numbers gathered into a block for each type."""
    by_type: dict[np.dtype[Any], list[str]] = {}
    for name, column in fields.items():
        if isinstance(column, np.ndarray) and column.ndim == 1:
            by_type.setdefault(column.dtype, []).append(name)
    packed: dict[Any, Any] = dict(fields)
    for names in by_type.values():
        if len(names) > 1:
            packed[tuple(names)] = Block(np.array([packed.pop(n) for n in names]), tuple(fields))
    return packed


def without_blocks(packed: dict[Any, Any]) -> Fields:
    """The reverse of `with_blocks`. The columns are views of their block."""
    if Block not in map(type, packed.values()):
        return packed
    all_names = next(column.all_names for column in packed.values() if type(column) is Block)
    columns = dict.fromkeys(all_names)
    for key, column in packed.items():
        if type(column) is Block:
            columns.update(zip(key, column.array, strict=True))
        else:
            columns[key] = column
    return columns
