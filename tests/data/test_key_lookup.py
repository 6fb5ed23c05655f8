"""`group` interprets time keys in the time zone of the key column."""

import datetime
import pickle
from zoneinfo import ZoneInfo

import dateutil.tz
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from slrfast import Moments

TIME_ZONE = "Europe/Paris"
# These UTC hours surround midnight and both daylight saving transitions.
HOURS = pd.DatetimeIndex(
    [
        pd.Timestamp(start, tz="UTC") + pd.Timedelta(hours=hour)
        for start in ("2019-12-31 18:30", "2019-12-31 22:00", "2020-03-29", "2020-10-25")
        for hour in range(3)
    ]
)


def build_state(keys):
    """Return a state in which the mean of y of each group is its index in `HOURS`."""
    indexes = np.arange(len(HOURS))
    return sum(Moments().update(indexes * 0 + x, indexes, by=keys) for x in (0, 1))


@pytest.fixture(params=["state", "fit"])
def find_index(request):
    state = pickle.loads(pickle.dumps(build_state(HOURS.tz_convert(TIME_ZONE))))
    if request.param == "state":
        return lambda key: state.group(key).mean_y
    return lambda key: state.fit().group(key).intercept


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("2020-01-01 00:00", 4),
        ("2020-01-01", 4),
        ("2020-01-01T00:00:00.000000000", 4),
        (datetime.date(2020, 1, 1), 4),
        ("2020-01-01T00:00Z", 5),
        ("2020-01-01 00:00:00+01:00", 4),
        ("2019-12-31 18:00-0500", 4),
        (np.datetime64("2020-01-01T00:00"), 5),
        (datetime.datetime(2020, 1, 1, tzinfo=ZoneInfo(TIME_ZONE)), 4),
        (pd.Timestamp("2020-01-01", tz="UTC"), 5),
        ("2020-03-29 03:00", 7),
        ("2020-10-25 02:00+02:00", 9),
        ("2020-10-25 02:00+01:00", 10),
        (datetime.datetime(2020, 10, 25, 2, fold=1, tzinfo=ZoneInfo(TIME_ZONE)), 10),
        ("2020-10-25 03:00", 11),
    ],
)
def test_time_key_selects_group(find_index, key, expected):
    assert find_index(key) == expected


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (
            "2020-10-25 02:00",
            r"ambiguous.*'2020-10-25T02:00\+02:00' or '2020-10-25T02:00\+01:00'",
        ),
        ("2020-03-29 02:00", "does not exist in Europe/Paris"),
        (datetime.datetime(2020, 1, 1), "pass '2020-01-01T00:00:00'.*pass '2020-01-01T00:00:00Z'"),
        (pd.Timestamp("2020-01-01"), "must be time zone aware"),
        ("2020-01-01T00:00:00.000000001", "no group"),
        ("12020-01-01", "no group"),
        ("noon", "no group"),
    ],
)
def test_key_without_unique_instant_is_rejected(find_index, key, message):
    with pytest.raises(KeyError, match=message):
        find_index(key)


def test_each_entry_of_groups_selects_its_group(find_index):
    keys = build_state(HOURS.tz_convert(TIME_ZONE)).groups["group"]
    assert list(map(find_index, keys)) == list(range(len(HOURS)))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (pl.Series(HOURS.tz_convert(TIME_ZONE)), 4),
        (pa.array(HOURS.tz_convert(TIME_ZONE)), 4),
        (pd.Categorical(HOURS.tz_convert(TIME_ZONE)), 4),
        (list(HOURS.tz_convert(TIME_ZONE).to_pydatetime()), 4),
        (HOURS.tz_convert(dateutil.tz.gettz(TIME_ZONE)), 4),
        (HOURS.tz_convert("+05:30"), 0),
        (pa.array(HOURS.tz_convert("+05:30")), 0),
        (list(HOURS.tz_convert("+05:30").to_pydatetime()), 0),
        ([datetime.datetime.fromisoformat(str(time)) for time in HOURS.tz_convert(TIME_ZONE)], 5),
        (HOURS, 5),
        (HOURS.tz_localize(None), 5),
    ],
)
def test_time_zone_is_read_from_each_source(keys, expected):
    assert build_state(keys).group("2020-01-01 00:00").mean_y == expected


def test_time_zone_is_stored_per_key_column():
    state = build_state({"local": HOURS.tz_convert(TIME_ZONE), "utc": HOURS})
    assert state.group(("2020-01-01 00:00", datetime.datetime(2019, 12, 31, 23))).mean_y == 4
