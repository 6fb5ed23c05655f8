"""The accuracy guarantee, tested on every code path in `support.routes`."""

from decimal import Decimal
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.cases import build_accuracy_cases, build_hard_cases
from support.oracle import assert_accurate, count_correct_digits, fit_exact
from support.routes import ROUTES, fit_row_by_row, parametrize_routes, take_rows
from support.strategies import (
    draw_arbitrary_rows,
    draw_clusters_with_dominant_weight,
    draw_ill_conditioned_rows,
)

import slrfast
from slrfast import Moments

BENCHMARK_CASES = build_accuracy_cases()
# These row counts are at or next to the lane, tile, rolling segment, block and span sizes.
BOUNDARY_SIZES = [
    3,
    *(boundary + offset for boundary in (16, 128, 256, 2048, 4096, 65536) for offset in (-1, 0, 1)),
]


def assert_accurate_on_all_routes(x, y, weights=None, intercept=True, new_x=()):
    exact = fit_exact(x, y, weights, intercept)
    for route in ROUTES:
        if exact.slope is None and not route.is_batched:
            continue
        if route.fit_rows is fit_row_by_row and len(x) > 300:
            continue
        try:
            fit = route.fit(x, y, weights, intercept=intercept)
            assert_accurate(fit, exact, route.tolerance, new_x)
            assert fit.n_missing == exact.n_missing
        except Exception as error:
            error.add_note(f"route: {route.fit_rows.__name__}")
            raise


@parametrize_routes
@pytest.mark.parametrize("name", build_hard_cases())
def test_hard_case_is_within_tolerance(route, name):
    x, y, expected, weights = build_hard_cases()[name]
    fit = route.fit_and_verify(x, y, weights, new_x=[x[0], x[-1]])
    for statistic, value in expected.items():
        assert getattr(fit, statistic) == pytest.approx(value, rel=route.tolerance, abs=0)
    route.fit_and_verify(x, y, weights, new_x=[x[-1]], intercept=False)


@parametrize_routes
def test_weighted_hard_case_is_within_tolerance(route):
    for x, y, *_ in build_hard_cases().values():
        route.fit_and_verify(x, y, 0.1 + np.arange(len(x)) * 7 % 5, new_x=[x[-1]])


@cache
def fit_exact_benchmark_case(name):
    return fit_exact(*BENCHMARK_CASES[name])


@parametrize_routes
@pytest.mark.parametrize("name", BENCHMARK_CASES)
def test_benchmark_case_has_14_correct_digits(route, name):
    x, y = BENCHMARK_CASES[name]
    fit, exact = route.fit(x, y), fit_exact_benchmark_case(name)
    assert_accurate(fit, exact, route.tolerance, new_x=[x[0], x[-1]])
    if not route.is_batched:
        assert count_correct_digits(exact, fit.slope, fit.intercept, fit.slope_stderr) >= 14


@pytest.mark.parametrize("n", BOUNDARY_SIZES)
@pytest.mark.parametrize("has_weights_and_nan", [False, True], ids=["clean", "weights and NaN"])
def test_sizes_at_kernel_block_boundaries_are_accurate(n, has_weights_and_nan):
    rng = np.random.default_rng(n)
    x = 1.7e9 + np.cumsum(rng.random(n))
    y = 1.000002 * x + 1e-5 * rng.standard_normal(n)
    weights = rng.integers(0, 9, n) / 3 if has_weights_and_nan else None
    if has_weights_and_nan:
        y[rng.random(n) < 0.1] = np.nan
    assert_accurate_on_all_routes(x, y, weights, new_x=[x[-1]])


@pytest.mark.parametrize("row_index", [0, 15, 2047, 2048, 4999])
@pytest.mark.parametrize("column", range(3), ids=["x", "y", "weight"])
def test_fit_with_one_extreme_outlier_is_accurate(row_index, column):
    x, y = (values[:5000] for values in BENCHMARK_CASES["tight"])
    rows = np.array([x, y, np.ones(5000)])
    rows[column, row_index] = 1e13
    assert_accurate_on_all_routes(*rows, new_x=[0.5])


