"""A lane of a dataset that is read by index: its turns in the order that a sampler would give."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataloader.data import fields
from dataloader.data.batch import Indices
from dataloader.data.context import digest, set_row_epochs
from dataloader.data.failure import Failed, Failure
from dataloader.data.fields import Samples
from dataloader.data.stages import Stage, StageFailure
from dataloader.plan.shuffle import permute_at
from dataloader.plan.stream.layout import Reading, lane_name, samples_in_lane
from dataloader.plan.stream.windows import Source

MIN_PASS = 32  # samples in a lane; shorter passes share a window
KEPT_UP_TO = 1 << 16  # samples; such a pass is shuffled once for all of a worker's lanes


class IndexSource(Source):
    """Its windows are indices, for a `ReadByIndex` stage to read; or with `read`, their samples.

    With 3 lanes and blocks of 2, lane 1 has positions 2, 3, 8, 9, 14, 15 and so on of the order.

    When it is cycled, the passes are one sequence. If the lanes are `turning`, they change places
    with each pass. Otherwise an unshuffled lane could meet the same samples for ever, and its
    filter might keep none of them.
    """

    def __init__(
        self,
        reading: Reading,
        epoch: int,
        lane: int,
        lanes: int,
        cycled: bool,
        turning: bool,
        read: Callable[[Indices], Samples] | None,
    ) -> None:
        self._reading, self._epoch, self._lane, self._lanes = reading, epoch, lane, lanes
        self._size, self._turning, self._read = reading.size or 0, turning, read
        self._cycled = cycled
        self._length = (
            1 << 62
            if cycled and self._size
            else samples_in_lane(self._size, lane, lanes, reading.block)
        )
        self._at = 0

    def next(self) -> Samples | None:
        if self._cycled and not self._size:
            self.passes += 1
            return []
        start, self._at = self._at, min(self._length, self._at + self._reading.window)
        if start == self._at:
            return None
        block, stride = self._reading.block, self._reading.block * self._lanes
        rounds, within = np.divmod(np.arange(start, self._at), block)
        places: Any = self._lane
        if self._turning:
            passes, which = np.unique(rounds * stride // self._size, return_inverse=True)
            places = (
                self._lane + np.take([_turn(p, self._lanes) for p in passes.tolist()], which)
            ) % self._lanes
        epochs, indices = np.divmod(rounds * stride + places * block + within, self._size)
        if self._turning and self._size >= stride * MIN_PASS:  # a window ends with its pass
            count = int(epochs.searchsorted(epochs[0], "right"))
            epochs, indices, self._at = epochs[:count], indices[:count], start + count
        self.seen += len(indices)
        self.passes = self.seen * self._lanes // self._size
        epochs += self._epoch
        self.current = epochs.item(0)
        self.reached = (epochs.item(-1) + 1) * self._size
        if self._reading.shuffled:
            for part in np.split(np.arange(len(epochs)), np.flatnonzero(np.diff(epochs)) + 1):
                key = b"samples", self._reading.seed, epochs.item(part[0])
                indices[part] = permute_at(key, self._size, indices[part], KEPT_UP_TO)
        if not self._read:
            return {"index": indices, "epoch": epochs}
        try:
            return self._read(indices)
        except Exception as error:
            raise Failed(
                Failure.of(error, f"{self._reading.name}.next", lane_name(self._lane))
            ) from error

    def skip(self, count: int) -> int:
        count = min(count, self._length - self._at) // self._reading.window * self._reading.window
        self._at += count
        return count

    def mark(self) -> Any:
        return self._at

    def restore(self, mark: Any) -> None:
        self._at = mark


def _turn(passes: int, lanes: int) -> int:
    return passes and int.from_bytes(digest(b"turn", passes)) % lanes


@dataclass(frozen=True)
class ReadByIndex(Stage):
    """Reads a random dataset. As a stage, it lets a sample that fails be found and skipped."""

    label: str = ""

    @property
    def name(self) -> str:
        return self.label

    @property
    def per_sample(self) -> bool:
        return False

    @property
    def stacks(self) -> bool:
        return False

    @property
    def keeps_rows(self) -> bool:
        return True

    def __call__(self, samples: Any) -> Samples:
        try:
            set_row_epochs(samples["epoch"])
            # A copy, since the dataset may lend its own samples and a stage may edit them.
            return fields.detach(self.function(samples["index"]))
        except Exception as error:
            raise StageFailure(self.name, separable=True) from error
