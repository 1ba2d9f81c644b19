"""Noticing torchvision's v2 transforms that are given numpy arrays, and so do nothing."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from dataloader.data.context import notify
from dataloader.data.fields import is_pillow

V2 = "torchvision.transforms.v2"
_TAKE_ARRAYS = ("ToImage", "ToPILImage", "ToTensor", "Lambda", "Identity")


@contextmanager
def watching_v2() -> Iterator[None]:
    """They are torch modules, so a hook sees them even inside a user's function."""
    with sys.modules["torch"].nn.modules.module.register_module_forward_pre_hook(_look):
        yield


def _look(module: Any, inputs: Any) -> None:
    kind = type(module)
    if not kind.__module__.startswith(V2) or kind.__name__ in _TAKE_ARRAYS:
        return
    if hasattr(module, "transforms"):  # a container, whose members are looked at in turn
        return
    given = list(_leaves(inputs))
    has_array = any(isinstance(each, np.ndarray) and each.ndim > 1 for each in given)
    if has_array and not any(map(_is_image_to_v2, given)):
        notify(
            "warning",
            f"torchvision's {kind.__name__} did nothing, because it passes over numpy arrays. Put "
            'it in transforms.Apply with as_="pil" or "tensor", or make tensors for it yourself',
        )


def _is_image_to_v2(value: Any) -> bool:
    is_tensor = not isinstance(value, np.ndarray) and len(getattr(value, "shape", ())) > 2
    return is_tensor or is_pillow(value)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(inner)
    else:
        yield value
