"""Windows over files of token ids."""

import re

import numpy as np
from numpy.typing import DTypeLike

from dataloader.data.batch import Array, Fields, Indices
from dataloader.data.context import empty
from dataloader.data.dataset import RandomDataset
from dataloader.errors import ConfigError, whole
from dataloader.sources.arrays import checked
from dataloader.sources.files import Paths
from dataloader.sources.mapped import Mapped

_TEXT = re.compile(rb"[\t\r\n -~]{64,}")


class Tokens(RandomDataset):
    """Fixed-length windows over token files: `data`, and the next tokens as `label`, both int64.

    Args:
        paths: Raw files of token ids, or `.npy` files. No window spans two files.
        length: Tokens in a window.
        dtype: The type of the ids in a raw file, uint16 unless given. A `.npy` file has its own.
    """

    thread_safe = rowwise = True

    def __init__(self, paths: Paths, length: int, dtype: DTypeLike | None = None) -> None:
        self.length = whole("length", length, 1)
        self._files = Mapped(paths)
        try:
            given = None if dtype is None else np.dtype(dtype)
        except TypeError as error:
            raise ConfigError(f'dtype must be an integer type, as in "uint16": {error}') from error
        self._layouts = [self._layout(number, given) for number in range(len(self._files.paths))]
        self._edges = np.cumsum([0, *(windows for _, _, windows in self._layouts)])

    def _layout(self, number: int, given: np.dtype | None) -> tuple[np.dtype, int, int]:
        """A file's type, the offset of its first token, and how many windows it has."""
        path, size, head = self._files.paths[number], self._files.sizes[number], self._files[number]
        dtype, offset = np.dtype(np.uint16) if given is None else given, 0
        if path.endswith(".npy") or head[:6] == np.lib.format.MAGIC_PREFIX:
            try:
                array = np.lib.format.open_memmap(path, mode="r")
            except ValueError as error:
                raise ConfigError(f"{path!r} is not a whole .npy file: {error}") from error
            if given is not None and given != array.dtype:
                raise ConfigError(f"{path!r} holds {array.dtype}, not {given}; leave out dtype=")
            if not array.flags.c_contiguous:
                raise ConfigError(f"{path!r} is in Fortran order; save array.ravel() instead")
            dtype, offset, size = array.dtype, array.offset, array.nbytes
        elif dtype.itemsize > 1 and _TEXT.fullmatch(head[:4096]):
            raise ConfigError(f"{path!r} starts with the text {head[:40]!r}; tokenize it first")
        if dtype.kind not in "iu":
            raise ConfigError(f"{path!r}: token ids are integers, but the dtype is {dtype}")
        tokens, extra = divmod(size, dtype.itemsize)
        if extra:
            raise ConfigError(
                f"{path!r} ends inside a {dtype} token, at byte {size}: "
                "it is cut off, or dtype= is wrong"
            )
        if tokens <= self.length:
            raise ConfigError(
                f"{path!r} has {tokens} tokens, but one window and its labels need "
                f"{self.length + 1}. Lower length=, or join short files"
            )
        return dtype, offset, (tokens - 1) // self.length

    def size(self) -> int:
        return int(self._edges[-1])

    def fingerprint(self) -> str:
        return f"windows of {self.length}"

    def next(self, indices: Indices, /) -> Fields:
        rows = checked(indices, self.size())
        data, label = (empty((len(rows), self.length), np.int64) for _ in range(2))
        files = self._edges.searchsorted(rows, "right") - 1
        for number in (numbers := set(files.tolist())):
            here = files == number if len(numbers) > 1 else slice(None)
            tokens = self._windows(number)[rows[here] - self._edges[number]]
            data[here], label[here] = tokens[:, :-1], tokens[:, 1:]
        return {"data": data, "label": label}

    def _windows(self, number: int) -> Array:
        """A view of a file in which each row ends with the first token of the next."""
        dtype, offset, windows = self._layouts[number]
        memory = np.frombuffer(self._files[number], np.uint8)
        strides = self.length * dtype.itemsize, dtype.itemsize
        return np.ndarray((windows, self.length + 1), dtype, memory, offset, strides)
