"""This host's cores, and how our processes share them."""

import math
import os
from contextlib import suppress
from pathlib import Path

from dataloader.errors import ConfigError, whole
from dataloader.transport.messages import MAX_WORKERS

# Workers are the parallelism; a library's own threads would only fight them for cores.
ONE_THREAD = dict.fromkeys(
    [
        "MKL_NUM_THREADS",
        "OMP_NUM_THREADS",
        "OPENBLAS_NUM_THREADS",
        "OPENCV_FOR_THREADS_NUM",
        "RAYON_NUM_THREADS",
        "VECLIB_MAXIMUM_THREADS",
    ],
    "1",
)


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that affinity and cgroup quotas leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else []:
        _, controllers, name = line.split(":", 2)
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            base = root / "sys/fs/cgroup" / controllers / folder
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((base / f).read_text() for f in files).split())
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return min(limits)


def worker_count(workers: int | str, sharers: int = 1) -> int:
    """Resolve a `workers` argument, for one of `sharers` loaders on this host."""
    if workers == "auto":
        cores = usable_cores() // sharers
        return max(1, cores - 1 if cores > 2 else cores)  # on two cores, a second worker still pays
    if isinstance(workers, str) or whole("workers", workers) > MAX_WORKERS:
        raise ConfigError(f'workers must be "auto" or from 0 to {MAX_WORKERS}, got {workers!r}')
    return int(workers)
