"""From pictures and their moves to pixels: by the compiled kernel, or else by libraries.

Both give the same bytes. The libraries define them, one move after another. The kernel gets all
the moves as one, so it decodes and resizes only what is left at the end.
"""

from functools import cache
from typing import Any, NamedTuple, get_args

import numpy as np

from dataloader.data.batch import Array
from dataloader.data.context import notify
from dataloader.transforms.moves import Interpolation, Move, framed, nearest
from dataloader.transforms.pictures import Picture, library

try:
    from dataloader.transforms import _kernel
except ImportError:  # it is optional, so that installing works without a compiler
    INSTRUCTION_SET = None
else:
    INSTRUCTION_SET = _kernel.instruction_sets()[0]

SLOW_PATH = (
    "images take the slow path, because the image kernel is not built; for over twice the "
    "speed, install a C compiler and Python's headers, and then dataloader again"
)
_INTERPOLATIONS = get_args(Interpolation)  # in the kernel's order


class Target(NamedTuple):
    picture: Picture
    moves: list[Move]
    out: Array  # height x width x channel, however it is laid out


def render(targets: list[Target]) -> None:
    """Fill each `out`. JPEGs are decoded faster if there are several."""
    if INSTRUCTION_SET is None:
        notify("speed", SLOW_PATH)
        for target in targets:
            _by_libraries(*target)
        return
    jobs, rests = zip(*map(_job, targets), strict=True)
    for target, rest, done in zip(
        targets, rests, _kernel.render(jobs, INSTRUCTION_SET), strict=True
    ):
        picture, moves, out = target
        if not done and picture.pixels is None:  # the kernel may still resize it
            render([Target(picture.decoded(_rows_needed(moves)), moves, out)])
        elif not done:
            _by_libraries(*target)
        elif rest:
            render([rest])


class _Axis:
    """Where one axis of an image comes from, after some moves with at most one resize.

    The kernel takes `length` pixels of the image from `start` on, going by `step`, and resizes them
    to `size`. Of those it gives `count`, from `first` on, going by `direction`. In the result they
    lie after `before` black pixels, among `total`. For a row of 100 pixels:

        move             start  length  size  first  direction  count  before  total
        none                 0     100   100      0          1    100       0    100
        crop(20, 60)         0     100   100     20          1     60       0     60
        resize(30)          20      60    30      0          1     30       0     30
        crop(-2, 10)        20      60    30      0          1      8       2     10
        mirror()            20      60    30      7         -1      8       0     10
    """

    __slots__ = (
        "before",
        "count",
        "direction",
        "first",
        "length",
        "size",
        "start",
        "step",
        "total",
    )

    def __init__(self, length: int, mirrored: bool) -> None:
        self.start, self.step = (length - 1, -1) if mirrored else (0, 1)
        self.length = self.size = self.count = self.total = length
        self.first, self.direction, self.before = 0, 1, 0

    def crop(self, start: int, total: int) -> None:
        low, high = max(self.before, start), min(self.before + self.count, start + total)
        self.first += (low - self.before) * self.direction
        self.count, self.before, self.total = max(high - low, 0), low - start, total

    def resize(self, size: int) -> None:
        self.start, self.step = self.start + self.first * self.step, self.step * self.direction
        self.length, self.first, self.direction = self.count, 0, 1
        self.size = self.count = self.total = size

    def mirror(self) -> None:
        self.first, self.direction = self.first + (self.count - 1) * self.direction, -self.direction
        self.before = self.total - self.before - self.count

    def for_kernel(self) -> tuple[int, int, int, int, int, int]:
        return self.start, self.step, self.length, self.size, self.first, self.direction


def _job(target: Target) -> tuple[Any, Target | None]:
    """The kernel's job, and what is left to do after it if the moves do not fit in one."""
    picture, moves, out = target
    transposed, upside_down, mirrored = picture.turn
    down, across = _Axis(picture.height, upside_down), _Axis(picture.width, mirrored)
    resized: Interpolation | None = None
    rest = None
    for at, ((top, left, height, width), size, mirror, interpolation) in enumerate(moves):
        down.crop(top, height)
        across.crop(left, width)
        if size != (height, width):
            if resized or down.count < height or across.count < width:
                between = np.empty((height, width, out.shape[2]), np.uint8)
                resize = moves[at]._replace(box=(0, 0, height, width))
                rest, out = Target(Picture(between), [resize, *moves[at + 1 :]], out), between
                break
            down.resize(size[0])
            across.resize(size[1])
            resized = interpolation
        if mirror:
            across.mirror()
    if down.count < down.total or across.count < across.total:
        out[...] = 0
        out = out[down.before :, across.before :][: down.count, : across.count]
    source = picture.file if picture.pixels is None else picture.pixels
    method = _INTERPOLATIONS.index(resized or "nearest")
    return (source, transposed, down.for_kernel(), across.for_kernel(), method, out), rest


def _rows_needed(moves: list[Move]) -> int:
    top, _, height, _ = moves[0].box
    return top + height


def _by_libraries(picture: Picture, moves: list[Move], out: Array) -> None:
    pixels = picture.decoded(_rows_needed(moves)).pixels
    assert pixels is not None
    for move in moves:
        pixels = _resized(framed(pixels, move.box), move.size, move.interpolation)
        pixels = pixels[:, ::-1] if move.mirror else pixels
    if pixels.strides[1] > 0:
        out[...] = pixels
    else:  # in one step, numpy would copy three bytes at a time
        for channel in range(pixels.shape[2]):
            out[:, :, channel] = pixels[:, :, channel]


@cache
def _resizer(interpolation: Interpolation) -> tuple[Any, Any]:
    """Kept, because it reuses its buffers."""
    lib = library("cykooz_resizer")
    kind = lib.FilterType.catmull_rom if interpolation == "bicubic" else lib.FilterType.bilinear
    return lib.Resizer(), lib.ResizeOptions(lib.ResizeAlg.convolution(kind))


def _resized(pixels: Array, size: tuple[int, int], interpolation: Interpolation) -> Array:
    if interpolation == "nearest" or pixels.shape[:2] == size:
        return nearest(pixels, size)
    lib, (resizer, options) = library("cykooz_resizer"), _resizer(interpolation)
    height, width, channels = pixels.shape
    kind = lib.PixelType.U8x3 if channels == 3 else lib.PixelType.U8
    source = lib.ImageData(width, height, kind, pixels.tobytes())
    target = lib.ImageData(size[1], size[0], kind)
    resizer.resize(source, target, options)
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(*size, channels)
