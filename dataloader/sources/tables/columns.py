"""The one rule that turns Arrow columns into fields."""

import marshal
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from dataloader.data.columns import Lists, offsets_of, part
from dataloader.data.fields import unpack
from dataloader.data.structs import column_of
from dataloader.errors import require


@cache
def arrow(part: str = "") -> Any:
    """pyarrow, or one of its modules."""
    return require(f"pyarrow.{part}" if part else "pyarrow", "tables")


def is_list(kind: Any) -> bool:
    pa = arrow()
    views = pa.ListViewType | pa.LargeListViewType
    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    return isinstance(kind, lists | views) and not pa.types.is_map(kind)


def plain(array: Any) -> Any:
    """`array` without its encoding, and with decimals as numbers."""
    pa, kind = arrow(), array.type
    if isinstance(array, pa.ChunkedArray):
        return plain(array.chunk(0) if array.num_chunks == 1 else array.combine_chunks())
    if isinstance(kind, pa.BaseExtensionType):
        return plain(array.storage)
    if pa.types.is_dictionary(kind):
        return plain(array.dictionary_decode())
    if pa.types.is_map(kind):
        entry = pa.struct([kind.key_field.with_name("key"), kind.item_field.with_name("value")])
        return array.cast(pa.list_(entry))
    if pa.types.is_decimal(kind):
        # Arrow's direct cast to float64 is not correctly rounded.
        return array.cast(pa.int64()) if kind.scale <= 0 else array.cast("str").cast("float64")
    return array


def leaves(array: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The flat arrays in a column, by dotted name. A list's items go by the list's name."""
    array = plain(array)
    if arrow().types.is_struct(array.type):
        for member, child in zip(array.type, array.flatten(), strict=True):
            yield from leaves(child, f"{name}.{member.name}")
    elif is_list(array.type):
        yield from leaves(_items(array), name)
    else:
        yield name, array


def _items(array: Any) -> Any:
    if array.null_count and (width := getattr(array.type, "list_size", 0)):
        array = array.fill_null(arrow().scalar([None] * width, array.type))
    return array.flatten()


def _offsets(array: Any) -> Any:
    lengths = array.value_lengths()
    return offsets_of((lengths.fill_null(0) if array.null_count else lengths).to_numpy())


def _with_nulls(rows: list[Any], array: Any) -> list[Any]:
    for row in arrow("compute").indices_nonzero(array.is_null()).to_pylist():
        rows[row] = None
    return rows


def has_no_null(kind: Any) -> bool:
    """Whether numpy's type for `kind` lacks a value that means "missing"."""
    return bool(arrow().types.is_integer(kind) or arrow().types.is_boolean(kind))


@dataclass
class Rule:
    """What is settled for a whole dataset, so that its fields have one type in every batch."""

    fill: Mapping[str, Any]
    offsets: bool = False  # list columns are to arrive as values and offsets
    widened: set[str] = field(default_factory=set)  # integers and booleans with a null somewhere
    tensors: set[str] = field(default_factory=set)  # structs of each row's `data` and `shape`
    # Columns that hold Python values, as `marshal` writes them, and the types that come nearest.
    marshalled: dict[str, Any] = field(default_factory=dict)

    def convert(self, array: Any, name: str) -> Any:
        pa, is_map, array = arrow(), arrow().types.is_map(array.type), plain(array)
        if name in self.marshalled:
            values = [data and marshal.loads(data) for data in self._flat(array, name)]
            return column_of(values, self._form(self.marshalled[name], name))
        if pa.types.is_struct(array.type):
            members = zip(array.type.names, array.flatten(), strict=True)
            columns = {key: self.convert(child, f"{name}.{key}") for key, child in members}
            if name not in self.tensors:
                return columns
            rows = zip(columns["data"], columns["shape"], strict=True)
            return [
                None if data is None else data.reshape(shape.astype(int)) for data, shape in rows
            ]
        if not is_list(array.type):
            return self._flat(array, name)
        if pa.types.is_struct(array.type.value_type) and not (self.offsets or is_map):
            return column_of(self._values(array, name), self._form(array.type, name))
        return self._lists(array, name)

    def _lists(self, array: Any, name: str) -> Any:
        items, size = replace(self, offsets=False).convert(_items(array), name), len(array)
        items = unpack({name: items})[name]  # type: ignore[call-overload]
        if (width := getattr(array.type, "list_size", None)) is not None:
            if isinstance(items, np.ndarray):
                return items.reshape(size, width, *items.shape[1:])
            return [part(items, row * width, (row + 1) * width) for row in range(size)]
        lists = Lists(items, _offsets(array), self.offsets)
        if self.offsets or (isinstance(items, np.ndarray) and not array.null_count):
            return lists
        return _with_nulls(list(lists), array)

    def _values(self, array: Any, name: str) -> list[Any]:
        """Python's values for a column, but numpy's for times, which can travel to the trainer."""
        pa, array, rows = arrow(), plain(array), list[Any]()
        if pa.types.is_struct(array.type):
            rows = [{} for _ in range(len(array))]
            for key, child in zip(array.type.names, array.flatten(), strict=True):
                for row, value in zip(rows, self._values(child, f"{name}.{key}"), strict=True):
                    row[key] = value
        elif is_list(array.type):
            items = self._values(array.flatten(), name)
            rows = [items[start:stop] for start, stop in pairwise(_offsets(array).tolist())]
        else:
            array = array.fill_null(self.fill[name]) if name in self.fill else array
            rows = (
                [*self._flat(array, name)] if pa.types.is_temporal(array.type) else array.tolist()
            )
        return _with_nulls(rows, array)

    def _form(self, kind: Any, name: str) -> Any:
        """What `convert` makes of a type, in the terms of `column_of`."""
        kind = (empty := plain(arrow().nulls(0, kind))).type
        if arrow().types.is_struct(kind):
            return {each.name: self._form(each.type, f"{name}.{each.name}") for each in kind}
        if is_list(kind):
            return [self._form(kind.value_type, name), getattr(kind, "list_size", 0)]
        return column.dtype.str if type(column := self._flat(empty, name)) is np.ndarray else None

    def _flat(self, array: Any, name: str) -> Any:
        pa, kind = arrow(), array.type
        if name in self.fill:
            array = array.fill_null(self.fill[name])
        elif name in self.widened:
            try:
                array = array.cast(pa.float64())
            except pa.ArrowInvalid as error:
                raise ValueError(
                    f"it has nulls, and integers that would lose digits as float64 ({error}). "
                    f"Keep it whole with a value for the nulls, as in fill={{{name!r}: 0}}"
                ) from None
        elif array.null_count and has_no_null(kind):
            raise ValueError(f"it has a null that its metadata denies; give fill={{{name!r}: 0}}")
        if pa.types.is_time(kind):
            array = arrow("compute").subtract(array, pa.scalar(0, kind))  # the time since midnight
        elif not pa.types.is_primitive(kind) or pa.types.is_null(kind):
            return array.to_pylist()
        values = array.to_numpy(zero_copy_only=False)
        values.flags.writeable = False  # so that the loader need not copy it
        return values
