"""The worker: it takes tasks from the coordinator, and delivers batches straight to clients."""

import os
import time
from collections import deque
from functools import cache

import psutil

from dataloader.coordinator.pace import RUN_BYTES, RUN_SECONDS
from dataloader.data.batch import Array
from dataloader.data.failure import Failed, printable
from dataloader.data.timing import Stopwatch
from dataloader.execute.maker import Maker
from dataloader.execute.runs import run_scan, write_run
from dataloader.transport import messages as m
from dataloader.transport.address import Address
from dataloader.transport.codec import Arena
from dataloader.transport.control import POLLIN, POLLOUT, Link, wait
from dataloader.transport.shm.outbox import Outbox, Slab
from dataloader.workers import system
from dataloader.workers.crash_record import Trail

BUSY_EVERY = 0.1
WEIGH_EVERY = 1.0
LONG_RUN = 5 * RUN_SECONDS  # batches have become slow: send those that are made
WASTEFUL = 1.05  # a copy costs about as much as encrypting a twentieth more
ORPHAN_CHECK = 3.0  # where the kernel cannot end us with our pool


class Worker:
    def __init__(
        self, maker: Maker, trail: Trail, link: Link, hello: m.WorkerHello, gateway: str
    ) -> None:
        self._maker, self._trail, self._link, self._hello = maker, trail, link, hello
        self._gateway = gateway  # its inbox, over TCP
        self._outboxes: dict[str, Outbox] = {}
        self._sizes: deque[int] = deque([0], maxlen=8)  # of recent batches
        self._wasteful = False  # the pipeline leaves intermediate arrays in its slabs
        self._spoke = self._weighed = 0.0
        self._memory_limit: int | None = None
        maker.note = self._note

    def run(self) -> None:
        woken, parent, baseline = system.signal_pipe(), os.getppid(), private_memory()
        while not self._trail.dismissed and os.getppid() == parent:
            self._wait(woken)
            for message in self._link.receive():
                if isinstance(message, m.Make | m.Read):
                    self._do(message)
                    # Not after a scan: its successor would start the same scan, and leak as much.
                    limit = self._memory_limit if isinstance(message, m.Make) else None
                    if limit and private_memory() - baseline > limit:
                        m.log.warning("a worker is over worker_memory, and will be replaced")
                        self._trail.dismiss()
                elif isinstance(message, m.Greet):
                    if message.spec.signature != self._maker.spec.signature:
                        self._trail.dismiss()  # our pool is about to say why
                        break
                    self._memory_limit = message.settings.worker_memory
                    self._link.send(self._hello)
                if self._trail.dismissed:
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
        self._trail.note(text, index)
        if time.monotonic() - self._spoke > BUSY_EVERY:
            self._link.send(m.Busy())
            self._spoke = time.monotonic()

    def _do(self, task: m.Make | m.Read) -> None:
        began = self._spoke = time.monotonic()
        done, self._maker.watch = m.Done(task.task), (watch := Stopwatch())
        if isinstance(task, m.Read):
            self._trail.begin(task.cut)
            done.scanned = run_scan(self._maker, task.scan, began + RUN_SECONDS)
            watch.lap(self._maker.reading)
        else:
            self._make(task, done, began + LONG_RUN)
            # What a run leaves over comes back behind later tasks, out of a bound lane's order.
            while self._hello.lane is not None and task.orders[done.made :] and not done.failure:
                self._make(task, done, time.monotonic() + LONG_RUN)
        self._trail.end()
        watch.lap("sending")
        done.seconds = time.monotonic() - began
        done.stages = {_label(stage): seconds for stage, seconds in watch.seconds.items()}
        if began - self._weighed > WEIGH_EVERY:
            self._weighed, done.memory = began, private_memory()
        if self._maker.spec.lanes:
            done.reading = watch.seconds.get(self._maker.reading, 0)
        self._link.send(done)

    def _make(self, task: m.Make, done: m.Done, until: float) -> None:
        outboxes = self._route(task.recipients, done)
        if not outboxes:
            done.made = len(task.orders)
            return
        first, *others = outboxes
        # The second largest, so that one giant batch does not make the next slabs giant too.
        expected = sorted(self._sizes)[-2:][0] or self._sizes[-1]
        slabs: list[Slab] = [first.take(expected * (len(task.orders) - done.made))]

        def grow(size: int) -> Array:
            slabs.append(first.take(size))
            return slabs[-1].buffer

        arena = Arena(slabs[0].buffer, grow)
        arena.compact = self._wasteful and self._outboxes.get(self._gateway) in outboxes
        batches: list[m.Written] = []
        while orders := task.orders[done.made + len(batches) :]:
            self._trail.begin(orders[0].cut)
            before, began = arena.wanted, time.monotonic()
            try:
                written = write_run(self._maker, orders, arena, task.careful)
            except Failed as failed:
                done.failure = failed.failure
                break
            batches += written
            self._maker.watch.lap("sending")
            each = (time.monotonic() - began) / len(written)
            if not done.slowest or each > done.slowest[0]:
                done.slowest = each, orders[0].cut
            self._sizes.append(-((before - arena.wanted) // len(written)))
            if len(slabs) > 1 or arena.used > 2 * RUN_BYTES or time.monotonic() > until:
                break
        if batches:
            self._wasteful |= arena.used > WASTEFUL * arena.payload
            # Each client gets bytes of its own, copied before the first can change them.
            for outbox in others:
                copy = outbox.take(arena.used)
                copy.buffer[: arena.used] = arena.buffer[: arena.used]
                outbox.deliver(copy, batches, outboxes[outbox])
            first.deliver(slabs.pop(), batches, outboxes[first])
            done.made += len(batches)
            done.nbytes += len(arena.buffer)
        for slab in slabs:
            first.put_back(slab)

    def _route(self, recipients: list[m.Recipient], done: m.Done) -> dict[Outbox, list[bytes]]:
        """The outboxes to fill, each with the clients that it serves."""
        routes: dict[Outbox, list[bytes]] = {}
        host = self._gateway.rsplit(".", 2)[0]
        for to in recipients:
            inbox = to.inbox if to.inbox.startswith(host) else self._gateway
            try:
                outbox = self._outboxes[inbox] = self._outboxes.get(inbox) or Outbox(inbox)
            except (OSError, ValueError):
                if inbox != self._gateway:  # which is being replaced; the client will ask again
                    done.unreachable.append(to.client)
            else:
                routes.setdefault(outbox, []).append(to.client)
        return routes


def run_worker(
    address: Address,
    identity: bytes,
    hello: m.WorkerHello,
    maker: Maker,
    trail: Trail,
    gateway: str = "",
) -> None:
    """The life of a forked worker. Once dismissed, it finishes its task and leaves."""
    # A signal to the whole job only wakes it: a live source would be lost if it left.
    system.handle(system.JOB_SIGNALS)
    trail.record_stacks()
    Worker(maker, trail, Link(address, identity), hello, gateway).run()


@cache
def _label(stage: str) -> str:
    return printable(stage)[:255]  # what a message can hold


def private_memory(pid: int | None = None) -> int:
    """Resident memory, without slabs and mapped files."""
    usage = psutil.Process(pid).memory_info()
    return usage.rss - getattr(usage, "shared", 0)
