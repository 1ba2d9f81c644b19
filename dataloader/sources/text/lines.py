"""Text that is read without a look at it in advance: by line, by file, or as JSON lines."""

import codecs
import json
import math
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from typing import Any, Literal

import msgspec
import numpy as np

from dataloader.data import background
from dataloader.data.batch import Fields
from dataloader.data.columns import offsets_of
from dataloader.data.context import current_pass, notify
from dataloader.data.streams import EncodedStream, Strata
from dataloader.errors import ConfigError, DataError, nearest
from dataloader.plan.shuffle import permute
from dataloader.sources.files.file import GZIP_MAGIC, ZSTD_MAGIC, File, Paths, is_url
from dataloader.sources.files.sharded import Files
from dataloader.sources.files.storage import Storage

CHUNK = 64 << 10  # bytes read at a time
BLOCK, REMOTE_BLOCK = 256 << 10, 1 << 20  # bytes of a stratum that are read together
MIN_STRATUM = 256  # bytes
LONGEST = 1 << 28  # bytes in one record
COUNTED = 16 << 20  # how far into a file a message counts lines, if they were not read
MAX_MEASURED = 512  # more files than this are enough to deal out whole
SAMPLED = 100  # rows in which a name of `columns` is looked for
JSON_SUFFIXES = ".jsonl", ".json", ".txt"
# Text may be anything that people write, such as code, but no index, checksum or image.
TEXT_SUFFIXES = (
    *(*JSON_SUFFIXES, ".csv", ".tsv", ".md", ".rst", ".html", ".xml", ".log", ".py", ".sh"),
    *(".ipynb", ".cfg", ".ini", ".toml", ".yaml", ".yml"),
)
ONE_OBJECT = "Each line must be one whole JSON object, in UTF-8"
_WIDE_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE


# A file's label, the line's byte, its number (0 if those before it were not read) and its bytes.
Line = tuple[str, int, int, bytes]


def place_of(record: Line) -> str:
    path, offset, number, _ = record
    if not number and offset < COUNTED and not is_url(path):
        with File(path).contents() as file:
            number = len(file.read(offset).splitlines()) + 1
    return f"{path}, line {number}" if number else f"{path}, the line at byte {offset}"


def parse_json(data: bytes, constant: Callable[[str], Any] | None = None) -> Any:
    """What Python's `json` gives. `constant` makes a value of "NaN" or "Infinity"."""
    try:
        try:  # msgspec gives the same in half the time, or fails
            return msgspec.json.decode(data)
        except ValueError:
            return json.loads(data.decode("utf-8-sig").rstrip("\r\n"), parse_constant=constant)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, " * (error.lineno > 1) + f"column {error.colno}"
        raise ValueError(f"{error.msg.removesuffix(' at')} ({where})") from None


def as_object(value: Any) -> Fields:
    if not isinstance(value, dict):
        raise ValueError(f"{value!r:.40} is not an object")
    return value


def _check_start(data: bytes) -> None:
    if data.startswith(_WIDE_MARKS):
        raise ValueError("it is UTF-16 or UTF-32 text; save it as UTF-8")
    if data.startswith((GZIP_MAGIC, ZSTD_MAGIC)):
        raise ValueError("it is compressed, but its name does not say so; add .gz or .zst")
    if data.startswith(b"PAR1\x15"):
        raise ValueError("it is Parquet; read it with datasets.Hive")


def _chunks(file: File, start: int, stop: float) -> Generator[bytes, None, None]:
    """Its contents from byte `start` on, which are read ahead up to `stop`.

    A compressed file is always read in the same steps, so damage always costs the same bytes.
    """
    unwanted = start if file.codec else 0
    with file.contents(start - unwanted, stop) as stream:
        read = getattr(stream, "read1", stream.read)  # which keeps what lies before damage
        while chunk := read(CHUNK):
            if len(chunk) > unwanted:
                yield chunk[unwanted:]
            unwanted = max(0, unwanted - len(chunk))


