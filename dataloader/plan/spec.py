"""From a user's arguments to a checked pipeline, and the facts about it that every role shares."""

import copy
import hashlib
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from types import FunctionType
from typing import Any

import msgspec
import numpy as np

from dataloader.data.context import Scope, generators_kept
from dataloader.data.dataset import (
    Dataset,
    RandomDataset,
    Recipe,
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
    SeekableSampler,
    SequentialSampler,
)
from dataloader.plan.steps import LastBatch

# These decide the order of a stream, and so are part of what a checkpoint means.
MAX_LANES = 8
MIN_WINDOW = 1024
WINDOW_BATCHES = 8
OUTLINED = 1000  # values that a signature looks at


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
    size: int | None  # samples per epoch
    batch_size: int
    seed: int
    repeat: bool
    last_batch: LastBatch | None
    max_skipped: float | None
    lanes: Lanes | None  # None for a random dataset
    seekable: bool  # the sampler is a SeekableSampler
    identity: dict[str, Any]  # what a checkpoint must match
    signature: str  # what a restarted service must match

    @property
    def live(self) -> bool:
        return self.lanes is not None and self.lanes.live


@dataclass(frozen=True)
class Pipeline:
    spec: Spec
    source: RandomDataset | StreamDataset
    recipe: Recipe
    order: Any  # a random dataset's sampler; a stream's shard sizes, or None


@dataclass(frozen=True)
class Batching:
    """The arguments that say what the batches are. Checking them reads nothing."""

    dataset: Any
    batch_size: int | None = None
    shuffle: bool = False
    seed: int = 0
    sampler: Sampler | BatchSampler | None = None
    repeat: bool = False

    def __post_init__(self) -> None:
        source, _ = unwrap(self.dataset)
        whole("seed", self.seed)
        if self.batch_size is not None:
            whole("batch_size", self.batch_size, 1)
        for name in ("shuffle", "repeat"):
            if getattr(self, name) not in (True, False):
                raise ConfigError(f"{name} must be True or False, got {getattr(self, name)!r}")
        if self.sampler is None:
            return
        if not isinstance(self.sampler, Sampler | BatchSampler):
            raise ConfigError(
                "sampler must be a samplers.Sampler or a samplers.BatchSampler, "
                f"got {type(self.sampler).__name__}"
            )
        if isinstance(source, StreamDataset):
            raise ConfigError("a stream takes no sampler; use shuffle= and .interleave()")
        if self.shuffle:
            raise ConfigError("sampler= decides the order, so leave out shuffle=")
        if isinstance(self.sampler, BatchSampler):
            if self.batch_size is not None:
                raise ConfigError("a batch sampler has its own batch size; leave out batch_size=")
            if type(self.sampler).batches is not BatchSampler.batches:
                raise ConfigError(
                    f"{type(self.sampler).__name__} overrides batches(), but a loader cuts batches "
                    "of one size from indices(). Put your order in a Sampler"
                )

    def build(self, last_batch: LastBatch | None = None) -> Pipeline:
        """Ask the dataset and sampler for their sizes, and settle every default."""
        source, recipe = unwrap(self.dataset)
        batched = self.sampler if isinstance(self.sampler, BatchSampler) else None
        batch_size = batched.batch_size if batched else int(self.batch_size or 1)
        name = type(origin(source)).__name__
        identity: dict[str, Any] = {"dataset": name, "seed": int(self.seed)}
        identity["repeat"] = bool(self.repeat)
        if (fingerprint := fingerprint_of(source)) is not None:
            identity["fingerprint"] = fingerprint
        order: Any
        if isinstance(source, RandomDataset):
            identity["size"] = whole(f"{name}.size()", source.size())
            order, lanes = self._sampler(identity["size"]), None
            with generators_kept(), Scope((b"sampler", self.seed, 0)) as scope:
                scope.seed()
                drawn = whole(f"{type(order).__name__}.size()", order.size())
            if type(order) in (RandomSampler, SequentialSampler) and drawn > identity["size"]:
                raise ConfigError(
                    f"the sampler's size is {drawn}, but {name} has {identity['size']} samples"
                )
            size: int | None = drawn
            if batched and batched.drop_last:
                size, last_batch = drawn // batch_size * batch_size, last_batch or "drop"
            identity |= {"sampler": type(order).__name__, "sampler_seed": int(order.seed)}
            if (fingerprint := fingerprint_of(order)) is not None:
                identity["sampler_fingerprint"] = fingerprint
            identity["sampler_size"] = drawn
        else:
            size, order = _stream_sizes(source, name)
            lanes = self._lanes(source, recipe, batch_size, sized=order is not None)
            identity |= {"size": size, "shards": lanes.shards, "batch_size": batch_size}
            identity |= {"lanes": lanes.count, "window": lanes.window}
        if self.repeat and size == 0:
            raise ConfigError(f"repeat=True needs at least one sample, but {name} has none")
        summary = repr((identity, batch_size, _outline(recipe), _outline(source)))
        spec = Spec(
            name=name,
            size=size,
            batch_size=batch_size,
            seed=int(self.seed),
            repeat=bool(self.repeat),
            last_batch=last_batch,
            max_skipped=recipe.max_skipped,
            lanes=lanes,
            seekable=getattr(type(order), "indices", None) is SeekableSampler.indices,
            identity=identity,
            signature=hashlib.sha256(summary.encode()).hexdigest(),
        )
        return Pipeline(spec, source, recipe, order)

    def _sampler(self, size: int) -> Sampler:
        given = self.sampler.sampler if isinstance(self.sampler, BatchSampler) else self.sampler
        default = (RandomSampler if self.shuffle else SequentialSampler)(size)
        sampler = default if given is None else copy.copy(given)
        if sampler.seed is None:
            sampler.seed = int(self.seed)
        return sampler

    def _lanes(self, source: StreamDataset, recipe: Recipe, batch_size: int, sized: bool) -> Lanes:
        shards = int(source.shards)
        # A shuffled lane mixes its shards, so it should have at least two.
        count = recipe.lanes or min(MAX_LANES, shards // 2 if self.shuffle else shards)
        window = recipe.window or max(MIN_WINDOW, WINDOW_BATCHES * batch_size)
        return Lanes(
            count=max(1, min(count, shards)),
            shards=shards,
            window=window if self.shuffle else 0,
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


def _outline(root: Any) -> list[Any]:
    """A cheap description of an object that is the same in every process that builds it."""
    seen: list[Any] = []
    waiting = deque([root])
    while waiting and len(seen) < OUTLINED:
        value = waiting.popleft()
        if value is None or isinstance(value, int | float | str | bytes):
            seen.append(value[:256] if isinstance(value, str | bytes) else value)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            seen.append((value.shape, value.dtype.str, value.flat[:256].tobytes()))
        elif isinstance(value, list | tuple | dict):
            seen.append(len(value))
            waiting += islice(value.values() if isinstance(value, dict) else value, 32)
        elif isinstance(value, FunctionType):
            code = value.__code__
            seen.append((code.co_name, code.co_code, code.co_names))
            with suppress(ValueError):  # a variable that is not yet assigned
                waiting += code.co_consts, value.__defaults__
                waiting += [cell.cell_contents for cell in value.__closure__ or ()]
        elif isinstance(value, partial):
            waiting += value.func, value.args, value.keywords
        else:
            seen.append(type(value).__name__)
            if isinstance(value, Dataset | Recipe) or (callable(value) and type(value) is not type):
                waiting.append(getattr(value, "__dict__", None))
    return seen
