"""Hosts and ports."""

import re
import socket
from contextlib import suppress
from typing import NamedTuple

from dataloader.errors import ConfigError, ServiceError

_LOOPBACK = {"*": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}  # by wildcard


class Port(NamedTuple):
    host: str
    number: int = 0  # 0: any that is free

    @classmethod
    def parse(cls, text: str, need_number: bool = False) -> "Port":
        pattern = (
            r"(?:tcp://)?(?:\[([0-9A-Fa-f:.]+(?:%\w+)?)\]|([\w.-]{1,200}|\*))(?::(\d{1,5}|\*))?/?"
        )
        match = re.fullmatch(pattern, text, re.ASCII)
        number = int(match[3].replace("*", "0")) if match and match[3] else 0
        if not match or number > 65535 or (need_number and not match[3]):
            raise ConfigError(
                f"{text!r} is not a TCP address; write tcp://HOST:PORT or tcp://[IPV6]:PORT"
            )
        return cls(match[1] or match[2], number)

    def __str__(self) -> str:
        return f"tcp://{f'[{self.host}]' if ':' in self.host else self.host}:{self.number}"

    @property
    def wildcard(self) -> bool:
        return self.host in _LOOPBACK

    def to_dial(self) -> "Port":
        return Port(_LOOPBACK.get(self.host, self.host), self.number)

    def family(self) -> socket.AddressFamily:
        """IPv4 where a name has both, so that whoever listens and whoever dials agree."""
        with suppress(OSError, UnicodeError):
            found = {entry[0] for entry in socket.getaddrinfo(self.to_dial().host, None)}
            return socket.AF_INET if socket.AF_INET in found else socket.AF_INET6
        return socket.AF_INET  # the name may come to exist

    def listen(self) -> socket.socket:
        """The socket outlives the process that serves it, so a replacement has the same port."""
        where = "" if self.host == "*" else self.host, self.number
        try:
            listener = socket.create_server(
                where, family=self.family(), backlog=4096, dualstack_ipv6=self.host == "::"
            )
        except (OSError, UnicodeError) as error:
            raise ServiceError(f"cannot listen at {self}: {error}") from error
        listener.setblocking(False)
        return listener

    def facing(self) -> str:
        """This host's address on the way to that port. Nothing is sent."""
        with socket.socket(self.family(), socket.SOCK_DGRAM) as probe:
            probe.connect(self.to_dial())
            return str(probe.getsockname()[0])
