"""What our processes ask of the operating system."""

import ctypes
import logging
import os
import resource
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

_libc = ctypes.CDLL(None)
_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# What schedulers and terminals send to a whole job.
JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def _prctl(option: int, value: Any) -> None:
    if sys.platform == "linux":
        _libc.prctl(option, value, 0, 0, 0)


def name_process(role: str) -> None:
    """The name that `top` shows."""
    _prctl(_PR_SET_NAME, f"dl-{role}".encode())


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def fork(role: str, run: Callable[[], object]) -> int:
    """Run a function in a child that dies with this process. Call it from the main thread."""
    parent = os.getpid()
    sys.stdout.flush()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # ZeroMQ's threads hold nothing we use
        if pid := os.fork():
            return pid
    status = 1
    try:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        name_process(role)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if os.getppid() == parent:
            run()
        status = 0
    except SystemExit:
        pass
    except BaseException:
        logging.getLogger("dataloader").error("a %s failed:\n%s", role, traceback.format_exc())
    finally:
        with suppress(Exception):
            sys.stdout.flush()
        os._exit(status)


def handle(numbers: tuple[int, ...], action: Callable[[], object] = lambda: None) -> None:
    """Catch signals. Unlike ignoring them, that is not inherited by programs that users start."""
    for number in numbers:
        signal.signal(number, lambda *_: action())


def deferring_signals(function: Callable[[], None]) -> None:
    """Call `function`, and only then the handlers of the job's signals that came meanwhile."""
    main = threading.current_thread() is threading.main_thread()  # no other runs handlers
    handlers = {n: h for n in JOB_SIGNALS if main and callable(h := signal.getsignal(n))}
    came: list[int] = []
    deferring = True

    def defer(number: int, frame: Any) -> None:
        if deferring:
            came.append(number)
        else:  # putting the handlers back was itself interrupted
            handlers[signal.Signals(number)](number, frame)

    try:
        for number in handlers:
            signal.signal(number, defer)
        function()
    finally:
        deferring = False
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for each in came:
            signal.raise_signal(each)


def signal_pipe() -> int:
    """A descriptor that becomes readable when a child exits or a caught signal comes."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    handle((signal.SIGCHLD,))
    return reader


def reap_orphans(children: Collection[int]) -> None:
    """Collect the adopted processes that have ended. Our `children` are left to their owner."""
    with suppress(ChildProcessError):
        while sys.platform == "linux":
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if not ended or ended.si_pid in children:
                return
            os.waitpid(ended.si_pid, 0)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    names = {number.value: number.name for number in signal.Signals}
    hint = " (out of memory?)" if -code == signal.SIGKILL else ""
    return f"was killed by {names.get(-code, f'signal {-code}')}{hint}"


def keep_freed_memory() -> None:
    """glibc returns large blocks to the kernel when freed, and each batch would fault them back."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def allow_many_files() -> None:
    """Each slab and each client takes descriptors."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
