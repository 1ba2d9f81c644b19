"""One image, encoded or not, whose size is known before its pixels are asked for.

Pillow defines what a file decodes to. Upright colour and grey JPEGs take a faster way to the same
pixels, which can also stop below a crop.
"""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from dataloader.data.batch import Array
from dataloader.errors import Error, require

ENCODED = (bytes, bytearray, memoryview)
# Pillow knows more, but some of those start other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "PPM", "TIFF", "GIF")
_BASELINE, _EXTENDED, _PROGRESSIVE, _SCAN, _METADATA = 0xC0, 0xC1, 0xC2, 0xDA, 0xE1
_ORIENTATION = 0x0112
_CONTEXT_ROWS = 4  # a row's colours are interpolated from the rows around it


@cache
def library(module: str) -> Any:
    return require(module, "images")


class Picture:
    """Raises `ValueError` for anything but a whole image within `max_pixels`."""

    def __init__(self, value: Any, orient: bool, max_pixels: int) -> None:
        self._pixels: Array | None = None
        if not isinstance(value, ENCODED):
            self._pixels = _checked(value)
        else:
            self._data = value if isinstance(value, bytes) else bytes(value)
            self._orient, self._max_pixels = orient, max_pixels
            if (jpeg := _plain_jpeg(self._data)) and self._is_upright(jpeg):
                self._jpeg, self.height, self.width = jpeg, jpeg.height, jpeg.width
                return
            self._pixels = self._by_pillow()
        self.height, self.width = self._pixels.shape[:2]

    def whole(self) -> Array:
        return self.crop(0, 0, self.height, self.width)

    def crop(self, top: int, left: int, height: int, width: int) -> Array:
        """Pixels to read, not to edit."""
        pixels = self._first_rows(top + height) if self._pixels is None else self._pixels
        return pixels[top : top + height, left : left + width]

    def _is_upright(self, jpeg: "_Jpeg") -> bool:
        self._check_size(jpeg.height, jpeg.width)
        if not (self._orient and jpeg.has_metadata):
            return True
        with self._opened() as image:
            return image.getexif().get(_ORIENTATION) not in range(2, 9)

    def _first_rows(self, count: int) -> Array:
        """At least `count` rows."""
        data, count = self._data, count + _CONTEXT_ROWS
        if shorten := self._jpeg.one_scan and count < self.height:
            # Told that the image ends here, the decoder passes over the rest, with a warning.
            at, view = self._jpeg.height_at, memoryview(data)
            data = b"".join([view[:at], count.to_bytes(2), view[at + 2 :]])
        decode = library("simplejpeg").decode_jpeg
        with suppress(ValueError):
            return np.asarray(decode(data, strict=not shorten))
        return self._by_pillow()  # it bears some damage, and refuses the rest

    def _by_pillow(self) -> Array:
        with self._opened() as image:
            if self._orient:
                library("PIL.ImageOps").exif_transpose(image, in_place=True)
            if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
                grey = (np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8)
                return np.dstack([grey] * 3)
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        pillow = library("PIL.Image")
        try:
            # Its warnings are about metadata, or about sizes, where our limit holds.
            with (
                warnings.catch_warnings(action="ignore"),
                pillow.open(io.BytesIO(self._data), formats=FORMATS) as image,
            ):
                self._check_size(image.height, image.width)
                yield image
        except pillow.UnidentifiedImageError:
            seen = f"it starts with {self._data[:16]!r}" if self._data else "it is empty"
            raise ValueError(f"not an image ({', '.join(FORMATS)}): {seen}") from None
        except (ValueError, MemoryError, Error):
            raise
        except Exception as error:  # each format has its own classes
            raise ValueError(f"cannot be decoded: {error}") from error

    def _check_size(self, height: int, width: int) -> None:
        if height * width > self._max_pixels:
            raise ValueError(
                f"{height} x {width} pixels is over max_pixels={self._max_pixels}; "
                "raise that if the image is meant"
            )


class _Jpeg(NamedTuple):
    height: int
    width: int
    height_at: int
    one_scan: bool  # its rows are stored once, from the top down
    has_metadata: bool  # EXIF or XMP, which may hold an orientation


def _plain_jpeg(data: bytes) -> _Jpeg | None:
    """The header of an 8-bit JPEG of one or three channels that is not cut off."""
    if not (data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9")):
        return None
    at, frame, has_metadata = 2, None, False
    with suppress(struct.error):
        while True:
            lead, marker, length, first = struct.unpack_from(">BBHB", data, at)
            if lead != 0xFF or marker == 0xFF:
                return None
            if marker == _SCAN:
                break
            if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE):
                frame = marker, at + 5, *struct.unpack_from(">BHHB", data, at + 4)
            has_metadata |= marker == _METADATA
            at += 2 + length
        if frame:
            kind, height_at, bits, height, width, channels = frame
            if bits == 8 and height and width and channels in (1, 3):
                one_scan = kind != _PROGRESSIVE and first == channels
                return _Jpeg(height, width, height_at, one_scan, has_metadata)
    return None


def _checked(value: Any) -> Array:
    array = np.asarray(value)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3 or not array.size:
        seen = f"{array.dtype} of shape {array.shape}" if array.ndim else type(value).__name__
        raise ValueError(
            f"an image must be encoded bytes or uint8 of height x width x 3, got {seen}. "
            "Put ChannelsFirst and Normalize after the other image transforms"
        )
    return array
