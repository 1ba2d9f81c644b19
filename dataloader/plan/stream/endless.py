"""The plan for an endless stream. The lanes give a batch each in turn, so nothing need be learnt.

With `size`, epoch e is that sequence from sample e x size on. Where `size` is no multiple of the
batch size, a batch may then be the end of one lane's turn and the start of the next one's.
"""

from dataloader.plan.interface import Planned, no_such_batch
from dataloader.plan.orders import Cut, LaneKey, Piece, cut_of
from dataloader.plan.shares import Share
from dataloader.plan.stream.base import LanePlan
from dataloader.plan.stream.layout import samples_in_lane
from dataloader.plan.stream.sequence import ENDLESS


class EndlessPlan(LanePlan):
    def orders(self, share: Share, numbers: range, ahead: int = 0) -> Planned:
        spec, size, lanes = self._spec, self._spec.batch_size, self._spec.layouts[0].count
        start, length = share.start(numbers.start, size), spec.size or ENDLESS // 2
        beyond = numbers.start >= share.end(length, size) or (share.epoch and not spec.size)
        if beyond or share.epoch * length >= ENDLESS // 2:
            return no_such_batch(share, numbers.start)
        # A run has only batches that lie wholly inside the epoch. Any other goes alone.
        apart = numbers.step * share.world_size  # in batches
        numbers = numbers[: max(1, (length - start - size) // (apart * size) + 1)]

        def locate(later: int) -> tuple[Cut, tuple[Piece, ...]]:
            cut = self._cut(share, start + later * size, length)
            return cut, self._pieces(cut, length)

        return self._run_in_each_lane(share, numbers, lanes, locate)

    def _cut(self, share: Share, start: int, length: int) -> Cut:
        if not self._spec.repeat:
            return cut_of(share, start, self._spec.batch_size, length)
        return Cut(share.epoch + start // length, start % length, self._spec.batch_size)

    def _pieces(self, cut: Cut, length: int) -> tuple[Piece, ...]:
        size, lanes = self._spec.batch_size, self._spec.layouts[0].count
        start = cut.epoch * length + (cut.start if cut.count else length - 1)
        stop, pieces = start + (cut.count or 1), []
        while start < stop:
            batch, within = divmod(start, size)
            (turn, lane), count = divmod(batch, lanes), min(stop - start, size - within)
            pieces.append(Piece(0, lane, turn * size + within, turn * size + within + count))
            start += count
        return tuple(pieces)

    def _offsets(self, share: Share, number: int) -> dict[LaneKey, int]:
        spec, size, lanes = self._spec, self._spec.batch_size, self._spec.layouts[0].count
        epoch, samples = share.position(number, size)
        if spec.size and not spec.repeat:
            samples = min(samples, spec.size)
        before = epoch * (spec.size or 0) + samples
        return {(0, lane, 0): samples_in_lane(before, lane, lanes, size) for lane in range(lanes)}
