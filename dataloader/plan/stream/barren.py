"""Giving up on a lane that may never end, and has kept nothing so far."""

from dataclasses import dataclass

from dataloader.data.failure import Failed, Failure
from dataloader.plan.stream.layout import nothing_left
from dataloader.plan.stream.windows import Source

PASSES = 16  # for each lane that there is; by then a lane has all but certainly met every sample
SAMPLES = 5_000_000  # read from the source, with those that are for other lanes
INPUTS = 200_000  # of a cycled lane's own
FEW = 2000  # a stage after `pack` or a mix must have had so many, since each takes much reading


@dataclass(frozen=True)
class Patience:
    source: Source
    label: str
    lanes: int
    cycled: bool
    first: bool  # the inputs are the source's own samples

    def check(self, inputs: int, last_drop: str = "") -> None:
        """Called while nothing has come of so many `inputs`. Raises `Failed` if nothing will."""
        source = self.source
        long = source.seen >= SAMPLES or source.passes > PASSES * self.lanes
        if (long and (self.first or inputs >= FEW)) or (self.cycled and inputs >= INPUTS):
            message = nothing_left(self.label, source.seen)
            if not self.cycled:
                message += ". A stream that has a size() is read to its end"
            if last_drop:
                message += f". The last that was skipped: {last_drop}"
            raise Failed(Failure(message, stage=self.label))
