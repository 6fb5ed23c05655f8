"""The summary and the analysis of variance of a fit, as reports."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from slrfast._columns.keys import take_keys, to_public_array
from slrfast._inference.formulas import MIN_SERIAL_ROWS, SERIAL_KINDS
from slrfast._inference.model import Line
from slrfast._report.layout import (
    SIGNIFICANCE_LEGEND,
    Paragraph,
    Report,
    Table,
    TableColumn,
    format_df,
    format_number,
    format_numbers,
    format_p_value,
    format_p_values,
    get_significance_code,
)
from slrfast._state.decay import to_halflife_argument
from slrfast._util.types import Array, Shape

MAX_ROWS = 60  # A longer table shows only its first and last END_ROWS rows.
END_ROWS = 5
TIME_UNIT_NAMES = frozendict(
    ns="nanoseconds",
    us="microseconds",
    ms="milliseconds",
    s="seconds",
    m="minutes",
    h="hours",
    D="days",
    W="weeks",
    Y="years of 365.25 days",
)
_OVERVIEW_STATISTICS = (
    "n",
    "n_missing",
    "slope",
    "slope_stderr",
    "slope_p",
    "intercept",
    "sigma",
    "r2",
)


def build_summary(line: Line, residual_quantiles: Sequence[float] | None = None) -> Report:
    """Format one regression like R's ``summary(lm())``, and many as a truncated table."""
    if line.shape:
        report = _build_overview(line, "Linear regressions", _get_main_statistics, line.to_dict)
    else:
        residual_tables = (
            [] if residual_quantiles is None else [_build_residual_table(line, residual_quantiles)]
        )
        title = build_heading(line, "Linear regression")
        report = Report(
            title, *residual_tables, _build_coefficient_table(line), _build_goodness_of_fit(line)
        )
    if not line.skipped_lines:
        return report
    return report + Report(Paragraph("Left out:", *(f"  {entry}" for entry in line.skipped_lines)))


def build_anova(line: Line) -> Report:
    """Format one regression like R's ``anova(lm())``, and many as a truncated table."""
    if line.shape:
        return _build_overview(
            line,
            "Analyses of variance",
            _get_anova_statistics,
            lambda: line.build_labelled_columns(_get_anova_statistics(line)),
        )
    statistics: dict[str, Any] = {
        "source": [line.labels.x_name, "Residuals"],
        "df": [1, int(line.df_resid)],
        "sum_sq": [line.ss_regression, line.ss_residual],
        "mean_sq": [line.ss_regression, line.sigma**2],
        "f": [line.f, math.nan],
        "p": [line.f_p, math.nan],
    }
    columns = [
        TableColumn("", statistics["source"], left=True),
        TableColumn("Df", map(str, statistics["df"])),
        TableColumn("Sum Sq", format_numbers(statistics["sum_sq"], 5)),
        TableColumn("Mean Sq", format_numbers(statistics["mean_sq"], 5)),
        TableColumn("F value", [format_number(line.f, 5), ""]),
        TableColumn("Pr(>F)", [format_p_value(line.f_p), ""]),
    ]
    return Report(
        build_heading(line, "Analysis of variance"), build_starred_table(columns, statistics)
    )


def _get_term_labels(line: Line) -> dict[str, str]:
    """Return R's label for each coefficient of a fit."""
    intercept = {"intercept": "(Intercept)"} if line.has_intercept and not line.absorbed else {}
    return intercept | {"slope": line.labels.x_name}


def format_keys(keys: Array) -> list[str]:
    """Format group `keys` without truncation, with ``<missing>`` for a missing key."""
    texts = np.datetime_as_string(keys, unit="auto") if keys.dtype.kind == "M" else keys
    return [
        "<missing>" if key is None or key != key else str(text)
        for key, text in zip(keys, texts, strict=True)
    ]


def get_displayed_index(shape: Shape) -> tuple[Array, ...]:
    """Return the NumPy index of the fits that `build_truncated_table` displays."""
    fit_count = math.prod(shape)
    positions = (
        np.r_[:END_ROWS, fit_count - END_ROWS : fit_count]
        if fit_count > MAX_ROWS
        else np.arange(fit_count)
    )
    return np.unravel_index(positions, shape)


