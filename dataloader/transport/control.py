"""Every ZeroMQ socket is made here. None blocks on a send, lingers or outlives a fork."""

import errno
import math
import os
import secrets
import socket as system
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import zmq
from zmq.utils import z85

from dataloader.errors import ServiceError
from dataloader.transport import messages
from dataloader.transport.address import Address
from dataloader.transport.host import require_files
from dataloader.transport.tcp.keys import Key
from dataloader.transport.tcp.ports import Port

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]
ABSENCE = 60.0  # seconds that a coordinator may be away before its peers give up
LONGEST_SLEEP = 2.0  # of any loop that watches for an absence
FILES_PER_CONTEXT = 10  # with its first socket and connection
SILENCE = 10  # seconds after which a host that answers nothing counts as disconnected
REFUSED_FOR = 2.0  # seconds of failed handshakes that mean a wrong key, and not a restart
# As plain ints: operations on pyzmq's enums cost more than sending a message.
_NOBLOCK, _MORE, _EVENTS = int(zmq.NOBLOCK), int(zmq.SNDMORE), int(zmq.EVENTS)
POLLIN, POLLOUT = int(zmq.POLLIN), int(zmq.POLLOUT)
_HANDSHAKES = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_CLOSED  # nothing listens there
)


def new_id() -> bytes:
    return secrets.token_hex(8).encode()


def new_context(threads: int = 1) -> Context:
    require_files(FILES_PER_CONTEXT + 2 * threads)
    return Context(threads)


class Absence:
    """Counts the seconds for which a coordinator has been away.

    Time in which this process was itself stopped does not count: it had no chance to reconnect.
    """

    def __init__(self, address: Address) -> None:
        self._address, self._last, self.seconds = address, time.monotonic(), 0.0

    def update(self, connected: bool) -> None:
        before, self._last = self._last, time.monotonic()
        self.seconds = 0 if connected else self.seconds + min(self._last - before, LONGEST_SLEEP)

    def check(self, connected: bool) -> None:
        self.update(connected)
        if self.seconds > ABSENCE:
            self.seconds = 0
            raise ServiceError(
                f"the service at {self._address.text} has been away for {ABSENCE:g} s"
            )


def _open(context: Context, kind: int, key: Key | None = None) -> Socket:
    socket = context.socket(kind)
    socket.linger = 0
    # Credits keep real traffic far below this.
    socket.sndhwm = socket.rcvhwm = 4 * messages.MAX_CREDITS
    if key:
        socket.curve_publickey, socket.curve_secretkey = key.public, key.secret
        # The kernel's own probes: ZeroMQ's heartbeats would drop a peer that is only stopped.
        socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, SILENCE // 2
        socket.tcp_keepalive_intvl, socket.tcp_keepalive_cnt = 1, SILENCE // 2
        socket.tcp_maxrt = SILENCE * 1000
    return socket


def dealer(context: Context, identity: bytes, port: Port | None, key: Key | None) -> Socket:
    """A socket to connect with. It sends an empty message on each new connection."""
    socket = _open(context, zmq.DEALER, key)
    socket.routing_id, socket.probe_router = identity, True
    socket.immediate = True  # nothing is queued for a peer that is away
    socket.reconnect_ivl, socket.reconnect_ivl_max = 5, 200
    if port and key:
        socket.curve_serverkey, socket.connect_timeout = key.public, 2000
        socket.reconnect_ivl = 50  # each failed handshake costs both ends a key exchange
        socket.ipv6 = port.family() == system.AF_INET6
    return socket


def wait(watched: list[tuple[Any, int]], seconds: float) -> dict[Any, int]:
    """Sleep until some of these sockets and descriptors are ready, and return those."""
    return dict(zmq.zmq_poll(watched, math.ceil(seconds * 1000)))


def events(socket: Socket) -> int:
    return socket.get(_EVENTS)  # type: ignore[return-value]


