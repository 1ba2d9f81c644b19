import importlib.metadata
import re
import signal
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

import dataloader as dl
from tests.support import COMMAND, ROOT, interpreter

NUMBERS = '[dataset]\ntype = "arrays"\ndata = [0, 1, 2, 3, 4]\n[loader]\nbatch_size = 2\n'
BATCHES = [[0, 1], [2, 3], [4]]


@pytest.fixture
def python(tmp_path):
    """Starts an interpreter in the test's folder, with all of its output in `stdout`."""
    with ExitStack() as started:

        def python(*arguments, cwd=tmp_path):
            return started.enter_context(interpreter(*arguments, cwd=cwd))

        yield python


@pytest.fixture
def job(tmp_path):
    """A config in another folder than the one that commands run in."""
    (tmp_path / "project").mkdir()
    path = tmp_path / "project/job.toml"
    path.write_text(NUMBERS)
    return path


def wait_for(process, text):
    seen = ""
    for line in process.stdout:
        if text in line:
            return line
        seen += line
    pytest.fail(f"it ended without saying {text!r}:\n{seen}")


def finish(process, status=0):
    output = process.stdout.read()
    assert process.wait() == status, output
    assert "Traceback" not in output
    return output


def read(address):
    with dl.connect(address) as loader:
        return [batch["data"].tolist() for batch in loader]


def folder_of(address):
    return Path(address.removeprefix("ipc://")).parent


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_both_commands_and_leaves_nothing(python, job, address, number):
    worker = python(*COMMAND, "worker", "--connect", address, "-n", 2, "--name", "first")
    wait_for(worker, "waiting for the service")
    serve = python(*COMMAND, "serve", job, "--bind", address, "--workers", 0)
    assert address in wait_for(serve, "serving")
    wait_for(worker, "2 workers joined")
    assert read(address) == BATCHES
    for process in (worker, serve):
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        finish(process)
        assert children
        assert not any(child.is_running() for child in children)
    assert not list(folder_of(address).iterdir())


def test_a_signal_while_the_dataset_is_built_stops_serve(python, job, address):
    job.write_text('dataset.type = "slow:build"')
    job.with_name("slow.py").write_text(
        # Python can miss a signal that comes just before a sleep, until that sleep ends.
        "import time\ndef build():\n print('building', flush=True)\n while True: time.sleep(0.1)"
    )
    serve = python(*COMMAND, "serve", job, "--bind", address)
    wait_for(serve, "building")
    serve.terminate()
    assert finish(serve) == ""


def test_a_pool_elsewhere_finds_modules_and_paths_beside_the_config(python, job, address):
    job.write_text(NUMBERS + 'workers = 0\n[[transforms]]\ntype = "workers:shift"')
    job.with_name("shift.txt").write_text("10")
    job.with_name("workers.py").write_text(
        "from pathlib import Path\n"
        "def shift(sample):\n"
        "    return sample['data'] + int(Path('shift.txt').read_text())"
    )
    python(*COMMAND, "serve", "project/job.toml", "--bind", address)
    python(*COMMAND, "worker", "--connect", address, "-n", 1)
    assert read(address) == [[10, 11], [12, 13], [14]]


@pytest.mark.parametrize("winner", ["option", "config", "environment"])
def test_an_option_beats_the_config_which_beats_the_environment(
    python, job, address, monkeypatch, winner
):
    folder = folder_of(address)
    monkeypatch.setenv("DATALOADER_ADDRESS", "ipc://environment")
    if winner != "environment":
        job.write_text(NUMBERS + f'workers = 3\nbind = "ipc://{folder}/config"')
    option = ["--bind", "ipc://option"] if winner == "option" else []
    serve = python(*COMMAND, "serve", job, "--workers", 1, *option, cwd=folder)
    assert re.search(f" 1 workers joined .*{folder}/{winner}$", wait_for(serve, "joined"))
    assert read(f"ipc://{folder}/{winner}") == BATCHES


def test_a_second_service_at_an_address_is_refused(python, job, address):
    arguments = *COMMAND, "serve", job, "--bind", address, "--workers", 1
    wait_for(python(*arguments), "serving")
    assert f"already running at {address}" in finish(python(*arguments), 1)
    assert read(address) == BATCHES


