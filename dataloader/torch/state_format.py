"""A `Progress` as plain data and tensors, which `torch.load` accepts by default."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any, cast

import msgspec
import numpy as np
import torch
from torch.utils import data

from dataloader.errors import ConfigError, warn
from dataloader.torch import samplers
from dataloader.torch.progress import Progress
from dataloader.torch.snapshots import Snapshot

VERSION = 2
_ARRAY = "dataloader.numpy"  # the only key of a dict that stands for an array or a numpy scalar
_NAMES = [each.name for each in fields(Progress)]


def dump(progress: Progress, loader: Any) -> dict[str, Any]:
    generators = {  # these are never changed, and are slow to copy
        "globals": _plain(progress.globals),
        "starts": [each and _plain(each) for each in progress.starts],
    }
    rest = _with_snapshots_as(lambda each: _without_numpy(tuple(each)), vars(progress))
    rest = copy.deepcopy({name: rest[name] for name in _NAMES if name not in generators})
    identity = _identity(loader) | {"ranks": samplers.ranks(loader)}
    return {"version": VERSION, "identity": identity, **generators, **rest}


def load(state: Mapping[str, Any], loader: Any) -> Progress:
    keys = {"identity", *_NAMES} - {"dataset"}
    if not (isinstance(state, Mapping) and keys <= state.keys()):
        raise ConfigError(
            f"this is not a state of dataloader.torch.{type(loader).__name__}; pass what its "
            "state_dict() returned. A state that torchdata saved has another format, and cannot "
            "be loaded"
        )
    if state.get("version") == 1:
        state = _from_version_1(state)
    if state.get("version") != VERSION or "dataset" not in state:
        raise ConfigError(
            f"the state has format version {state.get('version')!r}, and this release reads 1 to "
            f"{VERSION}; upgrade dataloader"
        )
    saved = copy.deepcopy({name: state[name] for name in _NAMES})
    progress = Progress(**_with_snapshots_as(lambda each: Snapshot(*_with_numpy(each)), saved))
    for name, ours in _identity(loader).items():
        if (theirs := state["identity"].get(name)) == ours:
            continue
        if not (progress.finished and name in ("length", "sampler")):  # which epochs may change
            raise ConfigError(
                f"the state was saved with {name}={theirs!r}, but this loader has {ours!r}; "
                "build it as the first one was built"
            )
        if name == "sampler":
            progress.sampler = None
    then, now = state["identity"].get("ranks"), samplers.ranks(loader)
    if then and now and then != now and not progress.finished:
        warn(
            f"the state was saved inside an epoch by one of {then} ranks, and there are now {now}, "
            "so the rest of this epoch will repeat or lose samples. Change the number of ranks "
            "between epochs, or use dl.Loader, which resumes on any number"
        )
    return progress


def _from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """It had no `dataset`, and took each snapshot after the last delivered batch."""
    own = state["sampler"]
    workers = zip(state["states"], state["turns"], strict=True)
    return dict(
        state,
        version=2,
        dataset=None,
        sampler=None if own is None else (own, None, False, state["delivered"]),
        states=[each and (*each, turns) for each, turns in workers],
    )


def _with_snapshots_as(kind: Callable[[Any], Any], state: Mapping[str, Any]) -> dict[str, Any]:
    single = {name: state[name] and kind(state[name]) for name in ("dataset", "sampler")}
    return {**state, **single, "states": [each and kind(each) for each in state["states"]]}


def _without_numpy(value: Any) -> Any:
    """A user's state with its arrays as tensors of bytes, since `torch.load` refuses numpy's."""
    is_scalar = isinstance(value, np.generic)
    if (is_scalar or type(value) is np.ndarray) and value.dtype.kind in "biufcmM":
        memory = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        return {_ARRAY: (value.dtype.str, None if is_scalar else value.shape, memory)}
    return _inside(value, _without_numpy)


def _with_numpy(value: Any) -> Any:
    if type(value) is dict and _ARRAY in value:
        kind, shape, memory = value[_ARRAY]
        array = memory.cpu().numpy().view(kind)
        return array[0] if shape is None else array.reshape(shape)
    return _inside(value, _with_numpy)


def _inside(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: change(each) for key, each in value.items()}
    return type(value)(map(change, value)) if type(value) in (list, tuple) else value


def _identity(loader: Any) -> dict[str, Any]:
    """What must be the same in the loader that saves a state and the one that loads it."""
    identity = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    identity["generators"] = len(samplers.generators(loader))
    if isinstance(loader.dataset, data.IterableDataset):
        return identity | {"iterable": True, "num_workers": loader.num_workers}
    identity |= {"iterable": False, "length": None}
    with suppress(TypeError, NotImplementedError):  # a sampler can do without it
        identity["length"] = len(cast(Any, loader.dataset))
    # The innermost, since frameworks wrap it differently when they resume.
    return identity | {"sampler": type(samplers.nested(loader)[-1]).__name__}


def _plain(states: Sequence[Any]) -> list[Any]:
    """The global generators' states without numpy's arrays, which `torch.load` refuses."""
    python, numpy, tensor = states
    numpy = msgspec.to_builtins(numpy, enc_hook=np.ndarray.tolist)
    if isinstance(numpy, dict) and numpy["bit_generator"] == "MT19937":  # as numpy's legacy tuple
        key, position = numpy["state"]["key"], numpy["state"]["pos"]
        numpy = ["MT19937", key, position, numpy["has_gauss"], numpy["gauss"]]
    return [python, numpy, tensor]
