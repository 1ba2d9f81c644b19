"""`shuffle=True` on tables that are sorted by class."""

import json
from itertools import islice

import numpy as np
import pytest

import dataloader as dl
from dataloader.datasets import CSV, JSONL, Hive
from dataloader.sources.tables import rearranged
from tests.plan.stream.helpers import batches, column, contents, loading
from tests.support import Shards

pa = pytest.importorskip("pyarrow")
ROWS = 20_000


@pytest.fixture(scope="module")
def readers(tmp_path_factory):
    import pyarrow.csv
    import pyarrow.parquet as pq

    folder = tmp_path_factory.mktemp("sorted")
    table = pa.table({"id": np.arange(ROWS), "label": np.arange(ROWS) // 2000})
    pq.write_table(table, folder / "one.parquet")
    pq.write_table(table, folder / "many.parquet", row_group_size=171)
    pyarrow.csv.write_csv(table, folder / "a.csv")
    with pa.output_stream(folder / "a.csv.gz") as file:
        pyarrow.csv.write_csv(table, file)
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    return {
        "one row group": Hive(folder / "one.parquet"),
        "many row groups": Hive(folder / "many.parquet"),
        "csv": CSV(folder / "a.csv"),
        "csv.gz": CSV(folder / "a.csv.gz"),
        "jsonl": JSONL(folder / "a.jsonl"),
        "unscanned": JSONL(folder / "a.jsonl", scan=False),
    }


TABLES = ["one row group", "many row groups", "csv", "csv.gz", "jsonl"]


@pytest.mark.parametrize("name", TABLES)
def test_a_table_that_fits_has_a_full_permutation(readers, name, monkeypatch):
    monkeypatch.setattr(rearranged, "MIN_PAGE", 20_000)
    with loading(readers[name], 256, shuffle=True, seed=4) as loader:
        for epoch in range(2):
            assert column(loader, "id") == dl.RandomSampler(ROWS, 4).indices(epoch).tolist()


@pytest.mark.parametrize("name", [*TABLES, "unscanned"])
@pytest.mark.parametrize("filtered", [False, True])
@pytest.mark.mostly_slow
def test_every_stretch_of_a_larger_table_resembles_the_whole(readers, name, filtered):
    data = readers[name].interleave(memory=ROWS * (300 if name == "unscanned" else 16) // 10)
    data = data.filter(bool) if filtered else data
    with loading(data, 100, shuffle=True) as loader:
        first, second = list(loader), list(islice(loader, 5))
    assert sorted(column(first, "id")) == list(range(ROWS))
    assert column(first[:5], "id") != column(second, "id")
    assert np.median([len(set(batch["label"].tolist())) for batch in first]) >= 6
    if name != "unscanned" or not filtered:  # which has 64 lanes, of three batches each
        for tenth in np.split(np.array(column(first)), 10):
            assert np.bincount(tenth, minlength=10).min() > 120


@pytest.mark.parametrize("memory", [None, 30_000])
@pytest.mark.mostly_slow
def test_workers_ranks_and_states_agree(readers, memory, monkeypatch):
    monkeypatch.setattr(rearranged, "MIN_PAGE", 20_000)
    data = readers["many row groups"].interleave(memory=memory)
    with loading(data, 64, shuffle=True) as loader:
        whole, states = zip(
            *((contents(batch), loader.state_dict()) for batch in loader), strict=True
        )
    assert tuple(map(contents, batches(data, 64, shuffle=True, workers=3))) == whole
    rest = batches(data, 64, 9, state=states[199], shuffle=True, rank=1, world_size=3)
    assert tuple(map(contents, rest)) == whole[201::3][:9]


def test_one_service_gives_a_version_1_state_its_order_and_a_new_job_the_new(readers, address):
    identity = {"dataset": "Hive", "seed": 0, "repeat": False, "size": ROWS, "batch_size": 500}
    identity |= {"shards": 117, "lanes": 8, "window": 4000}
    data = readers["many row groups"]
    old = {"version": 1, "epoch": 0, "samples": 1000, "skipped": 0}
    old["pipeline"] = identity | {"fingerprint": data.fingerprint()}
    service = dl.serve(data, 500, shuffle=True, workers=2, bind=address)
    with service, dl.connect(address) as resumed, dl.connect(address) as fresh:
        resumed.load_state_dict(old)
        kept, new = zip(*zip(resumed, fresh, strict=False), strict=True)
        assert resumed.state_dict()["pipeline"] == old["pipeline"]
    assert column(kept, "id") == column(batches(data, 500, state=old, shuffle=True), "id")
    assert column(new, "id") == dl.RandomSampler(ROWS, 0).indices(0)[:19_000].tolist()


@pytest.mark.slow
def test_every_file_of_the_corpus_has_the_same_rows_when_shuffled(corpus):
    def rows(data, shuffle):
        return sorted(contents(batch) for batch in batches(data, 1, shuffle=shuffle))

    compared = 0
    for path in sorted((corpus / "parquet").glob("*/*.*")):
        try:
            expected = rows(data, False) if (data := Hive(path)).size() <= 1000 else None
        except dl.Error:
            continue
        if expected:
            assert rows(data, True) == expected, path
            compared += 1
    assert compared > 20


def test_long_lists_are_shuffled_as_views(tmp_path):
    import pyarrow.parquet as pq

    ids = [None if n == 3 else [n] * (200 + n) for n in range(40)]
    pq.write_table(
        pa.table({"ids": ids, "n": range(40), "m": range(40)}), tmp_path / "a.parquet", 7
    )
    (batch,) = batches(Hive(tmp_path), 40, shuffle=True)
    assert list(batch) == ["ids", "n", "m"]
    assert [None if row is None else row.tolist() for row in batch["ids"]] == [
        ids[n] for n in batch["n"]
    ]


def test_a_shuffle_that_is_only_local_says_so(caplog):
    data = Shards([2000] * 10)
    batches(data, 256, 1, shuffle=True)
    assert "only local for Shards: a batch draws from 2 of its 10" in caplog.text
    caplog.clear()
    (batch,) = batches(data.interleave(lanes=1, memory="1GiB"), 256, 1, shuffle=True)
    assert len(set((batch["label"] // 1000).tolist())) >= 10
    assert not caplog.text
