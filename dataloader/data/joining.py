"""Joining several runs of samples into one, in either of their two forms."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataloader.data import columns as packed
from dataloader.data.batch import Fields, Indices
from dataloader.data.context import empty
from dataloader.data.fields import (
    ARRAYS,
    Ragged,
    Samples,
    count,
    is_column,
    leaves,
    map_leaves,
    split,
)


def join(parts: Sequence[Samples], rows: Indices | None = None) -> Samples:
    """The samples of all parts; or only those `rows`, counted across them."""
    if len(parts) == 1 and rows is None:
        return parts[0]

    def arrange(column: Any) -> Any:
        return column if rows is None or not is_column(column) else packed.pick(column, rows)

    columns = [part for part in parts if not isinstance(part, list)]
    if columns and len(columns) == len(parts):  # each is arranged while it is in the CPU's cache
        return map_leaves(lambda *leaves: arrange(_join_columns(*leaves)), *columns)
    return list(arrange([sample for part in parts for sample in split(part)]))


def alike(parts: Sequence[Samples]) -> bool:
    """Whether all are the same arrays, apart from their number of rows and their values."""

    def form(part: Any) -> list[Any]:
        return [(name, array.dtype, array.shape[1:], array.ndim) for name, array in part.items()]

    if not all(
        type(part) is dict and ARRAYS.issuperset(map(type, part.values())) for part in parts
    ):
        return False
    first = form(parts[0])
    return all(ndim for *_, ndim in first) and all(form(part) == first for part in parts[1:])


def concatenated(parts: Sequence[Any]) -> Fields:
    """Parts that are `alike`, in the outgoing memory."""
    rows = sum(map(count, parts))
    return {
        name: np.concatenate(
            [part[name] for part in parts], out=empty((rows, *a.shape[1:]), a.dtype)
        )
        for name, a in parts[0].items()
    }


def join_sparse(parts: Sequence[Samples], rows: Indices | None = None) -> Samples:
    """Like `join`, but parts whose fields differ become a list."""
    names = {None if isinstance(p, list) else frozenset(n for n, _ in leaves(p)) for p in parts}
    return join(parts if len(names) == 1 else [split(part) for part in parts], rows)


def scattered(parts: Sequence[Any], places: Indices) -> Samples:
    """The samples of all parts, each at its place. If their fields differ, they become a list."""
    if not alike(parts):
        return join_sparse(parts, places.argsort())
    result = {name: np.empty((len(places), *a.shape[1:]), a.dtype) for name, a in parts[0].items()}
    for part in parts:
        here, places = places[: (rows := count(part))], places[rows:]
        for name, array in part.items():
            result[name][here] = array
    return result


def _join_columns(*columns: Any) -> Any:
    if not is_column(columns[0]):
        return columns[0]
    kinds = set(map(type, columns))
    arrays = all(issubclass(kind, np.ndarray) for kind in kinds)
    if Ragged in kinds or (arrays and len({column.shape[1:] for column in columns}) > 1):
        return Ragged(itertools.chain(*columns))
    return packed.concatenate(columns)
