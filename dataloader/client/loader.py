"""The loader that a training script iterates: epochs, checkpoints and the life of its feed."""

import os
import secrets
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any, Self

import msgspec

from dataloader.client import commands as control
from dataloader.client.devices import Device
from dataloader.client.feed import Feed, ServiceFeed
from dataloader.client.inline import InlineFeed
from dataloader.client.options import Reading, from_environment
from dataloader.client.queue import Queue
from dataloader.client.service import Service, settings_from
from dataloader.client.skips import Skips
from dataloader.data.batch import Batch
from dataloader.data.failure import Failure
from dataloader.errors import ConfigError, DataError, ServiceError, whole
from dataloader.execute.frozen import Bundle
from dataloader.execute.runs import read_batch
from dataloader.plan import checkpoint
from dataloader.plan.samplers import BatchSampler, Sampler
from dataloader.plan.spec import Batching, Pipeline, Spec
from dataloader.plan.steps import LastBatch, Position, Step
from dataloader.transport.address import Address
from dataloader.transport.host import worker_count
from dataloader.transport.tcp.keys import KeyPath


class Loader:
    """Batches of a dataset, made ahead of time by worker processes. Each `for` is the next epoch.

    Nothing is started or copied until the first batch is wanted.

    Args:
        dataset: A `RandomDataset`, a `StreamDataset`, or anything with `__len__` and `__getitem__`.
        batch_size: Samples per batch, on each rank. 1 unless given.
        shuffle: Use a new order in each epoch.
        seed: Decides the order, and every random number that the pipeline draws.
        sampler: An order of your own, in place of `shuffle`.
        repeat: Run the epochs together as one endless sequence of full batches.
        workers: How many processes make batches. 0 makes them in this one.
        threads: How many threads each worker reads a `thread_safe` dataset with.
        task_timeout: Seconds after which a silent worker is replaced.
        worker_memory: Growth in bytes, or as in "2GB", after which a worker is replaced.
        rank: This process's number among `world_size` that share each epoch.
        world_size: See `rank`.
        last_batch: "keep", "pad" or "drop" an epoch's incomplete last step.
        prefetch: The most batches to make ahead. By default, enough to keep the workers busy.
        prefetch_bytes: The most memory that those may take. 1 GiB by default.
        ordered: If False, an epoch's batches come as soon as they are ready.
        timeout: Seconds to wait for a batch before a `ServiceError`, after which you may retry.
        device: "cpu" or "cuda" for torch tensors there, in place of numpy arrays.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        shuffle: bool = False,
        seed: int = 0,
        sampler: Sampler | BatchSampler | None = None,
        repeat: bool = False,
        workers: int | str = "auto",
        threads: int = 1,
        task_timeout: float = 600,
        worker_memory: int | str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        last_batch: LastBatch | None = None,
        prefetch: int | None = None,
        prefetch_bytes: int | str | None = None,
        ordered: bool = True,
        timeout: float | None = None,
        device: Any = None,
    ) -> None:
        self._batching = Batching(dataset, batch_size, shuffle, seed, sampler, repeat)
        sharers = from_environment("LOCAL_WORLD_SIZE")
        self._settings = settings_from(workers, threads, task_timeout, worker_memory, sharers)
        self._prepare(
            Reading.check(
                rank, world_size, last_batch, prefetch, prefetch_bytes, ordered, timeout, device
            )
        )

    def _prepare(self, reading: Reading) -> None:
        self._reading, self._pid = reading, os.getpid()
        self._feed: Feed | None = None
        self._resources = ExitStack()
        self._close = weakref.finalize(self, _close, self._resources, self._pid)
        self._turn = 0  # the newest iterator's number
        self._taken = 0  # batches given since the position was last set

    @cached_property
    def _pipeline(self) -> Pipeline:
        return self._batching.build()

    @cached_property
    def _spec(self) -> Spec:
        return self._pipeline.spec

    @cached_property
    def _queue(self) -> Queue:
        return Queue(self._reading.cutter(self._spec), self._reading.ordered, self._spec.live)

    @cached_property
    def _skips(self) -> Skips:
        return Skips(self._spec)

    @cached_property
    def _device(self) -> Device:
        device = self._reading.device()
        # Its copies must end before slabs are unmapped.
        self._resources.callback(device.prepare, [])
        return device

    def _check_open(self) -> None:
        if not self._close.alive:
            raise ServiceError("this loader is closed")

    def _start(self) -> Feed:
        self._check_open()
        if self._feed is None:
            self._check_ranks()
            with ExitStack() as resources:
                self._feed = self._start_feed(resources)
                self._resources.push(resources.pop_all())
        return self._feed

    def _start_feed(self, resources: ExitStack) -> Feed:
        if not self._settings.workers:
            bundle = Bundle.freeze(self._pipeline, self._settings)
            resources.callback(bundle.close)
            return InlineFeed(bundle)
        address = Address.parse(f"loader-{os.getpid()}-{secrets.token_hex(4)}")
        service = resources.enter_context(Service(self._pipeline, self._settings, address))
        return ServiceFeed(address, self._reading.hello(), None, resources, service._check)

    def _check_ranks(self) -> None:
        lanes, name = self._spec.lanes, self._spec.name
        if lanes and self._reading.world_size > 1:
            if lanes.live:
                raise ConfigError(f"ranks can share the live source {name} only through dl.serve")
            if not lanes.sized:
                warnings.warn(
                    f"{name} has no shard_size(), so every rank must read all of it. "
                    "Add one, or read it once with dl.serve and dl.connect",
                    stacklevel=4,
                )

    def __len__(self) -> int:
        """This rank's steps in a full epoch."""
        if (steps := self._queue.cutter.steps()) is None:
            why = "repeat=True never ends" if self._spec.repeat else "the stream has no size()"
            raise TypeError(f"this loader has no length: {why}")
        return steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        if self._taken and not self._spec.repeat:
            left = self._queue.cutter.step(self._queue.position).cut
            if self._taken == 1 and self._reading.world_size > 1 and left:
                warnings.warn(
                    "an epoch was left after one batch, so this rank is now an epoch ahead of any "
                    "that did not do the same. To look at a batch, use loader.peek()",
                    stacklevel=2,
                )
            self._seek(Position(self.epoch + 1))
        self._turn += 1
        return Epoch(self)

    def _seek(self, position: Position, skipped: int = 0) -> None:
        if self._taken:
            self._turn += 1
        self._queue.seek(position)
        self._taken = 0
        self._skips.restart(skipped)

    def _due(self) -> tuple[Step, Any]:
        """The next step and its parcel, waiting if need be. Raises the step's failure."""
        if os.getpid() != self._pid:
            self._adopt_fork()
        queue = self._queue
        while not (self._feed and (due := queue.due())):
            self._start().wait(queue, self._reading.timeout)
        step, answer = due
        if isinstance(answer, Failure):
            queue.retry(step)
            raise answer.error()
        return due

    def _adopt_fork(self) -> None:
        if self._feed:
            raise ServiceError("a loader that has started cannot be used in a forked process")
        self._pid = os.getpid()
        self._close.detach()
        self._close = weakref.finalize(self, _close, self._resources, self._pid)

    def _open(self, step: Step, written: Any) -> tuple[Batch, list[str]]:
        return read_batch(written, *self._queue.cutter.label(step))

    def _next(self) -> Batch | None:
        step, parcel = self._due()
        if step.cut is None:
            self._seek(step.after)
            return None
        batch, skipped = self._open(step, self._device.take(parcel))
        if skipped:
            self._skips.add(skipped, step.after.samples)
            self._start().clock.skipped += len(skipped)
        self._queue.take(step)
        self._taken += 1
        if step.after.epoch != step.before.epoch:
            self._skips.restart()
        assert self._feed
        with suppress(ServiceError):  # this batch is counted, so it must arrive; a wait will raise
            self._feed.refill(self._queue)
        if ahead := self._device.ahead:
            answers = self._queue.next_answers(ahead)
            self._device.prepare([each for each in answers if not isinstance(each, Failure)])
        return batch

    def peek(self) -> Batch:
        """A copy of the next batch. Nothing moves."""
        step, parcel = self._due()
        if step.cut is not None:
            return self._open(step, self._device.take(parcel, copy=True))[0]
        if step.before.samples == 0 or self._spec.live:
            raise ConfigError("there is no batch to peek at: this rank's epoch has none left")
        self._queue.seek(step.after)
        try:
            return self.peek()
        finally:
            self._queue.seek(step.before)

    @property
    def epoch(self) -> int:
        """The epoch that is being read, or that the next `for` will read."""
        return self._queue.position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. A position just restored inside that epoch is kept."""
        if whole("epoch", epoch) != self.epoch or self._taken:
            self._seek(Position(int(epoch)))

    def _at_end(self) -> bool:
        return self._queue.cutter.ends_at(self._queue.position)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch, as small JSON-safe data."""
        spec = self._spec
        if self._taken and spec.size is None and not spec.repeat and not spec.live and self._feed:
            with suppress(DataError, ServiceError):
                self._due()  # only reading on tells whether that was the epoch's last batch
        position = self._queue.position
        if self._taken and self._at_end():
            return checkpoint.save(spec, Position(position.epoch + 1), 0)
        if self._taken and not self._reading.ordered:
            raise ConfigError("with ordered=False, a state can be taken only between epochs")
        return checkpoint.save(spec, position, self._skips.count)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Go on from any rank's state. Unless `strict` is False, the pipeline must be the same."""
        self._seek(*checkpoint.restore(self._spec, state, strict))

    def scale(self, workers: int) -> None:
        """Set the number of workers in each pool. The batches stay the same."""
        self._check_open()
        if isinstance(self._feed, ServiceFeed):
            control.scale(self._feed.address, workers)
        elif self._feed is None:
            self._settings = msgspec.structs.replace(
                self._settings, workers=worker_count(whole("workers", workers)), auto=False
            )
        else:
            raise ConfigError("this loader runs inline (workers=0), and has no pool to scale")

    def stats(self) -> dict[str, Any]:
        """Where the time goes, as JSON-safe data with a one-sentence "verdict"."""
        return msgspec.to_builtins(self._start().report(self._queue))  # type: ignore[no-any-return]

    def close(self) -> None:
        """Stop what this loader started. Batches that you hold stay valid."""
        if self._feed:
            self._queue.clear()
        self._feed = None
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()


