"""The cores at hand, and what this process and its descendants use."""

import os

import psutil


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def memory_mb() -> float:
    """Summed PSS, which counts a shared page once. Only Linux reports it."""
    return sum(process.memory_full_info().pss for process in _family()) / 1e6


def cpu_seconds() -> float:
    return sum(sum(process.cpu_times()[:2]) for process in _family())


def _family() -> list[psutil.Process]:
    this = psutil.Process()
    return [this, *this.children(recursive=True)]
