import copy
import pickle
import zoneinfo
from datetime import UTC, datetime, timedelta
from importlib.resources import files

import pendulum
import pytest

from taskflow import clock
from taskflow.base.errors import BadInput
from taskflow.schedule.timing import Timing
from workers.host import service

NOON = datetime.fromisoformat("2027-01-15T12:00")


@pytest.fixture
def outdated_host(tmp_path):
    """Its files put Dubai in Tokyo's zone, and have a zone that no other host has."""
    (tmp_path / "Asia").mkdir()
    for name in ("Asia/Dubai", "Asia/Atlantis"):
        (tmp_path / name).write_bytes(files("tzdata").joinpath("zoneinfo/Asia/Tokyo").read_bytes())
    before = zoneinfo.TZPATH
    zoneinfo.reset_tzpath([tmp_path])
    clock._read_zone.cache_clear()
    clock._zone_keys.cache_clear()
    yield
    zoneinfo.reset_tzpath(before)


def hours_ahead(zone):
    return zone.utcoffset(NOON) / timedelta(hours=1)


def test_engine_reads_tzdata_and_leaves_an_apps_zoneinfo_alone(outdated_host):
    assert hours_ahead(clock.parse_zone("asia/dubai")) == 4
    assert NOON.replace(tzinfo=Timing("0 12 * * *", "Asia/Dubai").zone).astimezone(UTC).hour == 8
    with pytest.raises(ValueError, match="not a time zone"):
        clock.parse_zone("Asia/Atlantis")
    assert hours_ahead(zoneinfo.ZoneInfo.no_cache("Asia/Dubai")) == 9


def test_jobs_of_the_service_read_tzdata_too(outdated_host):
    service.load()
    assert hours_ahead(zoneinfo.ZoneInfo.no_cache("Asia/Dubai")) == 4
    assert hours_ahead(pendulum.timezone("Asia/Dubai")) == 4


def test_time_in_a_zone_can_be_copied_and_pickled():
    local = NOON.replace(tzinfo=clock.parse_zone("Europe/Berlin"))
    assert copy.deepcopy(local).tzinfo is pickle.loads(pickle.dumps(local)).tzinfo is local.tzinfo


@pytest.mark.parametrize(
    "text",
    [
        "2027-01-05 09:00:00",
        " 2027-01-05t09:00z ",
        "2027-01-05T10:00:00+01:00",
        "2027-01-05T10:00:00 01:00",
        "2027-01-05 10:00 +0100",
        "2027/1/5  9:00",
        "2027-01-05 09:00:00 UTC",
        "2027-01-05T09:00:00.000000 00:00",
        "20270105T040000-05",
        "5 jan 2027 9:00",
        "January 5, 2027, 10:00 +01:00",
    ],
)
def test_times_as_people_write_them(text):
    assert clock.parse_instant(text) == datetime(2027, 1, 5, 9, tzinfo=UTC)


@pytest.mark.parametrize(
    "text",
    [
        "01/05/2027",
        "tomorrow",
        "2027-01-05 10.30",
        "2027-01-05-05:00",
        "2027-11",
        "1900-01-01T00:00+01:00",
        "2027-02-30",
        "30 Feb 2027",
        "5 Jan 27",
        "9999-12-31T23:59-23:00",
        "",
    ],
)
def test_times_that_are_ambiguous_or_impossible_are_refused(text):
    with pytest.raises(BadInput, match="year first"):
        clock.parse_instant(text)
