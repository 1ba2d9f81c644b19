"""From a user's arguments to a checked pipeline, and the facts about it that every role shares."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from dataloader.data.context import Scope, keeping_generators
from dataloader.data.dataset import (
    Pipeline,
    RandomDataset,
    StreamDataset,
    fingerprint_of,
    origin,
    unwrap,
)
from dataloader.errors import ConfigError, whole
from dataloader.plan.samplers import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    is_seekable,
)
from dataloader.plan.shares import LastBatch
from dataloader.plan.signature import signature

# These decide the order of a stream, and so are part of what a checkpoint means.
MAX_LANES = 8
MIN_WINDOW = 1024
WINDOW_BATCHES = 8
MAX_STREAM_BATCH = 1 << 48  # so that positions in a stream stay within 64 bits


class Lanes(msgspec.Struct, frozen=True):
    """How a stream is read."""

    count: int
    shards: int
    window: int  # samples shuffled together; 0 if not shuffled
    sized: bool  # every shard's size is known
    skips: bool  # the dataset has a `skip` of its own
    live: bool


class Spec(msgspec.Struct, frozen=True):
    """All that is known of a pipeline without importing its code."""

    name: str
    size: int | None = None  # samples per epoch
    batch_size: int = 1
    seed: int = 0
    repeat: bool = False
    last_batch: LastBatch | None = None
    max_skipped: float | None = None
    lanes: Lanes | None = None  # only a stream has them
    seekable: bool = False  # the sampler can compute any part of an epoch on its own
    identity: dict[str, Any] = {}  # what a checkpoint must match
    signature: str = ""  # what a restarted service must match

    @property
    def live(self) -> bool:
        return self.lanes is not None and self.lanes.live


def check_batching(
    dataset: Any,
    batch_size: int | None,
    shuffle: bool,
    seed: int,
    sampler: Sampler | BatchSampler | None,
    repeat: bool,
) -> None:
    """Check the arguments that say what the batches are. It reads nothing."""
    stream = isinstance(unwrap(dataset).source, StreamDataset)
    whole("seed", seed)
    if batch_size is not None and whole("batch_size", batch_size, 1) > MAX_STREAM_BATCH and stream:
        raise ConfigError(f"a stream's batch_size must be at most 2**48, got {batch_size}")
    for name, value in {"shuffle": shuffle, "repeat": repeat}.items():
        if value not in (True, False):
            raise ConfigError(f"{name} must be True or False, got {value!r}")
    if sampler is None:
        return
    if not isinstance(sampler, Sampler | BatchSampler):
        raise ConfigError(
            "sampler must be a samplers.Sampler or a samplers.BatchSampler, "
            f"got {type(sampler).__name__}"
        )
    if stream:
        raise ConfigError("a stream takes no sampler; use shuffle= and .interleave()")
    if shuffle:
        raise ConfigError("sampler= decides the order, so leave out shuffle=")
    if isinstance(sampler, BatchSampler):
        if batch_size is not None:
            raise ConfigError("a batch sampler has its own batch size; leave out batch_size=")
        if type(sampler).batches is not BatchSampler.batches:
            raise ConfigError(
                f"{type(sampler).__name__} overrides batches(), but a loader cuts batches "
                "of one size from indices(). Put your order in a Sampler"
            )


def describe(
    dataset: Any,
    batch_size: int | None,
    shuffle: bool,
    seed: int,
    sampler: Sampler | BatchSampler | None,
    repeat: bool,
    last_batch: LastBatch | None = None,
) -> tuple[Pipeline, Spec]:
    """Ask the dataset and sampler for their sizes, and settle every default."""
    pipeline, seed = unwrap(dataset), int(seed)
    source, batched = pipeline.source, sampler if isinstance(sampler, BatchSampler) else None
    batch_size = batched.batch_size if batched else int(batch_size or 1)
    name = type(origin(source)).__name__
    identity: dict[str, Any] = {"dataset": name, "seed": seed, "repeat": bool(repeat)}
    if (fingerprint := fingerprint_of(source)) is not None:
        identity["fingerprint"] = fingerprint
    sampling: Any
    if isinstance(source, RandomDataset):
        identity["size"] = samples = whole(f"{name}.size()", source.size())
        sampling, lanes = (
            _seeded(batched.sampler if batched else sampler, samples, shuffle, seed),
            None,
        )
        drawn = keeping_generators(partial(_sampler_size, sampling, seed))
        if type(sampling) in (RandomSampler, SequentialSampler) and drawn > samples:
            raise ConfigError(f"the sampler's size is {drawn}, but {name} has {samples} samples")
        size: int | None = drawn
        if batched and batched.drop_last:
            size, last_batch = drawn // batch_size * batch_size, last_batch or "drop"
        identity |= {"sampler": type(sampling).__name__, "sampler_seed": int(sampling.seed)}
        if (fingerprint := fingerprint_of(sampling)) is not None:
            identity["sampler_fingerprint"] = fingerprint
        identity["sampler_size"] = drawn
    else:
        size, sampling = _stream_sizes(source, name)
        lanes = _lanes(pipeline, batch_size, shuffle, sized=sampling is not None)
        identity |= {"size": size, "shards": lanes.shards, "batch_size": batch_size}
        identity |= {"lanes": lanes.count, "window": lanes.window}
    if repeat and size == 0:
        raise ConfigError(f"repeat=True needs at least one sample, but {name} has none")
    pipeline = replace(pipeline, sampling=sampling)
    return pipeline, Spec(
        name=name,
        size=size,
        batch_size=batch_size,
        seed=seed,
        repeat=bool(repeat),
        last_batch=last_batch,
        max_skipped=pipeline.max_skipped,
        lanes=lanes,
        seekable=is_seekable(sampling, identity["size"]),
        identity=identity,
        signature=signature(pipeline, identity, batch_size),
    )


def _seeded(given: Any, size: int, shuffle: bool, seed: int) -> Sampler:
    default = (RandomSampler if shuffle else SequentialSampler)(size)
    sampler = default if given is None else copy.copy(given)
    if sampler.seed is None:
        sampler.seed = seed
    return sampler


def _sampler_size(sampler: Sampler, seed: int) -> int:
    with Scope((b"sampler", seed, 0)) as scope:
        scope.seed()
        return whole(f"{type(sampler).__name__}.size()", sampler.size())


def _lanes(pipeline: Pipeline, batch_size: int, shuffle: bool, sized: bool) -> Lanes:
    source = pipeline.source
    shards = int(source.shards)
    # A shuffled lane mixes its shards, so it should have at least two.
    count = pipeline.lanes or min(MAX_LANES, shards // 2 if shuffle else shards)
    window = pipeline.window or max(MIN_WINDOW, WINDOW_BATCHES * batch_size)
    return Lanes(
        count=max(1, min(count, shards)),
        shards=shards,
        window=window if shuffle else 0,
        sized=sized,
        skips=type(source).skip is not StreamDataset.skip,
        live=not source.repeatable,
    )


def _stream_sizes(source: StreamDataset, name: str) -> tuple[int | None, Any]:
    """The samples per epoch and per shard, each None if unknown."""
    shards = whole(f"{name}.shards", source.shards)
    size = source.size()
    size = None if size is None else whole(f"{name}.size()", size)
    sizes = []
    for shard in range(shards):
        if (samples := source.shard_size(shard)) is None:
            return size, np.array([size]) if shards == 1 and size is not None else None
        sizes.append(whole(f"{name}.shard_size({shard})", samples))
    if size is not None and size > sum(sizes):
        raise ConfigError(f"{name}.size() is {size}, but its shard sizes add up to {sum(sizes)}")
    return sum(sizes) if size is None else size, np.array(sizes, np.int64)
