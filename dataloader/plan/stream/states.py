"""A dataset's own state as bytes. It comes back from checkpoints, so it is never pickled."""

import io
from typing import Any

import msgpack
import numpy as np

_TUPLE, _INTEGER, _ARRAY, _SCALAR = range(4)


def encode(state: Any) -> bytes:
    """Raises `TypeError` for anything that would not come back as it is."""
    data: bytes = msgpack.packb(state, default=_extend, strict_types=True)
    return data


def decode(data: bytes) -> Any:
    return msgpack.unpackb(data, ext_hook=_rebuild, strict_map_key=False)


def _extend(value: Any) -> Any:
    if type(value) is tuple:
        return msgpack.ExtType(_TUPLE, encode(list(value)))
    if type(value) is int:  # beyond 64 bits, as in the state of a numpy generator
        return msgpack.ExtType(_INTEGER, hex(value).encode())
    if isinstance(value, np.ndarray | np.generic):
        np.save(file := io.BytesIO(), value, allow_pickle=False)
        return msgpack.ExtType(
            _ARRAY if isinstance(value, np.ndarray) else _SCALAR, file.getvalue()
        )
    raise TypeError(f"it has a {type(value).__name__}")


def _rebuild(code: int, data: bytes) -> Any:
    if code == _TUPLE:
        return tuple(decode(data))
    if code == _INTEGER:
        return int(data, 16)
    array = np.load(io.BytesIO(data), allow_pickle=False)
    return array if code == _ARRAY else array[()]
