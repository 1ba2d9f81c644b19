"""The coordinator and the pool, started as torch starts workers: through `multiprocessing`."""

import gc
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing import process, util
from typing import Any

import torch

from dataloader.coordinator.server import Server
from dataloader.pipeline.cuts import Cut
from dataloader.pipeline.dataset import StreamDataset
from dataloader.pipeline.orders import Need, Order, Piece, Plan
from dataloader.pipeline.planner import Planner
from dataloader.pipeline.spec import Batching, Pipeline
from dataloader.torch import collate
from dataloader.torch.fetching import Job
from dataloader.torch.maker import TorchMaker
from dataloader.torch.requests import Requests
from dataloader.transport.address import Address
from dataloader.transport.bundle import Bundle
from dataloader.transport.messages import Settings
from dataloader.workers import system
from dataloader.workers.pool import Child, Pool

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
    _maker: TorchMaker

    def _work(self, child: Child) -> None:
        assert child.lane is not None
        system.handle(system.JOB_SIGNALS)
        # As in any multiprocessing child: a dataset's queues and manager proxies rely on it.
        process.BaseProcess._after_fork()  # type: ignore[attr-defined]
        child.trail.note("worker_init_fn")
        self._maker.begin(self._lanes.index(child.lane))
        child.trail.end()
        super()._work(child)
        util._run_finalizers()  # type: ignore[attr-defined]

    def stop(self) -> None:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(GRACE)
        super().stop()


def run_coordinator(address: Address, workers: int) -> None:
    _settle("coordinator", address.remove)
    settings = Settings(workers, task_timeout=math.inf, bound=True)  # torch waits for ever too
    Server(address, Bundle.freeze(pipeline(workers), settings), RequestPlanner()).run()


def run_pool(address: Address, spec: Any, job: Job, requests: Requests, lanes: range) -> None:
    _settle("pool", lambda: None)
    torch.set_num_threads(1)
    collate.install()
    system.keep_freed_memory()
    pool = TorchPool(address, len(lanes), "torch", TorchMaker(spec, job, requests), lanes)
    system.handle((signal.SIGTERM,), pool.stop)
    pool.run()


def _settle(role: str, tidy: Callable[[], None]) -> None:
    """Outlive the job's signals, but not the trainer."""
    gc.freeze()  # a collection writes to every object, which would copy the trainer's pages
    signal.set_wakeup_fd(-1)
    system.handle(tuple(number for number in system.JOB_SIGNALS if number != signal.SIGTERM))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    system.name_process(role)
    system.allow_many_files()
    parent, trainer = os.getppid(), multiprocessing.parent_process()
    assert trainer

    def watch() -> None:
        # The kernel's own signal would come when the thread that started us ends.
        while os.getppid() == parent and trainer.is_alive():
            time.sleep(OWNER_CHECK)
        tidy()
        sys.stdout.flush()
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
