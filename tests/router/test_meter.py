import pytest

from spectre_ray.router.meter import Meter


def test_the_mean_does_not_depend_on_how_often_it_is_read():
    often = Meter(0)
    readings = [often.hold(4, tick / 10) for tick in range(1, 11)]
    assert readings[-1] == pytest.approx(Meter(0).hold(4, 1))


def test_a_blip_barely_shows_and_a_lasting_level_does():
    meter = Meter(0)
    assert meter.hold(1, 0.05) < 0.1
    assert meter.hold(1, 5) > 0.99
