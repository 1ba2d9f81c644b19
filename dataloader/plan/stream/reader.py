"""Reading a lane: its shards are mixed, shuffled in windows, and addressed by sample.

A reader is only a cache. Any worker can open a new one and pass over what comes before.
"""

import math
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import numpy as np

from dataloader.data import fields
from dataloader.data.batch import Indices
from dataloader.data.failure import Failed, Failure
from dataloader.data.fields import Samples
from dataloader.plan.orders import Piece, Scanned
from dataloader.plan.shuffle import sort_by_hash
from dataloader.plan.stream.lanes import deal
from dataloader.plan.stream.shards import Shard, Stream

MIXED_SHARDS = 4  # read at once by a shuffled lane; part of what a checkpoint means
# Samples that were read but not yet asked for, kept for ranks that are behind.
HISTORY_BYTES = 32 << 20
LIVE_HISTORY_BYTES = 1 << 30
# Batches kept after use: a job that misses the sharing of one would cause the lane to be reread.
USED, USED_BYTES = 256, 8 << 20
SPARE_READERS = 4  # beyond one per lane: for the next epoch, and for jobs at other positions
Claim = tuple[Shard, int, int]  # a block: its shard, start and stop


@dataclass
class Window:
    """Samples of a lane, in their final order: one window's, or those of several in a row."""

    start: int
    stop: int
    samples: Samples
    nbytes: int
    taken: int = 0

    def part(self, start: int, stop: int) -> Samples:
        start, stop = max(start, self.start) - self.start, min(stop, self.stop) - self.start
        self.taken += stop - start
        return fields.view(self.samples, start, stop)


