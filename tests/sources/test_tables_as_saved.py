"""CSV and JSONL as people and tools save them give what the clean file does."""

import csv
import json
from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pytest

import dataloader as dl
from dataloader.datasets import CSV, JSONL, Text
from dataloader.sources.tables import surveyed
from tests.plan.stream.helpers import batches
from tests.sources.test_tables import python, read
from tests.sources.test_tables_text import file, small_chunks  # noqa: F401

# ruff: noqa: F811
FILLER = [f"Plain {n}." for n in range(30)]  # so that the quotes are in a later chunk


def columns(dataset):
    return python(read(dataset, 50))


def test_each_file_has_its_own_delimiter(file):
    paths = [file("a,b\n1,x;y\n", "0.csv"), file('b;a\n"x,\n;y";2\n', "1.csv")]
    assert columns(CSV(paths)) == {"a": [1, 2], "b": ["x;y", "x,\n;y"]}
    assert columns(CSV(file("a;b,c\nx;y,z\n"))) == {"a;b": ["x;y"], "c": ["z"]}
    assert columns(CSV(file("a;b, net\nx;y\n"))) == {"a": ["x"], "b, net": ["y"]}


def test_a_space_after_each_delimiter_is_no_text(file):
    assert columns(CSV(file("a, b\n1, x y\n"))) == {"a": [1], "b": ["x y"]}
    assert columns(CSV(file("a,b\n1, x y\n"))) == {"a": [1], "b": [" x y"]}


def test_decimal_commas_need_proof(file):
    assert columns(CSV(file("a;b\n1,234;0,125\n"))) == {"a": [1.234], "b": [0.125]}
    as_text = CSV(file("a;b\n1,5;x, y.\n"), decimal=",", types={"b": "large_string"})
    assert columns(as_text)["b"] == ["x, y."]
    path = file("a;b\n1,234;1\n")
    with pytest.warns(UserWarning, match="thousands.*decimal=','"):
        assert columns(CSV(path))["a"] == ["1,234"]
    with pytest.raises(dl.ConfigError, match=r"'a'.*thousands"):
        CSV(path, types={"a": "float32"})
    assert columns(CSV(path, types={"a": "string"}))["a"] == ["1,234"]
    assert columns(CSV(path, columns=["b"])) == {"b": [1]}


@pytest.mark.parametrize("delimiter", "\t|,")
@pytest.mark.parametrize(
    "texts",
    [
        ['"Wait here.', "Two.", 'He said "no" twice.', '"Fine" he said.'],
        ['"Never closed.', "Two."],
        ['"Closed by', "Two.", 'a later line."'],
        ['"Whole."', *FILLER, '"Fine" he said.'],
    ],
)
def test_stray_quotes_are_text(file, delimiter, texts, caplog):
    rows = list(enumerate([*FILLER, *texts]))
    path = file("".join(f"{n}{delimiter}{text}{delimiter}{n}\n" for n, text in rows))
    expected = {"n": [n for n, _ in rows], "text": [text for _, text in rows]}
    expected["m"] = expected["n"]
    assert columns(CSV(path, names=list(expected))) == expected
    assert "quoting=False" in caplog.text
    caplog.clear()
    assert columns(CSV(path, names=list(expected), quoting=False)) == expected
    assert not caplog.text


def test_a_cell_whose_lines_look_like_rows_stays_a_cell(file):
    assert columns(CSV(file('n,text\n1,"Dear\nAda, hello"\n'))) == {
        "n": [1],
        "text": ["Dear\nAda, hello"],
    }
    assert columns(CSV(file('text\n"a\nb"\n'))) == {"text": ["a\nb"]}
    path = file('a,b\nx,"Dear\nAda, hello"\n')
    assert columns(CSV(path, quoting=True)) == {"a": ["x"], "b": ["Dear\nAda, hello"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a,b\n1,"x,y"\n2,"Fine" he said\n', "line 3: a quote ends inside a cell"),
        ('"a","b"\n"1","x"\n"2","say "no" twice"\n', "line 3: a quote ends inside a cell"),
        ('a,b\n1,x\n2,"cut\n', "line 3: a quote is never closed"),
        ('a,b,c\n1,x,y\n2,"cut, here', "line 3: a quote is never closed"),
        ('a,b\n1,x\n2,"cut\nafter a line\n', "line 3: a quote is never closed"),
    ],
)
def test_quotes_that_fit_no_reading_are_named(file, content, message):
    with pytest.raises(dl.ConfigError, match=f"{message}.*quoting="):
        CSV(file(content))


