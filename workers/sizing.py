"""`workers="auto"`: a pool grows while trainers wait and cores are free, and shrinks when idle."""

import math
import os
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

from dataloader.coordinator.advice import IDLE, WAITING
from dataloader.transport.host import usable_cores, usable_memory
from dataloader.transport.messages import Demand
from dataloader.workers.worker import private_memory

MOST = 128  # or twice the cores; workers that mostly wait would otherwise grow without end
SPARE_CORES = 0.2
SPARE_MEMORY = 0.2
CALM_ROUNDS = 3  # before shrinking: a worker too many costs less than one too few
TARGET_BUSY = 0.7


class Sizer:
    def __init__(self, size: int) -> None:
        self._start, self._calm = size, 0
        self._used: dict[int, float] = {}  # CPU seconds by worker
        self._then, self._idle = time.monotonic(), _idle_seconds()

    def resize(self, size: int, demand: Demand, pids: Iterable[int]) -> int:
        used, free, memory = self._measure(pids)
        # A container's limit is not in the host's figure. The pool may double, so it gets a third.
        if (
            psutil.virtual_memory().percent > 100 * (1 - SPARE_MEMORY)
            or memory > usable_memory() / 3
        ):
            free = 0
        return self.decide(size, demand, used, free)

    def decide(self, size: int, demand: Demand, used: float, free: float) -> int:
        """`used` is how many cores the workers took, and `free` how many nobody did."""
        calm = demand.waiting < WAITING and demand.idle > 1 - TARGET_BUSY and demand.may_shrink
        self._calm = self._calm + 1 if calm else 0
        if self._calm >= CALM_ROUNDS:
            return max(1, size // 2, min(size, math.ceil(size * (1 - demand.idle) / TARGET_BUSY)))
        if demand.waiting < WAITING or demand.idle > IDLE:
            return size
        wanted = math.ceil(size / max(1 / 3, 1 - demand.waiting))
        fitting = size + int((free - SPARE_CORES) / max(1e-3, used / size))
        return max(size, min(wanted, max(fitting, self._start), max(MOST, 2 * usable_cores())))

    def _measure(self, pids: Iterable[int]) -> tuple[float, float, int]:
        now, idle, memory, used = time.monotonic(), _idle_seconds(), 0, {}
        for pid in pids:
            with suppress(psutil.Error):
                used[pid] = sum(psutil.Process(pid).cpu_times()[:4])
                memory += private_memory(pid)
        passed = max(1e-3, now - self._then)
        cores = sum(seconds - self._used.get(pid, 0) for pid, seconds in used.items()) / passed
        # Under a CPU quota, cores may be idle that are not ours to use.
        free = min((idle - self._idle) / passed, usable_cores() - cores)
        self._then, self._idle, self._used = now, idle, used
        return cores, free, memory


def _idle_seconds() -> float:
    times = psutil.cpu_times(percpu=True)
    ours = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(times))
    return sum(t.idle + getattr(t, "iowait", 0) for core, t in enumerate(times) if core in ours)
