"""Text that is read without a look at it in advance: by line, by file, or as JSON lines."""

import codecs
import json
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np

from dataloader.data.batch import Fields
from dataloader.data.columns import offsets_of
from dataloader.data.context import current_pass
from dataloader.data.streams import EncodedStream, Strata
from dataloader.errors import ConfigError, DataError
from dataloader.plan.shuffle import permute
from dataloader.sources import files
from dataloader.sources.files import Paths
from dataloader.sources.sharded import Files

CHUNK = 64 << 10  # bytes read at a time
BLOCK = 256 << 10  # bytes of a stratum that are read together
MIN_STRATUM = 256  # bytes
LONGEST = 1 << 28  # bytes in one record
COUNTED = 16 << 20  # how far into a file a message counts lines, if they were not read
MAX_MEASURED = 512  # more files than this are enough to deal out whole
_WIDE_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE


# A path, the line's byte, its number (0 if the lines before it were not read) and its bytes.
Line = tuple[str, int, int, bytes]


def place_of(record: Line) -> str:
    path, offset, number, _ = record
    if not number and offset < COUNTED:
        with files.open_stream(path) as file:
            number = len(file.read(offset).splitlines()) + 1
    return f"{path}, line {number}" if number else f"{path}, the line at byte {offset}"


def _check_start(data: bytes) -> None:
    if data.startswith(_WIDE_MARKS):
        raise ValueError("it is UTF-16 or UTF-32 text; save it as UTF-8")
    if data.startswith((files.GZIP_MAGIC, files.ZSTD_MAGIC)):
        raise ValueError("it is compressed, but its name does not say so; add .gz or .zst")
    if data.startswith(b"PAR1\x15"):
        raise ValueError("it is Parquet; read it with datasets.Hive")


