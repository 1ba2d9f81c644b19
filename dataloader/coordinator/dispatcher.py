"""Starting tasks: clients take turns to have their waiting credits planned and sent to workers."""

import itertools
from collections.abc import Hashable

from dataloader.coordinator.credits import Ledger
from dataloader.coordinator.needs import Needs, topic
from dataloader.coordinator.records import (
    ANSWERED,
    ATTEMPTS,
    WAITING,
    Client,
    Credit,
    Send,
    Task,
    Worker,
)
from dataloader.coordinator.registry import Crew
from dataloader.data.failure import Failure
from dataloader.plan.indexed import Planner
from dataloader.plan.interface import Length, Need, Order, Sample
from dataloader.transport import messages as m

SAMPLER = b""  # the peer that runs a user's sampler: a thread of the server
MAX_AHEAD = 1 << 40  # samples; it keeps a scan's end within what a message can hold


class Dispatcher:
    def __init__(
        self, greet: m.Greet, planner: Planner, ledger: Ledger, crew: Crew, needs: Needs, send: Send
    ) -> None:
        self._spec, self._planner, self._send = greet.spec, planner, send
        self._ledger, self._crew, self._needs = ledger, crew, needs
        self._task_ids = itertools.count(greet.coordinator)  # so that none is an earlier life's
        self._now, self._binds = 0.0, greet.settings.bound
        self._stuck = False  # the current client's lane has no reader for it yet

    def dispatch(self, now: float) -> None:
        self._now, turns = now, self._ledger.turns
        passed: dict[Client, None] = {}  # no worker that they can reach has room
        while (turns or self._needs.moving) and self._crew.free():
            client = self._needs.wake() or (turns.popitem(last=False)[0] if turns else None)
            if client is None:
                continue
            self._stuck = False
            if not self._crew.free(client.reach) or self._take_turn(client):
                (passed if self._stuck or not self._crew.free(client.reach) else turns)[client] = (
                    None
                )
        turns.update(passed)

    def _take_turn(self, client: Client) -> bool:
        """Start the client's next run; for a stream, one in each lane. True if it may have more."""
        lanes = self._spec.lanes
        limit = min(self._ledger.allowance(client), client.pace.run * (lanes.count if lanes else 1))
        workers = {}  # by lane
        runs: dict[Hashable, tuple[Task, m.Make]] = {}
        for _ in range(limit):
            if (credit := client.next_waiting()) is None:
                return False
            if (order := self._plan(credit)) is None:
                if credit.status is not WAITING:
                    continue
                return client not in self._needs.waiting
            lane = order.pieces[-1].lane if lanes else None
            if lane not in workers:
                workers[lane] = (
                    self._crew.free(client.reach) if lane is None else self._reader(lane, client)
                )
            if (worker := workers[lane]) is None:
                break
            credits = self._ledger.fellows(credit, worker)
            deaths = self._ledger.deaths.get(credit.cut, 0)
            # A run has one set of recipients, and a batch that has killed a worker goes alone.
            key = worker, *[each.client for each in credits], credit.cut if deaths else None
            if key not in runs:
                task = Task(next(self._task_ids))
                recipients = [each.client.recipient for each in credits]
                runs[key] = task, m.Make(task.id, [], recipients, careful=deaths >= ATTEMPTS)
                self._crew.assign(worker, task, self._now)
                self._send(worker.id, runs[key][1])  # it is encoded later, when it is complete
            task, message = runs[key]
            task.add(credits)
            message.orders.append(order)
            worker.epoch = order.pieces[-1].epoch if lanes else None
            if deaths and self._binds:
                runs.clear()  # later batches must not overtake it in an earlier run
        return limit > 0

    def _reader(self, lane: int, client: Client) -> Worker | None:
        worker = self._crew.reader(lane, client.reach)
        self._stuck |= worker is None
        return worker

    def _plan(self, credit: Credit) -> Order | None:
        """The credit's order. Otherwise it is answered, or it cannot be planned yet."""
        client, cut = credit.client, credit.cut
        if cut.epoch in self._crew.lost_epochs:
            lost = f"the worker that read the live source {self._spec.name} has gone"
            self._ledger.refuse([credit], Failure(f"{lost}, and its samples with it", service=True))
            return None
        ahead = len(client.waiting) * self._spec.batch_size * client.hello.world_size
        plan = self._planner.plan(cut, min(ahead, MAX_AHEAD))
        if isinstance(plan, Order):
            return plan
        if isinstance(plan, Failure):
            self._ledger.refuse([credit], plan)
        elif isinstance(plan, Length):
            client.move(credit, ANSWERED)
            if plan != client.told:
                client.told = plan
                self._send(client.recipient.client, plan)
        else:
            under_way = [self._find_out(need, credit) for need in plan]
            if any(under_way):
                self._needs.wait(client, cut)
            else:
                self._needs.excuse(client)  # it keeps its turn until a worker has room
        return None

    def _find_out(self, need: Need, credit: Credit) -> bool:
        """False if no worker can take it on."""
        if topic(need) in self._needs.pending:
            return True
        if isinstance(need, Sample):
            self._needs.begin(need)
            self._send(SAMPLER, need)
            return True
        if worker := self._reader(need.piece.lane, credit.client):
            task = Task(next(self._task_ids), scan=need)
            self._needs.begin(need, task)
            self._crew.assign(worker, task, self._now)
            self._send(worker.id, m.Read(task.id, credit.cut, need))
            worker.epoch = need.piece.epoch
        return worker is not None
