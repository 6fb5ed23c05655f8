"""The results of `fit` and `merge`, as a text report or as columns."""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from slrfast import Fit, Report, Table
from slrfast._cli.points import Point
from slrfast._fit import get_model
from slrfast._report.frames import DEFAULT_LEVEL, build_table, has_confidence_limit
from slrfast._report.layout import TableColumn, format_numbers
from slrfast._report.summary import (
    build_heading,
    build_truncated_table,
    format_cells,
    get_displayed_index,
)
from slrfast._util.time_units import NANOSECONDS
lazy from slrfast import Diagnosis, InversePrediction
lazy from slrfast._report.frames import to_polars

type Columns = dict[str, Any]  # Each column has one value per fit.
# PointColumns maps "predictions" or "inverse" to the columns of each point.
type PointColumns = dict[str, list[Columns]]

_DEFAULT_DIGITS = 6
_MAX_DIGITS = 16


class FitResults:
    """A fit with the intervals, predictions and tests that the flags request."""

    def __init__(
        self, fit: Fit, options: argparse.Namespace, diagnosis: Diagnosis | None = None
    ) -> None:
        self._fit = fit
        self._diagnosis = diagnosis
        self._statistic_names: Sequence[str] | None = options.columns
        self._adds_intervals = options.level is not None and options.columns is None
        self._level: float = options.level or DEFAULT_LEVEL
        self._x_points: Sequence[Point] = options.predict
        self._y_points: Sequence[Point] = options.inverse
        self._new_row_weight: float | None = options.predict_weight
        self._keeps_native_types = options.format == "parquet"
        self._terms = ("intercept", "slope") if fit.has_intercept else ("slope",)
        self._replicates = None if options.replicates == "mean" else options.replicates or 1
        lacks_weight = fit.weighted and self._new_row_weight is None
        if self._y_points and self._replicates and lacks_weight:
            raise ValueError(
                "--inverse requires the weight of the observation after a weighted fit; add "
                "--predict-weight W, or --replicates mean to invert the mean of y"
            )
        self._comparison = fit.compare() if options.compare else None
        # A new row's variance is sigma² / weight, which assumes the classical covariance.
        self._has_prediction_interval = fit.covariance_kind is None and not lacks_weight

    def compute_columns(self) -> tuple[Columns, PointColumns]:
        """Return the statistics of each fit, and those at each point of --predict and --inverse."""
        fit = self._fit
        extra_columns: Columns = {}
        if self._adds_intervals:
            extra_columns["conf_level"] = np.full(fit.shape, self._level)
            extra_columns |= self._compute_intervals(fit)
        if self._diagnosis is not None:
            extra_columns |= {name: [value] for name, value in self._diagnosis.to_dict().items()}
        extra_columns |= self._get_comparison_columns()
        points: PointColumns = {}
        if self._x_points:
            points["predictions"] = [
                self._get_x_columns(point) | self._compute_prediction(point, fit)
                for point in self._x_points
            ]
        if self._y_points:
            points["inverse"] = list(map(self._compute_inverse_columns, self._y_points))
        reserved_names = {*extra_columns, *points}
        reserved_names.update(*(columns_by_point[0] for columns_by_point in points.values()))
        line, names = get_model(fit), self._statistic_names
        level = self._level if has_confidence_limit(names or ()) else DEFAULT_LEVEL
        columns: Columns = build_table(line, names, level, reserved_names)
        # Only Parquet can store the key types that to_polars restores, such as time zones.
        if self._keeps_native_types:
            columns = to_polars(line, columns).to_dict()
        return columns | extra_columns, points

    def format_text(self) -> str:
        """Return the summary or the statistics of --columns, then any predictions and tests."""
        fit, names = self._fit, self._statistic_names
        percent = f"{100 * self._level:.10g}%"
        interval_title = f"{percent} confidence intervals:"
        prediction_title = f"Predictions, with {percent} intervals"
        if names is not None:
            title = f"With {interval_title}" if has_confidence_limit(names) else ""
            tables = [self._build_statistics_table(names, title)]
        elif fit.shape:
            tables = [_build_truncated_table(fit, self._compute_intervals, interval_title)]
        else:
            tables = [self._build_interval_table(interval_title)]
        if fit.shape:
            tables += [
                _build_truncated_table(
                    fit,
                    functools.partial(self._compute_prediction, point),
                    f"{prediction_title}, at {_format_point(point, fit)}:",
                )
                for point in self._x_points
            ]
        elif self._x_points:
            tables.append(self._build_prediction_table(f"{prediction_title}:"))
        summary: Report | Diagnosis
        if self._diagnosis is not None:
            summary = self._diagnosis
        elif names is None:
            summary = fit.summary()
        else:
            subject = "Linear regressions" if fit.shape else "Linear regression"
            summary = Report(build_heading(get_model(fit), subject))
        sections: list[object] = [summary, Report(*tables)]
        if notes := self._list_notes(is_truncated=bool(tables[0].notes)):
            sections.append("\n".join(notes))
        if self._y_points:
            y_values = np.array([point.y_value for point in self._y_points])
            sections.append(self._compute_inverse(y_values.reshape(-1, *[1] * len(fit.shape))))
        if self._comparison is not None:
            sections.append(self._comparison)
        return "\n\n".join(map(str, sections)) + "\n"

    def _list_notes(self, *, is_truncated: bool) -> list[str]:
        notes = []
        is_classical = self._fit.covariance_kind is None
        if self._x_points and is_classical and not self._has_prediction_interval:
            notes.append("For the interval of a new row, give its weight with --predict-weight.")
        if is_truncated:
            notes.append("--format csv, json or parquet gives every fit.")
        return notes

    def _get_comparison_columns(self) -> Columns:
        """Return the F tests of --compare, with each series' values repeated for all its groups."""
        if self._comparison is None:
            return {}
        table, shape = self._comparison.to_dict(), self._fit.shape
        columns = {}
        for test in dict.fromkeys(table["test"]):
            for name in ("statistic", "df_numerator", "df_denominator", "pvalue"):
                values_by_series = table[name][table["test"] == test].reshape(shape[1:])
                columns[f"{test}_{name}"] = np.broadcast_to(values_by_series, shape)
        return columns

    def _compute_inverse(self, y: object) -> InversePrediction:
        weight = None if self._replicates is None else self._new_row_weight
        return self._fit.inverse(y, level=self._level, replicates=self._replicates, weights=weight)

    def _compute_inverse_columns(self, point: Point) -> Columns:
        fit, inverse = self._fit, self._compute_inverse(point.y_value)
        columns = {"estimate": inverse.estimate, "low": inverse.low, "high": inverse.high}
        if fit.x_kind == "timedelta":  # Express durations in `time_unit`, as in --predict.
            unit = np.timedelta64(NANOSECONDS[fit.time_unit], "ns")
            if fit.time_unit != "ns":  # A division in nanoseconds would overflow past 292 years.
                unit = unit.astype("m8[us]")
            columns = {name: durations / unit for name, durations in columns.items()}
        return (
            self._get_point_text_column(point) | {"y": np.full(fit.shape, point.y_value)} | columns
        )

    def _get_point_text_column(self, point: Point) -> Columns:
        """Return the column "at", with the text of `point`, if its axis is transformed."""
        return {"at": np.full(self._fit.shape, point.text)} if point.is_transformed else {}

    def _get_x_columns(self, point: Point) -> Columns:
        fit = self._fit
        is_native_date = self._keeps_native_types and fit.x_kind == "datetime"
        x = point.get_x_value(fit) if is_native_date else point.get_label(fit)
        return self._get_point_text_column(point) | {"x": np.full(fit.shape, x)}

    def _compute_intervals(self, fit: Fit) -> Columns:
        names = [f"{term}_{side}" for term in self._terms for side in ("low", "high")]
        return get_model(fit).compute_statistics(names, self._level)

    def _compute_prediction(self, point: Point, fit: Fit) -> Columns:
        x = point.get_x_value(fit)
        mean_interval = fit.mean_interval(x, level=self._level)
        columns = {
            "estimate": mean_interval.estimate,
            "stderr": mean_interval.stderr,
            "mean_low": mean_interval.low,
            "mean_high": mean_interval.high,
        }
        if self._has_prediction_interval:
            prediction = fit.prediction_interval(x, level=self._level, weights=self._new_row_weight)
            columns |= {"prediction_low": prediction.low, "prediction_high": prediction.high}
        return columns

    def _build_statistics_table(self, names: Sequence[str], title: str) -> Table:
        """Tabulate the statistics `names`, with one row per fit."""
        line = get_model(self._fit)
        # All fits are computed, displayed or not, because `slope_q` depends on every p-value.
        statistics = line.compute_statistics(names, self._level)
        if line.shape:
            index = get_displayed_index(line.shape)
            displayed_statistics = {name: values[index] for name, values in statistics.items()}
            return build_truncated_table(line, lambda _: displayed_statistics, title=title)
        cells = {name: format_cells(name, values.ravel())[0] for name, values in statistics.items()}
        for term in self._terms:
            term_names = [name for name in names if name in (term, f"{term}_low", f"{term}_high")]
            texts = _format_bounds([statistics[name].item() for name in term_names])
            cells.update(zip(term_names, texts, strict=True))
        return Table([TableColumn(f" {name}", [cell]) for name, cell in cells.items()], title=title)

    def _build_interval_table(self, title: str) -> Table:
        bounds = self._compute_intervals(self._fit)
        cells = [
            _format_bounds([bounds[f"{term}_low"], bounds[f"{term}_high"]]) for term in self._terms
        ]
        columns = [TableColumn("", self._fit.summary().to_dict()["term"], left=True)]
        columns += map(TableColumn, (" low", " high"), zip(*cells, strict=True), strict=False)
        return Table(columns, title=title)

    def _build_prediction_table(self, title: str) -> Table:
        predictions = [self._compute_prediction(point, self._fit) for point in self._x_points]
        names = [name for name in predictions[0] if name != "stderr"]
        cells = [_format_bounds([prediction[name] for name in names]) for prediction in predictions]
        if self._x_points[0].is_transformed:
            columns = [TableColumn("at", [point.text for point in self._x_points], left=True)]
        else:
            labels = [str(point.get_label(self._fit)) for point in self._x_points]
            columns = [TableColumn(self._fit.x_name, labels)]
        columns += map(
            TableColumn, (f" {name}" for name in names), zip(*cells, strict=True), strict=False
        )
        return Table(columns, title=title)


def _format_point(point: Point, fit: Fit) -> str:
    return point.text if point.is_transformed else f"{fit.x_name} = {point.get_label(fit)}"


def _build_truncated_table(
    fit: Fit, compute_columns: Callable[[Fit], Columns], title: str
) -> Table:
    """Tabulate many fits, calling `compute_columns` only for those that are displayed."""
    return build_truncated_table(
        get_model(fit), lambda line: compute_columns(Fit(line)), title=title
    )


def _format_bounds(bounds: list[float]) -> list[str]:
    """Format `bounds` with one more significant digit than is needed to distinguish them."""
    for digits in range(_DEFAULT_DIGITS, _MAX_DIGITS):
        if len(set(format_numbers(bounds, digits - 1))) >= len(set(map(str, bounds))):
            break
    else:
        digits = _DEFAULT_DIGITS  # The values differ only by rounding error.
    return format_numbers(bounds, digits)
