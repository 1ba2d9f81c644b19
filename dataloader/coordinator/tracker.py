"""Ending tasks: they are answered, or overdue, or lost with their worker."""

from collections.abc import Hashable
from itertools import takewhile

import msgspec

from dataloader.coordinator.credits import Ledger
from dataloader.coordinator.needs import Needs, topic
from dataloader.coordinator.pace import Costs
from dataloader.coordinator.records import ANSWERED, ATTEMPTS, SPENT, WAITING, Send, Task, Worker
from dataloader.coordinator.registry import Crew
from dataloader.data.failure import Failure
from dataloader.plan.indexed import Planner
from dataloader.transport import messages as m

MAX_LANE = 1 << 48  # samples; a scan that claims more is not believed
MIN_SECONDS = 1e-9  # costs are divided by


class Supervisor:
    def __init__(
        self,
        greet: m.Greet,
        planner: Planner,
        ledger: Ledger,
        crew: Crew,
        needs: Needs,
        send: Send,
        costs: Costs,
    ) -> None:
        self._live, self._timeout = greet.spec.live, greet.settings.task_timeout
        self._planner, self._ledger, self._crew, self._needs = planner, ledger, crew, needs
        self._send, self._costs = send, costs
        self.doubled: dict[Hashable, Task] = {}  # cuts and topics, with their overdue attempt
        self.absent: dict[bytes, Worker] = {}  # disconnected, and not known to have exited

    def done(self, worker: Worker, done: m.Done, now: float) -> None:
        if not any(task.id == done.task for task in worker.tasks):
            return
        while (task := worker.tasks.popleft()).id != done.task:
            self._end(task)  # a worker keeps to the order, so this one was lost on the way
        self._record(task, done)
        self._answer(task, done)
        self._end(task)
        if worker.overdue:
            worker.overdue = False
            self._take_back(worker)
        self._crew.update(worker)
        self._crew.hear(worker, now)
        for credit in task.run[0] if task.run else ():
            self._ledger.review(credit.client)

    def _record(self, task: Task, done: m.Done) -> None:
        # A run that reached nobody was not made, and says nothing about sizes.
        made = min(done.made, len(task.run)) if done.nbytes else 0
        if made != done.made or done.seconds < MIN_SECONDS:
            done = msgspec.structs.replace(done, made=made, seconds=max(done.seconds, MIN_SECONDS))
        self._costs.record(done)

    def _answer(self, task: Task, done: m.Done) -> None:
        if task.scan and done.scanned and 0 <= done.scanned.have < MAX_LANE:
            self._planner.learn(task.scan, done.scanned)
        nbytes = done.nbytes // max(1, done.made)
        for credits in task.run[: done.made]:
            for credit in credits:
                to = credit.client.recipient
                if to.client in done.unreachable:
                    failure = Failure(f"a worker cannot reach {to.inbox}", service=True)
                    self._ledger.refuse([credit], failure)
                elif credit.status is not SPENT:
                    credit.client.move(credit, ANSWERED, nbytes)
                    credit.made = True
        if done.failure and done.made < len(task.run):
            self._ledger.refuse(task.run[done.made], done.failure)

    def _end(self, task: Task) -> None:
        self._give_up(task)
        for subject in _subjects(task) if self.doubled else ():
            if self.doubled.get(subject) is task:
                del self.doubled[subject]

    def _give_up(self, task: Task) -> None:
        """Stop counting on a task for whatever it has not answered."""
        task.given_up = True
        for credits in task.run:
            for credit in credits:
                if credit.task is task:
                    self._ledger.requeue(credit)
        if task.scan:
            self._needs.end(task.scan, task)

    def _take_back(self, worker: Worker) -> None:
        """An overdue worker has answered, and will go on to its other tasks: do not repeat them."""
        for task in worker.tasks:
            task.given_up = False
            for credits in task.run:
                for credit in credits:
                    if credit.status is WAITING:
                        task.claim(credit)
            if task.scan and topic(task.scan) not in self._needs.pending:
                self._needs.begin(task.scan, task)

    def tick(self, now: float) -> None:
        for worker in self._crew.silent_since(now - min(self._costs.patience(), self._timeout)):
            self._send(worker.id, m.Ping())  # its pool's report of its death may have been lost
            timed_out = now - worker.heard > self._timeout
            if timed_out:
                self._send(worker.pool, m.Kill(worker.id))
            if not self._live and worker.bound is None:
                self._pass_on(worker, timed_out)
        for worker in list(
            takewhile(lambda w: now - w.heard > self._timeout, self.absent.values())
        ):
            self._send(self.absent.pop(worker.id).pool, m.Kill(worker.id))

    def _pass_on(self, worker: Worker, timed_out: bool) -> None:
        """Let others try an overdue worker's tasks. Slow is not dead: it may yet answer."""
        running, *queued = worker.tasks
        if not worker.overdue:
            worker.overdue = True
            self._crew.update(worker)
            for task in queued:
                self._give_up(task)
        subjects = _subjects(running)
        # Two attempts at a time, or one sample that hangs would take every worker with it.
        if not running.given_up and (timed_out or self.doubled.keys().isdisjoint(subjects)):
            self.doubled |= dict.fromkeys(subjects, running)
            self._give_up(running)

    def disconnected(self, worker: Worker, now: float) -> None:
        self._lose(worker)
        self.expect(worker, now)

    def expect(self, worker: Worker, now: float) -> None:
        """A worker that hangs never says hello, so it is killed unless it does in time."""
        worker.heard = now
        self.absent.setdefault(worker.id, worker)

    def _lose(self, worker: Worker) -> None:
        self._crew.remove(worker)
        for task in worker.tasks:
            self._end(task)
        if self._live and worker.epoch is not None:
            self._crew.lost_epochs.update(self._ledger.epochs, [worker.epoch])

    def exited(self, exited: m.Exited) -> None:
        self.absent.pop(exited.worker, None)
        if worker := self._crew.workers.get(exited.worker):
            self._lose(worker)
        cut = exited.cut
        if cut is None or cut not in self._ledger.wanted:
            return
        self._ledger.deaths[cut] += 1
        deaths = self._ledger.deaths[cut]
        # The careful attempt names the sample. If it never does, the batch must still fail.
        if deaths > (ATTEMPTS if exited.doing else 2 * ATTEMPTS):
            where = exited.doing or f"the batch at sample {cut.start} of epoch {cut.epoch}"
            message = f"{deaths} workers in a row were lost on {where}: the last {exited.how}"
            self._ledger.refuse(self._ledger.wanted[cut], Failure(message, index=exited.index))


def _subjects(task: Task) -> list[Hashable]:
    return [topic(task.scan)] if task.scan else [credits[0].cut for credits in task.run]
