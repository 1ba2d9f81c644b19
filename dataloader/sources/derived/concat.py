"""Datasets one after another, each with its own transforms."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataloader.data import fields
from dataloader.data.adapters import corrections_of, fingerprint_of, origin
from dataloader.data.authorship import is_ours
from dataloader.data.batch import Indices
from dataloader.data.columns import offsets_of
from dataloader.data.dataset import Dataset, RandomDataset, is_stream, wrap
from dataloader.data.fields import Samples
from dataloader.data.file_order import FileOrder
from dataloader.data.pipeline import Mixture, Pipeline
from dataloader.data.stages import ByPart, Stage, is_rowwise
from dataloader.data.streams import (
    Joining,
    Strata,
    can_skip,
    has_state,
    is_built_in,
    is_encoded,
    is_sparse,
)
from dataloader.errors import ConfigError
from dataloader.plan.stream.defaults import stream_sizes
from dataloader.sources.arrays import in_bounds
from dataloader.sources.derived.combined import Combined, Source, compare_classes, pipeline_of
from dataloader.sources.derived.mix import Mix
from dataloader.sources.derived.parts import within_size
from dataloader.sources.derived.views import Streamed

RANGE, MAX_RANGES = 1024, 64  # among streams, a random dataset is read as shards of so many samples
TABLE_STRATA = 32  # an open one holds megabytes


def concat(datasets: Sequence[Any]) -> Dataset:
    """Datasets one after another, each with its own transforms. If any is a stream, so is this.

    Args:
        datasets: A list of datasets, or of tables with a `type` and its parameters.
    """
    if not isinstance(datasets, list | tuple) or not datasets:
        raise ConfigError("concat needs a list of datasets, as in concat([a, b])")
    pipelines = [_fit_for_concat(number, pipeline_of(each)) for number, each in enumerate(datasets)]
    named = {f"part {number}": pipeline for number, pipeline in enumerate(pipelines)}
    compare_classes(named)
    if any(map(is_stream, pipelines)):
        return wrap(joined(pipelines))
    return Concat([Source(name, each) for name, each in named.items() if each.source.size()])


def regrouping_verb(pipeline: Pipeline) -> str | None:
    """The verb, if any, after which a sample is no longer tied to one of the source's."""
    if isinstance(origin(pipeline.source), Mixture | Mix):
        return "mix"
    regrouping = (stage.verb for stage in pipeline.stages if stage.regroups)
    return next(regrouping, "cycle" if pipeline.cycled else None)


def _fit_for_concat(number: int, pipeline: Pipeline) -> Pipeline:
    if (verb := regrouping_verb(pipeline)) == "mix":
        raise ConfigError(f"part {number} of a concat cannot be a mix; mix the concat instead")
    settings = {
        "cache": pipeline.cached,
        "skip_errors": pipeline.max_skipped,
        "interleave": pipeline.lanes or pipeline.window or pipeline.memory,
    }
    if found := verb or next((name for name in settings if settings[name] is not None), None):
        raise ConfigError(f"move .{found}() from part {number} to the concat itself")
    return pipeline


def _fingerprint(parts: list[str]) -> str:
    text = ", ".join(parts)
    return text if len(text) < 500 else hashlib.sha256(ascii(text).encode()).hexdigest()


class Concat(Combined):
    def __init__(self, sources: list[Source]) -> None:
        order = FileOrder.joined((source.dataset for source in sources), ranked=True)
        super().__init__(sources, order)
        self._starts = offsets_of(np.array([source.size for source in sources]))

    def size(self) -> int:
        return int(self._starts[-1])

    def fingerprint(self) -> str:
        return _fingerprint([source.fingerprint() for source in self._sources])

    def next(self, indices: Indices, /) -> Samples:
        rows = in_bounds(indices, self.size())
        owners = self._starts.searchsorted(rows, "right") - 1
        parts = [
            self._sources[number].read(rows[owners == number] - self._starts[number])
            for number in np.unique(owners).tolist()
        ]
        if len(parts) < 2:
            return parts[0] if parts else []
        return self._interleaved(parts, owners)


def joined(pipelines: list[Pipeline]) -> Pipeline:
    """Their stages become one, so that a loader runs them and handles their errors."""
    parts, stages = [each.source for each in pipelines], tuple(each.stages for each in pipelines)
    by_part = Stage("concat", ByPart(stages, tuple(map(is_sparse, parts))))
    return Pipeline(ConcatStream(parts, tagged=any(stages)), (by_part,) * any(stages))


