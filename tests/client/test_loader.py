"""Epochs, ranks, batch counts and arguments."""

import itertools

import numpy as np
import pytest

import dataloader as dl
from dataloader.transport.host import usable_cores
from tests.support import Gate, Numbers, Shards, descendants, digest, digests, noisy


def labels(batches):
    return [int(label) for batch in batches for label in batch["label"][: batch.size - batch.pad]]


@pytest.mark.parametrize("workers", [0, 1, 2, 7])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.mostly_slow
def test_batch_counts_do_not_depend_on_workers(workers, stream, address):
    data = Shards([500, 3, 0, 500], sized=True) if stream else Numbers(1003)
    with dl.Loader(data, 10, workers=workers) as loader:
        batches = list(loader)
        assert len(batches) == len(loader) == 101
        assert len(set(labels(batches))) == 1003
        assert [batch.step for batch in batches] == list(range(101))
    with dl.Loader(data, 10, workers=workers, last_batch="drop") as loader:
        assert [batch.size for batch in loader] == [10] * len(loader) == [10] * 100


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("size", [0, 1])
def test_tiny_datasets(workers, size):
    with dl.Loader(Numbers(size), 10, workers=workers, shuffle=True) as loader:
        assert [labels(loader) for _ in range(3)] == [[0] * size] * 3
        assert len(loader) == size


@pytest.mark.slow
def test_runs_made_in_one_pass_have_the_same_bytes():
    rng = np.random.default_rng(0)
    arrays = dl.datasets.Arrays(
        data=rng.integers(0, 256, (4003, 3, 31, 31), np.uint8), n=range(4003)
    )
    data = arrays.map(dl.transforms.Normalize([0.1, 0.2, 0.3], 0.5, scale=1 / 255))
    options = {"batch_size": 7, "shuffle": True, "last_batch": "pad"}
    with (
        dl.Loader(data, workers=0, **options) as inline,
        dl.Loader(data, workers=2, **options) as l2,
    ):
        assert digests(l2, 3) == digests(inline, 3)
        assert l2._feed.protocol.pace.renewal > 1


def test_each_for_is_the_next_epoch():
    with dl.Loader(Numbers(50), 5, shuffle=True, workers=1) as loader:
        first, second = list(loader), list(loader)
        assert (first[0].epoch, second[0].epoch, loader.epoch) == (0, 1, 2)
        assert labels(first) != labels(second)
        loader.set_epoch(0)
        assert digests(loader) == [digest(batch) for batch in first]


def test_an_unused_iterator_costs_no_epoch_and_an_abandoned_one_does():
    with dl.Loader(Numbers(50), 5, workers=1) as loader:
        iter(loader)
        older = iter(loader)
        assert next(older).epoch == 0
        assert loader.state_dict()["samples"] == 5
        newer = iter(loader)
        assert (next(newer).epoch, next(newer).step) == (1, 1)
        with pytest.raises(dl.ConfigError, match="ended by a newer iter"):
            next(older)


def test_stopping_at_len_skips_no_epoch():
    with dl.Loader(Numbers(10), 5, workers=0) as loader:
        assert [b.epoch for _ in range(2) for b in itertools.islice(loader, 2)] == [0, 0, 1, 1]


@pytest.mark.parametrize("workers", [0, 1])
def test_peek_moves_nothing(workers):
    with dl.Loader(Numbers(10, 5000), 5, shuffle=True, workers=workers) as loader:
        seen = digest(loader.peek())
        loader.peek()["data"][:] = -1
        batches = iter(loader)
        assert digest(next(batches)) == seen
        next(batches)
        ahead = digest(loader.peek())
        assert next(batches, None) is None
        assert digests(loader)[0] == ahead


def test_prefetching_crosses_the_epoch_boundary(tmp_path):
    gate = Gate(tmp_path, 0)
    gate.open()
    with dl.Loader(Numbers(10, hook=gate), 1, workers=1, prefetch=2) as loader:
        batches = iter(loader)
        next(batches)
        (tmp_path / "open").unlink()
        assert len(list(itertools.islice(batches, 9))) == 9
        assert gate.waiting() in descendants("worker")


def test_a_short_prefetch_lets_a_dataset_wait_for_the_trainer(tmp_path):
    gate = Gate(tmp_path, 301)
    with dl.Loader(Numbers(400, hook=gate), 1, workers=1, prefetch=4) as loader:
        assert labels(itertools.islice(loader, 301)) == list(range(301))
        gate.open()


