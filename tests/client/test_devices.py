import ctypes
import sys
from contextlib import ExitStack, closing, suppress
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest

import dataloader as dl
from dataloader.client.devices import Cuda, Gpu
from dataloader.plan.shares import Share, Span
from dataloader.transport.codec import Arena
from dataloader.transport.messages import Delivery
from dataloader.transport.parcels import parcels
from dataloader.transport.shm import outbox
from dataloader.transport.shm.inbox import Inbox
from tests.support import Numbers, slabs

torch = pytest.importorskip("torch")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
WIDE = 20_000


def extras(fields):
    more = {"text": ["a"] * 2, "when": np.zeros(2, "M8[s]"), "swapped": np.ones(2, ">i4")}
    return {**fields, "nested": {"list": [np.ones(1), np.ones(2)]}, **more}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("workers", [0, 1])
def test_numbers_become_tensors_and_the_rest_stays(device, workers):
    with dl.Loader(
        Numbers(4, WIDE).map_batches(extras), 2, workers=workers, device=device
    ) as loader:
        for batch in loader.peek(), next(iter(loader)):
            assert batch["data"].device.type == batch["nested"]["list"][1].device.type == device
            assert (batch["label"].tolist(), batch["swapped"].tolist()) == ([0, 1], [1, 1])
            assert (batch["text"], batch["when"].dtype.kind) == (["a", "a"], "M")
            assert isinstance(batch.index, np.ndarray)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory maps")
def test_cpu_tensors_are_views_of_the_slab():
    with dl.Loader(Numbers(4, WIDE), 2, workers=1, device="cpu") as loader:
        tensor = next(iter(loader))["data"]
    assert len(slabs()) == 1
    del tensor
    assert not slabs()


def test_bad_devices():
    with pytest.raises(dl.ConfigError, match='"cpu", "cuda"'):
        dl.Loader(Numbers(4), device="gpu")
    with pytest.raises(dl.ConfigError, match=r"torch sees \d+ GPUs"):
        dl.Loader(Numbers(4), device="cuda:99")


class LateCuda:
    """Like a real one, it reads raw addresses; and each copy ends as late as it can."""

    def __init__(self, pins=True):
        self.pins, self.pinned, self.pin_calls, self.queued, self.most_queued = pins, {}, 0, [], 0

    def pin(self, slab):
        assert slab.ctypes.data not in self.pinned
        self.pin_calls += 1
        if self.pins:
            self.pinned[slab.ctypes.data] = slab.nbytes
        return self.pins

    def unpin(self, address):
        assert not any(0 <= source - address < self.pinned[address] for _, source in self.queued)
        del self.pinned[address]

    def copy(self, array):
        self.queued.append((np.full_like(array, -1), array.ctypes.data))
        self.most_queued = max(self.most_queued, len(self.queued))
        return self.queued[-1][0]

    def record(self):
        cuda, last = self, self.queued[-1][0] if self.queued else None

        class Event:
            def synchronize(self):
                while any(target is last for target, _ in cuda.queued):
                    target, source = cuda.queued.pop(0)
                    ctypes.memmove(target.ctypes.data, source, target.nbytes)

        return Event()

    def hand_over(self, tensors):
        assert not any(tensor is target for tensor in tensors for target, _ in self.queued)


@pytest.mark.parametrize("pins", [True, False])
def test_a_slab_goes_back_only_after_its_copy_has_ended(pins, monkeypatch, caplog):
    cuda = LateCuda(pins)
    monkeypatch.setattr("dataloader.client.options.device_for", lambda name: partial(Gpu, cuda))
    with dl.Loader(Numbers(400, WIDE), 2, shuffle=True, workers=2, prefetch=6) as loader:
        next(iter(loader))  # leaves copies of batches that will never be taken
        kept = list(loader)
    assert all((batch["data"] == batch.index[:, None]).all() for batch in kept)
    assert cuda.most_queued > 2  # each batch has two arrays, so copies did start ahead
    assert (cuda.queued, cuda.pinned) == ([], {})
    assert cuda.pin_calls < 40
    assert caplog.text.count("could not be pinned") == (not pins)


@pytest.mark.parametrize("keep", [False, True])
def test_only_slabs_that_are_not_pinned_are_dropped_when_idle(keep, address, monkeypatch):
    monkeypatch.setattr(outbox, "KEPT_SECONDS", -1)
    with ExitStack() as stack:
        inbox = stack.enter_context(closing(Inbox(address.removeprefix("ipc://"))))
        worker = stack.enter_context(closing(outbox.Outbox(inbox.path)))
        gpu = Gpu(cuda := LateCuda(pins=keep), SimpleNamespace(call=lambda f, *a: f(*a)))
        used = set()
        for _ in range(3):
            arena = Arena((slab := worker.take(1)).buffer)
            arena.write([{"data": np.zeros(WIDE // 4)}, None, 1, 0, []])
            span = Span.of(Share(0), range(1))
            worker.deliver(slab, Delivery(0, False, span, arena.parts, arena.used, []), [])
            while not (arrived := list(inbox.receive(1, ()))):
                pass
            gpu.take(next(parcels(*arrived.pop())), 0)
            inbox.release()
            used.add(slab.id)
    assert (len(used), cuda.pin_calls) == (1 if keep else 3, 1)


def test_every_call_is_made_on_the_chosen_device():
    """Elsewhere, torch would start a context on GPU 0."""
    fake, depth = MagicMock(), 0
    Cuda(fake, "cuda:1").hand_over([fake.tensor])
    cuda = Cuda(fake, "cuda:1")
    for call in partial(cuda.copy, np.zeros(1)), cuda.record, partial(cuda.unpin, 0):
        call()
    names = [name for name, *_ in fake.mock_calls]
    for name in names:
        depth += (name == "cuda.device().__enter__") - (name == "cuda.device().__exit__")
        assert depth or name.startswith("cuda.device"), name
    assert "cuda.stream().__enter__" in names


class FullCuda(LateCuda):
    """Every seventh copy finds no memory."""

    copies = 0

    def copy(self, array):
        self.copies += 1
        if self.copies % 7 == 0:
            raise torch.OutOfMemoryError("no room")
        return super().copy(array)


def test_running_out_of_gpu_memory_loses_no_batch(monkeypatch):
    cuda, seen = FullCuda(), []
    monkeypatch.setattr("dataloader.client.options.device_for", lambda name: partial(Gpu, cuda))
    with dl.Loader(Numbers(200, WIDE), 2, workers=1, prefetch=6) as loader:
        batches = iter(loader)
        while 199 not in seen and loader.epoch == 0:
            with suppress(torch.OutOfMemoryError):
                seen += next(batches)["data"][:, -1].tolist()
    assert seen == list(range(200))
    assert (cuda.queued, cuda.pinned) == ([], {})


@needs_gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_batches_survive_long_kernels_on_the_gpu(own_stream):
    stream = torch.cuda.Stream() if own_stream else torch.cuda.current_stream()
    data, sums, indices = Numbers(200, 500_000), [], []
    with dl.Loader(data, 2, workers=2, device="cuda") as loader, torch.cuda.stream(stream):
        for batch in loader:
            torch.cuda._sleep(20_000_000)
            sums.append(batch["data"].sum(1) // 500_000)
            indices += batch.index.tolist()
        assert torch.cat(sums).tolist() == indices
