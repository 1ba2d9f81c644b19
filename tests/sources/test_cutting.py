"""`len`, indexing, `select`, `take` and `split`, for random datasets and every kind of stream."""

import gzip
import io
import json
import os
import pickle
import random
import shutil
import tarfile
import threading
import tracemalloc
from dataclasses import dataclass
from operator import itemgetter
from types import SimpleNamespace

import numpy as np
import pytest

import dataloader as dl
from dataloader.datasets import JSONL, Arrays, WebDataset, concat, from_generator, mix
from tests.plan.stream.helpers import Stateful, batches, column, keep, loading
from tests.support import Numbers, Shards, digests

SIZES = 700, 0, 500, 300
LABELS = [1000 * shard + at for shard, size in enumerate(SIZES) for at in range(size)]


def labels(data, batch_size=50, **options):
    return column(batches(data, batch_size, **options))


def twice(sample):
    yield from (sample, {**sample, "label": -1 - sample["label"]})


def write_lines(folder, suffix=".jsonl", opener=open):
    for shard, size in filter(itemgetter(1), enumerate(SIZES)):
        with opener(folder / f"{shard}{suffix}", "wt") as file:
            file.writelines(f'{{"label": {1000 * shard + at}}}\n' for at in range(size))
    return folder


def write_tars(folder):
    for shard, size in enumerate(SIZES):
        with tarfile.open(folder / f"{shard}.tar", "w") as tar:
            for at in range(size):
                member = tarfile.TarInfo(f"{at}.cls")
                member.size = len(text := b"%d" % (1000 * shard + at))
                tar.addfile(member, io.BytesIO(text))
    return folder


def labelled(sample):
    return {"label": sample["cls"]}


def generate(shard):
    return ({"label": 1000 * shard + at} for at in range(SIZES[shard]))


KINDS = {
    "random": lambda _: Arrays(label=np.array(LABELS)),
    "streamed": lambda _: Arrays(label=np.array(LABELS)).stream(3),
    "stateful": lambda _: Stateful(SIZES),
    "total only": lambda _: from_generator(generate, size=len(LABELS), shards=len(SIZES)),
    "table": lambda folder: JSONL(write_lines(folder)),
    "lines": lambda folder: JSONL(write_lines(folder), scan=False),
    "gzip": lambda folder: JSONL(write_lines(folder, ".jsonl.gz", gzip.open), scan=False),
    "tars": lambda folder: WebDataset(write_tars(folder), True, sizes=SIZES).map(labelled),
    "concat": lambda folder: concat(
        [
            JSONL(write_lines(folder) / "0.jsonl", scan=False),
            JSONL(folder / "2.jsonl").map(dict),
            Arrays(label=np.array(LABELS[1200:])),
        ]
    ),
}


@pytest.fixture(params=KINDS, scope="module")
def data(request, tmp_path_factory):
    return KINDS[request.param](tmp_path_factory.mktemp("data"))


def readings(part):
    """The part's labels, from each of the ways in which a loader reads."""
    yield labels(part)
    with loading(part, 64, shuffle=True, seed=3) as loader:
        loader.set_epoch(2)
        yield column(loader)
    options = {"shuffle": True, "world_size": 2, "last_batch": "keep"}
    yield labels(part, rank=0, **options) + labels(part, rank=1, **options)
    if isinstance(part, dl.StreamDataset):
        yield labels(part.interleave(memory=2000), shuffle=True)  # a table is then in strata
    yield labels(part.filter(bool).interleave(lanes=8), shuffle=True)


@pytest.mark.mostly_slow
def test_parts_are_the_same_however_they_are_read_and_together_the_whole(data):
    parts = data.split({"train": 0.9, "validation": 0.1}, seed=4)
    found = {name: sorted(labels(part)) for name, part in parts.items()}
    assert sorted(found["train"] + found["validation"]) == LABELS
    assert 110 < len(found["validation"]) < 190
    for each in readings(parts["validation"]):
        assert sorted(each) == found["validation"]
    assert parts["validation"].size() in (None, len(found["validation"]))
    mixed = mix({"a": parts["validation"].cycle()}, [1]).interleave(lanes=2)
    assert set(labels(mixed, limit=12, shuffle=True)) == set(found["validation"])
    assert sorted(labels(data.split([9, 1], seed=5)[1])) != found["validation"]


