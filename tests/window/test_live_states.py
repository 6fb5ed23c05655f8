"""Discounted states, and adding one row to many series at a time."""

import datetime as dt
import functools
import operator
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.cases import make_noisy_line
from support.discounted import assert_discounted_fit

import slrfast
from slrfast import Moments

X, Y, W = make_noisy_line(300)
Y[::17] = np.nan
RNG = np.random.default_rng(0)
TIMES = np.cumsum(RNG.integers(0, 4, 300)).astype("M8[h]")
KEYS = RNG.integers(0, 4, 300)
PANEL = Y[:, None] + RNG.normal(size=(300, 21))
PANEL[RNG.random(PANEL.shape) < 0.05] = np.nan
parametrize_halflives = pytest.mark.parametrize("halflife", [12.5, "20h"])


def get_time_options(halflife, rows=...):
    return {"times": TIMES[rows]} if isinstance(halflife, str) else {}


def assert_fits_close(fit, expected):
    for name in ("n", "n_missing", "slope", "intercept", "slope_stderr", "df_resid", "ss_residual"):
        assert_allclose(getattr(fit, name), getattr(expected, name), 1e-11, 1e-12, err_msg=name)


@parametrize_halflives
@pytest.mark.parametrize("y", [Y, PANEL], ids=["one series", "multiple series"])
@pytest.mark.parametrize("chunk_size", [7, 300])
def test_state_is_the_last_row_of_ewm(halflife, y, chunk_size):
    state = Moments(halflife=halflife)
    for start in range(0, 300, chunk_size):
        rows = slice(start, start + chunk_size)
        state.update(X[rows], y[rows], **get_time_options(halflife, rows))
    assert state.halflife == halflife
    assert_fits_close(state.fit(), slrfast.ewm(X, y, halflife, **get_time_options(halflife))[-1])


@pytest.mark.parametrize("halflife", [None, 12.5, "20h"])
@pytest.mark.parametrize("y", [Y, PANEL], ids=["one series", "multiple series"])
@pytest.mark.parametrize("uses_lists", [False, True])
def test_single_row_updates_match_one_batch(halflife, y, uses_lists):
    state = Moments(halflife=halflife).update(X[:1], y[:1], **get_time_options(halflife, slice(1)))
    for row in range(1, 300):
        if row == 100:
            snapshot_fit, snapshot_state = state.fit(), state.copy()
        options = get_time_options(halflife, row)
        if uses_lists:
            state.update(X[row], y[row].tolist(), **{k: t.item() for k, t in options.items()})
        else:
            state.update(X[row], y[row], **options)
    assert_fits_close(
        state.fit(), Moments(halflife=halflife).update(X, y, **get_time_options(halflife)).fit()
    )
    expected_state = Moments(halflife=halflife).update(
        X[:100], y[:100], **get_time_options(halflife, slice(100))
    )
    assert_fits_close(snapshot_fit, expected_state.fit())
    assert_fits_close(snapshot_state.fit(), expected_state.fit())


def test_single_row_updates_are_accurate_with_long_halflife():
    x = np.arange(300_000) / 300_000
    state = Moments(halflife=1e5)
    for value in x.tolist():
        state.update(value, value * value)
    expected = slrfast.fit(x, x * x, weights=np.exp2(-np.arange(len(x))[::-1] / 1e5))
    assert state.fit().slope == pytest.approx(expected.slope, rel=1e-13)


def test_timed_rows_are_accepted_in_any_order():
    ages = (TIMES[-1] - TIMES) / np.timedelta64(20, "h")
    order = np.random.default_rng(1).permutation(300)
    batch_state = Moments(halflife="20h").update(X[order], Y[order], times=TIMES[order])
    single_row_state = Moments(halflife=dt.timedelta(hours=20))
    for row in order:
        single_row_state.update(
            X[row], Y[row], times=TIMES[row] - np.timedelta64(10**5, "h")
        )  # The times are before 1970.
    for state in (batch_state, single_row_state):
        assert_discounted_fit(state.fit(), X, Y, ages)
        is_valid = ~np.isnan(Y)
        assert state.sum_weights == pytest.approx(np.exp2(-ages[is_valid]).sum(), rel=1e-12)


@pytest.mark.parametrize("y", [Y, PANEL], ids=["one series", "multiple series"])
@pytest.mark.parametrize("is_keyed", [False, True])
def test_states_with_a_duration_merge_in_any_order(y, is_keyed):
    def create_state(rows):
        by = KEYS[rows] if is_keyed else None
        return Moments(halflife="20h").update(X[rows], y[rows], times=TIMES[rows], by=by)

    partitions = np.split(np.random.default_rng(2).permutation(300), [2, 100, 101, 250])
    expected = create_state(...).fit()
    assert_fits_close(sum(map(create_state, partitions)).fit(), expected)
    assert_fits_close(
        functools.reduce(operator.add, map(create_state, partitions[::-1])).fit(), expected
    )


