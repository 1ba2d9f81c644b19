"""This host's cores, memory and open files, and how our processes share them."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from dataloader.errors import ConfigError, ServiceError, whole_number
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


def _cgroup_limits(root: Path, v1: list[str], v2: list[str]) -> Iterator[list[int]]:
    """The numbers in these files, for each of this process's cgroups that sets a limit."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else []:
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            base = root / "sys/fs/cgroup" / controllers / folder
            with suppress(OSError, ValueError):  # no such file, or "max"
                text = " ".join((base / file).read_text() for file in (v1 if controllers else v2))
                if min(numbers := [int(word) for word in text.split()]) > 0:
                    yield numbers


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that affinity and cgroup quotas leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = _cgroup_limits(root, ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    return min([cores or 1, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory(root: Path = Path("/")) -> int:
    limits = _cgroup_limits(root, ["memory.limit_in_bytes"], ["memory.max"])
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(limit for (limit,) in limits)])


def out_of_files() -> ServiceError:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return ServiceError(
        f"process {os.getpid()} is at its limit of {limit} open files. Close some, or raise the "
        "limit with `ulimit -n`"
    )


def require_files(count: int) -> None:
    """Check that so many more can be opened. ZeroMQ aborts the process if it finds none."""
    with ExitStack() as opened:
        try:
            for _ in range(count):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            raise out_of_files() from error


def worker_count(workers: int | str, sharers: int = 1) -> int:
    """Resolve a `workers` argument, for one of `sharers` loaders on this host."""
    if workers == "auto":
        cores = usable_cores() // sharers
        return max(1, cores - 1 if cores > 2 else cores)  # on two cores, a second worker still pays
    if isinstance(workers, str) or whole_number("workers", workers) > MAX_WORKERS:
        raise ConfigError(f'workers must be "auto" or from 0 to {MAX_WORKERS}, got {workers!r}')
    return int(workers)
