"""Other libraries' transforms. Tests of torchvision, timm and albumentations skip without them."""

import importlib
import textwrap
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import dataloader as dl
from dataloader.transforms import Apply, CenterCrop, ChannelsFirst
from tests.support import digests
from tests.support.images import by_pillow
from tests.transforms.test_images import PHOTOS, first, noise

IMAGES = np.stack([noise(12, 10, seed) for seed in range(8)])
DATA = dl.datasets.Arrays(data=IMAGES, label=np.arange(8))


def invert_in_place(array):
    array ^= 255
    return array


@pytest.mark.parametrize(
    ("f", "as_", "expected"),
    [
        (ImageOps.mirror, "pil", IMAGES[:, :, ::-1]),
        (partial(torch.flip, dims=[0]), "tensor", IMAGES[..., ::-1]),
        (torch.Tensor.float, "tensor", IMAGES.transpose(0, 3, 1, 2)),
        (invert_in_place, "array", 255 - IMAGES),
    ],
)
def test_each_form(f, as_, expected):
    with dl.Loader(DATA.cache().map(Apply(f, as_=as_)), 8, workers=0) as loader:
        for _ in range(2):
            (batch,) = loader
            assert np.array_equal(batch["data"], expected)


def test_encoded_grey_and_channels_first_inputs():
    flipped = Apply(ImageOps.flip, "jpg")({"jpg": PHOTOS})["jpg"]
    assert all(np.array_equal(a, by_pillow(b)[::-1]) for a, b in zip(flipped, PHOTOS, strict=True))
    grey, mirror = IMAGES[..., 0], Apply(partial(torch.flip, dims=[2]), as_="tensor")
    assert np.array_equal(mirror({"data": grey})["data"], grey[:, :, ::-1])
    assert np.array_equal(mirror({"data": IMAGES[None]})["data"], IMAGES[None, :, ::-1])
    planar = first(DATA.map(ChannelsFirst()).map(mirror), 8)["data"]
    assert np.array_equal(planar, IMAGES.transpose(0, 3, 1, 2)[..., ::-1])


def test_normalised_images_have_their_channels_first_too():
    mirrored = Apply(partial(torch.flip, dims=[2]), as_="tensor")({"data": IMAGES / 255})
    assert np.array_equal(mirrored["data"], IMAGES[:, :, ::-1] / 255)


def test_draws_are_seeded_and_a_bad_sample_is_found():
    data = DATA.map(Apply(lambda x: x + torch.randint(9, (), dtype=x.dtype), as_="tensor"))
    one, other = (digests(dl.Loader(data.map(CenterCrop(4)), 4, workers=0), 2) for _ in range(2))
    assert one == other
    assert one[:2] != one[2:]
    with pytest.raises(dl.DataError, match=r"Apply\(flip\) failed on sample 1: .*not an image"):
        first(dl.datasets.Arrays(data=[PHOTOS[0], b"?"]).map(Apply(ImageOps.flip)), 2)


def test_mistakes():
    for build in lambda: Apply(Image.Image), lambda: Apply(abs, as_="numpy"), lambda: Apply(abs, 1):
        with pytest.raises(dl.ConfigError):
            build()
    with pytest.raises(dl.DataError, match="Put ChannelsFirst and Normalize after Apply"):
        first(DATA.map(ChannelsFirst()).map(Apply(ImageOps.flip)), 2)
    with pytest.raises(dl.DataError, match="returned None"):
        first(DATA.map(Apply(lambda image: None)), 2)


@pytest.fixture
def imported(tmp_path, monkeypatch, request):
    def load(source):
        name = f"recipe_{abs(hash(request.node.name))}"
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module(name)

    return load


def check_draws(data):
    """No two batches draw alike, and the workers do not matter."""
    with dl.Loader(data, 1, workers=2) as loader:
        drawn = [batch["data"].tobytes() for batch in loader]
    assert len(set(drawn)) == len(drawn) == 12
    assert [batch["data"].tobytes() for batch in dl.Loader(data, 1, workers=0)] == drawn


