"""Hugging Face `datasets` objects need no adapter."""

import numpy as np
import pytest

import dataloader as dl
from dataloader.torch import StatefulDataLoader
from tests.torch.test_checkpoints import resume_everywhere


@pytest.fixture
def table(monkeypatch, tmp_path):
    for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    columns = {"text": list("abcdefghij"), "ids": [[n, n] for n in range(10)], "label": range(10)}
    return pytest.importorskip("datasets").Dataset.from_dict(columns)


@pytest.mark.parametrize("form", [None, "numpy"])
def test_each_batch_is_one_read(table, form, monkeypatch):
    table, asked, read = table.with_format(form), [], type(table).__getitem__

    def counted(self, key):
        asked.append(key)
        return read(self, key)

    monkeypatch.setattr(type(table), "__getitem__", counted)
    with dl.Loader(table, 4, shuffle=True, workers=0) as loader:
        batches = list(loader)
    assert asked[:3] == [batch.index.tolist() for batch in batches]
    for batch in batches:
        assert list(batch["text"]) == ["abcdefghij"[n] for n in batch.index]
        assert np.array_equal(batch["ids"], np.column_stack([batch.index, batch["label"]]))


def test_workers_read_a_selection(table):
    with dl.Loader(table.select([9, 3, 5]), 2, workers=1) as loader:
        assert [(b["text"], b["label"].tolist()) for b in loader] == [
            (["j", "d"], [9, 3]),
            (["f"], [5]),
        ]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_an_iterable_dataset_resumes_once_and_then_starts_from_its_beginning(table, options):
    def build(_):
        rows = table.select(range(5)).to_iterable_dataset(num_shards=2)
        return StatefulDataLoader(rows, 2, collate_fn=labels, **options)

    def labels(rows):
        return [row["label"] for row in rows]

    assert all(resume_everywhere(build)[1].values())


def test_a_shuffle_buffer_resumes_exactly_without_snapshots(table):
    def build():
        rows = table.to_iterable_dataset(num_shards=2).shuffle(seed=1, buffer_size=3)
        return StatefulDataLoader(rows, None, num_workers=1, snapshot_every_n_steps=None)

    batches = iter(loader := build())
    next(batches), next(batches)
    (resumed := build()).load_state_dict(loader.state_dict())
    assert list(resumed) == list(batches)
