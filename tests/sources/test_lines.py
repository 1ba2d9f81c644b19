"""Text and unscanned JSONL, against Python's own readers."""

import bz2
import gzip
import json
import lzma
import tempfile
from itertools import islice
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dataloader as dl
from dataloader.datasets import JSONL, Text
from dataloader.sources.files import ranged
from dataloader.sources.tables import surveyed
from dataloader.sources.text import lines
from tests.plan.stream.helpers import batches, loading


def values(found, name="text"):
    return [value for batch in found for value in list(batch[name])[: batch.size - batch.pad]]


def zstd(data):
    return pytest.importorskip("pyarrow").compress(data, "zstd", asbytes=True)


CODECS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstd}


@settings(max_examples=50)
@given(
    st.lists(st.text("ab é\n\r\x0b\u2028", max_size=90), min_size=1, max_size=3),
    st.booleans(),
    st.integers(2, 9),
)
def test_lines_are_pythons_however_the_files_are_cut(texts, marked, chunk):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "CHUNK", 8 * chunk // 4)
        patch.setattr(lines, "BLOCK", chunk)
        expected = []
        for number, text in enumerate(texts):
            (path := Path(folder, f"{number}.txt")).write_bytes(
                f"{text}x".encode("utf-8-sig" if marked else "utf-8")
            )
            with path.open(encoding="utf-8-sig") as file:
                expected += [line.removesuffix("\n") for line in file]
        data = Text(folder)
        assert values(batches(data.interleave(lanes=1), 7)) == expected
        shared = data.filter(lambda _: True).interleave(lanes=2)
        assert sorted(values(batches(shared, 7, shuffle=True))) == sorted(expected)
        whole = [path.read_text("utf-8-sig") for path in sorted(Path(folder).iterdir())]
        assert values(batches(Text(folder, by="file"))) == whole


ODD = [
    '{"text": "half \\ud83d an emoji", "n": NaN}',
    '{"n": 123456789012345678901234567890, "text": "large", "more": [1, {"a": -Infinity}, 1e999]}',
    json.dumps({"text": "x" * 3_000_000, "n": 1.0}),
]


@pytest.mark.parametrize("suffix", CODECS)
def test_rows_are_as_json_gives_them(tmp_path, suffix):
    content = "\ufeff" + "\r\n\r\n".join(ODD)
    (path := tmp_path / f"a.jsonl{suffix}").write_bytes(CODECS[suffix](content.encode()))
    rows = batches(JSONL(path, scan=False).map(lambda row: {"text": repr(row)}))
    assert values(rows) == [repr(json.loads(line)) for line in ODD]


def test_missing_keys_are_null_at_every_depth(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"a": 1, "b": {"c": "x"}}\n{"a": 2, "d": "y"}\n')
    (batch,) = batches(JSONL(path, scan=False).map_batches(dict), 2)
    assert (batch["a"].tolist(), batch["b"], batch["d"]) == (
        [1, 2],
        {"c": ["x", None]},
        [None, "y"],
    )
    assert batches(JSONL(path, columns=["d"], scan=False), 2) == [{"d": [None, "y"]}]