def test_take_gives_the_first_samples_in_any_order(data):
    for each in readings(data.take(750)):
        assert sorted(each) == LABELS[:750]
    assert labels(data.take(60)) == LABELS[:60] != labels(data.take(60), shuffle=True)
    assert sorted(labels(data.take(10**12))) == LABELS
    assert labels(data.take(0)) == []


def test_parts_can_be_cut_again(data):
    half = data.split([1, 1])[0]
    first, second = (set(labels(part, shuffle=True)) for part in half.split([1, 1]))
    assert first | second == set(labels(half))
    assert not first & second
    assert 300 < len(first) < 450
    assert len(set(labels(half.take(20), shuffle=True)) & (first | second)) == 20
    assert sorted(x for part in data.take(800).split([1, 3]) for x in labels(part)) == LABELS[:800]


def test_cuts_after_verbs_that_change_the_count(data):
    kept = [label for label in LABELS if label % 3 != 1]
    assert sorted(labels(data.filter(keep).take(500), shuffle=True)) == kept[:500]
    assert sorted(x for part in data.filter(keep).split([2, 1]) for x in labels(part)) == kept
    assert labels(data.flat_map(twice).take(5)) == [0, -1, 1, -2, 2]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.mostly_slow
def test_a_part_resumes_and_its_state_is_refused_by_others(data, shuffle):
    train, validation = data.split([3, 1])
    for part in (train, data.take(900)):
        with loading(part, 32, shuffle=shuffle) as loader:
            steps = iter(loader)
            for _ in range(25):
                next(steps)
            state, rest = loader.state_dict(), column(steps)
        assert labels(part, 32, state=state, shuffle=shuffle) == rest
    with loading(train, 32, shuffle=shuffle) as loader:
        state = loader.state_dict()
    for other in (data, validation, data.split([3, 1], seed=1)[0], data.split([4, 1])[0]):
        with pytest.raises(dl.ConfigError, match="another pipeline"):
            batches(other, 32, state=state, shuffle=shuffle)


@pytest.mark.parametrize("kind", ["table", "concat"])
def test_workers_give_the_same_bytes(kind, tmp_path):
    part = KINDS[kind](tmp_path).split([4, 1])[0]
    with loading(part, 32, shuffle=True) as inline, loading(part, 32, None, 2, shuffle=True) as two:
        assert digests(two) == digests(inline)


