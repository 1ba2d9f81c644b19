"""The verbs, and the built-in transforms."""

from collections import UserDict

import numpy as np
import pytest

import dataloader as dl
from dataloader.datasets import Arrays
from dataloader.transforms import Normalize, Pad

DATA = Arrays(data=np.arange(4), label=np.arange(4) % 2)


class Samples(dl.RandomDataset):
    def __init__(self, *samples):
        self.samples = samples

    def size(self):
        return len(self.samples)

    def next(self, indices):
        return [self.samples[index] for index in indices]


class Dimensions(dl.Transform):
    def __init__(self, level):
        self.level = level

    def apply(self, value):
        return {"data": value["data"] * 0 + np.ndim(value["data"])}


class Negate(dl.TensorTransform):
    def apply(self, array):
        return np.negative(array, out=dl.empty(array.shape, array.dtype))


def batch_of(data):
    with dl.Loader(data, 4, workers=0) as loader:
        return loader.peek()


def test_verbs_keep_the_policy_and_leave_the_original():
    for data, policy in [(DATA, dl.RandomDataset), (DATA.stream(), dl.StreamDataset)]:
        for new in [data.map(len), data.map_batches(len), data.collate(len), data.skip_errors()]:
            assert isinstance(new, policy)
            assert new.size() == 4
        assert batch_of(data)["data"].tolist() == [0, 1, 2, 3]
    assert not hasattr(DATA.map(len), "interleave")
    assert not hasattr(DATA.stream().map(len), "stream")


@pytest.mark.parametrize(("level", "dimensions"), [("samples", 0), ("fields", 1)])
def test_a_transform_gets_the_level_that_it_declares(level, dimensions):
    assert batch_of(DATA.map(Dimensions(level)))["data"].tolist() == [dimensions] * 4


@pytest.mark.parametrize("stream", [False, True])
def test_stages_run_in_order(stream):
    data = DATA.map(lambda sample: {"data": int(sample["data"]) + 1})
    data = (data.stream(shards=3) if stream else data).map(Negate())
    data = data.map_batches(lambda fields: {"data": fields["data"].cumsum()})
    batch = batch_of(data.map(lambda sample: (sample["data"], "x")))
    assert (batch["data"].tolist(), batch["label"]) == ([-1, -3, -6, -10], ["x"] * 4)
    assert (batch.index is None) == stream


def test_a_pipeline_can_be_tried_by_hand():
    assert DATA.map(Negate()).next(np.array([3]))["data"].tolist() == [-3]


def test_collate_gets_samples_and_may_give_ragged_lists_of_any_length():
    data = Samples([1], [2, 3]).collate(lambda rows: UserDict(rows=rows, flat=np.hstack(rows)))
    batch = batch_of(data)
    assert (batch["rows"], batch["flat"].tolist(), batch.size) == ([[1], [2, 3]], [1, 2, 3], 2)


def edit(sample):
    sample["data"] += 1
    sample["ids"].append(0)
    return {"data": sample["data"], "length": len(sample.pop("ids"))}


@pytest.mark.parametrize("stream", [False, True])
def test_editing_a_sample_in_place_changes_no_repeat_and_no_later_epoch(stream):
    import torch

    data = Samples({"data": np.zeros(()), "ids": []}, {"data": torch.zeros(()), "ids": []})
    data = (data.stream() if stream else data).map(edit)
    with dl.Loader(data, 4, last_batch="pad", workers=0) as loader:
        for (batch,) in (loader, loader):
            assert batch["data"].tolist() == batch["length"].tolist() == [1] * 4


def test_a_tensor_transform_rewrites_one_field():
    batch = batch_of(DATA.map(Negate("label")))
    assert (batch["data"].tolist(), batch["label"].tolist()) == ([0, 1, 2, 3], [0, -1, 0, -1])
    nested = batch_of(Samples({"a": {"b": 1, "c": 2}}).map(Negate("a.b")))["a"]
    assert (nested["b"].tolist(), nested["c"].tolist()) == ([-1], [2])