def test_no_file_is_opened_in_advance(tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_text("{}\n")
    monkeypatch.setattr(ranged.Local, "_range", None)
    for data in JSONL(tmp_path, scan=False), Text(tmp_path):
        assert dl.Loader(data.filter(bool), shuffle=True).state_dict()["samples"] == 0


@pytest.mark.parametrize("bad", [b'{"n": 1', b"[1]", b'{"n": "\xff"}'])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_bad_line_is_a_bad_sample(tmp_path, bad, shuffle, caplog):
    rows = [b'{"n": %d}' % n for n in range(300)]
    (tmp_path / "a.jsonl").write_bytes(b"\n".join([*rows[:200], bad, *rows[200:]]))
    plain = JSONL(tmp_path, scan=False)
    for data, repeats in (plain, 1), (plain.filter(bool), 0):
        with pytest.raises(dl.DataError, match=r"a\.jsonl, line 201.*JSON object"):
            batches(data, 10, shuffle=shuffle)
        caplog.clear()
        found = batches(data.skip_errors(), 10, shuffle=shuffle)
        assert sorted(values(found, "n")) == list(range(300))
        assert sum(batch.pad for batch in found) == repeats
        assert caplog.text.count("skipped: ") == 1


@pytest.mark.parametrize(
    ("encoding", "message"), [("utf-16", "UTF-16.*save it"), ("cp1252", "line 2 is not UTF-8")]
)
def test_other_encodings_are_named(tmp_path, encoding, message):
    (tmp_path / "a.txt").write_text("one\ncafé\n", encoding)
    with pytest.raises(dl.DataError, match=message):
        batches(Text(tmp_path))


@pytest.mark.parametrize("suffix", [".gz", ".zst"])
@pytest.mark.mostly_slow
def test_a_cut_off_file_ends_at_the_damage(tmp_path, suffix, caplog):
    whole = CODECS[suffix]("".join(f"line {n * n}\n" for n in range(90_000)).encode())
    (tmp_path / f"a.txt{suffix}").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(dl.DataError, match=r"a\.txt.* at line \d+"):
        batches(Text(tmp_path), 1000)
    found = values(batches(Text(tmp_path).skip_errors(max_shards=1), 1000))
    assert len(found) > 20_000
    assert found == [f"line {n * n}" for n in range(len(found))]
    assert caplog.text.count("skipped the rest of a shard") == 1
    with loading(data := Text(tmp_path).skip_errors(max_shards=1), 1000) as loader:
        states = [loader.state_dict() for _ in islice(loader, 9)]
    for step, state in enumerate(states, start=1):
        assert values(batches(data, 1000, state=state)) == found[1000 * step :]


def test_the_order_does_not_depend_on_where_the_files_are(tmp_path):
    orders = []
    for folder in tmp_path / "a", tmp_path / ("b" * 200):
        folder.mkdir()
        (folder / "a.txt.gz").write_bytes(gzip.compress(b"".join(b"%d\n" % n for n in range(3000))))
        orders.append(values(batches(Text(folder).interleave(memory="200kB"), 100, shuffle=True)))
    assert orders[0] == orders[1]


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.mostly_slow
def test_resuming_decodes_little_and_reads_little_where_it_can_seek(
    tmp_path, suffix, shuffle, monkeypatch
):
    content = "".join(f"{n:099}\n" for n in range(40_000)).encode()
    (tmp_path / f"a.txt{suffix}").write_bytes(CODECS[suffix](content))
    data = Text(tmp_path).filter(bool).interleave(lanes=1, window=256)
    with loading(data, 100, shuffle=shuffle) as loader:
        steps = iter(loader)
        assert len(list(islice(steps, 300))) == 300
        state, expected = loader.state_dict(), list(islice(steps, 2))
    read, original = [], ranged.Local._range
    monkeypatch.setattr(ranged.Local, "_range", lambda *a: read.append(a[2] - a[1]) or original(*a))
    assert batches(data, 100, 2, state=state, shuffle=shuffle) == expected
    assert suffix or sum(read) < len(content) / 3


def test_a_long_scan_names_the_way_out(tmp_path, monkeypatch, caplog):
    pytest.importorskip("pyarrow")
    (tmp_path / "a.jsonl").write_text('{"n": 1}\n')
    JSONL(tmp_path)
    assert not caplog.text
    monkeypatch.setattr(surveyed, "LONG_SURVEY", -1)
    JSONL(tmp_path)
    assert "reads every byte" in caplog.text
    assert "scan=False" in caplog.text


@pytest.mark.parametrize("lanes", [1, 64])
def test_a_row_keeps_its_own_keys_through_a_built_in_transform(tmp_path, lanes):
    rows = [
        {"text": "a" * (1 + n % 3), "n": n} | ({"spam": {"x": 1}} if n % 50 == 0 else {})
        for n in range(203)
    ]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = JSONL(tmp_path, scan=False).map(dl.transforms.Tokenize(lambda text: list(text.encode())))
    pad = dl.transforms.Pad("input_ids")
    for keep, count in (lambda row: "spam" not in row, 198), (bool, 203):
        assert (
            len(values(batches(data.filter(keep).map(pad).interleave(lanes=lanes), 8), "n"))
            == count
        )
    assert sum(values(batches(data.map(lambda row: {"n": "spam" in row}), 8), "n")) == 5
    assert len(values(batches(data.map_batches(dict).filter(bool).map(pad), 8), "n")) == 203


def test_what_was_skipped_is_told_when_nothing_is_left(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("never tokenized\n")
    data = Text(tmp_path).pack(8).skip_errors(1).interleave(lanes=1)
    with pytest.raises(dl.DataError, match="no sample"):
        batches(data)
    assert "no field 'input_ids'" in caplog.text
    with pytest.raises(dl.DataError, match=r"no sample.*no field 'input_ids'"):
        batches(data.cycle())


def test_fewer_books_than_lanes_are_warned_of(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("a book")
    dl.Loader(Text(tmp_path, by="file").pack(8).cycle()).state_dict()
    assert "1 documents for 64 parallel sequences" in caplog.text


class Double(dl.transforms.TensorTransform):
    def apply(self, value):
        value *= 2
        return value


@pytest.mark.parametrize("verb", ["filter", "map"])
def test_a_transform_that_edits_in_place_is_not_undone(tmp_path, verb):
    (tmp_path / "a.jsonl").write_text('{"data": 1}\n{"data": 2, "more": 0}\n')
    data = getattr(JSONL(tmp_path, scan=False).map(Double()), verb)(dict).interleave(lanes=1)
    assert values(batches(data, 2), "data") == [2, 4]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.jsonl.gz", b"", "it is empty"),
        ("a.jsonl.zst", b"", "it is empty"),
        ("a.jsonl", gzip.compress(b"{}", mtime=0), "it is compressed"),
        ("a.jsonl", b"PAR1\x15\x04", "it is Parquet"),
    ],
)
def test_a_file_that_is_not_what_its_name_says_is_refused(tmp_path, name, contents, message):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(dl.DataError, match=f"{name}.*{message}"):
        batches(JSONL(tmp_path, scan=False))
