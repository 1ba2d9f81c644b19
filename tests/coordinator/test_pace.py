"""How long runs are, and how much a client is told to ask for."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from dataloader.coordinator.pace import Costs
from dataloader.coordinator.records import Client
from dataloader.coordinator.state import Coordinator
from dataloader.execute.interface import Maker
from dataloader.plan.orders import Order
from dataloader.plan.shares import Share, Span
from dataloader.torch.plan import SPEC, RequestPlan
from dataloader.transport import messages as m
from dataloader.transport.address import Address
from dataloader.transport.shm.inbox import Inbox
from dataloader.workers.crash_record import CrashRecord
from dataloader.workers.worker import WorkerLoop

MIB = 1 << 20
STARVED, FED = m.Timing(waited=0.5, elapsed=1), m.Timing(waited=0, elapsed=1)


class DropIn:
    """A coordinator of torch's requests, whose workers report the costs that `window` is given."""

    def __init__(self, workers, timing):
        self.coordinator = Coordinator(m.Greet(0, SPEC, m.Settings()), RequestPlan(workers))
        self.workers, self.timing = workers, timing
        self.tasks, self.asked, self.spent = [], 0, 0
        for slot in range(workers):
            self.tell(bytes([slot]), m.WorkerHello(b"pool", affinity=slot))
        self.tell(b"client", m.ClientHello("", 1, None, 1 << 60, signature=SPEC.signature))

    def tell(self, peer, message):
        for to, answer in self.coordinator.handle(peer, message, 0):
            if isinstance(answer, m.Pace):
                self.pace = answer
            elif isinstance(answer, m.Make):
                self.tasks.append((to, answer))

    def spans(self, start, stop):
        shares = (Share(0, slot) for slot in range(self.workers))
        return [Span(share, start, stop - start) for share in shares if stop > start]

    def window(self, size, seconds, slab=0, allocating=0):
        """Ask for a whole window at once, as at an epoch's start. Return its runs' lengths."""
        stop = self.asked + self.pace.window // self.workers
        ask = m.Ask(self.spans(self.asked, stop), self.spans(self.spent, self.asked), self.timing)
        self.spent, self.asked, runs = self.asked, stop, []
        self.tell(b"client", ask)
        while self.tasks:
            worker, task = self.tasks.pop(0)
            runs.append(made := task.order.span.count)
            done = m.Done(task.task, made, max(slab, made * size), made * seconds + allocating)
            done.filled, done.allocating = made * size, allocating
            self.tell(worker, done)
        return runs

    def settled(self, *costs, **slabs):
        return [self.window(*costs, **slabs) for _ in range(12)][-1]


@pytest.mark.parametrize("workers", [2, 3, 8])
@pytest.mark.parametrize("size", [1, 5, 19, 40])
def test_no_worker_is_given_a_whole_renewal_in_one_run(workers, size):
    assert max(DropIn(workers, STARVED).settled(size * MIB, 0.0001)) * size <= 48


def test_large_batches_travel_together_only_for_a_trainer_that_waits():
    assert set(DropIn(2, STARVED).settled(19 * MIB, 0.005)) == {2}
    assert set(DropIn(2, FED).settled(19 * MIB, 0.005)) == {1}


@pytest.mark.parametrize("slabs", [{"slab": 200 * MIB}, {"allocating": 0.1}])
def test_neither_an_oversized_slab_nor_a_new_one_shortens_runs(slabs):
    service = DropIn(2, STARVED)
    assert set(service.settled(5 * MIB, 0.002)) == {8}
    assert set(service.settled(5 * MIB, 0.002, **slabs)) == {8}


def test_runs_stay_long_when_they_have_only_lessened_the_wait():
    service = DropIn(2, m.Timing(waited=0.26, elapsed=1))
    assert set(service.settled(19 * MIB, 0.005)) == {2}
    service.timing = m.Timing(waited=2, elapsed=10)
    assert set(service.settled(19 * MIB, 0.005)) == {2}
    service.timing = m.Timing(waited=0, elapsed=100)
    assert set(service.settled(19 * MIB, 0.005)) == {1}


class Blank(Maker):
    def write(self, order, at, count, arena, careful=False):
        arena.write(arena.allocate((MIB,), np.dtype(np.uint8)))
        return 1


def test_a_worker_tells_its_batches_from_their_slab(address):
    sent = []
    with closing(Inbox(Address.parse(address).new_inbox())) as inbox:
        link, hello = SimpleNamespace(send=sent.append), m.WorkerHello(b"pool", affinity=0)
        worker = WorkerLoop(Blank(SPEC), CrashRecord(), link, hello, "")
        for span in Span(Share(0), 0), Span(Share(0), 1, 3), Span(Share(0), 4):
            worker._do(m.Make(span.first, Order(span), [m.Recipient(b"client", inbox.path)]))
            while not list(inbox.receive(1, [])):
                pass
            inbox.release()
        worker._outboxes[inbox.path].close()
    _, long, short = [message for message in sent if isinstance(message, m.Done)]
    assert 0 < long.allocating < long.seconds
    assert short.nbytes == long.nbytes >= 3 * MIB
    assert short.filled == pytest.approx(MIB, rel=0.01)


@pytest.mark.parametrize(
    ("seconds", "starved", "run"), [(0.05, True, 4), (0.05, False, 1), (1, True, 1)]
)
def test_a_waiting_trainer_gets_runs_from_each_lane_unless_batches_are_slow(seconds, starved, run):
    lanes = 8
    costs = Costs(lanes, depth=2)
    costs.record(m.Done(0, 1, 1000, seconds))
    client = Client(None, m.ClientHello("", 1, None, 1 << 60), spent=1000, starved=starved)
    pace, _ = costs.pace(client, workers=2, clients=1)
    assert -(-pace.renewal // lanes) == run