SAME = dl.datasets.Arrays(data=np.stack([noise()] * 12))
HOLDER = """
    import random
    import numpy as np
    import dataloader as dl

    class Noise:
        def __init__(self):
            self.numpy, self.python = np.random.default_rng(0), random.Random(0)

        def __call__(self):
            return np.array([self.numpy.random(), self.python.random()])

    class Proxy:
        __class__ = property(lambda self: 1 / 0)

    RECIPES = {"train": [Noise(), Proxy(), np.random.RandomState(np.random.PCG64(0))]}
    FIXED = np.random.default_rng(0)

    class Split(dl.RandomDataset):
        def open(self):
            self.order = FIXED.permutation(9)

        def size(self):
            return 9

        def next(self, indices):
            return self.order[indices]

    def draw(sample=None):
        return RECIPES["train"][0]()

    class Drawing(dl.RandomDataset):
        annotations = [[{"box": [0, 0, 1, 1]} for _ in range(30)] for _ in range(300)]

        def size(self):
            return 12

        def next(self, indices):
            return [draw() for _ in indices]

    def shard(number):
        yield from (draw() for _ in range(3))
"""


@pytest.mark.parametrize("where", ["transform", "lambda", "dataset", "stream"])
def test_generators_in_an_imported_module_are_seeded_and_put_back(imported, where):
    module = imported(HOLDER)
    check_draws(
        {
            "transform": SAME.map(module.draw),
            "lambda": SAME.map(lambda sample: module.RECIPES["train"][0]()),
            "dataset": module.Drawing(),
            "stream": dl.datasets.from_generator(module.shard, shards=4),
        }[where]
    )
    assert module.draw().tolist() == module.Noise()().tolist()


def test_what_open_draws_from_a_modules_generator_is_left_alone(imported):
    (batch,) = dl.Loader(imported(HOLDER).Split(), 9, seed=3, workers=0)
    assert np.array_equal(batch["data"], np.random.default_rng(0).permutation(9))


@pytest.mark.slow
def test_albumentations(imported):
    pytest.importorskip("albumentations")
    module = imported("""
        import albumentations as A

        TRAIN = A.Compose([A.OneOf([A.Rotate(p=1), A.GaussNoise(p=1)], p=1)], seed=1)

        def augment(sample):
            return TRAIN(image=sample["data"])["image"]
    """)
    check_draws(SAME.map(module.augment))
    check_draws(SAME.map(Apply(module.TRAIN, as_="array")))


@pytest.fixture
def v2():
    return pytest.importorskip("torchvision.transforms.v2")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_v2_transform_that_does_nothing_is_pointed_out(v2, wrapped, workers):
    flip = v2.Compose([v2.RandomVerticalFlip(1)])
    data = DATA.map(CenterCrop(8)).map((lambda sample: flip(sample["data"])) if wrapped else flip)
    warns = pytest.warns(UserWarning, match="RandomVerticalFlip did nothing")
    with dl.Loader(data, 8, workers=workers) as loader, warns:
        list(loader)


@pytest.mark.parametrize("as_", ["pil", "tensor"])
def test_v2_through_apply(v2, as_):
    (batch,) = dl.Loader(DATA.map(Apply(v2.RandomVerticalFlip(1), as_=as_)), 8, workers=0)
    assert np.array_equal(batch["data"], IMAGES[:, ::-1])


def detection(sample):
    from torchvision import tv_tensors

    boxes = tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYXY", canvas_size=(12, 10))
    return {"data": tv_tensors.Image(sample["data"].transpose(2, 0, 1)), "boxes": boxes}


@pytest.mark.parametrize("collated", [False, True])
def test_tv_tensors_keep_their_types_between_stages_and_say_when_they_lose_them(v2, collated):
    data = DATA.map(detection).map(v2.RandomHorizontalFlip(1))
    if collated:
        data = data.collate(lambda samples: {"boxes": [each["boxes"] for each in samples]})
    with pytest.warns(UserWarning, match="BoundingBoxes has lost its type"):
        (batch,) = dl.Loader(data, 8, workers=0)
    assert batch["boxes"][0].tolist() == [[7, 2, 9, 4]]


def test_the_drop_in_keeps_tv_tensors(v2):
    from dataloader.torch import DataLoader

    samples = [detection({"data": image}) for image in IMAGES]
    for batch in DataLoader(samples, 4, num_workers=1, collate_fn=list):
        assert v2.RandomHorizontalFlip(1)(batch[0])["boxes"].tolist() == [[7, 2, 9, 4]]
