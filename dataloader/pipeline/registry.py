"""Names for datasets, transforms and samplers, so that configs can build them."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

from dataloader.errors import ConfigError, nearest

Factory = Callable[..., Any]
F = TypeVar("F", bound=Factory)
_factories: dict[str, Factory] = {}


def register(name: str) -> Callable[[F], F]:
    """Decorate a dataset, transform or sampler class, or a function that builds one."""
    if not isinstance(name, str) or not name or ":" in name:
        raise ConfigError(f'register needs a name without ":", as in @register("x"); got {name!r}')

    def add(factory: F) -> F:
        # The same definition may come again, as when a notebook cell is rerun.
        if _path(_factories.get(name, factory)) != _path(factory):
            raise ConfigError(f"{name!r} already names {_path(_factories[name])}; choose another")
        _factories[name] = factory
        return factory

    return add


def _path(factory: Factory) -> str:
    return f"{factory.__module__}:{getattr(factory, '__qualname__', factory)}"


def find(name: str) -> Factory:
    """The factory registered as `name`, or the one at "module:attribute"."""
    if ":" in name:
        try:
            factory: Factory = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigError(f"cannot load {name!r}: {error}") from error
        return factory
    if name not in _factories:
        raise ConfigError(f"nothing is registered as {name!r}; {nearest(name, _factories)}")
    return _factories[name]


def create(name: str, /, **params: Any) -> Any:
    """Build what is registered as `name`."""
    factory = find(name)
    signature = inspect.signature(factory)
    known = signature.parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        for key in params:
            if key not in known:
                raise ConfigError(f"{name} has no parameter {key!r}; {nearest(key, known)}")
    try:
        signature.bind(**params)
    except TypeError as error:
        raise ConfigError(f"{name}: {error}") from None
    return factory(**params)
