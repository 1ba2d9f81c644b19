"""A client's connections to the data ports of pools on other hosts."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from dataloader.pipeline.cuts import Cut
from dataloader.transport import messages as m
from dataloader.transport.address import Address
from dataloader.transport.host import usable_cores
from dataloader.transport.inbox import Loan, Parcel
from dataloader.transport.memory import private_buffer
from dataloader.transport.network import Port
from dataloader.transport.sockets import POLLIN, POLLOUT, Context, Socket, dealer, events

MAX_THREADS = 8  # ZeroMQ decrypts a connection in one thread, so each thread gets one to each pool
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

    def reach(self) -> list[bytes]:
        """The pools whose batches can get here."""
        return self._local + [pool for pool, tap in self._taps.items() if tap.open]

    def unreachable(self) -> list[str]:
        return [str(tap.port) for tap in self._taps.values() if not tap.open]

    def follow(self, pools: list[m.DataPort]) -> None:
        self._local = [each.pool for each in pools if each.host == self._address.path]
        remote = {each.pool: each for each in pools if each.host != self._address.path}
        for pool in self._taps.keys() - remote.keys():
            self.lost = True
            for socket in self._taps.pop(pool).sockets:
                socket.close()
        for pool in remote.keys() - self._taps.keys():
            self._taps[pool] = self._dial(Port(*remote[pool].port))
        self.fds = [socket.fileno() for tap in self._taps.values() for socket in tap.sockets]

    def _dial(self, port: Port) -> Tap:
        assert self._address.port
        if port.wildcard:  # on the coordinator's host
            port = Port(self._address.port.to_dial().host, port.number)
        threads = crypto_threads()
        self._context = self._context or Context(threads)
        sockets = []
        for thread in range(threads):
            identity = self._client + bytes([thread])
            sockets.append(dealer(self._context, identity, port, self._address.key))
            sockets[-1].affinity = 1 << thread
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
                    tap.since, self.lost = now, True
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
            self.lost |= socket in tap.open
            tap.open.add(socket)
            return
        buffer = private_buffer(sum(map(len, frames)))  # frames are not aligned
        if frames:
            np.concatenate([np.frombuffer(frame.buffer, np.uint8) for frame in frames], out=buffer)
        loan = Loan(buffer, set(), len(message.batches))
        for written in message.batches:
            yield written[0], Parcel(loan, written)

    def close(self) -> None:
        if self._context:
            self._context.destroy()
