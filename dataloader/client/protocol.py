"""A client's side of the protocol. Messages and the time go in, messages come out; there is no I/O.

1. The client keeps a window of credits out, and renews them several at a time.
2. A hello states all that it wants and has. It says one when greeted, and after a long silence.
3. So nothing is acknowledged: whatever was lost is wanted in the next hello, and is made again.
4. That goes for marks too. A hello has those at the client's position, as does an ask after a move.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from dataloader.client.clock import Clock
from dataloader.client.queue import Queue, Wanted
from dataloader.data.failure import Notice, printable
from dataloader.plan.interface import Length
from dataloader.plan.orders import Mark
from dataloader.plan.shares import Share, Span
from dataloader.plan.spec import Spec
from dataloader.transport import messages as m
from dataloader.transport.parcels import Parcel

FIRST_REMINDER = 1.0  # seconds without a batch before saying hello again; then it doubles
MAX_REMINDER = 16.0


class Protocol:
    """`hello` has the client's limits. Without a `spec`, it takes the first greeting's."""

    def __init__(
        self, hello: m.ClientHello, spec: Spec | None, send: Callable[[Any], None]
    ) -> None:
        self.hello, self.spec, self._send = hello, spec, send
        self.queue, self.clock, self.pace = Queue(), Clock(), m.Pace(1, 1)
        self.lengths: dict[int, int] = {}  # of the epochs whose end has been found
        self.broken = ""  # why this service cannot be used any more
        self.used = 0  # batches taken since credits were last renewed
        self.notices: deque[Notice] = deque()  # for the loader to take
        self._marks: Mapping[int, Mark] = {}  # at the client's position
        self._moved = False  # the client has jumped, so the coordinator may not have its marks
        self.all_marks: m.Marks | None = None  # the last answer to `ask_for_marks`
        self._level = 1  # how many credits were out just after they were last renewed
        self._coordinator: int | None = None
        self._introduced = False
        self._began = self._heard = 0.0
        self._reminder, self._asked_why = FIRST_REMINDER, False

    @property
    def room(self) -> int:
        """How many batches to want now."""
        return max(1, self._level - self.used)

    def stand_at(self, marks: Mapping[int, Mark], jumped: bool) -> None:
        """Unless the client has `jumped` to them, these marks came from the service's workers."""
        self._moved |= jumped and marks is not self._marks
        self._marks = marks

    def took(self) -> bool:
        """Count a batch that the trainer is given. True if it is time to renew credits."""
        self.used += 1
        if self.used < self.pace.renewal:
            return False
        # If the window has shrunk, the batches beyond it stay wanted, since they are being made.
        self._level, self.used = max(self.pace.window, self._level - self.used), 0
        return True

    def want(self, wanted: Wanted, waiting: bool = False) -> None:
        if self.broken:
            return
        ask = self.queue.want(wanted)
        if not self._introduced:
            self.say_hello()
        elif ask:
            ask.timing = self.clock.lap(self._began if waiting else None)
            ask.marks, self._moved = [*self._marks.values()] if self._moved else [], False
            self._send(ask)
        if wanted and self.lengths:
            # The last epoch's is kept, because `peek` looks beyond an epoch's end and comes back.
            oldest = min(share.epoch for share in wanted) - 1
            for epoch in [epoch for epoch in self.lengths if epoch < oldest]:
                del self.lengths[epoch]

    def forget(self, batch: Span | None = None) -> None:
        """Give up one answer, or all. They are asked for again when next wanted."""
        self._moved = True
        if batch is None:
            self.queue.clear()
        elif self.queue.get(batch.share, batch.first):
            self.queue.spend(batch.share, batch.numbers)

    def say_hello(self) -> None:
        if self.spec and not self.broken:
            credits, held = self.queue.summary()
            facts = {"credits": credits, "held": held, "signature": self.spec.signature}
            self._send(msgspec.structs.replace(self.hello, **facts, marks=[*self._marks.values()]))
            self._introduced, self._moved = True, False

    def ask_for_marks(self, step: Span) -> None:
        """Deliveries bring the marks of this rank's batches only."""
        self._send(m.Where(step))

    def begin_wait(self, now: float) -> None:
        self._began = self._heard = now
        self._reminder, self._asked_why = FIRST_REMINDER, False

    def keep_waiting(self, now: float, slow_link: bool = False) -> None:
        """Nothing that is due has come. Over a `slow_link`, silence says little."""
        if now - self._heard > (MAX_REMINDER if slow_link else self._reminder):
            self._heard, self._reminder = now, min(2 * self._reminder, MAX_REMINDER)
            self.say_hello()
        if not self._asked_why and self.clock.is_long(now - self._began):
            self._asked_why = True
            if batch := self.queue.missing():
                self._send(m.Why(batch))

    def deliver(self, share: Share, parcels: Iterable[Parcel], now: float) -> None:
        self._heard = now
        for parcel in parcels:
            self.queue.answer(share, parcel.numbers, parcel)

    def receive(self, message: Any) -> None:
        match message:
            case _ if self.broken:
                pass
            case m.Pace():
                self.pace, self._level = message, max(self._level, message.window)
            case m.Refused():
                self.queue.answer(message.span.share, message.span.numbers, message.failure)
            case Length():
                self.lengths.setdefault(message.epoch, message.samples)
            case m.Notices():
                self.notices += message.notices
            case m.Marks():
                self.all_marks = message
            case m.Because():
                m.log.warning("a batch is taking unusually long: %s", printable(message.text))
            case m.Greet():
                self._greeted(message)

    def _greeted(self, greet: m.Greet) -> None:
        self.spec = self.spec or greet.spec
        if greet.spec.signature != self.spec.signature:
            self.broken = "came back with another pipeline; connect again to use it"
        elif self.spec.live and self._coordinator not in (None, greet.coordinator):
            self.broken = "was restarted, and a live source cannot be replayed"
        self._coordinator = greet.coordinator
        if self._introduced:
            self.say_hello()
