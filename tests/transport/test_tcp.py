"""Services over TCP, on loopback. Another host is played by a process with another host name."""

import os
import socket
import subprocess
import time
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

import dataloader as dl
from dataloader.execute.frozen import CHUNK_BYTES
from dataloader.transport import control
from dataloader.transport import messages as m
from dataloader.transport.address import Address
from dataloader.transport.tcp.connections import DataConnections
from dataloader.transport.tcp.keys import read_key, write_key
from dataloader.transport.tcp.ports import Port
from tests.support import (
    Gate,
    Numbers,
    Shards,
    Tally,
    descendants,
    digest,
    digests,
    noisy,
    script,
    slabs,
    until,
)


@pytest.fixture
def key(tmp_path):
    write_key(tmp_path / "key")
    return tmp_path / "key"


def serve(data, key, workers=1, host="127.0.0.1", **options):
    bind = f"tcp://{host}:0"
    return dl.serve(data, 8, shuffle=True, workers=workers, bind=bind, key=key, **options)


def expected(data, epochs=1):
    with dl.Loader(data, 8, shuffle=True, workers=0) as loader:
        return digests(loader, epochs)


def connect_from_afar(service, key):
    with mock.patch("socket.gethostname", return_value="trainer"):
        return dl.connect(service.address, key=key, timeout=30)


@contextmanager
def remote_pool(service, key, *options, silence=control.SILENCE):
    source = f"""
        import socket
        from dataloader.cli.main import main
        from dataloader.transport import control
        socket.gethostname, control.SILENCE = lambda: "elsewhere", {silence}
        main()
    """
    arguments = "worker", "--connect", service.address, "--key", key, "-n", 1, *options
    with script(source, *arguments, stderr=subprocess.STDOUT) as pool:
        try:
            yield pool
        finally:
            pool.terminate()
            pool.wait(30)


def listening(process):
    return [each.laddr.port for each in process.net_connections() if each.status == "LISTEN"]


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize(
    ("host", "data"),
    [
        ("localhost", Numbers(20, 20_000).map_batches(noisy)),  # several frames to a batch
        pytest.param(
            "[::1]",
            Shards([100, 200, 33]),
            marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6"),
        ),
    ],
)
def test_each_client_gets_the_same_batches_by_its_best_path(key, host, data):
    before, batches = len(slabs()), expected(data)
    with serve(data, key, host=host) as service:
        with connect_from_afar(service, key) as loader:
            assert digests(loader) == batches
            assert len(slabs()) <= before
        with dl.connect(service.address, key=key, timeout=30) as loader:
            assert digests(loader) == batches
            assert slabs()
            assert not loader._feed._remote.fds


def test_local_and_remote_pools_serve_one_client_and_never_show_the_key(key, tmp_path, capfd):
    tally, got = Tally(tmp_path), []
    with (
        serve(Numbers(10**6, hook=tally), key) as service,
        remote_pool(service, key, "--bind", "127.0.0.1", "--advertise", "localhost") as pool,
        dl.connect(service.address, key=key, timeout=30) as loader,
    ):
        batches = iter(loader)
        (worker,) = until(lambda: descendants("worker", pool.pid))

        def both_have_served():
            got.append(next(batches))
            makers = {pid for pid, first in tally.reads() if first in {b.index[0] for b in got}}
            return worker.pid in makers and len(makers) == 2

        until(both_have_served)
        processes = [*descendants(), psutil.Process(pool.pid)]
        shown = [word for p in processes for word in (*p.cmdline(), *p.environ().values())]
        pool.terminate()
        shown.append(pool.stdout.read())
        got += islice(batches, 200)  # the job outlives the pool
    with dl.Loader(Numbers(10**6), 8, shuffle=True, workers=0) as local:
        assert list(map(digest, got)) == digests(islice(local, len(got)))
    shown = "\n".join([*shown, *capfd.readouterr()])
    assert str(key) in shown
    assert "workers joined" in shown
    assert read_key(key).secret.decode() not in shown
    assert read_key(key).public.decode() not in shown


