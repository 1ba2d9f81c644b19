"""Conditions on columns, written as pyarrow and pandas write them."""

from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from typing import Any

import msgspec

from dataloader.errors import ConfigError
from dataloader.sources.tables.columns import arrow, plain
from dataloader.sources.tables.table import errors_at

Filters = list[list[tuple[str, str, Any]]]  # a row passes if all of any one list holds
_MANY = (list, tuple, set, frozenset, range)
_TESTS = {
    "=": "equal",
    "==": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
    "in": "is_in",
    "not in": "is_in",
}


def parse(filters: Any) -> Filters:
    given = filters
    if isinstance(filters, Mapping):
        filters = [(k, "in" if isinstance(v, _MANY) else "=", v) for k, v in filters.items()]
    if filters is None or (isinstance(filters, list | tuple) and not filters):
        return []
    for nested in [[filters]], [filters], filters:  # a condition, a list of them, or several lists
        with suppress(msgspec.ValidationError):
            parsed = msgspec.convert(nested, Filters)
            if all(each and all(map(_is_known, each)) for each in parsed):
                return parsed
    raise ConfigError(
        'filters must look like [("year", ">=", 2024), ("shop", "in", ["a", "b"])] or '
        f'{{"year": 2024}}, with the operators {", ".join(_TESTS)}; got {given!r}'
    )


def _is_known(condition: tuple[str, str, Any]) -> bool:
    _, test, wanted = condition
    return test in _TESTS and test.endswith("in") == isinstance(wanted, _MANY)


def passing(filters: Filters, columns: Mapping[str, Any], size: int) -> Any:
    """Which rows pass. A condition on a column that is not given counts as met."""
    pc, everything = arrow("compute"), arrow().repeat(True, size)
    masks = (
        reduce(pc.and_, (_test(columns[c[0]], *c) for c in each if c[0] in columns), everything)
        for each in filters
    )
    return reduce(pc.or_, masks)


def _test(array: Any, name: str, test: str, value: Any) -> Any:
    pa, pc = arrow(), arrow("compute")
    with errors_at(f"cannot apply the filter {(name, test, value)!r} to a column of {array.type}"):
        array = plain(array)
        if value is None and test in ("=", "==", "!="):
            return array.is_valid() if test == "!=" else array.is_null()
        values = pa.array(list(value) if test.endswith("in") else [value])
        if pa.types.is_string(values.type) or pa.types.is_null(values.type):
            values = values.cast(array.type)  # a config has only text for a date
        elif pa.types.is_string(array.type) and pa.types.is_date(values.type):
            values = values.cast(array.type)  # and so has a folder's name
        elif pa.types.is_decimal(values.type):
            values = plain(values)
        if test == "not in":
            return pc.and_(pc.invert(pc.is_in(array, values)), array.is_valid())
        operand = values if test == "in" else values[0]
        return getattr(pc, _TESTS[test])(array, operand).fill_null(False)
