"""Parquet, ORC and Arrow files, each seen as a schema and numbered groups of rows."""

import io
import sys
from collections.abc import Collection, Iterator
from typing import Any

from dataloader.sources.files.file import File
from dataloader.sources.files.remote.download import Download, Spans
from dataloader.sources.tables.columns import arrow, leaves

BLOCK_BYTES = 4 << 20  # decoded at a time
BLOCK_ROWS = 1 << 16
TAIL = 4096  # bytes, which hold the whole of a small footer
REPEATED = 32  # a column with fewer stored bytes for each value may hold long values that repeat
CHEAP = 0.02  # so much of all that a pass downloads may be read again, to learn a column's size
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8}  # bytes, decoded
# The numbers of protobuf fields in ORC's specification.
_FOOTER = 2  # in a file's tail
_STRIPES, _STATISTICS = 3, 7  # in its footer
_EXTENT, _ROWS = (1, 2, 3, 4), 5  # in a stripe: its offset, and the lengths of its three parts
_HAS_NULL = 10  # in a column's statistics


class Format:
    schema: Any
    footer = b""  # what saves a request when the file is opened again
    is_reusable = False  # it keeps nothing open, and threads may share it

    def groups(self, names: list[str]) -> Iterator[tuple[int, set[str]]]:
        """Each group's row count, and those of `names`, at least, that may have nulls."""
        raise NotImplementedError

    def read(self, group: int, names: list[str]) -> Iterator[Any]:
        """A group's rows, in record batches."""
        raise NotImplementedError

    def row_bytes(self, group: int, names: list[str], groups: int) -> int | None:
        """About what those columns of a row take in memory, in a table of so many `groups`."""
        return None


def opened(file: File, footer: bytes = b"") -> Format:
    if footer:
        return Parquet(file, footer)
    with _source(file) as source:
        end = source.seek(0, io.SEEK_END)
        source.seek(max(0, end - TAIL))
        tail = source.read(TAIL)
        source.seek(0)
        # Behind a URL, a look at the start is one more request.
        start = b"PAR1" if file.is_remote and tail.endswith(b"PAR1") else source.read(6)
        if start.startswith(b"PAR1"):
            length = min(end, 8 + int.from_bytes(tail[-8:-4], "little") * tail.endswith(b"PAR1"))
            source.seek(end - length)
            return Parquet(file, (source.read(max(0, length - len(tail))) + tail)[-length:])
    if start.startswith(b"ORC"):
        return ORC(file)
    if start == b"ARROW1" or start.startswith(b"\xff\xff\xff\xff"):
        return Arrow(file, is_stream=start != b"ARROW1")
    kind = f"starts with {start!r}, so it is not Parquet, ORC or Arrow"
    raise ValueError(f"the file {kind if start else 'is empty'}")


def _source(file: File, spans: Spans = ()) -> Any:
    return Download(file.object, spans) if file.is_remote else arrow().OSFile(file.path)


class Parquet(Format):
    is_reusable = True
    _metadata: Any = None

    def __init__(self, file: File, footer: bytes) -> None:
        self._file, self.footer = file, footer
        parsed = self._reader(arrow().BufferReader(b"PAR1" + footer))
        self.schema, self._metadata = parsed.schema_arrow, parsed.metadata
        self._tops = [path[0] for path in parsed.reader.column_paths]

    def _reader(self, source: Any) -> Any:
        return arrow("parquet").ParquetFile(
            source,
            metadata=self._metadata,
            pre_buffer=False,
            buffer_size=1 << 16,  # or each column of the row group is read whole
            coerce_int96_timestamp_unit="us",  # nanoseconds wrap around after the year 2262
            page_checksum_verification=True,
        )

    def _chunks(self, group: int, names: Collection[str]) -> tuple[Any, dict[int, Any]]:
        """By number, since a name with a dot would be taken for a struct's member."""
        about, wanted = self._metadata.row_group(group), set(names)
        return about, {n: about.column(n) for n, top in enumerate(self._tops) if top in wanted}

    def groups(self, names: list[str]) -> Iterator[tuple[int, set[str]]]:
        columns = zip(self._tops, self._metadata.schema, strict=True)
        optional = {top for top, column in columns if column.max_definition_level} & set(names)
        for group in range(self._metadata.num_row_groups):
            about, chunks = self._chunks(group, optional)
            stats = ((self._tops[n], chunk.statistics) for n, chunk in chunks.items())
            yield about.num_rows, {name for name, s in stats if s is None or s.null_count != 0}

    def read(self, group: int, names: list[str]) -> Iterator[Any]:
        about, chunks = self._chunks(group, names)
        rows = BLOCK_BYTES * about.num_rows // max(1, about.total_byte_size)
        rows = min(BLOCK_ROWS, 1 << max(0, rows.bit_length() - 1))  # most batch sizes divide it
        with _source(self._file, map(_span, chunks.values())) as source:
            reader = self._reader(source).reader
            yield from reader.iter_batches(rows, [group], list(chunks), use_threads=False)

    def row_bytes(self, group: int, names: list[str], groups: int) -> int | None:
        """From the metadata, since what is read here is downloaded twice."""
        about, chunks = self._chunks(group, names)
        stored = sum(chunk.total_compressed_size for chunk in chunks.values())
        nbytes = 0
        for number, chunk in chunks.items():
            each = chunk.total_uncompressed_size // chunk.num_values
            if chunk.physical_type == "BYTE_ARRAY":
                # Values that repeat are stored once, so only reading tells how long they are.
                stats = chunk.statistics
                ends = [stats.min_raw, stats.max_raw] if stats and stats.has_min_max else []
                is_cheap = chunk.total_compressed_size < CHEAP * stored * groups
                if each < REPEATED and (is_cheap or not ends):
                    block = next(self.read(group, [self._tops[number]]))
                    each = block.nbytes * about.num_rows // (len(block) * chunk.num_values)
                else:
                    each = max([each, *map(len, ends)])
            nbytes += chunk.num_values * _WIDTHS.get(chunk.physical_type, max(each, 8))
        return nbytes // int(about.num_rows)