def test_a_wrong_key_is_called_a_wrong_key(key, tmp_path):
    write_key(wrong := tmp_path / "wrong")
    with serve(Numbers(8), key, workers=0) as service, remote_pool(service, wrong) as pool:
        with pytest.raises(dl.ServiceError, match="wrong key"):  # and not the timeout
            dl.connect(service.address, key=wrong, timeout=9)
        assert pool.wait(30) == 1
        assert "wrong key" in pool.stdout.read()


def knock(port, server=None, pair=None):
    """Whether one of our ports admits and answers a peer with these keys."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
        peer.linger, peer.probe_router = 0, True
        if server:
            peer.curve_serverkey, (peer.curve_publickey, peer.curve_secretkey) = server, pair
        endings = [each for each in zmq.Event if each.name.startswith("HANDSHAKE_")]
        with peer.get_monitor_socket(sum(endings)) as monitor:
            peer.connect(f"tcp://127.0.0.1:{port}")
            assert monitor.poll(30_000)
            event = recv_monitor_message(monitor)["event"]
            peer.disable_monitor()
        return event == zmq.EVENT_HANDSHAKE_SUCCEEDED and bool(peer.poll(30_000))


def test_every_port_admits_only_the_whole_key(key):
    ours, other = read_key(key), zmq.curve_keypair()
    with serve(Numbers(8), key) as service:
        until(lambda: descendants("gateway"))
        ports = {port for process in descendants() for port in listening(process)}
        assert len(ports - {Port.parse(service.address).number}) == 1  # the data port
        assert len(ports) == 2
        for port in ports:
            assert not knock(port)
            assert not knock(port, ours.public, other)
            assert not knock(port, ours.public, (ours.public, other[1]))
            assert knock(port, ours.public, (ours.public, ours.secret))


@pytest.mark.parametrize("role", ["gateway", "coordinator", "pool"])
def test_a_process_killed_during_a_task_loses_nothing(key, tmp_path, role, monkeypatch):
    monkeypatch.setattr("dataloader.client.protocol.MAX_REMINDER", 1000)  # must not be the remedy
    with dl.Loader(Numbers(400), 8, shuffle=True, workers=0) as local:
        batches = list(local)
    gate = Gate(tmp_path, batches[3].index[0])
    with serve(Numbers(400, hook=gate), key) as service, connect_from_afar(service, key) as loader:
        steps = iter(loader)
        got = [next(steps)]
        gate.waiting()
        (victim,) = descendants(role)
        victim.kill()
        until(lambda: set(descendants(role)) - {victim})
        # The task is held until the client has had time to reconnect and ask for what it lacks.
        wanted = partial(loader._feed.wanted, loader._cursor)
        with pytest.raises(dl.ServiceError, match="no batch came"):
            loader._feed.wait(lambda: None, wanted, 0.4)
        gate.open()
        got += steps
    assert list(map(digest, got)) == list(map(digest, batches))


def test_large_arrays_and_a_cache_are_copied_to_a_remote_pool(key, tmp_path):
    table = np.random.default_rng(0).integers(0, 256, (16, CHUNK_BYTES // 7), np.uint8)
    tally = Tally(tmp_path)

    def look_up(sample):
        tally([sample["label"]])
        return {"sum": table[sample["label"]].sum()}

    data = Numbers(16).map(look_up).cache()
    with (
        serve(data, key, workers=0) as service,
        remote_pool(service, key),
        dl.connect(service.address, key=key, timeout=30) as loader,
    ):
        got = digests(loader, 3)
    assert sorted(index for _, index in tally.reads()) == list(range(16))
    assert got == expected(data, 3)


def test_intermediate_arrays_stop_crossing_the_network(key):
    data = Numbers(400, 10_000).map_batches(lambda fields: {"sum": fields["data"].sum(1)})
    with (
        mock.patch.object(
            DataConnections, "_lease", autospec=True, side_effect=DataConnections._lease
        ) as arrivals,
        serve(data, key) as service,
        connect_from_afar(service, key) as loader,
    ):
        assert digests(loader) == expected(data)
    assert sum(call.args[1] for call in arrivals.call_args_list) < 2 * 8 * 80_000  # two batches'


def test_arrays_that_a_trainer_keeps_are_never_overwritten(key):
    with serve(Numbers(400, 40_000), key) as service, connect_from_afar(service, key) as loader:
        kept = [(b.index[0], b["data"][0, -9:]) for b in loader if b.step % 5 == 0]
    assert len(kept) == 10
    assert all((row == index).all() for index, row in kept)


def test_a_remote_pool_names_the_file_that_it_lacks(key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = Numbers(8)
    data.file = Path("labels.csv")
    data.file.touch()
    with serve(data, key, workers=0) as service, remote_pool(service, key) as pool:
        assert pool.wait(30) == 1
        assert "it needs labels.csv" in pool.stdout.read()


def test_connections_spread_over_threads_and_stay_few_with_many_pools(key, monkeypatch):
    monkeypatch.setattr("dataloader.transport.tcp.connections.usable_cores", lambda: 8)
    with closing(Port("127.0.0.1").listen()) as listener:
        port = listener.getsockname()
        pools = [m.DataPort(b"%d" % number, "elsewhere", port) for number in range(40)]
        with closing(
            DataConnections(Address.parse(str(Port(*port)), key), b"client")
        ) as connections:
            connections.follow(pools[:1])
            assert len({each.affinity for each in connections._pools[b"0"].sockets}) == 8
            connections.follow(pools)
            assert len(connections.fds) == 8 + 39


@pytest.mark.skipif(not os.path.exists("/proc/self/ns/net"), reason="needs Linux")
def test_one_host_means_one_name_boot_network_and_folder(key, tmp_path):
    def host():
        return Path(Address.parse("tcp://127.0.0.1:1", key).path).name

    here = host()
    for patch in [
        mock.patch("socket.gethostname", return_value="elsewhere"),
        mock.patch("pathlib.Path.read_text", return_value="another boot id"),
        mock.patch("os.readlink", return_value="net:[1]"),
        mock.patch("dataloader.transport.address.private_folder", return_value=tmp_path),
    ]:
        with patch:
            assert host() != here, patch.attribute
    assert host() == here


@pytest.mark.parametrize("text", ["tcp://head", "tcp://::1:5", "tcp://head:70000", "tcp://:5"])
def test_a_malformed_address_is_refused_with_the_right_form(key, text):
    with pytest.raises(dl.ConfigError, match="write tcp://HOST:PORT"):
        Address.parse(text, key)


def test_a_port_in_use_is_named(key):
    with closing(Port("127.0.0.1").listen()) as taken:
        address = str(Port(*taken.getsockname()))
        with pytest.raises(dl.ServiceError, match=f"cannot listen at {address}"):
            dl.serve(Numbers(8), bind=address, key=key)


@pytest.mark.slow
def test_a_remote_trainer_that_is_only_stopped_keeps_its_connections(key, tmp_path):
    trainer = """
        import socket
        socket.gethostname = lambda: "trainer"
        with dl.connect(sys.argv[1], sys.argv[2], prefetch=16) as loader:
            for batch in loader:
                print(batch.step)
    """
    gate, tally = Gate(tmp_path, 8), Tally(tmp_path)
    data = Numbers(8 * 20, 60_000, lambda indices: (gate(np.minimum(indices, 8)), tally(indices)))
    with (
        dl.serve(data, 8, workers=0, bind="tcp://127.0.0.1:0", key=key) as service,
        remote_pool(service, key, silence=2),
        script(trainer, service.address, key) as process,
    ):
        assert process.stdout.readline() == "0\n"
        before = set((stopped := psutil.Process(process.pid)).net_connections("tcp"))
        stopped.suspend()
        gate.open()  # the batches now fill every buffer on their way
        until(lambda: len(tally.reads()) >= 16)
        time.sleep(6)  # nothing is to happen, for several times the silence that drops a host
        assert set(stopped.net_connections("tcp")) == before
        stopped.resume()
        assert process.stdout.read().split() == [str(step) for step in range(1, 20)]
