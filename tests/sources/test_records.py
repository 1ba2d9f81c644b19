"""LibSVM, RecordIO, WebDataset and Tokens, each against another reader or writer."""

import bz2
import gzip
import io
import lzma
import pickle
import struct
import tarfile
import tracemalloc

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

import dataloader as dl
from dataloader.datasets import LibSVM, RecordIO, Tokens, WebDataset
from tests.support import digests

MAGIC = bytes.fromhex("0a23d7ce")


def everything(dataset):
    return dataset.next(np.arange(dataset.size()))


def write(path, content):
    path.write_bytes(content)
    return path


def write_libsvm(path, rows, zero_based=False, **options):
    rng = np.random.default_rng(0)
    data = rng.normal(size=(rows, 6)) * (rng.random((rows, 6)) < 0.5)
    dump_svmlight_file(data, np.arange(rows), str(path), zero_based=zero_based, **options)
    return path


def write_recordio(path, records, index=True):
    """As MXNet's writer does it."""
    out, lines = bytearray(), []
    for key, record in enumerate(records):
        lines.append(f"{key}\t{len(out)}\n")
        cuts = [at for at in range(0, len(record), 4) if record[at : at + 4] == MAGIC]
        flags = [1, *[2] * (len(cuts) - 1), 3] if cuts else [0]
        for flag, start, stop in zip(flags, [-4, *cuts], [*cuts, len(record)], strict=True):
            part = record[start + 4 : stop]
            out += MAGIC + struct.pack("<I", flag << 29 | len(part)) + part + bytes(-len(part) % 4)
    if index:
        path.with_suffix(".idx").write_text("".join(lines))
    return write(path, out)


def images(count):
    return [struct.pack("<IfQQ", 0, n, n, 0) + b"image %d" % n for n in range(count)]


def tar_of(members):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return out.getvalue()


def pairs(numbers):
    return [(f"d.1/{n}.{ext}", b"%d" % n) for n in numbers for ext in ("cls", "seg.png")]


def samples_of(path, **options):
    dataset = WebDataset(path, **options)
    dataset.open(0)
    return dataset.next(10**6)


def takes_an_old_state(dataset):
    """True, or the reason why a state of version 1 is refused."""
    with dl.Loader(dataset, 1, workers=0) as loader:
        state = loader.state_dict() | {"version": 1}
        try:
            loader.load_state_dict(state)
        except dl.ConfigError as error:
            loader.load_state_dict(state, strict=False)
            return str(error)
    return True


def assert_as_sklearn(path):
    data, label = load_svmlight_file(str(path), dtype=np.float32)
    got = everything(LibSVM(path))
    np.testing.assert_array_equal(got["data"], data.toarray(), strict=True)
    np.testing.assert_array_equal(got["label"], label.astype(np.float32), strict=True)


@pytest.mark.parametrize("name", ["heart_scale", "svmlight_classification.txt"])
def test_libsvm_corpus(corpus, name):
    assert_as_sklearn(corpus / "libsvm" / name)


