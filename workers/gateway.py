"""A pool's data port. To its workers it is one more client; it sends their slabs on as frames."""

import os
import socket
from collections import Counter
from functools import partial
from pathlib import Path

from dataloader.errors import ConfigError
from dataloader.transport import messages as m
from dataloader.transport.address import Address
from dataloader.transport.control import Hub
from dataloader.transport.leases import Lease
from dataloader.transport.shm.inbox import Inbox
from dataloader.transport.tcp.connections import MAX_THREADS, crypto_threads
from dataloader.transport.tcp.keys import Key
from dataloader.transport.tcp.ports import Port
from dataloader.workers import system
from dataloader.workers.joining import is_local
from dataloader.workers.supervisor import Child, Forked, Supervisor

FRAME_BYTES = 1 << 20  # fits the CPU's cache, and is decrypted while the next is encrypted


class Gateway:
    """A pool's hold on its gateway process. For a local service it does nothing."""

    def __init__(
        self, address: Address, pool: bytes, bind: str | None, advertise: str | None
    ) -> None:
        if (bind or advertise) and not address.port:
            raise ConfigError("--bind and --advertise are for a service at a tcp:// address")
        self._address, self._pool = address, pool
        self._bind = Port.parse(bind) if bind else None
        self._advertise = Port.parse(advertise) if advertise else None
        if self._advertise and self._advertise.wildcard:
            raise ConfigError(f"clients cannot dial --advertise {advertise}; name this host")
        self._listener = self._bind.listen() if self._bind else None  # now, to fail early
        self._supervisor = Supervisor("gateway", self._start, size=0)
        self.inbox = address.new_inbox() if address.port else ""

    def open(self, settings: m.Settings) -> m.DataPort | None:
        """Start if need be, and say where clients should dial."""
        if not (service := self._address.port):
            return None
        local = is_local(self._address, settings)
        self._bind = self._bind or Port(settings.interface if local else service.facing())
        self._listener = self._listener or self._bind.listen()
        # To a client, a wildcard means the coordinator's host.
        host = service.facing() if self._bind.wildcard and not local else self._bind.host
        host, number = self._advertise or (host, 0)
        self._supervisor.size = 1
        self.tend()
        port = host, number or self._listener.getsockname()[1]
        return m.DataPort(self._pool, self._address.path, port)

    def _start(self, child: Child) -> Forked:
        assert self._listener
        assert self._address.key
        inbox = Inbox(self.inbox)  # before the fork, so that it is there for the first task
        process = Forked("gateway", partial(_run, self._listener, self._address.key, inbox, child))
        inbox.abandon()
        return process

    def tend(self) -> None:
        self._supervisor.tend()

    def close(self) -> None:
        self._supervisor.close()
        if self.inbox:
            Path(self.inbox).unlink(missing_ok=True)
        if self._listener:
            self._listener.close()


def _run(listener: socket.socket, key: Key, inbox: Inbox, child: Child) -> None:
    system.handle(system.JOB_SIGNALS)
    pool = os.getppid()
    hub, turns = Hub(listener.fileno(), key, crypto_threads(), bulk=True), Counter[bytes]()
    fds = [each.fileno() for each in hub.sockets]

    def forward(client: bytes, delivery: m.Delivery, lease: Lease) -> None:
        data = lease.buffer.data[: delivery.used]
        frames = [data[at : at + FRAME_BYTES] for at in range(0, len(data), FRAME_BYTES)]
        # A client has several connections. If none is up, it will ask again.
        for _ in range(MAX_THREADS):
            turns[client] += 1
            if hub.send(client + bytes([turns[client] % MAX_THREADS]), delivery, frames):
                return
        del turns[client]

    child.record.mark_ready()
    while os.getppid() == pool:
        inbox.restore()
        arrived = list(hub.receive())
        for peer, _ in arrived:
            hub.send(peer, m.Ping())
        # ZeroMQ's descriptors signal only changes, so the hub is drained last before a sleep.
        for delivery, lease in inbox.receive(0 if arrived else 1, fds):
            for client in delivery.clients:
                forward(client, delivery, lease)
            del lease  # it goes back to its worker in the first round after it is sent
