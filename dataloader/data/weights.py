"""A mix's weights over time, and which source has each position."""

import math
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from dataloader.data.batch import Indices
from dataloader.errors import ConfigError, whole_number

MAX_PERIOD = 1_000_000  # shares that need a longer pattern are rounded to millionths
Weights = Mapping[str, float] | Sequence[float]
WeightSteps = list[tuple[int, dict[str, float]]]  # positions, each with the weights from there on


class Pattern(NamedTuple):
    """One period of a mix, in which each source's turns are spread evenly."""

    turns: tuple[int, ...]  # by source
    owners: Indices  # each place's source
    earlier: Indices  # how many turns that source has had before it


class Schedule:
    """`names` are the sources that are ever drawn from, with those of the first weights first."""

    def __init__(
        self, names: Sequence[str], weights: Weights, changes: Mapping[Any, Weights] | None
    ) -> None:
        if not isinstance(changes or {}, Mapping):
            raise ConfigError(f"changes must map positions to weights, got {changes!r}")
        given = {0: _weights_by_name(names, weights)}
        for key, changed in (changes or {}).items():
            in_toml = isinstance(key, str) and re.fullmatch(r"\d+(_\d+)*", key)
            position = int(key) if in_toml else key
            try:
                given[whole_number("a position", position)] = _weights_by_name(names, changed)
            except ConfigError as error:
                raise ConfigError(f"changes[{key!r}]: {error}") from None
        self.steps: WeightSteps = []
        for start, each in sorted(given.items()):
            if not self.steps or _shares(each) != _shares(self.steps[-1][1]):
                self.steps.append((start, each))
        self.names = list(dict.fromkeys(name for _, each in self.steps for name in _shares(each)))
        self.starts = [start for start, _ in self.steps]
        shares = (_shares(each) for _, each in self.steps)
        self._turns = [tuple(each.get(name, 0) for name in self.names) for each in shares]

    def pattern(self, step: int) -> Pattern:
        return _pattern(self._turns[step])


@lru_cache(maxsize=8)
def _pattern(turns: tuple[int, ...]) -> Pattern:
    order = np.concatenate([(np.arange(n) + 0.5) / (n or 1) for n in turns]).argsort(kind="stable")
    owners = np.repeat(np.arange(len(turns)), turns)[order]
    return Pattern(turns, owners, np.concatenate([np.arange(n) for n in turns])[order])


def _weights_by_name(names: Sequence[str], weights: Weights) -> dict[str, float]:
    if not isinstance(weights, Mapping):
        if np.ndim(weights) != 1 or len(weights) != len(names):
            raise ConfigError(f"mix needs one weight for each of {list(names)}, got {weights!r}")
        weights = dict(zip(names, weights, strict=True))
    if weights.keys() != set(names):
        raise ConfigError(f"the weights name {list(weights)}, but the datasets {list(names)}")
    for name, weight in weights.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise ConfigError(f"the weight of {name!r} must be a number from 0 up, got {weight!r}")
    if not any(weights.values()):
        raise ConfigError("mix needs a weight above 0")
    return {name: float(weights[name]) for name in names}


def _shares(weights: Mapping[str, float]) -> dict[str, int]:
    """The smallest whole numbers in the same proportions, for the weights above 0."""
    total = math.fsum(weights.values())
    shares = {name: weight / total for name, weight in weights.items() if weight}
    ratios = [Fraction(share).limit_denominator(MAX_PERIOD) for share in shares.values()]
    period = min(MAX_PERIOD, math.lcm(*(ratio.denominator for ratio in ratios)))
    if not all(ratios):
        period = MAX_PERIOD
    return {name: max(1, round(share * period)) for name, share in shares.items()}


def check_agreement(then: WeightSteps, now: WeightSteps, position: int) -> None:
    """Refuse to resume a mix whose weights would have given other samples before `position`."""

    def past(steps: WeightSteps) -> list[tuple[int, dict[str, int]]]:
        return [(start, _shares(each)) for start, each in steps if start < position]

    if past(then) == past(now):
        return
    steps = {start: each for start, each in then if start < position}
    steps[position] = [each for start, each in now if start <= position][-1]
    steps |= {start: each for start, each in now if start > position}
    shown = {
        start: {n: int(w) if w % 1 == 0 else w for n, w in steps[start].items()} for start in steps
    }
    raise ConfigError(
        f"this state is from a mix that had other weights before its position, {position}. "
        f"To change them from there on, write weights={shown.pop(0)}, changes={shown}"
    )
