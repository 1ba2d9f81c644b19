"""Starting a service, and owning its processes."""

import logging
import os
import secrets
import select
import socket
import subprocess
import sys
import weakref
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, NoReturn, Self

import msgspec

from dataloader.client import commands
from dataloader.client.options import check_batch_size, check_last_batch, settings_from
from dataloader.client.reservation import Reservation
from dataloader.errors import ConfigError, ServiceError
from dataloader.execute.frozen import FrozenPipeline
from dataloader.plan.describe import check_batching, describe
from dataloader.plan.samplers import GivenSampler
from dataloader.plan.shares import LastBatch
from dataloader.transport.address import Address
from dataloader.transport.host import ONE_THREAD, require_files
from dataloader.transport.tcp.keys import KeyPath

CLOSE_WAIT = 10
WAKE_EVERY = 0.5
FILES_TO_START = 24  # for a service, its link and its inbox
_INSTALLED_IN = Path(__file__).absolute().parents[2]  # sys.path may name it only as ""


class Service:
    """A running coordinator, and its own pool if it has one. `serve` makes it."""

    def __init__(self, frozen: FrozenPipeline, address: Address, claim: int) -> None:
        """`claim` holds the address. The keeper gets a copy of it."""
        with ExitStack() as passed:
            self._address, self._reason = address, ""
            self._lifeline, theirs = socket.socketpair()
            fds = frozen.fd, passed.enter_context(theirs).fileno(), claim
            level = logging.getLogger("dataloader").getEffectiveLevel()
            arguments = map(
                str,
                (address.text, address.key.path if address.key else "", os.getpid(), level, *fds),
            )
            path = os.pathsep.join([*map(os.path.abspath, sys.path), str(_INSTALLED_IN)])
            self._keeper = subprocess.Popen(
                [sys.executable, "-uPm", "dataloader.workers.keeper", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                env=os.environ | ONE_THREAD | {"PYTHONPATH": path},
                start_new_session=True,
            )
        self._stop = weakref.finalize(
            self, _stop, self._keeper, self._lifeline, address, os.getpid()
        )
        if (first := self._lifeline.recv(1)) != b"\n":
            self._fail(first)

    @property
    def address(self) -> str:
        """What to give to `connect` and to `dataloader worker`."""
        return self._address.text

    def scale(self, workers: int) -> None:
        """Set the number of workers in each pool."""
        self._check()
        commands.scale(self._address, workers)

    def stats(self) -> dict[str, Any]:
        """Where the time goes, as JSON-safe data with a one-sentence "verdict"."""
        self._check()
        return msgspec.to_builtins(commands.status(self._address))  # type: ignore[no-any-return]

    def wait(self) -> None:
        """Block until the service is closed. Raises `ServiceError` if it fails."""
        while self._stop.alive:
            self._listen(WAKE_EVERY)

    def _check(self) -> None:
        self._listen(0)
        if not self._stop.alive:
            raise ServiceError(f"the service has stopped: {self._reason or 'it was closed'}")

    def _listen(self, seconds: float) -> None:
        """The keeper writes to the lifeline, or closes it, only when the service ends."""
        poller = select.poll()
        with suppress(ValueError):  # it has been closed
            poller.register(self._lifeline, select.POLLIN)
            if poller.poll(seconds * 1000) and self._stop.alive:
                self._fail()

    def _fail(self, said: bytes = b"") -> NoReturn:
        with suppress(OSError):
            said += self._lifeline.recv(1 << 16)
        self.close()
        ended = f"its supervising process ended with status {self._keeper.returncode}"
        self._reason = said.decode(errors="replace").strip() or ended
        raise ServiceError(f"the service has stopped: {self._reason}")

    def close(self) -> None:
        """Stop the service's processes and remove its files."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()


def start_private(frozen: FrozenPipeline, resources: ExitStack) -> Service:
    """A `Loader`'s own service, at a new address. It ends with `resources`."""
    require_files(FILES_TO_START)
    address, claim = Address.parse(f"loader-{os.getpid()}-{secrets.token_hex(4)}").claim()
    with open(claim, "rb"):
        return resources.enter_context(Service(frozen, address, claim))


def _stop(keeper: Any, lifeline: socket.socket, address: Address, owner: int) -> None:
    with lifeline:
        if os.getpid() != owner:
            return  # a fork of the owner is exiting
        with suppress(OSError):
            lifeline.shutdown(socket.SHUT_WR)
        # Its end closes when it exits: a faster sign than polling for that.
        lifeline.settimeout(CLOSE_WAIT)
        with suppress(OSError):
            while lifeline.recv(1 << 16):
                pass
    with suppress(subprocess.TimeoutExpired):
        keeper.wait(1)
    keeper.kill()
    if keeper.wait() != 0 and not address.port:
        with suppress(ServiceError, ConfigError), open(address.lock(), "rb"):
            address.remove()


def serve(
    dataset: Any,
    batch_size: int | None = None,
    *,
    shuffle: bool = False,
    seed: int = 0,
    sampler: GivenSampler | None = None,
    repeat: bool = False,
    workers: int | str = "auto",
    threads: int = 1,
    task_timeout: float = 600,
    worker_memory: int | str | None = None,
    last_batch: LastBatch | None = None,
    bind: str | None = None,
    key: KeyPath | None = None,
) -> Service:
    """Start a service for `connect` and `dataloader worker` to join. See `Loader` for arguments.

    With `workers=0`, all workers come from `dataloader worker`. `last_batch` is the clients'
    default. The service runs until it is closed or collected, or this process ends.
    """
    check_batching(dataset, batch_size, shuffle, seed, sampler, repeat)
    settings = settings_from(workers, threads, task_timeout, worker_memory)
    check_last_batch(last_batch)
    with bind if isinstance(bind, Reservation) else Reservation(Address.parse(bind, key)) as held:
        pipeline, spec = describe(dataset, batch_size, shuffle, seed, sampler, repeat, last_batch)
        check_batch_size(spec, spec.repeat or last_batch == "pad", served=True)
        if port := held.address.port:
            where = {"host": held.address.path, "interface": port.host}
            settings = msgspec.structs.replace(settings, token=secrets.token_hex(4), **where)
        with closing(FrozenPipeline.freeze(pipeline, spec, settings)) as frozen:
            return Service(frozen, held.address, held.hand_over())
