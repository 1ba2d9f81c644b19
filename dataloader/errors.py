"""Errors, sorted by who must act."""

import difflib
import importlib
import numbers
import re
import sys
import warnings
from collections.abc import Iterable
from typing import Any


class Error(Exception):
    """The base of everything that this library raises."""


class ConfigError(Error, ValueError):
    """Something that you passed is wrong."""


class DataError(Error):
    """A dataset or transform failed. The original exception is the `__cause__`."""

    def __init__(self, message: str, stage: str | None = None, index: int | None = None) -> None:
        super().__init__(message)
        self.stage = stage
        self.index = index


class ServiceError(Error):
    """A process or the network failed."""


class WaitTimeout(ServiceError, TimeoutError):
    """A client's `timeout` passed. Nothing is lost, and the call can be repeated."""


def whole_number(name: str, value: object, least: int = 0) -> int:
    """Return `value` as an int, or say why argument `name` cannot take it."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        if least <= int(value) < 2**63:
            return int(value)
        if int(value) >= least:
            raise ConfigError(f"{name} must be below 2**63, got {value!r}")
    raise ConfigError(f"{name} must be a whole number of at least {least}, got {value!r}")


def flag(name: str, value: object) -> bool:
    """Return `value` as a bool. Text such as "false" would be taken for true."""
    if value not in (True, False):
        raise ConfigError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def seconds(name: str, value: object) -> float:
    """Return `value` as a duration, or say why argument `name` cannot take it."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) > 0:
        return float(value)
    raise ConfigError(f"{name} must be a number of seconds above 0, got {value!r}")


def byte_count(name: str, value: int | str) -> int:
    """A number of bytes, or text such as "500MB" or "2 GiB"."""
    if not isinstance(value, str):
        return whole_number(name, value, 1)
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt])(i?)b?", value.strip().lower())):
        raise ConfigError(f'{name} must be a number of bytes or text such as "2GB", got {value!r}')
    unit = (1024 if match[3] else 1000) ** (1 + "kmgt".index(match[2]))
    return whole_number(name, int(float(match[1]) * unit), 1)


def nearest(name: str, valid: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = sorted(valid)
    listing = f"valid names: {', '.join(names) or 'none'}"
    close = difflib.get_close_matches(name.lower(), names, n=1)
    return f"did you mean {close[0]!r}? ({listing})" if close else listing


def redacted(text: str) -> str:
    """Text whose URLs have lost their logins and queries, where credentials travel."""
    # A password may have a slash in it, and a port is no password.
    text = re.sub(r"://(?:[^/\s:]*:(?!\d+/)(?:(?!://)\S)*|[^/\s]*)@", "://***@", text)
    # A query may have spaces in it, and a wildcard is no query.
    return re.sub(r"(://[^?]*?\?)(?![*?]*[./])(?:.*&(?=[\w-]+=))?\S+", r"\1***", text)


def warn(text: str) -> None:
    """A warning that points at the user's line, however deep in this library it arises."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("dataloader."):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, stacklevel=level)


def require(module: str, extra: str) -> Any:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"this needs {module}, from the {extra!r} extra ({error}). In a clone of dataloader, "
            f'run: pip install ".[{extra}]"'
        ) from error
