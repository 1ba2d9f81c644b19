"""Resizing, cropping and flipping images, by torchvision's rules."""

import math
import numbers
from collections.abc import Sequence
from typing import get_args

from dataloader.data.context import rng
from dataloader.data.stages import Transform
from dataloader.errors import ConfigError, warn, whole_number
from dataloader.transforms.decoding import ImageTransform, Names
from dataloader.transforms.moves import Box, Interpolation, Move
from dataloader.transforms.pictures import MAX_PIXELS

Size = int | Sequence[int]
ATTEMPTS = 10  # at a random box that fits, before the central one is taken
BOX_NUMBERS = 2 + 2 * ATTEMPTS  # for its place, and for the area and ratio of each attempt


class _Geometric(ImageTransform):
    def __init__(
        self, field: str, orient: bool, max_pixels: int, masks: Names, boxes: Names, method: str
    ) -> None:
        super().__init__(field, orient=orient, max_pixels=max_pixels)
        self._name_along(masks, boxes)
        method = getattr(method, "value", method)  # of torchvision's InterpolationMode
        known: tuple[Interpolation, ...] = get_args(Interpolation)
        if method not in known:
            raise ConfigError(f"interpolation must be one of {known}, got {method!r}")
        self._interpolation = known[known.index(method)]

    def _check_after(self, earlier: Transform) -> None:
        if isinstance(earlier, _Geometric) and earlier.field == self.field:
            for name in sorted({*earlier._masks, *earlier._boxes} ^ {*self._masks, *self._boxes}):
                warn(
                    f"{type(earlier).__name__} and {type(self).__name__} both move the image, but "
                    f"only one moves the field {name!r}. Give both the same masks= and boxes="
                )


class Resize(_Geometric):
    """To (height, width), or with one number, to that shorter side.

    Args:
        interpolation: "bilinear" or "bicubic", which are antialiased, or "nearest".
        masks: The fields of masks that move with the image. They are resized by nearest.
        boxes: Likewise for boxes of x1, y1, x2, y2. They are clipped, and never dropped.
    """

    def __init__(
        self,
        size: Size,
        *,
        field: str = "data",
        orient: bool = True,
        max_pixels: int = MAX_PIXELS,
        interpolation: Interpolation = "bilinear",
        masks: Names = None,
        boxes: Names = None,
    ) -> None:
        super().__init__(field, orient, max_pixels, masks, boxes, interpolation)
        self.size, self._one_shape = _size(size), isinstance(size, list | tuple)

    def _move(self, height: int, width: int, numbers: Sequence[float]) -> Move:
        size = self.size
        if not self._one_shape:
            short = min(height, width)
            size = size[0] * height // short, size[1] * width // short
            if size[0] * size[1] > self.max_pixels:
                raise ValueError(
                    f"{height} x {width} pixels would become {size[0]} x {size[1]}, "
                    f"over max_pixels={self.max_pixels}"
                )
        return Move((0, 0, height, width), size, False, self._interpolation)


