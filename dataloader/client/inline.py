"""Making batches in the trainer's own thread, for `workers=0`."""

import time
from functools import partial

from dataloader.client.clock import Clock
from dataloader.client.cursor import Cursor, Due
from dataloader.coordinator import advice
from dataloader.coordinator.metrics import Metrics
from dataloader.data.context import keeping_generators
from dataloader.data.failure import Failed, Failure
from dataloader.data.timing import Stopwatch
from dataloader.execute.frozen import FrozenPipeline
from dataloader.execute.maker import PipelineMaker
from dataloader.plan import plan_for
from dataloader.plan.indexed import run_sampler
from dataloader.plan.interface import Length, Needed
from dataloader.plan.orders import Order, Sample, Scan
from dataloader.plan.shares import Steps
from dataloader.transport import messages as m
from dataloader.transport.codec import Arena
from dataloader.transport.parcels import Lease, Parcel
from dataloader.transport.reports import Report, SlowBatch


class InlineFeed:
    """Makes each batch when it is due, with the plan and the maker that a service would use."""

    def __init__(self, frozen: FrozenPipeline) -> None:
        self._spec, self._sampling = frozen.spec, frozen.load("sampling")
        self._plan = plan_for(frozen.spec, lambda: self._sampling[0])
        self._maker = PipelineMaker(frozen)
        self.clock, self._metrics = Clock(), Metrics()

    def report(self) -> Report:
        self._metrics.client(self.clock.lap())
        return advice.report(self._spec, self._metrics, {}, (), (), inline=True)

    def make(self, cursor: Cursor, steps: Steps) -> Due:
        began, self._maker.watch = time.monotonic(), Stopwatch()
        self._plan.learnt.keep([cursor.share.epoch])
        number, answer = keeping_generators(partial(self._make, cursor, steps))
        self.clock.waited(began)
        self._metrics.advance(now := time.monotonic(), 0)
        self._metrics.client(self.clock.lap())
        if answer:
            start, seconds = cursor.share.start(number, steps.batch_size), now - began
            stages = self._maker.watch.seconds
            slowest = SlowBatch(cursor.share.epoch, start, seconds)
            self._metrics.task(m.Done(0, 1, seconds=seconds, stages=stages, slowest=slowest))
        return number, answer

    def _make(self, cursor: Cursor, steps: Steps) -> Due:
        share, number, watch = cursor.share, cursor.number, self._maker.watch
        self._plan.retry(share)
        while (end := steps.end(share)) is None or number < end:
            answer = self._plan.orders(share, range(number, number + 1))
            watch.lap("planning")  # or a slow sampler would be taken for slow reads
            match answer:
                case Length():
                    steps.lengths[answer.epoch] = answer.samples
                case Failure():
                    raise answer.error()
                case Needed([Scan() as scan, *_]):
                    self._plan.learn(scan, self._maker.scan(scan))
                    watch.lap(self._maker.reading)
                case Needed([Sample() as need]):
                    self._plan.learn(need, run_sampler(self._spec, *self._sampling, need.epoch))
                case [Order() as order]:
                    return number, self._write(order)
        return number, None

    def _write(self, order: Order) -> Parcel:
        arena = Arena()
        try:
            self._maker.write(order, 0, 1, arena)
        except Failed as failed:
            # The real exception, with its frames, is what a debugger wants.
            error, cause = failed.failure.error(), failed.__cause__
            raise error from cause or error.__cause__
        self._maker.watch.lap("sending")
        return Parcel(Lease(arena.buffer), arena.parts[0], order.span.numbers)
