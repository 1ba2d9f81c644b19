"""Existing generators as streams."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dataloader.data import fields
from dataloader.data.dataset import StreamDataset
from dataloader.data.fields import Samples
from dataloader.data.streams import Records
from dataloader.errors import ConfigError, whole_number


class Generated(StreamDataset):
    def __init__(
        self,
        function: Callable[..., Iterable[Any]],
        batched: bool,
        size: int | None,
        shards: int | None,
    ) -> None:
        self._function, self._batched, self._size = function, batched, size
        self._sharded, self.shards = shards is not None, shards or 1
        self._items: Iterator[Any] | None = None
        self._rest: Samples = []  # of the latest batch

    def size(self) -> int | None:
        return self._size

    def open(self, shard: int) -> None:
        self._items = iter(self._function(shard) if self._sharded else self._function())
        # Copied as they come, since a generator may fill one buffer again and again.
        copies = ((fields.copied(item), None) for item in self._items)
        self._records = Records(lambda *_: copies, shard)

    def next(self, count: int, /) -> Samples | None:
        if self._items is None:
            self.open(0)
        assert self._items is not None
        if not self._batched:
            return self._records.take(count)
        while not (size := fields.count(self._rest)):
            if (batch := next(self._items, self)) is self:
                return None
            self._rest = fields.as_samples(batch)
        batch, self._rest = fields.view(self._rest, 0, count), fields.view(self._rest, count, size)
        return batch


def from_generator(
    function: Callable[..., Iterable[Any]],
    batched: bool = False,
    size: int | None = None,
    shards: int | None = None,
    repeatable: bool = True,
) -> StreamDataset:
    """A stream of what `function()` yields; it is called anew for each epoch.

    Args:
        function: Yields samples. With `shards`, it is called with each shard's number.
        batched: It yields whole batches, which the loader cuts again to its own batch size.
        size: Samples per epoch, if known.
        shards: How many parts can be generated in parallel.
        repeatable: False if a second call would not give the same samples.
    """
    if not callable(function):
        raise ConfigError(
            f"from_generator needs a function, so that it can start again; got {function!r}. "
            "Pass the function without calling it"
        )
    stream = Generated(
        function, batched, size, None if shards is None else whole_number("shards", shards, 1)
    )
    stream.repeatable = repeatable
    return stream
