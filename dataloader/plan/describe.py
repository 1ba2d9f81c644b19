"""From a user's arguments to a checked pipeline and its `Spec`."""

import copy
import logging
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from dataloader.data.adapters import corrections_of, fingerprint_of, origin, size_of
from dataloader.data.context import Scope, keeping_generators
from dataloader.data.dataset import RandomDataset, is_stream, unwrap
from dataloader.data.file_order import FileOrder
from dataloader.data.pipeline import Mixture, Pipeline
from dataloader.data.streams import is_built_in
from dataloader.errors import ConfigError, flag, whole_number
from dataloader.plan.samplers import (
    BatchSampler,
    GivenSampler,
    ListSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    is_index_list,
    is_seekable,
    makes_batches,
)
from dataloader.plan.shares import LastBatch
from dataloader.plan.signature import signature, stamp
from dataloader.plan.spec import MixWeights, Spec
from dataloader.plan.stream.defaults import lay_out
from dataloader.plan.stream.identity import full_identity, lane_stages, plain_identity, schedule_of
from dataloader.plan.stream.layout import Lanes

log = logging.getLogger("dataloader")
MAX_STREAM_BATCH = 1 << 48  # so that positions in a stream stay within 64 bits
WELL_MIXED = 8  # shards in a batch


def check_batching(
    dataset: Any,
    batch_size: int | None,
    shuffle: bool,
    seed: int,
    sampler: GivenSampler | None,
    repeat: bool,
) -> None:
    """Check the arguments that say what the batches are. It reads nothing."""
    stream = is_stream(pipeline := unwrap(dataset))
    whole_number("seed", seed)
    if (
        batch_size is not None
        and whole_number("batch_size", batch_size, 1) > MAX_STREAM_BATCH
        and stream
    ):
        raise ConfigError(f"a stream's batch_size must be at most 2**48, got {batch_size}")
    if batch_size is not None and pipeline.grouped:
        raise ConfigError(".batch_by() decides each batch's size; leave out batch_size=")
    flag("shuffle", shuffle)
    flag("repeat", repeat)
    if sampler is None:
        return
    if not (isinstance(sampler, Sampler | BatchSampler) or is_index_list(sampler)):
        raise ConfigError(
            "sampler must be a samplers.Sampler, a samplers.BatchSampler or a list of indices, "
            f"got {type(sampler).__name__}"
        )
    if stream:
        raise ConfigError("a stream takes no sampler; use shuffle= and .interleave()")
    if shuffle:
        raise ConfigError("sampler= decides the order, so leave out shuffle=")
    if isinstance(sampler, BatchSampler) and batch_size is not None:
        raise ConfigError("a batch sampler has its own batch size; leave out batch_size=")


def describe(
    dataset: Any,
    batch_size: int | None,
    shuffle: bool,
    seed: int,
    sampler: GivenSampler | None,
    repeat: bool,
    last_batch: LastBatch | None = None,
) -> tuple[Pipeline, Spec]:
    """Ask the dataset and sampler for their sizes, and settle every default."""
    pipeline, seed = unwrap(dataset), int(seed)
    name = "mix" if isinstance(pipeline.source, Mixture) else type(origin(pipeline.source)).__name__
    identity: dict[str, Any] = {"dataset": name, "seed": seed, "repeat": bool(repeat)}
    if (fingerprint := fingerprint_of(pipeline.source)) is not None:
        identity["fingerprint"] = fingerprint
    facts = int(batch_size or 1), seed, bool(repeat), last_batch, pipeline.max_skipped
    spec = Spec(name, None, *facts, identity=identity, corrections=corrections_of(pipeline.source))
    if is_stream(pipeline):
        pipeline, spec = _streamed(pipeline, spec, bool(shuffle))
    else:
        pipeline, spec = _indexed(pipeline, spec, bool(shuffle), sampler)
    if repeat and spec.size == 0:
        raise ConfigError(f"repeat=True needs at least one sample, but {name} has none")
    weights = _weights(pipeline)
    order = FileOrder.joined(leaf.source for leaf in pipeline.leaves()).checksum
    digest = signature(pipeline, spec.identity, spec.batch_size, weights, order)
    return pipeline, msgspec.structs.replace(
        spec, weights=weights, file_order=order, signature=digest
    )


def _weights(pipeline: Pipeline) -> MixWeights | None:
    if not (schedule := schedule_of(pipeline)):
        return None
    if isinstance(pipeline.source, Mixture):
        return MixWeights(schedule.steps, "marks" if pipeline.in_lanes else "samples", 1)
    mix = origin(pipeline.source)
    size = mix.size()
    late: dict[str, str] = getattr(mix, "_late_sources", dict)()
    if pipeline.cycled:
        direct = not pipeline.in_lanes and isinstance(pipeline.source, RandomDataset)
        return MixWeights(schedule.steps, "samples" if direct else "marks", size, late)
    if type(pipeline.sampling) is SequentialSampler and pipeline.sampling.size() == size:
        return MixWeights(schedule.steps, "samples", 1, late)
    return MixWeights(schedule.steps, "epochs", size, late)


