"""Without `cache=`: what is needed twice is downloaded once, and nothing is left on the disk."""

import json
import os
import signal
import subprocess
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataloader as dl
from dataloader.datasets import CSV, JSONL, Hive, WebDataset
from dataloader.sources.files.remote import objects, scratch
from dataloader.sources.files.storage import Storage
from tests.plan.stream.helpers import batches, column, loading
from tests.sources.test_tables import write
from tests.support import until
from tests.support.stores import write_tar

COUNT = 20_000


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "temporary_folder", lambda: str(tmp_path / "scratch"))
    return tmp_path / "scratch"


def kept(folder):
    return sum(path.stat().st_size for path in folder.glob("*/*/*"))


def table(store, suffix):
    """A function that builds a table of the numbers up to COUNT, and its file's size."""
    path, ids = store.root / f"t.{suffix}", [[n] * (n % 9) for n in range(COUNT)]
    if suffix == "csv":
        path.write_text("".join(f"{n}\n" for n in ["n", *range(COUNT)]))
    elif suffix == "jsonl":
        path.write_text("\n".join(json.dumps({"n": n}) for n in range(COUNT)))
    else:
        write(path, {"n": range(COUNT), "ids": ids}, 5000)
    kind = {"csv": CSV, "jsonl": JSONL}.get(suffix, Hive)
    return lambda **options: kind(f"{store.url}/{path.name}", **options), path.stat().st_size


def numbers(data, workers=0):
    return sorted(column(batches(data, 1000, shuffle=True, workers=workers), "n"))


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "arrow", "stream", "orc", "parquet"])
@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.mostly_slow
def test_building_and_a_pass_together_fetch_a_table_once(store, suffix, ranges):
    store.ranges = ranges
    build, size = table(store, suffix)
    assert numbers(build(), workers=2) == list(range(COUNT))
    assert sum(store.sent) <= 1.05 * size


def test_a_pass_keeps_nothing_from_a_server_with_ranges(store, folder):
    write(store.root / "t.parquet", {"n": np.arange(COUNT)}, 5000)
    write_tar(store.root / "0.tar", dict.fromkeys(range(100), b"x"))
    assert len(batches(WebDataset(f"{store.url}/0.tar"), 10)) == 10
    assert not kept(folder)
    assert numbers(Hive(f"{store.url}/t.parquet")) == list(range(COUNT))
    assert kept(folder) == 4096  # the end of the file


def test_workers_share_a_shard_from_a_server_without_ranges(store):
    store.ranges = False
    write_tar(path := store.root / "0.tar", dict.fromkeys(range(3000), bytes(1000)))
    data = WebDataset(f"{store.url}/0.tar").interleave(lanes=6).filter(bool)
    assert len(set(column(batches(data, 10, workers=3), "__key__"))) == 3000
    assert sum(store.sent) < 1.2 * path.stat().st_size


def test_a_process_that_opens_a_file_twice_fetches_it_whole_only_once(store):
    store.ranges = False
    (store.root / "f").write_bytes(contents := os.urandom(100_000))
    storage = Storage(cache_limit=0)
    (url,) = storage.find(f"{store.url}/f")
    with storage.file(url).open(60_000) as ahead:
        assert ahead.read() == contents[60_000:]
        with storage.file(url).open() as behind:
            assert behind.read() == contents
    assert store.sent == [len(contents)]


@pytest.mark.parametrize("versions", [True, False])
def test_a_file_that_is_still_open_does_not_hide_its_new_contents(store, versions):
    store.ranges, store.versions = False, versions
    (store.root / "f").write_text("old")
    (store.root / "next").write_text("new")
    storage = Storage(cache_limit=0)
    (url,) = storage.find(f"{store.url}/f")
    with storage.file(url).open() as first:
        assert first.read() == b"old"
        (store.root / "next").replace(store.root / "f")
        with storage.file(url).open() as second:
            assert second.read() == b"new"


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("versions", [True, False])
def test_the_next_epoch_has_a_shard_that_changed_but_kept_its_size(store, ranges, versions):
    store.ranges, store.versions = ranges, versions
    write_tar(store.root / "0.tar", dict.fromkeys(range(100), b"old"))
    data = WebDataset(f"{store.url}/0.tar").interleave(lanes=4).filter(bool)
    with loading(data, 10) as loader:
        assert set(column(list(loader), "bin")) == {b"old"}
        write_tar(store.root / "0.tar", dict.fromkeys(range(100), b"new"))
        assert set(column(list(loader), "bin")) == {b"new"}


def test_a_change_is_an_error_though_all_of_the_table_was_kept(store, monkeypatch):
    monkeypatch.setattr(objects, "FRESH", 0)
    data = table(store, "csv")[0]()
    (store.root / "t.csv").write_text("n\n1\n")
    with pytest.raises(dl.ConfigError, match="has changed since it was first read"):
        numbers(data)


