"""Calls a function in a fresh interpreter, out of reach of earlier imports, threads and heaps."""

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
BASELINE = "BENCHMARK_BASELINE"  # names another checkout, whose `dataloader` is then measured
# TensorFlow would otherwise look for a cloud metadata server.
QUIET = {"NO_GCE_CHECK": "true", "TF_CPP_MIN_LOG_LEVEL": "2"}


class MeasurementError(Exception):
    """The measuring process failed or hung; the message is the end of its output."""


def isolated(
    function: Callable[..., Any],
    *args: Any,
    env: Mapping[str, str] | None = None,
    timeout: float = 300,
) -> Any:
    """Return `function(*args)`. It must be importable, and its arguments and result JSON-safe."""
    with tempfile.NamedTemporaryFile("r") as result, tempfile.TemporaryFile("w+") as log:
        call = json.dumps([function.__module__, function.__name__, args])
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, call, result.name],
            cwd=ROOT,
            env={**os.environ, **QUIET, **(env or {})},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise MeasurementError(f"no result after {timeout:g} s") from None
        finally:
            if process.poll() is None:
                # The whole group: stray workers would slow the next measurement.
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if status != 0:
            log.seek(0)
            raise MeasurementError(f"exit status {status}\n{log.read()[-3000:]}")
        return json.load(result)


def _answer(call: str, result_path: str) -> None:
    module, name, args = json.loads(call)
    if baseline := os.environ.get(BASELINE):
        sys.path.insert(0, baseline)
    function = getattr(importlib.import_module(module), name)
    Path(result_path).write_text(json.dumps(function(*args)))


if __name__ == "__main__":
    _answer(*sys.argv[1:])
