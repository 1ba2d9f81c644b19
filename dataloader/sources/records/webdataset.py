"""WebDataset's tar shards."""

import gzip
import io
import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import msgpack
import numpy as np

from dataloader.data.batch import Fields
from dataloader.sources.files.file import Paths
from dataloader.sources.files.storage import Storage
from dataloader.sources.records.sized import SizedFiles, Sizes
from dataloader.sources.records.tar_order import InOrder
from dataloader.sources.records.tars import END, KEY, Archive

CHECKED_SHARDS = 8  # in which metadata is looked for in advance
Decoders = dict[str, Callable[[bytes], Any]]
DECODERS: Decoders = {
    "cls": int,
    "txt": bytes.decode,
    "json": json.loads,
    "npy": lambda data: np.lib.format.read_array(io.BytesIO(data), allow_pickle=False),
}
# The webdataset library's other names for those, and its other formats that run no code.
ALL_DECODERS: Decoders = {
    **DECODERS,
    **dict.fromkeys(("cls2", "index", "inx", "id"), int),
    **dict.fromkeys(("text", "transcript"), bytes.decode),
    **dict.fromkeys(("mp", "msg"), partial(msgpack.unpackb, strict_map_key=False)),
    "jsn": json.loads,
    "npz": lambda data: dict(np.load(io.BytesIO(data), allow_pickle=False)),
}


class WebDataset(SizedFiles):
    """Tar shards, compressed or not: one field of bytes per extension, and the name as `__key__`.

    Args:
        paths: The shards, as paths, folders, globs, brace patterns or URLs.
        decode: Turn `cls`, `txt`, `json` and `npy` members into values. "all" also unpacks `.gz`
            members, and takes the webdataset library's other extensions. Nothing is unpickled.
        sizes: The samples in each shard: one number for all, a list, a mapping from their names,
            or a JSON file of one of those. It gives the loader a `len`.
        storage_options: For fsspec, such as an endpoint or credentials.
        cache: A folder in which downloads are kept, up to `cache_limit` bytes.
    """

    def __init__(
        self,
        paths: Paths,
        decode: bool | Literal["all"] = False,
        *,
        sizes: Sizes | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        super().__init__(paths, Storage(storage_options, cache, cache_limit), (".tar", ".tgz"))
        self._decoder = DecodeMembers(bool(decode), decode == "all")
        self._take_sizes(sizes)

    def _read_records(self, shard: int, place: Any) -> Iterator[tuple[Any, Any]]:
        if place != END:
            file = self._file(shard)
            for sample, after in InOrder(Archive(file), place):
                yield (file.label, sample), after

    @property
    def _corrections(self) -> list[str]:
        """A state of version 1 counted a shard's metadata as samples, so it no longer fits.

        Every loader asks for this, so only a few shards are looked at, and none that is remote.
        """
        for file in map(self._file, range(min(self.shards, CHECKED_SHARDS))):
            if not file.is_remote and (path := Archive(file).metadata_at_ends()):
                return [f"it took {path!r} in {file!r} for a sample"]
        return []


@dataclass(frozen=True)
class DecodeMembers:
    enabled: bool
    everything: bool = False
    rowwise = True

    @staticmethod
    def place(record: tuple[str, Fields]) -> str:
        return f"{record[0]}, sample {record[1][KEY]!r}"

    def __call__(self, record: tuple[str, Fields]) -> Fields:
        sample = dict(record[1])
        for extension, data in record[1].items() if self.enabled else ():
            try:
                sample[extension] = self._value(extension, data)
            except Exception as error:
                member = f"{sample[KEY]}.{extension}"
                raise ValueError(
                    f"{self.place(record)}: cannot decode {member!r}: {error}"
                ) from error
        return sample

    def _value(self, extension: str, data: bytes) -> Any:
        before, _, last = extension.rpartition(".")
        if self.everything and last == "gz":
            return self._value(before, gzip.decompress(data))
        decoder = (ALL_DECODERS if self.everything else DECODERS).get(last)
        return decoder(data) if decoder else data
