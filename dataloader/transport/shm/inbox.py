"""A client's end of the channels: it maps slabs, and releases each when its last view has died."""

import math
import select
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dataloader.data.batch import Array
from dataloader.plan.steps import Cut
from dataloader.transport import codec
from dataloader.transport.messages import Delivery, Malformed, Release, Written
from dataloader.transport.shm import memory
from dataloader.transport.shm.channel import Channel, listen

MAX_HELD = 8  # slabs that a trainer may keep views of; further batches are copied out


class Loan(NamedTuple):
    """One delivery. Every view of it keeps `buffer` alive, and the end of that releases it."""

    buffer: Array
    held: set[int]
    batches: int = 1
    slab: Array | None = None  # the mapping, which lasts from one loan to the next


class Parcel:
    """A batch that has arrived and is not yet decoded."""

    __slots__ = ("_loan", "_written")

    def __init__(self, loan: Loan, written: Written) -> None:
        self._loan, self._written = loan, written

    @property
    def nbytes(self) -> int:
        return len(self._loan.buffer) // self._loan.batches

    @property
    def slab(self) -> Array | None:
        return self._loan.slab

    def open(self, copied_below: float = codec.COPIED_BELOW) -> Any:
        buffer, held, _, _ = self._loan
        if len(held) >= MAX_HELD and id(buffer) not in held:
            copied_below = math.inf
        elif copied_below != math.inf:
            held.add(id(buffer))
        return codec.read(buffer, *self._written[1:], copied_below)


class Inbox:
    def __init__(self, path: str) -> None:
        self.path = path
        self._listener = listen(path)
        self._channels: dict[int, tuple[Channel, dict[int, Array]]] = {}
        self._ready = select.poll()
        self._ready.register(self._listener, select.POLLIN)
        self._also: Sequence[int] = ()
        self._held: set[int] = set()
        # Finalisers run on any thread, so they only append here.
        self._released: deque[tuple[Channel, int]] = deque()

    def release(self) -> None:
        while self._released:
            channel, slab = self._released.popleft()
            channel.send(Release(slab))

    def receive(self, wait: float, also: Sequence[int]) -> Iterator[tuple[Cut, Parcel]]:
        for delivery, loan in self.deliveries(wait, also):
            for written in delivery.batches:
                yield written[0], Parcel(loan, written)

    def deliveries(self, wait: float, also: Sequence[int]) -> Iterator[tuple[Delivery, Loan]]:
        """What has arrived, waiting at most `wait` seconds for it or for descriptors `also`."""
        self.release()
        if also != self._also:
            for fd in self._also:
                self._ready.unregister(fd)
            for fd in also:
                self._ready.register(fd, select.POLLIN)
            self._also = also
        for fd, _ in self._ready.poll(wait * 1000):
            if fd == self._listener.fileno():
                channel = Channel(self._listener.accept()[0])
                self._channels[channel.fd] = channel, {}
                self._ready.register(channel.fd, select.POLLIN)
            elif fd in self._channels:
                yield from self._read(*self._channels[fd])

    def _read(self, channel: Channel, slabs: dict[int, Array]) -> Iterator[tuple[Delivery, Loan]]:
        channel.flush()
        for message in channel.receive():
            if isinstance(message, Release):
                slabs.pop(message.slab, None)
                continue
            if message.new and channel.descriptors:
                with open(channel.descriptors.popleft(), "rb", buffering=0) as file:
                    slabs[message.slab] = np.frombuffer(memory.map_shared(file.fileno()), np.uint8)
            if message.slab not in slabs:
                channel.refuse(Malformed(f"slab {message.slab} is unknown"))
                break
            yield message, self._borrow(channel, slabs[message.slab], message)
        if channel.broken:
            self._ready.unregister(channel.fd)
            del self._channels[channel.fd]
            channel.close()

    def _borrow(self, channel: Channel, slab: Array, delivery: Delivery) -> Loan:
        buffer = np.frombuffer(
            slab.data, np.uint8
        )  # not a view, which would have `slab` as its base
        ending = (self._held, id(buffer), self._released, (channel, delivery.slab))
        weakref.finalize(buffer, _end_loan, *ending).atexit = False
        return Loan(buffer, self._held, len(delivery.batches), slab)

    def abandon(self) -> None:
        """Leave it to a child that was just forked."""
        self._listener.close()

    def close(self) -> None:
        Path(self.path).unlink(missing_ok=True)
        self._listener.close()
        while self._channels:
            self._channels.popitem()[1][0].close()


def _end_loan(held: set[int], key: int, released: deque[Any], slab: tuple[Channel, int]) -> None:
    held.discard(key)
    released.append(slab)
