"""The coordinator's rules. Events and the time go in, instructions come out; there is no I/O.

1. A batch is made only against a credit, and counts against its client until that is spent.
2. A cut's bytes are the same whoever makes it, so any attempt may answer it, and the first wins.
3. An attempt that is lost, cut short or overdue returns its credits to the front of the queue.
4. Nothing here is durable. A peer that we do not know is greeted, and tells us what it needs.

This file only routes events. A credit is entered in the `Ledger`, the `Dispatcher` puts it in a
task for one of the `Crew`, and the `Supervisor` sees that task to its end.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from dataloader.coordinator import advice
from dataloader.coordinator.credits import Ledger
from dataloader.coordinator.dispatcher import Dispatcher
from dataloader.coordinator.metrics import Books, Totals
from dataloader.coordinator.needs import Needs
from dataloader.coordinator.pace import Costs
from dataloader.coordinator.records import Client, Worker
from dataloader.coordinator.registry import Crew
from dataloader.coordinator.tracker import Supervisor
from dataloader.plan.indexed import Planner
from dataloader.plan.interface import Sample
from dataloader.plan.steps import Cut
from dataloader.transport import messages as m

OWN_POOL = "local"
PINGS_PER_TICK = 64
DEMAND_EVERY = 0.4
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
        self._greet, self._planner = greet, planner
        self._out: list[Instruction] = []
        self.costs, self.needs = Costs(), Needs()
        self.crew = Crew(greet, self.costs)
        self.ledger = Ledger(greet.spec, planner, self.costs, self.crew, self._send)
        parts = greet, planner, self.ledger, self.crew, self.needs, self._send
        self.dispatcher = Dispatcher(*parts)
        self.supervisor = Supervisor(*parts, self.costs)
        self.books, self._told = Books(), Totals()
        self.pools: dict[bytes, m.PoolHello] = {}
        self._sizes: dict[str, int] = {}  # by name, so that a replaced pool gets its size back
        self._data_ports: dict[bytes, m.DataPort] = {}
        self._unpinged: list[bytes] = []

    def handle(self, peer: bytes, event: Any, now: float) -> list[Instruction]:
        """`event` is a message from `peer`, None for a new connection, or one of the above."""
        self._out = []
        client, worker = self.ledger.clients.get(peer), self.crew.workers.get(peer)
        match event:
            case m.Ask() if client:
                self._time(client, event.timing, now)
                self.ledger.ask(client, event)
            case m.Done() if worker:
                self.books.advance(now, len(self.crew.workers))
                self.books.task(event)
                worker.memory = event.memory or worker.memory
                self.supervisor.done(worker, event, now)
            case m.Busy() if worker:
                self.crew.hear(worker, now)
            case m.ClientHello():
                self.ledger.hello(peer, event)
                self._announce([self.ledger.clients[peer]])
            case m.Reach() if client:
                client.reach = frozenset(event.pools)
                self.ledger.review(client)
            case m.WorkerHello():
                self.supervisor.absent.pop(peer, None)
                if not worker:
                    self._join(Worker(peer, event.pool, event.lane), now)
            case m.PoolHello():
                self._pool_hello(peer, event, now)
            case m.Exited():
                self.books.restarts += event.replaced
                self.supervisor.exited(event)
            case m.Query():
                if client:
                    self._time(client, event.timing, now)
                parts = self.pools, self.crew.workers.values(), self.ledger.clients.values()
                self._send(peer, m.Status(advice.report(self._greet.spec, self.books, *parts)))
            case m.Why() if client:
                self._explain(client, event.cut)
            case m.Because():
                self._send(event.client, event)
            case m.Scale():
                self._scale(peer, event)
            case Sampled():
                self._planner.learn(event.need, event.answer)
                self.needs.end(event.need)
            case Tick():
                self.supervisor.tick(now)
                self._ping_some()
                self._tell_demand()
            case Gone():
                self._forget(peer, now)
            case _:
                # A worker's tasks may have gone with its old connection. A client's hello will
                # say what it lost, and until then its batches go on being made.
                if worker:
                    self.supervisor.disconnected(worker, now)
                self._send(peer, self._greet)
        self.dispatcher.dispatch(now)
        return self._out

    def _send(self, peer: bytes, message: Any) -> None:
        self._out.append((peer, message))

    def _join(self, worker: Worker, now: float) -> None:
        if replaced := self.crew.bound.get(worker.bound):
            self.supervisor.disconnected(replaced, now)
        self.crew.add(worker)
        if worker.bound is not None:  # clients may be waiting for its lane
            self.ledger.turns.update(dict.fromkeys(self.ledger.clients.values()))

    def _time(self, client: Client, timing: m.Timing, now: float) -> None:
        self.books.advance(now, len(self.crew.workers))
        self.books.client(timing)
        client.waited += timing.waited
        client.elapsed += timing.elapsed

    def _tell_demand(self) -> None:
        lately, lanes = self.books.totals.since(self._told), self._greet.spec.lanes
        # Each worker must have had its say, or slow batches would look like idleness.
        if (
            lately.elapsed
            and lately.clock > DEMAND_EVERY
            and lately.made >= 2 * len(self.crew.workers)
        ):
            self._told = self.books.totals.since(Totals())
            may_shrink = not lanes or (lanes.skips and not lanes.live)  # else a lane is read again
            for pool, hello in self.pools.items():
                if hello.auto:
                    self._send(pool, m.Demand(lately.waiting, lately.idle, may_shrink))

    def _explain(self, client: Client, cut: Cut) -> None:
        sampling = Sample(cut.epoch) in self.needs.pending
        found = advice.obstacle(client.credits.get(cut), self.crew.workers.values(), sampling)
        peer = client.recipient.client
        if isinstance(found, str):
            self._send(peer, m.Because(peer, found))
        else:
            self._send(found.pool, m.Inspect(peer, found.id))

    def _ping_some(self) -> None:
        """Only a failed send shows that a peer has gone, so all are pinged in rotation."""
        peers = self._unpinged or [*self.pools, *self.ledger.clients, *self.crew.workers]
        for _ in range(min(PINGS_PER_TICK, len(peers))):
            self._send(peers.pop(), m.Ping())
        self._unpinged = peers

    def _forget(self, peer: bytes, now: float) -> None:
        self.pools.pop(peer, None)
        if self._data_ports.pop(peer, None):
            self._announce(self.ledger.clients.values())
        if client := self.ledger.clients.get(peer):
            self.ledger.remove(client)
            self.needs.excuse(client)
        if worker := self.crew.workers.get(peer):
            self.supervisor.disconnected(worker, now)

    def _pool_hello(self, peer: bytes, hello: m.PoolHello, now: float) -> None:
        for running in hello.running:  # one that hung before we started will never say hello
            if running not in self.crew.workers:
                self.supervisor.expect(Worker(running, peer), now)
        if hello.name == OWN_POOL and self.books.totals.made:  # the last one's workers died
            for worker in self.crew.workers:
                self._send(worker, m.Ping())
        self.pools[peer] = hello
        if hello.data_port:
            self._data_ports[peer] = hello.data_port
            self._announce(self.ledger.clients.values())
        if hello.name == OWN_POOL and not hello.auto:
            self._sizes.setdefault(OWN_POOL, hello.workers)  # it may have been scaled before us
        size = self._sizes.get(hello.name)
        if size is not None and (hello.auto or size != hello.workers):
            hello.auto = False
            self._send(peer, m.Scale(size))

    def _announce(self, clients: Iterable[Client]) -> None:
        pools = m.Pools(list(self._data_ports.values()))
        for client in clients:
            if client.reach is not None:
                self._send(client.recipient.client, pools)

    def _scale(self, peer: bytes, scale: m.Scale) -> None:
        names = {pool.name for pool in self.pools.values()}
        if self._greet.settings.workers:
            names.add(OWN_POOL)  # even while it is starting
        chosen = names if scale.pool is None else names & {scale.pool}
        self._sizes |= dict.fromkeys(chosen, scale.workers)
        for pool, hello in self.pools.items():
            if hello.name in chosen:
                hello.auto = False
                self._send(pool, m.Scale(scale.workers))
        self._send(peer, m.Scaled(sorted(chosen)))