def build_truncated_table(
    line: Line,
    get_statistics: Callable[[Line], Mapping[str, Any]],
    get_all_statistics: Callable[[], dict[str, Any]] = dict,
    title: str = "",
) -> Table:
    """Tabulate one fit per row, computing statistics only for the rows that are displayed."""
    fit_count = math.prod(line.shape)
    is_truncated = fit_count > MAX_ROWS
    index = get_displayed_index(line.shape)
    displayed_line = line.select(index)

    def build_column(name: str, cells: list[str], *, left: bool = False) -> TableColumn:
        if is_truncated:
            cells.insert(END_ROWS, "...")
        return TableColumn(name if left else f" {name}", cells, left=left)

    labels, axis_indexes = {}, list(index)
    if line.keys is not None:
        keys = take_keys(line.keys, axis_indexes.pop(0))
        labels = {name: format_keys(to_public_array(key)) for name, key in keys.items()}
    columns = [build_column(name, cells, left=True) for name, cells in labels.items()]
    series = None if line.series is None else line.series.get_display_names()
    names = [] if series is None else [str(series[position]) for position in axis_indexes.pop()]
    if axis_indexes:
        indexes = [str(list(map(int, item))) for item in zip(*axis_indexes, strict=True)]
        columns.append(build_column("", indexes, left=True))
    if series is not None:
        columns.append(build_column("series", names, left=True))
    columns += [
        build_column(name, format_cells(name, values))
        for name, values in get_statistics(displayed_line).items()
    ]
    notes = [f"{2 * END_ROWS} of {fit_count:,} fits shown."] if is_truncated else []
    return Table(columns, figures=get_all_statistics, title=title, notes=notes)


def format_cells(name: str, values: Array) -> list[str]:
    """Format the 1-D `values` of the statistic `name`."""
    # Each fit has its own scale, so a shared number of decimals would only add noise.
    if name.endswith(("_p", "_q")):
        return [_format_exact_p_value(value) for value in values]
    if values.dtype.kind in "iu":
        return [f"{value:,}" for value in values]
    return [format_number(value, 5) for value in values]


def _format_exact_p_value(p: float) -> str:
    """Format a p-value without R's floor of 2e-16, so that fits can be ranked by it."""
    return "< 1e-307" if p < 1e-307 else format_number(p, 3)


def build_heading(line: Line, subject: str, suffix: str = "") -> Paragraph:
    x_name, y_name = line.labels.x_name, line.labels.y_name
    if line.series is not None:
        series_text = f"{line.series.size:,} series"
        x_name, y_name = (
            series_text if line.series.x else x_name,
            series_text if line.series.y else y_name,
        )
    text_lines = [f"{subject} of {y_name} on {x_name}{suffix}"]
    if line.keys:
        text_lines[0] += f", by {', '.join(line.keys)}"
    if len(line.shape) > max(1, (line.keys is not None) + (line.series is not None)):
        text_lines[0] += f", shape {line.shape}"
    if line.labels.weighted:
        text_lines.append("Weighted least squares.")
    if line.absorbed:
        text_lines[0] += f", within {', '.join(line.absorbed)}"
        text_lines.append("Each group has its own intercept. R-squared is that within the groups.")
    if line.labels.halflife:
        halflife = to_halflife_argument(line.labels.halflife)
        halflife_text = halflife if isinstance(halflife, str) else f"{halflife:g} rows"
        text_lines.append(f"Older rows are discounted, with a half-life of {halflife_text}.")
    if not line.has_intercept:
        text_lines.append("The line is forced through the origin.")
    if line.labels.x_kind != "number":
        epoch_suffix = " since 1970-01-01 UTC" if line.labels.x_kind == "datetime" else ""
        unit_name = TIME_UNIT_NAMES[line.labels.time_unit]
        text_lines.append(f"{line.labels.x_name} counts in {unit_name}{epoch_suffix}.")
    if line.covariance_kind:
        rho_suffix = (
            "" if line.shape or math.isnan(line.rho) else f", with rho = {format_number(line.rho)}"
        )
        text_lines.append(f"Robust standard errors: {line.covariance_kind}{rho_suffix}.")
        if not line.shape and math.isnan(line.slope_stderr) and not math.isnan(line.slope):
            text_lines.append(f"They are NaN: {_explain_nan_stderr(line)}.")
    return Paragraph(*text_lines)


def _explain_nan_stderr(line: Line) -> str:
    kind = str(line.covariance_kind)
    if kind in SERIAL_KINDS and line.n < MIN_SERIAL_ROWS:
        return f"{kind} needs at least {MIN_SERIAL_ROWS} rows"
    if not line.df_resid:
        return "there are no residual degrees of freedom"
    if kind.endswith("(1 cluster)"):
        return "they need at least 2 clusters"
    if kind.startswith("CR"):
        return "the slope is undefined without one of the clusters"
    if kind.startswith("HAC ("):
        return "there must be more rows than lags"
    return "one row has leverage 1"


