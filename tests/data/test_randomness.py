"""Random numbers depend on the position alone."""

import random
import sys

import numpy as np
import pytest

import dataloader as dl
from dataloader.datasets import Arrays
from tests.support import digests


class Draws:
    """Draws from every generator that a pipeline can reach."""

    def __init__(self, torch=None):
        self.owned = [np.random.default_rng(), np.random.RandomState(), random.Random()]
        self.of_torch = torch and torch.Generator()

    def draw(self):
        values = [each.random() for each in (dl.rng(), random, np.random, *self.owned)]
        if self.of_torch:
            torch = sys.modules["torch"]
            for generator in (None, self.of_torch):
                values.append(torch.rand((), dtype=torch.float64, generator=generator).item())
        return values

    def __call__(self, sample):
        return {"data": sample["data"] + self.draw()}


class Indexed(Draws, dl.RandomDataset):
    def size(self):
        return 43

    def open(self):
        self.opened = np.random.default_rng()

    def next(self, indices):
        return [{"data": [self.opened.random(), *self.draw()]} for _ in indices]


class Streamed(Draws, dl.StreamDataset):
    shards = 5

    def open(self, shard):
        self.left = 3 * shard + 2

    def next(self, count):
        count = min(count, self.left, 3)
        self.left -= count
        return [{"data": self.draw()} for _ in range(count)]


def run(data, workers=0, seed=0):
    with dl.Loader(data, 4, shuffle=True, seed=seed, workers=workers) as loader:
        return digests(loader, epochs=2)


@pytest.mark.parametrize("source", [Indexed, Streamed])
def test_the_same_bytes_at_any_worker_count(source):
    data = source().map(Draws())
    assert run(data) == run(data, workers=1) == run(data, workers=3)
    assert not set(run(data)) & set(run(data, seed=1))


def test_torchs_generators_give_the_same_bytes_in_workers():
    import torch

    data = Indexed(torch).map(Draws(torch))
    assert run(data) == run(data, workers=3)


@pytest.mark.parametrize("stream", [False, True])
def test_no_number_repeats_across_generators_batches_ranks_or_epochs(stream):
    import torch

    data = (Indexed(torch).stream(4) if stream else Indexed(torch)).map(Draws(torch))
    values = []
    for rank in range(2):
        with dl.Loader(data, 4, rank=rank, world_size=2, last_batch="keep", workers=0) as loader:
            values += [batch["data"] for _ in range(3) for batch in loader]
    values = np.concatenate(values)
    assert len(values) == 3 * 43
    assert len(np.unique(values)) == values.size


@pytest.mark.parametrize("source", [Indexed, Streamed])
def test_the_trainers_generators_are_untouched(source):
    import torch

    def trainer_draws(between):
        random.seed(1)
        np.random.seed(1)
        torch.manual_seed(1)
        return [(random.random(), np.random.normal(), torch.rand(()).item()) for _ in between]

    transform = Draws(torch)
    owned = transform.owned[2].getstate()
    with dl.Loader(source(torch).map(transform), 4, workers=0) as loader:
        seen = trainer_draws(batch for batch in loader)
    assert seen == trainer_draws(range(len(seen)))
    assert transform.owned[2].getstate() == owned


def test_numpys_global_generator_may_be_of_another_kind(bit_generator):
    expected = np.random.RandomState(type(bit_generator)(1)).random(3).tolist()
    with dl.Loader(Arrays(x=np.arange(12)).cache(), 4, workers=0) as loader:
        assert [np.random.random() for _ in loader] == expected


def test_rng_is_one_generator_for_the_whole_batch():
    data = dl.datasets.Arrays(data=np.zeros(8)).map(lambda sample: dl.rng().random())
    with dl.Loader(data, 8, workers=0) as loader:
        assert len(set(loader.peek()["data"])) == 8


def test_rng_and_empty_work_outside_a_loader():
    assert dl.rng().random() != dl.rng().random()
    array = dl.empty((2, 3), np.uint8)
    assert (array.shape, array.dtype) == ((2, 3), np.uint8)


def test_torchs_initial_seed_fits_an_int64():
    import torch

    data = Arrays(x=np.arange(64)).map(lambda _: torch.tensor(torch.initial_seed()))
    with dl.Loader(data, workers=0) as loader:
        assert len({batch["data"].item() for batch in loader}) == 64
