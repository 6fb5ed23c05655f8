"""Within, pooled and clustered fits and F tests: input layouts, edge cases and validation."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import slrfast

RNG = np.random.default_rng(0)
N = 240
KEYS = RNG.integers(0, 7, N)
X = RNG.integers(0, 9, N) + KEYS / 2
Y = 1 + X + RNG.normal(size=7)[KEYS] * X / 5 + RNG.normal(size=N)
W = RNG.uniform(0.5, 2, N)
MULTI_Y = np.column_stack([Y, np.where(KEYS == 2, np.nan, -Y), Y * X])
GROUPED_FIT, UNGROUPED_FIT = slrfast.fit(X, Y, by=KEYS), slrfast.fit(X, Y)


def get_stderrs_and_df(fit):
    tests = fit.test(), fit.test("intercept")
    return np.array([fit.slope_stderr, fit.intercept_stderr, *(test.df for test in tests)])


def flatten_f_test(test):
    return np.array([test.statistic, *test.df, test.pvalue])


@pytest.mark.parametrize("weights", [None, W])
def test_within_matches_dummy_variable_model(weights):
    fit = slrfast.fit(X, Y, by=KEYS, weights=weights).within(None)
    w = np.ones(N) if weights is None else weights
    dummies = np.eye(7)[KEYS] * np.sqrt(w)[:, None]
    design = np.column_stack([dummies, X * np.sqrt(w)])
    (rss,), (ss_total,) = (
        np.linalg.lstsq(matrix, Y * np.sqrt(w), None)[1] for matrix in (design, dummies)
    )
    loglik = (np.log(w).sum() - N * (np.log(2 * np.pi * rss / N) + 1)) / 2
    expected = {
        "n": N,
        "df_resid": N - 8,
        "sigma": np.sqrt(rss / (N - 8)),
        "ss_total": ss_total,
        "r2": 1 - rss / ss_total,
        "adj_r2": 1 - rss / (N - 8) / (ss_total / (N - 7)),
        "f": (ss_total - rss) / (rss / (N - 8)),
        "loglik": loglik,
        "aic": 2 * 9 - 2 * loglik,
        "bic": np.log(N) * 9 - 2 * loglik,
    }
    assert {name: getattr(fit, name) for name in expected} == pytest.approx(expected, rel=1e-11)
    assert fit.anova().to_dict()["df"] == [1, N - 8]


@pytest.mark.parametrize("kind", [None, "CR1", "CR2", "CR3"])
def test_within_has_no_intercept(kind):
    fit = GROUPED_FIT.within(kind)
    statistics = [fit.intercept, fit.intercept_stderr, fit.intercept_p, *fit.confint("intercept")]
    assert np.isnan(statistics).all()
    assert_allclose(fit.cov, [[np.nan, np.nan], [np.nan, fit.slope_stderr**2]])
    assert "Intercept" not in str(fit)
    assert "within group" in str(fit)


@pytest.mark.parametrize(
    "call",
    [
        lambda fit: fit.predict(1),
        lambda fit: fit.mean_interval(1),
        lambda fit: fit.prediction_interval(1),
        lambda fit: fit.inverse(1),
        lambda fit: fit.moments,
        lambda fit: fit.residuals(X, Y),
        lambda fit: fit.influence(X, Y),
        lambda fit: fit.diagnose(X, Y),
        lambda fit: fit.robust(X, Y),
        lambda fit: fit.robust(X, Y, kind="HAC"),
        lambda fit: fit.robust(X, Y, cluster=KEYS),
        lambda fit: fit.lack_of_fit(X, Y),
        lambda fit: pytest.importorskip("slrfast.plot", exc_type=ImportError).fit(fit, X, Y),
    ],
)
def test_within_rejects_methods_that_need_intercept(call):
    with pytest.raises(ValueError, match="within fit, which has only the common slope"):
        call(GROUPED_FIT.within(None))


@pytest.mark.parametrize("intercept", [True, False])
def test_pooled_matches_ungrouped_fit(intercept):
    y = np.where(np.arange(N) < 3, np.nan, Y)
    pooled_fit = slrfast.fit(X, y, by=KEYS, weights=W, intercept=intercept).pooled(None)
    direct_fit = slrfast.fit(X, y, weights=W, intercept=intercept)
    for name, column in direct_fit.to_dict().items():
        assert_allclose(pooled_fit.to_dict()[name], column, rtol=1e-11, err_msg=name)
    assert pooled_fit.moments.mean_x == pytest.approx(direct_fit.moments.mean_x, rel=1e-14)
    assert_allclose(
        get_stderrs_and_df(pooled_fit.robust(X, y, weights=W)),
        get_stderrs_and_df(direct_fit.robust(X, y, weights=W)),
    )


@pytest.mark.parametrize("fit_model", [GROUPED_FIT.within, GROUPED_FIT.pooled])
@pytest.mark.parametrize("kind", [None, "CR2"])
def test_group_model_pickle_round_trip(fit_model, kind):
    fit = fit_model(kind)
    unpickled_fit = pickle.loads(pickle.dumps(fit))
    np.testing.assert_equal(unpickled_fit.to_dict(), fit.to_dict())
    assert str(unpickled_fit) == str(fit)


def test_cluster_count_and_df_allow_for_empty_and_constant_x_groups():
    x = np.r_[X, 1, 2, 5, 3, 3, 1, 4]
    y = np.r_[Y, np.nan, np.nan, 1, 2, 6, 0, 1]
    grouped_fit = slrfast.fit(x, y, by=np.r_[KEYS, 7, 7, 8, 9, 9, 10, 10])
    assert grouped_fit.pooled().covariance_kind == "CR2 (10 clusters)"
    assert grouped_fit.within().df_resid == N + 5 - 10 - 1
    comparison = grouped_fit.compare()
    assert comparison.slopes.df == (7, N + 5 - 10 - 8)
    separate_rss = GROUPED_FIT.ss_residual.sum() + 8
    ss_slopes = grouped_fit.within(None).ss_residual - separate_rss
    assert comparison.slopes.statistic == pytest.approx(ss_slopes / 7 / (separate_rss / (N - 13)))
    assert_allclose(
        flatten_f_test(comparison.slopes_welch), flatten_f_test(GROUPED_FIT.compare().slopes_welch)
    )


def test_lines_test_grouped_by_x_equals_lack_of_fit():
    comparison = slrfast.fit(X, Y, by=X).compare()
    assert_allclose(
        flatten_f_test(comparison.lines), flatten_f_test(UNGROUPED_FIT.lack_of_fit(X, Y))
    )
    assert np.isnan(comparison.slopes.pvalue)


def test_exact_lines_have_zero_stderr_despite_rounding():
    x = 1e9 + 3.0 * np.arange(N)
    identical_lines = slrfast.fit(x, (x - 1e9) / 3, by=KEYS)
    assert identical_lines.pooled().slope_stderr == identical_lines.within().slope_stderr == 0
    assert np.isnan(identical_lines.compare().to_dict()["pvalue"]).all()
    parallel_lines = slrfast.fit(x, (x - 1e9) / 3 + KEYS, by=KEYS).compare()
    assert np.isnan(parallel_lines.slopes.pvalue)
    assert parallel_lines.intercepts.pvalue == 0


@pytest.mark.parametrize("kind", ["CR1", "CR2", "CR3"])
def test_degenerate_clusters_give_nan(kind):
    assert np.isnan(UNGROUPED_FIT.robust(X, Y, cluster=np.zeros(N), kind=kind).slope_p)
    assert np.isnan(slrfast.fit(KEYS > 3, Y, by=KEYS > 3).pooled(kind).slope_p)
    assert np.isnan(slrfast.fit(X * (KEYS == 1), Y, by=KEYS).within(kind).slope_p)
    one_treated_fit = slrfast.fit(KEYS == 1, Y, by=KEYS).pooled(kind)
    assert np.isnan(one_treated_fit.slope_stderr) == (kind != "CR1")


def test_clustered_residual_df_is_cluster_count_minus_one():
    fit = UNGROUPED_FIT.robust(X, Y, cluster=KEYS, df="residual")
    assert_allclose(get_stderrs_and_df(fit), [*get_stderrs_and_df(GROUPED_FIT.pooled())[:2], 6, 6])


@pytest.mark.parametrize("intercept", [True, False])
def test_clusters_are_counted_per_group(intercept):
    by = np.minimum(KEYS, 3)
    cluster = np.where(by == 3, np.arange(N) % 19, np.arange(N) % (3 + by))
    fit = slrfast.fit(X, Y, by=by, weights=W, intercept=intercept)
    table = {"x": X, "y": Y, "w": W, "group": by, "c": cluster}
    clustered_fit = fit.robust("x", "y", data=table, weights="w", by="group", cluster="c")
    array_result = fit.robust(X, Y, weights=W, by=by, cluster=cluster)
    assert_array_equal(get_stderrs_and_df(array_result), get_stderrs_and_df(clustered_fit))
    lack_of_fit = fit.lack_of_fit(X, Y, weights=W, by=by)
    for key in range(4):
        x, y, w, group_clusters = (column[by == key] for column in (X, Y, W, cluster))
        single_fit = fit[key].robust(x, y, weights=w, cluster=group_clusters)
        assert_allclose(get_stderrs_and_df(clustered_fit[key]), get_stderrs_and_df(single_fit))
        assert_allclose(
            flatten_f_test(lack_of_fit)[:, key],
            flatten_f_test(fit[key].lack_of_fit(x, y, weights=w)),
        )


@pytest.mark.parametrize(
    "x", [X, np.column_stack([X, X // 2, -X])], ids=["shared x", "per-series x"]
)
def test_lack_of_fit_of_many_series_matches_single_fits(x):
    actual = flatten_f_test(slrfast.fit(x, MULTI_Y).lack_of_fit(x, MULTI_Y))
    for index, y in enumerate(MULTI_Y.T):
        series_x = x if x.ndim == 1 else x[:, index]
        assert_allclose(
            actual[:, index], flatten_f_test(slrfast.fit(series_x, y).lack_of_fit(series_x, y))
        )


@pytest.mark.parametrize("intercept", [True, False])
def test_named_series_match_single_fits(intercept):
    names = ["a", "b", "c"]
    table = {"x": X, "g": KEYS, "w": W, "half": np.arange(N) % 2} | dict(
        zip(names, MULTI_Y.T, strict=True)
    )
    options = {"data": table, "weights": "w", "intercept": intercept}

    def compute_results(y, second_pass_y):
        grouped_fit, ungrouped_fit, two_group_fit = (
            slrfast.fit("x", y, by=by, **options) for by in ("g", None, "half")
        )
        fits = [
            grouped_fit.pooled(),
            grouped_fit.within() if intercept else grouped_fit.pooled("CR3"),
        ]
        fits += [
            fit.robust(y=second_pass_y, data=table, cluster="g")
            for fit in (ungrouped_fit, two_group_fit)
        ]
        tests = [
            fit.lack_of_fit(y=second_pass_y, data=table) for fit in (ungrouped_fit, two_group_fit)
        ]
        return fits, tests, grouped_fit.compare()

    fits, tests, comparison = compute_results(names, names[::-1])
    assert comparison.to_dict()["series"].tolist() == np.repeat(names, 4).tolist()
    assert tests[1].to_dict()["series"].tolist() == names * 2
    assert all("series" in str(result) for result in (*fits, *tests, comparison))
    for index, name in enumerate(names):
        expected_fits, expected_tests, expected_comparison = compute_results(name, None)
        for fit, expected in zip(fits, expected_fits, strict=True):
            assert_allclose(get_stderrs_and_df(fit[name]), get_stderrs_and_df(expected))
            assert_allclose([fit[name].aic, fit[name].sigma], [expected.aic, expected.sigma])
        for test, expected in zip(tests, expected_tests, strict=True):
            assert_allclose(flatten_f_test(test)[..., index], flatten_f_test(expected))
        for test in ("slopes", "intercepts", "lines", "slopes_welch"):
            actual = flatten_f_test(getattr(comparison, test))[:, index]
            assert_allclose(actual, flatten_f_test(getattr(expected_comparison, test)))


def test_second_pass_accepts_equal_x_in_other_dtypes():
    days = np.datetime64("2030-01-01") + (2 * X).astype(int).astype("m8[D]")
    for x, converted_x in ((days, days.astype("M8[ms]")), ((2 * X).astype(int), 2 * X)):
        chunks = [{"x": x[:99], "y": Y[:99]}, {"x": converted_x[99:], "y": Y[99:]}]
        fit = slrfast.fit(x, Y, time_unit="Y" if x is days else None)
        actual = fit.lack_of_fit("x", "y", data=iter(chunks))
        assert_allclose(flatten_f_test(actual), flatten_f_test(UNGROUPED_FIT.lack_of_fit(X, Y)))
        clustered_fit = fit.robust(converted_x, Y, cluster=KEYS)
        assert clustered_fit.slope_p == pytest.approx(GROUPED_FIT.pooled().slope_p)


def test_dask_arrays_match_numpy():
    da = pytest.importorskip("dask.array")
    x, y, g = (da.from_array(column, 70) for column in (X, Y, KEYS))
    assert_allclose(
        get_stderrs_and_df(UNGROUPED_FIT.robust(x, y, cluster=g)),
        get_stderrs_and_df(GROUPED_FIT.pooled()),
    )
    assert_allclose(
        flatten_f_test(UNGROUPED_FIT.lack_of_fit(x, y)),
        flatten_f_test(UNGROUPED_FIT.lack_of_fit(X, Y)),
    )
    assert_allclose(
        flatten_f_test(GROUPED_FIT.lack_of_fit(x, y, by=g)),
        flatten_f_test(GROUPED_FIT.lack_of_fit(X, Y, by=KEYS)),
    )
    cluster = np.arange(N) % 5
    actual = GROUPED_FIT.robust(x, y, by=g, cluster=da.from_array(cluster, 70))
    assert_allclose(
        get_stderrs_and_df(actual),
        get_stderrs_and_df(GROUPED_FIT.robust(X, Y, by=KEYS, cluster=cluster)),
    )
    batched_fit, dask_y = slrfast.fit(X, MULTI_Y), da.from_array(MULTI_Y, (70, 2))
    assert_allclose(
        flatten_f_test(batched_fit.lack_of_fit(x, dask_y)),
        flatten_f_test(batched_fit.lack_of_fit(X, MULTI_Y)),
    )
    actual = batched_fit.robust(x, dask_y, cluster=g)
    assert_allclose(
        get_stderrs_and_df(actual), get_stderrs_and_df(batched_fit.robust(X, MULTI_Y, cluster=KEYS))
    )


def test_dask_frame_matches_numpy():
    dd, pd = pytest.importorskip("dask.dataframe"), pytest.importorskip("pandas")
    frame = dd.from_pandas(pd.DataFrame({"x": X, "y": Y, "g": KEYS.astype(str)}), npartitions=3)
    assert_allclose(
        get_stderrs_and_df(UNGROUPED_FIT.robust("x", "y", data=frame, cluster="g")),
        get_stderrs_and_df(GROUPED_FIT.pooled()),
    )
    assert_allclose(
        flatten_f_test(UNGROUPED_FIT.lack_of_fit("x", "y", data=frame)),
        flatten_f_test(UNGROUPED_FIT.lack_of_fit(X, Y)),
    )


def fit_clustered(fit, x, y, **options):
    return fit.robust(x, y, cluster=KEYS[: len(x)], **options)


@pytest.mark.parametrize("run_second_pass", [fit_clustered, slrfast.Fit.lack_of_fit])
@pytest.mark.parametrize(
    ("x", "y", "options"),
    [
        (X[:-1], Y[:-1], {}),
        (X + 1e-6, Y, {}),
        (X, Y + 1e-6, {}),
        (X, Y + 1e-6 * (X - X.mean()), {}),
        (X, Y + 1e-6 * UNGROUPED_FIT.residuals(X, Y), {}),
        (X, Y, {"weights": W}),
        (X, Y, {"by": KEYS}),
        (X[:0], Y[:0], {}),
    ],
)
def test_mismatched_rows_are_rejected(run_second_pass, x, y, options):
    with pytest.raises(ValueError, match="rows do not match the fit"):
        run_second_pass(UNGROUPED_FIT, x, y, **options)


@pytest.mark.parametrize("run_second_pass", [fit_clustered, slrfast.Fit.lack_of_fit])
def test_invalid_value_error_reports_position(run_second_pass):
    with pytest.raises(ValueError, match="y is infinite at position 5"):
        run_second_pass(UNGROUPED_FIT, X, np.where(np.arange(N) == 5, np.inf, Y))
    with pytest.raises(ValueError, match=r"x is missing .* at position 5"):
        run_second_pass(
            UNGROUPED_FIT, np.where(np.arange(N) == 5, np.nan, X), Y, nan_policy="raise"
        )
    with pytest.raises(ValueError, match="rows do not match the fit"):
        run_second_pass(GROUPED_FIT, X, Y, by=KEYS[::-1])
    with pytest.raises(TypeError, match="x must be number"):
        run_second_pass(UNGROUPED_FIT, X.astype(int).astype("M8[D]"), Y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (UNGROUPED_FIT.compare, "has no groups"),
        (UNGROUPED_FIT.within, "has no groups"),
        (UNGROUPED_FIT.pooled, "has no groups"),
        (GROUPED_FIT[:1].compare, "at least 2 groups"),
        (GROUPED_FIT[:0].pooled, "too few rows"),
        (lambda: GROUPED_FIT.pooled("HC3"), "kind must be 'CR1'"),
        (lambda: GROUPED_FIT.robust(X, Y, by=KEYS).compare(), "use the original fit"),
        (lambda: GROUPED_FIT.pooled().lack_of_fit(X, Y), "use the original fit"),
        (lambda: slrfast.fit(X, Y, by=KEYS, intercept=False).within(), "through the origin"),
        (lambda: slrfast.fit(KEYS, Y, by=KEYS).within(), "does not vary within"),
        (lambda: slrfast.rolling(X, Y, 9).pooled(), "rolling"),
        (lambda: slrfast.rolling(X, Y, 9).robust(X, Y, cluster=KEYS), "rolling"),
        (lambda: UNGROUPED_FIT.robust(X, Y, kind="CR2"), "requires cluster="),
        (lambda: UNGROUPED_FIT.robust(X, Y, cluster=KEYS, kind="HC3"), "with cluster="),
        (lambda: UNGROUPED_FIT.robust(X, Y, cluster=KEYS, lags=2), "lags applies"),
        (lambda: UNGROUPED_FIT.robust(X, Y, cluster=KEYS, df=3), "df must be"),
        (lambda: UNGROUPED_FIT.robust(X, Y, cluster={"a": KEYS, "b": KEYS}), "no two-way"),
        (lambda: slrfast.fit(Y, X).lack_of_fit(Y, X), "no value of x is repeated"),
        (lambda: slrfast.fit(KEYS > 2, Y).lack_of_fit(KEYS > 2, Y), "at least 3 distinct"),
    ],
)
def test_invalid_calls_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_results_print_and_convert_to_dict():
    comparison, lack_of_fit = GROUPED_FIT.compare(), UNGROUPED_FIT.lack_of_fit(X, Y)
    assert isinstance(comparison, slrfast.Comparison)
    assert isinstance(comparison.slopes, slrfast.FTest)
    assert isinstance(lack_of_fit, slrfast.LackOfFit)
    columns = comparison.to_dict()
    assert columns["pvalue"].tolist() == [getattr(comparison, t).pvalue for t in columns["test"]]
    assert f"{comparison.slopes.statistic:.5g}" in str(comparison).splitlines()[3]
    assert lack_of_fit.ss_lack_of_fit + lack_of_fit.ss_pure_error == pytest.approx(
        UNGROUPED_FIT.ss_residual
    )
    assert "Pure error" in lack_of_fit._repr_html_()
    grouped_result = GROUPED_FIT.lack_of_fit(X, Y, by=KEYS)
    assert grouped_result.to_dict()["group"].tolist() == list(range(7))
    assert len(str(grouped_result).splitlines()) == 10
    assert str(pickle.loads(pickle.dumps(comparison))) == str(comparison)


def test_rounding_error_in_y_is_not_significant():
    x = np.repeat([1.0, 2, 3, 4, 5], 3)
    linear_result = slrfast.fit(x, 1.8 * x + 32).lack_of_fit(x, 1.8 * x + 32)
    assert np.isnan(linear_result.pvalue)
    assert linear_result.ss_lack_of_fit == 0
    curved_y = 1.8 * x + 32 + 1e-12 * x * x
    assert slrfast.fit(x, curved_y).lack_of_fit(x, curved_y).pvalue == 0
    x = np.random.default_rng(0).normal(size=(N, 200))
    parallel_lines = slrfast.fit(x, 0.1 * x + KEYS[:, None], by=KEYS).compare()
    assert np.isnan([parallel_lines.slopes.pvalue, parallel_lines.slopes_welch.pvalue]).all()
    assert (parallel_lines.intercepts.pvalue == 0).all()
    assert np.isnan(slrfast.fit(x, 0.1 * x + 3, by=KEYS).compare().lines.pvalue).all()
    assert (slrfast.fit(x, 0.1 * x * KEYS[:, None], by=KEYS).compare().slopes.pvalue == 0).all()


@pytest.mark.parametrize("exact_y", [5 + 0 * X, 2 * X, 0.1 * X + 7])
def test_welch_excludes_group_with_zero_residual_variance(exact_y):
    actual = slrfast.fit(X, np.where(KEYS == 3, exact_y, Y), by=KEYS).compare().slopes_welch
    expected = slrfast.fit(X[KEYS != 3], Y[KEYS != 3], by=KEYS[KEYS != 3]).compare().slopes_welch
    assert_allclose([actual.statistic, *actual.df], [expected.statistic, *expected.df])


@pytest.mark.parametrize("cluster", [[1, 2], "c", np.ones((N, 2, 2)), [1, "a"] * (N // 2)])
def test_invalid_cluster_error_names_cluster_parameter(cluster):
    with pytest.raises((TypeError, ValueError), match="cluster") as exc_info:
        UNGROUPED_FIT.robust(X, Y, cluster=cluster)
    assert "by" not in str(exc_info.value).split()
