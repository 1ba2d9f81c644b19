"""Mixes of streams, and changes of weights."""

import re
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import dataloader as dl
from dataloader.datasets import from_generator, mix
from tests.plan.stream.helpers import batches, column, contents, document, keep, loading
from tests.support import Numbers, Shards


def sources(kind):
    streams = {"a": Shards([128] * 4), "b": Numbers(256).map(dict)}
    return streams if kind == "streams" else {"a": Numbers(512), "b": Numbers(256)}


def mixed(kind, weights, changes=None):
    data = mix(sources(kind), weights, 8000, changes=changes, source_field="source")
    return data.interleave(lanes=4) if kind == "streams" else data


@pytest.mark.parametrize("batch_size", [1, 5, 8, 20])
@pytest.mark.mostly_slow
def test_shares_are_exact_and_each_source_is_used_up_before_it_repeats(batch_size):
    data = mix(sources("streams"), {"a": 7, "b": 3}, source_field="source")
    found = batches(data, batch_size, 64 * 40 // batch_size, shuffle=True)
    names, labels = np.array(column(found, "source")), np.array(column(found))
    assert Counter(names.tolist()) == {"a": 1792, "b": 768}
    assert abs(Counter(names[:64].tolist())["a"] - 44.8) < 2
    assert set(Counter(labels[names == "b"].tolist()).values()) == {3}
    assert set(Counter(labels[names == "a"].tolist()).values()) == {3, 4}


@pytest.mark.parametrize("kind", ["streams", "random"])
def test_weights_change_at_their_position_and_a_source_keeps_its_place(kind):
    changes = {160: [1, 0], 323: {"a": 0, "b": 1}, "480": [1, 1]}
    found = batches(mixed(kind, [1, 3], changes), 8, 80)
    names, labels = np.array(column(found, "source")), np.array(column(found))
    assert Counter(names[:160].tolist()) == {"a": 40, "b": 120}
    assert names[160:480].tolist() == ["a"] * 163 + ["b"] * 157
    assert Counter(names[480:].tolist()) == {"a": 80, "b": 80}
    assert len(set(labels[names == "a"])) == sum(names == "a")
    assert len(set(labels[names == "b"][:250])) == 250


@pytest.mark.parametrize("kind", ["streams", "random"])
def test_a_state_resumes_if_the_weights_agree_up_to_it(kind):
    with loading(mixed(kind, [7, 3]), 8) as loader:
        before, state = list(islice(loader, 25)), loader.state_dict()
    with pytest.raises(dl.ConfigError, match="other weights") as caught:
        batches(mixed(kind, [2, 8], {999: [1, 1]}), 8, state=state)
    advice = re.search(r"write (weights=.*}})", str(caught.value))[1]
    assert (
        advice == "weights={'a': 7, 'b': 3}, changes={200: {'a': 2, 'b': 8}, 999: {'a': 1, 'b': 1}}"
    )
    data = mixed(kind, **eval(f"dict({advice})"))
    resumed = before + batches(data, 8, 50, state=state)
    assert list(map(contents, resumed)) == list(map(contents, batches(data, 8, 75)))
    assert batches(mixed(kind, [14, 6]), 8, 1, state=state)


def test_the_advice_holds_with_verbs_after_the_mix():
    def build(weights, changes=None):
        return mix(sources("streams"), weights, changes=changes).filter(keep).interleave(lanes=2)

    with loading(build([7, 3]), 8) as loader:
        before, state = list(islice(loader, 25)), loader.state_dict()
    with pytest.raises(dl.ConfigError) as caught:
        batches(build([2, 8]), 8, state=state)
    data = build(**eval(f"dict({re.search(r'write (weights=.*}})', str(caught.value))[1]})"))
    resumed = before + batches(data, 8, 50, state=state)
    assert list(map(contents, resumed)) == list(map(contents, batches(data, 8, 75)))


def test_packed_sources_have_exact_shares_of_tokens_and_no_padding():
    parts = {"a": Shards([90]), "b": Shards([0, 50])}
    data = mix({name: each.map(document).pack(32) for name, each in parts.items()}, [3, 1])
    found = batches(data, 4, 128)
    assert np.mean(np.array(column(found, "input_ids")) >= 100_000) == 0.25
    assert np.min(column(found, "segment_ids")) == 1


def test_sources_may_have_different_fields_and_be_mixes():
    inner = mix(
        {"x": from_generator(lambda: [{"text": "x", "url": "u"}]), "y": [{"text": "y"}]}, [1, 1]
    )
    data = mix({"inner": inner, "z": dl.datasets.Arrays(text=["z"], n=[1])}, [1, 1]).interleave(
        lanes=1
    )
    (batch,) = batches(data, 4, 1)
    assert {name: list(values) for name, values in batch.items()} == {
        "text": [*"xzyz"],
        "url": ["u", None, None, None],
        "n": [None, 1, None, 1],
    }


def test_a_source_of_weight_0_is_not_opened():
    data = mix({"a": Shards([9]), "b": from_generator(lambda: 1 / 0)}, [1, 0], changes={99: [0, 1]})
    with loading(data.interleave(lanes=1), 8) as loader:
        assert len(list(islice(loader, 12))) == 12
        with pytest.raises(dl.DataError, match="division"):
            loader.peek()


def test_a_source_of_weight_0_is_brought_in_on_a_resume():
    with loading(mixed("streams", [1, 0]), 8) as loader:
        assert len(list(islice(loader, 5))) == 5
        state = loader.state_dict()
    found = batches(mixed("streams", [1, 0], {48: [0, 1]}), 8, 2, state=state)
    assert column(found, "source") == ["a"] * 8 + ["b"] * 8


@pytest.mark.parametrize(
    "verbs", [lambda d: d.filter(keep), lambda d: d.cycle(), lambda d: d.filter(keep).cycle()]
)
def test_a_random_mix_under_verbs_changes_its_weights_between_its_epochs(verbs):
    with loading(verbs(mixed("random", [1, 1])), 8, shuffle=True) as loader:
        assert len(list(islice(loader, 5))) == 5
        state = loader.state_dict()
    assert batches(verbs(mixed("random", [1, 1], {8000: [1, 2]})), 8, 1, state=state, shuffle=True)
    with pytest.raises(dl.ConfigError, match=r"changes=\{8000"):
        batches(verbs(mixed("random", [1, 1], {4000: [1, 2]})), 8, 1, state=state, shuffle=True)


def test_with_verbs_after_the_mix_a_change_needs_every_ranks_state():
    def build(changes=None):
        return mix(sources("streams"), [1, 1], changes=changes).filter(keep).interleave(lanes=2)

    states = []
    for rank in range(2):
        with loading(build(), 8, rank=rank, world_size=2) as loader:
            assert len(list(islice(loader, 9))) == 9
            states.append(loader.state_dict())
    with pytest.raises(dl.ConfigError, match="list of all the ranks' states"):
        batches(build({900: [1, 2]}), 8, 1, state=states[0])
    assert batches(build({900: [1, 2]}), 8, 1, state=states)


def test_sources_of_other_types_give_the_same_batches_in_runs():
    parts = {
        n: dl.datasets.Arrays(x=np.arange(9000).astype(n), name=["ab"] * 9000)
        for n in ("int32", "int64")
    }
    data = mix({name: each.stream() for name, each in parts.items()}, [40, 1]).interleave(lanes=1)
    inline, served = (list(map(contents, batches(data, 8, 900, workers=n))) for n in (0, 1))
    assert inline == served


def test_a_state_is_refused_if_the_sources_are_listed_in_another_order():
    with loading(mix(sources("streams"), [1, 1]), 3) as loader:
        state = loader.state_dict()
    with pytest.raises(dl.ConfigError, match="sources was 'a, b' and is 'b, a'"):
        batches(mix(dict(reversed(sources("streams").items())), [1, 1]), 3, 1, state=state)


def test_how_far_a_mix_had_drawn_does_not_follow_the_prefetching():
    def build(weights):
        return mix(sources("streams"), weights).filter(bool).interleave(lanes=4)

    with loading(build([1, 1]), 8, workers=2) as loader:
        assert len(list(islice(loader, 1500))) == 1500
        state = loader.state_dict()
    with pytest.raises(dl.ConfigError, match="its position, 12032"):  # 94 windows in each lane
        batches(build([1, 3]), 8, 1, state=state)
