"""The bounded queue: the batches that a client wants next, and the answers that have come.

Each wanted batch is a credit with the coordinator. Answers are matched by name, so it does not
matter who sends them, in what order, or how often. There is no I/O.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import filterfalse, groupby

from dataloader.data.failure import Failure
from dataloader.plan.shares import Share, Span
from dataloader.transport.messages import Ask
from dataloader.transport.parcels import Parcel

Answer = Parcel | Failure
Wanted = Mapping[Share, Sequence[int]]  # ascending numbers; a range has a step of 1


class Queue:
    def __init__(self) -> None:
        self.credits: dict[Share, dict[int, Answer | None]] = {}
        # The keys of those, as a range if they have no gaps, which is quicker to compare.
        self._numbers: dict[Share, Sequence[int]] = {}
        self._spent: dict[Share, list[int]] = {}  # the coordinator has not heard of these yet

    def get(self, share: Share, number: int) -> Answer | None:
        """An answer that can be used. This changes nothing, so any thread may call it."""
        credits = self.credits.get(share)
        answer = credits.get(number) if credits else None
        return None if isinstance(answer, Parcel) and number in answer.taken else answer

    def arrived(self, wanted: Wanted) -> list[tuple[Parcel, int]]:
        answers = ((self.get(share, n), n) for share, numbers in wanted.items() for n in numbers)
        return [(answer, number) for answer, number in answers if isinstance(answer, Parcel)]

    def answer(self, share: Share, numbers: Iterable[int], answer: Answer) -> None:
        if credits := self.credits.get(share):
            open_ = [number for number in numbers if credits.get(number, answer) is None]
            credits.update(dict.fromkeys(open_, answer))

    def want(self, wanted: Wanted) -> Ask | None:
        """Keep exactly these credits, and return what the coordinator must be told.

        If it has 508 to 699, and 572 to 763 are wanted, the `Ask` says that 700 to 763 are new and
        that 508 to 571 are spent.
        """
        for share, numbers in list(self._numbers.items()):
            self.spend(share, _without(numbers, kept := wanted.get(share, ())))
            # After a move backwards, batches that the trainer has had are wanted afresh.
            credits = self.credits[share]
            if kept and credits.get(kept[0]) and not self.get(share, kept[0]):
                self.spend(share, [n for n, a in credits.items() if a and not self.get(share, n)])
        new = []
        for share, numbers in wanted.items():
            missing = _without(numbers, self._numbers.get(share, ()))
            self.credits.setdefault(share, {}).update(dict.fromkeys(missing))
            new += _spans(share, missing)
        self._numbers = {share: numbers for share, numbers in wanted.items() if numbers}
        self.credits = {share: credits for share, credits in self.credits.items() if credits}
        spent = [span for share, old in self._spent.items() for span in _spans(share, sorted(old))]
        self._spent = {}
        return Ask(new, spent) if new or spent else None

    def spend(self, share: Share, numbers: Sequence[int]) -> None:
        if numbers:
            credits = self.credits[share]
            for number in numbers:
                del credits[number]
            self._numbers[share] = _without(self._numbers[share], numbers)
            self._spent.setdefault(share, []).extend(numbers)

    def clear(self) -> None:
        for share, numbers in self._numbers.items():
            self.spend(share, numbers)

    def summary(self) -> tuple[list[Span], list[tuple[Span, int]]]:
        """For a hello, which stands for every ask so far: all credits, and those answered."""
        self._spent, wanted, held = {}, [], []
        for share, credits in self.credits.items():
            wanted += _spans(share, numbers := sorted(credits))
            for answer, same in groupby(numbers, credits.get):
                if answer is not None:
                    nbytes = getattr(answer, "nbytes", 0)
                    held += [(span, nbytes) for span in _spans(share, list(same))]
        return wanted, held

    def missing(self) -> Span | None:
        """The first batch that has not come."""
        names = ((s, n) for s, each in self.credits.items() for n, a in each.items() if a is None)
        first = min(names, key=lambda name: (name[0].epoch, name[1]), default=None)
        return first and Span(*first)


def _spans(share: Share, numbers: Sequence[int]) -> list[Span]:
    """Ascending numbers, as spans.

    These may have a step, because with `ordered=False` one lane's batches, such as 0, 8 and 16, are
    spent together.
    """
    found = []
    while numbers:
        first, count, step = numbers[0], len(numbers), 1
        if numbers[-1] - first >= count:
            step = numbers[1] - first
            count = next((at for at, n in enumerate(numbers) if n != first + at * step), count)
        found.append(Span(share, first, count, step))
        numbers = numbers[count:]
    return found


def _without(numbers: Sequence[int], others: Sequence[int]) -> Sequence[int]:
    """The numbers that are not among the others. Two ranges, as is usual, need no loop."""
    if isinstance(numbers, range) and isinstance(others, range):
        before = range(numbers.start, min(numbers.stop, others.start))
        after = range(max(numbers.start, others.stop), numbers.stop)
        if not (before and after):
            return before or after
    return list(filterfalse(set(others).__contains__, numbers)) if others else numbers
