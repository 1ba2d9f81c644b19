"""Iterators, and listing the registry."""

import os
import subprocess
import sys

import numpy as np
import pytest

import dataloader as dl
from dataloader import iterators
from tests.support import ROOT


@dl.register("test_words")
class Words(dl.RandomDataset):
    def __init__(
        self, size: int, loud: bool = False, shape: tuple[int, int] = (1, 1), tag: str = ""
    ):
        self._size, self.loud, self.shape, self.tag = size, loud, shape, tag

    def size(self):
        return self._size

    def next(self, indices):
        text = [f"{self.tag}{index}{'!' * self.loud}" for index in indices]
        return {"data": np.ones((len(indices), *self.shape)), "text": text}


def test_create_converts_strings_and_pads():
    params = {"size": "5", "loud": "false", "shape": "(2, 3)", "tag": "007", "batch_size": "3"}
    with iterators.create("test_words", **params, last_batch="pad", workers="1") as it:
        assert it.data_names == ["data", "text"]
        for epoch in range(2):
            it.before_first()
            assert it.next()
            assert (it.value()["data"].shape, it.value().epoch) == ((3, 2, 3), epoch)
            assert it.next()
            assert (it.value()["text"], it.value().pad) == (["0073", "0074", "0073"], 1)
            assert not it.next()
            assert not it.next()
        with pytest.raises(dl.ConfigError, match="no current batch"):
            it.value()
        assert [batch.index.tolist() for batch in it] == [[0, 1, 2], [3, 4, 3]]


@pytest.mark.parametrize(
    ("params", "message"),
    [({"loud": "maybe"}, "loud must be bool, got 'maybe'"), ({"batchsize": "1"}, "'batch_size'")],
)
def test_create_explains_mistakes(params, message):
    with pytest.raises(dl.ConfigError, match=message):
        iterators.create("test_words", size="5", **params)


def test_create_mnist(corpus):
    params = {"train": "false", "batch_size": "128", "last_batch": "pad"}
    with iterators.create("mnist", root=str(corpus / "mnist"), **params) as it:
        assert [batch.pad for batch in it] == [0] * 78 + [112]


class Own(iterators.DataIter):
    data_names = ("data", "pid")

    def init(self, batches):
        self.batches, self.epoch, self.buffer = int(batches), -1, np.zeros(2)

    def before_first(self):
        self.at, self.epoch = -1, self.epoch + 1

    def next(self):
        self.at += 1
        self.buffer[:] = self.epoch, self.at
        return self.at < self.batches

    def value(self):
        fields = {"data": self.buffer, "pid": os.getpid()}
        return dl.Batch(fields, index=np.array([self.at, 9]), pad=self.at % 2)


def test_prefetcher_runs_your_iterator_in_a_worker():
    def seen(it):
        return [(b["data"].tolist(), b.index.tolist(), b.pad) for _ in range(3) for b in it]

    plain = Own()
    plain.init(batches="4")
    with iterators.PrefetcherIter(Own()) as it:
        it.init(batches="4")
        assert seen(it) == seen(plain)
        assert it.data_names == ("data", "pid")
        assert next(iter(it))["pid"] != os.getpid()


def listing(*arguments, path):
    environment = os.environ | {"PYTHONPATH": f"{path}:{ROOT}"}
    command = [sys.executable, "-m", "dataloader.cli.main", "list", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_list_shows_built_ins_and_other_packages(tmp_path):
    (tmp_path / "extra.py").write_text('def birds(count: int = 3):\n    "Bird\\x1b[2Jsong."\n')
    (info := tmp_path / "extra-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: extra\nVersion: 1\n")
    entries = "[dataloader.registry]\nbirds = extra:birds\nbroken = missing:thing\n"
    (info / "entry_points.txt").write_text(entries)
    overview = listing(path=tmp_path)
    assert overview.stdout.index("Datasets:") < overview.stdout.index("mnist")
    assert r"Bird\x1b[2Jsong." in overview.stdout
    assert "cannot load missing:thing" in overview.stderr
    assert "count: int = 3" in listing("birds", path=tmp_path).stdout
    assert "did you mean 'mnist'" in listing("minst", path=tmp_path).stderr
