"""Resuming streams: the bytes are the same with marks and without, and with them it is cheap."""

import json
import warnings
from functools import cache, partial
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dataloader as dl
from dataloader.datasets import mix
from tests.plan.stream.helpers import (
    Stateful,
    batches,
    contents,
    document,
    keep,
    loading,
    rare,
    twice,
)
from tests.support import Numbers, Shards, Tally, descendants, gone, noisy, until


@st.composite
def sources(draw):
    sizes = draw(
        st.lists(st.integers(0, 150), min_size=1, max_size=5).filter(lambda s: sum(s) > 40)
    )
    kind = draw(st.sampled_from([Shards, Stateful, None]))
    data = kind(sizes, draw(st.booleans())) if kind else Numbers(sum(sizes))
    for verb, function in draw(
        st.lists(
            st.sampled_from([("filter", keep), ("flat_map", twice), ("map", rare)]), max_size=2
        )
    ):
        data = getattr(data, verb)(function)
    return data


@st.composite
def pipelines(draw):
    """A stream, and its batch size."""
    data, size = draw(sources()), draw(st.integers(1, 9))
    if draw(st.booleans()):
        data = mix({"a": data, "b": draw(sources()).cycle()}, [2, 1], changes={70: [1, 4]})
    match draw(st.sampled_from(["filter", "pack", "fit", "batch_by", "none"])):
        case "pack" | "fit" as how:
            data = data.map(document).pack(14, eos=1, split=how == "pack")
        case "batch_by":
            data, size = data.batch_by(lambda s: s["label"] % 9, 20), None
        case "filter":
            data = data.filter(lambda _: np.random.random() < 0.8)
    if draw(st.booleans()) or isinstance(data, dl.RandomDataset):
        data = data.cycle(draw(st.sampled_from([None, 50, 72])))
    data = data.interleave(draw(st.integers(1, 6)), draw(st.none() | st.integers(1, 70)))
    return data.map_batches(noisy).skip_errors(1), size


def read(loader, count):
    """So many batches, over as many epochs as that takes, each with the state after it."""
    found = []
    while len(found) < count:
        found += (
            (contents(batch), loader.state_dict()) for batch in islice(loader, count - len(found))
        )
    return zip(*found, strict=True)


@settings(max_examples=60)
@given(pipelines(), st.booleans(), st.booleans(), st.integers(0, 39))
def test_any_state_resumes_with_its_marks_and_without(pipeline, shuffle, repeat, step):
    options = {"shuffle": shuffle, "repeat": repeat}
    with loading(*pipeline, **options) as loader:
        whole, states = read(loader, 55)
    for state in states[step], states[step] | {"marks": ""}:
        with loading(*pipeline, state, **options) as loader:
            assert next(read(loader, 15)) == whole[step + 1 : step + 16]


@settings(max_examples=40)
@given(pipelines(), st.integers(1, 3), st.integers(1, 4), st.integers(1, 9))
@pytest.mark.slow
def test_states_resume_on_other_ranks(pipeline, before, after, steps):
    options = {"shuffle": True, "repeat": True}
    whole = batches(*pipeline, before * steps + after * 5, **options)
    states = []
    for rank in range(before):
        with loading(*pipeline, rank=rank, world_size=before, **options) as loader:
            assert len(list(islice(loader, steps))) == steps
            states.append(loader.state_dict())
    for rank in range(after):
        found = batches(
            *pipeline,
            5,
            state=states if rank else states[-1],
            rank=rank,
            world_size=after,
            **options,
        )
        for batch, expected in zip(found, whole[before * steps + rank :: after], strict=True):
            batch.epoch = expected.epoch  # a step belongs to the epoch that it begins in
            assert contents(batch) == contents(expected)


