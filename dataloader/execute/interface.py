"""What a worker needs of whatever makes its batches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from dataloader.data.failure import Notice
from dataloader.data.timing import Stopwatch
from dataloader.plan.orders import Mark, Order, Scan, Scanned
from dataloader.plan.spec import Spec
from dataloader.transport.codec import Arena


class Maker(ABC):
    code = ""  # a digest of the user's code, as this process has imported it
    slowed_by = ""  # something that users should mend, for the verdict

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.reading = f"{spec.name}.next"  # the name of the stage that reads the dataset
        # Told what is about to be done and to which sample, in case that kills the process.
        self.note: Callable[[str, int | None], None] = _ignore
        self.watch = Stopwatch()
        # Its caller takes these away, and sends them with the batches.
        self.notices: list[Notice] = []
        self.marks: list[tuple[int, Mark]] = []  # each with the number of the batch that it follows

    def start(self) -> None:  # noqa: B027
        """This process is to make batches. Another may have loaded the pipeline, and forked."""

    def begin_task(self, marks: Iterable[Mark] = (), jobs: int = 1) -> Stopwatch:
        """A task begins. It came with these marks, and so many jobs read the pipeline."""
        self.watch = Stopwatch()
        self.marks.clear()
        return self.watch

    @property
    def lane_seconds(self) -> float:
        """The task's time in a stream's lanes, which each worker that shares one must spend."""
        return 0

    def at_once(self, order: Order, at: int) -> int:
        """How many of an order's batches, from the one `at` that place, to make in one pass."""
        return 1

    @abstractmethod
    def write(self, order: Order, at: int, count: int, arena: Arena, careful: bool = False) -> int:
        """Make up to `count` batches in `arena`, and return how many. Raises `Failed`.

        If `careful`, the batch has killed workers, so each sample is first noted and tried alone.
        """

    def prefetch(self, scans: Iterable[Scan], jobs: int = 1) -> None:  # noqa: B027
        """Begin to download for pieces of lanes that it will be asked for."""

    def scan(self, scan: Scan, until: float = math.inf) -> Scanned:
        raise TypeError(f"{self.spec.name} is not a stream")


def _ignore(text: str, index: int | None) -> None:
    pass