def read_lines(path: str, start: int, stop: float, number: int) -> Iterator[Line]:
    """The lines that begin from byte `start` up to `stop`, with their ends.

    The first has that `number`. With 0, `start` may lie inside a line, which is left out.
    """
    inside = not number and start > 0
    offset, rest = start - inside, b""
    try:
        with closing(files.chunks(path, CHUNK, offset, stop - offset + CHUNK // 8)) as chunks:
            while True:
                parts = [rest, more := next(chunks, b"")]
                size = len(rest) + len(more)
                while more and b"\n" not in more and b"\r" not in more:
                    if inside and offset + size >= stop:
                        return
                    if size > LONGEST:
                        raise ValueError(f"no line ends within {LONGEST >> 20} MB")
                    parts.append(more := next(chunks, b""))
                    size += len(more)
                if not offset:
                    _check_start(parts[0] or parts[1])
                lines = b"".join(parts).splitlines(keepends=True)
                rest = lines.pop() if more and not more.endswith(b"\n") else b""
                for data in lines:
                    if offset >= stop:
                        return
                    if not inside:
                        yield path, offset, number, data
                    offset, number, inside = offset + len(data), number and number + 1, False
                if not more:
                    return
    except Exception as error:
        where = f"line {number}" if number else f"byte {offset}"
        raise DataError(f"cannot read {path!r} at {where}: {error}") from error


@dataclass(frozen=True)
class DecodeText:
    whole: bool  # a record is a file, which keeps its last line's end
    place, rowwise = staticmethod(place_of), True

    def __call__(self, record: Line) -> Fields:
        _, offset, _, data = record
        try:
            text = data.decode("utf-8" if offset else "utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{place_of(record)} is not UTF-8 text; save it so ({error})"
            ) from None
        if self.whole:
            return {"text": text.replace("\r\n", "\n").replace("\r", "\n")}
        return {"text": text.rstrip("\r\n")}


@dataclass(frozen=True)
class DecodeJSON:
    columns: tuple[str, ...] | None
    place, rowwise = staticmethod(place_of), True

    def __call__(self, record: Line) -> Fields:
        _, offset, _, data = record
        try:
            try:  # msgspec gives what `json` does in half the time, or fails
                row = msgspec.json.decode(data)
            except ValueError:
                row = json.loads(data.decode("utf-8" if offset else "utf-8-sig"))
            if not isinstance(row, dict):
                raise ValueError(f"{data[:40]!r} is not an object")
        except (ValueError, RecursionError) as error:
            why = str(error)
            if isinstance(error, json.JSONDecodeError):
                why = f"{error.msg.removesuffix(' at')} (column {error.pos + 1})"
            form = "Each line must be one whole JSON object, in UTF-8"
            raise ValueError(f"{place_of(record)}: {why}. {form}") from None
        return row if self.columns is None else {name: row.get(name) for name in self.columns}


class Lines(Files):
    """Each file is a shard. A place in it is a byte, and the number of the line there."""

    _whole = False  # a file is one record

    def _lines(self, path: str, start: int, stop: float, number: int) -> Iterator[Line]:
        return read_lines(path, start, stop, number)

    def _read_records(self, shard: int, place: Any) -> Iterator[tuple[Any, Any]]:
        start, number = place or (0, 1)
        for line in self._lines(self.paths[shard], start, math.inf, number):
            yield line, (line[1] + len(line[3]), line[2] + 1)

    def in_strata(self, count: int) -> Strata | None:
        if self._whole or self.shards > MAX_MEASURED or any(map(files.codec_of, self.paths)):
            return None
        with ThreadPoolExecutor(16) as threads:  # behind a URL, each is a request
            return LineStrata(self, list(threads.map(files.size_of, self.paths)), count)


class Text(Lines):
    """Text files in UTF-8, compressed or not. A sample has the one field `text`.

    Args:
        paths: A file, a folder, a pattern, a URL or a list of them.
        by: Whether a sample is a "line", without its end, or a whole "file".
    """

    def __init__(self, paths: Paths, by: Literal["line", "file"] = "line") -> None:
        if by not in ("line", "file"):
            raise ConfigError(f'by must be "line" or "file", got {by!r}')
        super().__init__(paths)
        self._whole = by == "file"
        self.most_samples = self.shards if self._whole else None
        self._decoder = DecodeText(self._whole)

    def fingerprint(self) -> str:
        return "by file" if self._whole else "by line"

    def _lines(self, path: str, start: int, stop: float, number: int) -> Iterator[Line]:
        if not self._whole:
            yield from read_lines(path, start, stop, number)
        elif number == 1:
            yield path, 0, 1, b"".join(line[3] for line in read_lines(path, 0, stop, 1))


class JSONLines(Lines):
    """What `JSONL(scan=False)` makes."""

    def __init__(self, paths: Paths, *, columns: Sequence[str] | None = None) -> None:
        super().__init__(paths)
        names = [columns] if isinstance(columns, str) else columns
        self._decoder = DecodeJSON(None if names is None else tuple(names))

    def _lines(self, path: str, start: int, stop: float, number: int) -> Iterator[Line]:
        lines = read_lines(path, start, stop, number)
        return (line for line in lines if line[3].removeprefix(codecs.BOM_UTF8).lstrip())


JSONLines.__name__ = "JSONL"  # as its user knows it


class LineStrata(Strata, EncodedStream):
    """Equal ranges of all the files' bytes. A place is a count of blocks, and then a byte."""

    inner: Lines

    def __init__(self, inner: Lines, sizes: list[int], count: int) -> None:
        self.inner, self._decoder, self._starts = inner, inner._decoder, offsets_of(np.array(sizes))
        self._total = sum(sizes)
        while count % 2 == 0 and count > 64 and self._total < count * MIN_STRATUM:
            count //= 2
        self.shards = count

    def contents(self) -> int:
        return self._total

    def _read_records(self, shard: int, place: Any) -> Iterator[tuple[Any, Any]]:
        first, last = (self._total * n // self.shards for n in (shard, shard + 1))
        blocks = np.arange(first, last, BLOCK)
        if self.shuffled and len(blocks) > 1:
            blocks = blocks[permute((b"blocks", *current_pass(), shard), len(blocks))]
        done, at = place or (0, 0)
        for number, start in enumerate(blocks[done:].tolist(), done):
            stop, start, at = min(start + BLOCK, last), max(start, at), 0
            while start < stop:
                file = int(self._starts.searchsorted(start, "right")) - 1
                base, end = self._starts[file : file + 2].tolist()
                path, until = self.inner.paths[file], min(stop, end)
                for line in self.inner._lines(path, start - base, until - base, 0):
                    yield line, (number, base + line[1] + len(line[3]))
                start = until
