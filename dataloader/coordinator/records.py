"""What the coordinator knows. All of it can be rebuilt from its peers' hellos."""

import enum
import heapq
from collections import deque
from dataclasses import dataclass, field

from dataloader.pipeline.cuts import Cut
from dataloader.pipeline.orders import Scan
from dataloader.transport.messages import ClientHello, Pace, Recipient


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
    doubled: bool = False  # an overdue attempt at it is still running

    def __lt__(self, other: "Credit") -> bool:
        return False  # heap entries tie only when a requeued credit meets its own stale entry


@dataclass(slots=True, eq=False)
class Client:
    recipient: Recipient
    hello: ClientHello
    credits: dict[Cut, Credit] = field(default_factory=dict)  # in the order needed
    waiting: list[tuple[int, Credit]] = field(default_factory=list)  # a heap, with stale entries
    assigned: int = 0
    answered: int = 0
    nbytes: int = 0  # of the answered ones
    spent: int = 0
    shares: bool = False  # another client has wanted one of its batches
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
    run: list[list[Credit]]  # for each batch, the credits that it answers
    scan: Scan | None = None


@dataclass(slots=True, eq=False)
class Worker:
    id: bytes
    pool: bytes
    tasks: deque[Task] = field(default_factory=deque)  # it does them in order
    heard: float = 0  # when its first task began, or last moved
    overdue: bool = False
    lanes: set[int] = field(default_factory=set)
