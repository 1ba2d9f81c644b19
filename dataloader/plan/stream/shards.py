"""Reading one shard of a stream, in blocks that are the same on every replay."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from dataloader.data import fields, memory
from dataloader.data.batch import Indices
from dataloader.data.context import Scope
from dataloader.data.failure import Failed, Failure, Notice
from dataloader.data.fields import Samples
from dataloader.data.skippable import skippable
from dataloader.data.stages import not_rowwise
from dataloader.data.streams import Rearranged, has_state, is_built_in, is_encoded, undecoded
from dataloader.plan.stream import states
from dataloader.plan.stream.layout import Reading
from dataloader.plan.stream.windows import Reporter

RECORD_BYTES = 150  # beside its contents


@dataclass(frozen=True, eq=False)
class Stream:
    """What every reader of a stream needs."""

    reading: Reading
    sizes: Indices | None
    fresh: Callable[[], tuple[Any, Sequence[Any]]]  # a new copy of the dataset, and its generators
    reporter: Reporter
    rowwise: bool  # it gives the same samples however many are read at once
    max_shards: int  # that may be damaged
    scope: str  # whose limit that is


class Shard:
    """`passed` samples have been read or passed over. The dataset catches up only when read.

    The arguments after `epoch` are those of a mark. `state` is the dataset's, at sample `offset`.
    """

    def __init__(
        self,
        stream: Stream,
        epoch: int,
        number: int,
        passed: int = 0,
        offset: int = 0,
        state: bytes | None = None,
    ) -> None:
        self._stream, self._reading = stream, stream.reading
        self._epoch, self._number = epoch, number
        self.size = None if stream.sizes is None else int(stream.sizes[number])
        self.passed, self._state = passed, (offset, state)
        self._dataset: Any = None
        self._next: Any = None
        self._owned: Sequence[Any] = ()
        self._offset = 0  # where the dataset really is
        self._ended = self._has_state = self._built_in = self._was_opened = False

    @property
    def ended(self) -> bool:
        return self._ended or self.passed == self.size

    def mark(self) -> tuple[Any, ...]:
        if self._has_state and self._state[0] != self._offset:
            try:
                self._state = self._offset, states.encode(self._dataset.state_dict())
            except Exception as error:  # a mark is only a cache
                self._has_state = False
                text = (
                    f"{self._reading.name}.state_dict() cannot be saved, so resuming reads its "
                    f"open shards from their start. Return plain data and numpy arrays ({error!r})"
                )
                self._stream.reporter.notices.append(Notice.of("warning", text))
        return self._number, self.passed, *self._state

    def claim(self) -> tuple[int, int]:
        """Pass over the next block, and return its range."""
        start, stop = self.passed, self.passed + self._reading.block
        self.passed = stop if self.size is None else min(stop, self.size)
        return start, self.passed

    def prefetch(self) -> None:
        """Begin to fetch a remote shard. What goes wrong is left for `read` to find."""
        if not self._was_opened:
            try:
                self._open()
            except Exception:
                self._dataset = None

    def read(self, start: int, stop: int) -> list[Samples]:
        """Claimed samples. There are fewer if a shard of unknown size ends among them."""
        parts: list[Samples] = []
        if self._ended:
            return parts
        try:
            if self._dataset is None:
                self._open()
            if self._offset < start and self._reading.skips:
                self._call("skip", self._dataset.skip, start - self._offset)
                self._offset = start
            while self._offset < start and not self._ended:
                self._read_to(self._offset + self._reading.block, [])
            self._read_to(stop, parts)
            self._check_size()
        except Exception as error:
            failure = Failure.of(error, f"{self._reading.name}.{self._doing}", self._where())
            if self.size is not None or not skippable(error):
                raise Failed(failure) from error
            if not self._stream.max_shards:
                if self._built_in:
                    hint = ". To end such shards at the damage, add .skip_errors(max_shards=...)\n"
                    failure = replace(failure, message=failure.message.replace("\n", hint, 1))
                raise Failed(failure) from error
            limit = self._stream.max_shards, self._stream.scope
            self._ended, text = True, failure.first_line
            self._stream.reporter.notices.append(Notice.of("shard", text, *limit))
        if self._ended or self._offset == self.size:  # an open shard may hold megabytes
            self._dataset, self._next, self._has_state = None, None, False
        return parts

    def weigh(self, samples: Samples) -> int:
        """A record counts without its file's path, which must not decide the order."""
        if self._encoded:
            return sum(RECORD_BYTES + memory.weigh(record[-1]) for record in samples)
        return memory.weigh(samples)

    def _open(self) -> None:
        self._doing, self._was_opened = "open", True
        self._dataset, self._owned = self._stream.fresh()
        self._next, self._built_in = undecoded(self._dataset), is_built_in(self._dataset)
        self._encoded = is_encoded(self._dataset)
        self._call("open", self._dataset.open, self._number)
        offset, state = self._state
        if state is not None:
            self._call("load_state_dict", self._dataset.load_state_dict, states.decode(state))
            self._offset = offset
        self._has_state = has_state(self._dataset) and not self._reading.live
        if self._reading.remote and (self._built_in or isinstance(self._dataset, Rearranged)):
            self._dataset._prefetch()

    def _read_to(self, stop: int, parts: list[Samples]) -> list[Samples]:
        while self._offset < stop and not self._ended:
            asked = stop - self._offset
            samples = fields.as_samples(self._call("next", self._next, asked))
            if (count := fields.count(samples)) > asked:
                raise ValueError(f"next({asked}) returned {count} samples; return at most {asked}")
            if count:
                parts.append(samples if self._encoded else fields.detach(samples))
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
        if promised and not self._reading.live and self._read_to(self.size + 1, []):
            raise ValueError(f"it has more than the {self.size} samples that shard_size() gave")

    def _call(self, purpose: str, method: Callable[[Any], Any], argument: Any) -> Any:
        self._doing, rowwise = purpose, self._stream.rowwise
        self._stream.reporter.note(f"{self._where()}, in {self._reading.name}.{purpose}")
        key = purpose.encode(), self._reading.seed, self._epoch, self._number, self._offset
        with Scope(key) as scope:
            if not rowwise and not self._built_in:
                scope.seed(self._owned)
            result = method(argument)
        if rowwise and scope.generator is not None:
            raise not_rowwise()
        return result

    def _where(self) -> str:
        return f"shard {self._number} at sample {self._offset}"
