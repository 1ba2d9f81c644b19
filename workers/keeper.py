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
from collections.abc import Callable
from contextlib import suppress

from dataloader.coordinator.pools import OWN_POOL
from dataloader.coordinator.server import PipelineServer
from dataloader.errors import Error
from dataloader.execute.frozen import FrozenPipeline
from dataloader.transport.address import Address
from dataloader.transport.shm.memory import MemoryFile
from dataloader.workers import system
from dataloader.workers.pool import Pool
from dataloader.workers.supervisor import Child, Forked, Supervisor

log = logging.getLogger("dataloader")
OWNER_CHECK = 1.0  # a fork of the owner can keep the lifeline open after the owner's death
GAVE_UP = 2  # the exit status of a child that has told the owner why the service cannot go on


class Keeper:
    def __init__(self, address: Address, frozen: FrozenPipeline, lifeline: int, claim: int) -> None:
        self._address, self._frozen, self._lifeline = address, frozen, lifeline
        self._claim = claim  # a TCP service's listener, or a local one's lock
        self._announced = mmap.mmap(-1, 1)  # whether any coordinator has written that line
        self._supervisors = [self._supervise("coordinator", self._coordinate)]
        if frozen.settings.workers:
            self._supervisors.append(self._supervise("pool", self._pool))

    def run(self, owner: int) -> None:
        woken = system.signal_pipe()
        poller = select.poll()
        for fd in (woken, self._lifeline):
            poller.register(fd, select.POLLIN)
        try:
            while os.getppid() == owner:
                for supervisor in self._supervisors:
                    supervisor.tend()
                children = (child for each in self._supervisors for child in each.children)
                system.reap_orphans([child.process.pid for child in children if child.process])
                ready = dict(poller.poll(OWNER_CHECK * 1000))
                if self._lifeline in ready:
                    break
                if ready:
                    os.read(woken, 4096)
        except (Error, OSError) as error:
            self._tell(str(error))
        finally:
            for supervisor in self._supervisors:
                supervisor.close()
            self._address.remove(self._frozen.settings.token)

    def _coordinate(self, child: Child) -> None:
        system.keep_freed_memory()
        server = PipelineServer(self._address, self._frozen, self._claim)
        child.record.mark_ready()
        if not self._announced[0]:
            self._tell("\n")
            self._announced[0] = 1
        server.run()

    def _pool(self, child: Child) -> None:
        settings = self._frozen.settings
        pool = Pool(self._address, settings.workers, OWN_POOL, auto=settings.auto)
        pool.run(on_loaded=child.record.mark_ready)

    def _supervise(self, role: str, run: Callable[[Child], None]) -> Supervisor:
        def start(child: Child) -> Forked:
            def report_errors() -> None:
                try:
                    run(child)
                except (Error, OSError) as error:
                    self._tell(str(error))
                    os._exit(GAVE_UP)

            return Forked(role, report_errors, leader=True)

        def on_exit(child: Child, code: int, how: str) -> None:
            if code == GAVE_UP:
                raise Error

        return Supervisor(role, start, on_exit=on_exit)

    def _tell(self, text: str) -> None:
        with suppress(OSError):
            os.write(self._lifeline, text.encode(errors="replace"))


def main() -> None:
    text, key_file, owner, level, frozen, lifeline, claim = sys.argv[1:]
    for fd in (frozen, lifeline, claim):
        os.set_inheritable(int(fd), False)
    logging.basicConfig(level=logging.WARNING, format="dataloader: %(message)s")
    log.setLevel(int(level))
    # The trainer may want a last batch and a checkpoint after its job is signalled.
    system.handle(system.JOB_SIGNALS)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    system.name_process("keeper")
    system.adopt_orphans()
    system.allow_many_files()
    pipeline = FrozenPipeline(MemoryFile(int(frozen)))
    Keeper(Address.parse(text, key_file), pipeline, int(lifeline), int(claim)).run(int(owner))
    os._exit(0)  # the owner is waiting, and there is nothing to tidy


if __name__ == "__main__":
    main()
