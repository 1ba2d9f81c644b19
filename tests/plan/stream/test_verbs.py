"""filter, flat_map, cycle and batch_by, against plain Python."""

from collections import Counter
from itertools import count, islice

import numpy as np
import pytest

import dataloader as dl
from dataloader.datasets import from_generator, mix
from dataloader.plan.stream import barren
from tests.plan.stream.helpers import batches, column, keep, loading
from tests.support import Numbers, Shards


def labels(sizes):
    return [1000 * shard + at for shard, size in enumerate(sizes) for at in range(size)]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("sizes", [[700], [300, 0, 41], [20] * 10, [3] * 70])
@pytest.mark.parametrize("sized", [False, True])
def test_a_filter_leaves_no_holes_and_no_repeats(sizes, shuffle, sized):
    found = batches(Shards(sizes, sized).filter(keep), 8, shuffle=shuffle)
    assert sorted(column(found)) == [n for n in labels(sizes) if n % 3 != 1]
    assert {(batch.size, batch.pad, batch.index) for batch in found[:-1]} == {(8, 0, None)}


def test_flat_map_gives_all_that_is_yielded_from_one_buffer():
    def copies(sample):
        buffer = np.zeros(2, int)
        for number in range(sample["label"] % 4):
            buffer[:] = sample["label"], number
            yield {"pair": buffer}

    pairs = column(batches(Numbers(50).flat_map(copies), 7), "pair")
    assert pairs == [[label, number] for label in range(50) for number in range(label % 4)]
    with pytest.raises(
        dl.DataError, match=r"flat_map\(dict\) failed on sample 0.*yield the samples"
    ):
        batches(Numbers(5).flat_map(dict))


@pytest.mark.parametrize("size", [100, 20_000])
def test_a_random_dataset_is_read_in_the_samplers_order(size):
    with loading(Numbers(size).filter(lambda _: True), 64, shuffle=True, seed=3) as loader:
        for epoch in range(2):
            assert column(loader) == dl.RandomSampler(size, 3).indices(epoch).tolist()
    passes = np.concatenate([dl.RandomSampler(size, 3).indices(epoch) for epoch in range(20)])
    assert (
        column(batches(Numbers(size).cycle(), 50, 40, shuffle=True, seed=3))
        == passes[:2000].tolist()
    )


def test_the_lanes_depend_only_on_the_pipeline():
    def lanes(data):
        return dl.Loader(data, 4, workers=3).state_dict()["pipeline"]["lanes"]

    sizes = 100, 4095, 4096, 20_000, 10**7
    assert [lanes(Numbers(size).filter(keep)) for size in sizes] == [1, 1, 2, 8, 64]
    assert lanes(Shards([5]).filter(keep)) == lanes(Numbers(5).cycle()) == 64
    assert lanes(Shards([5]).filter(keep).interleave(lanes=3)) == 3


def test_stages_in_lanes_draw_numbers_of_their_own():
    def noisy(sample):
        return {"a": dl.rng().random(), "b": np.random.random()}

    data = Numbers(5000).map(noisy).filter(lambda _: True)
    with loading(data, 100) as loader:
        drawn = [
            value for _ in range(2) for batch in loader for value in (*batch["a"], *batch["b"])
        ]
    assert len(set(drawn)) == 20_000
    assert column(batches(data, 100), "a")[:100] == drawn[:100]