@parametrize_halflives
def test_each_group_is_the_last_of_its_rows_in_ewm(halflife):
    table = {"x": X, "a": PANEL[:, 0], "b": PANEL[:, 1], "t": TIMES, "key": KEYS.astype(str)}
    options = {"by": "key"} | ({"times": "t"} if isinstance(halflife, str) else {})
    stream = (
        {name: column[start : start + 6] for name, column in table.items()}
        for start in range(0, 300, 6)
    )
    fit = Moments(halflife=halflife).update("x", ["a", "b"], data=stream, **options).fit()
    ewm_fit = slrfast.ewm("x", ["a", "b"], halflife, data=table, **options)
    assert_fits_close(fit, ewm_fit[[np.flatnonzero(key == KEYS)[-1] for key in range(4)]])
    assert_fits_close(fit.group("2")["b"], ewm_fit["b"][np.flatnonzero(KEYS == 2)[-1]])


@parametrize_halflives
def test_last_state_of_ewm_can_be_updated(halflife):
    dates = TIMES.astype("M8[ns]")
    state = slrfast.ewm(dates[:200], PANEL[:200], halflife)[-1].moments
    state.update(dates[200:299], PANEL[200:299]).update(dates[299], PANEL[299])
    assert_fits_close(state.fit(), slrfast.ewm(dates, PANEL, halflife)[-1])


@parametrize_halflives
@pytest.mark.parametrize("saved_row_count", [0, 200])
def test_loaded_state_updates_bitwise_identically(halflife, saved_row_count, tmp_path):
    def update_state(state, row_slice):
        return state.update(
            X[row_slice],
            PANEL[row_slice],
            by=KEYS[row_slice],
            **get_time_options(halflife, row_slice),
        )

    state = update_state(Moments(halflife=halflife), slice(saved_row_count))
    state.save(tmp_path / "state.npz")
    restored_states = Moments.load(tmp_path / "state.npz"), pickle.loads(pickle.dumps(state))
    expected = update_state(state, slice(saved_row_count, None)).fit()
    for copy in restored_states:
        assert_array_equal(
            update_state(copy, slice(saved_row_count, None)).fit().slope_stderr,
            expected.slope_stderr,
        )


def test_single_row_of_named_series_aligns_by_name():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(PANEL[:, :3], columns=["a", "b", "c"])
    state = Moments(halflife=9).update(X[:299], frame[:299])
    state.update(X[299], frame.iloc[299][["c", "a", "b"]])
    assert_fits_close(state.fit(), slrfast.ewm(X, frame, 9)[-1])


def test_single_rows_with_partial_or_no_series_names_match_ewm():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(PANEL[:, :3].copy(), columns=["a", "b", "c"])
    frame.loc[290:298, ["b", "c"]] = np.nan
    state = Moments(halflife=2).update(X[:1], frame.iloc[0].to_frame().T)
    state.update(X[1:290], frame[1:290])
    for row in range(290, 299):
        state.update(X[row], frame.iloc[row][["a"]])
    state.update(X[299], pd.Series(PANEL[299, :3]))
    assert_fits_close(state.fit(), slrfast.ewm(X, frame, 2)[-1])


def test_single_row_of_data_array_aligns_by_name():
    xr = pytest.importorskip("xarray")
    panel = xr.DataArray(PANEL[:, :3], dims=["t", "s"], coords={"s": ["a", "b", "c"]})
    state = Moments().update(X[:299], panel[:299]).update(X[299], panel[299, ::-1])
    assert_fits_close(state.fit(), slrfast.fit(X, panel))


@pytest.mark.parametrize("keys", [KEYS, KEYS.astype(str)])
def test_single_row_with_scalar_key_matches_batch(keys):
    state = Moments().update(X[:299], PANEL[:299], by=keys[:299])
    state.update(X[299], PANEL[299], by=keys[299].item())
    assert_fits_close(state.fit(), slrfast.fit(X, PANEL, by=keys))


def test_ambiguous_first_row_error_gives_working_advice():
    state = Moments()
    with pytest.raises(ValueError, match=r"start with update\(\[x\], \[row\]\)"):
        state.update(X[0], PANEL[0])
    assert state.update([X[0]], [PANEL[0]]).update(X[1], PANEL[1]).shape == (21,)


@pytest.mark.parametrize("rows", [299, slice(290, None)], ids=["single row", "chunk"])
@pytest.mark.parametrize("step", [1, -1], ids=["dates first", "durations first"])
def test_mixing_dates_and_durations_raises(rows, step):
    initial_times, other_times = (TIMES, TIMES - TIMES[0])[::step]
    ewm_state = slrfast.ewm(X, Y, "20h", times=initial_times)[-1].moments
    state = pickle.loads(pickle.dumps(Moments(halflife="20h").update(X, Y, times=initial_times)))
    for updated_state in (state, ewm_state):
        updated_state.update(X[rows], Y[rows], times=initial_times[rows])
        with pytest.raises(TypeError, match="both dates and durations"):
            updated_state.update(X[rows], Y[rows], times=other_times[rows])
    assert_fits_close(state.fit(), ewm_state.fit())


