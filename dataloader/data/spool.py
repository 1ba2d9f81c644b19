"""The latest downloads, in memory that a host's workers share, for shards with several readers.

Lanes that share a shard keep step, so a ring of the latest answers is enough: the first reader to
want a range fetches it, and the others find it there. Nothing is locked. Each answer has a
checksum, so a race, a kill or a reader that is a whole ring behind costs only another download.
"""

import hashlib
import os
import struct
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from weakref import ref

import numpy as np

MOST_BYTES = 512 << 20  # twice what a worker reads ahead
PATIENCE, POLL = 30.0, 0.005  # seconds for another worker's download; that worker may be frozen
# The memory has where the ring's latest answer ends, a flag for each worker by its pid, a hash
# table of slots, and the ring.
_SLOTS, _PIDS = 1 << 16, 1 << 12
# A slot has the hash of a range's name. While the range is fetched, it has that process's pid and
# the time that it began. Afterwards it has the answer's place in the ring, length and checksum.
_SLOT = struct.Struct("<16sqdqqI4x")
# A trainer may have several loaders with workers=0. Any of their spools does for any download,
# since a name says whose it is. A loader that is dropped unclosed must not be kept by this.
_joined: list["ref[Spool]"] = []


class Spool:
    """`memory` starts as zeros. The stream's `lanes` read so many separate `groups` of shards."""

    def __init__(self, memory: memoryview, lanes: int, groups: int, task_timeout: float) -> None:
        self._lanes, self._groups = lanes, groups
        self._patience = min(PATIENCE, task_timeout / 4)  # or waiting would get a worker replaced
        self._end = np.frombuffer(memory, np.int64, 1)  # of the latest answer in the ring
        # One that was replaced still counts, which is apt: its successor reads its shards again.
        self._workers = np.frombuffer(memory, np.bool_, _PIDS, 8)
        self._slots, self._ring = memory[8 + _PIDS : self.size(0)], memory[self.size(0) :]

    @staticmethod
    def size(ring: int) -> int:
        return 8 + _PIDS + _SLOTS * _SLOT.size + ring

    def join(self) -> None:
        """This process is one of the workers, and its downloads may go through the spool."""
        self._workers[os.getpid() % _PIDS] = True
        _joined.append(ref(self))

    def leave(self) -> None:
        with suppress(ValueError):
            _joined.remove(ref(self))

    @property
    def is_needed(self) -> bool:
        """Where each shard has one reader, copying its bytes here would only cost time."""
        return max(self._lanes, int(np.count_nonzero(self._workers))) > self._groups

    def read(self, name: str, length: int, fetch: Callable[[], bytes]) -> bytes:
        tag = hashlib.blake2b(name.encode(), digest_size=16).digest()
        slot = int.from_bytes(tag) % _SLOTS * _SLOT.size
        if len(kept := self._wait_for(tag, slot)) >= length > 0:
            return kept[-length:]
        _SLOT.pack_into(self._slots, slot, tag, os.getpid(), time.monotonic(), 0, 0, 0)
        place = 0, 0, 0
        try:
            place = self._keep(tag, data := fetch())
        finally:
            _SLOT.pack_into(self._slots, slot, tag, 0, 0, *place)
        return data

    def _wait_for(self, tag: bytes, slot: int) -> bytes:
        while True:
            found, pid, since, start, length, checksum = _SLOT.unpack_from(self._slots, slot)
            if found != tag:
                return b""
            if not pid:
                data = bytes(self._ring[start : start + length])
                return data if _checksum(tag, data) == checksum else b""
            if time.monotonic() > since + self._patience or not _is_alive(pid):
                return b""
            time.sleep(POLL)

    def _keep(self, tag: bytes, data: bytes) -> tuple[int, int, int]:
        if (length := len(data)) > len(self._ring):
            return 0, 0, 0
        start = end if (end := self._end.item(0)) + length <= len(self._ring) else 0
        self._end[0] = start + length
        self._ring[start : start + length] = data
        return start, length, _checksum(tag, data)


def _is_alive(pid: int) -> bool:
    """psutil has this, but importing the library must not load psutil."""
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _checksum(tag: bytes, data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(tag))


def shared(name: str, length: int, fetch: Callable[[], bytes]) -> bytes:
    """What `fetch` gives, or has just given another reader: the `length` bytes up to some place.

    `name` is that of the place. Requests end at fixed places, but start wherever a reader does.
    """
    for each in _joined.copy():
        if (spool := each()) and spool.is_needed:
            return spool.read(name, length, fetch)
    return fetch()
