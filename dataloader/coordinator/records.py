"""What the coordinator knows. All of it can be rebuilt from its peers' hellos."""

import enum
import heapq
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dataloader.plan.interface import Length, Scan
from dataloader.plan.steps import Cut
from dataloader.transport.messages import ClientHello, Pace, Recipient

ATTEMPTS = 3  # deaths on one batch before its samples are tried one by one
Reach = frozenset[bytes] | None  # the pools that a client can get batches from; None for all
Send = Callable[[bytes, Any], None]


class Status(enum.Enum):
    WAITING = enum.auto()
    ASSIGNED = enum.auto()
    ANSWERED = enum.auto()  # it still counts against the client's bounds
    SPENT = enum.auto()


WAITING, ASSIGNED, ANSWERED, SPENT = Status


@dataclass(slots=True, eq=False)
class Credit:
    """One client's claim to one batch."""

    client: "Client"
    cut: Cut
    number: int  # lower ones are needed sooner
    status: Status = WAITING
    task: "Task | None" = None
    nbytes: int = 0
    refused: bool = False
    made: bool = False  # a worker says that it has sent the batch

    def __lt__(self, other: "Credit") -> bool:
        return False  # heap entries tie only when a requeued credit meets its own stale entry


@dataclass(slots=True, eq=False)
class Client:
    recipient: Recipient
    hello: ClientHello
    credits: OrderedDict[Cut, Credit] = field(default_factory=OrderedDict)  # in the order needed
    waiting: list[tuple[int, Credit]] = field(default_factory=list)  # a heap, with stale entries
    assigned: int = 0
    answered: int = 0
    nbytes: int = 0  # of the answered ones
    spent: int = 0
    waited: float = 0
    elapsed: float = 0
    cramped: bool = False  # its byte bound holds fewer batches than would keep the workers busy
    reach: Reach = None
    shares_until: int = 0  # until it has spent so many, it is in step with another client
    told: Length | None = None  # since it last spoke; once is enough for all its credits
    pace: Pace = field(default_factory=lambda: Pace(1, 1))

    def next_waiting(self) -> Credit | None:
        while self.waiting and self.waiting[0][1].status is not WAITING:
            heapq.heappop(self.waiting)
        return self.waiting[0][1] if self.waiting else None

    def move(self, credit: Credit, status: Status, nbytes: int = 0) -> None:
        """The only place where a credit's status changes, so that the counts stay true."""
        self.assigned += (status is ASSIGNED) - (credit.status is ASSIGNED)
        self.answered += (status is ANSWERED) - (credit.status is ANSWERED)
        self.nbytes += nbytes - credit.nbytes
        credit.status, credit.nbytes, credit.task = status, nbytes, None
        if status is WAITING:
            heapq.heappush(self.waiting, (credit.number, credit))


@dataclass(slots=True, eq=False)
class Task:
    """One attempt, at a run of batches or at a scan."""

    id: int
    run: list[list[Credit]] = field(default_factory=list)  # for each batch, the credits it answers
    scan: Scan | None = None
    given_up: bool = False  # its work is open to others, though it may yet answer

    def add(self, credits: list[Credit]) -> None:
        self.run.append(credits)
        for credit in credits:
            self.claim(credit)

    def claim(self, credit: Credit) -> None:
        credit.client.move(credit, ASSIGNED)
        credit.task = self


@dataclass(slots=True, eq=False)
class Worker:
    id: bytes
    pool: bytes
    bound: int | None = None  # the lane that only it may read
    tasks: deque[Task] = field(default_factory=deque)  # it does them in order
    heard: float = 0  # when its first task began, or last moved
    overdue: bool = False
    memory: int = 0
    lanes: set[int] = field(default_factory=set)
    epoch: int | None = None  # the last in which it read a stream

    def within(self, reach: Reach) -> bool:
        return reach is None or self.pool in reach
