"""What the planner is waiting to learn, and the clients that are waiting with it."""

import heapq
import itertools
from collections.abc import Hashable

from dataloader.coordinator.records import Client, Task
from dataloader.plan.interface import Need, Scan
from dataloader.plan.steps import Cut

Place = tuple[int, int, Client]  # where its cut starts, then a tie-breaker


def topic(need: Need) -> Hashable:
    """Needs with one topic are not found out at the same time."""
    if isinstance(need, Scan) and not need.carry:
        return need.piece.epoch, need.piece.lane
    return need


class Needs:
    """An epoch is learnt from its start, so its clients wait in a line, ordered by position.

    News wakes them from the front, until one must wait again. Waking them all would make each
    scan cost as much as there are ranks.
    """

    def __init__(self) -> None:
        self.pending: dict[Hashable, Task | None] = {}  # by topic; the sampler is not a task
        self.waiting: dict[Client, tuple[Cut, Place]] = {}
        self.lines: dict[int, list[Place]] = {}  # by epoch: heaps, with stale entries
        self.moving: set[int] = set()  # the lines that have had news
        self._tickets = itertools.count()

    def begin(self, need: Need, task: Task | None = None) -> None:
        self.pending[topic(need)] = task

    def end(self, need: Need, task: Task | None = None) -> None:
        """An attempt has answered, or is no longer counted on."""
        if self.pending.get(topic(need)) is task:
            self.pending.pop(topic(need), None)
        self.moving.update(self.lines)

    def wait(self, client: Client, cut: Cut) -> None:
        line = self.lines.setdefault(cut.epoch, [])
        if client not in self.waiting or self.waiting[client][0] != cut:
            place = cut.start, next(self._tickets), client
            self.waiting[client] = cut, place
            heapq.heappush(line, place)
        if line[0][0] == cut.start:
            self.moving.discard(cut.epoch)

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
