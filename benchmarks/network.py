"""The `large` workload over TCP on loopback, against bare CURVE sockets and tf.data service.

Each measurement has processes of its own. CPU time is that of both ends together.
"""

import argparse
import importlib.util
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import psutil
import zmq

import dataloader as dl
from dataloader.transport.tcp.connections import crypto_threads
from dataloader.transport.tcp.keys import write_key
from dataloader.workers.gateway import FRAME_BYTES

from .workloads import large

SPAWN = multiprocessing.get_context("spawn")
WARM_UP = 1.5
Sizes = Iterator[int]  # the bytes of each thing that arrives


@contextmanager
def _far_end(run: Callable[..., None], *arguments: Any) -> Iterator[Any]:
    """Run a server in another process, and give the address that it reports."""
    ours, theirs = SPAWN.Pipe()
    process = SPAWN.Process(target=run, args=(theirs, *arguments))
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()


def _push(pipe: Any, secret: bytes, connections: int) -> None:
    socket = zmq.Context(connections).socket(zmq.PUSH)
    socket.curve_secretkey, socket.curve_server, socket.sndhwm = secret, True, 16
    pipe.send(socket.bind_to_random_port("tcp://127.0.0.1"))
    data = large().data.reshape(-1).data
    while True:
        for at in range(0, len(data), FRAME_BYTES):
            socket.send(data[at : at + FRAME_BYTES], copy=False)


def bare(connections: int) -> Sizes:
    """The same bytes in frames of our size, never gathered, copied or looked at."""
    public, secret = zmq.curve_keypair()
    with (
        _far_end(_push, secret, connections) as port,
        zmq.Context(connections) as context,
        context.socket(zmq.PULL) as socket,
    ):
        socket.curve_publickey = socket.curve_serverkey = public
        socket.curve_secretkey, socket.rcvhwm, socket.linger = secret, 16, 0
        for thread in range(connections):
            socket.affinity = 1 << thread
            socket.connect(f"tcp://127.0.0.1:{port}")
        while True:
            yield len(socket.recv(copy=False))


def ours(workers: int) -> Sizes:
    work = large()
    data = dl.datasets.Arrays(data=work.data, label=work.label)
    options: Any = {"shuffle": True, "repeat": True, "workers": workers}
    with tempfile.TemporaryDirectory() as folder:
        write_key(key := f"{folder}/key")
        with dl.serve(data, work.batch_size, bind="tcp://127.0.0.1:0", key=key, **options) as s:
            # Under its real name, the client would be on the pool's host and use shared memory.
            with mock.patch("socket.gethostname", return_value="another-host"):
                loader = dl.connect(s.address, key=key)
            with loader:
                for batch in loader:
                    yield batch["data"].nbytes


def _tf_servers(pipe: Any) -> None:
    import tensorflow as tf

    service = tf.data.experimental.service
    dispatcher = service.DispatchServer()
    worker = service.WorkerServer(service.WorkerConfig(dispatcher.target.split("://")[1]))
    pipe.send(dispatcher.target)
    worker.join()


def tf_service() -> Sizes:
    import tensorflow as tf

    work = large()
    label, shape = tf.constant(work.label), work.data.shape
    indices = tf.data.Dataset.range(len(work)).shuffle(len(work)).repeat().batch(work.batch_size)

    def gather_from(path: Any) -> Any:
        data = tf.reshape(tf.io.decode_raw(tf.io.read_file(path), tf.uint8), shape)
        return indices.map(lambda i: (tf.gather(data, i), tf.gather(label, i)), tf.data.AUTOTUNE)

    # The worker loads the images once from a file: as a constant they would be part of the graph.
    with tempfile.NamedTemporaryFile() as file, _far_end(_tf_servers) as target:
        work.data.tofile(file.name)
        batches = tf.data.Dataset.from_tensors(file.name).flat_map(gather_from)
        distribute = tf.data.experimental.service.distribute(
            "parallel_epochs", target, compression=None, data_transfer_protocol="grpc"
        )
        for images, _ in batches.apply(distribute).prefetch(2):
            yield np.asarray(images).nbytes


def _cpu_seconds() -> float:
    me = psutil.Process()
    return sum(sum(each.cpu_times()[:2]) for each in [me, *me.children(recursive=True)])


def _drain(sizes: Sizes, seconds: float) -> tuple[float, float]:
    total, cpu, began = 0.0, _cpu_seconds(), time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        total += next(sizes) / 1e9
    return total / elapsed, (_cpu_seconds() - cpu) / total


def measure(start: Callable[[], Any], seconds: float) -> tuple[float, float]:
    """GB per second, and CPU seconds per GB."""
    with closing(start()) as sizes:
        next(sizes)
        _drain(sizes, WARM_UP)
        return _drain(sizes, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    pairs = {f"bare CURVE, connections: {n}": partial(bare, n) for n in (1, crypto_threads())}
    contenders: dict[str, Any] = {**pairs, "dataloader": partial(ours, options.workers)}
    if importlib.util.find_spec("tensorflow"):
        contenders["tf.data service, not encrypted"] = tf_service
    else:
        print("tf.data service is left out: pip install tensorflow-cpu")
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for _ in range(options.rounds):  # in turns, so that all meet the same noise
        for name, start in contenders.items():
            print(f"measuring {name}", file=sys.stderr)
            with ProcessPoolExecutor(1, SPAWN) as process:
                runs[name].append(process.submit(measure, start, options.seconds).result())
    print(f"{large.__doc__}\n\n| | GB/s, median | Range | CPU s per GB |\n|---|---|---|---|")
    medians = {}
    for name, results in runs.items():
        rates, costs = zip(*results, strict=True)
        rate, cost = medians[name] = statistics.median(rates), statistics.median(costs)
        print(f"| {name} | {rate:.2f} | {min(rates):.2f} to {max(rates):.2f} | {cost:.2f} |")
    print()
    for name in pairs:
        (rate, cost), (bare_rate, bare_cost) = medians["dataloader"], medians[name]
        print(
            f"Against {name}: {rate / bare_rate:.0%} of its throughput, "
            f"{bare_cost / cost:.0%} of its bytes per CPU second"
        )


if __name__ == "__main__":
    main()