def _span(chunk: Any) -> tuple[int, int]:
    start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


class ORC(Format):
    """pyarrow hands over the file's tail, but not the counts in it, so that is parsed here."""

    is_reusable = True

    def __init__(self, file: File) -> None:
        self._file = file
        with _source(file) as source:
            reader = arrow("orc").ORCFile(source)
            self.schema, tail = reader.schema, reader.reader.serialized_file_tail()
        footer = _message(_message(tail)[_FOOTER][0])
        self._stripes: list[bytes] = footer.get(_STRIPES, [])
        self._statistics: list[bytes] = footer.get(_STATISTICS, [])

    def groups(self, names: list[str]) -> Iterator[tuple[int, set[str]]]:
        has_null = [_message(each).get(_HAS_NULL, [1])[0] for each in self._statistics]
        suspects, at = set(), 1
        for field in self.schema:
            start, at = at, at + _nodes(field.type)
            if any(has_null[start:at]) or at > len(has_null):
                suspects.add(field.name)
        for stripe in self._stripes:
            yield _message(stripe)[_ROWS][0], suspects

    def read(self, group: int, names: list[str]) -> Iterator[Any]:
        with _source(self._file) as source:
            reader = arrow("orc").ORCFile(source)
            if self._file.is_remote and len(names) == len(self.schema):
                # pyarrow would ask for 128 kB at a time. Only it knows where single columns lie.
                stripe = _message(self._stripes[group])
                start, index, data, footer = (stripe.get(each, [0])[0] for each in _EXTENT)
                source.expect([(start + index, start + index + data + footer)])
            rows = reader.read_stripe(group, names or self.schema.names[:1])
        yield rows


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


class Arrow(Format):
    """The stream format has no index, so such a file is one group."""

    def __init__(self, file: File, is_stream: bool) -> None:
        self._is_stream = is_stream
        if file.is_remote:
            self._source = file.open() if is_stream else _source(file)
        else:
            self._source = arrow().memory_map(file.path)
        self._readers: dict[tuple[int, ...], Any] = {}  # each fetches the file's dictionaries
        self.schema = self._reader().schema

    def _reader(self, *fields: int) -> Any:
        """One that reads only those fields, or by default all."""
        if fields not in self._readers:
            ipc = arrow("ipc")
            open_ = ipc.open_stream if self._is_stream else ipc.open_file
            options = ipc.IpcReadOptions(use_threads=False, included_fields=list(fields))
            self._readers[fields] = open_(self._source, options=options)
        return self._readers[fields]

    def groups(self, names: list[str]) -> Iterator[tuple[int, set[str]]]:
        if isinstance(self._source, Download) and len(names) == len(self.schema):
            self._source.expect([(0, sys.maxsize)])
        for group in range(1 if self._is_stream else self._reader().num_record_batches):
            found = [(batch.num_rows, suspects(batch)) for batch in self.read(group, names)]
            yield sum(rows for rows, _ in found), {name for _, each in found for name in each}

    def read(self, group: int, names: list[str]) -> Iterator[Any]:
        if self._is_stream:
            yield from self._reader()
            return
        wanted = set(names or self.schema.names[:1])
        fields = [n for n, name in enumerate(self.schema.names) if name in wanted]
        reader = self._reader(*fields) if len(fields) < len(self.schema) else self._reader()
        yield reader.get_batch(group)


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
