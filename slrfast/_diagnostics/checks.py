"""The diagnostic checks, and the pass that accumulates their residual sums. See docs/checks.md.

With v, u and r as in src/second_pass/scale.pxi, z is x in standard deviations and q = u·z.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import special

from slrfast import _kernel as kernel
from slrfast._data.batches import Batch
from slrfast._data.request import Request
from slrfast._diagnostics.residuals import ResidualBuffer
from slrfast._engine import second_pass
from slrfast._engine.run import run
from slrfast._engine.second_pass import SecondPassReducer, Sums, require_single_line
from slrfast._inference.formulas import compute_t_pvalue
from slrfast._inference.model import Line
from slrfast._util.types import Array, Floats

SIGNIFICANCE = 0.01  # The level is below 0.05 because several checks run at once.
# An effect below its threshold is not flagged. Each key is a field of `CheckResults`, which the
# function `_check_<key>` computes.
THRESHOLDS = {
    "curvature": 0.01,
    "breusch_pagan": 0.1,
    "variance_curvature": 0.1,
    "autocorrelation": 0.1,
    "jarque_bera": 0.5,
    "outlier": 0.01,
    "leverage": 0.5,
    "cooks_distance": 1.0,
}
# A difference of sums below this fraction of their magnitude is rounding error.
_ROUNDING_TOLERANCE = 1e-12

# These layouts must match the structs of src/second_pass/diagnose.pxi.
_SUM_NAMES = (
    *(
        "r",
        "rrr",
        "rrrr",
        "z",
        "zz",
        "zrr",
        "qu",
        "qq",
        "qr",
        "zzz",
        "zzzz",
        "zzrr",
        "squared_differences",
    ),
    *("lag1_vv", "lag1_vu", "lag1_uu", "lag2_products"),
)
_ROW_STATISTICS = ("row", "residual", "leverage", "standardized", "studentized", "cooks_distance")
_RANKED_ROW_DTYPE = np.dtype([(name, float) for name in ("score", *_ROW_STATISTICS)])
_RECORD_DTYPE = np.dtype(
    [
        *((name, float) for name in (*_SUM_NAMES, "first_r", "last_r", "min_r", "max_r", "n_used")),
        ("head", float, (2, 2)),
        ("tail", float, (2, 2)),
        ("outlier", _RANKED_ROW_DTYPE, (1,)),
        ("max_leverage_row", _RANKED_ROW_DTYPE, (1,)),
        ("influential", _RANKED_ROW_DTYPE, (5,)),
    ]
)


class Check(NamedTuple):
    """One check of the model. Its statistics are NaN if it is undefined.

    Attributes
    ----------
    statistic, pvalue : float
        Leverage and Cook's distance have no test, and so no p-value.
    effect : float
        The size of the departure, on a scale that does not grow with the number of rows.
    flagged : bool
        Whether the departure is both significant and at least the check's effect threshold.

    Examples
    --------
    >>> import slrfast
    >>> x = range(20)
    >>> y = [value**2 for value in x]
    >>> slrfast.fit(x, y).diagnose(x, y).curvature.flagged
    True
    """

    statistic: float
    pvalue: float
    effect: float
    flagged: bool


def _build_check(name: str, statistic: Any, pvalue: Any, effect: Any) -> Check:
    is_flagged = pvalue < SIGNIFICANCE and abs(effect) >= THRESHOLDS[name]
    return Check(float(statistic), float(pvalue), float(effect), bool(is_flagged))


def _replace_if_negligible(difference: Any, magnitude: Any, fallback: float = np.nan) -> Any:
    """Return `difference`, or `fallback` if it is within the rounding error of `magnitude`."""
    return np.float64(fallback) if difference <= _ROUNDING_TOLERANCE * magnitude else difference


def _check_curvature(line: Line, summary: _ResidualSummary) -> Check:
    """Run the t test of an added x² term. The effect is the fraction of the RSS that it removes."""
    sums, df = summary.sums, line.df_resid - 1 if line.df_resid > 1 else np.nan
    # Orthogonalize q against the regressors. With an intercept, Σ q·v = Σ u² = 1.
    orthogonal_ss = _replace_if_negligible(
        sums["qq"] - sums["qu"] ** 2 - line.has_intercept, sums["qq"]
    )
    rss_fraction = np.minimum(sums["qr"] ** 2 / (orthogonal_ss * sums["rr"]), 1)
    t = sums["qr"] * np.sqrt(
        df / (orthogonal_ss * sums["rr"] * _replace_if_negligible(1 - rss_fraction, 0.01, 0))
    )
    return _build_check("curvature", t, compute_t_pvalue(float(t), df), rss_fraction)


def _run_variance_test(name: str, line: Line, summary: _ResidualSummary, projection: Any) -> Check:
    """Run an n·R² test. `projection` is the sum of r² times a centred regressor of unit length."""
    sums, n = summary.sums, line.n
    # If r² is constant, an infinite `total_ss` makes the statistic 0.
    total_ss = _replace_if_negligible(sums["rrrr"] - sums["rr"] ** 2 / n, sums["rrrr"], np.inf)
    statistic = n * projection**2 / total_ss
    effect = projection * np.sqrt(n) / sums["rr"] / 2
    return _build_check(name, statistic, special.chdtrc(1, statistic), effect)


def _check_breusch_pagan(line: Line, summary: _ResidualSummary) -> Check:
    """Test r² on x by Koenker's n·R². The effect is sigma's relative change per SD of x."""
    sums, n = summary.sums, line.n
    szz = _replace_if_negligible(sums["zz"] - sums["z"] ** 2 / n, sums["zz"])
    projection = (sums["zrr"] - sums["z"] * sums["rr"] / n) / np.sqrt(szz)
    return _run_variance_test("breusch_pagan", line, summary, projection)


def _check_variance_curvature(line: Line, summary: _ResidualSummary) -> Check:
    """Test the increase in n·R² from adding x² to the regression of r² on x, as in White's test.

    The effect is sigma's relative change per SD of the part of x² that is orthogonal to x.
    """
    sums, n = summary.sums, line.n
    szz = _replace_if_negligible(sums["zz"] - sums["z"] ** 2 / n, sums["zz"])
    zz_slope = (sums["zzz"] - sums["z"] * sums["zz"] / n) / szz
    orthogonal_ss = _replace_if_negligible(
        sums["zzzz"] - sums["zz"] ** 2 / n - zz_slope**2 * szz, sums["zzzz"]
    )
    zz_cross_sum = sums["zzrr"] - sums["zz"] * sums["rr"] / n
    projection = (zz_cross_sum - zz_slope * (sums["zrr"] - sums["z"] * sums["rr"] / n)) / np.sqrt(
        orthogonal_ss
    )
    return _run_variance_test("variance_curvature", line, summary, projection)


def _check_autocorrelation(line: Line, summary: _ResidualSummary) -> Check:
    """Test Durbin-Watson's d by a beta distribution with exact moments. The effect is 1 - d / 2."""
    d = summary.sums["squared_differences"] / summary.sums["rr"]
    mean, variance = _compute_durbin_watson_moments(line, summary)
    concentration = mean * (4 - mean) / variance - 1
    a, b = concentration * mean / 4, concentration * (1 - mean / 4)
    tail_probability = np.minimum(special.betainc(a, b, d / 4), special.betainc(b, a, 1 - d / 4))
    return _build_check("autocorrelation", d, 2 * tail_probability, 1 - d / 2)


