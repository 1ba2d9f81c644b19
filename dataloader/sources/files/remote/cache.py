"""Downloaded bytes in a folder that processes share. Version 1 of its format is:

    dataloader-v1/
        used                  about how many bytes are stored, as text; also the lock on making room
        <key>/<start>-<stop>  those bytes of one version of one object
        <key>/<...>.part      the same while it is fetched and written; also the lock on fetching it
        <key>/whole.part      the lock on a request that may bring all of the object

A piece gets its name only when all of it is on the disk, and never changes. So whatever fails or is
killed, and whatever is deleted meanwhile, the cost is only another download.
"""

import errno
import fcntl
import logging
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from dataloader.data.background import polling
from dataloader.data.context import listener, notify
from dataloader.data.failure import printable
from dataloader.errors import ConfigError

log = logging.getLogger("dataloader")
VERSION = 1
PATIENCE, POLL = 60.0, 0.005  # seconds for another process's download; that process may be frozen
RECOUNT = 60.0  # seconds before a cache that was full is searched for room again
SPARE = 1 << 30  # bytes left free on the disk, or a twentieth of a smaller one
_PIECE = re.compile(r"(\d+)-(\d+)")


class Downloader(Protocol):
    """What a cache needs of an object's `Origin`."""

    def fetch(self, start: int, stop: int, will_be_stored: bool) -> tuple[int, Any]: ...

    def may_come_whole(self) -> bool: ...