def _build_overview(
    line: Line,
    subject: str,
    get_statistics: Callable[[Line], Mapping[str, Any]],
    get_all_statistics: Callable[[], dict[str, Any]],
) -> Report:
    return Report(
        build_heading(line, subject),
        build_truncated_table(line, get_statistics, get_all_statistics),
    )


def _get_main_statistics(line: Line) -> dict[str, Any]:
    names = [
        name
        for name in _OVERVIEW_STATISTICS
        if name != "intercept" or name in _get_term_labels(line)
    ]
    if _has_adjusted_df(line):
        names.insert(names.index("slope_p"), "slope_df")
    if not np.isnan(line.rho).all():
        names.append("rho")
    return {name: getattr(line, name) for name in names}


def _has_adjusted_df(line: Line) -> bool:
    return line.robust is not None and not np.array_equal(line.slope_df, line.df_resid)


def _get_anova_statistics(line: Line) -> dict[str, Any]:
    return {
        "df_resid": line.df_resid,
        "ss_regression": line.ss_regression,
        "ss_residual": line.ss_residual,
        "ms_residual": line.sigma**2,
        "f": line.f,
        "f_p": line.f_p,
    }


def _format_rounded_numbers(values: Sequence[float], decimals: int) -> list[str]:
    return format_numbers(round(float(value), decimals) for value in values)


def _get_magnitudes(values: Sequence[float]) -> list[float]:
    return [math.log10(abs(value)) for value in values if value and math.isfinite(value)] or [0]


def _build_residual_table(line: Line, quantiles: Sequence[float]) -> Table:
    # Round to five digits of the largest quantile, so that a median of 1e-15 prints as zero.
    cells = _format_rounded_numbers(quantiles, round(5 - max(_get_magnitudes(quantiles))))
    names = ["Min", "1Q", "Median", "3Q", "Max"]
    width = max(map(len, names + cells))
    return Table(
        [TableColumn(name, [cell.rjust(width)]) for name, cell in zip(names, cells, strict=True)],
        figures=lambda: {"quantile": [0, 0.25, 0.5, 0.75, 1], "residual": list(quantiles)},
        title="Weighted Residuals:" if line.labels.weighted else "Residuals:",
    )


def _build_coefficient_table(line: Line) -> Table:
    terms = _get_term_labels(line)
    statistics: dict[str, Any] = {"term": list(terms.values())}
    for name, suffix in (("estimate", ""), ("stderr", "_stderr"), ("t", "_t"), ("p", "_p")):
        statistics[name] = [getattr(line, term + suffix) for term in terms]
    # As in R, estimates and standard errors all use the decimal count of the smallest value.
    values = statistics["estimate"] + statistics["stderr"]
    cells = _format_rounded_numbers(values, max(1, 3 - math.floor(min(_get_magnitudes(values)))))
    columns = [
        TableColumn("", statistics["term"], left=True),
        TableColumn("Estimate", cells[: len(terms)]),
        TableColumn("Std. Error", cells[len(terms) :]),
        TableColumn("t value", _format_rounded_numbers(statistics["t"], 3)),
        TableColumn("Pr(>|t|)", format_p_values(statistics["p"], 3)),
    ]
    if _has_adjusted_df(line):
        statistics["df"] = [getattr(line, f"{term}_df") for term in terms]
        columns.insert(3, TableColumn("df", map(format_df, statistics["df"])))
    return build_starred_table(columns, statistics, "Coefficients:")


def build_starred_table(
    columns: list[TableColumn], statistics: dict[str, Any], title: str = ""
) -> Table:
    markers = [get_significance_code(p_value) for p_value in statistics["p"]]
    return Table(
        [*columns, TableColumn("", markers, left=True)],
        figures=lambda: {name: list(values) for name, values in statistics.items()},
        title=title,
        notes=["---", SIGNIFICANCE_LEGEND] if any(markers) else [],
    )


def _build_goodness_of_fit(line: Line) -> Paragraph:
    row_count_text = f"Rows: {line.n:,}"
    if line.n_missing:
        row_count_text += f" ({line.n_missing:,} more left out for missing values)"
    df = line.df_resid if isinstance(line.df_resid, int) else f"{line.df_resid:.4g}"
    test_df = format_df(line.slope_df) if _has_adjusted_df(line) else df
    degree_noun = "degree" if line.df_resid == 1 else "degrees"
    sigma, r2, adj_r2, f = map(format_number, (line.sigma, line.r2, line.adj_r2, line.f))
    return Paragraph(
        f"Residual standard error: {sigma} on {df} {degree_noun} of freedom",
        f"Multiple R-squared: {r2},  Adjusted R-squared: {adj_r2}",
        f"F-statistic: {f} on 1 and {test_df} DF,  p-value: {format_p_value(line.f_p)}",
        row_count_text,
    )