def _compute_durbin_watson_moments(line: Line, summary: _ResidualSummary) -> tuple[Any, Any]:
    """Return the mean and variance of d from the traces of MA and (MA)².

    M is the residual-maker matrix, and A is the matrix of the quadratic form d = r'Ar.
    """
    sums, n, df = summary.sums, line.n, line.df_resid
    first_row, second_row, penultimate_row, last_row = summary.end_regressors
    end_products = np.outer(first_row, first_row) + np.outer(last_row, last_row)
    lag_products = np.array(
        [[2 * sums["lag1_vv"], sums["lag1_vu"]], [sums["lag1_vu"], 2 * sums["lag1_uu"]]]
    )
    xax = np.diag([2 * line.has_intercept, 2]) - end_products - lag_products  # `xax` is X'AX.
    xaax_trace = (  # This is the trace of X'A²X.
        6 * line.coefficients
        - 4 * (end_products + lag_products).trace()
        + 2 * ((first_row * second_row + penultimate_row * last_row).sum() + sums["lag2_products"])
    )
    trace = 2 * (n - 1) - xax.trace()
    trace_of_square = 2 * (3 * n - 4) - 2 * xaax_trace + np.square(xax).sum()
    mean = trace / df
    # With one degree of freedom, d is a constant.
    centred_trace = _replace_if_negligible(trace_of_square - trace * mean, trace_of_square)
    return mean, 2 * centred_trace / (df * (df + 2.0))


