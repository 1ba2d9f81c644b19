"""A short run of the chaos benchmark."""

import pytest

from benchmarks import chaos


@pytest.mark.parametrize("policy", chaos.POLICIES)
@pytest.mark.mostly_slow
def test_random_kills_freezes_and_interrupts_change_nothing_and_leave_nothing(policy, monkeypatch):
    monkeypatch.setattr(chaos, "LONG_FREEZES", 0)
    result = chaos.run(policy, faults=8, seed=1)
    assert result.faults >= 8
    assert result.interrupts
    assert result.same
    assert not result.left
