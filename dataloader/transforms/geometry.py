"""Resizing, cropping and flipping images, by torchvision's rules."""

import math
import numbers
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from dataloader.data.batch import Array
from dataloader.data.context import rng
from dataloader.errors import ConfigError, whole
from dataloader.transforms.decoding import MAX_PIXELS, ImageTransform
from dataloader.transforms.pictures import Picture, library

Size = int | Sequence[int]
ATTEMPTS = 10  # at a random box that fits, before the central one is taken


class _Sized(ImageTransform):
    _one_shape = True

    def __init__(
        self, size: Size, *, field: str = "data", orient: bool = True, max_pixels: int = MAX_PIXELS
    ) -> None:
        super().__init__(field, orient=orient, max_pixels=max_pixels)
        sides = size if isinstance(size, list | tuple) else (size, size)
        if len(sides) != 2:
            raise ConfigError(f"size must be a number or (height, width), got {size!r}")
        self.size = whole("size", sides[0], 1), whole("size", sides[1], 1)


class Resize(_Sized):
    """Antialiased bilinear, to (height, width), or with one number, to that shorter side."""

    def __init__(
        self, size: Size, *, field: str = "data", orient: bool = True, max_pixels: int = MAX_PIXELS
    ) -> None:
        super().__init__(size, field=field, orient=orient, max_pixels=max_pixels)
        self._one_shape = isinstance(size, list | tuple)

    def _change(self, picture: Picture) -> Array:
        height, width = self.size
        if not self._one_shape:
            short = min(picture.height, picture.width)
            height, width = height * picture.height // short, width * picture.width // short
            if height * width > self.max_pixels:
                raise ValueError(
                    f"{picture.height} x {picture.width} pixels would become {height} x {width}, "
                    f"over max_pixels={self.max_pixels}"
                )
        return _resized(picture.whole(), height, width)


class CenterCrop(_Sized):
    """The middle (height, width) pixels. A smaller image is framed in black."""

    def _change(self, picture: Picture) -> Array:
        def start(have: int, want: int) -> int:
            return round((have - want) / 2) if have >= want else -((want - have) // 2)

        height, width = self.size
        top, left = start(picture.height, height), start(picture.width, width)
        return _framed(picture, top, left, height, width)


class RandomCrop(_Sized):
    """(height, width) pixels from anywhere in the image, framed first by `padding` black ones."""

    _draws = True

    def __init__(
        self,
        size: Size,
        padding: int = 0,
        *,
        field: str = "data",
        orient: bool = True,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        super().__init__(size, field=field, orient=orient, max_pixels=max_pixels)
        self.padding = whole("padding", padding)

    def _change(self, picture: Picture) -> Array:
        height, width = self.size
        rows = picture.height + 2 * self.padding - height + 1
        columns = picture.width + 2 * self.padding - width + 1
        if min(rows, columns) < 1:
            raise ValueError(
                f"{picture.height} x {picture.width} pixels is too small for a crop of "
                f"{height} x {width}; put Resize first, or raise padding"
            )
        down, across = rng().random(2).tolist()
        top, left = int(down * rows) - self.padding, int(across * columns) - self.padding
        return _framed(picture, top, left, height, width)


class RandomResizedCrop(_Sized):
    """A random box, resized to (height, width).

    Args:
        scale: The range of its share of the image's area, drawn uniformly.
        ratio: The range of its width over its height, drawn log-uniformly.
    """

    _draws = True

    def __init__(
        self,
        size: Size,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        *,
        field: str = "data",
        orient: bool = True,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        super().__init__(size, field=field, orient=orient, max_pixels=max_pixels)
        self.scale, self.ratio = _range("scale", scale), _range("ratio", ratio)
        if not self.ratio[0]:
            raise ConfigError(f"ratio must be above 0, got {ratio!r}")

    def _change(self, picture: Picture) -> Array:
        return _resized(picture.crop(*self.box(picture.height, picture.width)), *self.size)

    def box(self, height: int, width: int) -> tuple[int, int, int, int]:
        """Draw (top, left, height, width) for an image of this size."""
        (least, most), (narrow, wide) = self.scale, self.ratio
        (down, across), *attempts = rng().random((1 + ATTEMPTS, 2)).tolist()
        for share, shape in attempts:
            area = height * width * (least + share * (most - least))
            ratio = narrow * (wide / narrow) ** shape
            h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < h <= height and 0 < w <= width:
                return int(down * (height - h + 1)), int(across * (width - w + 1)), h, w
        h = max(1, min(height, round(width / narrow)))
        w = max(1, min(width, round(height * wide)))
        return (height - h) // 2, (width - w) // 2, h, w


class RandomHorizontalFlip(ImageTransform):
    """Mirrors each image with probability `p`."""

    _draws = True

    def __init__(
        self,
        p: float = 0.5,
        *,
        field: str = "data",
        orient: bool = True,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        super().__init__(field, orient=orient, max_pixels=max_pixels)
        if not (isinstance(p, numbers.Real) and 0 <= float(p) <= 1):
            raise ConfigError(f"p must be a probability from 0 to 1, got {p!r}")
        self.p: float = float(p)

    def _change(self, picture: Picture) -> Array:
        pixels = picture.whole()
        if rng().random() >= self.p:
            return pixels
        flipped = np.empty(pixels.shape, np.uint8)
        for channel in range(3):  # in one step, numpy would copy three bytes at a time
            flipped[:, :, channel] = pixels[:, ::-1, channel]
        return flipped


class ChannelsFirst(ImageTransform):
    """Height x width x channel to channel x height x width."""

    def _change(self, picture: Picture) -> Array:
        return picture.whole().transpose(2, 0, 1)


def _range(name: str, value: Sequence[float]) -> tuple[float, float]:
    try:
        low, high = map(float, value)
    except (TypeError, ValueError):
        low = high = math.nan
    if not 0 <= low <= high < math.inf:
        raise ConfigError(f"{name} must be (low, high) with 0 <= low <= high, got {value!r}")
    return low, high


def _framed(picture: Picture, top: int, left: int, height: int, width: int) -> Array:
    """A box that is black wherever it is outside the picture."""
    y, x = max(top, 0), max(left, 0)
    h, w = min(top + height, picture.height) - y, min(left + width, picture.width) - x
    inside = picture.crop(y, x, max(h, 0), max(w, 0))
    if (h, w) == (height, width):
        return inside
    out = np.zeros((height, width, 3), np.uint8)
    if inside.size:
        out[y - top : y - top + h, x - left : x - left + w] = inside
    return out


@cache
def _resizer() -> tuple[Any, Any]:
    """Kept, because it reuses its buffers."""
    lib = library("cykooz_resizer")
    return lib.Resizer(), lib.ResizeOptions(lib.ResizeAlg.convolution(lib.FilterType.bilinear))


def _resized(pixels: Array, height: int, width: int) -> Array:
    if pixels.shape[:2] == (height, width):
        return pixels
    lib, (resizer, options) = library("cykooz_resizer"), _resizer()
    source = lib.ImageData(pixels.shape[1], pixels.shape[0], lib.PixelType.U8x3, pixels.tobytes())
    target = lib.ImageData(width, height, lib.PixelType.U8x3)
    resizer.resize(source, target, options)
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(height, width, 3)
