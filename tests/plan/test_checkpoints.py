"""A restored loader goes on exactly where the saved one was."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dataloader as dl
from tests.support import Numbers, Shards, Tally, digest, digests, noisy, script

pytestmark = pytest.mark.filterwarnings("ignore:.*every rank must read all")
FIXTURES = Path(__file__).parents[1] / "fixtures"
POLICIES = ["random", "sized", "unsized"]
EPOCHS = 2


def source(policy, sizes):
    if policy == "random":
        return Numbers(sum(sizes))
    return Shards(sizes, sized=policy == "sized").interleave(window=6)


def inline(data, batch_size, state=None, **options):
    loader = dl.Loader(data, batch_size, workers=0, **options)
    if state:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def job(data, batch_size, world, state=None, **options):
    return [
        inline(data, batch_size, state, rank=rank, world_size=world, **options)
        for rank in range(world)
    ]


def batches(loader, epochs=EPOCHS):
    """What a training script reads, whether it has just started or just been restored."""
    for epoch in range(loader.epoch, epochs):
        loader.set_epoch(epoch)
        yield from loader


def steps(loaders, repeat=False):
    """The batches of each step, with the ranks in lockstep."""
    if repeat:
        yield from zip(*loaders, strict=True)
    for _ in range(loaders[0].epoch, EPOCHS):
        for step in itertools.zip_longest(*loaders):
            yield [batch for batch in step if batch is not None]


def labels(batches):
    return [int(label) for batch in batches for label in batch["label"][: batch.size - batch.pad]]


def flat(steps):
    return [batch for step in steps for batch in step]


shard_sizes = st.lists(st.integers(0, 9), min_size=1, max_size=4).filter(sum)
small = st.integers(1, 4)


@pytest.mark.parametrize("end", ["keep", "pad", "drop", "repeat"])
@pytest.mark.parametrize("policy", POLICIES)
@settings(max_examples=5)
@given(shard_sizes, st.integers(2, 4), st.integers(1, 3), st.booleans())
@pytest.mark.mostly_slow
def test_any_ranks_state_at_any_position_restores_every_rank(
    policy, end, sizes, size, world, shuffle
):
    data, repeat = source(policy, sizes).map_batches(noisy), end == "repeat"
    options = {"shuffle": shuffle, "repeat": repeat, "last_batch": None if repeat else end}
    loaders = job(data, size, world, **options)
    limit, seen, states = 8 if repeat else None, [], [[loaders[0].state_dict()]]
    for step in itertools.islice(steps(loaders, repeat), limit):
        assert len({(batch.epoch, batch.step) for batch in step}) == 1
        seen.append([digest(batch) for batch in step])
        states.append([loader.state_dict() for loader in loaders])
    for done, saved in enumerate(states):
        for state in {json.dumps(state): state for state in saved}.values():
            restored = job(data, size, world, state, **options)
            assert [loader.state_dict() for loader in restored] == [state] * world
            rest = itertools.islice(steps(restored, repeat), limit and limit - done)
            assert [[digest(batch) for batch in step] for step in rest] == seen[done:]


@pytest.mark.parametrize("end", ["keep", "pad", "repeat"])
@pytest.mark.parametrize("policy", POLICIES)
@settings(max_examples=5)
@given(shard_sizes, st.tuples(small, small), st.tuples(small, small))
@pytest.mark.mostly_slow
def test_a_job_resumes_at_another_world_size_or_batch_size(policy, end, sizes, size, world):
    data, repeat, total = source(policy, sizes), end == "repeat", EPOCHS * sum(sizes)
    options = {"shuffle": True, "repeat": repeat, "last_batch": None if repeat else end}
    later = size[1] if policy == "random" else size[0]
    alone = steps(job(data, size[0], 1, **options), repeat)
    expected = labels(flat(itertools.islice(alone, total)))[:total]
    loaders, before = job(data, size[0], world[0], **options), []
    for step in steps(loaders, repeat):
        before += labels(step)
        after = []
        for resumed in steps(
            job(data, later, world[1], loaders[0].state_dict(), **options), repeat
        ):
            assert len({(batch.epoch, batch.step) for batch in resumed}) == 1
            after += labels(resumed)
            if repeat and len(before + after) >= total:
                break
        assert (before + after)[: total if repeat else None] == expected
        if len(before) >= total:
            break


def test_after_a_resize_drop_leaves_out_only_the_new_incomplete_step():
    loader = inline(Numbers(21), 3, last_batch="drop")
    next(iter(loader))
    ranks = job(Numbers(21), 2, 4, loader.state_dict(), last_batch="drop")
    assert labels(flat(zip(*ranks, strict=True))) == list(range(3, 19))


def augmented(policy, workers):
    data = source(policy, [7, 0, 9, 6]).map_batches(noisy)
    return dl.Loader(data, 4, shuffle=True, seed=5, workers=workers)


RESTORE = """
    import json
    from tests.plan.test_checkpoints import augmented, batches
    with augmented(sys.argv[1], 2) as first, augmented(sys.argv[1], 0) as second:
        for state in json.load(sys.stdin):
            first.load_state_dict(state)
            second.load_state_dict(first.state_dict())
            print(json.dumps([list(map(digest, batches(each, 3))) for each in (first, second)]))
