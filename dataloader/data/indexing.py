"""Reading samples in the user's own process, as `data[i]` does, without a loader."""

import operator
from typing import Any

import numpy as np

from dataloader.data import copies, fields, stages
from dataloader.data.names import has_own
from dataloader.data.pipeline import Pipeline
from dataloader.data.stages import StageFailure
from dataloader.errors import DataError


def transformed(pipeline: Pipeline, samples: fields.Samples) -> fields.Samples:
    try:
        return stages.apply(pipeline.stages, samples)
    except StageFailure as failure:
        raise DataError(str(failure), failure.stage) from failure.__cause__


def sample_at(pipeline: Pipeline, index: Any) -> Any:
    source = pipeline.source
    if pipeline.stages and has_own(source, "__getitem__"):
        samples: fields.Samples = [source[index]]
    else:
        if not hasattr(index, "__index__") or np.ndim(index):
            raise TypeError(
                f"a dataset's index must be one integer, got {type(index).__name__}. "
                "For several samples, use .select(indices) or .take(n)"
            )
        if not -(size := source.size()) <= (index := operator.index(index)) < size:
            raise IndexError(f"index {index} is outside a dataset of {size} samples")
        samples = fields.as_samples(copies.opened(source).next(np.array([index % size], np.int64)))
    if pipeline.stages:  # on a copy, since the dataset may lend its own and a stage may edit it
        samples = transformed(pipeline, fields.take(samples))
    if not isinstance(samples, list) and fields.common_length(samples) != 1:
        return samples  # a stage has made a batch without rows, as by joining the samples' tokens
    return fields.split(samples)[0]