class CenterCrop(_Geometric):
    """The middle (height, width) pixels. A smaller image is framed in black."""

    _one_shape = True

    def __init__(
        self,
        size: Size,
        *,
        field: str = "data",
        orient: bool = True,
        max_pixels: int = MAX_PIXELS,
        interpolation: Interpolation = "bilinear",
        masks: Names = None,
        boxes: Names = None,
    ) -> None:
        super().__init__(field, orient, max_pixels, masks, boxes, interpolation)
        self.size = _size(size)

    def _move(self, height: int, width: int, numbers: Sequence[float]) -> Move:
        def start(have: int, want: int) -> int:
            return round((have - want) / 2) if have >= want else -((want - have) // 2)

        return Move(
            (start(height, self.size[0]), start(width, self.size[1]), *self.size), self.size
        )


class RandomCrop(_Geometric):
    """(height, width) pixels from anywhere in the image, framed first by `padding` black ones."""

    _draws = _one_shape = True
    _numbers = 2

    def __init__(
        self,
        size: Size,
        padding: int = 0,
        *,
        field: str = "data",
        orient: bool = True,
        max_pixels: int = MAX_PIXELS,
        interpolation: Interpolation = "bilinear",
        masks: Names = None,
        boxes: Names = None,
    ) -> None:
        super().__init__(field, orient, max_pixels, masks, boxes, interpolation)
        self.size, self.padding = _size(size), whole_number("padding", padding)

    def _move(self, height: int, width: int, numbers: Sequence[float]) -> Move:
        rows = height + 2 * self.padding - self.size[0] + 1
        columns = width + 2 * self.padding - self.size[1] + 1
        if min(rows, columns) < 1:
            raise ValueError(
                f"{height} x {width} pixels is too small for a crop of "
                f"{self.size[0]} x {self.size[1]}; put Resize first, or raise padding"
            )
        down, across = numbers
        top, left = int(down * rows) - self.padding, int(across * columns) - self.padding
        return Move((top, left, *self.size), self.size)


class RandomResizedCrop(_Geometric):
    """A random box, resized to (height, width).

    Args:
        scale: The range of its share of the image's area, drawn uniformly.
        ratio: The range of its width over its height, drawn log-uniformly.
    """

    _draws = _one_shape = True

    def __init__(
        self,
        size: Size,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        *,
        field: str = "data",
        orient: bool = True,
        max_pixels: int = MAX_PIXELS,
        interpolation: Interpolation = "bilinear",
        masks: Names = None,
        boxes: Names = None,
    ) -> None:
        super().__init__(field, orient, max_pixels, masks, boxes, interpolation)
        self.size = _size(size)
        self.scale, self.ratio = _range("scale", scale), _range("ratio", ratio)
        if not self.ratio[0]:
            raise ConfigError(f"ratio must be above 0, got {ratio!r}")

    @property
    def _numbers(self) -> int:  # type: ignore[override]
        """A user's own `box` draws for itself."""
        return BOX_NUMBERS * (getattr(self.box, "__func__", None) is RandomResizedCrop.box)

    def _move(self, height: int, width: int, numbers: Sequence[float]) -> Move:
        box = self._box(height, width, numbers) if numbers else self.box(height, width)
        top, left, rows, columns = map(int, box)
        box = top, left, min(rows, height - top), min(columns, width - left)
        return Move(box, self.size, False, self._interpolation)

    def box(self, height: int, width: int) -> Box:
        """Draw (top, left, height, width) for an image of this size."""
        return self._box(height, width, rng().random(BOX_NUMBERS).tolist())

    def _box(self, height: int, width: int, numbers: Sequence[float]) -> Box:
        (least, most), (narrow, wide), (down, across) = self.scale, self.ratio, numbers[:2]
        for at in range(2, len(numbers), 2):
            area = height * width * (least + numbers[at] * (most - least))
            ratio = narrow * (wide / narrow) ** numbers[at + 1]
            h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < h <= height and 0 < w <= width:
                return int(down * (height - h + 1)), int(across * (width - w + 1)), h, w
        h = max(1, min(height, round(width / narrow)))
        w = max(1, min(width, round(height * wide)))
        return (height - h) // 2, (width - w) // 2, h, w


class RandomHorizontalFlip(_Geometric):
    """Mirrors each image with probability `p`."""

    _draws = True
    _numbers = 1

    def __init__(
        self,
        p: float = 0.5,
        *,
        field: str = "data",
        orient: bool = True,
        max_pixels: int = MAX_PIXELS,
        interpolation: Interpolation = "bilinear",
        masks: Names = None,
        boxes: Names = None,
    ) -> None:
        super().__init__(field, orient, max_pixels, masks, boxes, interpolation)
        if not (isinstance(p, numbers.Real) and 0 <= float(p) <= 1):
            raise ConfigError(f"p must be a probability from 0 to 1, got {p!r}")
        self.p: float = float(p)

    def _move(self, height: int, width: int, numbers: Sequence[float]) -> Move:
        return Move((0, 0, height, width), (height, width), numbers[0] < self.p)


class ChannelsFirst(ImageTransform):
    """Height x width x channel to channel x height x width."""

    _channels_first = True


def _size(size: Size) -> tuple[int, int]:
    sides = size if isinstance(size, list | tuple) else (size, size)
    if len(sides) != 2:
        raise ConfigError(f"size must be a number or (height, width), got {size!r}")
    return whole_number("size", sides[0], 1), whole_number("size", sides[1], 1)


def _range(name: str, value: Sequence[float]) -> tuple[float, float]:
    try:
        low, high = map(float, value)
    except (TypeError, ValueError):
        low = high = math.nan
    if not 0 <= low <= high < math.inf:
        raise ConfigError(f"{name} must be (low, high) with 0 <= low <= high, got {value!r}")
    return low, high
