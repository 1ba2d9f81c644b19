"""Packing documents into rows of one length.

In between, documents are columns with one entry for each token. `FIRST` is true where one begins.
"""

from bisect import bisect_left, insort
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from dataloader.data import fields
from dataloader.data.batch import Array, Fields, Indices
from dataloader.data.columns import Lists, offsets_of
from dataloader.data.fields import Samples
from dataloader.errors import ConfigError, nearest, whole

FIRST = "position_ids"  # whose place it holds
_MADE = FIRST, "segment_ids"


@dataclass(frozen=True)
class Packer:
    length: int
    field: str
    eos: int | None
    split: bool
    pad: Any

    def __post_init__(self) -> None:
        whole("length", self.length, 1)
        if self.eos is not None:
            whole("eos", self.eos)
        values = self.pad.values() if isinstance(self.pad, Mapping) else [self.pad]
        if not all(isinstance(value, Real) for value in values):
            raise ConfigError(
                f'pad must be a number, or as in {{"labels": -100}}; got {self.pad!r}'
            )
        if not isinstance(self.field, str):
            raise ConfigError(f"pack's field must be a name, got {self.field!r}")

    def fingerprint(self) -> str:
        return f"{self.length} of {self.field}, eos={self.eos}, split={bool(self.split)}"

    def __call__(self, documents: Samples) -> Fields:
        """Their tokens, with `eos` after each document."""
        columns = _columns(documents)
        required = {self.field, *(self.pad if isinstance(self.pad, Mapping) else ())}
        if missing := required - columns.keys():
            name = min(missing)
            raise ValueError(f"there is no field {name!r} to pack; {nearest(name, columns)}")
        ids = _sequences(columns[self.field], "iu")
        if ids is None or any(each.ndim != 1 for each in ids):
            raise ValueError(
                f"field {self.field!r} must be a list of integers in each sample. For text, add "
                ".map(transforms.Tokenize(...)) before .pack"
            )
        lengths = list(map(len, ids))
        tokens = {self.field: self._joined(ids, self.eos)}
        for name, column in columns.items():
            if name == self.field or name in _MADE:
                continue
            if (other := _sequences(column, "biuf")) and list(map(len, other)) == lengths:
                tokens[name] = self._joined(other, self._filler(name))
            elif name in required:
                raise ValueError(f"field {name!r} must be numbers, as many as {self.field!r} has")
        sizes = np.array(lengths) + (self.eos is not None)
        if not self.split and sizes.max() > self.length:
            raise ValueError(
                f"a document has {sizes.max()} tokens, and a row {self.length}. Pass split=True, "
                "raise the length, cut such documents with .map(f) or drop them with .filter(f)"
            )
        tokens[FIRST] = np.zeros(sizes.sum(), np.bool_)
        tokens[FIRST][offsets_of(sizes)[:-1][sizes > 0]] = True
        return tokens

    def _filler(self, name: str) -> Any:
        return self.pad.get(name, 0) if isinstance(self.pad, Mapping) else self.pad

    def _joined(self, arrays: list[Array], end: Any) -> Array:
        dtype = np.result_type(*{each.dtype for each in arrays if each.size} or [np.int64])
        dtype = dtype if dtype.kind == "f" else np.dtype(np.int64)
        if self.eos is not None:
            after = np.full((1, *arrays[0].shape[1:]), end, dtype)
            arrays = [part for each in arrays for part in (each, after)]
        return np.concatenate(arrays, dtype=dtype, casting="unsafe")

    def rows(self, parts: list[Fields]) -> Fields:
        """Tokens in rows, as they come. A last row that they do not fill is padded."""
        tokens: Any = _join(parts)
        count = len(tokens[FIRST])
        if count % self.length:
            return self._padded(tokens, np.arange(count), -(-count // self.length))
        return self._shaped(tokens)

    def fitted(self, parts: list[Fields]) -> Fields:
        """Whole documents in rows: the longest first, each in the fullest row that has room."""
        tokens: Any = _join(parts)
        offsets = np.append(np.flatnonzero(tokens[FIRST]), len(tokens[FIRST]))
        sizes, starts, rows = np.diff(offsets), np.empty(len(offsets) - 1, np.int64), 0
        rooms: list[tuple[int, int]] = []  # the tokens that each row still takes, and its number
        order = (-sizes).argsort(kind="stable")
        for document, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
            if (at := bisect_left(rooms, (size, 0))) == len(rooms):
                rooms.append((self.length, rows))
                rows += 1
            room, row = rooms.pop(at)
            starts[document] = (row + 1) * self.length - room
            insort(rooms, (room - size, row))
        places = np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1])
        return self._padded(tokens, places, rows)

    def _padded(self, tokens: Fields, places: Indices, rows: int) -> Fields:
        """Rows that have the tokens at those places, and padding at all others."""
        spread = {}
        for name, values in tokens.items():
            filler = name != FIRST and self._filler(name)
            spread[name] = np.full((rows * self.length, *values.shape[1:]), filler, values.dtype)
            spread[name][places] = values
        used = np.zeros(rows * self.length, np.bool_)
        used[places] = True
        shaped = self._shaped(spread)
        return shaped | {name: shaped[name] * used.reshape(rows, -1) for name in _MADE}

    def _shaped(self, tokens: Fields) -> Fields:
        """A row starts a new segment, so that no position reaches `length`."""
        first = tokens[FIRST].copy()
        first[:: self.length] = True
        starts = np.flatnonzero(first)
        sizes = np.diff(starts, append=len(first))
        numbers = np.arange(1, len(starts) + 1) - starts.searchsorted(starts - starts % self.length)
        positions = np.arange(len(first))
        positions -= np.repeat(starts, sizes)
        made = dict(zip(_MADE, (positions, np.repeat(numbers, sizes)), strict=True))
        return {k: v.reshape(-1, self.length, *v.shape[1:]) for k, v in (tokens | made).items()}


def _join(parts: list[Fields]) -> Samples:
    if odd := next(
        (part.keys() ^ parts[0].keys() for part in parts if part.keys() != parts[0].keys()), None
    ):
        raise ValueError(
            f"field {min(odd)!r} is as long as the tokens in some documents only. Mend it, or "
            "remove it with .map(f)"
        )
    return fields.join(parts)


def _columns(documents: Samples) -> dict[str, Any]:
    if not isinstance(documents, list):
        return dict(fields.leaves(documents))
    rows = [dict(fields.leaves(fields.as_fields(each))) for each in documents]
    return {name: [row.get(name) for row in rows] for name in rows[0]}


def _sequences(column: Any, kinds: str) -> list[Array] | None:
    """Each sample's value as an array, if all are sequences of numbers of those kinds."""
    arrays = []
    for value in column if isinstance(column, list | np.ndarray | Lists) else [None]:
        array = value if type(value) is np.ndarray else fields.as_array(value)
        if array is None or not array.ndim or (array.size and array.dtype.kind not in kinds):
            return None
        arrays.append(array)
    return arrays
