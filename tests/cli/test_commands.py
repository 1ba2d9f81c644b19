import http.client
import json
import logging
import re
import signal
import socket
import sys
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import dataloader as dl
from dataloader.cli.main import main
from dataloader.cli.metrics import Exporter
from dataloader.transport.tcp.keys import write_key
from tests.support import Numbers, command, until

ODD = '[/red]:x:"\x1b[2J\n'
OWN = f"""
import numpy as np, dataloader as dl
from tests.support import Numbers, Shards

def odd(sample):
    return sample
odd.__name__ = {ODD!r}

def halve(sample):
    return {{"data": sample["data"][:2] * dl.rng().random()}}

def needs_label(sample):
    return sample["label"]

def boxed(sample):
    return {{"box": range(sample["label"])}}

def unboxed(sample):
    return {{"label": sample["box"].stop}}

def unseeded(sample):
    return {{**sample, "noise": np.random.default_rng().random()}}

class Counting:
    calls = 0
    def __call__(self, sample):
        self.calls += 1
        return {{**sample, "calls": self.calls}}

class Drawn(Numbers):
    def __init__(self, size):
        super().__init__(size)
        self.values = np.random.random(size)
    def next(self, indices):
        return self.values[indices]

def cached(size):
    return Numbers(size).map(halve).cache()

def stream(size):
    return Shards([size, size])

def pictures(size):
    data = np.zeros((size, 3, 5, 6), np.float32) - 1
    data[1, 0] = 1
    return dl.datasets.Arrays(label=np.arange(size), image=data)
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "own.py").write_text(OWN)

    def config(*transforms, dataset="Numbers", size=40, loader=""):
        lines = [f'[dataset]\ntype = "own:{dataset}"\nsize = {size}']
        lines += [f'[[transforms]]\ntype = "own:{name}"' for name in transforms]
        path = tmp_path / "job.toml"
        path.write_text("\n".join([*lines, "[loader]\nbatch_size = 4", loader]))
        return path

    yield config
    sys.modules.pop("own", None)


def run(*arguments, status=0):
    log, root = logging.getLogger("dataloader"), logging.getLogger()
    level, handlers = log.level, root.handlers[:]
    try:
        runner = CliRunner(env={"COLUMNS": "80"}, catch_exceptions=False)
        result = runner.invoke(main, list(map(str, arguments)))
    finally:
        log.setLevel(level)
        root.handlers[:] = handlers
    assert result.exit_code == status, result.output
    assert "\x1b" not in result.output
    return result.output


def rows(output):
    return [" ".join(line.split()) for line in output.splitlines()]


def test_status_and_scale(address):
    def odd(fields):
        return fields

    def report():
        return json.loads(run("status", "--connect", address, "--json"))

    odd.__name__ = ODD
    with dl.serve(Numbers(400).map_batches(odd), 4, workers=1, bind=address):
        with dl.connect(address) as loader:
            assert len(list(islice(loader, 10))) == 10
            until(lambda: loader.stats()["batches"] >= 10)
            output = run("status", "--connect", address)
            assert r'[/red]:x:"\x1b[2J\n' in output
            assert "Verdict: the trainer waited" in output
            assert re.search(r"^local +1 ", output, re.M)
            assert re.search(r"^rank 0 of 1 ", output, re.M)
            assert max(map(len, output.splitlines())) <= 80
            assert report().keys() == loader.stats().keys()
        until(lambda: report()["verdict"].startswith("no trainer is connected"))
        assert "pool local" in run("scale", 3, "--connect", address)
        until(lambda: report()["workers"] == 3)
        run("scale", 2, "--connect", address, "--pool", "local")
        until(lambda: report()["workers"] == 2)
        assert "no pool named 'x'" in run("scale", 1, "--connect", address, "--pool", "x", status=1)
        with command("status", "--connect", address, "--watch", "--json") as watch:
            assert [json.loads(watch.stdout.readline())["workers"] for _ in range(2)] == [2, 2]
            watch.send_signal(signal.SIGINT)
            assert watch.wait() == 0


def test_status_over_tcp(tmp_path):
    write_key(key := tmp_path / "key")
    with dl.serve(Numbers(8), workers=0, bind="tcp://127.0.0.1:0", key=key) as service:
        assert "Numbers at tcp://" in run("status", "--connect", service.address, "--key", key)


@pytest.mark.parametrize("arguments", [["status"], ["status", "--watch"], ["scale", 1]])
def test_no_service_is_status_1(address, arguments):
    output = run(*arguments, "--connect", address, "--timeout", 0.1, status=1)
    assert f"no service answered at {address}" in output


def test_metrics(config, address):
    arguments = config("odd"), "--bind", address, "--workers", 1, "--metrics", 0
    with command("serve", *arguments) as serve:
        port = re.search(r"http://127\.0\.0\.1:(\d+)/metrics", serve.stdout.readline())[1]
        assert any("serving" in line for line in serve.stdout)
        with dl.connect(address) as loader:
            assert len(list(loader)) == 10
            until(lambda: loader.stats()["batches"] >= 10)
            with closing(http.client.HTTPConnection("127.0.0.1", int(port))) as connection:
                connection.request("GET", "/metrics")
                families = text_string_to_metric_families(connection.getresponse().read().decode())
        serve.terminate()
        assert serve.wait() == 0
    values = {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}
    assert values["dataloader_up",] == values["dataloader_clients",] == 1
    assert values["dataloader_batches_total",] >= 10
    assert values["dataloader_pool_workers", "local"] == 1
    assert values["dataloader_stage_seconds_total", '[/red]:x:"\\x1b[2J\n'] > 0


def test_a_bad_metrics_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for port, message in [(taken.getsockname()[1], "cannot serve metrics"), ("x", "HOST:PORT")]:
            with pytest.raises(dl.Error, match=message):
                Exporter(str(port))


def test_check_shows_each_stage(config):
    shown = rows(run("check", config("odd", "halve")))
    assert shown[0] == "Batch 0: 4 samples, at 0, 1, 2, 3"
    assert shown[3:8] == [
        "Numbers.next data int64 (4, 4)",
        "label int64 (4,)",
        r'[/red]:x:"\x1b[2J\n data int64 (4, 4)',
        "label int64 (4,)",
        "halve data float64 (4, 2)",
    ]
    assert shown[-1].startswith("Reproducible: 3 batches")


def test_check_names_the_stage_whose_input_does_not_fit(config):
    output = run("check", config("halve", "needs_label"), status=1)
    assert "halve data float64 (4, 2)" in rows(output)
    assert re.search(r"needs_label failed on .*KeyError: 'label' \(.*own.py, line \d+", output)
    assert "The input of needs_label came from halve" in output


@pytest.mark.parametrize(
    ("dataset", "transforms", "message"),
    [
        ("Numbers", ["halve", "unseeded", "odd"], "unseeded gave other values for ['noise']"),
        ("Numbers", ["Counting"], "Counting gave other values for ['calls']"),
        ("Drawn", [], "Drawn.next gave other values"),
        ("cached", [], "Put .cache() before it"),
    ],
)
def test_check_finds_what_is_not_reproducible(config, dataset, transforms, message):
    assert message in run("check", config(*transforms, dataset=dataset), status=1)


def test_check_rebuilds_one_batch(config):
    path = config(loader="shuffle = true\nseed = 3")
    with dl.Loader(Numbers(40), 4, shuffle=True, seed=3, workers=0) as loader:
        index = ", ".join(map(str, list(loader)[7].index))
    assert f"Batch 7: 4 samples, at {index}\n" in run("check", path, "--batch", 7)
    assert "an epoch has 10" in run("check", path, "--batch", 10, status=1)


def test_check_tries_a_source_that_comes_in_later(config):
    (path := config()).write_text(
        """[loader]
        shuffle = true
        [dataset]
        type = "mix"
        weights = [1, 0]
        changes.1_000_000 = [1, 1]
        datasets.now = {type = "own:stream", size = 9}
        [dataset.datasets.later]
        type = "own:stream"
        size = 9
        """
    )
    assert "shards of later" in run("check", path)
    with path.open("a") as file:
        file.write('transforms = [{type = "own:halve"}, {type = "own:needs_label"}]')
    assert "the source 'later': needs_label failed" in run("check", path, status=1)


def test_check_tries_a_later_source_with_the_stages_that_follow_the_mix(config):
    source = '{type = "own:stream", size = 9, transforms = [{type = "own:boxed"}]}'
    (path := config()).write_text(
        f"""transforms = [{{type = "own:unboxed"}}]
        [dataset]
        type = "mix"
        weights = [1, 0]
        changes.40 = [1, 1]
        datasets = {{now = {source}, later = {source}}}
        """
    )
    assert "Reproducible" in run("check", path)


def test_check_a_stream(config):
    path = config("halve", dataset="stream", size=9)
    assert "Reproducible: 3 batches" in run("check", path)
    assert "Batch 4: 2 samples" in run("check", path, "--batch", 4)
    assert "no batch 5" in run("check", path, "--batch", 5, status=1)


def test_check_says_how_many_shards_a_batch_draws_from(config):
    path = config(dataset="stream", size=9, loader="shuffle = true")
    assert "a typical batch draws from 2 of the 2 shards of Shards" in run("check", path)


def test_check_draws_images(config, tmp_path):
    picture = tmp_path / "grid.png"
    assert "'image'" in run("check", config(dataset="pictures"), "--batch", 0, "--save", picture)
    with Image.open(picture) as image:
        pixels = np.asarray(image)
    assert pixels.shape == (12, 14, 3)
    assert (pixels[:5, :6] == 0).all()
    assert (pixels[:5, 8:] == (255, 0, 0)).all()
    assert "no images" in run("check", config(), "--save", picture, status=1)


def test_check_says_when_images_take_the_slow_path(tmp_path, monkeypatch):
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (20, 30)).save(tmp_path / "photos/a.jpg")
    (file := tmp_path / "photos.toml").write_text("""
        dataset = { type = "image_folder", root = "photos" }
        transforms = [
            { type = "resize", size = 8, interpolation = "bicubic" },
            { type = "apply", f = { type = "PIL.ImageOps:expand", border = 2 } },
        ]
    """)
    shown = run("check", file)
    assert "Apply(expand) data uint8 (1, 16, 12, 3)" in rows(shown)
    assert "slow path" not in shown
    monkeypatch.setattr("dataloader.transforms.rendering.INSTRUCTION_SET", None)
    assert "slow path" in run("check", file)


def test_bench(config):
    output = run("bench", config("halve"), "--workers", 0, "--workers", 2, "--seconds", 0.2)
    assert "Measuring 2 workers" in output
    assert re.findall(r"^ +(\d) +[\d,]+ +[\d,.]+ +\d+%$", output, re.M) == ["0", "2"]
    assert re.search(r"^halve +[\d.]+ +\d+%$", output, re.M)
    assert "no batches" in run("bench", config(size=0), "--workers", 0, status=1)
