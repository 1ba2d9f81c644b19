"""What `select`, `take`, `split` and `stream` do: put a view in place of a pipeline's source.

The stages stay as they are, so they never see a sample that the view leaves out.
"""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any

import numpy as np

from dataloader.data import copies, fields
from dataloader.data.adapters import View, origin, size_of, viewed
from dataloader.data.context import Scope, keeping_generators
from dataloader.data.dataset import Indexed, RandomDataset, is_stream
from dataloader.data.pipeline import Pipeline
from dataloader.data.skippable import skippable
from dataloader.data.stages import Stage, outcomes
from dataloader.data.streams import is_encoded, is_sparse
from dataloader.errors import ConfigError, DataError, warn, whole_number
from dataloader.plan.samplers import ListSampler
from dataloader.sources.derived import parts
from dataloader.sources.derived.concat import ConcatStream, joined, regrouping_verb
from dataloader.sources.derived.parts.head import Head
from dataloader.sources.derived.views import Permuted, Selected, Streamed
from dataloader.sources.wrapped import is_shuffled

log = logging.getLogger("dataloader")
TRIED = 32  # samples at a time, where `take` must find out how many a filter keeps
MAX_FAILURES = 1000


def stream(pipeline: Pipeline, shards: int) -> Pipeline:
    return replace(pipeline, source=Streamed(pipeline.source, whole_number("shards", shards, 1)))


def select(pipeline: Pipeline, given: Any) -> Pipeline:
    _refuse_late(pipeline, "select")
    source = pipeline.source
    if is_stream(pipeline):
        instead = "Use .take(n), .split(shares) or .filter(f)"
        if isinstance(source, RandomDataset):
            instead = "Put it before .filter() and .flat_map()"
        raise ConfigError(f".select() needs indices, and a stream has none. {instead}")
    listed = ListSampler(given, size_of(source), ".select()")
    identity = f"select({listed.fingerprint()} of {size_of(source)})"
    view = Selected(source, listed.size(), partial(np.take, listed.indices()), identity)
    return replace(pipeline, source=view)


def take(pipeline: Pipeline, count: int) -> Pipeline:
    _refuse_late(pipeline, "take")
    count, rest = whole_number("n", count), list[Any]()
    if pipeline.in_lanes and count:
        count, rest = keeping_generators(partial(_inputs_for, pipeline, count))
    if isinstance(source := pipeline.source, RandomDataset):
        view: Any = Selected(source, min(count, size_of(source)), None, f"take({count})")
    else:
        view = parts.first(source, count, pipeline.max_shards)
    taken = replace(pipeline, source=view)
    if not rest:
        return taken
    # A flat_map makes more of the last input than is wanted, so those samples come separately.
    before, after = taken.stages[: taken.in_lanes], taken.stages[taken.in_lanes :]
    both = joined([Pipeline(view, before), Pipeline(Indexed(rest))])
    return replace(taken, source=both.source, stages=(*both.stages, *after))


def _inputs_for(pipeline: Pipeline, count: int) -> tuple[int, list[Any]]:
    """How many inputs give at most `count` samples, and the next one's samples that complete it.

    If a `flat_map` makes 3 samples of each input, 7 samples are 2 inputs and 1 sample of the third.
    """
    if not getattr(pipeline.source, "repeatable", True):
        raise ConfigError("a live source is read once; put .take() before .filter() or .flat_map()")
    with Scope((b"take", 0, 0)) as scope:
        scope.seed()
        inputs = 0
        for made in _outcomes(pipeline):
            if len(made) > count:
                return inputs, made[:count]
            inputs, count = inputs + 1, count - len(made)
            if not count:
                break
        return inputs, []


