"""What a mix and a concat share: several datasets, each with its own transforms, as one."""

import logging
from collections.abc import Mapping
from inspect import getattr_static
from typing import Any

import numpy as np

from dataloader.data import copies, fields, joining, stages
from dataloader.data.adapters import corrections_of, fingerprint_of, origin
from dataloader.data.batch import Indices
from dataloader.data.dataset import RandomDataset, unwrap
from dataloader.data.fields import Samples
from dataloader.data.file_order import FileOrder
from dataloader.data.pipeline import Pipeline
from dataloader.data.registry import create
from dataloader.errors import ConfigError, DataError, whole_number

log = logging.getLogger("dataloader")


def pipeline_of(dataset: Any) -> Pipeline:
    """Of a dataset, or of a table with a `type` and its parameters."""
    if isinstance(dataset, dict) and "type" in dataset:
        dataset = create(dataset["type"], **{k: v for k, v in dataset.items() if k != "type"})
    return unwrap(dataset)


def compare_classes(pipelines: Mapping[str, Pipeline]) -> None:
    """Warn if a label means one thing in one dataset, and another in the next."""
    meanings: dict[int, tuple[str, str]] = {}
    for name, pipeline in pipelines.items():
        classes = getattr_static(origin(pipeline.source), "classes", None)  # runs no property
        for label, meaning in enumerate(map(repr, classes if type(classes) is list else ())):
            if (first := meanings.setdefault(label, (meaning, name)))[0] != meaning:
                return log.warning(
                    "label %d is %s in %r and %s in %r, whose classes differ. Give them the same "
                    "class folders, empty if need be, or renumber the labels with .map(f)",
                    *(label, *first, meaning, name),
                )


class Source:
    """One random dataset of a mix or a concat, with its own transforms."""

    def __init__(self, name: str, pipeline: Pipeline) -> None:
        self.dataset = pipeline.source
        if pipeline.max_skipped is not None:
            raise ConfigError(f"move .skip_errors() from {name!r} to the mix itself")
        self.name, self.stages = name, stages.fused(pipeline.stages)
        self.size = whole_number(f"the size of {name!r}", self.dataset.size(), 1)

    def fingerprint(self) -> str:
        later = self.dataset.later_weights() if isinstance(self.dataset, Combined) else None
        return f"{self.name} {self.size} {fingerprint_of(self.dataset) or ''}{later or ''}".strip()

    def opened(self) -> "Source":
        return copies.changed(self, dataset=copies.opened(self.dataset))

    def read(self, indices: Indices) -> Samples:
        try:
            # A copy, since the dataset may lend its own samples and a stage may edit them.
            samples = fields.detach(fields.as_samples(self.dataset.next(indices)))
            if self.stages:
                samples = fields.detach(stages.apply(self.stages, samples))
        except Exception as error:
            which = f"sample {indices[0]}" if len(indices) == 1 else f"{len(indices)} samples"
            raise DataError(f"{which} of {self.name!r}: {type(error).__name__}: {error}") from error
        if (count := fields.count(samples)) != len(indices):
            raise ConfigError(f"{self.name!r} gave {count} samples for {len(indices)} indices")
        return samples


class Combined(RandomDataset):
    """Several random datasets as one."""

    def __init__(self, sources: list[Source], file_order: FileOrder) -> None:
        self._sources, self._file_order = sources, file_order
        self._corrections = [why for source in sources for why in corrections_of(source.dataset)]

    def later_weights(self) -> Any:
        """A mix's `changes`. Its own fingerprint leaves them out, but one that holds it cannot."""
        return None

    def open(self) -> None:
        for source in self._sources:
            source.dataset.open()

    def _opened_copy(self) -> Any:
        return copies.changed(self, _sources=[source.opened() for source in self._sources])

    def _interleaved(self, parts: list[Samples], owners: Indices) -> Samples:
        """One batch, from what each of the `owners` of its rows has read."""
        try:
            joined = joining.join(parts)
        except ValueError as error:
            names = (repr(self._sources[number].name) for number in np.unique(owners).tolist())
            raise ValueError(f"cannot make one batch of {' and '.join(names)}: {error}") from error
        return fields.take(joined, owners.argsort(kind="stable").argsort())
