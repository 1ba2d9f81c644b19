"""Datasets and samplers that keep a state, in each of the ways that people write them.

Every one gives 5 numbers in an epoch, and other numbers in the next. What it gives depends on
`origin`, which is part of its state. So one that was built with another `origin` gives the right
numbers only if all of its state was loaded.
"""

import numpy as np
from torch.utils import data

SIZE = 5


def number(origin, epoch, at):
    worker = data.get_worker_info()
    return origin + 100 * epoch + 10 * (worker.id if worker else 0) + at


class Fields(data.IterableDataset):
    def __init__(self, origin):
        self.origin, self.epoch, self.at = origin, 0, 0

    def state_dict(self):
        return {"origin": self.origin, "epoch": self.epoch, "at": self.at}

    def load_state_dict(self, state):
        vars(self).update(state)


class RewindsAtTheEnd(Fields):
    def __iter__(self):
        while self.at < SIZE:
            self.at += 1
            yield number(self.origin, self.epoch, self.at)
        self.epoch, self.at = self.epoch + 1, 0


class OwnIterator(Fields):
    def __iter__(self):
        self.epoch, self.at = self.epoch + bool(self.at), 0
        return self

    def __next__(self):
        if self.at == SIZE:
            raise StopIteration
        self.at += 1
        return number(self.origin, self.epoch, self.at)


class LoadsAtTheStart(Fields):
    """Its place waits for the next epoch to begin, as in torchdata's distributed sampler."""

    waiting = None

    def load_state_dict(self, state):
        self.origin, self.epoch, self.waiting = state["origin"], state["epoch"], state["at"]

    def __iter__(self):
        if self.waiting is None:
            self.epoch += bool(self.at)
        self.at, self.waiting = self.waiting or 0, None
        while self.at < SIZE:
            self.at += 1
            yield number(self.origin, self.epoch, self.at)


class RewindsUnlessJustLoaded(Fields):
    resuming = False

    def load_state_dict(self, state):
        vars(self).update(state, resuming=True)

    def __iter__(self):
        if not self.resuming:
            self.epoch, self.at = self.epoch + bool(self.at), 0
        self.resuming = False
        while self.at < SIZE:
            self.at += 1
            yield number(self.origin, self.epoch, self.at)


class Cursor:
    def __init__(self, parent):
        self.parent, self.at = parent, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.at == SIZE:
            raise StopIteration
        self.at += 1
        epoch = self.parent.epoch
        self.parent.epoch += self.at == SIZE
        return number(self.parent.origin, epoch, self.at)

    def state_dict(self):
        return {"origin": self.parent.origin, "epoch": self.parent.epoch, "at": self.at}

    def load_state_dict(self, state):
        self.parent.origin, self.parent.epoch, self.at = state.values()


class OnlyItsIterator(data.IterableDataset):
    def __init__(self, origin):
        self.origin, self.epoch = origin, 0

    def __iter__(self):
        return Cursor(self)


class Place(Cursor):
    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class ItAndItsIterator(Fields):
    def __iter__(self):
        return Place(self)


class Augmented(data.Dataset):
    """Map-style, with a generator of its own."""

    def __init__(self, origin):
        self.generator = np.random.default_rng(origin)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return int(self.generator.integers(1 << 30))

    def state_dict(self):
        return self.generator.bit_generator.state

    def load_state_dict(self, state):
        self.generator.bit_generator.state = state


ITERABLES = [
    RewindsAtTheEnd,
    OwnIterator,
    LoadsAtTheStart,
    RewindsUnlessJustLoaded,
    OnlyItsIterator,
    ItAndItsIterator,
]
