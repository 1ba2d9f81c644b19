"""The drop-in beside torch's own loader."""

import collections
import dataclasses
import inspect
import random

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils import data

from dataloader.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    content: object


class Tagged(torch.Tensor):
    pass


def plain(value):
    """All that a trainer can see, in a form that `==` compares."""
    if isinstance(value, torch.Tensor):
        strides = value.stride() if value.layout is torch.strided else None
        facts = value.dtype, value.shape, value.layout, strides, value.requires_grad
        return type(value), facts, value.detach().to_dense().tolist()
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.shape, value.flags.writeable, value.tolist()
    if isinstance(value, collections.abc.Mapping):
        return type(value), [(key, plain(inner)) for key, inner in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [plain(inner) for inner in value]
    return type(value), plain(value.content) if isinstance(value, Box) else value


LEAVES = {
    "int": lambda i: i,
    "float": lambda i: i / 3,
    "text": lambda i: f"é{i}",
    "scalar": np.float32,
    "array": lambda i: np.full((2, 3), i, np.int16),
    "large": lambda i: np.arange(9000, dtype=np.float32) + i,
    "transposed": lambda i: (np.arange(6.0).reshape(2, 3) + i).T,
    "promoted": lambda i: np.full(2, i, [np.float32, np.float64][i % 2]),
    "tensor": lambda i: torch.full((3,), i),
    "bool": lambda i: torch.tensor(i % 2 == 0),
    "bfloat16": lambda i: torch.full((2, 2), i, dtype=torch.bfloat16),
    "empty": lambda i: torch.empty(0, 3),
    "strided": lambda i: (torch.arange(12).view(3, 4) + i)[:, ::2],
}
leaves = st.sampled_from(sorted(LEAVES))
structures = st.recursive(
    leaves,
    lambda inner: st.tuples(
        st.sampled_from(["list", "tuple", "dict", "user", "pair"]), inner, inner
    ),
    max_leaves=4,
)


def build(structure, i):
    if isinstance(structure, str):
        return LEAVES[structure](i)
    kind, *parts = structure
    a, b = (build(part, i) for part in parts)
    user = collections.UserDict(a=a, b=b)
    return {
        "list": [a, b],
        "tuple": (a, b),
        "dict": {"a": a, 1: b},
        "user": user,
        "pair": Pair(a, b),
    }[kind]


class Mapped(data.Dataset):
    def __init__(self, size, structure="int"):
        self.size, self.structure = size, structure

    def __len__(self):
        return self.size

    def __getitem__(self, i):
        return build(self.structure, i)


class Batched(Mapped):
    def __getitems__(self, indices):
        return [build(self.structure, i + 100) for i in indices]


class Uneven(data.IterableDataset):
    """Workers get unequal shares, and draw from every global generator."""

    def __init__(self, size, structure="int"):
        self.size, self.structure = size, structure

    def __iter__(self):
        worker = info.id if (info := data.get_worker_info()) else 0
        for i in range(self.size // (1 + worker)):
            noise = random.random() + np.random.random() + torch.rand(()).item()
            yield build(self.structure, i), worker, noise


class Lazy(data.Sampler):
    """Its draws interleave with the trainer's, so the order shows when each was made."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return (int(torch.randint(self.size, ())) for _ in range(self.size))


def with_worker(samples):
    info = data.get_worker_info()
    return Box(samples), info and (info.id, info.num_workers, info.seed)


def arguments(draw, size, iterable):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    chosen = {"num_workers": pick(2, 1, 3, 0), "collate_fn": pick(None, None, with_worker)}
    if chosen["num_workers"]:
        chosen |= {"persistent_workers": pick(False, True), "prefetch_factor": pick(None, 1, 3)}
    order = (
        "none" if iterable or not size else pick("shuffle", "none", "lazy", "weights", "batches")
    )
    if order == "batches":
        return chosen | {"batch_sampler": [[size - 1], [0, 0, size // 2], [0]]}
    chosen["batch_size"] = pick(3, 1, 4, None)
    chosen["drop_last"] = bool(chosen["batch_size"]) and pick(False, True)
    weighted = data.WeightedRandomSampler(range(1, size + 2)[:size] or [1], 9)
    samplers = {"lazy": Lazy(size), "weights": weighted}
    return chosen | {"shuffle": order == "shuffle", "sampler": samplers.get(order)}


@settings(max_examples=25, phases=[Phase.generate])  # shrinking would fork for minutes
@given(st.data(), st.sampled_from([Mapped, Uneven, Batched]), structures, st.integers(0, 40))
def test_epochs_are_torchs(drawn, kind, structure, size):
    chosen = arguments(drawn.draw, size, kind is Uneven)
    seeded, abandon = drawn.draw(st.booleans()), drawn.draw(st.booleans())
    if kind is Uneven and chosen.get("persistent_workers"):
        abandon = False  # how far the workers' generators have run would depend on timing

    def run(loader_class):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(size)
        generator = torch.Generator().manual_seed(1) if seeded else None
        loader, seen = loader_class(kind(size, structure), generator=generator, **chosen), []
        for epoch in range(2):
            for batch in loader:
                seen.append((epoch, plain(batch), torch.rand(()).item()))
                if abandon and not epoch:
                    break
        return seen

    assert run(DataLoader) == run(data.DataLoader)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_whatever_a_collate_function_returns():
    def collate(_):
        frozen = np.arange(9000.0)
        frozen.flags.writeable = False
        return [
            *(torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr(), None, b"x", {1, 2}),
            *(torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.ones(2))),
            *(torch.ones(3).as_subclass(Tagged), torch.ones(2, 1).expand(2, 5)),
            torch.arange(24000.0).view(2, 3, 40, 100).to(memory_format=torch.channels_last),
            torch.ones(40_000, dtype=torch.bfloat16),
            *(np.array(["a", "bc"]), np.array([None, 1]), np.array(3), np.arange(9)[::-2]),
            *(np.arange(9000).astype("datetime64[s]"), np.ones((100, 90), order="F")),
            [torch.tensor([i]) for i in range(200)],
            frozen,
        ]

    ours, theirs = (
        list(each([0], num_workers=1, collate_fn=collate)) for each in (DataLoader, data.DataLoader)
    )
    theirs[0][-1] = theirs[0][-1].copy()  # from Python 3.14, torch's stays read-only
    assert plain(ours) == plain(theirs)


@pytest.mark.parametrize(
    "wrong",
    [
        {"num_workers": -1},
        {"timeout": 1},
        {"prefetch_factor": 2},
        {"num_workers": 1, "prefetch_factor": -1},
        {"persistent_workers": True},
        {"shuffle": True, "sampler": [0]},
        {"batch_size": None, "drop_last": True},
        {"num_workers": 1, "multiprocessing_context": "thread"},
    ],
)
def test_argument_errors_are_torchs(wrong):
    def error(loader_class):
        with pytest.raises((ValueError, AssertionError)) as caught:
            iter(loader_class([1], **wrong))
        return caught.type, str(caught.value)

    assert error(DataLoader) == error(data.DataLoader)


def test_signature_is_torchs():
    def outline(kind):
        return [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]

    assert outline(DataLoader) == outline(data.DataLoader)


def test_datapipes_are_sharded_and_shuffled_as_by_torch():
    def run(loader_class):
        torch.manual_seed(0)
        pipe = data.datapipes.iter.IterableWrapper(range(12)).shuffle().sharding_filter()
        loader = loader_class(pipe, 2, num_workers=2, persistent_workers=True)
        return plain([*loader, *loader])

    assert run(DataLoader) == run(data.DataLoader)
