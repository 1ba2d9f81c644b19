"""The workers, and which of them should get a task."""

from collections import OrderedDict
from itertools import chain, takewhile

from dataloader.coordinator.pace import Costs
from dataloader.coordinator.records import Reach, Task, Worker
from dataloader.transport.messages import Greet


class Crew:
    def __init__(self, greet: Greet, costs: Costs) -> None:
        self._lanes, self._own, self._costs = greet.spec.lanes, greet.settings.workers, costs
        self._binds = greet.settings.bound
        self.workers: dict[bytes, Worker] = {}
        self.bound: dict[int | None, Worker] = {}  # by lane
        self.busy: OrderedDict[Worker, None] = OrderedDict()  # the longest silent first
        self.lost_epochs: set[int] = set()  # of a live source, whose reader has gone
        # Those with no task and those with one: a second is queued so that none waits.
        self._room: tuple[OrderedDict[Worker, None], ...] = (OrderedDict(), OrderedDict())
        self._laneless: OrderedDict[Worker, None] = OrderedDict()
        self._readers: dict[int, OrderedDict[Worker, None]] = {}

    def add(self, worker: Worker) -> None:
        self.workers[worker.id] = worker
        if worker.bound is not None:
            self.bound[worker.bound] = worker
        self._laneless[worker] = None
        self.update(worker)

    def remove(self, worker: Worker) -> None:
        del self.workers[worker.id]
        self.bound.pop(worker.bound, None)
        self._laneless.pop(worker, None)
        for lane in worker.lanes:
            del self._readers[lane][worker]
        self.update(worker)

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

    def reader(self, lane: int, reach: Reach = None) -> Worker | None:
        """The worker for a lane's next task: one that has it open, unless another is worth it."""
        assert self._lanes
        if self._binds:
            return self.bound.get(lane)
        readers = self._readers.setdefault(lane, OrderedDict())
        if self._lanes.live and readers:
            return next((worker for worker in readers if worker.within(reach)), None)
        best = next((w for w in readers if not w.overdue and w.within(reach)), None)
        if best and len(best.lanes) > 1 and self._is_covered(lane, best, reach):
            self._take(lane, best)  # its other lanes need it more
            return self.reader(lane, reach)
        if best:
            readers.move_to_end(best)  # they take turns
            settled = len(best.lanes) == 1 and not self._laneless
            if settled or not best.tasks:
                return best
        other = self._least_needed(reach)
        if best is None or other is None:
            return best or (other and self._give(lane, other))
        if len(best.lanes) > 1 and self._duties(other) + 1 < self._duties(best):
            self._take(lane, best)
            return self._give(lane, other)
        # Everyone who shares a lane must read or skip all of it, which pays only if that is cheap.
        cheap = self._lanes.skips and self._lanes.sized and not self._lanes.window
        transforming = self._costs.seconds - self._costs.reading
        if not other.lanes and (cheap or transforming > self._costs.reading):
            return self._give(lane, other)
        return best

    def _is_covered(self, lane: int, worker: Worker, reach: Reach = None) -> bool:
        """Whether the lane would go on without this worker."""
        return any(
            w is not worker and not w.overdue and w.within(reach) for w in self._readers[lane]
        )

    def _duties(self, worker: Worker) -> int:
        return sum(not self._is_covered(lane, worker) for lane in worker.lanes)

    def _least_needed(self, reach: Reach) -> Worker | None:
        if spare := next((w for w in self._laneless if not w.overdue and w.within(reach)), None):
            return spare
        assert self._lanes
        if len(self.workers) > 2 * self._lanes.count:  # too many to search, and they share anyway
            return self.free(reach)
        able = (w for w in self.workers.values() if not w.overdue and w.within(reach))
        return min(able, key=self._duties, default=None)

    def _give(self, lane: int, worker: Worker) -> Worker:
        self._laneless.pop(worker, None)
        worker.lanes.add(lane)
        self._readers[lane][worker] = None
        return worker

    def _take(self, lane: int, worker: Worker) -> None:
        worker.lanes.remove(lane)
        del self._readers[lane][worker]
