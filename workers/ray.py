"""Pools as Ray actors. Ray places and restarts them; the launcher only says how many there are.

To the coordinator, the launcher is one more pool, which has no workers of its own. It answers
`scale` by adding and removing actors, and their pools keep their size, so that every worker always
has a CPU reserved.
"""

import logging
import os
import re
import socket
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from dataloader.errors import ConfigError, ServiceError, require, whole_number
from dataloader.transport import messages as m
from dataloader.transport.address import Address
from dataloader.transport.control import POLLIN, Link, wait
from dataloader.transport.host import ONE_THREAD, worker_count
from dataloader.transport.shm.memory import MemoryFile
from dataloader.transport.tcp.keys import KeyPath
from dataloader.transport.tcp.ports import Port

log = logging.getLogger("dataloader")
POOL_SIZE = 4  # workers that share one copy of the pipeline, yet fit beside other actors
WAKE_EVERY = 0.2
MAX_REASON = 1 << 12


@dataclass(frozen=True)
class Invitation:
    """What a pool needs to join. It is a call's argument, because Ray logs environments."""

    address: str
    name: str
    key: bytes = field(repr=False)


class PoolActor:
    def run(self, invitation: Invitation, size: int) -> str:
        """Keep a pool until it gives up, and return its reason.

        The pool is a process of its own, since it forks and handles signals.
        """
        lifeline, theirs = socket.socketpair()
        with lifeline, theirs, closing(MemoryFile("key")) as key:
            os.pwrite(key.fd, invitation.key, 0)
            fds = key.fd, theirs.fileno()
            arguments = map(str, (invitation.address, invitation.name, size, *fds))
            code = subprocess.call(
                [sys.executable, "-uPm", "dataloader.workers.ray_pool", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                env=os.environ | ONE_THREAD,
            )
            if code <= 0:
                os._exit(1)  # it was killed or stopped: Ray restarts this actor, and this call
            reason = f"it exited with status {code}"
            with suppress(BlockingIOError):
                reason = lifeline.recv(MAX_REASON, socket.MSG_DONTWAIT).decode(errors="replace")
        return f"the pool on {socket.gethostname()} gave up: {reason}"


class RayWorkers:
    """Workers on a Ray cluster. `ray_workers` makes it."""

    def __init__(
        self,
        address: Address,
        invitation: Invitation,
        actor: Any,
        workers: int,
        pool_size: int,
        resources: ExitStack,
    ) -> None:
        self._ray = require("ray", "ray")
        self._address, self._invitation, self._actor = address, invitation, actor
        self._workers, self._pool_size, self._resources = workers, pool_size, resources
        self._pools: dict[Any, tuple[int, Any]] = {}  # size and actor, by the call of `run`
        self._error: Exception | None = None
        self._awaited = False
        self._closing, self._ended = threading.Event(), threading.Event()
        threading.Thread(target=self._run, name="dataloader-ray", daemon=True).start()

    def wait(self) -> None:
        """Block until closed. Raises `ServiceError` once every pool has given up."""
        self._awaited = True
        self._ended.wait()
        if self._error:
            raise self._error

    def close(self) -> None:
        """Remove the actors. Other workers redo their tasks."""
        self._closing.set()
        self._ended.wait()
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()

    def _run(self) -> None:
        try:
            with closing(Link(self._address)) as link:
                self._resize()
                while not self._closing.is_set():
                    wait([(link.socket, POLLIN)], WAKE_EVERY)
                    for message in link.receive():
                        self._obey(message, link)
                    self._reap()
        except Exception as error:
            self._error = error
            if not self._awaited:
                log.error("the workers on Ray have stopped: %s", error)
        finally:
            with suppress(Exception):  # Ray may be gone, and the actors with it
                for _, actor in self._pools.values():
                    self._ray.kill(actor)
            self._ended.set()

    def _obey(self, message: m.ToPeer, link: Link) -> None:
        match message:
            case m.Greet():
                link.send(m.PoolHello(self._invitation.name, self._workers, [], None))
            case m.Scale():
                self._workers = message.workers
                self._resize()

    def _resize(self) -> None:
        full, rest = divmod(self._workers, self._pool_size)
        wanted = Counter({self._pool_size: full, rest: 1 if rest else 0})
        for call, (size, actor) in list(self._pools.items()):
            if wanted[size]:
                wanted[size] -= 1
            else:
                self._ray.kill(actor)
                del self._pools[call]
        for size in wanted.elements():
            actor = self._actor.options(num_cpus=size).remote()
            self._pools[actor.run.remote(self._invitation, size)] = size, actor
        log.info("asking Ray for %d workers in %d pools", self._workers, len(self._pools))

    def _reap(self) -> None:
        ended, _ = self._ray.wait(list(self._pools), timeout=0)
        for call in ended:
            try:
                reason = self._ray.get(call)
            except self._ray.exceptions.RayError as error:
                reason = f"Ray cannot run a pool: {error}"
            self._ray.kill(self._pools.pop(call)[1])
            if not self._pools:
                raise ServiceError(reason)
            log.warning("%s", reason)


def ray_workers(
    address: str | None = None,
    workers: int | str = "auto",
    *,
    key: KeyPath | None = None,
    cluster: str = "auto",
    runtime_env: Mapping[str, Any] | None = None,
    pool_size: int | None = None,
    name: str | None = None,
) -> RayWorkers:
    """Add workers on a Ray cluster to the service at `address`, until the result is closed.

    `workers` is their total, and "auto" is one for each free CPU. They are placed in pools of up
    to `pool_size`. If this process has not joined Ray yet, it joins `cluster` and ships the current
    folder. Otherwise the actors inherit its job's runtime environment. `runtime_env` adds to both.
    """
    where = Address.parse(address, key)
    if not (where.port and where.key):
        raise ConfigError(
            f"workers on Ray need a service at a tcp:// address, got {where.text!r}; "
            "serve it with --bind or bind= tcp://HOST:PORT"
        )
    count = None if workers == "auto" else worker_count(workers)
    pool_size = None if pool_size is None else whole_number("pool_size", pool_size, 1)
    ray, key_file = require("ray", "ray"), Path(where.key.path)
    environment = dict(runtime_env or {})
    with ExitStack() as resources:
        try:
            if not ray.is_initialized():
                resources.callback(ray.shutdown)
                ray.init(cluster, runtime_env=_shipping(environment, key_file))
                environment = {}
            actor = ray.remote(
                max_restarts=-1,
                max_task_retries=-1,
                scheduling_strategy="SPREAD",
                runtime_env=environment,
            )(PoolActor)
        except (ValueError, TypeError, ray.exceptions.RuntimeEnvSetupError) as error:
            raise ConfigError(f"Ray refuses the address or runtime environment: {error}") from error
        except (OSError, RuntimeError) as error:
            raise ServiceError(f"cannot join the Ray cluster at {cluster}: {error}") from error
        if count is None:
            count = max(1, int(ray.available_resources().get("CPU", 0)))
        host = ray.util.get_node_ip_address() if where.port.wildcard else where.port.host
        name = name or f"ray-{socket.gethostname()}-{os.getpid()}"
        invitation = Invitation(str(Port(host, where.port.number)), name, key_file.read_bytes())
        pool_size = pool_size or _fitting_size(ray.nodes())
        return RayWorkers(where, invitation, actor, count, pool_size, resources.pop_all())


def _shipping(environment: dict[str, Any], key: Path) -> dict[str, Any]:
    """Ray would copy the key, and hidden files such as .env, to every node's disk."""
    names = [re.sub(r"(\W)", r"\\\1", name) for name in (key.name, key.resolve().name)]
    excludes = [".?*", *environment.get("excludes", ()), *names]  # ".*" would match "."
    return {"working_dir": os.getcwd(), **environment, "excludes": excludes}


def _fitting_size(nodes: list[dict[str, Any]]) -> int:
    cpus = [int(node["Resources"].get("CPU", 0)) for node in nodes if node["Alive"]]
    return min(POOL_SIZE, min(filter(None, cpus), default=1))
