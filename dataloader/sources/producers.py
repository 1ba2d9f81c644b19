"""Producers, which fill one sample's arrays at a time."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from dataloader.data.adapters import Adapter
from dataloader.data.batch import Array, Fields, Indices
from dataloader.data.context import digest, empty
from dataloader.data.dataset import RandomDataset, StreamDataset
from dataloader.data.fields import view
from dataloader.errors import ConfigError, whole_number
from dataloader.sources.arrays import in_bounds
from dataloader.sources.files.mapped import refuse_url

Shapes = list[tuple[int, ...]]
GivenShapes = Sequence[Sequence[int] | int]
Generate = Callable[[int, list[Array], list[Array]], bool]


class Producer(ABC):
    """A source of samples whose shapes the caller chooses. `datasets.from_producer` reads one.

    Attributes:
        thread_safe: True if `generate` may run in several threads at once, and draws no random
            numbers.
    """

    thread_safe = False

    @abstractmethod
    def finalize(self, inputs: Shapes, labels: Shapes) -> Generate:
        """Called in each worker. Returns `generate(index, inputs, labels)`, which fills one
        sample's arrays, and returns True if that sample is the last."""

    def size(self, inputs: Shapes, labels: Shapes) -> int | None:
        """The number of samples, if known."""
        return None


class Produced(Adapter):
    def __init__(
        self,
        producer: Producer,
        inputs: GivenShapes,
        labels: GivenShapes,
        dtype: DTypeLike = np.float32,
        label_dtype: DTypeLike = np.float32,
    ) -> None:
        if not isinstance(producer, Producer):
            raise ConfigError(f"producer must be an instance of dl.Producer, got {producer!r}")
        self.inner, self.thread_safe = producer, producer.thread_safe
        self._inputs, self._labels = _shapes("inputs", inputs), _shapes("labels", labels)
        if not self._inputs:
            raise ConfigError("inputs needs at least one shape, as in inputs=[(1, 28, 28)]")
        self._dtypes = np.dtype(dtype), np.dtype(label_dtype)
        self._size = producer.size(self._inputs, self._labels)

    @cached_property
    def _generate(self) -> Generate:
        return self.inner.finalize(self._inputs, self._labels)  # type: ignore[no-any-return]

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_generate"}

    def open(self, *shard: int) -> None:
        _ = self._generate  # now, before threads could each call `finalize`

    def _fill(self, indices: Sequence[int], stop_at_last: bool) -> tuple[Fields, bool]:
        """The samples' fields, and whether the last of them ended a stream."""
        inputs = _columns("data", len(indices), self._inputs, self._dtypes[0])
        labels = _columns("label", len(indices), self._labels, self._dtypes[1])
        for row, index in enumerate(indices):
            # With the ellipsis, a scalar's row is an array too, and so can be written to.
            views = ([column[row, ...] for column in part.values()] for part in (inputs, labels))
            if self._generate(index, *views) and stop_at_last:
                return view(inputs | labels, 0, row + 1), True  # type: ignore[return-value]
        return inputs | labels, False


class SizedProducer(Produced, RandomDataset):
    def size(self) -> int:
        return whole_number(f"{type(self.inner).__name__}.size()", self._size)

    def next(self, indices: Indices, /) -> Fields:
        return self._fill(in_bounds(indices, self.size()).tolist(), stop_at_last=False)[0]


class UnsizedProducer(Produced, StreamDataset):
    _index, _ended = 0, False

    def next(self, count: int, /) -> Fields | None:
        if self._ended:
            return None
        start, self._index = self._index, self._index + count
        fields, self._ended = self._fill(range(start, self._index), stop_at_last=True)
        return fields


def from_producer(
    producer: Producer,
    inputs: GivenShapes,
    labels: GivenShapes = (),
    dtype: DTypeLike = np.float32,
    label_dtype: DTypeLike = np.float32,
) -> RandomDataset | StreamDataset:
    """A random dataset if the producer knows its size, else a stream.

    The fields are `data`, `data1`, ... for `inputs` and `label`, `label1`, ... for `labels`.
    """
    sized = SizedProducer(producer, inputs, labels, dtype, label_dtype)
    if sized._size is None:
        return UnsizedProducer(producer, inputs, labels, dtype, label_dtype)
    return sized


