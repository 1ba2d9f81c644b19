"""Streams: shards, lanes, sizes and live sources."""

import itertools
import warnings
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dataloader as dl
from tests.plan.stream.streams import Live, Objects, Shards, Skipping
from tests.support import digests


def everything(sizes):
    return [1000 * shard + at for shard, size in enumerate(sizes) for at in range(size)]


def read(data, batch_size, epochs=1, workers=0, limit=None, **options):
    """Each epoch's batches, as (samples, pad)."""
    with (
        warnings.catch_warnings(),
        dl.Loader(data, batch_size, workers=workers, **options) as loader,
    ):
        warnings.filterwarnings("ignore", ".*every rank must read all")
        return [
            [(batch["data"].tolist(), batch.pad) for batch in itertools.islice(loader, limit)]
            for _ in range(epochs)
        ]


def flat(batches):
    return [value for values, pad in batches for value in values[: len(values) - pad]]


@st.composite
def streams(draw):
    """Shard sizes, a stream of them, and the same stream with its sizes known and full reads."""
    sizes = draw(st.lists(st.integers(0, 20), max_size=7))
    kind, most = draw(st.sampled_from([Shards, Skipping])), draw(st.sampled_from([1, 3, 1000]))
    total = draw(st.sampled_from([None, sum(sizes)]))
    lanes, window = draw(st.none() | st.integers(1, 4)), draw(st.none() | st.integers(1, 12))
    pair = kind(sizes, draw(st.booleans()), most, total), Shards(sizes, sized=True)
    return sizes, *(each.interleave(lanes, window) for each in pair)


@settings(max_examples=60)
@given(streams(), st.integers(1, 8), st.booleans())
def test_each_sample_comes_once_in_an_order_that_sizes_do_not_change(stream, size, shuffle):
    sizes, data, known = stream
    epochs = read(data, size, 2, shuffle=shuffle)
    assert epochs == read(known, size, 2, shuffle=shuffle)
    full, rest = divmod(sum(sizes), size)
    for batches in epochs:
        assert sorted(flat(batches)) == everything(sizes)
        assert [len(values) for values, _ in batches] == [size] * full + [rest] * bool(rest)


