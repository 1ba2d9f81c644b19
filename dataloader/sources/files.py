"""From what users call their files to open files, on this host or behind an fsspec URL."""

import bz2
import glob
import gzip
import io
import lzma
import math
import os
import re
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, TypeAlias, TypeVar

from dataloader.errors import ConfigError, require

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
T = TypeVar("T")

PAUSES = (0.05, 0.2, 0.8, 2.0, 4.0)  # seconds before each retry
BUFFER = 1 << 20  # the least that one request fetches
LOCAL_BUFFER = 128 << 10
MAX_CHECKED = 64  # of more URLs than this, only the first and last are looked up in advance
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".xz": "xz"}
GZIP_MAGIC, ZSTD_MAGIC = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_OPENERS: dict[str, Any] = {"gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open}
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")


def expand(paths: Paths) -> list[str]:
    """Absolute paths and URLs. Lists and braces keep their order; globs and folders are sorted."""
    listed: Sequence[Any]
    listed = paths if isinstance(paths, Sequence) and not isinstance(paths, str) else [paths]
    if not listed or not all(isinstance(each, str | os.PathLike) and each for each in listed):
        raise ConfigError(f"expected a path, a pattern, a URL or a list of them, got {paths!r}")
    patterns: list[str] = []
    for given in (os.fspath(each) for each in listed):
        given = given if is_url(given) else os.path.expanduser(given)
        patterns += [given] if not is_url(given) and os.path.exists(given) else _unbrace(given)
    urls = all(is_url(each) and not glob.has_magic(each.partition("?")[0]) for each in patterns)
    ends = patterns[0], patterns[-1]
    if urls and len(patterns) > MAX_CHECKED and all(_matches(url) == [url] for url in ends):
        return patterns
    return [path for pattern in patterns for path in _matches(pattern)]


def _matches(pattern: str) -> list[str]:
    if not (matches := _match_url(pattern) if is_url(pattern) else _match(pattern)):
        where = "" if is_url(pattern) or os.path.isabs(pattern) else f" in {os.getcwd()}"
        raise ConfigError(f"no file matches {pattern!r}{where}; check the path")
    return sorted(matches)


def open_binary(path: str) -> BinaryIO:
    """A seekable file. Behind a URL, a failed read is tried again from the same byte."""
    return io.BufferedReader(_Remote(path), BUFFER) if is_url(path) else open(path, "rb")


def open_lightly(path: str, expected: float = math.inf) -> BinaryIO:
    """The same, but it holds no descriptor, since lanes keep hundreds of shards open.

    It reads ahead no further than the bytes that are `expected` to be wanted.
    """
    raw, most = (_Remote(path), BUFFER) if is_url(path) else (_Local(path), LOCAL_BUFFER)
    return io.BufferedReader(raw, int(min(most, expected)))


@contextmanager
def open_stream(path: str, start: int = 0, expected: float = math.inf) -> Iterator[Any]:
    """A file's contents, decompressed if its name says so. Only a plain one has a `start`."""
    with open_lightly(path, expected) as file:
        file.seek(start)
        if not (codec := codec_of(path)):
            yield file
        elif not file.peek(1):  # type: ignore[attr-defined]
            raise EOFError(f"it is empty, which no {codec} file is; was its download cut off?")
        elif codec in _OPENERS:
            yield _OPENERS[codec](file)
        else:
            yield require("pyarrow", "text").input_stream(file, compression=codec)


def chunks(path: str, size: int, start: int, expected: float) -> Generator[bytes, None, None]:
    """Its contents from byte `start` on, up to `size` bytes at a time.

    A compressed file is always read in the same steps, so damage always costs the same bytes.
    """
    unwanted = start if codec_of(path) else 0
    with open_stream(path, start - unwanted, expected) as stream:
        read = getattr(stream, "read1", stream.read)  # which keeps what lies before damage
        while chunk := read(size):
            if len(chunk) > unwanted:
                yield chunk[unwanted:]
            unwanted = max(0, unwanted - len(chunk))


def codec_of(path: str) -> str | None:
    return CODECS.get(os.path.splitext(path.partition("?")[0])[1].lower())


def size_of(path: str) -> int:
    with open_lightly(path, 1) as file:
        return file.seek(0, os.SEEK_END)


def is_url(path: str) -> bool:
    return "://" in path


def _unbrace(pattern: str) -> Iterator[str]:
    if not (match := _BRACES.search(pattern)):
        yield pattern
        return
    first, last, listed = match.groups()
    if listed:
        choices = listed.split(",")
    else:
        step = 1 if int(first) <= int(last) else -1
        width = min(len(first), len(last))
        choices = [f"{n:0{width}}" for n in range(int(first), int(last) + step, step)]
    for choice in choices:
        yield from _unbrace(pattern[: match.start()] + choice + pattern[match.end() :])


def _is_data(below: str) -> bool:
    """Writers leave markers, checksums and unfinished work in a folder under such names."""
    return not any(part.startswith(("_", ".")) and "=" not in part for part in below.split("/"))


def _match(pattern: str) -> set[str]:
    found = set()
    for hit in [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True):
        root = os.path.abspath(hit)
        if not os.path.isdir(root):
            found.add(root)
            continue
        for folder, folders, names in os.walk(root, onerror=_raise, followlinks=True):
            folders[:] = filter(_is_data, folders)
            found |= {os.path.join(folder, name) for name in filter(_is_data, names)}
    return found


def _raise(error: OSError) -> None:
    raise error


def _match_url(url: str) -> set[str]:
    system, path = _filesystem(url)

    def listing() -> list[str]:
        system.invalidate_cache()
        # A query string is no pattern.
        if glob.has_magic(path.partition("?")[0] if is_url(path) else path):
            hits = system.glob(path, detail=True)
        else:
            hits = {path: system.info(path)}
        found = []
        for hit, info in hits.items():
            below = system.find(hit) if info["type"] == "directory" else [hit]
            found += [n for n in below if _is_data(n[len(hit) :]) and not n.endswith("/")]
        return found

    try:
        return set(map(system.unstrip_protocol, _retry(url, listing)))
    except FileNotFoundError:
        return set()


def _filesystem(url: str) -> tuple[Any, str]:
    fsspec = require("fsspec", "cloud")
    try:
        system, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise ConfigError(f"cannot open {url}: {error}") from error
    return system, path


def _retry(url: str, attempt: Callable[[], T]) -> T:
    pauses = iter(PAUSES)
    while True:
        try:
            return attempt()
        except Exception as error:  # each backend has its own classes
            if _denied(error):
                raise PermissionError(f"{url}: access denied ({error})") from error
            # fsspec's HTTP backend calls any failure "not found", with the real one as its cause.
            cause = error.__cause__
            vague = is_url(str(error)) and cause and getattr(cause, "status", None) != 404
            if isinstance(error, FileNotFoundError) and not vague:
                raise FileNotFoundError(f"{url} does not exist") from error
            if (pause := next(pauses, None)) is None:
                message = f"{url} failed {len(PAUSES) + 1} times, last with {error!r}"
                raise ConnectionError(message) from error
        time.sleep(pause)


def _denied(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, PermissionError)
        or getattr(error, "status", None) in (401, 403)
        or type(error).__name__ == "NoCredentialsError"
        or _denied(error.__cause__)
    )


