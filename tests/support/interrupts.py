"""Raising KeyboardInterrupt at chosen lines, as Ctrl-C could."""

import gc
import os
import sys
from pathlib import Path

from tests.support import ROOT

TRACED = str(ROOT / "dataloader"), str(ROOT / "tests")


class Interrupter:
    """Interrupts a call at the first line, of ours or of a dataset's, that it has not `hit` yet."""

    def __init__(self):
        self.hit = set()

    def _trace(self, frame, event, argument):
        if not frame.f_code.co_filename.startswith(TRACED):
            return None
        if event == "line" and (line := (frame.f_code, frame.f_lineno)) not in self.hit:
            self.hit.add(line)
            raise KeyboardInterrupt
        return self._trace

    def attempt(self, function, *arguments):
        """Whether the call was interrupted, and otherwise its result."""
        # In a generator, which has its own record of the exception being handled: raising at the
        # very start of an `except` clause, as no signal can, leaves that record behind.
        return next(self._attempt(function, arguments))

    def _attempt(self, function, arguments):
        gc.disable()  # or earlier tests' finalisers would be interrupted
        sys.settrace(self._trace)
        try:
            outcome = False, function(*arguments)
        except KeyboardInterrupt:
            outcome = True, None
        finally:
            sys.settrace(None)
            gc.enable()
        yield outcome

    def functions(self):
        return {code.co_qualname for code, _ in self.hit}


def at_every_line(function, *arguments, after_each=lambda: None, seen=None):
    """Call again and again, interrupted one line further each time, and return the result."""
    interrupter = Interrupter()
    while (outcome := interrupter.attempt(function, *arguments))[0]:
        after_each()
    if seen is not None:
        seen |= interrupter.functions()
    return outcome[1]


def memory_files():
    """The inodes of our memory files that this process has open and no collection would close."""
    gc.collect()
    paths = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    return {path.stat().st_ino for path in paths if "memfd:dataloader" in os.readlink(path)}
