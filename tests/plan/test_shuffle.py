"""The keyed permutation behind `RandomSampler`."""

import math
from collections import Counter

import numpy as np
import pytest

import dataloader as dl
from dataloader.plan.shuffle import SORTED_UP_TO


class Numbers(dl.RandomDataset):
    def __init__(self, size):
        self.count = size

    def size(self):
        return self.count

    def next(self, indices):
        return {"data": indices}


def assert_even(counts):
    """A chi-squared test at about five standard deviations, on either side."""
    counts = np.asarray(counts, float).ravel()
    statistic, freedom = ((counts - counts.mean()) ** 2 / counts.mean()).sum(), len(counts) - 1
    assert abs(statistic - freedom) < 5 * math.sqrt(2 * freedom) + 5


@pytest.mark.parametrize(
    ("size", "seed", "epoch", "first"),
    [
        (10, 0, 0, [2, 9, 7, 8, 6]),
        (10, 0, 1, [8, 6, 7, 0, 3]),
        (10, 1, 0, [5, 1, 8, 2, 9]),
        (16384, 0, 0, [1491, 4040, 14224, 1732, 15981]),
        (16385, 0, 0, [2541, 14794, 13130, 9876, 12153]),
        (10**9, 7, 3, [323079207, 705448554, 227772407, 899351598, 978104181]),
    ],
)
def test_golden_values(size, seed, epoch, first):
    """Saved checkpoints depend on these."""
    with dl.Loader(Numbers(size), 5, shuffle=True, seed=seed, workers=0) as loader:
        loader.set_epoch(epoch)
        assert loader.peek().index.tolist() == first


@pytest.mark.parametrize(
    "size", [0, 1, 2, 3, *(SORTED_UP_TO * k + d for k in (1, 2, 4) for d in (-1, 0, 1)), 100_003]
)
def test_it_is_a_permutation(size):
    indices = dl.RandomSampler(size, seed=3).indices(1)
    assert indices.dtype == np.int64
    assert np.array_equal(np.sort(indices), np.arange(size))


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_every_order_of_a_small_dataset_is_equally_likely(size):
    sampler = dl.RandomSampler(size, seed=0)
    counts = Counter(sampler.indices(epoch).tobytes() for epoch in range(4000))
    assert len(counts) == math.factorial(size)
    assert_even(list(counts.values()))


@pytest.mark.parametrize("size", [SORTED_UP_TO, SORTED_UP_TO + 1, 50_000])
def test_a_sample_is_unrelated_to_its_position_and_its_neighbour(size):
    bins = dl.RandomSampler(size, seed=0).indices() * 16 // size
    assert_even(np.bincount(bins * 16 + np.arange(size) * 16 // size))
    assert_even(np.bincount(bins[1:] * 16 + bins[:-1]))


def test_seed_and_epoch_are_not_added():
    orders = {dl.RandomSampler(50, s).indices(e).tobytes() for s in range(5) for e in range(5)}
    assert len(orders) == 25


@pytest.mark.parametrize("start", [0, 1, 16_380, 32_768, 39_995])
def test_seeking_gives_the_same_order(start):
    with dl.Loader(Numbers(40_000), 10, shuffle=True, seed=5, workers=0) as loader:
        loader.load_state_dict({**loader.state_dict(), "epoch": 2, "samples": start})
        expected = dl.RandomSampler(40_000, seed=5).indices(2)[start : start + 10]
        assert np.array_equal(loader.peek().index, expected)


def test_seeking_in_more_samples_than_memory_holds():
    with dl.Loader(Numbers(10**15), 100, shuffle=True, workers=0) as loader:
        loader.load_state_dict({**loader.state_dict(), "samples": 10**15 - 100})
        (batch,) = loader
    assert len(set(batch.index)) == 100
    assert 0 <= batch.index.min() < 10**14 < batch.index.max() < 10**15
