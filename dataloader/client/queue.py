"""The bounded queue: the batches that a client wants next, and the answers that have come.

Each wanted batch is a credit with the coordinator. Answers are matched by name, so it does not
matter who sends them, in what order, or how often. There is no I/O.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from dataloader.data.failure import Failure
from dataloader.plan.shares import Share, Span, spans
from dataloader.transport.messages import Ask
from dataloader.transport.parcels import Parcel

Answer = Parcel | Failure
Wanted = Mapping[Share, Sequence[int]]  # ascending numbers


class Queue:
    def __init__(self) -> None:
        self.credits: dict[Share, dict[int, Answer | None]] = {}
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
        """Keep exactly these credits, and return what the coordinator must be told."""
        for share, credits in list(self.credits.items()):
            self.spend(share, credits.keys() - wanted.get(share, ()))
            # After a move backwards, a batch that the trainer has had is wanted afresh.
            for answer in set(credits.values()):
                if isinstance(answer, Parcel) and answer.taken:
                    self.spend(share, [n for n in answer.taken.copy() if credits.get(n) is answer])
        new = []
        for share, numbers in wanted.items():
            credits = self.credits.setdefault(share, {})
            if len(numbers) > len(credits):
                missing = [number for number in numbers if number not in credits]
                credits.update(dict.fromkeys(missing))
                new += spans(share, missing)
        self.credits = {share: credits for share, credits in self.credits.items() if credits}
        spent = [span for share, old in self._spent.items() for span in spans(share, sorted(old))]
        self._spent = {}
        return Ask(new, spent) if new or spent else None

    def spend(self, share: Share, numbers: Iterable[int]) -> None:
        if numbers := list(numbers):
            credits = self.credits[share]
            for number in numbers:
                del credits[number]
            self._spent.setdefault(share, []).extend(numbers)

    def clear(self) -> None:
        for share, credits in self.credits.items():
            self.spend(share, credits)

    def summary(self) -> tuple[list[Span], list[tuple[Span, int]]]:
        """For a hello, which stands for every ask so far: all credits, and those answered."""
        self._spent, wanted, held = {}, [], []
        for share, credits in self.credits.items():
            wanted += spans(share, numbers := sorted(credits))
            for answer, same in groupby(numbers, credits.get):
                if answer is not None:
                    nbytes = getattr(answer, "nbytes", 0)
                    held += [(span, nbytes) for span in spans(share, list(same))]
        return wanted, held

    def missing(self) -> Span | None:
        """The first batch that has not come."""
        names = ((s, n) for s, each in self.credits.items() for n, a in each.items() if a is None)
        first = min(names, key=lambda name: (name[0].epoch, name[1]), default=None)
        return first and Span(*first)
