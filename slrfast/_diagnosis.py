"""`Diagnosis`: the checks of one regression, and their report."""

import math
import textwrap
from dataclasses import dataclass

from slrfast._diagnostics.checks import SIGNIFICANCE, THRESHOLDS, Check, CheckResults
from slrfast._inference.formulas import SERIAL_KINDS
from slrfast._inference.model import Line
from slrfast._report.layout import (
    Paragraph,
    Report,
    Table,
    TableColumn,
    format_number,
    format_p_value,
)
from slrfast._report.summary import build_summary
lazy from slrfast._fit import Fit

_QUANTILE_NAMES = ("min", "q1", "median", "q3", "max")

_WRAP_WIDTH = 88
_VARIANCE_CHECKS = ("breusch_pagan", "variance_curvature")
_UNEQUAL_VARIANCE_ADVICE = (
    'The variance is unequal: use weights or fit.robust(x, y, kind="HC3"), which is --robust HC3 '
    "in the command."
)
# Each check's name maps to its title, statistic name, violated assumption and advice.
_CHECK_TEXTS = frozendict(
    curvature=(
        "Straight line",
        "t of an added x^2 term",
        "curvature",
        "The relation is curved: try a transformation, which slrfast.ladder or the command "
        "`slrfast ladder` can choose.",
    ),
    breusch_pagan=(
        "Equal variance",
        "Koenker's studentized Breusch-Pagan",
        "a trend in the variance",
        _UNEQUAL_VARIANCE_ADVICE,
    ),
    variance_curvature=(
        "Variance at the ends",
        "White's x^2 term",
        "a different variance there",
        _UNEQUAL_VARIANCE_ADVICE,
    ),
    autocorrelation=(
        "Independence",
        "Durbin-Watson",
        "autocorrelation",
        "The errors are autocorrelated, so the standard errors and p-values above, and those of "
        "the other checks, are unreliable. If the rows are in time order, use "
        'fit.robust(x, y, kind="HAC"), or --robust HAC in the command.',
    ),
    jarque_bera=(
        "Normal errors",
        "Jarque-Bera",
        "errors that are not normal",
        "The errors are not normal: distrust prediction intervals, and with few rows the tests.",
    ),
    outlier=(
        "Outliers",
        "largest studentized residual",
        "an outlier",
        "One row lies too far from the line: check it.",
    ),
    leverage=(
        "Leverage",
        "highest leverage",
        "a row of high leverage",
        "The slope rests on one row, whose x is far from the others.",
    ),
    cooks_distance=(
        "Influence",
        "largest Cook's distance",
        "an influential row",
        "One row moves the line a long way: compare the fit without it.",
    ),
)


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis(CheckResults):
    """The residual diagnostics of a fit. It prints as R's summary, followed by the checks.

    With weights, the residuals here are multiplied by the square roots of their weights, as in R.

    Attributes
    ----------
    fit : Fit
    residual_quantiles : array
        The minimum, the three quartiles and the maximum.
    quartiles_sampled : bool
        True beyond 10 million rows, where the quartiles come from a seeded sample.
    skewness, excess_kurtosis : float
        The shape of the residuals; both are 0 for a normal distribution.
    curvature, breusch_pagan, autocorrelation, jarque_bera : Check
        The tests of a straight line, equal variance, independence and normality.
        `breusch_pagan` is Koenker's studentized form, n·R², which does not assume normal errors.
    variance_curvature : Check
        The test of a variance that increases or decreases towards both ends of x.
    outlier, leverage, cooks_distance : Check
        The most extreme row by studentized residual, by leverage and by Cook's distance.
    outlier_row, leverage_row : int or None
        The 0-based indices, among all input rows, of the `outlier` and `leverage` rows.
    influential : dict of str to array
        Up to five rows, the most influential first: ``row``, ``residual`` (not weighted),
        ``leverage``, ``standardized``, ``studentized`` and ``cooks_distance``.

    Examples
    --------
    >>> import slrfast
    >>> x, y = range(9), [0.1, 0.9, 2.1, 2.9, 9, 5.1, 5.9, 7.1, 7.9]
    >>> diagnosis = slrfast.fit(x, y).diagnose(x, y)
    >>> diagnosis.outlier.flagged, diagnosis.outlier_row
    (True, 4)
    """

    fit: Fit

    @property
    def durbin_watson(self) -> float:
        """Durbin and Watson's statistic: near 2 for independent errors."""
        return self.autocorrelation.statistic

    @property
    def flags(self) -> tuple[str, ...]:
        """The names of the checks that are flagged."""
        return tuple(name for name in THRESHOLDS if getattr(self, name).flagged)

    def summary(self) -> Report:
        """Return a report of the fit's summary, the checks, and the influential rows.

        Examples
        --------
        >>> import slrfast
        >>> x, y = [1, 2, 3, 4], [1, 3, 2, 5]
        >>> "Breusch-Pagan" in str(slrfast.fit(x, y).diagnose(x, y).summary())
        True
        """
        line = self.fit._line
        return build_summary(line, self.residual_quantiles.tolist()) + _build_checks_report(
            line, self
        )

    def to_dict(self) -> dict[str, float]:
        """Return the statistics as Python scalars, by name.

        Examples
        --------
        >>> import slrfast
        >>> x, y = [1, 2, 3, 4], [1, 3, 2, 5]
        >>> round(slrfast.fit(x, y).diagnose(x, y).to_dict()["durbin_watson"], 3)
        3.27
        """
        quantiles = zip(_QUANTILE_NAMES, self.residual_quantiles.tolist(), strict=True)
        statistics: dict[str, float] = {f"residual_{name}": value for name, value in quantiles}
        for name in ("quartiles_sampled", "skewness", "excess_kurtosis"):
            statistics[name] = getattr(self, name)
        for name in THRESHOLDS:
            check = getattr(self, name)
            statistics["durbin_watson" if name == "autocorrelation" else name] = check.statistic
            if name not in ("leverage", "cooks_distance"):
                statistics[f"{name}_p"], statistics[f"{name}_effect"] = check.pvalue, check.effect
            statistics[f"{name}_flagged"] = check.flagged
        return statistics

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def _build_checks_report(line: Line, check_results: CheckResults) -> Report:
    text_lines = [
        f"Checks (flagged if p < {SIGNIFICANCE} and the effect is large enough to matter):"
    ]
    for name in THRESHOLDS:
        text_lines += _format_check(line, check_results, name)
    blocks: list[Paragraph | Table] = [Paragraph(*text_lines)]
    if check_results.quartiles_sampled:
        sampling_note = (
            "The quartiles of the residuals come from a seeded sample; all else is exact."
        )
        blocks.insert(0, Paragraph(sampling_note))
    if len(check_results.influential["row"]):
        blocks.append(_build_influence_table(check_results))
    return Report(*blocks)


