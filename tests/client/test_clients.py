"""Several clients of one service: the ranks of a job, and independent jobs."""

import itertools
from contextlib import ExitStack

import numpy as np
import pytest

import dataloader as dl
from dataloader.data.context import current_pass
from tests.support import Numbers, Shards, Tally, digest, digests, noisy, script, until

POLICIES = ["random", "sized", "unsized"]


def source(policy, sizes, hook=None):
    if policy == "random":
        return Numbers(sum(sizes), hook=hook)
    return Shards(sizes, policy == "sized", hook)


def labels(batches):
    return [int(label) for batch in batches for label in batch["label"][: batch.size - batch.pad]]


@pytest.fixture
def serve(address):
    """Start a service, and get a function that connects to it."""
    with ExitStack() as stack:

        def start(*arguments, **options):
            stack.enter_context(dl.serve(*arguments, workers=2, bind=address, **options))
            return lambda **reading: stack.enter_context(dl.connect(address, **reading))

        yield start


@pytest.mark.parametrize("sized", [False, True])
def test_shards_of_100_7_and_0_on_4_ranks(sized, serve):
    connect = serve(Shards([100, 7, 0], sized), 5, shuffle=True)
    ranks = [connect(rank=rank, world_size=4) for rank in range(4)]
    for _ in range(2):
        steps = list(zip(*ranks, strict=True))  # like an all-reduce, it needs every rank each step
        assert [[len(batch["label"]) for batch in step] for step in steps] == [[5] * 4] * 6
        assert sorted(labels(itertools.chain(*steps))) == [*range(100), *range(1000, 1007)]


@pytest.mark.parametrize("size", [21, 3])
def test_a_metric_without_the_repeats_equals_one_processs(size, serve):
    connect = serve(Numbers(size), 2)
    ranks = [connect(rank=rank, world_size=4) for rank in range(4)]
    assert np.mean(labels(itertools.chain(*ranks))) == np.mean(labels(connect())) == (size - 1) / 2


@pytest.mark.filterwarnings("ignore:.*every rank must read all")
@pytest.mark.parametrize("policy", POLICIES)
def test_ranks_get_what_their_own_loaders_would_and_resume_resized(policy, serve):
    data = source(policy, [30, 7, 0, 21]).map_batches(noisy)
    connect = serve(data, 4, shuffle=True)

    def compare(world, state=None, **options):
        for rank in range(world):
            options |= {"rank": rank, "world_size": world}
            pair = connect(**options), dl.Loader(data, 4, shuffle=True, workers=0, **options)
            for loader in pair if state else ():
                loader.load_state_dict(state)
            assert digests(pair[0], 2) == digests(pair[1], 2)

    for last_batch in ("keep", "pad", "drop"):
        compare(2, last_batch=last_batch)
    stopped = connect(rank=1, world_size=2)
    assert len(list(itertools.islice(stopped, 2))) == 2
    compare(3, stopped.state_dict())


def test_clients_of_one_rank_get_the_same_private_bytes(serve):
    connect = serve(Numbers(400, 5000).map_batches(noisy), 4, shuffle=True)
    twins = [connect(rank=1, world_size=2) for _ in range(2)]
    for first, second in zip(*twins, strict=True):
        seen = digest(first)
        first["data"][:] = first["label"][:] = -1
        assert digest(second) == seen


@pytest.mark.parametrize("policy", POLICIES)
def test_independent_jobs_each_get_everything_at_their_own_pace(policy, serve):
    data = source(policy, [40, 23]).map_batches(noisy)
    expected = digests(dl.Loader(data, 4, shuffle=True, workers=0), 3)
    connect = serve(data, 4, shuffle=True)
    early, slow = connect(), iter(connect())
    seen = [digest(next(slow))]
    assert digests(early, 3) == expected
    early.close()
    late = connect()
    late.set_epoch(1)
    assert digests(late, 2) == expected[16:]
    assert seen + digests(slow) == expected[:16]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.mostly_slow
def test_four_trainers_in_step_share_the_work(policy, address, tmp_path):
    def cost(trainers):
        (folder := tmp_path / str(trainers)).mkdir()
        tally = Tally(folder)

        def count(indices):
            _, epoch = current_pass()
            if epoch == 0:  # what is prefetched of the next one is no repeat
                tally(indices)

        with ExitStack() as stack:
            data = source(policy, [800] * 4, count)
            stack.enter_context(dl.serve(data, 8, workers=2, bind=address))
            loaders = [stack.enter_context(dl.connect(address)) for _ in range(trainers)]
            steps = [set(map(digest, step)) for step in zip(*loaders, strict=True)]
        assert list(map(len, steps)) == [1] * 400
        return len(tally.reads())

    one, four = cost(1), cost(4)
    print(f"{four} / {one} = {four / one:.2f}")
    assert four <= 1.3 * one


@pytest.mark.parametrize("policy", ["random", "unsized"])
@pytest.mark.parametrize("signal", ["SIGSTOP", "SIGKILL"])
@pytest.mark.mostly_slow
def test_a_stalled_or_dead_trainer_holds_nobody_up(policy, signal, address, serve):
    data = source(policy, [500, 500])
    expected = digests(dl.Loader(data, 4, workers=0))
    batches = iter(serve(data, 4)(timeout=30))
    program = """
        import signal
        batches = iter(dl.connect(sys.argv[1]))
        print(digest(next(batches)))
        os.kill(os.getpid(), getattr(signal, sys.argv[2]))
    """
    with script(program, address, signal) as other:
        assert other.stdout.readline().strip() == digest(next(batches)) == expected[0]
        assert digests(batches) == expected[1:]


def test_the_services_last_batch_is_only_a_default(serve):
    connect = serve(Numbers(10), 4, last_batch="drop")
    assert [batch.size for batch in connect()] == [4, 4]
    assert [batch.size for batch in connect(last_batch="keep")] == [4, 4, 2]


def test_a_state_counts_no_batch_that_an_error_kept_from_the_trainer(address):
    with dl.serve(Numbers(100), 1, workers=1, bind=address):
        loader = dl.connect(address, prefetch=4)
        batches = iter(loader)
        seen = [next(batches)]
        loader.peek()
        link = loader._feed._link
    until(lambda: not list(link.receive()) and not link.connected)
    with loader, dl.serve(Numbers(99), 1, workers=0, bind=address):
        assert link.socket.poll(30_000)  # the greeting is read as the next batch is handed over
        with pytest.raises(dl.ServiceError, match="another pipeline"):
            seen.extend(batches)
        assert loader.state_dict()["samples"] == len(seen) > 1


def test_a_rank_with_one_batch_is_not_warned_for_stopping_at_len():
    loader = dl.Loader(Numbers(3), workers=0, rank=1, world_size=2, last_batch="keep")
    assert [next(iter(loader)).epoch for _ in range(2)] == [0, 1]


def test_a_closed_client_says_so(serve):
    loader = serve(Numbers(4))()
    loader.close()
    for use in (loader.peek, lambda: next(iter(loader)), lambda: loader.scale(1)):
        with pytest.raises(dl.ServiceError, match="closed"):
            use()


def test_connect_names_what_is_wrong(address):
    with pytest.raises(dl.ServiceError, match=r"no service answered.*dataloader serve"):
        dl.connect(address, timeout=0.05)
    with pytest.raises(dl.ConfigError, match="ordered must be True or False, got 'no'"):
        dl.connect(address, ordered="no")
