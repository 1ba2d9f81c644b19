"""Holding a service's address while its dataset is built, so that peers know to wait."""

import os
import threading
from typing import Self

from dataloader.transport import messages as m
from dataloader.transport.address import Address
from dataloader.transport.control import POLLIN, Hub, wait
from dataloader.transport.reports import Report

BUILDING = Report("the service is still building its dataset")


class Reservation:
    """Until it is handed over, a thread answers whoever connects with `Building`."""

    def __init__(self, address: Address) -> None:
        self.address, self._claim = address.claim()
        self._woken, self._wake = os.pipe()
        self._handed_over = self._closed = False
        self._hub = Hub(self._claim if self.address.port else self.address.endpoint, address.key)
        if not self.address.port:
            os.chmod(self.address.path, 0o600)
        self._thread = threading.Thread(target=self._answer, name="dataloader", daemon=True)
        self._thread.start()

    def _answer(self) -> None:
        watched = [(source, POLLIN) for source in (*self._hub.sockets, self._woken)]
        while self._woken not in wait(watched, 60):
            for peer, message in self._hub.receive():
                if message is None:
                    self._hub.send(peer, m.Building())
                elif isinstance(message, m.Query):
                    self._hub.send(peer, m.Status(BUILDING))
        self._hub.close()

    def hand_over(self) -> int:
        """Stop answering, and return the descriptor that holds the address until `close`."""
        self._stop()
        self._handed_over = True
        return self._claim

    def _stop(self) -> None:
        os.write(self._wake, b".")
        self._thread.join()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._stop()
        if not self._handed_over and not self.address.port:
            self.address.remove()
        for fd in (self._claim, self._woken, self._wake):
            os.close(fd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()
