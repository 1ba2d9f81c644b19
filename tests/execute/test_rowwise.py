"""`rowwise`: several batches in one pass, with the same bytes."""

import numpy as np
import pytest

import dataloader as dl
from tests.support import Numbers, Shards, Tally, digests


class RowwiseNumbers(Numbers):
    rowwise = True


class RowwiseShards(Shards):
    rowwise = True


def count_rows(fields):
    """It breaks its promise, to show how many rows it was given."""
    return {**fields, "rows": np.full(len(fields["label"]), len(fields["label"]))}


def double(fields):
    return {**fields, "data": fields["data"] * 2}


count_rows.rowwise = double.rowwise = True


def largest_pass(data):
    with dl.Loader(data.map_batches(count_rows), 4, workers=1) as loader:
        return max(batch["rows"][0] for batch in loader)


@pytest.mark.slow
def test_a_run_is_one_pass_only_if_every_part_says_so():
    class Mine(dl.datasets.Arrays):
        """It may draw random numbers, so our promise is not its own."""

    class Derived(RowwiseNumbers):
        """Nor is its parent's."""

    assert largest_pass(Derived(4000)) == 4
    assert largest_pass(RowwiseNumbers(4000)) > 4
    assert largest_pass(RowwiseShards([1000] * 2)) > 4
    assert largest_pass(Numbers(4000)) == 4
    assert largest_pass(RowwiseNumbers(4000).map_batches(lambda fields: fields)) == 4
    assert largest_pass(Mine(label=np.arange(4000))) == 4


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("sized", [None, False, True], ids=["random", "stream", "sized"])
@pytest.mark.mostly_slow
def test_the_promise_changes_no_byte(sized, shuffle):
    def load(rowwise, workers):
        if sized is None:
            data = (RowwiseNumbers if rowwise else Numbers)(3001)
        else:
            kind = RowwiseShards if rowwise else Shards
            data = kind([997, 0, 640, 31, 900, 555], sized).interleave(lanes=2, window=24)
        with dl.Loader(data.map_batches(double), 5, shuffle=shuffle, workers=workers) as loader:
            return digests(loader, 2)

    assert load(rowwise=True, workers=2) == load(rowwise=False, workers=0)


@pytest.mark.parametrize("stream", [False, True])
def test_an_error_comes_at_its_own_batch(stream):
    def fail(labels):
        if 901 in labels:
            raise ValueError("corrupt")

    data = RowwiseShards([1000], True, fail) if stream else RowwiseNumbers(1000, hook=fail)
    labels = []
    with dl.Loader(data, 2, workers=1) as loader, pytest.raises(dl.DataError, match="corrupt"):
        labels.extend(label for batch in loader for label in batch["label"])
    assert labels == list(range(900))


@pytest.mark.parametrize("stream", [False, True])
def test_drawing_a_random_number_is_refused(stream):
    def draw(_):
        dl.rng()

    data = RowwiseShards([8], hook=draw) if stream else RowwiseNumbers(8, hook=draw)
    data = data.map_batches(dict) if stream else data  # whatever follows a stream's reader
    with pytest.raises(dl.DataError, match="Remove rowwise"):
        dl.Loader(data, 4, workers=0).peek()


def test_a_run_that_fails_is_not_tried_again_for_each_of_its_batches(tmp_path):
    tally = Tally(tmp_path)

    def fail(indices):
        if 7001 in indices:
            tally(indices)
            raise ValueError("corrupt")

    loader = dl.Loader(RowwiseNumbers(8000, hook=fail), 2, workers=1)
    with loader, pytest.raises(dl.DataError, match="sample 7001"):
        list(loader)
    assert len(tally.reads()) < 10
