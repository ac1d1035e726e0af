"""Generated workflows give what their plain functions give. `make soak` tries many more."""

import pytest

from tests.support.jobs import create_effects
from tests.support.oracle import NEW_PASS, oracle


@pytest.fixture
def judge(postgres):
    create_effects()
    with oracle() as made:
        yield made


def test_new_pass_after_every_step_changes_nothing(judge):
    assert [each for seed in range(16) for each in judge.differences(seed, [NEW_PASS])] == []


@pytest.mark.slow
def test_kill_or_cut_connection_at_any_point_changes_nothing(judge):
    assert judge.differences(seed=7) == []
    assert judge.runs > 40
