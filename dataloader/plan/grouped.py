"""The plan for a sampler that makes its own batches. Positions count those, and not samples."""

import numpy as np

from dataloader.data.failure import Failure
from dataloader.plan.indexed import SampledPlan
from dataloader.plan.interface import Length, Needed, Planned, no_such_batch
from dataloader.plan.orders import MAX_INDICES, Cut, Order, cut_of
from dataloader.plan.shares import Share, Span
from dataloader.plan.spec import Spec


class GroupedPlan(SampledPlan):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self._spec = spec

    def orders(self, share: Share, numbers: range, ahead: int = 0) -> Planned:
        if isinstance(batches := self._sampled(share.epoch, share), Failure | Needed):
            return batches
        if not len(batches) and self._spec.repeat:
            return Failure(f"repeat=True needs a batch in each epoch, and {share.epoch} has none")
        if numbers.start >= (end := share.end(len(batches), 1)):
            known = self._spec.size is not None
            return (
                no_such_batch(share, numbers.start) if known else Length(share.epoch, len(batches))
            )
        epoch, start, stride = (
            share.epoch,
            share.start(numbers.start, 1),
            numbers.step * share.world_size,
        )
        # A run has only batches that lie inside the epoch. Any other goes alone.
        numbers = range(numbers.start, min(numbers.stop, end), numbers.step)
        numbers = numbers[: max(1, len(range(start, len(batches), stride)))]
        while self._spec.repeat and start >= len(batches):  # its step began in an earlier epoch
            epoch, start = epoch + 1, start - len(batches)
            if isinstance(batches := self._sampled(epoch, share), Failure | Needed):
                return batches
        cut = Cut(epoch, start, 1) if self._spec.repeat else cut_of(share, start, 1, len(batches))
        run = [batches[min(start + at * stride, len(batches) - 1)] for at in range(len(numbers))]
        width = max(map(len, run))
        run = run[: MAX_INDICES // width]
        indices = np.full((len(run), width), -1, np.int64)
        for row, batch in zip(indices, run, strict=True):
            row[: len(batch)] = batch
        return [Order(Span.of(share, numbers[: len(run)]), None, cut, stride, indices.tobytes())]
