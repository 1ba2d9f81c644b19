"""A worker's slabs for one client. A slab is lent with each delivery, and reused once released."""

import itertools
import mmap
import os

import numpy as np

from dataloader.pipeline.batch import Array
from dataloader.pipeline.cuts import Cut
from dataloader.transport import memory
from dataloader.transport.channel import Channel, dial
from dataloader.transport.messages import Delivery, Release

SPARE_SLABS = 4  # fresh pages cost more than filling them, so a few free slabs are kept
OVERSIZE = 4  # a slab this many times the need is given back
MIN_SIZE = 64 << 10


class Slab:
    _ids = itertools.count()

    def __init__(self, need: int) -> None:
        # Four sizes per doubling, so that batches of nearly one size fit each other's slabs.
        size = memory.aligned(need, max(mmap.PAGESIZE, 1 << max(0, need.bit_length() - 3)))
        self.id, self.new = next(self._ids), True
        self.fd = memory.reserve("slab", size)
        self.buffer: Array = np.frombuffer(memory.map_shared(self.fd), np.uint8)


class Outbox:
    def __init__(self, inbox: str) -> None:
        self.channel = Channel(dial(inbox))
        self._free: list[Slab] = []
        self._lent: dict[int, Slab] = {}

    def take(self, need: int) -> Slab:
        """A slab of at least `need` bytes. The latest freed is the likeliest to be in cache."""
        need = max(need, MIN_SIZE)
        self.collect()
        for slab in [s for s in self._free if not need <= len(s.buffer) <= OVERSIZE * need]:
            self._free.remove(slab)
            self._discard(slab)
        return self._free.pop() if self._free else Slab(need)

    def put_back(self, slab: Slab) -> None:
        self._free.append(slab)
        if len(self._free) > SPARE_SLABS:
            self._discard(self._free.pop(0))

    def deliver(self, slab: Slab, batches: list[tuple[Cut, int, int]]) -> None:
        self._lent[slab.id] = slab
        self.channel.send(Delivery(slab.id, slab.new, batches), slab.fd if slab.new else None)
        slab.new = False

    def collect(self) -> None:
        """Take back what the client has released."""
        for message in self.channel.receive():
            if slab := self._lent.pop(message.slab, None):
                self.put_back(slab)

    def _discard(self, slab: Slab) -> None:
        os.close(slab.fd)
        if not slab.new:
            self.channel.send(Release(slab.id))

    def close(self) -> None:
        self.channel.close()
        for slab in [*self._free, *self._lent.values()]:
            os.close(slab.fd)
