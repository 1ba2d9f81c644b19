"""The coordinator and the workers, started as torch starts its own: through `multiprocessing`."""

import gc
import math
import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

from dataloader.coordinator.server import Server
from dataloader.data.dataset import StreamDataset
from dataloader.execute.frozen import Bundle
from dataloader.plan.indexed import Planner
from dataloader.plan.interface import Need, Order, Piece, Plan
from dataloader.plan.spec import Batching, Pipeline, Spec
from dataloader.plan.steps import Cut
from dataloader.torch import collate
from dataloader.torch.fetching import Job
from dataloader.torch.maker import TorchMaker
from dataloader.torch.requests import Requests
from dataloader.transport.address import Address
from dataloader.transport.messages import Settings, WorkerHello
from dataloader.workers import system
from dataloader.workers.pool import Child, Pool
from dataloader.workers.worker import run_worker

GRACE = 5  # seconds that workers get to finish a batch when they are stopped, as in torch
OWNER_CHECK = 0.5


class Replies(StreamDataset):
    """All that the engine is told: an unsized stream, with a lane for each worker."""

    def next(self, count: int) -> Any:
        raise NotImplementedError("a TorchMaker makes the replies")


def pipeline(workers: int) -> Pipeline:
    replies = Replies()
    replies.shards = workers
    return Batching(replies.interleave(lanes=workers)).build()


class RequestPlanner(Planner):
    """The trainer has planned already: a cut names its lane, so there is nothing to learn."""

    def plan(self, cut: Cut, ahead: int = 0) -> Plan:
        return Order(cut, pieces=(Piece(0, cut.epoch, cut.start, cut.start + 1),))

    def learn(self, need: Need, answer: Any) -> None:
        pass

    def retry(self, epoch: int) -> None:
        pass

    def forget(self, epoch: int) -> bool:
        return False


class TorchPool(Pool):
    """It lives in the trainer: a process of its own would add a third fork to torch's two."""

    _max_false_starts = 3

    def __init__(self, address: Address, spec: Spec, requests: Requests, context: Any) -> None:
        super().__init__(address, 0, "torch")
        self._maker, self._requests, self._context = TorchMaker(spec), requests, context
        self._processes: dict[int, Any] = {}
        self._job: Job | None = None

    def employ(self, job: Job | None, lanes: range = range(0)) -> None:
        """Start a worker for each lane. With none, the workers leave in their own time."""
        self._job, self._lanes, self._size, self._false_starts = job, lanes, len(lanes), 0
        self.tend()

    def close(self) -> None:
        self.employ(None)
        deadline = time.monotonic() + GRACE
        for process in self._processes.values():
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
            process.join()
        self._reap()
        self._link.close()

    def _start(self, child: Child) -> int:
        assert child.lane is not None
        work = self._job, self._requests, self._lanes.index(child.lane)
        arguments = self._address, self._link.id, child, self._maker, work
        process = start(self._context, _work, *arguments)
        self._processes[process.pid] = process
        return int(process.pid)

    def _status(self, pid: int) -> int | None:
        if (code := self._processes[pid].exitcode) is None:
            return None
        self._processes.pop(pid).close()
        return int(-code if code < 0 else code << 8)  # as waitpid gives it


def start(context: Any, run: Callable[..., None], *arguments: Any) -> Any:
    process = context.Process(target=run, args=arguments, daemon=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # ZeroMQ's threads hold nothing we use
        process.start()
    return process


def coordinate(address: Address, workers: int) -> None:
    _settle("coordinator", tidy=address.remove)
    _drop_descriptors()
    settings = Settings(workers, task_timeout=math.inf, bound=True)  # torch waits for ever too
    Server(address, Bundle.freeze(pipeline(workers), settings), RequestPlanner()).run()


def _drop_descriptors() -> None:
    """Or the pipes and locked files that the trainer closes would stay open between epochs."""
    trainer = multiprocessing.parent_process()
    assert trainer
    with open(os.devnull, "r+b") as null:
        for fd in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, trainer.sentinel}:
            os.dup2(null.fileno(), fd)  # not closed: inherited objects would write to its next user


def _work(address: Address, pool: bytes, child: Child, maker: TorchMaker, work: Any) -> None:
    _settle("worker", dismissed=lambda: child.trail.dismissed)
    torch.set_num_threads(1)
    collate.install()
    system.keep_freed_memory()
    child.trail.note("worker_init_fn")
    maker.begin(*work)
    child.trail.end()
    run_worker(address, child.id, WorkerHello(pool, child.lane), maker, child.trail)


def _settle(
    role: str, tidy: Callable[[], None] = lambda: None, dismissed: Callable[[], bool] = bool
) -> None:
    """Outlive the job's signals, but neither the trainer nor a dismissal."""
    gc.freeze()  # a collection writes to every object, which would copy the trainer's pages
    signal.set_wakeup_fd(-1)
    system.handle(system.JOB_SIGNALS)
    system.name_process(role)
    system.allow_many_files()
    parent, trainer = os.getppid(), multiprocessing.parent_process()
    assert trainer

    def watch() -> None:
        # The kernel's own signal would come when the thread that started us ends.
        while os.getppid() == parent and trainer.is_alive() and not dismissed():
            time.sleep(OWNER_CHECK)
        time.sleep(GRACE if dismissed() else 0)
        tidy()
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
