"""What all image transforms share: they decode as needed, and fuse with their neighbours."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dataloader.data import fields
from dataloader.data.authorship import is_ours
from dataloader.data.batch import Fields
from dataloader.data.stages import TensorTransform, Transform
from dataloader.errors import ConfigError, whole_number
from dataloader.transforms.chain import Chain, Step
from dataloader.transforms.moves import Move
from dataloader.transforms.pictures import MAX_PIXELS, library
from dataloader.transforms.structs import is_struct, unwrapped

Names = str | Sequence[str] | None


class ImageTransform(TensorTransform):
    """Rewrites each image or clip of a field. Called with one image, it returns one array."""

    random = False
    _takes_ragged = _separable = _reads_only = True
    # See `Step` for these.
    _numbers = 0
    _one_shape: bool | None = None
    _masks: tuple[str, ...] = ()
    _boxes: tuple[str, ...] = ()
    _channels_first = False

    def __init__(
        self, field: str = "data", *, orient: bool = True, max_pixels: int = MAX_PIXELS
    ) -> None:
        if not isinstance(field, str):
            raise ConfigError(f"{type(self).__name__}'s field must be a name, got {field!r}")
        super().__init__(field)
        self.orient, self.max_pixels = orient, whole_number("max_pixels", max_pixels, 1)
        for module in ("PIL.Image", "simplejpeg", "cykooz_resizer"):
            library(module)  # a missing one is named now, and not by a worker

    def _name_along(self, masks: Names, boxes: Names) -> None:
        self._masks, self._boxes = _names("masks", masks), _names("boxes", boxes)
        along = [*self._masks, *self._boxes]
        if len({self.field, *along}) <= len(along):
            raise ConfigError(f"field, masks and boxes must be different fields, got {along}")
        if along and type(self).apply is not ImageTransform.apply:
            raise ConfigError(f"{type(self).__name__} has its own apply, which cannot move {along}")

    def _move(self, height: int, width: int, numbers: Sequence[float]) -> Move:
        """For an image of this size, given `_numbers` random numbers from 0 to 1."""
        return Move((0, 0, height, width), (height, width))

    def _parts(self) -> list["ImageTransform"]:
        return [self]

    def _chain(self) -> Chain:
        parts = self._parts()
        steps = [Step(p._move, p._numbers, p._one_shape, p._masks, p._boxes) for p in parts]
        return Chain(steps, self.field, self.orient, self.max_pixels, parts[-1]._channels_first)

    def _fused_with(self, following: Transform) -> Transform | None:
        if not isinstance(following, ImageTransform) or following.field != self.field:
            return None
        if self._parts()[-1]._channels_first:
            return None
        # A user's subclass may do anything in `apply`.
        if not (is_ours(self) and is_ours(following)):
            return None
        return _Fused([*self._parts(), following])

    def _on_batch(self, columns: Fields) -> Any:
        images = fields.named(columns, self.field)
        if isinstance(images, np.ndarray) and images.ndim in (2, 3) and images.shape[2:] != (3,):
            # Grey images or encoded clips, which must not be taken for one image.
            columns = fields.replaced(columns, self.field, list(images))
        return self(columns)

    def __call__(self, value: Any, /) -> Any:
        if not isinstance(value, Mapping | tuple):
            return self.apply(value)
        if is_struct(value) and self.field not in value:
            return self.apply(unwrapped(value))
        columns = fields.as_fields(value)
        try:
            return self._on_fields(columns)
        except ValueError as error:
            keys = columns.get("__key__")  # WebDataset's names
            if isinstance(keys, list) and len(keys) == 1:  # as when a failure is traced
                error.args = (f"{keys[0]!r}: {error}",)
            raise

    def _on_fields(self, columns: Fields) -> Fields:
        if any(part._masks or part._boxes for part in self._parts()):
            return self._chain().on_fields(columns)
        images = unwrapped(fields.named(columns, self.field))  # a subclass may have its own `apply`
        return fields.replaced(columns, self.field, self.apply(images))

    def apply(self, value: Any, /) -> Any:
        return self._chain().on_images(value)


class DecodeImage(ImageTransform):
    """Encoded bytes to uint8 RGB, height x width x channel.

    Args:
        orient: Turn the image as its EXIF orientation says.
        max_pixels: A larger image is refused before it is decoded.
        masks: The fields of masks to decode too. They keep their values, and do not become RGB.
    """

    def __init__(
        self,
        field: str = "data",
        *,
        orient: bool = True,
        max_pixels: int = MAX_PIXELS,
        masks: Names = None,
    ) -> None:
        super().__init__(field, orient=orient, max_pixels=max_pixels)
        self._name_along(masks, None)


class _Fused(ImageTransform):
    """Neighbours in a pipeline. The first one decodes, so its options hold."""

    def __init__(self, parts: list[ImageTransform]) -> None:
        super().__init__(parts[0].field, orient=parts[0].orient, max_pixels=parts[0].max_pixels)
        self._fused = parts

    def _parts(self) -> list[ImageTransform]:
        return self._fused


def _names(name: str, value: Names) -> tuple[str, ...]:
    names = [] if value is None else value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, str) for each in names):
        raise ConfigError(f"{name} must be a field's name or a list of names, got {value!r}")
    return tuple(map(str, names))
