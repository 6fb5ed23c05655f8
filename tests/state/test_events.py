"""Events, records and small batches update the accumulator in place, and match the batch fit."""

import datetime
import enum
import math
import sys
import threading
import types
import uuid
import zoneinfo

import numpy as np
import pytest

from slrfast import Moments, _moments
from slrfast._state import accumulator

STATISTICS = ("n", "slope", "intercept", "slope_stderr", "slope_t", "slope_p", "sigma", "r2")
START_TIME = datetime.datetime(2024, 2, 27, 22, 1, 2, 345_678)
TIME_ZONE = zoneinfo.ZoneInfo("Europe/Oslo")
ROW_COUNT = 60
_rng = np.random.default_rng(0)
X = _rng.normal(size=ROW_COUNT).tolist()
Y = (2 * np.array(X) + _rng.normal(size=ROW_COUNT)).tolist()
WEIGHTS = _rng.uniform(0.5, 2, ROW_COUNT).tolist()
CODES = _rng.integers(0, 5, ROW_COUNT).tolist()
KEYS = [f"device {code}" for code in CODES]
TIMES = [START_TIME + datetime.timedelta(hours=7 * row) for row in range(ROW_COUNT)]


class Color(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


@pytest.fixture
def general_calls(monkeypatch):
    """Return a list with one entry for each update that takes the general path."""
    calls, reduce_update = [], _moments._reduce_update
    monkeypatch.setattr(
        _moments, "_reduce_update", lambda *args: calls.append(1) or reduce_update(*args)
    )
    return calls


def add_events(state, x, y, **columns):
    for row in range(len(x)):
        state.update(x[row], y[row], **{name: values[row] for name, values in columns.items()})
    return state


def assert_same_fit(actual, expected):
    assert actual.shape == expected.shape
    for name, keys in (expected.groups or {}).items():
        np.testing.assert_array_equal(actual.groups[name], keys, strict=True)
    np.testing.assert_array_equal(actual.n_missing, expected.n_missing)
    actual, expected = actual.fit(), expected.fit()
    for name in (*STATISTICS, "loglik"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-11)


def get_bits(state):
    return state._get_state().values.tobytes()


@pytest.mark.parametrize(
    "make_key",
    [
        str,
        int,
        np.int32,
        np.str_,
        lambda code: code > 2,
        lambda code: code + 0.5 if code else math.nan,
        lambda code: np.uint64(2**63 + code),
        lambda code: list(Color)[code % 2],
        lambda code: uuid.UUID(int=code),
        lambda code: datetime.date(2024, 1, 1 + code),
        lambda code: datetime.datetime(2024, 1, 1 + code, tzinfo=TIME_ZONE),
        lambda code: np.datetime64("2024-01-01T00:00:00") + np.timedelta64(code, "s"),
    ],
)
def test_keyed_events_match_batch(make_key, general_calls):
    keys = list(map(make_key, CODES))
    state = add_events(Moments(), X, Y, by=keys)
    assert len(general_calls) <= 3
    assert_same_fit(state, Moments().update(X, Y, by=keys))
    assert state.group(keys[0]).n == state.get_statistic("n", keys[0]) > 0


@pytest.mark.parametrize(
    "make_key",
    [
        lambda code: b"%d" % code,
        lambda code: datetime.timedelta(code),
        lambda code: code if code % 2 else code + 0.5,
        lambda code: np.datetime64(code * 1000, "ms").astype("M8[s]" if code % 2 else "M8[ms]"),
    ],
)
def test_keys_of_other_or_mixed_types_match_batch(make_key):
    keys = list(map(make_key, CODES))
    assert_same_fit(add_events(Moments(), X, Y, by=keys), Moments().update(X, Y, by=keys))


def test_dict_keys_in_any_order_or_missing_match_batch(general_calls):
    days = [None if row % 7 == 3 else row % 2 for row in range(ROW_COUNT)]
    state = Moments()
    for row in range(ROW_COUNT):
        by = {"device": KEYS[row], "day": days[row]}
        state.update(X[row], Y[row], by=dict(reversed(by.items())) if row % 3 == 1 else by)
    assert len(general_calls) <= 5
    assert_same_fit(state, Moments().update(X, Y, by={"device": KEYS, "day": days}))
    assert state.get_statistic("n", (KEYS[3], None)) == state.group((KEYS[3], None)).n


@pytest.mark.parametrize("make_record", [dict, types.MappingProxyType, frozendict])
def test_records_match_table(make_record):
    table = {"load": X, "heat": Y, "w": WEIGHTS, "device": KEYS, "code": CODES}
    options = {"weights": "w", "by": ["device", "code"]}
    state = Moments()
    for values in zip(*table.values(), strict=True):
        record = make_record(dict(zip(table, values, strict=True)))
        state.update("load", "heat", data=record, **options)
    assert_same_fit(state, Moments().update("load", "heat", data=table, **options))
    assert (state.x_name, state.y_name, list(state.groups)) == ("load", "heat", options["by"])
    with pytest.raises(ValueError, match="cannot be merged"):
        state.update("heat", "load", data=record, **options)


@pytest.mark.parametrize(
    "convert",
    [
        lambda time: time,
        lambda time: time.date(),
        lambda time: time.replace(year=1 + time.hour * 411, day=1 + time.day // 2),
        lambda time: time.replace(tzinfo=datetime.UTC),
        lambda time: time.replace(tzinfo=TIME_ZONE) + datetime.timedelta(days=25),
        lambda time: time - START_TIME,
        lambda time: np.timedelta64(time - START_TIME),
        lambda time: (
            pytest.importorskip("pandas").Timestamp(time).as_unit("ns") + np.timedelta64(1, "ns")
        ),
        lambda time: pytest.importorskip("pandas").Timestamp(time.replace(year=2400), tz="UTC"),
        lambda time: pytest.importorskip("pandas").Timedelta(time - START_TIME),
        *(
            lambda time, unit=unit: np.datetime64(time).astype(f"M8[{unit}]")
            for unit in ("W", "D", "h", "m", "s", "ms", "us", "ns")
        ),
    ],
)
def test_time_as_x_matches_batch(convert, general_calls):
    times = list(map(convert, TIMES))
    state = add_events(Moments(time_unit="h"), times, Y)
    assert len(general_calls) == 1
    assert_same_fit(state, Moments(time_unit="h").update(times, Y))


@pytest.mark.parametrize("convert", [int, np.int64, np.uint64])
def test_large_integers_are_not_rounded(convert):
    x = [convert(2**60 + row) for row in range(ROW_COUNT)]
    assert_same_fit(add_events(Moments(), x, Y), Moments().update(x, Y))


def test_weights_and_missing_values_match_batch(general_calls):
    y, weights = [*Y[:-3], None, math.nan, 1.0], [*WEIGHTS[:-5], 0, math.nan, 1, 2, np.float32(3)]
    state = add_events(Moments(), X, y, weights=weights, by=KEYS)
    assert len(general_calls) == 2
    assert_same_fit(state, Moments().update(X, y, weights=weights, by=KEYS))


def test_first_weight_marks_the_state_as_weighted():
    state = add_events(Moments(), X, Y, by=KEYS)
    assert not state.weighted
    assert state.update(1, 2, weights=2, by=KEYS[0]).weighted


@pytest.mark.parametrize("halflife", [7, "20h", "1min"])
@pytest.mark.parametrize("series_count", [None, 3, 20])
def test_discounted_events_match_batch(halflife, series_count, general_calls):
    y = Y if series_count is None else np.random.default_rng(1).normal(size=(60, series_count))
    columns = {"by": KEYS}
    if halflife != 7:  # Every fifth row has an out-of-order timestamp.
        columns["times"] = [TIMES[row - 9 * (row % 5 == 4)] for row in range(ROW_COUNT)]
    state = Moments(halflife=halflife)
    state.update(X[:1], y[:1], **{name: values[:1] for name, values in columns.items()})
    add_events(state, X[1:], y[1:], **{name: values[1:] for name, values in columns.items()})
    assert len(general_calls) == 2
    expected = Moments(halflife=halflife).update(X, y, **columns)
    assert_same_fit(state, expected)
    np.testing.assert_array_equal(state.last_time, expected.last_time)


@pytest.mark.parametrize("options", [{}, {"halflife": 9}, {"window": 6}])
@pytest.mark.parametrize("key_count", [1, 3, 40, 1000])
def test_micro_batch_is_bitwise_equal_to_single_events(options, key_count, general_calls):
    rng = np.random.default_rng(key_count)
    x, y = rng.normal(size=(2, 500))
    y[::17] = np.nan
    keys = rng.integers(key_count, size=500).astype(str)
    batch_state, event_state = (
        Moments(**options).update(x[:2], y[:2], by=keys[:2]) for _ in range(2)
    )
    for start in range(2, 500, 166):
        batch_state.update(
            *(column[start : start + 166] for column in (x, y)), by=keys[start:][:166]
        )
    assert len(general_calls) == 3
    add_events(event_state, x[2:].tolist(), y[2:].tolist(), by=keys[2:].tolist())
    assert get_bits(batch_state) == get_bits(event_state)
    assert_same_fit(batch_state, Moments(**options).update(x, y, by=keys))


@pytest.mark.parametrize("library", ["dict", "pandas", "polars", "pyarrow"])
@pytest.mark.parametrize("as_series", [False, True])
def test_small_tables_use_fast_path(library, as_series, general_calls):
    columns = {"t": np.array(TIMES, "M8[us]"), "y": np.array(Y), "device": np.array(KEYS, object)}
    make_table = dict
    if library != "dict":
        module = pytest.importorskip(library)
        make_table = module.table if library == "pyarrow" else module.DataFrame
    state = Moments()
    for start in range(0, ROW_COUNT, 10):
        table = make_table({name: values[start : start + 10] for name, values in columns.items()})
        if as_series:
            state.update(table["t"], table["y"], by={"device": table["device"]})
        else:
            state.update("t", "y", data=table, by="device")
    assert len(general_calls) == 2
    assert_same_fit(state, Moments().update("t", "y", data=columns, by="device"))


def test_series_with_different_indexes_are_rejected():
    pandas = pytest.importorskip("pandas")
    x, y = pandas.Series(X), pandas.Series(Y)
    state = Moments().update(x, y).update(x, y).update(x, y)
    with pytest.raises(ValueError, match="index"):
        state.update(x, y[::-1])


@pytest.mark.parametrize("options", [{}, {"window": 6}, {"window": "3D"}])
@pytest.mark.parametrize(
    "overrides",
    [
        {"x": math.inf},
        {"y": 1e200},
        {"x": START_TIME},
        {"y": "text"},
        {"y": math.nan, "nan_policy": "raise"},
        {"weights": -1.0},
        {"by": 3},
        {"by": None},
        {"by": {"a": "new", "b": "new"}},
        {"times": np.datetime64("NaT", "s")},
        {"times": datetime.timedelta(1)},
        {"times": 1.0},
        {"axis": 1},
        {"workers": 0},
    ],
)
@pytest.mark.parametrize("is_batch", [False, True])
def test_failed_update_changes_nothing(options, overrides, is_batch):
    state = Moments(**options)
    valid_arguments = {"x": 1.0, "y": 2.0, "weights": 1.5, "by": "new"}
    valid_arguments |= {"times": np.datetime64(START_TIME)} if options.get("window") == "3D" else {}

    def call_update(arguments):
        if is_batch:
            columns = {name: arguments.get(name) for name in ("x", "y", "weights", "by", "times")}
            arguments = arguments | {
                name: [valid_arguments.get(name, value), value]
                if name == "by"
                else np.array([value] * 2)
                for name, value in columns.items()
                if value is not None
            }
        state.update(**arguments)

    valid_arguments["by"] = "old"
    for _ in range(3):
        call_update(valid_arguments)
    valid_arguments["by"] = "new"
    bits = get_bits(state)
    with pytest.raises((TypeError, ValueError)):
        call_update(valid_arguments | overrides)
    assert get_bits(state) == bits
    assert state.groups["group"].tolist() == ["old"]


@pytest.mark.parametrize("options", [{}, {"halflife": 9}, {"window": 6}])
def test_get_statistic_is_bitwise_equal_to_fit(options):
    state = Moments(**options)
    for x, y, key in zip([*X, 1, 2, 3], [*Y, 2, 4, 6], [*KEYS, *["exact"] * 3], strict=True):
        state.update(x, y, by=key)
        actual = [state.get_statistic(name, key) for name in STATISTICS]
        assert all(type(value) is float for value in actual)
        if actual[0] == 1:
            assert np.isnan(actual[1:]).all()
        else:
            fit = state.group(key).fit()
            np.testing.assert_array_equal(actual, [getattr(fit, name) for name in STATISTICS])


def test_get_statistic_rejects_unknown_key_or_name():
    state = add_events(Moments(), X, Y, by=KEYS)
    for key in ("absent", None, 3, ("a", "b")):
        with pytest.raises(KeyError):
            state.get_statistic("slope", key)
    with pytest.raises(ValueError, match=r"name must be one of n, slope.*got 'aic'"):
        state.get_statistic("aic", KEYS[0])
    with pytest.raises(ValueError, match="has no groups"):
        Moments().update(X, Y).get_statistic("slope", "a")
    with pytest.raises(ValueError, match="requires one series"):
        Moments().update(X, np.ones((ROW_COUNT, 2))).get_statistic("slope")
    assert Moments().get_statistic("n") == 0
    assert math.isnan(Moments().get_statistic("slope"))


def test_event_loop_takes_no_snapshot(monkeypatch):
    state = Moments().update(np.arange(100), np.arange(100), by=np.arange(100).astype(str))
    monkeypatch.setattr(accumulator, "sort_slots", None)
    monkeypatch.setattr(accumulator, "merge_by_key", None)
    add_events(state, X, Y, by=KEYS)
    state.update(1, 2, by=b"bytes take the general route").update([], [], by=[])
    state += Moments().update(1, 2, by="merged")
    assert state.group(KEYS[0]).fit().slope == state.get_statistic("slope", KEYS[0])
    assert (state.shape, state.x_name, state.weighted, state.series) == ((107,), "x", False, None)


def test_snapshot_is_not_changed_by_later_events():
    state = add_events(Moments(), X, Y, by=KEYS)
    fit, copy, group = state.fit(), state.copy(), state.group(KEYS[0])
    add_events(state, X, Y, by=KEYS)
    assert fit.n.sum() == copy.n.sum() == ROW_COUNT
    assert group.n == KEYS.count(KEYS[0])


def test_update_merges_a_group_repeated_by_selection():
    state = Moments().update(X, Y, by=KEYS)[[1, 0, 1]]
    counts = state.n
    assert state.group("device 0").n == counts[1]
    for _ in range(3):
        state.update(1, 2, by="device 0")
    assert state.n.tolist() == [counts[1] + 3, 2 * counts[0]]


def test_last_time_drops_idle_keys():
    state = add_events(Moments(halflife="1D"), X, Y, by=KEYS, times=TIMES)
    last_time_by_key = dict(sorted(dict(zip(KEYS, TIMES, strict=True)).items()))
    assert state.last_time.tolist() == list(last_time_by_key.values())
    active_state = state[state.last_time > TIMES[-3]]
    assert active_state.groups["group"].tolist() == sorted(set(KEYS[-2:]))
    assert Moments().last_time is Moments(halflife=3).last_time is None
    assert np.isnat(Moments(halflife="1D").last_time)
    time = np.datetime64("2024-01-01T00:00:00.000000001")
    assert Moments(halflife="1D").update(time, 1).last_time == time


@pytest.mark.parametrize("options", [{}, {"halflife": 50}, {"window": 10**6}])
def test_concurrent_updates_lose_no_rows(options):
    state, round_count = Moments(**options).update(0, 0, by="first"), 150

    def add_rows(thread):
        for row in range(round_count):
            state.update(row, 1.0, by=f"{thread} {row % 20}")
            state.update([1, 2], [3, 5], by=["shared", f"new {row}"])
            if row % 30 == thread:  # A large batch replaces the key table.
                state.update(np.arange(9000), np.arange(9000), by=np.full(9000, "large"))
            assert state.get_statistic("n", "shared") <= state.group("shared").n
            assert row % 10 or state.n.sum() > row

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        threads = [threading.Thread(target=add_rows, args=(thread,)) for thread in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert state.n.sum() == 1 + 4 * (3 * round_count + 5 * 9000)


def test_keys_of_every_length_stay_distinct():
    keys = [
        "a" * index + character + "a" * (length - index - 1)
        for length in range(1, 30)
        for index in range(length)
        for character in "bcdeé\0"
    ]
    keys = ["", *keys]
    state = add_events(Moments(), range(len(keys)), range(len(keys)), by=keys)
    key_copies = [key.encode().decode() for key in keys]
    state.update(np.zeros(len(keys)), np.zeros(len(keys)), by=key_copies)
    assert state.groups["group"].tolist() == sorted(keys)
    assert [state.group(key).sum_x for key in keys] == list(range(len(keys)))
    assert (state.n == 2).all()


def test_integer_keys_with_equal_hashes_stay_distinct():
    keys = [-1, -2, 0, sys.hash_info.modulus, 2**63 - 1, -(2**63)] * 2
    state = add_events(Moments(), X[:12], Y[:12], by=keys)
    assert [state.get_statistic("n", key) for key in (*keys, -1.0, False)] == [2] * 14


def test_batch_does_not_modify_its_list_of_keys():
    keys = ["a", math.nan, "b"]
    state = Moments()
    for _ in range(3):
        state.update(X[:3], Y[:3], by=keys)
    assert keys[1] is math.nan
    assert state.get_statistic("n", None) == 3


def test_omitted_key_error_suggests_missing_key():
    state = Moments().update(1.0, 2.0, by="a")
    with pytest.raises(ValueError, match=r"by=None means no groups.*pass by=\{'group': None\}"):
        state.update(2.0, 3.0, by=None)
    state.update(2.0, 3.0, by={"group": None})
    assert state.groups["group"].tolist() == ["a", None]


@pytest.mark.parametrize(
    ("by", "message"),
    [
        (("a", 1), "one key or a dict of keys .* got a tuple of 2 keys"),
        ("a", r"same key names.*\['site', 'sensor'\] and by \['group'\]"),
        ({"site": "a", "id": 1}, r"same key names.*and by \['site', 'id'\]"),
    ],
)
def test_invalid_compound_key_raises(by, message):
    state = Moments().update(1.0, 2.0, by={"site": "a", "sensor": 1})
    with pytest.raises(ValueError, match=message):
        state.update(2.0, 3.0, by=by)
    assert state.n.tolist() == [1]
