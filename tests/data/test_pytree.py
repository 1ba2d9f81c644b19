"""A `Batch` under JAX. Each test has a process of its own, since JAX's threads forbid forking."""

from importlib.util import find_spec

import pytest

from tests.support import script

pytestmark = pytest.mark.skipif(not find_spec("jax"), reason="needs JAX")
LOAD = """
with dl.Loader(Numbers(12), 4, shuffle=True, workers=0) as loader:
    batches = list(loader)
"""
CHECK = """
traces = []

@jax.jit
def step(batch):
    traces.append(hasattr(batch, "pad"))
    return batch, batch["data"].sum()

for batch in batches:
    placed = jax.device_put(batch)
    assert isinstance(placed["data"], jax.Array) and placed.step == batch.step
    assert placed.index.tolist() == batch.index.tolist()
    result, total = step(placed)
    assert total == batch["data"].sum() and result["label"].tolist() == batch["label"].tolist()
    assert not hasattr(result, "step")  # it would be the first step's
assert traces == [False]
"""


@pytest.mark.parametrize(
    "start",
    ["import jax" + LOAD, LOAD + "assert 'jax' not in sys.modules\nimport jax"],
    ids=["jax first", "batches first"],
)
@pytest.mark.mostly_slow
def test_a_batch_passes_through_device_put_and_jit_and_is_compiled_once(start):
    with script(start + CHECK) as process:
        assert process.wait() == 0
