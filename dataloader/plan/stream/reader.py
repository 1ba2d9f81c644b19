"""Reading lanes by sample. A reader is only a cache: any worker can open one, at a mark or anew."""

import math
import time
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from dataloader.data import fields, joining, memory
from dataloader.data.failure import Failed, Failure
from dataloader.data.fields import Samples
from dataloader.plan.orders import LaneKey, Mark, Piece, Scan, Scanned
from dataloader.plan.spec import Spec
from dataloader.plan.stream.chains import Chains
from dataloader.plan.stream.windows import Chain

# Samples that were read but not yet asked for, kept for ranks that are behind.
HISTORY_BYTES = 32 << 20
LIVE_HISTORY_BYTES = 1 << 30
# Batches kept after use: a job that misses the sharing of one would cause the lane to be reread.
USED, USED_BYTES = 256, 8 << 20
FULL_HISTORIES = 8  # more lanes than this divide so many between them
LARGE_BYTES = 32 << 20
SPARE_READERS = 4
FAR = 64  # batches; a reader that is further behind a mark is not worth bringing up to it


@dataclass
class Window:
    """Samples of a lane, in their final order: one window's, or those of several in a row."""

    start: int
    stop: int
    samples: Samples
    nbytes: int
    # Where it started before any trimming, the chain's mark there, and how far into a mix it drew.
    mark: tuple[int, Any, int]
    taken: int = 0

    def part(self, start: int, stop: int) -> Samples:
        start, stop = max(start, self.start) - self.start, min(stop, self.stop) - self.start
        self.taken += stop - start
        return fields.view(self.samples, start, stop)


