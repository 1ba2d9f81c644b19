"""Choosing a stream's layout, from the pipeline alone: never from the host or the workers.

`lay_out` has three cases:

1. The pipeline filters, packs, cycles or mixes. Its lanes then do real work, so there are up to 64,
   and several may share a shard.
2. Otherwise up to 8 lanes each read whole shards, a batch at a time. This is the *plain* layout.
3. A shuffled built-in stream is mixed more widely than that. Its plain layout is kept as a second
   one, for states of version 1.

Every number here decides the order of samples, and so what a checkpoint means.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from msgspec.structs import replace as changed

from dataloader.data.adapters import origin, size_of
from dataloader.data.batch import Indices
from dataloader.data.context import digest_text
from dataloader.data.dataset import RandomDataset, StreamDataset
from dataloader.data.pipeline import Mixture, Pipeline
from dataloader.data.streams import (
    Joining,
    PackedStream,
    Prefetching,
    Strata,
    can_skip,
    has_state,
    is_built_in,
)
from dataloader.errors import ConfigError, whole_number
from dataloader.plan.stream.layout import Lanes, Reading

MEMORY = 1 << 30
# Where samples go through unchanged, lanes only read, and few are enough.
PLAIN_LANES, PLAIN_MIXED = 8, 4
MIN_WINDOW, WINDOW_BATCHES = 1024, 8
# Where lanes do the work, there are enough for many workers and ranks.
LANES, MIN_INPUTS = 64, 2048
BLOCK = 32
SHUFFLED = 1 << 16  # the most samples of files that the lanes' windows hold together
UNBOUNDED = 1 << 62
OPEN_SHARDS, MAX_MIXED = 64, 16  # in all lanes together, and in one
LIGHT_SHARDS, LIGHT_BLOCK = 512, 8  # where an open shard costs little: more, in smaller blocks
STRATA = 8  # for each lane
MAX_STRATIFIED = 2 << 30  # bytes in a table's shard; a stratum that starts in it reads up to there
RESIDENT_WINDOW = 8 << 20  # bytes; it only spreads the cost of a call over many rows
SizesOf = Callable[[Any], tuple[int | None, Any]]  # as `stream_sizes`


@dataclass
class Layout:
    pipeline: Pipeline  # with each dataset in the form in which it is read
    lanes: Lanes
    sizes: list[Indices | None]  # of each reading's shards
    size: int | None  # samples in an epoch
    first: Lanes | None = None  # the layout that states of version 1 mean, if it is another


def lay_out(pipeline: Pipeline, batch_size: int, shuffle: bool, seed: int) -> Layout:
    sizes_of = _once_each(stream_sizes)  # a user's `shard_size` may open the shard
    if _is_in_order(pipeline) and not shuffle:
        pipeline = replace(pipeline, lanes=pipeline.lanes or 1)
    if pipeline.recounted:
        count = _lane_count(pipeline, sizes_of)
        chooser = Chooser(sizes_of, count, len(pipeline.leaves()), True, pipeline.packs)
        direct = not pipeline.in_lanes or not pipeline.cycled
        resolved = chooser.resolve(pipeline, batch_size if direct else 1, shuffle, seed)
        readings = tuple(chooser.readings)
        marked = bool(
            pipeline.in_lanes or readings[0].shards or isinstance(pipeline.source, Mixture)
        )
        lanes = Lanes(chooser.lanes, readings, True, pipeline.cycled, marked)
        return Layout(resolved, lanes, chooser.sizes, pipeline.size)
    source = pipeline.source
    size, sizes = sizes_of(source)
    first = _plain(pipeline, batch_size, shuffle, seed, sizes is not None)
    # A user's stream may be slow, or costly to open, so it mixes more only if it is asked to.
    if not shuffle or first.live or not (is_built_in(source) or pipeline.memory):
        return Layout(pipeline, first, [sizes], size)
    chooser = Chooser(sizes_of, pipeline.lanes or PLAIN_LANES, 1, False)
    resolved = chooser.resolve(pipeline, batch_size, shuffle, seed)
    (reading,) = chooser.readings
    marked = not reading.sized or bool(reading.nbytes) or has_state(resolved.source)
    lanes = Lanes(reading.groups or chooser.lanes, (reading,), marked=marked)
    return Layout(resolved, lanes, [*chooser.sizes, sizes], size, first)


def _is_in_order(pipeline: Pipeline) -> bool:
    """Whether it is a concat, whose parts would take turns if they were in several lanes."""
    recounted = any(stage.recounts and stage.verb != "concat" for stage in pipeline.stages)
    return isinstance(origin(pipeline.source), Joining) and not (recounted or pipeline.cycled)


def _plain(pipeline: Pipeline, batch_size: int, shuffle: bool, seed: int, sized: bool) -> Lanes:
    """Whole shards in each lane, read a batch at a time."""
    source = pipeline.source
    shards = int(source.shards)
    # A shuffled lane mixes its shards, so it should have at least two.
    count = pipeline.lanes or min(PLAIN_LANES, shards // 2 if shuffle else shards)
    count = max(1, min(count, shards))
    window = pipeline.window or max(MIN_WINDOW, WINDOW_BATCHES * batch_size)
    reading = changed(
        _shards(source, seed, shuffle, sized),
        block=batch_size,
        window=window if shuffle else 1,
        groups=count,
        mixed=PLAIN_MIXED if shuffle else 1,
    )
    return Lanes(count, (reading,), marked=not reading.live and (not sized or has_state(source)))


def _shards(source: Any, seed: int, shuffle: bool, sized: bool) -> Reading:
    """The facts about a stream that are the same in every layout."""
    return Reading(
        *(type(origin(source)).__name__, seed, shuffle, BLOCK, 1),
        shards=int(source.shards),
        groups=1,
        sized=sized,
        skips=can_skip(source),
        live=not source.repeatable,
        strata=isinstance(source, Strata),
        remote=isinstance(source, Prefetching) and source._remote,
        ends=sized or is_built_in(source),
    )


def _lane_count(pipeline: Pipeline, sizes_of: SizesOf) -> int:
    asked = {each.lanes for each in pipeline.walk()} - {None}
    if len(asked) > 1:
        raise ConfigError(
            f"a mix and its sources need the same .interleave(lanes=), but have {asked}. Set it "
            "only on the mix"
        )
    sources = [leaf.source for leaf in pipeline.leaves()]
    count = asked.pop() if asked else None
    # A pool of `batch_by` ends with its pass, so its lanes must not be short even if cycled.
    finite = not pipeline.cycled or (pipeline.grouped and not isinstance(pipeline.source, Mixture))
    if count is None and finite and (inputs := _inputs(sources[0], sizes_of)) is not None:
        count = min(LANES, _power_of_two(inputs // MIN_INPUTS))
    # Lanes that shared a live source's shard would each have to read it.
    live = [max(1, each.shards) for each in sources if not getattr(each, "repeatable", True)]
    return min([count or LANES, *live])


def _inputs(source: Any, sizes_of: SizesOf) -> int | None:
    return size_of(source) if isinstance(source, RandomDataset) else sizes_of(source)[0]


@dataclass
class Chooser:
    """Gives each dataset of a pipeline its `Reading`."""

    sizes_of: SizesOf
    lanes: int
    sharers: int  # how many datasets divide the memory between them
    recounted: bool
    packs: bool = False  # a batch then holds few samples, and need not draw from many strata
    readings: list[Reading] = field(default_factory=list)
    sizes: list[Indices | None] = field(default_factory=list)

    def resolve(self, pipeline: Pipeline, turn: int, shuffle: bool, seed: int) -> Pipeline:
        """Lanes take `turn` samples at a time. A mix's sources inherit the settings they lack."""
        memory, mixture = self._memory(pipeline), pipeline.source
        if not isinstance(mixture, Mixture):
            source, reading = self._read(pipeline, turn, shuffle, seed)
            self.readings.append(reading)
            self.sizes.append(self.sizes_of(source)[1] if reading.groups else None)
            return replace(pipeline, source=source, memory=memory)
        resolved = {}
        for name, inner in mixture.pipelines.items():
            share = pipeline.memory and max(1, pipeline.memory // len(mixture.pipelines))
            inner = replace(
                inner, window=inner.window or pipeline.window, memory=inner.memory or share
            )
            if inner.max_skipped is None:
                limits = "max_skipped", "max_shards", "scope"
                inner = replace(inner, **{each: getattr(pipeline, each) for each in limits})
            else:
                inner = replace(inner, scope=f"{pipeline.scope}/{name}")
            resolved[name] = self.resolve(
                inner, 1, shuffle or mixture.shuffle, digest_text(seed, name)
            )
        return replace(pipeline, source=replace(mixture, pipelines=resolved), memory=memory)

    def _read(self, pipeline: Pipeline, turn: int, shuffle: bool, seed: int) -> tuple[Any, Reading]:
        """The dataset in the form in which it is read, and how."""
        source, name = pipeline.source, type(origin(pipeline.source)).__name__
        indexed = Reading(name, seed, shuffle, turn, MIN_WINDOW, sized=True, skips=True)
        if isinstance(source, RandomDataset):
            return source, changed(indexed, size=size_of(source))
        if is_built_in(source) and isinstance(source, PackedStream):
            return self._table(pipeline, indexed)
        if is_built_in(source) and (
            strata := source.in_strata(self.lanes * (STRATA if shuffle else 1))
        ):
            source, strata.shuffled = strata, shuffle
        return source, self._in_shards(pipeline, source, shuffle, seed)

    def _table(self, pipeline: Pipeline, indexed: Reading) -> tuple[Any, Reading]:
        table, memory, turn = pipeline.source, self._memory(pipeline), indexed.block
        size, sizes, row = table.size(), self.sizes_of(table)[1], table.row_bytes()
        if (nbytes := table.resident_rows() * row) <= memory:
            if not self.recounted:
                self.lanes = pipeline.lanes or max(1, min(self.lanes, size // MIN_INPUTS))
            rows = min(RESIDENT_WINDOW, memory // (8 * self.lanes)) // row
            window = -(-max(BLOCK, min(rows, size // self.lanes)) // turn) * turn
            return table.resident(nbytes), changed(
                indexed, window=window, size=size, resident=nbytes
            )
        if indexed.shuffled and sizes.max() * row <= MAX_STRATIFIED:
            # An open stratum holds megabytes, so many lanes share a few, or have two each.
            count = 2 * self.lanes if self.packs else STRATA * min(self.lanes, PLAIN_LANES)
            table = table.in_strata(count)
            table.shuffled = True
        reading = self._in_shards(pipeline, table, indexed.shuffled, indexed.seed)
        if not indexed.shuffled:
            return table, reading
        # Its rows are all alike, so a count bounds the memory, and lanes can seek. Most of the
        # memory goes to the open strata, which hold a page of each column.
        rows = reading.nbytes // row // (4 if reading.strata else 1)
        block = max(1, (pipeline.window or max(BLOCK, rows)) // reading.mixed)
        return table, changed(reading, window=block * reading.mixed, block=block, nbytes=0)

    def _memory(self, pipeline: Pipeline) -> int:
        return pipeline.memory or MEMORY // self.sharers

    def _in_shards(self, pipeline: Pipeline, source: Any, shuffle: bool, seed: int) -> Reading:
        size, sizes = self.sizes_of(source)
        reading = _shards(source, seed, shuffle, sizes is not None)
        # A `size()` that may cut the stream short applies to all its shards together.
        cut = self.recounted and size is not None and (sizes is None or size < sizes.sum())
        groups = 1 if cut and not reading.live else self._groups(pipeline, reading)
        sharing = self.lanes // groups if self.recounted else 1
        # The window before may still be in use. A shared one is held by several workers.
        nbytes = max(1, self._memory(pipeline) // (2 * groups * min(sharing, 8)))
        reading = changed(reading, groups=groups, window=BLOCK * sharing, nbytes=nbytes)
        if cut:
            reading = changed(reading, size=(size or 0) // groups, mixed=PLAIN_LANES, ends=True)
        if not shuffle:
            return reading
        window = SHUFFLED // groups if is_built_in(source) else max(MIN_WINDOW, reading.window)
        window = pipeline.window or (UNBOUNDED if pipeline.memory else window)
        if reading.strata:
            mixed, block = -(-reading.shards // groups), BLOCK
        else:
            light = is_built_in(source) and source.cheap_to_keep_open
            opened, block = (LIGHT_SHARDS, LIGHT_BLOCK) if light else (OPEN_SHARDS, BLOCK)
            mixed = min(MAX_MIXED, max(2, opened // groups))
        block = max(1, min(block, nbytes // (mixed << 10)))  # even a small window has one of each
        reading = changed(reading, window=window, mixed=mixed, block=block)
        if not self.recounted and is_built_in(source) and (each := source._sample_bytes()):
            # Where a count bounds the memory, a rank can enter a lane at the shards that are open.
            return changed(reading, window=max(1, min(window, nbytes // each)), nbytes=0)
        return reading

    def _groups(self, pipeline: Pipeline, reading: Reading) -> int:
        shards = max(1, reading.shards)
        if not self.recounted:
            wanted = shards // (STRATA if reading.strata else 2)
            return max(1, min(shards, pipeline.lanes or min(self.lanes, wanted)))
        if reading.strata and reading.shuffled and reading.sized:
            # A table's. Behind URLs there may be any number, and each that is open holds megabytes.
            shards = max(1, shards // (2 if self.packs else STRATA))
        elif shards < min(PLAIN_LANES, self.lanes) or reading.strata:
            return math.gcd(shards, self.lanes)  # so that every group has as many
        return max(n for n in range(1, min(shards, self.lanes) + 1) if self.lanes % n == 0)


def _power_of_two(most: int) -> int:
    return 1 << max(0, most.bit_length() - 1)


def _once_each(sizes_of: SizesOf) -> SizesOf:
    known: dict[int, Any] = {}  # by identity, since a dataset need not be hashable

    def remembered(source: Any) -> Any:
        if id(source) not in known:
            known[id(source)] = source, sizes_of(source)  # it is held, so its id stays its own
        return known[id(source)][1]

    return remembered


def stream_sizes(source: StreamDataset) -> tuple[int | None, Any]:
    """The samples per epoch and per shard, each None if unknown."""
    name = type(origin(source)).__name__
    shards = whole_number(f"{name}.shards", source.shards)
    size = source.size()
    size = None if size is None else whole_number(f"{name}.size()", size)
    sizes = []
    for shard in range(shards):
        if (samples := source.shard_size(shard)) is None:
            return size, np.array([size]) if shards == 1 and size is not None else None
        sizes.append(whole_number(f"{name}.shard_size({shard})", samples))
    if size is not None and size > sum(sizes):
        raise ConfigError(f"{name}.size() is {size}, but its shard sizes add up to {sum(sizes)}")
    return sum(sizes) if size is None else size, np.array(sizes, np.int64)