def _compute_skewness_and_kurtosis(line: Line, summary: _ResidualSummary) -> tuple[float, float]:
    """Return the skewness and excess kurtosis of the residuals."""
    mean, raw2, raw3, raw4 = (summary.sums[name] / line.n for name in ("r", "rr", "rrr", "rrrr"))
    central2 = _replace_if_negligible(raw2 - mean**2, 1e6 * raw2)
    central3 = raw3 - 3 * mean * raw2 + 2 * mean**3
    central4 = raw4 - 4 * mean * raw3 + 6 * mean**2 * raw2 - 3 * mean**4
    return float(central3 / central2**1.5), float(central4 / central2**2 - 3)


def _check_jarque_bera(line: Line, summary: _ResidualSummary) -> Check:
    """Run the Jarque-Bera test. The effect is √(skewness² + excess kurtosis² / 4)."""
    skewness, kurtosis = _compute_skewness_and_kurtosis(line, summary)
    effect = np.hypot(skewness, kurtosis / 2)
    statistic = line.n * effect**2 / 6
    return _build_check("jarque_bera", statistic, np.exp(-statistic / 2), effect)


def _check_outlier(line: Line, summary: _ResidualSummary) -> Check:
    """Run Bonferroni's test of the maximum studentized residual. The effect is its RSS fraction."""
    if summary.outlier["score"] < 0:
        return Check(np.nan, np.nan, np.nan, False)
    t = float(summary.outlier["studentized"])
    pvalue = np.minimum(line.n * compute_t_pvalue(t, line.df_resid - 1), 1)
    return _build_check("outlier", t, pvalue, summary.outlier["score"])


def _check_leverage(line: Line, summary: _ResidualSummary) -> Check:
    """Check the maximum leverage against its threshold and against 3 times the mean leverage.

    The second condition is needed because all leverages are high at small n.
    """
    max_leverage = float(summary.max_leverage_row["leverage"])
    mean_leverage = (line.n - line.df_resid) / line.n
    is_flagged = max_leverage >= max(THRESHOLDS["leverage"], min(3 * mean_leverage, 1))
    return Check(max_leverage, np.nan, max_leverage, bool(is_flagged))


def _check_cooks_distance(line: Line, summary: _ResidualSummary) -> Check:
    """Check the maximum Cook's distance."""
    max_distance = float(np.fmax.reduce(summary.influential["cooks_distance"], initial=np.nan))
    return Check(max_distance, np.nan, max_distance, max_distance >= THRESHOLDS["cooks_distance"])


@dataclass(frozen=True, repr=False, eq=False)
class CheckResults:
    """The results of all the checks. `Diagnosis` documents them."""

    residual_quantiles: Floats
    quartiles_sampled: bool
    skewness: float
    excess_kurtosis: float
    outlier_row: int | None
    leverage_row: int
    influential: dict[str, Array]
    curvature: Check
    breusch_pagan: Check
    variance_curvature: Check
    autocorrelation: Check
    jarque_bera: Check
    outlier: Check
    leverage: Check
    cooks_distance: Check


def run_checks(line: Line, request: Request) -> CheckResults:
    summary = run(_ResidualReducer(line), request)
    influential = {name: summary.influential[name].copy() for name in _ROW_STATISTICS}
    with np.errstate(all="ignore"):  # An undefined check evaluates to NaN.
        return CheckResults(
            summary.quantiles * math.sqrt(line.ss_residual) + 0.0,
            summary.is_sampled,
            *_compute_skewness_and_kurtosis(line, summary),
            int(summary.outlier["row"]) if summary.outlier["score"] >= 0 else None,
            int(summary.max_leverage_row["row"]),
            influential | {"row": influential["row"].astype(np.int64)},
            curvature=_check_curvature(line, summary),
            breusch_pagan=_check_breusch_pagan(line, summary),
            variance_curvature=_check_variance_curvature(line, summary),
            autocorrelation=_check_autocorrelation(line, summary),
            jarque_bera=_check_jarque_bera(line, summary),
            outlier=_check_outlier(line, summary),
            leverage=_check_leverage(line, summary),
            cooks_distance=_check_cooks_distance(line, summary),
        )


