"""One epoch of a user's sampler, in a form that survives an interrupt.

An exception that passes through a generator ends it, and the epoch would end there in silence. So
the sampler is then run again from the same random state, up to where it was.
"""

import copy
from collections import deque
from collections.abc import Generator, Iterator
from itertools import chain, islice, repeat
from typing import Any

from dataloader.data.context import keeping_generators
from dataloader.torch import pickling
from dataloader.torch import progress as saved


class Draws:
    """`iterator` has just been made from the loader's sampler."""

    def __init__(self, loader: Any, iterator: Iterator[Any]) -> None:
        self._sampler, self._generators = loader._index_sampler, saved.generators(loader)
        self._stateful = next(filter(saved.is_stateful, saved.samplers(loader)), None)
        self._one_shot = any(isinstance(each, Generator) for each in saved.samplers(loader))
        self._use(iterator, 0)
        self._last: deque[tuple[int, Any]] = deque([(-1, None)], maxlen=1)  # number and indices
        self._state: tuple[int, Any] = -2, None  # a stateful sampler's, after that draw
        self._random: saved.Progress | None = None  # before the first draw
        self._drawing: int | None = None  # set while the sampler runs, and left so by an exception
        self._failed: int | None = None

    def _use(self, iterator: Iterator[Any], number: int) -> None:
        # Only next() may be called: Lightning's predict sampler starts again at each iter().
        self._numbered = enumerate(chain(map(next, repeat(iterator))), number)

    def get(self, number: int) -> tuple[Any, Any] | None:
        """A draw's indices and the sampler's state after it, or None if the epoch has fewer.

        Numbers must not go down. The last one may be asked for again.
        """
        if self._random is None:
            self._random = saved.snapshot(self._generators)
        self._note_state()
        if self._drawing is not None and self._last[0][0] < self._drawing:
            self._run_again()
        if (missing := number - self._last[0][0]) > 0:
            self._drawing = number
            try:
                self._last.extend(islice(self._numbered, missing))  # no interrupt splits this call
            except Exception:
                # A signal's handler may have raised it. A second time, it is the sampler's own,
                # which the caller has seen, and the epoch ends here as it does in torch.
                if self._failed != number:
                    self._failed = number
                    raise
            self._drawing = None
            self._note_state()
        return (self._last[0][1], self._state[1]) if self._last[0][0] == number else None

    def _note_state(self) -> None:
        if self._stateful is not None and self._state[0] != (number := self._last[0][0]):
            self._state = number, copy.deepcopy(self._stateful.state_dict())

    def _run_again(self) -> None:
        number = self._last[0][0]
        if self._stateful is not None:
            self._stateful.load_state_dict(copy.deepcopy(self._state[1]))
        if self._one_shot:
            if self._failed != self._drawing:
                raise self._not_replayable()
        elif number < 0:  # the first draw may take from the global generators, as it would have
            self._rewind()
        elif self._stateful is not None:
            self._use(iter(self._sampler), number + 1)
        else:
            keeping_generators(self._replay)

    def _rewind(self) -> None:
        assert self._random
        self._random.rewind(self._generators)
        self._use(iter(self._sampler), 0)

    def _replay(self) -> None:
        self._rewind()
        again = deque(islice(self._numbered, self._last[0][0] + 1), maxlen=1)
        if pickling.digest(list(again)) != pickling.digest(list(self._last)):
            raise self._not_replayable()

    def _not_replayable(self) -> RuntimeError:
        return RuntimeError(
            f"{type(self._sampler).__name__} was interrupted, and does not give the same indices "
            "when it is run again, so going on would lose or repeat samples. Start a new epoch, "
            "or give the sampler a state_dict() and load_state_dict()"
        )
