"""Making batches in the trainer's own thread, for `workers=0`."""

import time
from collections import deque
from functools import partial

from dataloader.client.clock import Clock
from dataloader.client.cursor import Cursor, Due
from dataloader.client.interface import Feed
from dataloader.coordinator import advice
from dataloader.coordinator.metrics import Metrics
from dataloader.data.context import keeping_generators
from dataloader.data.failure import Failed, Failure, Notice
from dataloader.errors import ConfigError
from dataloader.execute.frozen import FrozenPipeline
from dataloader.execute.maker import PipelineMaker
from dataloader.plan import plan_for
from dataloader.plan.indexed import run_sampler
from dataloader.plan.interface import Length, Needed
from dataloader.plan.orders import Mark, Order, Sample, Scan
from dataloader.plan.shares import Share, Span
from dataloader.transport import messages as m
from dataloader.transport.codec import Arena
from dataloader.transport.leases import Lease
from dataloader.transport.parcels import Parcel, by_batch
from dataloader.transport.reports import Report, SlowBatch

TIDY_EVERY = 64  # the plan drops its old marks once in so many batches


class InlineFeed(Feed):
    """Makes each batch when it is due, with the plan and the maker that a service would use."""

    thread_safe = False

    def __init__(self, frozen: FrozenPipeline) -> None:
        self._sampling = frozen.load("sampling")
        self._plan = plan_for(frozen.spec, lambda: self._sampling[0])
        self._maker = PipelineMaker(frozen)
        self._maker.start()
        self.clock, self._metrics = Clock(), Metrics()
        self.notices: deque[Notice] = deque()
        self._opened: Share | None = None  # the latest share whose downloads were begun
        self._seconds: dict[str, float] = {}  # by stage, for the batch being made

    def close(self) -> None:
        self._maker.stop()

    def marks(self, step: Span, wait: bool) -> list[Mark]:
        return self._plan.marks(step.share, step.first)

    def report(self) -> Report:
        self._metrics.client(self.clock.lap())
        return advice.report(self._spec, self._metrics, {}, (), (), inline=True)

    def scale(self, workers: int) -> None:
        raise ConfigError("this loader runs inline (workers=0), and has no pool to scale")

    def due(self, cursor: Cursor) -> Due:
        began, self._seconds = time.monotonic(), {}
        self._plan.learnt.keep([cursor.share.epoch])
        if not cursor.taken % TIDY_EVERY:
            self._plan.remember(cursor.marks.values())
            self._plan.keep_marks([Span(cursor.share, cursor.number)])
        try:
            number, parcel = keeping_generators(partial(self._make, cursor), self._maker.borrowed)
        finally:
            self.notices += self._maker.notices
            self._maker.notices.clear()
        self.clock.waited(began)
        self._metrics.advance(now := time.monotonic(), 0)
        self._metrics.client(self.clock.lap())
        if parcel:
            start, seconds = cursor.share.start(number, self._spec.batch_size), now - began
            stages = self._seconds
            slowest = SlowBatch(cursor.share.epoch, start, seconds)
            done = m.Done(0, 1, seconds=seconds, stages=stages, slowest=slowest)
            done.slowed_by = self._maker.slowed_by
            self._metrics.task(done)
        return number, parcel

    def _make(self, cursor: Cursor) -> Due:
        """Ask the plan for the batch's order, and do here whatever it needs to learn first."""
        share, number, steps = cursor.share, cursor.number, self._steps
        self._plan.retry(share)
        if share != self._opened:
            self._opened = share
            self._maker.prefetch(self._plan.openings(share, number))
        while (end := steps.end(share)) is None or number < end:
            began = time.monotonic()
            answer = self._plan.orders(share, range(number, number + 1))
            match answer:
                case Length():
                    steps.lengths[answer.epoch] = answer.samples
                case Failure():
                    raise answer.error()
                case Needed([Scan() as scan, *_]):
                    watch = self._maker.begin_task(scan.marks)
                    self._plan.learn(scan, self._maker.scan(scan))
                    watch.lap(self._maker.reading)
                    self._charge(watch.seconds)
                case Needed([Sample() as need]):
                    self._plan.learn(need, run_sampler(self._spec, *self._sampling, need.epoch))
                    self._charge({"planning": time.monotonic() - began})
                case [Order() as order]:
                    return number, self._write(order)
        return number, None

    def _charge(self, stages: dict[str, float]) -> None:
        """Add these seconds to those that the batch has spent in each stage."""
        self._seconds |= {name: self._seconds.get(name, 0) + took for name, took in stages.items()}

    def _write(self, order: Order) -> Parcel:
        arena, watch = Arena(), self._maker.begin_task(order.marks)
        try:
            self._maker.write(order, 0, 1, arena)
        except Failed as failed:
            # The real exception, with its frames, is what a debugger wants.
            error, cause = failed.failure.error(), failed.__cause__
            raise error from cause or error.__cause__
        watch.lap("sending")
        self._charge(watch.seconds)
        parcel = Parcel(Lease(arena.buffer), arena.parts[0], order.span.numbers)
        parcel.marks = by_batch(self._maker.marks)
        self._plan.remember(mark for _, mark in self._maker.marks)
        return parcel
