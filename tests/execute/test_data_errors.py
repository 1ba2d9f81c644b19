"""What the trainer sees when a dataset or transform fails, and `.skip_errors()`."""

import errno
import sqlite3
import threading

import numpy as np
import pytest

import dataloader as dl
from tests.support import digests


class Rows(dl.RandomDataset):
    def __init__(self, bad=(), error=lambda: ValueError("rotten")):
        self.bad, self.error = set(bad), error

    def size(self):
        return 12

    def next(self, indices):
        if self.bad & set(indices.tolist()):
            raise self.error()
        return {"data": indices}


def rejecting(*bad):
    def reject(sample):
        if sample["data"] in bad:
            raise ValueError("rotten")
        return {**sample, "noise": dl.rng().random()}

    return reject


class Awkward(KeyError):
    """It can be neither pickled nor rebuilt from its arguments."""

    def __init__(self, *, code):
        self.code, self.lock = code, threading.Lock()

    def __str__(self):
        return f"code {self.code}"


def local_error():
    class Local(ArithmeticError):
        pass

    return Local("made in a function")


def wrapped_network_error():
    error = OSError("request failed")
    error.__context__ = ConnectionResetError()
    return error


def failure_of(data, workers=0):
    with dl.Loader(data, 4, workers=workers) as loader, pytest.raises(dl.DataError) as caught:
        list(loader)
    return caught.value


def contents(data, **options):
    with dl.Loader(data, 4, workers=0, **options) as loader:
        return [(batch["data"].tolist(), batch.pad) for batch in loader]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("data", "stage", "line"),
    [
        (Rows([6]), "Rows.next", "raise self.error()"),
        (Rows().map(rejecting(6)), "reject", ", in reject"),
    ],
)
def test_the_stage_sample_traceback_and_cause_arrive(data, stage, line, workers):
    error = failure_of(data, workers)
    assert (error.stage, error.index) == (stage, 6)
    assert str(error).startswith(f"{stage} failed on sample 6: ValueError: rotten")
    assert line in str(error)
    assert str(error).count("Traceback") == 1
    assert (type(error.__cause__), str(error.__cause__)) == (ValueError, "rotten")


def test_inline_the_cause_has_its_frames_for_a_debugger():
    assert failure_of(Rows([6])).__cause__.__traceback__ is not None


def test_exceptions_that_cannot_be_pickled_or_rebuilt():
    cases = [
        (lambda: Awkward(code=7), Awkward, "code 7"),
        (local_error, ArithmeticError, "made in a function"),
        (lambda: UnicodeDecodeError("ascii", b"\xff", 0, 1, "odd"), UnicodeDecodeError, "0xff"),
        (lambda: ExceptionGroup("several", [ValueError()]), Exception, "several"),
        (lambda: OSError("name \udcff"), OSError, "name \\udcff"),
        (StopIteration, StopIteration, ""),
    ]

    def fail(sample):
        raise cases[sample["data"]][0]()

    with dl.Loader(Rows().map(fail), workers=1) as loader:
        for index, (_, kind, text) in enumerate(cases):
            loader.load_state_dict({**loader.state_dict(), "samples": index})
            with pytest.raises(dl.DataError) as caught:
                loader.peek()
            assert caught.value.index == index
            assert isinstance(caught.value.__cause__, kind)
            assert text in str(caught.value)
            assert text in str(caught.value.__cause__)


def test_the_right_sample_is_named_after_a_stage_reorders_the_batch():
    reverse = Rows().map(lambda sample: sample).map_batches(lambda f: {"data": f["data"][::-1]})
    assert failure_of(reverse.map(lambda sample: 1 // (int(sample["data"]) - 4))).index == 4


def test_a_batch_transform_names_the_batchs_samples_and_is_never_skipped():
    error = failure_of(Rows().map_batches(lambda fields: 1 / 0).skip_errors(1))
    assert "samples 0, 1, 2, 3: ZeroDivisionError" in str(error)
    assert error.index is None


def test_a_streams_errors_name_the_place():
    error = failure_of(Rows([9]).stream(shards=3).skip_errors(1))
    assert "Rows.next failed on shard 2 at sample 0" in str(error)
    assert "position 6 of epoch 0" in str(failure_of(Rows().stream().map(rejecting(6))))


def test_an_error_in_open_is_never_skipped():
    class Closed(Rows):
        def open(self):
            raise FileNotFoundError("gone")

    assert failure_of(Closed().skip_errors(1)).stage == "Closed.open"


@pytest.mark.parametrize(
    "data",
    [Rows([1, 3, 8]), Rows([1]).map(rejecting(3, 8)), Rows().stream().map(rejecting(1, 3, 8))],
)
def test_a_skipped_sample_is_logged_once_and_replaced_by_a_repeat(data, caplog):
    with dl.Loader(data.skip_errors(0.25), 4, workers=0) as loader:
        assert len(loader) == 3
        for _ in range(2):
            batches = [(batch["data"].tolist(), batch.pad) for batch in loader]
            assert batches == [([0, 2, 0, 2], 2), ([4, 5, 6, 7], 0), ([9, 10, 11, 9], 1)]
    # A stream's samples have no name that holds across epochs.
    assert len(caplog.records) == (3 if isinstance(data, dl.RandomDataset) else 6)
    assert all("rotten" in message for message in caplog.messages)


@pytest.mark.parametrize("data", [Rows(), Rows().stream()])
@pytest.mark.parametrize("first", [0, 8])
def test_a_batch_with_no_good_sample_is_all_repeats(data, first):
    bad = range(first, first + 4)
    values, pad = contents(data.map(rejecting(*bad)).skip_errors(1))[first // 4]
    assert (len(values), pad) == (4, 4)
    assert not set(values) & set(bad)


def test_skipping_gives_the_same_bytes_with_workers_and_the_index_matches():
    def run(workers):
        data = Rows([2]).map(rejecting(5, 11)).skip_errors(0.5)
        with dl.Loader(data, 5, shuffle=True, last_batch="pad", workers=workers) as loader:
            batches = [batch for _ in range(2) for batch in loader]
        assert all(np.array_equal(batch.index, batch["data"]) for batch in batches)
        assert sum(batch.size - batch.pad for batch in batches) == 2 * 9
        return digests(batches)

    assert run(0) == run(2)


def test_too_many_skipped_samples_are_an_error():
    assert "max_share=0.1" in str(failure_of(Rows([0, 1, 2]).skip_errors(0.1)))
    assert "rotten" in str(failure_of(Rows(range(12)).skip_errors(1)))


@pytest.mark.parametrize(
    "error",
    [
        PermissionError,
        ConnectionRefusedError,
        TimeoutError,
        wrapped_network_error,
        lambda: OSError(errno.ENETUNREACH, "unreachable"),
    ],
)
def test_denials_and_network_errors_are_never_skipped(error):
    assert failure_of(Rows([6], error).skip_errors(1)).index == 6


def test_what_cannot_be_copied_is_named(tmp_path):
    class Locked(dl.Transform):
        def __init__(self):
            self.lock = threading.Lock()

        def apply(self, sample):
            return sample

    with open(tmp_path / "rows", "w+") as file:
        with_file, with_database = Rows(), Rows()
        with_file.file, with_database.database = file, sqlite3.connect(":memory:")
        for data, name in [
            (with_file.map(dict), "Rows.file"),
            (with_database.stream(), "Rows.database"),
            (Rows().map(Locked()), "Locked.lock"),
        ]:
            with pytest.raises(dl.ConfigError, match=rf"{name} cannot be copied.*open\(\)"):
                contents(data)
        with_database.database.close()
