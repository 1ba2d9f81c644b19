"""CSV and JSONL, against the standard library's readers."""

import bz2
import csv
import gzip
import io
import json
import lzma

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dataloader as dl
from dataloader.datasets import CSV, JSONL
from dataloader.sources.tables import surveyed
from tests.sources.test_tables import python, read
from tests.support import digests


@pytest.fixture(scope="module", autouse=True)
def small_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(surveyed, "CHUNK", 128)
        patch.setattr(surveyed, "SHARD", 256)
        yield


@pytest.fixture
def file(tmp_path):
    def write(content, name="t.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@settings(max_examples=25)
@given(
    st.lists(st.text('x,;\t|"\n\r é', max_size=40).map("a{}".format), min_size=1, max_size=30),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(",;\t|"),
)
def test_any_text_survives_the_cuts(tmp_path_factory, texts, quoting, delimiter):
    path = tmp_path_factory.mktemp("csv") / "t.csv"
    with path.open("w", newline="", encoding="utf-8") as out:
        writer = csv.writer(out, quoting=quoting, delimiter=delimiter)
        writer.writerows([("n", "text"), *enumerate(texts)])
    assert python(read(CSV(path))) == {"n": list(range(len(texts))), "text": texts}


def test_types_hold_across_chunks_and_files(file):
    first = file("a,b,c,d,e\n" + "1,1,1,,1\n" * 60, "0.csv")
    got = read(CSV([first, file("b,a,c,d,e\nNA,1,1.5,x,007", "1.csv")]))
    assert [got[name].dtype for name in "abc"] == [np.int64, np.float64, np.float64]
    assert python([got[name][-2:] for name in "bcde"]) == [
        [1, None],
        [1, 1.5],
        [None, "x"],
        ["1", "007"],
    ]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("\ufeffa,b\r\n1,2.5\r\n\r\n3,4\r\n", {}),
        ("a,b\n1,2.5\n  \n3,4\n", {}),
        ("a,b\r1,2.5\r3,4", {}),
        ('\n"a", b\n"+1", 2.5\n3, 4 \n', {}),
        ("a,b,\n1,2.5,\n3,4,\n", {}),
        ("a;b\n1;2,5\n3;4\n", {"delimiter": ";", "decimal": ","}),
        ("Sales\n\na,b\n1,2.5\n3,4\n", {"skip_rows": 1}),
        ("1,2.5\n3,4\n", {"names": ["a", "b"]}),
        ('a,c,b\n1,5" disk,2.5\n3,x,4\n', {"columns": ["a", "b"]}),
        ("a,b\n1,2.5\n3,4\n".encode("utf-16"), {"encoding": "utf-16"}),
        ("a;b\n1;2,5\n3;4\n", {}),
        ("a;b\n1;2,5\n3;4\n", {"types": {"b": "float32"}}),
        ("a\tb\n1\t2.5\n3\t4\n", {}),
        ('"a"|"b"\n"1"|"2.5"\n3|4\n', {}),
        ("1;2,5\n3;4\n", {"names": ["a", "b"]}),
        ("\ufeffsep=:\r\na:b\r\n1:2.5\r\n3:4\r\n", {}),
        ("sep=;\na;b\n1;2.5\n3;4\n", {"skip_rows": 1, "delimiter": ";"}),
        (",\na,b\n,\n1,2.5\n,,,\n3,4\n" + ",\n" * 200, {}),
        ("a,,c,c,b\n1,x,?,1,2.5\n3,y,1,1,4\n", {"columns": ["a", "b"]}),
        ("a,b\n1,2.5\n?,4\n", {"nulls": ["?"], "fill": {"a": 3}}),
    ],
)
def test_spellings(file, content, options):
    assert python(read(CSV(file(content), **options))) == {"a": [1, 3], "b": [2.5, 4]}


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        (CSV, "", "empty"),
        (CSV, "a,b\n", "no rows"),
        (CSV, "a:b\n1,5:2\n", "line 2.*delimiter=','"),
        (CSV, "a,b\n1,2\n".encode("utf-16-le"), "encoding="),
        (CSV, "Sales\na,b\n1,2\n", "line 2.*skip_rows="),
        (CSV, "Sales,,\na,b,c\n1,2,3\n", "skip_rows="),
        (CSV, "1,2.5\n3,4\n", "names="),
        (CSV, "a,a\n1,2\n", "'a' twice"),
        (CSV, "a,b\n" + '1,"x\ny"\n' * 50 + "\n3", "line 103: expected 2 columns, got 1"),
        (CSV, 'a,b\n1,x\n2,"cut', "line 3: a quote is never closed"),
        (CSV, b"a,b\n1,caf\xe9\n", "line 2.*encoding="),
        (CSV, '{"a": 1}\n{"a": 2}\n', "not CSV"),
        (CSV, "a,b\n1,2\n  \n3\n", "line 4"),
        (JSONL, "", "empty"),
        (JSONL, '{"a": 1}\n' * 50 + '{"a": ', "line 51"),
        (JSONL, '{"a": 1}\n\n{"a": "x"}\n', "line 3.*one type"),
        (JSONL, '[{"a": 1}, 2]', "line 1.*not an object"),
        (JSONL, '[\n{"a": 1},\n{"a": 2}', "array.*line 3"),
        (JSONL, '[{"a": 1}, {"a": "x"}]', "element 2.*one type"),
        (JSONL, 'null\n{"a": 1}', "line 1.*not an object"),
        (JSONL, b'{"a": "caf\xe9"}', "line 1.*UTF-8"),
        (JSONL, "a,b\n1,2\n", "line 1"),
    ],
)
def test_a_bad_file_is_named_with_the_place(file, kind, content, message):
    with pytest.raises(dl.ConfigError, match=message) as caught:
        kind(file(content))
    assert "t.txt" in str(caught.value)


