"""What the built-in streams offer a loader, beyond what any `StreamDataset` does.

A subclass that overrides how samples are read is taken for a stream like any other.
"""

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from typing import Any

from dataloader.data import background, copies, fields
from dataloader.data.adapters import Adapter
from dataloader.data.authorship import is_ours
from dataloader.data.batch import Fields
from dataloader.data.dataset import RandomDataset, StreamDataset
from dataloader.data.fields import Samples
from dataloader.errors import DataError

PAGES = 32  # the most parts in which a table is kept in memory


class Prefetching(StreamDataset):
    """If it is `_remote`, a lane opens its shards early, so that their requests overlap."""

    _remote = False

    def _prefetch(self) -> None:
        """Begin to read the open shard in another thread, from where it stands."""


class FileStream(Prefetching):
    """A built-in reader of files. It ends, and is quick enough to fill a large shuffle window."""

    cheap_to_keep_open = False
    most_samples: int | None = None  # if that is known, and its size is not

    def _sample_bytes(self) -> int | None:
        """About how large a sample is, if that can be told without reading any."""
        return None

    def in_strata(self, count: int) -> "Strata | None":
        """The same samples as about `count` equal parts, if the files let one seek.

        An `EncodedStream` that has this reads records of (label, byte offset, ..., bytes).
        """
        return None


class Rearranged(Adapter):
    """Reads the samples of `inner` in another way, for a loader that shuffles or has many lanes."""


class Strata(Rearranged, Prefetching):
    """Each shard is an equal and consecutive part of the data.

    If they are all read at once and at one rate, any stretch of the result resembles the whole,
    however the data was sorted.
    """

    shuffled = False  # each is read in blocks, in a new order in each pass

    def contents(self) -> int | None:
        """What the parts' edges were worked out from, if a checkpoint does not have it already."""
        return None


class Resident(Rearranged, RandomDataset):
    """A table that is decoded once for all of a host's workers, and then read by row."""

    # A worker sets these:
    store: Any  # where the pages are shared, and the first one's number there
    note: Callable[[str], None]  # told what is being read


class PackedStream(FileStream):
    """A table. It reads packed columns, and a loader keeps them so."""

    @abstractmethod
    def next_packed(self, count: int, /) -> Fields | None:
        """Like `next`, with any of the columns in the forms of `data/columns.py`."""

    @abstractmethod
    def row_bytes(self) -> int:
        """About how much memory a row takes, decoded. It is the same on every host."""

    def resident_rows(self) -> int:
        """How many rows `resident` decodes. For a part of a table, that is all of the table's."""
        return self.size() or 0

    @abstractmethod
    def in_strata(self, count: int) -> Strata: ...

    @abstractmethod
    def resident(self, nbytes: int) -> Resident:
        """The same rows, which take about so much memory, by index."""

    def next(self, count: int, /) -> Any:
        packed = self.next_packed(count)
        return None if packed is None else fields.unpack(packed)


class EncodedStream(FileStream):
    """Reads records, which a loader decodes as its first stage. So a bad one is a bad sample.

    A record is a tuple that ends with its contents.

    Its samples need not all have the same fields: one that is missing is stacked as None.
    """

    _decoder: Any  # a function of a record, whose `place(record)` says where that is from
    _records: "Records | None" = None

    @abstractmethod
    def _read_records(self, shard: int, place: Any) -> Iterator[tuple[Any, Any]]:
        """A shard's records from a place on, or from its start, each with the place after it."""

    def open(self, shard: int) -> None:
        self._records = Records(self._read_records, shard)

    def _prefetch(self) -> None:
        self._opened().prefetch()

    def next_encoded(self, count: int, /) -> list[Any]:
        return self._opened().take(count)

    def next(self, count: int, /) -> list[Any]:
        return _decoded(self._decoder, self._opened().take(count, partly=False))

    def state_dict(self) -> dict[str, Any]:
        """Where the open shard stands."""
        return {"place": self._opened().place}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._records = Records(self._read_records, self._opened().shard, state["place"])

    def _opened(self) -> "Records":
        if self._records is None:
            self.open(0)
        assert self._records
        return self._records

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_records": None}


def _decoded(decoder: Callable[[Any], Any], records: Any) -> list[Any]:
    try:
        return list(map(decoder, records))
    except ValueError as error:
        raise DataError(str(error)) from error