class Epoch(Iterator[Batch]):
    """One `for` over a loader."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._turn, self._ended = loader, loader._turn, False

    def __next__(self) -> Batch:
        if self._ended:
            raise StopIteration
        if self._turn != self._loader._turn:
            raise ConfigError(
                "this iterator was ended by a newer iter(), set_epoch() or load_state_dict(): a "
                "loader has one position. Use a second loader to read two places at once"
            )
        if (batch := self._loader._next()) is None:
            self._ended = True
            raise StopIteration
        return batch


def _close(resources: ExitStack, owner: int) -> None:
    if os.getpid() == owner:
        resources.close()


def connect(
    address: str | None = None,
    key: KeyPath | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    last_batch: LastBatch | None = None,
    prefetch: int | None = None,
    prefetch_bytes: int | str | None = None,
    ordered: bool = True,
    timeout: float | None = None,
    device: Any = None,
) -> Loader:
    """A loader that reads from a running service. See `Loader` for the arguments.

    It waits 60 seconds for the service to appear, or `timeout` if that is less.
    """
    reading = Reading.check(
        rank, world_size, last_batch, prefetch, prefetch_bytes, ordered, timeout, device
    )
    loader = Loader.__new__(Loader)
    loader._prepare(reading)
    with ExitStack() as resources:
        loader._feed = ServiceFeed(Address.parse(address, key), reading.hello(), timeout, resources)
        loader._resources.push(resources.pop_all())
    loader._spec = loader._feed.spec
    return loader
