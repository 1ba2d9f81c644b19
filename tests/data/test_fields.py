"""The forms that samples may take, and how they become a batch's fields."""

from collections import UserDict

import numpy as np
import pytest

import dataloader as dl

X, Y = np.arange(6, dtype=np.float32).reshape(3, 2), np.arange(3)
PAIRS = list(zip(X, Y.tolist(), strict=True))


class Returns(dl.RandomDataset):
    def __init__(self, result):
        self.result = result

    def size(self):
        return 3

    def next(self, indices):
        return self.result


def batch_of(data):
    with dl.Loader(data, 3, workers=0) as loader:
        return loader.peek()


def assert_fields(batch, **expected):
    assert batch.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(batch[name], array, strict=True)


@pytest.mark.parametrize(
    "result",
    [
        {"data": X, "label": Y},
        UserDict(data=X, label=Y),
        dl.Example(X, Y),
        PAIRS,
        [dl.Example(x, y) for x, y in PAIRS],
        [{"data": x, "label": y} for x, y in PAIRS],
        [UserDict(data=x, label=y) for x, y in PAIRS],
    ],
)
def test_every_form_gives_the_same_fields(result):
    assert_fields(batch_of(Returns(result)), data=X, label=Y)
    assert_fields(batch_of(Returns(result).map(lambda sample: sample)), data=X, label=Y)


@pytest.mark.parametrize("result", [list(X), [dl.Example(x) for x in X], dl.Example(X)])
def test_samples_without_a_label(result):
    assert_fields(batch_of(Returns(result)), data=X)


def test_any_object_with_a_length_and_items():
    batch = batch_of(PAIRS)
    assert_fields(batch, data=X, label=Y)
    assert isinstance(batch, dl.Batch)
    assert (batch.size, batch.pad, batch.epoch, batch.step) == (3, 0, 0, 0)
    assert batch.index.tolist() == [0, 1, 2]


def test_tensors_become_arrays():
    import torch

    pairs = torch.utils.data.TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))
    assert_fields(batch_of(pairs), data=X, label=Y)


def test_fields_nest_and_strings_stay_lists():
    samples = [{"a": {"b": {"x": x}, "name": str(y)}, "raw": b"\0", "no": None} for x, y in PAIRS]
    batch = batch_of(samples)
    assert_fields(batch["a"]["b"], x=X)
    assert batch["a"]["name"] == ["0", "1", "2"]
    assert (batch["raw"], batch["no"]) == ([b"\0"] * 3, [None] * 3)


def test_numbers_of_mixed_types_are_not_truncated():
    assert batch_of([1, 2.5, True])["data"].tolist() == [1, 2.5, 1]
    assert batch_of([np.ones(1, int), np.full(1, 0.5)])["data"].tolist() == [[1], [0.5]]


def test_a_scalar_among_columns_belongs_to_every_sample():
    data = Returns({"data": X, "split": "train"})
    assert batch_of(data)["split"] == "train"
    assert batch_of(data.map(lambda sample: sample))["split"] == ["train"] * 3


def test_other_types_travel_between_stages():
    data = Returns([{1}, {2}, {3}]).map(frozenset).map(lambda sample: {"n": max(sample)})
    assert batch_of(data)["n"].tolist() == [1, 2, 3]


def test_ragged_shapes_name_the_field_the_shapes_and_the_remedies():
    samples = [{"text": {"ids": np.zeros(n)}} for n in (1, 2, 2)]
    with pytest.raises(dl.DataError, match=r"'text\.ids'.*\(1,\), \(2,\).*Pad.*\.collate"):
        batch_of(samples)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([{1}, {2}, {3}], "got set where a mapping"),
        ([(1, 2, 3)] * 3, "a tuple of 3"),
        ([{"a": {1}}] * 3, "field 'a' cannot be sent"),
        ([{"a": 1}, {"a": 1}, {"b": 1}], r"different fields: \['a'\] and \['b'\]"),
        ({"a": X, "b": Y[:2]}, "'a': 3, 'b': 2"),
        (PAIRS[:2], "returned 2 samples for"),
        (None, "returned 0 samples for"),
    ],
)
def test_what_cannot_become_fields(result, message):
    with pytest.raises(dl.DataError, match=message):
        batch_of(Returns(result))


@pytest.mark.parametrize("dataset", [None, "folder", iter([]), Returns])
def test_what_is_not_a_dataset(dataset):
    with pytest.raises(dl.ConfigError, match="dataset must be"):
        dl.Loader(dataset)