@settings(max_examples=settings.default.max_examples * 3 // 2)
@given(draw_ill_conditioned_rows(st.integers(2, 70)) | draw_arbitrary_rows(), st.booleans())
def test_small_ill_conditioned_inputs_are_accurate(rows, intercept):
    x = rows[0]
    assert_accurate_on_all_routes(*rows, intercept, new_x=x[np.isfinite(x)][-1:])


@settings(max_examples=settings.default.max_examples // 2)
@given(draw_ill_conditioned_rows(st.integers(100, 7000)), st.booleans())
def test_large_ill_conditioned_inputs_are_accurate(rows, intercept):
    x = rows[0]
    assert_accurate_on_all_routes(*rows, intercept, new_x=x[np.isfinite(x)][-1:])


@settings(max_examples=settings.default.max_examples // 2)
@given(draw_clusters_with_dominant_weight())
def test_clusters_with_one_dominant_weight_are_accurate(rows):
    assert_accurate_on_all_routes(*rows, new_x=rows[0][-1:])


@pytest.mark.parametrize("heavy_weight", [1e10, 1e16, 1e30, 1e60])
def test_sum_of_states_with_one_dominant_weight_each_is_accurate(heavy_weight):
    rng, chunk = np.random.default_rng(0), np.repeat(np.arange(4), 3)
    x = 1.7e9 + 1e7 * chunk + 1e-6 * rng.integers(0, 9, 12)
    weights = np.tile([heavy_weight, 1, 1], 4)
    y = chunk + 1e8 * rng.standard_normal(12) / np.sqrt(weights)
    columns = {"x": x, "y": y, "weights": weights}
    merged_state = sum(Moments().update(**take_rows(columns, chunk == index)) for index in range(4))
    assert_accurate(merged_state.fit(), fit_exact(x, y, weights))


def test_groups_with_rare_large_weights_are_accurate():
    rng, row_count = np.random.default_rng(0), 400_000
    keys = rng.integers(0, 200, row_count)
    x, y = 1e6 + rng.standard_normal(row_count), rng.standard_normal(row_count)
    weights = np.where(rng.random(row_count) < 0.002, 1e50, 1)
    fit = slrfast.fit(x, y, weights=weights, by=keys)
    for key in range(200):
        group_mask = keys == key
        assert_accurate(fit[key], fit_exact(x[group_mask], y[group_mask], weights[group_mask]))


@given(
    draw_ill_conditioned_rows(st.integers(3, 300)) | draw_clusters_with_dominant_weight(), st.data()
)
def test_any_chunking_and_merge_order_is_accurate(rows, data):
    exact = fit_exact(*rows)
    assume(exact.slope is not None)
    n = len(rows[0])
    columns = {k: c for k, c in zip(("x", "y", "weights"), rows, strict=True) if c is not None}
    boundaries = sorted([0, n, *data.draw(st.lists(st.integers(0, n), max_size=12))])
    states = [
        Moments().update(**take_rows(columns, slice(*bounds))) for bounds in pairwise(boundaries)
    ]
    while len(states) > 1:
        left_state, right_state = (
            states.pop(data.draw(st.integers(0, len(states) - 1))) for _ in range(2)
        )
        states.append(left_state + right_state)
    assert_accurate(states[0].fit(), exact)


@settings(max_examples=settings.default.max_examples // 2)
@given(st.sampled_from([np.int64, np.uint64]), st.data())
def test_64_bit_integers_are_accurate(dtype, data):
    limits = np.iinfo(dtype)
    columns = []
    for _ in "xy":
        low = data.draw(st.integers(limits.min, limits.max - 1))
        high = min(limits.max, low + 2 ** data.draw(st.integers(1, 64)))
        values = data.draw(st.lists(st.integers(low, high), min_size=6, max_size=6))
        columns.append(np.array(values, dtype))
    assert_accurate_on_all_routes(*columns, new_x=[columns[0][0]])


@parametrize_routes
@pytest.mark.parametrize("is_weighted", [False, True])
def test_periodic_data_with_zero_slope_is_accurate(route, is_weighted):
    # Every block has the same rounding error, so errors accumulate while the stderr decreases.
    t = np.tile((np.arange(8) - 3.5) * 0.1, 12_500)
    if route.fit_rows is fit_row_by_row:
        t = t[:8000]
    route.fit_and_verify(t, t * t - np.mean(t * t), np.full(len(t), 0.1) if is_weighted else None)


@parametrize_routes
def test_prediction_near_zero_is_accurate_for_exact_fit_without_intercept(route):
    fit = route.fit([1, 2, 3], [2, 4, 6], intercept=False)
    assert fit.predict(1e-30) == pytest.approx(2e-30, rel=route.tolerance, abs=0)


@pytest.mark.parametrize("seed", range(140, 150))
def test_sparse_columns_are_accurate(seed):
    # Rows with the same value have the same rounding error, which does not average out.
    rng = np.random.default_rng(seed)
    assert_accurate_on_all_routes(*rng.standard_normal((2, 2048)) * (rng.random((2, 2048)) < 0.01))


@pytest.mark.parametrize("n", [4, 40, 2100])
@pytest.mark.parametrize("noise", [0.1, 1e-15])
def test_series_with_all_supported_magnitudes_is_accurate(n, noise):
    rng = np.random.default_rng(n)
    x = np.sort(10 ** rng.uniform(-99, 99, n))
    y = x * rng.normal(2, noise, n)
    assert_accurate_on_all_routes(x, y)
    assert_accurate_on_all_routes(x[::-1], y[::-1])


def test_decimal32_is_accurate_in_groups_and_windows():
    pa = pytest.importorskip("pyarrow")
    prices = [Decimal(f"9999999.0{cents}") for cents in (1, 2, 4, 7)] * 8
    decimal_column, float_column = pa.array(prices, pa.decimal32(9, 2)), [1, 2, 4, 7.00001] * 8
    for pair, exact in [
        ((decimal_column, float_column), fit_exact(prices, float_column)),
        ((float_column, decimal_column), fit_exact(float_column, prices)),
    ]:
        duplicated_columns = [pa.concat_arrays([pa.array(column)] * 2) for column in pair]
        assert_accurate(slrfast.fit(*duplicated_columns, by=np.arange(64) // 4 % 2)[0], exact)
        assert_accurate(slrfast.rolling(*pair, 32)[-1], exact, 1e-11)


@pytest.mark.parametrize(("heavy_x", "light_weight"), [(1e9, 1e-30), (1e9, 1e-40), (1.0, 1e-150)])
def test_mean_is_accurate_when_x_varies_only_in_low_weight_rows(heavy_x, light_weight):
    x, y = heavy_x + np.arange(5000) % 2, np.sin(np.arange(5000))
    weights = np.where(x == heavy_x, 1, light_weight)
    exact = fit_exact(x, y, weights)
    assert_accurate(slrfast.fit(x, y, weights=weights), exact, new_x=[heavy_x])
    assert_accurate(
        slrfast.fit(x, y, weights=weights, by=np.zeros(5000))[0], exact, new_x=[heavy_x]
    )


@pytest.mark.parametrize("start", [17 * 10**17, -(2**62) + 5, 2**50 - 2000, 2**63 - 2**56])
@pytest.mark.parametrize("discontinuity", [0, 2**55])
def test_large_integers_with_small_or_large_range_are_accurate(start, discontinuity):
    i = np.arange(5000)
    x = start + 1001 * i + discontinuity * (i >= 2500)
    assert_accurate_on_all_routes(x, x + 3 * i + (i * 7919 % 1000) * 2**12, new_x=[x[0]])