@settings(max_examples=8)
@given(pipelines(), st.booleans())
@pytest.mark.slow
def test_workers_give_the_same_bytes_and_states_that_resume(pipeline, shuffle):
    with loading(*pipeline, shuffle=shuffle) as loader:
        whole, _ = read(loader, 150)
    with loading(*pipeline, shuffle=shuffle, workers=3) as loader:
        found, states = read(loader, 150)
        assert found == whole
        loader.load_state_dict(states[77])
        assert next(read(loader, 20)) == whole[78:98]


class Counted:
    """A stream that is all but endless, which counts its reads and its filter's calls."""

    def __init__(self, folder, cycled=True, lanes=4):
        self._tally = tally = Tally(folder)
        data = Stateful([10**6] * 4, hook=tally).filter(lambda s: tally([0]) or keep(s))
        self.data = (data.cycle() if cycled else data).interleave(lanes=lanes)
        self._seen = 0

    def work(self):
        """Since the last call."""
        seen, self._seen = self._seen, len(self._tally.reads())
        return self._seen - seen


@cache
def uncounted(cycled):
    """The contents of the first 1,050 batches of 8 that `Counted` has."""
    data = Stateful([10**6] * 4).filter(keep)
    data = (data.cycle() if cycled else data).interleave(lanes=4)
    return list(map(contents, batches(data, 8, 1050)))


