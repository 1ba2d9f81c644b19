"""Runs a training job in one process, then in two that are joined by gloo over loopback."""

import json
import os
from pathlib import Path

import torch

from tests.support import script

WORLDS = 1, 2
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "29500",  # the frameworks want one; the ranks meet through a file
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def on_ranks(job, imports, folder):
    """For each world size, what `job(folder)` returns on each rank.

    The ranks are forked after `imports`, which take longer than the job.
    """
    source = f"""
        {imports}
        from {job.__module__} import {job.__name__}
        from tests.support.ranks import launch
        launch({job.__name__}, Path(sys.argv[1]))
    """
    with script(source, folder, env=os.environ | ENVIRONMENT) as process:
        process.communicate()
        assert process.returncode == 0
    return {
        world: [json.loads((folder / f"{world}/{rank}.json").read_text()) for rank in range(world)]
        for world in WORLDS
    }


def launch(job, folder):
    for world in WORLDS:
        (own := folder / str(world)).mkdir()
        torch.multiprocessing.start_processes(_rank, (world, job, own), world, start_method="fork")


def _rank(rank, world, job, folder):
    if world > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
        store = f"file://{folder}/store"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=world)
    (folder / f"{rank}.json").write_text(json.dumps(job(folder)))
    if world > 1:
        torch.distributed.barrier()


def in_our_worker():
    return Path("/proc/self/comm").read_text().strip() == "dl-worker"
