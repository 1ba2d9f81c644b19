"""The workers, and which of them should get a task."""

from collections import OrderedDict

from dataloader.coordinator.pace import Costs
from dataloader.coordinator.records import Worker
from dataloader.pipeline.spec import Lanes


class Crew:
    def __init__(self, lanes: Lanes | None, costs: Costs) -> None:
        self._lanes, self._costs = lanes, costs
        self.workers: dict[bytes, Worker] = {}
        self.busy: set[Worker] = set()
        # Those with no task and those with one: a second is queued so that none waits.
        self._room: tuple[OrderedDict[Worker, None], ...] = (OrderedDict(), OrderedDict())
        self._laneless: OrderedDict[Worker, None] = OrderedDict()
        self._readers: dict[int, OrderedDict[Worker, None]] = {}

    def add(self, worker: Worker) -> None:
        self.workers[worker.id] = worker
        self._laneless[worker] = None
        self.update(worker)

    def remove(self, worker: Worker) -> None:
        del self.workers[worker.id]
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
        (self.busy.add if present and worker.tasks else self.busy.discard)(worker)

    def free(self) -> Worker | None:
        """The worker with the most room. Until a batch's size is known, each gets only one."""
        idle, single = self._room
        return next(iter(idle or (single if self._costs.nbytes else ())), None)

    def reader(self, lane: int) -> Worker | None:
        """The worker for a lane's next task: one that has it open, unless another is worth it."""
        assert self._lanes
        readers = self._readers.setdefault(lane, OrderedDict())
        best = next((w for w in readers if not w.overdue or self._lanes.live), None)
        if best:
            readers.move_to_end(best)  # they take turns
            if self._lanes.live or not best.tasks:
                return best
        other = self._least_lanes()
        if best is None or other is None:
            return best or (other and self._give(lane, other))
        if len(other.lanes) + 1 < len(best.lanes):
            best.lanes.remove(lane)
            del readers[best]
            return self._give(lane, other)
        # Everyone who shares a lane must read or skip all of it, which pays only if that is cheap.
        cheap = self._lanes.skips and self._lanes.sized and not self._lanes.window
        transforming = self._costs.seconds - self._costs.reading
        if not other.lanes and (cheap or transforming > self._costs.reading):
            return self._give(lane, other)
        return best

    def _least_lanes(self) -> Worker | None:
        if spare := next((w for w in self._laneless if not w.overdue), None):
            return spare
        assert self._lanes
        if len(self.workers) > 2 * self._lanes.count:  # too many to search, and they share anyway
            return self.free()
        able = (worker for worker in self.workers.values() if not worker.overdue)
        return min(able, key=lambda worker: len(worker.lanes), default=None)

    def _give(self, lane: int, worker: Worker) -> Worker:
        self._laneless.pop(worker, None)
        worker.lanes.add(lane)
        self._readers[lane][worker] = None
        return worker
