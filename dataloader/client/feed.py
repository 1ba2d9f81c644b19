"""Filling a queue from a service.

There is no thread. Workers go on filling the client's credits while the trainer is busy, and
their deliveries wait in the inbox.
"""

import logging
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Protocol

import msgspec

from dataloader.client.clock import Clock
from dataloader.client.queue import Queue
from dataloader.data.failure import printable
from dataloader.errors import ServiceError, WaitTimeout
from dataloader.plan.interface import Length
from dataloader.plan.spec import Spec
from dataloader.transport import control as sockets
from dataloader.transport import messages as m
from dataloader.transport.address import Address
from dataloader.transport.reports import Report
from dataloader.transport.shm.inbox import Inbox
from dataloader.transport.tcp.connections import Taps

log = logging.getLogger("dataloader")
FIRST_REMINDER = 1.0  # seconds without an answer before saying hello again; then it doubles
MAX_REMINDER = 16.0
WAKE_EVERY = 0.25


class Feed(Protocol):
    spec: Spec
    clock: Clock

    def wait(self, queue: Queue, timeout: float | None) -> None:
        """Return when the queue has a step that is due."""

    def refill(self, queue: Queue) -> None:
        """A step was taken."""

    def report(self, queue: Queue) -> Report: ...


class ServiceFeed:
    """`hello` has the client's limits. `check` looks after our own service, and may raise."""

    def __init__(
        self,
        address: Address,
        hello: m.ClientHello,
        timeout: float | None,
        resources: ExitStack,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self.address, self._check = address, check
        self._link = sockets.Link(address)
        resources.callback(self._link.close)
        self._greet = self._await_greeting(min(timeout or math.inf, sockets.ABSENCE))
        self.spec = self._greet.spec
        self._inbox = Inbox(address.new_inbox())
        resources.callback(self._inbox.close)
        self._taps = Taps(address, self._link.id)
        resources.callback(self._taps.close)
        self._hello = msgspec.structs.replace(hello, inbox=self._inbox.path)
        self._introduced, self._checked = False, 0.0
        self._broken = ""
        self.clock = Clock()
        self._report: Report | None = None

    def _await_greeting(self, wait: float) -> m.Greet:
        deadline = time.monotonic() + wait
        while (left := deadline - time.monotonic()) > 0:
            self._link.socket.poll(math.ceil(min(left, WAKE_EVERY) * 1000))
            for message in self._link.receive():
                if isinstance(message, m.Greet):
                    return message
            self._check()
        raise WaitTimeout(
            f"no service answered at {self.address.text} within {wait:g} s; "
            "start one with `dataloader serve CONFIG` or dl.serve"
        )

    def refill(self, queue: Queue) -> None:
        self._inbox.release()
        if not self._broken and (ask := queue.ask()):
            ask.timing = self.clock.lap()
            self._link.send(ask)
            self._receive(queue, 0)

    def report(self, queue: Queue) -> Report:
        self._report, deadline = None, time.monotonic() + sockets.ABSENCE
        while time.monotonic() < deadline:
            self._link.send(m.Query(self.clock.lap()))
            again = time.monotonic() + FIRST_REMINDER
            while time.monotonic() < again and not self._broken:
                self._receive(queue, WAKE_EVERY)
                if self._report:
                    return self._report
            if self._broken:
                break
            self._check()
        raise ServiceError(self._broken or f"the service at {self.address.text} does not answer")

    def wait(self, queue: Queue, timeout: float | None) -> None:
        began = time.monotonic()
        try:
            self._wait(queue, timeout, began)
        finally:
            self.clock.waited(began)

    def _wait(self, queue: Queue, timeout: float | None, began: float) -> None:
        heard = seen = began
        reminder, wait, asked_why = FIRST_REMINDER, 0.0, False
        while True:
            if self._receive(queue, wait):
                heard = time.monotonic()
            if self._broken:
                raise ServiceError(self._broken)
            if queue.due():
                return
            ask, now = queue.ask(urgent=True), time.monotonic()
            # A batch can take long to cross a network, and a broken connection is noticed anyway.
            patience = MAX_REMINDER if self._taps.steady() else reminder
            if not self._introduced or now - heard > patience:
                if self._introduced:
                    reminder = min(2 * reminder, MAX_REMINDER)
                self._say_hello(queue)
                heard = now
            elif ask:
                ask.timing = self.clock.lap(began)
                self._link.send(ask)
            if queue.due():
                return
            if not asked_why and self.clock.is_long(now - began) and (cut := queue.missing()):
                asked_why = True
                self._link.send(m.Why(cut))
            if self._link.connected:
                seen = now
            if seen != now or now - self._checked >= WAKE_EVERY:
                self._checked = now
                self._check()
            if now - seen > sockets.ABSENCE:
                away = f"has been away for {sockets.ABSENCE:g} s"
                raise ServiceError(f"the service at {self.address.text} {away}")
            if timeout and now - began >= timeout:
                raise WaitTimeout(
                    f"no batch came from {self.address.text} within timeout={timeout:g} s. "
                    + "".join(
                        f"The pool at {p} cannot be reached. " for p in self._taps.unreachable()
                    )
                    + "Check that it has workers; the call can be repeated"
                )
            wait = min(WAKE_EVERY, began + (timeout or math.inf) - now)

    def _say_hello(self, queue: Queue) -> None:
        self._hello.credits, self._hello.held = queue.summary()
        self._hello.reach = self._taps.reach() if self.address.port else None
        self._taps.lost = False
        self._link.send(self._hello)
        self._introduced = True

    def _receive(self, queue: Queue, wait: float) -> bool:
        """Put what has come into the queue, and say whether there was a batch."""
        # ZeroMQ's descriptor signals only changes, so the link is drained before each sleep.
        news = self._read_link(queue)
        parcels = list(self._taps.receive())
        if news or parcels or self._paths_changed():
            wait = 0
        parcels += self._inbox.receive(wait, [self._link.fd, *self._taps.fds])
        if parcels:
            self._read_link(queue)  # they may be from another pipeline, whose greeting came first
        if not self._broken:
            for cut, parcel in parcels:
                queue.answer(cut, parcel)
            if self._paths_changed():
                self._report_paths(queue)
        return bool(parcels)

    def _paths_changed(self) -> bool:
        return self._hello.reach is not None and (
            self._taps.lost or self._hello.reach != self._taps.reach()
        )

    def _report_paths(self, queue: Queue) -> None:
        if self._taps.lost:
            self._say_hello(queue)  # which asks again for what has not come
        else:
            self._hello.reach = self._taps.reach()
            self._link.send(m.Reach(self._hello.reach))

    def _read_link(self, queue: Queue) -> bool:
        messages = list(self._link.receive())
        for message in messages:
            if self._broken:
                break
            match message:
                case m.Pace():
                    queue.pace = message
                case m.Status():
                    self._report = message.report
                case m.Because():
                    log.warning("a batch is taking unusually long: %s", printable(message.text))
                case m.Pools():
                    self._taps.follow(message.data_ports)
                case m.Refused():
                    queue.answer(message.cut, message.failure)
                case Length():
                    queue.learn_length(message.epoch, message.samples)
                case m.Greet():
                    self._greeted(message, queue)
        return bool(messages)

    def _greeted(self, greet: m.Greet, queue: Queue) -> None:
        """Only `wait` raises: an error in `refill` would lose the batch that was just taken."""
        service = f"the service at {self.address.text}"
        if greet.spec.signature != self.spec.signature:
            self._broken = f"{service} came back with another pipeline; connect again to use it"
        elif self.spec.live and greet.coordinator != self._greet.coordinator:
            self._broken = f"{service} was restarted, and a live source cannot be replayed"
        else:
            self._say_hello(queue)
