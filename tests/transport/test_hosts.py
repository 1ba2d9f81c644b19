"""A coordinator, two worker hosts and two ranks, each in a network namespace of its own.

The bridge between them is in one too, so the machine's own network is never touched. A namespace
has no name, and ends with the last process in it.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from itertools import islice

import pytest

import dataloader as dl
from dataloader.transport.tcp.keys import write_key
from tests.support import COMMAND, ROOT, Numbers, digests, noisy, running, until

HOSTS = {name: f"10.7.0.{n}" for n, name in enumerate(["head", "a", "b", "rank0", "rank1"], 1)}
ADDRESS, DATA_PORT = f"tcp://{HOSTS['head']}:5555", 5556
CONFIG = '[dataset]\ntype = "mine:data"\n[loader]\nbatch_size = 8\nshuffle = true\nworkers = 0\n'
MODULE = """
import os
from tests.support import Numbers, noisy

def note(indices):
    with open("reads", "a") as file:
        file.write(f"{os.environ['HOST']} {indices[0]}\\n")

data = Numbers(10**7, 256, note).map_batches(noisy)
"""
RANK = """
import json, sys
import dataloader as dl
from dataloader.client.commands import scale
from dataloader.transport.address import Address
from tests.support import digest

with dl.connect(rank=int(sys.argv[1]), world_size=2, timeout=40, prefetch=8) as loader:
    batches = iter(loader)
    for line in sys.stdin:
        if line == "pools\\n":  # the size that they have already
            print(json.dumps(scale(Address.parse(None), 1)))
        else:
            taken = [next(batches) for _ in range(int(line))]
            print(json.dumps([(int(batch.index[0]), digest(batch)) for batch in taken]))
