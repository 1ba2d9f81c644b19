"""A pipeline frozen into one shared file, from which any process gets private copies.

Large arrays lie beside the pickles and are mapped copy-on-write, so a host pays for them once.
"""

import io
import marshal
import mmap
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle
import msgspec
import numpy as np

from dataloader.data.adapters import origin
from dataloader.data.batch import Array
from dataloader.data.context import is_generator
from dataloader.data.failure import printable
from dataloader.data.pipeline import Pipeline
from dataloader.data.spool import MOST_BYTES, Spool
from dataloader.data.streams import PAGES
from dataloader.errors import ConfigError
from dataloader.execute.store import SharedStore, table_size
from dataloader.plan.spec import Spec
from dataloader.transport import pickling
from dataloader.transport.host import usable_memory
from dataloader.transport.messages import Settings, log
from dataloader.transport.shm.memory import MemoryFile, address_of, aligned, map_file, reserve

SHARED_FROM = 64 << 10
CHUNK_BYTES = 8 << 20
Range = tuple[int, int]


class Contents(msgspec.Struct):
    spec: Spec
    settings: Settings
    folder: bytes
    path: list[bytes]
    parts: dict[str, list[Range]]  # each part's pickle, then its large arrays
    python: tuple[int, int]
    files: list[bytes]  # what the dataset names, for another host to check
    store: Range  # for `dataset.cache()` and resident tables: a hole in the file until it is used
    spool: Range  # the rest of that hole


class FrozenPipeline:
    """It owns `file`. The contents are at its end, followed by their length."""

    def __init__(self, file: MemoryFile) -> None:
        self._file = file
        self.fd = fd = file.fd
        end = os.fstat(fd).st_size - 8
        length = int.from_bytes(os.pread(fd, 8, end))
        self._contents = msgspec.msgpack.decode(os.pread(fd, length, end - length), type=Contents)
        self.spec, self.settings = self._contents.spec, self._contents.settings

    @classmethod
    def freeze(cls, pipeline: Pipeline, spec: Spec, settings: Settings) -> "FrozenPipeline":
        sources = [leaf.source for leaf in pipeline.leaves()]
        if settings.threads > 1 and not any(getattr(s, "thread_safe", 0) for s in sources):
            log.warning(
                "threads= is unused: %s is not a random dataset with thread_safe set", spec.name
            )
        # Apart, since each shard needs a fresh source, and the coordinator only the sampling.
        verbs = replace(pipeline.with_sources(lambda _: None), sampling=None)
        values = {f"source {number}": source for number, source in enumerate(sources)}
        values |= {"verbs": verbs, "sampling": pipeline.sampling}
        try:
            pickled = {name: _dump(value) for name, value in values.items()}
        except Exception as error:
            raise ConfigError(_explain(pipeline, sources, error)) from error
        size, places = 0, {}
        for name, part in pickled.items():
            places[name] = [(start := aligned(size), size := start + len(data)) for data in part]
        path = [os.fsencode(os.path.abspath(entry)) for entry in sys.path]
        store = aligned(size), aligned(size) + aligned(_store_size(pipeline, spec))
        spool = store[1], store[1] + _spool_size(spec)
        contents = Contents(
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
            file.write(file.write(msgspec.msgpack.encode(contents)).to_bytes(8))
        return cls(memory)

    def chunk(self, offset: int) -> tuple[bytes, int | None]:
        """The bytes at `offset`, and where the next ones are. The hole is left out."""
        hole, after = self._contents.store[0], self._contents.spool[1]
        end = os.fstat(self.fd).st_size
        stop = min(offset + CHUNK_BYTES, hole if offset < hole else end)
        data = os.pread(self.fd, max(0, stop - offset), offset)
        return data, after if stop == hole and offset < hole else stop if stop < end else None

    def lacking(self, remote: bool) -> str | None:
        """What this process would need in order to use the pipeline, if anything."""
        if (python := self._contents.python) != sys.version_info[:2]:
            return f"Python {python[0]}.{python[1]}, as the service has"
        files = map(os.fsdecode, self._contents.files if remote else ())
        missing = next((file for file in files if not os.path.exists(file)), None)
        return missing and printable(f"{missing}, at the same path as on the service's host")

    def adopt_paths(self) -> None:
        """Find modules and relative paths as the process that froze the pipeline did."""
        sys.path[:] = dict.fromkeys([*map(os.fsdecode, self._contents.path), *sys.path])
        if os.path.isdir(self._contents.folder):
            os.chdir(self._contents.folder)

    def load(self, part: str) -> tuple[Any, Sequence[Any]]:
        """A fresh copy of a part, and the random generators inside it."""
        memory = map_file(self.fd, mmap.MAP_PRIVATE)
        value, generators = pickling.load([memory[a:b] for a, b in self._contents.parts[part]], 2)
        return value, generators

    def close(self) -> None:
        self._file.close()

    def store(self) -> SharedStore:
        """The memory of `dataset.cache()` or of resident tables. Unlike the parts, it is shared."""
        return SharedStore(self.fd, *self._contents.store, _slots(self.spec))

    def spool(self) -> Spool | None:
        """If the pipeline reads remote shards."""
        if not (groups := _remote_groups(self.spec)):
            return None
        memory = map_file(self.fd, mmap.MAP_SHARED)[slice(*self._contents.spool)]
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


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, generators: list[Any], file: io.BytesIO, **options: Any) -> None:
        self.generators = generators
        super().__init__(file, **options)

    def reducer_override(self, value: Any) -> Any:
        if is_generator(value):
            self.generators.append(value)
        elif type(value) is CodeType:  # cloudpickle would drop the file name from tracebacks
            return marshal.loads, (marshal.dumps(value),)
        elif isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO):
            raise TypeError(f"cannot copy the open file {getattr(value, 'name', value)!r}")
        elif type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            if place := _place_in_file(value):
                return _map_again, (*place, value.shape, value.dtype, value.strides)
            # numpy would put the data of a strided array or a memmap inside the pickle.
            return (np.asarray(value) if value.flags.forc else value.copy()).__reduce_ex__(5)
        return super().reducer_override(value)


def _dump(value: Any) -> list[memoryview]:
    # The list fills as the value is pickled, and loads as the very objects that are in the value.
    generators: list[Any] = []
    return pickling.dump([value, generators], SHARED_FROM, partial(_Pickler, generators))


def _place_in_file(array: Array) -> tuple[str, int] | None:
    """The file and offset of a view of a memory map, which workers can map for themselves."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or root.mode == "c" or not array.size:
        return None
    offset = root.offset + address_of(array) - address_of(root)
    return (str(root.filename), offset) if os.path.isfile(root.filename or "") else None


def _map_again(path: str, offset: int, shape: Any, dtype: Any, strides: Any) -> Array:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides)


def _explain(pipeline: Pipeline, sources: list[Any], error: Exception) -> str:
    """Name the attribute that cannot be copied."""
    suspects = {type(each).__name__: each for each in map(origin, sources)}
    suspects |= {stage.name: stage.function for each in pipeline.walk() for stage in each.stages}
    suspects[type(pipeline.sampling).__name__] = pipeline.sampling
    path: list[str] = []
    while len(path) < 8 and (name := next((n for n, v in suspects.items() if _fails(v)), None)):
        path.append(name)
        suspects = getattr(suspects[name], "__dict__", {})
    return (
        f"{'.'.join(path) or 'the pipeline'} cannot be copied to the workers: {error}. Create "
        "files, connections and locks in the dataset's open(), which runs in each worker"
    )


def _fails(value: Any) -> bool:
    try:
        _dump(value)
    except Exception:
        return True
    return False
