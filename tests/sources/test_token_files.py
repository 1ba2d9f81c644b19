"""`Tokens` over the files of llm.c, Megatron, Dolma and nanoGPT."""

import csv
import gzip
import pickle
import struct

import numpy as np
import pytest

import dataloader as dl
from dataloader.datasets import Tokens, from_generator
from tests.plan.stream.helpers import batches
from tests.sources.test_records import everything, takes_an_old_state, write

EOS = 9
DOCUMENTS = [list(range(100 * n, 100 * n + size)) for n, size in enumerate([3, 7, 1, 20, 4, 6], 1)]


def write_llmc(path, tokens, magic=20240520, dtype="<u2"):
    header = struct.pack("<3i", magic, 1, len(tokens)).ljust(1024, b"\0")
    return write(path, header + np.array(tokens, dtype).tobytes())


def write_megatron(prefix, documents, dtype="<u2", sentence=1000):
    """Each document is cut into sequences of at most `sentence` tokens."""
    cut = [[each[at : at + sentence] for at in range(0, len(each), sentence)] for each in documents]
    lengths = np.array([len(part) for parts in cut for part in parts], "<i4")
    pointers = (lengths.cumsum(dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    firsts = np.cumsum([0, *map(len, cut)], dtype="<i8")
    head = struct.pack("<QBQQ", 1, {"<u2": 8, "<i4": 4}[dtype], len(lengths), len(firsts))
    arrays = b"".join(each.tobytes() for each in (lengths, pointers, firsts))
    write(prefix.with_suffix(".idx"), b"MMIDIDX\0\0" + head + arrays)
    return write(prefix.with_suffix(".bin"), np.concatenate(documents).astype(dtype).tobytes())


def tokens_of(*arguments, **options):
    got = everything(Tokens(*arguments, length=1, **options))
    assert list(got) == ["data", "label"]
    return [*got["data"].ravel(), got["label"][-1, 0]]


@pytest.mark.parametrize(("magic", "dtype"), [(20240520, "<u2"), (20240801, "<u4")])
def test_llmc(tmp_path, magic, dtype):
    tokens = [5, np.iinfo(dtype).max, 7]
    path = write_llmc(tmp_path / "a.bin", tokens, magic, dtype)
    assert tokens_of(path) == tokens_of(path, dtype=dtype) == tokens_of(path, offset=1024) == tokens
    assert "header for tokens" in takes_an_old_state(Tokens(path, 1))
    with pytest.raises(dl.ConfigError, match=r"header for 3 tokens.*dtype= is wrong"):
        Tokens(path, 1, "int64")
    with pytest.raises(dl.ConfigError, match=r"a\.bin.*header for 3 tokens.*cut off"):
        Tokens(write(path, path.read_bytes()[:-4]), 1)


def test_a_header_of_ones_own(tmp_path):
    path = write(tmp_path / "a", b"own" + np.arange(4, dtype="<u4").tobytes())
    assert tokens_of(path, dtype="<u4", offset=3) == [0, 1, 2, 3]
    with pytest.raises(dl.ConfigError, match="none after offset=19"):
        Tokens(path, 1, offset=19)


@pytest.mark.parametrize("given", ["", "*", "c*.idx", "c", "c.bin", "c.idx", "c.{idx,bin}"])
def test_megatron_however_it_is_named(tmp_path, given):
    write_megatron(tmp_path / "c", [[70_000, 1], [2, 3]], "<i4")
    np.save(tmp_path / "c_train_indexmap_8ns_4sl_1234s_shuffle_idx.npy", np.arange(8))
    assert tokens_of(tmp_path / given) == [70_000, 1, 2, 3]


def test_old_states_of_megatron_files_go_on_where_they_were_read_rightly(tmp_path):
    narrow = write_megatron(tmp_path / "narrow", DOCUMENTS)
    wide = write_megatron(tmp_path / "wide", DOCUMENTS, "<i4")
    assert takes_an_old_state(Tokens(narrow, 4)) is True
    assert takes_an_old_state(Tokens(wide, 4, "uint32")) is True
    assert "as uint16" in takes_an_old_state(Tokens(wide, 4))
    assert "narrow.idx" in takes_an_old_state(Tokens(tmp_path / "narrow.*", 4))


def test_bad_megatron_files(tmp_path):
    path = write_megatron(tmp_path / "c", DOCUMENTS, "<i4")
    with pytest.raises(dl.ConfigError, match=r"holds int32 by its \.idx"):
        Tokens(path, 4, "uint16")
    with pytest.raises(dl.ConfigError, match=r"c\.bin' has 160 bytes, but its .idx describes 164"):
        Tokens(write(path, path.read_bytes()[:-4]), 4)
    content = (index := tmp_path / "c.idx").read_bytes()
    for size in 5, 30, 60, len(content) - 1:
        write(index, content[:size])
        with pytest.raises(dl.ConfigError, match=r"c\.idx' is cut off"):
            Tokens(path, 4)


@pytest.mark.parametrize("kind", ["raw", "index", "index without eos"])
@pytest.mark.parametrize("length", [1, 4, 8])
def test_boundaries_are_those_of_pack(tmp_path, kind, length):
    eos = None if "without" in kind else EOS
    for name in "ab":
        write_megatron(
            tmp_path / name, [each + [EOS] * bool(eos) for each in DOCUMENTS], sentence=3
        )
        if kind == "raw":
            (tmp_path / f"{name}.idx").unlink()
    texts = from_generator(lambda: ({"input_ids": each} for each in DOCUMENTS))
    (packed,) = batches(texts.pack(length, eos=eos).interleave(lanes=1), 64)
    data = Tokens(tmp_path, length, eos=EOS)
    rows = np.random.default_rng(0).integers(data.size(), size=99)
    got = data.next(rows)
    got["input_ids"] = got["data"]
    for name in "input_ids", "position_ids", "segment_ids":
        expected = packed[name][rows % (data.size() // 2)]
        np.testing.assert_array_equal(got[name], expected, strict=True)


def test_an_eos_that_cannot_occur_is_refused(tmp_path):
    with pytest.raises(dl.ConfigError, match="eos=128001 cannot occur"):
        Tokens(write(tmp_path / "a.bin", bytes(40)), 4, eos=128_001)
    with pytest.raises(dl.ConfigError, match="eos=128001 cannot occur"):
        Tokens(write_megatron(tmp_path / "c", DOCUMENTS), 4, eos=128_001)


@pytest.mark.parametrize("given", ["", "*"])
@pytest.mark.parametrize(("lost", "told"), [("b.bin", "is missing"), ("b.idx", "has no Megatron")])
def test_an_incomplete_megatron_folder(tmp_path, given, lost, told):
    for name in "abc":
        write_megatron(tmp_path / name, DOCUMENTS)
    (tmp_path / lost).unlink()
    with pytest.raises(dl.ConfigError, match=rf"b\.bin' {told}"):
        Tokens(tmp_path / given, 4)


@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
def test_small_ids_have_the_width_that_dolmas_listing_proves(tmp_path, dtype):
    np.array(tokens := [0, 3, 1, 2] * 10, dtype).tofile(tmp_path / "a.npy")
    with pytest.raises(dl.ConfigError, match="states no type"):
        Tokens(tmp_path, 4)
    write(tmp_path / "a.csv.gz", gzip.compress(b"0,40,a,a.jsonl,1\n"))
    assert tokens_of(tmp_path) == tokens


@pytest.mark.parametrize("width", [2, 4])
def test_a_datatrove_folder(tmp_path, width):
    np.arange(300, 340, dtype=f"<u{width}").tofile(path := tmp_path / "000.ds")
    np.array([10, 40], "<u8").tofile(tmp_path / "000.ds.index")
    write(tmp_path / "000.ds.loss", b"\1" * 40)
    write(tmp_path / "000.ds.metadata", b"gpt2|%d\n40\n40.0 T" % width)
    assert tokens_of(tmp_path) == list(range(300, 340))
    assert (takes_an_old_state(Tokens(path, 4)) is True) == (width == 2)


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_a_dolma_folder(tmp_path, dtype):
    tokens = np.arange(60_000, 60_040)
    tokens.astype(dtype).tofile(path := tmp_path / "part-0-00000.npy")
    assert tokens_of(path, dtype=dtype) == list(tokens)
    if dtype == "uint32":
        with pytest.raises(dl.ConfigError, match='dtype="uint32"'):
            Tokens(path, 4)
    with gzip.open(tmp_path / "part-0-00000.csv.gz", "wt") as file:
        csv.writer(file).writerows([(0, 30, "a", "a.jsonl", 1), (30, 40, "b", "a.jsonl", 2)])
    assert tokens_of(tmp_path) == list(tokens)


def test_wide_tokens_read_as_narrow_ones_are_told_of(tmp_path, caplog):
    np.arange(100, 140, dtype="<u4").tofile(path := tmp_path / "a.bin")
    assert Tokens(path, 4, "uint16").size() == 19
    assert not caplog.text
    assert Tokens(path, 4).size() == 19
    assert 'dtype="uint32"' in caplog.text


def test_a_nanogpt_folder(tmp_path):
    np.arange(9, dtype=np.uint16).tofile(tmp_path / "train.bin")
    write(tmp_path / "meta.pkl", pickle.dumps({"vocab_size": 9}))
    for name in "input.txt", "prepare.py", "readme.md", "tokenizer.model":
        write(tmp_path / name, b"words")
    assert tokens_of(tmp_path) == list(range(9))


@pytest.mark.parametrize("given", ["*_document", "{a,b}_document", "[ab]_document", "*.bin"])
def test_a_pattern_of_megatron_prefixes(tmp_path, given, caplog):
    write_megatron(tmp_path / "a_document", [[70_000, 1]], "<i4")
    write_megatron(tmp_path / "b_document", [[2, 3]], "<i4")
    assert everything(Tokens(tmp_path / given, 1))["data"].tolist() == [[70_000], [2]]
    assert not caplog.text


def test_a_lost_megatron_file_that_a_pattern_hides_is_warned_of(tmp_path, caplog):
    write_megatron(tmp_path / "a", [[1, 2]])
    write_megatron(tmp_path / "b", [[3, 4]]).unlink()
    assert tokens_of(tmp_path / "*.bin") == [1, 2]
    assert "b.bin' is missing" in caplog.text
