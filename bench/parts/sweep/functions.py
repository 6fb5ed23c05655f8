"""Public functions other than `fit`, each compared with its fastest equivalent in another tool."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

import slrfast
from bench.comparison import Candidate
from bench.jobs import Job, get_statistics, make_line_job, make_series_job, prepare_slrfast
from bench.parts.checks import SECOND_PASS_CALLS
from bench.parts.sweep.quick import (
    LARGE_SIZE,
    SMALL_SIZE,
    compare_in_min_rounds,
    compare_peers_in_min_rounds,
)
from bench.peers import arrays, models
from bench.peers.formulas import append_p_value, from_centered
from bench.peers.ladder import compute_residual_sums
from bench.results import Cases, Result, Run


def measure_linregress(row_count: int) -> Result:
    job = replace(make_line_job(row_count), p_value=True)

    def run_slrfast() -> tuple:
        result = slrfast.linregress(job.x, job.y)
        return result.slope, result.intercept, result.stderr, result.pvalue

    return compare_in_min_rounds(
        run_slrfast, [Candidate("linregress", arrays.prepare_linregress(job))]
    )


def measure_predict(row_count: int) -> Result:
    x, fit = (
        make_line_job(row_count).x,
        slrfast.fit(make_line_job(row_count).x, make_line_job(row_count).y),
    )
    slope, intercept = fit.slope, fit.intercept
    numpy_peer = Candidate("NumPy", lambda: [intercept + slope * x])
    model, matrix = (
        fit_with_both_libraries(make_line_job(row_count))[1],
        models.build_design_matrix(x),
    )
    statsmodels_peer = Candidate("statsmodels", lambda: [model.predict(matrix)])
    return compare_in_min_rounds(lambda: [fit.predict(x)], [numpy_peer, statsmodels_peer])


def measure_residuals(row_count: int) -> Result:
    x, y = make_line_job(row_count).x, make_line_job(row_count).y
    fit = slrfast.fit(x, y)
    slope, intercept = fit.slope, fit.intercept
    numpy_peer = Candidate("NumPy", lambda: [y - (intercept + slope * x)])
    model, matrix = (
        fit_with_both_libraries(make_line_job(row_count))[1],
        models.build_design_matrix(x),
    )
    statsmodels_peer = Candidate("statsmodels", lambda: [y - model.predict(matrix)])
    return compare_in_min_rounds(lambda: [fit.residuals(x, y)], [numpy_peer, statsmodels_peer])


def fit_with_both_libraries(job: Job) -> tuple:
    return slrfast.fit(job.x, job.y), models.build_linear_model(
        job.y, models.build_design_matrix(job.x)
    ).fit()


def measure_intervals(row_count: int) -> Result:
    x = make_line_job(row_count).x
    (fit, model), matrix = (
        fit_with_both_libraries(make_line_job(SMALL_SIZE)),
        models.build_design_matrix(x),
    )

    def run_slrfast() -> tuple:
        mean_interval, prediction_interval = fit.mean_interval(x), fit.prediction_interval(x)
        return (
            mean_interval.low,
            mean_interval.high,
            prediction_interval.low,
            prediction_interval.high,
        )

    def run_peer() -> tuple:
        prediction = model.get_prediction(matrix)
        return (*prediction.conf_int().T, *prediction.conf_int(obs=True).T)

    return compare_in_min_rounds(run_slrfast, [Candidate("statsmodels", run_peer)])


def measure_influence(row_count: int) -> Result:
    job = make_line_job(row_count)
    fit, model = fit_with_both_libraries(job)

    def run_slrfast() -> tuple:
        result = fit.influence(job.x, job.y)
        return result.leverage, result.standardized, result.cooks_distance

    def run_peer() -> tuple:
        result = model.get_influence()
        standardized_residuals, leverage = result.resid_studentized_internal, result.hat_matrix_diag
        # statsmodels' cooks_distance also computes p-values, which would dominate the time.
        return (
            leverage,
            standardized_residuals,
            standardized_residuals**2 * leverage / (2 - 2 * leverage),
        )

    return compare_in_min_rounds(run_slrfast, [Candidate("statsmodels", run_peer)])


def measure_summary(row_count: int) -> Result:
    job = make_line_job(row_count)
    matrix = models.build_design_matrix(job.x)
    peer = Candidate(
        "statsmodels",
        lambda: str(models.build_linear_model(job.y, matrix).fit().summary(slim=True)),
        is_checked=False,
    )
    return compare_in_min_rounds(lambda: str(slrfast.fit(job.x, job.y).summary()), [peer])


def measure_many_p_values(row_count: int) -> Result:
    job = replace(make_series_job(11, row_count // 11), p_value=True)
    two_pass = arrays.prepare_two_pass_along_axis(job)
    return compare_in_min_rounds(
        prepare_slrfast(job), [Candidate("NumPy two-pass", lambda: append_p_value(job, two_pass()))]
    )


def make_state_and_sums(row_count: int) -> tuple[slrfast.Moments, dict]:
    """Return series of 11 rows both as a state and as a dict of centred sums."""
    job = make_series_job(11, row_count // 11)
    state = slrfast.Moments().update(job.x, job.y)
    names = "n", "mean_x", "mean_y", "sxx", "sxy", "syy"
    return state, {name: getattr(state, name) for name in names}


def measure_confint(row_count: int) -> Result:
    from scipy.special import stdtrit

    state, sums = make_state_and_sums(row_count)

    def run_numpy() -> tuple:
        slope, _, stderr = from_centered(**sums)
        half_width = stdtrit(9, 0.975) * stderr
        return slope - half_width, slope + half_width

    return compare_in_min_rounds(lambda: state.fit().confint(), [Candidate("NumPy", run_numpy)])


def measure_t_test(row_count: int) -> Result:
    from scipy.special import stdtr

    state, sums = make_state_and_sums(row_count)

    def run_numpy() -> tuple:
        slope, _, stderr = from_centered(**sums)
        t = (slope - 2) / stderr
        return t, 2 * stdtr(9, -abs(t))

    return compare_in_min_rounds(
        lambda: state.fit().test("slope", 2)[:2], [Candidate("NumPy", run_numpy)]
    )


def measure_to_dict(row_count: int) -> Result:
    job = make_series_job(11, row_count // 11)
    peer = Candidate("linregress", arrays.prepare_linregress_along_axis(job))

    def run_slrfast() -> list:
        columns = slrfast.fit(job.x, job.y).to_dict()
        return [columns[name] for name in ("slope", "intercept", "slope_stderr")]

    return compare_in_min_rounds(run_slrfast, [replace(peer, is_warm=True)])


def measure_anova(row_count: int) -> Result:
    from statsmodels.formula.api import ols
    from statsmodels.stats.anova import anova_lm

    table = make_line_job(row_count).get_columns()
    peer = Candidate(
        "statsmodels", lambda: str(anova_lm(ols("y ~ x", table).fit())), is_checked=False
    )
    return compare_in_min_rounds(lambda: str(slrfast.fit("x", "y", data=table).anova()), [peer])


def measure_from_centered(row_count: int) -> Result:
    _, sums = make_state_and_sums(row_count)
    peer = Candidate("NumPy", partial(from_centered, **sums))
    return compare_in_min_rounds(
        lambda: get_statistics(slrfast.Moments.from_centered(**sums).fit()), [peer]
    )


def measure_ladder(row_count: int) -> Result:
    x, y = make_line_job(row_count).x + 1, make_line_job(row_count).y + 10
    peer = Candidate("NumPy", partial(compute_residual_sums, x, y), is_checked=False)
    return compare_in_min_rounds(lambda: slrfast.ladder(x, y), [peer])


def measure_estimator(row_count: int) -> Result:
    from sklearn.linear_model import LinearRegression

    from slrfast.sklearn import SimpleLinearRegression

    matrix, y = make_line_job(row_count).x[:, None], make_line_job(row_count).y

    def fit_and_predict(model: type) -> list:
        return [model().fit(matrix, y).predict(matrix)]

    peer = Candidate("LinearRegression", partial(fit_and_predict, LinearRegression))
    return compare_in_min_rounds(partial(fit_and_predict, SimpleLinearRegression), [peer])


def measure_f_regression(row_count: int) -> Result:
    from slrfast.sklearn import f_regression

    job = make_series_job(row_count // 53, 53)
    peer = Candidate("f_regression", models.prepare_f_regression(job))
    return compare_in_min_rounds(lambda: f_regression(job.y, job.x)[:1], [peer])


def measure_xarray_fit(row_count: int) -> Result:
    import slrfast.xarray

    job = make_series_job(53, row_count // 53)
    data_array = arrays.to_data_array(job)
    peer = Candidate("xarray polyfit", arrays.prepare_xarray_polyfit(job))
    statistic_names = ["slope", "intercept", "slope_stderr"]
    return compare_in_min_rounds(
        lambda: get_statistics(
            slrfast.xarray.fit("time", data_array, "time", figures=statistic_names)
        ),
        [peer],
    )


def measure_check(kind: str, row_count: int) -> Result:
    return compare_peers_in_min_rounds(
        make_line_job(row_count), partial(SECOND_PASS_CALLS[kind], make_line_job(row_count)), kind
    )


def measure_all_pairs(value_count: int) -> Result:
    columns = make_series_job(value_count // 200, 200).y

    def run_slrfast() -> list:
        return [slrfast.fit(columns[:, :, None], columns[:, None, :]).r]

    return compare_in_min_rounds(
        run_slrfast, [Candidate("`numpy.corrcoef`", lambda: [np.corrcoef(columns, rowvar=False)])]
    )


FUNCTIONS: dict[str, Callable[[int], Result]] = {
    "`linregress`": measure_linregress,
    "`predict`": measure_predict,
    "`mean_interval` and `prediction_interval`": measure_intervals,
    "`residuals`": measure_residuals,
    "`influence`": measure_influence,
    "`summary`": measure_summary,
    "`slope_p` of many series": measure_many_p_values,
    "`confint` of many series": measure_confint,
    "`test` of many series": measure_t_test,
    "`to_dict` of many series": measure_to_dict,
    "`anova`": measure_anova,
    "`from_centered` of many series": measure_from_centered,
    "`ladder`": measure_ladder,
    "`SimpleLinearRegression`": measure_estimator,
    "`f_regression`": measure_f_regression,
    "`xarray.fit`": measure_xarray_fit,
}


def generate_cases(run: Run) -> Cases:
    for name, measure in FUNCTIONS.items():
        yield f"Small: {name}", partial(measure, SMALL_SIZE)
        yield f"Large: {name}", partial(measure, run.scale_size(LARGE_SIZE))
    yield (
        "Large: `r` of all pairs of 200 columns",
        partial(measure_all_pairs, run.scale_size(LARGE_SIZE)),
    )
    for kind in SECOND_PASS_CALLS:
        yield f"Small: {kind}", partial(measure_check, kind, SMALL_SIZE)
