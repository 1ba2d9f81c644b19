"""Hive, and the rule for columns that CSV and JSONL share with it."""

import datetime
import math
import pickle
import subprocess
import sys
from decimal import Decimal

import fastparquet
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

import dataloader as dl
from dataloader.data import fields, joining
from dataloader.datasets import Hive
from dataloader.sources.tables import formats
from tests.support import digests

FORMATS = ["parquet", "orc", "arrow", "stream"]


def write(path, columns, group=4):
    table = columns if isinstance(columns, pa.Table) else pa.table(columns)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(table, path, group)
    elif path.suffix == ".orc":
        pa.orc.write_table(table, path, batch_size=group, stripe_size=1)
    else:
        new = pa.ipc.new_file if path.suffix == ".arrow" else pa.ipc.new_stream
        with new(str(path), table.schema) as writer:
            writer.write_table(table, group)
    return path


def read(dataset, batch_size=3):
    """The whole dataset as fields, having checked that every batch has the same types."""
    with dl.Loader(dataset.interleave(lanes=1), batch_size, workers=0) as loader:
        batches = [dict(batch) for batch in loader]
        assert len(batches) == len(loader)
    kinds = {
        tuple((name, getattr(leaf, "dtype", list)) for name, leaf in fields.leaves(batch))
        for batch in batches
    }
    assert len(kinds) == 1
    return joining.join(batches)


