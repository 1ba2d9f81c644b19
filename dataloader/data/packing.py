"""Packing documents into rows of one length.

In a lane, documents and then rows are compact: narrow integers, and a flag for each token in place
of positions and segments. That is a fifth of the bytes. `Unfold` writes the rest at the end.

The documents [5, 6] and [7, 8, 9], with an `eos` of 2, in rows of 5:

    input_ids       5 6 2 7 8    9 2 0 0 0
    flags           1 0 0 1 0    0 0 2 0 0    1 starts a document, and 2 the padding
    position_ids    0 1 2 0 1    0 1 0 0 0
    segment_ids     1 1 1 2 2    1 1 0 0 0
"""

from bisect import bisect_left, insort
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from numbers import Real
from operator import eq
from typing import Any

import numpy as np

from dataloader.data import fields, joining
from dataloader.data.batch import Array, Fields, Indices
from dataloader.data.columns import offsets_of
from dataloader.data.context import empty, notify
from dataloader.data.fields import IGNORED, Samples
from dataloader.data.stages import Transform
from dataloader.errors import ConfigError, flag, nearest, whole_number

_INTEGERS, _NUMBERS = "iu", "biuf"  # numpy's kinds
FLAGS = "position_ids"  # the flags use this name, since no field of the user's can keep it
_MADE = FLAGS, "segment_ids"
FIRST, PADDING = 1, 2  # the flags of a document's first token, and of a row's first unused one
_TOKENIZE = "For text, add .map(transforms.Tokenize(...)) before .pack"
_NARROW = np.iinfo(np.int32)
ENOUGH = 16  # documents to tell a field that goes with the tokens from one as long by chance


@dataclass
class Choice:
    """The fields that a lane packs, and how many documents they were chosen from."""

    names: tuple[str, ...] = ()
    documents: int = 0


