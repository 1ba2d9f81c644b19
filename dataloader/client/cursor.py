"""Where a loader stands. It is the one thing in a client that is not a cache.

A move makes a new cursor, which replaces the old in one assignment. So whenever an interrupt comes,
the loader stands either before a batch or after it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from dataloader.client.queue import Answer, Wanted
from dataloader.plan.orders import Mark
from dataloader.plan.shares import Position, Share, Steps
from dataloader.plan.stream.marks import latest
from dataloader.transport.parcels import Parcel

# A batch's number, and what has come for it. With None, the share has ended before that number.
Found = tuple[int, Answer | None]
Due = tuple[int, Parcel | None]  # the same, once a failure has been ruled out


@dataclass(slots=True)
class Cursor:
    share: Share
    number: int  # no batch from here on has been taken
    missing: tuple[int, ...] = ()  # earlier ones that were passed over, with `ordered=False`
    taken: int = 0  # batches given since the position was last set
    skipped: int = 0  # samples, in this epoch
    # By lane, the latest before it. They are a cache, but must move with it to be of use.
    marks: Mapping[int, Mark] = field(default_factory=dict, compare=False)
    # The next batch, once it has come. It stays here until it is given, whatever happens.
    due: Due | None = field(default=None, compare=False)

    def position(self, steps: Steps) -> Position:
        first = self.missing[0] if self.missing else self.number
        return steps.wrap(self.share.position(first, steps.batch_size))

    def after(self, number: int, skipped: int = 0, marks: Sequence[Mark] = ()) -> "Cursor":
        """The cursor once that batch has been given."""
        missing, ahead = self.missing, number + 1
        if number < self.number:
            missing, ahead = tuple(each for each in missing if each != number), self.number
        elif number > self.number:
            missing += tuple(range(self.number, number))
        known = latest(self.marks, marks) if marks else self.marks
        return Cursor(self.share, ahead, missing, self.taken + 1, self.skipped + skipped, known)

    def following(self, steps: Steps) -> "Cursor":
        """The cursor beyond its share's end. With `repeat`, that is the same position."""
        taken = self.taken if steps.repeat else 0
        return Cursor(*steps.after(self.share, self.number), taken=taken, marks=self.marks)

    def find(
        self, steps: Steps, get: Callable[[Share, int], Answer | None], count: int
    ) -> Found | None:
        """What is due, among the next `count` batches of the share; None if it has not come."""
        numbers = _upcoming(steps, self.share, self.missing, self.number, count)
        for number in numbers:
            if answer := get(self.share, number):
                return number, answer
        return None if numbers else (self.number, None)

    def wanted(self, steps: Steps, count: int, reads_on: bool = True) -> Wanted:
        """The next `count` batches. If it `reads_on`, they run on into later epochs."""
        wanted, share, missing, number = {}, self.share, self.missing, self.number
        for _ in range(count + 1):  # an epoch may have no batch for this rank
            if numbers := _upcoming(steps, share, missing, number, count):
                wanted[share], count = numbers, count - len(numbers)
            if not count or not reads_on:
                break
            (share, number), missing = steps.after(share, max(number, steps.end(share) or 0)), ()
        return wanted


def _upcoming(
    steps: Steps, share: Share, missing: tuple[int, ...], number: int, count: int
) -> Sequence[int]:
    stop, end = number + count - len(missing), steps.end(share)
    numbers = range(number, stop if end is None else min(stop, end))
    return [*missing[:count], *numbers] if missing else numbers
