"""`TFRecord`, against files that TensorFlow wrote and messages that are encoded here by hand."""

import gzip
import io
import json
import struct

import numpy as np
import pytest
from PIL import Image

import dataloader as dl
from dataloader.datasets import TFRecord
from dataloader.sources.files import ranged
from dataloader.sources.records import tfrecord
from tests.plan.stream.helpers import batches, column, loading
from tests.sources.test_records import write
from tests.support import digests

crc32c = pytest.importorskip("google_crc32c").value
# Written by tf.io.TFRecordWriter: a SequenceExample with the values that the first test expects.
BY_TENSORFLOW = bytes.fromhex(
    "74000000000000005f6773d20a410a170a056c6162656c120e1a0c0a0afdffffffffffffffff010a0d0a046e616d"
    "6512050a030a01610a170a0777656967687473120c120a0a080000003f00000040122f0a150a03696473120e0a05"
    "1a030a01070a051a030a01080a160a02787912100a061a040a0201020a061a040a020304a4b9c501"
)


def varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def part(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def feature(values):
    if values and isinstance(values[0], bytes):
        return part(1, b"".join(part(1, value) for value in values))
    return part(3, part(1, b"".join(map(varint, values))))


def example(steps=None, **features):
    def named(number, encoded):
        entries = (part(1, name.encode()) + part(2, each) for name, each in encoded.items())
        return part(number, b"".join(part(1, entry) for entry in entries))

    lists = {k: b"".join(part(1, feature(step)) for step in v) for k, v in (steps or {}).items()}
    return named(1, {k: feature(v) for k, v in features.items()}) + named(2, lists) * bool(lists)


def framed(records):
    def checked(data):
        crc = crc32c(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return b"".join(checked(struct.pack("<Q", len(each))) + checked(each) for each in records)


def numbered(numbers):
    return framed(example(label=[n]) for n in numbers)


def plain(samples):
    return [{k: v.tolist() if hasattr(v, "tolist") else v for k, v in s.items()} for s in samples]


def test_what_tensorflow_wrote(tmp_path):
    (sample,) = TFRecord(write(tmp_path / "a", BY_TENSORFLOW)).next(9)
    assert plain([sample]) == [
        {"label": -3, "name": b"a", "weights": [0.5, 2], "ids": [7, 8], "xy": [[1, 2], [3, 4]]}
    ]
    assert [sample[name].dtype for name in ("label", "weights")] == [np.int64, np.float32]


@pytest.mark.parametrize("name", ["example", "sequence_example"])
def test_corpus(corpus, name):
    samples = TFRecord(corpus / f"tfrecord/{name}.tfrecord").next(9)
    assert len(samples) == 4
    for n, sample in enumerate(plain(samples)):
        floats = list(range(10 * n, 10 * n + 10))
        assert (sample["x_float"], sample["x_byte"]) == (floats, b"test str")
        assert sample["x_int"] == [10 * value for value in floats]
        if name != "example":
            assert sample["x_float_seq"] == [floats] * len(sample["x_byte_seq"]) != []


def test_single_values_stack_and_lists_are_lists_in_every_record(tmp_path):
    Image.new("RGB", (6, 5)).save(png := io.BytesIO(), "PNG")
    ids = [[1], [2], [], [3, 4]]
    records = [example(image=[png.getvalue()], label=[n], ids=each) for n, each in enumerate(ids)]
    data = TFRecord(write(tmp_path / "a", framed([*records, example(image=[png.getvalue()])])))
    data = data.map(dl.transforms.Resize((4, 4), field="image")).map(dl.transforms.Pad("ids"))
    first, second, third = batches(data, 2)
    assert (first["image"].shape, first["label"].tolist()) == ((2, 4, 4, 3), [0, 1])
    assert (first["ids"].tolist(), second["ids"].tolist()) == ([[1], [2]], [[0, 0], [3, 4]])
    assert (third["label"], third["ids"].shape) == ([None], (1, 0))


def test_a_list_that_shows_itself_late_is_never_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(tfrecord, "SURVEYED", 2)
    path = write(tmp_path / "a", framed(example(ids=ids) for ids in ([1], [2], [3, 4])))
    with pytest.raises(dl.Error, match=r"record at byte \d+: the feature 'ids'.*lists=\['ids'\]"):
        batches(TFRecord(path).skip_errors(1), 3)
    assert plain(TFRecord(path, lists=["ids"]).next(3)) == [{"ids": v} for v in ([1], [2], [3, 4])]


def test_feature_lists_that_are_empty_ragged_or_named_as_the_context(tmp_path):
    full = example({"box": [[1, 2]], "ragged": [[1], [2, 3]], "id": [[5], [6]]}, id=[1])
    first, second = TFRecord(write(tmp_path / "a", framed([full, example(id=[2])]))).next(2)
    assert (first["box"].shape, second["box"].shape) == ((1, 2), (0, 2))
    assert [step.tolist() for step in first["ragged"]] == [[1], [2, 3]]
    assert (first["id"], first["feature_lists/id"].tolist()) == (1, [5, 6])


def test_a_length_that_looks_like_gzip(tmp_path):
    record = next(r for n in range(35_500, 35_615) if len(r := example(a=[bytes(n)])) == 0x8B1F)
    assert len(TFRecord(write(tmp_path / "a.gz", framed([record]))).next(9)) == 1


def test_a_bad_record_is_a_bad_sample(tmp_path):
    content = bytearray(numbered(range(4)) + framed([b"\xff not a message"]) + numbered([5]))
    content[len(numbered([0, 1])) - 5] ^= 1
    data = TFRecord(write(tmp_path / "a.tfrecord", content))
    with pytest.raises(dl.DataError, match=r"a\.tfrecord, the record at byte 34: its checksum"):
        batches(data, 8)
    assert column(batches(data.skip_errors(1), 8)) == [0, 2, 3, 5]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_file_is_a_damaged_shard(tmp_path, pack):
    content, each = numbered(range(3)), len(numbered([0]))
    wrong_length = content[: 2 * each] + b"\x01" + content[2 * each + 1 :]
    for damaged in [wrong_length, *(content[: 2 * each + n] for n in (1, 12, 20, each - 1))]:
        data = TFRecord(write(tmp_path / "a.tfrecord", pack(damaged)))
        with pytest.raises(dl.DataError, match=rf"a\.tfrecord' at byte {2 * each}.*max_shards"):
            batches(data.skip_errors(), 8)
        assert column(batches(data.skip_errors(max_shards=1), 8)) == [0, 1]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_it_resumes_at_a_byte(tmp_path, pack, monkeypatch):
    first, second = (TFRecord(write(tmp_path / "a", pack(numbered(range(9))))) for _ in "12")
    first.next(5)
    starts, original = [], ranged.Local._range
    monkeypatch.setattr(ranged.Local, "_range", lambda *a: starts.append(a[1]) or original(*a))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert [sample["label"] for sample in second.next(9)] == [5, 6, 7, 8]
    assert min(starts) == (len(numbered(range(5))) if pack is bytes else 0)


def test_workers_give_the_same_batches_and_sizes_a_length(tmp_path):
    for shard in range(3):
        records = (example(label=[n], a=[1], b=[2], c=[3]) for n in range(shard, 30, 3))
        write(tmp_path / f"{shard}.tfrecord", framed(records))
    data = dl.create("tfrecord", paths=tmp_path, sizes=10)
    with loading(data, 4, shuffle=True) as alone, loading(data, 4, None, 2, shuffle=True) as loader:
        assert len(loader) == 8
        assert digests(loader) == digests(alone)


@pytest.mark.parametrize("remote", [False, True])
def test_a_tfds_folder(tmp_path, remote):
    tensor = {"tensor": {"dtype": "int64", "encoding": "none", "shape": {"dimensions": ["-1"]}}}
    features = {"ids": tensor, "label": {"classLabel": {}}, "objects": {"sequence": {}}}
    record = example(label=[1], ids=[2], **{"objects/area": [3]})
    files = {
        "toy-train.tfrecord-00000-of-00002": framed([record] * 2),
        "toy-train.tfrecord-00001-of-00002": framed([record]),
        "features.json": json.dumps({"featuresDict": {"features": features}}).encode(),
        "dataset_info.json": b'{"splits": [{"name": "train", "shardLengths": ["2", "1"]}]}',
        "label.labels.txt": b"no\nyes\n",
    }
    folder = f"memory://{tmp_path}" if remote else str(tmp_path)
    system, path = pytest.importorskip("fsspec").core.url_to_fs(folder)
    system.pipe({f"{path}/{name}": content for name, content in files.items()})
    assert TFRecord(folder).size() == 3
    (batch,) = batches(TFRecord(folder), 3)
    assert plain([batch]) == [{"ids": [[2]] * 3, "label": [1] * 3, "objects/area": [[3]] * 3}]
    system.rm(f"{path}/features.json")
    assert TFRecord(folder).next(1)[0]["ids"].shape == ()


def test_a_misspelt_list_is_told_of(tmp_path, caplog):
    path = write(tmp_path / "a", framed([example({"ids": [[1]]}, **{"box/x": [1]})]))
    TFRecord(path, lists=["box", "box/x", "ids"])
    assert not caplog.text
    TFRecord(path, lists="bo")
    assert "lists= names 'bo', but the first records have only ['box/x', 'ids']" in caplog.text


def test_a_serialised_tensor_is_no_empty_sample(tmp_path):
    tensor = bytes.fromhex("0803120412020801220400000000")  # tf.io.serialize_tensor([0])
    with pytest.raises(dl.DataError, match="no Example or SequenceExample"):
        TFRecord(write(tmp_path / "a", framed([tensor]))).next(1)
    assert TFRecord(write(tmp_path / "a", framed([example()]))).next(1) == [{}]
