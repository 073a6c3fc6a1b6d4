"""The verdicts of `python -m benchmarks.sweeps`."""

import pytest

from benchmarks.report.scaling import cliff_table
from benchmarks.sweeps.axes import fine_axes, steps, tenfold_axes
from benchmarks.sweeps.verdicts import cliffs, growth


def point(size, us, limit_us, peak_bytes=1):
    return {"size": size, "us": us, "limit_us": limit_us, "peak_bytes": peak_bytes}


def test_a_cliff_is_a_step_away_from_the_limit():
    more_work = [point(1, 100, 97), point(2, 200, 197), point(3, 440, 297)]
    assert list(cliffs(more_work)) == []
    good, bad = point(96, 100, 97), point(97, 160, 97)
    assert list(cliffs([good, bad, good])) == [(bad, good, 1.6)]
    assert "| a | 1 | 97: 160.0 | 96: 100.0 | 1.60x |" in cliff_table({"a": [good, bad, good], "b": more_work})


def test_sizes_that_take_a_launch_are_no_cliffs():
    assert list(cliffs([point(1, 3, 0.01), point(2, 3, 0.1), point(4, 3, 1)])) == []


@pytest.mark.parametrize(
    ("us", "limit_us", "peak_bytes", "good"),
    [(109, 100, 10, True), (111, 100, 10, False), (1090, 1000, 10, True), (100, 100, 12, False)],
)
def test_growth(us, limit_us, peak_bytes, good):
    assert growth(point(1, 10, 10), point(10, us, limit_us, peak_bytes))[2] is good


def test_steps():
    assert steps(8, 50) == [8, 12, 16, 24, 32, 48]


@pytest.mark.parametrize("make", [fine_axes, tenfold_axes])
def test_no_axis_hides_another(make):
    names = [axis.name for axis in make()]
    assert len(set(names)) == len(names)
