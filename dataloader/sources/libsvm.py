"""LibSVM text files."""

import os
import re
from array import array
from typing import NamedTuple

import numpy as np

from dataloader.data.batch import Fields, Indices
from dataloader.data.context import empty
from dataloader.data.dataset import RandomDataset
from dataloader.errors import ConfigError, whole_number
from dataloader.sources.arrays import in_bounds
from dataloader.sources.files.file import Paths
from dataloader.sources.files.mapped import Mapped

_LINE = re.compile(rb"([^\r\n#]*)[^\r\n]*(?:\r\n?|\n|\Z)")  # the group ends at a comment
# What XGBoost and LightGBM keep beside a file. Their lines would pass for rows without features.
_BESIDE = (".group", ".query", ".weight", ".init", ".position", ".base_margin")


class Row(NamedTuple):
    label: float
    qid: int | None
    values: dict[int, float]


class LibSVM(RandomDataset):
    """Lines of `label index:value ...`: dense float32 `data`, `label`, and `qid` if they have one.

    Args:
        path: One or more files, or their folder.
        features: The width of `data`. By default, just enough for the highest index.
        zero_based: Whether indices start at 0 or at 1. By default at 1, unless a 0 occurs.
    """

    thread_safe = rowwise = True

    def __init__(
        self, path: Paths, features: int | None = None, zero_based: bool | None = None
    ) -> None:
        self._files = Mapped(path, (".txt", ".libsvm", ".svm"), _is_data)
        beside = [name for name in self._files.passed_over if name.endswith(_BESIDE)]
        self._corrections = [f"it took the lines of {name!r} for rows" for name in beside[:1]]
        self._file_order = self._files.order
        self._ranked: bool | None = None  # whether the rows have a qid
        self._lowest, self._highest = (1, ""), (0, "")  # each index with the place where it occurs
        offsets = [self._scan(number) for number in range(len(self._files.paths))]
        self._offsets, self._edges = np.concatenate(offsets), np.cumsum([0, *map(len, offsets)])
        if zero_based is False and self._lowest[0] == 0:
            raise ConfigError(f"{self._lowest[1]} has index 0; set zero_based=True")
        self._first = 0 if zero_based else self._lowest[0]
        highest, place = self._highest
        needed = highest + 1 - self._first
        self.features = needed if features is None else whole_number("features", features, 1)
        if needed > self.features:
            raise ConfigError(f"{place} has index {highest}; set features= to at least {needed}")
        if not self.features:
            raise ConfigError(f"{self._files.paths[0]!r} has no index:value pair; is it LibSVM?")

    def _scan(self, number: int) -> Indices:
        """Check a whole file, and return where its rows start."""
        path, offsets = self._files.paths[number], array("q")
        for line, match in enumerate(_LINE.finditer(self._files[number]), 1):
            try:
                if (row := _parse(match[1])) is None:
                    continue
                if self._ranked not in (None, row.qid is not None):
                    raise ValueError("some rows have a qid and some do not; give all or none one")
            except ValueError as error:
                raise ConfigError(f"{path!r}, line {line}: {error}") from None
            self._ranked = row.qid is not None
            if self._lowest[0] and 0 in row.values:
                self._lowest = 0, f"{path!r}, line {line}"
            if (highest := max(row.values, default=0)) > self._highest[0]:
                self._highest = highest, f"{path!r}, line {line}"
            offsets.append(match.start())
        if not offsets:
            raise ConfigError(f"{path!r} has no rows")
        return np.frombuffer(offsets, np.int64)

    def size(self) -> int:
        return len(self._offsets)

    def fingerprint(self) -> str:
        return f"{self.features} features from {self._first}"

    def next(self, indices: Indices, /) -> Fields:
        indices = in_bounds(indices, self.size())
        files = self._edges.searchsorted(indices, "right") - 1
        rows = list(map(self._read, files.tolist(), self._offsets[indices].tolist()))
        data = empty((len(rows), self.features), np.float32)
        data.fill(0)
        owners = np.repeat(np.arange(len(rows)), [len(row.values) for row in rows])
        columns = np.array([index for row in rows for index in row.values], np.int64)
        data[owners, columns - self._first] = [v for row in rows for v in row.values.values()]
        fields: Fields = {"data": data, "label": np.array([row.label for row in rows], np.float32)}
        if self._ranked:
            fields["qid"] = np.array([row.qid for row in rows], np.int64)
        return fields

    def _read(self, number: int, offset: int) -> Row:
        match = _LINE.match(self._files[number], offset)
        if not (row := match and _parse(match[1])):
            raise ValueError(f"{self._files.paths[number]!r} has changed at byte {offset}")
        return row


def _is_data(path: str) -> bool:
    """Spark leaves an empty file for each partition that has no rows."""
    is_empty = os.path.isfile(path) and not os.path.getsize(path)
    return not (is_empty or path.endswith(_BESIDE))


def _parse(line: bytes) -> Row | None:
    """None for a line with nothing on it."""
    if not (words := line.decode("utf-8-sig", "replace").split()):
        return None
    word, qid, values = words[0], None, {}
    try:
        label = float(word)
    except ValueError:
        raise ValueError(
            f"a row starts with one number, its label, but this has {word[:40]!r}. "
            "The file must be UTF-8 text, with # before any title"
        ) from None
    try:
        for word in words[1:]:
            index, _, value = word.partition(":")
            if index == "qid" and qid is None:
                qid = int(value)
            elif index.isdecimal():
                values[int(index)] = float(value)
            else:
                raise ValueError
    except ValueError:
        raise ValueError(f"expected index:value, as in 3:0.5, but got {word[:40]!r}") from None
    if len(values) + (qid is not None) < len(words) - 1:
        raise ValueError("an index occurs twice; keep one value for each")
    return Row(label, qid, values)
