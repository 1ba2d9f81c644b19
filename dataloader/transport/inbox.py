"""A client's end of the channels: it maps slabs, and releases each when its last view has died."""

import math
import select
import weakref
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dataloader.pipeline.batch import Array
from dataloader.pipeline.cuts import Cut
from dataloader.transport import codec, memory
from dataloader.transport.channel import Channel, listen
from dataloader.transport.messages import Delivery, Malformed, Release, Written

MAX_HELD = 8  # slabs that a trainer may keep views of; further batches are copied out


class Loan:
    """One delivery. Every view of it keeps `buffer` alive, and the end of that releases it."""

    __slots__ = ("buffer", "held", "nbytes")

    def __init__(self, buffer: Array, held: set[int], batches: int = 1) -> None:
        self.buffer, self.held, self.nbytes = buffer, held, len(buffer) // batches


class Parcel:
    """A batch that has arrived and is not yet decoded."""

    __slots__ = ("_loan", "_written", "nbytes")

    def __init__(self, loan: Loan, written: Written) -> None:
        self._loan, self._written, self.nbytes = loan, written, loan.nbytes

    def open(self, copy: bool = False) -> Any:
        buffer, held = self._loan.buffer, self._loan.held
        if copy or (len(held) >= MAX_HELD and id(buffer) not in held):
            return codec.read(buffer, *self._written[1:], math.inf)
        held.add(id(buffer))
        return codec.read(buffer, *self._written[1:])


class Inbox:
    def __init__(self, path: str) -> None:
        self.path = path
        self._listener = listen(path)
        self._channels: dict[int, tuple[Channel, dict[int, memoryview]]] = {}
        self._ready = select.poll()
        self._ready.register(self._listener, select.POLLIN)
        self._held: set[int] = set()
        # Finalisers run on any thread, so they only append here.
        self._released: deque[tuple[Channel, int]] = deque()

    def release(self) -> None:
        while self._released:
            channel, slab = self._released.popleft()
            channel.send(Release(slab))

    def receive(self, wait: float, also: int) -> Iterator[tuple[Cut, Parcel]]:
        """What has arrived, waiting at most `wait` seconds for it or for descriptor `also`."""
        self.release()
        self._ready.register(also, select.POLLIN)
        for fd, _ in self._ready.poll(wait * 1000):
            if fd == self._listener.fileno():
                channel = Channel(self._listener.accept()[0])
                self._channels[channel.fd] = channel, {}
                self._ready.register(channel.fd, select.POLLIN)
            elif fd != also:
                yield from self._read(*self._channels[fd])

    def _read(self, channel: Channel, slabs: dict[int, memoryview]) -> Iterator[tuple[Cut, Parcel]]:
        channel.flush()
        for message in channel.receive():
            if isinstance(message, Release):
                slabs.pop(message.slab, None)
                continue
            if message.new and channel.descriptors:
                with open(channel.descriptors.popleft(), "rb", buffering=0) as file:
                    slabs[message.slab] = memory.map_shared(file.fileno())
            if message.slab not in slabs or not message.batches:
                channel.refuse(Malformed(f"slab {message.slab} is unknown or empty"))
                break
            loan = self._borrow(channel, slabs[message.slab], message)
            for written in message.batches:
                yield written[0], Parcel(loan, written)
        if channel.broken:
            self._ready.unregister(channel.fd)
            del self._channels[channel.fd]
            channel.close()

    def _borrow(self, channel: Channel, slab: memoryview, delivery: Delivery) -> Loan:
        buffer = np.frombuffer(slab, np.uint8)
        ending = (self._held, id(buffer), self._released, (channel, delivery.slab))
        weakref.finalize(buffer, _end_loan, *ending).atexit = False
        return Loan(buffer, self._held, len(delivery.batches))

    def close(self) -> None:
        Path(self.path).unlink(missing_ok=True)
        self._listener.close()
        while self._channels:
            self._channels.popitem()[1][0].close()


def _end_loan(held: set[int], key: int, released: deque[Any], slab: tuple[Channel, int]) -> None:
    held.discard(key)
    released.append(slab)
