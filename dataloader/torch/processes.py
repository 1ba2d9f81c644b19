"""The coordinator and the workers, started as torch starts its own: through `multiprocessing`."""

import _thread
import gc
import math
import multiprocessing
import os
import signal
import time
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, cast

import torch

from dataloader.coordinator.server import Server
from dataloader.errors import ConfigError
from dataloader.torch import collate
from dataloader.torch.fetching import Job
from dataloader.torch.maker import TorchMaker
from dataloader.torch.plan import SPEC, RequestPlan
from dataloader.torch.requests import Requests
from dataloader.transport.address import Address
from dataloader.transport.messages import Settings, WorkerHello
from dataloader.workers import system
from dataloader.workers.pool import Pool
from dataloader.workers.supervisor import Child
from dataloader.workers.worker import run_worker

GRACE = 5  # seconds that workers get to finish a batch when they are stopped, as in torch
OWNER_CHECK = 0.5


class TorchPool(Pool):
    """It lives in the trainer: a process of its own would add a third fork to torch's two."""

    _patience = 4

    def __init__(self, address: Address, requests: Requests, context: Any) -> None:
        super().__init__(address, 0, "torch")
        self._maker, self._requests, self._context = TorchMaker(SPEC), requests, context
        self._job: Callable[[], Job | None] = lambda: None
        self._affinities = range(0)

    def brief(self, job: Job) -> None:
        """Give this job to the workers that are started from now on. The caller keeps it alive.

        A dataset or `collate_fn` may refer to its loader, which the pool must not keep for ever.
        """
        self._job = weakref.ref(job)

    def employ(self, affinities: range = range(0)) -> None:
        """Get ready for one worker per affinity. It touches no socket, so it needs no shield."""
        self._affinities, self._workers.failures = affinities, 0
        self._size = self._workers.size = len(affinities)

    def dismiss(self) -> None:
        """Let the present workers leave in their own time."""
        self.employ()
        self._workers.resize()  # first, so that those which have crashed are no longer an error
        self.tend()

    def tend(self) -> None:
        """It runs on the shield, so it starts no worker."""
        for message in self._link.receive():
            self._obey(message)
        self._workers.reap()

    def running(self) -> list[Any]:
        children = sorted(self._workers.children, key=lambda child: child.slot)
        return [child.process for child in children if child.process and not child.dismissed]

    def start_workers(self) -> None:
        """Call it on the trainer's thread: as in torch, workers inherit its grad mode."""
        if len(self.running()) < self._size:
            # An interrupt in the interpreter's fork hooks would leave their locks held.
            system.deferring_signals(self._workers.resize)

    def close(self) -> None:
        self.dismiss()
        deadline = time.monotonic() + GRACE
        for child in self._workers.children:
            if process := cast(Any, child.process):
                process.join(max(0, deadline - time.monotonic()))
        self._workers.close()
        self._link.close()

    def _start(self, child: Child) -> Any:
        hello = WorkerHello(self._link.id, affinity=self._affinities[child.slot])
        arguments = self._address, hello, self._maker, self._job(), self._requests
        return start(self._context, _work, *arguments, child)


def check_context(context: Any) -> None:
    kind = getattr(context, "Process", None)
    if isinstance(kind, type) and not issubclass(kind, BaseProcess):
        raise ConfigError(
            f"multiprocessing_context is a {type(context).__name__}, whose workers would be "
            f"{kind.__name__} objects and not processes. This loader's workers must be processes: "
            "leave multiprocessing_context out (in MONAI, pass use_thread_workers=False), or use "
            "torch's loader here"
        )


def start(context: Any, run: Callable[..., None], *arguments: Any) -> Any:
    process = context.Process(target=run, args=arguments, daemon=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # ZeroMQ's threads hold nothing we use
        process.start()
    return process


def coordinate(address: Address, workers: int, child: Child) -> None:
    _settle("coordinator", tidy=partial(_remove_files, address))
    _drop_descriptors()
    settings = Settings(workers, task_timeout=math.inf)  # torch waits for ever too
    server = Server(address, SPEC, settings, RequestPlan(workers))
    child.record.mark_ready()
    server.run()


def _remove_files(address: Address) -> None:
    """The inbox too: a worker may still hold a copy of it, so that it looks alive."""
    for file in Path(address.path).parent.glob(f"{Path(address.path).name}*"):
        file.unlink(missing_ok=True)


def _drop_descriptors() -> None:
    """Or the pipes and locked files that the trainer closes would stay open between epochs."""
    trainer = multiprocessing.parent_process()
    assert trainer
    with open(os.devnull, "r+b") as null:
        for fd in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, trainer.sentinel}:
            os.dup2(null.fileno(), fd)  # not closed: inherited objects would write to its next user


def _work(
    address: Address,
    hello: WorkerHello,
    maker: TorchMaker,
    job: Job,
    requests: Requests,
    child: Child,
) -> None:
    _settle("worker", dismissed=lambda: child.record.dismissed)
    torch.set_num_threads(1)
    collate.install()
    system.keep_freed_memory()
    child.record.note("worker_init_fn")
    maker.begin(job, requests, child.slot)
    child.record.end()
    run_worker(address, child.id, hello, maker, child.record)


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

    _thread.start_new_thread(watch, ())  # `Thread.start` would wait for it to get a core
