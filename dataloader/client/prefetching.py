"""A `Loader`'s feed from a service: it keeps the batches after the cursor on their way."""

import itertools
from collections.abc import Callable
from functools import partial

from dataloader.client import commands
from dataloader.client.cursor import Cursor, Due, Found
from dataloader.client.devices import Device
from dataloader.client.feed import ServiceFeed
from dataloader.client.interface import Feed
from dataloader.client.options import Options
from dataloader.client.queue import Wanted
from dataloader.client.shield import Shield
from dataloader.data.failure import Failure
from dataloader.plan.shares import Span, Steps
from dataloader.plan.spec import Spec
from dataloader.transport.address import Address

# Batches, between fetches of other ranks' marks. A coordinator that restarts gets them from us.
MARKS_EVERY = 64


class PrefetchingFeed(ServiceFeed, Feed):
    """`ServiceFeed` has the sockets. This works out from a cursor what to ask of them."""

    thread_safe = True

    def __init__(
        self,
        address: Address,
        options: Options,
        spec: Spec | None,
        shield: Shield,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(address, options.hello(), spec, shield, check)
        self._ordered, self._timeout = options.ordered, options.timeout
        self._given = itertools.count(1)

    def follow(self, spec: Spec, steps: Steps) -> None:
        super().follow(spec, steps)
        self.protocol.lengths = steps.lengths  # the protocol enters them as it hears of them

    def wanted(self, cursor: Cursor, count: int) -> Wanted:
        return cursor.wanted(self._steps, count, self._spec.reads_on)

    def due(self, cursor: Cursor) -> Due:
        self.protocol.stand_at(cursor.marks, jumped=not cursor.taken)
        number = cursor.number
        if cursor.missing or not (answer := self.get(cursor.share, number)):
            number, answer = self._await(cursor)
        if isinstance(answer, Failure):
            # When batches are ordered, the later ones are made again too: they may have failed
            # for the same passing reason.
            self.forget(None if self._ordered else Span(cursor.share, number))
            raise answer.error()
        return number, answer

    def _await(self, cursor: Cursor) -> Found:
        def find() -> Found | None:
            return cursor.find(self._steps, self.get, 1 if self._ordered else self.protocol.room)

        return find() or self.wait(find, partial(self.wanted, cursor), self._timeout)

    def gave(self, after: Cursor, device: Device) -> None:
        if self.protocol.took():
            self.ask(partial(self.wanted, after))
        if after.marks and not next(self._given) % MARKS_EVERY:
            after.marks = self.all_marks(after, wait=False)
        if device.ahead:
            device.prepare(self.protocol.queue.arrived(self.wanted(after, device.ahead)))

    def scale(self, workers: int) -> None:
        commands.scale(self.address, workers)