def read_lines(file: File, start: int, stop: float, number: int) -> Iterator[Line]:
    """The lines that begin from byte `start` up to `stop`, with their ends.

    The first has that `number`. With 0, `start` may lie inside a line, which is left out.
    """
    inside = not number and start > 0
    offset, rest = start - inside, b""
    try:
        with closing(_chunks(file, offset, stop + CHUNK // 8)) as chunks:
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
                        yield file.label, offset, number, data
                    offset, number, inside = offset + len(data), number and number + 1, False
                if not more or offset >= stop:
                    return
    except Exception as error:
        where = f"line {number}" if number else f"byte {offset}"
        raise DataError(f"cannot read {file!r} at {where}: {error}") from error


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
        try:
            row = as_object(parse_json(record[3]))
        except (ValueError, RecursionError) as error:
            advice = f"{ONE_OBJECT}. A file that is one JSON array needs scan=True"
            raise ValueError(f"{place_of(record)}: {error}. {advice}") from None
        return row if self.columns is None else {name: row.get(name) for name in self.columns}


class Lines(Files):
    """Each file is a shard. A place in it is a byte, and the number of the line there."""

    _whole = False  # a file is one record

    def _lines(self, file: File, start: int, stop: float, number: int) -> Iterator[Line]:
        return read_lines(file, start, stop, number)

    def _read_records(self, shard: int, place: Any) -> Iterator[tuple[Any, Any]]:
        start, number = place or (0, 1)
        for line in self._lines(self._file(shard), start, math.inf, number):
            yield line, (line[1] + len(line[3]), line[2] + 1)

    def in_strata(self, count: int) -> Strata | None:
        if self._whole or self.shards > MAX_MEASURED:
            return None
        files = [self._storage.file(path, pinned=True) for path in self.paths]
        if any(file.codec for file in files):
            return None
        sizes = background.mapped(File.size, files, in_threads=self._remote)
        return LineStrata(self, list(sizes), count)


class Text(Lines):
    """Text files in UTF-8, compressed or not. A sample has the one field `text`.

    Args:
        paths: A file, a folder, a pattern, a URL or a list of them.
        by: Whether a sample is a "line", without its end, or a whole "file".
    """

    def __init__(
        self,
        paths: Paths,
        by: Literal["line", "file"] = "line",
        *,
        storage_options: Mapping[str, Any] | None = None,
        cache: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        if by not in ("line", "file"):
            raise ConfigError(f'by must be "line" or "file", got {by!r}')
        super().__init__(paths, Storage(storage_options, cache, cache_limit), TEXT_SUFFIXES)
        self._whole = by == "file"
        self.most_samples = self.shards if self._whole else None
        self._decoder = DecodeText(self._whole)

    def fingerprint(self) -> str:
        return "by file" if self._whole else "by line"

    def _lines(self, file: File, start: int, stop: float, number: int) -> Iterator[Line]:
        if not self._whole:
            yield from read_lines(file, start, stop, number)
        elif number == 1:
            yield file.label, 0, 1, b"".join(line[3] for line in read_lines(file, 0, stop, 1))


class JSONLines(Lines):
    """What `JSONL(scan=False)` makes."""

    def __init__(self, paths: Paths, *, columns: Sequence[str] | None = None, **where: Any) -> None:
        super().__init__(paths, Storage(**where), JSON_SUFFIXES)
        names = [columns] if isinstance(columns, str) else columns
        self._decoder = DecodeJSON(None if names is None else tuple(names))

    def _lines(self, file: File, start: int, stop: float, number: int) -> Iterator[Line]:
        for line in read_lines(file, start, stop, number):
            if line[3].removeprefix(codecs.BOM_UTF8).lstrip():
                yield line
                if not line[1] and self._decoder.columns:
                    self._check_columns(file, line)

    def _check_columns(self, file: File, first: Line) -> None:
        """A key that some rows lack is normal. One that none of the first has may be misspelt."""
        wanted, keys = set(self._decoder.columns), set[str]()
        with suppress(DataError):  # damage is reported when the samples reach it
            for line in chain([first], islice(read_lines(file, 0, BLOCK, 1), SAMPLED)):
                with suppress(ValueError, RecursionError):
                    keys.update(as_object(parse_json(line[3])))
                if wanted <= keys:
                    return
        for name in sorted(wanted - keys) if keys else ():
            notify(
                "warning",
                f"columns names {name!r}, which a file's first rows lack, so it is None in them; "
                + nearest(name, keys),
            )


JSONLines.__name__ = "JSONL"  # as its user knows it


class LineStrata(Strata, EncodedStream):
    """Equal ranges of the bytes of all the files, laid end to end.

    Each range is read in blocks, which a shuffle reorders, and a block in a piece for each file
    that it touches. A line belongs to the piece in which it begins. A place is how many blocks are
    done, and the byte in the next from which to go on.
    """

    inner: Lines

    def __init__(self, inner: Lines, sizes: list[int], count: int) -> None:
        self.inner, self._decoder, self._starts = inner, inner._decoder, offsets_of(np.array(sizes))
        self._total, self._remote = sum(sizes), inner._remote
        # Each block is a request, which runs on into the next block to end its last line.
        self._block = REMOTE_BLOCK if self._remote else BLOCK
        fewest, least = (1, self._block) if self._remote else (64, MIN_STRATUM)
        while count % 2 == 0 and count > fewest and self._total < count * least:
            count //= 2
        self.shards = count

    def contents(self) -> int:
        return self._total

    def _read_records(self, shard: int, place: Any) -> Iterator[tuple[Any, Any]]:
        pieces: Iterator[Iterator[Any]] = self._pieces(shard, *place or (0, 0))
        if self._remote:
            pieces = background.ahead(map(background.started, pieces), 1)
        return chain.from_iterable(pieces)

    def _pieces(self, shard: int, done: int, at: int) -> Iterator[Iterator[tuple[Line, Any]]]:
        """A reader for each part of a block that lies in one file."""
        first, last = (self._total * n // self.shards for n in (shard, shard + 1))
        blocks, file_of = np.arange(first, last, self._block), cache(self.inner._file)
        if self.shuffled and len(blocks) > 1:
            blocks = blocks[permute((b"blocks", *current_pass(), shard), len(blocks))]

        def read(number: int, file: int, base: int, start: int, stop: int) -> Iterator[Any]:
            for line in self.inner._lines(file_of(file), start - base, stop - base, 0):
                yield line, (number, base + line[1] + len(line[3]))

        def readers(at: int) -> Iterator[Iterator[tuple[Line, Any]]]:
            for number, start in enumerate(blocks[done:].tolist(), done):
                stop, start, at = min(start + self._block, last), max(start, at), 0
                while start < stop:
                    file = int(self._starts.searchsorted(start, "right")) - 1
                    base, end = self._starts[file : file + 2].tolist()
                    yield read(number, file, base, start, start := min(stop, end))

        return readers(at)  # not a generator itself: another thread would not know the pass
