"""One file, on this host or behind a URL, compressed or not."""

import bz2
import gzip
import io
import lzma
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, TypeAlias
from urllib.parse import unquote

from dataloader.errors import redacted, require
from dataloader.sources.files.ranged import Local
from dataloader.sources.files.remote.download import Download
from dataloader.sources.files.remote.objects import Object
from dataloader.sources.files.remote.systems import links

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

BUFFER = 128 << 10
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".xz": "xz"}
GZIP_MAGIC, ZSTD_MAGIC = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_OPENERS: dict[str, Any] = {"gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open}


class File:
    """`path` may hold credentials. As text, it is its `label`, which holds none."""

    def __init__(self, path: str, connect: Callable[[], Object] | None = None) -> None:
        self.path, self._connect, self.is_remote = path, connect, connect is not None
        self._object: Object | None = None
        self.label = redacted(path) if connect else path
        self.name, self.suffix = name_of(path), suffix_of(path)
        self.codec = CODECS.get(os.path.splitext(self.name)[1].lower())

    def __str__(self) -> str:
        return self.label

    def __repr__(self) -> str:
        return repr(self.label)

    @property
    def object(self) -> Object:
        """What is behind its URL. That is looked up once, so all reads are of one version."""
        # Python 3.11's `cached_property` has one lock for all files, so requests would take turns.
        if self._object is None:
            assert self._connect
            self._object = self._connect()
        return self._object

    def size(self) -> int:
        return self.object.size if self.is_remote else os.path.getsize(self.path)

    def open(self, start: int = 0, stop: float = math.inf) -> BinaryIO:
        """Its bytes, placed at `start`. They are read ahead no further than `stop`."""
        raw: io.RawIOBase
        if self.is_remote:
            raw = Download(self.object, [(start, int(min(stop, self.size())))])
        else:
            raw = Local(self.path)
        raw.seek(start)
        return io.BufferedReader(raw, int(max(1, min(BUFFER, stop - start))))

    @contextmanager
    def contents(self, start: int = 0, stop: float = math.inf) -> Iterator[Any]:
        """The same, decompressed if its name says so. Only a plain one has a `start` and `stop`."""
        with self.open() if self.codec else self.open(start, stop) as file:
            if not self.codec:
                yield file
            elif not file.peek(1):  # type: ignore[attr-defined]
                raise EOFError(
                    f"it is empty, which no {self.codec} file is; was its download cut off?"
                )
            elif self.codec in _OPENERS:
                yield _OPENERS[self.codec](file)
            else:
                yield require("pyarrow", "text").input_stream(file, compression=self.codec)

    @contextmanager
    def maybe_gzipped(
        self, place: Any, is_gzip: Callable[[bytes], bool], stop: float = math.inf
    ) -> Iterator[tuple[Any, bool]]:
        """Its contents from a place on, and whether it is gzipped, whatever its name says.

        A place is a byte of the contents and that flag. With None it is read from its start, and
        `is_gzip` is asked about its first bytes.
        """
        start, gzipped = place or (0, False)
        with self.open(0 if gzipped else start, stop) as file:
            if gzipped or (not place and is_gzip(file.peek(1))):  # type: ignore[attr-defined]
                with gzip.GzipFile(fileobj=file) as unpacked:
                    pass_over(unpacked, start)
                    yield unpacked, True
            else:
                yield file, False


def pass_over(stream: Any, count: int) -> None:
    """A decompressor cannot seek, so its first `count` bytes are read and dropped."""
    while count and (passed := len(stream.read(min(count, 1 << 20)))):
        count -= passed


def as_list(paths: Paths) -> list[Any]:
    """One path or several, as a list. They are not checked."""
    return list(paths) if isinstance(paths, Sequence) and not isinstance(paths, str) else [paths]


def is_url(path: str) -> bool:
    return "://" in path


def parts_of(path: str) -> list[str]:
    """Its folders and its name, without a URL's scheme, login, chain or query."""
    if is_url(path):
        link = next(each for each in links(path) if is_url(each))
        query = r"\?.*" if link.startswith("http") else r"\?[^/]*=.*"  # elsewhere ? is a wildcard
        path = re.sub(rf"^.*?://([^/]*@)?|{query}", "", link)
        if link.startswith("http"):
            return [unquote(part) for part in path.split("/") if part]
    return [part for part in path.split("/") if part]


def name_of(path: str) -> str:
    return "".join(parts_of(path)[-1:])


def suffix_of(path: str) -> str:
    """That of its format, in lower case: `.csv` for `a.CSV.gz`."""
    stem, suffix = os.path.splitext(name_of(path).lower())
    return os.path.splitext(stem)[1] if suffix in CODECS else suffix
