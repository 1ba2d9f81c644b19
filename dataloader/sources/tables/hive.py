"""Parquet, ORC and Arrow files, with columns taken from `key=value` folders."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from dataloader.data import background
from dataloader.errors import ConfigError, redacted
from dataloader.sources.files.file import Paths
from dataloader.sources.files.remote import scratch
from dataloader.sources.files.storage import Storage
from dataloader.sources.tables import formats
from dataloader.sources.tables.columns import arrow
from dataloader.sources.tables.conventions import (
    as_meant,
    extension_of,
    is_ragged_tensor,
    is_spark_vector,
)
from dataloader.sources.tables.filters import parse, passing
from dataloader.sources.tables.partitions import typed
from dataloader.sources.tables.table import Blocks, Table, check_names, column, errors_at

log = logging.getLogger("dataloader")
SUFFIXES = ".parquet", ".orc", ".arrow"
FOOTERS = 32 << 20  # bytes of remote files' footers that workers get with the dataset
_DAMAGED = "Replace or remove it; in a folder, names that start with _ or . are not read"


class Hive(Table):
    """Parquet, ORC or Arrow files, partitioned into key=value folders or not.

    Args:
        root: A folder, a file, a pattern, a URL or a list of them.
        columns: The columns to read; all by default.
        filters: Conditions that rows must meet, as in `[("year", ">=", 2024)]`.
        types: Types to cast columns to, as in `{"price": "float32"}`.
        fill: Values for nulls, as in `{"age": -1}`.
        lists: "offsets" gives a list column as its `values` and `offsets`, and not as a list.
        storage_options: For the fsspec file system of URLs, such as credentials.
        cache: A folder in which to keep what is downloaded.
        cache_limit: The most that it may hold, in bytes or as in "50GB".
    """

    _groups: Any  # each shard's file and group

    @scratch.keeping()
    def __init__(
        self,
        root: Paths,
        columns: Sequence[str] | None = None,
        filters: Any = None,
        *,
        types: Mapping[str, Any] | None = None,
        fill: Mapping[str, Any] | None = None,
        lists: Literal["rows", "offsets"] = "rows",
        storage_options: Mapping[str, Any] | None = None,
        cache: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        if lists not in ("rows", "offsets"):
            raise ConfigError(f'lists must be "rows" or "offsets", got {lists!r}')
        self._filters, storage = parse(filters), Storage(storage_options, cache, cache_limit)
        super().__init__(root, SUFFIXES, storage, columns, types, fill)
        self._rule.offsets, partitions = lists == "offsets", dict(self._partitions())
        self._tested = list(dict.fromkeys(c[0] for each in self._filters for c in each))
        if self._filters:
            kept = passing(self._filters, partitions, len(self._paths))
            self._paths = self._paths[kept.to_numpy(zero_copy_only=False)]
        sizes, suspects = self._survey()
        if sizes and not self._keys.keys() >= set(self._tested):
            check_names("filters", self._tested, self._found.names)
            shards = self._in_turn(self._blocks(shard, []) for shard in range(len(sizes)))
            sizes = [sum(block.num_rows for block in blocks) for blocks in shards]
        if self._filters and not sum(sizes):
            raise ConfigError(f"no row of {redacted(str(root))} passes the filters {filters!r}")
        used = np.flatnonzero(sizes).tolist()
        self._groups = self._groups[used]
        self._settle(self._found, [sizes[n] for n in used], [suspects[n] for n in used])
        for field in filter(is_spark_vector, self._schema):
            log.warning(
                "column %r is a Spark vector, whose sparse rows lack their zeros. To have them, "
                "give it a list's type, as in types={%r: pyarrow.list_(pyarrow.float32(), size)}",
                *(field.name, field.name),
            )

    def _partitions(self) -> Iterator[tuple[str, Any]]:
        """Each key's value for each file."""
        folders = self._all_folders()
        for file, each in enumerate(folders):
            if each.keys() != folders[0].keys():
                raise ConfigError(
                    f"{self._file(file)} is partitioned by {list(each)}, but {self._file(0)} by "
                    f"{list(folders[0])}; move one of them, or choose the files with a pattern"
                )
        for key in folders[0]:
            values = self._add_key(key, text := [each[key] for each in folders])
            as_guessed = typed(text, None).cast("string")  # 007 becomes 7
            if values.type == "string" and values != as_guessed:
                self._correct(f"the partition {key!r} keeps its leading zeros")
            yield key, values

    def _survey(self) -> tuple[list[int], list[set[str]]]:
        """From metadata: each group's size, and its columns that may be null."""
        pa, room = arrow(), FOOTERS * self._remote
        found, groups = pa.schema([]), []
        schemas: list[Any] = []  # one for each run of files that have the same
        self._footers: list[bytes] = []
        self._special: set[str] = set()  # the columns that mean more than their stored type says
        looks = background.mapped(self._look_at, range(len(self._paths)), in_threads=self._remote)
        for file, (footer, stored, own) in enumerate(looks):
            room -= len(footer)
            self._footers += [footer] * (room >= 0)
            schema = self._relevant(stored)
            if not schemas or schema != schemas[-1]:
                schemas.append(schema)
                where = f"{self._file(file)} does not fit the files before it"
                with errors_at(where, "Choose one type with types="):
                    found = pa.unify_schemas([found, schema], promote_options="permissive")
            keys = {key for key, value in self._folders(file).items() if value is None}
            run = len(schemas) - 1
            groups += [(file, n, rows, nulls | keys, run) for n, (rows, nulls) in enumerate(own)]
        self._found = pa.schema([*found, *self._keys.items()])
        self._groups = np.array([group[:2] for group in groups], np.int64).reshape(-1, 2)
        # A file's rows are null in what it lacks, be that a column or a struct's member.
        lacking = [{field.name for field in set(found) - set(schema)} for schema in schemas]
        return [group[2] for group in groups], [nulls | lacking[run] for *_, nulls, run in groups]

    def _look_at(self, file: int) -> tuple[bytes, Any, list[tuple[int, set[str]]]]:
        with errors_at(str(self._file(file)), _DAMAGED):
            reader = formats.opened(self._file(file))
            names = [name for name in reader.schema.names if name in (self._wanted or [name])]
            if len(set(names)) < len(names):
                raise ValueError(f"its column names repeat: {names}")
            return reader.footer, reader.schema, list(reader.groups(names))

    def _relevant(self, schema: Any) -> Any:
        """Files need not agree on a column that is left out, or whose type is given."""
        pa, needed, kinds = arrow(), {*(self._wanted or schema.names), *self._tested}, {}
        for field in (field for field in schema if field.name not in self._keys):
            kind = self._types.get(field.name) if field.name in needed else pa.null()
            if extension_of(field)[0] or is_spark_vector(field):
                self._special.add(field.name)
                kind = self._meant_type(field) if kind is None else kind
            kind = field.type if kind is None else kind
            kinds[field.name] = kind.value_type if pa.types.is_dictionary(kind) else kind
        return pa.schema(kinds)

    def _meant_type(self, field: Any) -> Any:
        kind = as_meant(arrow().nulls(0, field.type), field, None).type
        if is_ragged_tensor(field):
            self._rule.tensors.add(field.name)
        if is_ragged_tensor(field) or kind != getattr(field.type, "storage_type", field.type):
            self._correct(f"column {field.name!r} has the shape and type that it states")
        return kind

    def _place(self, shard: int) -> str:
        file, group = self._groups[shard].tolist()
        return f"{self._file(file)}, row group {group}"

    def _reader(self, file: int) -> formats.Format:
        if kept := _kept(self._storage, file):
            return kept[0]
        reader = formats.opened(self._file(file), *self._footers[file : file + 1])
        if reader.is_reusable:
            kept.append(reader)
        return reader

    def _row_bytes(self, shard: int) -> int:
        file, group = self._groups[shard].tolist()
        with errors_at(self._place(shard)):
            stated = self._reader(file).row_bytes(group, self._schema.names, self.shards)
        return stated or super()._row_bytes(shard)

    def _blocks(self, shard: int, names: list[str]) -> Blocks:
        (file, group), needed = self._groups[shard].tolist(), {*names, *self._tested}
        with errors_at(self._place(shard)):
            reader, keys = self._reader(file), self._key_values(file, needed)
            stored = [n for n in reader.schema.names if n in needed and n not in self._keys]
            special = [reader.schema.field(name) for name in stored if name in self._special]
            for whole in reader.read(group, stored):
                whole = whole.select(stored)
                for start in range(0, whole.num_rows, formats.BLOCK_ROWS):
                    block = whole.slice(start, min(formats.BLOCK_ROWS, whole.num_rows - start))
                    for field in special:
                        meant = as_meant(block[field.name], field, self._types.get(field.name))
                        block = block.set_column(stored.index(field.name), field.name, meant)
                    for key, value in keys.items():
                        block = block.append_column(key, arrow().repeat(value, block.num_rows))
                    yield self._filter(block)

    def _filter(self, block: Any) -> Any:
        if self._keys.keys() >= set(self._tested):
            return block
        tested = {name: column(block, self._found.field(name)) for name in self._tested}
        if not block.num_columns:
            block = arrow().record_batch(tested)
        return block.filter(passing(self._filters, tested, block.num_rows))


@lru_cache(maxsize=32)
def _kept(dataset: Storage, file: int) -> list[formats.Format]:
    """A slot for a file's reader, so that its footer is not parsed again for each row group."""
    return []


os.register_at_fork(after_in_child=_kept.cache_clear)  # a download's lock may be held
