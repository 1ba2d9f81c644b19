"""What CSV and JSONL share. One pass over the text settles the types and cuts it into shards."""

import logging
import sys
import time
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from dataloader.errors import ConfigError
from dataloader.sources.files.remote import scratch
from dataloader.sources.tables.columns import arrow, has_no_null
from dataloader.sources.tables.table import Blocks, Table, errors_at
from dataloader.sources.text.lines import LONGEST

CHUNK = 1 << 20  # bytes parsed at a time
SHARD = 8 << 20
LONG_SURVEY = 5.0  # seconds
log = logging.getLogger("dataloader")


class Chunk(NamedTuple):
    """Whole records. `start` counts the bytes before it, and `line` is its first line."""

    file: int
    data: bytes
    start: int
    line: int

    def line_at(self, offset: int) -> int:
        return self.line + (self.data.count(b"\n", 0, offset) or self.data.count(b"\r", 0, offset))


@dataclass
class _Shard:
    """Bytes `start` to `stop` of a file, which begin at `line`."""

    file: int
    start: int
    line: int
    stop: int = 0
    rows: int = 0
    nulls: set[str] = field(default_factory=set)  # the columns that may have one


class TextTable(Table):
    _encoding = "utf-8"
    _instead = "Parquet files need no such pass"  # the advice if the pass is slow
    _too_long = "Split it up"  # the advice if a record is too long

    @abstractmethod
    def _end(self, file: int, data: bytes) -> int:
        """Where the last whole record ends."""

    @abstractmethod
    def _learn(self, chunk: Chunk) -> tuple[int, set[str]] | None:
        """Note a chunk's types. Returns its rows and columns with nulls, or None to start again."""

    @abstractmethod
    def _parse(self, chunk: Chunk, names: list[str]) -> tuple[int, dict[str, Any]]:
        """A chunk's count of rows, and those of its columns, in the settled types."""

    @scratch.keeping()
    def _survey(self) -> tuple[list[int], list[set[str]]]:
        """Returns each shard's size, and its columns that may be null."""
        self._slow_from: float = time.monotonic() + LONG_SURVEY
        shards = [shard for file in range(len(self._paths)) for shard in self._cut(file)]
        self._spans = np.array([(s.file, s.start, s.stop, s.line) for s in shards], np.int64)
        del self._slow_from
        return [shard.rows for shard in shards], [shard.nulls for shard in shards]

    def _settle(self, found: Any, sizes: list[int], suspects: Sequence[Collection[str]]) -> None:
        """Spark leaves a column out of the files that it partitions by it. It can be put back."""
        folders = self._all_folders()
        for key in dict.fromkeys(key for key in chain(*folders) if key not in found.names):
            if key in (*self._types, *(self._wanted or ())):
                values = self._add_key(key, [each.get(key) for each in folders])
                found = found.append(arrow().field(key, values.type))
                if values.null_count and has_no_null(values.type):
                    self._rule.widened.add(key)
            elif not self._wanted:  # programs may count on the columns that the files have
                text = "the folders named %r give a column only if columns= or types= names it"
                log.warning(text, f"{key}=")
        super()._settle(found, sizes, [{*names} - self._keys.keys() for names in suspects])

    def _cut(self, number: int) -> list[_Shard]:
        """Learn a file's types, and cut it into shards if one can seek in it."""
        file, shards = self._file(number), list[_Shard]()
        seekable = not file.codec and self._encoding == "utf-8"
        for chunk in self._chunks(number, 0, sys.maxsize, 1):
            if (learned := self._learn(chunk)) is None:
                return self._cut(number)
            if not shards or (seekable and chunk.start - shards[-1].start >= SHARD):
                shards.append(_Shard(number, chunk.start, chunk.line))
            shard, (rows, nulls) = shards[-1], learned
            shard.stop = chunk.start + len(chunk.data)
            shard.rows += rows
            shard.nulls |= nulls
            if time.monotonic() > self._slow_from:
                self._slow_from = float("inf")
                log.warning(
                    "%s reads every byte when it is built, to settle its types and count its "
                    "rows, and is at file %d of %d. %s",
                    *(type(self).__name__, number + 1, len(self._paths), self._instead),
                )
        if not shards and not file.name.startswith("part-"):  # Spark's, for an empty partition
            raise ConfigError(f"{file}: the file is empty; replace it or leave it out")
        return shards

    def _line(self, chunk: Chunk, offset: int = 0) -> str:
        return f"{self._file(chunk.file)}, line {chunk.line_at(offset)}"

    def _place(self, shard: int) -> str:
        file, _, _, line = self._spans[shard].tolist()
        return f"{self._file(file)}, from line {line}"

    def _blocks(self, shard: int, names: list[str]) -> Blocks:
        file, *span = self._spans[shard].tolist()
        keys = self._key_values(file, names)
        for chunk in self._chunks(file, *span):
            rows, stored = self._parse(chunk, [name for name in names if name not in keys])
            yield arrow().table(stored | {k: arrow().repeat(v, rows) for k, v in keys.items()})

    def _chunks(self, number: int, start: int, stop: int, line: int) -> Iterator[Chunk]:
        pa, file, data, end, encoding = arrow(), self._file(number), b"", 0, self._encoding
        advice = "" if encoding == "utf-8" else f"Is encoding={encoding!r} right?"
        with errors_at(str(file)), file.contents(start, sys.maxsize if advice else stop) as stream:
            if advice:
                stream = pa.transcoding_input_stream(pa.input_stream(stream), encoding, "utf8")
            while True:
                with errors_at(f"{file}, from line {line}", advice):
                    wanted = min(CHUNK if end else max(CHUNK, len(data)), stop - start - len(data))
                    more = stream.read(wanted) if wanted else b""
                    end = self._end(number, data) if more else len(data)
                    if not end and len(data) > LONGEST:
                        raise ValueError(f"a record is over {LONGEST >> 20} MB. {self._too_long}")
                if end:
                    yield (chunk := Chunk(number, data[:end], start, line))
                    data, start, line = data[end:], start + end, chunk.line_at(end)
                if not more:
                    return
                data += more
