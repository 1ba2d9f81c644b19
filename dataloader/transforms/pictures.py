"""One image, encoded or not. A JPEG's size is known before its pixels are asked for.

Pillow defines what a file decodes to. Colour and grey JPEGs take faster ways to the same pixels,
which can also stop below a crop.
"""

import copy
import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from dataloader.data.batch import Array
from dataloader.data.context import listener, notify
from dataloader.data.fields import is_pillow
from dataloader.errors import Error, require
from dataloader.sources.images import FileBytes
from dataloader.transforms.jpeg import ORIENTATION, Header, read_header

ENCODED = (bytes, bytearray, memoryview)
MAX_PIXELS = 100_000_000  # 300 MB once decoded
# Pillow knows more, but some of those start other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "PPM", "TIFF", "GIF")
_OVERSHOOT = 2  # a float image whose values stay below this is one from 0 to 1
_DARK = 16  # of 255; 12-bit values in a 16-bit file stay below it
_CONTEXT_ROWS = 4  # a row's colours are interpolated from the rows around it


class Turn(NamedTuple):
    """What sets stored pixels upright, in this order."""

    transposed: bool = False
    upside_down: bool = False
    mirrored: bool = False


UPRIGHT = Turn()
_TURNS = {  # by EXIF orientation
    2: Turn(False, False, True),
    3: Turn(False, True, True),
    4: Turn(False, True, False),
    5: Turn(True, False, False),
    6: Turn(True, False, True),
    7: Turn(True, True, True),
    8: Turn(True, True, False),
}


@cache
def library(module: str) -> Any:
    return require(module, "images")


def name_file(error: ValueError, image: Any) -> None:
    if isinstance(image, FileBytes):
        error.args = (f"{image.path!r}: {error}",)


class Picture:
    """Raises `ValueError` for anything but an image within `max_pixels`.

    Attributes:
        pixels: Upright, height x width x channel, and not to be edited. None for a JPEG that is
            not decoded yet: that has `file` and `turn` instead.
        has_channels: False for a grey image of height x width.
    """

    pixels: Array | None = None
    file, turn, has_channels, channels = b"", UPRIGHT, True, 3

    def __init__(self, value: Any, orient: bool = True, max_pixels: int = MAX_PIXELS) -> None:
        if isinstance(value, ENCODED):
            self.file = value if isinstance(value, bytes) else bytes(value)
            self._max_pixels = max_pixels
            if jpeg := read_header(self.file):
                self._take_header(jpeg, orient)
                return
            value = _rgb(self.file, orient, max_pixels)
        elif is_pillow(value) and value.mode != "L":
            value = _as_rgb(value)
        array = _as_pixels(value)
        self.has_channels = array.ndim == 3
        self.pixels = array if self.has_channels else array[:, :, None]
        self.height, self.width, self.channels = self.pixels.shape

    def _take_header(self, jpeg: Header, orient: bool) -> None:
        _check_size(jpeg.height, jpeg.width, self._max_pixels)
        orientation = jpeg.orientation() if orient and jpeg.metadata else 1
        # Without the kernel, Pillow decodes a file that goes on after its end. So it must take it.
        if orientation is None or not jpeg.ends:
            with _opened(self.file, self._max_pixels) as image:
                if orientation is None:
                    orientation = image.getexif().get(ORIENTATION, 1)
        self.turn = _TURNS.get(orientation, UPRIGHT)
        self._jpeg, self.height, self.width = jpeg, jpeg.height, jpeg.width
        if self.turn.transposed:
            self.height, self.width = self.width, self.height

    def decoded(self, rows: int) -> "Picture":
        """With at least so many rows in `pixels`. It is a copy, so that they are not kept."""
        if self.pixels is not None:
            return self
        try:
            pixels = self._stored_rows(rows if self.turn == UPRIGHT else self._jpeg.height)
        except ValueError as error:
            name_file(error, self.file)
            raise
        transposed, upside_down, mirrored = self.turn
        pixels = pixels.transpose(1, 0, 2) if transposed else pixels
        result = copy.copy(self)
        result.pixels = pixels[:: -1 if upside_down else 1, :: -1 if mirrored else 1]
        result.turn = UPRIGHT
        return result

    def _stored_rows(self, count: int) -> Array:
        jpeg, data, count = self._jpeg, self.file, max(count, 0) + _CONTEXT_ROWS
        if jpeg.ends:
            if shorten := jpeg.one_scan and count < jpeg.height:
                # Told that the image ends here, the decoder passes over the rest, with a warning.
                at, view = jpeg.height_at, memoryview(data)
                data = b"".join([view[:at], count.to_bytes(2), view[at + 2 :]])
            decode = library("simplejpeg").decode_jpeg
            with suppress(ValueError):
                return np.asarray(decode(data, strict=not shorten))
            if not _opens(self.file, self._max_pixels):  # the kernel minds no odd metadata either
                with suppress(ValueError):
                    return np.asarray(decode(data, strict=False))
        # Pillow bears some damage, and refuses the rest.
        return _rgb(self.file, False, self._max_pixels)


