"""Digests that tell one pipeline from another, and are the same in every process that builds it.

Code is read in full, with the functions and constants that it names. Data is only sampled, because
it may be huge.
"""

import hashlib
import heapq
import re
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from dataloader.data.adapters import fingerprint_of
from dataloader.data.authorship import is_installed, is_ours, is_users_code, module_of
from dataloader.data.dataset import Dataset
from dataloader.data.pipeline import Pipeline
from dataloader.data.stages import Stage
from dataloader.plan.references import enclosed_by, globals_named_by

MAX_VALUES = 1000  # that are looked at in each part of a pipeline
MAX_ITEMS = 32  # of each list or dict
_SCALARS = int | float | complex | str | bytes | None
_PATH = re.compile(r"(~|\.\.?)?/.|\w+://")
_OURS = f"{Path(__file__).parents[1]}/"


def signature(pipeline: Pipeline, *facts: Any) -> str:
    """What a service that has restarted must match."""
    verbs = [
        ([stage.verb for stage in each.stages], each.max_skipped, each.max_shards, each.cached)
        for each in pipeline.walk()
    ]
    found = (_outline(each) if isinstance(each, CodeType) else each for each in _walk(pipeline))
    return _digest([facts, verbs, *found])


def code_digest(pipeline: Pipeline) -> str:
    """Of the user's own code, as this process has imported it. All of a service's pools must match.

    Installed libraries are left out, since hosts may well have other versions of them.
    """
    code = (each for each in _walk(pipeline) if isinstance(each, CodeType))
    own = {repr(_outline(each)) for each in code if not is_installed(each.co_filename)}
    return _digest(sorted(own))


def stamp(stages: Iterable[Stage]) -> str:
    """Of the stages that run in a stream's lanes. Marks are good only for the same ones.

    It leaves out what may change while they do the same: paths, and the code of libraries. A stage
    with a `fingerprint` is known by that alone, unless it is one of ours that has other settings.
    """
    stages, found = tuple(stages), list[Any]()
    unknown = (s for s in stages if s.regroups or not fingerprint_of(s.function))
    for each in _walk(Pipeline(None, tuple(unknown))):
        if isinstance(each, CodeType):
            found += [] if _is_library(each) else [_outline(each)]
        elif not (isinstance(each, str) and _PATH.match(each)):
            found.append(each)
    return _digest([*found, *(fingerprint_of(stage.function) for stage in stages)])[:16]


def _is_library(code: CodeType) -> bool:
    return is_installed(code.co_filename) or code.co_filename.startswith(_OURS)


def _digest(values: Iterable[Any]) -> str:
    return hashlib.sha256(ascii(list(values)).encode()).hexdigest()


def _outline(code: Any) -> Any:
    """What code does, without its file's name and its line numbers."""
    if isinstance(code, CodeType):
        return code.co_name, code.co_code, code.co_names, _outline(code.co_consts)
    if isinstance(code, frozenset):
        return sorted(map(repr, code))
    return [_outline(each) for each in code] if isinstance(code, tuple) else code


def _walk(pipeline: Pipeline) -> Iterator[Any]:
    """The code that can be reached from a pipeline, and the settings of its datasets and callables.

    Other objects are only searched for code: their values may well differ from run to run.
    """
    seen: dict[int, Any] = {}  # it holds the objects, so that their ids stay theirs
    functions = (stage.function for each in pipeline.walk() for stage in each.stages)
    for part in (*(leaf.source for leaf in pipeline.leaves()), pipeline.sampling, *functions):
        waiting, budget = deque([(part, True)]), MAX_VALUES
        while waiting:
            value, is_setting = waiting.popleft()
            if not isinstance(value, type | FunctionType) and (budget := budget - 1) < 0:
                continue
            if isinstance(value, _SCALARS):
                if is_setting:
                    yield value[:256] if isinstance(value, str | bytes) else value
            elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
                if is_setting:
                    yield value.shape, value.dtype.str, value.flat[:256].tobytes()
            elif isinstance(value, list | tuple | dict):
                items = islice(value.values() if isinstance(value, dict) else value, MAX_ITEMS)
                waiting += ((item, is_setting) for item in (len(value), *items))
                if isinstance(value, dict) and is_setting and len(value) <= MAX_ITEMS:
                    waiting.append(({key for key in value if isinstance(key, str)}, True))
            elif isinstance(value, set | frozenset):  # its own order differs between processes
                if is_setting:
                    plain = (item for item in value if isinstance(item, _SCALARS))
                    first = heapq.nsmallest(MAX_ITEMS, plain, key=repr)
                    waiting += ((item, True) for item in (len(value), *first))
            elif id(value) not in seen and not isinstance(value, ModuleType):
                seen[id(value)] = value
                if isinstance(value, FunctionType):
                    yield value.__code__
                elif is_setting:
                    yield type(value).__name__
                has_settings = isinstance(value, Dataset) or callable(value)
                waiting += ((inner, has_settings) for inner in _inside(value))


def _inside(value: Any) -> Iterator[Any]:
    if isinstance(value, FunctionType):
        yield from (value.__defaults__, value.__kwdefaults__)
        yield from enclosed_by(value)
        yield from _named_by(value)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, type):
        for kind in value.__mro__:
            if is_users_code(kind) or (module_of(kind) == module_of(value) and not is_ours(kind)):
                yield from _members(kind)
    elif (
        is_ours(value) or is_users_code(value) or callable(value) or hasattr(type(value), "__len__")
    ):
        yield type(value)
        yield from getattr(value, "__dict__", {}).values()


def _members(kind: type) -> Iterator[Any]:
    for name, member in sorted(vars(kind).items()):
        if isinstance(member, property):
            yield member.fget
        elif isinstance(member, cached_property):
            yield member.func
        elif isinstance(member, staticmethod | classmethod):
            yield member.__func__
        elif isinstance(member, FunctionType) or _is_constant(name, member):
            yield member


def _named_by(function: FunctionType) -> Iterator[Any]:
    """The constants, functions and classes that it uses, in its own module or the user's code."""
    for name, value in () if is_ours(function) else globals_named_by(function, is_users_code):
        is_code = callable(value) and (
            is_users_code(value) or module_of(value) == module_of(function)
        )
        if is_code or _is_constant(name, value):
            yield value


def _is_constant(name: str, value: Any) -> bool:
    """Only by its name can a constant be told from a counter or a flag that changes with use."""
    return name.isupper() and isinstance(value, _SCALARS | tuple)
