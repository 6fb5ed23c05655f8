"""`linregress` is a drop-in replacement for `scipy.stats.linregress`."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support.cases import build_hard_cases, make_noisy_line
from support.oracle import count_correct_digits, fit_exact
from support.strategies import draw_well_conditioned_rows

from slrfast import linregress

FIELD_NAMES = ["slope", "intercept", "rvalue", "pvalue", "stderr", "intercept_stderr"]
X, Y, _ = make_noisy_line(12)


def get_fields(result):
    return np.array([getattr(result, name) for name in FIELD_NAMES])


@given(draw_well_conditioned_rows(), st.sampled_from(["two-sided", "less", "greater"]))
def test_linregress_matches_scipy(rows, alternative):
    expected = stats.linregress(*rows, alternative=alternative)
    assert_allclose(
        get_fields(linregress(*rows, alternative)), get_fields(expected), rtol=1e-8, atol=1e-300
    )


def test_result_is_five_values_with_a_sixth_attribute():
    result = linregress(X.astype("f4"), list(Y))
    assert list(result) == [getattr(result, name) for name in FIELD_NAMES[:5]]
    assert (len(result), result[0]) == (5, result.slope)
    assert all(isinstance(getattr(result, name), float) for name in FIELD_NAMES)
    assert_array_equal(get_fields(pickle.loads(pickle.dumps(result))), get_fields(result))
    assert "intercept_stderr" in repr(result)


@pytest.mark.parametrize(
    "name", ["irregular timestamps", "integers past 2**53", "nearly perfect fit"]
)
def test_ill_conditioned_input_has_13_correct_digits(name):
    x, y, *_ = build_hard_cases()[name]
    result = linregress(x, y)
    assert (
        count_correct_digits(fit_exact(x, y), result.slope, result.intercept, result.stderr) >= 13
    )


@pytest.mark.parametrize(
    ("x", "y"),
    [
        ([0.1, 0.1, 0.1], [1, 2, 4]),
        ([1, 2, np.inf], [1, 2, 4]),
        ([1, 2, 3], [1, -np.inf, 4]),
        ([1, 2, 3, 4], [1, np.nan, 4, 5]),
        ([1], [1]),
        ([], []),
    ],
    ids=["constant x", "infinite x", "infinite y", "nan", "one row", "no rows"],
)
def test_degenerate_input_returns_nan(x, y):
    assert np.isnan(get_fields(linregress(x, y))).all()


def test_two_rows_give_a_line_without_inference():
    assert_array_equal(get_fields(linregress([1, 3], [8, 2])), [-3, 11, -1, np.nan, np.nan, np.nan])


def test_nan_policy_omits_or_rejects_missing_values():
    y = np.where(np.arange(12) == 0, np.nan, Y)
    omit_result = linregress(X, y, nan_policy="omit")
    assert_allclose(get_fields(omit_result), get_fields(stats.linregress(X[1:], Y[1:])), rtol=1e-9)
    with pytest.raises(ValueError, match=r"(?i)missing|nan"):
        linregress(X, y, nan_policy="raise")


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("nan_policy", ["propagate", "omit"])
def test_invalid_series_does_not_affect_other_series(axis, nan_policy):
    y = np.tile(Y, (20, 1))
    y[3, 0], y[5, 7] = np.nan, np.inf
    expected = np.tile(get_fields(linregress(X, Y)), (20, 1))
    expected[3] = get_fields(linregress(X[1:], Y[1:])) if nan_policy == "omit" else np.nan
    expected[5] = np.nan
    result = linregress(X, y if axis else y.T.copy(), axis=axis, nan_policy=nan_policy)
    assert_allclose(get_fields(result).T, expected, rtol=1e-11)


@pytest.mark.parametrize(
    ("shape", "axis", "expected_shape"),
    [((12,), 0, (1,)), ((2, 12, 3), 1, (2, 1, 3)), ((2, 12), -1, (2, 1))],
)
def test_keepdims_preserves_the_reduced_axis(shape, axis, expected_shape):
    y = np.random.default_rng(0).random(shape)
    result = get_fields(linregress(X, y, axis=axis, keepdims=True))
    assert result.shape == (6, *expected_shape)
    assert_array_equal(result.ravel(), get_fields(linregress(X, y, axis=axis)).ravel())


def test_axis_none_flattens_as_in_scipy():
    result = linregress(X.reshape(3, 4), Y.reshape(3, 4), axis=None)
    assert_array_equal(get_fields(result), get_fields(linregress(X, Y)))


@pytest.mark.parametrize("option", ["alternative", "nan_policy"])
def test_error_names_invalid_option(option):
    with pytest.raises(ValueError, match=option):
        linregress(X, Y, **{option: "neither"})


def test_length_mismatch_is_rejected():
    with pytest.raises(ValueError, match="12"):
        linregress(X, Y[1:])


def test_masked_x_does_not_suppress_nan_propagation_from_y():
    y = pytest.importorskip("pandas").array([None, *Y[1:]], "Float64")
    assert np.isnan(linregress(np.ma.array(X, mask=np.arange(12) == 5), y).slope)
    assert_allclose(
        get_fields(linregress(np.ma.array(X, mask=np.arange(12) == 0), y)),
        get_fields(linregress(X[1:], Y[1:])),
    )


def test_axis_none_keeps_large_integers_exact():
    x = pytest.importorskip("polars").Series([2**60, 2**60 + 1, 2**60 + 2, None])
    assert linregress(x, [0, 2, 4, 9], axis=None, nan_policy="omit").slope == 2
