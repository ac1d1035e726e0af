from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from taskflow.dashboard.timeline import shares, timeline
from taskflow.operations.step_history import Step

START = datetime(2027, 1, 1, tzinfo=UTC)
LIVE = SimpleNamespace(state="suspended", finished_at=None)


def test_two_milliseconds_show_beside_thirty_days():
    loaded, month = START + timedelta(milliseconds=2), START + timedelta(days=30)
    steps = [Step(1, "load", "step", START, None, loaded, False), Step(2, "rest", "sleep", loaded, month, None, False)]
    brief, long = timeline(LIVE, steps, now=START + timedelta(days=1)).bars

    assert 2 < brief.width < long.width
    assert (long.left, long.left + long.width + long.ahead) == pytest.approx((brief.width, 100))


def test_step_that_took_no_time_has_a_bar():
    [bar] = timeline(LIVE, [Step(1, "load", "step", START, None, START, False)], now=START).bars
    assert bar.width > 0


def test_one_failure_among_many_parts_comes_first_and_can_be_pressed():
    (state, left, width), (_, next_left, rest) = shares({"done": 99_999, "failed": 1})
    assert (state, left, width >= 2, next_left + rest) == ("failed", 0, True, pytest.approx(100))
