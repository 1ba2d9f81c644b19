"""A part of a `split` of lines of text."""

import zlib
from typing import Any

from dataloader.data.fields import Samples
from dataloader.data.streams import Strata
from dataloader.sources.derived.parts.base import Part
from dataloader.sources.derived.parts.hashes import HashRange


class LinePart(Part):
    """The lines that `hashes` keeps. Their files' names and order do not matter."""

    def __init__(self, inner: Any, identity: str, hashes: HashRange) -> None:
        super().__init__(inner, identity)
        self._hashes, self._lines = hashes, inner

    def in_strata(self, count: int) -> Strata | None:
        strata = self.inner.in_strata(count)
        return strata and LinePartStrata(self, strata)

    def open(self, shard: int) -> None:
        self._begin(self._lines, shard)

    def next_undecoded(self, count: int, /) -> Samples | None:
        keeps = self._hashes.keeps  # of a line's byte offset, `each[1]`, and bytes, `each[-1]`
        while lines := self._read(count):
            if kept := [each for each in lines if keeps(each[1] << 32 | zlib.crc32(each[-1]))]:
                return kept
        return None

    def state_dict(self) -> Any:
        return self._reader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._reader.load_state_dict(state)


class LinePartStrata(LinePart, Strata):
    def __init__(self, inner: LinePart, strata: Strata) -> None:
        super().__init__(strata, "", inner._hashes)
        self.inner = inner

    def open(self, shard: int) -> None:
        self._lines.shuffled = self.shuffled
        super().open(shard)

    def contents(self) -> int | None:
        return self._lines.contents()  # type: ignore[no-any-return]
