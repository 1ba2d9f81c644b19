"""Lanes that share shards. Each takes every n-th sample of their group's windows.

A worker reads a window once, and deals each of its open lanes a *hand*: that lane's samples of it.
With two lanes and the window abcdef, lane 0's hand is ace and lane 1's is bdf. So when lane 0 is
ten windows ahead, lane 1 has ten hands waiting, and need not open the shards again.

A lane may miss some hands, because it was opened later or had no room for more. It then takes them
from the latest whole windows, which are kept. If it is further behind than those, it gets a reader
of its own until it has caught up.
"""

from collections import OrderedDict, deque
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from dataloader.data import fields, joining, memory
from dataloader.data.failure import Failed, Failure
from dataloader.data.fields import Samples
from dataloader.plan.stream.interleaving import Interleaved
from dataloader.plan.stream.shards import Stream
from dataloader.plan.stream.windows import Source

NEAR = 16  # windows; a reader that is further behind is not worth bringing up
WAITING_BATCHES = 4  # a lane's hands may hold so many, however large the samples are
# A lane has probably moved to another worker if its hands lie unused while so many times as many
# windows are read. They are then dropped.
ABANDONED = 4
Place = tuple[int, int]  # a window's pass, and the samples before it in that


class SharedWindow(NamedTuple):
    samples: Samples | None  # None at the end
    after: Any  # the mark after it
    nbytes: int


class Hand(NamedTuple):
    """One lane's samples of a window."""

    samples: Samples | None
    after: Any
    seen: int  # the samples in all of the window
    totals: tuple[int, int]  # the samples and bytes of the lane's waiting hands, up to this one


class Group:
    """One worker's readers of a group's shards, and their latest windows."""

    def __init__(self, stream: Stream, epoch: int, number: int, cycled: bool, nbytes: int) -> None:
        self.stream, self.epoch, self.cycled = stream, epoch, cycled
        self.lanes: WeakSet[Shared] = WeakSet()
        self.reads = 0  # of windows, so far
        self._number, self._room = number, nbytes
        self._windows: OrderedDict[Place, SharedWindow] = OrderedDict()
        self._readers: dict[Place, Interleaved] = {}  # by the window that each reads next

    def window(self, mark: Any) -> SharedWindow:
        place = _place(mark)
        if place not in self._windows:
            reader = self._take_reader(mark)
            while place not in self._windows:
                if _place(reader.mark()) > place or (
                    self._read(reader) is None and place not in self._windows
                ):
                    name = self.stream.reading.name
                    raise Failed(
                        Failure(f"{name} gave other samples on a second reading", stage=name)
                    )
            self._put_back(reader)
        return self._windows[place]

    def prefetch(self, mark: Any) -> None:
        (reader := self._take_reader(mark)).prefetch()
        self._put_back(reader)

    def _take_reader(self, mark: Any) -> Interleaved:
        """It is not among the others while in use, so one that fails is never used again."""
        earliest = mark[0], mark[1] - NEAR * self.stream.reading.window
        if near := [place for place in self._readers if earliest <= place <= _place(mark)]:
            return self._readers.pop(max(near))
        # Starting from a lane that is a little behind saves it a reader of its own.
        marks = (lane.last_mark for lane in self.lanes)
        behind = [each for each in marks if earliest <= _place(each) < _place(mark)]
        reader = Interleaved(self.stream, self.epoch, self._number, self.cycled)
        reader.restore(tuple(min(behind, key=_place, default=mark)))
        return reader

    def _put_back(self, reader: Interleaved) -> None:
        """Keep this reader, deal to all lanes, and drop the readers that no lane will use."""
        wanted = {lane.deal(self._windows) for lane in self.lanes}
        others = {place: each for place, each in self._readers.items() if place in wanted}
        self._readers = others | {_place(reader.mark()): reader}

    def _read(self, reader: Interleaved) -> Samples | None:
        place, samples = _place(reader.mark()), reader.next()
        self.reads += 1
        if replaced := self._windows.pop(place, None):
            self._room += replaced.nbytes
        window = SharedWindow(samples, reader.mark(), memory.weigh(samples) + 1024)
        self._windows[place] = window
        self._room -= window.nbytes
        while self._room < 0 and len(self._windows) > 2:
            for lane in self.lanes:  # before the oldest window is dropped
                lane.deal(self._windows)
            self._room += self._windows.popitem(last=False)[1].nbytes
        return samples


class Shared(Source):
    """Up to `nbytes` of its samples wait for it, or a few batches if that is more."""

    def __init__(self, group: Group, lane: int, lanes: int, batch_size: int, nbytes: int) -> None:
        self._group, self._lane = group, lane
        self._sharing = lanes // group.stream.reading.groups
        self._limits = WAITING_BATCHES * batch_size, nbytes
        self._mark: Any = group.epoch, 0, 0, ()
        self._hands: deque[Hand] = deque()
        self._last_turn = group.reads
        group.lanes.add(self)

    def next(self) -> Samples | None:
        if not self._hands:
            window = self._group.window(self._mark)
            if not self._hands:  # it was not read just now, or it is the end
                self._hands.append(self._hand(window))
        hand, self.current = self._hands.popleft(), self._mark[0]
        self.seen += hand.seen
        self.passes += hand.after[0] - self._mark[0]
        self._mark, self._last_turn = hand.after, self._group.reads
        return hand.samples

    def deal(self, windows: dict[Place, SharedWindow]) -> Place:
        """Take its samples from those that come next. Returns the place where it needs more."""
        while not self._is_full and (window := windows.get(_place(self.last_mark))):
            if window.samples is None:
                break
            self._hands.append(self._hand(window))
        if self._is_full and self._group.reads - self._last_turn > ABANDONED * len(self._hands):
            self._hands.clear()
        return _place(self.last_mark)

    @property
    def _is_full(self) -> bool:
        if not (hands := self._hands):
            return False
        amounts = zip(hands[0].totals, hands[-1].totals, self._limits, strict=True)
        return all(last - first > limit for first, last, limit in amounts)

    @property
    def last_mark(self) -> Any:
        """Where its hands end."""
        return self._hands[-1].after if self._hands else self._mark

    def _hand(self, window: SharedWindow) -> Hand:
        (epoch, given), groups = _place(self.last_mark), self._group.stream.reading.groups
        if window.samples is None:
            return Hand(None, window.after, 0, (0, 0))
        # Lanes move on by one in each pass, so that in time each meets every sample.
        turn = (self._lane + epoch * self._group.cycled) // groups
        count = fields.count(window.samples)
        rows = np.arange((turn - given) % self._sharing, count, self._sharing)
        samples = joining.join([window.samples], rows) if len(rows) else []
        before, nbytes = self._hands[-1].totals if self._hands else (0, 0)
        totals = before + len(rows), nbytes + window.nbytes // self._sharing
        return Hand(samples, window.after, count, totals)

    def prefetch(self) -> None:
        self._group.prefetch(self.last_mark)

    def mark(self) -> Any:
        return self._mark

    def restore(self, mark: Any) -> None:
        self._hands.clear()
        self._mark = mark


def _place(mark: Any) -> Place:
    return mark[0], mark[1]
