"""The table of contenders, filled by the `contender` decorator."""

from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from ..isolation import BASELINE

Run = Generator[Sequence[np.ndarray], None, None]
"""Endless batches, each given as its fields. Closing it stops the loader."""

Start = Callable[[Any, int], Run]
"""Takes the workload and the number of workers."""

# Our workers stop glibc from returning freed batches to the kernel, which saves faulting them in
# again. A peer's user can do the same from the environment, so every peer gets it.
KEEP_HEAP = {
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_TOP_PAD_": str(2**28),  # keeps the heaps of other threads too
}


@dataclass(frozen=True)
class Contender:
    name: str
    module: str
    start: Start
    baseline: str | None = None  # another checkout of this project to run it with

    @property
    def installed(self) -> bool:
        return find_spec(self.module) is not None

    @property
    def env(self) -> Mapping[str, str]:
        if self.baseline:
            return {BASELINE: self.baseline}
        return {} if self.module == "dataloader" else KEEP_HEAP


CONTENDERS: dict[str, dict[str, Contender]] = defaultdict(dict)
"""By workload, then by name. One name may have a different function for each workload."""


def contender(
    name: str, *, module: str, workloads: Sequence[str] = ("small", "large")
) -> Callable[[Start], Start]:
    """Enter a function for `workloads`. It imports `module` itself, so that no other run does."""

    def register(start: Start) -> Start:
        for workload in workloads:
            CONTENDERS[workload][name] = Contender(name, module, start)
        return start

    return register
