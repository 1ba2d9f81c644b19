"""The windows of a group of lanes: blocks from several of its shards in turn, shuffled together.

Take the shards aaaaa, bbb and cccc, with two open at once, blocks of 2 and windows of 6:

    window 0    aa bb aa
    window 1    b a cc cc    b's short block ends it, and c is opened in its place

A block is first *claimed*, which only counts its samples as passed, and then read. So where the
shards' sizes are known, whole windows can be skipped without opening a file.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from dataloader.data import fields, joining
from dataloader.data.batch import Indices
from dataloader.data.failure import Failed, Failure
from dataloader.data.fields import Samples
from dataloader.plan.shuffle import sort_by_hash
from dataloader.plan.stream.layout import deal, lane_name
from dataloader.plan.stream.shards import Shard, Stream
from dataloader.plan.stream.windows import Source

Claim = tuple[Shard, int, int]  # a block: its shard, start and stop
SHORT_GAP = 256  # blocks
# Remote shards that are opened early: in all groups at first, and at most in one. Those that end
# quickly are small, so there are more for each that has ended within so many seconds.
UPCOMING, MOST_UPCOMING, LATELY = 16, 24, 0.5


class Interleaved(Source):
    """A mark is a pass, the samples given in it, how many shards were begun, and the open ones."""

    def __init__(self, stream: Stream, epoch: int, group: int, cycled: bool) -> None:
        self._stream, self._reading = stream, stream.reading
        self._group, self._cycled = group, cycled
        reading = stream.reading
        # Whether the windows' ends can be worked out without reading them, so that some can be
        # skipped. A live source must be read in any case.
        self._foreseen = not (reading.nbytes or reading.live or cycled or reading.size is not None)
        self._together = self._foreseen and reading.sized and stream.rowwise
        self._given: int
        self.restore((epoch, 0, 0, ()))

    def restore(self, mark: Any) -> None:
        self._pass, self._given, self._begun, shards = mark
        # Groups move on by one in each pass, so that the shards are dealt anew even unshuffled.
        group = (self._group + self._pass * self._cycled) % self._reading.groups
        self._numbers = deal(self._reading, self._pass)[group]
        self._turns = deque(Shard(self._stream, self._pass, *each) for each in shards)
        self._upcoming: dict[int, Shard] = {}  # by their place among the numbers
        self._ends: list[tuple[float, int]] = []  # when how many shards had ended
        self._prefetched = -1  # what `_begun` was when they were chosen
        self._mark = mark
        # The next window's blocks, if `skip` has come to it.
        self._claimed: list[Claim] | None = None
        self._leapt: Samples | None = None  # the next window, if `skip` has had to read it

    def mark(self) -> Any:
        if self._mark is None:
            shards = tuple(shard.mark() for shard in self._turns)
            self._mark = self._pass, self._given, self._begun, shards
        return self._mark

    def _claim_window(self, measure: Callable[[Claim], tuple[int, int]]) -> list[Claim]:
        """A block from each open shard in turn; when one ends, the next shard takes its place.

        `measure` says how many samples and bytes a block has.
        """
        reading, turns, claims, size, nbytes = self._reading, self._turns, [], 0, 0
        while size < reading.window and nbytes <= reading.nbytes and not self._ended:
            while self._begun < len(self._numbers) and len(turns) < reading.mixed:
                turns.append(self._upcoming.pop(self._begun, self._shard(self._begun)))
                self._begun += 1
            if not (shard := turns.popleft()).ended:
                claims.append(claim := (shard, *shard.claim()))
                size, nbytes = map(sum, zip((size, nbytes), measure(claim), strict=True))
                # Whether sizes are known must not change the order, so a shard keeps its turn
                # until it has given a short block.
                if claim[2] - claim[1] == reading.block and (shard.size or not shard.ended):
                    turns.append(shard)
        return claims

    def _shard(self, place: int) -> Shard:
        return Shard(self._stream, self._pass, self._numbers.item(place))

    def prefetch(self, claims: Iterable[Claim] = ()) -> None:
        """Open the remote shards that are read next, so that the waits for them overlap."""
        if not self._reading.remote:
            return
        now, ended = time.monotonic(), self._begun - len(self._turns)
        self._ends = [*(each for each in self._ends if each[0] > now - LATELY), (now, ended)]
        count = min(4, max(1, UPCOMING // self._reading.groups)) + 2 * (ended - self._ends[0][1])
        count = min(MOST_UPCOMING, count)
        stop = self._begun + count + (0 if self._begun else self._reading.mixed)
        for place in range(self._begun, min(stop, len(self._numbers))):
            if place not in self._upcoming:
                self._upcoming[place] = self._shard(place)
        claimed = (shard for shard, _, _ in chain(claims, self._claimed or ()))
        for shard in chain(claimed, self._turns, self._upcoming.values()):
            shard.prefetch()

    @property
    def _ended(self) -> bool:
        return not self._turns and self._begun == len(self._numbers)

    def next(self) -> Samples | None:
        if self._leapt is not None:
            window, self._leapt, self._mark = self._leapt, None, None
            return window
        parts: list[Samples] = []
        self.current = self._pass

        def read(claim: Claim) -> tuple[int, int]:
            if self._reading.remote and self._prefetched != self._begun:
                self._prefetched = self._begun
                self.prefetch([claim])
            parts.extend(found := claim[0].read(*claim[1:]))
            nbytes = sum(map(claim[0].weigh, found)) if self._reading.nbytes else 0
            return sum(map(fields.count, found)), nbytes

        if self._claimed is None:
            self._claim_window(read)
        for claim in self._claimed or ():
            read(claim)
        size = count = sum(map(fields.count, parts))
        if (cut := self._reading.size) is not None and self._given + size >= cut:
            size, self._turns, self._begun = cut - self._given, deque(), len(self._numbers)
        rows = np.arange(size) if size < count else None
        window = self._joined(
            parts, self._shuffle(self._given, size) if self._reading.shuffled else rows
        )
        return self._move_on(window, size)

    def _move_on(self, window: Samples, size: int) -> Samples | None:
        self._claimed = self._mark = None
        self._given, self.seen = self._given + size, self.seen + size
        if self._cycled and self._ended:
            self.passes += 1
            self.restore((self._pass + 1, 0, 0, ()))
        return window if size or self._cycled else None

    def skip(self, count: int) -> int:
        reading, start = self._reading, self._given
        # A short gap is often a run that was cut short, and will be asked for next. Without `skip`
        # it must be read anyway, and going back for it would mean reading the lane again.
        short = start and not reading.skips and count <= SHORT_GAP * reading.block
        if not self._foreseen or short:
            return 0
        if reading.sized:
            self._pass_over(count)
        elif reading.skips and not start and len(self._numbers) == 1 and count >= reading.window:
            self._leap(count)
        return self._given - start - fields.count(self._leapt or [])

    def _pass_over(self, count: int) -> None:
        while self._claimed is not None or not self._ended:
            if self._claimed is None:
                self.mark()  # it stays that of the window's start
                self._claimed = self._claim_window(_promised)
            if (size := _size(self._claimed)) > count:
                return
            self._move_on([], size)
            count -= size

    def _leap(self, count: int) -> None:
        """Skip in a lone shard of unknown size.

        The shard may end inside what is skipped, and its length would then be unknown. So the next
        window is read at once, and if there is none, the skip is undone.
        """
        first = self.mark()
        self._pass_over(count)
        before = self.mark()
        with suppress(Failed):
            if (window := self.next()) is not None:
                self._leapt, self._mark = window, before
                return
        self.restore(first)

    def several(self, count: int) -> Samples | None:
        """The same samples as several calls of `next` give, with only one read of each shard."""
        if not self._together or count <= max(self._reading.window, self._reading.block):
            return self.next()
        before, windows, total = self.mark(), [], 0
        while total < count and (self._claimed is not None or not self._ended):
            claims = self._claim_window(_promised) if self._claimed is None else self._claimed
            windows.append(claims)
            total, self._claimed = total + _size(claims), None
        self.prefetch(chain(*windows))
        stretches: dict[Shard, tuple[int, int]] = {}
        for shard, start, end in chain(*windows):
            stretches[shard] = stretches.get(shard, (start,))[0], end
        parts: list[Samples] = []
        shifts, read = {}, 0  # from a sample's place in its shard to its place among the parts
        try:
            for shard, (start, end) in stretches.items():
                parts += shard.read(start, end)
                shifts[shard], read = read - start, read + end - start
        except Failed:  # the windows before the bad one are good, so they are read one by one
            self._together = False
            self.restore(before)
            return self.next()
        rows, first = [], self._given
        for claims in filter(None, windows) if self._reading.shuffled else ():
            places = np.concatenate([np.arange(a, b) + shifts[shard] for shard, a, b in claims])
            rows.append(places.take(self._shuffle(first, len(places))))
            first += len(places)
        return self._move_on(self._joined(parts, np.concatenate(rows) if rows else None), total)

    def _shuffle(self, first: int, size: int) -> Indices:
        return sort_by_hash((b"window", self._reading.seed, self._pass, self._group, first), size)

    def _joined(self, parts: list[Samples], rows: Indices | None) -> Samples:
        try:
            return joining.join(parts, rows) if parts else []
        except ValueError as error:
            stage = f"{self._reading.name}.next"
            raise Failed(Failure.of(error, stage, lane_name(self._group))) from error


def _promised(claim: Claim) -> tuple[int, int]:
    return claim[2] - claim[1], 0


def _size(claims: list[Claim]) -> int:
    return sum(stop - start for _, start, stop in claims)