@pytest.mark.parametrize("kind", ["table", "lines", "concat"])
def test_a_part_of_sorted_files_is_fully_shuffled(kind, tmp_path):
    part = KINDS[kind](tmp_path).split([4, 1])[0]
    first = labels(part, 100, shuffle=True)[:100]
    assert {label // 1000 for label in first} == {0, 2, 3}


def test_the_parts_never_change():
    """Users' validation sets are defined by these."""
    assert labels(Numbers(20).split([3, 1])[1]) == [8, 1, 13, 2, 15]
    assert labels(Numbers(10**6).split([1, 1])[1].take(3)) == [669583, 759211, 901915]
    assert labels(Shards([20]).split([3, 1])[1]) == [1, 2, 12, 13, 15, 17]


def test_lines_do_not_depend_on_their_files_names_and_dropped_ones_are_not_decoded(tmp_path):
    (first := tmp_path / "first").mkdir()
    part = sorted(labels(JSONL(write_lines(first), scan=False).split([99, 1])[1]))
    assert part == [
        84,
        99,
        105,
        108,
        163,
        173,
        180,
        239,
        351,
        356,
        418,
        507,
        519,
        525,
        638,
        691,
        2122,
        2166,
        2272,
        2402,
        3057,
        3069,
        3225,
        3233,
    ]
    moved = shutil.copytree(first, tmp_path / "moved")
    (moved / "0.jsonl").rename(moved / "9.jsonl")
    with (moved / "2.jsonl").open("a") as file:
        file.write("not JSON\n")
    train, validation = JSONL(moved, scan=False).split([99, 1])
    assert sorted(labels(validation)) == part
    with pytest.raises(dl.DataError, match=r"2\.jsonl, line 501"):
        labels(train)


def test_a_part_of_a_stream_resumes_by_its_marks():
    with loading(Stateful([900]).split([1, 1])[0], 10) as loader:
        steps = iter(loader)
        last = [next(steps) for _ in range(40)][-1]["label"][-1]
        state = loader.state_dict()

    def refuse_early(found):
        assert not len(found) or found[0] > last - 100

    assert labels(Stateful([900], hook=refuse_early).split([1, 1])[0], 10, state=state)[0] > last


def test_sizes_that_are_too_small_are_still_an_error(tmp_path):
    data = WebDataset(write_tars(tmp_path), sizes=[700, 0, 499, 300])
    with pytest.raises(dl.DataError, match="more than the 499"):
        batches(data.split([1, 1])[0], 50)


def test_a_stream_that_shuffles_itself_gets_a_warning():
    def shuffled():
        return ({"label": label} for label in random.sample(range(50), 50))

    labels(from_generator(generate, shards=4).split([1, 1])[0])
    with pytest.warns(UserWarning, match="the parts overlap"):
        labels(from_generator(shuffled).split([1, 1])[0])


def test_random_shares_are_exact_and_take_no_memory_per_sample(caplog):
    assert list(map(len, Numbers(1000).split([0.989, 0.01, 0.001]))) == [989, 10, 1]
    assert list(map(len, Numbers(10).split([7, 0, 3]))) == [7, 0, 3]
    parts = Numbers(50_000).split([0.99, 0.01])
    assert sorted(x for part in parts for x in labels(part, 10_000)) == list(range(50_000))
    tracemalloc.start()
    validation = Numbers(10**12).split([0.99, 0.01])[1]
    assert len(validation) == 10**10
    assert 0 <= validation[-1]["label"] < 10**12
    assert tracemalloc.get_traced_memory()[1] < 1 << 20
    tracemalloc.stop()
    assert not caplog.text
    Numbers(20).split({"train": 99, "validation": 1})
    assert "'validation' of the split has no samples" in caplog.text


def test_select_keeps_the_order_the_transforms_and_the_cache():
    data = Numbers(10).map(lambda sample: {"label": 2 * sample["label"]}).cache()
    assert labels(data.select([7, -1, 7])) == [14, 18, 14]
    assert labels(data.select(range(8, 0, -3)).select(np.array([2, 0]))) == [4, 16]
    with loading(data.select([1, 2])) as loader:
        state = loader.state_dict()
    with pytest.raises(dl.ConfigError, match="another pipeline"):
        batches(data.select([2, 1]), state=state)


def test_take_passes_over_samples_that_fail_before_a_filter():
    def check(sample):
        return 1 / (int(sample["label"]) - 2)

    assert labels(Numbers(50).filter(check).take(4).skip_errors()) == [0, 1, 3, 4]
    with pytest.raises(dl.DataError, match="1000 samples in a row"):
        Numbers(10**9).filter(lambda sample: sample["missing"]).take(4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Numbers(5).select([5]), "index 5 is outside"),
        (lambda: Numbers(2).select([True, False]), "flatnonzero"),
        (lambda: Numbers(5).select([[1], [2, 3]]), "flat list"),
        (lambda: Shards([5]).select([1]), "a stream has none"),
        (lambda: Numbers(5).take(-1), "n must be"),
        (lambda: Numbers(5).split(0.1), r"as in \[0.99, 0.01\]"),
        (lambda: Numbers(5).split([1, -1]), "at least 0"),
        (lambda: Numbers(5).cycle().take(1), r"before \.cycle"),
        (lambda: Numbers(5).pack(4).split([1, 1]), r"before \.pack"),
        (lambda: Numbers(5).batch_by(len, 9).select([1]), r"before \.batch_by"),
        (lambda: mix({"a": Numbers(5)}, [1]).split([1, 1]), "each of its datasets"),
        (lambda: mix({"a": Shards([5])}, [1]).take(1), "each of its datasets"),
        (lambda: from_generator(list, repeatable=False).split([1, 1]), "live source"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(dl.ConfigError, match=message):
        call()


def test_indexing():
    def add_in_place(sample):
        sample["data"] += 1
        return sample

    data = Arrays(data=np.zeros((3, 2)), label=[5, 6, 7]).map(add_in_place)
    assert len(data) == 3
    assert [sample["label"] for sample in data] == [5, 6, 7]
    assert data[-3]["data"].tolist() == data[np.int64(0)]["data"].tolist() == [1, 1]
    for index in (3, -4):
        with pytest.raises(IndexError, match="3 samples"):
            data[index]
    with pytest.raises(TypeError, match="select"):
        data[:2]
    assert Numbers(0)
    assert Numbers(0).map(dict)
    assert not hasattr(Shards([1]), "__len__")


OPENED = []


class Locked(Numbers):
    def open(self):
        OPENED.append(1)
        self.lock = threading.Lock()

    def next(self, indices):
        with self.lock:
            return super().next(indices)


def test_indexing_opens_once_and_leaves_the_dataset_fit_for_workers():
    OPENED.clear()
    data = Locked(6)
    views = data, data.map(dict), data.take(3), concat([data]), mix({"a": data}, [1])
    assert [view[1]["label"] for view in views] == [1] * 5
    assert len(OPENED) == 1
    assert labels(pickle.loads(pickle.dumps(data))) == list(range(6))


def test_indexing_leaves_nothing_open_in_a_datasets_containers():
    class Locking(Numbers):
        def open(self):
            self.locks["file"] = threading.Lock()

    data = Locking(3)
    data.locks = {}
    assert (data[1]["label"], data.locks, labels(data)) == (1, {}, [0, 1, 2])


def test_torch_takes_our_datasets():
    torch = pytest.importorskip("torch").utils.data
    data = Locked(10).map(lambda sample: int(sample["label"]))
    data[0]
    assert list(torch.Subset(data, [4, 2])) == [4, 2]
    parts = torch.random_split(data, [7, 3])
    found = [x for part in parts for b in torch.DataLoader(part, 4, num_workers=1) for x in b]
    assert sorted(found) == list(range(10))
    assert [batch["data"].tolist() for batch in batches(torch.Subset(data, [4, 2]), 2)] == [[4, 2]]

    class Stub(Numbers, torch.Dataset):
        pass

    assert Stub(3)[2]["label"] == 2


def test_a_users_own_names_win():
    class Mixin:
        def __len__(self):
            return 99

        def __getitem__(self, index):
            return "mine"

        def take(self, n):
            return "taken"

    class Own(Numbers, Mixin):
        classes = ("cat", "dog")

    data = Own(4)
    data.split = "train"
    for each in (data, data.map(str)):
        assert (len(each), each[0], each.take(1), each.split) == (99, "mine", "taken", "train")
    view = data.select([3, 1])
    assert (len(view), view[0]["label"], view.split, view.classes) == (2, 3, "train", Own.classes)
    assert labels(data) == [0, 1, 2, 3]

    @dataclass
    class Fields(Numbers):
        split: str
        shuffle: bool
        root: str

    assert Fields("test", True, "here").map(dict).split == "test"


def test_a_users_own_names_are_looked_up_on_access():
    class Delegating(Numbers):
        def __getattr__(self, name):
            return getattr(vars(self).get("options"), name)

        @property
        def pack(self):
            raise RuntimeError("not set up yet")

    data = Delegating(4)
    mapped = data.map(dict)
    data.options = SimpleNamespace(split="train", shuffle=True)
    data.cycle = 3
    for each in (data, mapped, data.take(2)):
        assert (each.split, each.shuffle, each.cycle) == ("train", True, 3)
    data.options = Numbers(9)  # whose verbs are ours, and must not bypass this dataset
    assert len(data.take(7)) == len(mapped.take(7)) == 4


@pytest.mark.parametrize("change", [lambda data: data, lambda data: data.filter(bool)])
def test_take_goes_on_after_a_damaged_shard(change, tmp_path, caplog):
    os.truncate(write_tars(tmp_path) / "0.tar", 5 * 1024 + 100)
    tars = WebDataset(tmp_path, True).map(labelled)
    whole = labels(tars.skip_errors(max_shards=1).interleave(lanes=1))
    assert whole[:7] == [0, 1, 2, 3, 2000, 2001, 2002]
    caplog.clear()
    taken = change(tars.skip_errors(max_shards=1)).take(30).interleave(lanes=1)
    assert labels(taken) == whole[:30]
    assert "skipped the rest of a shard" in caplog.text
    with pytest.raises(dl.Error, match=r"0\.tar.*max_shards=1\) before \.take"):
        labels(change(tars).take(30).skip_errors(max_shards=1))


def test_take_goes_on_after_shards_that_do_not_open():
    class Lacking(Stateful):
        def open(self, shard):
            if shard in (0, 2):
                raise FileNotFoundError(shard)
            super().open(shard)

    data = Lacking([2, 2, 2, 2])
    assert labels(data.skip_errors(max_shards=2).take(3)) == [1000, 1001, 3000]
    with pytest.raises(dl.DataError, match="max_shards=2"):
        labels(data.skip_errors(max_shards=1).take(3))


def test_what_is_taken_for_a_dataset_gets_advice():
    train, _ = Numbers(4).split({"train": 1, "validation": 1})
    with pytest.raises(dl.ConfigError, match=r"got str 'train'.*\.values\(\)"):
        batches(train)
    for stream in (Shards([1]), Numbers(1).filter(keep)):
        with pytest.raises(TypeError, match=r"no indices.*len\(loader\)"):
            stream[0]
    assert labels({0: {"label": 5}}) == [5]
    columns = {"label": np.arange(3)}
    for table in (columns, pytest.importorskip("pandas").DataFrame(columns)):
        for use in (batches, dl.datasets.wrap):
            with pytest.raises(dl.ConfigError, match=r"'label'.*Arrays\(\*\*columns\)"):
                use(table)
        assert labels(Arrays(**table)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("data", "name", "advice"),
    [
        (Shards([1]), "shuffle", "shuffle=True"),
        (Numbers(1).map(dict), "shuffle", "shuffle=True"),
        (Shards([1]), "cache", "cache=FOLDER"),
        (Numbers(1).filter(keep), "cache", "a stream has no"),
    ],
)
def test_missing_verbs_say_what_to_use(data, name, advice):
    with pytest.raises(AttributeError, match=advice):
        getattr(data, name)


def test_a_list_as_the_sampler():
    for sampler in ([5, 1, -1], (5, 1, 9), np.array([5, 1, 9], np.uint8)):
        assert labels(Numbers(10), 2, sampler=sampler) == [5, 1, 9]
    assert labels(Numbers(10), 2, sampler=range(1, 9, 2), rank=1, world_size=2) == [5, 7]
    with loading(Numbers(10), sampler=[1, 2]) as loader:
        state = json.loads(json.dumps(loader.state_dict()))
    with pytest.raises(dl.ConfigError, match="sampler_fingerprint"):
        batches(Numbers(10), sampler=[2, 1], state=state)
    with pytest.raises(dl.ConfigError, match="sampler: index 10 is outside"):
        batches(Numbers(10), sampler=[10])
