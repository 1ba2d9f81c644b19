"""TensorFlow's TFRecord files.

A record is its length, the length's checksum, the data, and the data's checksum. So wrong data
costs one sample, but after a wrong length the next record cannot be found.
"""

import logging
import math
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from dataloader.data.batch import Fields
from dataloader.data.skippable import skippable
from dataloader.errors import ConfigError, DataError, require
from dataloader.sources.files.file import GZIP_MAGIC, File, Paths
from dataloader.sources.files.remote import scratch
from dataloader.sources.files.storage import Storage
from dataloader.sources.records import tf_examples, tfds
from dataloader.sources.records.sized import SizedFiles, Sizes

log = logging.getLogger("dataloader")
HEAD = struct.Struct("<QI")
CHECKSUM = 4  # bytes
# Shapes are told from so many records, or from fewer that have so many bytes, in so many shards.
SURVEYED, LEAST_SURVEYED, SURVEYED_BYTES, SURVEYED_SHARDS = 1000, 16, 512 << 10, 8


class Record(NamedTuple):
    file: str
    at: int  # its byte, after any decompression
    checksum: int
    data: bytes


class TFRecord(SizedFiles):
    """`Example` or `SequenceExample` records, gzipped or not, with one field for each feature.

    A feature that has one value in each of the first records is that value. Any other is an array,
    or a list of bytes.

    Args:
        paths: The shards, as paths, folders, globs, brace patterns or URLs.
        lists: Features that are lists, though the first records have one value in each.
        sizes: The samples in each shard, as for `WebDataset`. A TFDS folder states its own.
        storage_options: For fsspec, such as an endpoint or credentials.
        cache: A folder in which downloads are kept, up to `cache_limit` bytes.
    """

    @scratch.keeping()
    def __init__(
        self,
        paths: Paths,
        *,
        lists: str | Sequence[str] = (),
        sizes: Sizes | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        names: list[Any] = list(lists) if isinstance(lists, list | tuple) else [lists]
        if not all(isinstance(name, str) for name in names):
            raise ConfigError(f"lists must be a feature's name or a list of names, got {lists!r}")
        _crc32c(), tf_examples.message_class()  # a missing library is named now, not by a worker
        storage = Storage(storage_options, cache, cache_limit)
        super().__init__(paths, storage, (".tfrecord", ".tfrecords", ".tfrec"))
        stated_sizes, stated_lists = tfds.stated(storage, self.paths)
        self._take_sizes(stated_sizes if sizes is None else sizes)
        shapes = tf_examples.Shapes(self._survey(), names + stated_lists)
        self._decoder = DecodeRecord(shapes)
        for name in names:  # no error, since a rare feature may first come in a later record
            if not any(f"{each}/".startswith(f"{name}/") for each in shapes.names):
                message = "lists= names %r, but the first records have only %r. Check its spelling"
                log.warning(message, name, shapes.names)

    def _survey(self) -> Iterator[Any]:
        """The first good messages. Bad records and shards are told of when they are read."""
        count = nbytes = 0
        for shard in range(min(self.shards, SURVEYED_SHARDS)):
            try:
                for record, _ in _records(self._file(shard), None, SURVEYED_BYTES):
                    count, nbytes = count + 1, nbytes + len(record.data)
                    with suppress(ValueError):
                        yield _message(record)
                    if count >= SURVEYED or (count >= LEAST_SURVEYED and nbytes >= SURVEYED_BYTES):
                        return
            except DataError as error:
                if not skippable(error):
                    raise
            if count >= LEAST_SURVEYED:
                return

    def _read_records(self, shard: int, place: Any) -> Iterator[tuple[Any, Any]]:
        return _records(self._file(shard), place)


@dataclass(frozen=True)
class DecodeRecord:
    shapes: tf_examples.Shapes
    rowwise = True

    @staticmethod
    def place(record: Record) -> str:
        return f"{record.file}, the record at byte {record.at}"

    def __call__(self, record: Record) -> Fields:
        try:
            return self.shapes.sample(_message(record))
        except ValueError as error:
            error.args = (f"{self.place(record)}: {error}",)
            raise


def _message(record: Record) -> Any:
    if _checksum(record.data) != record.checksum:
        raise ValueError("its checksum is wrong, so it is damaged")
    return tf_examples.parse(record.data)


def _records(file: File, place: Any, ahead: float = math.inf) -> Iterator[tuple[Record, Any]]:
    """A place is the next record's byte, and whether the file is compressed."""
    at = place[0] if place else 0
    try:
        with file.maybe_gzipped(place, _is_gzip, ahead) as (plain, packed):
            while head := plain.read(HEAD.size):
                if not _is_head(head):
                    raise ValueError(
                        f"it has {head!r} where a record's length and its checksum should be. It "
                        "is cut off, damaged, compressed with ZLIB or not a TFRecord file"
                    )
                length = HEAD.unpack(head)[0]
                data, checksum = plain.read(length), plain.read(CHECKSUM)
                if len(checksum) < CHECKSUM:
                    raise ValueError(f"it is cut off inside a record of {length} bytes")
                record = Record(file.label, at, int.from_bytes(checksum, "little"), data)
                at += HEAD.size + length + CHECKSUM
                yield record, [at, packed]
    except Exception as error:
        raise DataError(f"cannot read {file!r} at byte {at}: {error}") from error


def _is_gzip(start: bytes) -> bool:
    """A plain file's first length may begin with gzip's magic number."""
    return start.startswith(GZIP_MAGIC) and not _is_head(start[: HEAD.size])


def _is_head(head: bytes) -> bool:
    return len(head) == HEAD.size and _checksum(head[:8]) == HEAD.unpack(head)[1]


def _checksum(data: bytes) -> int:
    """CRC32C, rotated and offset as the format has it."""
    crc: int = _crc32c()(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@cache
def _crc32c() -> Any:
    return require("google_crc32c", "tfrecord").value
