"""Arrays in memory, in `.npy` files, or in HDF5 or zarr."""

from typing import Any

import numpy as np

from dataloader.data.arrays import as_column
from dataloader.data.batch import Array, Fields, Indices
from dataloader.data.dataset import RandomDataset
from dataloader.data.fields import gather
from dataloader.errors import ConfigError
from dataloader.sources.chunked import Chunked, is_chunked
from dataloader.sources.files.mapped import refuse_url

_LISTED = "USTO"


class Arrays(RandomDataset):
    """One field per keyword, each an array, a memory map or the path of a `.npy` file.

    A large h5py or zarr array stays in its file, and only the wanted rows are read.
    """

    thread_safe = rowwise = True

    def __init__(self, **fields: Any) -> None:
        for value in fields.values():
            refuse_url(value)
        self.fields = {
            name: Chunked(name, value) if is_chunked(value) else as_column(name, value)
            for name, value in fields.items()
        }
        lengths = {name: len(column) for name, column in self.fields.items()}
        if len(set(lengths.values())) != 1:
            raise ConfigError(
                "Arrays needs one or more fields of equal length, as in Arrays(data=x, label=y); "
                f"got the lengths {lengths}"
            )
        self._size = max(lengths.values())

    def size(self) -> int:
        return self._size

    def next(self, indices: Indices, /) -> Fields:
        rows = in_bounds(indices, self._size)
        return {name: _pick(column, rows) for name, column in self.fields.items()}


def _pick(column: Array | Chunked, rows: Indices) -> Any:
    """Strings, bytes and objects come as lists, as they do from any other dataset."""
    if isinstance(column, Chunked):
        distinct, rows = np.unique(rows, return_inverse=True)
        column = column.read(distinct)
    return column[rows].tolist() if column.dtype.kind in _LISTED else gather(column, rows)


def in_bounds(indices: Indices, size: int) -> Indices:
    """`indices` as an array, all of them within `size`."""
    rows = np.asarray(indices, np.int64)
    if len(rows) and rows.view(np.uint64).max() >= size:  # negative ones wrap to huge
        bad = rows[(rows < 0) | (rows >= size)][0]
        raise IndexError(f"index {bad} is outside a dataset of {size} samples")
    return rows