@pytest.mark.parametrize("zero_based", [False, True])
def test_libsvm_with_comments_and_queries(tmp_path, zero_based):
    path = write_libsvm(tmp_path / "a", 30, zero_based, comment="hi", query_id=np.arange(30) // 4)
    assert_as_sklearn(path)
    assert LibSVM(path).next(np.array([29, 0]))["qid"].tolist() == [7, 0]


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r", b" \n\n"])
def test_libsvm_as_editors_save_it(tmp_path, end):
    path = write(
        tmp_path / "a", end.join([b"\xef\xbb\xbf+1 2:5\t1:.5 # caf\xe9", b"-1", b"2 2:1e1"])
    )
    got = everything(LibSVM([path, path], features=4, zero_based=True))
    assert got["data"].tolist() == [[0, 0.5, 5, 0], [0] * 4, [0, 0, 10, 0]] * 2
    assert got["label"].tolist() == [1, -1, 2] * 2


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (b"# nothing\n", {}, "no rows"),
        (b"1\n2\n", {}, "no index:value"),
        (b"1 1:2\n\n1 1:2 3:", {}, "line 3.*'3:'"),
        (b"1 -1:2", {}, "line 1.*'-1:2'"),
        (b"1 1:0,5", {}, "line 1.*'1:0,5'"),
        (b"a,b\n1,2", {}, "line 1.*'a,b'"),
        (b"1 1:2 1:3", {}, "line 1.*twice"),
        (b"1 qid:1 1:2\n1 1:2", {}, "line 2.*qid"),
        (b"1 1:2\n1 0:2", {"zero_based": False}, "line 2.*zero_based=True"),
        (b"1 1:2\n1 9:2", {"features": 3}, "line 2.*features= to at least 9"),
    ],
)
def test_bad_libsvm(tmp_path, text, options, message):
    with pytest.raises(dl.ConfigError, match=f"bad.svm.*{message}"):
        LibSVM(write(tmp_path / "bad.svm", text), **options)


def test_libsvm_folders_of_spark_and_xgboost(tmp_path):
    write(tmp_path / "part-0.libsvm", b"1 1:2\n")
    write(tmp_path / "train.txt", b"2 1:3\n")
    for name, content in {"part-1.libsvm": b"", "_SUCCESS": b"", "README.md": b"# Data"}.items():
        write(tmp_path / name, content)
    assert takes_an_old_state(LibSVM(tmp_path)) is True
    write(tmp_path / "train.txt.group", b"7\n")
    assert everything(LibSVM(tmp_path))["label"].tolist() == [1, 2]
    assert "train.txt.group" in takes_an_old_state(LibSVM(tmp_path))


def test_recordio_corpus(corpus, tmp_path):
    path = corpus / "recordio/detection/val.rec"
    listed = [line.split("\t")[1:-1] for line in path.with_suffix(".lst").read_text().splitlines()]
    for each in (path, path.parent, write(tmp_path / "alone.rec", path.read_bytes())):
        got = everything(RecordIO(each))
        np.testing.assert_array_equal(got["label"], np.array(listed, np.float32), strict=True)
        assert [(jpeg[:2], jpeg[-2:]) for jpeg in got["data"]] == [(b"\xff\xd8", b"\xff\xd9")] * 4


@pytest.mark.parametrize("index", [False, True])
def test_recordio_puts_the_magic_back(tmp_path, index):
    records = [b"", MAGIC, b"abcd" + MAGIC * 2 + b"e", b"x" + MAGIC, b"abcd" + MAGIC]
    path = write_recordio(tmp_path / "a.rec", records, index)
    assert everything(RecordIO([path, path], header=False)) == {"data": records * 2}
    with pytest.raises(ValueError, match=r"a\.rec.*byte 0.*header=False"):
        everything(RecordIO(path))


def test_recordio_labels(tmp_path):
    got = everything(RecordIO(write_recordio(tmp_path / "a.rec", images(2))))
    assert (got["data"], got["label"].tolist()) == ([b"image 0", b"image 1"], [0, 1])
    ragged = [struct.pack(f"<IfQQ{n}f", n, 0, 0, 0, *[7] * n) + b"x" for n in (1, 2)]
    data = RecordIO(write_recordio(tmp_path / "b.rec", ragged)).map(dl.transforms.Pad("label"))
    assert everything(data)["label"].tolist() == [[7, 0], [7, 7]]


def test_recordio_follows_its_index_as_editors_save_it(tmp_path):
    path = write_recordio(tmp_path / "a.rec", images(3))
    write(tmp_path / "a.idx", b"\xef\xbb\xbf2\t80\r\n\r\n0 0\r\n1\t40")
    assert everything(RecordIO(path))["label"].tolist() == [2, 0, 1]


