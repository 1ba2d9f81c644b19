"""The built-in samplers and users' own."""

import numpy as np
import pytest

import dataloader as dl

DATA = dl.datasets.Arrays(data=np.arange(10))


def orders(epochs=2, workers=0, **options):
    with dl.Loader(DATA, workers=workers, **options) as loader:
        return [[batch.index.tolist() for batch in loader] for _ in range(epochs)]


class Rotated(dl.Sampler):
    def indices(self, epoch=0):
        return ((index + epoch) % 10 for index in range(0, 10, 2))


class Drawn(dl.Sampler):
    def indices(self, epoch=0):
        return np.random.randint(0, 10, 24)


class Fixed(dl.Sampler):
    def __init__(self, values):
        self.values = values

    def size(self):
        return 3

    def indices(self, epoch=0):
        return self.values


def test_sequential():
    sampler = dl.SequentialSampler(4)
    assert sampler.size() == 4
    assert sampler.indices().tolist() == sampler.indices(3).tolist() == [0, 1, 2, 3]


def test_a_sampler_with_no_seed_draws_one_and_keeps_it():
    one, other = dl.RandomSampler(100), dl.RandomSampler(100)
    assert one.indices().tolist() == one.indices().tolist() != other.indices().tolist()


def test_a_sampler_with_no_seed_uses_its_loaders_and_is_not_changed():
    sampler = dl.RandomSampler(10)
    assert orders(sampler=sampler, seed=4) == orders(shuffle=True, seed=4) != orders(shuffle=True)
    assert sampler.seed is None


def test_a_samplers_own_seed_wins():
    assert orders(sampler=dl.RandomSampler(10, seed=4), seed=9) == orders(shuffle=True, seed=4)


@pytest.mark.parametrize("sampler", [dl.RandomSampler(10, seed=1), Rotated()])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_loader_gives_a_batch_samplers_batches(sampler, drop_last):
    batched = dl.BatchSampler(sampler, 3, drop_last)
    expected = [[batch.tolist() for batch in batched.batches(epoch)] for epoch in range(2)]
    assert batched.num_batches() == len(expected[0]) == sampler.size() // 3 + (not drop_last)
    assert orders(sampler=batched) == expected


@pytest.mark.parametrize("workers", [0, 2])
def test_a_users_sampler(workers):
    assert orders(workers=workers, sampler=Rotated(), batch_size=3) == [
        [[0, 2, 4], [6, 8]],
        [[1, 3, 5], [7, 9]],
    ]


def test_a_users_sampler_is_sharded_for_it():
    ranks = [orders(1, sampler=Rotated(), batch_size=2, rank=r, world_size=2) for r in range(2)]
    assert ranks == [[[[0, 2], [8, 8]]], [[[4, 6], [8, 8]]]]


def test_a_users_sampler_repeats_without_a_short_batch():
    with dl.Loader(DATA, 4, sampler=Rotated(), repeat=True, workers=0) as loader:
        batches = iter(loader)
        assert [next(batches).index.tolist() for _ in range(2)] == [[0, 2, 4, 6], [8, 1, 3, 5]]


def test_a_sampler_may_draw_from_the_global_generator():
    np.random.seed(0)
    first, second = inline = orders(sampler=Drawn(), batch_size=8)
    assert np.random.random() == np.random.RandomState(0).random()
    assert first != second
    assert inline == orders(workers=1, sampler=Drawn(), batch_size=8)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([0, 1], r"size\(\) = 3 integers"),
        ([0.0, 1.0, 2.0], "float64"),
        ([0, 1, 10], "index 10 is outside"),
        ([0, -1, 2], "index -1 is outside"),
    ],
)
def test_wrong_indices_are_refused(values, message):
    with pytest.raises(dl.DataError, match=message) as caught:
        orders(sampler=Fixed(values))
    assert caught.value.stage == "Fixed"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dl.BatchSampler(None, 2), "needs a sampler"),
        (lambda: dl.BatchSampler(Rotated(), 0), "batch_size"),
        (lambda: dl.RandomSampler(-1), "size"),
        (lambda: dl.RandomSampler(3, seed=1.5), "seed"),
        (lambda: orders(batch_size=0), "batch_size"),
        (lambda: orders(sampler=[0, 1]), "sampler must be"),
        (lambda: orders(sampler=Rotated(), shuffle=True), "leave out shuffle"),
        (lambda: orders(sampler=dl.BatchSampler(Rotated(), 2), batch_size=2), "out batch_size"),
        (lambda: orders(sampler=dl.RandomSampler(11)), "11, but Arrays has 10"),
        (lambda: dl.Loader(DATA.stream(), sampler=Rotated()), "takes no sampler"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(dl.ConfigError, match=message):
        call()
