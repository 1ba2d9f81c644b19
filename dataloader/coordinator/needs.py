"""What the plan is waiting to learn, and the clients that are waiting with it."""

import heapq
import itertools
from collections.abc import Hashable

from dataloader.coordinator.records import Client, Task
from dataloader.plan.orders import Need
from dataloader.plan.shares import Span

Place = tuple[tuple[int, int], int, Client]  # its batch's number and rank, then a tie-breaker


class Needs:
    """An epoch is learnt from its start, so its clients wait in a line, ordered by position.

    News wakes them from the front, until one must wait again. Waking them all would make each
    scan cost as much as there are ranks.
    """

    def __init__(self) -> None:
        self.pending: dict[Hashable, Task | None] = {}  # by topic; the sampler is not a task
        self.waiting: dict[Client, tuple[Span, Place]] = {}
        self.lines: dict[int, list[Place]] = {}  # by epoch: heaps, with stale entries
        self.moving: set[int] = set()  # the lines that have had news
        self._tickets = itertools.count()

    def begin(self, need: Need, task: Task | None = None) -> None:
        self.pending[need.topic] = task

    def end(self, need: Need, task: Task | None = None) -> None:
        """An attempt has answered, or is no longer counted on."""
        if self.pending.get(need.topic) is task:
            self.pending.pop(need.topic, None)
        self.moving.update(self.lines)

    def wait(self, client: Client, batch: Span) -> None:
        epoch, position = batch.share.epoch, (batch.first, batch.share.rank)
        line = self.lines.setdefault(epoch, [])
        if client not in self.waiting or self.waiting[client][0] != batch:
            place = position, next(self._tickets), client
            self.waiting[client] = batch, place
            heapq.heappush(line, place)
        if line[0][0] == position:
            self.moving.discard(epoch)

    def excuse(self, client: Client) -> None:
        if self.waiting.pop(client, None) and not self.waiting:
            self.lines.clear()
            self.moving.clear()

    def wake(self) -> Client | None:
        """The next client that the news may have helped."""
        while self.moving:
            epoch = next(iter(self.moving))
            *_, client = place = heapq.heappop(self.lines[epoch])
            if not self.lines[epoch]:
                del self.lines[epoch]
                self.moving.remove(epoch)
            if client in self.waiting and self.waiting[client][1] is place:
                self.excuse(client)
                return client
        return None
