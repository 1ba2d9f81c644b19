import gzip
import hashlib
import struct
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

import dataloader as dl
from dataloader.datasets import MNIST

IMAGES = (np.arange(5 * 28 * 28) % 256).astype(np.uint8).reshape(5, 28, 28)
LABELS = np.array([3, 1, 4, 1, 5], np.uint8)
IMAGE_FILE, LABEL_FILE = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


FILES = {IMAGE_FILE: idx(IMAGES), LABEL_FILE: idx(LABELS)}
PACKED = gzip.compress(FILES[IMAGE_FILE], mtime=0)


def write(root, files=FILES, pattern="{name}", packed=False):
    for name, content in files.items():
        path = root / pattern.format(name=name, dotted=name.replace("-idx", ".idx"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(content) if packed else content)
    return root


def assert_holds_the_samples(dataset):
    rows = np.array([4, 0, 0, 2, 1, 3])
    fields = dataset.next(rows)
    assert dataset.size() == 5
    expected = (IMAGES[rows, None] / 255).astype(np.float32)
    np.testing.assert_array_equal(fields["data"], expected, strict=True)
    np.testing.assert_array_equal(fields["label"], LABELS[rows].astype(np.int64), strict=True)


@pytest.mark.parametrize(
    ("pattern", "packed"),
    [
        ("{name}", False),
        ("{name}.gz", True),
        ("{name}.gz", False),
        ("{name}", True),
        ("{dotted}", False),
        ("{dotted}.gz", True),
        ("MNIST/raw/{name}", False),
        ("raw/{name}.gz", True),
        ("mnist/{name}.gz", True),
        ("{name}/{name}", False),
        ("{name}/{dotted}", False),
    ],
)
def test_the_names_and_folders_that_people_have(tmp_path, pattern, packed):
    assert_holds_the_samples(MNIST(write(tmp_path, pattern=pattern, packed=packed)))


def test_train_chooses_the_split(tmp_path):
    test = {"t10k-images-idx3-ubyte": idx(IMAGES[:2]), "t10k-labels-idx1-ubyte": idx(LABELS[:2])}
    write(tmp_path, FILES | test)
    assert dl.create("mnist", root=str(tmp_path)).size() == 5
    assert dl.create("mnist", root=str(tmp_path), train=False).size() == 2


@pytest.mark.parametrize("index", [-1, 5])
def test_an_index_outside_is_refused(tmp_path, index):
    with pytest.raises(IndexError, match=f"index {index} "):
        MNIST(write(tmp_path)).next(np.array([0, index]))


def test_a_checkpoint_tells_look_alikes_apart(tmp_path):
    other = write(tmp_path / "other", FILES | {LABEL_FILE: idx(LABELS[::-1])})
    state = dl.Loader(MNIST(write(tmp_path))).state_dict()
    with pytest.raises(dl.ConfigError, match="fingerprint"):
        dl.Loader(MNIST(other)).load_state_dict(state)


BAD_IMAGES = {
    "empty": (b"", "cut off"),
    "half a header": (FILES[IMAGE_FILE][:10], "cut off"),
    "a byte short": (FILES[IMAGE_FILE][:-1], "cut off: 5 samples take 3936 bytes"),
    "a byte over": (FILES[IMAGE_FILE] + b"\0", "too long"),
    "half a gzip": (PACKED[:100], "cut off or damaged"),
    "damaged gzip": (PACKED[:50] + bytes(20) + PACKED[70:], "cut off or damaged"),
    "web page": (b"<!DOCTYPE html><title>403</title>", "not an IDX file of images.*DOCTYPE"),
    "labels": (FILES[LABEL_FILE], "not an IDX file of images"),
    "other shape": (idx(IMAGES[:, :8, :8]), r"shape \(8, 8\)"),
    "other count": (idx(IMAGES[:4]), f"4 images, but .*{LABEL_FILE} has 5 labels"),
}


@pytest.mark.parametrize(("content", "message"), BAD_IMAGES.values(), ids=BAD_IMAGES)
def test_a_bad_file_is_named(tmp_path, content, message):
    with pytest.raises(dl.ConfigError, match=message) as caught:
        MNIST(write(tmp_path, FILES | {IMAGE_FILE: content}))
    assert str(tmp_path / IMAGE_FILE) in str(caught.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(dl.ConfigError, match=f"no {LABEL_FILE} .*download") as caught:
        MNIST(write(tmp_path, {IMAGE_FILE: FILES[IMAGE_FILE]}))
    assert str(tmp_path) in str(caught.value)


class Mirrors(BaseHTTPRequestHandler):
    """The first part of the path says how the mirror behaves."""

    def do_GET(self):
        self.server.asked.append(self.path)
        _, manner, name = self.path.split("/")
        if manner == "gone":
            self.send_error(404)
            return
        good = self.server.files[name]
        body = {"other": gzip.compress(b"other"), "page": b"<html>"}.get(manner, good)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:20] if manner == "cut" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Mirrors) as server:

        def use(*manners):
            urls = [f"http://127.0.0.1:{server.server_port}/{manner}/" for manner in manners]
            monkeypatch.setattr(MNIST, "mirrors", urls)

        server.use, server.asked = use, []
        server.files = {f"{name}.gz": gzip.compress(content) for name, content in FILES.items()}
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in FILES.items()}
        monkeypatch.setattr(MNIST, "checksums", {**MNIST.checksums, **digests})
        monkeypatch.setenv("no_proxy", "*")
        use("good")
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_files_are_downloaded_once(tmp_path, server):
    root = tmp_path / "new" / "folder"
    for _ in range(2):
        assert_holds_the_samples(MNIST(root, download=True))
    assert server.asked == [f"/good/{IMAGE_FILE}.gz", f"/good/{LABEL_FILE}.gz"]
    assert {path.name: path.read_bytes() for path in root.iterdir()} == server.files


