"""Helpers shared by the tests."""

import hashlib
import os
import random
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

import dataloader as dl

ROOT = Path(__file__).parents[2]
COMMAND = "-m", "dataloader.cli.main"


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


class Numbers(dl.RandomDataset):
    """Sample i is `width` copies of i. `hook(indices)` runs before each read."""

    def __init__(self, size, width=4, hook=None):
        self._size, self.width, self._hook = size, width, hook

    def size(self):
        return self._size

    def next(self, indices):
        if self._hook:
            self._hook(indices)
        data = dl.empty((len(indices), self.width), np.int64)
        data[:] = indices[:, None]
        return {"data": data, "label": indices}


class Shards(dl.StreamDataset):
    """Shard s holds the labels 1000 s, 1000 s + 1, ... `hook(labels)` runs before each read."""

    def __init__(self, sizes, sized=False, hook=None):
        self._sizes, self._sized, self._hook, self.shards = sizes, sized, hook, len(sizes)

    def shard_size(self, shard):
        return self._sizes[shard] if self._sized else None

    def open(self, shard):
        self._at, self._stop = 1000 * shard, 1000 * shard + self._sizes[shard]

    def next(self, count):
        labels = np.arange(self._at, min(self._at + count, self._stop))
        if self._hook:
            self._hook(labels)
        self._at += len(labels)
        return {"data": labels[:, None] * np.ones(4), "label": labels}


def noisy(fields):
    """An augmentation that draws from every kind of generator but torch's."""
    noise = dl.rng().random() + random.random() + np.random.random()
    return {**fields, "noise": noise}


class Tally:
    """A hook that records each read, from any process."""

    def __init__(self, folder):
        self._path = folder / "tally"
        self._path.touch()

    def __call__(self, indices):
        file = os.open(self._path, os.O_WRONLY | os.O_APPEND)  # far quicker than a text file
        os.write(file, b"%d %d\n" % (os.getpid(), indices[0] if len(indices) else -1))
        os.close(file)

    def reads(self):
        """(pid, first index) for each read."""
        return [tuple(map(int, line.split())) for line in self._path.read_text().splitlines()]


class Gate:
    """A hook that holds up the reads of one sample until `open` is called."""

    def __init__(self, folder, index):
        self._folder, self._index = folder, index

    def __call__(self, indices):
        if self._index in indices and not (self._folder / "open").exists():
            (self._folder / f"waiting-{os.getpid()}").touch()
            until((self._folder / "open").exists, 100)

    def waiting(self):
        """The process that got there first, once one has."""
        files = until(lambda: list(self._folder.glob("waiting-*")))
        return psutil.Process(int(min(files, key=os.path.getmtime).name.split("-")[1]))

    def open(self):
        (self._folder / "open").touch()


def slabs(pid=None):
    """The sizes of the slabs that a process has mapped."""
    maps = psutil.Process(pid).memory_maps(grouped=False)
    return [region.size for region in maps if "dataloader-slab" in region.path]


@contextmanager
def running(arguments, stop=subprocess.Popen.terminate, **options):
    """A process with its output in `stdout`, as text. On leaving, it is stopped and waited for."""
    options = {"stdout": subprocess.PIPE, "text": True} | options
    with subprocess.Popen(list(map(str, arguments)), **options) as process:
        try:
            yield process
        finally:
            stop(process)


def interpreter(*arguments, **options):
    """A running Python that imports this tree from any folder, with its errors in `stdout` too."""
    defaults = {"env": os.environ | {"PYTHONPATH": str(ROOT)}, "stderr": subprocess.STDOUT}
    return running([sys.executable, *arguments], **defaults | options)


def command(*arguments, **options):
    """A running `dataloader ARGUMENTS`."""
    return interpreter(*COMMAND, *arguments, **options)


def script(source, *arguments, **options):
    """A running Python program that can import these helpers. It is killed on leaving."""
    header = "import sys, os, numpy as np, dataloader as dl\nfrom tests.support import *\n"
    program = [sys.executable, "-uc", header + textwrap.dedent(source), *arguments]
    return running(program, subprocess.Popen.kill, cwd=ROOT, stdin=subprocess.PIPE, **options)


def gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(alive, processes))
