"""Helpers shared by the tests."""

import hashlib
import time

import numpy as np
import psutil


def descendants(role=None, root=None):
    """Our processes under `root`: all, or each "keeper", "coordinator", "pool" or "worker"."""
    found = []
    for child in psutil.Process(root).children(recursive=True):
        try:
            name = child.name()
            if name.startswith(f"dl-{role or ''}") and child.status() != psutil.STATUS_ZOMBIE:
                found.append(child)
        except psutil.NoSuchProcess:
            pass
    return found


def until(condition, seconds=30):
    """Wait for something that has no event of its own, such as another process's exit."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


def digest(batch):
    """A hash of everything that a trainer can see in a batch."""

    def plain(value):
        if isinstance(value, dict):
            return {name: plain(inner) for name, inner in value.items()}
        if isinstance(value, list | tuple):
            return [plain(inner) for inner in value]
        if isinstance(value, np.ndarray):
            return value.dtype.str, value.shape, value.tobytes()
        return value

    seen = plain([batch, batch.index, batch.size, batch.pad, batch.epoch, batch.step])
    return hashlib.sha256(repr(seen).encode()).hexdigest()[:16]


def digests(loader, epochs=1):
    return [digest(batch) for _ in range(epochs) for batch in loader]
