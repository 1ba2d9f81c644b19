"""Windows over files of token ids."""

import numpy as np
from numpy.typing import DTypeLike

from dataloader.data.batch import Array, Fields, Indices
from dataloader.data.columns import offsets_of
from dataloader.data.context import empty
from dataloader.data.dataset import RandomDataset
from dataloader.data.packing import FIRST, FLAGS, Unfold
from dataloader.errors import ConfigError, whole_number
from dataloader.sources.arrays import in_bounds
from dataloader.sources.files.file import Paths
from dataloader.sources.text import token_files


class Tokens(RandomDataset):
    """Fixed-length windows over token files: `data`, and the next tokens as `label`, both int64.

    Args:
        paths: Files of token ids: raw, `.npy`, llm.c's or Megatron's. No window spans two files.
        length: Tokens in a window.
        dtype: The type of the ids in a file that states none, uint16 unless given.
        offset: The bytes before each file's first token, for a header of your own.
        eos: The token that ends a document. It adds `position_ids` and `segment_ids`, as `.pack`
            gives them. A document also ends where Megatron's index says so.
    """

    thread_safe = rowwise = True

    def __init__(
        self,
        paths: Paths,
        length: int,
        dtype: DTypeLike | None = None,
        *,
        offset: int | None = None,
        eos: int | None = None,
    ) -> None:
        self.length = whole_number("length", length, 1)
        self._offset = None if offset is None else whole_number("offset", offset)
        self._eos = None if eos is None else whole_number("eos", eos)
        self._files = files = token_files.find(paths)
        try:
            layouts = token_files.Layouts(None if dtype is None else np.dtype(dtype), self._offset)
        except TypeError as error:
            raise ConfigError(f'dtype must be an integer type, as in "uint16": {error}') from error
        self._layouts = [layouts.of(path, files[n]) for n, path in enumerate(files.paths)]
        token_files.refuse_lost_indexes(files.paths, self._layouts)
        self._edges = np.cumsum([0, *map(self._count_windows, files.paths, self._layouts)])
        self._starts = None if eos is None else self._indexed_starts()
        misread = [layout.correction for layout in self._layouts if layout.correction]
        extra = [f"it took {path!r} for tokens" for path in files.passed_over]
        self._corrections = misread[:1] + extra[:1]
        self._file_order = files.order

    def _count_windows(self, path: str, layout: token_files.Layout) -> int:
        if layout.tokens <= self.length:
            raise ConfigError(
                f"{path!r} has {layout.tokens} tokens, but one window and its labels need "
                f"{self.length + 1}. Lower length=, or join short files"
            )
        if self._eos is not None and self._eos > np.iinfo(layout.dtype).max:
            raise ConfigError(
                f"eos={self._eos} cannot occur in {path!r}, which is read as {layout.dtype}. "
                "Check eos= and dtype="
            )
        return (layout.tokens - 1) // self.length

    def _indexed_starts(self) -> Indices | None:
        """Where the indexes' documents start, counted over all windows laid end to end."""
        parts = []
        for number, (path, layout) in enumerate(zip(self._files.paths, self._layouts, strict=True)):
            if layout.indexed and (index := token_files.read_index(path)):
                first, stop = self._edges[number : number + 2] * self.length
                starts = index.starts() + first
                parts.append(starts[starts < stop])
        return np.concatenate(parts) if parts else None

    def size(self) -> int:
        return int(self._edges[-1])

    def fingerprint(self) -> str:
        return f"windows of {self.length}" + (f" from byte {self._offset}" if self._offset else "")

    def next(self, indices: Indices, /) -> Fields:
        rows = in_bounds(indices, self.size())
        data, label = (empty((len(rows), self.length), np.int64) for _ in range(2))
        flags = np.zeros((len(rows) * (self._eos is not None), self.length), np.uint8)
        files = self._edges.searchsorted(rows, "right") - 1
        for number in (numbers := set(files.tolist())):
            here = files == number if len(numbers) > 1 else slice(None)
            tokens = self._windows(number)[rows[here] - self._edges[number]]
            data[here], label[here] = tokens[:, :-1], tokens[:, 1:]
            if self._eos is not None:  # compared while the tokens are narrow, which is quicker
                flags[here, 1:] = tokens[:, :-2] == self._eos
        if self._eos is None:
            return {"data": data, "label": label}
        if self._starts is not None:
            _flag(flags, rows, self._starts)
        return {"data": data, "label": label} | Unfold().apply({FLAGS: flags})

    def _windows(self, number: int) -> Array:
        """A view of a file in which each row ends with the first token of the next."""
        dtype, offset = self._layouts[number][:2]
        windows = self._edges[number + 1] - self._edges[number]
        memory = np.frombuffer(self._files[number], np.uint8)
        strides = self.length * dtype.itemsize, dtype.itemsize
        return np.ndarray((windows, self.length + 1), dtype, memory, offset, strides)


def _flag(flags: Array, rows: Indices, starts: Indices) -> None:
    """Mark the `starts` that lie in the windows numbered `rows`."""
    length = flags.shape[1]
    low, high = starts.searchsorted(rows * length), starts.searchsorted((rows + 1) * length)
    owners = np.repeat(np.arange(len(rows)), high - low)
    inside = np.arange(len(owners)) + (low - offsets_of(high - low)[:-1])[owners]
    flags[owners, starts[inside] % length] = FIRST