@pytest.mark.parametrize(
    ("shape", "axis", "channels"),
    [((4, 3, 2, 5), None, 1), ((4, 2, 5, 3), None, 3), ((3, 3), None, 1), ((4, 3, 3), -1, 2)],
)
def test_normalize_per_channel(shape, axis, channels):
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    mean, std = [0.4, 0.5, 0.6], [0.1, 0.2, 0.3]
    result = batch_of(Arrays(data=pixels).map(Normalize(mean, std, 1 / 255, axis)))["data"]
    expected = (np.moveaxis(pixels, channels, -1) / 255 - mean) / std
    assert result.dtype == np.float32
    np.testing.assert_allclose(np.moveaxis(result, channels, -1), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("values", "transform", "expected"),
    [
        (np.float32([0, 1]), Normalize(0.5, 0.25), [-2, 2]),
        (np.float16([0, 1]), Normalize([0.5], [0.25]), [-2, 2]),
        (np.uint8([0, 255]), Normalize(128, 64), [-2, 127 / 64]),
        (np.uint8([0, 1]), Normalize(0.5, 0.5, scale=1), [-1, 1]),
        (np.array([2e9 - 1, 2e9 + 1]), Normalize(2e9, 2), [-0.5, 0.5]),
    ],
)
def test_normalize_with_scalars(values, transform, expected):
    result = batch_of(Arrays(data=values).map(transform))["data"]
    np.testing.assert_array_equal(result, np.float32(expected), strict=True)


@pytest.mark.parametrize(
    ("samples", "pad", "expected"),
    [
        ([[1], [2, 3], []], Pad(), [[1, 0], [2, 3], [0, 0]]),
        ([[1], [2]], Pad(value=-100, length=2), [[1, -100], [2, -100]]),
        ([[1], [2, 3]], Pad(multiple=3), [[1, 0, 0], [2, 3, 0]]),
        ([[], []], Pad(value=-1, length=1), [[-1], [-1]]),
        ([[[1, 2]], [[3], [4]]], Pad(), [[[1, 2], [0, 0]], [[3, 0], [4, 0]]]),
    ],
)
def test_pad(samples, pad, expected):
    result = batch_of(Samples(*samples).map(pad))["data"]
    np.testing.assert_array_equal(result, np.array(expected), strict=True)


def test_two_ragged_fields_are_padded_in_turn():
    data = Samples(([1], [1, 2]), ([1, 2], [1])).map(Pad()).map(Pad("label", -1))
    assert batch_of(data)["label"].tolist() == [[1, 2], [1, -1]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DATA.map(Normalize(0.5, 0.5)), "scale=1/255"),
        (Samples(np.zeros((3, 3))).map(Normalize([0] * 3, [1] * 3)), r"ambiguous.*\[1, 2\]"),
        (Samples(np.zeros(2)).map(Normalize([0] * 3, [1] * 3)), "one mean and std per channel"),
        (Samples([1.0], [1.0, 2.0]).map(Normalize(0, 1)), "cannot be stacked"),
        (Samples([1], [1, 2]).map_batches(dict), "cannot be stacked"),
        (Samples([1, 2, 3]).map(Pad(length=2)), "3 entries, over length=2"),
        (Samples([1], [1, 2]).map(Pad(value=0.5)), "cannot hold 0.5"),
        (Samples(np.uint8([1])).map(Pad(value=-100)), "cannot hold -100"),
        (DATA.map(Pad()), "needs sequences"),
        (DATA.map(Negate("lable")), "did you mean 'label'"),
        (DATA.map_batches(lambda fields: None), "got NoneType"),
    ],
)
def test_mistakes_found_in_the_data(data, message):
    with pytest.raises(dl.DataError, match=message):
        batch_of(data)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Normalize(0, 0), "std above 0"),
        (lambda: Normalize([], []), "finite mean"),
        (lambda: Normalize([0, 0], [1, 1, 1]), "equally many"),
        (lambda: Pad(3), "field's name"),
        (lambda: DATA.map(Pad), "needs an instance"),
        (lambda: DATA.map(None), "needs a function"),
        (lambda: DATA.map(Dimensions("batch")), "level"),
        (lambda: DATA.skip_errors(2), "from 0 to 1"),
        (lambda: DATA.stream().interleave(lanes=0), "lanes"),
    ],
)
def test_mistakes_found_at_once(call, message):
    with pytest.raises(dl.ConfigError, match=message):
        call()