@dataclass(frozen=True)
class Packer:
    length: int
    field: str
    eos: int | None
    split: bool
    pad: Any

    def __post_init__(self) -> None:
        whole_number("length", self.length, 1)
        if self.eos is not None:
            whole_number("eos", self.eos)
        values = self.pad.values() if isinstance(self.pad, Mapping) else [self.pad]
        if not all(isinstance(value, Real) for value in values):
            raise ConfigError(
                f'pad must be a number, or as in {{"labels": -100}}; got {self.pad!r}'
            )
        flag("split", self.split)
        if not isinstance(self.field, str):
            raise ConfigError(f"pack's field must be a name, got {self.field!r}")

    def fingerprint(self) -> str:
        return f"{self.length} of {self.field}, eos={self.eos}, split={bool(self.split)}"

    def __call__(self, documents: Samples, choice: Choice | None = None) -> Fields:
        """Their tokens, with `eos` after each document. A lane's first ones make its `choice`."""
        columns, choice = _columns(documents), choice or Choice()
        if self.field not in columns:
            hint = f". {_TOKENIZE}" if "text" in columns else ""
            raise ValueError(
                f"there is no field {self.field!r} to pack; {nearest(self.field, columns)}{hint}"
            )
        ids = _sequences(columns[self.field], _INTEGERS)
        if ids is None or any(each.ndim != 1 for each in ids):
            raise ValueError(
                f"field {self.field!r} must be a list of integers in each sample. {_TOKENIZE}"
            )
        lengths = list(map(len, ids))
        sizes = np.array(lengths) + (self.eos is not None)
        if not self.split and sizes.max() > self.length:
            raise ValueError(
                f"a document has {sizes.max()} tokens{' with eos' * (self.eos is not None)}, and a "
                f"row {self.length}. Pass split=True, raise the length, cut such documents with "
                ".map(f) or drop them with .filter(f)"
            )
        if early := choice.documents < ENOUGH:
            self._choose(choice, columns, lengths)
        tokens = {self.field: self._joined(ids, self.eos, self._filler(self.field))}
        for name in choice.names:
            other = _sequences(columns.get(name), _NUMBERS)
            if not other or list(map(len, other)) != lengths:
                raise ValueError(self._misfit(name, columns))
            tokens[name] = self._joined(other, self._filler(name), self._filler(name))
            if early and name not in self._pads and fields.has_ignored(tokens[name]):
                notify(
                    "warning",
                    f"field {name!r} holds {IGNORED}, but .pack() pads it with 0, so a model would "
                    f"train on the padding. Pass pad={{{name!r}: {IGNORED}}}",
                )
        tokens[FLAGS] = np.zeros(sizes.sum(), np.uint8)
        tokens[FLAGS][offsets_of(sizes)[:-1][sizes > 0]] = FIRST
        return tokens

    @property
    def _pads(self) -> Mapping[str, Any]:
        """One number is for the tokens alone: a token's id would be wrong in a mask."""
        return self.pad if isinstance(self.pad, Mapping) else {self.field: self.pad}

    def _filler(self, name: str) -> Any:
        return self._pads.get(name, 0)

    def _choose(self, choice: Choice, columns: dict[str, Any], lengths: list[int]) -> None:
        """Choose the fields named in `pad`, and those as long as the tokens in most documents.

        Not in all of them, because one bad document must not decide that a field is left out.
        """
        shares = {
            name: sum(map(eq, _lengths(column), lengths)) / len(lengths)
            for name, column in columns.items()
        } | dict.fromkeys(self._pads, 1.0)
        others = [name for name in shares if name != self.field and name not in _MADE]
        names = tuple(name for name in others if shares[name] > 0.5)
        changed = set(names) ^ set(choice.names) if choice.documents else set()
        if unclear := changed | {name for name in others if shares[name] == 0.5}:
            # A ConfigError is never skipped. A wrong guess would lose a field, or good documents.
            name = min(unclear)
            raise ConfigError(
                f"field {name!r} is as long as {self.field!r} in only some of the first documents. "
                f"To pack it, name it, as in pad={{{name!r}: 0}}, or {IGNORED} for labels; to "
                "leave it out, remove it with .map(f)"
            )
        choice.names, choice.documents = choice.names or names, choice.documents + len(lengths)

    def _misfit(self, name: str, columns: dict[str, Any]) -> str:
        message = f"field {name!r} must be numbers, as many as {self.field!r} has"
        if name not in self._pads:
            return f"{message}, as in other documents. To leave it out, remove it with .map(f)"
        if name not in columns:
            return f"there is no field {name!r} to pack; {nearest(name, columns)}"
        return message

    def _joined(self, arrays: list[Array], end: Any, filler: Any) -> Array:
        """In int32 if that holds the values, `end` and `filler`."""
        dtype = np.result_type(*{each.dtype for each in arrays if each.size} or [np.int32])
        if self.eos is not None:
            after = np.full(
                (1, *arrays[0].shape[1:]), end, dtype if dtype.kind == "f" else np.int64
            )
            arrays = [part for each in arrays for part in (each, after)]
        if dtype.kind == "f":
            return np.concatenate(arrays, dtype=dtype, casting="unsafe")
        extremes = [end or 0, filler]
        if not np.can_cast(dtype, np.int32):
            arrays = [np.concatenate(arrays, dtype=np.int64, casting="unsafe")]
            extremes += arrays[0].min(initial=0), arrays[0].max(initial=0)
        fits = _NARROW.min <= min(extremes) and max(extremes) <= _NARROW.max
        return np.concatenate(arrays, dtype=np.int32 if fits else np.int64, casting="unsafe")

    def rows(self, parts: list[Fields]) -> Fields:
        """Tokens in rows, as they come. A last row that they do not fill is padded."""
        tokens: Any = joining.join(parts)
        rows, rest = divmod(count := len(tokens[FLAGS]), self.length)
        if rest:
            return self._padded(tokens, np.arange(count), np.array([self.length] * rows + [rest]))
        return {
            name: each.reshape(rows, self.length, *each.shape[1:]) for name, each in tokens.items()
        }

    def fitted(self, parts: list[Fields]) -> Fields:
        """Whole documents in rows: the longest first, each in the fullest row that has room."""
        tokens: Any = joining.join(parts)
        offsets = np.append(np.flatnonzero(tokens[FLAGS]), len(tokens[FLAGS]))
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
        used = [self.length - room for room, _ in sorted(rooms, key=lambda each: each[1])]
        return self._padded(tokens, places, np.array(used))

    def _padded(self, tokens: Fields, places: Indices, used: Indices) -> Fields:
        """Rows that have the tokens at those places. Each is padded beyond what it has `used`."""
        rows = {}
        for name, values in tokens.items():
            filler, rest = 0 if name == FLAGS else self._filler(name), values.shape[1:]
            rows[name] = np.full((len(used), self.length, *rest), filler, values.dtype)
            rows[name].reshape(-1, *rest)[places] = values
        short = np.flatnonzero(used < self.length)
        rows[FLAGS][short, used[short]] = PADDING
        return rows


