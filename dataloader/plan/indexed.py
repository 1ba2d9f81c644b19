"""Planners turn a cut into an order, or say what must be found out first. They do no I/O."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from dataloader.data.batch import Indices
from dataloader.data.context import Scope
from dataloader.data.failure import Failure
from dataloader.plan.interface import Need, Order, Plan, Sample
from dataloader.plan.samplers import Sampler, SeekableSampler
from dataloader.plan.spec import Spec
from dataloader.plan.steps import Cut

BLOCK = 1 << 14  # indices computed at once: under a millisecond, and they stay in the CPU's cache


class Planner(ABC):
    @abstractmethod
    def plan(self, cut: Cut, ahead: int = 0) -> Plan:
        """`ahead` is how many samples after this cut will be wanted soon."""

    @abstractmethod
    def learn(self, need: Need, answer: Any) -> None:
        """Take the answer to a need that `plan` gave."""

    @abstractmethod
    def retry(self, epoch: int) -> None:
        """Drop the failures learnt in an epoch, since they may have been passing ones."""

    @abstractmethod
    def forget(self, epoch: int) -> bool:
        """Drop what was learnt of an epoch, and say whether there was anything."""


class IndexPlanner(Planner):
    """For random datasets. Without a seekable sampler, it asks for each epoch's indices."""

    def __init__(self, spec: Spec, sampler: SeekableSampler | None) -> None:
        assert spec.size is not None
        self._spec, self._size, self._sampler = spec, spec.size, sampler
        self._epochs: dict[int, Indices | Failure | None] = {}
        self._block = lru_cache(maxsize=256)(self._compute_block)

    def plan(self, cut: Cut, ahead: int = 0) -> Plan:
        epoch, start, left = cut.epoch, cut.start, cut.count
        if left == 0:
            start, left = self._size - 1, 1
        if not 0 <= start <= self._size - (1 if self._spec.repeat else left):
            return Failure(f"{cut} is outside an epoch of {self._size} samples", service=True)
        parts = []
        while left:
            if self._sampler:
                part = self._block(epoch, start // BLOCK)[start % BLOCK :][:left]
            elif (indices := self._epochs.setdefault(epoch, None)) is None:
                return [Sample(epoch)]
            elif isinstance(indices, Failure):
                return indices
            else:
                part = indices[start : min(start + left, self._size)]
            parts.append(part.tobytes())
            start, left = start + len(part), left - len(part)
            if start == self._size:
                epoch, start = epoch + 1, 0
        return Order(cut, b"".join(parts))

    def _compute_block(self, epoch: int, block: int) -> Indices:
        assert self._sampler
        return self._sampler._between(epoch, block * BLOCK, min((block + 1) * BLOCK, self._size))

    def learn(self, need: Need, answer: Indices | Failure) -> None:
        assert isinstance(need, Sample)
        if need.epoch in self._epochs:
            self._epochs[need.epoch] = answer

    def retry(self, epoch: int) -> None:
        if isinstance(self._epochs.get(epoch), Failure):
            self.forget(epoch)

    def forget(self, epoch: int) -> bool:
        known = epoch in self._epochs
        self._epochs.pop(epoch, None)
        return known


def run_sampler(
    spec: Spec, sampler: Sampler, owned: Sequence[Any], epoch: int
) -> Indices | Failure:
    """The answer to a `Sample`: a user's sampler's indices, checked."""
    size, samples = spec.identity["sampler_size"], spec.identity["size"]
    try:
        with Scope((b"sampler", spec.seed, epoch)) as scope:
            scope.seed(owned)
            result = sampler.indices(epoch)
            indices = np.array(result if hasattr(result, "__len__") else list(result))
        if indices.shape != (size,) or (size and indices.dtype.kind not in "iu"):
            raise ValueError(
                f"indices() must give size() = {size} integers, "
                f"but gave {indices.dtype} of shape {indices.shape}"
            )
        if len(outside := indices[(indices < 0) | (indices >= samples)]):
            raise IndexError(f"index {outside[0]} is outside a dataset of {samples} samples")
    except Exception as error:
        return Failure.of(error, type(sampler).__name__, f"epoch {epoch}")
    return indices.astype(np.int64, copy=False)
