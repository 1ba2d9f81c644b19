"""The marks that a plan has heard of. Without one, a lane is read from its start."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping
from operator import attrgetter

from msgspec.structs import replace

from dataloader.plan.orders import LaneKey, Mark

_HAVE, _PLACE = attrgetter("have"), attrgetter("epoch", "have", "until")
SPARE = 8  # kept beyond a stretch that is wanted, since scans run ahead


class Marks:
    def __init__(self) -> None:
        self.lanes: dict[LaneKey, list[Mark]] = {}  # each in order

    def add(self, mark: Mark) -> None:
        marks = self.lanes.setdefault(mark.key, [])
        at = bisect_left(marks, mark.have, key=_HAVE)
        if at == len(marks) or marks[at].have != mark.have:
            marks.insert(at, mark)
        elif mark.until > marks[at].until:
            marks[at] = mark

    def before(self, key: LaneKey, sample: int) -> Mark | None:
        """The latest from which that sample can be reached."""
        marks = self.lanes.get(key, [])
        at = bisect_right(marks, sample, key=_HAVE)
        return marks[at - 1] if at else None

    def keep(self, wanted: Mapping[LaneKey, Iterable[tuple[int, int]]]) -> None:
        """Drop all that do not serve these stretches of the lanes."""
        lanes, self.lanes = self.lanes, {}
        for key in lanes.keys() & wanted.keys():
            marks, kept = lanes[key], set[int]()
            for start, stop in wanted[key]:
                first, last = (bisect_left(marks, at, key=_HAVE) for at in (start, stop))
                kept.update(range(max(0, first - 1), min(len(marks), last + SPARE)))
            self.lanes[key] = [marks[at] for at in sorted(kept)]


def latest(known: Mapping[int, Mark], marks: Iterable[Mark]) -> dict[int, Mark]:
    """For each lane, the mark that is furthest on, with the lane's length if any has told it."""
    found = dict(known)
    for mark in marks:
        older, newer = sorted((found.get(mark.lane, mark), mark), key=_PLACE)
        inherits = older.length is not None and older.key == newer.key
        found[mark.lane] = replace(newer, length=older.length) if inherits else newer
    return found
