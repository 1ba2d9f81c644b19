"""Paths, and URLs against an S3 server on loopback that is slow and fails."""

import gzip
import os
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec
import pytest

import dataloader as dl
from dataloader.datasets import CSV, JSONL, Hive
from dataloader.sources import files
from dataloader.sources.files import expand, open_binary
from tests.sources.test_tables import read, write


def test_patterns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ["d/s-08", "d/s-09", "d/s-10", "d/_SUCCESS", "d/.git/x", "e/[1]"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    shards = [str(tmp_path / f"d/s-{n:02}") for n in (8, 9, 10)]
    for paths in ["d", "d/s-*", "**/s-??", "d/s-{08..10}", "d/s-{0*,10}", shards, tmp_path / "d"]:
        assert expand(paths) == shards
    assert expand(shards[::-1]) == shards[::-1]
    assert expand("e/[1]") == [str(tmp_path / "e/[1]")]
    for paths, message in [("d/s-{08..11}", "s-11"), ("*.csv", "no file"), ([], "got"), (3, "3")]:
        with pytest.raises(dl.ConfigError, match=message):
            expand(paths)


class S3(BaseHTTPRequestHandler):
    """Serves a folder as the bucket `b`. Every 50th read fails, in one of two ways."""

    def log_message(self, *args):
        pass

    def answer(self, status, body, cut=0):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) - cut])

    def error(self, status, code):
        self.answer(status, f"<Error><Code>{code}</Code><Message>no</Message></Error>".encode())

    def do_GET(self):
        time.sleep(0.002)
        server, url = self.server, urlsplit(self.path)
        key = unquote(url.path).removeprefix("/b").lstrip("/")
        server.asked.append(key)
        if key == "secret":
            return self.error(403, "AccessDenied")
        if not key:
            return self.list({name: value[0] for name, value in parse_qs(url.query).items()})
        if not (server.root / key).is_file():
            return self.error(404, "NoSuchKey")
        data = (server.root / key).read_bytes()
        if self.command == "HEAD":
            return self.answer(200, data)
        with server.lock:
            reads = server.reads = server.reads + 1
        if key == "down" or reads % 100 == 2:
            return self.error(500, "InternalError")
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        self.answer(206, data[first : last + 1], cut=reads % 100 == 52)

    do_HEAD = do_GET

    def list(self, query):
        root, prefix, entries = self.server.root, query.get("prefix", ""), set()
        for path in root.rglob("*"):
            if path.is_file() and (key := str(path.relative_to(root))).startswith(prefix):
                if "delimiter" in query and (end := key.find("/", len(prefix))) >= 0:
                    inner = f"<Prefix>{key[: end + 1]}</Prefix>"
                    entries.add(f"<CommonPrefixes>{inner}</CommonPrefixes>")
                else:
                    size = path.stat().st_size
                    entries.add(f"<Contents><Key>{key}</Key><Size>{size}</Size></Contents>")
        body = f"<KeyCount>{len(entries)}</KeyCount>{''.join(sorted(entries))}"
        self.answer(200, f"<ListBucketResult>{body}</ListBucketResult>".encode())


@pytest.fixture
def s3(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), S3) as server:
        server.root, server.asked, server.reads, server.lock = tmp_path, [], 0, threading.Lock()
        server.url = f"http://127.0.0.1:{server.server_port}"
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
                monkeypatch.delenv(name)
        settings = {
            "ENDPOINT_URL": server.url,
            "ACCESS_KEY_ID": "dummy",
            "SECRET_ACCESS_KEY": "dummy",
            "DEFAULT_REGION": "us-east-1",
            "EC2_METADATA_DISABLED": "true",
            "CONFIG_FILE": os.devnull,
            "SHARED_CREDENTIALS_FILE": os.devnull,
            "MAX_ATTEMPTS": "1",
        }
        for name, value in settings.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        system = fsspec.get_filesystem_class("s3")
        system.clear_instance_cache()
        monkeypatch.setattr(system, "retries", 1)  # so that ours are what is tested
        monkeypatch.setattr(files, "PAUSES", (0, 0))
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_every_byte_arrives_once(s3, monkeypatch):
    monkeypatch.setattr(files, "BUFFER", 100)
    data = bytes(range(251)) * 24
    (s3.root / "blob").write_bytes(data)
    with open_binary("s3://b/blob") as file:
        assert b"".join(iter(lambda: file.read(70), b"")) == data
        file.seek(-5, os.SEEK_END)
        assert file.read() == data[-5:]
    assert s3.reads > 52


def test_a_partitioned_table_through_workers(s3):
    for n in range(12):
        write(s3.root / f"t/part={n}/0.parquet", {"id": range(8 * n, 8 * n + 8)})
    (s3.root / "t/_SUCCESS").touch()
    with dl.Loader(Hive("s3://b/t"), 8, shuffle=True, workers=2) as loader:
        rows = [row for batch in loader for row in zip(batch["id"], batch["part"], strict=True)]
    assert sorted(rows) == [(n, n // 8) for n in range(96)]


def test_other_formats(s3):
    for n in range(2):
        (s3.root / f"{n}.csv.gz").write_bytes(gzip.compress(b"n\n%d\n" % n))
        (s3.root / f"{n}.jsonl").write_text(f'{{"n": {n}}}')
        write(s3.root / f"{n}.orc", {"n": [n]})
        write(s3.root / f"{n}.arrow", {"n": [n]})
    for kind, name in [(CSV, "*.gz"), (JSONL, "{0..1}.jsonl"), (Hive, "?.orc"), (Hive, "*.arrow")]:
        assert read(kind(f"s3://b/{name}"))["n"].tolist() == [0, 1]


def test_a_denial_is_not_retried(s3):
    with pytest.raises(PermissionError, match="s3://b/secret"):
        Hive("s3://b/secret")
    assert s3.asked.count("secret") == 1


def test_retries_end(s3):
    (s3.root / "down").write_text("a\n1\n")
    with pytest.raises(ConnectionError, match="s3://b/down failed 3 times"):
        CSV("s3://b/down")


def test_a_missing_object_is_named(s3):
    with pytest.raises(dl.ConfigError, match="no file matches 's3://b/none'"):
        CSV("s3://b/none")
