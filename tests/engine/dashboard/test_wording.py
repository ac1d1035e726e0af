from taskflow.dashboard.wording import duration, percent


def test_figures_are_rounded_without_hiding_anything():
    assert list(map(percent, (0, 0.00001, 0.1234, 0.99999, 1))) == ["0%", "under 0.1%", "12.3%", "over 99.9%", "100%"]
    assert list(map(duration, (0, 0.0123, 0.9999, 1.44, 90, 7200))) == [
        "0 ms",
        "12 ms",
        "1 s",
        "1.4 s",
        "1.5 min",
        "2 h",
    ]
