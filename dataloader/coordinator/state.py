"""The coordinator's rules. Events and the time go in, instructions come out; there is no I/O.

1. A batch is made only against a credit, and counts against its client until that is spent.
2. A batch's bytes are the same whoever makes it, so any attempt may answer it, and the first wins.
3. An attempt that is lost, cut short or overdue returns its credits to the front of the queue.
4. Nothing here is durable. A peer that we do not know is greeted, and tells us what it needs.

This file only routes events. A credit is entered in the `CreditTable`, the `Dispatcher` puts it in
a task for a worker of the `WorkerRegistry`, and the `Tracker` sees that task to its end. The
`PoolTable` looks after the pools that workers come from.
"""

from dataclasses import dataclass
from typing import Any

from dataloader.coordinator import advice
from dataloader.coordinator.credits import CreditTable
from dataloader.coordinator.dispatcher import Dispatcher
from dataloader.coordinator.metrics import Metrics
from dataloader.coordinator.needs import Needs
from dataloader.coordinator.pace import Costs
from dataloader.coordinator.pools import OWN_POOL, PoolTable
from dataloader.coordinator.records import Client, Worker
from dataloader.coordinator.registry import WorkerRegistry
from dataloader.coordinator.tracker import Tracker
from dataloader.plan.interface import Plan
from dataloader.plan.orders import Sample
from dataloader.plan.shares import Span
from dataloader.transport import messages as m

