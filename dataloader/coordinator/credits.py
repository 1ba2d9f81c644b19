"""The clients' credits: who wants which batch, and how far ahead each may be served."""

import itertools
from collections import Counter, OrderedDict

from dataloader.coordinator.pace import Costs
from dataloader.coordinator.records import (
    ANSWERED,
    ASSIGNED,
    SPENT,
    WAITING,
    Client,
    Credit,
    Send,
    Worker,
)
from dataloader.coordinator.registry import Crew
from dataloader.data.failure import Failure
from dataloader.plan.indexed import Planner
from dataloader.plan.spec import Spec
from dataloader.plan.steps import Cut
from dataloader.transport import messages as m

SHARING_WINDOWS = 4  # used up with no batch in common, before a client counts as alone again


class Ledger:
    def __init__(self, spec: Spec, planner: Planner, costs: Costs, crew: Crew, send: Send) -> None:
        self._spec, self._planner, self._costs = spec, planner, costs
        self._crew, self._send = crew, send
        self.clients: dict[bytes, Client] = {}
        self.wanted: dict[Cut, list[Credit]] = {}
        self.deaths: Counter[Cut] = Counter()  # of workers that were making it
        self.turns: OrderedDict[Client, None] = OrderedDict()  # those who may have work to start
        self.epochs: Counter[int] = Counter()  # how many cuts of each are wanted
        self._numbers = itertools.count()
        # How many epochs one cut can have samples of.
        self._span = 2 + spec.batch_size // (spec.size or 1) if spec.repeat else 1

    # What clients say

    def hello(self, peer: bytes, hello: m.ClientHello) -> None:
        recipient = m.Recipient(peer, hello.inbox)
        client = self.clients.setdefault(peer, Client(recipient, hello))
        client.recipient, client.hello, client.told = recipient, hello, None
        client.reach = None if hello.reach is None else frozenset(hello.reach)
        old, client.credits, held = client.credits, OrderedDict(), dict(hello.held)
        for cut in dict.fromkeys(hello.credits):
            credit = old.get(cut)
            if credit and (cut in held or not self._seems_lost(credit)):
                client.credits[cut] = old.pop(cut)
            else:
                credit = self._add(client, cut)
            if cut in held:
                client.move(credit, ANSWERED, held[cut])
        for credit in old.values():
            self._spend(credit)
        for credit in client.credits.values():
            credit.number = next(self._numbers)
        client.waiting = [(c.number, c) for c in client.credits.values() if c.status is WAITING]
        self.review(client, announce=True)

    def _seems_lost(self, credit: Credit) -> bool:
        # The hello may only have crossed the batch on its way, and a live one cannot be made twice.
        return credit.status is ANSWERED and not (credit.made and self._spec.live)

    def ask(self, client: Client, ask: m.Ask) -> None:
        # A cut may be in both lists, when it is wanted again. It is spent last otherwise, so that
        # the planner does not forget an epoch between two of its cuts.
        spent = [client.credits.pop(cut) for cut in ask.spent if cut in client.credits]
        for cut in ask.credits:
            if cut not in client.credits and len(client.credits) < m.MAX_CREDITS:
                self._add(client, cut)
        for credit in spent:
            self._spend(credit)
        client.spent, client.told = client.spent + len(spent), None
        self.review(client)

    def remove(self, client: Client) -> None:
        del self.clients[client.recipient.client]
        self.turns.pop(client, None)
        while client.credits:
            self._spend(client.credits.popitem()[1])

    def review(self, client: Client, announce: bool = False) -> None:
        """Something has changed for the client: set its pace anew, and give it a turn."""
        if self.clients.get(client.recipient.client) is client:
            pace = self._costs.pace(client, self._crew.expected(), len(self.clients))
            client.cramped = client.hello.prefetch_bytes < self._costs.nbytes * pace.window // 2
            if announce or pace != client.pace:
                client.pace = pace
                self._send(client.recipient.client, pace)
            self.turns[client] = None

    # A credit's life

    def _add(self, client: Client, cut: Cut) -> Credit:
        credit = client.credits[cut] = Credit(client, cut, next(self._numbers))
        client.move(credit, WAITING)
        if others := self.wanted.get(cut):
            if others[0].client is not client:
                for each in client, others[0].client:
                    each.shares_until = each.spent + SHARING_WINDOWS * each.pace.window
            others.append(credit)
        else:
            self.wanted[cut] = [credit]
            self.epochs[cut.epoch] += 1
        if not self._is_batch(cut):
            reason = f"{cut} is not a batch of a pipeline with batch_size={self._spec.batch_size}"
            self.refuse([credit], Failure(reason, service=True))
        return credit

    def _is_batch(self, cut: Cut) -> bool:
        spec = self._spec
        if spec.repeat:
            return cut.count == spec.batch_size and not cut.pad and not cut.reach
        aligned = spec.lanes is None or cut.start % spec.batch_size == 0
        return aligned and spec.size != 0 and 0 < cut.count + cut.pad <= spec.batch_size

    def requeue(self, credit: Credit) -> None:
        credit.client.move(credit, WAITING)
        self.turns[credit.client] = None

    def refuse(self, credits: list[Credit], failure: Failure) -> None:
        for credit in credits:
            if credit.status in (WAITING, ASSIGNED):
                credit.client.move(credit, ANSWERED)
                credit.refused = True
                self.turns[credit.client] = None
                self._send(credit.client.recipient.client, m.Refused(credit.cut, failure))

    def _spend(self, credit: Credit) -> None:
        """The caller has taken it out of its client's credits."""
        cut = credit.cut
        credit.client.move(credit, SPENT)
        if credit.refused:
            for epoch in range(cut.epoch, cut.epoch + self._span):
                self._planner.retry(epoch)
        credits = self.wanted[cut]
        credits.remove(credit)
        if credits:
            return
        del self.wanted[cut]
        self.deaths.pop(cut, None)
        self.epochs[cut.epoch] -= 1
        if not self.epochs[cut.epoch]:
            del self.epochs[cut.epoch]
            for epoch in range(cut.epoch, cut.epoch + self._span):
                if epoch in self.epochs:
                    break  # the rest go when that one does
                self._planner.forget(epoch)

    # The bounds

    def room(self, client: Client) -> int:
        """How many more batches fit in the client's byte bound."""
        each = self._costs.nbytes or 1
        return (client.hello.prefetch_bytes - client.nbytes) // each - client.assigned

    def allowance(self, client: Client) -> int:
        """How many of the client's waiting credits may be started for its own sake."""
        if (credit := client.next_waiting()) is None:
            return 0
        room = self.room(client)
        if client.spent < client.shares_until:
            # Half of the queue is kept for batches that another client is first to need.
            started = client.assigned + client.answered
            room = min((room - started) // 2, client.pace.window // 2 - started)
        if room < 1 and credit is next(iter(client.credits.values())):
            return 1  # no bound stops the batch that is due
        return room

    def fellows(self, credit: Credit, worker: Worker) -> list[Credit]:
        """The credits that one making of this one's batch can answer."""
        credits = self.wanted[credit.cut]
        if len(credits) == 1:
            return [credit]
        waiting = (c for c in credits if c.status is WAITING and worker.within(c.client.reach))
        return [c for c in waiting if c is credit or self.room(c.client) > 0]