class _ResidualSummary(NamedTuple):
    sums: dict[str, np.float64]  # The sums are NaN for an exact fit.
    end_regressors: Floats  # The shape is (4, 2): v and u of the first two and the last two rows.
    quantiles: Floats  # These are the minimum, quartiles and maximum of r.
    is_sampled: bool
    outlier: np.void  # This row has the maximum absolute studentized residual.
    max_leverage_row: np.void
    influential: Array


class _ResidualAccumulator:
    def __init__(self, n: int, workers: int | None) -> None:
        self.sums, self.buffer, self.workers = Sums(1), ResidualBuffer(n), workers
        self.record = np.empty(0, _RECORD_DTYPE)


class _ResidualReducer(SecondPassReducer[_ResidualAccumulator, _ResidualSummary]):
    needs_order = True

    def __init__(self, line: Line) -> None:
        super().__init__(line, "diagnose")
        require_single_line(line, "diagnose")

    def start(self, request: Request) -> _ResidualAccumulator:
        return _ResidualAccumulator(int(self.line.n), request.workers)

    def add(self, total: _ResidualAccumulator, batch: Batch) -> None:
        def process_span(span_pass: kernel.SecondPass, sums: Sums, rows: range) -> Array:
            record, residuals = kernel.diagnose_rows(
                span_pass, sums.values, rows.start, total.buffer.stride
            )
            total.buffer.add(residuals)
            return record

        records = [total.record.view(float), *self.process_spans(total.sums, batch, process_span)]
        total.record = _merge_records(np.concatenate(records).view(_RECORD_DTYPE))

    def finalize(self, total: _ResidualAccumulator) -> _ResidualSummary:
        second_pass.check_identity_sums(self.line, total.sums.values)
        (record,) = total.record
        sums = {name: record[name] for name in _SUM_NAMES} | {
            "rr": total.sums.values[0, kernel.SUM_RR]
        }
        influential = record["influential"]
        return _ResidualSummary(
            sums if self.line.ss_residual else dict.fromkeys(sums, np.float64("nan")),
            np.concatenate([record["head"], record["tail"]]),
            np.array(
                [record["min_r"], *total.buffer.compute_quartiles(total.workers), record["max_r"]]
            ),
            total.buffer.stride > 1,
            record["outlier"][0],
            record["max_leverage_row"][0],
            influential[influential["score"] >= 0],
        )


def _merge_records(records: Array) -> Array:
    """Merge the records of consecutive spans. The result has length 1, or 0 if no row was used."""
    records = records[~np.isnan(records["first_r"])]
    total: Array = records[:1].copy()
    if not len(records):
        return total
    with np.errstate(all="ignore"):  # If the rows differ from the fit's, `finalize` raises.
        for name in _SUM_NAMES:
            total[name] = records[name].sum()
        total["squared_differences"] += np.square(
            records["first_r"][1:] - records["last_r"][:-1]
        ).sum()
        _add_boundary_products(records, total)
    total["last_r"] = records["last_r"][-1]
    total["min_r"], total["max_r"] = records["min_r"].min(), records["max_r"].max()
    for name in ("outlier", "max_leverage_row", "influential"):
        rows = records[name].ravel()
        total[name] = rows[np.argsort(-rows["score"], kind="stable")[: total[name].size]]
    return total


def _add_boundary_products(records: Array, total: Array) -> None:
    """Add the lagged products of v and u across span boundaries to `total`.

    Also set the head and tail rows of `total`.
    """
    # `is_row` excludes the zero padding in the head and tail of a one-row span.
    is_row = np.ones((len(records), 2), bool)
    is_row[:, 1] = records["n_used"] > 1
    heads, tails = records["head"][is_row], records["tail"][is_row[:, ::-1]]
    padding = np.zeros((2, 2))
    heads, tails = np.concatenate([heads, padding]), np.concatenate([padding, tails])
    starts = np.cumsum(is_row.sum(axis=1))[:-1]
    penultimate_row, last_row = tails[starts], tails[starts + 1]
    first_row, second_row = records["head"][1:, 0], records["head"][1:, 1]
    total["lag1_vv"] += (last_row[:, 0] * first_row[:, 0]).sum()
    total["lag1_vu"] += (last_row * first_row[:, ::-1]).sum()
    total["lag1_uu"] += (last_row[:, 1] * first_row[:, 1]).sum()
    total["lag2_products"] += (penultimate_row * first_row + last_row * second_row).sum()
    total["n_used"], total["head"], total["tail"] = records["n_used"].sum(), heads[:2], tails[-2:]
