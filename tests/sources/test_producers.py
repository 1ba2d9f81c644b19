"""Producers, generators and threads."""

import threading

import numpy as np
import pytest

import dataloader as dl
from tests.support import digests


class Counting(dl.Producer):
    def __init__(self, total, sized):
        self.total, self.sized = total, sized

    def size(self, inputs, labels):
        return self.total if self.sized else None

    def finalize(self, inputs, labels):
        assert (inputs, labels) == ([(2, 3), (4,)], [()])

        def generate(index, inputs, labels):
            inputs[0][:] = index
            inputs[1][index % 4] = dl.rng().random() + 1
            labels[0][...] = -index
            return index == self.total - 1

        return generate


@pytest.mark.parametrize("sized", [True, False])
@pytest.mark.parametrize("total", [1, 8, 11])
def test_a_producer_is_read_up_to_and_including_its_last_sample(sized, total):
    data = dl.datasets.from_producer(Counting(total, sized), inputs=[(2, 3), 4], labels=[()])
    assert isinstance(data, dl.RandomDataset if sized else dl.StreamDataset)
    batches = list(dl.Loader(data, 4, workers=0))
    columns = {name: np.concatenate([b[name] for b in batches]) for name in batches[0]}
    assert list(columns) == ["data", "data1", "label"]
    assert all(column.dtype == np.float32 for column in columns.values())
    assert columns["data"][:, 1, 2].tolist() == (-columns["label"]).tolist() == list(range(total))
    assert (np.count_nonzero(columns["data1"], axis=1) == 1).all()


@pytest.mark.parametrize("sized", [True, False])
def test_a_producer_gives_the_same_bytes_with_workers(sized):
    data = dl.datasets.from_producer(Counting(99, sized), [(2, 3), 4], [()], label_dtype="int64")
    with dl.Loader(data, 4, shuffle=True, workers=2) as loader:
        assert loader.peek()["label"].dtype == np.int64
        assert digests(loader, 2) == digests(dl.Loader(data, 4, shuffle=True, workers=0), 2)


def test_a_shape_is_not_a_list_of_shapes():
    with pytest.raises(dl.ConfigError, match=r"write inputs=\[\(28, 28\)\]"):
        dl.datasets.RandomOneHot((28, 28), [10])


def test_raw_file_against_numpy(corpus):
    path = corpus / "nntrainer/mnist_trainingSet.dat"
    expected = np.fromfile(path, "<f4").reshape(1000, 794)
    data = dl.datasets.RawFile(path, inputs=[(1, 28, 28)], labels=[(10,)])
    with dl.Loader(data, 300, shuffle=True, workers=2) as loader:
        for batch in loader:
            rows = np.hstack([batch["data"].reshape(-1, 784), batch["label"]])
            assert (rows == expected[batch.index]).all()
        assert len(loader) == 4


@pytest.mark.parametrize(("nbytes", "message"), [(0, "has 0 bytes"), (50, "2 samples.*10 over")])
def test_a_raw_file_must_hold_whole_samples(tmp_path, nbytes, message):
    (tmp_path / "a.dat").write_bytes(bytes(nbytes))
    with pytest.raises(dl.ConfigError, match=rf"a\.dat .*{message}|a\.dat {message}"):
        dl.datasets.RawFile(tmp_path / "a.dat", inputs=[4], labels=[1])


def test_random_one_hot():
    data = dl.create("random_one_hot", inputs=[(5,)], labels=[(3,)], size=60, low=2, high=3)
    batch = data.next(np.arange(60))
    assert ((batch["data"] >= 2) & (batch["data"] <= 3)).all()
    assert len(np.unique(batch["data"], axis=0)) == 60
    assert np.unique(batch["label"], axis=0).tolist() == [[0, 0, 1], [0, 1, 0], [1, 0, 0]]
    assert (dl.Loader(data, 7, workers=0).peek()["data"] == batch["data"][:7]).all()


def reused_buffer():
    buffer = np.zeros(2)
    for number in range(10):
        buffer[:] = number
        yield buffer, number


def uneven_batches():
    for rows in np.split(np.arange(10), [0, 1, 8, 8]):
        yield {"data": rows[:, None] * np.ones(2), "label": rows}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("function", "batched"), [(reused_buffer, False), (uneven_batches, True)])
def test_generators(function, batched, workers):
    with dl.Loader(dl.datasets.from_generator(function, batched), 4, workers=workers) as loader:
        for _ in range(2):
            seen = [batch["data"][:, 0].tolist() for batch in loader]
            assert seen == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_a_generator_in_shards():
    data = dl.datasets.from_generator(lambda shard: range(shard, 12, 3), shards=3)
    assert sorted(np.concatenate([b["data"] for b in dl.Loader(data, 5, workers=0)])) == [
        *range(12)
    ]


def test_a_generator_that_was_already_called_is_refused():
    with pytest.raises(dl.ConfigError, match="without calling it"):
        dl.datasets.from_generator(reused_buffer())


class Meeting(dl.RandomDataset):
    """A read ends only when `parties` of them are running at once."""

    thread_safe = True

    def __init__(self, parties):
        self.parties = parties

    def size(self):
        return 32

    def open(self):
        self.barrier = threading.Barrier(self.parties, timeout=30)

    def next(self, indices):
        self.barrier.wait()
        return {"data": indices * 2, "name": [f"n{index}" for index in indices]}


@pytest.mark.parametrize("workers", [0, 2])
def test_threads_read_at_once_and_give_the_same_bytes(workers):
    with dl.Loader(Meeting(4), 8, shuffle=True, workers=workers, threads=4) as loader:
        assert digests(loader) == digests(dl.Loader(Meeting(1), 8, shuffle=True, workers=0))


def test_threads_leave_other_datasets_alone(caplog):
    data = Meeting(1).map_batches(lambda fields: {"threads": threading.active_count()})
    data._source.thread_safe = False
    with dl.Loader(data, 8, workers=1, threads=4) as loader:
        assert loader.peek()["threads"] == 1
    assert "thread_safe" in caplog.text