@pytest.mark.parametrize("listed", [[1, 2], [2, 0], [0, 1]])
def test_recordio_reads_only_what_its_index_lists(tmp_path, listed, caplog):
    path = write_recordio(tmp_path / "a.rec", images(3))
    (tmp_path / "a.idx").write_text("".join(f"key{n}\t{40 * n}\n" for n in listed))
    assert everything(RecordIO(path))["label"].tolist() == listed
    assert ("the index is cut off" in caplog.text) == (2 not in listed)
    assert takes_an_old_state(RecordIO(path)) is True


def test_recordio_damage_costs_one_record(tmp_path):
    content = write_recordio(path := tmp_path / "a.rec", images(4)).read_bytes()
    for at, message in (40, "no record starts at byte 40"), (44, "40 ends where no other starts"):
        data = RecordIO(write(path, content[:at] + b"\x18" + content[at + 1 :]))
        assert data.next(np.array([0, 2]))["label"].tolist() == [0, 2]
        with pytest.raises(ValueError, match=message):
            data.next(np.array([1]))


def faces(first_label):
    """Four images of two people, in the order in which InsightFace's face2rec writes them."""
    records = {
        key: struct.pack("<IfQQ", 0, (key - 1) // 2, key, 0) + b"jpg" for key in (1, 2, 3, 4)
    }
    for key, labels in {0: (first_label, 7), 5: (1, 3), 6: (3, 5)}.items():
        records[key] = struct.pack("<IfQQ2f", 2, 0, key, 0, *labels)
    return records


@pytest.mark.parametrize("lines", [None, 4, 7])
def test_an_insightface_folder_gives_its_images(tmp_path, lines, caplog):
    path = write_recordio(tmp_path / "train.rec", (records := faces(5)).values())
    offsets = (index := tmp_path / "train.idx").read_text().split()[1::2]
    listing = [f"{key}\t{at}\n" for key, at in zip(records, offsets, strict=True)]
    index.write_text("".join(listing[:lines])) if lines else index.unlink()
    for name in "property", "train.lst", "lfw.bin":
        write(tmp_path / name, b"2,112,112")
    got = everything(RecordIO(tmp_path))
    assert (got["data"], got["label"].tolist()) == ([b"jpg"] * 4, [0, 0, 1, 1])
    assert not caplog.text
    assert lines == 4 or "InsightFace" in takes_an_old_state(RecordIO(path))
    assert RecordIO(path, header=False).size() == (lines or 7)


@pytest.mark.parametrize("images", [2**24 + 2, 2**24 + 4])
def test_insightface_with_more_images_than_float32_counts(tmp_path, images):
    keys = [1, images - 2, images - 1, images, 0, images + 1, images + 2]
    path = write_recordio(tmp_path / "a.rec", faces(images + 1).values())
    offsets = (index := tmp_path / "a.idx").read_text().split()[1::2]
    index.write_text("".join(f"{key}\t{at}\n" for key, at in zip(keys, offsets, strict=True)))
    assert everything(RecordIO(path))["data"] == [b"jpg"] * 4


def test_records_that_all_have_only_labels_are_samples(tmp_path):
    records = [struct.pack("<IfQQ2f", 2, 0, key, 0, 3, key) for key in range(4)]
    assert RecordIO(write_recordio(tmp_path / "a.rec", records)).size() == 4


@pytest.mark.parametrize("index", [False, True])
def test_recordio_cut_anywhere(tmp_path, index):
    path = write_recordio(tmp_path / "a.rec", [b"abcde", b"abcd" + MAGIC + b"e"], index)
    content = path.read_bytes()
    for size in range(1, len(content)):
        if index or size != 16:  # without an index, that is a whole file of one record
            with pytest.raises(dl.ConfigError, match=rf"a\.rec.*byte {size}"):
                RecordIO(write(path, content[:size]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no record"),
        ("0\t0\n1\t40\n2\t8", "no record starts at byte 8,"),
        ("0\t0\n1\t40\n2\t84", "no record starts at byte 84"),
        ("0\t0\n0\t0", "twice"),
        ("0\t0\n1,40", "line 2"),
    ],
)
def test_bad_recordio_index(tmp_path, text, message):
    path = write_recordio(tmp_path / "a.rec", images(3))
    (tmp_path / "a.idx").write_text(text)
    with pytest.raises(dl.ConfigError, match=rf"a\.rec.*({message})"):
        everything(RecordIO(path))


@pytest.mark.parametrize("name", ["mpdata.tar", "sample.tgz", "testgz.tar"])
def test_webdataset_corpus(corpus, name):
    reference = pytest.importorskip("webdataset.tariterators")
    with (path := corpus / "webdataset" / name).open("rb") as file:
        files = reference.tar_file_expander([{"url": "", "stream": file}])
        expected = list(reference.group_by_keys(files))
    assert len(expected) > 10
    assert samples_of(path) == [{k: v for k, v in s.items() if k != "__url__"} for s in expected]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_webdataset_groups_members_of_joined_archives(tmp_path, pack, caplog):
    first = tar_of([("README", b"hi"), ("d.1/._0.cls", b"junk"), *pairs([0])])
    assert samples_of(write(tmp_path / "a", pack(first) + pack(tar_of(pairs([1]))))) == [
        {"__key__": f"d.1/{n}", "cls": b"%d" % n, "seg.png": b"%d" % n} for n in (0, 1)
    ]
    assert "README" in caplog.text


def test_webdataset_decodes_but_never_unpickles(tmp_path):
    def npy(array):
        np.save(out := io.BytesIO(), array)
        return out.getvalue()

    members = {"cls": b"3\n", "TXT": b"hi", "json": b"[1]", "npy": npy(5), "pkl": pickle.dumps(1)}
    path = write(tmp_path / "a.tar", tar_of((f"k.{ext}", data) for ext, data in members.items()))
    assert samples_of(path, decode=True) == [
        {"__key__": "k", "cls": 3, "txt": "hi", "json": [1], "npy": 5, "pkl": members["pkl"]}
    ]
    with pytest.raises(dl.DataError, match=r"k\.npy.*allow_pickle"):
        samples_of(write(path, tar_of([("k.npy", npy({}))])), decode=True)


def test_webdataset_decodes_all_as_the_library_does(tmp_path):
    reference = pytest.importorskip("webdataset")
    members = {"txt.gz": "a", "json.gz": {"a": 1}, "id": 3, "text": "b", "mp": [1], "bin.gz": b"x"}
    with reference.TarWriter(str(path := tmp_path / "a.tar")) as writer:
        writer.write({"__key__": "k", **members})
    assert samples_of(path, decode="all") == [{"__key__": "k", **members}]
    assert samples_of(path, decode=True) == samples_of(path)


def test_webdataset_passes_over_metadata_as_the_library_does(tmp_path):
    reference = pytest.importorskip("webdataset.tariterators")
    extra = ["__meta__/a.json", "__meta__", "__a.b__", "a/__b__/c.txt", "./__b__/c.txt", "__c.txt"]
    content = tar_of([*((name, b"{}") for name in extra), *pairs([0])])
    files = reference.tar_file_expander([{"url": "", "stream": io.BytesIO(content)}])
    path = write(tmp_path / "a.tar", content)
    keys = [sample["__key__"] for sample in samples_of(path)]
    assert keys == [sample["__key__"] for sample in reference.group_by_keys(files)]
    assert "__meta__/a.json" in takes_an_old_state(WebDataset(path))
    assert takes_an_old_state(WebDataset(write(path, tar_of(pairs([0]))))) is True


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_skipped_folder_in_a_later_shard(tmp_path, pack, caplog):
    skipped = [(f"{top}/{n}.jpg", b"") for top in ("__meta__", "__background__") for n in "12"]
    skipped.insert(0, ("__MACOSX/._1.jpg", b""))
    write(tmp_path / "a.tar", pack(tar_of(pairs([0]))))
    path = write(tmp_path / "b.tar", pack(tar_of([*pairs(range(5)), *skipped, *pairs([5])])))
    assert len(samples_of(path)) == 6
    (record,) = caplog.records
    assert "'__background__/1.jpg' is not read" in record.message
    assert "b.tar' for a sample" in takes_an_old_state(WebDataset(tmp_path))


@pytest.mark.parametrize(
    "reader",
    [
        dl.datasets.ImageFolder,
        dl.datasets.MNIST,
        LibSVM,
        RecordIO,
        lambda url: Tokens([url], 4),
        lambda url: dl.datasets.RawFile(url, [1]),
        lambda url: dl.datasets.Arrays(data=url),
    ],
)
def test_readers_of_local_files_refuse_a_url_as_it_was_given(reader):
    with pytest.raises(dl.ConfigError, match=r"^'memory://.*bucket/data.*must be local") as caught:
        reader("memory://me:secret@bucket/data?token=secret")
    assert "secret" not in str(caught.value)


def test_an_img2dataset_folder(tmp_path):
    for shard in range(2):
        write(tmp_path / f"0000{shard}.tar", tar_of(pairs([shard])))
        write(tmp_path / f"0000{shard}.parquet", b"PAR1")
        write(tmp_path / f"0000{shard}_stats.json", b"{}")
    with dl.Loader(WebDataset(tmp_path, decode=True), 4, workers=0) as loader:
        assert sorted(n for batch in loader for n in batch["cls"]) == [0, 1]


@pytest.mark.parametrize("codec", ["xz", "bz2"])
def test_tars_with_other_codecs_resume(tmp_path, codec):
    content = {"xz": lzma, "bz2": bz2}[codec].compress(tar_of(pairs(range(3))))
    first, second = (WebDataset(write(tmp_path / f"a.tar.{codec}", content), True) for _ in "12")
    assert first.next(1)[0]["cls"] == 0
    second.load_state_dict(first.state_dict())
    assert [sample["cls"] for sample in second.next(9)] == [1, 2]


def test_bad_webdataset(tmp_path):
    good = tar_of(pairs(range(2)))
    packed = gzip.compress(good)
    cut = [good[:size] for size in range(0, 4097, 128)] + [packed[:50], packed[:-3]]
    damaged = [good[:1024] + filler * 512 + good[1536:] for filler in (b"x", b"\0")]
    wrong = [packed[:-8] + bytes(8), b"<html>" * 200, tar_of(pairs([1, 1]))]
    for content in cut + damaged + wrong:
        with pytest.raises(dl.DataError, match=r"bad\.tar' at (its start|or after the member)"):
            samples_of(write(tmp_path / "bad.tar", content))


def test_webdataset_behind_a_url():
    system = pytest.importorskip("fsspec").filesystem("memory")
    system.pipe("/records/0.tgz", gzip.compress(tar_of(pairs([4]))))
    assert [sample["cls"] for sample in samples_of("memory://records/*.tgz")] == [b"4"]
    with pytest.raises(dl.ConfigError, match="must be local"):
        RecordIO("memory://records/0.tgz")
    system.rm("/records", recursive=True)


@pytest.mark.parametrize("dtype", [None, "uint8", "int32", ">u4"])
def test_token_windows(tmp_path, dtype):
    raw, saved = np.arange(200, 209).astype(dtype or "uint16"), np.arange(12)
    raw.tofile(tmp_path / "a.bin")
    np.save(tmp_path / "b.npy", saved.astype(raw.dtype))
    got = Tokens(tmp_path / "*", 4, dtype).next(np.array([3, 0, 2, 1]))
    expected = np.array([saved[4:8], raw[:4], saved[:4], raw[4:8]], np.int64)
    np.testing.assert_array_equal(got["data"], expected, strict=True)
    np.testing.assert_array_equal(got["label"], expected + 1, strict=True)


def test_more_token_files_than_may_be_open(tmp_path, monkeypatch):
    monkeypatch.setattr("dataloader.sources.files.mapped.MAX_OPEN", 2)
    for n in range(5):
        np.full(3, n, np.uint16).tofile(tmp_path / f"{n}.bin")
    assert everything(Tokens(tmp_path, 2))["data"].tolist() == [[n, n] for n in range(5)]


def test_bad_tokens(tmp_path):
    np.save(saved := tmp_path / "a.npy", np.arange(50))
    for path, options, message in [
        (write(tmp_path / "odd", bytes(21)), {}, "odd.*byte 21"),
        (write(tmp_path / "short", bytes(8)), {}, "short.*4 tokens"),
        (write(tmp_path / "text", b"words " * 20), {}, "text.*tokenize"),
        (write(tmp_path / "cut.npy", saved.read_bytes()[:-8]), {}, "cut.npy.*not a whole"),
        (saved, {"dtype": "uint16"}, "a.npy.*holds int64"),
        (tmp_path / "short", {"dtype": "float16"}, "integers"),
        (saved, {"dtype": "wide"}, "integer type"),
    ]:
        with pytest.raises(dl.ConfigError, match=message):
            Tokens(path, 4, **options)


def test_a_file_that_shrinks_is_named(tmp_path):
    copy = pickle.loads(pickle.dumps(Tokens(write(tmp_path / "a.bin", bytes(40)), 4)))
    write(tmp_path / "a.bin", bytes(20))
    with pytest.raises(dl.ConfigError, match=r"a\.bin.*20 bytes, but had 40"):
        everything(copy)


@pytest.mark.parametrize("build", [LibSVM, RecordIO, lambda path: Tokens(path, 4)])
def test_missing_empty_and_wrong_files(tmp_path, build):
    wrong = {"empty": b"", "page": b"<html>" * 20, "a.gz": gzip.compress(b"1 1:1\n")}
    for path in [tmp_path / "missing", *(write(tmp_path / k, v) for k, v in wrong.items())]:
        with pytest.raises(dl.ConfigError, match=path.name):
            build(path)


def built(name, folder, count):
    """A dataset of `count` samples, and a function that gives their numbers in a batch."""
    if name == "libsvm":
        return dl.create(name, path=write_libsvm(folder / "a", count)), lambda b: b["label"]
    if name == "recordio":
        path = write_recordio(folder / "a.rec", images(count))
        return dl.create(name, path=path), lambda b: b["label"]
    if name == "tokens":
        np.arange(2 * count + 1, dtype=np.uint16).tofile(folder / "a")
        return dl.create(name, paths=folder / "a", length=2), lambda b: b["data"][:, 0] // 2
    for shard in range(3):
        write(folder / f"0{shard}.tar", tar_of(pairs(range(shard, count, 3))))
    return dl.create(name, paths=f"{folder}/{{00..02}}.tar", decode=True), lambda b: b["cls"]


@pytest.mark.filterwarnings("ignore:.*serve")
@pytest.mark.parametrize("name", ["libsvm", "recordio", "tokens", "webdataset"])
def test_workers_ranks_and_resumes(tmp_path, name):
    dataset, numbers = built(name, tmp_path, 43)

    def loader(workers=0, **options):
        return dl.Loader(dataset, 4, shuffle=True, workers=workers, **options)

    with loader() as inline, loader() as stopped, loader(2) as resumed:
        expected, batches = digests(inline, 2), iter(stopped)
        assert len([next(batches) for _ in range(3)]) == 3
        resumed.load_state_dict(stopped.state_dict())
        assert digests(resumed, 2) == expected[3:]
    seen = []
    for rank in range(3):
        with loader(rank=rank, world_size=3) as part:
            seen += [n for batch in part for n in numbers(batch)[: batch.size - batch.pad]]
    assert sorted(seen) == list(range(43))


def test_memory_does_not_follow_a_shard(tmp_path):
    def peak(count):
        dataset = WebDataset(write(tmp_path / "a.tar", tar_of(pairs(range(count)))))
        dataset.open(0)
        tracemalloc.start()
        try:
            assert sum(map(len, iter(lambda: dataset.next(10), []))) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(50) * 2 > peak(500)
