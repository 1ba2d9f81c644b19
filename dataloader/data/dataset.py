"""The two access policies, and the verbs that build a pipeline on either."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self, cast, overload

from dataloader.data import copies, fields, stages
from dataloader.data.adapters import Adapter, viewed
from dataloader.data.batch import Fields, Indices
from dataloader.data.grouping import Measure
from dataloader.data.indexing import sample_at, transformed
from dataloader.data.names import advice_on, fallback, is_our_method, missing
from dataloader.data.packing import Packer
from dataloader.data.pipeline import Pipeline
from dataloader.data.stages import Stage, Transform
from dataloader.errors import ConfigError, byte_count, whole_number

_BY_NAME = "dict", "OrderedDict", "DataFrame", "NpzFile", "DatasetDict"  # often taken for datasets


class Dataset(ABC):
    """The verbs. Each returns a new dataset: a stream if it changes the count of samples.

    Attributes:
        rowwise: True if `next` draws no random numbers, a sample does not depend on those read
            with it, and all have the same types and shapes. Several batches are then made in one
            pass.
    """

    rowwise = False
    if not TYPE_CHECKING:
        shuffle = missing("a dataset has no .shuffle(); pass shuffle=True to the loader")

    @abstractmethod
    def next(self, which: Any, /) -> Any: ...

    def map(self, transform: Callable[[Any], Any]) -> Self:
        """Apply a `Transform` at its level, or a plain function to each sample."""
        return self._then(Stage("map", transform))

    def map_batches(self, function: Callable[[Fields], Any]) -> Self:
        """Apply a function to each batch's fields."""
        return self._then(Stage("map_batches", function))

    def collate(self, function: Callable[[list[Any]], Any]) -> Self:
        """Turn each batch's list of samples into fields with a function of your own."""
        return self._then(Stage("collate", function))

    @fallback
    def filter(self, function: Callable[[Any], Any]) -> "StreamDataset":
        """Keep the samples for which a function is true."""
        return _recounted(self, Stage("filter", function))

    @fallback
    def flat_map(self, function: Callable[[Any], Iterable[Any]]) -> "StreamDataset":
        """Give every sample that a function yields."""
        return _recounted(self, Stage("flat_map", function))

    @fallback
    def pack(
        self,
        length: int,
        field: str = "input_ids",
        eos: int | None = None,
        split: bool = True,
        pad: float | Mapping[str, float] = 0,
    ) -> "StreamDataset":
        """Join documents into rows of exactly `length`, with `position_ids` and `segment_ids`.

        Args:
            field: The tokens. Other fields of the same length are packed too, and the rest dropped.
            eos: A token to put after each document.
            split: False keeps each document in one row.
            pad: What fills `field`; or what fills each field, as in `{"labels": -100}`. Else 0.
        """
        return _recounted(self, Stage("pack", Packer(length, field, eos, split, pad)))

    @fallback
    def batch_by(self, length: Callable[[Any], float], budget: float) -> "StreamDataset":
        """Make batches of similar `length(sample)`, with count x longest at most `budget`."""
        return _recounted(self, Stage("batch_by", Measure(length, budget)))

    @fallback
    def cycle(self, size: int | None = None) -> "StreamDataset":
        """Start again at the end, for ever. With `size`, an epoch is the next so many samples."""
        size = None if size is None else whole_number("size", size, 1)
        return _streamed(replace(unwrap(self), cycled=True, size=size))

    @fallback
    def select(self, indices: Sequence[int] | Indices) -> Self:
        """The samples of a random dataset at these indices, in that order."""
        return cast(Self, wrap(_cutting().select(unwrap(self), indices)))

    @fallback
    def take(self, n: int) -> Self:
        """The first `n` samples, or all if there are fewer. A loader may then shuffle them."""
        return cast(Self, wrap(_cutting().take(unwrap(self), n)))

    @overload
    def split(self, shares: Mapping[str, float], seed: int = 0) -> dict[str, Self]: ...
    @overload
    def split(self, shares: Sequence[float], seed: int = 0) -> list[Self]: ...
    @fallback
    def split(self, shares: Mapping[str, float] | Sequence[float], seed: int = 0) -> Any:
        """Random parts that never overlap, and together are the whole.

        Args:
            shares: As in `[0.99, 0.01]`, or by name. They need not add up to 1. A random
                dataset's are exact, and a stream's are approximate.
            seed: Decides the parts. A loader's seed has no effect on them.
        """
        parts = list(map(wrap, _cutting().split(unwrap(self), shares, seed)))
        return dict(zip(shares, parts, strict=True)) if isinstance(shares, Mapping) else parts

    def skip_errors(self, max_share: float = 0.01, max_shards: int = 0) -> Self:
        """Pass over samples that fail, up to a share, and end damaged shards at the damage."""
        if not isinstance(max_share, int | float) or not 0 <= max_share <= 1:
            raise ConfigError(f"max_share must be from 0 to 1, got {max_share!r}")
        return self._with(
            max_skipped=float(max_share), max_shards=whole_number("max_shards", max_shards)
        )

    def _then(self, stage: Stage) -> Self:
        before = unwrap(self).stages
        for earlier in before:
            if isinstance(stage.function, Transform) and isinstance(earlier.function, Transform):
                stage.function._check_after(earlier.function)
        return self._with(stages=(*before, stage))

    def _with(self, **changes: Any) -> Self:
        return cast(Self, wrap(replace(unwrap(self), **changes)))


