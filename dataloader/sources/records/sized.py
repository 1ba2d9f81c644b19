"""Shards that do not say how many samples they have, so that the user may."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dataloader.data.batch import Indices
from dataloader.errors import ConfigError, DataError, redacted, whole_number
from dataloader.sources.files.file import GZIP_MAGIC, name_of
from dataloader.sources.files.sharded import Files

MEASURED = 4  # shards from whose sizes a sample's is estimated
Sizes = int | Sequence[int] | Mapping[str, int] | str | os.PathLike[str]


class SizedFiles(Files):
    """A subclass passes its `sizes=` to `_take_sizes`."""

    _sizes: Indices | None = None

    def _take_sizes(self, given: Any) -> None:
        if given is None:
            return
        if isinstance(given, str | os.PathLike):
            file = self._storage.file(self._storage.find(given)[0])
            with file.contents() as text:
                try:
                    given = json.load(text)
                except ValueError as error:
                    raise ConfigError(f"sizes: {file} is not JSON: {error}") from error
        if isinstance(given, Mapping):
            known = {os.fspath(name): size for name, size in given.items()}
            known |= {os.path.abspath(name): size for name, size in known.items()}
            given = [known.get(path, known.get(name_of(path))) for path in self.paths]
            if None in given:
                missing = redacted(self.paths[given.index(None)])
                raise ConfigError(f"sizes has no entry for the name or path of {missing}")
        elif not np.ndim(given):
            given = [given] * self.shards
        if len(given) != self.shards:
            raise ConfigError(f"sizes has {len(given)} numbers, and there are {self.shards} shards")
        self._sizes = np.array([whole_number("each of sizes", size) for size in given], np.int64)

    def size(self) -> int | None:
        return None if self._sizes is None else int(self._sizes.sum())

    def shard_size(self, shard: int) -> int | None:
        return None if self._sizes is None else int(self._sizes[shard])

    def _sample_bytes(self) -> int | None:
        """From the sizes of a few shards' files. A compressed one's says too little."""
        if self._sizes is None:
            return None
        shards, nbytes = np.unique(np.linspace(0, self.shards - 1, MEASURED).astype(int)), 0
        for file in map(self._file, shards.tolist()):
            try:
                with file.open(0, len(GZIP_MAGIC)) as raw:
                    if raw.read(len(GZIP_MAGIC)) == GZIP_MAGIC or file.codec not in (None, "gzip"):
                        return None
                nbytes += file.size()
            except Exception as error:
                raise DataError(f"cannot read {file!r}: {error}") from error
        return max(1, nbytes // max(1, int(self._sizes[shards].sum())))
