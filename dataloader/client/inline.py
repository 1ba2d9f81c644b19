"""Filling a queue in this process, for `workers=0`."""

import time
from typing import Any

from dataloader.client.clock import Clock
from dataloader.client.queue import Queue
from dataloader.coordinator import advice
from dataloader.coordinator.metrics import Books
from dataloader.data.context import generators_kept
from dataloader.data.failure import Failed, Failure
from dataloader.data.timing import Stopwatch
from dataloader.execute.frozen import Bundle
from dataloader.execute.maker import Maker
from dataloader.execute.runs import run_scan, write_run
from dataloader.plan.indexed import run_sampler
from dataloader.plan.interface import Length, Order, Sample, Scan
from dataloader.plan.stream.lanes import planner_for
from dataloader.transport import messages as m
from dataloader.transport.codec import Arena
from dataloader.transport.reports import Report
from dataloader.transport.shm.inbox import Loan, Parcel


class InlineFeed:
    """Makes each batch when it is due, with the planner and maker that a service would use."""

    def __init__(self, bundle: Bundle) -> None:
        self.spec = bundle.spec
        self._order = bundle.load("order")
        self._planner = planner_for(self.spec, lambda: self._order[0])
        self._maker = Maker(self.spec, bundle.load, bundle.settings.threads)
        self._epoch = 0
        self.clock, self._books = Clock(), Books()

    def report(self, queue: Queue) -> Report:
        self._books.client(self.clock.lap())
        return advice.report(self.spec, self._books, {}, (), (), inline=True)

    def refill(self, queue: Queue) -> None:
        if queue.position.epoch != self._epoch:
            for epoch in range(self._epoch, min(queue.position.epoch, self._epoch + 1024)):
                self._planner.forget(epoch)
            self._epoch = queue.position.epoch

    def wait(self, queue: Queue, timeout: float | None) -> None:
        began, self._maker.watch = time.monotonic(), Stopwatch()
        with generators_kept():
            queue.ask(urgent=True)
            while not queue.due():
                self._work(queue)
                queue.ask(urgent=True)
        self.clock.waited(began)
        self._books.advance(now := time.monotonic(), 0)
        self._books.client(self.clock.lap())
        if (due := queue.due()) and (cut := due[0].cut):
            stages, slowest = self._maker.watch.seconds, (now - began, cut)
            self._books.task(m.Done(0, 1, seconds=now - began, stages=stages, slowest=slowest))

    def _work(self, queue: Queue) -> None:
        cut = queue.summary()[0][0]
        plan, watch = self._planner.plan(cut), self._maker.watch
        watch.lap("planning")  # or a slow sampler would be taken for slow reads
        match plan:
            case Order():
                queue.answer(cut, self._make(plan))
                watch.lap("sending")
            case Length():
                queue.learn_length(plan.epoch, plan.samples)
            case Failure():
                queue.answer(cut, plan)
                self._planner.retry(cut.epoch)
            case [Scan() as need, *_]:
                self._planner.learn(need, run_scan(self._maker, need))
                watch.lap(self._maker.reading)
            case [Sample() as need]:
                self._planner.learn(need, run_sampler(self.spec, *self._order, need.epoch))

    def _make(self, order: Order) -> Any:
        arena = Arena()
        try:
            (written,) = write_run(self._maker, [order], arena)
        except Failed as failed:
            # The real exception, with its frames, is what a debugger wants.
            error, cause = failed.failure.error(), failed.__cause__
            raise error from cause or error.__cause__
        return Parcel(Loan(arena.buffer, set()), written)
