"""What user code can reach while a batch is made: its random numbers, memory and notices."""

import hashlib
import random
import struct
import sys
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar, Token, copy_context
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy import random as np_random  # now, or numpy would open its files at the first batch
from numpy.typing import DTypeLike

from dataloader.data.batch import Array, Indices
from dataloader.data.failure import NoticeKind

T = TypeVar("T")
Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]
Key = tuple[bytes, *tuple[int, ...]]


def digest(purpose: bytes, *numbers: int, size: int = 16) -> bytes:
    """Hash numbers as separate fields, so that (1, 0) and (0, 1) have nothing in common."""
    packed = struct.pack(f"<{len(numbers)}Q", *numbers)
    return hashlib.blake2b(packed, digest_size=size, person=purpose).digest()


def digest_text(seed: int, name: str) -> int:
    """Another seed, for what has that name."""
    return int.from_bytes(digest(b"named", seed, *ascii(name).encode(), size=8)) >> 1


class Borrowed(NamedTuple):
    """A generator that a pipeline uses, but that belongs to an imported module."""

    generator: Any


class Scope:
    """One batch, or one read of a stream. Inside `with`, `rng` and `empty` belong to it."""

    __slots__ = ("_token", "allocate", "epochs", "generator", "key", "key_read")
    _token: "Token[Scope | None]"

    def __init__(self, key: Key, allocate: Allocate = np.empty) -> None:
        self.key = key
        self.allocate = allocate
        self.generator: np_random.Generator | None = None
        self.epochs: Indices | None = None  # of the rows being read, if not all the key's
        self.key_read = False  # so what was made inside may differ from one epoch to the next

    def __enter__(self) -> "Scope":
        self._token = _current.set(self)
        return self

    def __exit__(self, *exc: object) -> None:
        _current.reset(self._token)

    def seed(self, owned: Sequence[Any] = ()) -> None:
        """Seed the global generators, and those that the pipeline's objects own."""
        # Each gets other bits: `random` and numpy are one algorithm, and would draw alike.
        bits = digest(*self.key, 1, size=40)
        random.seed(int.from_bytes(bits[:16]))
        np_random.seed(struct.unpack("<4I", bits[16:32]))
        if torch := sys.modules.get("torch"):
            # Datasets put `torch.initial_seed()` in an int64. Draws use only its low 32 bits.
            torch.default_generator.manual_seed(int.from_bytes(bits[32:]) % 2**63)
        if not owned:
            return
        # Borrowed ones are numbered separately, so finding one more changes no owned one's seed.
        for number, generator in enumerate((g for g in owned if type(g) is not Borrowed), start=2):
            _reseed(generator, digest(*self.key, number))
        for number, (generator,) in enumerate(g for g in owned if type(g) is Borrowed):
            _reseed(generator, digest(*self.key, 0, number))


_current: ContextVar[Scope | None] = ContextVar("dataloader_scope", default=None)
listener: ContextVar[Callable[[NoticeKind, str], None]] = ContextVar("dataloader_listener")


def notify(kind: NoticeKind, text: str) -> None:
    """Tell the trainer, if a batch is being made for one."""
    if listen := listener.get(None):
        listen(kind, text)


def rng() -> np_random.Generator:
    """The current batch's generator. Outside a loader, a fresh unseeded one."""
    scope = _current.get()
    if scope is None:
        return np_random.default_rng()
    if scope.generator is None:
        scope.generator = np_random.Generator(np_random.PCG64(int.from_bytes(digest(*scope.key))))
    return scope.generator


def empty(shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Array:
    """An uninitialised array in the outgoing shared memory, valid for this batch only."""
    scope = _current.get()
    allocate: Allocate = scope.allocate if scope else np.empty
    sizes = (int(shape),) if isinstance(shape, (int, np.integer)) else tuple(map(int, shape))
    return allocate(sizes, np.dtype(dtype))


def current_pass() -> tuple[int, int]:
    """The seed and epoch of the batch or read in progress; 0 where it has none."""
    if scope := _current.get():
        scope.key_read = True
    seed, epoch = [*(scope.key[1:] if scope else ()), 0, 0][:2]
    return seed, epoch


def row_epochs(count: int) -> Indices:
    """The epoch of each of the `count` rows being read. With `repeat`, a batch can span several."""
    scope, (_, epoch) = _current.get(), current_pass()
    if scope and scope.epochs is not None and len(scope.epochs) == count:
        return scope.epochs
    return np.full(count, epoch)


def set_row_epochs(epochs: Indices | None) -> None:
    if scope := _current.get():
        scope.epochs = epochs


def is_generator(value: object) -> bool:
    """Whether `value` is a generator that `Scope.seed` can reseed."""
    kinds = (np_random.Generator, np_random.RandomState, random.Random)
    torch = sys.modules.get("torch")
    return issubclass(type(value), (*kinds, torch.Generator) if torch else kinds)


def _reseed(generator: Any, bits: bytes) -> None:
    if isinstance(generator, np_random.Generator):
        fresh = type(generator.bit_generator)(int.from_bytes(bits))
        generator.bit_generator.state = fresh.state
    elif isinstance(generator, np_random.RandomState):
        if (name := generator.get_state(legacy=False)["bit_generator"]) == "MT19937":
            generator.seed(struct.unpack("<4I", bits))
        else:  # `seed` refuses these
            state = getattr(np.random, name)(int.from_bytes(bits)).state
            generator.set_state(state | {"has_gauss": 0, "gauss": 0.0})
    elif isinstance(generator, random.Random):
        generator.seed(int.from_bytes(bits))
    else:
        generator.manual_seed(int.from_bytes(bits[:8]))


def get_globals() -> list[Any]:
    """The states of `random`, numpy and, if it is imported, torch."""
    torch = sys.modules.get("torch")
    return [
        random.getstate(),
        np_random.get_state(legacy=False),
        torch.get_rng_state() if torch else None,
    ]


def set_globals(states: Sequence[Any]) -> None:
    (version, words, gauss), numpy, tensor = states
    random.setstate((version, tuple(words), gauss))
    # numpy reads the key word by word, which is three times as fast from a list.
    if isinstance(numpy, dict) and isinstance(key := numpy["state"].get("key"), np.ndarray):
        numpy = numpy | {"state": numpy["state"] | {"key": key.tolist()}}
    np_random.set_state(numpy)
    if tensor is not None:
        sys.modules["torch"].set_rng_state(tensor.cpu())


def _restorer(generator: Any) -> Callable[[], Any]:
    """What puts a generator back to where it is now."""
    if isinstance(generator, np_random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, np_random.RandomState):
        return partial(generator.set_state, generator.get_state(legacy=False))
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())


def keeping_generators(function: Callable[[], T], borrowed: Iterable[Borrowed] = ()) -> T:
    """Call `function` and put the generators back, for code run in the trainer's process.

    It is no context manager, because an interrupt can land in `__exit__` before that does anything.
    """
    restorers = [_restorer(each) for (each,) in borrowed]
    restorers.append(partial(set_globals, get_globals()))
    try:
        # In a copy of the context, so that an interrupted scope does not stay the current one.
        result = copy_context().run(function)
        for restore in restorers:
            restore()
    except BaseException:
        for restore in restorers:
            restore()
        raise
    return result
