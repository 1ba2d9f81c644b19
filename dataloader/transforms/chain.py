"""Running one or more image transforms over a column, with the fields that move along.

A transform only says how a sample moves. So a sample's moves are all worked out first, and then
its pixels once.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataloader.data import fields
from dataloader.data.batch import Array, Fields
from dataloader.data.context import empty, rng
from dataloader.transforms.moves import Move, move_boxes, move_mask
from dataloader.transforms.pictures import ENCODED, Picture, is_encoded_clip, name_file, read_mask
from dataloader.transforms.rendering import Target, render
from dataloader.transforms.structs import unwrapped

ALONE_FROM = 32_000_000  # pixels; a larger image is rendered by itself, to save memory


class Step(NamedTuple):
    """What a chain needs of a transform."""

    move: Callable[[int, int, Sequence[float]], Move]  # from a height, a width and random numbers
    numbers: int  # how many it wants for each sample
    one_shape: bool | None  # whether its results all have one; None if they do when its inputs do
    masks: tuple[str, ...]
    boxes: tuple[str, ...]


class Moved(NamedTuple):
    size: tuple[int, int]  # of a sample's image, before its moves
    moves: list[Move]  # one for each step


class Chain(NamedTuple):
    steps: list[Step]
    field: str
    orient: bool
    max_pixels: int
    channels_first: bool

    def on_images(self, value: Any) -> Any:
        """A column of images or clips, or one image."""
        if _is_one(value := _as_images(value)):
            return self._render([value], stack=False)[0][0]
        return self._render(value, stack=True)[0]

    def on_fields(self, columns: Fields) -> Fields:
        """A batch's fields, or one sample's."""
        one = _is_one(images := _as_images(fields.named(columns, self.field)))
        results, moved = self._render([images] if one else images, stack=not one)
        columns = fields.replaced(columns, self.field, results[0] if one else results)
        for name in dict.fromkeys(name for s in self.steps for name in (*s.masks, *s.boxes)):
            given = fields.named(columns, name)
            try:
                given = unwrapped(given)
                new = self._move_along(name, [given] if one else given, moved)
            except ValueError as error:
                error.args = (f"field {name!r}: {error}",)
                raise
            columns = fields.replaced(columns, name, new[0] if one else fields.stack_column(new))
        return columns

    def _render(self, column: Any, stack: bool) -> tuple[Any, list[Moved]]:
        if not (count := len(column)):
            return column, []
        # Each step draws for the whole batch before the next does, as it would by itself.
        draws = [
            rng().random((count, step.numbers)).tolist() if step.numbers else [()] * count
            for step in self.steps
        ]
        results = _Results(count if stack and self._gives_one_shape(column) else 0)
        moved, waiting = [], []
        for sample, numbers in zip(column, zip(*draws, strict=True), strict=True):
            clip = _is_clip(sample)
            pictures, moves = self._plan(sample if clip else [sample], numbers)
            moved.append(Moved((pictures[0].height, pictures[0].width), moves))
            shape = self._shape(pictures[0], *moves[-1].size)
            outs = results.add((len(pictures), *shape)) if clip else [results.add(shape)]
            for picture, out in zip(pictures, outs, strict=True):
                target = Target(picture, moves, self._channels_last(out))
                is_decoded_file = picture.pixels is not None and picture.file
                if is_decoded_file or picture.height * picture.width > ALONE_FROM:
                    render([target])  # at once, so that several are not in memory together
                else:
                    waiting.append(target)
        if waiting:
            render(waiting)
        return results.stacked() if stack else results.each, moved

    def _plan(
        self, frames: Any, numbers: Sequence[Sequence[float]]
    ) -> tuple[list[Picture], list[Move]]:
        pictures, moves, frame = [], [], None
        try:
            for frame in frames:
                pictures.append(Picture(frame, self.orient, self.max_pixels))
            if len(pictures) != 1:
                _check_clip(pictures)
            size = pictures[0].height, pictures[0].width
            for step, drawn in zip(self.steps, numbers, strict=True):
                moves.append(move := step.move(*size, drawn))
                size = move.size
        except ValueError as error:
            name_file(error, frame)
            raise
        return pictures, moves

    def _gives_one_shape(self, column: Any) -> bool:
        known = (step.one_shape for step in reversed(self.steps) if step.one_shape is not None)
        return next(known, getattr(column, "ndim", 1) > 1)

    def _shape(self, picture: Picture, height: int, width: int) -> tuple[int, ...]:
        if self.channels_first:
            return picture.channels, height, width
        return (height, width, picture.channels) if picture.has_channels else (height, width)

    def _channels_last(self, out: Array) -> Array:
        if self.channels_first:
            return out.transpose(1, 2, 0)
        return out if out.ndim == 3 else out[:, :, None]

    def _move_along(self, name: str, column: Any, moved: list[Moved]) -> list[Array]:
        if not fields.is_column(column) or len(column) != len(moved):
            raise ValueError(f"it needs one value for each of the {len(moved)} images")
        results = []
        for value, (size, moves) in zip(column, moved, strict=True):
            for step, move in zip(self.steps, moves, strict=True):
                if name in step.boxes:
                    value = move_boxes(value, move)
                elif name in step.masks:
                    value = move_mask(self._mask(value), size, move)
                size = move.size
            results.append(value)
        return results

    def _mask(self, value: Any) -> Array:
        if is_encoded_clip(value):
            return np.stack(list(map(self._mask, value)))
        return read_mask(value, self.orient, self.max_pixels)


class _Results:
    """Room for each sample. If `count` of one shape are expected, it is in the outgoing memory."""

    def __init__(self, count: int) -> None:
        self.each: list[Array] = []
        self._count = count
        self._batch: Array | None = None

    def add(self, shape: tuple[int, ...]) -> Array:
        if self._count and not self.each:
            self._batch = empty((self._count, *shape), np.uint8)
        if self._batch is not None and self._batch.shape[1:] != shape:  # as for a longer clip
            self._batch = None
        room = np.empty(shape, np.uint8) if self._batch is None else self._batch[len(self.each)]
        self.each.append(room)
        return room

    def stacked(self) -> Any:
        return fields.stack_column(self.each) if self._batch is None else self._batch


def _as_images(value: Any) -> Any:
    value = unwrapped(value)
    stays = isinstance(value, (list, *ENCODED)) or fields.is_pillow(value)
    return value if stays else np.asarray(value)


def _is_one(images: Any) -> bool:
    if isinstance(images, np.ndarray):
        return images.ndim < 4 and not (images.ndim == 1 and images.dtype.hasobject)
    return not isinstance(images, list)


def _is_clip(sample: Any) -> bool:
    if isinstance(sample, np.ndarray):
        return not _is_one(sample)
    return isinstance(sample, list | tuple) or getattr(sample, "ndim", 0) == 4


def _check_clip(pictures: list[Picture]) -> None:
    shapes = list(dict.fromkeys((each.height, each.width, each.channels) for each in pictures))
    if len(shapes) != 1:
        raise ValueError(f"a clip needs frames of one shape, got {shapes[:4] or 'no frame'}")
