"""The pool: one process that loads the pipeline, forks a host's workers and replaces them.

Forking from here and not from the trainer means that workers share the pipeline's memory, start in
milliseconds, and inherit none of the trainer's threads, locks or CUDA state.
"""

import gc
import logging
import os
import signal
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass

import threadpoolctl

from dataloader.data.failure import printable
from dataloader.errors import ServiceError
from dataloader.execute.maker import Maker
from dataloader.transport import messages as m
from dataloader.transport.address import Address
from dataloader.transport.control import ABSENCE, POLLIN, Link, new_id, wait
from dataloader.transport.host import ONE_THREAD, worker_count
from dataloader.transport.tcp.keys import KeyPath
from dataloader.workers import system
from dataloader.workers.crash_record import STACK_SIGNAL, Trail
from dataloader.workers.gateway import Gateway
from dataloader.workers.joining import fetch_bundle
from dataloader.workers.sizing import Sizer
from dataloader.workers.worker import run_worker

log = logging.getLogger("dataloader")
STACK_WAIT = 0.1
WAKE_EVERY = 1.0
MAX_FALSE_STARTS = 20  # workers in a row that failed by themselves, outside any task


@dataclass
class Child:
    id: bytes
    trail: Trail
    lane: int | None = None
    dismissed: float | None = None  # when it was asked to leave
    timed_out: bool = False


