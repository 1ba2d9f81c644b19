"""A loader's private service: a coordinator that lasts, and a pool for each set of workers."""

import logging
import os
import secrets
import signal
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from dataloader.client.feeds import ServiceFeed
from dataloader.client.queue import Queue
from dataloader.pipeline.cuts import Cut, Cutter, Position, Step
from dataloader.torch import processes
from dataloader.torch.fetching import Job
from dataloader.torch.requests import Requests
from dataloader.transport.address import Address
from dataloader.transport.messages import ClientHello, Pace

log = logging.getLogger("dataloader")
MAX_RESTARTS = 5  # with no batch between them
NO_BYTE_BOUND = 1 << 60  # the window is the bound, and it shrinks as batches grow


class RequestCutter(Cutter):
    """`source` gives each step's cut, and None at the end of the epoch."""

    source: Callable[[], Cut | None]

    def step(self, position: Position) -> Step:
        return Step(position, self.source(), Position(0, position.samples + 1))


class RequestQueue(Queue):
    """It keeps `least` steps out, and as many more, up to `most`, as the coordinator advises."""

    cutter: RequestCutter
    least = most = 0

    def __init__(self, workers: int, ordered: bool) -> None:
        super().__init__(RequestCutter(None, 1), ordered, live=True)
        self._workers = workers

    @property
    def pace(self) -> Pace:
        run, window = self._advised.run, self._advised.window
        if not self.least < window < self.most:
            return Pace(1, max(self.least, min(window, self.most)))
        return Pace(run * self._workers if run > 1 else 1, window)  # a run for each lane

    @pace.setter
    def pace(self, advised: Pace) -> None:
        self._advised = advised


class Feed(ServiceFeed):
    def begin(self, queue: Queue) -> None:
        """Have the queue's first steps made, without waiting for them."""
        queue.ask(urgent=True)
        self._say_hello(queue)


class Service:
    def __init__(self, workers: int, ordered: bool, context: Any) -> None:
        self.arguments = workers, ordered, context
        self.lanes = range(-workers, 0)  # each pool gets new ones, so an old one gets no task
        self.queue, self.requests = RequestQueue(workers, ordered), Requests(workers)
        self.restarts = 0
        self._spec, self._context = processes.pipeline(workers).spec, context
        self._address = Address.parse(f"torch-{os.getpid()}-{secrets.token_hex(4)}")
        self._running: dict[str, Any] = {}
        self._leaving: list[Any] = []
        self._job: Job | None = None
        self._feed: Feed | None = None
        self._resources = ExitStack()
        self._resources.callback(self.requests.close)
        self._resources.callback(self._address.remove)
        self._resources.callback(_end, self._running, self._leaving)
        self.owner = os.getpid()
        self.close = weakref.finalize(self, _close, self._resources, self.owner)
        self._start("coordinator")

    @property
    def feed(self) -> Feed:
        if self._feed is None:
            hello, service = ClientHello("", 1, None, NO_BYTE_BOUND, [], []), weakref.proxy(self)
            self._feed = Feed(self._address, hello, None, self._resources, lambda: service.revive())
        return self._feed

    def start_pool(self, job: Job) -> None:
        self._job, self.lanes = job, range(self.lanes.stop, self.lanes.stop + job.workers)
        self._start("pool")
        self._leaving[:] = [pool for pool in self._leaving if pool.is_alive()]

    def stop_pool(self) -> None:
        """Its workers leave in their own time."""
        if os.getpid() == self.owner and (pool := self._running.pop("pool", None)):
            pool.terminate()
            self._leaving.append(pool)
        self._job = None

    def _start(self, role: str) -> None:
        run: Any = processes.run_coordinator
        arguments: Any = self._address, len(self.lanes)
        if role == "pool":
            run = processes.run_pool
            arguments = self._address, self._spec, self._job, self.requests, self.lanes
        process = self._context.Process(target=run, args=arguments, daemon=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about ZeroMQ's threads
            process.start()
        self._running[role] = process

    def revive(self) -> None:
        for role, process in list(self._running.items()):
            if (code := process.exitcode) is None:
                continue
            self.restarts += 1
            if code not in (0, -signal.SIGKILL, -signal.SIGTERM) or self.restarts > MAX_RESTARTS:
                raise RuntimeError(
                    f"DataLoader workers exited unexpectedly: their {role} (pid {process.pid}) "
                    f"ended with status {code}, and cannot be replaced"
                )
            log.warning("the %s was killed; it is being replaced", role)
            self._start(role)


def _end(running: dict[str, Any], leaving: list[Any]) -> None:
    if pool := running.pop("pool", None):
        pool.terminate()
        leaving.append(pool)
    for pool in leaving:
        pool.join(processes.GRACE)
    for process in (*leaving, *running.values()):
        process.kill()
        process.join()


def _close(resources: ExitStack, owner: int) -> None:
    if os.getpid() == owner:
        resources.close()
