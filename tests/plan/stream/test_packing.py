"""Packed rows, against a model in plain Python."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dataloader as dl
from dataloader.datasets import from_generator
from tests.plan.stream.helpers import batches, column, document
from tests.support import Numbers, Shards


def packed(documents, length, **options):
    data = from_generator(lambda: documents).pack(length, **options).interleave(lanes=1)
    found = batches(data, 3)
    assert all(array.dtype == np.int64 for name, array in found[0].items() if name != "weight")
    return {name: column(found, name) for name in found[0]}


def model(documents, length, eos, pad):
    tokens = [(number, token) for number, ids in enumerate(documents) for token in ids + eos]
    rows = {"input_ids": [], "position_ids": [], "segment_ids": []}
    for start in range(0, len(tokens), length):
        numbers, ids = zip(*tokens[start : start + length], strict=True)
        room = length - len(ids)
        rows["input_ids"].append([*ids, *[pad] * room])
        rows["position_ids"].append(
            [at - numbers.index(n) for at, n in enumerate(numbers)] + [0] * room
        )
        rows["segment_ids"].append(
            [len(set(numbers[: at + 1])) for at in range(len(ids))] + [0] * room
        )
    return rows


DOCUMENTS = st.lists(st.lists(st.integers(1, 9), max_size=12), max_size=80).filter(any)


@given(DOCUMENTS, st.integers(1, 40), st.sampled_from([None, 77]))
def test_rows_are_the_models(documents, length, eos):
    rows = packed([{"input_ids": ids} for ids in documents], length, eos=eos, pad=-1)
    assert rows == model(documents, length, [eos] * bool(eos), -1)


def segments(rows):
    for ids, positions, numbers in zip(*rows.values(), strict=True):
        assert numbers == sorted(filter(None, numbers)) + [0] * numbers.count(0)
        for number in set(numbers) - {0}:
            places = [at for at, each in enumerate(numbers) if each == number]
            assert [positions[at] for at in places] == list(range(len(places)))
            yield [ids[at] for at in places]


@given(DOCUMENTS, st.integers(13, 40))
def test_without_splitting_documents_stay_whole(documents, length):
    rows = packed([{"input_ids": ids} for ids in documents], length, eos=77, split=False)
    assert sorted(segments(rows)) == sorted([*ids, 77] for ids in documents)


@pytest.mark.parametrize("split", [True, False])
def test_fields_of_the_same_length_go_along(split):
    documents = [
        {
            "ids": [1, 2, 3],
            "labels": [-100, 2, 3],
            "weight": [0.5] * 3,
            "text": "abc",
            "tags": [1],
            "n": 1,
        },
        {"ids": [4], "labels": [4], "weight": [2.0], "text": "d", "tags": [], "n": 2},
    ]
    assert packed(documents, 7, field="ids", eos=9, split=split, pad={"labels": -100}) == {
        "ids": [[1, 2, 3, 9, 4, 9, 0]],
        "labels": [[-100, 2, 3, -100, 4, -100, -100]],
        "weight": [[0.5, 0.5, 0.5, 0, 2, 0, 0]],
        "position_ids": [[0, 1, 2, 3, 0, 1, 0]],
        "segment_ids": [[1, 1, 1, 1, 2, 2, 0]],
    }


@pytest.mark.parametrize("split", [True, False])
def test_every_token_comes_once_from_many_lanes(split):
    found = batches(
        Shards([900, 500, 700]).map(document).pack(16, split=split, pad=-1), 8, shuffle=True
    )
    labels = [*range(900), *range(1000, 1500), *range(2000, 2700)]
    tokens = np.concatenate([document({"label": label})["input_ids"] for label in labels])
    ids = np.ravel(column(found, "input_ids"))
    assert np.sort(ids[ids >= 0]).tolist() == tokens.tolist()


@pytest.mark.parametrize(("split", "most"), [(True, 0.01), (False, 0.03)])
def test_padding_is_small(split, most):
    lengths = np.random.default_rng(0).lognormal(5.5, 0.9, 9000).astype(int).clip(1, 1024)
    data = Numbers(9000, 1).map(lambda s: {"input_ids": np.ones(lengths[s["label"]], int)})
    found = batches(data.pack(1024, split=split), 8, shuffle=True)
    assert np.mean([np.mean(batch["segment_ids"] == 0) for batch in found]) < most


def test_a_long_document_is_laid_out_in_parts():
    ids = np.arange(1_000_001, dtype=np.int32)
    found = batches(from_generator(lambda: [{"input_ids": ids}]).pack(1000), 100)
    assert np.array_equal(np.concatenate([b["input_ids"] for b in found]).ravel()[: len(ids)], ids)


@pytest.mark.parametrize(
    ("sample", "options", "message"),
    [
        ({"input_ids": [1] * 9}, {"split": False}, "9 tokens.*split=True.*filter"),
        ({"input_ids": [1] * 8}, {"split": False, "eos": 1}, "9 tokens with eos"),
        ({"input_ids": "text"}, {}, "Tokenize"),
        ({"input_ids": [0.5]}, {}, "list of integers"),
        ({"input_id": [1]}, {}, "no field 'input_ids'.*did you mean"),
        ({"input_ids": [1], "labels": [1, 2]}, {"pad": {"labels": -100}}, "'labels' must be"),
    ],
)
def test_a_bad_document_is_named_or_dropped(sample, options, message):
    good = {"input_ids": [5], "labels": [5]}
    data = from_generator(lambda: [good, sample, good]).pack(8, **options).interleave(lanes=1)
    with pytest.raises(
        dl.DataError, match=f"pack failed on input 1 of parallel sequence 0 .{{'input_id.*{message}"
    ):
        batches(data)
    assert column(batches(data.skip_errors()), "input_ids")[0].count(5) == 2


def test_the_first_documents_decide_which_fields_go_along():
    documents = [{"input_ids": [1] * (3 + (n >= 256)), "box": [0] * 4} for n in range(300)]
    assert list(packed(documents, 8)) == ["input_ids", "position_ids", "segment_ids"]
    with pytest.raises(dl.DataError, match=r"'box' must be.*as in other documents.*remove it"):
        packed(documents[256:] * 6 + documents, 8)


@pytest.mark.parametrize("at", [0, 290])
@pytest.mark.parametrize("odd", [{}, {"mask": [1]}, {"mask": None}])
def test_one_odd_document_is_bad_and_takes_no_field_from_the_others(at, odd):
    documents = [{"input_ids": [5, 6], "mask": [0, 1]} for _ in range(300)]
    documents.insert(at, {"input_ids": [7, 7]} | odd)
    data = from_generator(lambda: documents).pack(4).interleave(lanes=1)
    with pytest.raises(dl.DataError, match=f"input {at} of parallel sequence 0.*'mask' must be"):
        batches(data)
    assert column(batches(data.skip_errors(), 8), "mask") == [[0, 1, 0, 1]] * 150


def test_one_number_pads_only_the_tokens():
    rows = packed([{"input_ids": [5, 6], "mask": [1, 1]}], 4, eos=9, pad=9)
    assert (rows["input_ids"], rows["mask"]) == ([[5, 6, 9, 9]], [[1, 1, 0, 0]])


def test_sources_of_other_lengths_and_fields_can_be_mixed():
    plain = from_generator(lambda: [{"input_ids": [1, 2]}])
    labelled = from_generator(lambda: [{"input_ids": [3, 4], "labels": [3, 4]}])
    data = dl.datasets.mix({"a": plain.pack(2), "b": labelled.pack(2)}, [1, 1])
    absent, labels = batches(data, 2, 1)[0]["labels"]
    assert (absent, labels.tolist(), labels.dtype) == (None, [3, 4], np.int64)
    data = dl.datasets.mix({"a": plain.pack(2), "b": plain.pack(4)}, [1, 1])
    for field in "input_ids", "position_ids", "segment_ids":
        data = data.map(dl.transforms.Pad(field))
    assert batches(data, 2, 1)[0]["input_ids"].tolist() == [[1, 2, 0, 0], [1, 2, 1, 2]]


@pytest.mark.parametrize(("lanes", "told"), [(None, 1), (1, 0)])
def test_a_small_set_in_many_lanes_is_told_to_use_fewer(caplog, lanes, told):
    batches(Shards([200]).map(document).pack(64).interleave(lanes), 8)
    assert caplog.text.count("add .interleave(lanes=1)") == told


def test_text_is_not_taken_for_a_flag():
    with pytest.raises(dl.ConfigError, match="split must be True or False"):
        Shards([1]).pack(8, split="false")


@pytest.mark.parametrize("step", [16, 32])
@pytest.mark.parametrize("name", ["labels", "box"])
def test_a_field_is_not_chosen_or_dropped_on_one_documents_word(name, step):
    """The filter leaves one or two documents in a window, and the first is misleading."""

    def documents():
        for n in range(320):
            ids = [n + 1] * (5 if n else 4)
            yield {"input_ids": ids, name: {"labels": [1] * 5, "box": [0] * 4}[name]}

    kept = from_generator(documents).filter(lambda s: s["input_ids"][0] % step == 1)
    with pytest.raises(dl.DataError, match=f"'{name}' is as long.*only some.*pad=.*remove it"):
        batches(kept.pack(5).skip_errors().interleave(lanes=1))
    if name == "labels":
        found = batches(kept.pack(5, pad={name: -100}).skip_errors().interleave(lanes=1))
        assert column(found, name) == [[1] * 5] * (320 // step - 1)
