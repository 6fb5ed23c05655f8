"""Predictions and intervals for new rows, each from the line of its group and series."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from slrfast._columns.column import Column
from slrfast._columns.names import SeriesNames, to_names
from slrfast._data.align import get_table_column_names
from slrfast._data.batches import Batch
from slrfast._data.method_arguments import (
    convert_optional_floats,
    convert_to_column,
    fill_default_columns,
    require_column_names,
)
from slrfast._data.request import Request
from slrfast._engine import second_pass
from slrfast._engine.run import INVALID_VALUE_FLAGS, Reducer, find_invalid_value, run
from slrfast._inference.model import Line
from slrfast._sources import make_request_from_roles
from slrfast._util.types import Codes, Floats, PerFit

# A PredictFunction computes statistics from a line, x, the new rows' weights and their group
# indices.
type PredictFunction = Callable[[Line, Column, Floats | None, Codes | None], Sequence[PerFit]]
# These are the defaults of nan_policy, workers and progress.
_DEFAULT_OPTIONS = "omit", None, False


def predict_rows(
    line: Line, predict_function: PredictFunction, read_options: tuple[Any, ...], **columns: Any
) -> Sequence[PerFit]:
    """Return the statistics that `predict_function` gives for the new rows in `columns`.

    If only x is passed, it broadcasts against the fits. Otherwise, axis 0 of each result has one
    entry per row. `read_options` is (data, axis, nan_policy, workers, progress).
    """
    data, weights = read_options[0], columns.get("weights")
    column_names = not line.has_row_axis and line.series and get_table_column_names(columns["x"])
    is_table = (
        column_names
        and line.series
        and line.series.has_common_name(SeriesNames(to_names(column_names), None))
    )
    if data is None and columns["x"] is None:
        raise TypeError(
            "x is required unless data is given; got x=None and data=None; pass x, or data= to "
            "use the fit's x column"
        )
    if (
        data is None
        and columns["by"] is None
        and not is_table
        and read_options[2:] == _DEFAULT_OPTIONS
    ):
        x = convert_to_column(line, columns["x"], "x")
        return predict_function(line, x, convert_optional_floats(line, weights, "weights"), None)
    scalar_weight = columns.pop("weights") if isinstance(weights, numbers.Real) else None
    require_column_names(line, data, columns["x"])
    request = make_request_from_roles(fill_default_columns(line, data, **columns), *read_options)
    if data is None and not is_table and not request.is_grouped:
        raise ValueError("nan_policy, workers and progress require data= or by=; got neither")
    if line.min_rows:
        raise ValueError(
            "data and by must be None for a rolling fit, which has one line per row; pass only x, "
            f"in the fit's shape {line.shape}"
        )
    chunk_results = run(_PredictionReducer(line, predict_function, scalar_weight), request)
    if not chunk_results:
        raise ValueError(
            "data must yield at least one table; no rows were read (an iterator, stream or cursor "
            "can be read only once)"
        )
    if len(chunk_results) == 1:
        return list(chunk_results[0])
    return [np.concatenate(arrays) for arrays in zip(*chunk_results, strict=True)]


def compute_fitted_means(
    line: Line, x: Column, _weights: Floats | None, row_groups: Codes | None
) -> Sequence[PerFit]:
    """Return a 1-tuple of the fitted mean at `x`. This is the `PredictFunction` of `predict`."""
    return line.compute_fitted_values(x, row_groups, with_distances=False)[:1]


class _PredictionReducer(Reducer[list[Sequence[Floats]], list[Sequence[Floats]]]):
    name = "a prediction"
    needs_order = True

    def __init__(
        self, line: Line, predict_function: PredictFunction, scalar_weight: object
    ) -> None:
        """`scalar_weight`, unless None, applies to every row in place of a column of weights."""
        self._line, self._predict_function, self._scalar_weight = (
            line,
            predict_function,
            scalar_weight,
        )

    def start(self, request: Request) -> list[Sequence[Floats]]:
        return []

    def add(self, total: list[Sequence[Floats]], batch: Batch) -> None:
        line, row_groups = self._line.align_series(batch.series), None
        second_pass.check_keys(line, batch, "these rows do not match the fit")
        if batch.key_names:
            codes, keys = batch.factorize_keys()
            group_indices = second_pass.find_group_indices(line, keys)
            is_identity = np.array_equal(group_indices, np.arange(len(group_indices)))
            row_groups = codes if is_identity else group_indices[codes]
        for chunk in batch.chunks:
            row_offset = chunk.first_row - batch.chunks[0].first_row
            x, *weights = (
                _move_row_axis_first(column, len(line.series_shape)) for column in chunk.columns
            )
            chunk_groups = (
                None if row_groups is None else row_groups[row_offset : row_offset + chunk.n_rows]
            )
            try:
                new_weights = convert_optional_floats(
                    line, weights[0] if weights else self._scalar_weight, "weights"
                )
                total.append(self._predict_function(line, x, new_weights, chunk_groups))
            except ValueError as error:
                raise find_invalid_value(batch, INVALID_VALUE_FLAGS) or error from None

    def finalize(self, total: list[Sequence[Floats]]) -> list[Sequence[Floats]]:
        return total


def _move_row_axis_first(column: Column, series_ndim: int) -> Column:
    """Return `column` with the row axis first, followed by `series_ndim` axes."""
    if column.values.ndim == 1 and not series_ndim:
        return column
    new_axes = (None,) * (series_ndim + 1 - column.values.ndim)
    return column.convert_to_mask().map_arrays(
        lambda array: np.moveaxis(array, -1, 0)[:, *new_axes]
    )