@pytest.mark.parametrize("shards", [1, 2, 3, 8, 64, 128])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.mostly_slow
def test_nothing_repeats_before_a_cycled_source_is_used_up(shards, shuffle):
    sizes = [768 // shards] * shards
    found = column(batches(Shards(sizes).cycle(), 4, 3 * 192, shuffle=shuffle))
    for start in range(0, 3 * 768, 768):
        assert sorted(found[start : start + 768]) == labels(sizes)
    assert found[:768] != found[768:1536]


def test_unequal_shards_come_equally_often_in_the_long_run():
    seen = Counter(
        column(batches(Shards([40, 3, 17, 9]).cycle().interleave(lanes=4), 5, 2000, shuffle=True))
    )
    assert max(seen.values()) < 1.2 * min(seen.values())


def test_an_endless_stream_has_no_epochs():
    data = Shards([30, 20]).filter(keep).cycle()
    with loading(data, 4) as loader:
        with pytest.raises(TypeError, match=r"cycle\(size\)"):
            len(loader)
        found = []
        for epoch in range(3):
            loader.set_epoch(epoch)
            found += islice(loader, 30)
    assert [(batch.epoch, batch.step) for batch in found] == [(0, step) for step in range(90)]
    assert column(found) == column(batches(data, 4, 90))


@pytest.mark.parametrize(("size", "world"), [(24, 1), (24, 3), (26, 1), (21, 2), (3, 2)])
@pytest.mark.parametrize("repeat", [False, True])
def test_a_size_cuts_the_same_sequence_into_epochs(size, world, repeat):
    data = Shards([30, 20]).filter(keep).interleave(lanes=3)
    whole, steps = column(batches(data.cycle(), 4, 40)), -(-size // (4 * world))
    ranks = []
    for rank in range(world):
        with loading(data.cycle(size), 4, rank=rank, world_size=world, repeat=repeat) as loader:
            assert repeat or len(loader) == steps
            ranks.append([batch for _ in range(4) for batch in islice(loader, steps)])
    found = column(batch for step in zip(*ranks, strict=True) for batch in step)
    assert found == whole[: 16 * steps * world if repeat else 4 * size]


def test_ranks_read_only_their_own_lanes(tmp_path):
    def reads(world):
        def log(found):
            with open(tmp_path / f"log{world}", "a") as file:
                file.write("x" * len(found))

        data = Shards([900] * 16, hook=log).filter(keep).cycle()
        for rank in range(world):
            batches(data, 4, 1024 // world, rank=rank, world_size=world)
        return (tmp_path / f"log{world}").stat().st_size

    assert reads(8) == reads(1)


@pytest.mark.parametrize(
    ("data", "options", "advice"),
    [
        (Numbers(9).cycle(), {"world_size": 3}, r"interleave\(lanes=66\)"),
        (Numbers(9).filter(keep), {"world_size": 2}, "every rank must read all.*serve"),
        (Numbers(9).cycle(10), {"world_size": 2}, "Use size=16"),
    ],
)
def test_ranks_are_told_when_they_repeat_work(data, options, advice):
    with dl.Loader(data, 4, rank=0, workers=0, **options) as loader, pytest.warns(match=advice):
        loader.peek()


def nothing(sample):
    return False


BARREN = {
    "finite": Shards([50, 50]).filter(nothing),
    "cycled": Shards([5, 5]).filter(nothing).cycle(),
    "cycled by index": Numbers(50).filter(nothing).cycle(),
    "empty": Shards([0, 0]).cycle(),
    "empty by index": Numbers(0).cycle(),
    "no tokens": Numbers(9).map(lambda _: {"input_ids": []}).pack(8).cycle(),
    "in a mix": mix({"a": Shards([9]), "b": Shards([9]).filter(nothing)}, [1, 1]),
    "after a mix": mix({"a": Shards([900])}, [1]).filter(nothing),
    "after packing": Numbers(99)
    .map(lambda s: {"input_ids": s["data"]})
    .pack(1)
    .filter(nothing)
    .cycle()
    .interleave(lanes=1),
    "a generator without end": from_generator(count).filter(nothing),
}


@pytest.mark.parametrize("name", BARREN)
@pytest.mark.mostly_slow
def test_a_stream_with_nothing_left_is_an_error(name, monkeypatch):
    monkeypatch.setattr(barren, "SAMPLES", 20_000)
    with pytest.raises(dl.DataError, match="no sample"):
        batches(BARREN[name], 4)


def test_nothing_left_is_an_error_with_workers_too():
    with pytest.raises(dl.DataError, match=r"no sample of Shards is left.*\.filter\(\)"):
        batches(BARREN["cycled"], 4, workers=2)


@pytest.mark.parametrize("source", [Numbers(256), Shards([64] * 4)])
@pytest.mark.parametrize("shuffle", [False, True])
def test_one_sample_is_enough_for_every_lane(source, shuffle):
    data = source.filter(lambda sample: sample["label"] == 7).cycle().interleave(lanes=8)
    assert column(batches(data, 1, 16, shuffle=shuffle)) == [7] * 16


@pytest.mark.parametrize("shards", [None, 3])
def test_a_size_ends_a_generator_before_the_verbs(shards):
    data = from_generator(lambda shard=0: count(10_000 * shard), size=200, shards=shards)
    assert len(set(column(batches(data.filter(lambda n: n % 2), 8), "data"))) == 100


LENGTHS = np.random.default_rng(0).lognormal(5, 0.8, 6000).astype(int).clip(1, 2000)


def sentence(sample):
    return {"label": sample["label"], "data": np.ones(LENGTHS[sample["label"]], np.int8)}


def budgeted(kind, **options):
    data, pad = Numbers(6000, 1).map(sentence), dl.transforms.Pad(lengths="lengths")
    if kind == "sampler":
        return loading(data.map(pad), sampler=dl.samplers.BudgetSampler(LENGTHS, 4000), **options)
    return loading(data.batch_by(lambda s: len(s["data"]), 4000).map(pad), shuffle=True, **options)


@pytest.mark.parametrize("kind", ["sampler", "verb"])
def test_batches_by_budget_are_full_and_even(kind):
    with budgeted(kind) as loader:
        first, second = list(loader), list(loader)
        assert kind == "verb" or len(first) == len(second) == len(loader)
    assert sorted(column(first)) == sorted(column(second)) == list(range(6000))
    assert column(first, "lengths") == LENGTHS[column(first)].tolist()
    areas = np.array([batch["data"].size for batch in first])
    assert areas.max() <= 4000
    assert areas.mean() > 3500
    assert LENGTHS.sum() > 0.9 * areas.sum()
    groups = [{frozenset(batch["label"].tolist()) for batch in epoch} for epoch in (first, second)]
    assert len(groups[0] & groups[1]) < len(first) / 20


@pytest.mark.parametrize("kind", ["sampler", "verb"])
@pytest.mark.parametrize("last_batch", ["pad", "drop"])
def test_ranks_get_equal_steps_of_varying_size(kind, last_batch):
    with budgeted(kind) as loader:
        whole = list(loader)
    world = next(n for n in (3, 4, 5) if len(whole) % n)
    steps = len(whole) // world + (last_batch == "pad")
    for rank in range(world):
        with budgeted(kind, rank=rank, world_size=world, last_batch=last_batch) as loader:
            found = list(loader)
        assert len(found) == steps
        assert column(found) == column(whole[rank::world][:steps])
        assert all(batch.size == len(batch["data"]) for batch in found)


class Growing(dl.BatchSampler):
    """It has one more batch in each epoch."""

    def __init__(self):
        pass

    def batches(self, epoch=0):
        return [list(range(n, 2 * n + 1)) for n in range(self.seed + epoch)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_sampler_of_ones_own(workers):
    expected = [list(range(n, 2 * n + 1)) for epoch in range(3) for n in range(40 + epoch)]
    with loading(Numbers(99), sampler=Growing(), seed=40, workers=workers) as loader:
        assert len(loader) == 40
        assert [batch.index.tolist() for _ in range(3) for batch in loader] == expected
    options = {"rank": 1, "world_size": 3, "repeat": True, "workers": workers}
    found = batches(Numbers(99), None, 41, sampler=Growing(), seed=40, **options)
    assert [batch["label"].tolist() for batch in found] == expected[1::3]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: dl.Loader(Numbers(9).batch_by(len, 9), 4), "leave out batch_size"),
        (lambda: Numbers(9).batch_by(len, 9).filter(keep), "put .filter"),
        (lambda: Numbers(9).batch_by(len, 0), "budget must be"),
        (lambda: Numbers(9).cycle(4).pack(8), r"end with \.cycle\(size\)"),
        (lambda: Numbers(9).cache().filter(keep), "no cache"),
        (lambda: Numbers(9).filter(3), "needs a function"),
        (lambda: Numbers(9).filter(keep).next(3), "dl.Loader"),
        (lambda: dl.Loader(Numbers(9).cycle(), sampler=dl.RandomSampler(9)), "no sampler"),
        (lambda: dl.samplers.BudgetSampler([1, 9], 8), r"lengths\[1\] is 9"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(dl.ConfigError, match=message):
        build()


def test_a_datasets_own_names_win_over_the_verbs():
    class Own(Numbers):
        def pack(self):
            return "mine"

    data = Own(4)
    data.filter = "cats"
    data = data.map(dict).skip_errors()
    assert (data.filter, data.pack()) == ("cats", "mine")
    assert column(batches(data.cycle(), 4, 2)) == [0, 1, 2, 3] * 2


@pytest.mark.parametrize("workers", [0, 1])
def test_map_batches_that_changes_the_rows_is_warned_of(workers):
    data = Numbers(8).map_batches(lambda fields: {"label": fields["label"][1:]})
    with pytest.warns(match=r"\.size and \.pad.*\.filter") as caught:
        batches(data, 4, workers=workers)
    assert len(caught) == 1


@pytest.mark.parametrize("source", [Numbers(2000), Shards([2000]).interleave(lanes=4)])
def test_a_cycled_batch_has_no_sample_twice(source):
    for batch in batches(
        source.batch_by(lambda s: 1 + s["label"] % 9, 2048).cycle(), None, 60, shuffle=True
    ):
        assert len(set(batch["label"].tolist())) == batch.size


def test_a_pool_that_fills_slowly_is_not_taken_for_an_empty_stream(monkeypatch):
    monkeypatch.setattr(barren, "SAMPLES", 1000)
    data = Shards([50]).map(lambda s: {"input_ids": [1]}).pack(64, split=False).filter(bool)
    assert batches(data.cycle().interleave(lanes=1), 2, 1)[0]["input_ids"].all()


def test_filter_and_mix_leave_columns_as_they_are():
    class Ragged(Shards):
        def next(self, count):
            return {"ids": [np.arange(n % 3) for n in super().next(count)["label"]]}

    for data in Ragged([9]).filter(bool), mix({"a": Ragged([9]), "b": Ragged([9])}, [1, 1]):
        assert [len(ids) for ids in batches(data.interleave(lanes=1), 6, 1)[0]["ids"]] in (
            [0, 1, 2] * 2,
            [0, 0, 1, 1, 2, 2],
        )


@pytest.fixture(scope="module")
def sequence():
    return column(batches(Numbers(40_000).filter(bool).interleave(lanes=2).cycle(), 4, 3001))


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.mostly_slow
def test_runs_of_batches_that_straddle_two_lanes(world_size, sequence):
    data = Numbers(40_000).filter(bool).interleave(lanes=2).cycle(6002)
    with loading(data, 4, workers=2, rank=0, world_size=world_size, last_batch="drop") as loader:
        loader.set_epoch(1)
        found = [batch["label"].tolist() for batch in loader]
    starts = range(6002, 12_004 - 4 * world_size + 1, 4 * world_size)
    assert found == [sequence[start : start + 4] for start in starts]


@pytest.mark.parametrize(
    ("length", "message"), [(len, "len counts its fields"), (list, "must return a number")]
)
def test_a_function_that_gives_no_length_is_refused(length, message):
    with pytest.raises(dl.DataError, match=message):
        batches(Numbers(9).batch_by(length, 20))


@pytest.mark.parametrize("cycled", [False, True])
def test_lanes_that_take_many_windows_at_a_time_do_not_keep_reopening_their_shard(tmp_path, cycled):
    class Logged(dl.StreamDataset):
        def open(self, shard):
            self._at = 0
            with open(tmp_path / "opened", "a") as log:
                log.write("x")

        def next(self, count):
            start, self._at = self._at, min(self._at + count, 40_000)
            return {"label": np.arange(start, self._at)}

    # The few whole windows that fit are less than one batch of each lane.
    data = Logged().interleave(lanes=4, memory="100kB").filter(lambda row: row["label"] % 7)
    found = column(batches(data.cycle() if cycled else data, 1000, limit=24))
    assert len(set(found)) == 24_000
    assert all(label % 7 for label in found)
    # A lane that opens late reads for itself, until it has caught up.
    assert len((tmp_path / "opened").read_text()) <= 4