"""


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.mostly_slow
def test_restore_in_a_new_process_save_at_once_and_restore_again(policy):
    with augmented(policy, 1) as loader:
        states, seen = [loader.state_dict()], []
        for batch in batches(loader, 3):
            seen.append(digest(batch))
            states.append(loader.state_dict())
    assert len(seen) == 18
    with script(RESTORE, policy) as process:
        lines = process.communicate(json.dumps(states))[0].splitlines()
    assert list(map(json.loads, lines)) == [[seen[done:]] * 2 for done in range(19)]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_state_loads_with_weights_only(policy, tmp_path):
    torch = pytest.importorskip("torch")
    options = {"shuffle": True, "seed": np.int64(3)}
    loader = inline(source(policy, [9, 9]), np.int64(4), **options)
    loader.set_epoch(np.int64(1))
    running = iter(loader)
    next(running)
    torch.save({"loader": loader.state_dict()}, tmp_path / "checkpoint")
    restored = inline(source(policy, [9, 9]), 4, **options)
    restored.load_state_dict(torch.load(tmp_path / "checkpoint", weights_only=True)["loader"])
    assert digests(restored) == digests(running)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_version_1_state_resumes(policy):
    """Users have states like these. If this fails, fix the code: never rewrite the fixtures."""
    saved = json.loads((FIXTURES / f"state-v1-{policy}.json").read_text())
    data = source(policy, saved["shard_sizes"])
    loader = inline(data, state=saved["state"], **saved["options"])
    assert [batch["label"].tolist() for batch in batches(loader, 3)] == saved["continuation"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("policy", POLICIES)
def test_the_last_batch_of_an_epoch_saves_as_the_next_epoch(policy, workers):
    with dl.Loader(source(policy, [4, 4]), 4, workers=workers) as loader:
        places = [(s["epoch"], s["samples"]) for s in (loader.state_dict() for _ in loader)]
    assert places == [(0, 4), (1, 0)]


def test_set_epoch_keeps_a_restored_position_only_in_its_epoch():
    loader = inline(Numbers(12), 4)
    loader.set_epoch(2)
    next(iter(loader))
    state = loader.state_dict()
    for epoch, first in [(2, 4), (1, 0), (3, 0)]:
        loader.load_state_dict(state)
        unused = iter(loader)  # Lightning calls iter first
        loader.peek()
        loader.set_epoch(epoch)
        batch = next(unused)
        assert (batch.epoch, batch.index[0]) == (epoch, first)
    loader.load_state_dict(state)
    next(iter(loader))
    loader.set_epoch(2)
    assert labels(loader) == list(range(12))


class Versioned(Numbers):
    def fingerprint(self):
        return f"width {self.width}"


@pytest.mark.parametrize(
    ("then", "now", "options", "message"),
    [
        (Numbers(20), Numbers(21), {}, "size was 20 and is 21"),
        (Numbers(20), Versioned(20), {}, "dataset was 'Numbers' and is 'Versioned'"),
        (Versioned(20, 1), Versioned(20, 2), {}, "fingerprint was 'width 1' and is 'width 2'"),
        (Numbers(20), Numbers(20), {"seed": 1}, "seed was 0 and is 1"),
        (Numbers(20), Numbers(20), {"shuffle": False}, "'RandomSampler' and is 'Sequential"),
        (Numbers(20), Numbers(20), {"repeat": True}, "repeat was False and is True"),
        (Shards([9, 9]), Shards([9, 9, 9]), {}, "shards was 2 and is 3"),
        (Shards([9, 9]), Shards([9, 9]).interleave(lanes=2), {}, "lanes was 1 and is 2"),
        (Shards([9, 9]), Shards([9, 9]).interleave(window=5), {}, "window was 1024 and is 5"),
        (Shards([9, 9]), Shards([9, 9]), {"batch_size": 2}, "batch_size was 4 and is 2"),
    ],
)
def test_another_pipeline_is_refused_and_named_unless_not_strict(then, now, options, message):
    saved = inline(then, 4, shuffle=True)
    next(iter(saved))
    options = {"batch_size": 4, "shuffle": True} | options
    expected, loader = labels(itertools.islice(inline(now, **options), 4)), inline(now, **options)
    with pytest.raises(dl.ConfigError, match=f"{message}.*strict=False"):
        loader.load_state_dict(saved.state_dict())
    assert loader.state_dict()["samples"] == 0
    loader.load_state_dict(saved.state_dict(), strict=False)
    assert labels(itertools.islice(loader, 2))[:4] == expected[4:8]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_position_beyond_a_smaller_dataset_ends_the_epoch(policy):
    state = inline(source(policy, [50]), 4).state_dict() | {"samples": 40}
    loader = inline(source(policy, [6, 0]), 4)
    loader.load_state_dict(state, strict=False)
    assert [labels(loader), labels(loader)] == [[], list(range(6))]


def test_transforms_are_no_part_of_the_identity():
    loader = inline(Numbers(8), 4)
    next(iter(loader))
    assert labels(inline(Numbers(8).map_batches(noisy), 4, loader.state_dict())) == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state | {"version": 3}, "format version 3.*reads versions 1 to 2"),
        (lambda state: state | {"samples": -1}, "samples"),
        (lambda state: {"loader": state}, "not what a loader's state_dict"),
        (lambda state: None, "not what a loader's state_dict"),
    ],
)
def test_a_bad_state_is_refused(change, message):
    loader = inline(Numbers(8), 4)
    with pytest.raises(dl.ConfigError, match=message):
        loader.load_state_dict(change(loader.state_dict()))


@pytest.mark.parametrize("workers", [0, 1])
def test_resuming_at_batch_900_000_reads_no_earlier_sample(workers, tmp_path):
    tally, size = Tally(tmp_path), 8_000_000
    with dl.Loader(Numbers(size, hook=tally), 8, shuffle=True, workers=workers) as loader:
        loader.load_state_dict(loader.state_dict() | {"samples": 8 * 900_000})
        batch = next(iter(loader))
    rest = dl.RandomSampler(size, 0)._between(0, 8 * 900_000, 8 * 901_000).tolist()
    assert (batch.step, batch.index.tolist()) == (900_000, rest[:8])
    assert {rest[0]} <= {first for _, first in tally.reads()} <= set(rest)


def test_a_sized_stream_resumes_without_reading_finished_shards(tmp_path):
    tally = Tally(tmp_path)
    loader = inline(Shards([8, 8, 8], sized=True, hook=tally).interleave(lanes=1), 4)
    loader.load_state_dict(loader.state_dict() | {"samples": 16})
    assert labels(loader) == list(range(2000, 2008))
    assert {first for _, first in tally.reads()} - {-1} == {2000, 2004}


def corrupt(sample):
    if sample["label"] in (1, 4, 5, 6, 7):
        raise ValueError("corrupt")
    return sample


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("policy", POLICIES)
def test_skip_errors_resumes_exactly(policy, shuffle):
    data = source(policy, [11, 8]).map(corrupt).map_batches(noisy).skip_errors(0.3)
    loader = inline(data, 4, shuffle=shuffle)
    seen = [(batch, loader.state_dict()) for batch in batches(loader)]
    assert sum(batch.pad for batch, _ in seen) == 5 * EPOCHS
    for done, (_, state) in enumerate(seen, 1):
        rest = batches(inline(data, 4, state, shuffle=shuffle))
        assert list(map(digest, rest)) == [digest(batch) for batch, _ in seen[done:]]


def test_a_resume_does_not_renew_the_share_that_may_be_skipped():
    data = Numbers(20).map(corrupt).skip_errors(0.2)
    loader = inline(data, 4)
    next(iter(loader))
    restored = inline(data, 4, loader.state_dict())
    with pytest.raises(dl.DataError, match="5 samples have failed"):
        next(iter(restored))
    assert restored.state_dict() == loader.state_dict()