class Pool:
    """A subclass may bring its own maker, bind workers to `_lanes`, and start them another way."""

    _max_false_starts = MAX_FALSE_STARTS

    def __init__(
        self,
        address: Address,
        size: int,
        name: str,
        bind: str | None = None,
        advertise: str | None = None,
        auto: bool = False,
    ) -> None:
        self._sizer = Sizer(size) if auto else None
        self._address, self._size, self._name = address, size, name
        self._link = Link(address)
        self._gateway = Gateway(address, self._link.id, bind, advertise)
        self._children: dict[int, Child] = {}
        self._maker: Maker | None = None
        self._lanes: Sequence[int] = ()
        self._settings = m.Settings()
        self._false_starts = 0
        self._stops = 0

    def stop(self) -> None:
        """Let the workers finish their tasks. Asked twice, do not wait for them."""
        self._stops += 1

    def run(self) -> None:
        woken, seen = system.signal_pipe(), time.monotonic()
        try:
            while not self._stops or (self._children and self._stops == 1):
                if woken in wait([(self._link.socket, POLLIN), (woken, POLLIN)], WAKE_EVERY):
                    os.read(woken, 4096)
                self.tend()
                if self._link.connected or not self._maker:
                    seen = time.monotonic()
                elif time.monotonic() - seen > ABSENCE:
                    text = self._address.text
                    raise ServiceError(f"the service at {text} has been away for {ABSENCE:g} s")
        finally:
            for pid in self._children:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            self._gateway.close()
            self._link.close(linger=1)

    def tend(self) -> None:
        for message in self._link.receive():
            self._obey(message)
        self._reap()
        self._gateway.tend()
        self._resize()

    def _obey(self, message: m.ToPeer) -> None:
        match message:
            case m.Greet():
                self._settings = message.settings
                self._maker = self._maker or self._load(message)
                if not self._maker:
                    return
                if message.spec.signature != self._maker.spec.signature:
                    raise ServiceError(
                        f"the service at {self._address.text} came back with another pipeline; "
                        "start this command again to join it"
                    )
                running = [child.id for child in self._children.values()]
                self._link.send(
                    m.PoolHello(
                        self._name,
                        self._size,
                        running,
                        self._gateway.open(message.settings),
                        bool(self._sizer),
                    )
                )
                log.info("%d workers joined %s", self._size, self._address.text)
            case m.Scale():
                self._size, self._sizer = message.workers, None
            case m.Demand() if self._sizer:
                self._size = self._sizer.resize(self._size, message, self._children)
            case m.Inspect():
                for pid, child in self._children.items():
                    if child.id == message.worker:
                        self._link.send(m.Because(message.client, self._inspect(pid, child)))
            case m.Kill():
                for pid, child in self._children.items():
                    if child.id == message.worker and not child.timed_out:
                        self._kill(pid, child)

    def _load(self, greet: m.Greet) -> Maker | None:
        if (bundle := fetch_bundle(self._address, greet)) is None:
            self._link.send(m.Busy())  # so that a coordinator that was frozen greets us again
            return None
        os.environ.update(ONE_THREAD)
        try:
            maker = Maker(bundle.spec, bundle.load, bundle.settings.threads)
        except Exception as error:
            raise ServiceError(
                printable(
                    f"the workers cannot load the pipeline: {type(error).__name__}: {error}. "
                )
                + "They need the same modules and files as the process that built it"
            ) from error
        threadpoolctl.threadpool_limits(1)
        system.keep_freed_memory()
        gc.freeze()  # a collection writes to every object, which would copy the shared pages
        return maker

    def _inspect(self, pid: int, child: Child) -> str:
        os.kill(pid, STACK_SIGNAL)
        time.sleep(STACK_WAIT)  # a frozen worker never answers, so there is nothing to wait on
        stack = child.trail.stack() or "It gave no stack, so it may be stopped."
        child.trail.clear_stack()
        return f"worker {pid} of pool {self._name} is busy:\n{stack}"

    def _kill(self, pid: int, child: Child) -> None:
        child.timed_out = True
        os.kill(pid, STACK_SIGNAL)
        time.sleep(STACK_WAIT)
        os.kill(pid, signal.SIGKILL)

    def _reap(self) -> None:
        for pid, child in list(self._children.items()):
            if (status := self._status(pid)) is None:
                continue
            del self._children[pid]
            cut, doing, index = child.trail.read()
            how = system.describe_exit(status)
            if child.timed_out:
                how = f"did not answer within task_timeout={self._settings.task_timeout:g} s"
            if (status or cut) and child.dismissed is None:
                log.warning("worker %d %s; it is being replaced", pid, how)
            report = f"{how}\n\n{child.trail.stack()}".strip()
            self._link.send(m.Exited(child.id, cut, doing, report, index, child.dismissed is None))
            child.trail.close()
            failed = os.waitstatus_to_exitcode(status) > 0 or (doing and not child.dismissed)
            false_start = failed and not cut
            self._false_starts = self._false_starts + 1 if false_start else 0
            if self._false_starts > self._max_false_starts:
                raise ServiceError(f"workers keep failing outside any task; the last {report}")

    def _resize(self) -> None:
        size = self._size if self._maker and not self._stops else 0
        staying = [pid for pid, child in self._children.items() if child.dismissed is None]
        for pid in staying[size:]:
            self._children[pid].dismissed = time.monotonic()
            self._children[pid].trail.dismiss()
            os.kill(pid, signal.SIGTERM)  # to wake it
        for pid, child in self._children.items():
            if child.dismissed and time.monotonic() - child.dismissed > self._settings.task_timeout:
                os.kill(pid, signal.SIGKILL)
        for _ in range(size - len(staying)):
            self._fork()

    def _fork(self) -> None:
        taken = {child.lane for child in self._children.values()}
        child = Child(new_id(), Trail(), next((n for n in self._lanes if n not in taken), None))
        self._children[self._start(child)] = child

    def _start(self, child: Child) -> int:
        def run() -> None:
            assert self._maker
            for sibling in self._children.values():
                sibling.trail.close()
            hello = m.WorkerHello(self._link.id, child.lane)
            run_worker(
                self._address, child.id, hello, self._maker, child.trail, self._gateway.inbox
            )

        return system.fork("worker", run)

    def _status(self, pid: int) -> int | None:
        ended, status = os.waitpid(pid, os.WNOHANG)
        return status if ended else None


def run_pool(
    address: str | None,
    workers: int | str,
    name: str | None = None,
    key: KeyPath | None = None,
    bind: str | None = None,
    advertise: str | None = None,
) -> None:
    """Be a pool until SIGINT or SIGTERM, waiting for the service if it is not there yet."""
    where = Address.parse(address, key)
    pool = Pool(
        where,
        worker_count(workers),
        name or f"{socket.gethostname()}-{os.getpid()}",
        bind=bind,
        advertise=advertise,
        auto=workers == "auto",
    )
    system.allow_many_files()
    system.handle((signal.SIGINT, signal.SIGTERM), pool.stop)
    log.info("waiting for the service at %s", where.text)
    pool.run()
