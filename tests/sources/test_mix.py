"""`mix`, and the weighted and bucket samplers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dataloader as dl
from dataloader.datasets import Arrays, mix
from dataloader.samplers import BucketSampler, WeightedSampler
from tests.support import Shards, digests

APART = 100_000


def sources(*sizes):
    """Source s holds s * APART, s * APART + 1, ..."""
    return {f"s{s}": Arrays(data=s * APART + np.arange(size)) for s, size in enumerate(sizes)}


def read(dataset, epochs, batch_size=7, **options):
    with dl.Loader(dataset, batch_size, workers=0, **options) as loader:
        return [np.concatenate([batch["data"] for batch in loader]) for _ in range(epochs)]


def assert_used_up_before_repeating(values, sizes):
    for source, size in enumerate(sizes):
        own = values[values // APART == source] % APART
        for start in range(0, len(own), size):
            assert len(set(one_pass := own[start : start + size])) == len(one_pass)


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9)), min_size=1, max_size=4))
def test_every_prefix_is_in_proportion_and_an_epoch_uses_everything(parts):
    sizes, weights = np.array(parts).T
    data = mix(sources(*sizes), weights / 10)
    values = data.next(np.arange(data.size()))["data"]
    counts = np.cumsum(values[:, None] // APART == np.arange(len(parts)), axis=0)
    due = np.arange(1, len(values) + 1)[:, None] * weights / weights.sum()
    assert np.abs(counts - due).max() < 1.5
    assert np.allclose(
        counts[weights.sum() - 1 :: weights.sum()], due[weights.sum() - 1 :: weights.sum()]
    )
    assert len(set(values)) == sizes.sum()
    assert_used_up_before_repeating(values, sizes)


@pytest.mark.parametrize("shuffle", [False, True])
def test_epochs_go_on_where_the_last_stopped(shuffle):
    data = mix(sources(50, 7), {"s1": 1, "s0": 3}, size=30, shuffle=shuffle)
    values = np.concatenate(read(data, 6))
    assert (values.reshape(-1, 4) // APART).sum(axis=1).tolist() == [1] * 45
    assert_used_up_before_repeating(values, [50, 7])
    first, second = values[values < APART][:100].reshape(2, 50).tolist()
    assert (first != second) == (first != sorted(first)) == shuffle
    with dl.Loader(data, 9, repeat=True, workers=0) as loader:
        endless = [batch["data"] for _, batch in zip(range(20), loader, strict=False)]
    assert np.concatenate(endless).tolist() == values.tolist()


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_loaders_shuffle_only_reorders_each_epoch(shuffle):
    data = mix(sources(20_000, 7), [3, 1], size=30, shuffle=shuffle)
    for plain, shuffled in zip(read(data, 3), read(data, 3, shuffle=True), strict=True):
        assert plain.tolist() != shuffled.tolist()
        assert sorted(plain) == sorted(shuffled)


def test_a_large_source_is_shuffled_by_the_loaders_seed():
    data = mix(sources(17_000), [1], size=34_000, shuffle=True)
    (values,), (other,) = read(data, 1, 5000), read(data, 1, 5000, seed=1)
    assert_used_up_before_repeating(values, [17_000])
    assert (values != other).mean() > 0.99


def test_padding_repeats_the_same_samples():
    last = read(mix(sources(50, 7), [3, 1], size=10), 1, last_batch="pad")[0][7:]
    assert last.tolist() == np.resize(last[:3], 7).tolist()


def test_awkward_weights_and_nested_configs():
    tables = {name: {"type": "arrays", "data": [n]} for n, name in enumerate("abc")}
    data = dl.create("mix", datasets=tables, weights=[np.pi, np.e, 0], size=10_000)
    counts = np.bincount(data.next(np.arange(10_000))["data"])
    assert counts.tolist() == pytest.approx([5361.2, 4638.8], abs=1)


def test_sources_keep_their_own_transforms():
    def negate(sample):
        sample["data"] *= -1
        return sample

    rows = [{"data": n, "origin": 0} for n in (1, 2)]
    first = dl.data.dataset.Indexed(rows).map(negate)
    second = Arrays(data=[1, 2]).map_batches(lambda f: {"data": f["data"] * 10, "origin": 1})
    third = Arrays(data=[7, 8]).map_batches(lambda f: {**f, "origin": 2})
    data = mix({"a": first, "b": second}, [1, 1])
    assert [epoch.tolist() for epoch in read(data, 2)] == [[-1, 10, -2, 20]] * 2
    assert (
        mix({"b": second, "c": third}, [1, 1]).next(np.arange(4))["origin"].tolist() == [1, 2] * 2
    )


def test_a_failure_names_its_source_and_can_be_skipped():
    data = mix(
        {"ok": [5, 6], "odd": Arrays(data=[1, 0]).map(lambda s: 1 // int(s["data"]))}, [1, 1]
    )
    with pytest.raises(dl.DataError, match=r"sample 1 of 'odd'.*ZeroDivisionError"):
        read(data, 1)
    assert read(data.skip_errors(0.5), 1)[0].tolist() == [5, 1, 6, 5]


def test_a_checkpoint_of_other_weights_is_refused():
    one, other = (dl.Loader(mix(sources(5, 5), w, size=9), workers=0) for w in ([1, 2], [2, 1]))
    with one, other, pytest.raises(dl.ConfigError, match="fingerprint"):
        other.load_state_dict(one.state_dict())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mix([[1]], [1]), "by name"),
        (lambda: mix(sources(1, 1), [1]), "one weight for each"),
        (lambda: mix(sources(1), {"t": 1}), "weights name"),
        (lambda: mix(sources(1), [-1]), "'s0' must be"),
        (lambda: mix(sources(1), [0]), "above 0"),
        (lambda: mix(sources(0), [1]), "size of 's0'"),
        (lambda: mix({"a": Shards([1]).batch_by(len, 9)}, [1]), "move .batch_by"),
        (lambda: mix({"a": Arrays(data=[1]).skip_errors()}, [1]), "to the mix"),
        (lambda: WeightedSampler([1, np.nan]), r"weights\[1\] is nan"),
        (lambda: WeightedSampler([0, 0]), "above 0"),
        (lambda: WeightedSampler([1, 0], replacement=False), "lower size="),
        (lambda: BucketSampler([[1]], 2), "one number per sample"),
        (lambda: BucketSampler([1], 0), "batch_size"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(dl.ConfigError, match=message):
        build()


def test_weighted_draws_follow_the_weights():
    sampler = dl.create("weighted", weights=[0, 1, 0, 3, 6, 0], size=50_000, seed=1)
    shares = np.bincount(sampler.indices(), minlength=6) / 50_000
    assert shares[[0, 2, 5]].sum() == 0
    assert shares[[1, 3, 4]] == pytest.approx([0.1, 0.3, 0.6], abs=0.01)
    assert sampler.indices(1).tolist() == sampler.indices(1).tolist() != sampler.indices(2).tolist()


def test_weighted_draws_without_replacement():
    sampler = WeightedSampler([1, 0, 3, 6], 3, replacement=False, seed=1)
    epochs = np.array([sampler.indices(epoch) for epoch in range(2000)])
    assert (np.sort(epochs) == [0, 2, 3]).all()
    assert np.bincount(epochs[:, 0]) / 2000 == pytest.approx([0.1, 0, 0.3, 0.6], abs=0.04)


@pytest.mark.parametrize("size", [0, 1, 8, 1003])
def test_buckets_hold_every_sample_once(size):
    sampler = dl.create("bucket", lengths=np.arange(size) % 7, batch_size=8, window=3)
    assert sorted(sampler.indices(1)) == list(range(size))


def test_buckets_cut_padding_and_come_in_random_order():
    lengths = np.random.default_rng(0).integers(1, 500, 1003)
    sampler = BucketSampler(lengths, 10, window=50, seed=0)
    batches = lengths[sampler.indices(0)[:1000]].reshape(-1, 10)
    assert batches.max(axis=1).mean() < 1.05 * batches.mean()
    assert 0.3 < (np.diff(batches.max(axis=1)) > 0).mean() < 0.7
    assert set(sampler.indices(0)[-3:]) != set(sampler.indices(1)[-3:])


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (mix(sources(50, 7), [3, 1], size=43, shuffle=True), {}),
        (mix(sources(50, 7), [3, 1], size=43), {"shuffle": True}),
        (sources(43)["s0"], {"sampler": WeightedSampler(np.arange(43))}),
        (sources(43)["s0"], {"sampler": BucketSampler(np.arange(43) % 9, 4)}),
    ],
    ids=["mix", "shuffled mix", "weighted", "bucket"],
)
def test_workers_ranks_and_resumes(dataset, options):
    def loader(workers=0, **more):
        return dl.Loader(dataset, 4, workers=workers, **options, **more)

    with loader() as inline, loader() as stopped, loader(2) as resumed:
        expected = digests(inline, 3)
        digests(stopped)
        next(iter(stopped))
        resumed.load_state_dict(stopped.state_dict())
        assert digests(resumed, 2) == expected[12:]
    with loader() as alone:
        whole = [[batch["data"].tolist() for batch in alone] for _ in range(2)]
    for rank in range(3):
        with loader(rank=rank, world_size=3, last_batch="keep") as part:
            for epoch in whole:
                assert [batch["data"].tolist() for batch in part] == epoch[rank::3]
