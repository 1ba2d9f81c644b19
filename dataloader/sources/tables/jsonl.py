"""Files of one JSON object per line, or of one array of them."""

import json
import marshal
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from types import NoneType
from typing import Any

import msgspec

from dataloader.errors import ConfigError, flag
from dataloader.sources.files.file import Paths
from dataloader.sources.files.storage import Storage
from dataloader.sources.tables import formats
from dataloader.sources.tables.columns import Rule, arrow, is_list
from dataloader.sources.tables.surveyed import Chunk, TextTable
from dataloader.sources.tables.table import errors_at
from dataloader.sources.text import lines

MAX_KEYS = 128  # objects in a list that have more, all told, are maps and not structs
_ARRAY = re.compile(rb"(\xef\xbb\xbf)?\s*\[")
_CONSTANTS = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": None}  # as pandas means NaN
_TYPES = {str: "string", float: "float64", int: "int64", bool: "bool", NoneType: "null"}
_AS_WRITTEN = "To take its values as they are, give types={%r: 'json'}; columns= leaves it out"


def _is_utf8(texts: Iterable[str]) -> bool:
    """JSON can hold a lone surrogate, such as half an emoji, and Arrow cannot."""
    with suppress(UnicodeError):
        return "".join(texts).encode() is not None
    return False


class Shape:
    """What has been seen under one key. `parts` has its members by key, or its items under None."""

    def __init__(self, absent: bool = False) -> None:
        self.kinds, self.parts = set[type]([NoneType] * absent), dict[Any, Shape]()
        self.largest, self.odd = 0, False  # odd values are those that no type of Arrow's holds

    def learn(self, values: list[Any], loose: bool = False) -> None:
        """`loose` is for what is inside a list of objects, where types may be mixed."""
        late, kinds = bool(self.kinds), set(map(type, values))
        mixed = (
            len({float if kind is int else kind for kind in self.kinds | kinds} - {NoneType}) > 1
        )
        if mixed and not loose:
            raise ValueError(f"{values[0]!r:.60} and the values before it are not of one type")
        self.kinds |= kinds
        of: dict[type, list[Any]] = dict.fromkeys(kinds, values)
        if len(kinds) > 1:
            of = {kind: [value for value in values if type(value) is kind] for kind in kinds}
        keys = self.parts | dict.fromkeys(chain(*of.get(dict, ())))
        self.largest = max(self.largest, max(of.get(int, [0])), ~min(of.get(int, [0])))
        self.odd |= mixed or self.largest > (2**53 if float in self.kinds else 2**63 - 1)
        self.odd |= loose and len(keys) > MAX_KEYS
        self.odd |= not _is_utf8(of.get(str) or filter(None, keys))
        if list in kinds and not self.odd:
            items, flat = self.parts.setdefault(None, Shape()), list(chain(*of[list]))
            first = next((item for item in flat if item is not None), None)
            items.learn(flat, loose or dict in (type(first), *items.kinds))
        for key in keys if dict in self.kinds and not self.odd else ():
            members = [None if value is None else value.get(key) for value in values]
            self.parts.setdefault(key, Shape(late)).learn(members, loose)

    def kind(self, name: str, rule: Rule) -> Any:
        """Its Arrow type, with binary, which JSON lacks, for odd values. It may widen the rule."""
        is_widened = NoneType in self.kinds and self.kinds & {int, bool} and name not in rule.fill
        if self.odd or (is_widened and self.largest > 2**53):
            return arrow().binary()
        if list in self.kinds:
            return arrow().list_(self.parts[None].kind(name, rule))
        if dict in self.kinds:
            return arrow().struct({k: v.kind(f"{name}.{k}", rule) for k, v in self.parts.items()})
        if is_widened:
            rule.widened.add(name)
        return arrow().type_for_alias(next((_TYPES[k] for k in _TYPES if k in self.kinds), "null"))


