"""WebDataset's tar shards."""

import gzip
import io
import json
import logging
import os
import tarfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dataloader.data.batch import Fields
from dataloader.errors import ConfigError, DataError, whole
from dataloader.sources.files import GZIP_MAGIC, Paths, expand, open_lightly
from dataloader.sources.sharded import Files

log = logging.getLogger("dataloader")
KEY = "__key__"
END = "end"  # the place after a shard's last sample
MEASURED = 4  # shards
DECODERS: dict[str, Callable[[bytes], Any]] = {
    "cls": int,
    "txt": bytes.decode,
    "json": json.loads,
    "npy": lambda data: np.lib.format.read_array(io.BytesIO(data), allow_pickle=False),
}


Sizes = int | Sequence[int] | Mapping[str, int] | str | os.PathLike[str]


class WebDataset(Files):
    """Tar shards, gzipped or not: one field of bytes per extension, and the name as `__key__`.

    Args:
        paths: The shards, as paths, globs, brace patterns or URLs.
        decode: Turn `cls`, `txt`, `json` and `npy` members into values. Nothing is unpickled.
        sizes: The samples in each shard: one number for all, a list, a mapping from their names,
            or a JSON file of one of those. It gives the loader a `len`.
    """

    def __init__(self, paths: Paths, decode: bool = False, *, sizes: Sizes | None = None) -> None:
        super().__init__(paths)
        self._decoder = DecodeMembers(bool(decode))
        self._sizes = None if sizes is None else np.array(_sizes(sizes, self.paths), np.int64)

    def size(self) -> int | None:
        return None if self._sizes is None else int(self._sizes.sum())

    def shard_size(self, shard: int) -> int | None:
        return None if self._sizes is None else int(self._sizes[shard])

    def _sample_bytes(self) -> int | None:
        """From the sizes of a few shards' files. A gzipped one's says too little."""
        if self._sizes is None:
            return None
        shards, nbytes = np.unique(np.linspace(0, self.shards - 1, MEASURED).astype(int)), 0
        for shard in shards.tolist():
            try:
                with open_lightly(self.paths[shard], len(GZIP_MAGIC)) as file:
                    if file.read(len(GZIP_MAGIC)) == GZIP_MAGIC:
                        return None
                    nbytes += file.seek(0, os.SEEK_END)
            except Exception as error:
                raise DataError(f"cannot read {self.paths[shard]!r}: {error}") from error
        return max(1, nbytes // max(1, int(self._sizes[shards].sum())))

    def _read_records(self, shard: int, place: Any) -> Iterator[tuple[Any, Any]]:
        """A place is the next sample's byte in the archive, and whether that is gzipped."""
        if place == END:
            return
        path, where = self.paths[shard], "at its start"
        sample: Fields = {}
        try:
            for member, tar, here in _members(path, place):
                where = f"at or after the member {member.name!r}"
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
                        yield (path, sample), here
                    sample = {KEY: key}
                if extension in sample:
                    raise ValueError(f"its sample already has a {extension!r}; rename one")
                if not (file := member.isfile() and tar.extractfile(member)):
                    raise ValueError(
                        "it is not a plain file; use tar --dereference --hard-dereference"
                    )
                sample[extension] = file.read()
        except Exception as error:
            raise DataError(f"cannot read {path!r} {where}: {error}") from error
        if sample:
            yield (path, sample), END


@dataclass(frozen=True)
class DecodeMembers:
    enabled: bool
    rowwise = True

    @staticmethod
    def place(record: tuple[str, Fields]) -> str:
        return f"{record[0]}, sample {record[1][KEY]!r}"

    def __call__(self, record: tuple[str, Fields]) -> Fields:
        sample = dict(record[1])
        for extension, data in record[1].items() if self.enabled else ():
            if decoder := DECODERS.get(extension.rpartition(".")[2]):
                try:
                    sample[extension] = decoder(data)
                except Exception as error:
                    member = f"{sample[KEY]}.{extension}"
                    raise ValueError(
                        f"{self.place(record)}: cannot decode {member!r}: {error}"
                    ) from error
        return sample


def _sizes(given: Any, paths: list[str]) -> list[int]:
    if isinstance(given, str | os.PathLike):
        with open_lightly(name := expand(given)[0]) as file:
            try:
                given = json.load(file)
            except ValueError as error:
                raise ConfigError(f"sizes: {name} is not JSON: {error}") from error
    if isinstance(given, Mapping):
        known = {os.fspath(name): size for name, size in given.items()}
        known |= {os.path.abspath(name): size for name, size in known.items()}
        given = [known.get(p, known.get(p.partition("?")[0].rpartition("/")[2])) for p in paths]
        if None in given:
            raise ConfigError(
                f"sizes has no entry for the name or path of {paths[given.index(None)]}"
            )
    elif not np.ndim(given):
        given = [given] * len(paths)
    if len(given) != len(paths):
        raise ConfigError(f"sizes has {len(given)} numbers, and there are {len(paths)} shards")
    return [whole("each of sizes", size) for size in given]


def _members(path: str, place: Any) -> Iterator[tuple[tarfile.TarInfo, tarfile.TarFile, Any]]:
    with open_lightly(path) as file:
        start, packed = place or (0, file.read(2) == GZIP_MAGIC)
        file.seek(0)
        # tarfile's own gzip reader checks no checksum. Zeros are passed over for joined archives.
        plain: Any = gzip.GzipFile(fileobj=file) if packed else file
        plain.seek(start)
        header = type("Header", (_Header,), {"start": start})
        with tarfile.open(fileobj=plain, mode="r|", tarinfo=header, ignore_zeros=True) as tar:
            while member := tar.next():
                yield member, tar, [start + member.offset, packed]
                tar.members.clear()  # type: ignore[attr-defined]  # or memory follows the shard


class _Header(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the end of the archive. This refuses it."""

    start = 0  # the byte at which tarfile began to read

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
                f"{error} at byte {cls.start + at} of the archive. "
                "It is cut off, damaged or not a tar file"
            ) from error
