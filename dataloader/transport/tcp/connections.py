"""A client's connections to the data ports of pools on other hosts."""

import itertools
import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import zmq

from dataloader.data.batch import Array
from dataloader.transport import messages as m
from dataloader.transport.address import Address
from dataloader.transport.control import (
    POLLIN,
    POLLOUT,
    Context,
    Socket,
    dealer,
    events,
    new_context,
)
from dataloader.transport.host import usable_cores
from dataloader.transport.leases import Lease, Leases
from dataloader.transport.shm.memory import private_buffer
from dataloader.transport.tcp.ports import Port

MAX_THREADS = 8  # ZeroMQ decrypts a connection in one thread, so a client makes several
MAX_SOCKETS = 8192
MAX_SPARE = 4
SETTLED_AFTER = 30.0
REPORTED_AFTER = 5.0


def crypto_threads() -> int:
    return min(MAX_THREADS, usable_cores())


@dataclass
class PoolConnection:
    port: Port
    sockets: list[Socket]
    since: float  # when it was last known to work
    open: set[Socket] = field(default_factory=set)  # those that the pool has answered on
    reported: bool = False


class DataConnections:
    def __init__(self, address: Address, client: bytes) -> None:
        self._address, self._client = address, client
        self._context: Context | None = None
        self._local: list[bytes] = []
        self._pools: dict[bytes, PoolConnection] = {}
        self.fds: list[int] = []  # to wait on, once `receive` has drained their sockets
        self.lost = False  # a connection has broken, perhaps with batches on their way
        self._broke = -math.inf
        self._turns = itertools.count()
        self._spare: deque[Array] = deque(maxlen=MAX_SPARE)
        self._leases: Leases[Array] = Leases()

    def steady(self) -> bool:
        """Whether silence means a slow link. After a break, tasks under way may yet be lost."""
        return bool(self._pools) and time.monotonic() - self._broke > SETTLED_AFTER

    def _lose(self) -> None:
        self.lost, self._broke = True, time.monotonic()

    def reach(self) -> list[bytes]:
        """The pools whose batches can get here."""
        return self._local + [pool for pool, connection in self._pools.items() if connection.open]

    def unreachable(self) -> list[str]:
        return [str(connection.port) for connection in self._pools.values() if not connection.open]

    def follow(self, pools: list[m.DataPort]) -> None:
        self._local = [each.pool for each in pools if each.host == self._address.path]
        remote = {each.pool: each for each in pools if each.host != self._address.path}
        for pool in self._pools.keys() - remote.keys():
            self._lose()
            for socket in self._pools.pop(pool).sockets:
                socket.close()
        for pool in remote.keys() - self._pools.keys():
            self._pools[pool] = self._dial(Port(*remote[pool].port), len(remote))
        self.fds = [
            socket.fileno() for connection in self._pools.values() for socket in connection.sockets
        ]

    def _dial(self, port: Port, pools: int) -> PoolConnection:
        assert self._address.port
        if port.wildcard:  # on the coordinator's host
            port = Port(self._address.port.to_dial().host, port.number)
        threads = crypto_threads()
        if not self._context:
            self._context = new_context(threads)
            self._context.set(zmq.MAX_SOCKETS, MAX_SOCKETS)
        sockets = []
        # Enough to keep every thread busy, and no more: each takes two of the trainer's files.
        for number in range(math.ceil(threads / pools)):
            identity = self._client + bytes([number])
            sockets.append(dealer(self._context, identity, port, self._address.key))
            sockets[-1].affinity = 1 << next(self._turns) % threads
            sockets[-1].connect(str(port))
        return PoolConnection(port, sockets, time.monotonic())

    def receive(self) -> Iterator[tuple[m.Delivery, Lease]]:
        now = time.monotonic()
        self._spare += self._leases.ended()
        for connection in self._pools.values():
            for socket in connection.sockets:
                while (ready := events(socket)) & POLLIN:
                    yield from self._read(connection, socket)
                if socket in connection.open and not ready & POLLOUT:
                    connection.open.remove(socket)
                    connection.since = now
                    self._lose()
            if connection.open:
                connection.reported = False
            elif not connection.reported and now - connection.since > REPORTED_AFTER:
                connection.reported = True
                m.log.warning(
                    "cannot reach the pool at %s, so it makes no batches for this trainer. "
                    "Check its --bind and --advertise, and any firewall",
                    connection.port,
                )

    def _read(
        self, connection: PoolConnection, socket: Socket
    ) -> Iterator[tuple[m.Delivery, Lease]]:
        head, *frames = socket.recv_multipart(copy=False)
        try:
            message = m.decode(head.bytes, "data")
        except m.Malformed as error:
            return m.log_refusal(error)
        if isinstance(message, m.Ping):  # the answer to a new connection
            if socket in connection.open:
                self._lose()
            connection.open.add(socket)
            return
        lease = self._lease(sum(map(len, frames)))  # frames are not aligned
        if frames:
            pieces = [np.frombuffer(frame.buffer, np.uint8) for frame in frames]
            np.concatenate(pieces, out=lease.buffer)
        yield message, lease

    def _lease(self, size: int) -> Lease:
        """Fresh pages are expensive, so memory is reused once no view of it lives."""
        memory = self._spare.pop() if self._spare else None
        if memory is None or not size <= len(memory) <= 2 * size:
            memory = private_buffer(size)
        return self._leases.lend(memory[:size], memory, shared=False)

    def close(self) -> None:
        if self._context:
            self._context.destroy()
        self._leases.clear()
        self._spare.clear()
