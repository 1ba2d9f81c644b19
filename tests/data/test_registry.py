"""Building things by name."""

import pytest

import dataloader as dl
from dataloader.data import registry


@dl.register("registry-test")
def build(name, factor=2):
    return name * factor


def test_a_registered_factory_gets_the_parameters():
    assert dl.create("registry-test", name="a", factor=3) == "aaa"
    assert build("a") == "aa"


@pytest.mark.parametrize(
    ("name", "params", "kind"),
    [
        ("arrays", {"data": [1]}, dl.datasets.Arrays),
        ("normalize", {"mean": 0, "std": 1}, dl.transforms.Normalize),
        ("pad", {}, dl.transforms.Pad),
        ("random", {"size": 3}, dl.RandomSampler),
        ("sequential", {"size": 3}, dl.SequentialSampler),
        ("dataloader.transforms:Pad", {}, dl.transforms.Pad),
    ],
)
def test_built_in_names_and_import_paths(name, params, kind):
    assert type(dl.create(name, **params)) is kind


def test_a_definition_may_be_run_again():
    for number in range(2):
        dl.register("registry-cell")(lambda number=number: number)
    assert dl.create("registry-cell") == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dl.create("normalise"), "did you mean 'normalize'"),
        (lambda: dl.create("normalize", mean=0, stdd=1), "did you mean 'std'"),
        (lambda: dl.create("normalize", mean=0), "missing.*'std'"),
        (lambda: dl.create("no_such_module:Thing"), "cannot load"),
        (lambda: dl.create("dataloader:Thing"), "cannot load"),
        (lambda: dl.register("pad")(build), "already names"),
        (lambda: dl.register(build), "needs a name"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(dl.ConfigError, match=message):
        call()


def test_a_user_keeps_a_name_that_became_built_in_later(monkeypatch):
    monkeypatch.setattr(registry, "_factories", {})
    assert registry.find("text") is dl.datasets.Text
    dl.register("text")(str)
    assert registry.find("text") is str
