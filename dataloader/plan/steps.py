"""Cutting an epoch into one rank's batches. Ranks, resuming and `last_batch` are all here."""

from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

import msgspec

LastBatch = Literal["keep", "pad", "drop"]
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 60)]


class Position(NamedTuple):
    """How far a job has come: samples consumed in an epoch, by all ranks in lockstep."""

    epoch: int = 0
    samples: int = 0


class Cut(msgspec.Struct, frozen=True, array_like=True, cache_hash=True, gc=False):
    """The name of a batch: `count` samples from `start` in an epoch's sequence, then `pad` repeats.

    Its bytes depend on the pipeline and on this alone. With `repeat`, it may run on into the next
    epoch. With a `count` of 0, it is all repeats, of the epoch's last samples.
    """

    epoch: Count
    start: Count
    count: Count
    pad: Count = 0
    reach: Count = 0  # it exists only if the epoch has this many samples, which is not known yet


class Step(NamedTuple):
    """One move of a rank through its epochs. A `cut` of None is the end of an epoch."""

    before: Position
    cut: Cut | None
    after: Position


@dataclass
class Cutter:
    """Gives the step at any position. Until an epoch's length is known, it is taken as endless."""

    size: int | None
    batch_size: int
    rank: int = 0
    world_size: int = 1
    last_batch: LastBatch = "keep"
    repeat: bool = False
    lengths: dict[int, int] = field(default_factory=dict)  # learnt by reading, where size is None

    @property
    def stride(self) -> int:
        return self.batch_size * self.world_size

    def length(self, epoch: int) -> int | None:
        return self.lengths.get(epoch, self.size)

    def steps(self) -> int | None:
        """This rank's batches in a full epoch."""
        if self.size is None or self.repeat:
            return None
        if self.last_batch == "drop":
            return self.size // self.stride
        first = self.rank * self.batch_size if self.last_batch == "keep" else 0
        return len(range(first, self.size, self.stride))

    def ends_at(self, position: Position) -> bool:
        """Whether no rank has a batch left in this epoch."""
        length = self.length(position.epoch)
        needed = self.stride if self.last_batch == "drop" else 1
        return not self.repeat and length is not None and position.samples + needed > length

    def step(self, position: Position) -> Step:
        epoch, done = position
        start, size = done + self.rank * self.batch_size, self.batch_size
        after = Position(epoch, done + self.stride)
        if self.repeat:
            return Step(position, Cut(*self._wrap(epoch, start), size), self._wrap(*after))
        length = self.length(epoch)
        count = size if length is None else max(0, min(size, length - start))
        if self.ends_at(position) or (count == 0 and self.last_batch == "keep"):
            return Step(position, None, Position(epoch + 1))
        pad = size - count if self.last_batch == "pad" else 0
        reach = after.samples if self.last_batch == "drop" and self.size is None else 0
        return Step(position, Cut(epoch, start, count, pad, reach), after)

    def label(self, step: Step) -> tuple[int, int]:
        """The epoch and number of a step. All ranks agree on them, so they can steer a job."""
        epoch, samples = self._wrap(*step.before) if self.repeat else step.before
        return epoch, samples // self.stride

    def _wrap(self, epoch: int, samples: int) -> Position:
        if self.size:
            return Position(epoch + samples // self.size, samples % self.size)
        while (length := self.length(epoch)) and samples >= length:
            epoch, samples = epoch + 1, samples - length
        return Position(epoch, samples)
