"""Files that hold no descriptor or connection, since lanes keep hundreds of shards open."""

import io
import os
from typing import Any


class Ranged(io.RawIOBase):
    """A subclass gives the bytes of any range, or at least the first of them."""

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

    def read(self, count: int = -1, /) -> bytes:
        """Never fewer than `count` before the end, as pyarrow requires."""
        parts, left = [], self._size if count < 0 else count
        while part := self._some(left):
            parts.append(part)
            left -= len(part)
        return b"".join(parts)

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        data = self._some(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _some(self, count: int) -> bytes:
        start, stop = self._at, min(self._at + count, self._size)
        data = self._range(start, stop) if start < stop else b""
        self._at += len(data)
        return data


class Local(Ranged):
    def __init__(self, path: str) -> None:
        super().__init__(path, os.path.getsize(path))

    def _range(self, start: int, stop: int) -> bytes:
        with open(self.name, "rb", buffering=0) as file:
            return os.pread(file.fileno(), stop - start, start)