def test_quoting_on_request_is_pythons(file):
    path = file(content := 'a,b\nx,"x,y"\ny,"Fine" he said\n')
    expected = [row[1] for row in csv.reader(content.splitlines()[1:])]
    assert columns(CSV(path, quoting=True))["b"] == expected


@pytest.mark.parametrize(
    "form",
    ["%Y/%m/%d", "%d.%m.%Y", "%-m/%-d/%Y", "%d-%b-%Y", "%d/%m/%Y %H:%M", "%m/%d/%Y %-I:%M:%S %p"],
)
def test_dates_with_one_reading(file, form):
    times = [datetime(2024, 1, 2, 0, 5)] * 30 + [datetime(2024, 3, 25, 14, 30)]
    path = file("n,at\n0,\n" + "".join(f"1,{time.strftime(form)}\n" for time in times))
    expected = [None] + [time if ":" in form else time.date() for time in times]
    assert columns(CSV(path))["at"] == expected
    typed = columns(CSV(path, types={"at": "timestamp[s]"}))["at"]
    assert typed[-1].date() == date(2024, 3, 25)


def test_date_format_decides(file):
    path = file("at,n\n01/02/2024,20240102\n")
    assert columns(CSV(path, date_format="%d/%m/%Y")) == {"at": [date(2024, 2, 1)], "n": [20240102]}
    assert columns(CSV(path, date_format="%Y%m%d", columns=["n"])) == {"n": [date(2024, 1, 2)]}
    with pytest.raises(dl.ConfigError, match=r"'at'.*date_format="):
        CSV(path, types={"at": "date32"})
    path = file("at\n1/2/24 10:00:00.25\n")
    assert columns(CSV(path, date_format="%m/%d/%y %H:%M:%S.%f")) == {
        "at": [datetime(2024, 1, 2, 10, 0, 0, 250_000)]
    }


@pytest.mark.parametrize("odd", ["31.02.2024", "15.03.24", "soon"])
def test_what_is_no_date_keeps_its_column_text(file, odd):
    with pytest.warns(UserWarning, match=f"'{odd}'.*line 4.*date_format="):
        assert columns(CSV(file(f"at\n15.03.2024\n16.03.2024\n{odd}\n")))["at"][-1] == odd


ROWS = [
    {"text": "a", "n": 1, "x": 1.5, "by": {"name": "b", "age": 1}, "tags": ["a"]},
] * 9 + [
    {
        "text": "half \ud83d an emoji" + "x" * 1_500_000,
        "n": 10**30,
        "x": -np.inf,
        "by": {"name": "\udc00", "age": 2},
        "tags": ["\ud83d"],
    }
]


@pytest.mark.parametrize("options", [{}, {"types": {"text": "string", "x": "float32"}}])
@pytest.mark.parametrize(
    "dump",
    [
        lambda rows: "\n".join(map(json.dumps, rows)),
        json.dumps,
        lambda rows: "\ufeff" + json.dumps(rows, indent=2),
    ],
)
def test_json_is_pythons(file, dump, options):
    data = JSONL(file(dump(ROWS)), **options)
    expected = {key: [row[key] for row in ROWS] for key in ROWS[0]}
    expected["by"] = {key: [row["by"][key] for row in ROWS] for key in ("name", "age")}
    assert columns(data) == expected
    (shuffled,) = batches(data.map(dict), 10, shuffle=True)
    assert sorted(shuffled["n"]) == expected["n"]


def test_fill_and_types_reach_every_column(file):
    path = file('{"a": "\\ud83d", "b": 1.5, "c": "2024-01-02"}\n{"c": null}\n')
    assert columns(JSONL(path, types={"c": "date32"}, fill={"a": "", "b": 0})) == {
        "c": [date(2024, 1, 2), None],
        "a": ["\ud83d", ""],
        "b": [1.5, 0],
    }
    with pytest.raises(dl.ConfigError, match="line 1, key 'b'"):
        JSONL(path, types={"b": "int64"})


