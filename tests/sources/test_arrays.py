"""`datasets.Arrays`."""

import numpy as np
import pytest

import dataloader as dl
from dataloader.datasets import Arrays

TABLE = np.arange(20 * 1024, dtype=np.int32).reshape(20, 1024)


@pytest.mark.parametrize("workers", [0, 2])
def test_every_kind_of_array_gives_its_rows(tmp_path, workers):
    np.save(path := tmp_path / "table.npy", TABLE)
    mapped = np.load(path, mmap_mode="r")
    arrays = {
        "memory": TABLE,
        "mapped": mapped,
        "part_of_a_map": mapped[::-1, 3:9],
        "strided": TABLE[:, ::2],
        "fortran": np.asfortranarray(TABLE),
        "big_endian": TABLE.astype(">i4"),
        "no_columns": TABLE[:, :0],
        "flags": TABLE[:, 0] % 3 == 0,
    }
    data = Arrays(path=path, text=str(path), **arrays)
    with dl.Loader(data, 8, shuffle=True, workers=workers) as loader:
        batches = list(loader)
    assert sorted(np.concatenate([batch.index for batch in batches])) == list(range(20))
    for batch in batches:
        for name, array in {"path": TABLE, "text": TABLE, **arrays}.items():
            np.testing.assert_array_equal(batch[name], array[batch.index], strict=True)


def test_strings_and_bytes_come_as_lists():
    fields = {"name": ["a", "bc"], "raw": [b"a\0", b"\0\0\0"]}
    with dl.Loader(Arrays(**fields), 2, workers=0) as loader:
        assert loader.peek() == fields


def test_a_transform_that_works_in_place_does_not_change_the_dataset():
    def double(fields):
        fields["data"] *= 2
        return fields

    with dl.Loader(Arrays(data=[1, 2]).map_batches(double), 2, workers=0) as loader:
        assert [batch["data"].tolist() for _ in range(2) for batch in loader] == [[2, 4]] * 2


def test_no_rows_give_no_batches():
    with dl.Loader(Arrays(data=TABLE[:0]), 2, workers=0) as loader:
        assert (len(loader), list(loader)) == (0, [])


@pytest.mark.parametrize("index", [-1, 20])
def test_an_index_out_of_range_is_not_clipped(index):
    with pytest.raises(IndexError, match=f"index {index} is outside"):
        Arrays(data=TABLE).next(np.array([0, index]))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "one or more fields"),
        ({"a": [1], "b": [1, 2]}, "'a': 1, 'b': 2"),
        ({"a": 3}, "one row per sample"),
        ({"a": [[1], [1, 2]]}, "'a' is not an array"),
    ],
)
def test_mistakes(fields, message):
    with pytest.raises(dl.ConfigError, match=message):
        Arrays(**fields)


@pytest.mark.parametrize("kept", [None, 0, 20, 1000])
def test_a_missing_or_cut_off_file_is_named(tmp_path, kept):
    np.save(whole := tmp_path / "whole.npy", TABLE)
    if kept is not None:
        (tmp_path / "bad.npy").write_bytes(whole.read_bytes()[:kept])
    with pytest.raises(dl.ConfigError, match=r"bad\.npy"):
        Arrays(data=tmp_path / "bad.npy")
