"""The keeper: the one interpreter that `serve` starts, and the parent of all the rest.

It forks the coordinator and the service's own pool, and replaces either if it is killed. When its
owner closes the lifeline or dies, it kills them and removes the service's files. It runs no user
code, so nothing can keep it from that.

On the lifeline, it writes a line when the service is listening, and the reason if it gives up.
"""

import logging
import mmap
import os
import select
import signal
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from dataloader.coordinator.server import Server
from dataloader.coordinator.state import OWN_POOL
from dataloader.errors import Error
from dataloader.execute.frozen import Bundle
from dataloader.transport.address import Address
from dataloader.workers import system
from dataloader.workers.pool import Pool

log = logging.getLogger("dataloader")
OWNER_CHECK = 1.0  # a fork of the owner can keep the lifeline open after the owner's death
MAX_CRASHES = 3  # in a minute. Kills from outside are not counted


class Keeper:
    def __init__(self, address: Address, bundle: Bundle, lifeline: int, claim: int) -> None:
        self._address, self._bundle, self._lifeline = address, bundle, lifeline
        self._claim = claim  # a TCP service's listener, or a local one's lock
        self._children: dict[int, tuple[str, Callable[[], None]]] = {}
        self._crashes: deque[float] = deque(maxlen=MAX_CRASHES)
        self._announced = mmap.mmap(-1, 1)  # shared: a coordinator may die before it says so

    def run(self, owner: int) -> None:
        woken = system.signal_pipe()
        poller = select.poll()
        for fd in (woken, self._lifeline):
            poller.register(fd, select.POLLIN)
        try:
            self._start("coordinator", self._coordinate)
            if self._bundle.settings.workers:
                self._start("pool", self._pool)
            while os.getppid() == owner and self._replace_dead():
                ready = dict(poller.poll(OWNER_CHECK * 1000))
                if self._lifeline in ready:
                    break
                if ready:
                    os.read(woken, 4096)
        finally:
            for pid in self._children:
                _kill_group(pid)
            self._address.remove(self._bundle.settings.token)

    def _coordinate(self) -> None:
        server = Server(self._address, self._bundle, listener=self._claim)
        if not self._announced[0]:
            self._tell("\n")
            self._announced[0] = 1
        server.run()

    def _pool(self) -> None:
        settings = self._bundle.settings
        Pool(self._address, settings.workers, OWN_POOL, auto=settings.auto).run()

    def _start(self, role: str, run: Callable[[], None]) -> None:
        def child() -> None:
            os.setpgid(0, 0)
            try:
                run()
            except (Error, OSError) as error:
                self._tell(f"{error}")
                os._exit(2)

        pid = system.fork(role, child)
        with suppress(OSError):
            os.setpgid(pid, pid)
        self._children[pid] = role, run

    def _replace_dead(self) -> bool:
        """False if the service cannot go on."""
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = ended
            if pid not in self._children:
                continue  # an orphan
            role, run = self._children.pop(pid)
            _kill_group(pid)
            code, how = os.waitstatus_to_exitcode(status), system.describe_exit(status)
            if code == 2:
                return False  # it has told the owner why
            if code != -signal.SIGKILL:
                self._crashes.append(time.monotonic())
                if len(self._crashes) == MAX_CRASHES and time.monotonic() - self._crashes[0] < 60:
                    self._tell(f"the {role} keeps crashing; the last one {how}")
                    return False
            log.warning("the %s %s; it is being replaced", role, how)
            self._start(role, run)
        return True

    def _tell(self, text: str) -> None:
        with suppress(OSError):
            os.write(self._lifeline, text.encode(errors="replace"))


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-leader, 0)


def main() -> None:
    text, key_file, owner, level, bundle, lifeline, claim = sys.argv[1:]
    for fd in (bundle, lifeline, claim):
        os.set_inheritable(int(fd), False)
    logging.basicConfig(level=logging.WARNING, format="dataloader: %(message)s")
    log.setLevel(int(level))
    # The trainer may want a last batch and a checkpoint after its job is signalled.
    system.handle(system.JOB_SIGNALS)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    system.name_process("keeper")
    system.adopt_orphans()
    system.allow_many_files()
    Keeper(Address.parse(text, key_file), Bundle(int(bundle)), int(lifeline), int(claim)).run(
        int(owner)
    )
    os._exit(0)  # the owner is waiting, and there is nothing to tidy


if __name__ == "__main__":
    main()
