"""Which records each part of a `split` keeps.

`split` hashes a number that each record has however the stream is read. Each part keeps one range
of the hashes, so for `.split([0.8, 0.2])`:

    record's number     0      1      2      3      4
    its hash, of 1      0.31   0.93   0.07   0.66   0.85
    kept by             first  second first  first  second

| In | A record's number is |
|---|---|
| A table | Its row in the whole table |
| Lines, which a shuffle enters in the middle of a file | Its byte offset and its bytes' checksum |
| Any other stream | Its shard, and its position in that |

Users' splits depend on these numbers and on the hash, so neither may ever change.
"""

import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dataloader.data import context
from dataloader.plan.shuffle import scramble

HASH_BITS = 53


@dataclass(frozen=True)
class HashRange:
    """Keeps the records whose numbers hash to between `low` and `high`."""

    key: context.Key
    low: int
    high: int

    @cached_property
    def _words(self) -> tuple[int, int]:
        return struct.unpack("<2Q", context.digest(*self.key))

    def keeps(self, numbers: Any) -> Any:
        """For one int, or for an array of uint64."""
        hashes = scramble(numbers, self._words) >> (64 - HASH_BITS)
        return (self.low <= hashes) & (hashes < self.high)
