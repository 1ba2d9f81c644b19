"""Nothing waits for ever or blames the data when the host, or an argument, is the trouble."""

import logging
import os
import resource
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import dataloader as dl
from dataloader.client import clock
from tests.support import Gate, Numbers, Shards, descendants, script, until


def output_of(source):
    with script(source) as process:
        return process.stdout.read()


class Doomed(Numbers):
    """Once it is loaded, every fork of that process dies by a signal."""

    def __setstate__(self, state):
        vars(self).update(state)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.register_at_fork(after_in_child=lambda: os.kill(os.getpid(), self.number))


@pytest.mark.parametrize(("number", "name"), [(6, "SIGABRT"), (9, "SIGKILL")])
def test_workers_that_die_by_a_signal_as_they_start_are_an_error(number, name):
    data = Doomed(100)
    data.number = number
    said = f"keeps crashing as it starts.*{name}"
    with dl.Loader(data, 10, workers=2) as loader, pytest.raises(dl.ServiceError, match=said):
        list(loader)


def test_a_deleted_socket_folder_comes_back(address):
    with (
        dl.serve(Numbers(800), 8, workers=1, bind=address),
        dl.connect(address, prefetch=2, timeout=60) as loader,
    ):
        batches = iter(loader)
        labels = [next(batches)["label"]]
        shutil.rmtree(Path(address.removeprefix("ipc://")).parent)
        descendants("worker")[0].kill()
        labels += [batch["label"] for batch in batches]
        with dl.connect(address, timeout=60) as late:
            assert late.peek().size == 8
    assert np.concatenate(labels).tolist() == list(range(800))


@pytest.mark.parametrize("started", [False, True])
def test_a_trainer_at_its_descriptor_limit_is_told_and_can_go_on(started):
    said = output_of(f"""
        import contextlib, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        with dl.Loader(Numbers(4000, 4096), 4, workers=1) as loader:
            batches, files = iter(loader), []
            kept = [next(batches)] if {started} else []  # keeping them calls for new slabs
            with contextlib.suppress(OSError):
                while True:
                    files.append(os.open(os.devnull, os.O_RDONLY))
            try:
                for batch in batches:
                    kept.append(batch)
            except dl.ServiceError as error:
                print(error)
            for file in files:
                os.close(file)
            kept += batches
            print([batch["data"][0, 0] for batch in kept] == list(range(0, 4000, 4)))
    """)
    assert "at its limit of 200 open files" in said
    assert said.endswith("True\n")


def test_a_slab_that_cannot_be_allocated_is_no_fault_of_a_sample():
    said = output_of("""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))  # shared memory is a file
        with dl.Loader(Numbers(40, 100_000).skip_errors(1), 4, workers=1) as loader:
            try:
                list(loader)
            except dl.ServiceError as error:
                print(error)
    """)
    assert "bytes of shared memory" in said
    assert "Lower batch_size" in said


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("data", [Numbers(10), Shards([10])], ids=["random", "stream"])
def test_absurd_epochs_and_batch_sizes_work_or_are_refused(data, workers):
    with dl.Loader(data, 4, shuffle=True, workers=workers, timeout=60) as loader:
        for epoch in 2**63 + 1, 2**64, 10**30:
            with pytest.raises(dl.ConfigError, match="epoch"):
                loader.set_epoch(epoch)
            with pytest.raises(dl.ConfigError, match="epoch"):
                loader.load_state_dict(loader.state_dict() | {"epoch": epoch})
        loader.set_epoch(2**62)
        assert sorted(label for batch in loader for label in batch["label"]) == list(range(10))
    with dl.Loader(data, 10**12, workers=workers, timeout=60) as loader:
        assert [batch.size for batch in loader] == [10]
    for filled in {"repeat": True}, {"last_batch": "pad"}:
        with pytest.raises(dl.ConfigError, match="batch_size is 1,000,000,000,000"):
            dl.Loader(data, 10**12, workers=workers, **filled).peek()


class Heavy(Numbers):
    """Loading it waits, as importing torch does."""

    def __setstate__(self, state):
        vars(self).update(state)
        self.gate([0])


def test_workers_that_are_loading_the_pipeline_are_starting(tmp_path):
    data = Heavy(8)
    data.gate = Gate(tmp_path, 0)
    with dl.Loader(data, 4, workers=1, timeout=0.3) as loader:
        batches = iter(loader)
        assert "starting" in loader.stats()["verdict"]
        with pytest.raises(TimeoutError, match="workers are still starting"):
            next(batches)
        data.gate.open()
        assert next(retrying(batches))["label"].tolist() == [0, 1, 2, 3]


def retrying(batches):
    while True:
        try:
            yield next(batches)
        except TimeoutError:
            continue


def test_a_worker_that_is_importing_is_starting_and_shows_no_stack(tmp_path, monkeypatch, caplog):
    (tmp_path / "slow_import.py").write_text(
        "import pathlib\nfrom tests.support import until\n"
        "until(pathlib.Path(__file__).with_name('go').exists)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(clock, "LONG_WAIT", 0)
    monkeypatch.setattr(clock, "LONG_WAIT_FACTOR", 0)
    data = Numbers(8, hook=lambda _: __import__("slow_import"))
    with dl.Loader(data, 4, workers=1, timeout=0.3) as loader, caplog.at_level(logging.WARNING):
        batches = iter(loader)

        def explained():
            with pytest.raises(TimeoutError):
                next(batches)
            return "still starting: it is importing slow_import" in caplog.text

        until(explained)
        (tmp_path / "go").touch()
        assert len(list(islice(retrying(batches), 2))) == 2
    assert 'slow_import.py", line' not in caplog.text
