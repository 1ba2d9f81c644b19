"""`dataset.cache()`: the first stages' result for each sample is computed once, then looked up."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dataloader.data import fields, joining, stages
from dataloader.data.batch import Indices
from dataloader.data.context import Key, Scope
from dataloader.data.draws import states_of
from dataloader.data.fields import Ragged, Samples
from dataloader.data.stages import Stage, StageFailure
from dataloader.data.timing import Stopwatch
from dataloader.errors import ConfigError
from dataloader.execute.rows import Rows
from dataloader.execute.store import SharedStore


class Cache:
    def __init__(
        self,
        store: SharedStore,
        before: Sequence[Stage],
        after: Sequence[Stage],
        owned: Sequence[Any],
    ) -> None:
        self._store, self._before, self._owned = store, before, owned
        self._must_copy = not all(stage.declares("_reads_only") for stage in after)

    def read(
        self, source: Rows, rows: Indices, key: Key, watch: Stopwatch, reading: str
    ) -> Samples:
        indices = source.indices(rows)
        assert indices is not None
        parts: list[Any] = [self._store.get(index) for index in indices.tolist()]
        if missing := [at for at, part in enumerate(parts) if part is None]:
            fresh = self._compute(source, rows[missing], key, watch, reading)
            for row, at in enumerate(missing):
                parts[at] = _one(fresh, row)
                self._store.put(int(indices[at]), parts[at])
        samples = joining.join(parts)
        return fields.copied(samples) if self._must_copy else samples

    def _compute(
        self, source: Rows, rows: Indices, key: Key, watch: Stopwatch, reading: str
    ) -> Samples:
        before = states_of(self._owned)
        watch.lap("cache")
        with Scope(key) as scope:  # its own, to keep what it allocates out of the slab
            try:
                samples = fields.unshare(source.read(rows))
                watch.lap(reading)
                samples = stages.apply(self._before, samples, watch)
            except StageFailure as failure:
                failure.row = None  # it counts only the missing rows
                raise
        if scope.key_read:
            raise StageFailure("cache") from ConfigError(
                "a mix has other samples in each epoch, and .cache() would repeat the first "
                "epoch's. Leave out .cache()"
            )
        if scope.generator is not None or states_of(self._owned) != before:
            raise StageFailure("cache") from ConfigError(
                "the dataset or a transform before .cache() drew random numbers, which every "
                "epoch would then repeat. Put .cache() before it"
            )
        return samples


def _one(samples: Samples, row: int) -> Samples:
    """One sample, in a form that `join` makes into what the batch would have been."""
    if isinstance(samples, list):
        return [samples[row]]

    def pick(leaf: Any) -> Any:
        if type(leaf) is Ragged:
            return leaf[row][None]
        return leaf[row : row + 1] if isinstance(leaf, list) or np.ndim(leaf) else leaf

    return fields.map_leaves(pick, samples)
