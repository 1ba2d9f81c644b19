"""The workers: who is there, who has room for a task, and who holds which affinity."""

from collections import OrderedDict
from itertools import chain, takewhile

from dataloader.coordinator.pace import Costs
from dataloader.coordinator.records import Reach, Task, Worker
from dataloader.transport.messages import Staffing

WorkerSet = OrderedDict[Worker, None]


class WorkerRegistry:
    """`own` is how many workers the service starts by itself."""

    def __init__(self, own: int, costs: Costs) -> None:
        self._own, self._costs = own, costs
        self.workers: dict[bytes, Worker] = {}
        self.busy = WorkerSet()  # the longest silent first
        self.holders: dict[int, WorkerSet] = {}  # by affinity
        self.unattached = WorkerSet()  # those that hold none
        self.coming = own > 0  # a pool is loading the pipeline, or starting workers
        self.lost_epochs: set[int] = set()  # of a live source, whose reader has gone
        # Those with no task and those with one: a second is queued so that none waits.
        self._room = WorkerSet(), WorkerSet()

    def add(self, worker: Worker) -> None:
        self.workers[worker.id] = worker
        self.unattached[worker] = None
        if worker.affinity is not None:
            self.give(worker.affinity, worker)
        self.update(worker)

    def remove(self, worker: Worker) -> None:
        del self.workers[worker.id]
        self.unattached.pop(worker, None)
        for affinity in list(worker.holds):
            self.take(affinity, worker)
        self.update(worker)

    def give(self, affinity: int, worker: Worker) -> None:
        self.unattached.pop(worker, None)
        worker.holds.add(affinity)
        self.holders.setdefault(affinity, WorkerSet())[worker] = None

    def take(self, affinity: int, worker: Worker) -> None:
        worker.holds.remove(affinity)
        del self.holders[affinity][worker]
        if not self.holders[affinity]:
            del self.holders[affinity]

    def staffing(self) -> Staffing:
        return "ready" if self.workers else "starting" if self.coming else "none"

    def update(self, worker: Worker) -> None:
        """Call this when a worker's tasks or `overdue` have changed."""
        present = worker.id in self.workers
        for tasks, workers in enumerate(self._room):
            if present and len(worker.tasks) == tasks and not worker.overdue:
                workers[worker] = None
            else:
                workers.pop(worker, None)
        if not (present and worker.tasks):
            self.busy.pop(worker, None)

    def assign(self, worker: Worker, task: Task, now: float) -> None:
        worker.tasks.append(task)
        worker.epoch = task.span.share.epoch
        if worker not in self.busy:
            self.hear(worker, now)
        self.update(worker)

    def hear(self, worker: Worker, now: float) -> None:
        """The worker's first task has begun, or moved."""
        if worker.tasks:
            worker.heard, self.busy[worker] = now, None
            self.busy.move_to_end(worker)

    def silent_since(self, time: float) -> list[Worker]:
        return list(takewhile(lambda worker: worker.heard < time, self.busy))

    def expected(self) -> int:
        """How many workers to plan for. Before the first batch, our own may still be starting."""
        present = len(self.workers)
        return present if present and self._costs.nbytes else max(present, self._own)

    def free(self, reach: Reach = None) -> Worker | None:
        """The worker with the most room. Until a batch's size is known, each gets only one."""
        idle, single = self._room
        roomy = chain(idle, single if self._costs.nbytes else ())
        return next((worker for worker in roomy if worker.within(reach)), None)
