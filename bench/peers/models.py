"""Modelling libraries as peers: statsmodels, scikit-learn and river."""

from typing import Any

import numpy as np

import slrfast
from bench.jobs import Job
from bench.peers.arrays import drop_missing_rows, get_y_rows_first
from bench.peers.formulas import from_centered
from bench.timing import Call

HAC_LAGS = 10


def build_design_matrix(*columns: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(columns[0])), *columns])


def build_linear_model(y: np.ndarray, matrix: np.ndarray, w: np.ndarray | None = None) -> Any:
    """Return an OLS or WLS model. `hasconst=True` skips statsmodels' search for a constant."""
    from statsmodels.regression.linear_model import OLS, WLS

    return OLS(y, matrix, hasconst=True) if w is None else WLS(y, matrix, w, hasconst=True)


def prepare_least_squares(job: Job, **covariance: Any) -> Call:
    design_matrix = build_design_matrix(job.x)

    def run_fit() -> tuple:
        x, y, w = drop_missing_rows(job)
        result = build_linear_model(
            y, build_design_matrix(x) if job.has_missing else design_matrix, w
        ).fit(**covariance)
        statistics = result.params[1], result.params[0], result.bse[1]
        return (*statistics, result.pvalues[1]) if job.p_value else statistics

    return run_fit


def prepare_hc3(job: Job) -> Call:
    return prepare_least_squares(job, cov_type="HC3")


def prepare_hac(job: Job) -> Call:
    options = {"maxlags": HAC_LAGS, "use_correction": True}
    return prepare_least_squares(job, cov_type="HAC", cov_kwds=options)


def prepare_diagnose(job: Job) -> Call:
    from statsmodels.stats.diagnostic import het_breuschpagan
    from statsmodels.stats.stattools import durbin_watson, jarque_bera

    linear_design, quadratic_design = (
        build_design_matrix(job.x),
        build_design_matrix(job.x, job.x**2),
    )

    def run_diagnostics() -> tuple:
        result = build_linear_model(job.y, linear_design).fit()
        residuals = result.resid
        np.argpartition(
            result.get_influence().cooks_distance[0], -5
        )  # Select the most influential rows.
        return (
            result.params[1],
            np.quantile(residuals, [0, 0.25, 0.5, 0.75, 1]),
            durbin_watson(residuals),
            het_breuschpagan(residuals, linear_design)[1],
            jarque_bera(residuals)[1],
            build_linear_model(job.y, quadratic_design).fit().pvalues[2],
        )

    return run_diagnostics


def prepare_rolling_ols(job: Job) -> Call:
    from statsmodels.regression.rolling import RollingOLS

    matrix = build_design_matrix(job.x)

    def run_fit() -> tuple:
        result = RollingOLS(job.y, matrix, window=job.window).fit()
        return result.params[:, 1], result.params[:, 0], result.bse[:, 1]

    return run_fit


def prepare_f_regression(job: Job) -> Call:
    """Return a call of `f_regression`, which unlike the other peers computes no slope."""
    from sklearn import config_context, feature_selection

    def run_fit() -> tuple:
        with config_context(assume_finite=True):
            return feature_selection.f_regression(get_y_rows_first(job), job.x)[:1]

    return run_fit


def prepare_slrfast_f(job: Job) -> Call:
    return lambda: (slrfast.fit(job.x, job.y, axis=job.axis).f,)


def to_row_pairs(job: Job) -> list[tuple[float, float]]:
    return list(zip(job.x.tolist(), job.y.tolist(), strict=True))


def prepare_river_pearson(job: Job) -> Call:
    from river.stats import PearsonCorr

    pairs = to_row_pairs(job)

    def run_fit() -> tuple:
        state = PearsonCorr()
        for x, y in pairs:
            state.update(x, y)
        accumulators = state.var_x.mean, state.var_y.mean, state.var_x, state.cov_xy, state.var_y
        return from_centered(len(pairs), *(accumulator.get() for accumulator in accumulators))

    return run_fit