def _as_stream(source: Any) -> Any:
    if isinstance(source, RandomDataset):
        return Streamed(source, max(1, min(MAX_RANGES, source.size() // RANGE)))
    return within_size(source)


@dataclass(frozen=True)
class DecodeParts:
    """A record is a part's number, then its own record, or else its sample."""

    decoders: tuple[Any, ...]
    tagged: bool  # the number stays with the sample, for the parts' stages
    rowwise = True

    def __call__(self, record: tuple[Any, ...]) -> Any:
        decoder = self.decoders[record[0]]
        sample = decoder(record[1:]) if decoder else fields.copied(record[1])
        return (record[0], sample) if self.tagged else sample

    def place(self, record: tuple[Any, ...]) -> str:
        decoder = self.decoders[record[0]]
        return decoder.place(record[1:]) if decoder else f"a sample of part {record[0]}"


class ConcatStream(Joining):
    """Its shards are those of all its streams."""

    def __init__(self, parts: list[Any], tagged: bool) -> None:
        self._parts, self._tagged, streams = parts, tagged, list(map(_as_stream, parts))
        self._streams, self._starts = streams, offsets_of(np.array([s.shards for s in streams]))
        self._resemble(streams)
        self._built_in = all(map(_is_quick, parts))
        self.shards, self._skips = int(self._starts[-1]), all(map(can_skip, streams))
        self._corrections = [why for stream in streams for why in corrections_of(stream)]
        self._file_order = FileOrder.joined(streams, ranked=True)
        sizes = [stream_sizes(stream)[1] for stream in streams]
        self._sizes = None if any(each is None for each in sizes) else np.concatenate(sizes)
        decoders = tuple(stream._decoder if is_encoded(stream) else None for stream in streams)
        self._decoder = DecodeParts(decoders, tagged) if tagged or any(decoders) else None

    def fingerprint(self) -> str:
        names = (type(origin(stream)).__name__ for stream in self._streams)
        facts = zip(names, self._streams, strict=True)
        return _fingerprint([f"{n} {s.shards} {fingerprint_of(s) or ''}".strip() for n, s in facts])

    def size(self) -> int | None:
        return None if self._sizes is None else int(self._sizes.sum())

    def in_strata(self, count: int) -> Strata | None:
        """Each part has strata in proportion to its size, so that all last to the epoch's end."""
        if any(not is_encoded(stream) for stream in self._streams):
            count = min(count, TABLE_STRATA)
        if count < 2 * len(self._parts) or not all(single := [_strata(p, 1) for p in self._parts]):
            return None
        # Samples and bytes cannot be compared.
        weights = [stream_sizes(each)[0] for each in single]
        if None in weights:
            weights = [isinstance(each, Strata) and each.contents() for each in single]
        sums = np.cumsum([0, *(weight if all(weights) else 1 for weight in weights)])
        counts = 1 + np.diff(sums * (count - len(weights)) // sums[-1])
        return ConcatStrata(self, list(map(_strata, self._parts, counts.tolist())))

    def shard_size(self, shard: int) -> int | None:
        return None if self._sizes is None else int(self._sizes[shard])

    def open(self, shard: int) -> None:
        self._part, self._at = int(self._starts.searchsorted(shard, "right")) - 1, 0
        self._begin(self._streams[self._part], shard - int(self._starts[self._part]))

    def skip(self, count: int) -> None:
        self._reader.skip(count)
        self._at += count

    def next_undecoded(self, count: int, /) -> Samples | None:
        samples = fields.unpack(fields.as_samples(self._read(count)))
        self._at += fields.count(samples)
        if self._decoder is None:
            return samples
        if is_encoded(self._reader):
            return [(self._part, *record) for record in samples]
        return [(self._part, sample) for sample in fields.split(fields.detach(samples))]

    def _has_state(self) -> bool:
        if self._reader is None:
            return any(map(has_state, self._streams))
        return has_state(self._reader) or can_skip(self._reader)

    def state_dict(self) -> tuple[int, Any]:
        return self._at, self._reader.state_dict() if has_state(self._reader) else None

    def load_state_dict(self, state: tuple[int, Any]) -> None:
        self._at = state[0]
        if state[1] is None:
            self._reader.skip(self._at)
        else:
            self._reader.load_state_dict(state[1])


class ConcatStrata(ConcatStream, Strata):
    def __init__(self, inner: ConcatStream, strata: list[Any]) -> None:
        super().__init__(strata, inner._tagged)
        self.inner, self._built_in = inner, True

    def open(self, shard: int) -> None:
        for each in self._streams:
            each.shuffled = self.shuffled
        super().open(shard)

    def contents(self) -> int | None:
        return sum(each.contents() or 0 for each in self._streams if isinstance(each, Strata))


def _strata(part: Any, count: int) -> Any:
    return Streamed(part, count) if isinstance(part, RandomDataset) else part.in_strata(count)


def _is_quick(part: Any) -> bool:
    """Whether it can be read as a built-in stream is: far ahead, and without seeding."""
    if isinstance(part, RandomDataset):
        return is_rowwise(part) and is_ours(origin(part))
    return is_built_in(part)


Concat.__name__ = ConcatStream.__name__ = "concat"  # as its user knows it
