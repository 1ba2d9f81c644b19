"""The loader that a training script iterates: epochs, checkpoints and the life of its feed.

A `for` goes through `Epoch.__next__` to `Loader._next`. That gets the next batch's parcel from the
feed, opens it on the device, and returns the batch with the cursor that follows it.
"""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from functools import partial
from typing import Any, Self

import msgspec

from dataloader.client.cursor import Cursor
from dataloader.client.devices import Device
from dataloader.client.inline import InlineFeed
from dataloader.client.interface import Feed
from dataloader.client.options import Options, check_batch_size, from_environment, settings_from
from dataloader.client.prefetching import PrefetchingFeed
from dataloader.client.ranks import check_marks, check_ranks
from dataloader.client.service import start_private
from dataloader.client.shield import Shield
from dataloader.client.skips import Skips
from dataloader.data.batch import Batch
from dataloader.errors import ConfigError, DataError, ServiceError, warn, whole_number
from dataloader.execute.frozen import FrozenPipeline
from dataloader.plan import checkpoint
from dataloader.plan.describe import check_batching, describe
from dataloader.plan.orders import Mark
from dataloader.plan.samplers import GivenSampler
from dataloader.plan.shares import LastBatch, Position
from dataloader.plan.spec import Spec
from dataloader.plan.stream.marks import latest
from dataloader.transport.host import worker_count
from dataloader.transport.parcels import Parcel

_loaders: "weakref.WeakSet[Loader]" = weakref.WeakSet()


def _unlock() -> None:
    """A fork does not have the threads that held these locks, and would wait for them for ever."""
    for loader in _loaders:
        loader._lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock)


