"""How batches are named. Ranks, resuming and `last_batch` are all here.

An epoch is one sequence of samples. Each step of a job uses `batch_size * world_size` of them, and
a rank's batch number n is its part of step n. With batches of 2 and two ranks:

    samples    0 1   2 3   4 5   6 7   8
    rank 0     n=0         n=1         n=2
    rank 1           n=0         n=1         n=2 is all repeats, if `last_batch` is "pad"
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

import msgspec

MAX_SPAN = 1 << 14
LastBatch = Literal["keep", "pad", "drop"]
Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(ge=1)]


class Position(NamedTuple):
    """How far a job has come: samples consumed in an epoch, by all ranks in lockstep."""

    epoch: int = 0
    samples: int = 0


class Share(msgspec.Struct, frozen=True, array_like=True, cache_hash=True, gc=False):
    """One rank's batches in one epoch. A share and a number are the name of a batch."""

    epoch: Count
    rank: Count = 0
    world_size: Positive = 1
    last_batch: LastBatch = "keep"
    offset: Count = 0  # samples before step 0, left by `repeat` or by a resume with other sizes
    layout: Annotated[int, msgspec.Meta(ge=0, le=1)] = 0  # which of a stream's

    def position(self, number: int, batch_size: int) -> Position:
        """Where the job is before that step."""
        return Position(self.epoch, self.offset + number * batch_size * self.world_size)

    def start(self, number: int, batch_size: int) -> int:
        """The place of that batch's first sample in the epoch."""
        return self.position(number, batch_size).samples + self.rank * batch_size

    def end(self, length: int, batch_size: int) -> int:
        """How many batches it has, in an epoch of `length` samples."""
        stride, left = batch_size * self.world_size, length - self.offset
        if self.last_batch == "drop":
            return max(0, left // stride)
        if self.last_batch == "keep":
            left -= self.rank * batch_size
        return max(0, -(-left // stride))


class Span(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A range of a share's batch numbers."""

    share: Share
    first: Count
    count: Annotated[int, msgspec.Meta(ge=1, le=MAX_SPAN)] = 1
    step: Positive = 1

    def __post_init__(self) -> None:
        if self.first + (self.count - 1) * self.step >= 2**64 - 1:
            raise ValueError("batch numbers end at 2**64")

    @classmethod
    def of(cls, share: Share, numbers: range) -> "Span":
        return cls(share, numbers.start, len(numbers), numbers.step)

    @property
    def numbers(self) -> range:
        return range(self.first, self.first + self.count * self.step, self.step)


@dataclass
class Steps:
    """One rank's way through the epochs. An epoch is taken as endless until its length is known."""

    size: int | None
    batch_size: int
    rank: int = 0
    world_size: int = 1
    last_batch: LastBatch = "keep"
    repeat: bool = False
    lengths: dict[int, int] = field(default_factory=dict)  # learnt by reading, where size is None

    def length(self, epoch: int) -> int | None:
        return self.lengths.get(epoch, self.size)

    def at(self, position: Position, layout: int = 0) -> tuple[Share, int]:
        """The name of the rank's batch in the step that starts there."""
        epoch, samples = self.wrap(position)
        number, offset = divmod(samples, self.batch_size * self.world_size)
        # With `repeat`, a step that begins in an epoch belongs to it, as with padding.
        last_batch = "pad" if self.repeat else self.last_batch
        return Share(epoch, self.rank, self.world_size, last_batch, offset, layout), number

    def end(self, share: Share) -> int | None:
        length = self.lengths.get(share.epoch, self.size)
        return None if length is None else share.end(length, self.batch_size)

    def after(self, share: Share, number: int) -> tuple[Share, int]:
        """The name of the batch that follows a share's end, which is at `number` or before it."""
        if self.repeat:
            return self.at(share.position(number, self.batch_size), share.layout)
        return self.at(Position(share.epoch + 1), share.layout)

    def ends_at(self, position: Position) -> bool:
        """Whether no rank has a batch left in this epoch."""
        length = self.length(position.epoch)
        needed = self.batch_size * self.world_size if self.last_batch == "drop" else 1
        return not self.repeat and length is not None and position.samples + needed > length

    def wrap(self, position: Position) -> Position:
        """With `repeat`, a position beyond an epoch's end is one in a later epoch."""
        epoch, samples = position
        if self.repeat and self.size:
            return Position(epoch + samples // self.size, samples % self.size)
        while self.repeat and (length := self.length(epoch)) and samples >= length:
            epoch, samples = epoch + 1, samples - length
        return Position(epoch, samples)
