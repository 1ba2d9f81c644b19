"""What CSV and JSONL share. One pass over the text settles the types and cuts it into shards."""

import logging
import sys
import time
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataloader.sources.columns import arrow
from dataloader.sources.files import codec_of, open_stream
from dataloader.sources.lines import LONGEST
from dataloader.sources.table import Blocks, Table, blame

CHUNK = 1 << 20  # bytes parsed at a time
SHARD = 8 << 20
LONG_SURVEY = 5.0  # seconds
log = logging.getLogger("dataloader")


@dataclass(frozen=True)
class Chunk:
    """Whole records. `start` counts the bytes before it, and `line` is its first line."""

    file: int
    data: bytes
    start: int
    line: int

    def line_at(self, offset: int) -> int:
        return self.line + _lines(self.data[:offset])


class TextTable(Table):
    _encoding = "utf-8"
    _instead = "Parquet files need no such pass"

    @abstractmethod
    def _end(self, data: bytes) -> int:
        """Where the last whole record ends."""

    @abstractmethod
    def _learn(self, chunk: Chunk) -> tuple[int, set[str]]:
        """Take note of a chunk's types. Returns its rows, and the columns that may be null."""

    @abstractmethod
    def _parse(self, chunk: Chunk, names: list[str]) -> Any:
        """A chunk as an Arrow table, in the settled types."""

    def _survey(self) -> tuple[list[int], list[set[str]]]:
        """Returns each shard's size, and its columns that may be null."""
        spans: list[list[int]] = []  # file, start, stop, line
        sizes: list[int] = []
        suspects: list[set[str]] = []
        slow_from: float = time.monotonic() + LONG_SURVEY
        for file in range(len(self._paths)):
            path, empty = self._path(file), True
            seekable = not codec_of(path) and self._encoding == "utf-8"
            for chunk in self._chunks(file, 0, sys.maxsize, 1):
                if empty or (seekable and chunk.start - spans[-1][1] >= SHARD):
                    spans.append([file, chunk.start, 0, chunk.line])
                    sizes.append(0)
                    suspects.append(set())
                rows, nulls = self._learn(chunk)
                spans[-1][2], empty = chunk.start + len(chunk.data), False
                sizes[-1] += rows
                suspects[-1] |= nulls
                if time.monotonic() > slow_from:
                    slow_from = float("inf")
                    log.warning(
                        "%s reads every byte when it is built, to settle its types and count its "
                        "rows, and is at file %d of %d. %s",
                        *(type(self).__name__, file + 1, len(self._paths), self._instead),
                    )
            if empty:
                with blame(path):
                    raise ValueError("the file is empty; replace it or leave it out")
        self._spans = np.array(spans, np.int64)
        return sizes, suspects

    def _place(self, shard: int) -> str:
        file, _, _, line = self._spans[shard].tolist()
        return f"{self._path(file)}, from line {line}"

    def _blocks(self, shard: int, names: list[str]) -> Blocks:
        for chunk in self._chunks(*self._spans[shard].tolist()):
            yield self._parse(chunk, names)

    def _chunks(self, file: int, start: int, stop: int, line: int) -> Iterator[Chunk]:
        path, data, end = self._path(file), b"", 0
        with ExitStack() as stack:
            with blame(path):
                stream = stack.enter_context(self._stream(path, start))
            while True:
                with blame(f"{path}, from line {line}"):
                    wanted = min(CHUNK if end else max(CHUNK, len(data)), stop - start - len(data))
                    more = stream.read(wanted) if wanted else b""
                    end = self._end(data) if more else len(data)
                    if not end and len(data) > LONGEST:
                        raise ValueError(f"no record ends within {LONGEST >> 20} MB")
                if end:
                    yield (chunk := Chunk(file, data[:end], start, line))
                    data, start, line = data[end:], start + end, chunk.line_at(end)
                if not more:
                    return
                data += more

    @contextmanager
    def _stream(self, path: str, start: int) -> Iterator[Any]:
        pa = arrow()
        with open_stream(path, start) as stream:
            if self._encoding != "utf-8":
                stream = pa.transcoding_input_stream(
                    pa.input_stream(stream), self._encoding, "utf8"
                )
            yield stream


def _lines(data: bytes) -> int:
    return data.count(b"\n") or data.count(b"\r")
