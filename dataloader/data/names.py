"""Methods of our base classes that give way to a user's own use of the same name.

Users' datasets had a `split` or a `__len__` before our base classes did. Python would let ours
hide one that comes from a later base class or from `__getattr__`, and a dataclass would take ours
for a field's default.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper
from types import MethodType
from typing import Any, TypeVar, cast

from dataloader.data.authorship import is_ours

F = TypeVar("F", bound=Callable[..., Any])


class _Fallback:
    """Gives the user's member of its name if there is one, else `method`, else raises `advice`."""

    def __init__(self, method: Any = None, advice: str = "") -> None:
        self._method, self._advice = method, advice
        # To tools that list a class's members, it is that method, or else nothing of ours.
        self.__module__ = ""
        if method:
            update_wrapper(self, method)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._method(*arguments, **keywords)

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, kind: type) -> Any:
        if definers := _definers(kind, self._name):
            # Only those that come after ours: an earlier one may have led here through super().
            ours = next(k for k in kind.__mro__ if vars(k).get(self._name) is self)
            if later := [k for k in definers if kind.__mro__.index(k) > kind.__mro__.index(ours)]:
                found = vars(later[0])[self._name]
                return found.__get__(instance, kind) if hasattr(found, "__get__") else found
        elif instance is not None and hasattr(kind, "__getattr__") and self._name[0] != "_":
            with suppress(AttributeError, KeyError):
                # If it leads to another of our datasets, that one's verb would bypass this one.
                if not is_our_method(found := kind.__getattr__(instance, self._name)):
                    return found
        if self._method is None or (instance is None and _is_field(kind, self._name)):
            raise AttributeError(self._advice or self._name)
        return self._method.__get__(instance, kind)


def fallback(method: F) -> F:
    """Decorate a method that is used only if the user's class has nothing of its name."""
    return cast(F, _Fallback(method))


def missing(advice: str) -> Any:
    """In place of a method that users look for: an `AttributeError` that says what to use."""
    return _Fallback(advice=advice)


def advice_on(kind: type, name: str) -> str | None:
    """If the class has a fallback of that name, the text of its `AttributeError`."""
    found = (vars(each).get(name) for each in kind.__mro__)
    return next((each._advice or name for each in found if isinstance(each, _Fallback)), None)


def is_our_method(value: Any) -> bool:
    return isinstance(value, MethodType) and is_ours(value.__func__)


def has_own(dataset: Any, name: str) -> bool:
    """Whether the dataset has something of its own in place of a fallback."""
    return name in getattr(dataset, "__dict__", ()) or bool(_definers(type(dataset), name))


def _definers(kind: type, name: str) -> list[type]:
    return [each for each in kind.__mro__ if name in vars(each) and _is_real(each, name)]


def _is_real(kind: type, name: str) -> bool:
    """Whether the class's member is a user's own, and works.

    An abstract method does not, and neither does `__getitem__` in torch's base class, which raises.
    """
    found = vars(kind)[name]
    return not (
        isinstance(found, _Fallback)
        or is_ours(kind)
        or getattr(found, "__isabstractmethod__", False)
        or (kind.__module__, kind.__name__) == ("torch.utils.data.dataset", "Dataset")
    )


def _is_field(kind: type, name: str) -> bool:
    return any(name in getattr(each, "__annotations__", ()) for each in kind.__mro__)
