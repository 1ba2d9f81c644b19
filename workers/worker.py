"""The worker: it takes tasks from the coordinator, and delivers batches straight to clients."""

import os
import time
from collections import deque
from contextlib import suppress
from functools import cache

import psutil

from dataloader.coordinator.pace import RUN_BYTES, RUN_SECONDS
from dataloader.data.batch import Array
from dataloader.data.failure import Failed, Failure, Notice, printable
from dataloader.errors import ServiceError
from dataloader.execute.interface import Maker
from dataloader.plan.shares import Span
from dataloader.transport import messages as m
from dataloader.transport.address import Address
from dataloader.transport.codec import Arena
from dataloader.transport.control import POLLIN, POLLOUT, Link, wait
from dataloader.transport.reports import SlowBatch
from dataloader.transport.shm.outbox import Outbox, Slab
from dataloader.workers import system
from dataloader.workers.crash_record import CrashRecord

BUSY_EVERY = 0.1
WEIGH_EVERY = 1.0
SLOW_RUN = 3 * RUN_SECONDS  # batches have become slow: send those that are made
# Over TCP, intermediate arrays in a slab are sent too. From this many times the results' bytes on,
# it is cheaper to copy only the results into the slab than to encrypt the rest.
WASTEFUL = 1.05
MAX_NOTICES = 10_000  # in a message
ORPHAN_CHECK = 3.0  # where the kernel cannot end us with our pool


