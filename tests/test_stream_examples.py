"""The examples of a language model, and of images with captions."""

import re
import runpy
import zlib
from itertools import islice

import pytest

import dataloader as dl
from tests.support import ROOT, command, interpreter

EXAMPLE = ROOT / "examples/language_model.py"
# torchrun, with ranks that are forked after the imports, which take longer than their training.
TORCHRUN = "import torch._dynamo, torch.distributed.run as run; run.main()"


def output_of(*arguments):
    with interpreter(*arguments) as process:
        return process.communicate()[0], process.returncode


@pytest.mark.slow
def test_a_language_model_is_killed_resumes_on_other_ranks_and_is_served(
    tmp_path, address, gpt2, monkeypatch
):
    pytest.importorskip("torch")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # torchrun would set it too late for its forks
    example = runpy.run_path(EXAMPLE)
    example["prepare"](tmp_path)

    def train(ranks, *options):
        launch = "-c", TORCHRUN, "--start-method=fork", "--run-path"
        launch += "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
        launch += "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", EXAMPLE, "train", tmp_path
        return output_of(*launch, *options)

    _, status = train(2, "--kill-at", 30)
    assert status
    resumed, status = train(3, "--batches", 62)
    assert not status, resumed
    with command("serve", tmp_path / "language_model.toml", "--bind", address):
        served, status = train(1, "--connect", address)
    assert not status, served
    assert "Warning" not in resumed + served
    assert float(re.findall(r"loss (\S+)", served)[-1]) < 8  # it starts at log(50257), or 10.8
    with dl.Loader(example["dataset"](tmp_path), 4, shuffle=True, workers=0) as loader:
        expected = {f"{n} {zlib.crc32(b['input_ids'])}" for n, b in enumerate(islice(loader, 80))}
    assert {
        line for file in tmp_path.glob("seen-*") for line in file.read_text().splitlines()
    } == expected


@pytest.mark.slow
def test_dirty_tars_resume_without_downloading_what_was_finished():
    pytest.importorskip("aiohttp")
    output, status = output_of(ROOT / "examples/captions.py")
    assert not status, output
    assert "Samples by set: {'web': 960, 'art': 320}" in output
    assert "the same batches: True" in output
    assert re.search(r"skipped the rest of a shard: .*web-1\.tar", output)
    assert all(re.search(rf"skipped: .*{kind}", output) for kind in (r"\.json'", r"\.txt'", "Crop"))
    fetched = dict(re.findall(r"^(\S+)\.tar: (.*)", output, re.M))
    assert fetched["web-0"] == fetched["web-1"] == "not fetched"
    assert sum(bool(re.search(r"from [1-9]", each)) for each in fetched.values()) >= 3
