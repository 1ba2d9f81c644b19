"""How a stream's lanes make one sequence.

An epoch's shards are dealt to the lanes. The sequence is then:

1. the lead: with `repeat`, the samples that complete the previous epoch's last batch;
2. a full batch from each lane in turn, for as long as any lane has one;
3. what is left of each lane, joined.

Where shard sizes are unknown, a cut's place is certain only once the lanes have been scanned
far enough, so the planner asks for scans first.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dataloader.data.batch import Indices
from dataloader.data.failure import Failed, Failure
from dataloader.plan.indexed import IndexPlanner, Planner
from dataloader.plan.interface import Length, Need, Order, Piece, Plan, Scan, Scanned
from dataloader.plan.shuffle import permute
from dataloader.plan.spec import Spec
from dataloader.plan.steps import Cut

ENDLESS = 1 << 62


def deal(spec: Spec, epoch: int) -> list[Indices]:
    """Each lane's shards, in the order in which it reads them."""
    assert spec.lanes
    shards, lanes = spec.lanes.shards, spec.lanes.count
    order = (
        permute((b"shards", spec.seed, epoch), shards) if spec.lanes.window else np.arange(shards)
    )
    return [order[lane::lanes] for lane in range(lanes)]


@dataclass
class Extents:
    """What is known of one epoch's lanes."""

    epoch: int
    have: list[int]
    ended: list[bool]
    carried: dict[Piece, bytes | None] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)  # by lane, found while scanning

    def length(self) -> int | None:
        return sum(self.have) if all(self.ended) else None

    def locate(
        self, start: int, stop: int, size: int, lead: int, ahead: int
    ) -> tuple[list[Piece], list[Need]]:
        """The pieces at `start` to `stop` of the sequence, and the scans that would confirm them.

        The range lies within one batch. Lanes that have not ended are taken as endless.
        """
        lengths = [n if ended else ENDLESS for n, ended in zip(self.have, self.ended, strict=True)]
        heads = _fill(lead, lengths)
        if start < lead:
            pieces = self._joined([(0, head) for head in heads], start, stop)
            return pieces, self._scans(_fill(stop, lengths), lead, 0)
        full = [(n - head) // size for n, head in zip(lengths, heads, strict=True)]
        batch, skipped = divmod(start - lead, size)
        if batch >= sum(full):
            rests = [(h + f * size, n) for h, f, n in zip(heads, full, lengths, strict=True)]
            done = lead + sum(full) * size
            return self._joined(rests, start - done, stop - done), []
        turn, lane = _take_turns(full, batch)
        first = heads[lane] + turn * size + skipped
        # The lanes before this one have had this turn; those after it, only the turn before.
        needed = [head + (turn + (other <= lane)) * size for other, head in enumerate(heads)]
        piece = Piece(self.epoch, lane, first, first + stop - start)
        return [piece], self._scans(needed, size, ahead // len(heads))

    def _joined(self, ranges: list[tuple[int, int]], start: int, stop: int) -> list[Piece]:
        pieces = []
        for lane, (first, last) in enumerate(ranges):
            low, high = first + max(start, 0), min(first + stop, last)
            if low < high:
                pieces.append(Piece(self.epoch, lane, low, high))
            start, stop = start - (last - first), stop - (last - first)
        return pieces

    def _scans(self, needed: list[int], behind: int, ahead: int) -> list[Need]:
        short = [lane for lane, n in enumerate(needed) if self.have[lane] < n]
        if all(self.ended[lane] for lane in short):
            return []
        for lane in short:
            if lane in self.failures:
                raise Failed(self.failures[lane])
        # Once one lane must be scanned, the others may as well be, in parallel.
        return [
            Scan(Piece(self.epoch, lane, max(0, n - behind), n + ahead))
            for lane, n in enumerate(needed)
            if not self.ended[lane] and lane not in self.failures and self.have[lane] < n + ahead
        ]


def _fill(amount: int, lengths: list[int]) -> list[int]:
    """How much each lane gives when `amount` is taken from the first ones."""
    taken = []
    for length in lengths:
        taken.append(min(amount, length))
        amount -= taken[-1]
    return taken


def _take_turns(full: list[int], batch: int) -> tuple[int, int]:
    """The turn and lane of a batch, when each lane takes turns until it has given `full[lane]`."""
    turn = 0
    while True:
        lanes = [lane for lane, batches in enumerate(full) if batches > turn]
        until = min(full[lane] for lane in lanes)
        if batch < (until - turn) * len(lanes):
            return turn + batch // len(lanes), lanes[batch % len(lanes)]
        batch, turn = batch - (until - turn) * len(lanes), until


class LanePlanner(Planner):
    """For streams. `sizes` has each shard's samples, if known."""

    def __init__(self, spec: Spec, sizes: Indices | None) -> None:
        self._spec, self._sizes = spec, sizes
        self._epochs: dict[int, Extents] = {}

    def _extents(self, epoch: int) -> Extents:
        if epoch not in self._epochs:
            sizes, dealt = self._sizes, deal(self._spec, epoch)
            have = [0 if sizes is None else int(sizes[shards].sum()) for shards in dealt]
            self._epochs[epoch] = Extents(epoch, have, [sizes is not None] * len(have))
        return self._epochs[epoch]

    def plan(self, cut: Cut, ahead: int = 0) -> Plan:
        try:
            return self._plan(cut, ahead)
        except Failed as failed:
            return failed.failure

    def _plan(self, cut: Cut, ahead: int) -> Plan:
        spec, size = self._spec, self._spec.batch_size
        epoch, start, left = cut.epoch, cut.start, cut.count
        if left == 0:
            # An epoch that has a cut of repeats has been found to end before it.
            if (length := self._length(epoch)) is None:
                return self._extents(epoch).locate(start, start + 1, size, 0, 0)[1] or Failure(
                    f"{cut} is all repeats, but the epoch goes on", service=True
                )
            start, left = max(0, length - 1), 1
        if spec.lanes and spec.size is not None:
            # Whatever is read beyond size() is wasted, and from a live source, lost.
            turn = size * spec.lanes.count
            ahead = min(ahead, max(0, spec.size - start - size) // turn * turn)
        lead = start % size if spec.repeat else 0
        pieces: list[Piece] = []
        while left:
            extents, length = self._extents(epoch), self._length(epoch)
            if (found := extents.length()) is not None and found < max(spec.size or 0, spec.repeat):
                if start + left > found:
                    promised = f"its size() is {spec.size}" if spec.size else "repeat=True"
                    message = f"{spec.name} ended after {found} samples, but {promised}"
                    return Failure(message, stage=spec.name)
            elif length is not None and not pieces:
                least = start + 1 if spec.repeat else max(start + left, cut.reach)
                if length < least:
                    return Length(epoch, length)
            stop = min(start + left, ENDLESS if length is None else length)
            located, scans = extents.locate(start, stop, size, lead, ahead)
            if not scans and cut.reach:
                scans = extents.locate(cut.reach - 1, cut.reach, size, lead, ahead)[1]
            if scans:
                return scans
            pieces += located
            left -= stop - start
            epoch, start, lead = epoch + 1, 0, left
        return self._order(cut, pieces)

    def _length(self, epoch: int) -> int | None:
        return self._extents(epoch).length() if self._spec.size is None else self._spec.size

    def _order(self, cut: Cut, pieces: list[Piece]) -> Plan:
        """The worker that reads the last piece makes the batch, and is sent the others."""
        others = [(piece, self._extents(piece.epoch).carried) for piece in pieces[:-1]]
        missing: list[Need] = [Scan(piece, True) for piece, known in others if piece not in known]
        return missing or Order(cut, b"", tuple(pieces), tuple(known[p] for p, known in others))

    def learn(self, need: Need, answer: Scanned) -> None:
        assert isinstance(need, Scan)
        if extents := self._epochs.get(need.piece.epoch):
            lane = need.piece.lane
            if not extents.ended[lane]:
                extents.have[lane] = max(extents.have[lane], answer.have)
                extents.ended[lane] = answer.ended
            if answer.failure:
                extents.failures[lane] = answer.failure
            if need.carry:
                extents.carried[need.piece] = answer.carried

    def retry(self, epoch: int) -> None:
        if epoch in self._epochs:
            self._epochs[epoch].failures.clear()

    def forget(self, epoch: int) -> bool:
        return self._epochs.pop(epoch, None) is not None


def planner_for(spec: Spec, order: Callable[[], Any]) -> Planner:
    """`order` loads the pipeline's sampler or shard sizes. A user's sampler is left unloaded."""
    if spec.lanes:
        return LanePlanner(spec, order())
    return IndexPlanner(spec, order() if spec.seekable else None)