class Loader:
    """Batches of a dataset, made ahead of time by worker processes. Each `for` is the next epoch.

    Nothing is started or copied until the first batch is wanted.

    Args:
        dataset: A `RandomDataset`, a `StreamDataset`, or anything with `__len__` and `__getitem__`.
        batch_size: Samples per batch, on each rank. 1 unless given.
        shuffle: Use a new order in each epoch.
        seed: Decides the order, and every random number that the pipeline draws.
        sampler: An order of your own, or a list of indices, in place of `shuffle`.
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
        sampler: GivenSampler | None = None,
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
        check_batching(dataset, batch_size, shuffle, seed, sampler, repeat)
        self._describe = partial(describe, dataset, batch_size, shuffle, seed, sampler, repeat)
        sharers = from_environment("LOCAL_WORLD_SIZE")
        self._settings = settings_from(workers, threads, task_timeout, worker_memory, sharers)
        self._prepare(
            Options(
                rank, world_size, last_batch, prefetch, prefetch_bytes, ordered, timeout, device
            )
        )

    def _prepare(self, options: Options) -> None:
        self._options, self._shield = options, Shield()
        weakref.finalize(self, self._shield.close)
        self._lock = threading.RLock()  # held by whichever thread uses the cursor
        _loaders.add(self)
        self._settled = False
        self._feed: Feed | None = None
        self._device: Device | None = None
        self._turn = 0  # the newest iterator's number; any other refuses to go on

    def _settle(self, spec: Spec | None = None) -> Spec:
        """On first use, ask the dataset for its size, and stand at the start."""
        if not self._settled:
            with self._lock:
                if spec is None and not self._settled:
                    self._pipeline, spec = self._describe()
                if spec:
                    self._spec, self._skips = spec, Skips(spec)
                    self._steps = self._options.steps(spec)
                    self._cursor, self._settled = Cursor(*self._steps.at(Position())), True
        return self._spec

    # Starting

    def _start(self) -> Feed:
        """The feed, which is made on first use."""
        feed = self._feed  # read before the check, since `close` may drop it in another thread
        self._shield.check_open()
        if feed is None:
            spec, served = self._settle(), bool(self._settings.workers)
            check_ranks(spec, self._steps, self._cursor)
            check_batch_size(spec, spec.repeat or self._steps.last_batch == "pad", served)
            frozen = FrozenPipeline.freeze(self._pipeline, spec, self._settings)
            if served:
                self._shield.call(self._launch, frozen)
            else:
                self._use(InlineFeed(frozen))
        return feed or self._start()

    def _launch(self, frozen: FrozenPipeline) -> None:
        with closing(frozen):
            # An earlier call, whose caller was interrupted, may have done it.
            if self._feed is None:
                service = start_private(frozen, self._shield.resources)
                address, check = service._address, service._check
                self._use(PrefetchingFeed(address, self._options, frozen.spec, self._shield, check))

    def _use(self, feed: Feed) -> None:
        feed.follow(self._spec, self._steps)
        self._feed = feed

    # Taking batches

    def _due(self, feed: Feed, cursor: Cursor) -> tuple[Cursor, int, Parcel | None]:
        """The next batch's cursor, number and parcel, waiting if need be. Raises its failure.

        There is no parcel at an epoch's end. With `repeat`, the cursor passes that by itself.
        """
        while True:
            number, parcel = due = cursor.due or feed.due(cursor)
            if parcel or not self._steps.repeat:
                cursor.due = due
                return cursor, number, parcel
            cursor = cursor.following(self._steps)

    def _next(self, cursor: Cursor) -> tuple[Batch | None, Cursor]:
        """The next batch, or None at the end of the epoch, and the cursor to go on from.

        It may be interrupted anywhere and called again: nothing counts until that cursor is set.
        """
        feed = self._start()
        try:
            cursor, number, parcel = self._due(feed, cursor)
        except DataError:
            self._skips.hear(feed.notices)  # what was skipped may be the cause
            raise
        if feed.notices:
            feed.clock.skipped += self._skips.hear(feed.notices)
        if parcel is None:
            return None, cursor.following(self._steps)
        # This is still the position before the batch. Storing it keeps the parcel for a retry.
        self._cursor = cursor
        device = self._device or self._open_device()
        fields, index, size, pad, skipped = device.take(parcel, number)
        after = cursor.after(number, len(skipped), parcel.marks.get(number, ()))
        if skipped:
            reached = cursor.share.position(number + 1, self._spec.batch_size)
            self._skips.report(skipped, cursor.skipped, reached, size)
            feed.clock.skipped += len(skipped)
        parcel.taken.add(number)
        feed.gave(after, device)
        epoch = cursor.share.epoch
        return Batch(fields, index=index, size=size, pad=pad, epoch=epoch, step=number), after

    def _open_device(self) -> Device:
        device = self._options.device(self._shield)
        if device.ahead:  # its copies must end before slabs are unmapped
            self._shield.call(self._shield.resources.callback, device.prepare, [])
        self._device = device
        return device

    def peek(self) -> Batch:
        """A copy of the next batch. Nothing moves."""
        self._settle()
        with self._lock:
            cursor, number, parcel = self._due(feed := self._start(), self._cursor)
            if parcel is None and cursor.position(self._steps).samples and not self._spec.live:
                cursor, number, parcel = self._due(feed, cursor.following(self._steps))
            if parcel is None:
                raise ConfigError("there is no batch to peek at: this rank's epoch has none left")
            device = self._device or self._open_device()
            fields, index, size, pad, _ = device.take(parcel, number, copy=True)
        return Batch(fields, index=index, size=size, pad=pad, epoch=cursor.share.epoch, step=number)

    # Epochs and checkpoints

    def __len__(self) -> int:
        """This rank's steps in a full epoch."""
        spec = self._settle()
        size = spec.identity.get("sampler_size") if spec.size is None else spec.size
        if spec.repeat or size is None:
            why = "repeat=True never ends" if spec.repeat else "the stream has no size()"
            if spec.lanes and spec.lanes.recounted and size is None:
                why = "for epochs of a known size, end the pipeline with .cycle(size)"
            raise TypeError(f"this loader has no length: {why}")
        return self._steps.at(Position())[0].end(size, spec.batch_size)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        with self._lock:
            if self._settled and (cursor := self._cursor).taken and not self._spec.repeat:
                left = cursor.missing or cursor.number != self._steps.end(cursor.share)
                if cursor.taken == 1 and self._options.world_size > 1 and left:
                    warn(
                        "an epoch was left after one batch, so this rank is now an epoch ahead of "
                        "any that did not do the same. To look at a batch, use loader.peek()"
                    )
                self._go_to(self.epoch + 1)
            self._turn += 1
            return Epoch(self)

    def _go_to(self, epoch: int) -> None:
        with self._lock:
            cursor = self._cursor
            marks = cursor.marks.values() if (epoch, 0) >= cursor.position(self._steps) else ()
            self._seek(Position(epoch), 0, cursor.share.layout, marks)

    def _seek(self, position: Position, skipped: int, layout: int, marks: Iterable[Mark]) -> None:
        with self._lock:
            cursor = Cursor(
                *self._steps.at(position, layout), skipped=skipped, marks=latest({}, marks)
            )
            self._cursor, self._turn = cursor, self._turn + bool(self._cursor.taken)

    @property
    def epoch(self) -> int:
        """The epoch that is being read, or that the next `for` will read."""
        self._settle()
        return self._cursor.position(self._steps).epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. A position just restored inside that epoch is kept.

        An endless stream without `size` has no epochs, and goes on.
        """
        elsewhere = whole_number("epoch", epoch) != self.epoch or self._cursor.taken
        if elsewhere and not (self._spec.endless and self._spec.size is None):
            self._go_to(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch, as small JSON-safe data."""
        spec, cursor = self._settle(), self._cursor
        if cursor.taken and spec.size is None and not spec.endless and not spec.live:
            with self._lock, suppress(DataError, ServiceError):
                # Only reading on tells whether that was the epoch's last batch.
                self._due(self._start(), cursor := self._cursor)
        position = cursor.position(self._steps)
        if cursor.taken and self._steps.ends_at(position):
            position = Position(position.epoch + 1)
        elif cursor.taken and not self._options.ordered:
            raise ConfigError("with ordered=False, a state can be taken only between epochs")
        skipped = cursor.skipped if position.epoch == cursor.share.epoch else 0
        marks = cursor.marks
        if marks and (feed := self._feed):
            with nullcontext() if feed.thread_safe else self._lock:
                marks = feed.all_marks(cursor, wait=True)
        return checkpoint.save(spec, position, skipped, cursor.share.layout, marks.values())

    def load_state_dict(
        self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]], strict: bool = True
    ) -> None:
        """Go on from any rank's state, or from a list of all theirs. A stream then rereads less.

        Unless `strict` is False, the pipeline must be the same.
        """
        self._seek(*checkpoint.restore(self._settle(), state, strict))
        check_marks(self._spec, self._steps, self._cursor)

    # The service

    def scale(self, workers: int) -> None:
        """Set the number of workers in each pool. The batches stay the same."""
        self._shield.check_open()
        if feed := self._feed:
            feed.scale(workers)
        else:
            count = worker_count(whole_number("workers", workers))
            self._settings = msgspec.structs.replace(self._settings, workers=count, auto=False)

    def stats(self) -> dict[str, Any]:
        """Where the time goes, as JSON-safe data with a one-sentence "verdict"."""
        with nullcontext() if self._feed else self._lock:  # another thread may be in a long wait
            feed = self._start()
        return msgspec.to_builtins(feed.report())  # type: ignore[no-any-return]

    def close(self) -> None:
        """Stop what this loader started, from any thread. Batches that you hold stay valid."""
        self._shield.close()
        if feed := self._feed:
            feed.close()
        self._feed = None
        if self._settled:
            self._cursor.due = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()


class Epoch(Iterator[Batch]):
    """One `for` over a loader."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._turn, self._ended = loader, loader._turn, False

    def __next__(self) -> Batch:
        loader, before, after = self._loader, None, None
        try:
            with loader._lock:
                if self._ended:
                    raise StopIteration
                if self._turn != loader._turn:
                    raise ConfigError(
                        "this iterator was ended by a newer iter(), set_epoch() or "
                        "load_state_dict(): a loader has one position. Use a second loader to "
                        "read two places at once"
                    )
                if not loader._settled:
                    loader._settle()
                batch, after = loader._next(loader._cursor)
                if batch is None:
                    self._ended, loader._cursor = True, after
                    raise StopIteration
                before, loader._cursor = loader._cursor, after
            return batch
        except BaseException:
            if before and loader._cursor is after:  # the batch was counted, and is not returned
                loader._cursor = before
            raise