class JSONL(TextTable):
    """Files of one JSON object per line, or of one array of objects, compressed or not.

    Args:
        paths: A file, a folder, a pattern, a URL or a list of them.
        columns: The keys to read; all by default.
        types: Types for columns, as in `{"id": "uint64"}`. "json" takes any values as they are.
        fill: Values for nulls and missing keys, as in `{"age": -1}`.
        scan: False opens no file in advance. Rows are then as Python's `json` gives them, a bad
            line is a bad sample, and there is no `len`.
    """

    _instead = "Pass scan=False to start at once"
    _too_long = "If it is a JSON array, write its objects one to a line, as `jq -c '.[]'` does"

    def __init__(
        self,
        paths: Paths,
        *,
        columns: Sequence[str] | None = None,
        types: Mapping[str, Any] | None = None,
        fill: Mapping[str, Any] | None = None,
        scan: bool = True,
        storage_options: Mapping[str, Any] | None = None,
        cache: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        if not scan:
            raise ConfigError(f"{type(self).__name__} extends JSONL, so it needs scan=True")
        pa, storage = arrow(), Storage(storage_options, cache, cache_limit)
        given = types.items() if isinstance(types, Mapping) else ()
        raw = {name: pa.binary() for name, kind in given if str(kind) == "json"}
        super().__init__(
            paths, lines.JSON_SUFFIXES, storage, columns, dict(given) | raw or types, fill
        )
        rule, self._late, self._rule.marshalled = self._rule, False, raw
        self._shapes = {name: Shape() for name in self._types}
        self._unseen = set(self._types)
        sizes, suspects = self._survey()
        folders = self._all_folders() if self._unseen else ()
        for name in self._unseen.intersection(chain(*folders)):
            del self._shapes[name]  # its folders give it
            if name in rule.marshalled:  # "json" takes values as written, and a folder's are text
                del rule.marshalled[name]
                self._types[name] = pa.string()
        kinds = {n: self._stored(s.kind(n, rule), n) for n, s in self._shapes.items()}
        rule.fill = {
            n: marshal.dumps(v) if n in rule.marshalled else v for n, v in rule.fill.items()
        }
        self._settle(pa.schema(kinds), sizes, suspects)
        del self._shapes, self._late, self._unseen

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        if cls is not JSONL or flag("scan", options.pop("scan", True)):
            return super().__new__(cls)
        if options.pop("types", None) or options.pop("fill", None):
            raise ConfigError("with scan=False there are no types= or fill=; convert with .map(f)")
        return lines.JSONLines(*arguments, **options)

    __new__.__wrapped__ = __init__  # type: ignore[attr-defined]  # its signature, for configs

    def _stored(self, kind: Any, name: str) -> Any:
        """Odd values are marshalled. So are lists of objects, to which Arrow would add keys."""
        pa, item = arrow(), kind
        if pa.types.is_struct(kind):
            return pa.struct({f.name: self._stored(f.type, f"{name}.{f.name}") for f in kind})
        while is_list(item):
            item = item.value_type
        filled = any(leaf.startswith(f"{name}.") for leaf in self._rule.fill)  # which needs Arrow
        if item == pa.binary() or (pa.types.is_struct(item) and not filled):
            self._rule.marshalled[name], kind = kind, pa.binary()
        return kind

    def _end(self, file: int, data: bytes) -> int:
        return 0 if _ARRAY.match(data) else data.rfind(b"\n") + 1

    def _records(self, chunk: Chunk) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each object, and where it is."""
        file = self._file(chunk.file)
        if not chunk.start and _ARRAY.match(chunk.data):
            with errors_at(f"{file}, which begins a JSON array in line 1"):
                values = enumerate(lines.parse_json(chunk.data, _CONSTANTS.get), 1)
                yield from ((f"{file}, element {n}", lines.as_object(v)) for n, v in values)
            return
        for line, text in enumerate(chunk.data.splitlines(), chunk.line):
            if text.strip(b"\xef\xbb\xbf \t"):
                with errors_at(place := f"{file}, line {line}", lines.ONE_OBJECT):
                    yield place, lines.as_object(lines.parse_json(text, _CONSTANTS.get))

    def _objects(self, chunk: Chunk) -> list[dict[str, Any]]:
        with suppress(ValueError, RecursionError):
            return msgspec.json.Decoder(dict).decode_lines(chunk.data)
        return [row for _, row in self._records(chunk)]

    def _learn(self, chunk: Chunk) -> tuple[int, set[str]]:
        rows, nulls = self._objects(chunk), set()
        self._unseen.difference_update(keys := dict.fromkeys(chain(*rows)))
        for name in self._shapes | keys:
            self._shapes.setdefault(name, Shape(self._late))
            try:
                nulls |= self._learn_key(rows, name) if name in (self._wanted or [name]) else set()
            except (ValueError, TypeError, OverflowError, NotImplementedError):
                for place, row in self._records(chunk):  # again, to find the line
                    with errors_at(f"{place}, key {name!r}", _AS_WRITTEN % name):
                        self._learn_key([row], name)
                with errors_at(f"{self._line(chunk)} or later, key {name!r}", _AS_WRITTEN % name):
                    raise
        self._late |= bool(rows)
        return len(rows), nulls

    def _learn_key(self, rows: list[dict[str, Any]], name: str) -> set[str]:
        if name not in self._types:
            self._shapes[name].learn([row.get(name) for row in rows])
        elif self._types[name] != "string" or _is_utf8(str(row.get(name)) for row in rows):
            return formats.suspects(arrow().table(self._columns(rows, {name: self._types[name]})))
        else:
            self._types[name] = self._rule.marshalled[name] = arrow().binary()
        return set()

    def _parse(self, chunk: Chunk, names: list[str]) -> tuple[int, dict[str, Any]]:
        rows = self._objects(chunk)
        return len(rows), self._columns(rows, {n: self._schema.field(n).type for n in names})

    def _columns(self, rows: list[Any], kinds: dict[str, Any], prefix: str = "") -> dict[str, Any]:
        return {k: self._array([row.get(k) for row in rows], kinds[k], prefix + k) for k in kinds}

    def _array(self, values: list[Any], kind: Any, name: str) -> Any:
        pa = arrow()
        if self._types.get(name) == "string":  # as for ids, of which some are written as numbers
            values = [v if isinstance(v, str | None) else json.dumps(v) for v in values]
        if name in self._rule.marshalled:
            return pa.array([None if v is None else marshal.dumps(v) for v in values], kind)
        if name in self._types:  # given the type, pa.array would cut 1.5 to 1, where a cast refuses
            with suppress(OverflowError, pa.ArrowException):
                return pa.array(values, from_pandas=True).cast(kind)
            # Arrow's JSON reader takes more than a cast: times with and without zones, uint64.
            text = "".join(f"{json.dumps({name: value})}\n" for value in values).encode()
            reader, only = arrow("json"), pa.schema({name: kind})
            options = reader.ReadOptions(False, len(text) + 1), reader.ParseOptions(only)
            options[1].unexpected_field_behavior = "ignore"
            return reader.read_json(pa.BufferReader(text), *options)[name]
        if pa.types.is_struct(kind) and kind.num_fields:
            kinds = {member.name: member.type for member in kind}
            members = self._columns([value or {} for value in values], kinds, f"{name}.")
            return pa.table(members).to_struct_array()
        return pa.array(values, kind)
