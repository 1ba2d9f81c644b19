"""Pickling the parts of a pipeline for its workers, and naming the part that cannot be pickled."""

import io
import marshal
import os
from functools import partial
from types import CodeType
from typing import Any

import cloudpickle
import numpy as np

from dataloader.data.adapters import origin
from dataloader.data.batch import Array
from dataloader.data.context import is_generator
from dataloader.data.copies import SHARED_FROM
from dataloader.data.pipeline import Pipeline
from dataloader.transport import pickling
from dataloader.transport.shm.memory import address_of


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


def dump(value: Any) -> list[memoryview]:
    """A pickle of the value and the random generators inside it, then its large arrays."""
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


def explain_failure(pipeline: Pipeline, sources: list[Any], error: Exception) -> str:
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
        dump(value)
    except Exception:
        return True
    return False
