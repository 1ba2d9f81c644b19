"""What a `Loader` needs of its feed, whether workers make the batches or its own thread does."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping

from dataloader.client.clock import Clock
from dataloader.client.cursor import Cursor, Due
from dataloader.client.devices import Device
from dataloader.data.failure import Notice
from dataloader.plan.orders import Mark
from dataloader.plan.shares import Span, Steps
from dataloader.plan.spec import Spec
from dataloader.plan.stream.marks import latest
from dataloader.transport.reports import Report


class Feed(ABC):
    clock: Clock
    notices: deque[Notice]  # for the loader to take
    thread_safe: bool  # `all_marks` may be called while another thread is inside `due`

    def follow(self, spec: Spec, steps: Steps) -> None:
        """Say what the loader reads, and how. This comes before any batch is asked for."""
        self._spec, self._steps = spec, steps

    @abstractmethod
    def due(self, cursor: Cursor) -> Due:
        """The batch to give next, waiting for it if need be. Raises that batch's failure."""

    def gave(self, after: Cursor, device: Device) -> None:  # noqa: B027
        """The trainer is about to get a batch, and the loader will then stand at `after`."""

    def all_marks(self, cursor: Cursor, wait: bool) -> Mapping[int, Mark]:
        """The cursor has the marks of this rank's batches. The plan adds those of other ranks'.

        The plan also knows which lanes have ended. That matters only where stages drop samples,
        since a lane's end may then lie far beyond the last sample that it gave.
        """
        lanes = self._spec.lanes
        ends_matter = bool(lanes and lanes.recounted and not lanes.endless)
        if not cursor.marks or (self._steps.world_size == 1 and not ends_matter):
            return cursor.marks
        return latest(cursor.marks, self.marks(Span(cursor.share, cursor.number), wait))

    @abstractmethod
    def marks(self, step: Span, wait: bool) -> list[Mark]:
        """The plan's marks, from which all the lanes can go on at that step."""

    @abstractmethod
    def report(self) -> Report: ...

    @abstractmethod
    def scale(self, workers: int) -> None: ...

    def close(self) -> None:  # noqa: B027
        """Release whatever is not among the resources of the loader's shield."""
