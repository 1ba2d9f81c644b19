"""`check --save`: the images of some batches, drawn as one picture."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dataloader.data import fields
from dataloader.data.batch import Array, Batch
from dataloader.errors import ConfigError, require

MOST = 256
GAP = 2
CHANNELS = 1, 3, 4


def save(batches: Sequence[Batch], path: Path) -> str:
    """Draw the first field that holds images, and return its name."""
    pillow = require("PIL.Image", "images")
    columns = [dict(fields.leaves(batch)) for batch in batches]
    name = next((name for name, column in columns[0].items() if _holds_images(column)), None)
    if name is None:
        raise ConfigError(
            f"--save found no images among the fields {list(columns[0])}. It draws arrays of "
            "(batch, height, width), with or without 1, 3 or 4 channels before or after the sizes"
        )
    held = [each[name] for each in columns if _holds_images(each.get(name))]
    images = [_as_rgb(image) for column in held for image in column[:MOST]][:MOST]
    try:
        pillow.fromarray(_arrange(_as_bytes(images))).save(path)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot write {path}: {error}") from error
    return name


def _holds_images(column: Any) -> bool:
    if not isinstance(column, np.ndarray) or column.dtype.kind not in "biuf" or not column.size:
        return False
    shape = column.shape
    return len(shape) == 3 or (len(shape) == 4 and (shape[1] in CHANNELS or shape[3] in CHANNELS))


def _as_rgb(image: Array) -> Array:
    if image.ndim == 2:
        image = image[..., None]
    elif image.shape[2] not in CHANNELS:
        image = np.moveaxis(image, 0, 2)
    return np.broadcast_to(image[..., :3], (*image.shape[:2], 3))


def _as_bytes(images: list[Array]) -> list[Array]:
    """Other types are stretched from black to white together, so that images can be compared."""
    if all(image.dtype == np.uint8 for image in images):
        return images
    images = [np.nan_to_num(image.astype(np.float32), posinf=0, neginf=0) for image in images]
    low, high = min(image.min() for image in images), max(image.max() for image in images)
    return [np.rint((image - low) / (high - low or 1) * 255) for image in images]


def _arrange(images: list[Array]) -> Array:
    across = math.ceil(math.sqrt(len(images)))
    height, width = (max(image.shape[axis] for image in images) + GAP for axis in (0, 1))
    size = math.ceil(len(images) / across) * height - GAP, across * width - GAP, 3
    sheet = np.full(size, 128, np.uint8)
    for number, image in enumerate(images):
        top, left = number // across * height, number % across * width
        sheet[top : top + image.shape[0], left : left + image.shape[1]] = image
    return sheet
