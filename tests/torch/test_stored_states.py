"""Users have states like these. If a test here fails, fix the code: never rewrite the fixtures.

Each format version has a file in `fixtures/`, with a state of each case and the batches that an
unbroken run gave after it. A new version is recorded by
`python -m tests.torch.test_stored_states`.
"""

import gzip
import io
import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data

from dataloader.torch import DataLoader
from tests.torch import stateful

FIXTURES = Path(__file__).parents[1] / "fixtures"
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


class Drawn(data.IterableDataset):
    def __iter__(self):
        return (random.randrange(1000) for _ in range(5))


# The arguments of a loader, given the origin of its data.
CASES = {
    "shuffled": lambda origin: {"dataset": range(9), "shuffle": True, "num_workers": 2},
    "stream": lambda origin: {"dataset": Drawn(), **PERSISTENT},
    "dataset": lambda origin: {"dataset": stateful.RewindsAtTheEnd(origin), **PERSISTENT},
    "own iterator": lambda origin: {"dataset": stateful.OwnIterator(origin)},
    "both": lambda origin: {"dataset": stateful.ItAndItsIterator(origin)},
    "sampler": lambda origin: {"dataset": range(9999), "sampler": stateful.RewindsAtTheEnd(origin)},
}
SINCE_VERSION_2 = {
    "map-style": lambda origin: {"dataset": stateful.Augmented(origin), **PERSISTENT},
    "iterator": lambda origin: {
        "dataset": range(9999),
        "sampler": stateful.OnlyItsIterator(origin),
    },
}


def build(name, origin):
    random.seed(0), np.random.seed(0), torch.manual_seed(origin)
    return DataLoader(batch_size=2, **(CASES | SINCE_VERSION_2)[name](origin))


def listed(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("version", "count"), [(1, 6), (2, 24)])
def test_stored_states_resume(version, count):
    with gzip.open(FIXTURES / f"torch-states-v{version}.pt.gz") as file:
        records = torch.load(io.BytesIO(file.read()), weights_only=True)
    assert len(records) == count
    for name, state, rest in records:
        assert state["version"] == version
        (loader := build(name, 5000)).load_state_dict(state)
        assert listed(loader) == rest, name


def record():
    version, records = DataLoader([1]).state_dict()["version"], []
    # In batches of the second epoch. None is before its `iter`.
    moments = [2] if version == 1 else [None, 0, 2]
    for name, moment in itertools.product(
        CASES | (SINCE_VERSION_2 if version > 1 else {}), moments
    ):
        list(loader := build(name, 1000))
        batches = loader if moment is None else iter(loader)
        for _ in range(moment or 0):
            next(batches)
        records.append((name, loader.state_dict(), listed(batches)))
    with gzip.open(FIXTURES / f"torch-states-v{version}.pt.gz", "xb") as file:
        torch.save(records, buffer := io.BytesIO())
        file.write(buffer.getvalue())


if __name__ == "__main__":
    record()
