"""How a stream's lanes make one sequence.

An epoch's shards are dealt to the lanes. The sequence is then:

1. the lead: with `repeat`, the samples that complete the previous epoch's last batch;
2. a full batch from each lane in turn, for as long as any lane has one;
3. what is left of each lane, joined.

With batches of 2, no lead, and the lanes aaaaa, bbb and cc, that is: aa bb cc aa ab.

Where shard sizes are unknown, a cut's place is certain only once the lanes have been scanned
far enough, so the plan asks for scans first.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from dataloader.data.failure import Failed, Failure
from dataloader.plan.orders import Need, Piece, Scan

ENDLESS = 1 << 62


class Rotation(NamedTuple):
    """A stretch of the sequence in which the same lanes take turns."""

    firsts: list[Piece]  # the next batch of each lane, in the order of their turns
    batches: int  # how many are certain to follow that pattern


@dataclass
class Extents:
    """What is known of one epoch's lanes."""

    epoch: int
    layout: int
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

        The range lies within one batch of `size`. Lanes that have not ended are taken as endless.
        Scans go `ahead` samples further than they must, in all lanes together, so that the next
        batches need none.
        """
        lengths, heads, full = self._shape(size, lead)
        if start < lead:
            pieces = self._joined([(0, head) for head in heads], start, stop)
            return pieces, self._scans(_fill(stop, lengths), lead, 0)
        batch, skipped = divmod(start - lead, size)
        if batch >= sum(full):
            rests = [(h + f * size, n) for h, f, n in zip(heads, full, lengths, strict=True)]
            done = lead + sum(full) * size
            return self._joined(rests, start - done, stop - done), []
        turn, lane = _take_turns(full, batch)
        first = heads[lane] + turn * size + skipped
        # The lanes before this one have had this turn; those after it, only the turn before.
        needed = [head + (turn + (other <= lane)) * size for other, head in enumerate(heads)]
        piece = Piece(self.epoch, lane, first, first + stop - start, self.layout)
        return [piece], self._scans(needed, size, ahead // len(heads))

    def rotation(self, start: int, size: int, lead: int) -> Rotation | None:
        """The stretch that begins with the batch at `start`, if that is one lane's turn."""
        _, heads, full = self._shape(size, lead)
        if not 0 <= (batch := (start - lead) // size) < sum(full):
            return None
        turn, first = _take_turns(full, batch)
        lanes = [lane for lane, batches in enumerate(full) if batches > turn]
        passed = lanes.index(first)  # these have had this turn already
        until = min((self.have[lane] - heads[lane]) // size for lane in lanes)
        firsts = []
        for lane in lanes[passed:] + lanes[:passed]:
            at = heads[lane] + (turn + (lane < first)) * size
            firsts.append(Piece(self.epoch, lane, at, at + size, self.layout))
        return Rotation(firsts, (until - turn) * len(lanes) - passed)

    def offsets(self, start: int, size: int, lead: int) -> list[int]:
        """How many samples each lane has given before `start`, not counting what is left over."""
        _, heads, full = self._shape(size, lead)
        if (batch := max(0, start - lead) // size) >= sum(full):
            return [head + batches * size for head, batches in zip(heads, full, strict=True)]
        turn, first = _take_turns(full, batch)
        turns = (min(batches, turn + (lane < first)) for lane, batches in enumerate(full))
        return [head * (start >= lead) + n * size for head, n in zip(heads, turns, strict=True)]

    def _shape(self, size: int, lead: int) -> tuple[list[int], list[int], list[int]]:
        """For each lane: its length, its samples in the lead, and its full batches after those."""
        lengths = [n if ended else ENDLESS for n, ended in zip(self.have, self.ended, strict=True)]
        heads = _fill(lead, lengths)
        return lengths, heads, [(n - head) // size for n, head in zip(lengths, heads, strict=True)]

    def _joined(self, ranges: list[tuple[int, int]], start: int, stop: int) -> list[Piece]:
        pieces = []
        for lane, (first, last) in enumerate(ranges):
            low, high = first + max(start, 0), min(first + stop, last)
            if low < high:
                pieces.append(Piece(self.epoch, lane, low, high, self.layout))
            start, stop = start - (last - first), stop - (last - first)
        return pieces

    def _scans(self, needed: list[int], behind: int, ahead: int) -> list[Need]:
        short = [lane for lane, n in enumerate(needed) if self.have[lane] < n]
        if all(self.ended[lane] for lane in short):
            return []
        for lane in short:
            if lane in self.failures:
                raise Failed(self.failures[lane])
        # Once one lane must be scanned, the others may as well be, in parallel. Those that are
        # furthest behind come first.
        return [
            Scan(Piece(self.epoch, lane, max(0, n - behind), n + ahead, self.layout))
            for lane, n in sorted(enumerate(needed), key=lambda each: self.have[each[0]] - each[1])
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
