"""A loader's private service: a coordinator and a pool that last, and workers that come and go."""

import logging
import os
import secrets
import signal
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing import util
from typing import Any

from dataloader.client.feed import ServiceFeed
from dataloader.client.queue import Queue
from dataloader.errors import ServiceError
from dataloader.plan.steps import Cut, Cutter, Position, Step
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
        self.arguments, self.owner = (workers, ordered, context), os.getpid()
        self.lanes = range(-workers, 0)  # new workers get new ones, so those leaving get no task
        self.queue, self.requests = RequestQueue(workers, ordered), Requests(workers)
        self.restarts = 0
        self._address = Address.parse(f"torch-{os.getpid()}-{secrets.token_hex(4)}")
        self._feed: Feed | None = None
        self._resources = resources = ExitStack()
        # Unlike weakref's, it runs before multiprocessing waits for its children at exit.
        self._close = util.Finalize(self, resources.close, exitpriority=10)
        resources.callback(self.requests.close)
        resources.callback(self._address.remove)
        self._start_coordinator()
        spec = processes.pipeline(workers).spec
        self._pool = processes.TorchPool(self._address, spec, self.requests, context)
        resources.callback(self._pool.close)

    def _start_coordinator(self) -> None:
        workers, _, context = self.arguments
        self._coordinator = processes.start(context, processes.coordinate, self._address, workers)
        self._resources.callback(self._coordinator.join)
        self._resources.callback(self._coordinator.kill)

    @property
    def feed(self) -> Feed:
        """Made last, so that the workers start while the coordinator does."""
        if self._feed is None:
            hello, this = ClientHello("", 1, None, NO_BYTE_BOUND, [], []), weakref.proxy(self)
            self._feed = Feed(self._address, hello, None, self._resources, lambda: this._revive())
        return self._feed

    def start_workers(self, job: Job) -> None:
        self.lanes = range(self.lanes.stop, self.lanes.stop + job.workers)
        self._pool.employ(job, self.lanes)

    def stop_workers(self) -> None:
        self.queue.clear()
        if self.alive:
            self._pool.employ(None)

    @property
    def alive(self) -> bool:
        """Whether it belongs to this process, and has not been closed."""
        return bool(self._close.still_active()) and self.owner == os.getpid()

    def _revive(self) -> None:
        try:
            self._pool.tend()
        except ServiceError as error:
            raise RuntimeError(f"DataLoader worker exited unexpectedly: {error}") from None
        if (code := self._coordinator.exitcode) is not None:
            self.restarts += 1
            if code != -signal.SIGKILL or self.restarts > MAX_RESTARTS:
                raise RuntimeError(f"the DataLoader's coordinator ended with status {code}")
            log.warning("the coordinator was killed; it is being replaced")
            self._start_coordinator()
