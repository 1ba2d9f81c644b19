"""How a dataset's list of files is arranged, so that a state is refused for another arrangement."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from dataloader.data.adapters import origin


class FileOrder(NamedTuple):
    """A built-in reader has one as its `_file_order`."""

    first: str = ""  # its first file
    checksum: str = ""  # of their ranks; empty if they are sorted

    @classmethod
    def of(cls, paths: Sequence[str]) -> "FileOrder":
        """They are ranked by name if that tells them apart, so that any of them may move."""
        names = [path.partition("?")[0].rpartition("/")[2] for path in paths]
        keys = names if len(set(names)) == len(names) else paths
        ranks = sorted(range(len(keys)), key=keys.__getitem__)
        checksum = "" if ranks == sorted(ranks) else f"{zlib.crc32(repr(ranks).encode()):08x}"
        return cls("".join(paths[:1]), checksum)

    @classmethod
    def joined(cls, sources: Iterable[Any], ranked: bool = False) -> "FileOrder":
        """Of several datasets. They are `ranked` too, unless they are known by their names."""
        parts = [getattr(origin(each), "_file_order", cls()) for each in sources]
        whole = cls.of([part.first for part in parts if part.first and ranked])
        return cls(whole.first, " ".join(each.checksum for each in (whole, *parts)).rstrip())
