"""The image kernel against Pillow's libjpeg-turbo and cykooz.resizer, in each instruction set."""

import io
import warnings
from concurrent.futures import ThreadPoolExecutor

import cykooz_resizer as resizer
import numpy as np
import pytest
from PIL import Image

from dataloader.data.context import Scope
from dataloader.data.stages import Stage, fused
from dataloader.transforms import (
    CenterCrop,
    ChannelsFirst,
    DecodeImage,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
    _kernel,
    rendering,
)
from dataloader.transforms.jpeg import read_header
from tests.kernel.samples import jpeg, picture
from tests.support.images import by_pillow

each_set = pytest.mark.parametrize("instructions", _kernel.instruction_sets())
FILTERS = {1: resizer.FilterType.bilinear, 2: resizer.FilterType.catmull_rom}


def any_box(rng, height, width):
    rows, columns = rng.integers(1, (height, width), endpoint=True).tolist()
    return *rng.integers(0, (height - rows, width - columns), endpoint=True).tolist(), rows, columns


def job(source, box, size=None, interpolation=1, channels=3):
    top, left, *sides = box
    size = size or sides
    down, across = (top, 1, sides[0], size[0], 0, 1), (left, 1, sides[1], size[1], 0, 1)
    return source, False, down, across, interpolation, np.zeros((*size, channels), np.uint8)


def check_crops(files, rng, instructions):
    jobs, expected = [], []
    for file in files:
        pixels = by_pillow(file)
        for box in (0, 0, *pixels.shape[:2]), *(any_box(rng, *pixels.shape[:2]) for _ in range(3)):
            jobs.append(job(file, box))
            expected.append(pixels[box[0] :, box[1] :][: box[2], : box[3]])
    assert all(_kernel.render(jobs, instructions))
    wrong = [n for n, each in enumerate(jobs) if not np.array_equal(each[-1], expected[n])]
    assert not wrong


@each_set
def test_pixels_are_libjpegs(instructions):
    rng = np.random.default_rng(0)
    check_crops([jpeg(rng, (40, 130, 400)[n % 3]) for n in range(240)], rng, instructions)


@each_set
def test_photos_are_all_taken(instructions, corpus):
    files = [path.read_bytes() for path in sorted((corpus / "photos").iterdir())[::5]]
    assert files
    check_crops(files, np.random.default_rng(0), instructions)


@each_set
@pytest.mark.parametrize("interpolation", FILTERS)
def test_resizing_is_cykoozs(instructions, interpolation):
    rng = np.random.default_rng(1)
    options = resizer.ResizeOptions(resizer.ResizeAlg.convolution(FILTERS[interpolation]))
    sizes = [(2, 30_000, 3, 1), (9000, 1, 2, 5), (1, 1, 40, 40), (64, 64, 64, 32)]
    for height, width, *size in sizes + rng.integers(1, (300, 300, 90, 90), (150, 4)).tolist():
        channels = int(rng.choice([1, 3]))
        pixels = picture(rng, height, width)[:, :, :channels].copy()
        kind = resizer.PixelType.U8x3 if channels == 3 else resizer.PixelType.U8
        expected = resizer.ImageData(*size[::-1], kind)
        source = resizer.ImageData(width, height, kind, pixels.tobytes())
        resizer.Resizer().resize(source, expected, options)
        one = job(pixels, (0, 0, height, width), size, interpolation, channels)
        assert _kernel.render([one], instructions) == [True]
        assert one[-1].tobytes() == expected.get_buffer(), (height, width, size)


def any_transforms(rng):
    def size():
        return tuple(rng.integers(1, 50, 2).tolist())

    def method():
        return str(rng.choice(["nearest", "bilinear", "bicubic"]))

    builders = [
        DecodeImage,
        RandomHorizontalFlip,
        lambda: Resize(size()[0] if rng.integers(2) else size(), interpolation=method()),
        lambda: CenterCrop(size()),
        lambda: RandomCrop(size(), padding=25),
        lambda: RandomResizedCrop(size(), interpolation=method()),
    ]
    chosen = [builders[n]() for n in rng.integers(len(builders), size=rng.integers(1, 5))]
    return [Stage("map", each) for each in chosen + [ChannelsFirst()] * rng.integers(2)]


def outcome(stages, images):
    columns = {"data": images}
    with Scope((b"test", 0)):
        for stage in stages:
            columns = stage(columns)
    return [(each.shape, each.tobytes()) for each in columns["data"]]


def turned(rng, longest):
    exif = Image.Exif()
    exif[0x0112] = int(rng.integers(1, 9))
    return jpeg(rng, longest, exif=exif)


