"""The results of `Fit.compare`, `Fit.lack_of_fit`, `Fit.inverse` and `ladder`, as reports."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from slrfast._inference.group_models import FTest, SumOfSquares
from slrfast._inference.inverse import Crossings
from slrfast._inference.model import Line
from slrfast._report.layout import (
    Paragraph,
    Report,
    Table,
    TableColumn,
    format_df,
    format_number,
    format_numbers,
    format_p_value,
)
from slrfast._report.summary import (
    END_ROWS,
    MAX_ROWS,
    build_heading,
    build_starred_table,
    format_keys,
    get_displayed_index,
)
from slrfast._util.types import Array, PerFit, unwrap_scalar

_HYPOTHESES = frozendict(
    slopes="Equal slopes",
    slopes_welch="Equal slopes, unequal variances (Welch)",
    intercepts="Equal intercepts, if the slopes are equal",
    lines="One line for all",
)

_MAX_LADDER_ROWS = 10


class _ReportMixin:
    """A result whose text and HTML representations come from `_build_report`."""

    def _build_report(self) -> Report:
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self._build_report())

    def _repr_html_(self) -> str:
        return self._build_report()._repr_html_()


class Comparison(_ReportMixin):
    """Whether groups share a slope, an intercept or a whole line. `Fit.compare` returns it.

    Attributes
    ----------
    slopes : FTest
        The test of equal slopes, with a separate intercept per group.
    intercepts : FTest
        The test of equal intercepts, given that the slopes are equal.
    lines : FTest
        The test of one line for all groups.
    slopes_welch : FTest
        The test of equal slopes, with a separate intercept and error variance per group.

    Examples
    --------
    >>> import slrfast
    >>> fit = slrfast.fit([1, 2, 3, 1, 2, 3], [1, 3, 4, 2, 5, 9], by=list("aaabbb"))
    >>> round(fit.compare().slopes.pvalue, 4)
    0.0392
    """

    def __init__(self, merged_line: Line, by: tuple[str, ...], tests: Mapping[str, FTest]) -> None:
        self._line, self._by = merged_line, by
        self.slopes, self.slopes_welch = tests["slopes"], tests["slopes_welch"]
        self.intercepts, self.lines = tests["intercepts"], tests["lines"]

    def to_dict(self) -> dict[str, Array]:
        """Return the tests as columns, with one row for each test of each series.

        Examples
        --------
        >>> import slrfast
        >>> fit = slrfast.fit([1, 2, 3, 1, 2, 3], [1, 3, 4, 2, 5, 9], by=list("aaabbb"))
        >>> list(fit.compare().to_dict())
        ['test', 'statistic', 'df_numerator', 'df_denominator', 'pvalue']
        """
        tests = [_get_test_statistics(getattr(self, name)) for name in _HYPOTHESES]
        statistics = {name: np.stack([test[name] for test in tests], -1) for name in tests[0]}
        fit_indexes, names = np.broadcast_arrays(
            _get_fit_indexes(self._line)[..., None], list(_HYPOTHESES)
        )
        return _add_label_columns(self._line, fit_indexes, {"test": names} | statistics)

    def _build_report(self) -> Report:
        line, statistics = self._line, self.to_dict()
        title = build_heading(line, "Comparison of lines", f", by {', '.join(self._by)}")
        if line.shape:
            return Report(
                title,
                _build_long_table(
                    line, np.repeat(_get_fit_indexes(line), len(_HYPOTHESES)), statistics, 5
                ),
            )
        names = [name for name in _HYPOTHESES if line.has_intercept or name.startswith("slopes")]
        tests = [getattr(self, name) for name in names]
        columns = [
            TableColumn("Null hypothesis", [_HYPOTHESES[name] for name in names], left=True),
            TableColumn("F value", [format_number(test.statistic, 5) for test in tests]),
            TableColumn("Num Df", [format_df(test.df[0]) for test in tests]),
            TableColumn("Den Df", [format_df(test.df[1]) for test in tests]),
            TableColumn("Pr(>F)", [format_p_value(test.pvalue) for test in tests]),
        ]
        return Report(title, build_starred_table(columns, {"p": [test.pvalue for test in tests]}))


class LackOfFit(_ReportMixin):
    """The F test of a line against the pure error at repeated x. `Fit.lack_of_fit` returns it.

    Attributes
    ----------
    statistic, pvalue : float or array
    df : tuple
        The degrees of freedom of the lack of fit and of the pure error.
    ss_lack_of_fit, ss_pure_error : float or array
        The two parts of the fit's ``ss_residual``.

    Examples
    --------
    >>> import slrfast
    >>> x, y = [1, 1, 2, 2, 3, 3], [1, 2, 6, 7, 7, 8]
    >>> test = slrfast.fit(x, y).lack_of_fit(x, y)
    >>> round(test.statistic, 3), test.df
    (10.667, (1, 3))
    """

    def __init__(
        self, line: Line, test: FTest, lack_of_fit: SumOfSquares, pure_error: SumOfSquares
    ) -> None:
        self._line = line
        self.statistic, self.df, self.pvalue = test
        self.ss_lack_of_fit: PerFit = unwrap_scalar(lack_of_fit.total)
        self.ss_pure_error: PerFit = unwrap_scalar(pure_error.total)

    def to_dict(self) -> dict[str, Array]:
        """Return the keys and statistics as columns, with one row for each fit.

        Examples
        --------
        >>> import slrfast
        >>> x, y = [1, 1, 2, 2, 3, 3], [1, 2, 6, 7, 7, 8]
        >>> slrfast.fit(x, y).lack_of_fit(x, y).to_dict()["ss_pure_error"]
        array([1.5])
        """
        sums = {"ss_lack_of_fit": self.ss_lack_of_fit, "ss_pure_error": self.ss_pure_error}
        test = _get_test_statistics(FTest(self.statistic, self.df, self.pvalue))
        return self._line.build_labelled_columns(sums | test)

    def _build_report(self) -> Report:
        line = self._line
        title = build_heading(line, "Lack of fit")
        if line.shape:
            return Report(title, _build_long_table(line, _get_fit_indexes(line), self.to_dict(), 6))
        sums = [self.ss_lack_of_fit, self.ss_pure_error]
        columns = [
            TableColumn("", ["Lack of fit", "Pure error"], left=True),
            TableColumn("Df", map(format_df, self.df)),
            TableColumn("Sum Sq", format_numbers(sums, 5)),
            TableColumn("Mean Sq", format_numbers(np.divide(sums, self.df), 5)),
            TableColumn("F value", [format_number(self.statistic, 5), ""]),
            TableColumn("Pr(>F)", [format_p_value(self.pvalue), ""]),
        ]
        return Report(title, build_starred_table(columns, {"p": [self.pvalue, np.nan]}))


class InversePrediction(_ReportMixin):
    """The x at which a line has a given y, with Fieller's interval. `Fit.inverse` returns it.

    Attributes
    ----------
    estimate, low, high : scalar or array
        Dates or durations if the fit's x is. Where the slope is not significant at the level of
        the interval, the interval is unbounded: `low` and `high` are -inf and inf, or NaT.

    Examples
    --------
    >>> import slrfast
    >>> result = slrfast.fit([0, 1, 2, 3, 4], [0.1, 1.9, 4.1, 5.9, 8.0]).inverse(5)
    >>> round(result.estimate, 3), round(result.low, 3), round(result.high, 3)
    (2.505, 2.311, 2.702)
    """

    def __init__(self, line: Line, crossings: Crossings, level: float, is_of_mean: bool) -> None:
        self._line, self._crossings = line, crossings
        self._level, self._is_of_mean = level, is_of_mean
        self.estimate, self.low, self.high = map(_to_scalar_or_array, crossings[2:])

    def to_dict(self) -> dict[str, Array]:
        """Return the keys, y, the estimate and its bounds as columns, in C order.

        Examples
        --------
        >>> import slrfast
        >>> list(slrfast.fit([1, 2, 3, 4], [1, 3, 2, 5]).inverse([2, 3]).to_dict())
        ['y', 'estimate', 'low', 'high']
        """
        statistics = self._crossings._asdict()
        return _add_label_columns(self._line, statistics.pop("fits"), statistics)

    def _build_report(self) -> Report:
        labels = self._line.labels
        y = "y" if labels.series and labels.series.y else labels.y_name
        target_text = (
            f"at each given mean of {y}" if self._is_of_mean else f"from new observations of {y}"
        )
        notes = [
            f"Estimated {labels.x_name} {target_text}, "
            f"with Fieller's {100 * self._level:g}% interval."
        ]
        columns = self.to_dict()
        y_heading = y if y not in columns else "y"
        columns = {y_heading if name == "y" else name: values for name, values in columns.items()}
        fit_indexes, _, estimate, _, high = self._crossings
        if (np.isinf(high) | (np.isnan(high) & ~np.isnan(estimate))).any():
            notes.append("An interval has no bounds where the slope is not significant.")
        return Report(
            build_heading(self._line, "Inverse prediction from the line"),
            _build_long_table(
                self._line, fit_indexes, columns, 4, _count_interval_digits(self._crossings)
            ),
            Paragraph(*notes),
        )


def _to_scalar_or_array(values: Array) -> PerFit:
    return values[()] if values.dtype.kind in "Mm" else unwrap_scalar(values)


def _count_interval_digits(crossings: Crossings) -> int:
    """Return the number of significant digits needed to distinguish `low` from `high`."""
    if crossings.low.dtype.kind != "f":
        return 5
    with np.errstate(all="ignore"):
        log10_ratios = np.log10(np.abs(crossings.estimate) / (crossings.high - crossings.low))
    return min(int(np.max(log10_ratios, where=np.isfinite(log10_ratios), initial=1)) + 4, 17)


def _get_test_statistics(test: FTest) -> dict[str, PerFit]:
    return {
        "statistic": test.statistic,
        "df_numerator": test.df[0],
        "df_denominator": test.df[1],
        "pvalue": test.pvalue,
    }


def _get_fit_indexes(line: Line) -> Array:
    return np.arange(np.prod(line.shape, dtype=int)).reshape(line.shape)


def _add_label_columns(
    line: Line, fit_indexes: Array, statistics: Mapping[str, Any]
) -> dict[str, Array]:
    """Prepend the fits' labels to `statistics`. `fit_indexes` has each row's flat fit index."""
    labels = line.build_labelled_columns(dict.fromkeys(statistics, ()))
    label_columns = {
        name: keys[fit_indexes.ravel()] for name, keys in labels.items() if name not in statistics
    }
    return label_columns | {name: np.array(values).ravel() for name, values in statistics.items()}


def _build_long_table(
    line: Line, fit_indexes: Array, columns: dict[str, Array], statistic_count: int, digits: int = 5
) -> Table:
    """Tabulate `columns`, of which the last `statistic_count` are statistics and the rest labels.

    Above MAX_ROWS rows, only the first and last END_ROWS are displayed.
    """
    names = list(columns)
    row_count = len(columns[names[-1]])
    is_truncated = row_count > MAX_ROWS
    row_indexes = get_displayed_index((row_count,))[0]
    cells = {name: format_keys(columns[name][row_indexes]) for name in names[:-statistic_count]}
    if len(line.series_shape) > (line.series is not None):  # At least one series axis has no names.
        axis_indexes = np.unravel_index(fit_indexes.flat[row_indexes], line.shape)[
            line.keys is not None :
        ]
        cells[""] = [str(index) for index in np.transpose(axis_indexes).tolist()]
    label_count = len(cells)
    cells |= {
        name: _format_cells(name, columns[name][row_indexes], digits)
        for name in names[-statistic_count:]
    }
    table_columns = []
    for column_index, (name, texts) in enumerate(cells.items()):
        if is_truncated:
            texts.insert(END_ROWS, "...")
        is_text = column_index < label_count or name == "test"
        table_columns.append(TableColumn(name if is_text else f" {name}", texts, left=is_text))
    return Table(
        table_columns,
        notes=[f"{len(row_indexes)} of {row_count:,} rows shown."] if is_truncated else [],
    )


def _format_cells(name: str, values: Array, digits: int) -> list[str]:
    if name in ("df_numerator", "df_denominator"):
        return list(map(format_df, values))
    if values.dtype.kind != "f":
        return list(map(str, values))
    if name == "pvalue":
        return [format_p_value(value, 3) for value in values]
    return [format_number(value, digits) for value in values]


def build_ladder_report(
    untransformed_line: Line, statistics: dict[str, Array], notes: list[str]
) -> Report:
    """Tabulate the best `_MAX_LADDER_ROWS` pairs of powers and the untransformed pair."""
    is_untransformed = (statistics["x_power"] == 1) & (statistics["y_power"] == 1)
    displayed_indexes = np.flatnonzero(
        is_untransformed | (np.arange(len(is_untransformed)) < _MAX_LADDER_ROWS)
    )
    if len(displayed_indexes) < len(is_untransformed):
        notes = [f"{len(displayed_indexes)} of {len(is_untransformed)} pairs are shown.", *notes]

    def build_numeric_column(
        heading: str, name: str, format_value: Callable[[float], str] = format_number
    ) -> TableColumn:
        return TableColumn(heading, map(format_value, statistics[name][displayed_indexes]))

    columns = [
        TableColumn("Rank", map(str, displayed_indexes + 1)),
        *(TableColumn(name, statistics[name][displayed_indexes], left=True) for name in ("x", "y")),
        build_numeric_column("Log-lik", "loglik", "{:.2f}".format),
        build_numeric_column("Delta", "behind", "{:.2f}".format),
        build_numeric_column("Intercept", "intercept"),
        build_numeric_column("Slope", "slope"),
        build_numeric_column("R-squared", "r2", "{:.4f}".format),
        TableColumn(
            "", np.where(is_untransformed[displayed_indexes], "untransformed", ""), left=True
        ),
    ]
    missing_note = (
        f" ({untransformed_line.n_missing:,} left out as missing)"
        if untransformed_line.n_missing
        else ""
    )
    x_name, y_name = untransformed_line.labels.x_name, untransformed_line.labels.y_name
    heading = Paragraph(
        f"Ladder of powers for {y_name} on {x_name}: {untransformed_line.n:,} rows{missing_note}",
        f"Ranked by the log-likelihood of untransformed {y_name}.",
        "Delta is the best log-likelihood minus this one. Below 3, it is weak evidence.",
    )
    table = Table(
        columns,
        figures=lambda: {name: values.copy() for name, values in statistics.items()},
        notes=notes,
    )
    return Report(heading, table)
