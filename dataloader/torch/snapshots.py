"""Saving and loading the state of a dataset or a sampler, and of the iterator that it made.

The protocol is torchdata's: `state_dict()` and `load_state_dict(state)`, on either or both.

- Inside an epoch, the object's state is loaded, then `iter` is called, and then the iterator's
  state is loaded. A dataset that is its own iterator is loaded after `iter`.
- Between epochs, only the object's state is loaded, and the next epoch calls `iter` as usual.

Between epochs there is a difficulty. Say that an object has given all 5 of its items, and is then
saved and loaded. Such objects are written in three ways, and the next epoch must be whole for each:

| It rewinds | Its state | Once loaded | So we |
|---|---|---|---|
| At the end of a pass | 0 | It is at 0 | Do nothing |
| At `iter`, unless just loaded | 5 | It is at 5, with no more | Call `iter` again, in `_next` |
| At `iter`, to the loaded place | 5 | It seems unchanged | Begin a pass and drop it, in `_use_up` |
"""

import copy
import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice, repeat
from typing import Any, Literal, NamedTuple

from dataloader.data.context import keeping_generators
from dataloader.torch import pickling

Role = Literal["dataset", "sampler"]
# A Hugging Face IterableDataset begins every pass at the state in this attribute, which loading
# sets and nothing clears. Its state_dict() only says where the last pass stopped.
_HUGGING_FACE_START = "_starting_state_dict"


class Snapshot(NamedTuple):
    own: Any = None  # the state of the dataset or sampler
    iterator: Any = None  # the state of its iterator, if that is another object
    ended: bool = False  # the iterator had run out
    batches: int | None = None  # how many it had given in the epoch; None between epochs

    @property
    def inside_epoch(self) -> bool:
        return self.batches is not None and not self.ended


def batches_before(snapshot: Snapshot | None) -> int:
    """The number of the first batch that comes after loading it."""
    return (snapshot and snapshot.batches) or 0


def is_due(batches: int, every: int | None) -> bool:
    """The first is always taken: the opening one may still show where an earlier epoch was left."""
    return every is not None and (batches == 1 or batches % every == 0)


def is_stateful(value: Any) -> bool:
    if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
        return False
    try:
        with suppress(ValueError):  # a method that is written in C may have no signature
            inspect.signature(value.state_dict).bind()
    except TypeError:  # it wants arguments, which only its own library's loader can give
        return False
    return True


def may_make_a_stateful_iterator(source: Any) -> bool:
    """Generators have no state to give, and nor have the iterators of torch's own samplers."""
    method = getattr(type(source), "__iter__", None)
    if not inspect.isfunction(method) or inspect.isgeneratorfunction(method):
        return False
    return not method.__module__.startswith("torch.")


