"""Reading one shard of a stream, in blocks that are the same on every replay."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dataloader.data import fields
from dataloader.data.batch import Indices
from dataloader.data.context import Scope
from dataloader.data.dataset import PackedStream
from dataloader.data.failure import Failed, Failure
from dataloader.data.fields import Samples
from dataloader.data.stages import not_rowwise
from dataloader.plan.spec import Spec


@dataclass(frozen=True)
class Stream:
    """What every reader of a stream needs."""

    spec: Spec
    sizes: Indices | None
    fresh: Callable[[], tuple[Any, Sequence[Any]]]  # a new copy of the dataset, and its generators
    note: Callable[[str], None]  # told what is about to be done, in case that kills the process
    rowwise: bool = False  # it gives the same samples however many are read at once


class Shard:
    """`passed` samples have been read or passed over. The dataset catches up only when read."""

    def __init__(self, stream: Stream, epoch: int, number: int) -> None:
        self._stream, self._epoch, self._number = stream, epoch, number
        self.size = None if stream.sizes is None else int(stream.sizes[number])
        self.passed = 0
        self._dataset: Any = None
        self._owned: Sequence[Any] = ()
        self._offset = 0  # where the dataset really is
        self._ended = False

    @property
    def ended(self) -> bool:
        return self._ended or self.passed == self.size

    def claim(self) -> tuple[int, int]:
        """Pass over the next block, and return its range."""
        start, stop = self.passed, self.passed + self._stream.spec.batch_size
        self.passed = stop if self.size is None else min(stop, self.size)
        return start, self.passed

    def read(self, start: int, stop: int) -> list[Samples]:
        """Claimed samples. There are fewer if a shard of unknown size ends among them."""
        spec = self._stream.spec
        assert spec.lanes
        stage = f"{spec.name}.open"
        try:
            if self._dataset is None:
                self._dataset, self._owned = self._stream.fresh()
                packs = type(self._dataset).next is PackedStream.next
                self._next = self._dataset.next_packed if packs else self._dataset.next
                self._call(b"open", self._dataset.open, self._number)
            if self._offset < start and spec.lanes.skips:
                stage = f"{spec.name}.skip"
                self._call(b"skip", self._dataset.skip, start - self._offset)
                self._offset = start
            stage = f"{spec.name}.next"
            while self._offset < start and not self._ended:
                self._read_to(self._offset + spec.batch_size)
            parts = self._read_to(stop)
            self._check_size()
        except Exception as error:
            raise Failed(Failure.of(error, stage, self._where())) from error
        return parts

    def _read_to(self, stop: int) -> list[Samples]:
        parts = []
        while self._offset < stop and not self._ended:
            asked = stop - self._offset
            samples = fields.as_samples(self._call(b"next", self._next, asked))
            if (count := fields.count(samples)) > asked:
                raise ValueError(f"next({asked}) returned {count} samples; return at most {asked}")
            if count:
                parts.append(fields.detach(samples))
            self._offset += count
            self._ended = count == 0
        return parts

    def _check_size(self) -> None:
        if self.size is None:
            return
        if self._ended:
            raise ValueError(f"it ended after {self._offset} samples, but its size is {self.size}")
        # size() cuts a stream on purpose, but samples beyond a shard_size() would be lost.
        promised = self._offset == self.size == self._dataset.shard_size(self._number)
        if promised and not self._stream.spec.live and self._read_to(self.size + 1):
            raise ValueError(f"it has more than the {self.size} samples that shard_size() gave")

    def _call(self, purpose: bytes, method: Callable[[int], Any], argument: int) -> Any:
        spec = self._stream.spec
        self._stream.note(f"{self._where()}, in {spec.name}.{purpose.decode()}")
        with Scope((purpose, spec.seed, self._epoch, self._number, self._offset)) as scope:
            if not self._stream.rowwise:
                scope.seed(self._owned)
            result = method(argument)
        if self._stream.rowwise and scope.generator is not None:
            raise not_rowwise()
        return result

    def _where(self) -> str:
        return f"shard {self._number} at sample {self._offset}"
