"""The example of a torch.distributed job that is pre-empted and resized."""

import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_two_ranks_are_preempted_and_three_resume(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    command = [sys.executable, ROOT / "examples/resume_distributed.py"]
    lines = subprocess.check_output(command, text=True, timeout=80).splitlines()
    stopped, finished, count = (line for line in lines if not line.startswith("[Gloo]") and line)
    assert stopped.startswith("2 ranks stopped at epoch 1, sample 352,")
    assert finished == "3 ranks stopped at epoch 3, sample 0, with weights 1.00 -2.00 3.00 -4.00"
    assert count == "3009 samples trained on: 0 missed, 0 repeated"