class Tracked:
    """Stands in for a dataset or a sampler, to keep hold of the iterator that torch asks it for.

    `loaded` has the roles that were given a state and have not been read since. It outlasts an
    epoch. `owner` is what has the state, if `source` only wraps it.
    """

    def __init__(self, source: Any, role: Role, loaded: set[Role], owner: Any = None) -> None:
        self._source, self._role, self._loaded = source, role, loaded
        owner = source if owner is None else owner
        self._owner: Any = owner if is_stateful(owner) else None
        self._own_iterator = self._owner is source and isinstance(source, Iterator)
        self._iterator: Any = None
        self._iterator_has_state = False
        self.loads_before_iter = True  # even if it is its own iterator
        self.saved: Snapshot | None = None  # where to go on from
        self.opening: Snapshot | None = None  # leads back to the start of the newest iterator
        self.ended = False

    @property
    def stateful(self) -> bool:
        return self._owner is not None or self._iterator_has_state

    @property
    def knows_its_place(self) -> bool:
        """A wrapper may have read ahead of what it has given, so an inner state does not say."""
        return self._iterator_has_state or self._owner is self._source

    def snapshot(self, batches: int) -> Snapshot | None:
        """The states inside an epoch. They are not copied, and may change at the next read."""
        own = None if self._owner is None else self._owner.state_dict()
        inner = self._iterator.state_dict() if self._iterator_has_state else None
        return None if own is None and inner is None else Snapshot(own, inner, self.ended, batches)

    def between_epochs(self, last: Snapshot | None = None) -> Snapshot | None:
        """The states outside an epoch. `last` is from an earlier one, whose iterator is gone."""
        if self.saved and self.saved.ended:  # nothing has been read since it was loaded
            return Snapshot(self.saved.own, self.saved.iterator)
        if (own := _state_if_any(self._owner)) is not None:
            return Snapshot(own)
        inner = (
            _state_if_any(self._iterator) if self._iterator_has_state else last and last.iterator
        )
        return None if inner is None else Snapshot(None, inner)

    def restore(self, saved: Snapshot | None) -> None:
        """Go on from a snapshot. One from inside an epoch is loaded by `iter`, and others now."""
        self.saved = saved
        if saved is None or saved.inside_epoch:
            return
        if saved.own is not None:
            self._load_between_epochs(saved.own)
        elif saved.iterator is not None and is_stateful(iterator := iter(self._source)):
            _load(iterator, saved.iterator)  # it may pass the state on to what made it

    def _load_between_epochs(self, state: Any) -> None:
        if self._owner is None or self._is_at(state):
            return
        if self._own_iterator:
            iter(self._source)  # it may open what loading needs
        self._loaded.add(self._role)
        _load(self._owner, state)
        if isinstance(self._owner, Iterable) and not self._is_at(state):
            keeping_generators(partial(self._use_up, state))

    def _use_up(self, state: Any) -> None:
        """Have an object that keeps a loaded place for its next pass spend it on one of ours."""
        if list(islice(self._owner, 1)):
            # Perhaps the load had worked, and the states only looked different. That one is undone.
            moved = _state_if_any(self._owner)
            _load(self._owner, state)
            if self._is_at(moved):
                list(islice(self._owner, 1))

    def __iter__(self) -> Iterator[Any]:
        self.opening, self.ended = self.saved, bool(self.saved and self.saved.ended)
        if self.ended:
            return iter(())
        if self.saved and self.saved.inside_epoch:
            self._open_at(self.saved)
        else:
            self._open_afresh()
        # torch's BatchSampler calls iter() on an iterator at every batch, which may rewind it.
        return chain(map(Tracked._next, repeat(self))) if self.stateful else self._iterator

    def _open(self) -> None:
        self._iterator = iterator = iter(self._source)
        self._iterator_has_state = iterator is not self._owner and is_stateful(iterator)

    def _open_afresh(self) -> None:
        # From before `iter` if it can be, because loading it is followed by `iter` too.
        own = None if self._own_iterator else _state_if_any(self._owner)
        self._open()
        own = _state_if_any(self._owner) if own is None else own
        inner = _state_if_any(self._iterator) if self._iterator_has_state else None
        self.opening = None if own is None and inner is None else Snapshot(own, inner, False, 0)

    def _open_at(self, saved: Snapshot) -> None:
        if saved.batches:
            self._loaded.discard(self._role)
        if self._own_iterator:
            self._open_itself_at(saved.own)
            return
        if saved.batches:
            _load(self._owner, saved.own)
        elif saved.own is not None:
            self._load_between_epochs(saved.own)  # it is from before `iter`
        self._open()
        if self._iterator_has_state:
            _load(self._iterator, saved.iterator)

    def _open_itself_at(self, state: Any) -> None:
        """Its `__iter__` may rewind, or may begin at the place that was loaded before it."""
        is_loaded = False
        with suppress(Exception):  # loading may need what `__iter__` opens
            if self.loads_before_iter:
                _load(self._owner, state)
                is_loaded = True
        self._open()
        if not (is_loaded and self._is_at(state)):
            _load(self._owner, state)

    def _next(self) -> Any:
        try:
            item = next(self._iterator)
        except StopIteration:
            if hasattr(self._owner, _HUGGING_FACE_START):
                setattr(self._owner, _HUGGING_FACE_START, None)
            if self._role not in self._loaded:
                self.ended = True
                raise
            # Its state said that the last epoch was all read, and it has now finished that epoch.
            self._loaded.remove(self._role)
            self._open()
            return self._next()
        self._loaded.discard(self._role)
        return item

    def _is_at(self, state: Any) -> bool:
        now = _state_if_any(self._owner)
        try:
            return bool(now == state)
        except Exception:  # arrays and tensors have no single truth value
            return pickling.digest(now) == pickling.digest(state)


def _state_if_any(owner: Any) -> Any:
    """A copy of the state, between reads. Some can give theirs only in a worker, or when open."""
    if hasattr(owner, _HUGGING_FACE_START):
        return copy.deepcopy(getattr(owner, _HUGGING_FACE_START))
    with suppress(Exception):
        return None if owner is None else copy.deepcopy(owner.state_dict())


def _load(owner: Any, state: Any) -> None:
    if owner is not None and state is not None:
        owner.load_state_dict(copy.deepcopy(state))  # it may keep what it is given, and change it
