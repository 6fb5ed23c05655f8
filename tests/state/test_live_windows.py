"""For each key, `Moments(window=)` matches the last window of `rolling`."""

import datetime

import numpy as np
import pytest

import slrfast
from slrfast import Moments

START_TIME = np.datetime64("2024-01-01T00:00:00")
STATISTICS = ("n", "n_missing", "slope", "intercept", "slope_stderr", "r2", "loglik")


def make_rows(row_count, seed=0):
    rng = np.random.default_rng(seed)
    x, noise = rng.normal(size=(2, row_count))
    y = np.where(rng.random(row_count) < 0.05, np.nan, 2 * x + noise)
    weights = rng.choice([0, 0.5, 1, 3], row_count, p=[0.04, 0.32, 0.32, 0.32])
    times = START_TIME + np.cumsum(rng.integers(0, 3, row_count)).astype("m8[s]")
    return {
        "x": x,
        "y": y,
        "weights": weights,
        "by": rng.integers(3, size=row_count),
        "times": times,
    }


def take_rows(rows, index):
    return {name: column[index] for name, column in rows.items()}


def assert_same_statistics(actual, expected):
    for name in STATISTICS:
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-11)


@pytest.mark.parametrize("window", [1, 7, 40, "30s", "2min"])
@pytest.mark.parametrize("batch_rows", [None, 1, 13, 600])
def test_window_is_last_row_of_rolling(window, batch_rows):
    rows = make_rows(600)
    if isinstance(window, int):
        del rows["times"]
    state = Moments(window=window)
    for start in range(0, 600, batch_rows or 1):
        stop = start + (batch_rows or 1)
        state.update(**take_rows(rows, slice(start, stop) if batch_rows else start))
        if start % 11 == 0 and stop > 30:
            processed_rows = take_rows(rows, slice(stop))
            last_rows = [np.flatnonzero(processed_rows["by"] == key)[-1] for key in range(3)]
            expected = slrfast.rolling(window=window, min_periods=0, **processed_rows)[last_rows]
            assert_same_statistics(state.fit(), expected)


@pytest.mark.parametrize("read_interval", [1, 5])
@pytest.mark.parametrize("max_delay", [4, 60])
def test_late_row_counts_only_inside_the_window(read_interval, max_delay):
    rows = make_rows(500, seed=1)
    del rows["by"]
    rows["times"] -= np.random.default_rng(2).integers(max_delay, size=500).astype("m8[s]")
    state = Moments(window="40s")
    for row in range(500):
        state.update(**take_rows(rows, row))
        if row > 20 and row % read_interval == 0:
            times = rows["times"][: row + 1]
            window_rows = take_rows(
                rows, np.flatnonzero(times > times.max() - np.timedelta64(40, "s"))
            )
            expected = slrfast.fit(
                window_rows["x"], window_rows["y"], weights=window_rows["weights"]
            )
            assert_same_statistics(state.fit(), expected)
            assert state.last_time == times.max()
    assert_same_statistics(Moments(window="40s").update(**rows).fit(), state.fit())


def test_outlier_has_no_effect_after_it_leaves_the_window():
    state = Moments(window=5).update(1e60, -1e60).update(1e100, 1e100)
    for x in range(5):
        state.update(x, 3 * x + 1)
    assert (state.fit().slope, state.fit().intercept, state.fit().sigma) == (3, 1, 0)


def test_copy_and_reads_do_not_change_later_bits():
    rows = make_rows(300)
    rows["times"][::7] -= np.timedelta64(9, "s")
    unread_state, read_state = Moments(window="50s"), Moments(window="50s")
    for row in range(300):
        unread_state.update(**take_rows(rows, row))
        read_state.update(**take_rows(rows, row)).get_statistic("slope", rows["by"][row])
        read_state = read_state.copy() if row % 37 == 0 else read_state
    assert unread_state._get_state().values.tobytes() == read_state._get_state().values.tobytes()


def test_state_keeps_only_the_rows_in_its_windows():
    rows = make_rows(300_000)
    tables = (take_rows(rows, slice(start, start + 50_000)) for start in range(0, 300_000, 50_000))
    state = Moments(window=10).update("x", "y", data=tables, by="by")
    assert len(state._total.read_checkpoint()[1].rows) == 30
    last_rows = take_rows(rows, np.flatnonzero(rows["by"] == 1)[-10:])
    assert_same_statistics(state.group(1).fit(), slrfast.fit(last_rows["x"], last_rows["y"]))
    unkeyed_state = Moments(window=10).update(rows["x"], rows["y"])
    assert_same_statistics(unkeyed_state.fit(), slrfast.fit(rows["x"][-10:], rows["y"][-10:]))


