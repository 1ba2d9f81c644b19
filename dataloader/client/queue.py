"""The bounded queue: a client's next steps, and the answers that have come. There is no I/O.

Each step in the queue is a credit with the coordinator. Answers are matched by cut, so it does not
matter who sends them, in what order, or how often.
"""

from collections import deque
from itertools import islice
from typing import Any

from dataloader.plan.steps import Cut, Cutter, Position, Step
from dataloader.transport.messages import MAX_CREDITS, Ask, Pace


class Queue:
    def __init__(self, cutter: Cutter, ordered: bool = True, live: bool = False) -> None:
        self.cutter, self._ordered, self._live = cutter, ordered, live
        self.pace = Pace(1, 1)
        self.position = self._frontier = Position()  # of the first step, and after the last
        self._steps: deque[Step] = deque()
        self._credits: dict[Cut, Any] = {}  # in order, each with its answer or None
        self._new: dict[Cut, None] = {}  # the coordinator has not heard of these yet
        self._spent: list[Cut] = []

    def seek(self, position: Position) -> None:
        """Move to `position`, keeping what was prefetched from there on."""
        while self._steps and self._steps[0].before != position:
            self._spend(self._steps.popleft())
        # Steps that were taken out of order have left gaps, and are wanted again.
        kept, reached = 0, position
        for step in self._steps:
            if step.before != reached:
                break
            kept, reached = kept + 1, step.after
        self._keep(kept, reached)
        self._move(position)

    def clear(self) -> None:
        """Give up everything that was prefetched."""
        self._keep(0, self.position)

    def ask(self, urgent: bool = False) -> Ask | None:
        """Fill the queue with steps. Unless `urgent`, wait until that makes a whole run."""
        room = min(self.pace.window, MAX_CREDITS) - len(self._steps)
        if not urgent and room < self.pace.run and self._steps:
            return None
        for _ in range(room if urgent else room - room % self.pace.run or room):
            if self._live and self._steps and self._steps[-1].cut is None:
                break  # reading a live source's next epoch would use its samples up
            step = self.cutter.step(self._frontier)
            self._steps.append(step)
            self._frontier = step.after
            if step.cut:
                self._credits[step.cut] = self._new[step.cut] = None
        if not self._new and not self._spent:
            return None
        ask = Ask(list(self._new), self._spent)
        self._new, self._spent = {}, []
        return ask

    def summary(self) -> tuple[list[Cut], list[tuple[Cut, int]]]:
        """For a hello, which stands for every ask so far: all credits, and those answered."""
        self._new, self._spent = {}, []
        held = [(c, getattr(a, "nbytes", 0)) for c, a in self._credits.items() if a is not None]
        return list(self._credits), held

    def answer(self, cut: Cut, answer: Any) -> None:
        if self._credits.get(cut, answer) is None:
            self._credits[cut] = answer

    def learn_length(self, epoch: int, samples: int) -> None:
        """Cut again the steps that took the epoch to be longer."""
        if self.cutter.length(epoch) is not None:
            return
        self.cutter.lengths[epoch] = samples
        for index, step in enumerate(self._steps):
            if (right := self.cutter.step(step.before)) == step:
                continue
            if right.cut == step.cut:  # only where it leads has changed, so its batch is kept
                self._steps[index] = right
                self._keep(index + 1, right.after)
            else:
                self._keep(index, step.before)
            return

    def due(self) -> tuple[Step, Any] | None:
        """The step that can be taken now, with its answer. The end of an epoch needs none."""
        for step in self._steps:
            if step.cut is None:
                return (step, None) if step is self._steps[0] else None
            if step.before.epoch != self.position.epoch:  # with `repeat`, no step marks the end
                break
            if (answer := self._credits[step.cut]) is not None:
                return step, answer
            if self._ordered:
                break
        return None

    def missing(self) -> Cut | None:
        return next((cut for cut, answer in self._credits.items() if answer is None), None)

    def next_answers(self, count: int) -> list[Any]:
        """Those that have come for the first `count` credits."""
        return [answer for answer in islice(self._credits.values(), count) if answer is not None]

    def take(self, step: Step) -> None:
        self._steps.remove(step)
        self._spend(step)
        self._move(self._steps[0].before if self._steps else self._frontier)

    def retry(self, step: Step) -> None:
        """Forget that a step failed. It is asked for again when next wanted."""
        if self._ordered:
            self.clear()  # those after it may have failed for the same passing reason
        elif step.cut:
            # It goes to the back, where later epochs' batches must not use up the byte bound.
            for index, end in enumerate(self._steps):
                if end.cut is None:
                    self._keep(index + 1, end.after)
                    break
                if end.before.epoch != self.position.epoch:
                    self._keep(index, end.before)
                    break
            self._spend(step)
            self._credits[step.cut] = self._new[step.cut] = None

    def _move(self, position: Position) -> None:
        if position.epoch != self.position.epoch:
            lengths = self.cutter.lengths
            for epoch in [epoch for epoch in lengths if epoch < position.epoch]:
                del lengths[epoch]
        self.position = position

    def _keep(self, count: int, frontier: Position) -> None:
        """Give up all but the first `count` steps, and go on from `frontier`."""
        while len(self._steps) > count:
            self._spend(self._steps.pop())
        self._frontier = frontier

    def _spend(self, step: Step) -> None:
        if step.cut:
            del self._credits[step.cut]
            self._new.pop(step.cut, None)
            self._spent.append(step.cut)
