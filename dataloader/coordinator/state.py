"""The coordinator's rules. Events and the time go in, instructions come out; there is no I/O.

1. A batch is made only against a credit, and counts against its client until that is spent.
2. A cut's bytes are the same whoever makes it, so any attempt may answer it, and the first wins.
3. An attempt that is lost, cut short or overdue returns its credits to the front of the queue.
4. Nothing here is durable. A peer that we do not know is greeted, and tells us what it needs.
"""

import itertools
from dataclasses import dataclass
from typing import Any

from dataloader.coordinator.crew import Crew
from dataloader.coordinator.ledger import Ledger
from dataloader.coordinator.pace import Costs
from dataloader.coordinator.records import (
    ANSWERED,
    ASSIGNED,
    SPENT,
    WAITING,
    Client,
    Credit,
    Task,
    Worker,
)
from dataloader.pipeline.cuts import Cut
from dataloader.pipeline.failure import Failure
from dataloader.pipeline.orders import Length, Need, Order, Sample, Scan
from dataloader.pipeline.planner import Planner
from dataloader.transport import messages as m

ATTEMPTS = 3  # deaths on one batch before its samples are tried one by one
OWN_POOL = "local"
SAMPLER = b""  # the peer that runs a user's sampler: a thread of the server
Instruction = tuple[bytes, Any]  # send this message to that peer


@dataclass
class Gone:
    """Event: the peer's connection has ended."""


@dataclass
class Tick:
    """Event: time has passed."""


@dataclass
class Sampled:
    """Event: the answer to a `Sample`."""

    need: Sample
    answer: Any


