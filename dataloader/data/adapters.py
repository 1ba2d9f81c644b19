"""Datasets that stand for another, and what is asked of the one underneath."""

from typing import Any

from dataloader.errors import whole_number


class Adapter:
    """A dataset that stands for `inner`, whose name messages and checkpoints then use."""

    inner: Any
    _identity = ""  # what it adds to the fingerprint of `inner`


class View(Adapter):
    """Some of the samples of `inner`. The verbs' results have the attributes of `inner` too."""


def origin(source: Any) -> Any:
    """The object that the user wrote, from under our adapters."""
    return origin(source.inner) if isinstance(source, Adapter) else source


def viewed(source: Any) -> Any:
    """The whole dataset, of which `source` may be a part."""
    return viewed(source.inner) if isinstance(source, View) else source


def size_of(source: Any) -> int:
    """A random dataset's `size()`, which must be a whole number."""
    return whole_number(f"{type(origin(source)).__name__}.size()", source.size())


def corrections_of(source: Any) -> tuple[str, ...]:
    """Why a built-in reader gives other samples than it did when states had version 1."""
    return tuple(getattr(origin(source), "_corrections", ()))


def fingerprint_of(part: Any) -> str | None:
    """What a dataset or sampler says of its contents, by a method or an attribute."""
    if isinstance(part, Adapter):
        inner = fingerprint_of(part.inner)
        return f"{inner or ''} {part._identity}".strip() if part._identity else inner
    if not (given := getattr(part, "fingerprint", None)):
        return None
    return str(given() if callable(given) else given)
