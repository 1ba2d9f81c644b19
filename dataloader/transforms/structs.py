"""Hugging Face's image column, in which each image is a struct of `bytes` and `path`."""

import os
from collections.abc import Mapping
from typing import Any

from dataloader.data.fields import is_column
from dataloader.errors import ConfigError, redacted
from dataloader.sources.files.file import is_url
from dataloader.sources.images import FileBytes, read_file

_NAMES = frozenset(["bytes", "path"])


def is_struct(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value) and _NAMES.issuperset(value)


def unwrapped(value: Any) -> Any:
    """An image, a clip or a column, with each struct replaced by its file's bytes.

    In a batch, a column of structs is a struct of columns.
    """
    if isinstance(value, list) and any(isinstance(each, dict | list) for each in value):
        return list(map(unwrapped, value))
    if not is_struct(value):
        return value
    data, path = value.get("bytes"), value.get("path")
    if not (is_column(data) or is_column(path)):
        return _file(data, path)
    count = len(data if is_column(data) else path)
    columns = (each if is_column(each) else [None] * count for each in (data, path))
    return [unwrapped({"bytes": a, "path": b}) for a, b in zip(*columns, strict=True)]


def _file(data: Any, path: Any) -> Any:
    """Beside bytes, the path is only a name. Without them, it is where the file is."""
    has_path = isinstance(path, str) and bool(path)
    if isinstance(data, bytes) and has_path:
        named = FileBytes(data)
        named.path = redacted(path) if is_url(path) else path
        return named
    if isinstance(data, bytes | bytearray | memoryview):
        return data
    if not has_path:
        raise ValueError("the image is null: it has neither bytes nor a path")
    if is_url(path):  # a row must not decide which hosts are called
        raise ConfigError(
            f"the image {redacted(path)!r} has no bytes, and its URL is not fetched. Fetch it "
            "with .map(f), or save the dataset with its images embedded"
        )
    if not os.path.isfile(path):
        raise ValueError(f"the image has no bytes, and there is no file {os.path.abspath(path)!r}")
    return read_file(path)
