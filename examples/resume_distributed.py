"""Train on two processes, get pre-empted, and resume on three without losing or repeating a sample.

    python examples/resume_distributed.py

It needs torch. One service feeds all the ranks, and gloo joins them over loopback.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import dataloader as dl

SAMPLES, BATCH_SIZE, EPOCHS = 1003, 16, 3
PREEMPT_AT = (1, 10)  # epoch and step


def dataset() -> dl.RandomDataset:
    points = np.random.default_rng(0).normal(size=(SAMPLES, 4)).astype(np.float32)
    return dl.datasets.Arrays(data=points, label=points @ np.float32([1, -2, 3, -4]))


def train(rank: int, world_size: int, address: str, folder: Path, preempt: bool) -> None:
    # The handler only takes note, so that the checkpoint falls between two steps.
    signalled = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: signalled.set())
    torch.manual_seed(0)
    torch.set_num_threads(1)
    store = (folder / f"group-{world_size}").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world_size)
    model, path = torch.nn.Linear(4, 1, bias=False), folder / "checkpoint.pt"
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    with (
        dl.connect(address, rank=rank, world_size=world_size) as loader,
        (folder / f"seen-{rank}").open("a") as seen,
    ):
        if path.exists():
            saved = torch.load(path, weights_only=True)
            model.load_state_dict(saved["model"])
            loader.load_state_dict(saved["loader"])  # rank 0's state serves every rank

        for batch in (batch for _ in range(loader.epoch, EPOCHS) for batch in loader):
            real = batch.size - batch.pad  # an epoch's last step is filled with repeats
            data, label = (torch.from_numpy(batch[name][:real]) for name in ("data", "label"))
            optimizer.zero_grad()
            loss = (model(data)[:, 0] - label).square().sum() / (BATCH_SIZE * world_size)
            loss.backward()
            dist.all_reduce(model.weight.grad)
            optimizer.step()
            seen.writelines(f"{batch.epoch} {index}\n" for index in batch.index[:real])

            if preempt and rank == 1 and (batch.epoch, batch.step) == PREEMPT_AT:
                signal.raise_signal(signal.SIGTERM)  # a scheduler would send this
            stop = torch.tensor(int(signalled.is_set()))
            dist.all_reduce(stop)  # all ranks must stop at the same step
            if stop:
                break

        if rank == 0:
            state = loader.state_dict()
            torch.save({"model": model.state_dict(), "loader": state}, path.with_suffix(".new"))
            path.with_suffix(".new").replace(path)
            weights = " ".join(f"{weight:.2f}" for weight in model.weight[0].tolist())
            place = f"epoch {state['epoch']}, sample {state['samples']}"
            print(f"{world_size} ranks stopped at {place}, with weights {weights}", flush=True)
    dist.destroy_process_group()


def run_job(world_size: int, folder: Path, preempt: bool) -> None:
    """Each job has a new service: the checkpoint is all that passes between them."""
    name = f"resume-{os.getpid()}"
    with dl.serve(dataset(), BATCH_SIZE, shuffle=True, workers=2, bind=name) as service:
        arguments = world_size, service.address, folder, preempt
        torch.multiprocessing.start_processes(
            train, arguments, world_size, start_method="forkserver"
        )


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    multiprocessing.set_forkserver_preload(["torch", "torch._dynamo"])  # imported once for all
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run_job(2, folder, preempt=True)
        run_job(3, folder, preempt=False)
        files = folder.glob("seen-*")
        seen = Counter(line for file in files for line in file.read_text().splitlines())
    missed, repeated = SAMPLES * EPOCHS - len(seen), seen.total() - len(seen)
    print(f"{seen.total()} samples trained on: {missed} missed, {repeated} repeated")


if __name__ == "__main__":
    main()
