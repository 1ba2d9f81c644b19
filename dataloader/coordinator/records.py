"""What the coordinator knows. All of it can be rebuilt from its peers' hellos."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dataloader.plan.interface import Length
from dataloader.plan.orders import Scan
from dataloader.plan.shares import Share, Span
from dataloader.transport.messages import ClientHello, Pace, Recipient

ATTEMPTS = 3  # deaths on one batch before its samples are tried one by one
Reach = frozenset[bytes] | None  # the pools that a client can get batches from; None for all
Send = Callable[[bytes, Any], None]


@dataclass(slots=True, eq=False)
class Client:
    recipient: Recipient
    hello: ClientHello
    credits: "dict[Share, Credits]" = field(default_factory=dict)  # earlier epochs first
    nbytes: int = 0  # of the batches that are answered
    spent: int = 0
    waited: float = 0
    elapsed: float = 0
    cramped: bool = False  # its byte bound holds fewer batches than would keep the workers busy
    reach: Reach = None
    shares_until: int = 0  # until it has spent so many, it is in step with another client
    held: int = 0  # its credits before it last renewed them, as a client in step may still have
    told: Length | None = None  # since it last spoke; once is enough for all its credits
    pace: Pace = field(default_factory=lambda: Pace(1, 1))

    @property
    def id(self) -> bytes:
        return self.recipient.client

    @property
    def sharing(self) -> bool:
        return self.spent < self.shares_until

    @property
    def running(self) -> int:
        return sum(len(credits.running) for credits in self.credits.values())

    @property
    def answered(self) -> int:
        return sum(len(credits.answered) for credits in self.credits.values())


@dataclass(slots=True, eq=False)
class Credits:
    """One client's claims to batches of one share, by number. Each is in one of three states.

    They are waiting, then running in a task, then answered, until the client has spent them.
    """

    client: Client
    share: Share
    waiting: list[int] = field(default_factory=list)  # ascending
    running: "dict[int, Task]" = field(default_factory=dict)
    answered: dict[int, int] = field(default_factory=dict)  # with the bytes that each takes
    refused: set[int] = field(default_factory=set)  # those answered with a failure
    highest: int = -1
    # How often the client has asked again for an earlier batch. It may have dropped a delivery of
    # that batch in between, so a task from before cannot be counted on to have answered it.
    rewinds: int = 0

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running) + len(self.answered)

    def numbers(self) -> set[int]:
        return {*self.waiting, *self.running, *self.answered}

    def add(self, numbers: Sequence[int]) -> None:
        if numbers[0] <= self.highest:
            self.rewinds += 1
            numbers = sorted(set(numbers) - self.numbers())
        self.highest = max([self.highest, *numbers[-1:]])
        self._wait(numbers)

    def start(self, numbers: Sequence[int], task: "Task") -> None:
        """They must be waiting."""
        self._stop_waiting(numbers)
        self.running.update(dict.fromkeys(numbers, task))

    def running_in(self, task: "Task", numbers: Iterable[int]) -> list[int]:
        return [number for number in numbers if self.running.get(number) is task]

    def requeue(self, numbers: Sequence[int]) -> None:
        """They must be running."""
        for number in numbers:
            del self.running[number]
        self._wait(numbers)

    def answer(self, numbers: Sequence[int], nbytes: int = 0) -> None:
        """They must be among these credits."""
        self.remove(numbers)
        self.answered.update(dict.fromkeys(numbers, nbytes))
        self.client.nbytes += nbytes * len(numbers)

    def remove(self, numbers: Sequence[int]) -> None:
        elsewhere = []
        for number in numbers:
            if number in self.answered:
                self.client.nbytes -= self.answered.pop(number)
            elif self.running.pop(number, None) is None:
                elsewhere.append(number)
        self._stop_waiting(elsewhere)

    def _wait(self, numbers: Sequence[int]) -> None:
        in_order = not (self.waiting and numbers) or self.waiting[-1] < numbers[0]
        self.waiting += numbers
        if not in_order:
            self.waiting.sort()

    def _stop_waiting(self, numbers: Sequence[int]) -> None:
        if self.waiting[: len(numbers)] == list(numbers):
            del self.waiting[: len(numbers)]
        else:
            gone = set(numbers)
            self.waiting = [number for number in self.waiting if number not in gone]


@dataclass(slots=True, eq=False)
class Task:
    """One attempt, at a run of batches or at a scan."""

    id: int
    span: Span  # for a scan, the batch that waits for it
    scan: Scan | None = None
    # Whose credits a run answers, each with its `rewinds` when the task began.
    credits: dict[Credits, int] = field(default_factory=dict)
    given_up: bool = False  # its work is open to others, though it may yet answer


@dataclass(slots=True, eq=False)
class Worker:
    id: bytes
    pool: bytes
    affinity: int | None = None  # if it was started for one, and can serve no other
    tasks: deque[Task] = field(default_factory=deque)  # it does them in order
    heard: float = 0  # when its first task began, or last moved
    overdue: bool = False
    memory: int = 0
    holds: set[int] = field(default_factory=set)  # the affinities that it serves
    epoch: int | None = None  # of its last task

    def within(self, reach: Reach) -> bool:
        return reach is None or self.pool in reach
