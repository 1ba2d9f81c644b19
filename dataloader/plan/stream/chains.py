"""From a pipeline to the chain of iterators that is one of its lanes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakValueDictionary

from dataloader.data.batch import Indices
from dataloader.data.context import digest_text
from dataloader.data.fields import Samples
from dataloader.data.packing import Choice, Unfold
from dataloader.data.pipeline import Mixture, Pipeline
from dataloader.data.stages import Stage, fused
from dataloader.plan.stream.barren import Patience
from dataloader.plan.stream.indices import IndexSource
from dataloader.plan.stream.interleaving import Interleaved
from dataloader.plan.stream.layout import Reading
from dataloader.plan.stream.mixing import Mixed
from dataloader.plan.stream.regrouping import Fitted, Grouped, Packed, SameFields
from dataloader.plan.stream.shards import Stream
from dataloader.plan.stream.sharing import Group, Shared
from dataloader.plan.stream.staging import Staged, Staging
from dataloader.plan.stream.windows import Chain, Reporter, Source, Windows

UNFOLD = Stage("map", Unfold())


@dataclass
class Input:
    """A dataset, as a worker reads it. In a worker's pipeline, it stands in the dataset's place."""

    reading: Reading
    stream: Stream | None = None
    read: Callable[[Indices], Samples] | None = None  # a resident table's rows
    decoding: tuple[Stage, ...] = ()  # turns what is read into samples
    place: Callable[[Any], str] | None = None  # says where one of those is from
    sparse: bool = False
    groups: WeakValueDictionary[tuple[int, int], Group] = field(default_factory=WeakValueDictionary)


@dataclass
class Chains:
    """Makes lanes. The sources of `pipeline` are `Input`s, and `owned` are its generators."""

    pipeline: Pipeline
    lanes: int
    batch_size: int
    seed: int
    owned: Sequence[Any]
    reporter: Reporter

    @property
    def sparse(self) -> bool:
        return _sparse(self.pipeline)

    @cached_property
    def _split(self) -> tuple[tuple[Stage, ...], tuple[Stage, ...]]:
        stages = _stages(self.pipeline)
        at = Pipeline(None, stages).in_lanes
        return stages[:at], stages[at:]

    @property
    def per_batch(self) -> tuple[Stage, ...]:
        """The stages that are left to do when a batch has been cut."""
        return self._split[1]

    def open(self, epoch: int, lane: int) -> Chain:
        return self._chain(self.pipeline, self._split[0], epoch, lane, self.seed, "")

    def _chain(
        self,
        pipeline: Pipeline,
        stages: Sequence[Stage],
        epoch: int,
        lane: int,
        seed: int,
        name: str,
    ) -> Chain:
        """A source, then a `Staged` link for the stages up to each that regroups, and after those.

        `Text(...).map(tokenize).filter(f).pack(1024)` becomes this chain:

            Interleaved -> Staged(decode, tokenize, filter, pack) -> SameFields -> Packed

        `name` is empty, unless the pipeline is a source of a mix.
        """
        source = self._source(pipeline, epoch, lane, seed, direct=not name and not stages)
        last: Windows = source
        pending: list[Stage] = []
        origin = None if isinstance(pipeline.source, Mixture) else pipeline.source
        label = repr(name) if name else origin.reading.name if origin else "the mix"
        patience = Patience(source, label, self.lanes, pipeline.cycled, first=origin is not None)
        ends = origin and origin.reading.ends and not pipeline.cycled
        place, while_empty = origin and origin.place, patience.check if pipeline.cycled else None
        for number, stage in enumerate(stages, start=1):
            key, choice = (seed, epoch, lane, number), Choice()
            pending.append(_choosing(stage, choice) if stage.verb == "pack" else stage)
            if stage.regroups or number == len(stages):
                how = Staging(
                    fused(pending),
                    self.owned,
                    pipeline.max_skipped,
                    _sparse(pipeline),
                    place,
                    while_barren=None if ends else patience.check,
                    wants_many=stage.regroups and not pipeline.lanes and self.lanes > 1,
                )
                last = Staged(last, how, (b"stages", *key), lane, self.reporter)
                pending, place, patience = [], None, replace(patience, first=False)
            if stage.regroups:
                nbytes = (pipeline.memory or 0) // self.lanes
                last = _regrouped(last, source, stage, choice, (b"pool", *key), nbytes)
        return Chain(source, last, while_empty)

    def _source(self, pipeline: Pipeline, epoch: int, lane: int, seed: int, direct: bool) -> Source:
        origin, lanes, cycled = pipeline.source, self.lanes, pipeline.cycled
        if isinstance(origin, Mixture):

            def open_source(name: str) -> Chain:
                inner = origin.pipelines[name]
                stages = _stages(inner)[: -1 if _all_compact(origin) else None]
                return self._chain(inner, stages, 0, lane, digest_text(seed, name), name)

            return Mixed(origin, open_source, lane, lanes, self.batch_size if direct else None)
        if origin.stream is None:
            return IndexSource(
                origin.reading, epoch, lane, lanes, cycled, cycled and not direct, origin.read
            )
        if (groups := origin.reading.groups) == lanes:
            return Interleaved(origin.stream, epoch, lane, cycled)
        memory = pipeline.memory or 0
        new = Group(origin.stream, epoch, lane % groups, cycled, memory // (8 * groups))
        group = origin.groups.setdefault((epoch, lane % groups), new)
        return Shared(group, lane, lanes, self.batch_size, memory // lanes)


def _choosing(pack: Any, choice: Choice) -> Stage:
    """All lanes share one packer, but each chooses its own fields."""
    return Stage("pack", partial(pack.function, choice=choice))


def _regrouped(
    inner: Windows, source: Source, stage: Any, choice: Choice, key: Any, nbytes: int
) -> Windows:
    if stage.verb == "batch_by":
        return Grouped(inner, source, stage.function.budget, key, nbytes)
    tokens, packer = SameFields(inner, choice), stage.function
    return Packed(tokens, packer) if packer.split else Fitted(tokens, packer, key, nbytes)


def _stages(pipeline: Pipeline) -> tuple[Stage, ...]:
    """The user's, and those that turn what is read into samples, and compact rows into fields."""
    origin = pipeline.source
    stages = [UNFOLD] * _all_compact(origin) if isinstance(origin, Mixture) else [*origin.decoding]
    for stage in pipeline.stages:
        stages += [stage, UNFOLD] if stage.verb == "pack" else [stage]
    return tuple(stages)


def _all_compact(mixture: Mixture) -> bool:
    """Whether rows can be mixed as they are, and unfolded afterwards."""
    compact = all(_stages(each)[-1:] == (UNFOLD,) for each in mixture.pipelines.values())
    packers: Any = (
        s.function
        for p in mixture.pipelines.values()
        for q in p.walk()
        for s in q.stages
        if s.verb == "pack"
    )
    return compact and len({packer.length for packer in packers}) == 1


def _sparse(pipeline: Pipeline) -> bool:
    return isinstance(pipeline.source, Mixture) or pipeline.source.sparse
