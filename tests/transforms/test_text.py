"""Tokenize, against Hugging Face's own calls."""

import importlib
import json
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import dataloader as dl
from dataloader.datasets import Arrays
from dataloader.transforms import Pad, Tokenize
from tests.plan.stream.helpers import batches
from tests.support import ROOT

TEXTS = ["Hello world", "", "naïve 東京 🙂", "a\n\n  b <|endoftext|>"]


@pytest.mark.parametrize("form", ["name", "file", "folder", "object", "transformers", "function"])
@pytest.mark.mostly_slow
def test_every_form_gives_the_tokenizers_ids(gpt2, form):
    from tokenizers import Tokenizer

    reference, given = Tokenizer.from_file(gpt2), Tokenizer.from_file(gpt2)
    given.enable_truncation(1)
    given.enable_padding(length=9)
    if form == "transformers":
        given = pytest.importorskip("transformers").PreTrainedTokenizerFast(tokenizer_file=gpt2)
    forms = {"name": "openai-community/gpt2", "file": gpt2, "folder": Path(gpt2).parent}
    tokenize = Tokenize((forms | {"function": reference.encode}).get(form, given), "body")
    (batch,) = batches(Arrays(body=TEXTS).map(tokenize).map(Pad("input_ids", lengths="n")), 4)
    assert batch["input_ids"].dtype == np.int64
    rows = [
        ids[:length].tolist() for ids, length in zip(batch["input_ids"], batch["n"], strict=True)
    ]
    assert rows == [reference.encode(text).ids for text in TEXTS]
    assert rows[0] == tokenize({"body": TEXTS[0]})["input_ids"].tolist() == [15496, 995]


def test_a_sample_that_is_no_text_fails_alone(gpt2):
    rows = [{"text": "a"}, {"text": None}, {"text": "b"}]
    data = dl.datasets.from_generator(lambda: rows).map(Tokenize(gpt2)).pack(2).interleave(lanes=1)
    with pytest.raises(dl.DataError, match=r"Tokenize failed on input 1 .*must be text, got None"):
        batches(data)
    assert batches(data.skip_errors())[0]["input_ids"].tolist() == [[64, 65]]


def test_a_lone_surrogate_is_the_replacement_character(gpt2):
    for tokenize in Tokenize(gpt2), Tokenize(lambda text: list(text.encode())):
        half, whole = (tokenize({"text": ["🙂", f"a {c}"]})["input_ids"] for c in "\ud83d\ufffd")
        assert [ids.tolist() for ids in half] == [ids.tolist() for ids in whole]


def test_a_state_is_refused_for_another_tokenizer(gpt2):
    from tokenizers import Tokenizer, normalizers

    other = Tokenizer.from_file(gpt2)
    other.normalizer = normalizers.Lowercase()
    first, second = (dl.Loader(Arrays(text=TEXTS).map(Tokenize(t)).pack(4)) for t in (gpt2, other))
    with pytest.raises(dl.ConfigError, match=r"verbs was 'Tokenize\("):
        second.load_state_dict(first.state_dict())


def test_what_is_no_tokenizer_is_refused(tmp_path):
    pytest.importorskip("tokenizers")
    (tmp_path / "a.json").write_text("{}")
    for given, message in (
        (tmp_path, "cannot load"),
        (tmp_path / "a.json", "cannot use"),
        (3, "got int"),
    ):
        with pytest.raises(dl.ConfigError, match=message):
            Tokenize(given)


def test_workers_tokenize_after_their_pool_has(gpt2, tmp_path, monkeypatch):
    """A module that encodes on import starts a thread in the pool, which no worker inherits."""
    (tmp_path / "encodes_on_import.py").write_text(
        "from tokenizers import Tokenizer\n"
        f"Tokenizer.from_file({gpt2!r}).encode_batch(['a', 'b'])\n"
        "def keep(batch):\n"
        "    return batch\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    keep = importlib.import_module("encodes_on_import").keep
    data = Arrays(text=["Hello world"] * 4).map(Tokenize(gpt2)).map_batches(keep)
    with dl.Loader(data, 4, workers=1) as loader:
        (batch,) = loader
        assert np.array_equal(batch["input_ids"], [[15496, 995]] * 4)


def test_a_second_tokenize_warns():
    data = Arrays(text=["a"], answer=["b"]).map(Tokenize(lambda text: [ord(text)]))
    with pytest.warns(UserWarning, match="'answer'.* replaces the input_ids"):
        batches(data.map(Tokenize(lambda text: [ord(text)], "answer")))


def test_masked_labels_are_not_padded_with_0_in_silence():
    rows = [{"input_ids": [5, 6], "labels": [-100, 6]}, {"input_ids": [7], "labels": [7]}]
    chats = dl.datasets.wrap(rows)
    padded = chats.map(Pad("input_ids"))
    with pytest.raises(dl.DataError, match=r"Pad\(field='labels', value=-100\)"):
        batches(padded, 2)
    for data, advice in [(padded.map(Pad("labels")), "value="), (chats.pack(4), "'labels': ")]:
        with pytest.warns(UserWarning, match=f"{advice}-100") as caught:
            batches(data, 1)
        assert len(caught) == 1
    # Warnings are errors here.
    batches(padded.map(Pad("labels", -100)), 2)
    batches(chats.pack(4, pad={"labels": -100}))
    batches(dl.datasets.wrap([np.array([-100, -3, 8], np.int16)]).map(Pad()))


def test_the_manuals_recipe_for_chats(gpt2, tmp_path, monkeypatch):
    from tokenizers import Tokenizer

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dl, "Loader", partial(dl.Loader, workers=0))
    with open("chats.jsonl", "w") as file:
        for n in range(400):
            said = {"user": "Go on. " * (n % 5), "assistant": f"Answer {n}"}
            messages = [{"role": role, "content": text} for role, text in said.items()]
            print(json.dumps({"messages": messages}), file=file)
    (recipe,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/text.md").read_text(), re.S)
    exec(recipe.replace('"openai-community/gpt2"', repr(gpt2)), names := {})
    decode = Tokenizer.from_file(gpt2).decode
    train, validation = (
        [decode(row[row >= 0].tolist()) for b in batches(names[part], 8) for row in b["labels"]]
        for part in ("train", "validation")
    )
    assert 0 < len(validation) < 12
    assert sorted(train + validation) == sorted(f"Answer {n}" for n in range(400))
