"""Workers join and leave mid-epoch, and the batches stay the same."""

import os
import signal

import psutil

import dataloader as dl
from tests.faults.test_service_faults import command  # noqa: F401
from tests.faults.test_worker_faults import (
    BATCH,
    SAMPLE,
    dataset,
    in_background,
    policies,
    take,
    undisturbed,
)
from tests.support import Gate, Numbers, Tally, descendants, digests, gone, until


def settle(workers):
    until(lambda: len(descendants("worker")) == workers)


@policies
def test_scaling_up_and_down(policy):
    with dl.Loader(dataset(policy), BATCH, workers=1, prefetch=4) as loader:
        batches = iter(loader)
        seen = take(batches, 3)
        for workers in 4, 1, 3:
            loader.scale(0)
            loader.scale(workers)
            seen += take(batches, 10)
            settle(workers)
        assert seen + take(batches) + digests(loader) == undisturbed(policy, 2)


def test_a_size_outlives_the_pool_or_the_coordinator():
    with dl.Loader(Numbers(1000), workers=1, prefetch=2) as loader:
        batches = iter(loader)
        next(batches)
        loader.scale(3)
        settle(3)
        for role in "pool", "coordinator", "pool":
            descendants(role)[0].kill()
            take(batches, 50)
            settle(3)


@policies
def test_a_second_pool_joins_and_the_first_leaves(policy, address, command, tmp_path):  # noqa: F811
    tally = Tally(tmp_path)
    first = command("worker", "--connect", address, "-n", 1)
    with (
        dl.serve(dataset(policy, tally), BATCH, workers=0, bind=address),
        dl.connect(address, prefetch=4) as loader,
    ):
        batches = iter(loader)
        seen = take(batches, 5)
        second = command("worker", "--connect", address, "-n", 1)
        (joined,) = until(lambda: descendants("worker", second.pid))
        seen += take(batches) + digests(loader)
        epochs = 2
        while joined.pid not in dict(tally.reads()):
            seen, epochs = seen + digests(loader), epochs + 1
        batches = iter(loader)
        seen += take(batches, 5)
        os.killpg(first.pid, signal.SIGINT)
        assert first.wait() == 0
        assert seen + take(batches) == undisturbed(policy, epochs + 1)


@policies
def test_ctrl_c_lets_a_worker_finish_its_task(policy, address, command, tmp_path):  # noqa: F811
    gate, tally = Gate(tmp_path, SAMPLE), Tally(tmp_path)

    def hook(indices):
        gate(indices)
        if SAMPLE in indices:
            tally(indices)

    def interrupt():
        busy = gate.waiting()
        idle = until(lambda: set(descendants("worker", pool.pid)) - {busy})
        os.killpg(pool.pid, signal.SIGINT)
        until(lambda: gone(idle))
        gate.open()
        pool.wait()
        command("worker", "--connect", address, "-n", 1)
        return busy

    pool = command("worker", "--connect", address, "-n", 2)
    with (
        dl.serve(dataset(policy, hook), BATCH, workers=0, bind=address),
        dl.connect(address, prefetch=1, timeout=30) as loader,
    ):
        busy = in_background(interrupt)
        assert digests(loader) == undisturbed(policy)
        assert busy.result().pid in dict(tally.reads())
        assert pool.returncode == 0


def test_a_second_ctrl_c_does_not_wait(address, command, tmp_path):  # noqa: F811
    gate = Gate(tmp_path, 1)
    pool = command("worker", "--connect", address, "-n", 1)
    with dl.serve(Numbers(4, hook=gate), workers=0, bind=address), dl.connect(address) as loader:
        loader.peek()
        stuck = gate.waiting()
        until(lambda: pool.send_signal(signal.SIGINT) or pool.poll() is not None)
        assert not psutil.pid_exists(stuck.pid)
