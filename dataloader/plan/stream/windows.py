"""A lane is a chain of iterators of windows, and each can say where it stands.

    shards or indices -> stages -> packing or grouping -> ... -> mixing -> stages -> ...

A window is a bounded run of samples. Nothing but a position is kept from one to the next, so a mark
is small, and going on from it means making at most one window again at each link of the chain.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dataloader.data import fields
from dataloader.data.failure import Notice
from dataloader.data.fields import Samples
from dataloader.data.timing import Stopwatch


class Windows(ABC):
    @abstractmethod
    def next(self) -> Samples | None:
        """The next window, or None at the end. It may be empty: no call takes long."""

    @abstractmethod
    def mark(self) -> Any:
        """Where the next window starts, as nested tuples of numbers and bytes."""

    @abstractmethod
    def restore(self, mark: Any) -> None:
        """Go to a mark. This comes before any window, and reads nothing."""


class Source(Windows):
    """The first link of a chain."""

    seen = 0  # samples read since it was made, with those that are for other lanes
    passes = 0  # finished since it was made
    current = 0  # the pass that its latest window is from
    reached = 0  # if it reads a mix, a position that it has drawn nothing beyond

    def skip(self, count: int) -> int:
        """Pass over the whole windows in the next `count` samples, if that is cheap.

        Returns how many samples it has passed over.
        """
        return 0

    def prefetch(self) -> None:
        """Begin to download what is read next, without waiting for it."""

    def several(self, count: int) -> Samples | None:
        """The next window. Where that is quicker, several in a row, towards `count` samples."""
        return self.next()


@dataclass
class Reporter:
    """How a lane tells its worker what it is doing."""

    note: Callable[[str], None]  # told what is about to be done, in case that kills the process
    reading: str  # the name that reading is timed under
    watch: Stopwatch = field(default_factory=Stopwatch)
    notices: list[Notice] = field(default_factory=list)  # for the trainer


class Slices:
    """Takes windows apart. Its mark is a window's, and how much of that has been taken."""

    def __init__(self, inner: Windows) -> None:
        self._inner = inner
        self._held: Samples | None = None
        self._before: Any = None
        self._at = self._count = 0

    def take(self, most: int, multiple: int = 1) -> Samples | None:
        """Up to `most` samples of one window; a multiple of `multiple`, if there are that many."""
        if self._held is None:
            self._before = self._inner.mark()
            if (window := self._inner.next()) is None or not (count := fields.count(window)):
                return window
            self._held, self._count = window, count
        count = min(most, self._count - self._at)
        start, self._at = self._at, self._at + (count // multiple * multiple or count)
        part = fields.view(self._held, start, self._at)
        if self._at >= self._count:
            self._held, self._at = None, 0
        return part

    @property
    def at_hand(self) -> Samples:
        """What can be taken without another window."""
        return [] if self._held is None else fields.view(self._held, self._at, self._count)

    def mark(self) -> Any:
        return self._inner.mark() if self._held is None else self._before, self._at

    def restore(self, mark: Any) -> None:
        inner, self._at = mark
        self._inner.restore(inner)


class Chain(Windows):
    """One lane's windows. While its source has had no sample, it calls `while_empty`."""

    def __init__(
        self, source: Source, last: Windows, while_empty: Callable[[int], None] | None
    ) -> None:
        self.source, self._last, self._while_empty = source, last, while_empty
        self.direct = last is source  # the source's samples are the lane's

    def mark(self) -> Any:
        return self._last.mark()

    def restore(self, mark: Any) -> None:
        self._last.restore(mark)

    def next(self, wanted: int = 0) -> Samples | None:
        """So many samples are about to be `wanted`."""
        window = self.source.several(wanted) if self.direct else self._last.next()
        if self._while_empty and not self.source.seen:
            self._while_empty(0)
        return window