def _shapes(name: str, given: GivenShapes) -> Shapes:
    if isinstance(given, tuple) and given and all(isinstance(each, int) for each in given):
        raise ConfigError(f"{name} is a list of shapes: write {name}=[{given}]")
    try:
        shapes = [(shape,) if isinstance(shape, int) else tuple(shape) for shape in given]
    except TypeError:
        raise ConfigError(
            f"{name} must be a list of shapes, as in [(784,)]; got {given!r}"
        ) from None
    return [
        tuple(whole_number(f"each size in {name}", size, 1) for size in shape) for shape in shapes
    ]


def _columns(name: str, count: int, shapes: Shapes, dtype: DTypeLike) -> dict[str, Array]:
    columns = {f"{name}{n or ''}": empty((count, *shape), dtype) for n, shape in enumerate(shapes)}
    for column in columns.values():
        column.fill(0)  # what `generate` leaves out must not show an earlier batch's bytes
    return columns


class RawSamples(Producer):
    thread_safe = True

    def __init__(self, path: Path) -> None:
        self._path = path

    def size(self, inputs: Shapes, labels: Shapes) -> int:
        each = 4 * sum(map(math.prod, inputs + labels))
        try:
            with self._path.open("rb") as file:
                total = file.seek(0, os.SEEK_END)
        except OSError as error:
            raise ConfigError(f"cannot read {self._path}: {error.strerror}") from error
        if total == 0 or total % each:
            raise ConfigError(
                f"{self._path} has {total} bytes: {total // each} samples of {each} bytes (float32 "
                f"{inputs=}, {labels=}) and {total % each} over. Check the shapes, and that the "
                "file is whole"
            )
        return total // each

    def finalize(self, inputs: Shapes, labels: Shapes) -> Generate:
        size = self.size(inputs, labels)
        samples = np.asarray(np.memmap(self._path, "<f4", "r")).reshape(size, -1)

        def generate(index: int, inputs: list[Array], labels: list[Array]) -> bool:
            start = 0
            for array in inputs + labels:
                array.reshape(-1)[:] = samples[index, start : start + array.size]
                start += array.size
            return index == size - 1

        return generate


class RawFile(SizedProducer):
    """A headerless file of float32 samples, each its inputs and then its labels."""

    def __init__(
        self, path: str | os.PathLike[str], inputs: GivenShapes, labels: GivenShapes = ()
    ) -> None:
        refuse_url(path)
        super().__init__(RawSamples(Path(path).expanduser().absolute()), inputs, labels)


class OneHotSamples(Producer):
    thread_safe = True  # each sample has a generator of its own

    def __init__(self, size: int, low: float, high: float, seed: int) -> None:
        self._size, self._low, self._high, self._seed = size, low, high, seed

    def size(self, inputs: Shapes, labels: Shapes) -> int:
        return self._size

    def finalize(self, inputs: Shapes, labels: Shapes) -> Generate:
        def generate(index: int, inputs: list[Array], labels: list[Array]) -> bool:
            draws = np.random.default_rng(int.from_bytes(digest(b"one-hot", self._seed, index)))
            for array in inputs:
                array[...] = draws.uniform(self._low, self._high, array.shape)
            for array in labels:
                rows = array.reshape(-1, array.shape[-1] if array.ndim else 1)
                rows[np.arange(len(rows)), draws.integers(rows.shape[1], size=len(rows))] = 1
            return index == self._size - 1

        return generate


class RandomOneHot(SizedProducer):
    """Made-up samples: uniform inputs, and labels that are one-hot along their last axis."""

    def __init__(
        self,
        inputs: GivenShapes,
        labels: GivenShapes,
        size: int = 512,
        low: float = 0,
        high: float = 1,
        seed: int = 0,
    ) -> None:
        if not low < high:
            raise ConfigError(f"low must be below high, got {low=} and {high=}")
        producer = OneHotSamples(whole_number("size", size), low, high, whole_number("seed", seed))
        super().__init__(producer, inputs, labels)
