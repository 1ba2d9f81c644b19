"""Local files that are read at random through memory maps."""

import mmap
import os
from contextlib import suppress
from typing import Any

from dataloader.errors import ConfigError
from dataloader.sources.files import Paths, expand, is_url

MAX_OPEN = 128  # each map holds a descriptor, and macOS allows a process 256
_PACKED = (".gz", ".bz2", ".xz", ".zst", ".zip", ".npz")


class Mapped:
    """Files by their number. Each is mapped when first read, so a copy holds only their names."""

    def __init__(self, paths: Paths) -> None:
        self.paths = expand(paths)
        self.sizes = [_size(path) for path in self.paths]
        self._maps: dict[int, mmap.mmap] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_maps": {}}

    def __getitem__(self, number: int) -> mmap.mmap:
        if (memory := self._maps.get(number)) is None:
            with open(self.paths[number], "rb") as file:
                if (size := os.fstat(file.fileno()).st_size) != self.sizes[number]:
                    raise ConfigError(
                        f"{self.paths[number]!r} has {size} bytes, but had {self.sizes[number]} "
                        "when the dataset was built. Build it again once the file is complete"
                    )
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            if len(self._maps) >= MAX_OPEN:
                with suppress(KeyError):  # other threads have emptied it
                    self._maps.popitem()
            self._maps[number] = memory
        return memory


def _size(path: str) -> int:
    if is_url(path):
        raise ConfigError(f"{path!r} is read at random, so it must be local; download it first")
    if path.lower().endswith(_PACKED):
        raise ConfigError(f"{path!r} is read at random, so it cannot be compressed; unpack it")
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
    except OSError as error:
        raise ConfigError(f"cannot read {path!r}: {error.strerror}") from error
    if not size:
        raise ConfigError(f"{path!r} is empty")
    return size