def test_numbers_that_stay_text_are_reported(file):
    path = file("a,b\n" + "1,2\n" * 50 + "?,2\n")
    with pytest.warns(UserWarning, match=r"column 'a'.*'\?'.*line 52.*nulls="):
        assert read(CSV(path))["a"][-2:] == ["1", "?"]
    with pytest.raises(dl.ConfigError, match=r"'\?' .*line 52\) in column 'a' is not int8"):
        CSV(path, types={"a": "int8"})
    with pytest.warns(UserWarning, match="decimal=','"):
        CSV(file("a;b\n1,500;2\n"), ";")


def test_long_integers_keep_their_digits(file):
    assert read(CSV(file(f"a\n1\n{2**64 - 1}\n")))["a"].tolist() == [1, 2**64 - 1]
    with pytest.warns(UserWarning, match="too long"):
        assert read(CSV(file(f"a\n{2**64 + 1}\n")))["a"] == [str(2**64 + 1)]
    path = file(f'{{"a": 1}}\n{{"a": {2**64 - 1}}}\n')
    assert read(JSONL(path))["a"] == [1, 2**64 - 1]
    assert read(JSONL(path, types={"a": "uint64"}))["a"].tolist() == [1, 2**64 - 1]


def test_ambiguous_dates_stay_text(file):
    with pytest.warns(UserWarning, match="'c'.*day or the month first.*date_format='%d/%m/%Y'"):
        got = read(CSV(file("a,b,c,d\n2024-01-02,2024-01-02T03:00:00+01:00,01/02/2024,true\n")))
    assert [str(each[0]) for each in got.values()] == [
        "2024-01-02",
        "2024-01-02T02:00:00.000000",
        "01/02/2024",
        "True",
    ]


def test_json_types_hold_across_chunks(file):
    rows = [{"n": n, "x": 1, "day": "2024-01-02", "ids": [], "p": {"a": 1}} for n in range(9)]
    rows += [{"n": 9, "x": 0.5, "day": "soon", "ids": [1], "p": {"a": 1, "b": 2}, "late": 7}] * 9
    dataset = JSONL(file("\r\n".join(map(json.dumps, rows))))
    got = read(dataset)
    assert dataset.shards > 2
    assert python(got) == {
        **{key: [row.get(key) for row in rows] for key in ("n", "x", "day", "ids", "late")},
        "p": {"a": [1] * 18, "b": [None] * 9 + [2] * 9},
    }
    assert {got["n"].dtype, got["ids"][0].dtype, got["p"]["a"].dtype} == {np.dtype(np.int64)}


def test_pythons_nan_is_null(file):
    path = file(json.dumps({"a": np.nan, "b": '"NaN'}) + '\n{"a": 1.5, "b": "NaN"}')
    assert python(JSONL(path).next(9)) == {"a": [None, 1.5], "b": ['"NaN', "NaN"]}


def test_a_mixed_json_column_can_be_left_out(file):
    path = file('{"a": 1, "b": 1}\n{"a": 2, "b": "x"}\n')
    assert python(read(JSONL(path, columns=["a"], types={"a": "int8"}))) == {"a": [1, 2]}


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", lambda data: pa.compress(data, "zstd", asbytes=True)),
    ],
)
@pytest.mark.parametrize(("kind", "top", "row"), [(CSV, "n\n", "%d\n"), (JSONL, "", '{"n": %d}\n')])
def test_compressed(file, suffix, compress, kind, top, row):
    data = compress((top + "".join(row % n for n in range(99))).encode())
    assert read(kind(file(data, f"t.{suffix}")), 50)["n"].tolist() == list(range(99))
    with pytest.raises(dl.ConfigError, match=f"cut.{suffix}, from line"):
        kind(file(data[:-9], f"cut.{suffix}"))


def test_a_file_that_shrinks_is_named(file):
    dataset = CSV(file("a\n1\n2\n"))
    file("a\n1\n")
    with pytest.raises(dl.DataError, match=r"t.txt, from line 1 changed"):
        read(dataset)


@pytest.mark.parametrize(
    ("kind", "top", "row"), [("csv", "n\n", "%d\n"), ("jsonl", "", '{"n":%d}\n')]
)
def test_workers_give_the_same_batches(file, kind, top, row):
    dataset = dl.create(kind, paths=file(top + "".join(row % n for n in range(300))))
    with dl.Loader(dataset, 32, shuffle=True, workers=0) as inline:
        expected = digests(inline)
    with dl.Loader(dataset, 32, shuffle=True, workers=2) as loader:
        assert digests(loader) == expected


@pytest.mark.parametrize("name", ["iris.csv", "penguins.csv"])
def test_corpus(corpus, file, name, monkeypatch):
    monkeypatch.setattr(surveyed, "CHUNK", 4096)

    def value(cell):
        return float(cell) if cell[:1].isdigit() else cell or None

    path = corpus / "csv" / name
    lines = csv.DictReader(io.StringIO(path.read_text()))
    rows = [{key: value(cell) for key, cell in row.items()} for row in lines]
    expected = {key: [row[key] for row in rows] for key in rows[0]}
    assert python(read(CSV(path), 64)) == expected
    assert python(read(JSONL(file("\n".join(map(json.dumps, rows)))), 64)) == expected


def test_a_partition_key_of_the_type_json_is_its_folders_text(tmp_path):
    for value in "007", "x":
        (tmp_path / f"k={value}").mkdir()
        (tmp_path / f"k={value}/0.jsonl").write_text('{"n": 1}\n')
    assert read(JSONL(tmp_path, types={"k": "json"}))["k"] == ["007", "x"]