class Records:
    """Takes items from `read(shard, place)`. What came before an error is given before it."""

    def __init__(
        self, read: Callable[[int, Any], Iterator[tuple[Any, Any]]], shard: int, place: Any = None
    ) -> None:
        self._items, self.shard, self.place = read(shard, place), shard, place
        self._error: Exception | None = None

    def prefetch(self) -> None:
        self._items = background.started(self._items)

    def take(self, count: int, partly: bool = True) -> list[Any]:
        taken: list[Any] = []
        try:
            for item, place in islice(self._items, count):
                taken.append(item)
                self.place = place
        except Exception as error:
            self._error = error
        if self._error and not (taken and partly):
            raise self._error
        return taken


class Relay(FileStream):
    """Passes on what other streams read, undecoded. It can do whatever they can, and no more."""

    _built_in = _skips = _sparse = False
    _decoder: Any = None  # if what it reads are records
    _reader: Any = None  # an open copy of one of the others

    def _resemble(self, streams: list[Any]) -> None:
        self._built_in, self._sparse = all(map(is_built_in, streams)), any(map(is_sparse, streams))
        self._remote = any(getattr(each, "_remote", False) for each in streams)
        self.repeatable = all(each.repeatable for each in streams)
        self.cheap_to_keep_open = all(getattr(s, "cheap_to_keep_open", False) for s in streams)

    def _begin(self, stream: Any, shard: int, again: bool = False) -> None:
        """Open a shard of another stream. `again` says that this copy will open others too."""
        # A loader makes a deep copy of all but the built-in streams, and those need none.
        reader = copies.deep(stream) if again and not is_built_in(stream) else copy.copy(stream)
        reader.open(shard)
        self._reader, self._read = reader, undecoded(reader)

    def _prefetch(self) -> None:
        if getattr(self._reader, "_remote", False):
            self._reader._prefetch()

    @abstractmethod
    def next_undecoded(self, count: int, /) -> Samples | None: ...

    def next(self, count: int, /) -> Any:
        if self._reader is None:
            self.open(0)
        if (samples := self.next_undecoded(count)) is None or self._decoder is None:
            return samples and fields.unpack(samples)
        return _decoded(self._decoder, samples)

    @abstractmethod
    def _has_state(self) -> bool: ...

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_reader": None, "_read": None}


class Joining(Relay):
    """Several streams, one after another."""


_READING = "next", "open", "skip", "size", "shard_size"


def is_built_in(dataset: Any) -> bool:
    """Whether it is a `FileStream` whose reading no user has changed."""
    if isinstance(dataset, Relay):
        return dataset._built_in
    return isinstance(dataset, FileStream) and _reads_our_way(type(dataset))


@cache
def _reads_our_way(kind: type) -> bool:
    return all(is_ours(getattr(kind, name)) for name in _READING)


def has_state(dataset: Any) -> bool:
    """Whether it can say where its open shard stands. Ours cannot, for a subclass that reads."""
    if isinstance(dataset, Relay):
        return dataset._has_state()
    if not all(
        callable(getattr(dataset, name, None)) for name in ("state_dict", "load_state_dict")
    ):
        return False
    inherited = getattr(type(dataset), "state_dict", None) is EncodedStream.state_dict
    return not inherited or is_built_in(dataset)


def can_skip(dataset: Any) -> bool:
    """Whether it has a `skip` that is cheaper than reading."""
    if isinstance(dataset, Relay):
        return dataset._skips
    return type(dataset).skip is not StreamDataset.skip


def undecoded(dataset: StreamDataset) -> Callable[[int], Any]:
    """The quickest form of its `next`."""
    if isinstance(dataset, Relay):
        return dataset.next_undecoded
    if isinstance(dataset, PackedStream) and type(dataset).next is PackedStream.next:
        return dataset.next_packed
    return dataset.next_encoded if is_encoded(dataset) else dataset.next  # type: ignore[attr-defined]


def is_encoded(dataset: Any) -> bool:
    if isinstance(dataset, Relay):
        return dataset._decoder is not None
    return type(dataset).next is EncodedStream.next


def is_sparse(dataset: Any) -> bool:
    """Whether its samples need not all have the same fields."""
    return dataset._sparse if isinstance(dataset, Relay) else isinstance(dataset, EncodedStream)