class Unfold(Transform):
    """From compact rows to the fields that `pack` promises."""

    level = "fields"
    random = False
    rowwise = _reads_only = True
    __name__ = "pack"

    def apply(self, value: Fields, /) -> Fields:
        rows = {name: _widened(column) for name, column in value.items() if name != FLAGS}
        shape, flags = value[FLAGS].shape, value[FLAGS].ravel()
        begins = flags != 0
        # A row starts a new segment, so that no position reaches its length.
        begins[:: shape[1]] = True
        starts = np.flatnonzero(begins)
        sizes, columns = np.append(starts[1:], len(flags)) - starts, starts % shape[1]
        numbers = np.arange(1, len(starts) + 1) - starts.searchsorted(starts - columns)
        numbers[flags[starts] == PADDING] = 0
        narrow = np.min_scalar_type(shape[1])  # which is quicker to repeat, and to subtract
        segments = np.repeat(numbers.astype(narrow), sizes).reshape(shape)
        positions = np.repeat(columns.astype(narrow), sizes).reshape(shape)
        np.subtract(np.arange(shape[1], dtype=narrow), positions, out=positions)
        if not numbers.all():
            positions *= segments > 0
        return rows | dict(zip(_MADE, map(_widened, (positions, segments)), strict=True))


def _widened(column: Any) -> Any:
    if isinstance(column, list):  # in a mix whose sources have different fields
        return list(map(_widened, column))
    if not isinstance(column, np.ndarray):
        return column
    wide = empty(column.shape, column.dtype if column.dtype.kind == "f" else np.int64)
    wide[...] = column
    return wide


def _columns(documents: Samples) -> dict[str, Any]:
    if not isinstance(documents, list):
        return dict(fields.leaves(documents))
    rows = [dict(fields.leaves(fields.as_fields(each))) for each in documents]
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(chain(*rows))}


def _as_sequence(value: Any, kinds: str) -> Array | None:
    """One sample's value as an array, if it is empty or a sequence of numbers of those kinds."""
    array = value if type(value) is np.ndarray else fields.as_array(value)
    if array is None or not array.ndim or (array.size and array.dtype.kind not in kinds):
        return None
    return array


def _lengths(column: Any) -> list[int | None]:
    """Of each sample's value; None where that could not be packed."""
    arrays = (_as_sequence(each, _NUMBERS) for each in (column if fields.is_column(column) else ()))
    return [None if each is None else len(each) for each in arrays]


def _sequences(column: Any, kinds: str) -> list[Array] | None:
    """Each sample's value as an array, if all are sequences of numbers of those kinds."""
    if type(column) is list and set(map(type, column)) == {np.ndarray}:  # usual, and quick
        forms = {(each.dtype, each.ndim) for each in column}
        if all(ndim and dtype.kind in kinds for dtype, ndim in forms):
            return column
    if not fields.is_column(column):
        return None
    arrays = []
    for value in column:
        if (array := _as_sequence(value, kinds)) is None:
            return None
        arrays.append(array)
    return arrays
