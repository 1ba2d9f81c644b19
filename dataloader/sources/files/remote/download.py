"""A remote file whose wanted parts are fetched in large requests, ahead of their reader."""

from bisect import bisect_right
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from weakref import WeakSet

from dataloader.data import background
from dataloader.sources.files.ranged import Ranged
from dataloader.sources.files.remote.objects import Object

Spans = Iterable[tuple[int, int]]  # starts and stops
REQUEST = 2 << 20  # bytes; lanes keep hundreds of shards open, and each holds one request
# Bytes that a process's downloads read ahead together, and the least and most for one. The most is
# what a reader takes at full speed in about 60 ms; `benchmarks.remote` chose them.
AHEAD, LEAST_AHEAD, MOST_AHEAD = 256 << 20, 256 << 10, 24 << 20
GAP = 8  # a request includes an unwanted gap if the span after it is so many times as long
_open: "WeakSet[Download]" = WeakSet()


@dataclass(slots=True)
class _Request:
    start: int
    stop: int
    unread: int  # of the wanted bytes in it
    answer: Future[bytes] | None = None


class Download(Ranged):
    """Each byte of the `spans` is expected to be read once, and each span from its start on.

    Any other read is a request of its own. Repeating a request can neither lose nor double a byte.
    """

    def __init__(self, source: Object, spans: Spans) -> None:
        super().__init__(source.label, source.size)
        self._source = source
        self.expect(spans)

    def expect(self, spans: Spans) -> None:
        """Begin to fetch these, in place of any before."""
        spans = sorted((start, min(stop, self._size)) for start, stop in spans)
        self._requests = _requests(spans)
        self._starts = [request.start for request in self._requests]
        self._long_spans = max(1, sum(stop - start > REQUEST for start, stop in spans))
        _open.add(self)
        for start, stop in spans:
            if start < stop:
                self._read_ahead(start)

    def _range(self, start: int, stop: int) -> bytes:
        at = bisect_right(self._starts, start) - 1
        if at < 0 or start >= (request := self._requests[at]).stop or request.unread <= 0:
            return self._source.read(start, stop)
        self._read_ahead(start)
        assert request.answer
        if request.answer.cancel():  # it is needed now, so it must not wait behind what is not
            request.answer = background.done(self._source.read, request.start, request.stop)
        data = request.answer.result()[start - request.start : stop - request.start]
        request.unread -= len(data)
        if request.unread <= 0:
            request.answer = None
        return data

    def _read_ahead(self, start: int) -> None:
        """Send the requests from byte `start` on. All open files and long spans share `AHEAD`."""
        share = min(MOST_AHEAD, AHEAD // max(1, len(_open))) // self._long_spans
        last = start + max(LEAST_AHEAD, share) - 1
        starts, pool = self._starts, background.pool("requests")
        for request in self._requests[bisect_right(starts, start) - 1 : bisect_right(starts, last)]:
            if request.unread > 0 and not request.answer:
                request.answer = pool.submit(self._source.read, request.start, request.stop)

    def close(self) -> None:
        _open.discard(self)
        for request in getattr(self, "_requests", ()):
            if request.answer:
                request.answer.cancel()
            request.answer, request.unread = None, 0
        super().close()


def _requests(spans: list[tuple[int, int]]) -> list[_Request]:
    """The requests that cover some sorted spans.

    They are cut at multiples of `REQUEST`, so that all the readers of a file ask for the same ones
    and can share the answers. Short neighbours are joined. In MiB:

        spans      1 to 5               1 to 1.5, 1.51 to 1.9, 3 to 3.1
        requests   1-2, 2-4, 4-5        1-1.9, 3-3.1

    A lone span's parts are never joined, since it starts wherever its reader happens to be.
    """
    requests: list[_Request] = []
    for start, stop in spans:
        while start < stop:
            end = min(stop, (start // REQUEST + 1) * REQUEST)
            last = requests[-1] if requests and len(spans) > 1 else None
            if last and end - last.start <= REQUEST and GAP * (start - last.stop) <= end - start:
                last.stop, last.unread = end, last.unread + end - start
            else:
                requests.append(_Request(start, end, end - start))
            start = end
    return requests
