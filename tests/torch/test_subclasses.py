"""Libraries subclass torch's loader and use its underscored hooks.

Each way of doing so is tried on a small model of it, and on the library itself if it is installed,
as it is for `make test-vision`. A library's loader becomes ours by naming ours as a second base.
"""

import gc
import multiprocessing.context
import threading
import weakref

import psutil
import pytest
import torch
from torch.utils import data
from torch.utils.data import dataloader as stock

import dataloader as dl
from dataloader.torch import DataLoader
from tests.support import gone, until

pytestmark = pytest.mark.filterwarnings("ignore")  # the libraries' own, as they are imported


def on_ours(kind):
    return type(kind.__name__, (kind, DataLoader), {})


def epochs(kind, count=3, read=torch.Tensor.tolist, **options):
    torch.manual_seed(0)
    loader = kind(**options)
    return [[read(batch) for batch in loader] for _ in range(count)]


class Repeated:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class Endless(data.DataLoader):
    """One iterator serves every epoch."""

    def __init__(self, **options):
        super().__init__(**options)
        object.__setattr__(self, "batch_sampler", Repeated(self.batch_sampler))
        self.iterator = None

    def __iter__(self):
        if self.iterator is None:
            self.iterator = self._get_iterator()
        return (next(self.iterator) for _ in range(len(self.batch_sampler.sampler)))


class Doubled:
    def __init__(self, iterator):
        self.iterator = iterator

    def _reset(self, loader, first_iter=False):
        self.iterator._reset(loader, first_iter)

    def __next__(self):
        return 2 * next(self.iterator)


class Wrapping(data.DataLoader):
    def _get_iterator(self):
        return Doubled(super()._get_iterator())


@pytest.fixture(params=["endless", "wrapping", "ultralytics", "timm"])
def subclass(request, monkeypatch, tmp_path):
    if request.param == "ultralytics":
        monkeypatch.setenv("YOLO_OFFLINE", "true")  # or importing it looks for the internet
        monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
        return pytest.importorskip("ultralytics.data.build").InfiniteDataLoader
    if request.param == "timm":
        return pytest.importorskip("timm.data.loader").MultiEpochsDataLoader
    return Endless if request.param == "endless" else Wrapping


WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


@pytest.mark.parametrize("workers", WORKERS, ids=["inline", "workers", "persistent"])
@pytest.mark.mostly_slow
def test_a_subclass_gives_what_it_gave_on_torchs_and_resumes(subclass, workers):
    options = {"dataset": range(10), "batch_size": 3, "shuffle": True, **workers}
    assert epochs(on_ours(subclass), **options) == epochs(subclass, **options)
    loader, resumed = (on_ours(subclass)(**options) for _ in range(2))
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    iter(resumed)  # which must not use the state up
    again = iter(resumed)
    assert [next(again).tolist() for _ in range(3)] == [next(batches).tolist() for _ in range(3)]


@pytest.mark.parametrize("resumed", [False, True])
def test_a_subclass_can_end_the_workers(resumed):
    loader = DataLoader(range(99), num_workers=2)
    if resumed:
        loader.load_state_dict(loader.state_dict())
    iterator = loader._get_iterator()
    assert next(iterator) == 0
    workers = [psutil.Process(worker.pid) for worker in iterator._workers if worker.is_alive()]
    assert len(workers) == 2
    for worker in iterator._workers:
        worker.terminate()
    iterator._shutdown_workers()
    until(lambda: gone(workers))
    assert len(list(loader)) == 99


def test_a_resumed_persistent_loader_is_freed_without_a_collection():
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True)
    loader.load_state_dict(loader.state_dict())
    assert len(list(loader)) == 4
    alive = weakref.ref(loader)
    del loader
    assert alive() is None


def test_a_loader_that_its_collate_fn_refers_to_can_be_collected():
    class Collating(DataLoader):
        def __init__(self):
            super().__init__([1], num_workers=1, persistent_workers=True, collate_fn=self.collate)

        def collate(self, samples):
            return samples

    loader = Collating()
    assert list(loader) == [[1]]
    alive = weakref.ref(loader)
    del loader
    gc.collect()
    assert alive() is None


def test_what_cannot_work_is_refused():
    class Threads(multiprocessing.context.SpawnContext):
        Process = threading.Thread

    class Stock(DataLoader):
        def _get_iterator(self):
            return stock._SingleProcessDataLoaderIter(self)

    with pytest.raises(dl.ConfigError, match="Thread objects and not processes"):
        DataLoader([1], num_workers=1, multiprocessing_context=Threads())
    (loader := DataLoader([1], num_workers=1)).multiprocessing_context = Threads()
    with pytest.raises(dl.ConfigError, match="not processes"):
        iter(loader)
    with pytest.raises(dl.ConfigError, match=r"Stock._get_iterator\(\) made a _SingleProcess"):
        iter(Stock([1]))


@pytest.mark.parametrize("workers", WORKERS, ids=["inline", "workers", "persistent"])
def test_pytorch_geometric(workers):
    geometric = pytest.importorskip("torch_geometric")
    from torch_geometric.sampler import BaseSampler, SamplerOutput

    graphs = [
        geometric.data.Data(torch.arange(n)[:, None], torch.tensor([[0], [n - 1]]))
        for n in range(2, 9)
    ]

    class Seeds(BaseSampler):  # the samplers of neighbours need compiled extras
        sample_from_edges = None

        def sample_from_nodes(self, index, **options):
            none = torch.zeros(0, dtype=torch.long)
            return SamplerOutput(index.node, none, none, None, metadata=(index.input_id, None))

    nodes = {"data": graphs[-1], "node_sampler": Seeds(), "filter_per_worker": False}
    loaders = {geometric.loader.DataLoader: {"dataset": graphs}, geometric.loader.NodeLoader: nodes}
    for kind, own in loaders.items():
        options = own | workers | {"batch_size": 3, "shuffle": True, "read": lambda b: b.x.tolist()}
        assert epochs(on_ours(kind), **options) == epochs(kind, **options)


@pytest.mark.parametrize("workers", WORKERS, ids=["inline", "workers", "persistent"])
def test_monai(workers):
    monai = pytest.importorskip("monai")

    def options():
        steps = [monai.transforms.EnsureTyped("x"), monai.transforms.RandGaussianNoised("x", 1.0)]
        images = [{"x": torch.full((1, 4, 4), float(n))} for n in range(7)]
        dataset = monai.data.Dataset(images, monai.transforms.Compose(steps).set_random_state(0))
        return {"dataset": dataset, "batch_size": 3, "shuffle": True, **workers}

    def read(batch):
        return type(batch["x"]), batch["x"].tolist()

    for kind in monai.data.DataLoader, monai.data.ThreadDataLoader:
        assert epochs(on_ours(kind), read=read, **options()) == epochs(kind, read=read, **options())
    with pytest.raises(dl.ConfigError, match="use_thread_workers=False"):
        on_ours(monai.data.ThreadDataLoader)([1], use_thread_workers=True, num_workers=1)