@each_set
@pytest.mark.mostly_slow
def test_fused_transforms_give_what_the_libraries_give_one_by_one(instructions, monkeypatch):
    for seed in range(150):
        rng = np.random.default_rng(seed)
        files = [turned(rng, 90) for _ in range(4)] + [jpeg(rng, 90, progressive=True)]
        stages, decoded = any_transforms(rng), list(map(by_pillow, files))
        monkeypatch.setattr(rendering, "INSTRUCTION_SET", None)
        expected = outcome(stages, decoded)
        assert len(fused(stages)) == 1
        assert outcome(fused(stages), files) == expected, seed
        monkeypatch.setattr(rendering, "INSTRUCTION_SET", instructions)
        assert outcome(fused(stages), files) == outcome(fused(stages), decoded) == expected, seed


def test_turned_photos_and_trailers_need_no_library(monkeypatch):
    rng = np.random.default_rng(0)
    files = [turned(rng, 90) + b"a video"[: n % 2 * 7] for n in range(40)]
    monkeypatch.setattr("dataloader.transforms.pictures.Picture.decoded", None)
    assert outcome([Stage("map", DecodeImage())], files) == [
        (each.shape, each.tobytes()) for each in map(by_pillow, files)
    ]


def damaged(rng):
    file = bytearray(turned(rng, 60) if rng.integers(2) else jpeg(rng, 60))
    for at in rng.integers(len(file), size=rng.integers(1, 3)).tolist():
        file[at : at + rng.choice([0, 1, 1, 1, 9])] = rng.bytes(rng.choice([0, 1, 1, 1]))
    return bytes(file)


def test_damage_has_the_same_outcome_with_and_without_the_kernel(monkeypatch):
    def attempt(stage, file, instructions):
        monkeypatch.setattr(rendering, "INSTRUCTION_SET", instructions)
        try:
            return outcome([stage], [file])
        except Exception as error:
            return str(error)

    refused = 0
    for seed in range(2000):
        file = damaged(np.random.default_rng(seed))
        transform = DecodeImage(max_pixels=10**5), RandomResizedCrop(16, max_pixels=10**5)
        stage = Stage("map", transform[seed % 2])
        expected = attempt(stage, file, None)
        assert attempt(stage, file, _kernel.instruction_sets()[0]) == expected, seed
        refused += isinstance(expected, str)
    assert 200 < refused < 1800


def test_metadata_that_pillow_refuses_matters_neither_way(monkeypatch):
    file = jpeg(np.random.default_rng(0), 60)
    odd = file[:2] + b"\xff\xe2\0\x0eICC_PROFILE\0" + file[2:-2] + b"\1" * 30 + file[-2:]
    assert np.array_equal(DecodeImage()(odd), by_pillow(file))
    monkeypatch.setattr(rendering, "INSTRUCTION_SET", None)
    assert np.array_equal(DecodeImage()(odd), by_pillow(file))


def test_orientation_is_read_as_pillow_reads_it():
    tags, known = Image.Exif(), 0
    tags.update({0x100: 7, 0x10F: "a maker", 0x112: 6, 0x11A: 72.0})
    for seed in range(1500):
        rng = np.random.default_rng(seed)
        tags.endian = str(rng.choice(["<", ">"]))
        exif = bytearray(tags.tobytes())
        exif[rng.integers(len(exif))] = rng.choice([0, 1, 3, 18, 255])
        xmp = b'<x tiff:Orientation="3"/>' * rng.integers(2)
        Image.new("L", (1, 1)).save(file := io.BytesIO(), "JPEG", exif=bytes(exif), xmp=xmp)
        if (ours := read_header(file.getvalue()).orientation()) is not None:
            with warnings.catch_warnings(action="ignore"):
                assert ours == Image.open(file).getexif().get(0x112, 1), seed
            known += 1
    assert known > 750


def test_odd_jobs_are_declined_and_the_rest_done():
    rng, best = np.random.default_rng(3), _kernel.instruction_sets()[0]
    file, pixels, box = jpeg(rng, 60), picture(rng, 9, 9), (0, 0, 1, 1)
    Image.fromarray(pixels).convert("CMYK").save(cmyk := io.BytesIO(), "JPEG")
    odd = [
        *(job(each, box) for each in (b"", file[:-9], cmyk.getvalue())),
        job(jpeg(rng, 60, progressive=True), box),
        job(file, (0, 0, 61, 1)),
        job(pixels, (-1, 0, 1, 1)),
        job(pixels[:, ::2], box),
        job(pixels, box, channels=1),
    ]
    assert _kernel.render([*odd, job(file, box)], best) == [False] * len(odd) + [True]
    with pytest.raises(ValueError, match="lacks"):
        _kernel.render([], "abacus")
    with pytest.raises(TypeError):
        _kernel.render([job("text", box)], best)


def test_threads_may_call_at_once():
    def check(seed):
        rng = np.random.default_rng(seed)
        check_crops([jpeg(rng, 300) for _ in range(8)], rng, _kernel.instruction_sets()[0])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, range(8)))
