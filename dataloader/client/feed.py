"""Filling a client's queue from a service: the sockets around the `Protocol`.

Nothing runs while the trainer does. Workers go on filling its credits, and their deliveries wait in
the inbox. Methods that touch a socket run on the loader's shield.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import msgspec

from dataloader.client.protocol import FIRST_REMINDER, Protocol
from dataloader.client.queue import Wanted
from dataloader.client.shield import Shield
from dataloader.errors import ServiceError, WaitTimeout
from dataloader.plan.orders import Mark
from dataloader.plan.shares import Span
from dataloader.plan.spec import Spec
from dataloader.transport import control
from dataloader.transport import messages as m
from dataloader.transport.address import Address
from dataloader.transport.parcels import parcels
from dataloader.transport.reports import Report
from dataloader.transport.shm.inbox import Inbox
from dataloader.transport.tcp.connections import DataConnections

T = TypeVar("T")
Want = Callable[[int], Wanted]  # the next so many batches
WAKE_EVERY = 0.25
# The first sleep of a wait is short, because only after it do we check that our processes live.
FIRST_SLEEP = 0.02
MARKS_WAIT = 2.0
RESTORING = 10.0  # seconds after we make our inbox again, in which workers may report it missing
_ADVICE: dict[m.Staffing, str] = {
    "none": "Check that it has workers",
    "starting": "Its workers are still starting",
    "ready": "Its workers are slow, or still starting",
}


class ServiceFeed:
    """Build it on the shield. `check` looks after our own service, and may raise."""

    def __init__(
        self,
        address: Address,
        hello: m.ClientHello,
        spec: Spec | None,
        shield: Shield,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self.address, self._shield, self._check = address, shield, check
        self._link = control.Link(address)
        shield.resources.callback(self._link.close)
        self._inbox = Inbox(address.new_inbox())
        shield.resources.callback(self._inbox.close)
        self._remote = DataConnections(address, self._link.id)
        shield.resources.callback(self._remote.close)
        reach: list[bytes] | None = [] if address.port else None
        hello = msgspec.structs.replace(hello, inbox=self._inbox.path, reach=reach)
        self.protocol = Protocol(hello, spec, self._link.send)
        self.get, self.clock = self.protocol.queue.get, self.protocol.clock
        self.notices = self.protocol.notices
        shield.resources.callback(self.protocol.queue.clear)
        self._absence = control.Absence(address)
        self._checked, self._restored = 0.0, -math.inf
        self._building = False
        self._report: Report | None = None

    # On the caller's thread

    def greeting(self, timeout: float | None) -> Spec:
        """Wait for the service to appear, and for as long as it is building its dataset."""
        began = seen = time.monotonic()
        while not self.protocol.spec:
            self._shield.call(self._receive, min(WAKE_EVERY, timeout or math.inf))
            if not self.protocol.spec:
                self._shield.call(self._check)
            now, service = time.monotonic(), f"service at {self.address.text}"
            if building := self._building and self._shield.call(lambda: self._link.connected):
                seen = now
            if self.protocol.spec or now < (began + timeout if timeout else seen + control.ABSENCE):
                continue
            if building:
                raise WaitTimeout(
                    f"the {service} is still building its dataset after {timeout=:g} s"
                )
            if self._building:
                raise WaitTimeout(f"the {service} ended while building its dataset; see its log")
            raise WaitTimeout(
                f"no service answered at {self.address.text} within "
                f"{timeout or control.ABSENCE:g} s; start one with `dataloader serve CONFIG` or "
                "dl.serve, or wait longer with timeout="
            )
        return self.protocol.spec

    def wait(
        self,
        find: Callable[[], T | None],
        want: Want,
        timeout: float | None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> T:
        """Ask for what is wanted, until something is found. `meanwhile` runs on this thread."""
        began, seconds = time.monotonic(), min(FIRST_SLEEP, timeout or math.inf)
        self.protocol.begin_wait(began)
        self._absence.seconds = 0
        try:
            while True:
                self._shield.call(self._pump, want(self.protocol.room), seconds, find)
                if (found := find()) is not None:
                    return found
                meanwhile()
                seconds = min(WAKE_EVERY, began + (timeout or math.inf) - time.monotonic())
                if seconds <= 0:
                    raise self._timed_out(timeout)
        finally:
            self.clock.waited(began)

    def ask(self, want: Want) -> None:
        """Have what is wanted made, without waiting for it."""
        self._shield.call(self._renew, want(self.protocol.room))

    def forget(self, batch: Span | None = None) -> None:
        self._shield.call(self.protocol.forget, batch)

    def marks(self, step: Span, wait: bool) -> list[Mark]:
        """Ask the coordinator for all lanes' marks at this step, and return its latest answer.

        With `wait`, a service that is connected gets `MARKS_WAIT` seconds to answer. Otherwise the
        answer is one to an earlier question, which is of use unless it is for a later step.
        """
        protocol, deadline = self.protocol, time.monotonic() + MARKS_WAIT * wait
        before = protocol.all_marks
        with suppress(ServiceError):
            self._shield.call(protocol.ask_for_marks, step)
            while time.monotonic() < deadline and self._shield.call(lambda: self._link.connected):
                if (answer := protocol.all_marks) and answer is not before and answer.step == step:
                    break
                self._shield.call(self._receive, FIRST_SLEEP)
        if not (told := protocol.all_marks) or told.step.share.layout != step.share.layout:
            return []
        assert protocol.spec
        then, now = (s.share.position(s.first, protocol.spec.batch_size) for s in (told.step, step))
        return told.marks if then <= now else []

    def report(self) -> Report:
        self._report, deadline = None, time.monotonic() + control.ABSENCE
        while time.monotonic() < deadline:
            self._shield.call(lambda: self._link.send(m.Query(self.clock.lap())))
            again = time.monotonic() + FIRST_REMINDER
            while time.monotonic() < again:
                self._shield.call(self._receive, WAKE_EVERY)
                self._check_pipeline()
                if self._report:
                    return self._report
            self._shield.call(self._check)
        raise ServiceError(f"the service at {self.address.text} does not answer")

    def _timed_out(self, timeout: float | None) -> WaitTimeout:
        pools = self._shield.call(self._remote.unreachable)
        advice = _ADVICE[self.protocol.pace.staffing]
        if self._building:
            advice = "It is building its dataset"
        return WaitTimeout(
            f"no batch came from {self.address.text} within timeout={timeout:g} s. "
            + "".join(f"The pool at {pool} cannot be reached. " for pool in pools)
            + f"{advice}; the call can be repeated"
        )

    def _check_pipeline(self) -> None:
        if self.protocol.broken:
            raise ServiceError(f"the service at {self.address.text} {self.protocol.broken}")

    # On the shield

    def _renew(self, wanted: Wanted) -> None:
        self.protocol.want(wanted)
        with suppress(ServiceError):  # the batch at hand is good, and a wait would raise again
            self._receive(0)

    def _pump(self, wanted: Wanted, seconds: float, find: Callable[[], object]) -> None:
        """One round of a wait. It ends early when what is wanted may have changed."""
        protocol, until = self.protocol, time.monotonic() + seconds
        protocol.want(wanted, waiting=True)
        self._check_pipeline()
        basis = protocol.room, len(protocol.lengths)
        while True:
            if find() is not None or basis != (protocol.room, len(protocol.lengths)):
                return
            if (left := until - time.monotonic()) <= 0:
                break
            self._receive(left)
            self._check_pipeline()
        now, connected = time.monotonic(), self._link.connected
        protocol.keep_waiting(now, slow_link=self._remote.steady())
        if not connected or now - self._checked >= WAKE_EVERY:
            self._checked = now
            self._restore_inbox()
            self._check()
        self._absence.check(connected)

    def _receive(self, wait: float) -> None:
        """Put what has come into the queue, waiting at most so long for anything to come."""
        # ZeroMQ's descriptor signals only changes, so the link is drained before each sleep.
        news, arrived = self._read_link(), list(self._remote.receive())
        if news or arrived or self._paths_changed():
            wait = 0
        try:
            for each in self._inbox.receive(wait, [self._link.fd, *self._remote.fds]):
                arrived.append(each)  # one by one, so that they are kept if the next one fails
        finally:
            for delivery, lease in arrived:
                self.notices += delivery.notices
                self.protocol.deliver(
                    delivery.span.share, parcels(delivery, lease), time.monotonic()
                )
        if self._paths_changed():
            self._report_paths()

    def _read_link(self) -> bool:
        messages = list(self._link.receive())
        for message in messages:
            self._building = isinstance(message, m.Building)
            match message:
                case m.Status():
                    self._report = message.report
                case m.Pools():
                    self._remote.follow(message.data_ports)
                case m.Refused(undelivered=True) if self._restore_inbox():
                    self.protocol.say_hello()  # which asks for those batches again
                case _:
                    self.protocol.receive(message)
        return bool(messages)

    def _restore_inbox(self) -> bool:
        """Whether the inbox's file was lately found to be missing. It is then back."""
        if self._inbox.restore():
            self._restored = time.monotonic()
        return time.monotonic() - self._restored < RESTORING

    def _paths_changed(self) -> bool:
        reach = self.protocol.hello.reach
        return reach is not None and (self._remote.lost or reach != self._remote.reach())

    def _report_paths(self) -> None:
        self.protocol.hello.reach = reach = self._remote.reach()
        if self._remote.lost:
            self._remote.lost = False
            self.protocol.say_hello()  # which asks again for what has not come
        else:
            self._link.send(m.Reach(reach))
