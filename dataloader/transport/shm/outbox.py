"""A worker's slabs for one inbox. A slab is lent with each delivery, and reused once released."""

import itertools
import mmap
import time

import numpy as np
from msgspec.structs import replace

from dataloader.data.batch import Array
from dataloader.errors import ServiceError
from dataloader.transport.messages import Delivery, Release
from dataloader.transport.shm import memory
from dataloader.transport.shm.channel import Channel, dial

KEPT_SECONDS = 2.0  # fresh pages cost more than filling them, so a free slab is kept for a while
PINNED_SECONDS = 300.0  # a trainer that is bound by its GPU seldom comes to each worker
MAX_FREE = 32  # a client releases many at once: a stream has a run in each lane
OVERSIZE = 4  # a slab more than this many times the need is given back
MIN_SIZE = 64 << 10


class Slab:
    _ids = itertools.count()

    def __init__(self, need: int) -> None:
        # Four sizes per doubling, so that batches of nearly one size fit each other's slabs.
        size = memory.aligned(need, max(mmap.PAGESIZE, 1 << max(0, need.bit_length() - 3)))
        self.id, self.new, self.freed = next(self._ids), True, 0.0
        self.pinned = False  # by the client, which would have to pin any new slab in its place
        self.file = memory.reserve("slab", size)
        try:
            self.buffer: Array = np.frombuffer(memory.map_shared(self.file.fd), np.uint8)
        except ServiceError:
            self.file.close()
            raise


class Outbox:
    def __init__(self, inbox: str) -> None:
        self.channel = Channel(dial(inbox))
        self._free: list[Slab] = []
        self._lent: dict[int, Slab] = {}

    def take(self, need: int) -> Slab:
        """A slab of at least `need` bytes. The latest freed is the likeliest to be in cache."""
        need = max(need, MIN_SIZE)
        self.collect()
        for slab in self._free[::-1]:
            if len(slab.buffer) > OVERSIZE * max(need, 8 << 20):
                self._discard(slab)
            elif need <= len(slab.buffer) <= OVERSIZE * need:
                self._free.remove(slab)
                return slab
        if outgrown := [slab for slab in self._free if len(slab.buffer) < need]:
            self._discard(outgrown[0])  # so that growing sizes do not pile slabs up
        return Slab(need)

    def put_back(self, slab: Slab) -> None:
        slab.freed = time.monotonic()
        self._free.append(slab)
        self.trim()

    def trim(self) -> None:
        """Give back the free slabs that are not being reused."""
        now = time.monotonic()
        idle = itertools.takewhile(lambda slab: slab.freed < now - KEPT_SECONDS, self._free)
        for slab in [s for s in idle if not s.pinned or s.freed < now - PINNED_SECONDS]:
            self._discard(slab)
        while len(self._free) > MAX_FREE:
            self._discard(self._free[0])

    def deliver(self, slab: Slab, contents: Delivery, clients: list[bytes]) -> None:
        self._lent[slab.id] = slab
        delivery = replace(contents, slab=slab.id, new=slab.new, clients=clients)
        self.channel.send(delivery, slab.file.fd if slab.new else None)
        slab.new = False

    def collect(self) -> None:
        """Take back what the client has released."""
        for message in self.channel.receive():
            if slab := self._lent.pop(message.slab, None):
                slab.pinned |= isinstance(message, Release) and message.keep
                self.put_back(slab)

    def _discard(self, slab: Slab) -> None:
        self._free.remove(slab)
        slab.file.close()
        if not slab.new:
            self.channel.send(Release(slab.id))

    def close(self) -> None:
        self.channel.close()
        for slab in [*self._free, *self._lent.values()]:
            slab.file.close()
