"""Workers that are not forked, as by default on macOS and from Python 3.14.

The other tests fork theirs. Each of these is a real script, since the workers import it again.
"""

import json
import subprocess

import pytest

from tests.support import descendants, gone, interpreter, until

SCRIPT = """
import json, multiprocessing, os, sys, warnings
import torch
from torch.utils import data
from dataloader.torch import DataLoader, StatefulDataLoader

warnings.filterwarnings("ignore", "This DataLoader will create")


class Noisy(data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index == 7 and os.path.exists("fuse"):
            os.remove("fuse")
            os.kill(os.getpid(), 9)
        return torch.tensor([index, torch.randint(1000, ())])


class Stream(data.IterableDataset):
    def __iter__(self):
        return map(Noisy().__getitem__, range(data.get_worker_info().id, 12, 2))


def epochs(kind, dataset, **options):
    "A whole epoch, one in which a worker dies, and the second half of one that is resumed."

    def new():
        generator = torch.Generator().manual_seed(0)
        return kind(dataset, 2, num_workers=2, generator=generator, **options)

    loader = new()
    seen = [batch.tolist() for batch in loader]
    open("fuse", "w").close()
    seen += [batch.tolist() for batch in loader]
    assert not os.path.exists("fuse")
    batches, resumed = iter(loader), new()
    seen += [next(batches).tolist() for _ in range(3)]
    resumed.load_state_dict(loader.state_dict())
    return seen + [batch.tolist() for batch in resumed]


if __name__ == "__main__":
    for method in ("fork", sys.argv[1]):
        multiprocessing.set_start_method(method, force=True)
        mapped = epochs(DataLoader, Noisy())
        print(json.dumps([mapped, epochs(StatefulDataLoader, Stream(), persistent_workers=True)]))
    try:
        iter(DataLoader([1], num_workers=1, collate_fn=lambda batch: batch))
    except Exception as error:
        print(type(error).__name__)
    batches = iter(DataLoader(range(99), num_workers=1))
    print(next(batches).item(), flush=True)
    input()
"""


@pytest.mark.parametrize("method", ["forkserver", pytest.param("spawn", marks=pytest.mark.slow)])
def test_batches_recovery_checkpoints_and_exit_are_as_with_fork(tmp_path, method):
    (tmp_path / "train.py").write_text(SCRIPT)
    options = {"cwd": tmp_path, "stdin": subprocess.PIPE, "stderr": None}
    with interpreter("-u", "train.py", method, **options) as job:
        forked, other = (json.loads(job.stdout.readline()) for _ in range(2))
        assert other == forked
        for batches in other:
            assert sorted(row[0] for batch in batches for row in batch) == sorted([*range(12)] * 3)
        assert job.stdout.readline() == "PicklingError\n"  # as in torch
        assert job.stdout.readline() == "0\n"
        children = descendants(root=job.pid)
        assert children
        job.kill()
        until(lambda: gone(children))
