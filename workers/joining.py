"""How a pool gets the pipeline: shared by a coordinator on its host, or copied from another."""

import os
import socket
import sys
from contextlib import closing

from dataloader.errors import ServiceError
from dataloader.execute.frozen import FrozenPipeline
from dataloader.transport import messages as m
from dataloader.transport.address import Address
from dataloader.transport.control import ABSENCE, Link
from dataloader.transport.shm.channel import dial
from dataloader.transport.shm.memory import MemoryFile


def is_local(address: Address, settings: m.Settings) -> bool:
    return address.port is None or address.path == settings.host


def fetch_pipeline(address: Address, greet: m.Greet) -> FrozenPipeline | None:
    """None if the coordinator died or stalled meanwhile."""
    if not is_local(address, greet.settings):
        frozen = _copy(address, greet)
        sys.path.append(os.getcwd())
    elif frozen := _share(address, greet.settings):
        frozen.adopt_paths()
    if frozen and (lacking := frozen.lacking(remote=not is_local(address, greet.settings))):
        raise ServiceError(f"this pool cannot join {address.text}: it needs {lacking}")
    return frozen


def _share(address: Address, settings: m.Settings) -> FrozenPipeline | None:
    try:
        with dial(address.pipeline_socket(settings.token)) as coordinator:
            _, fds, _, _ = socket.recv_fds(coordinator, 1, 1)
    except (ConnectionError, FileNotFoundError, TimeoutError):
        return None
    except OSError as error:
        raise ServiceError(f"cannot join {address.text}: {error}") from error
    for fd in fds:
        os.set_inheritable(fd, False)
    return FrozenPipeline(MemoryFile(fds[0])) if fds else None


def _copy(address: Address, greet: m.Greet) -> FrozenPipeline | None:
    memory, offset = MemoryFile("pipeline"), 0
    with closing(Link(address)) as link, open(memory.fd, "wb", closefd=False) as file:
        while True:
            chunk: m.Fetched = link.ask(m.Fetch(offset), m.Fetched, ABSENCE)
            if chunk.coordinator != greet.coordinator:
                return None
            file.seek(chunk.offset)
            file.write(chunk.data)
            if chunk.next is None:
                break
            offset = chunk.next
    return FrozenPipeline(memory)
