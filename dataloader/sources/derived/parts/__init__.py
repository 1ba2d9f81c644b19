"""Parts of a stream. Each reads its stream undecoded, and passes on the records that it keeps.

The functions here choose the class:

| Verb | Stream | Class |
|---|---|---|
| `take` or `split` | A table | `TablePart` |
| `split` | Lines of text | `LinePart` |
| `take` | Any other, if its shards' sizes are unknown | `Head` |
| `take` or `split` | Any other | `Numbered` |
"""

from fractions import Fraction
from typing import Any

import numpy as np

from dataloader.data import context
from dataloader.data.streams import FileStream, PackedStream, Relay, is_built_in, is_encoded
from dataloader.plan.stream.defaults import stream_sizes
from dataloader.sources.derived.parts.hashes import HASH_BITS, HashRange
from dataloader.sources.derived.parts.head import Head
from dataloader.sources.derived.parts.lines import LinePart
from dataloader.sources.derived.parts.numbered import Numbered, TablePart


def first(stream: Any, count: int, max_shards: int = 0) -> Relay:
    """The first `count` samples, shard by shard."""
    (size, sizes), identity = stream_sizes(stream), f"take({count})"
    if size is None or sizes is None:
        return Head(stream, identity, count, max_shards)
    ends = sizes.cumsum().clip(max=min(count, size))
    limits = np.diff(ends, prepend=0)[: ends.searchsorted(min(count, size)) + 1]
    return _numbered_class(stream)(stream, identity, limits, None)


def within_size(stream: Any) -> Any:
    """The stream, cut to its `size()` unless its shards' sizes add up to that.

    A loader would cut it too, but which samples it kept would depend on its number of lanes.
    """
    size, sizes = stream_sizes(stream)
    if size is None or not stream.shards:
        return stream
    is_sum = stream.shard_size(0) is not None and sizes is not None and size == sizes.sum()
    return stream if is_sum else first(stream, size)


def hashed_between(
    stream: Any, key: context.Key, low: Fraction, high: Fraction, identity: str
) -> Relay:
    """The records that hash to between `low` and `high`, of 1."""
    hashes = HashRange(key, int(low * 2**HASH_BITS), int(high * 2**HASH_BITS))
    has_strata = is_built_in(stream) and type(stream).in_strata is not FileStream.in_strata
    if has_strata and is_encoded(stream):  # so it is lines of text
        return LinePart(stream, identity, hashes)
    return _numbered_class(stream)(stream, identity, stream_sizes(stream)[1], hashes)


def _numbered_class(stream: Any) -> type[Numbered]:
    return TablePart if isinstance(stream, PackedStream) and is_built_in(stream) else Numbered
