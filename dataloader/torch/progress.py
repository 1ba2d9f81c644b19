"""How far an epoch has come: enough to draw its indices again, and pass over those delivered."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import msgspec
import numpy as np
import torch

from dataloader.data.context import get_globals, set_globals
from dataloader.errors import ConfigError

VERSION = 1


@dataclass
class Progress:
    """It is saved as plain data and tensors, which `torch.load` accepts by default."""

    globals: list[Any]  # the global generators, before the epoch was started
    generators: list[torch.Tensor]  # the loader's and its samplers', likewise
    seed: int = 0  # torch's base seed
    epoch: int = -1  # among those of the same persistent workers; -1 before the first
    finished: bool = False
    shuffler: torch.Tensor | None = None  # torch's global generator when saved, if it shuffles
    # Of a map-style dataset:
    delivered: int = 0  # batches, without a gap
    beyond: list[int] = field(default_factory=list)  # delivered after a gap
    sampler: Any = None  # a stateful sampler's state, after `delivered` batches
    # Of an iterable one, by worker:
    turns: list[int] = field(default_factory=list)  # batches delivered
    states: list[Any] = field(default_factory=list)  # a stateful dataset's, after those
    starts: list[Any] = field(default_factory=list)  # its global generators as the epoch began
    slot: int = 0  # whose turn is next

    def count(self) -> int:
        """The batches delivered."""
        return self.delivered + len(self.beyond) + sum(self.turns)

    def copy(self) -> "Progress":
        return Progress(**vars(self))

    def after_batch(self, number: int, sampler_states: Mapping[int, Any]) -> "Progress":
        after, beyond = self.copy(), {*self.beyond, number}
        while after.delivered in beyond:
            beyond.remove(after.delivered)
            after.sampler = sampler_states.get(after.delivered)
            after.delivered += 1
        after.beyond = sorted(beyond)
        return after

    def after_turn(self, slot: int, number: int, state: Any) -> "Progress":
        after = self.copy()
        after.turns, after.states, after.slot = list(self.turns), list(self.states), slot + 1
        after.turns[slot], after.states[slot] = number + 1, state
        return after

    def rewind(self, owned: Sequence[torch.Generator]) -> None:
        """Put these generators and the global ones back as they were before the epoch."""
        set_globals(self.globals)
        self.rewind_owned(owned)

    def rewind_owned(self, owned: Sequence[torch.Generator]) -> None:
        for generator, state in zip(owned, self.generators, strict=True):
            generator.set_state(state.cpu())

    def save(self, identity: dict[str, Any]) -> dict[str, Any]:
        plain = {  # these are never changed, and are slow to copy
            "globals": _plain(self.globals),
            "starts": [states and _plain(states) for states in self.starts],
        }
        rest = copy.deepcopy({k: v for k, v in vars(self).items() if k not in plain})
        return {"version": VERSION, "identity": identity, **plain, **rest}

    @classmethod
    def load(cls, state: Mapping[str, Any], identity: dict[str, Any]) -> "Progress":
        names = [each.name for each in fields(cls)]
        known = isinstance(state, Mapping) and {"identity", *names} <= state.keys()
        if not known or state.get("version") != VERSION:
            raise ConfigError(
                f"this is not a version {VERSION} state of dataloader.torch.DataLoader; "
                "pass what its state_dict() returned"
            )
        for name, ours in identity.items():
            if state["finished"] and name in ("length", "sampler"):
                continue  # they may change between epochs
            if (saved := state["identity"].get(name)) != ours:
                raise ConfigError(
                    f"the state was saved with {name}={saved!r}, but this loader has {ours!r}; "
                    "build it as the first one was built"
                )
        return cls(**{name: copy.deepcopy(state[name]) for name in names})


def _plain(states: Sequence[Any]) -> list[Any]:
    """The global generators' states without numpy's arrays, which `torch.load` refuses."""
    python, numpy, tensor = states
    numpy = msgspec.to_builtins(numpy, enc_hook=np.ndarray.tolist)
    if isinstance(numpy, dict) and numpy["bit_generator"] == "MT19937":  # as numpy's legacy tuple
        key, position = numpy["state"]["key"], numpy["state"]["pos"]
        numpy = ["MT19937", key, position, numpy["has_gauss"], numpy["gauss"]]
    return [python, numpy, tensor]


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def samplers(loader: Any) -> list[Any]:
    """From the outermost inwards."""
    found = [loader._index_sampler]
    for outer in found:
        for name in ("batch_sampler", "sampler"):  # Accelerate's shard wraps a batch sampler
            inner = getattr(outer, name, None)
            if inner is not None and not any(inner is each for each in found):
                found.append(inner)
    return found


def _drawers(loader: Any) -> list[Any]:
    """Accelerate's seedable sampler makes its generator late, and seeds it again at each epoch."""
    found = [each for each in samplers(loader) if hasattr(each, "generator")]
    return [each for each in found if type(each).__name__ != "SeedableRandomSampler"]


def generators(loader: Any) -> list[torch.Generator]:
    owned = [owner.generator for owner in (loader, *_drawers(loader))]
    return list({id(each): each for each in owned if isinstance(each, torch.Generator)}.values())


def shuffler(loader: Any) -> torch.Tensor | None:
    """The state of torch's global generator, if a sampler draws from it."""
    shuffles = any(each.generator is None for each in _drawers(loader))
    return torch.get_rng_state() if shuffles else None


def snapshot(owned: Sequence[torch.Generator]) -> Progress:
    """The start of an epoch, with the generators as they are now."""
    return Progress(get_globals(), [each.get_state() for each in owned])
