"""A pipeline frozen into one shared file, from which any process gets private copies.

Large arrays lie beside the pickles and are mapped copy-on-write, so a host pays for them once.

    each part's pickle and arrays | the store | the spool | a `Manifest` | its length, in 8 bytes

The store and the spool are memory that workers share. Until they use it, it is a hole in the file.
"""

import mmap
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from dataloader.data.adapters import origin
from dataloader.data.failure import printable
from dataloader.data.pipeline import Pipeline
from dataloader.data.spool import MOST_BYTES, Spool
from dataloader.data.streams import PAGES
from dataloader.errors import ConfigError
from dataloader.execute.pickler import dump, explain_failure
from dataloader.execute.store import SharedStore, table_size
from dataloader.plan.spec import Spec
from dataloader.transport import pickling
from dataloader.transport.host import usable_memory
from dataloader.transport.messages import Settings, log
from dataloader.transport.shm.memory import MemoryFile, aligned, map_file, reserve

CHUNK_BYTES = 8 << 20
Range = tuple[int, int]


class Manifest(msgspec.Struct):
    spec: Spec
    settings: Settings
    folder: bytes
    path: list[bytes]
    parts: dict[str, list[Range]]  # each part's pickle, then its large arrays
    python: tuple[int, int]
    files: list[bytes]  # what the dataset names, for another host to check
    store: Range  # for `dataset.cache()` and resident tables
    spool: Range  # for recent downloads


class FrozenPipeline:
    """It owns `file`, and closes it."""

    def __init__(self, file: MemoryFile) -> None:
        self._file = file
        self.fd = fd = file.fd
        end = os.fstat(fd).st_size - 8
        length = int.from_bytes(os.pread(fd, 8, end))
        self._manifest = msgspec.msgpack.decode(os.pread(fd, length, end - length), type=Manifest)
        self.spec, self.settings = self._manifest.spec, self._manifest.settings

    @classmethod
    def freeze(cls, pipeline: Pipeline, spec: Spec, settings: Settings) -> "FrozenPipeline":
        sources = [leaf.source for leaf in pipeline.leaves()]
        if settings.threads > 1 and not any(getattr(s, "thread_safe", 0) for s in sources):
            log.warning(
                "threads= is unused: %s is not a random dataset with thread_safe set", spec.name
            )
        # The parts are pickled separately, because each shard of a stream needs a fresh copy of
        # its source alone, and the coordinator needs only the sampling.
        verbs = replace(pipeline.with_sources(lambda _: None), sampling=None)
        values = {f"source {number}": source for number, source in enumerate(sources)}
        values |= {"verbs": verbs, "sampling": pipeline.sampling}
        try:
            pickled = {name: dump(value) for name, value in values.items()}
        except Exception as error:
            raise ConfigError(explain_failure(pipeline, sources, error)) from error
        size, places = 0, {}
        for name, part in pickled.items():
            places[name] = [(start := aligned(size), size := start + len(data)) for data in part]
        path = [os.fsencode(os.path.abspath(entry)) for entry in sys.path]
        store = aligned(size), aligned(size) + aligned(_store_size(pipeline, spec))
        spool = store[1], store[1] + _spool_size(spec)
        manifest = Manifest(
            spec,
            settings,
            os.getcwdb(),
            path,
            places,
            sys.version_info[:2],
            [name for source in sources for name in _files(source)],
            store,
            spool,
        )
        memory = reserve("pipeline", size)
        with open(memory.fd, "wb", closefd=False) as file:
            for name, part in pickled.items():
                for (start, _), data in zip(places[name], part, strict=True):
                    file.seek(start)
                    file.write(data)
            file.seek(spool[1])
            file.write(file.write(msgspec.msgpack.encode(manifest)).to_bytes(8))
        return cls(memory)

    def chunk(self, offset: int) -> tuple[bytes, int | None]:
        """The bytes at `offset`, and where the next ones are. The hole is left out."""
        hole, after = self._manifest.store[0], self._manifest.spool[1]
        end = os.fstat(self.fd).st_size
        stop = min(offset + CHUNK_BYTES, hole if offset < hole else end)
        data = os.pread(self.fd, max(0, stop - offset), offset)
        return data, after if stop == hole and offset < hole else stop if stop < end else None

    def lacking(self, remote: bool) -> str | None:
        """What this process would need in order to use the pipeline, if anything."""
        if (python := self._manifest.python) != sys.version_info[:2]:
            return f"Python {python[0]}.{python[1]}, as the service has"
        files = map(os.fsdecode, self._manifest.files if remote else ())
        missing = next((file for file in files if not os.path.exists(file)), None)
        return missing and printable(f"{missing}, at the same path as on the service's host")

    def adopt_paths(self) -> None:
        """Find modules and relative paths as the process that froze the pipeline did."""
        sys.path[:] = dict.fromkeys([*map(os.fsdecode, self._manifest.path), *sys.path])
        if os.path.isdir(self._manifest.folder):
            os.chdir(self._manifest.folder)

    def load(self, part: str) -> tuple[Any, Sequence[Any]]:
        """A fresh copy of a part, and the random generators inside it."""
        memory = map_file(self.fd, mmap.MAP_PRIVATE)
        value, generators = pickling.load([memory[a:b] for a, b in self._manifest.parts[part]], 2)
        return value, generators

    def close(self) -> None:
        self._file.close()

    def store(self) -> SharedStore:
        """The memory of `dataset.cache()` or of resident tables. Unlike the parts, it is shared."""
        return SharedStore(self.fd, *self._manifest.store, _slots(self.spec))

    def spool(self) -> Spool | None:
        """If the pipeline reads remote shards."""
        if not (groups := _remote_groups(self.spec)):
            return None
        memory = map_file(self.fd, mmap.MAP_SHARED)[slice(*self._manifest.spool)]
        return Spool(memory, self.spec.layouts[0].count, min(groups), self.settings.task_timeout)


def _remote_groups(spec: Spec) -> list[int]:
    return [each.groups for each in spec.lanes.readings if each.remote] if spec.lanes else []


def _files(source: Any) -> list[bytes]:
    """The existing files and folders among a dataset's attributes, and first in its lists."""
    values = list(getattr(origin(source), "__dict__", {}).values())
    lists = [
        each
        for each in values
        if isinstance(each, list | tuple | np.ndarray) and getattr(each, "ndim", 1) == 1
    ]
    values += [each[0] for each in lists if len(each)]
    names = [
        os.fsencode(each)
        for each in values
        if isinstance(each, Path) or (isinstance(each, str) and "/" in each[:4096])
    ]
    return [name for name in names if os.path.exists(name)]


def _store_size(pipeline: Pipeline, spec: Spec) -> int:
    if spec.lanes:  # a table's size is only estimated, and room that is not used costs nothing
        resident = sum(reading.resident for reading in spec.lanes.readings)
        return resident and table_size(_slots(spec)) + 4 * resident + CHUNK_BYTES
    if pipeline.cached is None:
        return 0
    memory = usable_memory()
    limit = min(memory, pipeline.cache_limit or memory // 2)
    return table_size(_slots(spec)) + limit


def _spool_size(spec: Spec) -> int:
    return Spool.size(min(MOST_BYTES, usable_memory() // 16)) if _remote_groups(spec) else 0


def _slots(spec: Spec) -> int:
    return PAGES * len(spec.lanes.readings) if spec.lanes else int(spec.identity["size"])
