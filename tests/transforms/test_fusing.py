"""Neighbouring image transforms become one stage, and only the speed shows it."""

import numpy as np
import pytest

import dataloader as dl
from dataloader.transforms import CenterCrop, RandomCrop, RandomHorizontalFlip, RandomResizedCrop
from tests.support import digests
from tests.transforms.test_images import PHOTOS, first, write

BOTH = "RandomResizedCrop + RandomHorizontalFlip"
NO_KERNEL = "dataloader.transforms.rendering.INSTRUCTION_SET"


@pytest.fixture
def photos(tmp_path):
    return dl.datasets.ImageFolder(write(tmp_path, {f"a/{n}.jpg": x for n, x in enumerate(PHOTOS)}))


def run(data, workers=0):
    with dl.Loader(data, 4, shuffle=True, workers=workers) as loader:
        return digests(loader, 2), loader.stats()


@pytest.mark.parametrize(
    "then",
    [
        lambda data: data,
        lambda data: data.filter(bool),
        lambda data: dl.datasets.mix({"a": data}, {"a": 1}),
    ],
)
def test_fusing_changes_no_byte(photos, then, monkeypatch):
    cropped = photos.map(RandomResizedCrop(16)).map(RandomHorizontalFlip())
    together, stats = run(then(cropped))
    assert stats["pipeline"] == "Mix" or BOTH in [stage["name"] for stage in stats["stages"]]
    monkeypatch.setattr("dataloader.data.stages._join", lambda first, second: None)
    apart, stats = run(then(cropped))
    assert BOTH not in [stage["name"] for stage in stats["stages"]]
    assert together == apart


def test_an_error_names_the_transform_that_fails(photos):
    with pytest.raises(dl.DataError, match="too small for a crop") as caught:
        first(photos.map(CenterCrop(8)).map(RandomCrop(9)), 2)
    assert (caught.value.stage, caught.value.index) == ("RandomCrop", 0)


class Corner(RandomResizedCrop):
    def box(self, height, width):
        return 0, 0, 8, 8


class Inverting(RandomHorizontalFlip):
    def apply(self, value):
        return 255 - super().apply(value)


def test_subclasses_keep_their_own_ways(photos):
    decoded = dl.transforms.DecodeImage()(PHOTOS)
    batch = first(photos.map(Corner(8)).map(Inverting(0)), 6)
    assert np.array_equal(batch["data"], [255 - each[:8, :8] for each in decoded])


@pytest.mark.parametrize("workers", [0, 1])
def test_the_verdict_says_when_a_worker_lacks_the_kernel(photos, workers, monkeypatch):
    def without_kernel(fields):
        dl.transforms.rendering.INSTRUCTION_SET = None
        return fields

    fast, stats = run(photos.map(CenterCrop(8)), workers)
    assert "slow path" not in stats["verdict"]
    monkeypatch.setattr(NO_KERNEL, dl.transforms.rendering.INSTRUCTION_SET)  # to have it put back
    slow, stats = run(photos.map_batches(without_kernel).map(CenterCrop(8)), workers)
    assert "slow path" in stats["verdict"]
    assert slow == fast
