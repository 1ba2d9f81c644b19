"""Columns travel as blocks, or as values and offsets. pyarrow says what they should hold."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataloader as dl
from dataloader.datasets import Hive

ROWS = 6000


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    rng = np.random.default_rng(0)
    lists = [rng.integers(0, 99, length).tolist() for length in rng.integers(0, 5, ROWS)]
    table = pa.table(
        {
            "a": rng.random(ROWS, np.float32),
            "row": np.arange(ROWS),
            "ids": lists,
            "b": rng.random(ROWS, np.float32),
            "holes": [None if row % 700 == 3 else each for row, each in enumerate(lists)],
            "words": [list(map(str, each)) for each in lists],
            "user": [{"age": row, "seen": each} for row, each in enumerate(lists)],
            "nested": [[each, []] for each in lists],
            "twice": np.arange(ROWS) * 2,
        }
    )
    pq.write_table(table, path := tmp_path_factory.mktemp("table") / "all.parquet", 1100)
    return path, table


def batches(data, workers, size=7):
    with dl.Loader(data.interleave(window=40), size, shuffle=True, workers=workers) as loader:
        kept = [loader.peek(), *loader]  # so some are copied out, and slabs are reused meanwhile
    assert sorted(np.concatenate([batch["row"] for batch in kept[1:]])) == list(range(ROWS))
    return kept


@pytest.mark.parametrize(("workers", "size"), [(0, 7), (2, 7), (2, 16)])
@pytest.mark.mostly_slow
def test_blocks_and_lists_arrive_as_the_columns_that_were_written(stored, workers, size):
    path, table = stored
    for batch in batches(Hive(path), workers, size):
        expected = table.take(batch["row"]).to_pydict()
        assert list(batch) == table.column_names
        for name in "a", "b", "twice":
            assert batch[name].tolist() == expected[name]
            assert batch[name].flags.c_contiguous
            assert batch[name].flags.writeable
            assert batch[name].ctypes.data % 64 == 0
        for name in "ids", "holes", "words":
            assert type(batch[name]) is list
            assert [None if row is None else list(row) for row in batch[name]] == expected[name]
        assert [row.tolist() for row in batch["user"]["seen"]] == expected["ids"]


@pytest.mark.parametrize("workers", [0, 2])
def test_offsets_are_arrows(stored, workers):
    path, table = stored
    for batch in batches(Hive(path, lists="offsets"), workers):
        rows = table.take(batch["row"])
        for name in "ids", "holes", "words":
            lengths = rows[name].combine_chunks().value_lengths().fill_null(0).to_pylist()
            assert batch[name].keys() == {"values", "offsets"}
            assert batch[name]["offsets"].tolist() == [0, *np.cumsum(lengths)]
            assert list(batch[name]["values"]) == rows[name].combine_chunks().flatten().to_pylist()
        assert batch["user"]["seen"]["values"].tolist() == batch["ids"]["values"].tolist()
        inner = [each.tolist() for each in batch["nested"]["values"]]
        assert inner == rows["nested"].combine_chunks().flatten().to_pylist()


def test_stages_see_offsets_by_batch_and_a_row_by_sample(stored):
    path, table = stored

    def total(fields):
        sums = np.append(0, fields["ids"]["values"].cumsum())[fields["ids"]["offsets"]]
        return {**fields, "total": np.diff(sums)}

    data = Hive(path, ["row", "ids"], lists="offsets")
    by_sample = data.map(lambda row: {"row": row["row"], "total": row["ids"].sum()})
    for pipeline in data.map_batches(total), by_sample:
        for batch in batches(pipeline, 0)[:50]:
            rows = table["ids"].take(batch["row"]).to_pylist()
            assert batch["total"].tolist() == list(map(sum, rows))


def test_a_stage_may_replace_the_values(stored):
    path, table = stored

    def hashed(fields):
        assert "offsets" in fields["ids"]
        fields["ids"]["values"] %= 10
        fields["ids"]["values"] = fields["ids"]["values"] + 1
        return fields

    for batch in batches(Hive(path, ["row", "ids"], lists="offsets").map_batches(hashed), 2):
        values = table["ids"].take(batch["row"]).combine_chunks().flatten().to_numpy()
        assert batch["ids"]["values"].tolist() == (values % 10 + 1).tolist()


def test_another_form_is_refused(stored):
    with pytest.raises(dl.ConfigError, match='"rows" or "offsets"'):
        Hive(stored[0], lists="flat")
