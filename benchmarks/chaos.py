"""Kill and freeze a service's processes, interrupt its trainer, and check that no byte changes.

    python -m benchmarks.chaos --faults 500

A round is one fault, or several at once, and then twice the queue's length in batches, so that
some were asked for after the fault. Its delay is how much longer they took than with no fault.
That includes redoing the lost tasks and, for a freeze, the freeze itself.
An interrupt is a volley of real SIGINTs, after each of which the trainer calls `next` again.
"""

import argparse
import hashlib
import itertools
import logging
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import psutil

import dataloader as dl

SHARDS, SHARD_SIZE, BATCH = 4, 403, 8
WORKERS, PREFETCH, TASK_TIMEOUT = 3, 9, 2
WORK = 0.002  # seconds per batch, so that faults find the workers busy
ROLES = {"worker": 3, "pool": 1, "coordinator": 1}  # with how often each is chosen
BURSTS, LONG_FREEZES = 0.15, 0.05  # shares of the rounds, and of the freezes
Fault = tuple[str, str]  # an action and a role
FAULTS = {(action, role): weight for action in ("kill", "freeze") for role, weight in ROLES.items()}
FAULTS["interrupt", "trainer"] = 3
# From another process, since a thread could send them only when the trainer lets go of the GIL.
VOLLEY = """
import os, random, signal, time
for _ in range(200):
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(random.random() / 4000)
"""


class Rows(dl.RandomDataset):
    def size(self) -> int:
        return SHARDS * SHARD_SIZE

    def next(self, indices: Any) -> Any:
        return {"label": indices}


class Lines(dl.StreamDataset):
    shards = SHARDS

    def open(self, shard: int) -> None:
        self.labels = np.arange(SHARD_SIZE) + shard * SHARD_SIZE

    def next(self, count: int) -> Any:
        labels, self.labels = self.labels[:count], self.labels[count:]
        return {"label": labels}


def _documents(sample: Any) -> Iterator[Any]:
    """None to two, of random lengths; and now and then a failure."""
    if sample["label"] % 97 == 0:
        raise ValueError("corrupt")
    for _ in range(dl.rng().integers(3)):
        yield {"label": np.full(dl.rng().integers(1, 9), sample["label"])}


def packed(data: Any) -> Any:
    return data.flat_map(_documents).pack(4, "label").skip_errors(0.1).interleave(lanes=8)


def mixed() -> Any:
    sources = {"rows": packed(Rows()), "lines": packed(Lines())}
    return dl.datasets.mix(sources, [2, 1], changes={5000: [1, 3]})


POLICIES = {"random": Rows, "stream": Lines, "packed": lambda: packed(Lines()), "mixed": mixed}


def pipeline(policy: str, work: float) -> Any:
    def augment(fields: Any) -> Any:
        time.sleep(work)
        labels = fields["label"].reshape(len(fields["label"]), -1)[:, 0]
        return {"label": labels, "data": labels[:, None] + dl.rng().random((len(labels), 2048))}

    return POLICIES[policy]().map_batches(augment)


class Trainer:
    """Reads epoch after epoch into one digest."""

    def __init__(self, loader: dl.Loader) -> None:
        self._batches = itertools.chain.from_iterable(itertools.repeat(loader))
        self.digest, self.count, self.interrupts = hashlib.sha256(), 0, 0

    def read(self, count: int) -> float:
        """Returns the seconds that it took."""
        began = time.perf_counter()
        for batch in (self._next() for _ in range(count)):
            self.digest.update(repr((batch.epoch, batch.step, batch.size, batch.pad)).encode())
            self.digest.update(batch["label"].tobytes() + batch["data"].tobytes())
        self.count += count
        return time.perf_counter() - began

    def _next(self) -> dl.Batch:
        while True:
            try:
                return next(self._batches)
            except KeyboardInterrupt:
                if signal.getsignal(signal.SIGINT) is not interrupt_next:
                    raise
                self.interrupts += 1


def interrupt_next(number: int, frame: FrameType | None) -> None:
    """Ctrl-C, but only inside the loader: what it does to the trainer's own code is not ours."""
    if any(each.f_code.co_name == "__next__" for each, _ in traceback.walk_stack(frame)):
        raise KeyboardInterrupt


@contextmanager
def volley() -> Iterator[subprocess.Popen[bytes]]:
    before = signal.signal(signal.SIGINT, interrupt_next)
    # Python reports and drops an interrupt that lands in a finaliser.
    hook, sys.unraisablehook = sys.unraisablehook, [].append
    try:
        with subprocess.Popen([sys.executable, "-Sc", VOLLEY]) as sender:
            yield sender
    finally:
        sys.unraisablehook = hook
        signal.signal(signal.SIGINT, before)


