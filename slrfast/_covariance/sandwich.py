"""Robust covariance dispatch, and the White and Newey-West estimators. See docs/checks.md."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from slrfast import _kernel as kernel
from slrfast._covariance import clusters, serial
from slrfast._covariance.serial import TimeOrderValidator
from slrfast._data.batches import Batch
from slrfast._data.request import Request
from slrfast._engine import second_pass
from slrfast._engine.run import BlockAssembler, run
from slrfast._engine.second_pass import SecondPassReducer, Sums
from slrfast._inference.formulas import (
    Covariance,
    QuarticCovariance,
    compute_ratio,
    format_count_range,
)
from slrfast._inference.model import Line
from slrfast._state.state import get_field
from slrfast._util.types import Count, Floats, Integers, Statistic, unwrap_scalar

# Each squared residual is divided by this power of (1 - leverage).
_LEVERAGE_POWERS = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}
_MAX_RHO = 0.97  # Andrews and Monahan (1992) cap rho, because recolouring divides by 1 - rho.
_MIDDLE_MATRIX_SUMS = slice(kernel.SUM_AA, kernel.HC_SUMS)


def fit_robust(
    line: Line,
    request: Request,
    kind: str | None,
    cluster: Any,
    lags: int | None,
    prewhiten: bool | None,
    df: str | None,
) -> Line:
    """Return `line` with the robust covariance that the options of `Fit.robust` select."""
    times = request.columns.get("times")
    kind = validate_robust_options(
        kind, cluster=cluster, lags=lags, prewhiten=prewhiten, times=times, df=df
    )
    if kind in clusters.KINDS:
        return clusters.fit_cluster_robust(line, request, cluster, kind, df is None)
    if kind in _LEVERAGE_POWERS:
        covariance = _compute_white_covariance(line, request, kind, df is None)
    elif lags is None and prewhiten is None:
        covariance = _compute_serial_covariance(line, request, kind, df is None)
    else:
        covariance = _compute_newey_west_covariance(
            line, request, lags, prewhiten is None or prewhiten
        )
    return line.replace_covariance(covariance)


def validate_robust_options(
    kind: object,
    *,
    cluster: Any = None,
    lags: int | None = None,
    prewhiten: object = None,
    times: object = None,
    df: object = None,
) -> str:
    """Validate the options of `Fit.robust` without reading rows. Return `kind` in upper case."""
    if df is not None and (not isinstance(df, str) or df != "residual"):
        raise ValueError(f"df must be None or 'residual', not {df!r}")
    if kind is None:
        kind = "HC3" if cluster is None else "CR2"
    if cluster is None and str(kind).upper() not in clusters.KINDS:
        cluster_kinds = " (or 'CR1', 'CR2' or 'CR3' with cluster=)"
        return validate_kind_options(kind, lags, prewhiten, times, cluster_kinds)
    for name, value in (("lags", lags), ("prewhiten", prewhiten), ("times", times)):
        if value is not None:
            raise ValueError(
                f"{name} applies to autocorrelated errors only, so it must be omitted with "
                f"cluster= or a clustered kind; got {name} with kind={kind!r}"
            )
    kind = clusters.validate_kind(kind, " with cluster=")
    if cluster is None:
        raise ValueError(
            f"kind={kind!r} requires cluster=, which gives each row's cluster, but it was omitted"
        )
    return kind


def validate_kind_options(
    kind: object,
    lags: int | None = None,
    prewhiten: object = None,
    times: object = None,
    other_kinds: str = "",
) -> str:
    """Return an HC, HAC or AR1 `kind` in upper case. `other_kinds` extends the error message."""
    if not isinstance(kind, str) or kind.upper() not in (*_LEVERAGE_POWERS, "HAC", "AR1"):
        raise ValueError(
            f"kind must be 'HC0', 'HC1', 'HC2', 'HC3', 'HAC' or 'AR1'{other_kinds}, not {kind!r}"
        )
    for name, value in (("lags", lags), ("prewhiten", prewhiten)):
        if value is not None and kind.upper() != "HAC":
            raise ValueError(f"{name} applies to kind='HAC' only; got kind={kind!r}")
    if times is not None and kind.upper() in _LEVERAGE_POWERS:
        raise ValueError(f"times applies to kind='HAC' and 'AR1' only; got kind={kind!r}")
    if lags is not None:
        if not hasattr(lags, "__index__"):
            raise TypeError(f"lags must be an integer or None, not {type(lags).__name__}")
        if lags < 0:
            raise ValueError(f"lags must be at least 0; got {lags}")
    if not isinstance(prewhiten, bool | np.bool_ | None):
        raise TypeError(f"prewhiten must be True, False or None, not {prewhiten!r}")
    return kind.upper()


def _compute_white_covariance(
    line: Line, request: Request, kind: str, corrects_df: bool
) -> Covariance:
    """Compute White's heteroskedasticity-consistent covariance, HC0 to HC3."""
    power = _LEVERAGE_POWERS[kind]
    total = run(_ScoreReducer(line, power), request)
    sums = np.require(total.reshape(len(total), -1).T, None, ["C", "A"])
    second_pass.check_identity_sums(line, sums)
    covariance = _build_covariance(
        line, sums[:, _MIDDLE_MATRIX_SUMS], line.n if kind == "HC1" else line.df_resid, kind
    )
    return _add_leverage_df(covariance, line, sums) if power and corrects_df else covariance