def read_mask(value: Any, orient: bool, max_pixels: int) -> Array:
    """A file's values as they are stored, so a palette's indices and not its colours."""
    if not isinstance(value, ENCODED):
        return from_pillow(value) if is_pillow(value) else np.asarray(value)
    try:
        with _opened(bytes(value), max_pixels, orient) as image:
            return from_pillow(image)
    except ValueError as error:
        name_file(error, value)
        raise


def is_encoded_clip(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], ENCODED)


def from_pillow(image: Any) -> Array:
    # Its booleans hold 255, which other libraries take for another value than True.
    return np.asarray(image.convert("L")) > 0 if image.mode == "1" else np.asarray(image)


def _opens(file: bytes, max_pixels: int) -> bool:
    with suppress(ValueError), _opened(file, max_pixels):
        return True
    return False


def _rgb(file: bytes, orient: bool, max_pixels: int) -> Array:
    with _opened(file, max_pixels, orient) as image:
        if image.mode[0] not in "IF":
            return _as_rgb(image)
        image = image.copy()
    return _as_rgb(image)  # out here, where its warning is not silenced with Pillow's


def _as_rgb(image: Any) -> Array:
    if image.mode[0] in "IF":  # integers and floats, which `convert` would clip at 255
        return np.dstack([_as_bytes(np.asarray(image))] * 3)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _as_bytes(values: Array) -> Array:
    """Deep grey as 8 bits. No file says what range it uses, so a poor result is told of."""
    low, high = values.min(), values.max()
    if values.dtype.kind != "f":
        top, grey = 0xFFFF, values.clip(0, 0xFFFF) >> 8
    else:
        finite = np.nan_to_num(values)
        # Resampling overshoots a little, and that must not make an image black.
        top = 1 if finite.max() < _OVERSHOOT else 255
        grey = np.rint(finite.clip(0, 1) * 255) if top == 1 else finite.clip(0, 255)
    grey = grey.astype(np.uint8)
    is_clipped = not -top / 10 <= low <= high <= 1.1 * top
    if is_clipped or (grey.max() < _DARK and high > 0):
        text = (
            f"a {values.dtype.name} image comes out {'clipped' if is_clipped else 'almost black'}, "
            f"because its values are taken to be from 0 to {top}. Decode and scale it yourself, "
            "with .map(f)"
        )
        notify("warning", text) if listener.get(None) else warnings.warn(text, stacklevel=2)
    return np.asarray(grey)


@contextmanager
def _opened(file: bytes, max_pixels: int, upright: bool = False) -> Iterator[Any]:
    pillow = library("PIL.Image")
    try:
        # Its warnings are about metadata, or about sizes, where our limit holds.
        with (
            warnings.catch_warnings(action="ignore"),
            pillow.open(io.BytesIO(file), formats=FORMATS) as image,
        ):
            _check_size(image.height, image.width, max_pixels)
            if upright:
                library("PIL.ImageOps").exif_transpose(image, in_place=True)
            yield image
    except pillow.UnidentifiedImageError:
        seen = f"it starts with {file[:16]!r}" if file else "it is empty"
        raise ValueError(f"not an image ({', '.join(FORMATS)}): {seen}") from None
    except (ValueError, MemoryError, Error):
        raise
    except Exception as error:  # each format has its own classes
        raise ValueError(f"cannot be decoded: {error}") from error


def _check_size(height: int, width: int, max_pixels: int) -> None:
    if height * width > max_pixels:
        raise ValueError(
            f"{height} x {width} pixels is over max_pixels={max_pixels}; "
            "raise that if the image is meant"
        )


def _as_pixels(value: Any) -> Array:
    array = np.asarray(value)
    is_image = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3))
    if array.dtype != np.uint8 or not is_image or not array.size:
        seen = f"{array.dtype} of shape {array.shape}" if array.ndim else type(value).__name__
        raise ValueError(
            "an image must be encoded bytes or uint8 of height x width, with or without a last "
            f"axis of 1 or 3 channels, got {seen}. {_advice(value, array)}"
        )
    return array


def _advice(value: Any, array: Array) -> str:
    if isinstance(value, str | os.PathLike):
        return "Read the file's bytes in the dataset, or with .map(f)"
    if array.ndim < 2:
        return 'If it is inside that field, name it with a dot, as in field="image.jpg"'
    if array.dtype != np.uint8:
        return "Put Normalize after all the image transforms, and name a mask in masks="
    if array.shape[-1] == 4:
        return "Drop its alpha with .map(f)"
    return (
        "Put ChannelsFirst after the other image transforms, permute(1, 2, 0) a tensor, and give "
        "a grey clip its last axis"
    )
