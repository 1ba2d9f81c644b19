"""Pools, coordinators, whole services and trainers that die."""

import signal
import subprocess
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path

import pytest

import dataloader as dl
from tests import support
from tests.faults.test_worker_faults import (
    BATCH,
    SHARDS,
    SIZE,
    dataset,
    labels_before,
    policies,
    take,
    undisturbed,
)
from tests.support import Numbers, Shards, descendants, digest, digests, gone, script, slabs, until


@pytest.fixture
def command():
    """Starts `dataloader ARGUMENTS` in a process group of its own, as a shell does."""
    with ExitStack() as started:
        options = {"stop": kill, "stdout": None, "stderr": subprocess.PIPE, "process_group": 0}
        yield lambda *arguments: started.enter_context(support.command(*arguments, **options))


def kill(process):
    family = descendants(root=process.pid) if process.poll() is None else []
    process.kill()
    process.wait()
    until(lambda: gone(family))


def why_no_batch(batches):
    with pytest.raises(dl.ServiceError) as raised:
        next(batches)
    return str(raised.value)


@pytest.fixture
def serve(command, policy, address, tmp_path):
    """Starts `dataloader serve` on `dataset(policy)`, with no workers of its own."""

    def serve(transform='type = "tests.support:noisy"'):
        source = f'Numbers"\nsize = {SIZE}' if policy == "random" else f'Shards"\nsizes = {SHARDS}'
        (tmp_path / "job.toml").write_text(
            f'[dataset]\ntype = "tests.support:{source}\n[[transforms]]\n{transform}\n'
            f"[loader]\nbatch_size = {BATCH}\nworkers = 0\n"
        )
        return command("serve", tmp_path / "job.toml", "--bind", address)

    return serve


@policies
def test_a_killed_pool_or_coordinator_is_replaced(policy):
    with dl.Loader(dataset(policy), BATCH, workers=2, prefetch=4) as loader:
        batches = iter(loader)
        seen = take(batches, 3)
        for roles in ["pool"], ["coordinator"], ["coordinator", "pool"]:
            until(lambda: len(descendants("worker")) == 2)
            workers = descendants("worker")
            for victim in [descendants(role)[0] for role in roles]:
                victim.kill()
            seen += take(batches, 10)
            assert gone(workers) == ("pool" in roles)
        assert seen + take(batches) + digests(loader) == undisturbed(policy, 2)


def test_a_killed_keeper_is_an_error_and_leaves_nothing():
    with dl.Loader(Numbers(1000), workers=1, prefetch=2) as loader:
        loader.peek()
        started = descendants()
        descendants("keeper")[0].kill()
        until(lambda: gone(started))
        with pytest.raises(dl.ServiceError, match="the service has stopped"):
            list(loader)


@policies
def test_a_killed_external_pool_is_waited_for(policy, address, command):
    pool = command("worker", "--connect", address, "-n", 2)
    with dl.serve(dataset(policy), BATCH, workers=0, bind=address):
        with dl.connect(address, prefetch=4) as loader:
            seen = take(iter(loader), 5)
            state = loader.state_dict()
        kill(pool)
        with dl.connect(address, timeout=0.5) as loader:
            loader.load_state_dict(state)
            batches = iter(loader)
            # The coordinator may learn that the pool has gone only at its next round of pings.
            until(lambda: "Check that it has workers" in why_no_batch(batches))
            assert not descendants("worker")
            command("worker", "--connect", address, "-n", 1)
            while len(seen) < len(undisturbed(policy)):
                with suppress(TimeoutError):
                    seen += take(batches, 1)
    assert seen == undisturbed(policy)


