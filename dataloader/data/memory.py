"""Estimating the memory that samples take, which bounds windows and what readers keep."""

from typing import Any

import numpy as np

from dataloader.data.columns import Lists
from dataloader.data.fields import ATOMS, is_pillow
from dataloader.data.structs import Structs

OBJECT_BYTES, UNKNOWN_BYTES = 48, 4096


def weigh(value: Any, looked_at: int = 1) -> int:
    """Roughly how many bytes `value` holds. A list is judged by so many of its first items.

    It decides where shuffle windows end, so it must not depend on the version of Python.
    """
    if type(value) is np.ndarray:
        return value.nbytes
    if isinstance(value, str | bytes):
        return OBJECT_BYTES + len(value)
    if isinstance(value, dict | tuple):
        inner = value.values() if isinstance(value, dict) else value
        return OBJECT_BYTES + sum(weigh(each, looked_at) for each in inner)
    if type(value) is Structs:  # by its columns, since old checkpoints depend on that
        return weigh(dict(value), looked_at)
    if isinstance(value, list):
        first = value[:looked_at]
        return len(value) * sum(weigh(each, looked_at) for each in first) // (len(first) or 1)
    if type(value) is Lists:
        return value.offsets.nbytes + weigh(value["values"], looked_at)
    if is_pillow(value):
        return int(value.width * value.height * len(value.getbands()))
    return int(getattr(value, "nbytes", OBJECT_BYTES if type(value) in ATOMS else UNKNOWN_BYTES))
