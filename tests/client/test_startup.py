"""Starting from wherever people start, and leaving nothing behind."""

import os
import signal
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import dataloader as dl
from dataloader.transport.address import private_folder
from tests.support import Gate, Numbers, descendants, gone, interpreter, script, until


def files_of(pid):
    return list(private_folder().glob(f"loader-{pid}-*"))


def test_nothing_starts_or_is_copied_until_first_use():
    array = np.zeros(4)
    with dl.Loader(dl.datasets.Arrays(data=array), 4, workers=1) as loader:
        assert (len(loader), loader.epoch, loader.state_dict()["samples"]) == (1, 0, 0)
        assert not descendants()
        array += 1
        assert loader.peek()["data"].tolist() == [1] * 4


def test_closing_leaves_no_process_file_thread_or_descriptor():
    me = psutil.Process()
    before = me.num_fds(), me.num_threads()
    with dl.Loader(Numbers(100), 4, workers=3) as loader:
        loader.peek()
        until(lambda: len(descendants("worker")) == 3)
        started = descendants()
        assert {oct(path.stat().st_mode)[-2:] for path in files_of(me.pid)} == {"00"}
    assert not any(process.is_running() for process in started)
    assert not files_of(me.pid)
    until(lambda: me.num_fds() <= before[0] and me.num_threads() <= before[1])
    with pytest.raises(dl.ServiceError, match="closed"):
        loader.peek()


def test_a_script_needs_no_main_guard_and_may_be_a_daemon():
    source = """
        import multiprocessing, threading
        print("top level")
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        class Local(dl.RandomDataset):
            def size(self): return 4
            def next(self, indices): return {"data": indices}
        def train(offset):
            data = Local().map(lambda sample: sample["data"] + offset)
            print([batch["data"].tolist() for batch in dl.Loader(data, 2, workers=2)])
        train(10)
        child = multiprocessing.get_context("fork").Process(target=train, args=[20], daemon=True)
        child.start(); child.join()
    """
    with script(source) as trainer:
        assert trainer.stdout.read() == "top level\n[[10, 11], [12, 13]]\n[[20, 21], [22, 23]]\n"
        assert not files_of(trainer.pid)


def test_a_lock_held_by_the_trainer_is_not_inherited():
    with LOCK, dl.Loader(Numbers(4, hook=take_lock), 2, workers=1) as loader:
        assert len(list(loader)) == 2


LOCK = threading.Lock()


def take_lock(indices):
    assert LOCK.acquire(blocking=False)
    LOCK.release()


def test_a_dataset_may_start_processes_of_its_own():
    def fork_a_child(indices):
        import multiprocessing

        child = multiprocessing.get_context("fork").Process(target=os._exit, args=[7])
        child.start()
        child.join()
        assert child.exitcode == 7

    with dl.Loader(Numbers(4, hook=fork_a_child), 2, workers=1) as loader:
        assert len(list(loader)) == 2


@pytest.mark.slow
def test_many_first_batches_and_forgotten_loaders_leak_nothing():
    me = psutil.Process()
    before = me.num_fds()
    with dl.Loader(Numbers(64, 10_000), 2, workers=2) as loader:
        assert [next(iter(loader)).epoch for _ in range(500)] == list(range(500))
        assert len(descendants()) == 5
        assert me.num_fds() < before + 50
    before = me.num_fds()
    for _ in range(3):
        assert len(list(dl.Loader(Numbers(4), 2, workers=1))) == 2
        assert not descendants()
    assert me.num_fds() <= before