class Cache:
    """When it is full, it drops the objects that were last used before this dataset was built."""

    _is_durable = True  # its pieces are synced to the disk, and a host that lacks it makes it

    def __init__(self, folder: str | os.PathLike[str], limit: int | None) -> None:
        self._root = Path(folder).expanduser().absolute() / f"dataloader-v{VERSION}"
        self._limit, self._made, self._full_until = limit, time.time(), 0.0
        self._warnings: tuple[str, ...] = ()  # those given so far, which workers' copies know too
        try:
            self._root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"cache= must be a folder that can be written to: {error}") from error

    def read(self, key: str, start: int, stop: int, origin: Downloader) -> bytes:
        """Only the gaps between the stored pieces are fetched, and each becomes a piece.

        With the pieces `0-100` and `300-500`, reading 50 to 400 fetches and stores `100-300`.
        """
        folder, parts = self._root / key, []
        with suppress(OSError):
            _note_use(folder)
        while start < stop:
            data, gap_end = _stored(folder, start, stop)
            parts.append(data or self._fill_gap(folder, start, gap_end, origin))
            start += len(parts[-1])
        return b"".join(parts)

    def warn_once(self, text: str) -> None:
        """A worker sends it to the trainer, which logs it once for all of them."""
        if text in self._warnings:
            return
        self._warnings += (text,)
        if listener.get(None):
            notify("advice", text)
        else:
            _log_once(text)

    def _fill_gap(self, folder: Path, start: int, stop: int, origin: Downloader) -> bytes:
        """One process fetches a range, while others wait for it and then find it stored.

        If the answer may be the whole object, they wait for each other whatever their ranges are.
        """
        with ExitStack() as claims:
            part = None
            if will_be_stored := self._keeps(origin):
                with self._forgiving():
                    folder.mkdir(parents=self._is_durable, exist_ok=True)
                    if origin.may_come_whole():
                        claims.enter_context(_claimed(folder / "whole.part"))
                    if not origin.may_come_whole():  # the request that we waited for got a range
                        claims.close()
                    part = claims.enter_context(_claimed(folder / f"{start}-{stop}.part"))
                if stored := _stored(folder, start, stop)[0]:  # by whoever had the claim before
                    return stored
            first, data = origin.fetch(start, stop, will_be_stored)
            if part and self._keeps(origin):  # the answer may have changed that
                with self._forgiving():
                    self._store(part, data, folder / f"{first}-{first + len(data)}")
            return bytes(data[start - first : stop - first])

    def _keeps(self, origin: Downloader) -> bool:
        """Whether what is being fetched is to be stored."""
        return True

    def _store(self, part: BinaryIO, data: Any, path: Path) -> None:
        self._reserve(part, len(data))
        with open(part.fileno(), "wb", closefd=False) as writer:  # it writes all, or fails
            writer.write(data)
        if self._is_durable:
            os.fsync(part.fileno())
        os.rename(part.name, path)
        _note_use(path.parent)

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        """A folder that is full or gone costs downloads, and must not stop the training."""
        try:
            yield
        except OSError as error:
            self._complain(error)

    def _complain(self, error: OSError) -> None:
        self.warn_once(
            f"the cache {self._root.parent} cannot keep all that is read, so some is downloaded "
            f"again: {error.strerror}"
        )

    def _reserve(self, part: BinaryIO, size: int) -> None:
        """Count `size` more bytes as used, making room if need be. Raises if there is none."""
        with open(self._root / "used", "a+") as counter, _locked(counter):
            counter.seek(0)
            used = int(text) if (text := counter.read()).isdecimal() else None
            if used is None or (self._room(used) < size and time.time() > self._full_until):
                used = self._make_room(size)
            fits = self._room(used) >= size
            counter.truncate(0)
            counter.write(str(used + size * fits))
            counter.flush()
            if not fits:
                raise OSError(errno.ENOSPC, "it has reached its limit, or its disk is nearly full")
            part.truncate(size)  # so that a recount sees it

    def _room(self, used: int) -> int:
        total, _, free = shutil.disk_usage(self._root)
        free -= min(SPARE, total // 20)
        return free if self._limit is None else min(free, self._limit - used)

    def _make_room(self, size: int) -> int:
        """Count the bytes anew, and drop old objects. Returns the bytes that are left."""
        objects = []
        for folder in self._root.glob("[0-9a-f]" * 32):
            with suppress(OSError):
                objects.append((folder.stat().st_mtime, _bytes_in(folder), folder))
        used = sum(nbytes for _, nbytes, _ in objects)
        # Room for many pieces at once, since counting takes long.
        wanted = size + used // 20 if self._room(used) < size else 0
        for last_used, nbytes, folder in sorted(objects):
            if last_used < self._made and self._room(used) < wanted:
                shutil.rmtree(folder, ignore_errors=True)
                used -= nbytes
        if self._room(used) < size:
            self._full_until = time.time() + RECOUNT
        return used


@cache
def _log_once(text: str) -> None:
    """Many datasets may share one folder."""
    log.warning("%s", printable(text))


def _note_use(folder: Path) -> None:
    """The time is given, since the kernel's own clock for files runs behind `time.time`."""
    os.utime(folder, (time.time(),) * 2)


def _bytes_in(folder: Path) -> int:
    total = 0
    for piece in folder.iterdir():
        with suppress(FileNotFoundError):  # it has just been given its name
            total += piece.stat().st_size
    return total


def _stored(folder: Path, start: int, stop: int) -> tuple[bytes, int]:
    """As much from `start` on as one piece has. If none has any, also where that gap ends."""
    pieces = [(start, stop)]
    if not os.path.exists(folder / f"{start}-{stop}"):
        names = []
        with suppress(OSError):
            names = os.listdir(folder)
        pieces = [(int(m[1]), int(m[2])) for m in map(_PIECE.fullmatch, names) if m]
    for first, last in sorted(pieces):
        if first > start:
            return b"", min(first, stop)
        if start < last:
            with suppress(OSError), open(folder / f"{first}-{last}", "rb") as file:
                if file.seek(0, os.SEEK_END) == last - first:
                    file.seek(start - first)
                    return file.read(min(last, stop) - start), stop
    return b"", stop


@contextmanager
def _claimed(path: Path) -> Iterator[BinaryIO]:
    """A file to write, once nobody else has it. It is deleted unless it is renamed."""
    while True:
        with open(path, "r+b", buffering=0, opener=_creating) as file, _locked(file):
            if not _is_named(file):  # its last holder has renamed or deleted it
                continue
            try:
                yield file
            finally:
                with suppress(OSError):
                    if _is_named(file):
                        path.unlink()
            return


def _creating(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o666)


def _is_named(file: BinaryIO) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(file.name))
    except FileNotFoundError:
        return False


@contextmanager
def _locked(file: Any) -> Iterator[None]:
    """The lock also ends with its process."""
    for is_late in polling(PATIENCE, POLL):
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        if is_late:
            raise OSError(errno.ETIMEDOUT, f"another process has held a lock for {PATIENCE:g} s")
    try:
        yield
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough, if a forked child has the file
