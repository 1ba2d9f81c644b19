"""What all image transforms share: they take a column of images, and decode as needed."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from dataloader.data import fields
from dataloader.data.batch import Array
from dataloader.data.context import empty
from dataloader.data.stages import TensorTransform
from dataloader.errors import ConfigError, whole
from dataloader.sources.images import FileBytes
from dataloader.transforms.pictures import ENCODED, Picture, library

MAX_PIXELS = 100_000_000  # 300 MB once decoded


class ImageTransform(TensorTransform):
    """Rewrites each image of a field. Called with one image, it returns one array."""

    random = False
    _takes_ragged = _separable = _reads_only = True
    _one_shape = False  # whatever the shapes that come in

    def __init__(
        self, field: str = "data", *, orient: bool = True, max_pixels: int = MAX_PIXELS
    ) -> None:
        if not isinstance(field, str):
            raise ConfigError(f"{type(self).__name__}'s field must be a name, got {field!r}")
        super().__init__(field)
        self.orient, self.max_pixels = orient, whole("max_pixels", max_pixels, 1)
        for module in ("PIL.Image", "simplejpeg", "cykooz_resizer"):
            library(module)  # a missing one is named now, and not by a worker

    @abstractmethod
    def _change(self, picture: Picture) -> Array:
        """The result, or a view that is it once copied."""

    def __call__(self, value: Any, /) -> Any:
        if not isinstance(value, Mapping | tuple):
            return self.apply(value)
        try:
            return super().__call__(value)
        except ValueError as error:
            keys = fields.as_fields(value).get("__key__")  # WebDataset's names
            if isinstance(keys, list) and len(keys) == 1:  # as when a failure is traced
                error.args = (f"{keys[0]!r}: {error}",)
            raise

    def apply(self, value: Any, /) -> Any:
        if isinstance(value, ENCODED):
            return self._own(value)
        if not isinstance(value, list):
            value = np.asarray(value)
            if value.ndim != 4 and not (value.ndim == 1 and value.dtype.hasobject):
                return self._own(value)
        if not len(value):
            return value
        if not (self._one_shape or getattr(value, "ndim", 1) == 4):
            return fields.stack_column(list(map(self._own, value)))
        for row, result in enumerate(map(self._one, value)):
            if not row:
                out = empty((len(value), *result.shape), np.uint8)
            out[row] = result
        return out

    def _own(self, image: Any) -> Array:
        return np.array(self._one(image), order="C")

    def _one(self, image: Any) -> Array:
        try:
            return self._change(Picture(image, self.orient, self.max_pixels))
        except ValueError as error:
            if isinstance(image, FileBytes):
                error.args = (f"{image.path!r}: {error}",)
            raise


class DecodeImage(ImageTransform):
    """Encoded bytes to uint8 RGB, height x width x channel.

    Args:
        orient: Turn the image as its EXIF orientation says.
        max_pixels: A larger image is refused before it is decoded.
    """

    def _change(self, picture: Picture) -> Array:
        return picture.whole()