def test_a_module_that_workers_cannot_import_is_named(tmp_path, monkeypatch):
    (tmp_path / "fleeting.py").write_text("def same(sample):\n    return sample\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    data = Numbers(4).map(__import__("fleeting").same)
    (tmp_path / "fleeting.py").unlink()
    with pytest.raises(dl.ServiceError, match="No module named 'fleeting'"):
        list(dl.Loader(data, workers=1))


def test_a_killed_trainer_takes_its_loader_along(tmp_path):
    source = """
        def hang(indices):
            import ctypes
            Path(sys_argv).touch()
            ctypes.PyDLL(None).sleep(1000)  # native code that keeps the interpreter's lock
        sys_argv = sys.argv[1]
        list(dl.Loader(Numbers(4, hook=hang), workers=2))
    """
    with script(source, tmp_path / "stuck") as trainer:
        until((tmp_path / "stuck").exists)
        started = descendants(root=trainer.pid)
        trainer.kill()
        trainer.wait()
        until(lambda: gone(started) and not files_of(trainer.pid), 5)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signalled_job_can_fetch_and_checkpoint(number):
    source = """
        import signal
        signal.signal(int(sys.argv[1]), lambda *_: None)
        with dl.Loader(Numbers(1000), 2, workers=2) as loader:
            batches = iter(loader)
            print(next(batches).step)
            input()
            print([next(batches).step for _ in range(200)][-1], loader.state_dict()["samples"])
    """
    with script(source, int(number)) as trainer:
        assert trainer.stdout.readline() == "0\n"
        for pid in [trainer.pid, *(process.pid for process in descendants(root=trainer.pid))]:
            os.kill(pid, number)
        assert trainer.communicate("\n")[0] == "200 402\n"
        assert trainer.returncode == 0


def test_an_address_holds_one_service(address, monkeypatch):
    monkeypatch.setattr("dataloader.transport.address.LOCK_WAIT", 0)
    with dl.serve(Numbers(4), workers=1, bind=address):
        with pytest.raises(dl.ServiceError, match="already running"):
            dl.serve(Numbers(8), bind=address)
        with dl.connect(address) as loader:
            assert len(list(loader)) == 4
    assert not list(Path(address.removeprefix("ipc://")).parent.iterdir())


def test_a_trainer_may_come_before_its_service(address):
    with script("print(); print(len(list(dl.connect(sys.argv[1]))))", address) as trainer:
        trainer.stdout.readline()
        with dl.serve(Numbers(6), 2, workers=1, bind=address):
            assert trainer.stdout.read() == "3\n"


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("a/b", "not an address"),
        ("ipc:///" + "x" * 200, "use at most"),
        ("ipc:///no/such/x", "No such"),
    ],
)
def test_bad_addresses(text, error):
    with pytest.raises(dl.ConfigError, match=error):
        dl.serve(Numbers(4), bind=text)


def test_connect_says_when_nobody_is_there(address):
    with pytest.raises(dl.ServiceError, match=r"no service answered.*dataloader serve"):
        dl.connect(address, timeout=0.1)


def test_closing_does_not_wait_for_a_stuck_worker(tmp_path):
    gate = Gate(tmp_path, 1)
    with dl.Loader(Numbers(4, hook=gate), workers=2) as loader:
        loader.peek()
        stuck = gate.waiting()
    assert not stuck.is_running()


@pytest.mark.parametrize(
    ("names", "unused"), [("rng", {"zmq"}), ("Loader", {"dataloader.workers.ray"})]
)
def test_importing_is_light(names, unused):
    heavy = {"torch", "rich", "click", "pyarrow", "psutil", "threadpoolctl"}
    heavy |= {"dataloader.workers.pool", "dataloader.coordinator.state", *unused}
    heavy |= {"dataloader.datasets", "dataloader.transforms", "dataloader.iterators"}
    source = f"import sys; from dataloader import {names}; print(*sys.modules)"
    with interpreter("-c", source) as process:
        loaded = set(process.stdout.read().split())
    assert "dataloader" in loaded
    assert not heavy & loaded


def test_what_is_imported_on_first_use_is_there_all_the_same():
    source = """
import dataloader as dl
print(set(dl.__all__) <= set(dir(dl)), hasattr(dl, "dataset"), dl.create("pad").__module__)
try:
    dl.register("csv")(print)
except dl.ConfigError as error:
    print(error)
from dataloader import *
print(datasets.CSV.__name__, transforms.Pad.__name__, iterators.DataIter.__name__)
"""
    with interpreter("-c", source) as process:
        assert process.stdout.read().splitlines() == [
            "True False dataloader.transforms.tensors",
            "'csv' already names dataloader.sources.tables.csv:CSV; choose another",
            "CSV Pad DataIter",
        ]