def _compute_serial_covariance(
    line: Line, request: Request, kind: str, corrects_df: bool
) -> Covariance:
    """Compute the AR1 or default HAC covariance, with its effective degrees of freedom."""
    middle_matrix, *statistics = serial.estimate_covariance(line, request, kind)
    centre_df, slope_df, rho = (
        unwrap_scalar(statistic.reshape(line.shape)) for statistic in statistics
    )
    covariance = dataclasses.replace(
        _build_covariance(line, middle_matrix, line.df_resid, kind), rho=rho
    )
    if not corrects_df:
        return covariance
    covariance = dataclasses.replace(covariance, slope_df=slope_df)
    return serial.SerialCovariance(**vars(covariance), centre_df=centre_df)


class _ScoreReducer(SecondPassReducer[Sums, Floats]):
    """Accumulate White's sums of score products, of shape (sums, *line.shape)."""

    def __init__(self, line: Line, leverage_power: int) -> None:
        super().__init__(line, "robust")
        self._power = leverage_power

    def start(self, request: Request) -> Sums:
        return Sums(self.n_fits, kernel.LEVERAGE_SUMS if self._power else kernel.HC_SUMS)

    def add(self, total: Sums, batch: Batch) -> None:
        power = self._power
        self.process_spans(
            total,
            batch,
            lambda span_pass, sums, _: kernel.add_scores(span_pass, sums.values, power),
        )

    def finalize(self, total: Sums) -> Floats:
        return total.values.T.reshape(total.values.shape[1], *self.line.shape)

    @staticmethod
    def merge(results: Sequence[Floats]) -> Floats:
        return functools.reduce(np.add, results)

    def join(self, results: Sequence[Floats], assemble_blocks: BlockAssembler) -> Floats:
        return assemble_blocks(results)


class _LaggedSums(Sums):
    """Newey-West sums, with the first and last scores (`edges`) for lags across adjacent spans."""

    def __init__(self, windows: Integers) -> None:
        super().__init__(len(windows), kernel.HAC_SUMS)
        self.windows = windows  # Each entry of `windows` is a fit's lag count plus 1.
        self.max_window = int(windows.max(initial=1))
        self.starts = np.concatenate([[0], np.cumsum(windows)]).astype(np.int64)
        self.edges = np.zeros(4 * self.starts[-1])

    @property
    def size(self) -> int:
        return self.values.size + self.edges.size

    def create_empty(self) -> _LaggedSums:
        return _LaggedSums(self.windows)

    def append(self, later_sums: _LaggedSums) -> None:
        kernel.merge_hac_sums(
            self.values, self.edges, later_sums.values, later_sums.edges, self.starts
        )

    def add(self, span_pass: kernel.SecondPass) -> None:
        kernel.add_hac_scores(span_pass, self.values, self.edges, self.starts, self.max_window)


class _LaggedScoreReducer(SecondPassReducer[_LaggedSums, _LaggedSums]):
    needs_order = True

    def __init__(self, line: Line, windows: Integers) -> None:
        super().__init__(line, "robust(kind='HAC')")
        self._windows, self._order_validator = windows, TimeOrderValidator(line)

    def start(self, request: Request) -> _LaggedSums:
        return _LaggedSums(self._windows)

    def add(self, total: _LaggedSums, batch: Batch) -> None:
        self.process_spans(total, batch, lambda span_pass, sums, _: sums.add(span_pass))
        self._order_validator.check_order(batch)

    def finalize(self, total: _LaggedSums) -> _LaggedSums:
        return total


