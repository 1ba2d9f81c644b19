"""Other libraries' datasets, with our verbs."""

from contextlib import nullcontext

import pytest

import dataloader as dl
from dataloader.datasets import wrap
from tests.plan.stream.helpers import batches, column, loading


@pytest.fixture
def hf():
    return pytest.importorskip("datasets")


def labels(data, batch_size=7, **options):
    return column(batches(data, batch_size, **options))


def test_the_advice_to_collate_can_be_followed(hf):
    table = hf.Dataset.from_dict({"ids": [[1], [2, 3], [4, 5, 6]]})
    with pytest.raises(dl.DataError, match=r"dl\.datasets\.wrap\(dataset\)\.collate\(f\)"):
        batches(table, 3)
    data = wrap(table).collate(lambda rows: {"ids": [row["ids"] for row in rows]})
    assert batches(data, 3)[0]["ids"] == table["ids"][:]


def test_our_verbs_win_and_the_fingerprint_is_kept(hf):
    table = hf.Dataset.from_dict({"label": range(20)})
    assert sorted(x for part in wrap(table).split([3, 1]) for x in labels(part)) == [*range(20)]
    assert wrap(table).take(3)[-1] == {"label": 2}
    with loading(wrap(table)) as loader:
        state = loader.state_dict()
    with pytest.raises(dl.ConfigError, match="fingerprint was"):
        batches(wrap(table.shuffle(seed=1)), state=state)
    with pytest.raises(dl.ConfigError, match=r"\['train'\]; wrap one"):
        wrap(hf.DatasetDict(train=table))


STEPS = {
    "plain": (lambda data: data, 4),
    "filter": (lambda data: data.filter(lambda row: row["label"] % 3), 4),
    "batched": (lambda data: data.map(dict, batched=True, batch_size=16), 4),
    "shuffle": (lambda data: data.shuffle(seed=1, buffer_size=20), None),
    "skip": (lambda data: data.skip(70).take(100), 1),
    "indices": (lambda data: data.map(lambda _, at: {"label": at}, with_indices=True), 1),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.mostly_slow
def test_an_iterable_dataset_gives_its_samples_once_and_resumes(hf, step):
    change, shards = STEPS[step]
    given = change(hf.Dataset.from_dict({"label": range(240)}).to_iterable_dataset(num_shards=4))
    assert shards in (None, wrap(given).shards)
    with loading(wrap(given), 7) as loader:
        steps = iter(loader)
        first = column(next(steps) for _ in range(9))
        state, rest = loader.state_dict(), column(steps)
    assert sorted(first + rest) == sorted(row["label"] for row in given)
    assert labels(wrap(given), state=state) == rest
    assert ("marks" in state and hasattr(wrap(given), "state_dict")) == (step != "shuffle")
    with pytest.warns(UserWarning, match="overlap") if step == "shuffle" else nullcontext():
        train, validation = wrap(given).split([1, 1])
    assert sorted(labels(train, seed=1) + labels(validation, seed=2)) == sorted(first + rest)


def test_the_parts_do_not_follow_the_originals_epoch(hf):
    given = hf.Dataset.from_dict({"label": range(60)}).to_iterable_dataset().shuffle(seed=1)
    with pytest.warns(UserWarning, match="seed is the same on every rank"):
        train, validation = dl.datasets.concat([wrap(given)]).take(60).split([1, 1])
    held_out = labels(validation)
    given.set_epoch(1)
    assert sorted(labels(train) + held_out) == list(range(60))


def test_attributes_are_the_datasets_own(hf):
    table = hf.Dataset.from_dict({"label": range(4)})
    for data in (wrap(table), wrap(table.to_iterable_dataset())):
        assert data.column_names == data.take(2).map(dict).column_names == ["label"]
        with pytest.raises(AttributeError, match="shuffle=True"):
            data.shuffle()


def test_a_batch_transform_in_their_map_names_wrap(hf):
    with pytest.raises(ValueError, match=r"wrap\(dataset\)\.map"):
        hf.Dataset.from_dict({"ids": [[1], [2, 3]]}).map(dl.transforms.Pad("ids"))


def test_a_torch_iterable_dataset_is_not_duplicated():
    torch = pytest.importorskip("torch").utils.data

    class Counting(torch.IterableDataset):
        def __iter__(self):
            return ({"label": label} for label in range(50))

        def __len__(self):
            return 50

    assert labels(wrap(Counting()), workers=2) == list(range(50))
    assert sorted(labels(wrap(Counting()).filter(bool), shuffle=True)) == list(range(50))


def test_other_objects():
    assert wrap([(1, 2), (3, 4)])[1] == (3, 4)
    assert wrap(data := dl.datasets.Arrays(data=[1])) is data
    with pytest.raises(dl.ConfigError, match="from_generator"):
        wrap(iter([1]))
