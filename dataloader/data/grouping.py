"""Batches of similar lengths, each as large as a budget allows."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from dataloader.data.batch import Array
from dataloader.errors import ConfigError


@dataclass(frozen=True)
class Measure:
    """The function of a `batch_by` stage: it gives a sample's length, and the sample."""

    length: Callable[[Any], Any]
    budget: float

    def __post_init__(self) -> None:
        if not callable(self.length):
            raise ConfigError(f".batch_by() needs a function of a sample, got {self.length!r}")
        check_budget(self.budget)

    def fingerprint(self) -> str:
        return f"{self.budget:g}"

    def __call__(self, sample: Any) -> tuple[float, Any]:
        if self.length is len and isinstance(sample, dict):
            raise ConfigError('len counts its fields; write lambda sample: len(sample["..."])')
        given = self.length(sample)
        try:
            length = float(given)
        except (TypeError, ValueError):
            raise TypeError(
                f"the length function must return a number, got {given!r:.80}"
            ) from None
        if not 0 <= length <= self.budget:
            raise ValueError(
                f"its length is {length:g}, and the budget {self.budget:g}. Raise the budget, cut "
                "such samples with .map(f) or drop them with .filter(f)"
            )
        return length, sample


def check_budget(budget: float) -> None:
    if isinstance(budget, bool) or not isinstance(budget, Real) or not 0 < float(budget) < 2**63:
        raise ConfigError(f"budget must be a number above 0, got {budget!r}")


def batch_ends(descending: Array, budget: float) -> list[int]:
    """Where to cut samples of these lengths, so that each count x longest is within the budget."""
    ends = [0]
    while ends[-1] < len(descending):
        count = int(budget // (descending.item(ends[-1]) or 1))
        ends.append(min(ends[-1] + max(1, count), len(descending)))
    return ends[1:]