def python(value):
    """Plain values, with None for NaN."""
    if isinstance(value, np.ndarray):
        return python(value.tolist())
    if isinstance(value, dict):
        return {name: python(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [python(inner) for inner in value]
    return None if isinstance(value, float) and math.isnan(value) else value


@pytest.fixture
def sales(tmp_path):
    for n, folder in enumerate(["2023/shop=a%2Fb", "2024/shop=c", "2024/shop=" + "NULL"]):
        folder = folder.replace("NULL", "__HIVE_DEFAULT_PARTITION__")
        write(tmp_path / f"year={folder}/0.parquet", {"id": np.arange(10) + 10 * n})
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "year=2023/.0.crc").touch()
    return tmp_path


@pytest.mark.parametrize("form", FORMATS)
def test_a_null_in_the_last_group_sets_the_type_of_every_batch(tmp_path, form):
    columns = {
        "map": pa.array([[("k", 1)]] * 9, pa.map_(pa.string(), pa.int8())),
        "whole": [2**62 + 1] * 9,
        "gappy": [*range(8), None],
        "flag": [True] * 8 + [None],
        "text": ["é"] * 8 + [None],
        "ids": [[1, 2]] * 7 + [[], None],
        "holes": [[1]] * 8 + [[None]],
        "point": [{"x": 1, "y": 2}] * 8 + [{"x": 1, "y": None}],
    }
    dataset = Hive(write(tmp_path / f"t.{form}", columns))
    got = read(dataset)
    assert dataset.shards == (1 if form == "stream" else 3)
    assert python(got) == columns | {
        "map": [{"key": ["k"], "value": [1]}] * 9,
        "point": {"x": [1] * 9, "y": [2] * 8 + [None]},
    }
    whole = [got["whole"], got["ids"][0], got["point"]["x"]]
    wide = [got["gappy"], got["flag"], got["holes"][0], got["point"]["y"]]
    assert [each.dtype.name for each in whole + wide] == ["int64"] * 3 + ["float64"] * 4


def test_other_types(tmp_path):
    noon = datetime.datetime(2024, 1, 2, 12)
    columns = {
        "price": [Decimal("1.10"), None],
        "key": pa.array([Decimal(2**62 + 1)] * 2, pa.decimal128(38, 0)),
        "at": pa.array([noon, None], pa.timestamp("ms", "Asia/Tokyo")),
        "day": [noon.date(), None],
        "time": [noon.time(), None],
        "kind": pa.array(["a", "b"]).dictionary_encode(),
        "vector": pa.array([[1, 2], None], pa.list_(pa.float32(), 2)),
        "nothing": [None, None],
    }
    path = write(tmp_path / "t.arrow", columns)
    got = read(Hive(path))
    assert python(got) == {
        "price": [1.1, None],
        "key": [2**62 + 1] * 2,
        "at": [noon, None],
        "day": [noon.date(), None],
        "time": [datetime.timedelta(hours=12), None],
        "kind": ["a", "b"],
        "vector": [[1, 2], [None, None]],
        "nothing": [None, None],
    }
    assert (got["vector"].shape, got["vector"].dtype) == ((2, 2), np.float32)
    assert read(Hive(path, "price", types={"price": str})) == {"price": ["1.10", None]}


def test_an_integer_never_loses_digits(tmp_path):
    path = write(tmp_path / "t.parquet", {"id": [2**53 + 1, None]})
    with pytest.raises(dl.DataError, match=r"t.parquet, row group 0, column 'id'.*fill="):
        read(Hive(path))
    assert read(Hive(path, fill={"id": -1}))["id"].tolist() == [2**53 + 1, -1]


def test_nulls_are_found_without_statistics(tmp_path):
    table = pa.table({"a": [1, 2, None], "b.c": [1, 2, 3]})
    pq.write_table(table, tmp_path / "t", 1, write_statistics=False)
    got = read(Hive(tmp_path), 1)
    assert (got["a"].dtype, got["b.c"].dtype) == (np.float64, np.int64)


def test_files_with_different_columns(tmp_path):
    write(tmp_path / "0.parquet", {"a": np.int32([1])})
    write(tmp_path / "1.parquet", {"b": [5], "a": [2**40]})
    assert python(read(Hive(tmp_path), 1)) == {"a": [1, 2**40], "b": [None, 5]}
    assert python(read(Hive(tmp_path, ["b"]))) == {"b": [None, 5]}
    write(tmp_path / "2.parquet", {"a": ["x"]})
    with pytest.raises(dl.ConfigError, match=r"2.parquet does not fit.*types="):
        Hive(tmp_path)
    assert read(Hive(tmp_path, types={"a": "string"}))["a"] == ["1", str(2**40), "x"]


def test_partitions(sales):
    got = read(Hive(sales))
    rows = set(zip(got["id"] // 10, got["year"], got["shop"], strict=True))
    assert rows == {(0, 2023, "a/b"), (1, 2024, "c"), (2, 2024, None)}
    assert list(read(Hive(sales / "year=2023"))) == ["id", "shop"]
    assert list(read(Hive(f"{sales}/year=*/*/*.parquet"))) == ["id", "year", "shop"]
    assert read(Hive(sales, ["year"]))["year"].tolist() == [2023] * 10 + [2024] * 20


@pytest.mark.parametrize(
    ("filters", "ids"),
    [
        ({"year": "2023"}, range(10)),
        ({"shop": None}, range(20, 30)),
        ([("shop", "not in", ["c"])], range(10)),
        ([["year", ">", 2023], ["id", "<", 12.5]], [10, 11, 12]),
        ([[("year", "=", 2023), ("id", ">", 8)], [("id", "in", [3, 29])]], [3, 9, 29]),
    ],
)
def test_filters(sales, filters, ids):
    assert sorted(read(Hive(sales, ["id"], filters))["id"]) == list(ids)
    assert len(read(Hive(sales, ["shop"], filters))["shop"]) == len(ids)


def test_pruned_files_are_not_opened_and_sizes_decode_nothing(sales, monkeypatch):
    (sales / "year=2024/shop=c/0.parquet").write_text("broken")
    monkeypatch.delattr(formats.Parquet, "read")
    assert Hive(sales, filters={"year": 2023}).size() == 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["yaer"]}, "did you mean 'year'"),
        ({"filters": {"di": 1}}, "filters names 'di'"),
        ({"filters": "year > 1"}, "filters must look like"),
        ({"filters": {"year": 1999}}, "no row"),
        ({"filters": {"year": "last"}}, "cannot apply the filter"),
        ({"fill": {"id": 0.5}}, "type int64"),
        ({"types": {"id": "number"}}, "such as 'int64'"),
    ],
)
def test_bad_options(sales, options, message):
    with pytest.raises(dl.ConfigError, match=message):
        Hive(sales, **options)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-30], lambda b: b"<html>" + b])
def test_a_bad_file_is_named(tmp_path, form, damage):
    write(tmp_path / f"good.{form}", {"id": range(20)})
    path = write(tmp_path / f"bad.{form}", {"id": range(20)})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(dl.ConfigError, match=f"bad.{form}"):
        Hive(tmp_path)


