"""Kernel code paths that are selected only by specific layouts, sizes and dtypes."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.cases import make_noisy_line
from support.helpers import get_bits
from support.oracle import assert_accurate, fit_exact

import slrfast


@pytest.mark.parametrize("origin", [2**50 + 1, 17 * 10**17, -(2**61), 2**62 - 1000])
@pytest.mark.parametrize("discontinuity", [0, 2**51, 2**60])
def test_large_integers_with_a_discontinuity_are_accurate(origin, discontinuity):
    i = np.arange(3000)
    x = origin + 7 * i + discontinuity * (i >= 1500)
    y = -origin + 3 * i + i * i % 5
    assert_accurate(slrfast.fit(x, y), fit_exact(x, y), new_x=[int(x[5])])


@pytest.mark.parametrize("missing_index", [0, 1, 1024, 2999])
def test_missing_timestamp_is_not_used_as_origin(missing_index):
    x = (17 * 10**17 + 1001 * np.arange(3000)).astype("M8[ns]")
    x[missing_index] = "NaT"
    y = make_noisy_line(3000)[1]
    fit = slrfast.fit(x, y)
    assert fit.n_missing == 1
    assert_accurate(fit, fit_exact(x, y))


@pytest.mark.parametrize("row_count", [3, 16, 130])
@pytest.mark.parametrize("view", [np.s_[:, :], np.s_[::-1, :], np.s_[:, 3:-2]])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_strided_series_are_accurate(row_count, view, is_weighted):
    x, y, w = (column.reshape(row_count, 150)[view] for column in make_noisy_line(row_count * 150))
    x += 1e9
    y[0, 17] = np.nan
    fit = slrfast.fit(x, y, weights=w if is_weighted else None)
    for k in (0, 15, 17, 127, 128, -1):
        assert_accurate(fit[k], fit_exact(x[:, k], y[:, k], w[:, k] if is_weighted else None))


@pytest.mark.parametrize("window", [3, 20, None])
@pytest.mark.parametrize("shape", [(0,), (1,), (30,), (30, 0), (30, 2, 3)])
def test_rolling_fit_can_be_copied_before_any_statistic_is_computed(window, shape):
    x, y, _ = make_noisy_line(180)

    def fit_rolling():
        return slrfast.rolling(x[: shape[0]], np.resize(y, shape), window)

    for copied_fit in (
        pickle.loads(pickle.dumps(fit_rolling())),
        copy.deepcopy(fit_rolling()),
        fit_rolling()[:],
    ):
        assert copied_fit.shape == shape
        assert get_bits(copied_fit) == get_bits(fit_rolling())


def test_equal_degrees_of_freedom_give_an_interval_for_each_fit():
    x, y, _ = (column.reshape(10, 6) for column in make_noisy_line(60))
    fit = slrfast.fit(x, y)
    for parameter in ("slope", "sigma"):
        for alternative in ("two-sided", "less", "greater"):
            expected = [
                series_fit.confint(parameter, alternative=alternative) for series_fit in fit
            ]
            assert_array_equal(
                np.transpose(fit.confint(parameter, alternative=alternative)), expected
            )


def test_merge_of_contiguous_and_strided_key_ranges_matches_one_update():
    keys = np.concatenate([np.arange(100_000), np.arange(50_000, 150_000), np.arange(50_000) * 3])
    x, y, _ = make_noisy_line(len(keys))
    chunks = zip(*(np.split(column, [100_000, 200_000]) for column in (x, y, keys)), strict=True)
    merged_state = sum(
        slrfast.Moments().update(x_chunk, y_chunk, by=key_chunk)
        for x_chunk, y_chunk, key_chunk in chunks
    )
    expected = slrfast.Moments().update(x, y, by=keys)
    assert_array_equal(merged_state.n, expected.n)
    assert_allclose(merged_state.sxx, expected.sxx, rtol=1e-13)
    assert_allclose(merged_state.mean_y, expected.mean_y, rtol=1e-13)