class Coordinator:
    def __init__(self, greet: m.Greet, planner: Planner) -> None:
        self._greet, self._spec, self._planner = greet, greet.spec, planner
        self.costs = Costs()
        self.crew = Crew(greet.spec.lanes, self.costs)
        self.ledger = Ledger(planner, self.costs)
        self.pools: dict[bytes, str] = {}
        self._scaled: dict[str, int] = {}  # by name, so that a replaced pool gets its size back
        self._needs: set[Any] = set()  # being found out
        self._blocked: dict[Client, None] = {}  # waiting for a need
        self._lost_epochs: set[int] = set()  # of a live source
        self._task_ids = itertools.count(greet.coordinator)
        self._out: list[Instruction] = []
        self._now = 0.0

    def handle(self, peer: bytes, event: Any, now: float) -> list[Instruction]:
        """`event` is a message from `peer`, None for a new connection, or one of the above."""
        self._now, self._out = now, []
        client, worker = self.ledger.clients.get(peer), self.crew.workers.get(peer)
        match event:
            case m.Ask() if client:
                self._ask(client, event)
            case m.Done() if worker:
                self._done(worker, event)
            case m.Busy() if worker:
                worker.heard = now
            case m.ClientHello():
                self._client_hello(peer, event)
            case m.WorkerHello():
                if not worker:
                    self.crew.add(Worker(peer, event.pool))
                    self._unblock()
            case m.PoolHello():
                self.pools[peer] = event.name
                if self._scaled.get(event.name, event.workers) != event.workers:
                    self._send(peer, m.Scale(self._scaled[event.name]))
            case m.Exited():
                self._exited(event)
            case m.Scale():
                self._scale(peer, event)
            case Sampled():
                self._planner.learn(event.need, event.answer)
                self._needs.discard(event.need)
                self._unblock()
            case Tick():
                self._tick()
            case Gone():
                if peer in self.pools:
                    for orphan in [w.id for w in self.crew.workers.values() if w.pool == peer]:
                        self._send(orphan, m.Ping())
                self._forget(peer)
            case _:
                self._forget(peer)
                self._send(peer, self._greet)
        self._dispatch()
        return self._out

    def _send(self, peer: bytes, message: Any) -> None:
        self._out.append((peer, message))

    # Clients

    def _client_hello(self, peer: bytes, hello: m.ClientHello) -> None:
        client = self.ledger.clients.get(peer) or Client(m.Recipient(peer, hello.inbox), hello)
        self.ledger.clients[peer], client.hello = client, hello
        old, client.credits, held = client.credits, {}, dict(hello.held)
        for cut in dict.fromkeys(filter(self._is_cut, hello.credits)):
            credit = old.get(cut)
            if credit and (credit.status is not ANSWERED or cut in held):
                client.credits[cut] = old.pop(cut)
            else:  # new to us, or its answer was lost
                credit = self.ledger.add(client, cut)
            if cut in held:
                client.move(credit, ANSWERED, held[cut])
        for credit in old.values():
            self.ledger.spend(credit)
        self.ledger.renumber(client)
        self._pace(client, always=True)

    def _ask(self, client: Client, ask: m.Ask) -> None:
        # A cut may be in both lists, when it is wanted again. It is spent last otherwise, so that
        # the planner does not forget an epoch between two of its cuts.
        spent = [client.credits.pop(cut) for cut in ask.spent if cut in client.credits]
        for cut in ask.credits:
            fits = len(client.credits) < m.MAX_CREDITS
            if fits and cut not in client.credits and self._is_cut(cut):
                self.ledger.add(client, cut)
        for credit in spent:
            self.ledger.spend(credit)
        client.spent += len(spent)
        self._pace(client)

    def _is_cut(self, cut: Cut) -> bool:
        spec = self._spec
        aligned = spec.lanes is None or spec.repeat or cut.start % spec.batch_size == 0
        return aligned and 0 < cut.count + cut.pad <= spec.batch_size

    def _pace(self, client: Client, always: bool = False) -> None:
        workers = len(self.crew.workers) if self.costs.nbytes else 0
        workers = workers or max(len(self.crew.workers), self._greet.settings.workers)
        pace = self.costs.pace(client, workers, len(self.ledger.clients))
        if always or pace != client.pace:
            client.pace = pace
            self._send(client.recipient.client, pace)
        self.ledger.turns[client] = None

    def _refuse(self, credits: list[Credit], failure: Failure) -> None:
        for credit in credits:
            if credit.status in (WAITING, ASSIGNED):
                credit.client.move(credit, ANSWERED)
                credit.refused = True
                self.ledger.turns[credit.client] = None
                self._send(credit.client.recipient.client, m.Refused(credit.cut, failure))

    # Starting tasks

    def _dispatch(self) -> None:
        turns = self.ledger.turns
        while turns and self.crew.free():
            client, _ = turns.popitem(last=False)
            if self._start(client):
                turns[client] = None

    def _start(self, client: Client) -> bool:
        """Start the client's next run; for a stream, one in each lane. False if that is all."""
        lanes, run = self._spec.lanes, client.pace.run
        limit = min(self.ledger.allowance(client), run * (lanes.count if lanes else 1))
        readers: dict[int | None, Worker | None] = {}
        runs: dict[Any, tuple[Task, m.Make]] = {}
        while limit > 0 and (credit := client.next_waiting()):
            if (order := self._plan(credit)) is None:
                if credit.status is WAITING:
                    self._blocked[client] = None
                    break
                continue
            lane = order.pieces[-1].lane if lanes else None
            if lane not in readers:
                readers[lane] = self.crew.free() if lane is None else self.crew.reader(lane)
            if (worker := readers[lane]) is None:
                self._blocked[client] = None
                break
            credits = self.ledger.fellows(credit)
            deaths = self.ledger.deaths.get(credit.cut, 0)
            key = worker, *(each.client for each in credits), credit.cut if deaths else None
            if key not in runs:
                task = self._assign(worker)
                recipients = [each.client.recipient for each in credits]
                runs[key] = task, m.Make(task.id, [], recipients, careful=deaths >= ATTEMPTS)
                self._send(worker.id, runs[key][1])
            task, message = runs[key]
            task.run.append(credits)
            message.orders.append(order)
            for each in credits:
                each.client.move(each, ASSIGNED)
                each.task = task
            limit -= 1
        return bool(runs) and client not in self._blocked

    def _plan(self, credit: Credit) -> Order | None:
        """The credit's order. Otherwise it is answered, or what it needs is being found out."""
        client, cut = credit.client, credit.cut
        if cut.epoch in self._lost_epochs:
            lost = f"the worker that read the live source {self._spec.name} has gone"
            self._refuse([credit], Failure(f"{lost}, and its samples with it", service=True))
            return None
        ahead = len(client.waiting) * self._spec.batch_size * client.hello.world_size
        plan = self._planner.plan(cut, ahead)
        if isinstance(plan, Order):
            return plan
        if isinstance(plan, Failure):
            self._refuse([credit], plan)
        elif isinstance(plan, Length):
            client.move(credit, ANSWERED)
            self._send(client.recipient.client, plan)
        else:
            for need in plan:
                self._find_out(need, cut)
        return None

    def _find_out(self, need: Need, cut: Cut) -> None:
        if _topic(need) in self._needs:
            return
        if isinstance(need, Sample):
            self._send(SAMPLER, need)
        elif worker := self.crew.reader(need.piece.lane):
            self._send(worker.id, m.Read(self._assign(worker, need).id, cut, need))
        else:
            return
        self._needs.add(_topic(need))

    def _assign(self, worker: Worker, scan: Scan | None = None) -> Task:
        if not worker.tasks:
            worker.heard = self._now
        worker.tasks.append(Task(next(self._task_ids), [], scan))
        self.crew.update(worker)
        return worker.tasks[-1]

    def _unblock(self) -> None:
        self.ledger.turns.update(self._blocked)
        self._blocked.clear()

    # Ending tasks

    def _done(self, worker: Worker, done: m.Done) -> None:
        if not any(task.id == done.task for task in worker.tasks):
            return
        while (task := worker.tasks.popleft()).id != done.task:
            self._abandon(task)  # a worker keeps to the order, so this one never reached it
        if worker.overdue:
            self._unblock()
        worker.heard, worker.overdue = self._now, False
        self.crew.update(worker)
        self.costs.record(done)
        if task.scan and done.scanned:
            self._planner.learn(task.scan, done.scanned)
        nbytes = done.nbytes // max(1, done.made)
        for credit in itertools.chain.from_iterable(task.run[: done.made]):
            if credit.client.recipient.client in done.unreachable:
                inbox = credit.client.recipient.inbox
                self._refuse([credit], Failure(f"a worker cannot reach {inbox}", service=True))
            elif credit.status is not SPENT:
                credit.client.move(credit, ANSWERED, nbytes)
        if done.failure and done.made < len(task.run):
            self._refuse(task.run[done.made], done.failure)
        self._abandon(task)
        for credit in task.run[0] if task.run else ():
            if credit.client.recipient.client in self.ledger.clients:
                self._pace(credit.client)

    def _abandon(self, task: Task) -> None:
        """Stop counting on a task for whatever it has not answered."""
        for credit in itertools.chain.from_iterable(task.run):
            if credit.task is task:
                self.ledger.requeue(credit)
        if task.scan:
            self._needs.discard(_topic(task.scan))
            self._unblock()

    def _tick(self) -> None:
        patience = self.costs.patience()
        for worker in sorted(self.crew.busy, key=lambda worker: worker.id):
            silent = self._now - worker.heard
            timed_out = silent > self._greet.settings.task_timeout
            if timed_out:
                self._send(worker.pool, m.Kill(worker.id))
            if not self._spec.live and (timed_out or (silent > patience and not worker.overdue)):
                self._pass_on(worker, timed_out)

    def _pass_on(self, worker: Worker, timed_out: bool) -> None:
        """Let others try an overdue worker's tasks. Slow is not dead: it may yet answer."""
        worker.overdue = True
        self.crew.update(worker)
        running, *queued = worker.tasks
        credits = [credit for batch in running.run for credit in batch]
        # Only once, or one sample that hangs would take every worker with it.
        if timed_out or not any(credit.doubled for credit in credits):
            queued.append(running)
            for credit in credits:
                credit.doubled = True
        for task in queued:
            self._abandon(task)

    def _exited(self, exited: m.Exited) -> None:
        self._forget(exited.worker)
        cut = exited.cut
        if cut is None or cut not in self.ledger.wanted:
            return
        self.ledger.deaths[cut] += 1
        if self.ledger.deaths[cut] > ATTEMPTS and exited.doing:
            message = f"{self.ledger.deaths[cut]} workers in a row were lost on {exited.doing}"
            failure = Failure(f"{message}: the last {exited.how}", index=exited.index)
            self._refuse(self.ledger.wanted[cut], failure)

    def _forget(self, peer: bytes) -> None:
        self.pools.pop(peer, None)
        if client := self.ledger.clients.pop(peer, None):
            for credit in list(client.credits.values()):
                self.ledger.spend(credit)
            self.ledger.turns.pop(client, None)
            self._blocked.pop(client, None)
        if worker := self.crew.workers.get(peer):
            self.crew.remove(worker)
            for task in worker.tasks:
                self._abandon(task)
            self._unblock()
            if self._spec.live and worker.lanes:
                self._lost_epochs.update(self.ledger.epochs)

    def _scale(self, peer: bytes, scale: m.Scale) -> None:
        names = {*self.pools.values(), *[OWN_POOL] * bool(self._greet.settings.workers)}
        chosen = sorted(names if scale.pool is None else names & {scale.pool})
        self._scaled |= dict.fromkeys(chosen, scale.workers)
        for pool, name in self.pools.items():
            if name in chosen:
                self._send(pool, m.Scale(scale.workers))
        self._send(peer, m.Scaled(chosen))


def _topic(need: Need) -> Any:
    """Needs with one topic are not found out at the same time."""
    if isinstance(need, Scan) and not need.carry:
        return need.piece.epoch, need.piece.lane
    return need
