"""Programs are written against these names, so none may go, and no argument may move.

`python -m tests.test_public_names` records additions.
"""

import importlib
import inspect
import json
from pathlib import Path

import pytest

from dataloader.cli.main import main

RECORD = Path(__file__).parent / "fixtures/public-names.json"
MODULES = ["", ".datasets", ".transforms", ".samplers", ".iterators", ".torch"]


def arguments(thing):
    """Positional ones as "0:name", the others by name."""
    if not callable(thing) or (inspect.isclass(thing) and not ours(thing.__init__)):
        return []
    given = inspect.signature(thing).parameters.values()
    return [p.name if p.kind is p.KEYWORD_ONLY else f"{n}:{p.name}" for n, p in enumerate(given)]


def ours(member):
    member = getattr(member, "fget", member)
    return getattr(member, "__module__", "").startswith("dataloader")


def public_names():
    names = {}
    for module in (importlib.import_module(f"dataloader{suffix}") for suffix in MODULES):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            made_for_you = name in ("Service", "RayWorkers")
            names[path] = [] if made_for_you else arguments(thing)
            for base in reversed(thing.__mro__) if inspect.isclass(thing) else ():
                inherited = base is not thing and base.__name__ != "Dataset"
                if inherited or (base is not thing and module.__name__ != "dataloader"):
                    continue
                for attribute, member in vars(base).items():
                    if not attribute.startswith("_") and ours(member):
                        names[f"{path}.{attribute}"] = arguments(member)
    for name, command in main.commands.items():
        names[f"dataloader {name}"] = [flag for option in command.params for flag in option.opts]
    return {name: " ".join(given) for name, given in names.items()}


def test_the_public_names_are_the_recorded_ones():
    pytest.importorskip("torch")
    assert public_names() == json.loads(RECORD.read_text())


if __name__ == "__main__":
    RECORD.write_text(json.dumps(public_names(), indent=1, sort_keys=True) + "\n")
