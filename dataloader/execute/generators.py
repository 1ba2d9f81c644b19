"""Finding the random generators that a pipeline's code reaches through imported modules.

A pickle only names such a module, so its generators are not among the copied ones. Left alone,
each worker would draw the same numbers from them.
"""

import random
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from dataloader.data.authorship import is_ours, is_users_code, package_of
from dataloader.data.context import Borrowed, is_generator
from dataloader.plan.references import enclosed_by, globals_named_by

MAX_OBJECTS = 5000  # that are looked into
MAX_ITEMS = 500  # of each list or dict, with those nested in it
_LEAVES = int | float | str | bytes | np.ndarray | np.generic | ModuleType | None


def borrowed_by(parts: Sequence[Any], owned: Sequence[Any]) -> list[Borrowed]:
    """The generators that these datasets or transforms reach, but for `owned` and global ones."""
    torch = sys.modules.get("torch")
    skipped = [
        vars(random)["_inst"],
        vars(np.random.mtrand)["_rand"],
        torch and torch.default_generator,
    ]
    seen = {id(each): each for each in (*owned, *skipped)}
    # A user's code may be installed like any library.
    packages = set(map(package_of, parts)) - {"dataloader", *sys.stdlib_module_names}
    # What can be called comes first, so that a dataset's many samples cannot hide its code.
    code, data, found = deque(parts), deque[Any](), []
    while (code or data) and len(seen) < MAX_OBJECTS:
        if id(value := (code or data).popleft()) in seen:
            continue
        seen[id(value)] = value
        with suppress(Exception):  # a lazy proxy may raise at any look, and then holds nothing yet
            if not is_generator(value):
                for inner in chain.from_iterable(map(_unpacked, _inside(value, packages))):
                    (code if callable(inner) or is_generator(inner) else data).append(inner)
            elif not isinstance(value, random.SystemRandom):
                found.append(Borrowed(value))
    return found


def _unpacked(value: Any) -> Iterator[Any]:
    """The objects in nested lists and dicts, or the value itself if it is an object."""
    values = [value]
    for each in values:
        if issubclass(type(each), list | tuple | dict):
            values += islice(
                each.values() if isinstance(each, dict) else each, MAX_ITEMS - len(values)
            )
        elif not issubclass(type(each), _LEAVES):
            yield each


def _inside(value: Any, packages: set[str]) -> Iterator[Any]:
    """Only the users' code is read, since a library's names lead everywhere."""

    def is_users(thing: Any) -> bool:
        return is_users_code(thing) or package_of(thing) in packages

    if isinstance(value, MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, FunctionType):
        yield from (enclosed := enclosed_by(value))
        if is_users(value):
            modules = (each for each in enclosed if isinstance(each, ModuleType) and is_users(each))
            yield from (value.__defaults__, value.__kwdefaults__)
            yield from (each for _, each in globals_named_by(value, is_users, *modules))
    elif isinstance(value, type):
        for kind in filter(is_users, value.__mro__):
            # What a constructor drew has been drawn before any batch is made.
            yield from (each for name, each in sorted(vars(kind).items()) if name != "__init__")
    elif (
        is_users(value)
        or is_ours(value)
        or callable(value)
        or hasattr(type(value), "__len__")
        or isinstance(value, SimpleNamespace)
    ):
        yield type(value)
        yield from getattr(value, "__dict__", {}).values()
        yield from (getattr(value, name, None) for name in getattr(type(value), "__slots__", ()))
