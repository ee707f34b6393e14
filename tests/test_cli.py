"""The parsers of option values."""

import argparse
import datetime
import sys

import numpy as np
import pytest

from nanoweather import cli, data


@pytest.mark.parametrize(
    ("period", "first", "last"),
    [
        ("2018", "2018-01-01T00:00:00", "2018-12-31T23:59:59"),
        ("2000/2003-09", "2000-01-01T00:00:00", "2003-09-30T23:59:59"),
        ("2020-02", "2020-02-01T00:00:00", "2020-02-29T23:59:59"),
        ("2020-01-05 / 20200110", "2020-01-05T00:00:00", "2020-01-10T23:59:59"),
        ("2020011006", "2020-01-10T06:00:00", "2020-01-10T06:59:59"),
        ("2020-01-10 06:00+02:00", "2020-01-10T04:00:00", "2020-01-10T04:00:59"),
        (np.datetime64("2020-01-10T06", "ns"), "2020-01-10T06:00:00", "2020-01-10T06:00:00"),
        (datetime.date(2020, 1, 10), "2020-01-10T00:00:00", "2020-01-10T23:59:59"),
    ],
)
def test_period_includes_the_whole_of_its_last_date(period, first, last):
    assert cli.parse_period(period) == [first, last]


@pytest.mark.parametrize(
    "text", ["02/2020", "2020/02", "2020/01/10", "01.02.2020", "202001", "2000-2003", "2020-02-30", "2020/", "now", ""]
)
def test_ambiguous_or_invalid_period_is_refused(text):
    with pytest.raises(data.InputError, match="is not a period"):
        cli.parse_period(text)


def test_compact_and_extended_spellings_of_any_hour_agree():
    for hours in np.random.default_rng(0).integers(10**6, size=20):
        time = np.datetime64("1940", "s") + hours * data.HOUR
        for spelling in "%Y%m%d%H", "%Y%m%dT%H", "%Y-%m-%dT%HZ", "%Y-%m-%d %H:%M":
            assert cli.parse_period(time.item().strftime(spelling))[0] == str(time)


def test_durations_may_be_in_hours_or_days():
    assert cli.parse_hours_list("6, 12h,1d 2D,3days") == [6, 12, 24, 48, 72]


@pytest.mark.parametrize("text", ["0", "-6", "1.5", "6m", "9" * 5000])
def test_invalid_duration_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError, match="is not a duration"):
        cli.parse_hours(text)


def test_list_that_the_shell_split_after_a_comma_is_rejoined(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["prepare.py", "in", "--fields", "z500,", "2t", ",", "msl,", "--region=0,", "-5"])
    cli.run_command(lambda: None)
    assert sys.argv[1:] == ["in", "--fields", "z500,2t,msl,", "--region=0,-5"]