def _compute_newey_west_covariance(
    line: Line, request: Request, requested_lags: int | None, prewhiten: bool
) -> Covariance:
    """Compute the Newey-West covariance. If `requested_lags` is None, derive the lags from n."""
    n = np.ravel(line.n)
    if requested_lags is None:
        # Adding 1e-12 keeps an exact integer, such as 16 at n = 51,200, from rounding down.
        lags = np.floor(4 * (n / 100) ** (2 / 9) + 1e-12).astype(np.int64)
    elif requested_lags >= max(n.max(initial=0), 1):
        raise ValueError(
            f"lags must be less than the row count, {n.max(initial=0)}; got {requested_lags}"
        )
    else:
        lags = np.full(n.shape, operator.index(requested_lags))
    sums = run(_LaggedScoreReducer(line, np.where(lags < n, lags + 1, 1)), request)
    second_pass.check_identity_sums(line, sums.values)
    middle_matrix = sums.values[:, _MIDDLE_MATRIX_SUMS]
    if prewhiten:
        middle_matrix = kernel.compute_prewhitened_sums(
            sums.values, sums.edges, sums.starts, _MAX_RHO
        )
    factor = np.where(lags < n, n / sums.windows, np.nan).reshape(line.shape)
    label = f"HAC ({format_count_range(lags[lags < n], 'lag')}{', prewhitened' * bool(prewhiten)})"
    return _build_covariance(line, middle_matrix, factor, label)


def _build_covariance(
    line: Line, middle_matrix: Floats, variance_factor: Count | Statistic, label: str
) -> Covariance:
    """Build a `Covariance` from the sandwich's `middle_matrix`, of shape (fits, 3).

    Its columns are the centre, cross and slope terms. `variance_factor` times a diagonal term is
    the ratio of the robust variance to the classical one.
    """
    centre_term, cross_term, slope_term = (column.reshape(line.shape) for column in middle_matrix.T)
    with np.errstate(all="ignore"):
        centre_term, slope_term = (
            np.sqrt(np.maximum(variance, 0)) for variance in (centre_term, slope_term)
        )
        has_correlation = (centre_term * slope_term > 0) & line.has_intercept
        return Covariance(
            label,
            unwrap_scalar(
                line.read_statistic(kernel.CENTRE_STDERR) * centre_term * np.sqrt(variance_factor)
            ),
            unwrap_scalar(
                line.read_statistic(kernel.SLOPE_STDERR) * slope_term * np.sqrt(variance_factor)
            ),
            unwrap_scalar(
                np.where(
                    has_correlation, np.clip(cross_term / (centre_term * slope_term), -1, 1), 0.0
                )
            ),
            line.df_resid,
        )


# With z = (v, u) as in src/second_pass/scale.pxi, and c a unit vector for a point of the line,
#     1 / df = Σ (c·z)⁴ + Σ over pairs of different rows of k·k'·(z·z')²,    k = (c·z)² / (1 - h)
# The right side is a quartic in c, so its five coefficients give the df at any x.


def _add_leverage_df(covariance: Covariance, line: Line, sums: Floats) -> QuarticCovariance:
    """Add the degrees of freedom of HC2 or HC3. `sums` has the shape (fits, LEVERAGE_SUMS)."""
    terms = np.empty((5, *line.shape))
    kernel.compute_leverage_quartic(sums, terms.reshape(5, len(sums)))
    np.copyto(terms, np.nan, where=np.isnan(covariance.slope_stderr))
    quartic = tuple(terms if line.shape else terms.tolist())
    values = line.state.values
    std_x = compute_ratio(
        unwrap_scalar(np.sqrt(get_field(values, "sxx"))),
        unwrap_scalar(np.sqrt(get_field(values, "weight"))),
    )
    return QuarticCovariance(
        covariance.kind,
        covariance.centre_stderr,
        covariance.slope_stderr,
        covariance.correlation,
        slope_df=compute_ratio(1.0, quartic[4]),
        std_x=std_x * line.has_intercept,
        quartic=quartic,
    )
