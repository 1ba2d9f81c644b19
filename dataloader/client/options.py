"""Checking the arguments of `Loader`, `serve` and `connect` that do not decide the samples."""

import os
from typing import Any, get_args

from dataloader.client.devices import device_for
from dataloader.errors import ConfigError, byte_count, flag, seconds, whole_number
from dataloader.plan.orders import MAX_INDICES
from dataloader.plan.shares import LastBatch, Steps
from dataloader.plan.spec import Spec
from dataloader.transport.host import worker_count
from dataloader.transport.messages import MAX_CREDITS, ClientHello, Settings

PREFETCH_BYTES = 1 << 30


class Options:
    """How one client reads."""

    def __init__(
        self,
        rank: int | None,
        world_size: int | None,
        last_batch: LastBatch | None,
        prefetch: int | None,
        prefetch_bytes: int | str | None,
        ordered: bool,
        timeout: float | None,
        device: Any,
    ) -> None:
        if rank is None and world_size in (None, 1):
            if world_size is None and (found := from_environment("WORLD_SIZE")) > 1:
                raise ConfigError(
                    f"WORLD_SIZE is {found}, so pass rank= and world_size=: this process's part "
                    "of the data, or rank=0, world_size=1 for all of it"
                )
            rank, world_size = 0, 1
        if rank is None or world_size is None:
            raise ConfigError(f"pass both rank= and world_size=; got {rank=}, {world_size=}")
        if whole_number("rank", rank) >= whole_number("world_size", world_size, 1):
            raise ConfigError(f"rank counts from 0 and must be below {world_size=}; got {rank=}")
        if prefetch is not None and whole_number("prefetch", prefetch, 1) > MAX_CREDITS:
            raise ConfigError(f"prefetch must be at most {MAX_CREDITS}, got {prefetch}")
        self.ordered = flag("ordered", ordered)
        check_last_batch(last_batch)
        self.rank, self.world_size, self.last_batch = int(rank), int(world_size), last_batch
        self.prefetch = None if prefetch is None else int(prefetch)
        nbytes = PREFETCH_BYTES if prefetch_bytes is None else prefetch_bytes
        self.prefetch_bytes = byte_count("prefetch_bytes", nbytes)
        self.timeout = None if timeout is None else seconds("timeout", timeout)
        self.device = device_for(device)

    def steps(self, spec: Spec) -> Steps:
        default: LastBatch = "pad" if self.world_size > 1 else "keep"
        last_batch = self.last_batch or spec.last_batch or default
        return Steps(
            spec.size, spec.batch_size, self.rank, self.world_size, last_batch, spec.repeat
        )

    def hello(self) -> ClientHello:
        return ClientHello("", self.world_size, self.prefetch, self.prefetch_bytes, rank=self.rank)


def settings_from(
    workers: int | str,
    threads: int,
    task_timeout: float,
    worker_memory: int | str | None,
    sharers: int = 1,
) -> Settings:
    """How the workers run. `sharers` is the number of loaders that share this host's cores."""
    count = worker_count(workers, sharers)
    memory = None if worker_memory is None else byte_count("worker_memory", worker_memory)
    threads = whole_number("threads", threads, 1)
    return Settings(
        count, threads, seconds("task_timeout", task_timeout), memory, workers == "auto"
    )


def check_batch_size(spec: Spec, filled: bool, served: bool) -> None:
    """Refuse a batch that could never be made. If `filled`, repeats bring it up to its size."""
    size = spec.batch_size if filled or spec.size is None else min(spec.batch_size, spec.size)
    if size <= MAX_INDICES:
        return
    if filled and (spec.size is None or size > spec.size):
        why = "it would be filled up with repeats, which is done for"
    elif served and not spec.lanes:
        why = "unless a Loader has workers=0, a batch has"
    else:
        return
    raise ConfigError(
        f"batch_size is {spec.batch_size:,}, but {why} at most {MAX_INDICES:,} samples"
    )


def check_last_batch(last_batch: LastBatch | None) -> None:
    if last_batch not in (None, *get_args(LastBatch)):
        raise ConfigError(f'last_batch must be "keep", "pad" or "drop", got {last_batch!r}')


def from_environment(name: str) -> int:
    """A count that launchers such as torchrun set; 1 without one."""
    value = os.environ.get(name, "")
    return max(1, int(value)) if value.isdecimal() else 1
