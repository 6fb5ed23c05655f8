"""Statistics across groups have relative error below 1e-11, including on ill-conditioned input."""

from fractions import Fraction

import numpy as np
import pytest
from scipy import stats
from support import dense_models as dense
from support.oracle import fit_exact, to_fraction

import slrfast
from slrfast._columns.column import Column

GROUP_SIZES = [3, 7, 4, 5, 3]
KEYS = np.repeat(np.arange(len(GROUP_SIZES)), GROUP_SIZES)
N = len(KEYS)


def make_approx(value):
    return pytest.approx(value, rel=1e-11, abs=0)


def make_rows(name):
    rng = np.random.default_rng(3)
    steps = rng.permutation(N) % 8 + 2 * KEYS
    noise = rng.normal(size=N) + rng.normal(size=len(GROUP_SIZES))[KEYS] * (1 + steps / 9)
    start = np.datetime64("2031-03-14T09:26:53", "ns")
    return {
        "well-conditioned": (steps / 3, 2 + steps + noise),
        "timestamps": (start + steps * np.timedelta64(1_000_003, "ns"), 20 + steps + noise),
        "low noise": (steps / 3, 0.1 * steps + 1e-13 * noise),
        "low noise with offset": (1.9e9 + steps / 7, 7e5 - 3e3 * steps + 1e-3 * noise),
        "low-noise timestamps": (
            start + steps * np.timedelta64(10**11 + 1, "ns"),
            1e3 * steps + 1e-6 * noise,
        ),
        "large integers": (2**54 + 1001 * steps, 2**54 + 9001 * steps + (9 * noise).astype(int)),
        "high-leverage group": (steps * np.where(KEYS == 1, 100, 1), steps + noise),
        "extreme scales": (1e90 * steps, 1e-90 * (steps + noise)),
    }[name]


@pytest.fixture(
    params=[
        *(
            "well-conditioned",
            "timestamps",
            "low noise",
            "low noise with offset",
            "low-noise timestamps",
        ),
        *("large integers", "high-leverage group", "extreme scales"),
    ]
)
def rows(request):
    x, y = make_rows(request.param)
    assert fit_exact(x, y).is_above_sigma_floor
    return x, y


@pytest.fixture(params=[None, 1 + np.arange(N) % 5 / 3], ids=["unweighted", "weighted"])
def weights(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["intercept", "origin"])
def intercept(request):
    return request.param


@pytest.mark.parametrize("kind", ["CR1", "CR2", "CR3"])
def test_clustered_stderr_within_tolerance(rows, weights, intercept, kind):
    (x, y), options = rows, {"weights": weights, "intercept": intercept}
    model = dense.fit_line(x, y, weights, intercept)
    pooled_fit = slrfast.fit(x, y, by=KEYS, **options).pooled(kind)
    second_pass_fit = slrfast.fit(x, y, **options).robust(
        x, y, weights=weights, cluster=KEYS, kind=kind
    )
    expected_slope_stderr_and_df = model.compute_clustered_stderr(KEYS, kind, [0] * intercept + [1])
    stderr, df = model.compute_clustered_stderr(
        KEYS, kind, [1] * intercept + [*dense.to_decimals(x[2:3])]
    )
    for fit in (pooled_fit, second_pass_fit):
        assert fit.slope == make_approx(float(model.coefficients[-1]))
        assert (fit.slope_stderr, fit.test().df) == make_approx(expected_slope_stderr_and_df)
        assert fit.mean_interval(x[2]).stderr == make_approx(stderr)
        assert fit._line.covariance.compute_df(
            fit._line.compute_fitted_values(Column.from_array(np.array(x[2])))[1]
        ) == make_approx(df)
    if intercept:
        actual = pooled_fit.intercept_stderr, pooled_fit.test("intercept").df
        assert actual == make_approx(model.compute_clustered_stderr(KEYS, kind, [1, 0]))


@pytest.mark.parametrize("kind", ["CR2", "CR3"])
def test_slope_stderr_with_one_high_leverage_group_is_accurate(weights, kind):
    x, y = make_rows("well-conditioned")
    x = x * np.where(KEYS == 1, 1e5, 1)
    grouped_fit = slrfast.fit(x, y, by=KEYS, weights=weights)
    for fit, model, contrast in (
        (grouped_fit.pooled(kind), dense.fit_line(x, y, weights), [0, 1]),
        (grouped_fit.within(kind), dense.fit_demeaned(x, y, KEYS, weights), [1]),
    ):
        actual = fit.slope_stderr, fit.test().df
        assert actual == make_approx(model.compute_clustered_stderr(KEYS, kind, contrast))