def test_a_bad_page_is_placed(tmp_path):
    path = write(tmp_path / "t.parquet", {"id": range(8)})
    with path.open("r+b") as file:
        file.seek(pq.read_metadata(path).row_group(1).column(0).data_page_offset)
        file.write(b"\xff" * 16)
    with pytest.raises(dl.DataError, match=r"t.parquet, row group 1"):
        read(Hive(path))


def test_skip_crosses_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "BLOCK_ROWS", 8)
    dataset = Hive(write(tmp_path / "t.parquet", {"id": range(30)}, group=30))
    dataset.skip(19)
    assert dataset.next(2)["id"].tolist() == [19, 20]
    assert pickle.loads(pickle.dumps(dataset)).next(1)["id"].tolist() == [0]
    dataset.skip(99)
    assert dataset.next(1) is None


def test_workers_and_a_resume_give_the_same_batches(sales):
    dataset = dl.create("hive", root=str(sales))
    with dl.Loader(dataset, 4, shuffle=True, workers=0) as loader:
        expected = digests(loader)
        loader.set_epoch(0)
        next(iter(loader))
        state = loader.state_dict()
    with dl.Loader(dataset, 4, shuffle=True, workers=2) as loader:
        loader.load_state_dict(state)
        assert digests(loader) == expected[1:]


def test_lists_can_be_padded(tmp_path):
    dataset = Hive(write(tmp_path / "t.parquet", {"ids": [[1], [], [2, 3]]}))
    padded = read(dataset.map(dl.transforms.Pad("ids")))["ids"]
    assert padded.tolist() == [[1, 0], [0, 0], [2, 3]]


def test_a_folder_from_another_writer(tmp_path):
    frame = pd.DataFrame({"id": range(50), "x": np.arange(50) / 7, "part": np.arange(50) // 20})
    fastparquet.write(str(tmp_path), frame, file_scheme="hive", partition_on=["part"])
    assert python(read(Hive(tmp_path))) == frame.to_dict("list")


def test_the_libraries_are_optional():
    source = """if True:
        import sys, dataloader as dl
        assert not {"pyarrow", "fsspec"} & set(sys.modules)
        sys.modules["pyarrow"] = None
        dl.datasets.Hive(dl.__file__)"""
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert "[tables]" in result.stderr


@pytest.mark.parametrize(
    "name",
    [
        "hive-split",
        "parquet-testing/alltypes_plain.snappy.parquet",
        "parquet-testing/int32_decimal.parquet",
        "parquet-testing/int32_with_null_pages.parquet",
        "parquet-testing/lz4_raw_compressed.parquet",
    ],
)
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:.*ResourceWarning")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.filterwarnings("ignore::DeprecationWarning:fastparquet")
def test_corpus_against_fastparquet(corpus, name):
    path = corpus / "parquet" / name
    got = pd.DataFrame(read(Hive(path), 100))
    expected = fastparquet.ParquetFile(str(path)).to_pandas().astype(got.dtypes.to_dict())
    ordered = [frame.sort_values(list(got), ignore_index=True) for frame in (got, expected)]
    pd.testing.assert_frame_equal(*ordered)


def test_every_corpus_file_against_pyarrows_python_values(corpus):
    readers = {
        ".parquet": lambda path: pq.read_table(path, coerce_int96_timestamp_unit="us"),
        ".orc": pa.orc.read_table,
        ".arrow_file": lambda path: pa.ipc.open_file(path).read_all(),
        ".stream": lambda path: pa.ipc.open_stream(path).read_all(),
    }
    paths = [path for path in corpus.glob("parquet/*/*") if path.suffix in readers]
    assert len(paths) > 20
    for path in paths:
        got, expected = read(Hive(path), 4096), readers[path.suffix](str(path))
        assert (list(got), fields.count(got)) == (expected.column_names, len(expected))
        for name in expected.column_names[:70]:
            kind = expected[name].type
            if pa.types.is_temporal(kind):
                np.testing.assert_array_equal(got[name], expected[name].to_numpy())
            elif not pa.types.is_nested(kind):
                values = [float(v) if type(v) is Decimal else v for v in expected[name].to_pylist()]
                assert python(got[name]) == values, (path, name)
