"""MXNet's RecordIO files."""

import logging
import mmap
import struct
from array import array
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dataloader.data.batch import Array, Fields, Indices
from dataloader.data.dataset import RandomDataset
from dataloader.data.fields import stack_column
from dataloader.errors import ConfigError
from dataloader.sources.arrays import in_bounds
from dataloader.sources.files.file import Paths
from dataloader.sources.files.mapped import Mapped

log = logging.getLogger("dataloader")
MAGIC = struct.pack("<I", 0xCED7230A)
WHOLE, FIRST, MIDDLE, LAST = range(4)
LENGTH_BITS = 29
HEADER = struct.Struct("<IfQQ")  # how many labels follow, the label if none do, and two ids
_STALE = "Delete the index, and the records are found without it"


class RecordIO(RandomDataset):
    """MXNet records: `data` is the payload's bytes, and `label` a float32 scalar or vector.

    Args:
        path: One or more `.rec` files, or their folder. An `.idx` beside one saves scanning it,
            and says which records are read, in what order.
        header: False for records without MXNet's image header, which then have no `label`.
    """

    thread_safe = True

    def __init__(self, path: Paths, header: bool = True) -> None:
        self._files, self._header = Mapped(path, (".rec",), _is_recordio), header
        self._corrections: list[str] = []
        self._file_order = self._files.order
        starts = [self._locate(number) for number in range(len(self._files.paths))]
        self._starts, self._edges = np.concatenate(starts), np.cumsum([0, *map(len, starts)])

    def _locate(self, number: int) -> Indices:
        """Where each sample of a file starts."""
        path, memory = self._files.paths[number], self._files[number]
        index = Path(path).with_suffix(".idx")
        try:
            _parts(memory, 0)
            keys, starts = _read_index(index, memory) if index.exists() else _scan(memory)
            # Behind InsightFace's images are only records about them, so nothing is lost there.
            after = _parts(memory, int(starts.max()))[1]
            if after < len(memory) and _bare_labels(memory, after) is None:
                log.warning(
                    "%r does not list the records from byte %d of %r on, so they are not read. "
                    "If that is not meant, the index is cut off. %s",
                    *(index.name, after, path, _STALE),
                )
            images = _face_images(memory, keys, starts) if self._header else None
        except (OSError, ValueError) as error:
            raise ConfigError(f"{path!r}: {error}") from error
        if images is None:
            return starts
        self._corrections = [f"it took InsightFace's bookkeeping in {path!r} for samples"]
        return images

    def size(self) -> int:
        return len(self._starts)

    def next(self, indices: Indices, /) -> Fields:
        rows = in_bounds(indices, self.size())
        files = self._edges.searchsorted(rows, "right") - 1
        records = list(map(self._read, files.tolist(), self._starts[rows].tolist()))
        fields: Fields = {"data": [data for data, _ in records]}
        if self._header:
            fields["label"] = stack_column([label for _, label in records])
        return fields

    def _read(self, number: int, start: int) -> tuple[bytes, Any]:
        path, memory = self._files.paths[number], self._files[number]
        try:
            record, stop = _record(memory, start)
            # If the next record is the damaged one, the index still vouches for this one's end.
            if memory[stop : stop + 4] not in (MAGIC, b"") and stop not in self._starts:
                raise ValueError(
                    f"the record at byte {start} ends where no other starts, at {stop}"
                )
        except ValueError as error:
            raise ValueError(f"{path!r}: {error}") from None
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


def _is_recordio(path: str) -> bool:
    """InsightFace's folders also have a file named `property`, and test sets named `.bin`."""
    if path.endswith(".rec"):
        return True
    with suppress(OSError), open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC
    return True  # so that it is reported


def _face_images(memory: mmap.mmap, keys: Indices, starts: Indices) -> Indices | None:
    """The starts of the images, if the records are laid out as InsightFace's are.

    Its record 0 has no image, and its first label is the key after the last image's. From that key
    on, records without images give the range of each person's keys.
    """
    zero = starts[keys == 0]
    if len(zero) != 1 or (labels := _bare_labels(memory, int(zero[0]))) is None:
        return None
    if not 1 < labels[0] < 2**62:
        return None
    stop = int(labels[0])
    is_image = (keys > 0) & (keys < stop)
    # A float32 label has rounded a key above 16 million, so look at the records around it.
    for at in np.flatnonzero((keys > 0) & (abs(keys - stop) <= stop >> 23)).tolist():
        is_image[at] = _bare_labels(memory, int(starts[at])) is None
    images: Indices = starts[is_image]
    return images if len(images) and _bare_labels(memory, int(images[0])) is None else None


def _bare_labels(memory: mmap.mmap, start: int) -> Array | None:
    """A record's labels, if it has several and nothing else."""
    record, _ = _record(memory, start)
    count = int.from_bytes(record[:4], "little")
    is_bare = count > 1 and len(record) == HEADER.size + 4 * count
    return np.frombuffer(record, "<f4", count, HEADER.size) if is_bare else None


def _record(memory: mmap.mmap, start: int) -> tuple[bytes, int]:
    """The record at an offset, and where it ends."""
    parts, stop = _parts(memory, start)
    return MAGIC.join(memory[part] for part in parts), stop  # the writer split it at each magic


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


def _scan(memory: mmap.mmap) -> tuple[Indices, Indices]:
    """Each record's key and start. The key is the first id in its image header."""
    keys, starts, at = array("q"), array("q"), 0
    while at < len(memory):
        keys.append(int.from_bytes(memory[at + 16 : at + 24], "little", signed=True))
        starts.append(at)
        at = _parts(memory, at)[1]
    return np.array(keys, np.int64), np.array(starts, np.int64)


def _read_index(path: Path, memory: mmap.mmap) -> tuple[Indices, Indices]:
    """Each listed record's key and start. A key that is no number becomes -1."""
    keys, starts = array("q"), array("q")
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            if not (words := line.split()):
                continue
            if len(words) != 2 or not words[1].isdecimal():
                raise ValueError(
                    f"{path.name!r}, line {number}: expected a key, a tab and an offset, "
                    f"but got {line.strip()[:40]!r}. {_STALE}"
                )
            if (offset := int(words[1])) >= len(memory):
                raise ValueError(
                    f"it ends at byte {len(memory)}, but {path.name!r}, line {number} has a record "
                    f"at {offset}. It is cut off, or the index is another file's"
                )
            keys.append(int(words[0]) if words[0].isdecimal() and len(words[0]) < 19 else -1)
            starts.append(offset)
    if not starts:
        raise ValueError(f"{path.name!r} lists no record. {_STALE}")
    if len(np.unique(starts)) < len(starts):
        raise ValueError(f"{path.name!r} lists an offset twice. {_STALE}")
    _parts(memory, starts[-1])  # an index that is cut off may end inside a number
    return np.array(keys, np.int64), np.array(starts, np.int64)
