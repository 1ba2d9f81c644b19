"""Every ZeroMQ socket is made here. None blocks on a send, lingers or outlives a fork."""

import math
import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
import zmq

from dataloader.errors import ServiceError
from dataloader.transport import messages
from dataloader.transport.address import Address

Socket = zmq.Socket[bytes]
ABSENCE = 60.0  # seconds that a coordinator may be away before its peers give up
# As plain ints: operations on pyzmq's enums cost more than sending a message.
_NOBLOCK, _MORE, _EVENTS = int(zmq.NOBLOCK), int(zmq.SNDMORE), int(zmq.EVENTS)
POLLIN, POLLOUT = int(zmq.POLLIN), int(zmq.POLLOUT)


def new_id() -> bytes:
    return secrets.token_hex(8).encode()


def _open(kind: int) -> Socket:
    socket: Socket = zmq.Context().socket(kind)
    socket.linger = 0
    # Credits keep real traffic far below this.
    socket.sndhwm = socket.rcvhwm = 4 * messages.MAX_CREDITS
    return socket


def wait(watched: list[tuple[Any, int]], seconds: float) -> dict[Any, int]:
    """Sleep until some of these sockets and descriptors are ready, and return those."""
    return dict(zmq.zmq_poll(watched, math.ceil(seconds * 1000)))


def _events(socket: Socket) -> int:
    return socket.get(_EVENTS)  # type: ignore[return-value]


def _close(socket: Socket, linger: float = 0) -> None:
    socket.close(int(linger * 1000))
    socket.context.term()


class Hub:
    """The coordinator's end of every link."""

    def __init__(self, address: Address) -> None:
        self.socket = _open(zmq.ROUTER)
        self.socket.router_mandatory = self.socket.router_handover = True
        # Well above our own limit, so that most oversized messages get a log line. Beyond it,
        # ZeroMQ drops the connection unread.
        self.socket.maxmsgsize = 2 * messages.MAX_BYTES
        self.socket.backlog = 4096
        self.socket.bind(address.endpoint)

    def send(self, peer: bytes, message: msgspec.Struct) -> bool:
        """False if the peer has gone."""
        data = messages.encode(message)
        try:
            self.socket.send(peer, _NOBLOCK | _MORE)
            self.socket.send(data, _NOBLOCK)
        except zmq.ZMQError as error:
            return error.errno == zmq.EAGAIN  # its queue is full of pings: it is only stopped
        return True

    def receive(self, limit: int = 256) -> Iterator[tuple[bytes, Any]]:
        """(peer, message) for what has arrived. A message of None is a new connection."""
        while limit and _events(self.socket) & POLLIN:
            limit -= 1
            peer, *frames = self.socket.recv_multipart()
            try:
                if len(frames) != 1:
                    raise messages.Malformed(f"it has {len(frames)} frames")
                message = messages.decode(frames[0], "coordinator") if frames[0] else None
            except messages.Malformed as error:
                messages.log_refusal(error)
            else:
                yield peer, message

    def close(self) -> None:
        _close(self.socket)


class Link:
    """A peer's connection to the coordinator. It reconnects by itself, and is greeted each time."""

    def __init__(self, address: Address, identity: bytes | None = None) -> None:
        self.id, self._address = identity or new_id(), address
        self._greeted = False
        self.socket = _open(zmq.DEALER)
        self.socket.routing_id = self.id
        self.socket.probe_router = True  # an empty message on each new connection
        self.socket.immediate = True  # nothing is queued for a coordinator that is away
        self.socket.reconnect_ivl, self.socket.reconnect_ivl_max = 5, 200
        self.socket.connect(address.endpoint)
        self.fd: int = self.socket.fileno()

    @property
    def connected(self) -> bool:
        return bool(_events(self.socket) & POLLOUT)

    def send(self, message: msgspec.Struct) -> None:
        with suppress(zmq.Again):  # the next greeting makes up for it
            self.socket.send(messages.encode(message), _NOBLOCK)

    def receive(self) -> Iterator[Any]:
        while _events(self.socket) & POLLIN:
            try:
                message = messages.decode(self.socket.recv(), "peer")
            except messages.Malformed as error:
                if isinstance(error, messages.WrongVersion) and not self._greeted:
                    text = self._address.text
                    raise ServiceError(f"cannot use the service at {text}: {error}") from None
                messages.log_refusal(error)
            else:
                self._greeted = True
                yield message

    def close(self, linger: float = 0) -> None:
        """`linger` is how many seconds the last messages get to leave."""
        _close(self.socket, linger if self.connected else 0)