def test_repeat_has_no_short_batch():
    with dl.Loader(Numbers(7), 5, shuffle=True, repeat=True, workers=2) as loader:
        seen = labels(itertools.islice(loader, 3)) + labels(itertools.islice(loader, 4))
        passes = np.reshape(seen, (5, 7))
        assert (np.sort(passes) == np.arange(7)).all()
        assert len({tuple(each) for each in passes}) > 1
        with pytest.raises(TypeError, match="never ends"):
            len(loader)


def test_unordered_batches_overtake_but_stay_in_their_epoch(tmp_path):
    gate = Gate(tmp_path, 0)
    with dl.Loader(Numbers(40, hook=gate), 1, workers=3, ordered=False) as loader:
        batches = iter(loader)
        early = labels(itertools.islice(batches, 10))
        with pytest.raises(dl.ConfigError, match="ordered=False"):
            loader.state_dict()
        gate.open()
        assert 0 not in early
        assert sorted(early + labels(batches)) == list(range(40))
        assert loader.state_dict()["epoch"] == 1


def test_a_timeout_can_be_retried(tmp_path):
    gate = Gate(tmp_path, 0)
    with dl.Loader(Numbers(3, hook=gate), 1, workers=1, timeout=0.2) as loader:
        batches = iter(loader)
        with pytest.raises(dl.ServiceError, match=r"timeout=0\.2"):
            next(batches)
        gate.open()
        seen = []
        while len(seen) < 3:
            try:
                seen += labels([next(batches)])
            except TimeoutError:
                continue
        assert seen == [0, 1, 2]


@pytest.mark.parametrize("size", [21, 3, 16])
@pytest.mark.parametrize("last_batch", [None, "keep", "drop"])
def test_ranks_share_an_epoch(size, last_batch):
    options = {"workers": 0, "world_size": 4, "last_batch": last_batch, "shuffle": True}
    loaders = [dl.Loader(Numbers(size), 2, rank=rank, **options) for rank in range(4)]
    ranks = [list(loader) for loader in loaders]
    assert [len(batches) for batches in ranks] == [len(loader) for loader in loaders]
    seen = labels(itertools.chain(*ranks))
    assert len(set(seen)) == len(seen) == (size // 8 * 8 if last_batch == "drop" else size)
    if last_batch != "keep":
        assert len({len(batches) for batches in ranks}) == 1
        assert all(len(batch["label"]) == 2 for batch in itertools.chain(*ranks))


def test_the_batches_are_the_same_on_any_number_of_ranks():
    data = Numbers(24).map_batches(noisy)
    alone = [batch["noise"] for batch in dl.Loader(data, 4, workers=0)]
    for rank in range(3):
        loader = dl.Loader(data, 4, workers=0, rank=rank, world_size=3)
        assert [batch["noise"] for batch in loader] == alone[rank::3]


def test_ranks_are_never_guessed(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    for start in (lambda: dl.Loader(Numbers(4)), dl.connect):
        with pytest.raises(dl.ConfigError, match="WORLD_SIZE is 8, so pass rank= and world_size="):
            start()
    assert len(dl.Loader(Numbers(4), rank=0, world_size=1)) == 4


def test_a_rank_that_looks_at_one_batch_is_warned():
    loader = dl.Loader(Numbers(40), 2, workers=0, rank=0, world_size=2)
    next(iter(loader))
    with pytest.warns(UserWarning, match=r"an epoch ahead.*peek"):
        iter(loader)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be a whole number of at least 1, got 0"),
        ({"workers": -1}, "workers"),
        ({"workers": "many"}, '"auto"'),
        ({"rank": 2, "world_size": 2}, "below world_size=2"),
        ({"rank": 0}, "both rank= and world_size="),
        ({"last_batch": "skip"}, '"keep", "pad" or "drop"'),
        ({"prefetch": 0}, "prefetch"),
        ({"prefetch_bytes": "lots"}, "2GB"),
        ({"timeout": 0}, "timeout"),
        ({"shuffle": "no"}, "True or False"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(dl.ConfigError, match=message):
        dl.Loader(Numbers(4), **options)


def test_cores_follow_the_tightest_cgroup_quota(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/job/step\n")
    (tmp_path / "sys/fs/cgroup/job/step").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/job/step/cpu.max").write_text("max 100000\n")
    assert usable_cores(tmp_path) == usable_cores(tmp_path / "no cgroups")
    (tmp_path / "sys/fs/cgroup/job/cpu.max").write_text("50000 100000\n")
    assert usable_cores(tmp_path) == 1
