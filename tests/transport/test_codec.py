import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import dataloader as dl
from dataloader.transport import codec
from dataloader.transport.shm.memory import private_buffer
from tests.support import Numbers, digest

arrays = npst.arrays(
    npst.scalar_dtypes() | npst.unicode_string_dtypes() | npst.array_dtypes(),
    npst.array_shapes(min_dims=0, min_side=0),
)
leaves = st.one_of(
    arrays, arrays.map(np.transpose), st.integers(), st.binary(), st.text(), st.just("\udcff")
)
values = st.recursive(
    leaves,
    lambda v: st.lists(v) | st.tuples(v, v) | st.dictionaries(st.integers(0, 9), v),
    max_leaves=5,
)


def same(one, other):
    if type(one) is not type(other):
        return False
    if isinstance(one, np.ndarray):
        return (one.dtype, one.shape, str(one.tolist())) == (
            other.dtype,
            other.shape,
            str(other.tolist()),
        )
    if isinstance(one, dict):
        return same(list(one.items()), list(other.items()))
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(same, one, other))
    return one == other


@given(st.lists(values, max_size=3), st.sampled_from([0, 200, 1 << 16]))
@pytest.mark.slow
def test_values_come_back_whether_or_not_the_buffer_fits(written, size):
    arena = codec.Arena(private_buffer(size))
    for value in written:
        arena.write(value)
    places = [(part, at) for part in arena.parts for at in range(part.count)]
    assert same([codec.read(arena.buffer, *place) for place in places], written)


def test_what_was_allocated_in_the_arena_is_not_copied():
    arena = codec.Arena(private_buffer(1 << 20))
    array = arena.allocate((300, 300), np.dtype("f4"))
    arena.write(array.reshape(-1))
    back = codec.read(arena.buffer, *arena.parts)
    assert np.shares_memory(back, array)


def test_a_field_that_cannot_be_sent_is_named():
    data = Numbers(4).map_batches(lambda fields: {**fields, "meta": {"when": object()}})
    with pytest.raises(dl.DataError, match=r"'meta\.when' cannot be sent.*object"):
        dl.Loader(data, workers=0).peek()


def test_long_lists_of_bytes_arrive():
    data = Numbers(6).map(lambda sample: {"data": bytes([sample["label"]]) * 3_000_000})
    with dl.Loader(data, 3, workers=1) as loader, dl.Loader(data, 3, workers=0) as inline:
        assert digest(loader.peek()) == digest(inline.peek())