@pytest.mark.parametrize("time_steps", [[580], [600], [960], [10**4], [250] * 4, [3000] * 3])
@pytest.mark.parametrize("split_index", [0, 50, 97, 100])
def test_rows_before_long_time_gaps_keep_their_weights(time_steps, split_index):
    x, y = np.random.default_rng(0).normal(size=(2, 100 + len(time_steps)))
    minutes = np.r_[np.arange(100), 99 + np.cumsum(time_steps)]
    y[100:-1], times = np.nan, minutes.astype("M8[m]")
    weights = np.exp2(np.arange(100) / 2)
    # The last row's weight dominates, which constrains the line to pass through that row.
    constrained_fit = slrfast.fit(
        x[:100] - x[-1], y[:100] - y[-1], weights=weights, intercept=False
    )
    for last_y, expected in (
        (y[-1], constrained_fit),
        (np.nan, slrfast.fit(x[:100], y[:100], weights=weights)),
    ):
        y[-1] = last_y
        state = Moments(halflife="2m")
        for rows in slice(split_index), slice(split_index, None):
            state.update(x[rows], y[rows], times=times[rows])
        slopes = state.fit().slope, slrfast.ewm(x, y, "2m", times=times).slope[-1]
        assert_allclose(slopes, expected.slope, rtol=1e-11)


def test_old_rows_are_accepted_after_single_row_beyond_long_gap():
    x, y = np.random.default_rng(0).normal(size=(2, 101))
    times = np.r_[:100, 1060].astype("M8[m]")
    state = Moments(halflife="2m").update(x[1::2], y[1::2], times=times[1::2])
    state.update(x[100], y[100], times=times[100])
    state.update(x[:100:2], y[:100:2], times=times[:100:2])
    expected = slrfast.ewm(x, y, "2m", times=times).slope[-1]
    assert state.fit().slope == pytest.approx(expected, rel=1e-11)


@pytest.mark.parametrize("halflife", [0.05, 2, "2m"])
def test_slope_is_unchanged_by_missing_rows(halflife):
    x, y = np.random.default_rng(0).normal(size=(2, 2000))
    y[100:] = np.nan
    times = np.r_[:100, 1060:2960].astype("M8[m]") if halflife == "2m" else None
    slopes = slrfast.ewm(x, y, halflife, times=times).slope
    assert_allclose(slopes[100:], slopes[99], rtol=1e-11)
    state = Moments(halflife=halflife).update(x, y, times=times)
    assert state.fit().slope == pytest.approx(slopes[99], rel=1e-11)


def test_weighted_single_row_matches_batch():
    state = Moments().update(X[:299], PANEL[:299], weights=W[:299])
    state.update(X[299], PANEL[299], weights=W[299])
    assert_fits_close(state.fit(), slrfast.fit(X, PANEL, weights=W))


@pytest.mark.parametrize("halflife", [None, 5])
@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (np.r_[np.ones(20), np.inf], {}, "infinite"),
        (np.r_[np.ones(20), np.nan], {"nan_policy": "raise"}, "missing"),
        (np.ones(20), {}, "length"),
        (1.0, {}, "shapes"),
        (np.ones(21), {"times": TIMES[0]}, "times requires halflife"),
    ],
)
def test_invalid_row_leaves_state_unchanged(halflife, row, options, message):
    state = Moments(halflife=halflife).update(X, PANEL).update(0.5, np.ones(21))
    initial_pickle = pickle.dumps(state)
    with pytest.raises(ValueError, match=message):
        state.update(0.5, row, **options)
    assert pickle.dumps(state) == initial_pickle


def test_unsupported_operations_on_discounted_state_raise():
    row_state = Moments(halflife=5).update(X, Y)
    time_state = Moments(halflife="5h").update(X, Y, times=TIMES).update(1.0, 1.0, times=TIMES[-1])
    with pytest.raises(ValueError, match="order of their rows is undefined"):
        row_state + row_state
    for other_state in (row_state, Moments().update(X, Y), Moments(halflife="6h")):
        with pytest.raises(ValueError, match="halflife"):
            time_state + other_state
    with pytest.raises(ValueError, match="takes no weights"):
        row_state.update(1.0, 2.0, weights=2.0)
    with pytest.raises(TypeError, match="needs times"):
        time_state.update(1.0, 2.0)
    with pytest.raises(ValueError, match="times has a missing value"):
        time_state.update(1.0, 2.0, times=np.datetime64("NaT", "h"))
    with pytest.raises(ValueError, match="halflife"):
        row_state.fit().residuals(X, Y)