@dataclass
class Result:
    faults: int = 0
    batches: int = 0
    interrupts: int = 0
    same: bool = False
    left: list[str] = field(default_factory=list)
    seconds: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))


def alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def processes(role: str) -> Iterator[psutil.Process]:
    """Only this process's descendants: other services on the host are not ours to touch."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.name().startswith(f"dl-{role}") and alive(process):
                yield process


def thaw(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        process.resume()


def play(faults: list[Fault], trainer: Trainer, chance: random.Random, result: Result) -> None:
    """One round."""
    chosen = [fault for fault in faults if fault[1] != "trainer"]
    victims = [chance.choice(list(processes(role))) for _, role in chosen]
    trainer.read(PREFETCH + chance.randrange(PREFETCH))  # the queue has filled meanwhile
    timers, names = [], ["interrupt trainer"] * (len(chosen) < len(faults))
    for (action, role), victim in zip(chosen, victims, strict=True):
        with suppress(psutil.NoSuchProcess):  # it went with an earlier victim
            if action == "kill":
                victim.kill()
            else:
                victim.suspend()
                long = chance.random() < LONG_FREEZES
                action = "long freeze" if long else action
                seconds = 1.5 * TASK_TIMEOUT if long else chance.uniform(0.01, 0.2)
                timers.append(threading.Timer(seconds, thaw, [victim]))
                timers[-1].start()
            names.append(f"{action} {role}")
    name = "several at once" if len(names) > 1 else "".join(names) or "none"
    with volley() if len(chosen) < len(faults) else nullcontext() as sender:
        result.seconds[name].append(trainer.read(2 * PREFETCH))
        while sender and sender.poll() is None:
            trainer.read(1)
    result.faults += len(names)
    while any(timer.is_alive() for timer in timers) or len(list(processes("worker"))) < WORKERS:
        trainer.read(PREFETCH)


def run(policy: str, faults: int, seed: int) -> Result:
    chance, result, seen = random.Random(seed), Result(), set()
    options: dict[str, Any] = {"batch_size": BATCH, "shuffle": True, "seed": seed}
    kinds, weights = list(FAULTS), list(FAULTS.values())
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        data, bind = pipeline(policy, WORK), f"ipc://{folder}/chaos"
        with (
            dl.serve(data, workers=WORKERS, task_timeout=TASK_TIMEOUT, bind=bind, **options),
            dl.connect(bind, prefetch=PREFETCH, timeout=60) as loader,
        ):
            trainer = Trainer(loader)
            trainer.read(PREFETCH)
            for _ in range(5):
                play([], trainer, chance, result)
            for kind in kinds[:faults]:  # so that a short run has one of each
                play([kind], trainer, chance, result)
            while result.faults < faults:
                seen.update(processes(""))
                count = chance.randint(2, 4) if chance.random() < BURSTS else 1
                play(chance.choices(kinds, weights, k=count), trainer, chance, result)
            seen.update(processes(""))
        result.left = [*map(str, filter(alive, seen)), *map(str, Path(folder).iterdir())]
    with dl.Loader(pipeline(policy, 0), workers=0, **options) as loader:
        calm = Trainer(loader)
        calm.read(trainer.count)
    result.batches, result.same = trainer.count, trainer.digest.digest() == calm.digest.digest()
    result.interrupts = trainer.interrupts
    return result


def report(policy: str, result: Result) -> None:
    verdict = "equal to" if result.same else "DIFFERENT from"
    print(f"{policy}: {result.faults} faults, {result.batches} batches")
    print(f"  {result.interrupts} calls of next were interrupted")
    print(f"  digest {verdict} an undisturbed run's; left behind: {result.left or 'nothing'}")
    print(f"  {'delay in ms':24}{'rounds':>8}{'median':>8}{'90%':>8}{'most':>8}")
    calm = np.median(result.seconds["none"])
    for name, seconds in sorted(result.seconds.items()):
        delays = 1000 * (np.percentile(seconds, [50, 90, 100]) - calm)
        print(f"  {name:24}{len(seconds):8}" + "".join(f"{delay:8.0f}" for delay in delays))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=500, help="in all, shared by the policies")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--policy", choices=POLICIES, help="default: all")
    arguments = parser.parse_args()
    logging.getLogger("dataloader").setLevel(logging.ERROR)  # each fault would log a warning
    policies, failed = [arguments.policy] if arguments.policy else list(POLICIES), False
    for policy in policies:
        result = run(policy, -(-arguments.faults // len(policies)), arguments.seed)
        report(policy, result)
        failed |= not result.same or bool(result.left)
    sys.exit(failed)


if __name__ == "__main__":
    main()