def test_within_fit_matches_dense_reference(rows, weights):
    x, y = rows
    grouped_fit = slrfast.fit(x, y, by=KEYS, weights=weights)
    model, classical_fit = dense.fit_parallel_lines(x, y, KEYS, weights), grouped_fit.within(None)
    assert classical_fit.df_resid == model.df
    assert classical_fit.slope == make_approx(float(model.coefficients[-1]))
    assert classical_fit.ss_residual == make_approx(float(model.rss))
    variance = model.compute_classical_variance([0] * len(GROUP_SIZES) + [1])
    assert classical_fit.slope_stderr == make_approx(float(variance.sqrt()))
    for kind in ("CR1", "CR2", "CR3"):
        fit, expected = grouped_fit.within(kind), dense.fit_demeaned(x, y, KEYS, weights)
        actual = fit.slope_stderr, fit.test().df
        assert actual == make_approx(
            expected.compute_clustered_stderr(KEYS, kind, [1], parameter_count=2)
        )


def assert_f_test_matches(actual, expected):
    assert actual.statistic == make_approx(expected[0])
    assert actual.df == make_approx(expected[1])
    assert actual.pvalue == pytest.approx(stats.f.sf(expected[0], *expected[1]), rel=1e-9, abs=0)


def test_compare_within_tolerance(rows, weights, intercept):
    x, y = rows
    actual = slrfast.fit(x, y, by=KEYS, weights=weights, intercept=intercept).compare()
    common_line = dense.fit_line(x, y, weights, intercept)
    parallel_lines = dense.fit_parallel_lines(x, y, KEYS, weights) if intercept else common_line
    separate_lines = dense.fit_separate_lines(x, y, KEYS, weights, intercept)
    assert_f_test_matches(actual.slopes, parallel_lines.compute_f_test(separate_lines))
    assert_f_test_matches(actual.lines, common_line.compute_f_test(separate_lines))
    assert_f_test_matches(
        actual.slopes_welch, dense.compute_welch_test(x, y, KEYS, weights, intercept)
    )
    if intercept:
        assert_f_test_matches(actual.intercepts, common_line.compute_f_test(parallel_lines))
    else:
        assert np.isnan(actual.intercepts.pvalue)


def test_lack_of_fit_within_tolerance(rows, weights, intercept):
    x, y = rows
    fit = slrfast.fit(x, y, weights=weights, intercept=intercept)
    group_means_model = dense.Model(dense.build_dummies(x), y, weights)
    expected = dense.fit_line(x, y, weights, intercept).compute_f_test(group_means_model)
    assert_f_test_matches(fit.lack_of_fit(x, y, weights=weights), expected)


@pytest.mark.parametrize("replicates", [None, 3])
def test_inverse_within_tolerance(rows, weights, intercept, replicates):
    x, y = rows
    fit = slrfast.fit(x, y, weights=weights, intercept=intercept)
    weight = None if replicates is None else 2
    level = 0.9 if fit.slope_p < 0.1 else (1 - fit.slope_p) / 2
    actual = fit.inverse(y[4], level=level, replicates=replicates, weights=weight)
    t = stats.t.isf((1 - level) / 2, fit.df_resid)
    exact = dense.compute_fieller_interval(
        x, y, weights, intercept, y[4], t, weight and weight * replicates
    )
    width = Fraction(exact[2] - exact[1])
    for value, expected in zip((actual.estimate, actual.low, actual.high), exact, strict=True):
        rounding_error = np.timedelta64(1, "us") if x.dtype.kind == "M" else abs(np.spacing(value))
        assert abs(to_fraction(value) - Fraction(expected)) <= width / 10**11 + to_fraction(
            rounding_error
        )


def test_large_groups_of_low_noise_timestamps_within_tolerance(weights):
    """Each group spans many blocks, so its state includes the rounding error of merges."""
    rng, n = np.random.default_rng(0), 150_000
    steps, keys = rng.integers(0, 10**6, n), rng.integers(0, 6, n)
    x, y = (
        np.datetime64("2031-03-14", "ms") + steps * np.timedelta64(997, "ms"),
        0.1 * steps + rng.normal(0, 1e-8, n),
    )
    w = None if weights is None else np.resize(weights, n)
    common_line = fit_exact(x, y, w)
    group_fits = [
        fit_exact(x[mask], y[mask], None if w is None else w[mask]) for mask in keys == np.c_[:6]
    ]
    assert common_line.is_above_sigma_floor
    separate_rss = sum(group_fit.ss_residual for group_fit in group_fits)
    f = (common_line.ss_residual - separate_rss) / 10 / (separate_rss / (n - 12))
    assert slrfast.fit(x, y, by=keys, weights=w).compare().lines.statistic == make_approx(float(f))
    scores = [
        group_fit.sxy
        - common_line.slope * group_fit.sxx
        + group_fit.sum_weights
        * (group_fit.mean_x - common_line.mean_x)
        * (group_fit.mean_y - common_line.intercept - common_line.slope * group_fit.mean_x)
        for group_fit in group_fits
    ]
    variance = (
        sum(score * score for score in scores)
        / common_line.sxx**2
        * Fraction(6 * (n - 1), 5 * (n - 2))
    )
    clustered_fit = slrfast.fit(x, y, weights=w).robust(x, y, weights=w, cluster=keys, kind="CR1")
    assert clustered_fit.slope_stderr == make_approx(float(variance) ** 0.5)
