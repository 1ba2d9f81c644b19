"""The clients' credits: who wants which batches, and how far ahead each may be served."""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from itertools import takewhile

from dataloader.coordinator.pace import Costs
from dataloader.coordinator.records import Client, Credits, Send, Worker
from dataloader.coordinator.registry import WorkerRegistry
from dataloader.data.failure import Failure
from dataloader.plan.interface import Plan
from dataloader.plan.shares import Share, Span, spans
from dataloader.transport import messages as m

SHARING_WINDOWS = 4  # used up with no batch in common, before a client counts as alone again


class CreditTable:
    def __init__(
        self, live: bool, plan: Plan, costs: Costs, registry: WorkerRegistry, send: Send
    ) -> None:
        self._live, self._plan, self._costs = live, plan, costs
        self._registry, self._send = registry, send
        self.clients: dict[bytes, Client] = {}
        self.wanted: dict[Share, list[Credits]] = {}
        self.deaths: dict[Share, Counter[int]] = {}  # of workers that were making each batch
        self.turns: OrderedDict[Client, None] = OrderedDict()  # those who may have work to start
        self.epochs: Counter[int] = Counter()  # how many shares of each are wanted

    # What clients say

    def hello(self, peer: bytes, hello: m.ClientHello) -> None:
        recipient = m.Recipient(peer, hello.inbox)
        client = self.clients.setdefault(peer, Client(recipient, hello))
        client.recipient, client.hello, client.told = recipient, hello, None
        client.reach = None if hello.reach is None else frozenset(hello.reach)
        wanted, held = _by_share(hello.credits), _by_share([span for span, _ in hello.held])
        for share, credits in client.credits.items():
            unwanted = credits.numbers() - wanted.get(share, set())
            self._spend(
                credits, sorted(unwanted | self._seem_lost(credits, held.get(share, set())))
            )
        for share, numbers in wanted.items():
            known = client.credits.get(share)
            if new := numbers - (known.numbers() if known else set()):
                self._add(client, share, sorted(new))
        for span, nbytes in hello.held:
            if numbers := wanted.get(span.share, set()).intersection(span.numbers):
                client.credits[span.share].answer(sorted(numbers), nbytes)
        self._drop_empty(client)
        client.held = sum(map(len, client.credits.values()))
        self.review(client, announce=True)

    def _seem_lost(self, credits: Credits, held: set[int]) -> set[int]:
        # The hello may only have crossed a batch on its way, and a live one cannot be made twice.
        unheld = credits.answered.keys() - held
        return {number for number in unheld if not (self._live and credits.answered[number])}

    def ask(self, client: Client, ask: m.Ask) -> None:
        before = sum(map(len, client.credits.values()))
        for span in ask.spent:
            if span.share in client.credits:
                self._spend(client.credits[span.share], span.numbers)
        count = sum(map(len, client.credits.values()))
        client.spent, client.told = client.spent + before - count, None
        if ask.credits:
            client.held = before
        for span in ask.credits:
            if (count := count + span.count) <= m.MAX_CREDITS:
                self._add(client, span.share, span.numbers)
        self._drop_empty(client)  # last, so that the plan does not forget an epoch that goes on
        self.review(client)

    def remove(self, client: Client) -> None:
        del self.clients[client.id]
        self.turns.pop(client, None)
        for credits in client.credits.values():
            self._spend(credits, sorted(credits.numbers()))
        self._drop_empty(client)

    def review(self, client: Client, announce: bool = False) -> None:
        """Something has changed for the client: set its pace anew, and give it a turn."""
        if self.clients.get(client.id) is client:
            pace = self._costs.pace(client, self._registry.expected(), len(self.clients))
            pace.staffing = self._registry.staffing()
            client.cramped = client.hello.prefetch_bytes < self._costs.nbytes * pace.window // 2
            if announce or pace != client.pace:
                client.pace = pace
                self._send(client.id, pace)
            self.turns[client] = None

    # A credit's life

    def _add(self, client: Client, share: Share, numbers: Sequence[int]) -> None:
        if (credits := client.credits.get(share)) is None:
            credits = client.credits[share] = Credits(client, share)
            client.credits = dict(sorted(client.credits.items(), key=lambda item: item[0].epoch))
            self.epochs[share.epoch] += share not in self.wanted
            self.wanted.setdefault(share, []).append(credits)
        credits.add(numbers)
        others = (each for each in self.wanted[share] if each is not credits)
        if fellow := next((o for o in others if not o.numbers().isdisjoint(numbers)), None):
            for each in client, fellow.client:
                each.shares_until = each.spent + SHARING_WINDOWS * each.pace.window

    def requeue(self, credits: Credits, numbers: Sequence[int]) -> None:
        credits.requeue(numbers)
        self.turns[credits.client] = None

    def refuse(
        self, credits: Credits, numbers: Sequence[int], failure: Failure, undelivered: bool = False
    ) -> None:
        """They must be among these credits."""
        if numbers := [number for number in numbers if number not in credits.answered]:
            credits.answer(numbers)
            credits.refused.update(numbers)
            self.turns[credits.client] = None
            for span in spans(credits.share, numbers):
                self._send(credits.client.id, m.Refused(span, failure, undelivered))

    def _spend(self, credits: Credits, numbers: Sequence[int]) -> None:
        credits.remove(numbers)
        if credits.refused and not credits.refused.isdisjoint(numbers):
            credits.refused.difference_update(numbers)
            self._plan.retry(credits.share)
        if deaths := self.deaths.get(credits.share):
            for number in deaths.keys() - self.wanted_numbers(credits.share):
                del deaths[number]

    def wanted_numbers(self, share: Share) -> set[int]:
        return set().union(*(credits.numbers() for credits in self.wanted.get(share, ())))

    def _drop_empty(self, client: Client) -> None:
        for share in [share for share, credits in client.credits.items() if not credits]:
            self.wanted[share].remove(client.credits.pop(share))
            if not self.wanted[share]:
                del self.wanted[share]
                self.deaths.pop(share, None)
                self.epochs[share.epoch] -= 1
                if not self.epochs[share.epoch]:
                    del self.epochs[share.epoch]
                    self._plan.learnt.keep(self.epochs)

    # The bounds

    def room(self, client: Client) -> int:
        """How many more batches fit in the client's byte bound."""
        each = self._costs.nbytes or 1
        return (client.hello.prefetch_bytes - client.nbytes) // each - client.running

    def allowance(self, credits: Credits) -> int:
        """How many of these waiting credits may be started for their client's own sake."""
        client, room = credits.client, self.room(credits.client)
        if client.sharing:
            # Half of the queue is kept for batches that another client is first to need.
            started = client.running + client.answered
            window = min(client.pace.window, client.held)
            room = min((room - started) // 2, window // 2 - started)
        first = next(iter(client.credits.values()))
        if room < 1 and credits is first and credits.waiting[0] == min(credits.numbers()):
            return 1  # no bound stops the batch that is due
        return room

    def sharers(self, credits: Credits, span: Span, worker: Worker) -> tuple[list[Credits], int]:
        """Whose credits one making of the span's first batch can answer, and of how many batches.

        A run has one set of recipients, so it ends where a client's wish to have it changes.
        """
        found, count = [credits], span.count
        for other in self.wanted[span.share]:
            if other is credits or not worker.within(other.client.reach):
                continue
            if (room := self.room(other.client)) > 0:
                waiting = set(other.waiting)
                if joins := span.first in waiting:
                    found.append(other)
                same = len(list(_alike(span.numbers, waiting, joins)))
                count = min(count, same, room if joins else count)
        return found, count


def _alike(numbers: range, members: set[int], inside: bool) -> Iterator[int]:
    return takewhile(lambda number: (number in members) == inside, numbers)


def _by_share(listed: list[Span]) -> dict[Share, set[int]]:
    numbers: dict[Share, set[int]] = {}
    for span in listed:
        numbers.setdefault(span.share, set()).update(span.numbers)
    return numbers
