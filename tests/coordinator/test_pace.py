"""How long runs are, and how much a client is told to ask for."""

import itertools

import numpy as np
import pytest

import dataloader as dl
from dataloader.coordinator.state import Coordinator
from dataloader.plan.shares import Share, Span
from dataloader.torch.plan import SPEC, RequestPlan
from dataloader.transport import messages as m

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


class Blank(dl.RandomDataset):
    """Its batches are large and take no time, so only their bytes can keep a run short."""

    def size(self):
        return 1000

    def next(self, indices):
        return {"data": dl.empty((len(indices), 16 * MIB), np.uint8)}


def test_real_workers_report_the_bytes_that_bound_a_run():
    with dl.Loader(Blank(), 1, workers=1) as loader:
        for _ in itertools.islice(loader, 300):
            assert loader._feed.protocol.pace.renewal * 16 <= 48