def _indexed(pipeline: Pipeline, spec: Spec, shuffle: bool, sampler: Any) -> tuple[Pipeline, Spec]:
    samples = size_of(pipeline.source)
    if not isinstance(sampler, Sampler | BatchSampler | None):
        sampler = ListSampler(sampler, samples)
    changes: dict[str, Any] = {"grouped": makes_batches(sampler)}
    batched = sampler if isinstance(sampler, BatchSampler) and not changes["grouped"] else None
    sampling = _seeded(batched.sampler if batched else sampler, samples, shuffle, spec.seed)
    changes["size"] = drawn = keeping_generators(partial(_sampler_size, sampling, spec.seed))
    if type(sampling) in (RandomSampler, SequentialSampler) and drawn > samples:
        raise ConfigError(f"the sampler's size is {drawn}, but {spec.name} has {samples} samples")
    if batched:
        changes["batch_size"] = batched.batch_size
        if batched.drop_last:
            changes |= {
                "size": drawn - drawn % batched.batch_size,
                "last_batch": spec.last_batch or "drop",
            }
    if changes["grouped"] and type(sampling).num_batches is BatchSampler.num_batches:
        changes["size"] = None  # it may have another number of batches in each epoch
    identity = spec.identity | {"size": samples, "sampler": type(sampling).__name__}
    identity |= {"sampler_seed": int(sampling.seed), "sampler_size": drawn}
    if (fingerprint := fingerprint_of(sampling)) is not None:
        identity["sampler_fingerprint"] = fingerprint
    changes |= {"identity": identity, "seekable": is_seekable(sampling, samples)}
    return replace(pipeline, sampling=sampling), msgspec.structs.replace(spec, **changes)


def _seeded(given: Any, size: int, shuffle: bool, seed: int) -> Any:
    default = (RandomSampler if shuffle else SequentialSampler)(size)
    sampler = default if given is None else copy.copy(given)
    if sampler.seed is None:
        sampler.seed = seed
    if isinstance(sampler, BatchSampler) and isinstance(getattr(sampler, "sampler", None), Sampler):
        sampler.sampler = _seeded(sampler.sampler, size, shuffle, sampler.seed or 0)
    return sampler


def _sampler_size(sampler: Sampler | BatchSampler, seed: int) -> int:
    """How many samples it gives in an epoch; or how many batches, if it makes its own."""
    with Scope((b"sampler", seed, 0)) as scope:
        scope.seed()
        if isinstance(sampler, Sampler):
            return whole_number(f"{type(sampler).__name__}.size()", sampler.size())
        if type(sampler).num_batches is BatchSampler.num_batches:
            return sum(1 for _ in sampler.batches(0))
        return whole_number(f"{type(sampler).__name__}.num_batches()", sampler.num_batches())


def _streamed(given: Pipeline, spec: Spec, shuffle: bool) -> tuple[Pipeline, Spec]:
    layout = keeping_generators(partial(lay_out, given, spec.batch_size, shuffle, spec.seed))
    pipeline, lanes = layout.pipeline, layout.lanes
    stages = tuple(
        stage for each in pipeline.walk() for stage in lane_stages(each, each is pipeline)
    )
    lanes = msgspec.structs.replace(lanes, stamp=stamp(stages))
    identity = spec.identity | {"size": layout.size, "batch_size": spec.batch_size}
    if lanes.recounted or layout.first:
        current = identity | full_identity(pipeline, lanes)
    else:
        current = identity | plain_identity(lanes)
    if shuffle and not lanes.live:
        _warn_if_local(given, lanes)
    _warn_if_few(pipeline, lanes)
    changes: dict[str, Any] = {"size": layout.size, "identity": current, "layouts": (lanes,)}
    if layout.first:
        first = msgspec.structs.replace(layout.first, stamp=lanes.stamp)
        changes |= {"layouts": (lanes, first), "first_identity": identity | plain_identity(first)}
    # An endless stream without epochs is read as `repeat` reads any other.
    changes["repeat"] = spec.repeat or (lanes.endless and layout.size is None)
    spec = msgspec.structs.replace(spec, grouped=pipeline.grouped, **changes)
    return replace(pipeline, sampling=layout.sizes), spec


def _warn_if_local(pipeline: Pipeline, lanes: Lanes) -> None:
    """Warn if a shuffled batch draws from only a few shards.

    A user who has chosen the layout is not warned. Neither is one who packs text, because a batch
    then holds few documents however they are mixed.
    """
    chosen = any(each.lanes or each.window or each.memory for each in pipeline.walk())
    if chosen or pipeline.packs:
        return
    for reading in lanes.readings:
        mixed, shards = reading.shards_in_a_batch, reading.shards
        if not reading.strata and mixed < min(shards, WELL_MIXED) and reading.groups > 1:
            log.warning(
                "shuffle=True is only local for %s: a batch draws from %d of its %d shards. "
                "That is enough if they were written in random order. If not, mix more shards at "
                'once, as with .interleave(lanes=%d, memory="1GiB")',
                *(reading.name, mixed, shards, max(1, min(shards // WELL_MIXED, WELL_MIXED))),
            )


def _warn_if_few(pipeline: Pipeline, lanes: Lanes) -> None:
    """Warn if there are fewer documents than endless lanes, which must then repeat each other."""
    for leaf, reading in zip(pipeline.leaves(), lanes.readings, strict=True):
        count = leaf.source.most_samples if is_built_in(leaf.source) else reading.size
        if lanes.endless and pipeline.packs and count and count < lanes.count:
            log.warning(
                "%s has %d documents for %d parallel sequences, so several of those give the same "
                "rows at about the same time. Cut it into more documents, or set "
                ".interleave(lanes=%d)",
                *(reading.name, count, lanes.count, count),
            )
