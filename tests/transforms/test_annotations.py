"""Masks, boxes, clips, grey images and interpolations, against Pillow and torch."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

import dataloader as dl
from dataloader.transforms import (
    CenterCrop,
    ChannelsFirst,
    DecodeImage,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)
from tests.transforms.test_images import encode, first, noise

ALONG = {"masks": "mask", "boxes": ["boxes"]}


@pytest.fixture(autouse=True, params=["kernel", "libraries"])
def path(request, monkeypatch):
    if request.param == "libraries":
        monkeypatch.setattr("dataloader.transforms.rendering.INSTRUCTION_SET", None)


class Scenes(dl.RandomDataset):
    """A white rectangle on black, as an image, a palette mask and a box. Some have a second box."""

    def size(self):
        return 24

    def next(self, indices):
        return [self.scene(index) for index in indices.tolist()]

    def scene(self, index):
        mask = np.zeros((60 + index, 90 - index), np.uint8)
        mask[10 : 35 + index, 5 + index : 50] = 7
        palette = Image.fromarray(mask).convert("P")
        palette.putpalette(bytes(range(255, -1, -1)) * 3)
        palette.save(file := io.BytesIO(), "PNG")
        return {
            "data": encode(np.dstack([mask // 7 * 255] * 3), quality=100),
            "mask": file.getvalue(),
            "boxes": [[5 + index, 10, 50, 35 + index], *[[0, 0, 1, 1]] * (index % 2)],
        }


@pytest.mark.parametrize(
    "crops",
    [
        [RandomResizedCrop((40, 50), interpolation="nearest", **ALONG)],
        [Resize(40, interpolation="nearest", **ALONG), CenterCrop((48, 36), **ALONG)],
        [RandomCrop(50, 20, **ALONG), Resize((30, 70), interpolation="nearest", **ALONG)],
    ],
)
def test_a_mask_and_a_box_stay_on_their_object(crops):
    data = Scenes()
    for transform in *crops, RandomHorizontalFlip(**ALONG), Pad("boxes"):
        data = data.map(transform)
    batch = first(data, 24)
    assert np.array_equal(batch["mask"], 7 * (batch["data"][..., 0] > 127))
    assert batch["boxes"].shape == (24, 2, 4)
    assert batch["boxes"].dtype == np.float32
    for mask, (x1, y1, x2, y2) in zip(batch["mask"], batch["boxes"][:, 0], strict=True):
        if mask.any():
            assert [x1, y1, x2, y2] == pytest.approx(Image.fromarray(mask).getbbox(), abs=0.51)
        else:
            assert min(x2 - x1, y2 - y1) < 1


def test_naming_masks_changes_no_draw():
    plain, along = (
        first(
            Scenes()
            .map(RandomResizedCrop(9, **kw))
            .map(RandomHorizontalFlip(**kw))
            .map(Pad("boxes")),
            24,
        )
        for kw in ({}, ALONG)
    )
    assert np.array_equal(plain["data"], along["data"])


@pytest.mark.parametrize("shape", [(90, 70), (5, 90, 70), (0, 90, 70), (90, 70, 2)])
@pytest.mark.parametrize("dtype", [np.int64, np.float32, bool])
def test_masks_of_any_type_and_number(shape, dtype):
    mask = np.random.default_rng(0).integers(0, 3, shape).astype(dtype)
    moved = Resize((31, 99), masks="a.m")({"data": noise(), "a": {"m": mask}})["a"]["m"]
    axes = (0, 1) if shape[0] == 90 else (1, 2)
    planes = torch.from_numpy(np.moveaxis(mask, axes, (-2, -1)).astype(float)).reshape(
        -1, 1, 90, 70
    )
    expected = torch.nn.functional.interpolate(planes, (31, 99), mode="nearest-exact")
    assert moved.dtype == dtype
    assert np.array_equal(np.moveaxis(moved, axes, (-2, -1)).reshape(expected.shape), expected)


def test_masks_can_be_decoded_for_a_cache():
    def cropped(data):
        return first(data.map(CenterCrop(50, **ALONG)).map(Pad("boxes")), 6)["mask"]

    cached = cropped(Scenes().map(DecodeImage(masks="mask")).cache())
    assert np.array_equal(cached, cropped(Scenes()))
    assert np.unique(cached).tolist() == [0, 7]


def test_images_without_objects():
    moved = Pad("m")(CenterCrop(20, masks="m")({"data": [noise()] * 2, "m": [[], []]}))["m"]
    assert (moved.shape, moved.dtype) == ((2, 0, 20, 20), bool)


@pytest.mark.parametrize("mode", ["P", "RGBA", "CMYK", "L"])
def test_pillow_images_are_read_by_their_mode(mode):
    image = Image.fromarray(noise()).convert(mode)
    expected = np.asarray(image if mode == "L" else image.convert("RGB"))
    assert np.array_equal(DecodeImage()(image), expected)
    assert np.array_equal(DecodeImage()([image])[0], expected)


def test_boxes_are_clipped_and_never_dropped():
    boxes = [[[0, 0, 10, 10], [30, 40, 60, 50]], []]
    moved = CenterCrop(20, boxes="b")({"data": [noise()] * 2, "b": boxes})["b"]
    assert moved[0].tolist() == [[0, 0, 0, 0], [5, 5, 20, 15]]
    assert moved[1].shape == (0, 4)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"mask": np.zeros((70, 90)), "boxes": []}, r"'mask'.*90 x 70 pixels.*\(70, 90\)"),
        ({"mask": b"<html>", "boxes": []}, "'mask': not an image"),
        ({"mask": np.zeros((90, 70)), "boxes": [[1, 2, 3, 4, 5]]}, "'boxes'.*x1, y1, x2, y2"),
        ({"mask": [], "boxes": [[50, 60, 20, 20]]}, r"\[50, 60, 20, 20\] ends before it starts"),
        ({"masks": np.zeros((90, 70)), "boxes": []}, "no field 'mask'"),
    ],
)
def test_what_cannot_move_along_is_named(sample, message):
    with pytest.raises(ValueError, match=message):
        CenterCrop(8, **ALONG)({"data": noise(), **sample})


def test_a_transform_that_leaves_the_mask_behind_is_pointed_out():
    data = Scenes().map(DecodeImage()).map(CenterCrop(20, **ALONG)).map(dict)
    with pytest.warns(UserWarning, match="CenterCrop and RandomHorizontalFlip .* field 'mask'"):
        data.map(RandomHorizontalFlip(boxes="boxes"))


@pytest.mark.parametrize("shape", [(20, 30, 4), (3, 20, 30)])
def test_one_odd_image_is_not_taken_for_a_batch(shape):
    with pytest.raises(ValueError, match="must be encoded bytes or uint8"):
        Resize((8, 8))({"data": np.zeros(shape, np.uint8)})
    with pytest.raises(dl.DataError, match=r"shape \(784,\)"):
        first(dl.datasets.Arrays(data=np.zeros((4, 784), np.uint8)).map(Resize((8, 8))), 4)


@pytest.mark.parametrize("encoded", [False, True])
def test_a_clip_gets_one_crop_and_flip(encoded):
    files = [[encode(noise(seed=3 * clip + n)) for n in range(3)] for clip in range(6)]
    pixels = np.stack([DecodeImage()(clip) for clip in files])

    def run(images):
        samples = dl.datasets.from_generator(lambda: [{"data": each} for each in images])
        for transform in RandomResizedCrop(16), RandomHorizontalFlip(), ChannelsFirst():
            samples = samples.map(transform)
        return first(samples, 6)["data"]

    clips = run(files if encoded else pixels)
    assert clips.shape == (6, 3, 3, 16, 16)
    for frame in range(3):
        assert np.array_equal(clips[:, frame], run(pixels[:, frame]))


def test_clips_of_other_lengths_can_be_padded_and_frames_must_match():
    clips = Resize((8, 8))({"data": [[noise()] * 2, [noise()] * 3]})
    assert Pad()(clips)["data"].shape == (2, 3, 8, 8, 3)
    with pytest.raises(ValueError, match="frames of one shape"):
        Resize(8)([[noise(), noise(20, 20)]])


@pytest.mark.parametrize("channels", [(), (1,)])
def test_grey_images_stay_grey(channels):
    colour = np.stack([noise(seed=n) for n in range(5)])
    grey = colour[..., 0].reshape(5, 90, 70, *channels)
    cropped = dl.datasets.Arrays(data=grey).map(RandomResizedCrop(20))
    expected = first(dl.datasets.Arrays(data=colour).map(RandomResizedCrop(20)), 5)["data"][..., 0]
    assert np.array_equal(first(cropped, 5)["data"], expected.reshape(5, 20, 20, *channels))
    assert np.array_equal(first(cropped.map(ChannelsFirst()), 5)["data"], expected[:, None])


@pytest.mark.parametrize("size", [(21, 33), (201, 151)])
@pytest.mark.parametrize(("name", "within"), [("bicubic", 0.5), ("nearest", 0.001)])
def test_interpolations_are_pillows(size, name, within):
    smooth = Image.fromarray(noise(23, 18)).resize((71, 91))
    expected = np.asarray(smooth.resize(size[::-1], Image.Resampling[name.upper()]))
    ours = Resize(size, interpolation=name)(np.asarray(smooth))
    assert np.abs(ours.astype(int) - expected).mean() < within


@pytest.mark.parametrize(
    "options", [{"interpolation": "cubic"}, {"masks": 1}, {"boxes": "data"}, {"masks": ["m", "m"]}]
)
def test_bad_options(options):
    with pytest.raises(dl.ConfigError, match="must be"):
        Resize(8, **options)
