"""From a frozen stream to what a worker reads its lanes with."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

from dataloader.data.adapters import origin
from dataloader.data.batch import Indices
from dataloader.data.dataset import RandomDataset
from dataloader.data.pipeline import Pipeline
from dataloader.data.stages import Stage, is_rowwise
from dataloader.data.streams import (
    PAGES,
    Rearranged,
    Resident,
    is_built_in,
    is_encoded,
    is_sparse,
)
from dataloader.execute.frozen import FrozenPipeline
from dataloader.execute.generators import borrowed_by
from dataloader.execute.rows import index_reader
from dataloader.plan.stream.chains import Chains, Input
from dataloader.plan.stream.indices import ReadByIndex
from dataloader.plan.stream.layout import Reading
from dataloader.plan.stream.shards import Stream
from dataloader.plan.stream.windows import Reporter


def chains_of(
    frozen: FrozenPipeline, pipeline: Pipeline, owned: list[Any], reporter: Reporter
) -> list[Chains]:
    """One for each layout. `pipeline` has its datasets loaded, and `owned` has its generators."""
    spec, sizes, found = frozen.spec, iter(frozen.load("sampling")[0]), []
    for layout, lanes in enumerate(spec.layouts):
        inputs = [
            _input(frozen, number, leaf, reading, next(sizes), layout > 0, reporter)
            for number, (leaf, reading) in enumerate(
                zip(pipeline.leaves(), lanes.readings, strict=True)
            )
        ]
        resolved = pipeline.with_sources(partial(next, iter(inputs)))
        found.append(Chains(resolved, lanes.count, spec.batch_size, spec.seed, owned, reporter))
    return found


def _input(
    frozen: FrozenPipeline,
    number: int,
    leaf: Pipeline,
    reading: Reading,
    sizes: Indices | None,
    as_given: bool,
    reporter: Reporter,
) -> Input:
    def fresh() -> tuple[Any, Sequence[Any]]:
        if isinstance(dataset, Rearranged) or is_built_in(dataset):
            return copy.copy(dataset), ()  # these share nothing that reading changes
        stream, owned = frozen.load(f"source {number}")
        return stream, [*owned, *borrowed_by([origin(stream)], owned)]

    rearranged = isinstance(leaf.source, Rearranged)
    dataset = leaf.source.inner if as_given and rearranged else leaf.source
    if isinstance(dataset, Resident):
        dataset.store, dataset.note = (frozen.store(), number * PAGES), reporter.note
        return Input(reading, read=dataset.next)
    if isinstance(dataset, RandomDataset):
        fetch = ReadByIndex(
            "map", index_reader(dataset, frozen.settings.threads), f"{reading.name}.next"
        )
        return Input(reading, decoding=(fetch,), place=lambda row: f"sample {row['index']}")
    rowwise = is_rowwise(dataset) and not fresh()[1]
    stream = Stream(reading, sizes, fresh, reporter, rowwise, leaf.max_shards, leaf.scope)
    if not is_encoded(dataset):
        return Input(reading, stream, sparse=is_sparse(dataset))
    decoder = dataset._decoder
    return Input(
        reading, stream, decoding=(Stage("map", decoder),), place=decoder.place, sparse=True
    )