def test_a_table_without_a_version_never_has_columns_of_two(store):
    def write_both(first):
        values = np.arange(first, first + COUNT)
        pq.write_table(pa.table({"a": values, "b": values}), path, compression="none")

    store.versions, path = False, store.root / "t.parquet"
    write_both(0)
    data = Hive(f"{store.url}/t.parquet", filters=[("a", ">=", 0)])
    write_both(COUNT)
    (batch,) = batches(data, COUNT)
    assert batch["a"].tolist() == batch["b"].tolist()


def test_a_new_versions_bytes_are_not_kept_as_the_old_ones(store):
    for name in "old", "new":
        (store.root / name).write_text(name)
    storage = Storage(store.options)
    with scratch.keeping():
        file = storage.file(*storage.find("s3://b/old"))
    assert file.size() == 3
    (store.root / "new").replace(store.root / "old")
    with scratch.keeping(), pytest.raises(dl.ConfigError, match="has changed"):
        file.open().read()


def test_a_new_dataset_has_a_file_that_was_rewritten_unnoticed(store):
    for text in "old", "new":
        (path := store.root / "t.csv").write_text(f"text\n{text}\n")
        os.utime(path, (0, 0))
        assert CSV(f"{store.url}/t.csv").next(1)["text"] == [text]


def test_later_epochs_do_not_open_an_archive_again(store, monkeypatch):
    monkeypatch.setattr(objects, "FRESH", 0)
    table(store, "csv")
    with zipfile.ZipFile(store.root / "all.zip", "w") as archive:
        archive.write(store.root / "t.csv", "t.csv")
    data = CSV(f"zip://t.csv::{store.url}/all.zip")
    store.requests.clear()
    assert numbers(data, workers=1) == list(range(COUNT))
    assert len(store.requests) <= 6  # for the worker's one look at its index


def test_a_second_dataset_does_not_push_out_the_first(store, monkeypatch):
    build, size = table(store, "csv")
    monkeypatch.setattr(scratch, "LIMIT", 3 * size)
    first, _ = build(), table(store, "jsonl")[0]()
    store.sent.clear()
    assert numbers(first) == list(range(COUNT))
    assert not store.sent


def test_chosen_columns_of_many_record_batches(store, folder, monkeypatch):
    monkeypatch.setattr(scratch, "MOST_PIECES", 10)
    kinds = pa.array([f"{n:050}" for n in range(2000)]).dictionary_encode()
    path = write(store.root / "t.arrow", {"kind": kinds, "n": range(2000)}, 50)
    data = Hive(f"{store.url}/t.arrow", "n")
    assert sum(store.sent) < 1.2 * path.stat().st_size  # the dictionary came only once
    assert len(list(folder.glob("*/*/*"))) == 10
    assert numbers(data) == list(range(2000))


def test_beyond_the_limit_it_is_fetched_again_with_advice(store, folder, monkeypatch, caplog):
    monkeypatch.setattr(scratch, "LIMIT", 1000)
    assert numbers(table(store, "csv")[0]()) == list(range(COUNT))
    assert not kept(folder)
    assert caplog.text.count("which cache= would save") == 1


def test_a_limit_of_0_keeps_off_the_disk(store, folder, caplog):
    assert numbers(table(store, "csv")[0](cache_limit=0)) == list(range(COUNT))
    assert not folder.exists()
    assert not caplog.text


def test_a_host_without_the_folder_does_not_make_one(store, folder, tmp_path, caplog):
    store.ranges = False
    write_tar(store.root / "0.tar", {0: b"x"})
    data = WebDataset(f"{store.url}/0.tar")
    folder.rename(tmp_path / "elsewhere")
    assert column(batches(data, 1), "bin") == [b"x"]
    assert not folder.exists()
    assert not caplog.text


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_the_folder_ends_with_its_process(store, tmp_path, ending):
    table(store, "csv")
    (temporary := tmp_path / "it's $HOME").mkdir()
    source = f"import dataloader as dl; dl.datasets.CSV('{store.url}/t.csv'); input('built\\n')"
    with subprocess.Popen(
        [sys.executable, "-c", source],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(temporary)},
        start_new_session=True,
    ) as script:
        assert script.stdout.readline() == b"built\n"
        (made,) = temporary.iterdir()
        assert kept(made) == (store.root / "t.csv").stat().st_size
        os.killpg(script.pid, signal.SIGKILL) if ending == "kill" else script.communicate(b"\n")
    until(lambda: not list(temporary.iterdir()))


def test_a_reader_that_would_keep_nothing_makes_no_folder(store, folder):
    write_tar(store.root / "0.tar", {0: b"x"})
    data = WebDataset("s3://b/0.tar", storage_options=store.options)
    assert column(batches(data, 1), "bin") == [b"x"]
    assert not folder.exists()
    size = table(store, "csv")[1]
    CSV("s3://b/t.csv", storage_options=store.options)
    assert kept(folder) == size
