"""The manual's `python` blocks run, and its links lead somewhere.

A page's blocks run in order, as one script in an empty folder. The README's are a script each.
A block marked `py` is a fragment, or needs something that a test does not have, and is not run.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from importlib.resources import files
from importlib.util import find_spec

import pytest

import dataloader as dl
from dataloader.data import registry
from tests.support import ROOT

README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


def scripts(page):
    return [text for language, text in BLOCK.findall(page.read_text()) if language == "python"]


def file_name(block):
    """A block that is to be saved starts with its name, as a comment."""
    return block.splitlines()[0].removeprefix("# ")


def prose(page):
    return BLOCK.sub("", page.read_text())


def code_words(page):
    return set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", prose(page)))))


@pytest.fixture
def run(request, tmp_path, address):
    """Runs a script in the test's folder, and returns what it printed."""

    def run(script, *arguments, name="page.py"):
        if "torchvision" in script and not find_spec("torchvision"):
            pytest.skip("needs torchvision: see `make test-vision`")
        if "openai-community/gpt2" in script:
            request.getfixturevalue("gpt2")  # which skips if the Hub cannot be reached
        (tmp_path / name).write_text(script)
        result = subprocess.run(
            [sys.executable, name, *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(ROOT), "DATALOADER_ADDRESS": address},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


@pytest.mark.parametrize(
    "page", [page for page in MANUAL if scripts(page) and page != TUTORIAL], ids=lambda p: p.name
)
def test_examples_run(page, run):
    # The blocks have no main guard, which the drop-in's workers need unless they are forked.
    run("\n".join(["import multiprocessing as mp; mp.set_start_method('fork')", *scripts(page)]))


@pytest.mark.slow
def test_the_tutorial_runs_with_its_config_and_commands(run, tmp_path):
    lines = ["import atexit, subprocess"]
    for language, text in BLOCK.findall(TUTORIAL.read_text()):
        if language == "python":
            lines.append(text)
        elif language == "toml":
            (tmp_path / file_name(text)).write_text(text)
        for arguments in map(shlex.split, re.findall(r"^dataloader (.*)", text, re.M)):
            command = [sys.executable, "-m", "dataloader.cli.main", *arguments]
            if arguments[0] in ("serve", "worker"):  # the reader gives these a terminal each
                lines.append(f"terminal = subprocess.Popen({command})")
                lines.append("atexit.register(lambda p=terminal: (p.terminate(), p.wait()))")
            else:
                lines.append(f"subprocess.run({command}, check=True)")
    assert "Reproducible" in run("\n".join(lines))


def run_job(run, name, *arguments):
    jobs = {file_name(script): script for script in scripts(README)}
    assert list(jobs) == ["images.py", "text.py", "train.py"], "each job needs a test"
    return run(jobs[name], *arguments, name=name)


def test_the_readme_s_image_job(run, tmp_path):
    for name in ("china", "flower"):
        photo = files("sklearn.datasets.images") / f"{name}.jpg"
        (folder := tmp_path / "photos" / name).mkdir(parents=True)
        (folder / photo.name).write_bytes(photo.read_bytes())
    assert run_job(run, "images.py", "photos").count("(2, 224, 224, 3)") == 2


def test_the_readme_s_text_job(run):
    assert run_job(run, "text.py") == "(8, 1024)\n"


@pytest.mark.slow
def test_the_readme_s_torch_job(run):
    losses = [float(line.split()[-1]) for line in run_job(run, "train.py").splitlines()]
    assert len(losses) == 3
    assert losses[-1] < 2  # guessing gives 2.3


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [README, ROOT / "CONTRIBUTING.md", *MANUAL], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in prose(README)] == []


def test_the_index_has_every_public_name():
    public = json.loads((ROOT / "tests/fixtures/public-names.json").read_text())
    # A method that a built-in class overrides is listed once, with its base class.
    names = {re.split(r"[. ]", name)[-1] for name in public}
    names.update(*(module.__all__ for module in (dl, dl.datasets, dl.samplers, dl.transforms)))
    assert names - code_words(ROOT / "docs/api.md") == set()


def test_every_built_in_type_of_a_config_is_listed():
    # Other tests register names of their own.
    names = {n for n in registry.names() if registry.find(n).__module__.startswith("dataloader.")}
    assert "mnist" in names
    assert names - code_words(ROOT / "docs/configuration.md") == set()
