"""Kept batches, in-place edits, and the bounds on shared memory."""

import itertools
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest

import dataloader as dl
from dataloader.transport.leases import MAX_HELD
from dataloader.transport.parcels import COPIED_TOGETHER
from tests.support import Numbers, Shards, Tally, descendants, script, slabs, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory maps")
WIDE = 20_000  # 160 kB a sample: batches are views of slabs, not copies


class Sized(dl.RandomDataset):
    """Sample i is `sizes[i]` bytes."""

    def __init__(self, sizes, hook=None):
        self.sizes, self.hook = sizes, hook

    def size(self):
        return len(self.sizes)

    def next(self, indices):
        if self.hook:
            self.hook(indices)
        data = dl.empty((1, self.sizes[indices[0]]), np.uint8)
        data[0, [0, -1]] = indices[0] % 256
        return {"data": data}


def shared_bytes():
    return sum(sum(slabs(worker.pid)) for worker in descendants("worker"))


def in_a_slab(array):
    for region in psutil.Process().memory_maps(grouped=False):
        low, high = (int(end, 16) for end in region.addr.split("-"))
        if low <= array.ctypes.data < high:
            return "dataloader-slab" in region.path


def test_batches_are_writable_aligned_views_of_reused_slabs():
    with dl.Loader(Numbers(600, WIDE), 3, workers=2, prefetch=4) as loader:
        addresses = set()
        for batch in loader:
            assert all(a.flags.writeable and a.ctypes.data % 64 == 0 for a in batch.values())
            addresses.add(batch["data"].ctypes.data)
        assert in_a_slab(batch["data"])
        assert len(addresses) < 50


@pytest.mark.parametrize("keep", ["batch", "slice", "torch"])
def test_whatever_is_kept_stays_intact(keep):
    convert = pytest.importorskip("torch").from_numpy if keep == "torch" else lambda array: array
    descriptors = psutil.Process().num_fds()
    with dl.Loader(Numbers(300, WIDE), 1, workers=2, prefetch=4) as loader:
        kept = [
            convert(batch["data"] if keep == "batch" else batch["data"].reshape(-1)[5:9])
            for batch in loader
        ]
        assert len(slabs()) < MAX_HELD + 30
        assert psutil.Process().num_fds() < descriptors + 60
    assert all(bool((array == index).all()) for index, array in enumerate(kept))
    del kept
    assert not slabs()


def test_a_kept_label_does_not_hold_its_images():
    with dl.Loader(Numbers(100, WIDE), 2, workers=1) as loader:
        kept = [(batch["label"], batch.index) for batch in loader]
    assert not slabs()
    assert np.concatenate([label for label, _ in kept]).tolist() == list(range(100))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_edit_in_place_is_private(workers):
    array = np.arange(40)[:, None] * np.ones(WIDE, np.int64)
    data = dl.datasets.Arrays(data=array).map_batches(lambda f: {**f, "again": f["data"]})
    with dl.Loader(data, 2, workers=workers) as loader:
        for batch in itertools.chain(*[loader] * 3):
            assert (batch["data"] == batch.index[:, None]).all()
            batch["data"][:] = -1
            assert (batch["again"] == batch.index[:, None]).all()


def test_prefetch_bounds_the_batches_made_ahead(tmp_path):
    tally = Tally(tmp_path)
    with dl.Loader(Numbers(100, hook=tally), 1, workers=2, prefetch=5) as loader:
        for taken, _ in enumerate(itertools.islice(loader, 50), start=1):
            until(lambda: len(tally.reads()) >= taken + 5)  # noqa: B023
            assert len(tally.reads()) == taken + 5


def test_the_byte_bound_holds_when_tiny_batches_turn_huge():
    huge, bound = 100_000_000, 250_000_000
    with dl.Loader(Sized([1000] * 600 + [huge] * 100), workers=2, prefetch_bytes=bound) as loader:
        batches = iter(loader)
        for step in range(606):
            assert next(batches)["data"][0, -1] == step % 256
            if step >= 598:
                until(lambda: shared_bytes() > huge)
                # Beyond the bound: a batch for each task that had begun, and the trainer's own.
                assert shared_bytes() < bound + 6 * 1.1 * huge


def test_a_batch_over_the_byte_bound_still_comes():
    with dl.Loader(Numbers(20, WIDE), 2, workers=2, prefetch_bytes=1) as loader:
        assert len(list(loader)) == 10


@pytest.mark.skipif(psutil.virtual_memory().available < 8 << 30, reason="needs 8 GiB")
def test_a_batch_over_2_gib_arrives_and_its_memory_is_given_back():
    giant = (2 << 30) + 12345
    with dl.Loader(Sized([1000] * 5 + [giant] + [1000] * 5000), workers=1) as loader:
        seen = ((batch["data"].size, batch["data"][0, -1]) for batch in loader)
        assert list(itertools.islice(seen, 4, 7)) == [(1000, 4), (giant, 5), (1000, 6)]
        # The trainer gives up the slab, and then hears that it is gone, as it asks for batches.
        held = (shared_bytes() + sum(slabs()) for _ in itertools.islice(seen, 0, None, 100))
        assert any(nbytes < 100 << 20 for nbytes in held)


def test_a_small_dev_shm_does_not_matter():
    mount = "mount -t tmpfs -o size=1m tmpfs /dev/shm"
    if not shutil.which("unshare") or subprocess.call(["unshare", "-m", "sh", "-c", mount]):
        pytest.skip("needs the privilege to mount")
    source = f"""
        os.unshare(os.CLONE_NEWNS) if hasattr(os, "unshare") else ctypes.CDLL(None).unshare(0x20000)
        subprocess.check_call("mount --make-rprivate / && {mount}", shell=True)
        print([b["data"].nbytes for b in dl.Loader(Numbers(2, 150_000_000 // 8), workers=1)])
    """
    with script("        import ctypes" + source) as trainer:
        assert trainer.stdout.read() == "[150000000, 150000000]\n"


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.mostly_slow
def test_a_large_array_is_paid_for_once(mapped, tmp_path):
    array = np.ones((2000, 100_000), np.uint8)
    np.save(tmp_path / "a.npy", array[: 2000 * mapped])
    data = dl.datasets.Arrays(data=tmp_path / "a.npy" if mapped else array)
    with dl.Loader(data, 4, shuffle=True, workers=8, prefetch=16) as loader:
        assert sum(batch.size for _ in range(4) for batch in loader) == 8000
        total = sum(process.memory_full_info().pss for process in descendants())
    assert total < array.nbytes + (150 << 20)


def test_a_small_array_that_is_kept_does_not_hold_its_run():
    with dl.Loader(dl.datasets.Arrays(x=np.zeros((64_000, 100))), 8, workers=1) as loader:
        kept = [batch["x"] for batch in loader if batch.step % 500 == 0]
    assert max(array.base.nbytes for array in kept) < 2 * COPIED_TOGETHER


def test_a_column_of_objects_arrives_as_a_list():
    def name(fields):
        return {**fields, "text": np.array([str(n) for n in fields["label"]], object)}

    with dl.Loader(Shards([900]).map_batches(name), 2, workers=1) as loader:
        assert [text for batch in loader for text in batch["text"]] == list(map(str, range(900)))
        assert loader.stats()["restarts"] == 0
