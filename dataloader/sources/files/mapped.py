"""Local files that are read at random through memory maps."""

import mmap
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from dataloader.data.file_order import FileOrder
from dataloader.errors import ConfigError, redacted
from dataloader.sources.files.file import Paths, as_list, is_url
from dataloader.sources.files.storage import Storage

MAX_OPEN = 128  # each map holds a descriptor, and macOS allows a process 256
_PACKED = (".gz", ".bz2", ".xz", ".zst", ".zip", ".npz")


class Mapped:
    """Files by their number. Each is mapped when first read, so a copy holds only their names.

    Args:
        suffixes: Those of the reader's format.
        is_data: False for what the format's tools write beside it. It is asked about the files of
            folders and patterns, and never about one that the user has named.
    """

    def __init__(
        self, paths: Paths, suffixes: Collection[str] = (), is_data: Callable[[str], bool] = bool
    ) -> None:
        for path in as_list(paths):  # before a store is asked for its listing
            refuse_url(path)
        found, named = Storage().find(paths, suffixes), set(map(_absolute, as_list(paths)))
        # If none looks like data, the reader is the one to say what is wrong with them.
        self.paths = [path for path in found if path in named or is_data(path)] or list(found)
        self.order = FileOrder.of(self.paths)
        self.passed_over = sorted({*found.passed_over, *found} - {*self.paths})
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


def refuse_url(path: Any) -> None:
    """For every reader that takes only local files."""
    if isinstance(path, str) and is_url(path):
        raise ConfigError(
            f"{redacted(path)!r} is read at random, so it must be local; download it first"
        )


def _absolute(path: Any) -> Any:
    """A file's path as a listing gives it. A folder or a pattern stays as it is."""
    full = isinstance(path, str | os.PathLike) and os.path.abspath(os.path.expanduser(path))
    return full if full and os.path.isfile(full) else path


def _size(path: str) -> int:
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