def test_stream_error_leaves_state_unchanged():
    state = Moments(window=3).update("x", "y", data={"x": [1, 2], "y": [1, 3]})
    tables = [{"x": [5, 6], "y": [0, 0]}, {"x": [7.0], "y": [np.inf]}]
    with pytest.raises(ValueError, match="infinite at position 2"):
        state.update("x", "y", data=iter(tables))
    assert (state.n, state.fit().slope) == (2, 2)


@pytest.mark.parametrize("window", [9, "25s"])
def test_window_of_many_series_matches_single_series(window):
    rows = make_rows(200)
    rows["y"] = np.column_stack([rows["y"], rows["x"] ** 2, -rows["y"]])
    if isinstance(window, int):
        del rows["times"]
    state = Moments(window=window).update(**take_rows(rows, slice(100)))
    for row in range(100, 200):
        state.update(**take_rows(rows, row))
    for series in range(3):
        expected = Moments(window=window).update(**rows | {"y": rows["y"][:, series]})
        assert_same_statistics(state[:, series].fit(), expected.fit())


@pytest.mark.parametrize("window", [4, "4s"])
def test_absent_series_gets_missing_values(window):
    times = START_TIME + np.arange(7).astype("m8[s]")
    state = Moments(window=window)
    state.update("t", ["a", "b"], data={"t": times[:4], "a": [1, 2, 4, 8], "b": [1, 3, 2, 5]})
    state.update("t", ["c", "a"], data={"t": times[4:6], "c": [0, 1], "a": [9, 7]})
    state.update("t", ["b", "a"], data={"t": times[6:], "b": [0], "a": [9]})
    assert state.series == ["a", "b", "c"]
    assert (state.n.tolist(), state.n_missing.tolist()) == ([4, 2, 2], [0, 2, 2])
    assert state.mean_y.tolist() == [8.25, 2.5, 0.5]


def test_key_dtype_can_widen():
    state = Moments(window=2).update([1, 2, 3], [1, 2, 4], by=[2, 2, 1])
    state.update(3, 7, by=1.5).update(4, 8, by=2)
    assert state.groups["group"].tolist() == [1, 1.5, 2]
    assert (state.n.tolist(), state.get_statistic("slope", 2)) == ([1, 1, 2], 3)


def test_selection_group_and_rename_keep_the_windows():
    rows = make_rows(100)
    state = Moments(window="20s").update(**rows)
    idle_time = datetime.datetime(2023, 1, 1)
    state.update(1, 2, by=-1, times=idle_time)
    active_state = state[state.last_time > idle_time].rename(y="heat")
    assert (active_state.groups["group"].tolist(), active_state.window) == ([0, 1, 2], "20s")
    event = {"x": 1, "y": 2, "times": rows["times"][-1] + np.timedelta64(5, "s")}
    expected = state.group(1).update(**event).fit()
    assert_same_statistics(active_state.update(**event, by=1).group(1).fit(), expected)
    empty_state = state[state.last_time > datetime.datetime(2030, 1, 1)]
    assert empty_state.update(**event, by=7).n.tolist() == [1]
    with pytest.raises(ValueError, match="must be unique"):
        state[[0, 0]]


def test_zero_weight_takes_a_position_in_the_window():
    state = Moments(window=3).update(0, 0, weights=0)
    for x, weight in enumerate([0, 1, 1, 0]):
        state.update(x, x, weights=weight)
    assert (state.n, state.update(9, 9).n) == (2, 2)


def test_times_accepts_durations():
    state = Moments(window=datetime.timedelta(seconds=2))
    for second in range(5):
        state.update(datetime.timedelta(seconds=second), second)
    assert (state.n, state.last_time, state.window) == (2, np.timedelta64(4, "s"), "2s")


def test_fit_gives_a_state_that_merges():
    state = Moments(window=2).update([1, 2, 3], [1, 3, 2], by=list("aaa"))
    for operation in (
        lambda: state + state,
        lambda: Moments() + state,
        state.regroup,
        state.to_dict,
    ):
        with pytest.raises(ValueError, match=r"window=2 cannot be.*fit\(\).moments"):
            operation()
    sums = state.fit().moments
    assert (sums.window, (sums + sums).regroup().n) == (None, 4)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"window": 0}, {}, "at least 1 row"),
        ({"window": 2.5}, {}, "integer row count"),
        ({"window": 2, "halflife": 2}, {}, "cannot be given together"),
        ({"window": 2}, {"times": START_TIME}, "times requires window to be a duration"),
        ({"window": 2}, {"frequencies": 2}, "takes no frequencies"),
        ({"window": "1h"}, {}, "needs times="),
    ],
)
def test_invalid_arguments_are_rejected(options, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Moments(**options).update(1, 2, **arguments)


def test_window_of_values_that_underflow_is_rejected():
    with pytest.raises(ValueError, match="too small"):
        Moments(window=2).update([1, 2, 3], [1, 1e-200, 3e-200])