"""


@pytest.fixture(scope="module")
def privilege():
    if not all(map(shutil.which, ["ip", "unshare", "nsenter"])):
        pytest.skip("needs ip, unshare and nsenter")
    probe = "ip link add name br0 type bridge && ip link add name v0 type veth peer name v1"
    if subprocess.run(["unshare", "--net", "sh", "-c", probe], capture_output=True).returncode:
        pytest.skip("needs the privilege to make network namespaces")


class Cluster:
    def __init__(self, folder, stack):
        self.folder, self._stack, self.got = folder, stack, ([], [])
        self._holders = {name: self._namespace() for name in ["switch", *HOSTS]}
        self.ip("switch", "link add name br0 up type bridge")
        for name, address in HOSTS.items():
            peer = f"peer name eth0 netns {self._holders[name]}"
            self.ip("switch", f"link add name to-{name} up master br0 type veth {peer}")
            self.ip(name, f"address add {address}/24 dev eth0", "link set eth0 up")
        write_key(folder / "key")
        (folder / "mine.py").write_text(MODULE)
        (folder / "job.toml").write_text(CONFIG)
        self.start("head", *COMMAND, "serve", "job.toml")
        self.ranks = [self.start(f"rank{rank}", "-uc", RANK, str(rank)) for rank in (0, 1)]

    def _spawn(self, command, **options):
        return self._stack.enter_context(running(command, stdin=subprocess.PIPE, **options))

    def _namespace(self):
        holder = self._spawn(["unshare", "--net", "sh", "-c", "echo made; exec cat"])
        assert holder.stdout.readline() == "made\n"
        return holder.pid

    def _inside(self, host):
        return ["nsenter", f"--net=/proc/{self._holders[host]}/ns/net"]

    def ip(self, host, *commands):
        batch = "\n".join(commands) + "\n"
        subprocess.run([*self._inside(host), "ip", "-b", "-"], input=batch, text=True, check=True)

    def start(self, host, *arguments, cwd=None):
        environment = os.environ | {
            "PYTHONPATH": str(ROOT),
            "DATALOADER_ADDRESS": ADDRESS,
            "DATALOADER_KEY": str(self.folder / "key"),
            "HOST": host,
        }
        with (self.folder / f"{host}.log").open("a") as log:
            command = [*self._inside(host), sys.executable, *arguments]
            return self._spawn(command, env=environment, cwd=cwd or self.folder, stderr=log)

    def pool(self, host, cwd=None):
        options = "-n", "1", "--name", host, "--bind", f"0.0.0.0:{DATA_PORT}"
        return self.start(host, *COMMAND, "worker", *options, cwd=cwd)

    def log(self, host):
        return (self.folder / f"{host}.log").read_text()

    def _ask(self, rank, request):
        print(request, file=self.ranks[rank].stdin, flush=True)

    def _answer(self, rank):
        return json.loads(
            self.ranks[rank].stdout.readline() or pytest.fail(self.log(f"rank{rank}"))
        )

    def pools(self):
        self._ask(0, "pools")
        return self._answer(0)

    def read(self, steps=16):
        """Take some steps. For each rank, the hosts that worked on them."""
        for rank in (0, 1):
            self._ask(rank, steps)
        for rank in (0, 1):
            self.got[rank].extend(self._answer(rank))
        return [self.makers(got[-steps:]) for got in self.got]

    def makers(self, got):
        firsts = {str(first) for first, _ in got}
        reads = map(str.split, (self.folder / "reads").read_text().splitlines())
        return {host for host, first in reads if first in firsts}

    def read_until(self, *makers):
        until(lambda: self.read() == list(makers))

    def check_digests(self):
        data = Numbers(10**7, 256).map_batches(noisy)
        for rank, got in enumerate(self.got):
            with dl.Loader(data, 8, shuffle=True, workers=0, rank=rank, world_size=2) as local:
                assert [digest for _, digest in got] == digests(islice(local, len(got)))


@pytest.fixture
def cluster(privilege, tmp_path):
    with ExitStack() as stack:
        yield Cluster(tmp_path, stack)


@pytest.mark.slow
def test_a_host_is_cut_off_and_brought_back_and_another_vanishes(cluster):
    _, b = cluster.pool("a"), cluster.pool("b")
    cluster.read_until({"a", "b"}, {"a", "b"})
    cluster.ip("switch", "link set to-a nomaster")  # its packets are dropped, and nobody is told
    cluster.read_until({"b"}, {"b"})
    until(lambda: cluster.pools() == ["b"])
    cluster.ip("switch", "link set to-a master br0")
    cluster.read_until({"a", "b"}, {"a", "b"})

    cluster.ip("switch", "link set to-b nomaster")  # first, so that no connection is closed
    b.kill()
    cluster.read_until({"a"}, {"a"})
    until(lambda: cluster.pools() == ["a"])
    cluster.read()
    cluster.check_digests()


@pytest.mark.slow
def test_a_data_port_that_one_rank_cannot_reach(cluster):
    cluster.ip("rank1", f"route add blackhole {HOSTS['b']}")
    cluster.pool("a"), cluster.pool("b")
    cluster.read_until({"a", "b"}, {"a"})
    warning = f"cannot reach the pool at tcp://{HOSTS['b']}:{DATA_PORT}"
    until(lambda: cluster.read(1) and warning in cluster.log("rank1"))
    assert cluster.makers(cluster.got[1]) == {"a"}
    assert "cannot reach" not in cluster.log("rank0")
    cluster.ip("rank1", f"route del blackhole {HOSTS['b']}")
    cluster.read_until({"a", "b"}, {"a", "b"})
    cluster.check_digests()


@pytest.mark.slow
def test_a_pool_that_lacks_the_module_says_so_and_the_job_goes_on(cluster, tmp_path):
    (tmp_path / "empty").mkdir()
    _, b = cluster.pool("a"), cluster.pool("b", cwd=tmp_path / "empty")
    cluster.read()
    assert b.wait(30) == 1
    assert "No module named 'mine'" in cluster.log("b")
    assert cluster.read() == [{"a"}, {"a"}]
    cluster.check_digests()
