"""The plan for a random dataset: a batch is a slice of the sampler's indices."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from dataloader.data.batch import Indices
from dataloader.data.columns import Lists, offsets_of
from dataloader.data.context import Scope
from dataloader.data.failure import Failure
from dataloader.plan.interface import Needed, Plan, Planned, no_such_batch
from dataloader.plan.orders import MAX_INDICES, Cut, Need, Order, Sample, cut_of
from dataloader.plan.samplers import SeekableSampler
from dataloader.plan.shares import Share, Span
from dataloader.plan.spec import Spec

BLOCK = 1 << 16  # indices computed at once, which takes about a millisecond


class SampledPlan(Plan):
    """It learns what a user's sampler gives in each epoch."""

    def _sampled(self, epoch: int, share: Share) -> Any:
        """That, or a `Failure`, or what is `Needed`."""
        self.learnt.use(epoch, share)
        answer = self.learnt.setdefault(epoch, None)
        return Needed([Sample(epoch)]) if answer is None else answer

    def learn(self, need: Need, answer: Any) -> None:
        assert isinstance(need, Sample)
        if need.epoch in self.learnt:
            self.learnt[need.epoch] = answer

    def retry(self, share: Share) -> None:
        for epoch in self.learnt.used_by(share):
            if isinstance(self.learnt[epoch], Failure):
                del self.learnt[epoch]


class IndexedPlan(SampledPlan):
    """Without a seekable sampler, it needs each epoch's indices in full."""

    def __init__(self, spec: Spec, sampler: SeekableSampler | None) -> None:
        super().__init__()
        assert spec.size is not None
        self._spec, self._size, self._sampler = spec, spec.size, sampler
        self._block = lru_cache(maxsize=64)(self._compute_block)

    def orders(self, share: Share, numbers: range, ahead: int = 0) -> Planned:
        size, batch_size = self._size, self._spec.batch_size
        if numbers.start >= share.end(size, batch_size):
            return no_such_batch(share, numbers.start)
        start = share.start(numbers.start, batch_size)
        if self._spec.repeat:
            cut = Cut(share.epoch + start // size, start % size, batch_size)
        else:
            cut = cut_of(share, start, batch_size, size)
        # A run has only batches that lie wholly inside the epoch. Any other goes alone.
        stride = numbers.step * share.world_size * batch_size
        inside = min((size - start - batch_size) // stride + 1, MAX_INDICES // batch_size)
        numbers = numbers[: max(1, inside)]
        if not cut.count:
            slices = [(size - 1, 1)]
        elif stride == batch_size:
            slices = [(cut.start, cut.count * len(numbers))]
        else:
            slices = [(cut.start + at * stride, cut.count) for at in range(len(numbers))]
        indices = self._indices(share, cut.epoch, slices)
        if not isinstance(indices, bytes):
            return indices
        return [Order(Span.of(share, numbers), None, cut, stride * (len(numbers) > 1), indices)]

    def _indices(
        self, share: Share, epoch: int, slices: list[tuple[int, int]]
    ) -> bytes | Needed | Failure:
        """The indices in these (start, count) slices. The last may run on into later epochs."""
        parts = []
        for start, left in slices:
            while left:
                if self._sampler:
                    part = self._block(epoch, start // BLOCK)[start % BLOCK :][:left]
                else:
                    if isinstance(indices := self._sampled(epoch, share), Failure | Needed):
                        return indices
                    part = indices[start : min(start + left, self._size)]
                parts.append(part.tobytes())
                start, left = start + len(part), left - len(part)
                if start == self._size:
                    epoch, start = epoch + 1, 0
        return b"".join(parts)

    def _compute_block(self, epoch: int, block: int) -> Indices:
        assert self._sampler
        return self._sampler._between(epoch, block * BLOCK, min((block + 1) * BLOCK, self._size))


def run_sampler(
    spec: Spec, sampler: Any, owned: Sequence[Any], epoch: int
) -> Indices | Lists | Failure:
    """The answer to a `Sample`: a user's sampler's indices, or its batches, checked."""
    try:
        with Scope((b"sampler", spec.seed, epoch)) as scope:
            scope.seed(owned)
            return (_batches if spec.grouped else _indices)(spec, sampler, epoch)
    except Exception as error:
        return Failure.of(error, type(sampler).__name__, f"epoch {epoch}")


def _indices(spec: Spec, sampler: Any, epoch: int) -> Indices:
    indices, size = _as_array(sampler.indices(epoch)), spec.identity["sampler_size"]
    if indices.shape != (size,) or (size and indices.dtype.kind not in "iu"):
        raise ValueError(
            f"indices() must give size() = {size} integers, "
            f"but gave {indices.dtype} of shape {indices.shape}"
        )
    return _inside(spec, indices)


def _batches(spec: Spec, sampler: Any, epoch: int) -> Lists:
    batches = [_as_array(batch) for batch in sampler.batches(epoch)]
    for number, batch in enumerate(batches):
        if batch.ndim != 1 or not 0 < len(batch) <= MAX_INDICES or batch.dtype.kind not in "iu":
            raise ValueError(
                f"batches() must give lists of 1 to {MAX_INDICES:,} integers, but batch {number} "
                f"is {batch.dtype} of shape {batch.shape}"
            )
    if spec.size not in (None, len(batches)):
        raise ValueError(f"num_batches() is {spec.size}, but batches() gave {len(batches)}")
    indices = np.concatenate([np.empty(0, np.int64), *batches], dtype=np.int64)
    return Lists(_inside(spec, indices), offsets_of(np.array(list(map(len, batches)))), False)


def _as_array(given: Any) -> Any:
    return np.array(given if hasattr(given, "__len__") else list(given))


def _inside(spec: Spec, indices: Indices) -> Indices:
    samples = spec.identity["size"]
    if len(outside := indices[(indices < 0) | (indices >= samples)]):
        raise IndexError(f"index {outside[0]} is outside a dataset of {samples} samples")
    return indices.astype(np.int64, copy=False)