def test_the_advice_for_a_mixed_key_works(file):
    path = file('{"a": 1, "k": 1}\n' * 20 + '{"a": 2, "k": "x"}\n')
    with pytest.raises(dl.ConfigError, match=r"line 21.*types=\{'k': 'json'\}.*columns="):
        JSONL(path)
    assert columns(JSONL(path, types={"k": "json"}))["k"] == [1] * 20 + ["x"]
    assert columns(JSONL(path, types={"k": "string"}))["k"] == ["1"] * 20 + ["x"]
    assert columns(JSONL(path, columns=["a"])) == {"a": [1] * 20 + [2]}


def test_the_limit_names_the_line(file, monkeypatch):
    monkeypatch.setattr(surveyed, "LONGEST", 1000)
    with pytest.raises(dl.ConfigError, match="line 3: a record is over"):
        JSONL(file('{"a": ""}\n' * 2 + json.dumps({"a": "x" * 5000}) + "\n"))


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_needs_a_scan(file, indent):
    with pytest.raises(dl.DataError, match="one JSON array needs scan=True"):
        batches(JSONL(file(json.dumps([{"a": 1}], indent=indent)), scan=False))


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_misspelt_column_is_told_without_a_scan(file, shuffle):
    path = file('{"text": "a"}\n' * 50 + '{"text": "b", "rare": 1}\n')
    assert batches(JSONL(path, columns=["text", "rare"], scan=False), 9, shuffle=shuffle)
    with pytest.warns(UserWarning, match="'txet'.*did you mean 'text'"):
        batches(JSONL(path, columns=["txet"], scan=False), 9, shuffle=shuffle)


@pytest.mark.parametrize(("kind", "content"), [(CSV, "n\n1\n"), (JSONL, '{"n": 1}\n')])
def test_sparks_folder(file, tmp_path, kind, content):
    suffix = "csv" if kind is CSV else "json"
    for name, text in {"part-0": "", "part-1": content, "part-2": "", "_SUCCESS": ""}.items():
        file(text, f"{name}.{suffix}")
    assert columns(kind(tmp_path)) == {"n": [1]}


@pytest.mark.parametrize(
    ("kind", "content"), [(CSV, "n,day\n1,7\n"), (JSONL, '{"n": 1, "day": 7}')]
)
def test_a_partitioned_folder(tmp_path, kind, content, caplog):
    for folder in "zip=007/day=1/run=a", "zip=__HIVE_DEFAULT_PARTITION__/day=2":
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "part-0.txt").write_text(content)
    assert columns(kind(tmp_path)) == {"n": [1, 1], "day": [7, 7]}
    assert "'zip=' give a column only if" in caplog.text
    resume_as_version_1(kind(tmp_path))
    expected = {"day": [7, 7], "zip": [7, None], "run": ["a", None]}
    assert columns(kind(tmp_path, columns=list(expected), types={"day": "int8"})) == expected
    assert columns(kind(tmp_path, columns=["zip"], types={"zip": str})) == {"zip": ["007", None]}
    data = kind(tmp_path, types={"zip": "int8"}, fill={"zip": -1})
    assert sorted(batches(data, 2, shuffle=True)[0]["zip"]) == [-1, 7]


def test_a_pattern_leaves_out_what_spark_had_not_finished(tmp_path):
    for folder in "k=1", "_temporary/0/k=1":
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "part-0.json").write_text('{"n": 1}')
    assert columns(JSONL(f"{tmp_path}/**/*.json")) == {"n": [1]}
    (tmp_path / "_temporary/README.md").write_text("Asked for by name, it is like any folder.")
    assert columns(JSONL(tmp_path / "_temporary")) == {"n": [1]}


