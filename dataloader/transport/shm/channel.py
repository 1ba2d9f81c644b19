"""Unix sockets, which unlike ZeroMQ's can pass descriptors."""

import os
import socket
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from dataloader.transport import messages
from dataloader.transport.host import out_of_files

_CUT_OFF = int(socket.MSG_CTRUNC)
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # a trainer may have made that signal fatal


def listen(path: str) -> socket.socket:
    """A listening socket that only this user can reach."""
    # It gets its name last, so that a name that refuses connections is known to be stale.
    listener, draft = socket.socket(socket.AF_UNIX), Path(f"{path}~")
    try:
        draft.unlink(missing_ok=True)
        listener.bind(str(draft))
        draft.chmod(0o600)
        listener.listen(4096)
        draft.rename(path)
    except OSError:
        listener.close()
        raise
    listener.setblocking(False)
    return listener


def dial(path: str) -> socket.socket:
    """Connect, but only to a socket of this user's: what comes from it is trusted."""
    if os.stat(path).st_uid != os.getuid():
        raise PermissionError(f"{path} belongs to another user")
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(10)
        connection.connect(path)
    except OSError:
        connection.close()
        raise
    return connection


class Channel:
    """Messages between a worker and a client. Neither end ever waits for the other."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket, self.fd = connection, connection.fileno()
        self.broken = False
        self.unsent: deque[tuple[bytes, list[int]]] = deque()
        self.descriptors: deque[int] = deque()  # received, for the reader to take
        self._received = b""

    def send(self, message: messages.Message, descriptor: int | None = None) -> None:
        data = messages.encode(message)
        self.unsent.append(
            (len(data).to_bytes(4) + data, [] if descriptor is None else [descriptor])
        )
        self.flush()

    def flush(self) -> None:
        try:
            while self.unsent:
                data, fds = self.unsent[0]
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds))] if fds else []
                sent = self.socket.sendmsg([data], rights, _NO_SIGPIPE)
                self.unsent.popleft()
                if sent < len(data):
                    self.unsent.appendleft((data[sent:], []))
        except BlockingIOError:
            pass
        except OSError:  # what the other end sent can still be read; then receive() sees the end
            self.unsent.clear()

    def receive(self) -> Iterator[Any]:
        try:
            data, fds, flags, _ = socket.recv_fds(self.socket, 1 << 16, 16)
        except BlockingIOError:
            return
        except OSError:
            data, fds, flags = b"", [], 0
        self.broken = not data
        for fd in fds:
            os.set_inheritable(fd, False)
        self.descriptors += fds
        if flags & _CUT_OFF:  # the kernel has dropped a descriptor that there was no room for
            self.broken = True
            raise out_of_files()
        self._received += data
        try:
            while len(self._received) >= 4:
                end = 4 + int.from_bytes(self._received[:4])
                if end > messages.MAX_BYTES:
                    raise messages.Malformed(f"it has {end} bytes")
                if len(self._received) < end:
                    break
                data, self._received = self._received[4:end], self._received[end:]
                yield messages.decode(data, "channel")
        except messages.Malformed as error:
            self.refuse(error)

    def refuse(self, error: Exception) -> None:
        messages.log_refusal(error)
        self.broken, self._received = True, b""

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # a forked child may hold a copy
        self.socket.close()
        while self.descriptors:
            os.close(self.descriptors.pop())