class Reader:
    """One way through a lane. It has produced `have` samples, and keeps the latest windows."""

    def __init__(self, spec: Spec, key: LaneKey, chain: Chain, mark: Mark | None) -> None:
        self.key, self._chain, self._size = key, chain, spec.batch_size
        self._lanes = spec.layouts[key[2]]
        self.have, self.ended = 0, False
        self._windows: deque[Window] = deque()
        self._nbytes = 0
        self.failure: Failure | None = None  # what stopped it; earlier samples are still good
        if mark and mark.state:
            self.have = mark.have
            chain.restore(msgspec.msgpack.decode(mark.state))

    @property
    def first(self) -> int:
        """The earliest sample that it can still give."""
        return self._windows[0].start if self._windows else self.have

    def advance(self, start: int, stop: int, until: float = math.inf) -> None:
        """Read up to sample `stop`, or until that time. Samples before `start` are not needed."""
        while self.have < stop and not self.ended and not self.failure:
            try:
                self._next_window(start, stop)
            except Failed as failed:
                self.failure = failed.failure
            self._evict(start)
            if time.monotonic() > until:
                return

    def prefetch(self, start: int) -> None:
        self._skip_to(start)
        self._chain.source.prefetch()

    def _skip_to(self, start: int) -> None:
        chain = self._chain
        if chain.direct and self.have < start and (passed := chain.source.skip(start - self.have)):
            self._windows.clear()
            self.have, self._nbytes = self.have + passed, 0

    def _next_window(self, start: int, stop: int) -> None:
        chain = self._chain
        self._skip_to(start)
        mark = chain.mark() if self._lanes.marked else None
        samples = chain.next(stop - self.have if start <= self.have else 0)
        self.ended = samples is None
        if samples is not None and (count := fields.count(samples)):
            origin = self.have, mark, chain.source.reached
            window = Window(self.have, self.have + count, samples, memory.weigh(samples), origin)
            self._windows.append(window)
            self.have, self._nbytes = window.stop, self._nbytes + window.nbytes

    def _evict(self, start: int) -> None:
        """Drop the oldest windows before sample `start`, as far as the limits above demand."""
        size, live = self._size, self._lanes.live
        nbytes = self._nbytes * max(1, self._lanes.count // FULL_HISTORIES)
        # One batch stays behind `start`, for a retry or a batch of repeats.
        while self._windows and (oldest := self._windows[0]).stop + size <= start:
            if oldest.taken < oldest.stop - oldest.start:
                if nbytes <= (LIVE_HISTORY_BYTES if live else HISTORY_BYTES):
                    return
            elif not live and nbytes <= USED_BYTES and start - oldest.stop < USED * size:
                return
            self._nbytes -= self._windows.popleft().nbytes
            nbytes = self._nbytes * max(1, self._lanes.count // FULL_HISTORIES)

    def _trim(self, start: int) -> None:
        """Keep only the end of a large window that is nearly used up. It may be a lane's last."""
        if not self._windows or (window := self._windows[0]).nbytes <= LARGE_BYTES:
            return
        kept = (count := window.stop - window.start) // 8 + self._size
        if 2 * kept < count and start >= window.stop - kept // 2 and window.taken >= count - kept:
            window.samples = joining.join([window.samples], np.arange(count - kept, count))
            window.start, window.taken = window.stop - kept, window.taken - (count - kept)
            self._nbytes -= window.nbytes - (nbytes := window.nbytes * kept // count)
            window.nbytes = nbytes

    def read(self, start: int, stop: int) -> list[Samples]:
        self.advance(start, stop)
        if self.failure and self.have < stop:
            raise Failed(self.failure)
        self._evict(start)
        self._trim(start)
        parts = []
        for window in reversed(self._windows):
            if window.stop <= start:
                break
            if window.start < stop:
                parts.append(window.part(start, stop))
        return parts[::-1]

    def marks(self, samples: range) -> Iterator[tuple[int, Mark]]:
        """The latest mark before each of these samples, with the first of them that it serves.

        If windows start at 0, 100 and 200, the samples 90, 130 and 170 give (1, the mark at 100)
        and (0, the mark at 0).
        """
        starts, stop = [], samples[-1] + 1
        if not (self.failure or self.ended):
            starts.append((self.have, self._chain.mark(), self._chain.source.reached))
        for window in reversed(self._windows):
            if starts and starts[-1][0] <= samples.start:
                break
            starts.append(window.mark)
        for have, state, reached in starts:
            if served := [at for at, sample in enumerate(samples) if have <= sample < stop]:
                yield served[0], Mark(*self.key, have, msgspec.msgpack.encode(state), reached, stop)
            stop = min(stop, have)


class Readers:
    """A worker's open readers. `chains` makes the lanes of each of the pipeline's layouts."""

    def __init__(self, spec: Spec, chains: Sequence[Chains]) -> None:
        self._spec, self._chains = spec, chains
        self._open: OrderedDict[Reader, None] = OrderedDict()
        self._started: set[LaneKey] = set()  # of a live source
        self._marks: dict[LaneKey, Mark] = {}  # those that came with the task
        self._jobs = 1
        self.seconds = 0.0  # spent in lanes, in this task

    def begin(self, marks: Iterable[Mark], jobs: int) -> None:
        """A task begins. Each of so many `jobs` may be at a place of its own."""
        self._marks, self._jobs, self.seconds = {mark.key: mark for mark in marks}, jobs, 0

    def read(self, piece: Piece) -> list[Samples]:
        """The piece's samples, in parts that belong to the reader. Fewer if the lane ends first."""
        began, reader = time.monotonic(), self._take(piece, piece.start)
        try:
            parts = reader.read(piece.start, piece.stop)
        except Failed:
            self._put_back(reader, began)
            raise
        self._put_back(reader, began)
        return parts

    def prefetch(self, scans: Iterable[Scan], jobs: int) -> None:
        """Open the lanes that are not open. What goes wrong is left for `read` to find."""
        opened = []
        for scan in scans:
            self.begin(scan.marks, jobs)
            if not any(reader.key == scan.piece.key for reader in self._open):
                with suppress(Exception):  # as for a scan, the mark may lie beyond the piece
                    opened.append((self._take(scan.piece, math.inf), scan.piece.start))
        # Only now, so that lanes that share shards start from the one that is furthest behind.
        for reader, start in opened:
            with suppress(Exception):
                reader.prefetch(start)
                self._open[reader] = None

    def marks(self, piece: Piece, count: int, stride: int) -> Iterable[tuple[int, Mark]]:
        """Where to go on from after each of `count` pieces that were just read, `stride` apart.

        A batch of repeats needs an epoch's last sample again, so a finite lane's mark keeps that.
        """
        first = piece.stop - (not self._spec.layouts[piece.layout].endless)
        readers = (r for r in reversed(self._open) if r.key == piece.key)
        samples = range(first, first + (count - 1) * stride + 1, stride or 1)
        return reader.marks(samples) if (reader := next(readers, None)) else ()

    def reread(self, piece: Piece) -> list[Samples]:
        """A piece that its own reader could not send here."""
        if self._spec.live and piece.key not in self._started:
            name = self._spec.name
            message = (
                f"the last samples of the live source {name} cannot be sent between workers or "
                "read again. Return arrays, numbers and strings, or add .interleave(lanes=1)"
            )
            raise Failed(Failure(message, stage=f"{name}.next"))
        return self.read(piece)

    def near(self, piece: Piece, distance: int) -> Iterator[Piece]:
        """Single samples to try in turn: after the piece, before it, and in another lane."""
        places = [(piece.lane, piece.stop + distance)]
        lanes = self._spec.layouts[piece.layout].count
        others = 0 if self._spec.live else lanes - 1  # theirs cannot be read again
        if (beyond := distance - piece.start) >= 0 and others:
            at, lane = divmod(beyond, others)
            places.append(((piece.lane + 1 + lane) % lanes, at))
        places.append((piece.lane, max(0, piece.start - 1 - distance)))
        return (Piece(piece.epoch, lane, at, at + 1, piece.layout) for lane, at in places)

    def scan(self, piece: Piece, until: float) -> Scanned:
        began, reader = time.monotonic(), self._take(piece, math.inf)
        reader.advance(piece.start, piece.stop, until)
        self._put_back(reader, began)
        last, marked = min(piece.stop, reader.have), self._spec.layouts[piece.layout].marked
        mark = dict(reader.marks(range(last - 1, last))).get(0) if marked else None
        return Scanned(reader.have, reader.ended, failure=reader.failure, mark=mark)

    def _take(self, piece: Piece, first: float) -> Reader:
        """The furthest reader that still has sample `first`, or else a new one.

        Say that a lane has readers holding samples 100 to 200 and 900 to 1,000. Sample 950 comes
        from the second, and sample 300 from the first, which reads on to it. Sample 50 needs a new
        reader, which starts at the task's mark, or without one at the lane's start. So does sample
        50,000, if the task has a mark near it.

        A reader is not among the open ones while in use, so an interrupted one is never used again.
        """
        key, mark = piece.key, self._marks.get(piece.key)
        mark = mark if mark and mark.have <= first else None
        least = max(1, mark.have - FAR * self._spec.batch_size) if mark and mark.have else 0
        usable = [
            reader
            for reader in self._open
            if reader.key == key and reader.first <= first and reader.have >= least
            if not reader.failure or piece.stop <= reader.have  # a failed read is tried afresh
        ]
        if usable:
            reader = max(usable, key=lambda reader: reader.have)
            del self._open[reader]
            return reader
        if self._spec.live:
            if key in self._started:
                message = (
                    f"{self._spec.name} is a live source, and these samples of epoch "
                    f"{piece.epoch} have passed. Start a later epoch with set_epoch"
                )
                raise Failed(Failure(message, service=True))
            self._started.add(key)
        # For each lane there is room for a reader for each job, and one for the next epoch.
        lanes = len({key[1], *(reader.key[1] for reader in self._open)})
        while len(self._open) >= (self._jobs + 1) * lanes + SPARE_READERS:
            self._open.popitem(last=False)
        return Reader(self._spec, key, self._chains[piece.layout].open(*key[:2]), mark)

    def _put_back(self, reader: Reader, began: float) -> None:
        self.seconds += time.monotonic() - began
        self._open[reader] = None
