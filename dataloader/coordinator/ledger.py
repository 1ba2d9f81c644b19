"""The clients' credits: who wants which batch, and how far ahead each may be served."""

import itertools
from collections import Counter, OrderedDict

from dataloader.coordinator.pace import Costs
from dataloader.coordinator.records import SPENT, WAITING, Client, Credit
from dataloader.pipeline.cuts import Cut
from dataloader.pipeline.planner import Planner


class Ledger:
    def __init__(self, planner: Planner, costs: Costs) -> None:
        self._planner, self._costs = planner, costs
        self.clients: dict[bytes, Client] = {}
        self.wanted: dict[Cut, list[Credit]] = {}
        self.deaths: Counter[Cut] = Counter()  # of workers that were making it
        self.turns: OrderedDict[Client, None] = OrderedDict()  # those who may have work to start
        self.epochs: Counter[int] = Counter()  # how many cuts of each are wanted
        self._numbers = itertools.count()

    def add(self, client: Client, cut: Cut) -> Credit:
        credit = client.credits[cut] = Credit(client, cut, next(self._numbers))
        client.move(credit, WAITING)
        if others := self.wanted.get(cut):
            if others[0].client is not client:
                client.shares = others[0].client.shares = True
            others.append(credit)
        else:
            self.wanted[cut] = [credit]
            self.epochs[cut.epoch] += 1
        return credit

    def spend(self, credit: Credit) -> None:
        client, cut = credit.client, credit.cut
        if credit.refused:
            self._planner.retry(cut.epoch)
        client.move(credit, SPENT)
        if client.credits.get(cut) is credit:
            del client.credits[cut]
        credits = self.wanted[cut]
        credits.remove(credit)
        if credits:
            return
        del self.wanted[cut]
        self.deaths.pop(cut, None)
        epoch = cut.epoch
        self.epochs[epoch] -= 1
        if not self.epochs[epoch]:
            del self.epochs[epoch]
            # With `repeat`, a cut can also have run on into later epochs.
            while epoch not in self.epochs and self._planner.forget(epoch):
                epoch += 1

    def renumber(self, client: Client) -> None:
        """Make the waiting credits' order that of `client.credits`."""
        for credit in client.credits.values():
            credit.number = next(self._numbers)
        client.waiting = [(c.number, c) for c in client.credits.values() if c.status is WAITING]

    def fellows(self, credit: Credit) -> list[Credit]:
        """The credits that one making of this one's batch can answer."""
        credits = self.wanted[credit.cut]
        if len(credits) == 1:
            return [credit]
        return [
            c for c in credits if c is credit or (c.status is WAITING and self.room(c.client) > 0)
        ]

    def requeue(self, credit: Credit) -> None:
        credit.client.move(credit, WAITING)
        self.turns[credit.client] = None

    def room(self, client: Client) -> int:
        """How many more batches fit in the client's byte bound."""
        each = self._costs.nbytes or 1
        return (client.hello.prefetch_bytes - client.nbytes) // each - client.assigned

    def allowance(self, client: Client) -> int:
        """How many of the client's waiting credits may be started for its own sake."""
        room = self.room(client)
        if client.shares:
            # Half of the queue is kept for batches that another client is first to need.
            started = client.assigned + client.answered
            room = min((room - started) // 2, client.pace.window // 2 - started)
        credit = client.next_waiting()
        if room < 1 and credit is next(iter(client.credits.values()), None):
            return 1  # no bound stops the batch that is due
        return room
