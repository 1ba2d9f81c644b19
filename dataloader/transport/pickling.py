"""Pickles with their large buffers beside them, so that those can be used where they lie."""

import io
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any


def dump(
    values: Iterable[Any], beside_from: int = 0, pickler: Callable[..., Any] = pickle.Pickler
) -> list[memoryview]:
    """The pickles, then each buffer of at least `beside_from` bytes. The values share one memo."""
    file, beside = io.BytesIO(), []

    def keep_inside(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes >= beside_from:
            beside.append(raw)
        return raw.nbytes < beside_from

    writer = pickler(file, protocol=5, buffer_callback=keep_inside)
    for value in values:
        writer.dump(value)
    return [memoryview(file.getvalue()), *beside]


def load(parts: Sequence[Any], count: int = 1) -> list[Any]:
    """The first `count` values. Their large arrays are views of `parts`."""
    reader = pickle.Unpickler(io.BytesIO(parts[0]), buffers=parts[1:])
    return [reader.load() for _ in range(count)]