PINGS_PER_TICK = 64
# Pings pile up unread at a trainer that is stopped, until the kernel ends its connection. So the
# longer a client has been silent, the rarer they are.
PING_BACKOFF, RAREST_PING = 8, 60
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
    def __init__(self, greet: m.Greet, plan: Plan) -> None:
        self._greet, self._plan = greet, plan
        self._out: list[Instruction] = []
        ties, self.needs = plan.affinities, Needs()
        self.costs = Costs(ties.in_use, ties.depth, ties.downloads)
        self.registry = WorkerRegistry(greet.settings.workers, self.costs)
        self.table = CreditTable(greet.spec.live, plan, self.costs, self.registry, self._send)
        parts = greet, plan, self.table, self.registry, self.needs, self._send, self.costs
        self.dispatcher, self.tracker = Dispatcher(*parts), Tracker(*parts)
        self.metrics, self.pools = Metrics(), PoolTable(greet.settings.workers, self._send)
        self._unpinged: list[bytes] = []
        self._contact: dict[bytes, tuple[float, float]] = {}  # silent since, and last pinged

    def handle(self, peer: bytes, event: Any, now: float) -> list[Instruction]:
        """`event` is a message from `peer`, None for a new connection, or one of the above."""
        self._out = []
        client, worker = self.table.clients.get(peer), self.registry.workers.get(peer)
        staffing = self.registry.staffing()
        self._contact.pop(peer, None)
        match event:
            case m.Ask() if client:
                self._time(client, event.timing, now)
                self.table.ask(client, event)
            case m.Done() if worker:
                self.metrics.advance(now, len(self.registry.workers))
                self.metrics.task(event)
                worker.memory = event.memory or worker.memory
                self.tracker.done(worker, event, now)
            case m.Busy() if worker:
                self.registry.hear(worker, now)
            case m.ClientHello() if event.signature != self._greet.spec.signature:
                pass  # it was meant for an earlier service, and our greeting is on its way
            case m.ClientHello():
                self.table.hello(peer, event)
                self.pools.announce([self.table.clients[peer]])
            case m.Reach() if client:
                client.reach = frozenset(event.pools)
                self.table.review(client)
            case m.WorkerHello():
                self.tracker.absent.pop(peer, None)
                if not worker and self.pools.has_our_code(event):
                    self._join(Worker(peer, event.pool, event.affinity), now)
            case m.Loading():
                self.pools.loading.add(peer)
            case m.PoolHello() if not self.pools.has_our_code(event):
                self._send(peer, m.OtherCode())
            case m.PoolHello():
                self._pool_hello(peer, event, now)
            case m.Exited():
                self.metrics.restarts += event.replaced
                self.tracker.exited(event)
            case m.Query():
                if client:
                    self._time(client, event.timing, now)
                parts = self.pools, self.registry.workers.values(), self.table.clients.values()
                report = advice.report(self._greet.spec, self.metrics, *parts, staffing)
                self._send(peer, m.Status(report))
            case m.Why() if client:
                self._explain(client, event.span)
            case m.Where():
                marks = self._plan.marks(event.step.share, event.step.first) if client else []
                self._send(peer, m.Marks(event.step, marks))
            case m.Because():
                self._send(event.client, event)
            case m.Scale():
                self._send(peer, self.pools.scale(event))
            case Sampled():
                self._plan.learn(event.need, event.answer)
                self.needs.end(event.need)
            case Tick():
                self.tracker.tick(now)
                self.table.drop_old_marks()
                self._ping_some(now)
                may_shrink = self._plan.affinities.cheap_to_move
                self.pools.tell_demand(self.metrics.totals, len(self.registry.workers), may_shrink)
            case Gone():
                self._forget(peer, now)
            case _:
                # A worker's tasks may have gone with its old connection. A client's hello will
                # say what it lost, and until then its batches go on being made.
                if worker:
                    self.tracker.disconnected(worker, now)
                self._send(peer, self._greet)
        if not isinstance(event, m.Ask | m.Done):
            self._review_staffing(staffing)
        self.dispatcher.dispatch(now)
        return self._out

    def _send(self, peer: bytes, message: Any) -> None:
        self._out.append((peer, message))

    def _join(self, worker: Worker, now: float) -> None:
        if worker.affinity is not None:
            for replaced in list(self.registry.holders.get(worker.affinity, ())):
                self.tracker.disconnected(replaced, now)
        self.registry.add(worker)

    def _review_staffing(self, before: m.Staffing) -> None:
        """Tell the clients when workers come or go, so that they can say what they wait for."""
        if not self.registry.workers:
            self.registry.coming = self.pools.workers_are_coming()
        if self.registry.staffing() != before:
            for client in self.table.clients.values():
                self.table.review(client)
            for pool in self.pools if before == "ready" else ():
                self._send(pool, m.Ping())  # it may have gone with its workers

    def _time(self, client: Client, timing: m.Timing, now: float) -> None:
        self.metrics.advance(now, len(self.registry.workers))
        self.metrics.client(timing)
        client.record(timing)

    def _explain(self, client: Client, batch: Span) -> None:
        sampling = Sample(batch.share.epoch) in self.needs.pending
        workers, peer = self.registry.workers.values(), client.id
        found = advice.obstacle(client, batch, workers, self.registry.staffing(), sampling)
        if isinstance(found, str):
            self._send(peer, m.Because(peer, found))
        else:
            self._send(found.pool, m.Inspect(peer, found.id))

    def _ping_some(self, now: float) -> None:
        """Only a failed send shows that a peer has gone, so all are pinged in rotation."""
        known = self.pools, self.pools.loading, self.table.clients, self.registry.workers
        peers = self._unpinged or [peer for each in known for peer in each]
        for _ in range(min(PINGS_PER_TICK, len(peers))):
            if (peer := peers.pop()) in self.table.clients:
                since, last = self._contact.get(peer, (now, now))
                if now - last < min((now - since) / PING_BACKOFF, RAREST_PING):
                    continue
                self._contact[peer] = since, now
            self._send(peer, m.Ping())
        self._unpinged = peers

    def _forget(self, peer: bytes, now: float) -> None:
        self.pools.leave(peer, self.table.clients.values())
        if client := self.table.clients.get(peer):
            self.table.remove(client)
            self.needs.excuse(client)
        if worker := self.registry.workers.get(peer):
            self.tracker.disconnected(worker, now)

    def _pool_hello(self, peer: bytes, hello: m.PoolHello, now: float) -> None:
        for running in hello.running:  # one that hung before this coordinator began is silent
            if running not in self.registry.workers:
                self.tracker.expect(Worker(running, peer), now)
        # If this pool replaces one that was killed, its workers died with it. A ping finds them.
        if hello.name == OWN_POOL and self.metrics.totals.made:
            for worker in self.registry.workers:
                self._send(worker, m.Ping())
        self.pools.join(peer, hello, self.table.clients.values())
