"""The coordinator's process: it moves messages between the sockets and the state machine."""

import gc
import os
import queue
import secrets
import socket
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

from dataloader.coordinator.dispatcher import SAMPLER
from dataloader.coordinator.state import Coordinator, Gone, Sampled, Tick
from dataloader.data.failure import Failure
from dataloader.execute.frozen import FrozenPipeline
from dataloader.plan import plan_for
from dataloader.plan.indexed import run_sampler
from dataloader.plan.interface import Plan
from dataloader.plan.orders import Sample
from dataloader.plan.spec import Spec
from dataloader.transport.address import Address, restore_folder
from dataloader.transport.control import POLLIN, Hub, wait
from dataloader.transport.messages import Fetch, Fetched, Greet, Settings
from dataloader.transport.shm.channel import listen

BUSY_TICK = 0.25
IDLE_TICK = 2.0


class Server:
    """`listener` is a TCP service's listening socket."""

    def __init__(
        self, address: Address, spec: Spec, settings: Settings, plan: Plan, listener: int = -1
    ) -> None:
        os.umask(0o077)  # whoever can connect is trusted
        self._address, self._greet = address, Greet(secrets.randbits(60), spec, settings)
        self._state = Coordinator(self._greet, plan)
        restore_folder(address.path)
        self._hub = Hub(listener if address.port else address.endpoint, address.key)
        self._unswept = False  # a client has gone, and may have left its inbox behind
        self._sources: dict[Any, Callable[[], None]] = dict.fromkeys(
            self._hub.sockets, self._receive
        )

    def run(self) -> NoReturn:
        gc.freeze()
        gc.set_threshold(50_000)  # messages come and go by the thousand, and leave no cycles
        ticked = time.monotonic()
        while True:
            interval = BUSY_TICK if self._state.registry.busy else IDLE_TICK
            for source in wait([(source, POLLIN) for source in self._sources], interval):
                self._sources[source]()
            if time.monotonic() - ticked >= interval:
                # If this process was stopped, answers may lie unread, and look overdue.
                if time.monotonic() - ticked < interval + IDLE_TICK:
                    self._tick()
                ticked = time.monotonic()

    def _receive(self) -> None:
        for peer, message in self._hub.receive():
            self._handle(peer, message)

    def _handle(self, peer: bytes, event: Any) -> None:
        events = deque([(peer, event)])
        while events:
            for peer, message in self._state.handle(*events.popleft(), time.monotonic()):
                if not self._send(peer, message):
                    self._unswept |= peer in self._state.table.clients
                    events.append((peer, Gone()))

    def _send(self, peer: bytes, message: Any) -> bool:
        return self._hub.send(peer, message)

    def _tick(self) -> None:
        self._handle(b"", Tick())
        if self._unswept:
            self._unswept = False
            self._address.sweep()
        if not self._address.port and restore_folder(self._address.path):
            self._hub.socket.bind(self._address.endpoint)
            if not os.path.exists(f"{self._address.path}.lock"):
                self._address.lock()  # for as long as this process lives


class PipelineServer(Server):
    """It also hands the pipeline to pools, and runs a user's sampler."""

    def __init__(self, address: Address, frozen: FrozenPipeline, listener: int = -1) -> None:
        frozen.adopt_paths()
        self._frozen, self._sampling = frozen, cache(lambda: frozen.load("sampling"))
        plan = plan_for(frozen.spec, lambda: self._sampling()[0])
        super().__init__(address, frozen.spec, frozen.settings, plan, listener)
        self._path = address.pipeline_socket(frozen.settings.token)
        self._listen()
        # A user's sampler may be slow, so it runs in a thread that wakes the loop when it is done.
        self._sampler = ThreadPoolExecutor(1)
        self._sampled: queue.SimpleQueue[Sampled] = queue.SimpleQueue()
        self._woken, self._wake = os.pipe()
        self._sources[self._woken] = self._take_sampled

    def _listen(self) -> None:
        self._pools = listen(self._path)
        self._sources[self._pools.fileno()] = self._hand_over

    def _handle(self, peer: bytes, event: Any) -> None:
        if isinstance(event, Fetch):
            chunk = self._frozen.chunk(event.offset)
            self._hub.send(peer, Fetched(self._greet.coordinator, event.offset, *chunk))
        else:
            super()._handle(peer, event)

    def _send(self, peer: bytes, message: Any) -> bool:
        if isinstance(message, Sample):
            self._sampler.submit(self._sample, message)
            return True
        return super()._send(peer, message)

    def _tick(self) -> None:
        if restore_folder(self._path):
            del self._sources[self._pools.fileno()]
            self._pools.close()
            self._listen()
        super()._tick()

    def _hand_over(self) -> None:
        with suppress(OSError), self._pools.accept()[0] as pool:
            socket.send_fds(pool, [b"."], [self._frozen.fd])

    def _sample(self, need: Sample) -> None:
        try:
            answer = run_sampler(self._frozen.spec, *self._sampling(), need.epoch)
        except BaseException as error:
            answer = Failure.of(error, "loading the sampler", f"epoch {need.epoch}")
        self._sampled.put(Sampled(need, answer))
        os.write(self._wake, b".")

    def _take_sampled(self) -> None:
        os.read(self._woken, 1)
        self._handle(SAMPLER, self._sampled.get())
