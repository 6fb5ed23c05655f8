"""The tests and intervals of a `Fit` match SciPy, the textbook formulas and simulation."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from support.cases import make_noisy_line
from support.helpers import MODEL_STATISTICS, get_bits
from support.oracle import fit_exact
from support.strategies import draw_well_conditioned_rows

import slrfast

X, Y, W = make_noisy_line(25)
ALTERNATIVES = ["two-sided", "less", "greater"]
STATISTICS = [
    *(term + suffix for term in ("slope", "intercept") for suffix in ("", "_stderr", "_t", "_p")),
    *MODEL_STATISTICS,
    "r",
    "ss_total",
]
COUNT_NAMES = ["n", "n_missing", "df_resid"]


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-10)


@pytest.fixture
def fit():
    return slrfast.fit(X, Y)


@given(draw_well_conditioned_rows(), st.sampled_from(ALTERNATIVES))
def test_fit_matches_scipy(rows, alternative):
    actual, expected = slrfast.fit(*rows), stats.linregress(*rows, alternative=alternative)
    assert_allclose(
        [actual.slope, actual.intercept, actual.r, actual.slope_stderr, actual.intercept_stderr],
        [
            expected.slope,
            expected.intercept,
            expected.rvalue,
            expected.stderr,
            expected.intercept_stderr,
        ],
        rtol=1e-10,
        atol=1e-13,
    )
    assert_allclose(actual.test(alternative=alternative).pvalue, expected.pvalue, 1e-8, 1e-300)


@pytest.mark.parametrize("weights", [None, W], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("intercept", [True, False])
def test_statistics_match_their_definitions(weights, intercept):
    fit = slrfast.fit(X, -Y, weights=weights, intercept=intercept)
    exact = fit_exact(X, -Y, weights, intercept)
    w = np.ones(25) if weights is None else weights
    df, rss, tss = 24 - intercept, float(exact.ss_residual), float(exact.ss_total)
    f = (tss - rss) / (rss / df)
    loglik = stats.norm.logpdf(-Y, fit.predict(X), np.sqrt(rss / 25 / w)).sum()
    expected = {
        "df_resid": df,
        "ss_residual": rss,
        "ss_total": tss,
        "ss_regression": tss - rss,
        "r2": 1 - rss / tss,
        "r": -np.sqrt(1 - rss / tss),
        "adj_r2": 1 - rss / tss * (df + 1) / df,
        "slope_t": -np.sqrt(f),
        "f": f,
        "f_p": stats.f.sf(f, 1, df),
        "slope_p": stats.f.sf(f, 1, df),
        "loglik": loglik,
        "aic": 2 * (2 + intercept) - 2 * loglik,
        "bic": np.log(25) * (2 + intercept) - 2 * loglik,
    }
    assert {name: getattr(fit, name) for name in expected} == pytest.approx(expected, 1e-10, 0)
    assert (fit.weighted, fit.has_intercept) == (weights is not None, intercept)


def test_covariance_has_the_intercept_first():
    fit, design = slrfast.fit(X, Y, weights=W), np.column_stack([np.ones(25), X])
    assert_close(fit.cov, fit.sigma**2 * np.linalg.inv(design.T @ (W[:, None] * design)))
    assert fit.covariance_kind is None


@pytest.mark.parametrize("scale", [1e-90, 1e90])
def test_likelihood_is_invariant_to_weight_scale(scale):
    x, y, w = make_noisy_line(5000)
    sigma = np.sqrt(float(fit_exact(x, y, w).ss_residual) / 5000 / w)
    fit = slrfast.fit(x, y, weights=w * scale)
    assert_close(fit.loglik, stats.norm.logpdf(y, fit.predict(x), sigma).sum())


def test_small_r2_keeps_relative_accuracy():
    x, y = np.array([-1.0, 0, 1, 0]), np.array([1.0, -1, 1 + 1e-9, -1])
    assert_close(slrfast.fit(x, y).r2, float(fit_exact(x, y).r2))


def test_origin_fit_has_no_inference_for_the_intercept():
    fit = slrfast.fit(X, Y, intercept=False)
    assert (fit.intercept, fit.predict(0), fit.mean_interval(0).stderr) == (0, 0, 0)
    assert np.isnan([fit.intercept_stderr, fit.intercept_t, fit.intercept_p]).all()


@pytest.mark.parametrize("parameter", ["slope", "intercept"])
@pytest.mark.parametrize("alternative", ALTERNATIVES)
def test_t_test_and_interval_match_their_definitions(fit, parameter, alternative):
    estimate, stderr = getattr(fit, parameter), getattr(fit, f"{parameter}_stderr")
    t, distribution = (estimate - 1.9) / stderr, stats.t(23, estimate, stderr)
    pvalue, interval = {
        "two-sided": (2 * stats.t.sf(abs(t), 23), distribution.interval(0.9)),
        "less": (stats.t.cdf(t, 23), (-np.inf, distribution.ppf(0.9))),
        "greater": (stats.t.sf(t, 23), (distribution.ppf(0.1), np.inf)),
    }[alternative]
    result = fit.test(parameter, 1.9, alternative=alternative)
    assert_close([result.statistic, result.pvalue, result.df], [t, pvalue, 23])
    assert_close(fit.confint(parameter, level=0.9, alternative=alternative), interval)


def test_defaults_are_the_slope_against_zero_at_95_percent(fit):
    assert (fit.test().statistic, fit.test().pvalue) == (fit.slope_t, fit.slope_p)
    assert fit.confint() == fit.confint("slope", level=0.95, alternative="two-sided")


def test_tiny_p_value_does_not_underflow():
    fit = slrfast.fit(*make_noisy_line(300)[:2])
    assert 0 < fit.slope_p < 1e-200
    assert_close(fit.slope_p, 2 * stats.t.sf(fit.slope_t, 298))


@pytest.mark.parametrize(
    ("alternative", "tails"),
    [("two-sided", [0.95, 0.05]), ("less", [1, 0.1]), ("greater", [0.9, 0])],
)
def test_sigma_interval_matches_its_definition(fit, alternative, tails):
    with np.errstate(divide="ignore"):
        expected = np.sqrt(fit.ss_residual / stats.chi2.ppf(tails, 23))
    assert_close(fit.confint("sigma", level=0.9, alternative=alternative), expected)


@pytest.mark.parametrize("intercept", [True, False])
def test_intervals_at_new_x_match_their_definitions(intercept):
    fit, exact = slrfast.fit(X, Y, weights=W, intercept=intercept), fit_exact(X, Y, W, intercept)
    new_x, df, term_count = [-3.0, 5.0, 40.0], exact.df_resid, 1 + intercept
    estimate = np.array([exact.predict(x) for x in new_x], float)
    stderr = np.array([exact.compute_mean_stderr(x) for x in new_x], float)
    t, band_factor = stats.t.ppf(0.95, df), np.sqrt(term_count * stats.f.ppf(0.9, term_count, df))
    prediction_stderr = np.hypot(stderr, fit.sigma / np.sqrt([1, 4, 9]))
    for interval, factor, expected_stderr in [
        (fit.mean_interval(new_x, level=0.9), t, stderr),
        (fit.mean_interval(new_x, level=0.9, simultaneous=True), band_factor, stderr),
        (fit.prediction_interval(new_x, level=0.9, weights=[1, 4, 9]), t, prediction_stderr),
    ]:
        assert_close([interval.estimate, interval.stderr], [estimate, expected_stderr])
        assert_close(
            [interval.low, interval.high],
            [estimate - factor * expected_stderr, estimate + factor * expected_stderr],
        )


def test_prediction_after_a_weighted_fit_needs_a_valid_weight():
    fit = slrfast.fit(X, Y, weights=W)
    for weights in (None, -1):
        with pytest.raises(ValueError, match="weights"):
            fit.prediction_interval(1, weights=weights)


def test_prediction_preserves_shape_and_missing_values(fit):
    x = np.array([[1.0, np.nan, 3.0], [4.0, 5.0, 6.0]])
    assert_close(fit.predict(x), fit.intercept + fit.slope * x)
    assert np.isnan(fit.predict(np.ma.masked_equal([1, -999], -999))).tolist() == [False, True]
    assert fit.prediction_interval(x).low.shape == (2, 3)
    assert fit.predict([]).shape == (0,)


def test_intervals_have_nominal_coverage():
    trial_count, sigma = 40_000, 1.5
    rng = np.random.default_rng(1)
    x, w = X[:6], W[:6] ** 2
    y = 1 + 2 * x + sigma / np.sqrt(w) * rng.standard_normal((trial_count, 6))
    fit = slrfast.fit(x, y, weights=w, axis=1)
    mean_interval, prediction_interval = (
        fit.mean_interval(12),
        fit.prediction_interval(12, weights=4),
    )
    # The band covers all x simultaneously, so sample x over the real line with a tangent grid.
    x_grid = x.mean() + x.std() * np.tan(np.linspace(-1.57, 1.57, 101))[:, None]
    band = fit.mean_interval(x_grid, simultaneous=True)
    intervals = {
        "slope": (2, *fit.confint("slope")),
        "one-sided": (2, *fit.confint("slope", alternative="less")),
        "intercept": (1, *fit.confint("intercept")),
        "sigma": (sigma, *fit.confint("sigma")),
        "mean": (25, mean_interval.low, mean_interval.high),
        "new row": (
            rng.normal(25, sigma / 2, trial_count),
            prediction_interval.low,
            prediction_interval.high,
        ),
        "band": (1 + 2 * x_grid, band.low, band.high),
    }
    for name, (true_value, low, high) in intervals.items():
        coverage = np.atleast_2d((low <= true_value) & (true_value <= high)).all(axis=0).mean()
        assert abs(coverage - 0.95) < 4 * np.sqrt(0.95 * 0.05 / trial_count), name


def test_single_regression_returns_scalars(fit):
    assert (fit.shape, fit.groups) == ((), None)
    values = [*(getattr(fit, name) for name in STATISTICS), fit.predict(1), *fit.confint()]
    assert all(isinstance(value, float) for value in values)
    assert all(isinstance(getattr(fit, name), int | np.integer) for name in COUNT_NAMES)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("kind", ["axis", "groups", "rolling"])
def test_batched_inference_matches_single_fits(kind, intercept):
    x, y, w = make_noisy_line(30)
    y[12] = np.nan
    options = {"intercept": intercept}
    if kind == "axis":
        batched_fit = slrfast.fit(
            x.reshape(3, 10), y.reshape(3, 10), weights=w.reshape(3, 10), axis=1, **options
        )
    elif kind == "groups":
        batched_fit = slrfast.fit(x, y, weights=w, by=np.arange(30) // 10, **options)
    else:
        batched_fit = slrfast.rolling(x, y, 10, weights=w, min_periods=3, **options)[9::10]

    def collect_statistics(fit):
        band, interval = (
            fit.mean_interval(4, simultaneous=True),
            fit.prediction_interval(4, weights=2),
        )
        return [
            *(getattr(fit, name) for name in STATISTICS + COUNT_NAMES),
            *(fit.predict(4), band.low, band.high, interval.low, interval.high),
            *fit.confint(level=0.8),
            *fit.confint("sigma"),
            fit.test("slope", 2, alternative="less").pvalue,
        ]

    assert (batched_fit.shape, batched_fit.cov.shape, batched_fit.n.dtype.kind) == (
        (3,),
        (3, 2, 2),
        "i",
    )
    for i, rows in enumerate(np.arange(30).reshape(3, 10)):
        expected = slrfast.fit(x[rows], y[rows], weights=w[rows], **options)
        assert_close(np.array(collect_statistics(batched_fit))[:, i], collect_statistics(expected))
        assert_close(collect_statistics(batched_fit[i]), collect_statistics(expected))
        assert_close(batched_fit.cov[i], expected.cov)


def test_fit_is_immutable(fit):
    slope = fit.slope
    for name in ("slope", "sigma", "n"):
        with pytest.raises(AttributeError):
            setattr(fit, name, 0)
    fit.moments.update([0, 1], [500, -500])
    assert (fit.slope, fit.n, fit.moments.n) == (slope, 25, 25)


@pytest.mark.parametrize("name", ["slope", "n", "sigma"])
def test_fit_is_immutable_through_its_arrays(name):
    fit, expected = (slrfast.fit(X, np.column_stack([Y, W])) for _ in range(2))
    values = getattr(fit, name)
    if values.flags.writeable:
        values[:] = 0
    assert get_bits(fit) == get_bits(expected)


def test_pickle_round_trip(fit):
    assert get_bits(pickle.loads(pickle.dumps(fit))) == get_bits(fit)


def test_to_dict_of_one_regression_is_one_row(fit):
    frame = pytest.importorskip("pandas").DataFrame(fit.to_dict())
    assert frame[["slope", "slope_p", "n"]].to_numpy().tolist() == [[fit.slope, fit.slope_p, 25]]


@pytest.mark.parametrize(
    ("method", "options"),
    [
        *(("confint", {"level": level}) for level in (0, 1, 95, np.nan)),
        ("confint", {"parameter": "beta"}),
        ("confint", {"alternative": "both"}),
        ("test", {"parameter": "beta"}),
        ("test", {"alternative": "both"}),
        ("mean_interval", {"level": 95, "x": 1}),
        ("prediction_interval", {"level": -1, "x": 1}),
    ],
)
def test_error_names_invalid_argument(fit, method, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        getattr(fit, method)(**options)


@pytest.mark.parametrize("intercept", [None, "no", 2.5])
def test_intercept_must_be_boolean(intercept):
    with pytest.raises(TypeError, match="intercept must be True or False"):
        slrfast.fit([1, 2, 3], [1, 3, 2], intercept=intercept)


def test_simultaneous_must_be_boolean():
    with pytest.raises(TypeError, match="simultaneous must be True or False"):
        slrfast.fit([1, 2, 3], [1, 3, 2]).mean_interval(1, simultaneous="bonferroni")
