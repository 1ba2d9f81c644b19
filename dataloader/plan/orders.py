"""What a plan tells workers to do, and what comes back. The coordinator only passes these on."""

from collections.abc import Hashable

import msgspec
from msgspec.structs import replace

from dataloader.data.failure import Failure
from dataloader.plan.shares import Count, Share, Span

MAX_INDICES = 8_300_000  # in one order, which must fit in a message
LaneKey = tuple[int, int, int]  # an epoch, a lane and a layout


class Cut(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What a batch holds: `count` samples from `start` in an epoch's sequence, then `pad` repeats.

    Its bytes depend on the pipeline and on this alone. With `repeat`, it may run on into the next
    epoch. With a `count` of 0, it is all repeats, of the epoch's last sample.
    """

    epoch: Count = 0
    start: Count = 0
    count: Count = 0
    pad: Count = 0


def cut_of(share: Share, start: int, batch_size: int, length: int | None) -> Cut:
    """The batch at `start`, where batches stop at the epoch's end."""
    count = batch_size if length is None else max(0, min(batch_size, length - start))
    return Cut(share.epoch, start, count, batch_size - count if share.last_batch == "pad" else 0)


class Piece(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Samples `start` to `stop` of one lane."""

    epoch: int
    lane: int
    start: int
    stop: int
    layout: int = 0

    @property
    def key(self) -> LaneKey:
        return self.epoch, self.lane, self.layout

    def moved(self, by: int) -> "Piece":
        return Piece(self.epoch, self.lane, self.start + by, self.stop + by, self.layout)


class Mark(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Where one of a lane's windows starts. Reading can go on from there."""

    epoch: Count
    lane: Count
    layout: Count
    have: Count  # the samples that the lane had given before it
    state: bytes  # of the lane's iterators; only a worker reads it. Empty at the lane's start
    mixed: Count = 0  # how far into a mix the lane had drawn
    until: Count = 0  # it was the latest mark up to this sample
    length: Count | None = None  # the lane's, if it has been read to its end

    @property
    def key(self) -> LaneKey:
        return self.epoch, self.lane, self.layout


class Order(msgspec.Struct, array_like=True):
    """How to make a run of batches: from sample indices, or from pieces of a stream's lanes.

    `cut` and `pieces` are the first batch's. Each later one is the same but for its place, which
    is `stride` samples further on in the epoch, and `lane_stride` further on in the lane.
    """

    span: Span
    affinity: int | None = None  # orders with the same one are best made by the same worker
    cut: Cut = Cut()
    stride: int = 0
    indices: bytes = b""  # of all the batches, as little-endian int64; -1 fills up a shorter one
    pieces: tuple[Piece, ...] = ()
    lane_stride: int = 0
    carried: tuple[bytes | None, ...] = ()  # the first pieces' samples, read by other workers
    marks: tuple[Mark, ...] = ()  # in case the worker has no reader near a piece

    def cut_at(self, at: int) -> Cut:
        cut = self.cut
        return Cut(cut.epoch, cut.start + at * self.stride, cut.count, cut.pad)

    def pieces_at(self, at: int) -> tuple[Piece, ...]:
        return tuple(piece.moved(at * self.lane_stride) for piece in self.pieces)

    def part(self, start: int, stop: int) -> "Order":
        """The order for some of its batches."""
        if stop - start == self.span.count:
            return self
        each = len(self.indices) // self.span.count
        return replace(
            self,
            span=Span.of(self.span.share, self.span.numbers[start:stop]),
            cut=self.cut_at(start),
            indices=self.indices[start * each : stop * each],
            pieces=self.pieces_at(start),
        )


class Scan(msgspec.Struct, frozen=True, array_like=True):
    """A need: read a piece to learn whether it exists, and if `carry`, send its samples back."""

    piece: Piece
    carry: bool = False
    marks: tuple[Mark, ...] = ()

    @property
    def affinity(self) -> int:
        return self.piece.lane

    @property
    def topic(self) -> Hashable:
        """Needs with one topic are not found out at the same time."""
        return self.piece if self.carry else self.piece.key


class Scanned(msgspec.Struct, array_like=True):
    """The lane has at least `have` samples; exactly so many if `ended`, or a `failure` follows."""

    have: int
    ended: bool
    carried: bytes | None = None
    failure: Failure | None = None
    mark: Mark | None = None


class Sample(msgspec.Struct, frozen=True):
    """A need: run the user's sampler for an epoch."""

    epoch: int

    @property
    def topic(self) -> Hashable:
        return self


Need = Scan | Sample
