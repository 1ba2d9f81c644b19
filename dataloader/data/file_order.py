"""How a dataset's list of files is arranged, so that a state is refused for another arrangement."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from dataloader.data.adapters import origin


class FileOrder(NamedTuple):
    """A built-in reader has one as its `_file_order`.

    The list [b, c, a] has the ranks [2, 0, 1], wherever its files lie. Their checksum is in saved
    states, so how it is worked out, down to what counts as a file's name, must not change.
    """

    first: str = ""  # its first file
    checksum: str = ""  # of the ranks; empty if the list is sorted

    @classmethod
    def of(cls, paths: Sequence[str]) -> "FileOrder":
        """Files are ranked by name if no two have the same, so that each may change its folder."""
        names = [path.partition("?")[0].rpartition("/")[2] for path in paths]
        keys = names if len(set(names)) == len(names) else paths
        ranks = sorted(range(len(keys)), key=keys.__getitem__)
        checksum = "" if ranks == sorted(ranks) else f"{zlib.crc32(repr(ranks).encode()):08x}"
        return cls("".join(paths[:1]), checksum)

    @classmethod
    def joined(cls, sources: Iterable[Any], ranked: bool = False) -> "FileOrder":
        """Of several datasets. With `ranked`, their own order counts too, by their first files.

        A concat needs that. A mix does not, since its datasets have names.
        """
        parts = [getattr(origin(each), "_file_order", cls()) for each in sources]
        whole = cls.of([part.first for part in parts if part.first and ranked])
        return cls(whole.first, " ".join(each.checksum for each in (whole, *parts)).rstrip())
