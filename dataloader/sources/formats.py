"""Parquet, ORC and Arrow files, each seen as a schema and numbered groups of rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from dataloader.sources.columns import arrow, leaves
from dataloader.sources.files import is_url, open_binary

BLOCK_BYTES = 4 << 20  # decoded at a time
BLOCK_ROWS = 1 << 16


class Format(Protocol):
    schema: Any
    footer: Any  # what saves work when the file is opened again

    def groups(self) -> Iterator[tuple[int, set[str]]]:
        """Each group's row count, and the columns that its metadata does not clear of nulls."""

    def read(self, group: int, names: list[str]) -> Iterator[Any]:
        """A group's rows, in record batches."""


@contextmanager
def opened(path: str, footer: Any = None) -> Iterator[Format]:
    with open_binary(path) if is_url(path) else arrow().OSFile(path) as file:
        start = b"PAR1" if footer else file.read(6)
        file.seek(0)
        if start.startswith(b"PAR1"):
            yield Parquet(file, footer)
        elif start.startswith(b"ORC"):
            yield ORC(file)
        elif start == b"ARROW1" or start.startswith(b"\xff\xff\xff\xff"):
            with file if is_url(path) else arrow().memory_map(path) as mapped:
                yield (ArrowFile if start == b"ARROW1" else ArrowStream)(mapped)
        elif start:
            raise ValueError(f"it starts with {start!r}, so it is not Parquet, ORC or Arrow")
        else:
            raise ValueError("the file is empty")


class Parquet:
    def __init__(self, file: Any, footer: Any) -> None:
        self._file = arrow("parquet").ParquetFile(
            file,
            metadata=footer,
            pre_buffer=False,
            buffer_size=1 << 16,  # or each column of the row group is read whole
            coerce_int96_timestamp_unit="us",  # nanoseconds wrap around after the year 2262
            page_checksum_verification=True,
        )
        self.schema, self.footer = self._file.schema_arrow, self._file.metadata

    def groups(self) -> Iterator[tuple[int, set[str]]]:
        tops = [path[0] for path in self._file.reader.column_paths]
        optional = [
            n for n in range(len(tops)) if self.footer.schema.column(n).max_definition_level
        ]
        for number in range(self.footer.num_row_groups):
            group = self.footer.row_group(number)
            stats = ((tops[n], group.column(n).statistics) for n in optional)
            yield group.num_rows, {name for name, s in stats if s is None or s.null_count != 0}

    def read(self, group: int, names: list[str]) -> Iterator[Any]:
        about = self.footer.row_group(group)
        rows = BLOCK_BYTES * about.num_rows // max(1, about.total_byte_size)
        rows = min(BLOCK_ROWS, 1 << max(0, rows.bit_length() - 1))  # most batch sizes divide it
        # By number, since a name with a dot would be taken for a struct's member.
        paths, wanted = self._file.reader.column_paths, set(names)
        indices = [n for n, path in enumerate(paths) if path[0] in wanted]
        yield from self._file.reader.iter_batches(rows, [group], indices, use_threads=False)


class ORC:
    """pyarrow hands over the file's tail, but not the counts in it. Numbers are orc_proto's."""

    footer = None

    def __init__(self, file: Any) -> None:
        self._file = arrow("orc").ORCFile(file)
        self.schema = self._file.schema

    def groups(self) -> Iterator[tuple[int, set[str]]]:
        footer = _message(_message(self._file.reader.serialized_file_tail())[2][0])
        has_null = [_message(stats).get(10, [1])[0] for stats in footer.get(7, [])]
        suspects, at = set(), 1
        for field in self.schema:
            start, at = at, at + _nodes(field.type)
            if any(has_null[start:at]) or at > len(has_null):
                suspects.add(field.name)
        for stripe in footer.get(3, []):
            yield _message(stripe)[5][0], suspects

    def read(self, group: int, names: list[str]) -> Iterator[Any]:
        yield self._file.read_stripe(group, names or self.schema.names[:1])


def _nodes(kind: Any) -> int:
    """How many columns ORC uses for a type. Arrow's maps have one level more."""
    inner = sum(_nodes(kind.field(n).type) for n in range(kind.num_fields))
    return inner + (not arrow().types.is_map(kind))


def _message(data: bytes) -> dict[int, list[Any]]:
    """A protobuf message's values, by field number."""
    values: dict[int, list[Any]] = {}
    at = 0

    def varint() -> int:
        nonlocal at
        start = at
        while data[at] > 127:
            at += 1
        at += 1
        return sum((byte & 127) << 7 * n for n, byte in enumerate(data[start:at]))

    while at < len(data):
        number, wire = divmod(varint(), 8)
        value: Any = {1: 8, 5: 4}.get(wire) or varint()
        if wire:
            value, at = data[at : at + value], at + value
        values.setdefault(number, []).append(value)
    return values


class ArrowFile:
    footer = None

    def __init__(self, file: Any) -> None:
        options = arrow("ipc").IpcReadOptions(use_threads=False)
        self._reader = arrow("ipc").open_file(file, options=options)
        self.schema = self._reader.schema

    def groups(self) -> Iterator[tuple[int, set[str]]]:
        for number in range(self._reader.num_record_batches):
            batch = self._reader.get_batch(number)
            yield batch.num_rows, suspects(batch)

    def read(self, group: int, names: list[str]) -> Iterator[Any]:
        yield self._reader.get_batch(group)


class ArrowStream:
    """It has no index, so the whole file is one group."""

    footer = None

    def __init__(self, file: Any) -> None:
        options = arrow("ipc").IpcReadOptions(use_threads=False)
        self._reader = arrow("ipc").open_stream(file, options=options)
        self.schema = self._reader.schema

    def groups(self) -> Iterator[tuple[int, set[str]]]:
        rows, names = 0, set()
        for batch in self._reader:
            rows += batch.num_rows
            names |= suspects(batch)
        yield rows, names

    def read(self, group: int, names: list[str]) -> Iterator[Any]:
        yield from self._reader


def suspects(block: Any) -> set[str]:
    """The columns of a table or record batch that have a null at any depth."""
    return {
        name
        for name, array in zip(block.schema.names, block.columns, strict=True)
        if array.null_count or _inner_null(array, name)
    }


def _inner_null(array: Any, name: str) -> bool:
    try:
        return any(leaf.null_count for _, leaf in leaves(array, name))
    except ValueError:  # it may never be read, and is named if it is
        return True
