"""A row with frequency k is equivalent to k copies of that row."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from support.cases import build_accuracy_cases
from support.oracle import assert_accurate, fit_exact

import slrfast

STATISTICS = "slope", "intercept", "slope_stderr", "slope_p", "adj_r2", "loglik", "bic"


def make_frequency_frames(row_count=60):
    """Return a frame with a `count` column, and a copy with each row repeated `count` times."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=row_count)
    frame = pd.DataFrame({"x": x, "key": np.arange(row_count) % 4})
    frame["a"], frame["b"] = 20 + 0.1 * x + rng.normal(size=(2, row_count))
    frame["count"] = rng.integers(5, size=row_count).astype(float)
    frame.loc[::7, "a"] = frame.loc[::11, "x"] = np.nan
    frame.loc[frame["key"] == 2, "count"] = 0  # Group 2 is absent from the repeated rows.
    return frame, frame.loc[frame.index.repeat(frame["count"])]


def assert_same_fit(actual, expected):
    assert (actual.weighted, actual.series) == (False, expected.series)
    assert repr(actual.groups) == repr(expected.groups)
    for name in ("n", "n_missing", "df_resid"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
    for name in STATISTICS:
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), 1e-11)


@pytest.mark.parametrize("name", build_accuracy_cases())
def test_error_within_tolerance(name):
    x, y = (column[:: 1 + len(column) // 300] for column in build_accuracy_cases()[name])
    counts = np.random.default_rng(1).integers(1, 6, len(x))
    exact = fit_exact(x.repeat(counts), y.repeat(counts))
    assert_accurate(slrfast.fit(x, y, frequencies=counts), exact)


@pytest.mark.parametrize("source", ["frame", "long frame", "chunks", "csv", "parquet", "dask"])
@pytest.mark.parametrize("by", [None, "key"])
@pytest.mark.parametrize("y", ["a", ["a", "b"]], ids=["one series", "series list"])
def test_every_source_matches_repeated_rows(source, by, y, tmp_path):
    frame, repeated_frame = make_frequency_frames(5000 if source == "long frame" else 60)
    data = frame
    if source == "chunks":
        data = (frame[start : start + 7] for start in range(0, len(frame), 7))
    elif source == "dask":
        data = dd.from_pandas(frame, 5)
    elif source in ("csv", "parquet"):
        for name, table in (("counted", frame), ("repeated", repeated_frame)):
            getattr(table, f"to_{source}")(tmp_path / f"{name}.{source}", index=False)
        data, repeated_frame = tmp_path / f"counted.{source}", tmp_path / f"repeated.{source}"
    assert_same_fit(
        slrfast.fit("x", y, data=data, frequencies="count", by=by),
        slrfast.fit("x", y, data=repeated_frame, by=by),
    )


@pytest.mark.parametrize("to_array", [np.asarray, lambda array: da.from_array(array, 13)])
def test_frequencies_along_an_axis_match_repeated_rows(to_array):
    frame, _ = make_frequency_frames()
    x, y = frame["x"].to_numpy(), frame[["a", "b"]].to_numpy().T
    counts = np.array([frame["count"], frame["count"][::-1]], int)
    for frequencies in (counts, counts[0]):
        fit = slrfast.fit(to_array(x), to_array(y), frequencies=to_array(frequencies), axis=1)
        for index, series_counts in enumerate(np.broadcast_to(frequencies, y.shape)):
            assert_same_fit(
                fit[index], slrfast.fit(x.repeat(series_counts), y[index].repeat(series_counts))
            )


def test_updates_with_and_without_frequencies_combine():
    state = slrfast.Moments().update(1, 1, frequencies=3).update(2, 5).update(2, 5)
    state.update([4, None], [4, 1], frequencies=[2, 6])
    expected = slrfast.fit([1, 1, 1, 2, 2, 4, 4] + [None] * 6, [1, 1, 1, 5, 5, 4, 4] + [1] * 6)
    assert_same_fit(state.fit(), expected)


def test_large_frequencies_are_exact_and_missing_frequency_counts_once():
    fit = slrfast.fit([1, 2, 3, None, 5], [1, 3, 2, 1, 1], frequencies=[10**15, 1, 2, 7, None])
    assert (fit.n, fit.n_missing) == (10**15 + 3, 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frequencies": [1, 2.5, 1]}, "frequencies is not an integer at position 1"),
        ({"frequencies": [[1, 1], [1, 1], [1, 0.5]]}, r"not an integer at position \(2, 1\)"),
        ({"frequencies": [1, -2, 1]}, "frequencies is negative at position 1"),
        ({"frequencies": [1, 1, np.inf]}, "frequencies is infinite at position 2"),
        ({"frequencies": [1, None, 1], "nan_policy": "raise"}, "frequencies is missing"),
        ({"frequencies": [1, 2**53, 1]}, "must sum to less than"),
        ({"frequencies": [1, 2, 1], "weights": [1, 1, 1]}, "cannot be given together"),
    ],
)
def test_invalid_frequencies_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        slrfast.fit([1, 2, 3], [1, 3, 2], **options)


def test_state_with_halflife_rejects_frequencies():
    with pytest.raises((TypeError, ValueError), match="frequencies"):
        slrfast.Moments(halflife=3).update([1, 2], [1, 3], frequencies=[2, 2])


def test_second_pass_requires_repeated_rows():
    frame, repeated_frame = make_frequency_frames()
    fit = slrfast.fit("x", "b", data=frame, frequencies="count")
    expected = slrfast.fit("x", "b", data=repeated_frame).robust(data=repeated_frame)
    assert fit.robust(data=repeated_frame).slope_stderr == pytest.approx(
        expected.slope_stderr, 1e-12
    )
    for method in (fit.robust, fit.diagnose, fit.influence):
        for weights in (None, "count"):
            with pytest.raises(ValueError, match="frequencies=, repeat each row according"):
                method(data=frame, weights=weights)
