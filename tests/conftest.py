import gc
import itertools
import multiprocessing
import os
import signal
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

from benchmarks.object_store import ENVIRONMENT, serving
from dataloader.sources.files.remote import cache, objects, systems
from tests.support import descendants

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks the web for a newer release
# Tests give lambdas to torch's workers and ours. test_start_methods.py covers the other methods.
multiprocessing.set_start_method("fork", force=True)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell ignores Ctrl-C in its background jobs, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The slowest files start first, so that a run does not end with one of them on one core.
SLOWEST = [
    "test_simulation.py",
    "test_ray.py",
    "test_docs.py",
    "test_checkpoints.py",
    "test_stream_examples.py",
    "test_marks.py",
    "test_release.py",
    "test_torch.py",
    "test_urls.py",
    "test_interrupts.py",
    "test_interrupts_torch.py",
    "test_accelerate.py",
    "test_lightning.py",
    "test_torch_parity.py",
    "test_image_examples.py",
    "test_distributed.py",
]


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by the marks
def pytest_collection_modifyitems(items):
    cases = defaultdict(itertools.count)
    for item in items:
        if item.get_closest_marker("mostly_slow") and next(cases[item.function]) % 5:
            item.add_marker("slow")
    places = {name: place for place, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports torch and much else, which every `gc.collect()` would then go through."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture
def corpus():
    if not (folder := os.environ.get("DATALOADER_CORPUS")):
        pytest.skip("DATALOADER_CORPUS is not set")
    return Path(folder)


@pytest.fixture
def address():
    """An address of this test's own. pytest's folders are too long for a socket's path."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield f"ipc://{folder}/service"


@pytest.fixture
def store(tmp_path, monkeypatch):
    """An object store on loopback, which serves the folder `store.root`."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    system = pytest.importorskip("fsspec").get_filesystem_class("s3")
    system.clear_instance_cache()
    monkeypatch.setattr(system, "retries", 1)  # so that ours are what is tested
    monkeypatch.setattr(systems, "PAUSES", (0, 0))
    monkeypatch.setattr(objects, "_hosts_with_ranges", set())  # a port may be used again
    cache._log_once.cache_clear()
    (root := tmp_path / "store").mkdir()
    with serving(root) as server:
        yield server


@pytest.fixture(autouse=True)
def no_process_left(monkeypatch):
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "DATALOADER_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    before = our_processes()
    yield
    if our_processes() - before:
        gc.collect()
        assert not our_processes() - before


def our_processes():
    try:  # this reaps nothing, and is far quicker than listing the host's processes
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return set()
    return set(descendants())


@pytest.fixture(params=["PCG64", "Philox"])
def bit_generator(request):
    """Numpy's global one, for the test's length. Their states are not shaped as the default's."""
    default = np.random.get_bit_generator()
    np.random.set_bit_generator(other := getattr(np.random, request.param)(1))
    yield other
    np.random.set_bit_generator(default)


@pytest.fixture(scope="session")
def gpt2():
    """The path of GPT-2's tokenizer, from the Hugging Face Hub or its local cache."""
    pytest.importorskip("tokenizers")
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download("openai-community/gpt2", "tokenizer.json")
    except OSError as error:
        pytest.skip(f"the Hub cannot be reached: {error}")