class Reader:
    """One pass through a lane. It has produced `have` samples, and keeps the latest windows."""

    def __init__(self, stream: Stream, epoch: int, lane: int) -> None:
        assert stream.spec.lanes
        self._stream, self._lanes = stream, stream.spec.lanes
        self.epoch, self.lane = epoch, lane
        self._least = self._lanes.window or stream.spec.batch_size  # samples in a full window
        self._numbers = deal(stream.spec, epoch)[lane].tolist()
        self._together = stream.rowwise and self._lanes.sized and not self._lanes.live
        self._rewind()

    def _rewind(self) -> None:
        self.have, self.ended = 0, False
        self._blocks = self._claim_blocks()
        self._windows: deque[Window] = deque()
        self._nbytes = 0
        self.failure: Failure | None = None  # what stopped it; earlier samples are still good

    @property
    def first(self) -> int:
        """The earliest sample that it can still give."""
        return self._windows[0].start if self._windows else self.have

    def _claim_blocks(self) -> Iterator[Claim]:
        """A block from each open shard in turn; when one ends, the next shard takes its place."""
        waiting = deque(self._numbers)
        turns: deque[Shard] = deque()
        while turns or waiting:
            while waiting and len(turns) < (MIXED_SHARDS if self._lanes.window else 1):
                turns.append(Shard(self._stream, self.epoch, waiting.popleft()))
            shard = turns.popleft()
            # Whether sizes are known must not change the order, so a shard keeps its turn until
            # it has given a short block.
            if not shard.ended:
                start, stop = shard.claim()
                yield shard, start, stop
                if stop - start == self._stream.spec.batch_size and (shard.size or not shard.ended):
                    turns.append(shard)

    def advance(self, start: int, stop: int, until: float = math.inf) -> None:
        """Read up to sample `stop`, or until that time. Samples before `start` are not needed."""
        if self.have == 0 and self._lanes.skips and not self._lanes.sized:
            self._leap(start)
        # What a live source passed over would be lost to a rank that asks for it later.
        passing = self._lanes.sized and not self._lanes.live
        # A short gap is often a run that was cut short, and will be asked for next. Without `skip`
        # it must be read anyway, and going back for it would mean reading the lane again.
        if self.have and not self._lanes.skips:
            passing &= start - self.have > USED * self._stream.spec.batch_size
        while self.have < stop and not self.ended and not self.failure:
            try:
                if self._together and start <= self.have < stop - self._least:
                    self._next_windows(stop)
                else:
                    self._next_window(start, passing)
            except Failed as failed:
                self.failure, self.ended = failed.failure, False
            self._evict(start)
            if time.monotonic() > until:
                return

    def _leap(self, start: int) -> None:
        """Skip in a lone shard of unknown size, which is right only if something follows."""
        if len(self._numbers) == 1 and not self._lanes.live:
            with suppress(Failed):
                while not self._windows and not self.ended:
                    self._next_window(start, passing=True)
            if not self._windows:
                self._rewind()

    def _claim_window(self, measure: Callable[[Claim], int]) -> list[Claim]:
        """The next window's blocks. `measure` says how many samples one has."""
        claims, size = [], 0
        for claim in self._blocks:
            claims.append(claim)
            if (size := size + measure(claim)) >= max(1, self._lanes.window):
                return claims
        self.ended = True
        return claims

    def _next_window(self, needed: int, passing: bool) -> None:
        """If `passing`, it is read only if it reaches sample `needed`."""
        parts: list[Samples] = []

        def read(claim: Claim) -> int:
            parts.extend(found := claim[0].read(*claim[1:]))
            return sum(map(fields.count, found))

        claims = self._claim_window(_promised if passing else read)
        if not passing:
            size = sum(map(fields.count, parts))
        elif self.have + (size := sum(map(_promised, claims))) > needed:
            size = sum(map(read, claims))
        else:
            self._windows.clear()
            self.have, self._nbytes = self.have + size, 0
        if parts:
            self._keep(parts, self._shuffle(self.have, size) if self._lanes.window else None)

    def _next_windows(self, stop: int) -> None:
        """All the windows up to sample `stop`, with one read of each shard and one shuffle."""
        windows: list[list[Claim]] = []
        ends = [self.have]
        while ends[-1] < stop and not self.ended:
            windows.append(self._claim_window(_promised))
            ends.append(ends[-1] + sum(map(_promised, windows[-1])))
        stretches: dict[Shard, tuple[int, int]] = {}
        for shard, start, end in chain(*windows):
            stretches[shard] = stretches.get(shard, (start,))[0], end
        parts: list[Samples] = []
        shifts, count = {}, 0  # from a sample's place in its shard to its place among the parts
        try:
            for shard, (start, end) in stretches.items():
                parts += shard.read(start, end)
                shifts[shard], count = count - start, count + end - start
        except Failed:  # the windows before the bad one are good, so they are read one by one
            self._together = False
            return self._rewind()
        rows = []
        for first, claims in zip(ends, windows, strict=False):
            if claims and self._lanes.window:
                places = np.concatenate([np.arange(a, b) + shifts[shard] for shard, a, b in claims])
                rows.append(places.take(self._shuffle(first, len(places))))
        if parts:
            self._keep(parts, np.concatenate(rows) if rows else None)

    def _shuffle(self, first: int, size: int) -> Indices:
        return sort_by_hash((b"window", self._stream.spec.seed, self.epoch, self.lane, first), size)

    def _keep(self, parts: list[Samples], rows: Indices | None) -> None:
        try:
            samples = fields.join(parts, rows)
        except ValueError as error:
            stage = f"{self._stream.spec.name}.next"
            raise Failed(Failure.of(error, stage, f"lane {self.lane}")) from error
        stop = self.have + fields.count(samples)
        self._windows.append(window := Window(self.have, stop, samples, fields.weigh(samples)))
        self.have, self._nbytes = stop, self._nbytes + window.nbytes

    def _evict(self, start: int) -> None:
        size, live = self._stream.spec.batch_size, self._lanes.live
        # One batch stays behind `start`, for a retry or a batch of repeats.
        while self._windows and self._windows[0].stop + size <= start:
            oldest = self._windows[0]
            if oldest.taken < oldest.stop - oldest.start:
                if self._nbytes <= (LIVE_HISTORY_BYTES if live else HISTORY_BYTES):
                    return
            elif not live and self._nbytes <= USED_BYTES and start - oldest.stop < USED * size:
                return
            self._nbytes -= self._windows.popleft().nbytes

    def read(self, start: int, stop: int) -> list[Samples]:
        self.advance(start, stop)
        if self.failure and self.have < stop:
            raise Failed(self.failure)
        self._evict(start)
        parts = []
        for window in reversed(self._windows):
            if window.stop <= start:
                break
            if window.start < stop:
                parts.append(window.part(start, stop))
        return parts[::-1]


