"""Noticing torchvision's v2 transforms that are given numpy arrays, and so do nothing."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from dataloader.data.context import notify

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
    arrays = [each for each in _leaves(inputs) if isinstance(each, np.ndarray)]
    others = [each for each in _leaves(inputs) if not isinstance(each, np.ndarray)]
    has_image = any(hasattr(each, "getbands") or _axes(each) > 2 for each in others)
    if not has_image and any(_axes(each) > 1 for each in arrays):
        notify(
            "warning",
            f"torchvision's {kind.__name__} did nothing, because it passes over numpy arrays. Put "
            'it in transforms.Apply with as_="pil" or "tensor", or make tensors for it yourself',
        )


def _axes(value: Any) -> int:
    return len(getattr(value, "shape", ()))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(inner)
    else:
        yield value
