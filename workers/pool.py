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
from collections.abc import Callable

import threadpoolctl

from dataloader.data.failure import printable
from dataloader.errors import ServiceError
from dataloader.execute.interface import Maker
from dataloader.execute.maker import PipelineMaker
from dataloader.transport import messages as m
from dataloader.transport.address import Address
from dataloader.transport.control import POLLIN, Absence, Link, wait
from dataloader.transport.host import ONE_THREAD, worker_count
from dataloader.transport.tcp.keys import KeyPath
from dataloader.workers import system
from dataloader.workers.crash_record import STACK_SIGNAL
from dataloader.workers.gateway import Gateway
from dataloader.workers.joining import fetch_pipeline
from dataloader.workers.sizing import Sizer
from dataloader.workers.supervisor import Child, Forked, Process, Supervisor
from dataloader.workers.worker import run_worker

log = logging.getLogger("dataloader")
STACK_WAIT = 0.1
WAKE_EVERY = 1.0


class Pool:
    """A subclass may bring its own maker, and start workers another way."""

    _patience = 20  # it gives up when so many workers in a row crash through no batch's fault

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
        self._workers = Supervisor("worker", self._start, 0, self._patience, self._report_exit)
        self._maker: Maker | None = None
        self._settings = m.Settings()
        self._stops = 0

    def stop(self) -> None:
        """Let the workers finish their tasks. Asked twice, do not wait for them."""
        self._stops += 1

    def run(self, on_loaded: Callable[[], None] = lambda: None) -> None:
        woken, absence = system.signal_pipe(), Absence(self._address)
        try:
            while not self._stops or (self._workers.children and self._stops == 1):
                if woken in wait([(self._link.socket, POLLIN), (woken, POLLIN)], WAKE_EVERY):
                    os.read(woken, 4096)
                self.tend()
                if self._maker:  # until then, it waits for the service as long as it takes
                    on_loaded()
                    absence.check(self._link.connected)
        finally:
            self._workers.close()
            self._gateway.close()
            self._link.close(linger=1)

    def tend(self) -> None:
        for message in self._link.receive():
            self._obey(message)
        self._gateway.tend()
        self._workers.size = self._size if self._maker and not self._stops else 0
        self._workers.tend()
        for child in self._workers.children:
            if child.dismissed and time.monotonic() - child.dismissed > self._settings.task_timeout:
                child.signal(signal.SIGKILL)

    def _obey(self, message: m.ToPeer) -> None:
        children = self._workers.children
        match message:
            case m.Greet():
                self._greeted(message)
            case m.OtherCode():
                raise ServiceError(
                    f"pool {self._name} has imported other code for the dataset or transforms than "
                    f"the earlier pools of {self._address.text}, so its batches could differ. "
                    "Undo the edit, or start the whole service again"
                )
            case m.Scale():
                self._size, self._sizer = message.workers, None
            case m.Demand() if self._sizer:
                pids = [child.process.pid for child in children if child.process]
                self._size = self._sizer.resize(self._size, message, pids)
            case m.Inspect():
                for child in children:
                    if child.id == message.worker:
                        self._link.send(m.Because(message.client, self._inspect(child)))
            case m.Kill():
                for child in children:
                    if child.id == message.worker and not child.killed_because:
                        timeout = self._settings.task_timeout
                        child.killed_because = f"did not answer within task_timeout={timeout:g} s"
                        _dump_stack(child)
                        child.signal(signal.SIGKILL)

    def _greeted(self, greet: m.Greet) -> None:
        self._settings = greet.settings
        self._maker = self._maker or self._load(greet)
        if not self._maker:
            return
        if greet.spec.signature != self._maker.spec.signature:
            raise ServiceError(
                f"the service at {self._address.text} came back with another pipeline; "
                "start this command again to join it"
            )
        running = [child.id for child in self._workers.children]
        data_port, auto = self._gateway.open(greet.settings), bool(self._sizer)
        self._link.send(
            m.PoolHello(self._name, self._size, running, data_port, auto, self._maker.code)
        )
        log.info("%d workers joined %s", self._size, self._address.text)

    def _load(self, greet: m.Greet) -> Maker | None:
        self._link.send(m.Loading())
        if (frozen := fetch_pipeline(self._address, greet)) is None:
            time.sleep(STACK_WAIT)  # its socket may be missing for a moment
            # The coordinator greets a peer whose message it does not expect, and we then try again.
            self._link.send(m.Busy())
            return None
        os.environ.update(ONE_THREAD)
        try:
            maker = PipelineMaker(frozen)
        except Exception as error:
            raise ServiceError(
                printable(
                    f"the workers cannot load the pipeline: {type(error).__name__}: {error}. "
                )
                + "They need the same modules and files as the process that built it"
            ) from error
        # If this is set, `tokenizers` trusts it, and would wait for a thread that a fork has lost.
        if "TOKENIZERS_PARALLELISM" in os.environ:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
        threadpoolctl.threadpool_limits(1)
        system.keep_freed_memory()
        gc.freeze()  # a collection writes to every object, which would copy the shared pages
        return maker

    def _inspect(self, child: Child) -> str:
        assert child.process
        _dump_stack(child)
        module, stack = child.record.importing(), child.record.stack()
        child.record.clear_stack()
        worker = f"worker {child.process.pid} of pool {self._name}"
        if module:
            return f"{worker} is still starting: it is importing {module}"
        return f"{worker} is busy:\n{stack or 'It gave no stack, so it may be stopped.'}"

    def _report_exit(self, child: Child, code: int, how: str) -> None:
        span, doing, index = child.record.read()
        self._link.send(m.Exited(child.id, span, doing, how, index, child.dismissed is None))

    def _start(self, child: Child) -> Process:
        def run() -> None:
            assert self._maker
            for sibling in self._workers.children:
                if sibling is not child:
                    sibling.record.close()
            hello = m.WorkerHello(self._link.id, self._maker.code)
            run_worker(
                self._address, child.id, hello, self._maker, child.record, self._gateway.inbox
            )

        return Forked("worker", run)


def _dump_stack(child: Child) -> None:
    child.signal(STACK_SIGNAL)
    time.sleep(STACK_WAIT)  # a frozen worker never answers, so there is nothing to wait on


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
