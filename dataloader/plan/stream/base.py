"""What the plans for finite and endless streams share: lanes as affinities, and their marks."""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from dataloader.plan.interface import Affinities, Needed, Plan
from dataloader.plan.orders import Cut, LaneKey, Mark, Order, Piece, Scan
from dataloader.plan.shares import Share, Span
from dataloader.plan.spec import Spec
from dataloader.plan.stream.marks import Marks

# Rounds of the lanes to ask for, where stages run in them. A lane works a window at a time, so with
# too few, the workers whose lanes are between windows have nothing to do.
# A finite stream needs more, since a batch waits for a scan and then for its own task.
DEPTH, FINITE_DEPTH = 8, 16


class LanePlan(Plan):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self._spec, lanes, self.known = spec, spec.layouts[0], Marks()
        skips = lanes.skips and not lanes.remote
        self.affinities = Affinities(
            max(each.count for each in spec.layouts),
            exclusive=lanes.live,
            cheap_to_share=skips and lanes.sized and not lanes.readings[0].shuffled,
            cheap_to_move=skips and not lanes.live,
            downloads=lanes.remote,
            depth=lanes.recounted * (DEPTH if lanes.endless else FINITE_DEPTH),
        )

    @abstractmethod
    def _offsets(self, share: Share, number: int) -> dict[LaneKey, int]:
        """How many samples each lane has given before that step, as far as can be told."""

    def _run_in_each_lane(
        self,
        share: Share,
        numbers: range,
        lanes: int,
        locate: Callable[[int], tuple[Cut, tuple[Piece, ...]]],
    ) -> list[Order]:
        """Orders for a rank's batches, while so many `lanes` give a batch each in turn.

        `locate(n)` describes the batch that comes n after the first, counting those of all ranks.
        With 4 lanes and 2 ranks, rank 0's batches 0 to 5 make two runs:

            batch of the job    0  1  2  3  4  5  6  7  8  9  10
            lane                0  1  2  3  0  1  2  3  0  1  2
            rank 0's number     0     1     2     3     4     5     0, 2, 4 and 1, 3, 5
        """
        size, apart = self._spec.batch_size, numbers.step * share.world_size  # apart, in batches
        period = lanes // math.gcd(lanes, apart)  # after so many, the rank is back in a lane
        orders = []
        for at in range(min(period, len(numbers))):
            cut, pieces = locate(at * apart)
            order = Order(
                Span.of(share, numbers[at::period]),
                pieces[-1].lane,
                cut,
                stride=period * apart * size,
                pieces=pieces,
                lane_stride=period * apart // lanes * size,
                marks=self._marks_for(pieces),
            )
            orders.append(order)
        return orders

    def openings(self, share: Share, number: int) -> list[Scan]:
        if not self.affinities.downloads:
            return []
        lanes = self.affinities.in_use
        answer = self.orders(share, range(number, number + lanes), ahead=lanes)
        scans = [Scan(o.pieces[-1], marks=o.marks) for o in answer] if type(answer) is list else []
        if isinstance(answer, Needed):
            scans = [need for need in answer.needs if isinstance(need, Scan)]
        groups = self._spec.layouts[0].readings[0].groups or lanes
        return sorted(scans, key=lambda scan: scan.affinity % groups)

    def remember(self, marks: Iterable[Mark]) -> None:
        for mark in marks:
            if (
                mark.layout < len(layouts := self._spec.layouts)
                and mark.lane < layouts[mark.layout].count
            ):
                self.known.add(mark)

    def marks(self, share: Share, number: int) -> list[Mark]:
        # A batch of repeats needs an epoch's last sample again.
        kept = not self._spec.layouts[0].endless
        offsets = self._offsets(share, number) if self.known.lanes else {}
        found = (self.known.before(key, max(0, at - kept)) for key, at in offsets.items())
        return [mark for mark in found if mark]

    def keep_marks(self, wanted: Iterable[Span]) -> None:
        if not self.known.lanes:
            return
        stretches = defaultdict(list)
        for span in wanted:
            stops = self._offsets(span.share, span.numbers[-1] + 1)
            for key, start in self._offsets(span.share, span.first).items():
                stretches[key].append((start, stops[key]))
        self.known.keep(stretches)

    def _marks_for(self, pieces: Sequence[Piece]) -> tuple[Mark, ...]:
        """For each lane among them, the mark for its first piece."""
        found = {p.key: self.known.before(p.key, p.start) for p in reversed(pieces)}
        return tuple(filter(None, found.values()))