def _format_effect(value: float) -> str:
    return format_number(value, 3)


def _format_percent(fraction: float) -> str:
    return f"{_format_effect(100 * abs(fraction))}%"


def _describe_effect(
    line: Line, check_results: CheckResults, check_name: str, effect: float
) -> str:
    """Return a sentence that states the effect size of `check_name` and its threshold."""
    threshold = THRESHOLDS[check_name]
    effect_percent, limit_text = _format_percent(effect), f"(limit {_format_percent(threshold)})"
    x_name = line.labels.x_name
    return {
        "curvature": (
            f"The term removes {effect_percent} of the residual sum of squares {limit_text}."
        ),
        "breusch_pagan": (
            f"The scatter {'grows' if effect > 0 else 'falls'} by about {effect_percent} over one "
            f"standard deviation of {x_name} {limit_text}."
        ),
        "variance_curvature": (
            f"The scatter {'grows' if effect > 0 else 'falls'} towards both ends of {x_name}, "
            f"by about {effect_percent} over one standard deviation of the term {limit_text}."
        ),
        "autocorrelation": (
            f"Neighbouring residuals correlate by {_format_effect(effect)} (limit {threshold})."
        ),
        "jarque_bera": (
            f"Skewness {_format_effect(check_results.skewness)} and excess kurtosis "
            f"{_format_effect(check_results.excess_kurtosis)} make a departure of "
            f"{_format_effect(effect)} (limit {threshold})."
        ),
        "outlier": (
            f"Row {check_results.outlier_row} makes {effect_percent} of the residual sum of "
            f"squares {limit_text}."
        ),
        "leverage": (
            f"Row {check_results.leverage_row} sets {effect_percent} of its own fitted value "
            f"(limit {_format_percent(threshold)}, and three times the mean)."
        ),
        "cooks_distance": f"The limit is {_format_effect(threshold)}.",
    }[check_name]