@pytest.mark.parametrize("cycled", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.mostly_slow
def test_resuming_costs_what_starting_does(tmp_path, cycled, shuffle):
    counted, states = Counted(tmp_path, cycled), []
    with loading(counted.data, 8, shuffle=shuffle) as loader:
        for count in 101, 909:
            assert len(list(islice(loader, count))) == count
            states.append(loader.state_dict())
            loader.load_state_dict(states[-1])
    assert len(json.dumps(states[1])) < 700
    costs = []
    for state in None, *states:
        counted.work()
        batches(counted.data, 8, 8, state=state, shuffle=shuffle)
        costs.append(counted.work())
    assert max(costs) <= 2 * costs[0]


@pytest.mark.parametrize("cycled", [False, True])
@pytest.mark.parametrize("victims", [["worker"], ["worker", "coordinator"]])
@pytest.mark.mostly_slow
def test_replacing_a_process_reads_little_again(tmp_path, cycled, victims):
    counted = Counted(tmp_path, cycled)
    with loading(counted.data, 8, workers=2, prefetch=8) as loader:
        found = list(islice(steps := iter(loader), 1000))
        so_far, killed = counted.work(), [each for role in victims for each in descendants(role)]
        for process in killed:
            process.kill()
        until(lambda: gone(killed))
        found += islice(steps, 50)
        assert counted.work() < 0.15 * so_far
    assert list(map(contents, found)) == uncounted(cycled)


@pytest.mark.parametrize("cycled", [False, True])
@pytest.mark.mostly_slow
def test_through_a_service_one_ranks_state_resumes_all(tmp_path, address, cycled):
    counted = Counted(tmp_path, cycled)

    def job(world, steps, state=None):
        with dl.serve(counted.data, 8, workers=2, bind=address):
            ranks = [
                dl.connect(address, rank=n, world_size=world, prefetch=4) for n in range(world)
            ]
            for loader in ranks if state else ():
                loader.load_state_dict(state)
            found = [contents(b) for step in islice(zip(*ranks, strict=True), steps) for b in step]
            state = ranks[0].state_dict()
            for loader in ranks:
                loader.close()
        return found, state, counted.work()

    first, state, so_far = job(2, 500)
    second, _, cost = job(4, 5, state)
    assert cost < 0.1 * so_far
    assert first + second == uncounted(cycled)[:1020]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_ranks_own_state_is_cheap_on_a_finite_stream(tmp_path, workers):
    counted, options = (
        Counted(tmp_path, False),
        {"rank": 1, "world_size": 2, "workers": workers, "prefetch": 4},
    )
    with loading(counted.data, 8, **options) as loader:
        assert len(list(islice(loader, 500))) == 500
        state = loader.state_dict()
    so_far = counted.work()
    batches(counted.data, 8, 4, state=state, **options)
    assert counted.work() < 0.1 * so_far


def test_another_ranks_state_is_warned_of_and_a_list_is_cheap(tmp_path):
    counted, states = Counted(tmp_path), []
    for rank in range(2):
        with loading(counted.data, 8, rank=rank, world_size=2) as loader:
            assert len(list(islice(loader, 300))) == 300
            states.append(loader.state_dict())
    so_far = counted.work()

    def first(state, world):
        with dl.Loader(counted.data, 8, rank=1, world_size=world, workers=0) as loader:
            loader.load_state_dict(state)
            return contents(loader.peek())

    expected = first(states[1], 2)
    assert first(states, 4) == expected
    assert counted.work() < 0.05 * so_far
    with pytest.warns(match="where this rank stood in 2 of"):
        assert first(states[0], 2) == expected
    with pytest.warns(match="cannot change that number.*serve"):
        assert first(states, 3) == expected
    with pytest.raises(dl.ConfigError, match="not from one step"):
        first([states[0], states[1] | {"samples": 8}], 2)


def test_marks_are_not_used_if_they_are_damaged_or_the_code_has_changed():
    with loading(Stateful([900]).filter(keep).cycle(), 8) as loader:
        assert len(list(islice(loader, 200))) == 200
        state = loader.state_dict()
    other = Stateful([900]).filter(lambda sample: sample["label"] % 2).cycle()
    expected = contents(batches(other, 8, 201)[-1])
    damaged = state | {"marks": state["marks"][:40] + "AAAA" + state["marks"][44:]}
    for each, why in (state, "changed"), (damaged, "damaged"):
        with dl.Loader(other, 8, workers=0) as loader:
            with pytest.warns(match=f"read again.*{why}"):
                loader.load_state_dict(each)
            assert contents(loader.peek()) == expected


def test_a_state_that_is_not_plain_data_costs_only_time():
    class Odd(Stateful):
        def state_dict(self):
            return {"at": object()}

    with loading(Odd([99]), 8) as loader:
        with pytest.warns(match="state_dict.. cannot be saved"):
            assert len(list(islice(loader, 5))) == 5
        with warnings.catch_warnings(action="ignore"):
            state = loader.state_dict()
            assert batches(Odd([99]), 8, 1, state=state)[0]["label"][0] == 40


def test_jobs_at_many_places_keep_their_readers(tmp_path, address):
    tally = Tally(tmp_path)
    with dl.serve(Shards([10**6], hook=tally), 8, workers=1, bind=address):
        jobs = [dl.connect(address, prefetch=2) for _ in range(9)]
        for number, loader in reversed(list(enumerate(jobs))):
            loader.load_state_dict(loader.state_dict() | {"samples": 8 * 400 * number})
            loader.peek()
        before = len(tally.reads())
        assert len(list(islice(zip(*jobs, strict=True), 20))) == 20
        assert len(tally.reads()) - before < 2 * 9 * 20
        for loader in jobs:
            loader.close()


def test_workers_beyond_the_lanes_do_not_repeat_a_costly_read(tmp_path):
    tally = Tally(tmp_path)

    def costly(labels):
        tally(labels)
        sum(range(200_000))

    with loading(Shards([800, 800], hook=costly), 8, workers=6) as loader:
        assert len(list(islice(loader, 190))) == 190
        assert len(tally.reads()) < 1.3 * 200
        assert "more would not help" in loader.stats()["verdict"]


@pytest.mark.parametrize(
    ("before", "after"), [("image/png", "image/gif"), ({1}, {2}), ({"a": 1}, {"b": 1})]
)
@pytest.mark.parametrize("verb", ["filter", "batch_by"])
def test_marks_are_not_used_after_an_edit_of_what_a_function_holds(verb, before, after):
    def build(held):
        arguments = [lambda sample: len(held), 20][: 1 + (verb == "batch_by")]
        return getattr(Stateful([900]), verb)(*arguments).cycle().interleave(lanes=1)

    with loading(build(before)) as loader:
        assert len(list(islice(loader, 20))) == 20
        state = loader.state_dict()
    assert batches(build(before), limit=1, state=state)
    with pytest.warns(match="read again"):
        batches(build(after), limit=1, state=state)


def test_resuming_just_after_a_repeated_epoch_is_cheap(tmp_path):
    tally, options = Tally(tmp_path), {"repeat": True, "world_size": 2, "rank": 0}
    data = Stateful([3000, 3000, 1500, 3500], hook=tally).filter(keep).interleave(lanes=4)
    with loading(data, 16, **options) as loader:
        states = [loader.state_dict() for b in islice(loader, 232) if b.epoch or b.step > 227]
    assert {state["epoch"] for state in states} == {0, 1}
    for state in states:
        before = len(tally.reads())
        batches(data, 16, 4, state=state, **options)
        assert len(tally.reads()) - before < 1000


def test_marks_are_not_used_for_other_settings_but_are_for_other_paths():
    def multiple(sample, of, log):
        return sample["label"] % of == 0

    def build(of, log):
        return (
            Stateful([900]).filter(partial(multiple, of=of, log={log})).cycle().interleave(lanes=2)
        )

    with loading(build(3, "/here"), 8) as loader:
        assert len(list(islice(loader, 20))) == 20
        state = loader.state_dict()
    assert contents(batches(build(3, "/there"), 8, 1, state=state)[0]) == contents(
        batches(build(3, "/here"), 8, 21)[20]
    )
    with pytest.warns(match="read again"):
        (found,) = batches(build(2, "/here"), 8, 1, state=state)
    assert contents(found) == contents(batches(build(2, "/here"), 8, 21)[20])


@pytest.mark.parametrize("workers", [0, 1])
def test_lanes_that_have_ended_are_not_read_to_their_end_again(tmp_path, workers):
    tally = Tally(tmp_path)
    data = Stateful([999] * 4, hook=tally).filter(
        lambda s: s["label"] < 1000 or s["label"] % 1000 < 20
    )
    with loading(data := data.interleave(lanes=4), 8, workers=workers) as loader:
        steps = iter(loader)
        assert len(list(islice(steps, 110))) == 110
        state, rest = loader.state_dict(), list(map(contents, steps))
    before = len(tally.reads())
    assert list(map(contents, batches(data, 8, state=state))) == rest
    assert len(tally.reads()) - before < 20


def test_other_ranks_marks_are_kept_through_short_epochs_and_a_close(tmp_path, address):
    counted = Counted(tmp_path)
    data = counted.data.cycle(16 * 20)
    with dl.serve(data, 8, workers=1, bind=address):
        ranks = [dl.connect(address, rank=rank, world_size=2, prefetch=4) for rank in range(2)]
        assert sum(len(list(zip(*ranks, strict=True))) for _ in range(40)) == 800
        for loader in ranks:
            loader.close()
    so_far = counted.work()
    batches(data, 8, 4, state=ranks[0].state_dict(), rank=1, world_size=2)
    assert counted.work() < 0.2 * so_far


def test_marks_are_not_used_when_pack_is_told_of_other_fields():
    def build(**options):
        rows = ({"input_ids": [n] * 4, "mask": [1] * (3 + (n % 3 == 0))} for n in range(900))
        data = dl.datasets.from_generator(list(rows).copy).pack(8, **options)
        return data.skip_errors(0.9).cycle().interleave(lanes=1)

    with loading(build(), 4) as loader:
        assert len(list(islice(loader, 20))) == 20
        state = loader.state_dict()
    with pytest.warns(match="read again"):
        (found,) = batches(build(pad={"mask": 0}), 4, 1, state=state)
    assert found["input_ids"][0].tolist() == [480] * 4 + [483] * 4


def test_advice_for_ranks_points_at_the_users_own_line():
    loader = dl.Loader(Numbers(9).filter(keep), rank=0, world_size=2, workers=0)
    with loader, pytest.warns(match="must read all") as caught:
        next(iter(loader))
    assert [each.filename for each in caught] == [__file__]
