"""The ImageNet and JAX examples learn, and the chart shows the benchmark's numbers."""

import os
import subprocess
import sys
from importlib.util import find_spec
from xml.etree import ElementTree

import pytest

from benchmarks.chart import JOBS, LONGEST, draw
from tests.support import ROOT


def accuracy(example, *arguments):
    command = [sys.executable, ROOT / "examples" / example, *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return float(result.stdout.split()[-1])


@pytest.mark.slow
def test_imagenet(tmp_path):
    from PIL import Image

    for part in ("train", "val"):
        for colour in ("red", "blue"):
            (tmp_path / part / colour).mkdir(parents=True)
            for n in range(16):
                Image.new("RGB", (40 + n, 48), colour).save(tmp_path / part / colour / f"{n}.jpg")
    options = ["--epochs=6", "--batch-size=8", "--size=32", "--cache=10MB"]
    options += [] if find_spec("torchvision") else ["--magnitude=0"]
    assert accuracy("imagenet.py", tmp_path, *options) == 1


@pytest.mark.skipif(not find_spec("jax"), reason="jax is not installed")
@pytest.mark.slow
def test_jax():
    assert accuracy("jax_digits.py") > 0.9


def test_chart():
    results = {
        "torch, no workers": {"rates": [1000], "problem": None},
        "torch workers, __getitem__": {"rates": [10], "problem": None},
        "dataloader, user's numpy dataset": {"rates": [9000], "problem": None},
        "dataloader": {"rates": [1, 4000, 5000], "problem": None},
        "Grain": {"rates": [], "problem": "not installed"},
    }
    chart = ElementTree.fromstring(draw({"workers": 2, "cores": 2, "results": {"small": results}}))
    bars = {bar.get("class"): int(bar.get("width")) for bar in chart.findall("{*}rect")[1:]}
    assert bars == {"ours": LONGEST, "peer": LONGEST // 4}
    texts = [text.text for text in chart.findall("{*}text")[1:]]
    assert texts == [JOBS["small"], "dataloader", "4,000", "PyTorch DataLoader", "1,000"]
