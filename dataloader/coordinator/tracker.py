"""Ending tasks: they are answered, or overdue, or lost with their worker."""

from collections import Counter
from collections.abc import Hashable
from itertools import takewhile

import msgspec

from dataloader.coordinator.credits import CreditTable
from dataloader.coordinator.needs import Needs
from dataloader.coordinator.pace import Costs
from dataloader.coordinator.records import ATTEMPTS, Send, Task, Worker
from dataloader.coordinator.registry import WorkerRegistry
from dataloader.data.failure import Failure
from dataloader.plan.interface import Plan
from dataloader.plan.shares import Span
from dataloader.transport import messages as m

MIN_SECONDS = 1e-9  # a task's time is never taken as 0, because the pace divides by it


class Tracker:
    def __init__(
        self,
        greet: m.Greet,
        plan: Plan,
        table: CreditTable,
        registry: WorkerRegistry,
        needs: Needs,
        send: Send,
        costs: Costs,
    ) -> None:
        self._live, self._timeout = greet.spec.live, greet.settings.task_timeout
        self._plan, self._table, self._registry, self._needs = plan, table, registry, needs
        self._send, self._costs = send, costs
        # The batches and scans that are open to a second attempt, each with the overdue first one.
        self.doubled: dict[Hashable, Task] = {}
        self.absent: dict[bytes, Worker] = {}  # disconnected, and not known to have exited

    def done(self, worker: Worker, done: m.Done, now: float) -> None:
        if not any(task.id == done.task for task in worker.tasks):
            return
        while (task := worker.tasks.popleft()).id != done.task:
            self._end(task)  # a worker keeps to the order, so this one was lost on the way
        self._record(task, done)
        if task.given_up:
            self._take_back(task)
        self._answer(task, done)
        self._end(task)
        if worker.overdue:
            worker.overdue = False
            for later in worker.tasks:
                self._take_back(later)
        self._registry.update(worker)
        self._registry.hear(worker, now)
        for credits in task.credits:
            self._table.review(credits.client)

    def _record(self, task: Task, done: m.Done) -> None:
        # A run that reached nobody was not made, and says nothing about sizes.
        made = min(done.made, task.span.count) if done.nbytes and not task.scan else 0
        if made != done.made or done.seconds < MIN_SECONDS:
            done = msgspec.structs.replace(done, made=made, seconds=max(done.seconds, MIN_SECONDS))
        self._costs.record(done)

    def _answer(self, task: Task, done: m.Done) -> None:
        self._plan.remember(done.marks if self._table.clients else ())
        for client in self._table.clients.values() if done.notices else ():
            # Every rank counts damaged shards. One is enough to log a sample.
            one = client.hello.rank == task.span.share.rank
            if notices := [notice for notice in done.notices if one or notice.kind == "shard"]:
                self._send(client.id, m.Notices(notices))
        if task.scan and done.scanned:
            self._plan.learn(task.scan, done.scanned)
        numbers, made = task.span.numbers, min(done.made, task.span.count)
        for credits in task.credits:
            for sent in credits.running_in(task, numbers[:made]):
                if (why := done.unreachable.get(credits.client.id)) is None:
                    credits.answer(sent, done.nbytes // made)
                else:
                    message = f"a worker cannot reach {credits.client.recipient.inbox}: {why}"
                    failure = Failure(message, service=True)
                    self._table.refuse(credits, sent, failure, undelivered=True)
            if done.failure:
                for failed in credits.running_in(task, numbers[made : made + 1]):
                    self._table.refuse(credits, failed, done.failure)

    def _end(self, task: Task) -> None:
        self._give_up(task)
        for subject in _subjects(task) if self.doubled else ():
            if self.doubled.get(subject) is task:
                del self.doubled[subject]

    def _give_up(self, task: Task) -> None:
        """Stop counting on a task for whatever it has not answered."""
        task.given_up = True
        for credits in task.credits:
            for unanswered in credits.running_in(task, task.span.numbers):
                self._table.requeue(credits, unanswered)
        if task.scan:
            self._needs.end(task.scan, task)

    def _take_back(self, task: Task) -> None:
        """An overdue worker has answered after all, so nobody else need start on its task."""
        task.given_up = False
        for credits, rewinds in task.credits.items():
            if credits.rewinds == rewinds:
                credits.start(task)
        if task.scan and task.scan.topic not in self._needs.pending:
            self._needs.begin(task.scan, task)

    def tick(self, now: float) -> None:
        for worker in self._registry.silent_since(now - min(self._costs.patience(), self._timeout)):
            self._send(worker.id, m.Ping())  # its pool's report of its death may have been lost
            timed_out = now - worker.heard > self._timeout
            if timed_out:
                self._send(worker.pool, m.Kill(worker.id))
            if not self._plan.affinities.exclusive:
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
            self._registry.update(worker)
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
        """Have a worker killed unless it says hello within `task_timeout`, as a hung one won't."""
        worker.heard = now
        self.absent.setdefault(worker.id, worker)

    def _lose(self, worker: Worker) -> None:
        self._registry.remove(worker)
        for task in worker.tasks:
            self._end(task)
        if self._live and worker.epoch is not None:
            self._registry.lost_epochs.update(self._table.epochs, [worker.epoch])

    def exited(self, exited: m.Exited) -> None:
        self.absent.pop(exited.worker, None)
        if worker := self._registry.workers.get(exited.worker):
            self._lose(worker)
        if (span := exited.span) is None:
            return
        for number in span.numbers:
            if not (wanting := self._table.wanting(batch := Span(span.share, number))):
                continue
            deaths = self._table.deaths.setdefault(span.share, Counter())
            deaths[number] += 1
            # The careful attempt names the sample. If it never does, the batch must still fail.
            if deaths[number] > (ATTEMPTS if exited.doing else 2 * ATTEMPTS):
                where = exited.doing or f"batch {number} of epoch {span.share.epoch}"
                lost = f"{deaths[number]} workers in a row were lost on {where}"
                failure = Failure(f"{lost}: the last {exited.how}", index=exited.index)
                for credits in wanting:
                    self._table.refuse(credits, batch.numbers, failure)


def _subjects(task: Task) -> list[Hashable]:
    return [task.scan.topic] if task.scan else [(task.span.share, n) for n in task.span.numbers]