def _is_robust_to_violation(line: Line, check_name: str) -> bool:
    """Return whether the covariance of `line` is robust to the violation of `check_name`."""
    covariance_kind = line.covariance_kind
    if check_name == "autocorrelation":
        return covariance_kind in SERIAL_KINDS
    return check_name in _VARIANCE_CHECKS and covariance_kind not in (None, "AR1")


def _format_check(line: Line, check_results: CheckResults, check_name: str) -> list[str]:
    """Return the report lines of `check_name`: its status, statistic and interpretation."""
    check_result: Check = getattr(check_results, check_name)
    title, statistic_name, violation, advice = _CHECK_TEXTS[check_name]
    if math.isnan(check_result.statistic):
        reason = "too few distinct values" if line.ss_residual else "no scatter about the line"
        return [f"{title}: not checked ({statistic_name}: {reason})"]
    statistic_text = f"{statistic_name} = {format_number(check_result.statistic)}"
    if not math.isnan(check_result.pvalue):
        pvalue_text = format_p_value(check_result.pvalue, 3)
        statistic_text += (
            f", p {pvalue_text}" if pvalue_text.startswith("<") else f", p = {pvalue_text}"
        )
    status, interpretation = "ok", f"No clear sign of {violation}."
    if check_result.flagged:
        status, interpretation = "FLAGGED", advice
        if check_name in _VARIANCE_CHECKS and check_results.autocorrelation.flagged:
            interpretation = "The variance seems unequal, which HAC robust errors allow for too."
        if _is_robust_to_violation(line, check_name):
            interpretation = "This fit's robust errors allow for that."
            if check_name == "autocorrelation":
                interpretation += " The p-values of the other checks do not, and are unreliable."
        elif check_name == "autocorrelation" and str(line.covariance_kind).startswith("HAC"):
            interpretation = (
                "Newey-West errors allow for that only in long series: leave out lags and "
                "prewhiten. The p-values of the other checks are unreliable."
            )
    elif abs(check_result.effect) >= THRESHOLDS[check_name]:
        interpretation = f"No clear sign of {violation}: over the limit, but not significant."
        if check_name == "leverage":
            interpretation = "High, but not significant: among so few rows, all are high."
    elif check_result.pvalue < SIGNIFICANCE:
        interpretation = "Detectable, but too small to matter."
    explanation = (
        f"{interpretation} {_describe_effect(line, check_results, check_name, check_result.effect)}"
    )
    return [
        f"{title}: {status} ({statistic_text})",
        *textwrap.wrap(
            explanation,
            _WRAP_WIDTH,
            initial_indent="  ",
            subsequent_indent="  ",
            break_on_hyphens=False,
        ),
    ]


def _build_influence_table(check_results: CheckResults) -> Table:
    statistics = check_results.influential
    columns = [
        TableColumn(f" {name}", map(str if name == "row" else format_number, values))
        for name, values in statistics.items()
    ]
    title = "Most influential rows, counted from 0:"
    return Table(columns, figures=lambda: dict(statistics), title=title)