def _outcomes(pipeline: Pipeline) -> Iterator[list[Any]]:
    """What the lanes' stages make of each of the source's samples, in order."""
    source, stages = pipeline.source, copies.deep(pipeline.stages[: pipeline.in_lanes])
    if isinstance(source, RandomDataset):
        read = copies.opened(source).next
        stages = (Stage("map", lambda index: _row(read(np.array([index])))), *stages)
        blocks: Any = ([index] for index in range(size_of(source)))
    else:
        stages = (Stage("map", source._decoder), *stages) if is_encoded(source) else stages
        head = Head(copies.deep(source), "", 1 << 62, pipeline.max_shards)
        head.open(0)
        blocks = iter(partial(head.next_undecoded, TRIED), None)
    failures = 0  # in a row
    for sample in (each for block in blocks for each in fields.split(fields.unpack(block))):
        try:
            (made,), failures = outcomes(stages, [fields.copied(sample)], is_sparse(source)), 0
        except Exception as error:
            if not skippable(error):
                raise
            # The loader will meet it again, and report it or drop it under skip_errors.
            made, failures = [], failures + 1
            if failures == MAX_FAILURES:
                raise DataError(
                    f".take() counts what the stages before it keep, and {failures} samples in a "
                    f"row have failed in them. The last raised {type(error).__name__}: {error}"
                ) from error
        yield made


def _row(samples: Any) -> Any:
    return fields.copied(fields.split(fields.as_samples(samples))[0])


def split(pipeline: Pipeline, shares: Any, seed: int) -> list[Pipeline]:
    _refuse_late(pipeline, "split")
    source, edges, seed = pipeline.source, _edges(shares), whole_number("seed", seed)
    if not getattr(source, "repeatable", True):
        raise ConfigError(
            f"{type(origin(source)).__name__} is a live source, and each part would have to read "
            "it. Use .filter(f) with a hash of one of its fields"
        )
    if _shuffles(source):
        warn(
            ".split() knows samples by their places, and this Hugging Face dataset is in a random "
            "order. Unless its seed is the same on every rank and in every run, the parts overlap. "
            "Leave out its .shuffle(), and pass shuffle=True to the loader"
        )
    views = [_part(source, seed, low, high) for low, high in pairwise(edges)]
    names = shares if isinstance(shares, Mapping) else range(len(views))
    for name, view, (low, high) in zip(names, views, pairwise(edges), strict=True):
        if low < high and view.size() == 0:
            log.warning(
                "part %r of the split has no samples: %s has too few for a share of %.3g",
                *(name, type(origin(source)).__name__, high - low),
            )
    return [replace(pipeline, source=view) for view in views]


def _shuffles(source: Any) -> bool:
    if isinstance(source := viewed(source), ConcatStream):
        return any(map(_shuffles, source._parts))
    return is_shuffled(source)


def _part(source: Any, seed: int, low: Fraction, high: Fraction) -> Any:
    if isinstance(source, ConcatStream):  # each is cut in its own way, and so stays as quick
        return ConcatStream(
            [_part(each, seed, low, high) for each in source._parts], source._tagged
        )
    # With the depth, a part's own split is independent of the one that made it.
    key, identity = (b"split", seed, _depth(source)), f"split({low} to {high}, seed={seed})"
    if not isinstance(source, RandomDataset):
        return parts.hashed_between(parts.within_size(source), key, low, high, identity)
    size = size_of(source)
    start, stop = round(low * size), round(high * size)
    return Selected(source, stop - start, Permuted(key, size, start), f"{identity} of {size}")


def _edges(shares: Any) -> list[Fraction]:
    """Where the parts start and end, from 0 to 1. A float counts as the decimal that it prints."""
    values = list(shares.values()) if isinstance(shares, Mapping) else shares
    if not (
        isinstance(values, Sequence | np.ndarray)
        and len(values) > 1
        and all(isinstance(v, Real) and not isinstance(v, bool) for v in values)
        and all(0 <= value < math.inf for value in values)
        and any(values)
    ):
        raise ConfigError(
            "shares must be two or more numbers of at least 0, and not all 0, as in [0.99, 0.01] "
            f'or {{"train": 99, "validation": 1}}; got {shares!r}'
        )
    sums = list(accumulate((Fraction(str(value)) for value in values), initial=Fraction(0)))
    return [each / sums[-1] for each in sums]


def _depth(source: Any) -> int:
    return 1 + _depth(source.inner) if isinstance(source, View) else 0


def _refuse_late(pipeline: Pipeline, verb: str) -> None:
    if earlier := regrouping_verb(pipeline):
        where = "Cut each of its datasets" if earlier == "mix" else f"Put it before .{earlier}()"
        raise ConfigError(
            f".{verb}() cannot come after {earlier}, whose samples depend on the loader's seed and "
            f"epoch. {where}" + ", or end with .cycle(size) for short epochs" * (verb == "take")
        )
