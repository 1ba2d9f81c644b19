"""What the coordinator knows. All of it can be rebuilt from its peers' hellos."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dataloader.coordinator.ranges import Ranges
from dataloader.plan.interface import Length
from dataloader.plan.orders import Scan
from dataloader.plan.shares import Share, Span
from dataloader.transport.messages import ClientHello, Pace, Recipient, Timing

ATTEMPTS = 3  # deaths on one batch before its samples are tried one by one
STARVED = 0.25  # a trainer is starved if it waits for more than this fraction of its time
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
    starved: bool = False
    cramped: bool = False  # its byte bound holds fewer batches than would keep the workers busy
    reach: Reach = None
    shares_until: int = 0  # until it has spent so many, it is in step with another client
    # How many credits it had before its last renewal. A client in step may not have renewed yet.
    held: int = 0
    # The epoch's length, if that was sent since it last spoke. Once is enough for all its credits.
    told: Length | None = None
    pace: Pace = field(default_factory=lambda: Pace(1, 1))

    def record(self, timing: Timing) -> None:
        self.waited += timing.waited
        self.elapsed += timing.elapsed
        # A starved trainer gets longer runs, which make it wait less. With one threshold for both
        # directions, it would keep crossing it.
        self.starved = self.waited > self.elapsed * (STARVED / 2 if self.starved else STARVED)

    @property
    def id(self) -> bytes:
        return self.recipient.client

    @property
    def sharing(self) -> bool:
        return self.spent < self.shares_until

    @property
    def wanted(self) -> int:
        return sum(len(credits.numbers) for credits in self.credits.values())

    @property
    def running(self) -> int:
        return sum(len(credits.running) for credits in self.credits.values())

    @property
    def answered(self) -> int:
        return sum(len(credits.answered) for credits in self.credits.values())


class Credits:
    """One client's claims to batches of one share, as ranges of their numbers.

    A range is waiting, then running in a task, then answered, until the client has spent it.
    """

    def __init__(self, client: Client, share: Share) -> None:
        self.client, self.share = client, share
        self.numbers: Ranges[None] = Ranges()  # each is also in one of the next three
        self.waiting: Ranges[None] = Ranges()
        self.running: Ranges[Task] = Ranges()
        self.answered: Ranges[int] = Ranges()  # with the bytes that each batch takes
        self.refused: Ranges[None] = Ranges()  # those answered with a failure
        self._highest = -1
        self.opened = False  # whether workers have been told what to download first
        # How often the client has asked again for an earlier batch. It may have dropped a delivery
        # of it in between, so a task from before cannot be counted on to have answered it.
        self.rewinds = 0

    def add(self, numbers: range) -> None:
        """They must be new."""
        self.rewinds += numbers.start <= self._highest
        self._highest = max(self._highest, numbers[-1])
        self.numbers.add(numbers, None)
        self.waiting.add(numbers, None)

    def start(self, task: "Task") -> None:
        """Count on a task for those of its batches that are waiting."""
        for part, _ in self.waiting.take(task.span.numbers):
            self.running.add(part, task)

    def running_in(self, task: "Task", numbers: range) -> list[range]:
        return [part for part, runner in self.running.find(numbers) if runner is task]

    def requeue(self, numbers: range) -> None:
        """They must be running."""
        self.running.take(numbers)
        self.waiting.add(numbers, None)

    def answer(self, numbers: range, nbytes: int = 0) -> None:
        """They must be waiting or running."""
        self.running.take(numbers)
        self.waiting.take(numbers)
        self.answered.add(numbers, nbytes)
        self.client.nbytes += nbytes * len(numbers)

    def remove(self, numbers: range) -> None:
        self.numbers.take(numbers)
        for part, nbytes in self.answered.take(numbers):
            self.client.nbytes -= nbytes * len(part)
        if len(self.numbers) < len(self.waiting) + len(self.running) + len(self.answered):
            self.waiting.take(numbers)
            self.running.take(numbers)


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