@settings(max_examples=60)
@given(
    streams(),
    st.integers(1, 8),
    st.booleans(),
    st.integers(1, 4),
    st.sampled_from(["keep", "pad", "drop"]),
)
def test_ranks_take_the_batches_in_turn(stream, size, shuffle, world, last_batch):
    _, data, known = stream
    (whole,) = read(known, size, shuffle=shuffle)
    for rank in range(world):
        options = {"shuffle": shuffle, "rank": rank, "world_size": world, "last_batch": last_batch}
        (batches,) = read(data, size, **options)
        assert [batches] == read(known, size, **options)
        expected = whole[rank::world]
        if last_batch == "drop":
            expected = expected[: len(flat(whole)) // (size * world)]
        if last_batch == "pad":
            assert [len(values) for values, _ in batches] == [size] * -(-len(whole) // world)
            assert flat(batches) == flat(expected)
        else:
            assert batches == expected


@settings(max_examples=60)
@given(streams().filter(lambda s: sum(s[0])), st.integers(1, 8), st.booleans(), st.integers(1, 3))
@pytest.mark.slow
def test_repeat_joins_whole_passes_in_full_batches(stream, size, shuffle, world):
    sizes, data, known = stream
    total, options = sum(sizes), {"shuffle": shuffle, "repeat": True}
    steps = -(-3 * total // (size * world))
    (whole,) = read(known, size, limit=steps * world, **options)
    assert {len(values) for values, _ in whole} == {size}
    for start in range(0, 3 * total, total):
        assert sorted(flat(whole)[start : start + total]) == everything(sizes)
    last = read(data, size, limit=steps, rank=world - 1, world_size=world, **options)
    assert last == [whole[world - 1 :: world]]


@settings(max_examples=60)
@given(streams(), st.integers(1, 8), st.booleans(), st.integers(0, 20))
def test_a_new_reader_can_enter_at_any_batch(stream, size, shuffle, step):
    _, data, _ = stream
    with dl.Loader(data, size, shuffle=shuffle, workers=0) as loader:
        start, whole = loader.state_dict(), digests(loader)
    step = min(step, max(0, len(whole) - 1))
    with dl.Loader(data, size, shuffle=shuffle, workers=0) as loader:
        loader.load_state_dict({**start, "samples": step * size})
        assert digests(loader) == whole[step:]


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (Shards([100, 7, 0], most=3), {"rank": 3, "world_size": 4}),
        (Shards([9, 31, 2, 40]), {"rank": 0, "world_size": 3, "last_batch": "drop"}),
        (Skipping([57], sized=True), {}),
        (Skipping([30, 1, 0, 22, 9], sized=True).interleave(window=6), {"shuffle": True}),
        (Skipping([3, 0, 11]), {"shuffle": True, "repeat": True, "limit": 20}),
        (Shards([6, 7, 9]).map(lambda sample: sample.data), {}),
        (Objects([6, 7, 9]).map(lambda sample: sample.data), {}),
    ],
)
def test_workers_give_the_same_batches(data, options):
    assert read(data, 4, 2, workers=3, **options) == read(data, 4, 2, **options)


def test_lanes_take_turns_and_their_leftovers_come_last():
    (batches,) = read(Shards([5, 3]), 2)
    assert [values for values, _ in batches] == [[0, 1], [1000, 1001], [2, 3], [4, 1002]]
    assert flat(*read(Shards([5, 3]).interleave(lanes=1), 2)) == everything([5, 3])


def test_the_shuffled_order_is_pinned():
    """Saved checkpoints depend on it."""
    (batches,) = read(Shards([4] * 6).interleave(window=4), 2, shuffle=True)
    assert flat(batches)[:8] == [2000, 1000, 1, 0, 5001, 3001, 2001, 1001]


def test_shuffling_mixes_shards_within_a_batch_and_changes_each_epoch():
    first, second = read(Shards([64] * 8), 32, 2, shuffle=True)
    assert first != second
    assert all(len({value // 1000 for value in values}) > 1 for values, _ in first)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("shuffle", [False, True])
def test_leftovers_are_joined_without_reading_a_shard_again(tmp_path, shuffle, workers):
    sizes, log = [21, 6, 0, 35, 11], tmp_path / "log"
    with dl.Loader(
        Shards(sizes, log=log), 4, shuffle=shuffle, workers=workers, prefetch=1
    ) as loader:
        assert len(list(loader)) == 19
    assert sorted(map(int, log.read_text().split())) == everything(sizes)


def test_a_rank_skips_the_batches_of_others(tmp_path):
    data = Skipping([40, 40], sized=True, log=tmp_path / "log")
    mine = flat(*read(data, 4, rank=1, world_size=4, last_batch="keep"))
    assert list(map(int, data.log.read_text().split())) == mine


def test_ranks_are_warned_once_that_each_reads_everything():
    with (
        dl.Loader(Shards([9, 9]), 2, rank=0, world_size=2, workers=0) as loader,
        pytest.warns(UserWarning, match="serve") as caught,
    ):
        digests(loader, epochs=2)
    assert len(caught) == 1


def test_a_dataset_may_reuse_its_buffer():
    import torch

    class Reusing(Shards):
        buffer = None

        def form(self, values):
            self.buffer = np.zeros(4, int) if self.buffer is None else self.buffer
            self.buffer[: len(values)] = values
            return self.kind(self.buffer[: len(values)])

    for kind in (dl.Example, lambda part: list(torch.from_numpy(part))):
        data = Reusing([9, 9])
        data.kind = kind
        assert sorted(flat(*read(data, 4, shuffle=True))) == everything([9, 9])


def test_reads_of_different_widths_are_an_error_only_in_a_batch_that_mixes_them():
    class Wide(Shards):
        def form(self, values):
            return {"data": np.ones((len(values), self.shard + 1), int)}

    assert len(*read(Wide([3, 3]), 1, shuffle=True)) == 6
    assert len(*read(Wide([3, 3]).map(dl.transforms.Pad()), 6, shuffle=True)) == 1
    with pytest.raises(dl.DataError, match="cannot be stacked"):
        read(Wide([3, 3]), 6, shuffle=True)


@pytest.mark.parametrize("sizes", [[30], [10**9], [13, 0, 20]])
@pytest.mark.parametrize("sized", [False, True])
def test_size_cuts_the_stream(sizes, sized):
    data = Shards(sizes, sized, total=10)
    assert len(dl.Loader(data, 4)) == 3
    assert flat(*read(data, 4)) == flat(*read(Shards(sizes, sized), 4, limit=3))[:10]


def test_a_stream_of_unknown_size_has_no_length():
    with pytest.raises(TypeError, match="no size"):
        len(dl.Loader(Shards([3])))


class Promising(Shards):
    def shard_size(self, shard):
        return 6


class Generous(Shards):
    def next(self, count):
        return super().next(count + 1)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (Shards([7], total=10), {}, "ended after 7 samples.*10"),
        (Shards([3, 4], total=10), {}, "ended after 7 samples.*10"),
        (Promising([6, 5]), {}, "shard 1.*ended after 5 samples.*6"),
        (Promising([7, 6]), {}, "shard 0.*more than the 6"),
        (Generous([9]), {}, r"next\(4\) returned 5"),
        (Shards([0, 0]), {"repeat": True}, "ended after 0 samples"),
    ],
)
def test_a_broken_promise_is_an_error(data, options, message):
    with pytest.raises(dl.DataError, match=message):
        read(data, 4, **options)


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize(
    ("options", "length"),
    [
        ({"each": 22}, 22),
        ({"total": 22}, 22),
        ({"shards": 3, "each": 10}, 30),
        ({"shards": 3, "total": 40}, 40),
    ],
)
def test_a_live_source_is_read_once_and_not_into_the_next_epoch(tmp_path, options, length, workers):
    data = Live(tmp_path / "queue", **options)
    with dl.Loader(data, 4, workers=workers) as loader:
        for epoch in range(2):
            values = np.concatenate([batch["data"] for batch in loader])
            assert sorted(values) == list(range(epoch * length, (epoch + 1) * length))
    assert data.path.stat().st_size == 2 * length


def test_ranks_share_a_live_source_in_any_order(tmp_path, address):
    with dl.serve(Live(tmp_path / "queue", total=16), 4, workers=2, bind=address):
        for rank, starts in [(1, [4, 12]), (0, [0, 8])]:
            with dl.connect(address, rank=rank, world_size=2) as loader:
                assert [batch["data"][0] for batch in loader] == starts


def test_a_live_source_is_never_replayed(tmp_path):
    data = Live(tmp_path / "queue", each=40)
    with dl.Loader(data, 4, workers=0) as loader:
        assert len(list(loader)) == 10
        with pytest.raises(dl.ConfigError, match="no checkpoint"):
            loader.state_dict()
        loader.set_epoch(0)
        with pytest.raises(dl.ServiceError, match="have passed"):
            list(loader)
    assert data.path.stat().st_size == 40
    with pytest.raises(dl.ConfigError, match="serve"):
        read(data, 4, rank=0, world_size=2)


def test_live_leftovers_that_cannot_be_sent_are_not_read_again(tmp_path):
    data = Objects([5] * 4, log=tmp_path / "log")
    data.repeatable = False
    # Whether two lanes meet in one worker depends on which worker starts first.
    try:
        outcome = sorted(flat(*read(data.map(lambda sample: sample.data), 4, workers=3)))
    except dl.DataError as error:
        outcome = str(error)
    assert outcome == everything([5] * 4) or "interleave(lanes=1)" in outcome
    assert set(Counter(data.log.read_text().split()).values()) == {1}