def test_serve_fails_when_its_service_does(python, job, address):
    serve = python(*COMMAND, "serve", job, "--bind", address, "--workers", 0)
    wait_for(serve, "serving")
    (keeper,) = psutil.Process(serve.pid).children()
    keeper.kill()
    assert "the service has stopped" in finish(serve, 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("shufle = true", "[loader]: unknown key 'shufle'; did you mean 'shuffle'?"),
        ("threads = 0", "threads must be a whole number of at least 1"),
        ('worker_memory = "lots"', "worker_memory must be a number of bytes"),
    ],
)
def test_a_mistake_in_a_config_is_one_line(python, job, address, line, message):
    job.write_text(NUMBERS + line)
    (output,) = finish(python(*COMMAND, "serve", job, "--bind", address), 1).splitlines()
    assert output.startswith(f"Error: {job}: {message}")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["serve", "absent.toml"], 1, "absent.toml: cannot read it"),
        (["serve", "project/job.toml", "--bind", "a b"], 1, "Error: 'a b' is not an address"),
        (["serve", "project/job.toml", "--workers", "many"], 2, "'--workers': must be a whole"),
        (["worker", "--connect", "a b"], 1, "Error: 'a b' is not an address"),
        (["worker", "-n", "-1"], 2, "must be a whole number or auto, got '-1'"),
    ],
)
def test_a_bad_argument_is_explained(python, job, address, monkeypatch, arguments, status, message):
    monkeypatch.setenv("DATALOADER_ADDRESS", address)
    assert message in finish(python(*COMMAND, *arguments), status)


def test_users_text_cannot_drive_the_terminal(python, job, address):
    odd = job.rename(job.with_name("[red]\x1b]0;x\x07.toml"))
    shown = r"[red]\x1b]0;x\x07.toml"
    arguments = *COMMAND, "serve", odd, "--bind", address, "--workers", 0
    assert shown in wait_for(python(*arguments), "serving")
    odd.write_text("")
    assert shown in finish(python(*arguments), 1)


def test_version(python):
    try:
        version = importlib.metadata.version("dataloader-service")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("the package is not installed")
    assert finish(python(*COMMAND, "--version")) == f"dataloader, version {version}\n"


CHECK_MNIST = """
import gzip, sys
import numpy as np
import dataloader as dl

address, root = sys.argv[1:]
def raw(name, header):
    with gzip.open(f"{root}/t10k-{name}-ubyte.gz") as file:
        return np.frombuffer(file.read(), np.uint8, offset=header)
images = (raw("images-idx3", 16).reshape(-1, 1, 28, 28) / 255).astype(np.float32)
labels = raw("labels-idx1", 8).astype(np.int64)

with dl.connect(address) as loader:
    for _ in range(2):
        order = []
        for batch in loader:
            np.testing.assert_array_equal(batch["data"], images[batch.index], strict=True)
            np.testing.assert_array_equal(batch["label"], labels[batch.index], strict=True)
            order += batch.index.tolist()
        assert order != sorted(order) == list(range(10_000))
        print("checked", len(order))
"""


def test_serve_and_worker_feed_a_script_the_real_mnist(python, job, address, corpus):
    root = (corpus / "mnist").absolute()
    job.write_text(
        f"dataset = {{type = 'mnist', root = '{root}', train = false}}\n"
        "loader = {batch_size = 256, shuffle = true, workers = 0}"
    )
    python(*COMMAND, "serve", job, "--bind", address)
    python(*COMMAND, "worker", "--connect", address, "-n", 2)
    assert finish(python("-c", CHECK_MNIST, address, root)) == "checked 10000\n" * 2


@pytest.mark.slow
def test_the_demo_learns(python):
    pytest.importorskip("sklearn")
    output = finish(python(ROOT / "examples/demo.py"))
    assert float(re.search(r"accuracy: +([\d.]+)%", output)[1]) > 95
    assert "samples/s" in output
    assert not folder_of(re.search(r"ipc://\S+", output)[0]).exists()