def test_sparks_quotes_on_request(file, caplog):
    paths = [file('"a \\"b\\""\n"x\\"y"\n', "0.csv"), file('"a \\"b\\""\n"C:\\\\x, y"\n', "1.csv")]
    assert columns(CSV(paths, quoting="spark")) == {'a "b"': ['x"y', "C:\\x, y"]}
    assert not caplog.text
    assert columns(CSV(paths[0])) == {'a "b"': ['x"y']}
    assert "quoting='spark'" in caplog.text


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("text", ['He said "hi" to me', 'He said "hi",\tok', '5"', 'C:\\"\n\\'])
def test_quotes_that_spark_has_escaped(file, delimiter, text):
    texts = [*FILLER, "C:\\plain", text, *FILLER, text]
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    cells = [f'"{escaped}"' if each == text else each for each in texts]
    data = CSV(file("".join(f"1{delimiter}{cell}\n" for cell in cells)), names=["n", "text"])
    assert columns(data)["text"] == texts
    with pytest.raises(dl.Error, match="backslash"):
        resume_as_version_1(data)


def resume_as_version_1(data):
    with dl.Loader(data, 1, workers=0) as loader:
        loader.load_state_dict(loader.state_dict() | {"version": 1})


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("a,b\n1,2\n,\n", "nothing but delimiters"),
        ("a, b\n1, x\n", "space after each delimiter"),
        ('a,b\n1,"x" y\n', "stray quotes"),
        ("a,b\n1,2024/03/15\n", "'b' is no longer read as text"),
        ("a;b\n1;2,5\n", "'b' is no longer read as text"),
    ],
)
def test_an_old_state_is_refused_where_the_rows_changed(file, content, reason):
    resume_as_version_1(CSV(file('a,b\n1,"x,\ny"\n')))
    with pytest.raises(dl.Error, match=reason):
        resume_as_version_1(CSV(file(content)))


def test_statistics_beside_the_data_are_no_rows(file, tmp_path):
    file('{"text": "a"}\n', "0.jsonl")
    resume_as_version_1(JSONL(tmp_path))
    file('{"rows": 1}\n', "stats.json")
    for data in JSONL(tmp_path), Text(tmp_path), JSONL(tmp_path, scan=False):
        assert [list(batch) for batch in batches(data, 1)] == [["text"]]
    with pytest.raises(dl.Error, match=r"stats\.json"):
        resume_as_version_1(JSONL(tmp_path))


def test_an_address_in_two_lines_is_one_cell(file):
    data = CSV(file('name,address\nAda,"12 Main St\nSpringfield, IL"\n'))
    assert columns(data) == {"name": ["Ada"], "address": ["12 Main St\nSpringfield, IL"]}


@pytest.mark.parametrize("empty", [", , ", '"","",""'])
def test_a_row_of_blank_cells_is_no_row(file, empty):
    assert columns(CSV(file(f"a,b,c\n1,2,x\n{empty}\n"))) == {"a": [1], "b": [2], "c": ["x"]}


@pytest.mark.parametrize(
    ("content", "mark", "expected"),
    [
        ("n;area\n12.500;1,5\n999;2\n", ".", {"n": [12500, 999], "area": [1.5, 2]}),
        ('n,area\n"12,500",1.5\n999,"1,000.5"\n', ",", {"n": [12500, 999], "area": [1.5, 1000.5]}),
    ],
)
def test_what_may_be_thousands_is_never_taken_for_decimals(file, content, mark, expected):
    with pytest.warns(UserWarning, match="thousands="):
        assert all(isinstance(cell, str) for cell in columns(CSV(file(content)))["n"])
    assert columns(CSV(file(content), thousands=mark)) == expected


def test_a_list_of_labels_is_no_decimal(file):
    with pytest.warns(UserWarning, match="decimal=','"):
        assert columns(CSV(file('n,labels\n0,"1,10"\n1,"1,1"\n')))["labels"] == ["1,10", "1,1"]


def test_given_types_take_what_arrows_json_reader_takes(file):
    path = file('{"t": "2024-01-02T03:04:05Z", "x": [20000001]}\n{"t": "2024-01-02"}\n', "a.jsonl")
    (batch,) = batches(JSONL(path, types={"t": "timestamp[s]", "x": pa.list_(pa.float32())}), 2)
    assert batch["t"].astype(str).tolist() == ["2024-01-02T03:04:05", "2024-01-02T00:00:00"]
    assert batch["x"][0].tolist() == [20000000]


def test_long_ids_beside_nulls_keep_their_digits(file):
    path = file(f'{{"reply": {2**62 + 1}}}\n{{"reply": null}}\n', "a.jsonl")
    assert batches(JSONL(path), 2)[0]["reply"] == [2**62 + 1, None]
