"""Starting tasks: clients take turns to have their waiting credits planned and sent to workers."""

import itertools
import math
from collections.abc import Mapping

from dataloader.coordinator.affinity import Placement
from dataloader.coordinator.credits import CreditTable
from dataloader.coordinator.needs import Needs
from dataloader.coordinator.pace import Costs
from dataloader.coordinator.records import ATTEMPTS, Client, Credits, Send, Task, Worker
from dataloader.coordinator.registry import WorkerRegistry
from dataloader.data.failure import Failure
from dataloader.plan.interface import Length, Needed, Plan
from dataloader.plan.orders import Need, Order, Sample
from dataloader.plan.shares import Span
from dataloader.transport import messages as m

MAX_SCANS = 2  # that a worker has at once
GATHERING = 2.0  # seconds that a service's first worker may wait for its others
SAMPLER = b""  # the peer that runs a user's sampler: a thread of the server


class Dispatcher:
    def __init__(
        self,
        greet: m.Greet,
        plan: Plan,
        table: CreditTable,
        registry: WorkerRegistry,
        needs: Needs,
        send: Send,
        costs: Costs,
    ) -> None:
        self._name, self._plan, self._send = greet.spec.name, plan, send
        self._table, self._registry, self._needs = table, registry, needs
        self._placement = Placement(plan.affinities, registry, costs)
        # A worker may still answer a task of an earlier coordinator, so the ids must not repeat.
        self._task_ids = itertools.count(greet.coordinator)
        self._now, self._gathered_by = 0.0, math.inf
        self._progressed = False  # in the current turn

    def dispatch(self, now: float) -> None:
        """Give clients turns, for as long as one may have work to start and a worker has room.

        A client whose turn started something goes to the back of the line. One that must wait for
        its trainer or for a need leaves the line, and an event puts it back.
        """
        self._now, turns = now, self._table.turns
        if self._is_gathering():
            return
        passed = []  # clients that keep their turn, until a worker that suits them has room
        while (turns or self._needs.moving) and self._registry.free():
            client = self._needs.wake() or (turns.popitem(last=False)[0] if turns else None)
            if client is None:
                continue
            self._progressed = False
            if not self._registry.free(client.reach) or self._take_turn(client):
                if self._progressed:
                    turns[client] = None
                else:
                    passed.append(client)
        turns.update(dict.fromkeys(passed))

    def _is_gathering(self) -> bool:
        """Whether to wait a moment for the service's other workers, before any task is started.

        Otherwise the first to join would begin every download, and then hand most of them over.
        """
        if not self._plan.affinities.downloads or not self._registry.workers:
            return False
        self._gathered_by = min(self._gathered_by, self._now + GATHERING)
        expected = self._registry.expected()
        return len(self._registry.workers) < expected and self._now < self._gathered_by

    def _take_turn(self, client: Client) -> bool:
        """Start the next runs of the client's earliest epoch. True if it may have more."""
        waiting = (share.epoch for share, credits in client.credits.items() if credits.waiting)
        if (epoch := next(waiting, None)) is None:
            return False
        shares = [credits for share, credits in client.credits.items() if share.epoch == epoch]
        most = -(-client.pace.renewal // len(shares))  # a renewal is for all of them together
        served = [self._serve(credits, most) for credits in shares if credits.waiting]
        return any(served)

    def _serve(self, credits: Credits, most: int) -> bool:
        """Ask the plan about the first waiting credits, up to `most`, and act on its answer.

        Returns False if they must wait for their client to make room, or for a need.
        """
        client, share = credits.client, credits.share
        if (limit := min(self._table.allowance(credits), most)) < 1:
            return False
        numbers = credits.waiting.first()[:limit]
        if share.epoch in self._registry.lost_epochs:
            lost = f"the worker that read the live source {self._name} has gone"
            return self._refuse(credits, Failure(f"{lost}, and its samples with it", service=True))
        if not credits.opened:
            credits.opened = True
            openings = self._plan.openings(share, numbers.start)
            for holder, scans in self._placement.deal(openings, client.reach).items():
                self._send(holder.id, m.Prefetch(scans, self._table.jobs))
        match answer := self._plan.orders(share, numbers, len(credits.waiting)):
            case Failure():
                return self._refuse(credits, answer)
            case Length():
                for beyond, _ in list(credits.waiting):  # the later ones are beyond the end too
                    credits.answer(beyond)
                if answer != client.told:
                    client.told = answer
                    self._send(client.id, answer)
                self._progressed = True
            case Needed():
                batch = Span(share, numbers.start)
                if any([self._find_out(need, client, batch) for need in answer.needs]):  # noqa: C419
                    self._needs.wait(client, batch)
                    return False
                self._needs.excuse(client)
            case _:
                for order in answer:
                    if worker := self._placement.choose(order.affinity, client.reach):
                        self._start(order, credits, worker)
        return True

    def _refuse(self, credits: Credits, failure: Failure) -> bool:
        """What keeps the plan from one batch keeps it from the later ones too."""
        for numbers, _ in list(credits.waiting):
            self._table.refuse(credits, numbers, failure)
        self._progressed = True
        return True

    def _start(self, order: Order, credits: Credits, worker: Worker) -> None:
        """Send an order as one task, or several if it is shared in part or has killed workers."""
        deaths: Mapping[int, int] = self._table.deaths.get(credits.share) or {}
        while True:
            sharers, count = self._table.sharers(credits, order.span, worker)
            numbers = order.span.numbers
            if deaths:  # such a batch goes alone
                count = max(1, next((at for at in range(count) if numbers[at] in deaths), count))
            run = order.part(0, count)
            task = Task(next(self._task_ids), run.span, credits={c: c.rewinds for c in sharers})
            for each in sharers:
                each.start(task)
            self._registry.assign(worker, task, self._now)
            recipients = [each.client.recipient for each in sharers]
            careful = deaths.get(numbers.start, 0) >= ATTEMPTS
            self._send(worker.id, m.Make(task.id, run, recipients, careful, self._table.jobs))
            self._progressed = True
            if count == len(numbers):
                return
            order = order.part(count, len(numbers))

    def _find_out(self, need: Need, client: Client, batch: Span) -> bool:
        """Start on a need of the plan's, unless that is under way. False if no worker can."""
        if need.topic in self._needs.pending:
            return True
        if isinstance(need, Sample):
            self._needs.begin(need)
            self._send(SAMPLER, need)
            return True
        reach = client.reach
        if not (
            worker := self._registry.free(reach) and self._placement.choose(need.affinity, reach)
        ):
            return False
        # Scans come for all lanes at once, and the first worker to join must not be given them all.
        # The client is woken when one of its scans ends, and asks again.
        if sum(task.scan is not None and not task.given_up for task in worker.tasks) >= MAX_SCANS:
            return True
        task = Task(next(self._task_ids), batch, need)
        self._needs.begin(need, task)
        self._registry.assign(worker, task, self._now)
        self._send(worker.id, m.Read(task.id, batch, need, self._table.jobs))
        return True
