"""What Hive, CSV and JSONL share: shards of known size, read as blocks of Arrow columns."""

import os
from abc import abstractmethod
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, TypeVar

import numpy as np

from dataloader.data import background
from dataloader.data.batch import Fields
from dataloader.data.columns import part, with_blocks
from dataloader.data.failure import printable
from dataloader.data.file_order import FileOrder
from dataloader.data.memory import weigh
from dataloader.data.streams import PackedStream, Resident, Strata
from dataloader.errors import ConfigError, Error, nearest, redacted
from dataloader.sources.files.file import File, Paths, is_url
from dataloader.sources.files.remote import scratch
from dataloader.sources.files.storage import Storage
from dataloader.sources.tables import partitions
from dataloader.sources.tables.columns import Rule, arrow, has_no_null, leaves
from dataloader.sources.tables.rearranged import ResidentTable, TableStrata

Blocks = Generator[Any, None, None]  # Arrow tables
T = TypeVar("T")
WEIGHED_SHARDS, WEIGHED_ROWS = 3, 256  # from which a row's size in memory is estimated
AHEAD = 16  # remote shards that begin to download while one is read


class Table(PackedStream):
    """A subclass surveys its files, calls `_settle`, and writes `_blocks` and `_place`."""

    rowwise = True
    _has_numbers = False

    @scratch.keeping()
    def __init__(
        self,
        root: Paths,
        suffixes: Collection[str],
        storage: Storage,
        columns: Sequence[str] | None,
        types: Mapping[str, Any] | None,
        fill: Mapping[str, Any] | None,
    ) -> None:
        paths = storage.find(root, suffixes)
        for option, value in {"types": types, "fill": fill}.items():
            if value is not None and not isinstance(value, Mapping):
                raise ConfigError(f"{option} must map column names to values, got {value!r}")
        self._wanted = None
        if columns is not None:
            self._wanted = [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))
            if not self._wanted:
                raise ConfigError("columns is empty; leave it out to read every column")
        self._types = {name: _type(name, kind) for name, kind in (types or {}).items()}
        self._rule = Rule(dict(fill or {}))
        self._paths = np.array([os.fsencode(path) for path in paths])  # workers share an array
        self._file_order, self._depth = FileOrder.of(paths), partitions.depth_of(root)
        self._keys: dict[str, Any] = {}  # the types of the columns that folders give
        self._storage, self._remote = storage, any(map(is_url, paths))
        self._corrections = [f"it took {redacted(p)!r} for data" for p in paths.passed_over[:1]]
        self._cursor: _Cursor | None = None

    @abstractmethod
    def _blocks(self, shard: int, names: list[str]) -> Blocks:
        """A shard's rows, with at least those of `names` that its file has."""

    @abstractmethod
    def _place(self, shard: int) -> str:
        """Where a shard is, for a message."""

    def _file(self, number: int) -> File:
        return self._storage.file(os.fsdecode(self._paths[number]), pinned=True)

    def _folders(self, file: int) -> dict[str, str | None]:
        """The partition keys and values that the `key=value` folders above a file give it."""
        return partitions.keys_of(os.fsdecode(self._paths[file]), self._depth)

    def _all_folders(self) -> list[dict[str, str | None]]:
        return [self._folders(file) for file in range(len(self._paths))]

    def _add_key(self, key: str, values: list[str | None]) -> Any:
        """Make a column of a partition key, given its value for each file. Returns those, typed."""
        with errors_at(f"the folders named {key}=", "Change types="):
            array = partitions.typed(values, self._types.get(key))
        self._keys[key] = array.type
        return array

    def _key_values(self, file: int, names: Iterable[str]) -> dict[str, Any]:
        """A file's value for each of those that is a partition key, as an Arrow scalar."""
        keys = [name for name in names if name in self._keys]
        folders = self._folders(file) if keys else {}
        return {k: arrow().scalar(folders.get(k), "string").cast(self._keys[k]) for k in keys}

    def _correct(self, why: str) -> None:
        """Note why states of version 1 counted other samples."""
        if why not in self._corrections:
            self._corrections.append(why)

    def _settle(self, found: Any, sizes: list[int], suspects: Sequence[Collection[str]]) -> None:
        """Fix the fields and their types. `suspects` are each shard's columns that may be null."""
        pa = arrow()
        if not sum(sizes):
            others = f" and {len(self._paths) - 1} more" if len(self._paths) > 1 else ""
            raise ConfigError(f"there are no rows in {self._file(0)}{others}")
        check_names("columns", self._wanted or (), found.names)
        check_names("types", self._types, found.names)
        kinds = dict(zip(found.names, found.types, strict=True)) | self._types
        self._schema = pa.schema([(name, kinds[name]) for name in self._wanted or found.names])
        self._sizes, self.shards = np.array(sizes, np.int64), len(sizes)

        flat = {f.name: dict(leaves(pa.nulls(0, f.type), f.name)) for f in self._schema}
        empties = {leaf: array for each in flat.values() for leaf, array in each.items()}
        self._has_numbers = any(pa.types.is_primitive(each.type) for each in empties.values())
        check_names("fill", self._rule.fill, {*empties, *(kinds.keys() - flat.keys())})
        self._rule.fill = {
            leaf: _filler(leaf, value, empties[leaf].type)
            for leaf, value in self._rule.fill.items()
            if leaf in empties
        }
        unsure = {
            name: {leaf for leaf in each if has_no_null(each[leaf].type)} - self._rule.fill.keys()
            for name, each in flat.items()
        }
        for shard, names in enumerate(suspects):
            self._find_nulls(shard, {n: unsure[n] for n in names if unsure.get(n)})

    def _find_nulls(self, shard: int, unsure: dict[str, set[str]]) -> None:
        """Widen the leaves that have a null in this shard, and take them out of `unsure`."""
        if not unsure:
            return
        with closing(self._blocks(shard, list(unsure))) as blocks:
            for block in blocks:
                for name, waiting in unsure.items():
                    with errors_at(f"{self._place(shard)}, column {name!r}"):
                        flat = leaves(column(block, self._schema.field(name)), name)
                        found = waiting & {leaf for leaf, array in flat if array.null_count}
                    self._rule.widened |= found
                    waiting -= found
                if not any(unsure.values()):
                    return

    def fingerprint(self) -> str:
        """Changes when rows move between shards, which would change a resumed epoch."""
        return str(sum(shard * size for shard, size in enumerate(self._sizes.tolist(), 1)))

    def size(self) -> int:
        return int(self._sizes.sum())

    def shard_size(self, shard: int) -> int:
        return int(self._sizes[shard])

    def open(self, shard: int) -> None:
        self._cursor = _Cursor(shard, self._blocks(shard, self._schema.names))

    def _prefetch(self) -> None:
        cursor = self._opened()
        cursor.blocks = background.started(cursor.blocks)

    def _in_turn(self, shards: Iterable[Iterator[T]]) -> Iterable[Iterator[T]]:
        """The same readers. Behind URLs, the next few begin while one is used."""
        return background.ahead(map(background.started, shards), AHEAD) if self._remote else shards

    def skip(self, count: int) -> None:
        self._opened().at += count

    def next_packed(self, count: int, /) -> Fields | None:
        cursor = self._opened()
        while cursor.at >= cursor.stop:
            cursor.fields = {}
            if (block := next(cursor.blocks, None)) is None:
                self._check_size(cursor.shard, cursor.stop)
                return None
            cursor.start, cursor.stop = cursor.stop, cursor.stop + block.num_rows
            if cursor.at < cursor.stop:
                cursor.fields = self._convert(block, cursor.shard)
        start, cursor.at = cursor.at - cursor.start, min(cursor.at + count, cursor.stop)
        stop = cursor.at - cursor.start
        return {name: part(values, start, stop) for name, values in cursor.fields.items()}

    def _convert(self, block: Any, shard: int, ready: Fields | None = None) -> Fields:
        """`ready` has columns that are converted already."""
        result = {}
        for field in self._schema:
            try:
                if ready and field.name in ready:
                    result[field.name] = ready[field.name]
                else:
                    result[field.name] = self._rule.convert(column(block, field), field.name)
            except Exception:
                with errors_at(f"{self._place(shard)}, column {field.name!r}", _CHOOSE):
                    raise
        return with_blocks(result)

    def _check_size(self, shard: int, found: int) -> None:
        if found != self._sizes[shard]:
            raise OSError(f"{self._place(shard)} changed after it was first read")

    def _typed_blocks(self, shard: int) -> Blocks:
        """A shard's rows, in the dataset's columns and types."""
        rows = 0
        for block in self._blocks(shard, self._schema.names):
            with errors_at(self._place(shard), _CHOOSE):
                arrays = [column(block, field) for field in self._schema]
            rows += block.num_rows
            yield arrow().table(arrays, self._schema.names)
        self._check_size(shard, rows)

    @scratch.keeping()
    def row_bytes(self) -> int:
        used = np.flatnonzero(self._sizes)
        shards = set(used[np.arange(WEIGHED_SHARDS) * len(used) // WEIGHED_SHARDS].tolist())
        return max(1, sum(map(self._row_bytes, shards)) // len(shards))

    def _row_bytes(self, shard: int) -> int:
        with closing(self._blocks(shard, self._schema.names)) as blocks:
            first = next(block for block in blocks if block.num_rows).slice(0, WEIGHED_ROWS)
        return weigh(self._convert(first, shard), WEIGHED_ROWS) // int(first.num_rows)

    def resident(self, nbytes: int) -> Resident:
        return ResidentTable(self, self._sizes, nbytes)

    def in_strata(self, count: int) -> Strata:
        return TableStrata(self, self._sizes, count)

    def _opened(self) -> "_Cursor":
        if self._cursor is None:
            self.open(0)
        assert self._cursor
        return self._cursor

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_cursor": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pool loads the dataset before it forks, which saves each worker a slow import."""
        vars(self).update(state)
        if self._has_numbers:  # pyarrow imports pandas as it makes its first numpy array
            arrow().nulls(0, arrow().int8()).to_numpy()


_CHOOSE = "types= sets a column's type, and columns= leaves it out"


class _Cursor:
    """Row `at` of a shard is next, and `fields` holds its rows from `start` to `stop`."""

    def __init__(self, shard: int, blocks: Iterator[Any]) -> None:
        self.shard, self.blocks = shard, blocks
        self.at = self.start = self.stop = 0
        self.fields: Fields = {}


def column(block: Any, field: Any) -> Any:
    """A block's column in the dataset's type. A file that lacks it gives nulls."""
    if (index := block.schema.get_field_index(field.name)) < 0:
        return arrow().nulls(block.num_rows, field.type)
    array = block.column(index)
    return array if array.type == field.type else array.cast(field.type)


def check_names(option: str, names: Collection[str], valid: Collection[str]) -> None:
    for name in names:
        if name not in valid:
            hint = printable(nearest(str(name), valid))
            raise ConfigError(f"{option} names {name!r}, which is not a column; {hint}")


@contextmanager
def errors_at(place: str, advice: str = "") -> Iterator[None]:
    """Turn a library's error into a `ConfigError` that names the place. Failed access is left."""
    try:
        yield
    except (Error, PermissionError, ConnectionError, MemoryError):
        raise
    except Exception as error:
        text = f"{place}: {str(error).strip().rstrip('.')}{'. ' * bool(advice)}{advice}"
        raise ConfigError(printable(text)) from error


def _type(name: str, kind: Any) -> Any:
    pa = arrow()
    if isinstance(kind, pa.DataType):
        return kind
    with errors_at(f"types[{name!r}]", "Use a name such as 'int64', 'float32' or 'string'"):
        if isinstance(kind, str) or kind is str:
            return pa.type_for_alias(
                {"float": "float64", "int": "int64", str: "str"}.get(kind, kind)
            )
        return pa.from_numpy_dtype(np.dtype(kind))


def _filler(name: str, value: Any, kind: Any) -> Any:
    with errors_at(f"fill[{name!r}] must be a value of type {kind}"):
        return arrow().scalar(value).cast(kind)
