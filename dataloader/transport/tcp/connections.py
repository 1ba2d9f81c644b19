"""A client's connections to the data ports of pools on other hosts."""

import itertools
import math
import time
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import zmq

from dataloader.data.batch import Array
from dataloader.plan.steps import Cut
from dataloader.transport import messages as m
from dataloader.transport.address import Address
from dataloader.transport.control import POLLIN, POLLOUT, Context, Socket, dealer, events
from dataloader.transport.host import usable_cores
from dataloader.transport.shm.inbox import Loan, Parcel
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
class Tap:
    port: Port
    sockets: list[Socket]
    since: float  # when it was last known to work
    open: set[Socket] = field(default_factory=set)  # those that the pool has answered on
    reported: bool = False


class Taps:
    def __init__(self, address: Address, client: bytes) -> None:
        self._address, self._client = address, client
        self._context: Context | None = None
        self._local: list[bytes] = []
        self._taps: dict[bytes, Tap] = {}
        self.fds: list[int] = []  # to wait on, once `receive` has drained their sockets
        self.lost = False  # a connection has broken, perhaps with batches on their way
        self._broke = -math.inf
        self._turns = itertools.count()
        self._spare: deque[Array] = deque(maxlen=MAX_SPARE)  # finalisers append, on any thread

    def steady(self) -> bool:
        """Whether silence means a slow link. After a break, tasks under way may yet be lost."""
        return bool(self._taps) and time.monotonic() - self._broke > SETTLED_AFTER

    def _lose(self) -> None:
        self.lost, self._broke = True, time.monotonic()

    def reach(self) -> list[bytes]:
        """The pools whose batches can get here."""
        return self._local + [pool for pool, tap in self._taps.items() if tap.open]

    def unreachable(self) -> list[str]:
        return [str(tap.port) for tap in self._taps.values() if not tap.open]

    def follow(self, pools: list[m.DataPort]) -> None:
        self._local = [each.pool for each in pools if each.host == self._address.path]
        remote = {each.pool: each for each in pools if each.host != self._address.path}
        for pool in self._taps.keys() - remote.keys():
            self._lose()
            for socket in self._taps.pop(pool).sockets:
                socket.close()
        for pool in remote.keys() - self._taps.keys():
            self._taps[pool] = self._dial(Port(*remote[pool].port), len(remote))
        self.fds = [socket.fileno() for tap in self._taps.values() for socket in tap.sockets]

    def _dial(self, port: Port, pools: int) -> Tap:
        assert self._address.port
        if port.wildcard:  # on the coordinator's host
            port = Port(self._address.port.to_dial().host, port.number)
        threads = crypto_threads()
        if not self._context:
            self._context = Context(threads)
            self._context.set(zmq.MAX_SOCKETS, MAX_SOCKETS)
        sockets = []
        # Enough to keep every thread busy, and no more: each takes two of the trainer's files.
        for number in range(math.ceil(threads / pools)):
            identity = self._client + bytes([number])
            sockets.append(dealer(self._context, identity, port, self._address.key))
            sockets[-1].affinity = 1 << next(self._turns) % threads
            sockets[-1].connect(str(port))
        return Tap(port, sockets, time.monotonic())

    def receive(self) -> Iterator[tuple[Cut, Parcel]]:
        now = time.monotonic()
        for tap in self._taps.values():
            for socket in tap.sockets:
                while (ready := events(socket)) & POLLIN:
                    yield from self._read(tap, socket)
                if socket in tap.open and not ready & POLLOUT:
                    tap.open.remove(socket)
                    tap.since = now
                    self._lose()
            if tap.open:
                tap.reported = False
            elif not tap.reported and now - tap.since > REPORTED_AFTER:
                tap.reported = True
                m.log.warning(
                    "cannot reach the pool at %s, so it gets none of this client's tasks. "
                    "Check its --bind and --advertise, and any firewall",
                    tap.port,
                )

    def _read(self, tap: Tap, socket: Socket) -> Iterator[tuple[Cut, Parcel]]:
        head, *frames = socket.recv_multipart(copy=False)
        try:
            message = m.decode(head.bytes, "tap")
        except m.Malformed as error:
            return m.log_refusal(error)
        if isinstance(message, m.Ping):  # the answer to a new connection
            if socket in tap.open:
                self._lose()
            tap.open.add(socket)
            return
        buffer = self._buffer(sum(map(len, frames)))  # frames are not aligned
        if frames:
            np.concatenate([np.frombuffer(frame.buffer, np.uint8) for frame in frames], out=buffer)
        loan = Loan(buffer, set(), len(message.batches))
        for written in message.batches:
            yield written[0], Parcel(loan, written)

    def _buffer(self, size: int) -> Array:
        """Fresh pages are expensive, so memory is reused once no view of it lives."""
        memory = self._spare.pop() if self._spare else None
        if memory is None or not size <= len(memory) <= 2 * size:
            memory = private_buffer(size)
        buffer = np.frombuffer(memory.data, np.uint8, size)  # not a view: it is its views' base
        weakref.finalize(buffer, self._spare.append, memory).atexit = False
        return buffer

    def close(self) -> None:
        if self._context:
            self._context.destroy()
