"""WebDataset's tar shards."""

import gzip
import io
import json
import logging
import tarfile
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, Self

import numpy as np

from dataloader.data.batch import Fields
from dataloader.data.dataset import StreamDataset
from dataloader.errors import DataError
from dataloader.sources.files import Paths, expand, open_binary

log = logging.getLogger("dataloader")
KEY = "__key__"
GZIP_MAGIC = b"\x1f\x8b"
DECODERS: dict[str, Callable[[bytes], Any]] = {
    "cls": int,
    "txt": bytes.decode,
    "json": json.loads,
    "npy": lambda data: np.lib.format.read_array(io.BytesIO(data), allow_pickle=False),
}


class WebDataset(StreamDataset):
    """Tar shards, gzipped or not: one field of bytes per extension, and the name as `__key__`.

    Args:
        paths: The shards, as paths, globs, brace patterns or URLs.
        decode: Turn `cls`, `txt`, `json` and `npy` members into values. Nothing is unpickled.
    """

    def __init__(self, paths: Paths, decode: bool = False) -> None:
        self.paths = expand(paths)
        self.shards = len(self.paths)
        self._decode = decode

    def open(self, shard: int) -> None:
        self._samples = self._read(self.paths[shard])

    def next(self, count: int, /) -> list[Fields]:
        return list(islice(self._samples, count))

    def _read(self, path: str) -> Iterator[Fields]:
        sample: Fields = {}
        place = "at its start"
        try:
            for member, tar in _members(path):
                place = f"at or after the member {member.name!r}"
                folder, slash, name = member.name.rpartition("/")
                stem, _, extension = name.partition(".")
                if member.isdir() or not stem:  # hidden files, such as macOS adds
                    continue
                if not extension:
                    log.warning("%r: %r has no extension, so it is no field", path, member.name)
                    continue
                key, extension = folder + slash + stem, extension.lower()
                if sample.get(KEY) != key:
                    if sample:
                        yield sample
                    sample = {KEY: key}
                if extension in sample:
                    raise ValueError(f"its sample already has a {extension!r}; rename one")
                sample[extension] = self._value(member, tar, extension)
        except Exception as error:
            raise DataError(f"cannot read {path!r} {place}: {error}") from error
        if sample:
            yield sample

    def _value(self, member: tarfile.TarInfo, tar: tarfile.TarFile, extension: str) -> Any:
        if not (file := member.isfile() and tar.extractfile(member)):
            raise ValueError("it is not a plain file; use tar --dereference --hard-dereference")
        decoder = DECODERS.get(extension.rpartition(".")[2]) if self._decode else None
        return decoder(file.read()) if decoder else file.read()


def _members(path: str) -> Iterator[tuple[tarfile.TarInfo, tarfile.TarFile]]:
    with open_binary(path) as file:
        packed = file.read(2) == GZIP_MAGIC
        file.seek(0)
        # tarfile's own gzip reader checks no checksum. Zeros are passed over for joined archives.
        plain: Any = gzip.GzipFile(fileobj=file) if packed else file
        with tarfile.open(fileobj=plain, mode="r|", tarinfo=_Header, ignore_zeros=True) as tar:
            while member := tar.next():
                yield member, tar
                tar.members.clear()  # type: ignore[attr-defined]  # or memory follows the shard


class _Header(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the end of the archive. This refuses it."""

    @classmethod
    def fromtarfile(cls, tar: Any) -> Self:
        at = tar.fileobj.tell()
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            kind = type(error).__name__  # the subclasses are private
            if kind == "EOFHeaderError":
                tar.zeros_end = at + tarfile.BLOCKSIZE
                raise
            if kind == "EmptyHeaderError" and getattr(tar, "zeros_end", None) == at:
                raise
            raise ValueError(
                f"{error} at byte {at} of the archive. It is cut off, damaged or not a tar file"
            ) from error
