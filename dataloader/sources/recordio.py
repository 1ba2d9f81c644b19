"""MXNet's RecordIO files."""

import mmap
import struct
from array import array
from pathlib import Path
from typing import Any

import numpy as np

from dataloader.data.batch import Fields, Indices
from dataloader.data.dataset import RandomDataset
from dataloader.data.fields import stack_column
from dataloader.errors import ConfigError
from dataloader.sources.arrays import checked
from dataloader.sources.files import Paths
from dataloader.sources.mapped import Mapped

MAGIC = struct.pack("<I", 0xCED7230A)
WHOLE, FIRST, MIDDLE, LAST = range(4)
LENGTH_BITS = 29
HEADER = struct.Struct("<IfQQ")  # how many labels follow, the label if none do, and two ids
_STALE = "Delete the index, and the records are found without it"


class RecordIO(RandomDataset):
    """MXNet records: `data` is the payload's bytes, and `label` a float32 scalar or vector.

    Args:
        path: One or more `.rec` files. An `.idx` beside one saves scanning it, and sets the order.
        header: False for records without MXNet's image header, which then have no `label`.
    """

    thread_safe = True

    def __init__(self, path: Paths, header: bool = True) -> None:
        self._files, self._header = Mapped(path), header
        spans = [self._locate(number) for number in range(len(self._files.paths))]
        self._spans, self._edges = np.concatenate(spans), np.cumsum([0, *map(len, spans)])

    def _locate(self, number: int) -> Indices:
        """Where each record of a file starts and stops."""
        path, memory = self._files.paths[number], self._files[number]
        index = Path(path).with_suffix(".idx")
        try:
            _, stop = _parts(memory, 0)
            if not index.exists():
                edges = array("q", [0, stop])
                while edges[-1] < len(memory):
                    edges.append(_parts(memory, edges[-1])[1])
                return np.column_stack([edges[:-1], edges[1:]])
            starts = _read_index(index, len(memory))
            known = np.unique(starts)
            if len(known) < len(starts):
                raise ValueError(f"{index.name!r} lists an offset twice. {_STALE}")
            first = known[0] if len(known) else None
            if (missed := _parts(memory, int(known[-1]))[1] if first == 0 else 0) < len(memory):
                raise ValueError(f"{index.name!r} omits what is at byte {missed}. {_STALE}")
        except (OSError, ValueError) as error:
            raise ConfigError(f"{path!r}: {error}") from error
        stops = np.append(known, len(memory))[known.searchsorted(starts) + 1]
        return np.column_stack([starts, stops])

    def size(self) -> int:
        return len(self._spans)

    def next(self, indices: Indices, /) -> Fields:
        rows = checked(indices, self.size())
        files = self._edges.searchsorted(rows, "right") - 1
        records = list(map(self._read, files.tolist(), self._spans[rows].tolist()))
        fields: Fields = {"data": [data for data, _ in records]}
        if self._header:
            fields["label"] = stack_column([label for _, label in records])
        return fields

    def _read(self, number: int, span: list[int]) -> tuple[bytes, Any]:
        path, memory, (start, expected) = self._files.paths[number], self._files[number], span
        try:
            parts, stop = _parts(memory, start)
        except ValueError as error:
            raise ValueError(f"{path!r}: {error}") from None
        if stop != expected:  # not skippable: the records between would be lost uncounted
            raise ConfigError(
                f"{path!r}: the record at byte {start} ends at {stop}, "
                f"but the index has the next at {expected}. {_STALE}"
            )
        record = MAGIC.join(memory[part] for part in parts)  # the writer split it at each magic
        if not self._header:
            return record, None
        labels = int.from_bytes(record[:4], "little")
        if (body := HEADER.size + 4 * labels) > len(record):
            raise ValueError(
                f"{path!r}: the record at byte {start} is too short for its image header. "
                "For records without one, set header=False"
            )
        if labels:
            return record[body:], np.frombuffer(record, "<f4", labels, HEADER.size)
        return record[body:], np.float32(HEADER.unpack_from(record)[1])


def _parts(memory: mmap.mmap, at: int) -> tuple[list[slice], int]:
    """The parts of the record at an offset, and where it ends."""
    parts: list[slice] = []
    while True:
        head = memory[at : at + 8]
        if not MAGIC.startswith(head[:4]):
            raise ValueError(
                f"no record starts at byte {at}, which has {head!r}. "
                "The file or its index is damaged, or it is not RecordIO"
            )
        flag, length = divmod(int.from_bytes(head[4:], "little"), 1 << LENGTH_BITS)
        if (stop := at + 8 + length + -length % 4) > len(memory):
            raise ValueError(f"it is cut off at byte {len(memory)}, in the record at byte {at}")
        if flag not in ((MIDDLE, LAST) if parts else (WHOLE, FIRST)):
            raise ValueError(f"the part at byte {at} is out of order (flag {flag}); it is damaged")
        parts.append(slice(at + 8, at + 8 + length))
        if flag in (WHOLE, LAST):
            return parts, stop
        at = stop


def _read_index(path: Path, size: int) -> Indices:
    offsets = array("q")
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            if not (words := line.split()):
                continue
            if len(words) != 2 or not words[1].isdecimal():
                raise ValueError(
                    f"{path.name!r}, line {number}: expected a key, a tab and an offset, "
                    f"but got {line.strip()[:40]!r}. {_STALE}"
                )
            if (offset := int(words[1])) >= size:
                raise ValueError(
                    f"it ends at byte {size}, but {path.name!r}, line {number} has a record at "
                    f"{offset}. It is cut off, or the index is another file's"
                )
            offsets.append(offset)
    return np.array(offsets, np.int64)
