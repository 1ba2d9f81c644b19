"""URLs, against a store on loopback: what is asked of it, and what happens when it fails."""

import gzip
import itertools
import json
import logging
import os
import subprocess
import sys
import threading
import traceback
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.utils import infer_storage_options

import dataloader as dl
from benchmarks.remote import needed
from dataloader.data import spool
from dataloader.datasets import CSV, JSONL, Hive, Text, WebDataset
from dataloader.errors import redacted
from dataloader.sources.files.remote import download, objects, web
from dataloader.sources.files.storage import Storage
from dataloader.sources.tables import formats
from tests.plan.stream.helpers import batches, column, loading
from tests.sources.test_tables import python, read, write
from tests.support import descendants
from tests.support.stores import write_tar

WIDE = [f"c{n}" for n in range(40)]


def test_every_byte_arrives_once_though_requests_fail(store, monkeypatch):
    monkeypatch.setattr(download, "REQUEST", 100)
    (store.root / "blob").write_bytes(data := bytes(range(251)) * 24)
    faults, count = {5: 500, 20: -1, 40: 503}, itertools.count()
    store.interfere = lambda *_: faults.pop(next(count), None)
    with Storage(store.options).file("s3://b/blob").open() as file:
        assert b"".join(iter(lambda: file.read(70), b"")) == data
        file.seek(-5, os.SEEK_END)
        assert file.read() == data[-5:]
    assert not faults


