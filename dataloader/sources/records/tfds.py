"""What TensorFlow Datasets states in the JSON files beside its shards."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from dataloader.errors import ConfigError
from dataloader.sources.files.file import name_of
from dataloader.sources.files.storage import Storage

_SHARD = re.compile(r"\w+-(?P<split>[\w-]+)\.tfrecord-(?P<number>\d+)-of-(?P<count>\d+)")


def stated(storage: Storage, paths: Sequence[str]) -> tuple[list[int] | None, list[str]]:
    """The samples in each shard and the features that are lists, for shards of one folder."""
    shards = [match for path in paths if (match := _SHARD.fullmatch(name_of(path)))]
    folders = {path.rpartition("/")[0] for path in paths}
    if len(shards) < len(paths) or len(folders) > 1 or "?" in paths[0]:
        return None, []
    info, features = (
        _read(storage, f"{folder}/{name}.json")
        for folder in folders
        for name in ("dataset_info", "features")
    )
    splits = {each.get("name"): each.get("shardLengths", ()) for each in info.get("splits", ())}
    sizes = [
        int(lengths[int(shard["number"])])
        for shard in shards
        if int(shard["number"])
        < len(lengths := splits.get(shard["split"], ()))
        == int(shard["count"])
    ]
    return sizes if len(sizes) == len(paths) else None, list(_lists(features, ""))


def _read(storage: Storage, path: str) -> dict[str, Any]:
    file = storage.file(path)
    try:
        with file.open() as text:
            content = json.load(text)
    except (FileNotFoundError, PermissionError):  # a store may hide what it lacks behind a denial
        return {}
    except ValueError as error:
        raise ConfigError(f"{file!r} is not JSON: {error}. Replace or delete it") from error
    return content if isinstance(content, dict) else {}


def _lists(feature: dict[str, Any], name: str) -> Iterator[str]:
    """A sequence's name stands for all the features inside it."""
    for key, inner in feature.get("featuresDict", {}).get("features", {}).items():
        yield from _lists(inner, f"{name}/{key}" if name else key)
    tensor = feature.get("tensor") or feature.get("audio") or {}
    # An encoded tensor is one string of bytes, whatever its shape.
    is_plain = tensor.get("encoding", "none").lower() == "none"
    if feature.keys() & {"sequence", "video"} or (is_plain and tensor.get("shape")):
        yield name
