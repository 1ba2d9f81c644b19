"""A loader's private service: a coordinator and a pool that last, and workers that come and go."""

import itertools
import os
import secrets
from collections.abc import Callable
from functools import partial
from multiprocessing import util
from typing import Any, TypeVar

from dataloader.client.feed import ServiceFeed, Want
from dataloader.client.shield import Shield
from dataloader.errors import ServiceError
from dataloader.plan.shares import Share
from dataloader.torch import processes
from dataloader.torch.fetching import Job
from dataloader.torch.requests import Requests
from dataloader.transport.address import Address
from dataloader.transport.messages import ClientHello
from dataloader.workers.supervisor import Supervisor

T = TypeVar("T")
NO_BYTE_BOUND = 1 << 60  # the window is the bound, and it shrinks as batches grow


class PrivateService:
    def __init__(self, workers: int, context: Any) -> None:
        self.arguments, self._shield = (workers, context), Shield()
        # Unlike weakref's, it runs before multiprocessing waits for its children at exit.
        util.Finalize(self, self._shield.close, exitpriority=10)
        # Each set of workers gets new affinities, so that those which are leaving get no task.
        self._affinities, self._epochs = range(-workers, 0), itertools.count()
        self._shield.call(self._launch, workers, context)

    def _launch(self, workers: int, context: Any) -> None:
        address = Address.parse(f"torch-{os.getpid()}-{secrets.token_hex(4)}")
        self.requests, at_close = Requests(workers), self._shield.resources.callback
        at_close(self.requests.close)
        at_close(address.remove)
        start = partial(processes.start, context, processes.coordinate, address, workers)
        coordinator = Supervisor("coordinator", start)
        at_close(coordinator.close)
        coordinator.tend()
        self._pool = processes.TorchPool(address, self.requests, context)
        at_close(self._pool.close)
        hello = ClientHello("", 1, None, NO_BYTE_BOUND)
        check = partial(_tend, self._pool, coordinator)
        self.feed = ServiceFeed(address, hello, None, self._shield, check)

    def start_workers(self, job: Job) -> None:
        self._affinities = range(self._affinities.stop, self._affinities.stop + job.workers)
        self._pool.brief(job)
        self._pool.employ(self._affinities)
        self._pool.start_workers()
        self.feed.greeting(None)  # last, so that the workers start while the coordinator does

    def brief_replacements(self, job: Job) -> None:
        self._pool.brief(job)

    @property
    def workers(self) -> list[Any]:
        return self._pool.running()

    def wait(self, find: Callable[[], T | None], want: Want, timeout: float | None) -> T:
        return self.feed.wait(find, want, timeout, meanwhile=self._pool.start_workers)

    def new_shares(self) -> list[Share]:
        """One for each worker, for a new epoch."""
        epoch = next(self._epochs)
        return [Share(epoch, affinity) for affinity in self._affinities]

    def retire(self, idle: list["PrivateService"]) -> None:
        """Dismiss the workers, and only then join the `idle`: a finaliser may not wait for it."""

        def dismiss() -> None:
            self.feed.protocol.queue.clear()
            self._pool.dismiss()
            idle.append(self)

        self._shield.call_soon(dismiss)

    @property
    def alive(self) -> bool:
        """Whether it belongs to this process, and has not been closed."""
        return not self._shield.closed and self._shield.owner == os.getpid()


def _tend(pool: processes.TorchPool, coordinator: Supervisor) -> None:
    try:
        pool.tend()
        coordinator.tend()
    except ServiceError as error:
        raise RuntimeError(f"DataLoader worker exited unexpectedly: {error}") from None
