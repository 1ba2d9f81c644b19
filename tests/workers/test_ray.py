"""A real two-node Ray cluster, in namespaces where only loopback exists and nothing outlives it."""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from unittest import mock

import psutil
import pytest
from click.testing import CliRunner

import dataloader as dl
from dataloader.cli.main import worker
from dataloader.transport.tcp.keys import read_key, write_key
from tests.support import ROOT, command, descendants, digest, digests, gone, until

ISOLATED = (
    *("unshare", "--map-current-user", "--keep-caps", "--net", "--pid", "--mount-proc"),
    *("--kill-child", "sh", "-c", 'ip link set lo up && exec "$@"', "-"),
)
# Under another host name, pools get neither the service's sys.path nor its shared memory.
ELSEWHERE = "unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "-"
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: take loopback as the own address
}
MODULE = """
import dataloader as dl

class Noise(dl.RandomDataset):
    def size(self):
        return 1200

    def next(self, indices):
        return {"data": dl.rng().random((len(indices), 500)), "label": indices}
"""


def calling(name, folder):
    return (
        sys.executable,
        "-uc",
        f"from tests.workers.test_ray import *; {name}(Path({str(folder)!r}))",
    )


def run_cluster(folder):
    """Two nodes of one CPU. Each line of input removes the second, or brings it back."""
    from ray.cluster_utils import Cluster

    # Even with reporting and the dashboard off, this process asks clouds' metadata servers.
    mock.patch("ray._private.node.Node.start_api_server").start()
    mock.patch("ray._private.accelerators.get_all_accelerator_resource_names", set).start()
    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "temp_dir": str(folder / "ray")}
    alert = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}
    cluster = Cluster()
    cluster.add_node(**node, include_dashboard=False, no_monitor=True, _system_config=alert)
    while True:
        second = cluster.add_node(**node)
        print("cluster", cluster.address)
        input()
        cluster.remove_node(second, allow_graceful=False)
        input()


def check_key_is_hidden(key, folder):
    secret = read_key(key).secret
    files = [file for file in (folder / "ray").rglob("*") if file.is_file()]
    assert {"shipped.py", "raylet.out"} <= {file.name for file in files}
    assert [file for file in files if secret in file.read_bytes()] == []
    for process in psutil.process_iter(["cmdline", "environ"]):
        words = [*(process.info["cmdline"] or ()), *(process.info["environ"] or {}).values()]
        assert secret.decode() not in " ".join(words)


def run_job(folder):
    import ray

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    nodes = subprocess.Popen([*ELSEWHERE, *calling("run_cluster", folder)], **pipes)
    (code := folder / "code").mkdir()
    (code / "shipped.py").write_text(MODULE)
    write_key(key := code / "my [own] key")
    os.chdir(code)
    sys.path.append(str(code))
    data = importlib.import_module("shipped").Noise()
    expected = digests(dl.Loader(data, 4, shuffle=True, workers=0))
    cluster = next(line for line in nodes.stdout if line.startswith("cluster")).split()[1]

    def workers(count):
        def look():
            time.sleep(0.1)  # listing processes without a pause would take a core from Ray
            return len(found := descendants("worker")) == count and found

        return until(look, 60)

    def free_cpus():
        return ray.available_resources().get("CPU", 0)

    with (
        dl.serve(data, 4, shuffle=True, workers=0, bind="tcp://0.0.0.0:0", key=key) as service,
        ExitStack() as started,
    ):
        options = "--ray", cluster, "-n", "2", "--connect", service.address, "--key", key
        pools = started.enter_context(command("worker", *options, stdout=None, stderr=None))
        ray.init(cluster)
        first = workers(2)
        with dl.connect(service.address, key, prefetch=4, timeout=30) as loader:
            batches = map(digest, loader)
            seen = list(islice(batches, 100))
            nodes.stdin.write("remove\n")
            workers(1)
            seen += islice(batches, 100)
            nodes.stdin.write("add\n")
            assert len(set(workers(2)) & set(first)) == 1  # Ray has restarted the lost actor
            assert [*seen, *batches] == expected
        check_key_is_hidden(key, folder)

        until(lambda: free_cpus() == 0)
        service.scale(1)
        (killed,) = workers(1)
        until(lambda: free_cpus() == 1)
        killed.parent().kill()
        until(lambda: gone([killed]))
        service.scale(2)
        last = workers(2)
        pools.terminate()
        assert pools.wait() == 0
        until(lambda: gone(last))

        # This process joined Ray by itself, and shipped nothing.
        with (
            dl.ray_workers(service.address, 1, key=key) as lacking,
            pytest.raises(dl.ServiceError, match="No module named 'shipped'"),
        ):
            lacking.wait()
        until(lambda: free_cpus() == 2)


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="ray is not installed")
@pytest.mark.timeout(180)
@pytest.mark.slow
def test_a_job_on_ray_outlives_a_node_and_follows_scale():
    if subprocess.call(["env", *ISOLATED, *ELSEWHERE, "true"]):
        pytest.skip("this needs unshare, ip and the right to make namespaces")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short, for Ray's sockets
        own = {"PYTHONPATH": str(ROOT), "RAY_TMPDIR": folder, "HOME": folder}
        result = subprocess.run(
            [*ISOLATED, *calling("run_job", folder)],
            env=inherited | QUIET | own,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert result.returncode == 0, result.stdout
        assert read_key(Path(folder, "code", "my [own] key")).secret.decode() not in result.stdout


def test_a_local_address_is_refused():
    with pytest.raises(dl.ConfigError, match="need a service at a tcp:// address, got 'train'"):
        dl.ray_workers("train")


def test_missing_ray_is_named_with_its_extra(tmp_path, monkeypatch):
    write_key(tmp_path / "key")
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(dl.ConfigError, match=r"pip install .*\[ray\]"):
        dl.ray_workers("tcp://127.0.0.1:1", key=tmp_path / "key")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--pool-size", "2"], "need --ray"),
        (["--ray", "127.0.0.1:1", "--bind", "127.0.0.1"], "cannot go with --ray"),
        (["--ray", "127.0.0.1:1", "--runtime-env", "[]"], "must be a JSON object"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    result = CliRunner().invoke(worker, options)
    assert result.exit_code == 2
    assert message in result.output
