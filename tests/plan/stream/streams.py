"""The datasets of `test_lanes.py`. They are apart so that pools need not import Hypothesis."""

import fcntl
import os
from types import SimpleNamespace

import numpy as np

import dataloader as dl


class Shards(dl.StreamDataset):
    """Sample i of shard s is 1000 s + i. Every sample read is added to the file `log`."""

    def __init__(self, sizes, sized=False, most=1000, total=None, log=None):
        self.sizes, self.shards = sizes, len(sizes)
        self.sized, self.most, self.total, self.log = sized, most, total, log
        self.at = 0

    def size(self):
        return self.total

    def shard_size(self, shard):
        return self.sizes[shard] if self.sized else None

    def open(self, shard):
        self.shard = shard

    def next(self, count):
        start = self.at
        self.at = min(start + min(count, self.most), self.sizes[self.shard])
        values = np.arange(start, self.at) + 1000 * self.shard
        if self.log:
            with open(self.log, "a") as file:
                file.write("".join(f"{value}\n" for value in values))
        return self.form(values)

    def form(self, values):
        return dl.Example(values)


class Skipping(Shards):
    def skip(self, count):
        self.at += count


class Objects(Shards):
    def form(self, values):
        return [SimpleNamespace(data=value) for value in values]


class Live(dl.StreamDataset):
    """Takes numbers from a queue that all its copies share: the file's length is the next one."""

    repeatable = False

    def __init__(self, path, shards=1, each=None, total=None):
        self.path, self.shards, self.left, self.total = path, shards, each or 10**9, total

    def size(self):
        return self.total

    def next(self, count):
        count = min(count, self.left)
        self.left -= count
        with open(self.path, "ab", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            start = file.seek(0, os.SEEK_END)
            file.write(bytes(count))
        return {"data": np.arange(start, start + count)}
