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
from dataloader.execute.frozen import Bundle
from dataloader.plan.indexed import Planner, run_sampler
from dataloader.plan.interface import Sample
from dataloader.plan.stream.lanes import planner_for
from dataloader.transport.address import Address
from dataloader.transport.control import POLLIN, Hub, wait
from dataloader.transport.messages import Chunk, Fetch, Greet
from dataloader.transport.shm.channel import listen

BUSY_TICK = 0.25
IDLE_TICK = 2.0


class Server:
    def __init__(
        self, address: Address, bundle: Bundle, planner: Planner | None = None, listener: int = -1
    ) -> None:
        os.umask(0o077)  # whoever can connect is trusted
        bundle.adopt_paths()
        self._address, self._bundle = address, bundle
        self._order = cache(lambda: bundle.load("order"))
        self._greet = Greet(secrets.randbits(60), bundle.spec, bundle.settings)
        planner = planner or planner_for(bundle.spec, lambda: self._order()[0])
        self._state = Coordinator(self._greet, planner)
        self._door = listen(address.door(bundle.settings.token))
        self._hub = Hub(listener if address.port else address.endpoint, address.key)
        self._unswept = False  # a client has gone, and may have left its inbox behind
        # A user's sampler may be slow, so it runs in a thread that wakes the loop when it is done.
        self._sampler = ThreadPoolExecutor(1)
        self._sampled: queue.SimpleQueue[Sampled] = queue.SimpleQueue()
        self._woken, self._wake = os.pipe()

    def run(self) -> NoReturn:
        sources: dict[Any, Callable[[], None]] = {
            **dict.fromkeys(self._hub.sockets, self._receive),
            self._door.fileno(): self._hand_over,
            self._woken: self._take_sampled,
        }
        watched = [(source, POLLIN) for source in sources]
        gc.freeze()
        gc.set_threshold(50_000)  # credits come and go by the thousand, and leave no cycles
        ticked = time.monotonic()
        while True:
            interval = BUSY_TICK if self._state.crew.busy else IDLE_TICK
            for source in wait(watched, interval):
                sources[source]()
            if time.monotonic() - ticked >= interval:
                # After a stop of our own, the answers that we are waiting for may be unread.
                if time.monotonic() - ticked < interval + IDLE_TICK:
                    self._tick()
                ticked = time.monotonic()

    def _receive(self) -> None:
        for peer, message in self._hub.receive():
            if isinstance(message, Fetch):
                chunk = self._bundle.chunk(message.offset)
                self._hub.send(peer, Chunk(self._greet.coordinator, message.offset, *chunk))
            else:
                self._handle(peer, message)

    def _handle(self, peer: bytes, event: Any) -> None:
        events = deque([(peer, event)])
        while events:
            for peer, message in self._state.handle(*events.popleft(), time.monotonic()):
                if isinstance(message, Sample):
                    self._sampler.submit(self._sample, message)
                elif not self._hub.send(peer, message):
                    self._unswept |= peer in self._state.ledger.clients
                    events.append((peer, Gone()))

    def _tick(self) -> None:
        self._handle(b"", Tick())
        if self._unswept:
            self._unswept = False
            self._address.sweep()

    def _hand_over(self) -> None:
        with suppress(OSError), self._door.accept()[0] as pool:
            socket.send_fds(pool, [b"."], [self._bundle.fd])

    def _sample(self, need: Sample) -> None:
        try:
            answer = run_sampler(self._bundle.spec, *self._order(), need.epoch)
        except BaseException as error:
            answer = Failure.of(error, "loading the sampler", f"epoch {need.epoch}")
        self._sampled.put(Sampled(need, answer))
        os.write(self._wake, b".")

    def _take_sampled(self) -> None:
        os.read(self._woken, 1)
        self._handle(SAMPLER, self._sampled.get())