class RandomDataset(Dataset):
    """A dataset whose samples are read by index.

    Attributes:
        thread_safe: True if `next` may run in several threads at once and draws no random numbers.
    """

    thread_safe = False
    if not TYPE_CHECKING:
        interleave = missing(
            "only a stream has .interleave(); for a random order, pass shuffle=True"
        )

    @abstractmethod
    def size(self) -> int:
        """The number of samples."""

    @abstractmethod
    def next(self, indices: Indices, /) -> Any:
        """Those samples, as a mapping of columns or as a list."""

    def open(self) -> None:
        """Called once in each worker, for handles that cannot be copied."""

    @fallback
    def __len__(self) -> int:
        return self.size()

    @fallback
    def __bool__(self) -> bool:
        return True  # even if it is empty

    @fallback
    def __getitem__(self, index: int) -> Any:
        """One sample, with its transforms applied."""
        return sample_at(unwrap(self), index)

    def _opened_copy(self) -> Any:
        """What `data[i]` reads. A dataset that holds others opens those with `copies.opened`."""
        if type(self).open is RandomDataset.open:
            return self
        # `open` may put its files in a container that `__init__` made.
        own = {k: copy(v) for k, v in vars(self).items() if isinstance(v, dict | list | set)}
        (ready := copies.changed(self, **own)).open()
        return ready

    def cache(self, limit: int | str | None = None) -> Self:
        """Keep the samples as they are at this point, in memory that a host's workers share.

        Past `limit` (bytes, or as in "8GB"; by default half the memory), the rest are recomputed.
        """
        before = unwrap(self).stages
        for stage in before:
            if stage.declares("_draws"):
                raise ConfigError(
                    f"{stage.name} is random, and every epoch would repeat its draws. "
                    "Put .cache() before it"
                )
            if stage.verb != "map" or stage.declares("_mixes_rows"):
                raise ConfigError(
                    f"after {stage.name}, a sample depends on the rest of its batch. "
                    "Put .cache() before it"
                )
        nbytes = None if limit is None else byte_count("limit", limit)
        return self._with(cached=len(before), cache_limit=nbytes)

    def stream(self, shards: int = 1) -> "StreamDataset":
        """Read this dataset as a stream of `shards` consecutive ranges."""
        return _streamed(_cutting().stream(unwrap(self), shards))


class StreamDataset(Dataset):
    """A dataset that is read in order. Each shard is read by a fresh copy of it.

    It may have `state_dict()` and `load_state_dict(state)`, for where its open shard stands.

    Attributes:
        shards: How many parts can be read independently.
        repeatable: False for a live source, which is never read twice.
    """

    shards = 1
    repeatable = True
    if not TYPE_CHECKING:
        stream = missing("this is a stream already; leave out .stream()")
        cache = missing(
            "a stream has no .cache(). To keep remote files on disk, give the reader cache=FOLDER. "
            "A loader with shuffle=True keeps a table of up to 1 GiB in memory by itself"
        )

        @fallback
        def __getitem__(self, index):
            raise TypeError(
                "a stream has no indices and no len(), and is read by a loader: "
                "dl.Loader(data, workers=0).peek() gives its first sample, and len(loader) counts "
                "the batches if its size is known. For a part of it, use .take(n) or .split(shares)"
            )

    @abstractmethod
    def next(self, count: int, /) -> Any:
        """Up to `count` samples, as a mapping of columns or a list. None or nothing is the end."""

    def size(self) -> int | None:
        """Samples per epoch, if known. The stream is cut there, and must not end sooner."""
        return None

    def shard_size(self, shard: int) -> int | None:
        """The samples in one shard, if known."""
        return None

    def open(self, shard: int) -> None:
        """Called before the first read of a shard."""

    def skip(self, count: int) -> None:
        """Override this if passing over samples is cheaper than reading them."""
        while count > 0 and (read := fields.count(fields.as_samples(self.next(count)))):
            count -= read

    def interleave(
        self, lanes: int | None = None, window: int | None = None, memory: int | str | None = None
    ) -> Self:
        """Set how the stream is read and shuffled. Each of these changes the order of its samples.

        Args:
            lanes: How many sequences are read in parallel. They give a batch each in turn.
            window: How many samples each of them shuffles together.
            memory: What they may hold together for shuffling, in bytes or as in "2GB".
        """
        nbytes = None if memory is None else byte_count("memory", memory)
        given = {"lanes": lanes, "window": window, "memory": nbytes}
        return self._with(**{k: whole_number(k, v, 1) for k, v in given.items() if v is not None})


