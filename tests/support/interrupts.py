"""Raising KeyboardInterrupt at chosen lines, as Ctrl-C could."""

import gc
import os
import sys
from pathlib import Path

from tests.support import ROOT

TRACED = str(ROOT / "dataloader"), str(ROOT / "tests")


class Interrupter:
    """Interrupts a call at the first line, of ours or of a dataset's, that it has not met yet."""

    def __init__(self):
        self._lines = {}  # that were interrupted, by code
        self._tracers = {}  # by the id of the code, which is slow to hash, and is kept alive here

    def _trace(self, frame, event, argument):
        code = frame.f_code
        if id(code) not in self._tracers:
            self._tracers[id(code)] = self._tracer_of(code), code
        return self._tracers[id(code)][0]

    def _tracer_of(self, code):
        if not code.co_filename.startswith(TRACED):
            return None
        lines = self._lines.setdefault(code, set())

        def trace(frame, event, argument):
            if event == "line" and frame.f_lineno not in lines:
                lines.add(frame.f_lineno)
                raise KeyboardInterrupt
            return trace

        return trace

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
        return {code.co_qualname for code, lines in self._lines.items() if lines}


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