@policies
@pytest.mark.mostly_slow
def test_serve_is_killed_and_comes_back_the_same_and_then_not(policy, address, command, serve):
    service, pool = serve(), command("worker", "--connect", address, "-n", 1)
    with dl.connect(address, prefetch=4) as loader:
        batches = iter(loader)
        seen = take(batches, 5)
        workers = descendants("worker")
        kill(service)
        service = serve()
        seen += take(batches, 20)
        assert descendants("worker") == workers
        loader.peek()  # so that the news comes while a batch is being handed over

        kill(service)
        serve('type = "normalize"\nmean = 0\nstd = 2')
        assert "came back with another pipeline" in pool.stderr.read()
        assert (pool.wait(), gone(workers)) == (1, True)
        command("worker", "--connect", address, "-n", 1)
        for _ in range(2):
            with pytest.raises(dl.ServiceError, match="came back with another pipeline"):
                seen.extend(map(digest, batches))
        assert seen == undisturbed(policy)[: len(seen)]
        assert loader.state_dict()["samples"] == len(seen) * BATCH


@policies
def test_a_service_that_stays_away_is_an_error(policy, address, serve, monkeypatch):
    source = """
        from dataloader.workers import pool
        dl.transport.control.ABSENCE = 0.3
        try:
            pool.run_pool(sys.argv[1], 1)
        except dl.ServiceError as error:
            print(error, descendants())
    """
    service = serve()
    with script(source, address) as pool, dl.connect(address, prefetch=4) as loader:
        loader.peek()
        kill(service)
        monkeypatch.setattr("dataloader.transport.control.ABSENCE", 0.3)
        with pytest.raises(dl.ServiceError, match=f"{address} has been away for 0.3 s"):
            list(loader)
        assert pool.stdout.read() == f"the service at {address} has been away for 0.3 s []\n"


@policies
@pytest.mark.mostly_slow
def test_a_stalled_trainer_holds_nobody_up_and_a_killed_ones_slabs_are_freed(policy, address):
    source = """
        batches = iter(dl.connect(sys.argv[1]))
        held = [next(batches) for _ in range(5)]
        print()
        input()
    """
    folder = Path(address.removeprefix("ipc://")).parent
    with (
        dl.serve(dataset(policy), BATCH, workers=2, bind=address),
        script(source, address) as trainer,
    ):
        trainer.stdout.readline()
        trainer.send_signal(signal.SIGSTOP)
        with dl.connect(address) as loader:
            assert digests(loader) == undisturbed(policy)
        workers = descendants("worker")
        assert any(slabs(worker.pid) for worker in workers)
        trainer.kill()
        until(lambda: not any(slabs(worker.pid) for worker in workers))
        until(lambda: not list(folder.glob("*.in")))
        with dl.connect(address) as loader:
            assert digests(loader) == undisturbed(policy)


def live():
    source = Shards([10**6])
    source.repeatable = False
    return source


@pytest.mark.parametrize("role", ["worker", "pool", "coordinator"])
def test_a_live_source_that_loses_its_reader_is_an_error_and_is_not_replayed(role):
    with dl.Loader(live(), BATCH, workers=1, prefetch=4, timeout=20) as loader:
        batches = iter(loader)
        seen = next(batches)["label"].tolist()
        descendants(role)[0].kill()
        seen += labels_before(dl.ServiceError, "live source", batches)[0]
    assert seen == list(range(len(seen)))


def test_a_live_source_outlasts_a_signal_to_the_whole_job():
    with dl.Loader(live(), workers=1, prefetch=4) as loader:
        loader.peek()
        for process in descendants():
            process.terminate()
        assert [batch["label"][0] for batch in islice(loader, 100)] == list(range(100))


def test_a_worker_that_froze_before_the_coordinator_restarted_is_replaced():
    with dl.Loader(Numbers(40), 2, workers=1, prefetch=1, task_timeout=1) as loader:
        batches = iter(loader)
        first = digest(next(batches))
        descendants("worker")[0].suspend()
        descendants("coordinator")[0].kill()
        assert [first, *map(digest, batches)] == digests(dl.Loader(Numbers(40), 2, workers=0))
