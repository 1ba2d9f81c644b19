"""What every part of a stream shares."""

from typing import Any

from dataloader.data.adapters import View
from dataloader.data.stages import is_rowwise
from dataloader.data.streams import Relay, has_state, is_encoded


class Part(View, Relay):
    def __init__(self, inner: Any, identity: str) -> None:
        self.inner, self._identity, self.shards = inner, identity, inner.shards
        self._resemble([inner])
        self._decoder = inner._decoder if is_encoded(inner) else None
        self.most_samples = inner.most_samples if self._built_in else None
        self.rowwise = is_rowwise(inner)

    def _sample_bytes(self) -> int | None:
        return self.inner._sample_bytes()  # type: ignore[no-any-return]

    def _has_state(self) -> bool:
        return has_state(self.inner if self._reader is None else self._reader)
