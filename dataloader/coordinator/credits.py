"""The clients' credits: who wants which batches, and how far ahead each may be served."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from dataloader.coordinator.pace import Costs
from dataloader.coordinator.ranges import Ranges
from dataloader.coordinator.records import Client, Credits, Send, Worker
from dataloader.coordinator.registry import WorkerRegistry
from dataloader.data.failure import Failure
from dataloader.plan.interface import Plan
from dataloader.plan.shares import MAX_SPAN, Share, Span
from dataloader.transport import messages as m

# Two clients that want the same batch are sharing. One counts as alone again when it has used up
# its window so many times without a batch in common.
SHARING_WINDOWS = 4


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
        self.jobs = 1

    # What clients say

    def hello(self, peer: bytes, hello: m.ClientHello) -> None:
        recipient = m.Recipient(peer, hello.inbox)
        client = self.clients.setdefault(peer, Client(recipient, hello))
        self._plan.remember(hello.marks)
        hello.marks = []
        client.recipient, client.hello, client.told = recipient, hello, None
        client.reach = None if hello.reach is None else frozenset(hello.reach)
        wanted, held = _by_share(hello.credits), _by_share(span for span, _ in hello.held)
        for share, credits in client.credits.items():
            unwanted = [part for each, _ in credits.numbers for part in wanted[share].missing(each)]
            for numbers in unwanted + self._seem_lost(credits, held[share]):
                self._spend(credits, numbers)
        for span in hello.credits:
            self._add(client, span)
        for span, nbytes in hello.held:
            for numbers, _ in wanted[span.share].find(span.numbers):
                credits = client.credits[span.share]
                for part in credits.answered.missing(numbers):
                    credits.answer(part, nbytes)
        self._drop_empty(client)
        client.held = client.wanted
        self._count_jobs()
        self.review(client, announce=True)

    def _seem_lost(self, credits: Credits, held: Ranges[None]) -> list[range]:
        """The batches that were sent, and that the client's hello does not say it has."""
        # They may only be on their way. Making them again is harmless, except from a live source.
        sent = [numbers for numbers, nbytes in credits.answered if not (self._live and nbytes)]
        return [part for numbers in sent for part in held.missing(numbers)]

    def ask(self, client: Client, ask: m.Ask) -> None:
        self._plan.remember(ask.marks)
        before = client.wanted
        for span in ask.spent:
            if span.share in client.credits:
                self._spend(client.credits[span.share], span.numbers)
        count = client.wanted
        client.spent, client.told = client.spent + before - count, None
        if ask.credits:
            client.held = before
        for span in ask.credits:
            if (count := count + span.count) <= m.MAX_CREDITS:
                self._add(client, span)
        self._drop_empty(client)  # last, so that the plan does not forget an epoch that goes on
        self.review(client)

    def remove(self, client: Client) -> None:
        del self.clients[client.id]
        self.turns.pop(client, None)
        for credits in client.credits.values():
            for numbers, _ in list(credits.numbers):
                self._spend(credits, numbers)
        self._drop_empty(client)
        self._count_jobs()
        if not self.clients:
            self._plan.keep_marks(())

    def _count_jobs(self) -> None:
        self.jobs = max(1, round(sum(1 / each.hello.world_size for each in self.clients.values())))

    def drop_old_marks(self) -> None:
        """A client without credits may go on anywhere, so nothing is dropped while there is one."""
        if self.clients and all(client.credits for client in self.clients.values()):
            steps = (_steps(credits) for each in self.wanted.values() for credits in each)
            self._plan.keep_marks(set(steps))

    def review(self, client: Client, announce: bool = False) -> None:
        """Something has changed for the client: set its pace anew, and give it a turn."""
        if self.clients.get(client.id) is client:
            workers = self._registry.expected()
            pace, client.cramped = self._costs.pace(client, workers, len(self.clients))
            pace.staffing = self._registry.staffing()
            if announce or pace != client.pace:
                client.pace = pace
                self._send(client.id, pace)
            self.turns[client] = None

    # A credit's life

    def _add(self, client: Client, span: Span) -> None:
        if (credits := client.credits.get(share := span.share)) is None:
            credits = client.credits[share] = Credits(client, share)
            client.credits = dict(sorted(client.credits.items(), key=lambda item: item[0].epoch))
            self.epochs[share.epoch] += share not in self.wanted
            self.wanted.setdefault(share, []).append(credits)
        for numbers in credits.numbers.missing(span.numbers):
            others = (each for each in self.wanted[share] if each is not credits)
            if fellow := next((each for each in others if each.numbers.find(numbers)), None):
                for each in client, fellow.client:
                    each.shares_until = each.spent + SHARING_WINDOWS * each.pace.window
            credits.add(numbers)

    def requeue(self, credits: Credits, numbers: range) -> None:
        credits.requeue(numbers)
        self.turns[credits.client] = None

    def refuse(
        self, credits: Credits, numbers: range, failure: Failure, undelivered: bool = False
    ) -> None:
        """They must be among these credits."""
        for part in credits.answered.missing(numbers):
            credits.answer(part)
            credits.refused.add(part, None)
            self.turns[credits.client] = None
            span = Span.of(credits.share, part)
            self._send(credits.client.id, m.Refused(span, failure, undelivered))

    def _spend(self, credits: Credits, numbers: range) -> None:
        credits.remove(numbers)
        if credits.refused and credits.refused.take(numbers):
            self._plan.retry(credits.share)
        if deaths := self.deaths.get(credits.share):
            for number in [number for number in deaths if number in numbers]:
                if not self.wanting(Span(credits.share, number)):
                    del deaths[number]

    def wanting(self, batch: Span) -> list[Credits]:
        return [
            each for each in self.wanted.get(batch.share, ()) if each.numbers.find(batch.numbers)
        ]

    def _drop_empty(self, client: Client) -> None:
        for share in [share for share, credits in client.credits.items() if not credits.numbers]:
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
        if room < 1 and credits is first and credits.waiting.first()[0] == first.numbers.first()[0]:
            return 1  # no bound stops the batch that is due
        return room

    def sharers(self, credits: Credits, span: Span, worker: Worker) -> tuple[list[Credits], int]:
        """Whose credits one making of the span's first batch can answer, and of how many batches.

        A run has one set of recipients, so it ends where that set would change. If the span is
        batches 0 to 7, and a second client waits for 0 to 2, the run is 3 batches for both clients.
        If that client waits for 5 to 9, the run is 5 batches for the first client alone.
        """
        found, numbers, count = [credits], span.numbers, span.count
        for other in self.wanted[span.share]:
            if other is credits or not worker.within(other.client.reach):
                continue
            if (room := self.room(other.client)) > 0:
                changes = other.waiting.missing(numbers)
                if changes and changes[0].start == span.first:
                    changes = [part for part, _ in other.waiting.find(numbers)]
                else:
                    found.append(other)
                    count = min(count, room)
                count = min([count, *(numbers.index(part.start) for part in changes)])
        return found, count


def _steps(credits: Credits) -> Span:
    """The steps from its first credit to its last. They are named as rank 0's, for all ranks."""
    numbers = [part for part, _ in credits.numbers]
    first, last = min(part[0] for part in numbers), max(part[-1] for part in numbers)
    return Span(replace(credits.share, rank=0), first, min(MAX_SPAN, last + 1 - first))


def _by_share(spans: Iterable[Span]) -> dict[Share, Ranges[None]]:
    by_share: dict[Share, Ranges[None]] = defaultdict(Ranges)
    for span in spans:
        for numbers in by_share[span.share].missing(span.numbers):
            by_share[span.share].add(numbers, None)
    return by_share
