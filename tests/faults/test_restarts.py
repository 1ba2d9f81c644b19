"""Services that are slow to build, or that come back with edited code."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import dataloader as dl
from dataloader.client import commands
from dataloader.plan.describe import describe
from dataloader.transport import control
from dataloader.transport.address import Address
from tests.support import Gate, Numbers, command, script, until

STEPS = """
GAIN = 2

def helper(value):
    return value + 1

def step(fields, offset=5):
    return {"data": helper(fields["data"]) * GAIN - offset}
"""


def signature(source):
    module = {"__name__": "steps"}
    exec(source, module)
    return describe(Numbers(8).map_batches(module["step"]), 4, False, 0, None, False)[1].signature


@pytest.mark.parametrize(
    ("old", "new"), [("- offset", "+ offset"), ("+ 1", "+ 3"), ("= 2", "= 4"), ("=5", "=6")]
)
def test_an_edit_to_what_a_transform_does_makes_another_pipeline(old, new):
    assert signature(STEPS.replace(old, new)) != signature(STEPS)


def test_comments_and_blank_lines_do_not():
    assert signature("# Steps.\n\n" + STEPS.replace("+ 1", "+ 1  # one")) == signature(STEPS)


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # an edit in the same second would be missed
    (tmp_path / "steps.py").write_text(STEPS)
    (tmp_path / "job.toml").write_text(
        '[dataset]\ntype = "tests.support:Numbers"\nsize = 4000\n'
        '[[transforms]]\ntype = "steps:step"\n[loader]\nbatch_size = 4\n'
    )
    return tmp_path / "job.toml"


def edit(job):
    job.with_name("steps.py").write_text(STEPS.replace("- offset", "+ offset"))


def test_a_client_gets_no_batch_from_a_service_that_restarts_with_an_edit(job, address):
    serve = "serve", job, "--bind", address, "--workers", 1
    with command(*serve) as first, dl.connect(address, prefetch=2) as loader:
        batches = iter(loader)
        seen = [next(batches)]
        first.terminate()
        first.wait()
        edit(job)
        with command(*serve), pytest.raises(dl.ServiceError, match="another pipeline"):
            seen.extend(batches)
    assert [batch["data"][0, 0] for batch in seen] == [8 * n - 3 for n in range(len(seen))]


def test_a_pool_that_joins_after_an_edit_is_refused(job, address):
    with command("serve", job, "--bind", address, "--workers", 1), dl.connect(address) as loader:
        loader.peek()
        edit(job)
        with command("worker", "--connect", address, "-n", 1) as pool:
            assert "has imported other code" in pool.stdout.read()
            assert pool.wait() == 1
        assert [batch["data"][0, 0] for batch in loader] == [8 * n - 3 for n in range(1000)]


class SlowToBuild(Numbers):
    def __init__(self, folder):
        Gate(Path(folder), 0)([0])
        super().__init__(8)


@pytest.mark.slow
def test_pools_and_trainers_wait_for_as_long_as_a_dataset_is_being_built(
    tmp_path, address, monkeypatch
):
    (config := tmp_path / "job.toml").write_text(
        f'[dataset]\ntype = "{__name__}:SlowToBuild"\nfolder = "{tmp_path}"\n'
        "[loader]\nbatch_size = 4\nworkers = 0\n"
    )
    impatient_pool = """
        from dataloader.cli.main import main
        from dataloader.transport import control
        control.ABSENCE = 0.5
        main()
    """
    gate = Gate(tmp_path, 0)
    with (
        script(impatient_pool, "worker", "--connect", address, "-n", 1) as pool,
        command("serve", config, "--bind", address),
        ThreadPoolExecutor(1) as threads,
    ):
        gate.waiting()
        monkeypatch.setattr(control, "ABSENCE", 1)
        connecting = threads.submit(dl.connect, address)
        try:
            with pytest.raises(TimeoutError, match="still building its dataset"):
                dl.connect(address, timeout=3)
            with command("status", "--connect", address) as status:
                assert "building" in status.stdout.read()
                assert status.wait() == 0
            with pytest.raises(dl.ServiceError, match="still building its dataset"):
                commands.scale(Address.parse(address), 2, timeout=3)
            assert not connecting.done()
            assert pool.poll() is None
        finally:
            monkeypatch.undo()
            gate.open()
        with connecting.result() as loader:
            assert [batch.size for batch in loader] == [4, 4]
        pool.terminate()
        until(lambda: pool.poll() is not None)