class _Ranged(io.RawIOBase):
    """A file of which each read is a request by itself."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self._size, self._at = name, size, 0

    def _range(self, start: int, stop: int) -> bytes:
        raise NotImplementedError

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, (0, self._at, self._size)[whence] + offset)
        return self._at

    def readall(self) -> bytes:
        return self._fetch(self._size)

    def readinto(self, buffer: Any) -> int:
        data = self._fetch(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _fetch(self, count: int) -> bytes:
        start, stop = self._at, min(self._at + count, self._size)
        data = self._range(start, stop) if start < stop else b""
        self._at += len(data)
        return data


class _Local(_Ranged):
    def __init__(self, path: str) -> None:
        super().__init__(path, os.path.getsize(path))

    def _range(self, start: int, stop: int) -> bytes:
        with open(self.name, "rb", buffering=0) as file:
            return os.pread(file.fileno(), stop - start, start)


class _Remote(_Ranged):
    """Repeating a ranged request can neither lose nor double a byte."""

    def __init__(self, url: str) -> None:
        self._system, self._path = _filesystem(url)
        size = _retry(url, lambda: self._system.size(self._path))
        if size is None:
            raise OSError(f"{url}: the server gives no size, so it cannot be read in ranges")
        super().__init__(url, int(size))

    def _range(self, start: int, stop: int) -> bytes:
        def attempt() -> bytes:
            data: bytes = self._system.cat_file(self._path, start=start, end=stop)
            if len(data) != stop - start:
                raise OSError(f"asked for bytes {start} to {stop}, and got {len(data)} bytes")
            return data

        return _retry(self.name, attempt)
