"""A client's end of the channels: it maps slabs, and releases each when its last view has died."""

import errno
import select
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from dataloader.data.batch import Array
from dataloader.errors import ServiceError
from dataloader.transport.address import restore_folder
from dataloader.transport.host import out_of_files
from dataloader.transport.leases import Lease, Leases
from dataloader.transport.messages import Delivery, Malformed, Release
from dataloader.transport.shm import memory
from dataloader.transport.shm.channel import Channel, listen


class Inbox:
    def __init__(self, path: str) -> None:
        self.path = path
        self._channels: dict[int, tuple[Channel, dict[int, Array]]] = {}
        self._ready = select.poll()
        self._also: Sequence[int] = ()
        self._leases: Leases[tuple[Channel, Release]] = Leases()
        restore_folder(path)
        self._listen()

    def _listen(self) -> None:
        self._listener = listen(self.path)
        self._ready.register(self._listener, select.POLLIN)

    def restore(self) -> bool:
        """Listen anew if the socket's file has been removed, and say whether it had."""
        if not restore_folder(self.path):
            return False
        old = self._listener
        self._listen()
        self._ready.unregister(old)
        old.close()
        return True

    def release(self) -> None:
        for channel, release in self._leases.ended():
            channel.send(release)

    def receive(self, wait: float, also: Sequence[int]) -> Iterator[tuple[Delivery, Lease]]:
        """What has arrived, waiting at most `wait` seconds for it or for descriptors `also`.

        A `ServiceError` means that this process lacks files or memory, and has lost a delivery.
        """
        self.release()
        if also != self._also:
            for fd in self._also:
                self._ready.unregister(fd)
            for fd in also:
                self._ready.register(fd, select.POLLIN)
            self._also = also
        for fd, _ in self._ready.poll(wait * 1000):
            if fd in self._channels:
                yield from self._read(*self._channels[fd])
            elif fd == self._listener.fileno():
                self._accept()

    def _accept(self) -> None:
        try:
            channel = Channel(self._listener.accept()[0])
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise out_of_files() from error
            return  # the worker has gone already
        self._channels[channel.fd] = channel, {}
        self._ready.register(channel.fd, select.POLLIN)

    def _read(self, channel: Channel, slabs: dict[int, Array]) -> Iterator[tuple[Delivery, Lease]]:
        channel.flush()
        try:
            for message in channel.receive():
                if isinstance(message, Release):
                    slabs.pop(message.slab, None)
                    continue
                if message.new and channel.descriptors:
                    with open(channel.descriptors.popleft(), "rb", buffering=0) as file:
                        mapped = memory.map_shared(file.fileno())
                    slabs[message.slab] = np.frombuffer(mapped, np.uint8)
                if (slab := slabs.get(message.slab)) is None:
                    channel.refuse(Malformed(f"shared buffer {message.slab} is unknown"))
                    break
                yield message, self._lend(slab, channel, Release(message.slab))
        except ServiceError:
            self._drop(channel)  # its worker then dials again, and starts with new slabs
            raise
        if channel.broken:
            self._drop(channel)

    def _lend(self, slab: Array, channel: Channel, release: Release) -> Lease:
        lease = self._leases.lend(slab, (channel, release), shared=True)
        lease.keep_slab = partial(setattr, release, "keep", True)
        return lease

    def _drop(self, channel: Channel) -> None:
        self._ready.unregister(channel.fd)
        del self._channels[channel.fd]
        channel.close()

    def abandon(self) -> None:
        """Leave it to a child that was just forked."""
        self._listener.close()

    def close(self) -> None:
        Path(self.path).unlink(missing_ok=True)
        self._listener.close()
        self._leases.clear()
        while self._channels:
            self._channels.popitem()[1][0].close()
