import ctypes
import os
import random
import signal
from importlib.util import find_spec

import numpy as np
import pytest

import dataloader as dl
from tests.support import Numbers, digests, noisy


class Reads:
    """A hook that records every index that is read, from any process."""

    def __init__(self, folder):
        self.path = folder / "reads"

    def __call__(self, indices):
        with self.path.open("a") as file:
            file.write("".join(f"{index}\n" for index in indices))

    def count(self):
        return len(self.path.read_text().split())


def ragged(sample):
    return {"data": sample["data"][: 1 + sample["label"] % 3], "name": f"n{sample['label']}"}


def scribble(sample):
    sample["data"] += 1
    return sample


class Rag(dl.TensorTransform):
    def apply(self, column):
        return dl.data.fields.stack_column([row[: 1 + row[0] // 30] for row in column])


PIPELINES = {
    "source": (lambda d: d, lambda d: d.map(scribble)),
    "samples": (lambda d: d.map(ragged), lambda d: d.map(scribble).map(dl.transforms.Pad())),
    "fields": (lambda d: d.map(dl.transforms.Normalize(2, 3)), lambda d: d),
    "ragged fields": (lambda d: d.map(Rag()), lambda d: d.map(dl.transforms.Pad())),
}


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize(("workers", "limit"), [(0, None), (0, 3000), (0, 1), (3, 3000)])
@pytest.mark.mostly_slow
def test_the_bytes_are_the_same_with_a_cache(name, workers, limit):
    before, after = PIPELINES[name]
    plain = after(before(Numbers(41))).map_batches(noisy)
    cached = after(before(Numbers(41)).cache(limit)).map_batches(noisy)
    with dl.Loader(cached, 4, shuffle=True, workers=workers) as loader:
        assert digests(loader, 3) == digests(dl.Loader(plain, 4, shuffle=True, workers=0), 3)


def test_workers_and_their_replacements_share_one_cache(tmp_path):
    reads = Reads(tmp_path)
    with dl.Loader(
        Numbers(60, hook=reads).cache(), 5, shuffle=True, workers=3, prefetch=1
    ) as loader:
        digests(loader)
        loader.scale(0)
        loader.scale(2)
        digests(loader, 3)
    assert reads.count() == 60


def test_past_the_limit_it_keeps_what_it_has(tmp_path):
    reads = Reads(tmp_path)
    loader = dl.Loader(Numbers(100, 1000, reads).cache("400kB"), 5, shuffle=True, workers=0)
    counts = [digests(loader) and reads.count() for _ in range(3)]
    assert 50 <= counts[1] - counts[0] == counts[2] - counts[1] <= 55


def test_a_worker_killed_while_writing_corrupts_nothing(tmp_path):
    def die_in_the_third_write(indices):
        write, calls = os.pwrite, iter(range(100))

        def failing(fd, data, offset):
            if next(calls) == 2:
                write(fd, data[: len(data) // 2], offset)
                os.kill(os.getpid(), signal.SIGKILL)
            return write(fd, data, offset)

        if 7 in indices and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.pwrite = failing

    with dl.Loader(Numbers(20, 500, die_in_the_third_write).cache(), 2, workers=2) as loader:
        assert digests(loader, 3) == digests(dl.Loader(Numbers(20, 500), 2, workers=0), 3)
    assert (tmp_path / "died").exists()


@pytest.mark.parametrize(
    "draw", [lambda: dl.rng().random(), lambda: random.random(), lambda: np.random.random()]
)
def test_caching_after_a_random_function_is_an_error(draw):
    data = Numbers(4).map(lambda sample: draw()).cache().skip_errors(1)
    with pytest.raises(dl.DataError, match=r"drew random numbers.*Put \.cache\(\) before"):
        dl.Loader(data, workers=0).peek()


def test_an_owned_generator_counts_as_random():
    generator = np.random.default_rng(0)
    with pytest.raises(dl.DataError, match="drew random numbers"):
        dl.Loader(Numbers(4).map(lambda s: generator.random()).cache(), workers=0).peek()


def test_caching_after_a_stage_that_sees_the_whole_batch_is_an_error():
    for data in Numbers(4).map_batches(dict), Numbers(4).map(dl.transforms.Pad()):
        with pytest.raises(dl.ConfigError, match="depends on the rest of its batch"):
            data.cache()


def test_a_bad_sample_before_the_cache_is_named_and_can_be_skipped():
    data = Numbers(10).map(lambda sample: 1 // (int(sample["label"]) - 3)).cache()
    with pytest.raises(dl.DataError, match="sample 3"):
        dl.Loader(data, 5, workers=0).peek()
    loader = dl.Loader(data.skip_errors(0.1), 5, workers=0)
    assert [batch.pad for _ in range(2) for batch in loader] == [1, 0, 1, 0]


def test_a_mix_and_its_sources_cannot_be_cached():
    data = dl.datasets.mix({"a": Numbers(8), "b": Numbers(8)}, [1, 1], size=4)
    with pytest.raises(dl.DataError, match="other samples in each epoch"):
        dl.Loader(data.cache(), 4, workers=0).peek()
    with pytest.raises(dl.ConfigError, match=r"leave \.cache\(\) out of 'a'"):
        dl.datasets.mix({"a": Numbers(8).cache()}, [1])


def test_a_sample_that_cannot_be_pickled_is_recomputed():
    data = Numbers(4).map(lambda s: ctypes.pointer(ctypes.c_int(s["label"]))).cache()
    loader = dl.Loader(data.map(lambda pointer: pointer[0]), 4, workers=0)
    assert [batch["data"].tolist() for _ in range(2) for batch in loader] == [[0, 1, 2, 3]] * 2


@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_importing_torch_before_the_cache_is_not_a_draw():
    def double(sample):
        import torch

        return torch.tensor(sample["label"]) * 2

    with dl.Loader(Numbers(4).map(double).cache(), 4, workers=1) as loader:
        assert loader.peek()["data"].tolist() == [0, 2, 4, 6]