def _promised(claim: Claim) -> int:
    return claim[2] - claim[1]


class Readers:
    """A worker's open readers."""

    def __init__(self, stream: Stream) -> None:
        assert stream.spec.lanes
        self._stream, self._lanes = stream, stream.spec.lanes
        self._open: OrderedDict[Reader, None] = OrderedDict()
        self._started: set[tuple[int, int]] = set()  # a live source's (epoch, lane)s

    def read(self, piece: Piece) -> list[Samples]:
        """The piece's samples, in parts that belong to the reader. Fewer if the lane ends first."""
        reader = self._take(piece, piece.start)
        try:
            parts = reader.read(piece.start, piece.stop)
        except Failed:
            self._put_back(reader)
            raise
        self._put_back(reader)
        return parts

    def reread(self, piece: Piece) -> list[Samples]:
        """A piece that its own reader could not send here."""
        if self._lanes.live and (piece.epoch, piece.lane) not in self._started:
            name = self._stream.spec.name
            message = (
                f"the last samples of the live source {name} cannot be sent between workers or "
                "read again. Return arrays, numbers and strings, or add .interleave(lanes=1)"
            )
            raise Failed(Failure(message, stage=f"{name}.next"))
        return self.read(piece)

    def near(self, piece: Piece, distance: int) -> Iterator[Piece]:
        """Single samples to try in turn: after the piece, before it, and in another lane."""
        places = [(piece.lane, piece.stop + distance)]
        others = 0 if self._lanes.live else self._lanes.count - 1  # theirs cannot be read again
        if (beyond := distance - piece.start) >= 0 and others:
            at, lane = divmod(beyond, others)
            places.append(((piece.lane + 1 + lane) % self._lanes.count, at))
        places.append((piece.lane, max(0, piece.start - 1 - distance)))
        return (Piece(piece.epoch, lane, at, at + 1) for lane, at in places)

    def scan(self, piece: Piece, until: float) -> Scanned:
        reader = self._take(piece, math.inf)
        reader.advance(piece.start, piece.stop, until)
        self._put_back(reader)
        return Scanned(reader.have, reader.ended, failure=reader.failure)

    def _take(self, piece: Piece, first: float) -> Reader:
        """The furthest reader that still has sample `first`, or else a new one.

        It is not among the open ones while in use, so one that is interrupted is never used again.
        """
        lane = piece.epoch, piece.lane
        usable = [
            reader
            for reader in self._open
            if (reader.epoch, reader.lane) == lane and reader.first <= first
            if not reader.failure or piece.stop <= reader.have  # a failed read is tried afresh
        ]
        if usable:
            reader = max(usable, key=lambda reader: reader.have)
            del self._open[reader]
            return reader
        if self._lanes.live:
            if lane in self._started:
                message = (
                    f"{self._stream.spec.name} is a live source, and these samples of epoch "
                    f"{piece.epoch} have passed. Start a later epoch with set_epoch"
                )
                raise Failed(Failure(message, service=True))
            self._started.add(lane)
        return Reader(self._stream, *lane)

    def _put_back(self, reader: Reader) -> None:
        self._open[reader] = None
        lanes = len({reader.lane for reader in self._open})
        if len(self._open) > 2 * lanes + SPARE_READERS:
            self._open.popitem(last=False)
