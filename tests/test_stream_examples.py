"""The examples of a language model, and of images with captions."""

import re
import runpy
import zlib
from itertools import islice

import pytest

import dataloader as dl
from tests.support import ROOT, command, interpreter

EXAMPLE = ROOT / "examples/language_model.py"


def output_of(*arguments):
    with interpreter(*arguments) as process:
        return process.communicate()[0], process.returncode


@pytest.mark.parametrize("served", [False, True])
def test_a_language_model_is_killed_on_two_ranks_and_resumes_on_three(
    tmp_path, address, served, gpt2, monkeypatch
):
    pytest.importorskip("torch")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    example = runpy.run_path(EXAMPLE)
    example["prepare"](tmp_path)

    def train(ranks, *options):
        launch = "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
        launch += "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", EXAMPLE, "train", tmp_path
        if not served:
            return output_of(*launch, *options)
        with command("serve", tmp_path / "language_model.toml", "--bind", address):
            return output_of(*launch, "--connect", address, *options)

    killed, status = train(2, "--kill-at", 30)
    assert status
    resumed, status = train(3)
    assert not status, resumed
    assert "Warning" not in resumed
    first, *_, last = map(float, re.findall(r"loss (\S+)", killed + resumed))
    assert last < first - 1
    with dl.Loader(example["dataset"](tmp_path), 4, shuffle=True, workers=0) as loader:
        expected = {f"{n} {zlib.crc32(b['input_ids'])}" for n, b in enumerate(islice(loader, 80))}
    assert {
        line for file in tmp_path.glob("seen-*") for line in file.read_text().splitlines()
    } == expected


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
    assert not any("from 0%" in each for each in fetched.values())
