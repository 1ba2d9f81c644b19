"""`cache=`: one download for each host, and never wrong data."""

import hashlib
import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import dataloader as dl
from dataloader.datasets import CSV, JSONL, Hive, Text, WebDataset
from dataloader.sources.files.remote import cache as caches
from dataloader.sources.files.remote import download, web
from dataloader.sources.files.storage import Storage
from tests.plan.stream.helpers import batches, column
from tests.sources.test_tables import python, write
from tests.support.stores import write_tar

READ = """if True:
    import hashlib, resource, sys
    from dataloader.sources.files.storage import Storage

    url, cache, most = sys.argv[1:]
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(most), int(most)))
    with Storage(cache=cache).file(url).open() as file:
        print(hashlib.sha256(file.read()).hexdigest())
"""


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def blob(store):
    (store.root / "blob").write_bytes(data := np.random.default_rng(0).bytes(5_000_000))
    return f"{store.url}/blob", data


def fetch(url, cache, start=0, stop=10**9, **options):
    with Storage(cache=cache, **options).file(url).open(start, stop) as file:
        return file.read(stop - start if stop < 10**9 else -1)


def reading(url, cache, most=-1):
    command = [sys.executable, "-c", READ, url, str(cache), str(most)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def stored(cache):
    return sum(path.stat().st_size for path in cache.glob("dataloader-v1/*/*"))


def digest(data):
    return hashlib.sha256(data).hexdigest() + "\n"


@pytest.mark.parametrize("name", ["a.tar", "a.parquet", "a.csv", "a.jsonl", "a.txt"])
def test_later_epochs_and_runs_download_nothing(store, cache, name):
    write_tar(store.root / "a.tar", {n: bytes([n]) for n in range(100)})
    write(store.root / "a.parquet", {"n": range(100)}, 10)
    for suffix, line in {"csv": "x{}", "jsonl": '{{"n": {}}}', "txt": "{}"}.items():
        (store.root / f"a.{suffix}").write_text("".join(f"{line.format(n)}\n" for n in range(100)))
    kind = {"tar": WebDataset, "parquet": Hive, "csv": CSV, "jsonl": JSONL, "txt": Text}[name[2:]]
    expected = [python(dict(batch)) for batch in batches(kind(store.root / name), 10)]
    for run in range(2):
        data = kind(f"s3://b/{name}", storage_options=store.options, cache=cache)
        with dl.Loader(data, 10, workers=0) as loader:
            for epoch in range(2):
                assert [python(dict(batch)) for batch in loader] == expected
                assert bool(store.sent) == (run == epoch == 0)
                store.sent.clear()


@pytest.mark.parametrize("ranges", [True, False])
def test_processes_share_one_download(store, cache, blob, ranges):
    (url, data), together = blob, threading.Barrier(3, timeout=120)
    heads = iter(range(3))

    def hold(handler, key):
        if handler.command == "HEAD" and next(heads, None) is not None:
            together.wait()

    store.interfere, store.ranges = hold, ranges
    ranks = [reading(url, cache) for _ in range(3)]
    assert [rank.communicate()[0] for rank in ranks] == [digest(data)] * 3
    assert sum(store.sent) == len(data)


def test_only_what_is_missing_is_fetched(store, cache, blob):
    url, data = blob
    for start, stop in (1000, 2000), (3_000_000, 3_000_500), (500, 1500), (0, 10**9):
        assert fetch(url, cache, start, stop) == data[start:stop]
    assert sum(store.sent) == stored(cache) == len(data)


def test_a_killed_download_holds_nobody_up(store, cache, blob):
    (url, data), asked, killed = blob, threading.Event(), threading.Event()

    def hold(handler, key):
        if handler.command == "GET":
            asked.set()
            killed.wait(120)

    store.interfere = hold
    with reading(url, cache) as victim:
        assert asked.wait(120)
        victim.kill()
    killed.set()
    for part in (parts := list(cache.glob("dataloader-v1/*/*.part"))):
        part.write_bytes(b"\0" * 3_000_000)  # as if it had been killed later
    assert parts
    assert fetch(url, cache) == fetch(url, cache) == data
    assert stored(cache) == len(data)


def test_a_frozen_download_is_not_waited_for_for_ever(store, cache, blob, monkeypatch):
    monkeypatch.setattr(caches, "PATIENCE", 0.05)
    url, data = blob
    fetch(url, cache, 0, 10)
    (piece,) = cache.glob("dataloader-v1/*/*")
    with caches._claimed(piece.with_name("10-20.part")):
        assert fetch(url, cache, 10, 20) == data[10:20]


def test_a_full_disk_costs_only_downloads(cache, blob):
    url, data = blob
    out, errors = reading(url, cache, most=1_000_000).communicate()
    assert out == digest(data)
    assert errors.count("cannot keep all that is read") == 1
    assert stored(cache) == len(data) % download.REQUEST  # the one piece that had room
    assert fetch(url, cache) == data


def test_a_piece_that_is_cut_or_deleted_is_fetched_again(cache, blob):
    url, data = blob
    fetch(url, cache)
    first, second, _ = sorted(cache.glob("dataloader-v1/*/*"))
    first.write_bytes(b"cut")
    second.unlink()
    assert fetch(url, cache) == data
    assert stored(cache) == len(data)


def test_a_changed_object_is_fetched_again(store, cache):
    for text in "old", "new":
        (store.root / "next").write_text(text)
        (store.root / "next").replace(store.root / "a.txt")
        assert column(batches(Text(f"{store.url}/a.txt", cache=cache), 1), "text") == [text]


def test_bytes_of_a_new_version_are_not_kept_as_the_old_ones(store, cache):
    (store.root / "a").write_text("old")
    (store.root / "b").write_text("new")

    def swap(handler, key):
        if handler.command == "GET":
            store.interfere = lambda *_: None
            (store.root / "a").replace(store.root / "kept")
            (store.root / "b").replace(store.root / "a")

    store.interfere = swap
    with pytest.raises(dl.ConfigError, match="has changed"):
        fetch(f"{store.url}/a", cache)
    (store.root / "kept").replace(store.root / "a")
    assert fetch(f"{store.url}/a", cache) == b"old"


def test_a_new_signature_is_the_same_object_and_another_query_is_not(store, cache, blob):
    url, _ = blob
    queries = {"X-Amz-Signature=1&v=1": 1, "X-Amz-Signature=2&v=1": 1, "st=1": 2, "st=2": 3}
    for query, fetched in queries.items():
        fetch(f"{url}?{query}", cache, 0, 10)
        assert len(store.sent) == fetched


def test_a_file_of_unknown_size_is_never_served_from_the_cache(store, cache, monkeypatch):
    monkeypatch.setattr(web, "_stat_of", lambda headers: web.Stat(None, ""))
    for text in "old", "a new text":
        (store.root / "a").write_text(text)
        assert fetch(f"{store.url}/a", cache) == text.encode()


def test_a_server_without_versions_is_warned_of(store, cache, blob, caplog):
    store.versions = False
    fetch(blob[0], cache, 0, 10)
    assert "notices only a change of size" in caplog.text


def test_a_full_cache_drops_earlier_runs_and_keeps_its_own(store, cache, caplog):
    for name in "axyz":
        (store.root / name).write_bytes(name.encode() * 1000)
    fetch(f"{store.url}/a", cache)
    (others := cache / "dataloader-v1/notes").mkdir()
    os.utime(others, (0, 0))
    storage = Storage(cache=cache, cache_limit=2500)
    store.sent.clear()
    for name in "xyzxyz":
        with storage.file(f"{store.url}/{name}").open() as file:
            assert file.read() == name.encode() * 1000
    assert (len(store.sent), stored(cache)) == (4, 2000)
    assert "has reached its limit" in caplog.text
    assert others.exists()


def test_fsspecs_prefix_is_our_cache(store, cache):
    write_tar(store.root / "0.tar", dict.fromkeys(range(10), b"x"))
    for options in {}, {"simplecache": {"cache_storage": str(cache)}}:
        data = WebDataset(f"simplecache::{store.url}/0.tar", storage_options=options)
        store.sent.clear()
        for workers in 1, 0:
            assert [batch.size for batch in batches(data, 10, workers=workers)] == [10]
        assert len(store.sent) == 1
    assert stored(cache) == store.sent[0]


def test_a_cache_of_version_1_is_read(store, cache):
    """Its key and layout are fixed: users' folders must stay of use."""
    (store.root / "a").write_text("0123456789")
    file = Storage().file(url := f"{store.url}/a")
    identity = f"({url!r}, None, None, 10, {file.object.stat.version!r})"
    folder = cache / "dataloader-v1" / hashlib.sha256(identity.encode()).hexdigest()[:32]
    folder.mkdir(parents=True)
    (folder / "2-5").write_text("abc")
    assert fetch(url, cache) == b"01abc56789"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache": True}, "must be a folder"),
        ({"cache": "s3://b/c"}, "on this host"),
        ({"cache": "8GB"}, "cache_limit='8GB'"),
        ({"cache": "/dev/null/c"}, "can be written to"),
        ({"cache_limit": "1GB"}, "needs cache="),
        ({"storage_options": json.dumps({"key": "hunter2"})}, "got str$"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(dl.ConfigError, match=message):
        Text(__file__, **options)


@pytest.mark.parametrize("kind", ["tars", "table"])
def test_a_full_cache_is_warned_of_once_for_all_workers(store, cache, kind, caplog, capfd):
    for n in range(6):
        write_tar(store.root / f"{n}.tars", {f"{n}-{k}": b"x" for k in range(40)})
        write(store.root / f"{n}.table", {"n": range(40)})
    reader = WebDataset if kind == "tars" else Hive  # which is warned while it is built, too
    data = reader(f"{store.url}/{{0..5}}.{kind}", cache=cache, cache_limit=10)
    assert sum(batch.size for batch in batches(data, 10, workers=2)) == 240
    assert (caplog.text + capfd.readouterr().err).count("cannot keep all that is read") == 1