def test_a_partitioned_table_through_workers(store):
    for n in range(12):
        write(store.root / f"t/part={n}/0.parquet", {"id": range(8 * n, 8 * n + 8)})
    (store.root / "t/_SUCCESS").touch()
    got = batches(Hive("s3://b/t", storage_options=store.options), 8, shuffle=True, workers=2)
    rows = zip(column(got, "id"), column(got, "part"), strict=True)
    assert sorted(rows) == [(n, n // 8) for n in range(96)]


def test_other_formats(store):
    for n in range(2):
        (store.root / f"{n}.csv.gz").write_bytes(gzip.compress(b"n\n%d\n" % n))
        (store.root / f"{n}.jsonl").write_text(f'{{"n": {n}}}')
        for suffix in "orc", "arrow", "stream":
            write(store.root / f"{n}.{suffix}", {"n": [n]})
    names = [(CSV, "*.gz"), (JSONL, "{0..1}.jsonl"), (Hive, "?.orc"), (Hive, "*.arrow")]
    for kind, name in [*names, (Hive, "*.stream")]:
        assert read(kind(f"s3://b/{name}", storage_options=store.options))["n"].tolist() == [0, 1]


@pytest.fixture
def wide(store):
    """Two files of five row groups. A row's values are all its number."""
    for file in range(2):
        rows = np.arange(50_000, dtype=np.float32) + 50_000 * file
        write(store.root / f"{file}.parquet", dict.fromkeys(WIDE, rows), 10_000)
    return f"{store.url}/{{0..1}}.parquet"


@pytest.mark.parametrize("columns", [WIDE, ["c3", "c27"]], ids=["all", "two"])
@pytest.mark.parametrize(
    ("shuffle", "memory", "workers"), [(False, None, 2), (True, None, 2), (True, "200kB", 0)]
)
@pytest.mark.mostly_slow
def test_a_pass_over_parquet_fetches_what_it_needs(store, wide, columns, shuffle, memory, workers):
    data = Hive(wide, columns).interleave(memory=memory)
    got = batches(data, 1000, shuffle=shuffle, workers=workers)
    assert sorted(column(got, "c27")) == list(range(100_000))
    least = sum(needed(path, columns) for path in store.root.iterdir())
    assert least <= sum(store.sent) <= 1.01 * least
    assert len(store.sent) <= 4 + 10 * 2  # the footers, and two for each row group


@pytest.mark.parametrize("suffix", ["arrow", "orc"])
def test_other_formats_fetch_only_their_columns_too(store, suffix):
    rows = np.random.default_rng(0).random(50_000, np.float32)
    table = pa.table(dict.fromkeys(WIDE, rows))
    if suffix == "arrow":  # whose dictionaries are stored apart from the batches
        kinds = pa.array(["a", "b"] * 25_000).dictionary_encode()
        table = table.set_column(0, "c0", kinds).set_column(3, "c3", kinds)
    size = write(store.root / f"t.{suffix}", table, 25_000).stat().st_size
    data = Hive(f"{store.url}/t.{suffix}", ["c27", "c3"], cache_limit=0)
    store.sent.clear()
    assert python(read(data, 5000)) == table.select(["c27", "c3"]).to_pydict()
    assert sum(store.sent) < 0.15 * size


def test_a_whole_orc_stripe_comes_in_large_requests(store):
    rows = np.random.default_rng(0).random(25_000, np.float32)
    write(store.root / "t.orc", dict.fromkeys(WIDE, rows), 25_000)
    assert Hive(f"{store.url}/t.orc").next(25_000)["c27"].tolist() == rows.tolist()
    assert len(store.sent) < 10


def test_a_checkpoint_of_a_remote_table_serves_a_local_copy(store, wide):
    with dl.Loader(Hive(wide, "c0"), 1000, shuffle=True, workers=0) as loader:
        next(steps := iter(loader))
        state, second = loader.state_dict(), next(steps)
    (resumed,) = batches(Hive(store.root, "c0"), 1000, 1, state=state, shuffle=True)
    assert resumed["c0"].tolist() == second["c0"].tolist()


@pytest.mark.parametrize("kind", ["tar", "parquet"])
@pytest.mark.parametrize(("lanes", "workers"), [(1, 0), (4, 0), (4, 1)])
def test_the_requests_for_several_shards_are_under_way_at_once(store, kind, lanes, workers):
    for n in range(4):
        write_tar(store.root / f"{n}.tar", {n: b"x"})
        write(store.root / f"{n}.parquet", {"n": [n]})
    data = (WebDataset if kind == "tar" else Hive)(f"{store.url}/{{0..3}}.{kind}")
    together = threading.Barrier(4, timeout=60)

    def hold(handler, key):
        if handler.command == "GET":
            together.wait()

    store.interfere = hold
    assert len(batches(data.interleave(lanes=lanes), 1, workers=workers)) == 4
    assert not together.broken


def test_lanes_that_share_a_shard_go_to_one_worker(store):
    for n in range(6):
        write_tar(store.root / f"{n}.tar", {f"{n}-{k}": bytes(2000) for k in range(300)})
    data = WebDataset(f"{store.url}/{{0..5}}.tar").filter(bool).interleave(lanes=12)
    assert len(set(column(batches(data, 10, workers=3), "__key__"))) == 1800
    assert len(store.sent) == 6


@pytest.mark.parametrize("kind", ["tar", "parquet"])
@pytest.mark.parametrize(("shuffle", "workers"), [(False, 0), (False, 3), (True, 3)])
@pytest.mark.mostly_slow
def test_a_shard_with_several_readers_is_fetched_once(store, kind, shuffle, workers):
    samples = {f"{n:04}": os.urandom(1000) for n in range(4000)}
    if kind == "tar":
        write_tar(path := store.root / "0.tar", samples)
    else:
        write(path := store.root / "0.parquet", {"bin": list(samples.values())}, 2000)
    data = (WebDataset if kind == "tar" else Hive)(f"{store.url}/{path.name}")
    data = data.interleave(lanes=8, memory="200kB").filter(bool)
    joined = spool._joined.copy()
    got = batches(data, 50, shuffle=shuffle, workers=workers)
    assert sorted(value for b in got for value in b["bin"][: b.size - b.pad]) == sorted(
        samples.values()
    )
    assert sum(store.sent) < 1.2 * path.stat().st_size
    assert spool._joined == joined  # the loader is closed


def test_lanes_that_resume_at_different_places_open_their_shard_once(store, monkeypatch):
    write_tar(store.root / "0.tar", dict.fromkeys(range(4000), b"x"))
    data = WebDataset(f"{store.url}/0.tar").interleave(lanes=4)
    data = data.filter(lambda row: int(row["__key__"]) // 4 % 8 <= 4 + int(row["__key__"]) % 4)
    with loading(data, 50) as loader:
        keys, states = zip(*((b["__key__"], loader.state_dict()) for b in loader), strict=True)
    monkeypatch.setattr(spool, "shared", lambda name, length, fetch: fetch())
    store.sent.clear()
    assert [batch["__key__"] for batch in batches(data, 50, state=states[23])] == list(keys[24:])
    assert sum(store.sent) < (store.root / "0.tar").stat().st_size


def test_a_large_table_of_few_row_groups_can_be_cycled(store):
    write(store.root / "t.parquet", {"n": np.arange(3000)}, 1000)
    data = Hive(f"{store.url}/t.parquet").interleave(memory=10_000, lanes=4).cycle(3000)
    assert sorted(column(batches(data, 10, shuffle=True), "n")) == list(range(3000))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_server_without_ranges(store, monkeypatch, workers):
    monkeypatch.setattr(web, "IN_MEMORY", 1000)
    store.ranges, samples = False, {f"{n:02}": bytes([n]) * 100_000 for n in range(50)}
    write_tar(store.root / "0.tar", samples)
    path = write(store.root / "0.parquet", {"n": np.arange(50_000)}, 5000)
    got = batches(WebDataset(f"{store.url}/0.tar"), 50, workers=workers)
    assert got[0]["bin"] == list(samples.values())
    got = batches(Hive(f"{store.url}/0.parquet"), 1000, workers=workers)
    assert sorted(column(got, "n")) == list(range(50_000))
    if not workers:
        assert store.sent == [(store.root / "0.tar").stat().st_size, path.stat().st_size]


class Cluster(MemoryFileSystem):
    """Like HDFS, it takes a host and a login from a URL. Each cluster has files of its own."""

    protocol, cachable = "cluster", False

    def __init__(self, host="default", port=0, username=None):
        super().__init__()
        self.store = CLUSTERS.setdefault((host, port, username), {})

    @classmethod
    def _strip_protocol(cls, path):
        return infer_storage_options(path)["path"].rstrip("/")

    @staticmethod
    def _get_kwargs_from_urls(url):
        found = infer_storage_options(url)
        return {key: found[key] for key in ("host", "port", "username") if key in found}


CLUSTERS = {}
fsspec.register_implementation("cluster", Cluster, clobber=True)


@pytest.mark.parametrize("path", ["d", "d/", "d/*.txt", "*/a.txt", "d/a.txt", "**/a.txt"])
def test_a_url_keeps_its_host_and_login(path):
    Cluster().pipe("/d/a.txt", b"wrong")
    Cluster("other", 8020, "me").pipe("/d/a.txt", b"right")
    data = Text(f"cluster://me@other:8020/{path}")
    assert data.paths == ["cluster://me@other:8020/d/a.txt"]
    assert column(batches(data, 2), "text") == ["right"]


def test_a_url_keeps_its_chain(store):
    with zipfile.ZipFile(store.root / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for n in range(2):
            archive.write(write(store.root / "t.parquet", {"n": [n]}), f"t/k={n}/0.parquet")
    for inside in "t", "t/*/*.parquet":
        data = Hive(f"zip://{inside}::s3://b/all.zip", storage_options={"s3": store.options})
        assert {k: v.tolist() for k, v in read(data).items()} == {"n": [0, 1], "k": [0, 1]}


def test_a_file_system_without_ranges_of_its_own_reads_no_more_than_is_asked(store, wide):
    class Plain(fsspec.AbstractFileSystem):
        """Like Hugging Face's, it has only files, which read ahead."""

        def info(self, path):
            return {"name": path, "type": "file", "size": (store.root / path).stat().st_size}

        def cat_range(self, path, start, stop):
            store.sent.append(len(data := (store.root / path).read_bytes()[start:stop]))
            return data

    class File(fsspec.spec.AbstractBufferedFile):
        def _fetch_range(self, start, stop):
            return self.fs.cat_range(self.path, start, stop)

    Plain.protocol, Plain._open = "plain", lambda self, path, **options: File(self, path, **options)
    fsspec.register_implementation("plain", Plain, clobber=True)
    assert len(read(Hive("plain://0.parquet", "c3"), 10_000)["c3"]) == 50_000
    assert sum(store.sent) == needed(store.root / "0.parquet", ["c3"]) + 8


@pytest.mark.parametrize("url", ["s3://b/x.csv", "{}/x.csv"])
def test_a_denial_is_not_retried_and_other_failures_are(store, url):
    url, options = url.format(store.url), store.options if "s3" in url else {}
    with pytest.raises(dl.ConfigError, match=f"no file matches '{url}'"):
        CSV(url, storage_options=options)
    (store.root / "x.csv").write_text("a\n1\n")
    for status, error, tries in (403, PermissionError, 1), (500, ConnectionError, 3):
        answers = [status] * 9
        store.interfere = lambda handler, _, left=answers: handler.command == "GET" and left.pop()
        with pytest.raises(error, match=url):
            CSV(url, storage_options=options)
        assert len(answers) == 9 - tries


class HttpError(Exception):
    code = 401


@pytest.mark.parametrize("error", [OSError("Forbidden: b/x\nno access"), HttpError("anonymous")])
def test_a_denial_as_gcsfs_words_it(monkeypatch, error):
    def deny(*_):
        calls.append(1)
        raise error

    monkeypatch.setattr(Cluster, "info", deny)
    calls = []
    with pytest.raises(PermissionError, match="storage_options="):
        Hive("cluster://b/x")
    assert len(calls) == 1


@pytest.mark.parametrize("fault", [None, 403, 404, 500, "cut", "empty", "garbage"])
@pytest.mark.parametrize("kind", [Hive, CSV, JSONL, Text, WebDataset])
def test_credentials_are_never_shown(store, caplog, kind, fault):
    caplog.set_level(logging.DEBUG)
    write(store.root / "a.parquet", {"a": [1]})
    write_tar(store.root / "a.tar", {"a": b"1"})
    texts = {CSV: b"a\n1\n", JSONL: b'{"a": 1}', Text: b"a"}
    data = (
        texts.get(kind) or (store.root / f"a.{'parquet' if kind is Hive else 'tar'}").read_bytes()
    )
    data = {"cut": data[:-1] + b"\xff,\x00", "empty": b"", "garbage": b"\xff" * 600}.get(
        fault, data
    )
    (store.root / "a").write_bytes(data)
    store.interfere = lambda handler, _: (
        isinstance(fault, int) and handler.command == "GET" and fault
    )
    url = f"{store.url.replace('://', '://me:hunter2@')}/a?X-Amz-Signature=hunter2"
    options = {"headers": {"X-Token": "hunter2"}}
    try:
        with dl.Loader(kind(url, storage_options=options), workers=0) as loader:
            shown = json.dumps([len(list(loader)), loader.state_dict()])
    except (dl.Error, OSError) as error:
        assert fault
        shown = "".join(traceback.format_exception(error))
        assert f"{store.server_port}/a" in shown
    assert "hunter2" not in shown + caplog.text


def test_a_command_is_refused_without_being_shown():
    with pytest.raises(dl.ConfigError, match=r"pipe: .*storage_options=") as caught:
        WebDataset("pipe:curl -H 'Authorization: hunter2' https://localhost/{0..9}.tar")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("s3", [False, True])
def test_a_table_that_changes_is_not_read_by_its_old_footer(store, monkeypatch, s3):
    monkeypatch.setattr(objects, "FRESH", 0 if s3 else 60)
    write(store.root / "t.parquet", {"n": range(2000)}, 2000)  # more than comes with its footer
    url, options = ("s3://b", store.options) if s3 else (store.url, {})
    data = Hive(f"{url}/t.parquet", storage_options=options)
    write(store.root / "t.parquet", {"n": range(1, 2001)}, 2000)
    with pytest.raises(dl.DataError, match="has changed since it was first read"):
        read(data.skip_errors())


def test_a_shard_that_changes_while_it_is_read_is_an_error(store, monkeypatch):
    monkeypatch.setattr(download, "REQUEST", 1000)
    (store.root / "a.txt").write_text("old\n" * 100_000)
    with Storage().file(f"{store.url}/a.txt").open(399_000 - 300_000) as file:
        (store.root / "b.txt").write_text("new\n" * 100_000)
        (store.root / "b.txt").replace(store.root / "a.txt")
        with pytest.raises(dl.ConfigError, match="has changed"):
            file.read()


def test_a_file_that_changes_before_its_first_byte_is_not_cut_to_the_old_size(store):
    (store.root / "a.txt").write_text("old\n")
    data = Text(f"{store.url}/a.txt")

    def change(handler, key):
        if handler.command == "GET":
            (store.root / "a.txt").write_text("a longer line\n")

    store.interfere = change
    with pytest.raises(dl.DataError, match="has changed"):
        batches(data, 1)


def test_a_state_is_refused_where_a_local_copy_is_shuffled_otherwise(store):
    write(store.root / "t.parquet", {"n": np.arange(20_000)}, 200)
    remote, local = (
        Hive(f"{at}/t.parquet").interleave(memory=10_000) for at in (store.url, store.root)
    )
    with dl.Loader(remote, 100, shuffle=True, workers=0) as loader:
        state = loader.state_dict()
    with pytest.raises(dl.ConfigError, match="another pipeline"):
        batches(local, 100, state=state, shuffle=True)


def test_a_url_that_is_signed_for_get_alone_is_fetched_once(store, tmp_path):
    write_tar(store.root / "0.tar", {n: bytes(100_000) for n in range(50)})
    store.interfere = lambda handler, _: 403 * (handler.command == "HEAD")
    assert len(batches(WebDataset(f"{store.url}/0.tar?sig=x", cache=tmp_path / "c"), 10)) == 5
    assert 0 <= sum(store.sent) - (store.root / "0.tar").stat().st_size < 10


def test_shuffled_lines_are_fetched_about_once(store):
    lines = [f"{n:05}" * 1000 for n in range(2000)]
    (store.root / "a.txt").write_text("\n".join(lines))
    got = column(batches(Text(f"{store.url}/a.txt"), 100, shuffle=True), "text")
    assert got != sorted(got) == lines
    assert sum(store.sent) < 1.05 * (store.root / "a.txt").stat().st_size


def test_one_batch_of_a_large_row_group_fetches_little_of_it(store, monkeypatch):
    for name, size in {"REQUEST": 100_000, "LEAST_AHEAD": 10_000, "MOST_AHEAD": 1_000_000}.items():
        monkeypatch.setattr(download, name, size)
    table = pa.table(dict.fromkeys(WIDE[:20], np.arange(300_000, dtype=np.float32)))
    pq.write_table(table, store.root / "t.parquet", use_dictionary=False, compression="none")
    assert Hive(f"{store.url}/t.parquet").next(1)["c0"].tolist() == [0]
    assert sum(store.sent) < 0.5 * (store.root / "t.parquet").stat().st_size


def test_a_web_servers_escaped_folders_are_partitions(store):
    write(store.root / "k=a b/0.parquet", {"n": [0]})
    write(store.root / "k=c/0.parquet", {"n": [1]})
    assert read(Hive(f"{store.url}/k%3D{{a%20b,c}}/0.parquet"))["k"] == ["a b", "c"]


def test_a_table_can_be_read_after_a_fork_and_a_stalled_request_does_not_hold_up_exit(store):
    write(store.root / "t.parquet", {"n": range(8)})
    (store.root / "stalled").write_text("a")
    over = threading.Event()
    store.interfere = lambda h, key: (h.command, key) == ("GET", "stalled") and not over.wait(200)
    source = f"""if True:
        import os, dataloader as dl
        data = dl.datasets.Hive("{store.url}/t.parquet", filters=[("n", ">", 0)])
        if not os.fork():
            os._exit(data.next(9)["n"].tolist() != [1, 2, 3])
        assert os.wait()[1] == 0
        dl.datasets.Text("{store.url}/stalled")._prefetch()"""
    try:
        subprocess.run([sys.executable, "-c", source], check=True, timeout=100)
    finally:
        over.set()


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("s3://key:se/cret@b/x failed", "s3://***@b/x failed"),
        ("http://h:80/a@b/?.csv", "http://h:80/a@b/?.csv"),
        ("https://h/a?name=my file&sig=secret", "https://h/a?***"),
        ("in http://h/a?sig=secret the member a&b.jpg", "in http://h/a?*** the member a&b.jpg"),
        ("zip://a::https://token@h/z?secret", "zip://a::https://***@h/z?***"),
    ],
)
def test_what_is_shown_of_a_url(text, shown):
    assert redacted(text) == shown


@pytest.mark.parametrize("verbs", ["plain", "sized", "filter", "cycle"])
@pytest.mark.mostly_slow
def test_prefetching_changes_no_batch_through_a_resume_and_a_death(store, verbs):
    def tars(at):
        data = WebDataset(f"{at}/{{0..11}}.tar", sizes=40 if verbs == "sized" else None)
        data = data.interleave(lanes=4, window=16)
        return {"filter": data.filter(bool), "cycle": data.cycle(480)}.get(verbs, data)

    for n in range(12):
        write_tar(store.root / f"{n}.tar", {f"{n}-{k}": b"x" for k in range(40)})
    with loading(tars(store.root), 8, shuffle=True) as loader:
        keys, states = zip(*((b["__key__"], loader.state_dict()) for b in loader), strict=True)
    with loading(tars(store.url), 8, states[9], workers=2, shuffle=True) as loader:
        got = [next(rest := iter(loader))["__key__"]]
        descendants("worker")[0].kill()
        assert (*got, *(batch["__key__"] for batch in rest)) == keys[10:]


@pytest.mark.parametrize("kind", [Hive, Text, WebDataset])
def test_a_web_servers_folder_is_refused_with_the_way_to_name_its_files(store, kind):
    write_tar(store.root / "0.tar", {0: b"x"})
    (store.root / "data").mkdir()
    with pytest.raises(dl.ConfigError, match=r"no file matches .*name a folder's files with"):
        kind(f"{store.url}/data/")  # this server has no page for it
    handler = partial(SimpleHTTPRequestHandler, directory=store.root)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            for name in "data", "data/":
                with pytest.raises(dl.ConfigError, match=r"is a folder's web page.*\*\.tar"):
                    kind(f"http://127.0.0.1:{server.server_port}/{name}")
            assert WebDataset(f"http://127.0.0.1:{server.server_port}/*.tar").shards == 1
        finally:
            server.shutdown()


def test_files_are_looked_up_at_the_same_time(store):
    for n in range(3):
        (store.root / f"{n}.txt").write_text("a\n")
    data, together = Text(f"{store.url}/{{0..2}}.txt"), threading.Barrier(3, timeout=20)
    store.interfere = lambda *_: together.wait() and None
    assert data.in_strata(1).contents() == 6


def test_an_orc_files_footer_is_parsed_once_for_all_its_stripes(store, monkeypatch):
    write(store.root / "t.orc", {"n": range(6000)}, 600)
    data, opened, original = Hive(f"{store.url}/t.orc"), [], formats.ORC.__init__
    monkeypatch.setattr(formats.ORC, "__init__", lambda *a: opened.append(a) or original(*a))
    for shard in range(10):
        data.open(shard)
        assert data.next(600)["n"].tolist() == list(range(600 * shard, 600 * shard + 600))
    assert len(opened) == 1


def test_the_row_groups_of_a_file_that_only_comes_whole_share_one_download(store):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pq.write_table(pa.table({"x": range(20_000)}), store.root / "a.parquet", row_group_size=1000)
    store.ranges = store.versions = False
    store.latency = 0.03
    table = dl.datasets.Hive(f"{store.url}/a.parquet")
    store.sent.clear()
    with dl.Loader(table, 500, workers=1) as loader:
        assert sum(batch.size for batch in loader) == 20_000
    assert len(store.sent) == 1
