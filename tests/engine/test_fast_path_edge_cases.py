"""The fast paths match the general path in edge cases."""

import pickle
import threading

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from support.cases import make_noisy_line
from support.helpers import get_bits

import slrfast

X, Y, W = make_noisy_line(30)


@pytest.mark.parametrize(
    "options",
    [
        {"window": 3, "by": np.arange(30) // 10},
        {"window": np.timedelta64(4, "s"), "times": (np.arange(30) ** 2 // 20).astype("M8[s]")},
    ],
)
def test_zero_weights_before_a_partial_window_are_not_counted_as_missing(options):
    fit = slrfast.rolling(X, Y, weights=np.where(np.arange(30) % 10 == 9, 0, W), **options)
    assert not fit.n_missing.any()
    assert get_bits(pickle.loads(pickle.dumps(fit))) == get_bits(fit)


@pytest.mark.parametrize("container", [pa.array, pl.Series])
@pytest.mark.parametrize("argument", ["x", "weights"])
def test_rolling_broadcasts_nullable_column_against_2d_y(container, argument):
    values = [*W[:7].tolist(), None, *W[8:].tolist()]
    arguments = {"x": X, "y": np.column_stack([Y, X * Y]), "window": 5}
    actual = slrfast.rolling(**arguments | {argument: container(values)})
    assert get_bits(actual) == get_bits(
        slrfast.rolling(**arguments | {argument: np.array(values, float)})
    )


def test_zero_weight_rows_set_weighted_as_in_general_path():
    moments = slrfast.Moments().update(X, Y, weights=np.zeros(30)).update(X, Y)
    expected = slrfast.Moments().update(np.ma.array(X), Y, weights=np.zeros(30)).update(X, Y)
    assert moments.weighted == expected.weighted


@pytest.mark.parametrize("axis", [None, 0.0])
def test_fast_paths_reject_non_integer_axis(axis):
    with pytest.raises(TypeError, match="axis must be an integer"):
        slrfast.fit(X, Y).residuals(X, Y, axis=axis)
    with pytest.raises(TypeError, match="axis must be an integer"):
        slrfast.Moments().update(X, Y).update(X, Y, axis=axis)


def test_rounded_sums_of_large_constant_x_are_detected_as_constant():
    x, y = np.full(3, 1_700_000_001.0), np.arange(3.0)
    moments = slrfast.Moments.from_sums(
        n=3, sum_x=x.sum(), sum_y=y.sum(), sum_xx=(x * x).sum(), sum_xy=x @ y, sum_yy=y @ y
    )
    with pytest.raises(ValueError, match="x is constant"):
        moments.fit()


def test_single_worker_merges_stream_groups_on_calling_thread(monkeypatch):
    original_merge, thread_ids = slrfast._kernel.merge_at, set()

    def record_thread(*arguments):
        thread_ids.add(threading.get_ident())
        original_merge(*arguments)

    monkeypatch.setattr(slrfast._kernel, "merge_at", record_thread)
    x, y, _ = make_noisy_line(400_000)
    tables = ({"x": x, "y": y, "key": np.arange(400_000) + key_offset} for key_offset in (0, 1000))
    slrfast.fit("x", "y", data=tables, by="key", workers=1)
    assert thread_ids == {threading.get_ident()}
