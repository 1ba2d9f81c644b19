"""A keyed permutation that can be evaluated at any position.

Checkpoints depend on these exact values, so they use nothing but wrapping integer arithmetic.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataloader.data.batch import Indices
from dataloader.data.context import Key, digest

Words = NDArray[np.uint64]
# A Feistel network on a few bits is visibly uneven, so small sizes sort by hash instead.
SORTED_UP_TO = 1 << 14
ROUNDS = 6
_FIRST, _SECOND = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB  # SplitMix64's multipliers
_ODD, _ALL = (np.uint64(_FIRST), np.uint64(_SECOND)), 2**64 - 1


def permute(key: Key, size: int, start: int = 0, stop: int | None = None) -> Indices:
    """Positions `start` to `stop` of the permutation of range(size) that `key` selects."""
    if size <= SORTED_UP_TO:
        return sort_by_hash(key, size)[start:stop]
    return _computed_at(key, size, np.arange(start, size if stop is None else min(stop, size)))


def permute_at(key: Key, size: int, positions: Indices, kept_up_to: int = SORTED_UP_TO) -> Indices:
    """The same at any positions. A small permutation is worked out whole, and kept for reuse."""
    if size <= max(SORTED_UP_TO, kept_up_to):
        return _kept(key, size).take(positions)
    return _computed_at(key, size, positions)


_kept = lru_cache(maxsize=128)(permute)


def _computed_at(key: Key, size: int, positions: Indices) -> Indices:
    keys, bits = _keys(key, size), (size - 1).bit_length()
    values = _feistel(positions.view(np.uint64), bits, keys)
    outside = np.flatnonzero(values >= np.uint64(size))
    while len(outside):  # follow the cycle of each value that fell outside, until it is back
        values[outside] = again = _feistel(values[outside], bits, keys)
        outside = outside[again >= np.uint64(size)]
    return values.view(np.int64)


def sort_by_hash(key: Key, size: int) -> Indices:
    """A whole permutation at once, which is the fastest way when all of it is needed."""
    keys, places = _keys(key, size), np.arange(size, dtype=np.uint64)
    hashes = _mix(_mix(places ^ keys[0]) ^ keys[1])
    # With each place in its hash's low bits, a plain sort does the work of a far slower argsort.
    low = np.uint64((1 << size.bit_length()) - 1)
    hashes &= ~low
    hashes |= places
    hashes.sort()
    hashes &= low
    return hashes.view(np.int64)


def scramble(numbers: Any, key: tuple[int, int]) -> Any:
    """A keyed hash of 64 bits, for an int or an array of uint64. The high bits are the best."""
    for word in key:
        numbers = (numbers ^ word) * _FIRST & _ALL
        numbers = (numbers ^ numbers >> 32) * _SECOND & _ALL
    return numbers


def _keys(key: Key, size: int) -> Words:
    return np.frombuffer(digest(*key, size, size=8 * ROUNDS), "<u8")


def _mix(words: Words) -> Words:
    """Scramble `words` in place. The high bits are the best."""
    words *= _ODD[0]
    words ^= words >> np.uint64(32)
    words *= _ODD[1]
    return words


def _feistel(words: Words, bits: int, keys: Words) -> Words:
    low = bits // 2
    left, right = words >> np.uint64(low), words & np.uint64((1 << low) - 1)
    width = bits - low
    for key in keys:
        # Where a half has few possible values, it is quicker to scramble each once and look it up.
        few = 8 << (bits - width) < len(words)
        inputs = np.arange(1 << (bits - width), dtype=np.uint64) if few else right
        outputs = _mix(inputs ^ key) >> np.uint64(64 - width)
        left ^= outputs.take(right.view(np.int64), mode="wrap") if few else outputs
        left, right, width = right, left, bits - width
    left <<= np.uint64(low)
    left |= right
    return left
