"""Sets of batch numbers, kept as ranges, so that a run costs the same whatever its length.

Ranges may have a step, because a stream's lanes take turns. With three lanes, a run in the first
takes 0, 3, 6 out of `range(12)`. That leaves 1, 4, 7 and 2, 5, 8, which are the runs of the other
two lanes, and `range(9, 12)`.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from math import gcd
from typing import Generic, TypeVar

V = TypeVar("V")


class Ranges(Generic[V]):
    """Ascending ranges with no number in common, each with a value. `len` counts the numbers."""

    def __init__(self) -> None:
        self._entries: list[tuple[range, V]] = []  # by first number
        self._starts: list[int] = []  # those first numbers, to bisect
        self._count = 0
        self._widest = 0  # no range stops further than this from its start, which bounds a search

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[tuple[range, V]]:
        return iter(self._entries)

    def first(self) -> range:
        return self._entries[0][0]

    def add(self, numbers: range, value: V) -> None:
        """They must all be new. They join their neighbours, unless a gap or a value parts them."""
        entries, at = self._entries, bisect_right(self._starts, numbers.start)
        if at < len(entries) and _joins((numbers, value), entries[at]):
            numbers = range(numbers.start, self._pop(at)[0].stop)
        if at and _joins(entries[at - 1], (numbers, value)):
            numbers = range(self._pop(at := at - 1)[0].start, numbers.stop)
        if not entries:
            self._widest = 0
        self._entries.insert(at, (numbers, value))
        self._starts.insert(at, numbers.start)
        self._count += len(numbers)
        self._widest = max(self._widest, numbers.stop - numbers.start)

    def find(self, numbers: range) -> list[tuple[range, V]]:
        """The parts of `numbers` that are here, with their values."""
        return [(part, self._entries[at][1]) for at, part in self._search(numbers)]

    def take(self, numbers: range) -> list[tuple[range, V]]:
        """Remove what `find` would give, and return it."""
        taken, left = [], []
        for at, part in reversed(self._search(numbers)):
            entry, value = self._pop(at)
            taken.append((part, value))
            if part != entry:
                left += [(rest, value) for rest in _without(entry, part)]
        for rest, value in left:
            self.add(rest, value)
        return taken

    def missing(self, numbers: range) -> list[range]:
        """The parts of `numbers` that are not here, by first number."""
        if not (found := self._search(numbers)):
            return [numbers]
        rest: Ranges[None] = Ranges()
        rest.add(numbers, None)
        for _, part in found:
            rest.take(part)
        return [part for part, _ in rest]

    def _pop(self, at: int) -> tuple[range, V]:
        del self._starts[at]
        self._count -= len(self._entries[at][0])
        return self._entries.pop(at)

    def _search(self, numbers: range) -> list[tuple[int, range]]:
        """The places of the ranges that overlap `numbers`, each with that overlap."""
        entries, start = self._entries, numbers.start
        if not (entries and numbers):
            return []
        if at := bisect_right(self._starts, start):
            entry = entries[at - 1][0]
            if entry == numbers or (entry.step == 1 and numbers[-1] < entry.stop):  # as is usual
                return [(at - 1, numbers)]
        low = bisect_right(self._starts, start - self._widest)
        return [
            (at, part)
            for at in range(low, bisect_right(self._starts, numbers[-1]))
            if entries[at][0].stop > start and (part := _overlap(entries[at][0], numbers))
        ]


def _joins(one: tuple[range, V], other: tuple[range, V]) -> bool:
    (first, value), (second, its_value) = one, other
    return first.stop == second.start and first.step == second.step == 1 and value == its_value


def _overlap(one: range, other: range) -> range:
    if (one.start - other.start) % (common := gcd(one.step, other.step)):
        return range(0)
    inside = one[bisect_left(one, other.start) : bisect_left(one, other.stop)]
    period = other.step // common  # of every so many of those, one is in `other`
    first = next((at for at, number in enumerate(inside[:period]) if number in other), len(inside))
    return _tidy(inside[first::period])


def _without(entry: range, part: range) -> list[range]:
    period = part.step // entry.step if len(part) > 1 else 1
    first, stop = entry.index(part.start), entry.index(part[-1]) + period
    between = [entry[at:stop:period] for at in range(first + 1, first + period)]
    return [_tidy(rest) for rest in (entry[:first], *between, entry[stop:]) if rest]


def _tidy(numbers: range) -> range:
    """A single number has a step of 1, so that it can join its neighbours."""
    return range(numbers.start, numbers.start + 1) if len(numbers) == 1 else numbers
