"""ImageFolder and the image transforms, against Pillow."""

import io
import os
import pickle
import struct
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import simplejpeg
from PIL import Image

import dataloader as dl
from dataloader.data.context import Scope
from dataloader.datasets import ImageFolder
from dataloader.transforms import (
    CenterCrop,
    ChannelsFirst,
    DecodeImage,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)
from tests.support import digests
from tests.support.images import by_pillow


def noise(height=90, width=70, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def encode(pixels, form="JPEG", mode=None, **options):
    image = Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode(noise(), exif=exif)


def seeded(function, value, seed=0):
    with Scope((b"test", seed)):
        return function(value)


def write(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def first(dataset, size, workers=0):
    with dl.Loader(dataset, size, workers=workers) as loader:
        return loader.peek()


JPEG = encode(noise())
PHOTOS = [encode(noise(40 + n, 60 - n, n)) for n in range(6)]
KINDS = {
    "420": JPEG,
    "422": encode(noise(), subsampling=1),
    "444": encode(noise(), subsampling=0),
    "progressive": encode(noise(), progressive=True),
    "restarts": encode(noise(), restart_marker_blocks=2),
    "trailer": JPEG + b"more",
    "damaged": JPEG[:2000] + JPEG[2100:],
    "grey": encode(noise(), mode="L"),
    "cmyk": encode(noise(), mode="CMYK"),
    "palette": encode(noise(), "PNG", "P"),
    "alpha": encode(noise(), "WEBP", "RGBA"),
    "16-bit": encode(noise()[..., 0].astype(np.uint16) * 257, "PNG"),
} | {f"orientation {n}": turned(n) for n in range(1, 9)}
BROKEN = {
    "empty": b"",
    "html": b"<html>Not found</html>",
    "cut off near the end": JPEG[:-40],
    "cut off in the header": JPEG[:100],
    "cut off png": encode(noise(), "PNG")[:-400],
}


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path, {f"{n % 2}/{n}.jpg": data for n, data in enumerate(PHOTOS)})


def test_folder_order_and_links(tmp_path):
    odd = os.fsdecode(b"b/\xff.png")
    names = ["B/x.PNG", "a/10.jpg", "a/2.JPEG", "a/1/z.webp", "a/1-1/y.bmp", odd]
    ignored = ["a/.hidden.jpg", "a/.git/x.jpg", ".cache/x.jpg", "a/notes.txt", "loose.jpg"]
    root = write(tmp_path / "root", {name: os.fsencode(name) for name in names + ignored})
    (root / "aa").mkdir()
    (root / "c").symlink_to(write(tmp_path / "elsewhere", {"k.jpg": b"c/k.jpg"}))
    (root / "a/1/up").symlink_to(root / "a")
    (root / "b/top").symlink_to(root)
    data = ImageFolder(root)
    assert data.classes == ["B", "a", "aa", "b", "c"]
    batch = first(data, 10, workers=1)
    assert batch["data"] == [os.fsencode(name) for name in [*names, "c/k.jpg"]]
    assert {type(item) for item in batch["data"]} == {bytes}
    assert batch["label"].tolist() == data.labels.tolist() == [0, 1, 1, 1, 1, 3, 4]
    assert data.path(5) == str(root / odd)


def test_flat_empty_and_missing_folders(tmp_path):
    with pytest.raises(dl.ConfigError, match=r"cannot list .*nowhere"):
        ImageFolder(tmp_path / "nowhere")
    with pytest.raises(dl.ConfigError, match="has no images"):
        ImageFolder(tmp_path)
    assert ImageFolder(write(tmp_path, {"a.jpg": JPEG})).classes == [tmp_path.name]


def test_paths_lie_in_buffers_that_workers_share(tmp_path):
    data = ImageFolder(write(tmp_path, {f"a/{n:04}.jpg": b"" for n in range(1000)}))
    buffers = []
    assert len(pickle.dumps(data, 5, buffer_callback=buffers.append)) < 1000
    assert sum(buffer.raw().nbytes for buffer in buffers) < 1000 * (len("a/0000.jpg") + 9)


@pytest.mark.parametrize("kind", KINDS)
def test_bytes_give_what_pillows_pixels_give(kind):
    check_against_pillow(KINDS[kind], crops=25)


def check_against_pillow(data, crops):
    pixels = by_pillow(data)
    assert np.array_equal(DecodeImage()(data), pixels)
    for transform in RandomResizedCrop(16), RandomCrop(9, padding=4), CenterCrop(20):
        from_bytes = seeded(transform, [data] * crops)
        assert np.array_equal(from_bytes, seeded(transform, [pixels] * crops))


def test_odd_images(corpus):
    paths = sorted((corpus / "odd-images").iterdir())
    assert paths
    for path in paths:
        check_against_pillow(path.read_bytes(), crops=2)


def test_without_the_kernel_a_crop_stops_decoding_below_its_box(monkeypatch):
    heights, decode = [], simplejpeg.decode_jpeg

    def watched(data, **options):
        heights.append(len(pixels := decode(data, **options)))
        return pixels

    monkeypatch.setattr(simplejpeg, "decode_jpeg", watched)
    monkeypatch.setattr("dataloader.transforms.rendering.INSTRUCTION_SET", None)
    CenterCrop(10)(JPEG)
    assert len(heights) == 1
    assert 50 <= heights[0] < 60


def test_orientation_can_be_ignored():
    assert np.array_equal(DecodeImage(orient=False)(turned(6)), by_pillow(JPEG))


@pytest.mark.parametrize("size", [(20, 33), (200, 150), (90, 10), (1, 1)])
def test_resize_is_pillows_bilinear(size):
    expected = np.asarray(Image.fromarray(noise()).resize(size[::-1], Image.Resampling.BILINEAR))
    assert np.abs(Resize(size)(noise()).astype(int) - expected).mean() < 1


def test_resize_by_the_shorter_side():
    resized = Resize(30)([noise(90, 70), noise(70, 90)])
    assert [image.shape for image in resized] == [(38, 30, 3), (30, 38, 3)]
    with pytest.raises(ValueError, match="would become 256 x 512000"):
        Resize(256)(noise(1, 2000))


def test_center_crop_frames_a_small_image():
    assert np.array_equal(CenterCrop((4, 6))(noise()), noise()[43:47, 32:38])
    framed = np.pad(noise(3, 8)[:, 1:7], [(1, 2), (0, 0), (0, 0)])
    assert np.array_equal(CenterCrop(6)(noise(3, 8)), framed)


def test_random_crop_reaches_every_place():
    padded = np.pad(image := noise(3, 4), [(1, 1), (1, 1), (0, 0)])
    places = {padded[y : y + 3, x : x + 3].tobytes() for y in range(3) for x in range(4)}
    assert {crop.tobytes() for crop in seeded(RandomCrop(3, 1), [image] * 200)} == places
    with pytest.raises(ValueError, match="3 x 4 pixels is too small"):
        RandomCrop(4)(image)


@pytest.mark.parametrize(
    ("size", "means", "deviations"),
    [  # of (top, left, height, width), sampled from torchvision 0.29; the last is its central box
        ((375, 500), [52.7, 109.4, 270.2, 281.4], [51.1, 80.3, 70.2, 85.8]),
        ((500, 200), [169.4, 23.7, 160.1, 152.4], [100.9, 23.1, 42.7, 32.0]),
        ((30, 900), [0.0, 430.0, 30.0, 40.0], [0.0, 0.0, 0.0, 0.0]),
    ],
)
def test_boxes_have_torchvisions_moments(size, means, deviations):
    crop = RandomResizedCrop(224)
    boxes = np.array(seeded(lambda count: [crop.box(*size) for _ in range(count)], 10_000))
    assert (np.abs(boxes.mean(0) - means) <= 0.04 * np.array(deviations)).all()
    assert boxes.std(0) == pytest.approx(deviations, rel=0.04)
    assert (boxes[:, :2] + boxes[:, 2:] <= size).all()


def test_flips_and_channels_first():
    images = np.stack([noise(4, 5, seed) for seed in range(400)])
    images.flags.writeable = False
    out = seeded(RandomHorizontalFlip(0.25), images)
    flipped = (out == images[:, :, ::-1]).all((1, 2, 3))
    assert 70 < flipped.sum() < 130
    assert np.array_equal(out[~flipped], images[~flipped])
    assert np.array_equal(ChannelsFirst()(images), images.transpose(0, 3, 1, 2))


def test_results_are_written_into_the_batch():
    given = []

    def allocate(shape, dtype):
        given.append(np.empty(shape, dtype))
        return given[-1]

    with Scope((b"test", 0), allocate):
        assert RandomResizedCrop(8)({"data": PHOTOS})["data"] is given[0]


@pytest.mark.parametrize("kind", BROKEN)
@pytest.mark.parametrize("transform", [DecodeImage(), CenterCrop(8)], ids=["decode", "crop"])
def test_a_broken_file_is_named(folder, kind, transform):
    data = ImageFolder(write(folder, {"0/2.jpg": BROKEN[kind]}))
    with pytest.raises(dl.DataError, match=r"failed on sample 1: .*0/2\.jpg"):
        first(data.map(lambda sample: sample).map(transform), 6)


def test_broken_files_are_listed_and_skipped_and_resume_exactly(folder, caplog):
    write(folder, {"0/2.jpg": b"", "1/3.jpg": b""})
    data = ImageFolder(folder).map(RandomResizedCrop(8)).skip_errors(0.5)
    with dl.Loader(data, 3, workers=1) as loader:
        batches = iter(loader)
        assert next(batches).index.tolist() == [0, 2, 0]
        state, last = loader.state_dict(), next(batches)
    assert "0/2.jpg" in caplog.text
    assert "1/3.jpg" in caplog.text
    with dl.Loader(data, 3, workers=0) as loader:
        loader.load_state_dict(state)
        assert np.array_equal(loader.peek()["data"], last["data"])


@pytest.mark.parametrize("kind", ["420", "cmyk", "palette"])
def test_the_pixel_limit(kind):
    assert DecodeImage(max_pixels=6300)(KINDS[kind]).shape == (90, 70, 3)
    with pytest.raises(ValueError, match="90 x 70 pixels is over max_pixels=6299"):
        DecodeImage(max_pixels=6299)(KINDS[kind])


def test_a_huge_image_is_refused_by_its_header():
    huge = JPEG.replace(struct.pack(">HH", 90, 70), struct.pack(">HH", 60_000, 60_000), 1)
    with pytest.raises(ValueError, match="60000 x 60000 pixels"):
        CenterCrop(8)(huge)


def test_the_same_bytes_with_workers_and_a_cache(folder):
    def run(data, workers):
        for name, params in ("random_resized_crop", {"size": 16}), ("random_horizontal_flip", {}):
            data = data.map(dl.create(name, **params))
        with dl.Loader(data.map(ChannelsFirst()), 4, shuffle=True, workers=workers) as loader:
            return digests(loader, epochs=3)

    data = dl.create("image_folder", root=folder)
    assert run(data, 0) == run(data.map(DecodeImage()).cache(), 2)


def tar(path, images):
    with tarfile.open(path, "w") as archive:
        for number, data in enumerate(images):
            member = tarfile.TarInfo(f"n{number}.jpg")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return dl.datasets.WebDataset(path)


def test_bytes_from_other_datasets(tmp_path):
    pq.write_table(pa.table({"image": PHOTOS}), tmp_path / "a.parquet")
    heads = (struct.pack("<II", 0xCED7230A, 24 + len(data)) + bytes(24) for data in PHOTOS)
    records = (h + data + bytes(-len(data) % 4) for h, data in zip(heads, PHOTOS, strict=True))
    (tmp_path / "a.rec").write_bytes(b"".join(records))
    sources = {
        "jpg": tar(tmp_path / "a.tar", PHOTOS),
        "image": dl.datasets.Hive(tmp_path / "a.parquet"),
        "data": dl.datasets.RecordIO(tmp_path / "a.rec"),
    }
    expected = CenterCrop(24)(Resize(32)(list(map(by_pillow, PHOTOS))))
    for field, data in sources.items():
        batch = first(data.map(Resize(32, field=field)).map(CenterCrop(24, field=field)), 6)
        assert np.array_equal(batch[field], expected)


def test_a_broken_member_is_named(tmp_path):
    data = tar(tmp_path / "a.tar", [JPEG, b"<html>", JPEG])
    with pytest.raises(dl.DataError, match="'n1': not an image"):
        first(data.map(DecodeImage("jpg")), 3)


@pytest.mark.parametrize("value", [noise() / 255, noise().T, noise()[..., :2], [None], "a.jpg"])
def test_what_is_no_image_is_refused(value):
    with pytest.raises(ValueError, match="must be encoded bytes or uint8"):
        CenterCrop(4)(value)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Resize(0),
        lambda: CenterCrop((1, 2, 3)),
        lambda: RandomCrop(4, padding=-1),
        lambda: RandomResizedCrop(4, scale=(1, 0.5)),
        lambda: RandomResizedCrop(4, ratio=(0, 1)),
        lambda: RandomHorizontalFlip(2),
        lambda: DecodeImage(224),
    ],
)
def test_bad_arguments(build):
    with pytest.raises(dl.ConfigError, match="must be"):
        build()
