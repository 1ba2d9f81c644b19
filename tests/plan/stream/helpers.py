"""Streams whose samples say where they came from, and ways to read them.

What workers run belongs here: a pool imports the module that defines it, and a test module would
bring pytest and Hypothesis along.
"""

import json
import warnings
from contextlib import contextmanager
from itertools import islice

import numpy as np

import dataloader as dl
from tests.support import Shards, digest


class Stateful(Shards):
    def state_dict(self):
        return {"at": (self._at, np.arange(2))}

    def load_state_dict(self, state):
        assert isinstance(state["at"], tuple)
        self._at = state["at"][0]


def document(sample):
    """Its tokens are 100 x its label, plus their place in it."""
    label = int(sample["label"])
    return {"input_ids": 100 * label + np.arange(1 + label * 7 % 13)}


def keep(sample):
    return sample["label"] % 3 != 1


def twice(sample):
    return [sample] * int(dl.rng().integers(3))


def rare(sample):
    if sample["label"] % 50 == 7:
        raise ValueError("corrupt")
    return sample


@contextmanager
def loading(data, batch_size=None, state=None, workers=0, **options):
    with (
        warnings.catch_warnings(),
        dl.Loader(data, batch_size, workers=workers, **options) as loader,
    ):
        warnings.filterwarnings(
            "ignore", ".*(must read all|do not divide|no multiple|resuming will be slow)"
        )
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        yield loader


def batches(data, batch_size=None, limit=None, **options):
    with loading(data, batch_size, **options) as loader:
        return list(islice(loader, limit))


def column(found, name="label"):
    """One field of the batches, without their repeats."""
    return [
        value
        for batch in found
        for value in np.asarray(batch[name])[: batch.size - batch.pad].tolist()
    ]


def contents(batch):
    """Its digest without its step, which depends on the number of ranks."""
    batch.step = 0
    return digest(batch)
