"""What a geometric transform does to one sample, and so to its images, masks and boxes."""

from typing import Any, Literal, NamedTuple

import numpy as np

from dataloader.data.batch import Array, Indices

Interpolation = Literal["nearest", "bilinear", "bicubic"]
Box = tuple[int, int, int, int]  # top, left, height, width


class Move(NamedTuple):
    """Take a box, which is 0 wherever it is outside the image; resize it; and perhaps mirror it."""

    box: Box
    size: tuple[int, int]
    mirror: bool = False
    interpolation: Interpolation = "nearest"


def framed(array: Array, box: Box) -> Array:
    """A box of the first two axes. It is a view, unless it reaches outside them."""
    top, left, height, width = box
    y, x = max(top, 0), max(left, 0)
    inside = array[y : max(top + height, 0), x : max(left + width, 0)]
    if inside.shape[:2] == (height, width):
        return inside
    out = np.zeros((height, width, *array.shape[2:]), array.dtype)
    out[y - top :, x - left :][: inside.shape[0], : inside.shape[1]] = inside
    return out


def nearest(array: Array, size: tuple[int, int]) -> Array:
    """Resize the first two axes: each new pixel is the old one that its centre lies in."""

    def picks(old: int, new: int) -> Indices:
        return (2 * np.arange(new) + 1) * old // (2 * new)

    if array.shape[:2] == size:
        return array
    return array[picks(array.shape[0], size[0])].take(picks(array.shape[1], size[1]), axis=1)


def move_mask(mask: Array, image: tuple[int, int], move: Move) -> Array:
    """`image` is the image's height and width, by which the mask's own are found."""
    if mask.shape == (0,):  # an empty list, for an image without objects
        return np.zeros((0, *move.size), np.bool_)
    axes = next((at for at in ((-2, -1), (-3, -2)) if _sides(mask, at) == image), None)
    if axes is None:
        turned = ". If the image was turned by its EXIF orientation, set orient=False"
        raise ValueError(
            f"a mask must have its image's {image[0]} x {image[1]} pixels, but has the shape "
            f"{mask.shape}{turned * (_sides(mask, (-2, -1)) == image[::-1])}"
        )
    mask = nearest(framed(np.moveaxis(mask, axes, (0, 1)), move.box), move.size)
    return np.moveaxis(mask[:, ::-1] if move.mirror else mask, (0, 1), axes).copy()


def _sides(mask: Array, axes: tuple[int, int]) -> tuple[int, int] | None:
    return (mask.shape[axes[0]], mask.shape[axes[1]]) if mask.ndim >= -axes[0] else None


def move_boxes(given: Any, move: Move) -> Array:
    """Boxes are x1, y1, x2, y2, where the image reaches from 0 to its width and height."""
    array = np.asarray(given)
    array = array.reshape(0, 4) if array.shape == (0,) else array
    if array.shape[-1:] != (4,) or (array.size and array.dtype.kind not in "iuf"):
        raise ValueError(
            f"boxes must be rows of x1, y1, x2, y2, got {array.dtype} of shape {array.shape}"
        )
    if len(wrong := array[(array[..., 2:] < array[..., :2]).any(-1)]):
        raise ValueError(
            f"the box {wrong[0].tolist()} ends before it starts. Boxes must be x1, y1, x2, y2; "
            "convert those of x, y, width, height with .map(f)"
        )
    (top, left, height, width), (new_height, new_width) = move.box, move.size
    corners = array.reshape(-1, 2, 2).astype(np.float64) - (left, top)
    corners = (corners * (new_width / width, new_height / height)).clip(0, (new_width, new_height))
    if move.mirror:
        corners[:, :, 0] = new_width - corners[:, ::-1, 0]
    return corners.reshape(array.shape).astype(np.float32)
