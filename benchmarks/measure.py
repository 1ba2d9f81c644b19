"""One measurement of one contender, meant to have a process to itself."""

from contextlib import closing

import numpy as np

from .consumer import throughput
from .contenders import CONTENDERS
from .workloads import WORKLOADS, InMemory


def samples_per_second(workload: str, contender: str, workers: int, seconds: float) -> float:
    work = WORKLOADS[workload]()
    with closing(CONTENDERS[workload][contender].start(work, workers)) as batches:
        if isinstance(work, InMemory):
            _check(work, *next(batches))
        return throughput(batches, seconds)


def _check(work: InMemory, data: np.ndarray, label: np.ndarray) -> None:
    """Refuse to time a contender that does other work than the rest."""
    expected, _ = work.read(np.arange(work.batch_size))
    got, wanted = (data.shape, data.dtype), (expected.shape, expected.dtype)
    assert got == wanted, f"expected a batch of {wanted}, got {got}"
    assert len(label) == len(data), f"{len(label)} labels for {len(data)} samples"
    assert np.allclose([data.min(), data.max()], [expected.min(), expected.max()], atol=1e-4), (
        "the values are not normalised as the workload says"
    )
    assert not np.array_equal(label, work.label[: len(label)]), "the samples are not shuffled"