class Hub:
    """The listening end of many links: at a local endpoint, or on a TCP listener with a key."""

    def __init__(
        self, where: str | int, key: Key | None = None, threads: int = 1, bulk: bool = False
    ) -> None:
        self._context, self._key = new_context(threads), key
        self.socket = _open(self._context, zmq.ROUTER, key)
        if bulk:
            # Batches fill a stopped trainer's buffers, which the kernel would take for silence.
            self.socket.tcp_maxrt = 0
        self.sockets = [self.socket]  # to wait on
        self.socket.router_mandatory = self.socket.router_handover = True
        # Well above our own limit, so that most oversized messages get a log line. Beyond it,
        # ZeroMQ drops the connection unread.
        self.socket.maxmsgsize = 2 * messages.MAX_BYTES
        self.socket.backlog = 4096
        if isinstance(where, str):
            self.socket.bind(where)
            return
        assert key
        # Without this handler, CURVE would admit anyone who knows the public half.
        self.sockets.append(_open(self._context, zmq.REP))
        self.sockets[1].bind("inproc://zeromq.zap.01")
        self.socket.curve_server, self.socket.zap_domain = True, b"dataloader"
        self.socket.use_fd = os.dup(where)
        self.socket.bind("tcp://127.0.0.1:0")  # with a descriptor given, this is only a name

    def _admit(self, key: Key, handler: Socket) -> None:
        while events(handler) & POLLIN:
            version, request, _, host, _, mechanism, *proof = handler.recv_multipart()
            known = mechanism == b"CURVE" and proof == [z85.decode(key.public)]
            if not known:
                messages.log.warning("refused %s: it has the wrong key", host.decode())
            handler.send_multipart([version, request, b"200" if known else b"400", b"", b"", b""])

    def send(self, peer: bytes, message: msgspec.Struct, more: Sequence[Any] = ()) -> bool:
        """False if the peer has gone. `more` are raw frames to follow, held until they are sent."""
        try:
            self.socket.send(peer, _NOBLOCK | _MORE)
            self.socket.send(messages.encode(message), _NOBLOCK | _MORE * bool(more))
            for number, frame in enumerate(more, 1):
                self.socket.send(frame, _NOBLOCK | _MORE * (number < len(more)), copy=False)
        except zmq.ZMQError as error:
            return error.errno == zmq.EAGAIN  # its queue is full of pings: it is only stopped
        return True

    def receive(self, limit: int = 256) -> Iterator[tuple[bytes, Any]]:
        """(peer, message) for what has arrived. A message of None is a new connection."""
        if self._key:
            self._admit(self._key, self.sockets[1])
        while limit and events(self.socket) & POLLIN:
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
        self._context.destroy()


class Link:
    """A peer's connection to the coordinator. It reconnects by itself, and is greeted each time."""

    def __init__(self, address: Address, identity: bytes | None = None) -> None:
        self.id, self._address = identity or new_id(), address
        self._greeted, self._context = False, new_context()
        self.socket = dealer(self._context, self.id, address.port, address.key)
        self._handshakes: Socket | None = None
        self._refused_since = math.inf
        if address.key:  # else a wrong key would look like silence
            self.socket.monitor("inproc://handshakes", _HANDSHAKES)
            self._handshakes = _open(self._context, zmq.PAIR)
            self._handshakes.rcvhwm = 0  # a full queue would stop ZeroMQ's thread
            self._handshakes.connect("inproc://handshakes")
        self.socket.connect(address.endpoint)
        self.fd: int = self.socket.fileno()

    @property
    def connected(self) -> bool:
        return bool(events(self.socket) & POLLOUT)

    def send(self, message: msgspec.Struct) -> None:
        with suppress(zmq.Again):  # the next greeting makes up for it
            self.socket.send(messages.encode(message), _NOBLOCK)

    def receive(self) -> Iterator[Any]:
        if self._handshakes and not self.connected:
            self._check_key(self._handshakes)
        while events(self.socket) & POLLIN:
            try:
                message = messages.decode(self.socket.recv(), "peer")
            except messages.Malformed as error:
                if isinstance(error, messages.WrongVersion) and not self._greeted:
                    text = self._address.text
                    raise ServiceError(f"cannot use the service at {text}: {error}") from None
                messages.log_refusal(error)
            else:
                self._greeted = True
                # The key is right. From now on a hang-up is an absence, as behind a proxy.
                self._stop_checking()
                yield message

    def _check_key(self, handshakes: Socket) -> None:
        refused, now = False, time.monotonic()
        while events(handshakes) & POLLIN:
            event, value = struct.unpack("=HI", handshakes.recv_multipart()[0])
            # With another key the service cannot read our first message, and only hangs up.
            hung_up = event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
            innocent = event in (zmq.EVENT_HANDSHAKE_SUCCEEDED, zmq.EVENT_CLOSED)
            if innocent or value == errno.EAGAIN:
                refused, self._refused_since = False, math.inf
            else:
                self._refused_since = min(self._refused_since, now)
                refused = not hung_up or now - self._refused_since > REFUSED_FOR
        if refused and self._address.key:
            raise ServiceError(
                f"wrong key: {self._address.text} refused the key in {self._address.key.path}. "
                "Use the file that the service was started with, and check the port"
            )

    def _stop_checking(self) -> None:
        if self._handshakes:
            self.socket.disable_monitor()
            self._handshakes.close()
            self._handshakes = None

    def ask(self, request: msgspec.Struct, kind: type[Any], seconds: float) -> Any:
        """Send a request, again after each greeting, and return its answer of that kind."""
        deadline, building = time.monotonic() + seconds, False
        if self._greeted:
            self.send(request)
        while (left := deadline - time.monotonic()) > 0:
            wait([(self.socket, POLLIN)], min(left, 0.25))
            for message in self.receive():
                if isinstance(message, kind):
                    return message
                if isinstance(message, messages.Greet | messages.Building):
                    building = isinstance(message, messages.Building)
                    self.send(request)
        if building and self.connected:
            raise ServiceError(
                f"the service at {self._address.text} is still building its dataset after "
                f"{seconds:g} s; try again when it is ready"
            )
        raise ServiceError(f"no service answered at {self._address.text} within {seconds:g} s")

    def close(self, linger: float = 0) -> None:
        """`linger` is how many seconds the last messages get to leave."""
        self._stop_checking()
        self.socket.close(int(linger * 1000) if self.connected else 0)
        self._context.term()