class WorkerLoop:
    def __init__(
        self, maker: Maker, record: CrashRecord, link: Link, hello: m.WorkerHello, gateway: str
    ) -> None:
        self._maker, self._record, self._link, self._hello = maker, record, link, hello
        self._gateway = gateway  # its inbox, over TCP
        self._outboxes: dict[str, Outbox] = {}
        self._sizes: deque[int] = deque([0], maxlen=8)  # of recent batches
        self._wasteful = False  # the pipeline leaves intermediate arrays in its slabs
        self._spoke = 0.0
        # Measuring its memory takes time, so a worker that was started for one affinity, and may
        # last only a few batches, does not do that at once.
        self._weighed = 0.0 if hello.affinity is None else time.monotonic()
        self._memory_limit: int | None = None
        maker.note = self._note
        maker.start()

    def run(self) -> None:
        woken, parent, baseline = system.signal_pipe(), os.getppid(), 0
        while not self._record.dismissed and os.getppid() == parent:
            self._wait(woken)
            for message in self._link.receive():
                if isinstance(message, m.Make | m.Read):
                    self._do(message)
                    # The limit is not checked after a scan, because this worker's replacement would
                    # start the same scan again, and grow as much.
                    limit = self._memory_limit if isinstance(message, m.Make) else None
                    if limit and private_memory() - baseline > limit:
                        m.log.warning("a worker is over worker_memory, and will be replaced")
                        self._record.dismiss()
                elif isinstance(message, m.Prefetch):
                    self._maker.prefetch(message.scans, message.jobs)
                elif isinstance(message, m.Greet):
                    if message.spec.signature != self._maker.spec.signature:
                        self._record.dismiss()  # our pool is about to say why
                        break
                    self._memory_limit = message.settings.worker_memory
                    if self._memory_limit and not baseline:
                        baseline = private_memory()
                    self._link.send(self._hello)
                    self._record.mark_ready()
                if self._record.dismissed:
                    break
        self._link.close(linger=1)

    def _wait(self, woken: int) -> None:
        """Sleep until a message comes, tending the outboxes meanwhile."""
        watched = [(self._link.socket, POLLIN), (woken, POLLIN)]
        for outbox in self._outboxes.values():
            watched.append((outbox.channel.fd, POLLIN | POLLOUT * bool(outbox.channel.unsent)))
        ready = wait(watched, ORPHAN_CHECK)
        if woken in ready:
            os.read(woken, 64)
        for inbox, outbox in list(self._outboxes.items()):
            if outbox.channel.fd in ready:
                outbox.channel.flush()
                outbox.collect()
            outbox.trim()
            if outbox.channel.broken:
                self._outboxes.pop(inbox).close()

    def _note(self, text: str, index: int | None) -> None:
        self._record.note(text, index)
        if time.monotonic() - self._spoke > BUSY_EVERY:
            self._link.send(m.Busy())
            self._spoke = time.monotonic()

    def _do(self, task: m.Make | m.Read) -> None:
        began = self._spoke = time.monotonic()
        marks = task.scan.marks if isinstance(task, m.Read) else task.order.marks
        done, watch = m.Done(task.task), self._maker.begin_task(marks, task.jobs)
        if isinstance(task, m.Read):
            self._record.begin(task.span)
            done.scanned = self._maker.scan(task.scan, began + RUN_SECONDS)
            done.notices = self._take_notices()
            watch.lap(self._maker.reading)
        else:
            self._record.begin(task.order.span)
            self._make(task, done)
            # The rest of a run would come back behind later tasks, and so out of their order.
            in_order = self._hello.affinity is not None
            while in_order and done.made < task.order.span.count and not done.failure:
                self._make(task, done)
        self._record.end()
        watch.lap("sending")
        done.seconds = time.monotonic() - began
        done.stages = {_label(stage): seconds for stage, seconds in watch.seconds.items()}
        if began - self._weighed > WEIGH_EVERY:
            self._weighed, done.memory = began, private_memory()
        done.reading, done.slowed_by = self._maker.lane_seconds, self._maker.slowed_by
        self._link.send(done)

    def _take_notices(self) -> list[Notice]:
        notices = self._maker.notices
        taken, notices[:] = notices[:MAX_NOTICES], notices[MAX_NOTICES:]
        return taken

    def _make(self, task: m.Make, done: m.Done) -> None:
        """Make the task's next batches in one slab, and deliver it."""
        span, outboxes = task.order.span, self._route(task.recipients, done)
        if not outboxes:
            done.made = span.count
            return
        first, *others = outboxes
        slabs: list[Slab] = []

        def grow(size: int) -> Array:
            slabs.append(_take(first, size, done))
            return slabs[-1].buffer

        # The second largest, so that one giant batch does not make the next slabs giant too.
        expected = sorted(self._sizes)[-2:][0] or self._sizes[-1]
        arena = Arena(grow=grow)
        if expected:
            with suppress(ServiceError):  # this is only a guess, and less may do
                arena = Arena(grow(expected * (span.count - done.made)), grow)
            self._maker.watch.lap("sending")
        arena.compact = self._wasteful and self._outboxes.get(self._gateway) in outboxes
        try:
            if count := self._fill(arena, task, done):
                self._wasteful |= arena.used > WASTEFUL * arena.payload
                made = Span.of(span.share, span.numbers[done.made : done.made + count])
                marks, self._maker.marks = self._maker.marks, []
                contents = m.Delivery(
                    0, False, made, arena.parts, arena.used, [], marks, self._take_notices()
                )
                done.marks += (mark for _, mark in marks)
                # Each client gets bytes of its own, copied before the first can change them.
                for outbox in others:
                    copy = _take(outbox, arena.used, done)
                    copy.buffer[: arena.used] = arena.buffer[: arena.used]
                    outbox.deliver(copy, contents, outboxes[outbox])
                first.deliver(slabs.pop(), contents, outboxes[first])
                done.made += count
                done.nbytes += len(arena.buffer)
                done.filled += arena.used
        except ServiceError as error:  # there is no memory for a slab, which is no sample's fault
            done.failure = Failure(str(error), service=True)
        for slab in slabs:
            first.put_back(slab)

    def _fill(self, arena: Arena, task: m.Make, done: m.Done) -> int:
        """Make batches until the run ends, fails, outgrows its slab or has become slow."""
        order, maker, at, slab = task.order, self._maker, done.made, arena.buffer
        now = time.monotonic()
        until = now + SLOW_RUN
        while at < order.span.count:
            self._record.making(at, count := maker.at_once(order, at))
            before, began = arena.wanted, now
            try:
                count = maker.write(order, at, count, arena, task.careful)
            except Failed as failed:
                done.failure = failed.failure
                break
            maker.watch.lap("sending")
            each = ((now := time.monotonic()) - began) / count
            if not done.slowest or each > done.slowest.seconds:
                done.slowest = SlowBatch(order.cut.epoch, order.cut_at(at).start, each)
            self._sizes.append(-((before - arena.wanted) // count))
            at += count
            if arena.buffer is not slab or arena.used > 2 * RUN_BYTES or now > until:
                break
        return at - done.made

    def _route(self, recipients: list[m.Recipient], done: m.Done) -> dict[Outbox, list[bytes]]:
        """The outboxes to fill, each with the clients that it serves."""
        routes: dict[Outbox, list[bytes]] = {}
        host = self._gateway.rsplit(".", 2)[0]
        for to in recipients:
            inbox = to.inbox if to.inbox.startswith(host) else self._gateway
            try:
                outbox = self._outboxes[inbox] = self._outboxes.get(inbox) or Outbox(inbox)
            except (OSError, ValueError) as error:
                if inbox != self._gateway:  # which is being replaced; the client will ask again
                    done.unreachable[to.client] = printable(str(error))
            else:
                routes.setdefault(outbox, []).append(to.client)
        return routes


def run_worker(
    address: Address,
    identity: bytes,
    hello: m.WorkerHello,
    maker: Maker,
    record: CrashRecord,
    gateway: str = "",
) -> None:
    """The life of a forked worker. Once dismissed, it finishes its task and leaves."""
    # A signal to the whole job only wakes it: a live source would be lost if it left.
    system.handle(system.JOB_SIGNALS)
    record.record_stacks()
    try:
        link = Link(address, identity)
    except ServiceError as error:
        record.note(str(error))  # for its pool to pass on
        raise SystemExit(1) from error
    WorkerLoop(maker, record, link, hello, gateway).run()


def _take(outbox: Outbox, size: int, done: m.Done) -> Slab:
    began = time.monotonic()
    slab = outbox.take(size)
    done.allocating += time.monotonic() - began
    return slab


@cache
def _label(stage: str) -> str:
    return printable(stage)[:255]  # what a message can hold


def private_memory(pid: int | None = None) -> int:
    """Resident memory, without slabs and mapped files."""
    usage = psutil.Process(pid).memory_info()
    return usage.rss - getattr(usage, "shared", 0)