class Indexed(Adapter, RandomDataset):
    """Any object with `__len__` and `__getitem__`."""

    def __init__(self, inner: Any) -> None:
        if (name := type(inner).__name__) in _BY_NAME and isinstance(next(iter(inner), 0), str):
            raise ConfigError(
                f"this {name} is indexed by names, such as {next(iter(inner))!r}, and a dataset by "
                "numbers. If those are columns, use datasets.Arrays(**columns); if they are "
                "datasets, pick one"
            )
        self.inner = inner
        self.thread_safe = getattr(inner, "thread_safe", False)
        self.rowwise = stages.is_rowwise(inner)

    def size(self) -> int:
        return len(self.inner)

    def next(self, indices: Indices, /) -> Any:
        if read_many := getattr(self.inner, "__getitems__", None):
            return read_many(indices.tolist())
        return [self.inner[index] for index in indices.tolist()]


class _Piped:
    """A pipeline as a dataset. A loader takes it apart; `next` is for trying it by hand."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._source = pipeline, (source := pipeline.source)
        # The policies have defaults for these, which would hide the source's from __getattr__.
        for name in ("rowwise", "thread_safe", "shards", "repeatable", "shard_size", "skip"):
            if hasattr(source, name) and not pipeline.recounted:
                setattr(self, name, getattr(source, name))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        underlying = viewed(self._source)
        if not (advice := advice_on(type(self), name)):
            return getattr(self._source if hasattr(self._source, name) else underlying, name)
        with suppress(AttributeError):  # a fallback asks here first, for the user's own
            if not is_our_method(found := getattr(underlying, name)):
                return found
        raise AttributeError(advice)

    def size(self) -> Any:
        return self._pipeline.size if self._pipeline.recounted else self._source.size()

    def open(self, *shard: int) -> None:
        self._source.open(*shard)

    def next(self, which: Any, /) -> Any:
        if self._pipeline.recounted:
            raise ConfigError("this stream is made by a loader; try it with dl.Loader(workers=0)")
        samples = fields.as_samples(self._source.next(which))
        return transformed(self._pipeline, samples) if fields.count(samples) else None


class PipedRandom(_Piped, RandomDataset):
    def __len__(self) -> int:
        return len(self._source)


class PipedStream(_Piped, StreamDataset):
    pass


def _cutting() -> ModuleType:
    """The views are subclasses of the classes here, so they cannot be imported before these."""
    from dataloader.sources.derived import cutting

    return cutting


def wrap(pipeline: Pipeline) -> Dataset:
    return (PipedStream if is_stream(pipeline) else PipedRandom)(pipeline)


def is_stream(pipeline: Pipeline) -> bool:
    return pipeline.recounted or not isinstance(pipeline.source, RandomDataset)


def _streamed(pipeline: Pipeline) -> StreamDataset:
    if pipeline.cached is not None:
        raise ConfigError("this makes a stream, and a stream has no cache; leave out .cache()")
    return PipedStream(pipeline)


def _recounted(dataset: Dataset, stage: Stage) -> StreamDataset:
    pipeline = unwrap(dataset)
    if pipeline.grouped:
        raise ConfigError(f".batch_by() has made the batches, so put .{stage.verb}() before it")
    if pipeline.size is not None:
        raise ConfigError(
            f"size= counts the samples that reach the loader, and .{stage.verb}() changes those. "
            "Leave it out here, and end with .cycle(size)"
        )
    return _streamed(replace(pipeline, stages=(*pipeline.stages, stage)))


def unwrap(dataset: Any) -> Pipeline:
    """The pipeline of anything that a loader accepts."""
    if isinstance(dataset, _Piped):
        return dataset._pipeline
    if isinstance(dataset, RandomDataset | StreamDataset):
        return Pipeline(dataset)
    kind = type(dataset)
    if hasattr(kind, "__len__") and hasattr(kind, "__getitem__") and kind not in (str, bytes):
        return Pipeline(Indexed(dataset))
    hint = ". For an IterableDataset, use datasets.wrap(dataset)" * hasattr(kind, "__iter__")
    if kind is str:
        hint = (
            f" {dataset!r:.80}. For files, use one of dl.datasets. A .split() by names gives a "
            "dict, so unpack its .values()"
        )
    raise ConfigError(
        "dataset must be a RandomDataset, a StreamDataset or an object with __len__ and __getitem__"
        f"; got {f'the class {dataset.__name__}' if kind is type else kind.__name__}{hint}"
    )
