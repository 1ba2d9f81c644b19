"""The start of a stream whose shards do not give their sizes."""

from typing import Any

from dataloader.data import context, fields
from dataloader.data.fields import Samples
from dataloader.data.skippable import skippable
from dataloader.errors import ConfigError
from dataloader.sources.derived.parts.base import Part


class Head(Part):
    """The first `count` samples of a stream of unknown sizes, as one shard.

    Under `skip_errors`, a loader ends a shard at its damage, which here would end the whole stream.
    So this passes over the rest of up to `max_shards` damaged shards itself.
    """

    def __init__(self, inner: Any, identity: str, count: int, max_shards: int) -> None:
        super().__init__(inner, identity)
        size, self._max_shards = inner.size(), max_shards
        self._count = count if size is None else min(count, size)
        self._size, self.shards = None if size is None else self._count, 1
        self.most_samples = min(self._count, self.most_samples or self._count)

    def size(self) -> int | None:
        return self._size

    def open(self, shard: int) -> None:
        self._given = self._damaged = 0
        self._open_from(0)

    def _open_from(self, shard: int) -> None:
        self._shard = shard
        while self._shard < self.inner.shards:
            try:
                return self._begin(self.inner, self._shard, again=self.inner.shards > 1)
            except Exception as error:
                self._tolerate(error)
                self._shard += 1

    def _tolerate(self, error: Exception) -> None:
        """Raise, unless the open shard may end at this error."""
        self._damaged += 1
        text = f"shard {self._shard}: {type(error).__name__}: {error}"
        if self._size is not None or not skippable(error):
            raise error
        if self._damaged <= self._max_shards:
            return context.notify("advice", f"skipped the rest of a shard: {text}")
        if self.inner.shards == 1:
            raise error
        raise ConfigError(  # which no later skip_errors passes over
            f"{text}. To end such shards at the damage, put "
            f".skip_errors(max_shards={self._damaged}) before .take()"
        ) from error

    def next_undecoded(self, count: int, /) -> Samples | None:
        while self._given < self._count and self._shard < self.inner.shards:
            try:
                samples = fields.as_samples(self._read(min(count, self._count - self._given)))
            except Exception as error:
                self._tolerate(error)
                samples = []
            if read := fields.count(samples):
                self._given += read
                return samples
            self._open_from(self._shard + 1)
        return None

    def state_dict(self) -> tuple[int, int, Any]:
        return self._given, self._shard, self._reader.state_dict()

    def load_state_dict(self, state: tuple[int, int, Any]) -> None:
        self._given = state[0]
        self._open_from(state[1])
        if self._shard < self.inner.shards:
            self._reader.load_state_dict(state[2])