def test_only_missing_files_are_downloaded(tmp_path, server):
    write(tmp_path, {IMAGE_FILE: FILES[IMAGE_FILE]}, "MNIST/raw/{name}")
    assert_holds_the_samples(MNIST(tmp_path, download=True))
    assert server.asked == [f"/good/{LABEL_FILE}.gz"]


def test_the_next_mirror_is_tried(tmp_path, server):
    server.use("gone", "cut", "page", "other", "good")
    assert_holds_the_samples(MNIST(tmp_path, download=True))


@pytest.mark.parametrize(
    ("manner", "reason"),
    [("gone", "404"), ("cut", "IncompleteRead"), ("page", "Not a gzip"), ("other", "checksum")],
)
def test_a_failed_download_says_why_and_leaves_nothing(tmp_path, server, manner, reason):
    server.use(manner)
    with pytest.raises(dl.ServiceError, match=f"/{manner}/{IMAGE_FILE}.gz: .*{reason}"):
        MNIST(tmp_path, download=True)
    assert not list(tmp_path.iterdir())


def test_a_root_that_cannot_be_written_is_named(tmp_path, server):
    (tmp_path / "file").touch()
    with pytest.raises(dl.ConfigError, match=f"cannot write .*file/{IMAGE_FILE}"):
        MNIST(tmp_path / "file", download=True)
    assert not server.asked


def test_the_real_files_pass_the_checksums(tmp_path, server, corpus):
    server.files = {path.name: path.read_bytes() for path in (corpus / "mnist").glob("*.gz")}
    assert MNIST(tmp_path, train=False, download=True).size() == 10_000


def test_the_real_files_have_their_known_values(corpus):
    fields = MNIST(corpus / "mnist", train=False).next(np.arange(10_000))
    counts = [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]
    assert fields["label"][:10].tolist() == [7, 2, 1, 0, 4, 1, 4, 9, 5, 9]
    assert np.bincount(fields["label"]).tolist() == counts
    assert fields["data"].shape == (10_000, 1, 28, 28)
    assert fields["data"].mean() == pytest.approx(0.1325, abs=1e-4)
