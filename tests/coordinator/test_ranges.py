"""Sets of ranges, against a dict with an entry for each number."""

import random

import pytest

from dataloader.coordinator.ranges import Ranges
from dataloader.plan.shares import Share, Span


def expanded(entries):
    pairs = [(number, value) for numbers, value in entries for number in numbers]
    assert len(pairs) == len(dict(pairs)), "a number is there twice"
    return dict(pairs)


@pytest.mark.parametrize("base", [0, 2**64 - 300])
def test_any_ranges_behave_as_their_numbers_do(base):
    for seed in range(300):
        rng, ranges, model = random.Random(seed), Ranges(), {}
        for _ in range(30):
            start, step = base + rng.randrange(60), rng.choice([1, 1, 1, 2, 3, 4, 6, 7])
            numbers = range(start, start + rng.randint(1, 60), step)
            here = {number: model[number] for number in numbers if number in model}
            missing = ranges.missing(numbers)
            assert expanded(ranges.find(numbers)) == here
            assert expanded((part, 0) for part in missing).keys() == set(numbers) - here.keys()
            assert [part.start for part in missing] == sorted(part.start for part in missing)
            if rng.random() < 0.5:
                assert expanded(ranges.take(numbers)) == here
                model = {number: value for number, value in model.items() if number not in here}
            else:
                for part in missing:
                    ranges.add(part, value := rng.choice("ab"))
                    model |= dict.fromkeys(part, value)
            assert (expanded(ranges), len(ranges)) == (model, len(model))
            assert not model or ranges.first().start == min(model)


def test_a_run_in_one_lane_leaves_a_run_in_each_of_the_others():
    ranges = Ranges()
    ranges.add(range(12), None)
    ranges.take(range(0, 9, 3))
    assert [list(numbers) for numbers, _ in ranges] == [[1, 4, 7], [2, 5, 8], [9, 10, 11]]


def test_a_window_that_slides_stays_one_range():
    ranges = Ranges()
    ranges.add(range(100), None)
    for start in range(0, 1000, 10):
        ranges.add(range(start + 100, start + 110), None)
        ranges.take(range(start, start + 10))
    assert list(ranges) == [(range(1000, 1100), None)]


def test_a_range_that_fills_a_gap_joins_both_sides():
    ranges = Ranges()
    for numbers in range(5), range(8, 12), range(5, 8):
        ranges.add(numbers, None)
    assert list(ranges) == [(range(12), None)]


def test_the_last_batches_that_can_be_named_can_be_split():
    span, ranges = Span(Share(0), 2**64 - 8, 3, 2), Ranges()
    ranges.add(span.numbers, None)
    ranges.take(span.numbers[1:2])
    found = ranges.find(range(span.first, 2**64, 4))
    assert [Span.of(span.share, part).first for part, _ in found] == [2**64 - 8, 2**64 - 4]
    assert Span.of(span.share, span.numbers[::2]).count == 2
