"""Which files a path stands for."""

import json
import logging

import datasets
import pytest

import dataloader as dl
from dataloader.datasets import CSV, JSONL, Hive, LibSVM, Tokens, concat, mix
from dataloader.sources.files.storage import Storage
from tests.plan.stream.helpers import loading
from tests.sources.test_tables import read, write


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(exist_ok=True, parents=True)
        (root / name).touch()


def test_patterns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch(tmp_path, "d/s-08", "d/s-09", "d/s-10", "d/_SUCCESS", "d/.git/x", "e/[1]")
    shards, find = [str(tmp_path / f"d/s-{n:02}") for n in (8, 9, 10)], Storage().find
    for paths in ["d", "d/*", "**/s-??", "d/s-{08..10}", "d/s-{0*,10}", shards, tmp_path / "d"]:
        assert find(paths) == shards
    assert find(shards[::-1]) == shards[::-1]
    assert find("e/[1]") == [str(tmp_path / "e/[1]")]
    for paths, message in [("d/s-{08..11}", "s-11"), ("*.csv", "no file"), ([], "got"), (3, "3")]:
        with pytest.raises(dl.ConfigError, match=message):
            find(paths)


def test_what_lies_beside_the_data_is_passed_over_unless_it_is_named(tmp_path):
    beside = ["README.md", "LICENSE", "0_stats.json", "0.idx", "0.parquet", "a_$folder$", "x.py"]
    touch(tmp_path, "0.tar", "1.TAR.gz", "shard2", *beside)
    found = Storage().find(tmp_path, [".tar"])
    assert found == [str(tmp_path / name) for name in ("0.tar", "1.TAR.gz", "shard2")]
    assert sorted(found.passed_over) == sorted(str(tmp_path / name) for name in beside)
    for name in beside:
        assert Storage().find(tmp_path / name, [".tar"]) == [str(tmp_path / name)]


def test_data_with_the_name_of_metadata_is_not_dropped_in_silence(tmp_path, caplog):
    for name in "books.json", "books_meta.json":
        (tmp_path / name).write_text(json.dumps({"name": name}))
    assert read(JSONL(tmp_path)) == {"name": ["books.json"]}
    assert "books_meta.json' was taken for metadata" in caplog.text
    assert JSONL(list(tmp_path.iterdir())).size() == 2


def test_a_folder_that_hugging_face_saved_and_then_mapped(tmp_path, caplog):
    datasets.Dataset.from_dict({"n": range(9)}).save_to_disk(tmp_path, num_shards=3)
    datasets.load_from_disk(tmp_path).map(lambda row: {"n": -1})
    assert list(tmp_path.glob("cache-*.arrow"))
    assert read(Hive(tmp_path))["n"].tolist() == list(range(9))


@pytest.mark.parametrize(
    ("names", "warning"),
    [
        (["data/train-00000-of-00001.csv", "data/test-00000-of-00001.csv"], "['test', 'train']"),
        (["train/0.csv", "validation/0.csv"], "['train', 'validation']"),
        (["train/0.csv", "train/test.csv", "train/constraint.csv"], None),
    ],
)
def test_splits_are_not_joined_in_silence(tmp_path, caplog, names, warning):
    touch(tmp_path, *names)
    for name in names:
        (tmp_path / name).write_text("a\n1\n")
    assert CSV(tmp_path).size() == len(names)
    assert f"has the splits {warning}" in caplog.text if warning else not caplog.text


@pytest.mark.parametrize("log", ["_delta_log/0.json", ".hoodie/x", "metadata/v1.metadata.json"])
def test_a_table_with_a_log_says_that_it_is_not_read(tmp_path, caplog, log):
    write(tmp_path / "0.parquet", {"a": [1]})
    touch(tmp_path, log)
    with caplog.at_level(logging.WARNING):
        assert Hive(tmp_path).size() == 1
    assert "deleted or rewritten may come too" in caplog.text


def tokens(paths):
    return Tokens(paths, 1, "uint8")


@pytest.mark.parametrize(
    ("make", "line"),
    [
        (tokens, "123"),
        (LibSVM, "1 1:1"),
        (JSONL, '{"a": 1}'),
        (lambda paths: JSONL(paths, scan=False), '{"a": 1}'),
        (lambda paths: concat([JSONL(paths, scan=False).filter(bool)] * 2), '{"a": 1}'),
        (
            lambda paths: mix({"a": JSONL(paths), "b": JSONL(paths[:1])}, {"a": 1, "b": 1}),
            '{"a": 1}',
        ),
        (lambda paths: concat([JSONL(path) for path in paths]), '{"a": 1}'),
        (lambda paths: concat([tokens(path) for path in paths]), "123"),
        (lambda paths: mix({"a": tokens(paths).take(5)}, {"a": 1}), "123"),
    ],
)
def test_a_state_follows_files_that_move_and_not_a_list_in_another_order(tmp_path, make, line):
    def resume(folder, names, state):
        (tmp_path / folder).mkdir(exist_ok=True)
        for name in names:
            (tmp_path / folder / name).write_text(f"{line}\n" * 4)
        with loading(make([tmp_path / folder / name for name in names]), 2, state) as loader:
            return loader.state_dict()

    state = resume("here", "bac", None)
    assert resume("there", "bac", state) == state
    for names, saved in ("abc", state), ("cab", state), ("bac", resume("here", "abc", None)):
        with pytest.raises(dl.ConfigError, match=r"another order.*sorted\(\).*strict=False"):
            resume("here", names, saved)


@pytest.mark.parametrize("stream", [False, True])
def test_a_source_that_joins_a_mix_later_may_change_only_until_it_is_drawn_from(tmp_path, stream):
    for name in "abc":
        (tmp_path / name).write_text("123\n" * 4)

    def data(names):
        sources = {"first": tokens([tmp_path / "a"]), "late": tokens([tmp_path / n for n in names])}
        mixed = mix(sources, [1, 0], size=8, changes={8: [1, 1]})
        return mixed.cycle(8) if stream else mixed

    with loading(data("bac"), 2) as loader:
        states = [loader.state_dict() for _ in range(2) for _ in loader]
    before, after = states[3:5]  # at samples 8 and 10
    for names, state in ("bac", after), ("abc", before):
        with loading(data(names), 2, state) as loader:
            assert loader.state_dict()["samples"] == state["samples"]
    for names in "abc", "ba":
        with pytest.raises(dl.ConfigError, match=r"already drawn from 'late'.*strict=False"):
            dl.Loader(data(names), 2).load_state_dict(after)
