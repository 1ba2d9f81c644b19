"""Names for datasets, transforms and samplers, so that configs can build them."""

import inspect
import logging
import pkgutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

from dataloader.errors import ConfigError, nearest

Factory = Callable[..., Any]
F = TypeVar("F", bound=Factory)
ENTRY_POINTS = "dataloader.registry"
# Given by path, so that a module is imported only when its name is used.
_BUILT_IN = {
    "bucket": "dataloader.plan.weighted:BucketSampler",
    "random": "dataloader.plan.samplers:RandomSampler",
    "sequential": "dataloader.plan.samplers:SequentialSampler",
    "weighted": "dataloader.plan.weighted:WeightedSampler",
    "arrays": "dataloader.sources.arrays:Arrays",
    "csv": "dataloader.sources.tables.csv:CSV",
    "hive": "dataloader.sources.tables.hive:Hive",
    "image_folder": "dataloader.sources.images:ImageFolder",
    "jsonl": "dataloader.sources.tables.jsonl:JSONL",
    "libsvm": "dataloader.sources.libsvm:LibSVM",
    "mix": "dataloader.sources.derived.mix:mix",
    "mnist": "dataloader.sources.mnist:MNIST",
    "random_one_hot": "dataloader.sources.producers:RandomOneHot",
    "raw_file": "dataloader.sources.producers:RawFile",
    "recordio": "dataloader.sources.records.recordio:RecordIO",
    "tokens": "dataloader.sources.text.tokens:Tokens",
    "webdataset": "dataloader.sources.records.webdataset:WebDataset",
    "center_crop": "dataloader.transforms.geometry:CenterCrop",
    "channels_first": "dataloader.transforms.geometry:ChannelsFirst",
    "decode_image": "dataloader.transforms.decoding:DecodeImage",
    "normalize": "dataloader.transforms.tensors:Normalize",
    "pad": "dataloader.transforms.tensors:Pad",
    "random_crop": "dataloader.transforms.geometry:RandomCrop",
    "random_horizontal_flip": "dataloader.transforms.geometry:RandomHorizontalFlip",
    "random_resized_crop": "dataloader.transforms.geometry:RandomResizedCrop",
    "resize": "dataloader.transforms.geometry:Resize",
}
# Users' programs may have registered these names before we had them. Theirs then win.
_NEWER = {
    "apply": "dataloader.transforms.foreign:Apply",
    "budget": "dataloader.plan.weighted:BudgetSampler",
    "concat": "dataloader.sources.derived.concat:concat",
    "text": "dataloader.sources.text.lines:Text",
    "tfrecord": "dataloader.sources.records.tfrecord:TFRecord",
    "tokenize": "dataloader.transforms.text:Tokenize",
    "wrap": "dataloader.sources.wrapped:wrap",
}
_factories: dict[str, Factory] = {}


def register(name: str) -> Callable[[F], F]:
    """Decorate a dataset, transform or sampler class, or a function that builds one."""
    if not isinstance(name, str) or not name or ":" in name:
        raise ConfigError(f'register needs a name without ":", as in @register("x"); got {name!r}')

    def add(factory: F) -> F:
        # The same definition may come again, as when a notebook cell is rerun.
        holder = _BUILT_IN.get(name) or _path(_factories.get(name, factory))
        if holder != _path(factory):
            raise ConfigError(f"{name!r} already names {holder}; choose another")
        _factories[name] = factory
        return factory

    return add


def _path(factory: Factory) -> str:
    return f"{factory.__module__}:{getattr(factory, '__qualname__', factory)}"


def find(name: str) -> Factory:
    """The factory registered as `name`, or the one at "module:attribute"."""
    path = _BUILT_IN.get(name, name)
    if name in _NEWER:
        _load_plugins()
        path = name if name in _factories else _NEWER[name]
    if ":" in path:
        try:
            factory: Factory = pkgutil.resolve_name(path)
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigError(f"cannot load {name!r}: {error}") from error
        return factory
    if name not in _factories and name not in names():
        raise ConfigError(f"nothing is registered as {name!r}; {nearest(name, names())}")
    return _factories[name]


def names() -> list[str]:
    """All that is registered, including by other packages."""
    _load_plugins()
    return sorted({*_BUILT_IN, *_NEWER, *_factories})


@cache
def _load_plugins() -> None:
    from importlib.metadata import entry_points  # slow to import

    for entry in entry_points(group=ENTRY_POINTS):
        try:
            if callable(loaded := entry.load()):  # else a module, which has used `register`
                register(entry.name)(loaded)
        except Exception as error:
            logging.getLogger("dataloader").warning("cannot load %s: %r", entry.value, error)


def signature(factory: Factory) -> inspect.Signature:
    with suppress(NameError, AttributeError, TypeError):  # annotations meant for checkers only
        return inspect.signature(factory, eval_str=True)
    return inspect.signature(factory)


def parameters(factory: Factory) -> Mapping[str, inspect.Parameter]:
    return signature(factory).parameters


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union. msgspec refuses many unions, so they are tried one at a time."""
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def create(name: str, /, **params: Any) -> Any:
    """Build what is registered as `name`."""
    factory = find(name)
    known = parameters(factory)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        for key in params:
            if key not in known:
                raise ConfigError(f"{name} has no parameter {key!r}; {nearest(key, known)}")
    try:
        signature(factory).bind(**params)
    except TypeError as error:
        raise ConfigError(f"{name}: {error}") from None
    return factory(**params)
