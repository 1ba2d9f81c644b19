"""A source, and what the verbs have added to it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from dataloader.data.stages import Stage
from dataloader.data.weights import Schedule


@dataclass(frozen=True)
class Pipeline:
    source: Any  # a dataset, or a `Mixture` of other pipelines
    stages: tuple[Stage, ...] = ()
    max_skipped: float | None = None
    max_shards: int = 0
    scope: str = ""  # a loader adds it: the source of a mix whose `skip_errors` this is
    lanes: int | None = None
    window: int | None = None
    memory: int | None = None
    cycled: bool = False
    size: int | None = None  # of a cycled pipeline's epoch
    cached: int | None = None  # how many stages come before the cache
    cache_limit: int | None = None
    sampling: Any = None  # a loader adds it: the sampler, or the sizes of the streams' shards

    @property
    def in_lanes(self) -> int:
        """How many stages run before batches are cut: up to the last that changes the count."""
        return max((n for n, stage in enumerate(self.stages, 1) if stage.recounts), default=0)

    @property
    def recounted(self) -> bool:
        """Whether its samples are no longer its source's, one for one."""
        return self.cycled or self.in_lanes > 0

    @property
    def grouped(self) -> bool:
        """Whether it makes its own batches."""
        return any(stage.verb == "batch_by" for stage in self.stages)

    @property
    def packs(self) -> bool:
        return any(stage.verb == "pack" for each in self.walk() for stage in each.stages)

    def walk(self) -> Iterator["Pipeline"]:
        """This pipeline, and all that are mixed into it."""
        yield self
        if isinstance(self.source, Mixture):
            for inner in self.source.pipelines.values():
                yield from inner.walk()

    def leaves(self) -> list["Pipeline"]:
        """Those that read a dataset."""
        return [each for each in self.walk() if not isinstance(each.source, Mixture)]

    def with_sources(self, change: Callable[[Any], Any]) -> "Pipeline":
        """With `change(dataset)` in place of each dataset, in the order of `leaves`."""
        if not isinstance(self.source, Mixture):
            return replace(self, source=change(self.source))
        inner = {name: each.with_sources(change) for name, each in self.source.pipelines.items()}
        return replace(self, source=replace(self.source, pipelines=inner))


@dataclass(frozen=True)
class Mixture:
    """The source of a mix of streams. Each of its pipelines is cycled."""

    pipelines: dict[str, Pipeline]
    schedule: Schedule
    shuffle: bool
    source_field: str | None
