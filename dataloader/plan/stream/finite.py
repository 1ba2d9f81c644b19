"""The plan for a finite stream: a batch is pieces of lanes, and its affinity is the last one's."""

from collections.abc import Iterable, Sequence
from typing import cast

from msgspec.structs import replace

from dataloader.data.batch import Indices
from dataloader.data.failure import Failed, Failure
from dataloader.plan.interface import Length, Needed, Planned, no_such_batch
from dataloader.plan.orders import Cut, LaneKey, Mark, Need, Order, Piece, Scan, Scanned, cut_of
from dataloader.plan.shares import Share, Span
from dataloader.plan.spec import Spec
from dataloader.plan.stream.base import LanePlan
from dataloader.plan.stream.layout import lane_lengths, nothing_left
from dataloader.plan.stream.sequence import ENDLESS, Extents

MAX_AHEAD = 1 << 40  # samples; it keeps a scan's end within what a message can hold
MAX_LANE = 1 << 56  # samples; a scan that claims more is not believed


class FinitePlan(LanePlan):
    """`sizes` has each layout's shard sizes. Without them, it learns the lanes' lengths by scans.

    Suppose that two lanes of unknown length take turns with batches of 10, and batch 5 is wanted.
    That is samples 20 to 30 of lane 1, but only if both lanes have 30 samples. So the first answer
    is a scan of each. If lane 0 turns out to have 14, it drops out after one turn, and batch 5 is
    samples 40 to 50 of lane 1, which takes another scan. If that lane ends at 32, the epoch has 46
    samples and no batch 5, and the answer is its `Length`.
    """

    def __init__(self, spec: Spec, sizes: Sequence[Indices | None]) -> None:
        super().__init__(spec)
        self._sizes = sizes
        self._lengths: dict[LaneKey, int] = {}  # that marks have told

    def orders(self, share: Share, numbers: range, ahead: int = 0) -> Planned:
        spec, size = self._spec, self._spec.batch_size
        if share.layout >= len(spec.layouts):
            return no_such_batch(share, numbers.start)
        start, length = share.start(numbers.start, size), self._length(share.epoch, share)
        if length == 0 and spec.layouts[0].recounted:
            return Failure(nothing_left(spec.name), stage=spec.name)
        misplaced = start >= ENDLESS // 2 or (start % size > 0 and not spec.repeat)
        if length is not None and numbers.start >= share.end(length, size):
            if spec.size is None and (length or not spec.repeat):
                return Length(share.epoch, length)
            misplaced |= spec.size is not None
        if misplaced:
            return no_such_batch(share, numbers.start)
        ahead = min(ahead * size * share.world_size, MAX_AHEAD)
        try:
            cut = self._cut(share, start, length)
            pieces = self._locate(share, cut, ahead)
        except Failed as failed:
            return failed.failure
        if isinstance(pieces, Needed):
            return pieces
        return self._runs(share, numbers, cut) or self._single(share, numbers, cut, pieces)

    def _cut(self, share: Share, start: int, length: int | None) -> Cut:
        if not self._spec.repeat:
            return cut_of(share, start, self._spec.batch_size, length)
        epoch = share.epoch
        if self._spec.size:
            epoch, start = epoch + start // self._spec.size, start % self._spec.size
        while length and start >= length:  # the step began in an earlier epoch than this batch
            epoch, start = epoch + 1, start - length
            length = self._length(epoch, share)
        return Cut(epoch, start, self._spec.batch_size)

    def _locate(self, share: Share, cut: Cut, ahead: int) -> list[Piece] | Needed:
        """Where one batch's samples are. Raises `Failed`."""
        spec, size = self._spec, self._spec.batch_size
        epoch, start, left = cut.epoch, cut.start, cut.count
        if left == 0:  # it is all repeats, so the epoch's length is known
            start, left = (self._length(epoch, share) or 0) - 1, 1
        if spec.size is not None:
            # Whatever is read beyond size() is wasted, and from a live source, lost.
            turn = size * spec.layouts[share.layout].count
            ahead = min(ahead, max(0, spec.size - start - size) // turn * turn)
        lead = start % size if spec.repeat else 0
        pieces: list[Piece] = []
        while left:
            extents, length = self._extents(epoch, share), self._length(epoch, share)
            self._check_length(extents.length(), start + left)
            stop = min(start + left, ENDLESS if length is None else length)
            located, scans = extents.locate(start, stop, size, lead, ahead)
            if not scans and (later := self._later_ranks(share)):
                last = stop + later * size - 1
                scans = extents.locate(last, last + 1, size, lead, ahead)[1]
            if scans:
                return self._scans(scans)
            pieces += located
            left -= stop - start
            epoch, start, lead = epoch + 1, 0, left
        return pieces

    def _check_length(self, found: int | None, needed: int) -> None:
        spec = self._spec
        if found is not None and found < min(needed, max(spec.size or 0, spec.repeat)):
            promised = f"its size() is {spec.size}" if spec.size else "repeat=True"
            message = f"{spec.name} ended after {found} samples, but {promised}"
            raise Failed(Failure(message, stage=spec.name))

    def _later_ranks(self, share: Share) -> int:
        """How many batches must be seen to follow this one, because its step might be dropped."""
        unsure = share.last_batch == "drop" and self._spec.size is None
        return max(0, share.world_size - 1 - share.rank) if unsure else 0

    def _runs(self, share: Share, numbers: range, cut: Cut) -> list[Order]:
        """A run in each lane, for as long as the lanes are certain to take regular turns."""
        spec, size = self._spec, self._spec.batch_size
        lead = cut.start % size if spec.repeat else 0
        if len(numbers) == 1 or cut.epoch != share.epoch:
            return []
        if not (rotation := self._extents(cut.epoch, share).rotation(cut.start, size, lead)):
            return []
        certain = rotation.batches - self._later_ranks(share)
        if spec.size is not None:
            certain = min(certain, (spec.size - cut.start) // size)
        numbers = numbers[: len(range(0, certain, numbers.step * share.world_size))]
        if len(numbers) < 2:
            return []
        firsts = rotation.firsts

        def locate(later: int) -> tuple[Cut, tuple[Piece, ...]]:
            turns, place = divmod(later, len(firsts))
            piece = firsts[place].moved(turns * size)
            return Cut(cut.epoch, cut.start + later * size, size), (piece,)

        return self._run_in_each_lane(share, numbers, len(firsts), locate)

    def _single(self, share: Share, numbers: range, cut: Cut, pieces: list[Piece]) -> Planned:
        """The worker that reads the last piece makes the batch, and is sent the others."""
        others = [(piece, self._extents(piece.epoch, share).carried) for piece in pieces[:-1]]
        missing: list[Need] = [Scan(piece, True) for piece, known in others if piece not in known]
        if missing:
            return self._scans(missing)
        span, carried = Span(share, numbers.start), tuple(known[p] for p, known in others)
        marks = self._marks_for(pieces)
        return [
            Order(span, pieces[-1].lane, cut, pieces=tuple(pieces), carried=carried, marks=marks)
        ]

    def _extents(self, epoch: int, share: Share) -> Extents:
        self.learnt.use(epoch, share)
        if (extents := self.learnt.setdefault(epoch, {}).get(layout := share.layout)) is None:
            lanes = self._spec.layouts[layout]
            have = (
                lane_lengths(lanes, self._sizes[layout], epoch)
                if lanes.sized
                else [0] * lanes.count
            )
            extents = self.learnt[epoch][layout] = Extents(
                epoch, layout, have, [lanes.sized] * len(have)
            )
            for lane in range(len(have)):
                self._take_length(extents, self._lengths.get((epoch, lane, layout)), lane)
        return cast(Extents, extents)

    def remember(self, marks: Iterable[Mark]) -> None:
        """A lane's end may lie far beyond its last sample, so marks tell it where it is known."""
        super().remember(marks := list(marks))
        for mark in marks:
            if mark.length is not None and mark.length < MAX_LANE:
                self._lengths[mark.key] = mark.length
                extents = self.learnt.get(mark.epoch, {}).get(mark.layout)
                self._take_length(extents, mark.length, mark.lane)

    @staticmethod
    def _take_length(extents: Extents | None, length: int | None, lane: int) -> None:
        if extents and length is not None and lane < len(extents.have) and not extents.ended[lane]:
            extents.have[lane], extents.ended[lane] = length, True

    def marks(self, share: Share, number: int) -> list[Mark]:
        found = {mark.lane: mark for mark in super().marks(share, number)}
        if share.layout < len(self._spec.layouts) and not self._spec.layouts[share.layout].sized:
            extents = self._extents(share.epoch, share)
            for lane in (lane for lane, ended in enumerate(extents.ended) if ended):
                mark = found.get(lane) or Mark(share.epoch, lane, share.layout, 0, b"")
                found[lane] = replace(mark, length=extents.have[lane])
        return list(found.values())

    def keep_marks(self, wanted: Iterable[Span]) -> None:
        super().keep_marks(wanted := list(wanted))
        epochs = {span.share.epoch for span in wanted}
        self._lengths = {key: length for key, length in self._lengths.items() if key[0] in epochs}

    def _offsets(self, share: Share, number: int) -> dict[LaneKey, int]:
        if share.layout >= len(self._spec.layouts):
            return {}
        size, extents = self._spec.batch_size, self._extents(share.epoch, share)
        start = share.position(number, size).samples
        offsets = extents.offsets(start, size, start % size if self._spec.repeat else 0)
        return {(share.epoch, lane, share.layout): at for lane, at in enumerate(offsets)}

    def _scans(self, needs: list[Need]) -> Needed:
        """A scan needs no sample, so it may also start from a mark beyond its piece."""
        for at, scan in enumerate(needs) if self.known.lanes else ():
            assert isinstance(scan, Scan)
            later = () if scan.carry else tuple(self.known.lanes.get(scan.piece.key, ())[:1])
            needs[at] = Scan(scan.piece, scan.carry, self._marks_for([scan.piece]) or later)
        return Needed(needs)

    def _length(self, epoch: int, share: Share) -> int | None:
        return self._extents(epoch, share).length() if self._spec.size is None else self._spec.size

    def learn(self, need: Need, answer: Scanned) -> None:
        assert isinstance(need, Scan)
        extents = self.learnt.get(need.piece.epoch, {}).get(need.piece.layout)
        if extents and 0 <= answer.have < MAX_LANE:
            self.remember([answer.mark] if answer.mark else [])
            lane = need.piece.lane
            if not extents.ended[lane]:
                extents.have[lane] = max(extents.have[lane], answer.have)
                extents.ended[lane] = answer.ended
            if answer.failure:
                extents.failures[lane] = answer.failure
            if need.carry:
                extents.carried[need.piece] = answer.carried

    def retry(self, share: Share) -> None:
        for epoch in self.learnt.used_by(share):
            for extents in self.learnt[epoch].values():
                extents.failures.clear()
