"""Keeping child processes running: coordinators, pools, gateways and workers alike."""

import logging
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from dataloader.errors import ServiceError
from dataloader.transport.control import new_id
from dataloader.workers import system
from dataloader.workers.crash_record import CrashRecord

log = logging.getLogger("dataloader")
SETTLED = 60  # seconds after which a child's crash no longer suggests that the next will crash too


class Process(Protocol):
    """As in `multiprocessing`."""

    @property
    def pid(self) -> int: ...
    @property
    def exitcode(self) -> int | None: ...
    def kill(self) -> None: ...
    def join(self) -> None: ...


class Forked:
    """A fork of this process. As a `leader`, it has a process group, which is killed with it."""

    def __init__(self, role: str, run: Callable[[], object], leader: bool = False) -> None:
        def lead() -> None:
            os.setpgid(0, 0)
            run()

        self.pid, self._leader = system.fork(role, lead if leader else run), leader
        self._code: int | None = None
        if leader:
            with suppress(OSError):  # here too, since either side may get there first
                os.setpgid(self.pid, self.pid)

    @property
    def exitcode(self) -> int | None:
        return self._wait(os.WNOHANG)

    def _wait(self, options: int) -> int | None:
        if self._code is None and (ended := os.waitpid(self.pid, options))[0]:
            self._code = os.waitstatus_to_exitcode(ended[1])
        return self._code

    def kill(self) -> None:
        if self._leader:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        elif self._code is None:
            os.kill(self.pid, signal.SIGKILL)

    def join(self) -> None:
        self._wait(0)
        with suppress(ChildProcessError):
            while self._leader:
                os.waitpid(-self.pid, 0)


@dataclass(eq=False)
class Child:
    slot: int  # the lowest that no other child had; its replacement takes it over
    id: bytes = field(default_factory=new_id)
    record: CrashRecord = field(default_factory=CrashRecord)
    process: Process | None = None
    born: float = field(default_factory=time.monotonic)
    dismissed: float | None = None  # when it was asked to leave
    killed_because: str = ""  # why it was killed, if it was by its supervisor

    def signal(self, number: int) -> None:
        if self.process and self.process.exitcode is None:
            os.kill(self.process.pid, number)


class Supervisor:
    """Keeps `size` children running, and gives up when `patience` in a row fail by themselves.

    A child has failed if it ended before it marked its record as ready, or crashed soon after. A
    SIGKILL later on comes from outside, and a death during a task is that task's fault.
    """

    def __init__(
        self,
        role: str,
        start: Callable[[Child], Process],
        size: int = 1,
        patience: int = 3,
        on_exit: Callable[[Child, int, str], None] = lambda child, code, how: None,
    ) -> None:
        self._role, self._start, self._patience, self._on_exit = role, start, patience, on_exit
        self.size = size
        self.children: list[Child] = []
        self.failures = 0

    def tend(self) -> None:
        self.reap()
        self.resize()

    def reap(self) -> None:
        for child in list(self.children):
            if child.process and (code := child.process.exitcode) is not None:
                self.children.remove(child)
                child.process.kill()
                child.process.join()
                try:
                    self._judge(child, child.process.pid, code)
                finally:
                    child.record.close()

    def _judge(self, child: Child, pid: int, code: int) -> None:
        how = child.killed_because or system.describe_exit(code)
        working, note, _ = child.record.read()
        report = f"{how}\n\n{child.record.stack()}".strip()
        self._on_exit(child, code, report)
        if child.dismissed:
            return
        crashed = code not in (0, -signal.SIGKILL) and time.monotonic() - child.born < SETTLED
        failed = not child.record.ready or (crashed and not working)
        self.failures = self.failures + 1 if failed else 0
        if self.failures >= self._patience:
            when = "while making no batch" if child.record.ready else "as it starts"
            when += f" ({note})" * bool(note)
            raise ServiceError(
                f"the {self._role} keeps crashing {when}; the last time, it {report}"
            )
        if code or working:
            log.warning("%s %d %s; it is being replaced", self._role, pid, how)

    def resize(self) -> None:
        for child in [child for child in self.children if child.process is None]:
            child.record.dismiss()  # its start was interrupted, perhaps after the fork
            self.children.remove(child)
        staying = [child for child in self.children if child.dismissed is None]
        for child in staying[self.size :]:
            child.dismissed = time.monotonic()
            child.record.dismiss()
            child.signal(signal.SIGTERM)  # to wake it
        taken = {child.slot for child in staying}
        free = (slot for slot in range(self.size) if slot not in taken)
        for _ in range(self.size - len(staying)):
            # It is listed first, so that it can be dismissed even if its start is interrupted.
            self.children.append(child := Child(next(free)))
            try:
                child.process = self._start(child)
            except OSError as error:
                self.children.pop().record.close()
                raise ServiceError(f"cannot start a {self._role}: {error}") from error

    def close(self) -> None:
        while self.children:
            if (child := self.children.pop()).process:
                child.process.kill()
                child.process.join()
            child.record.close()
