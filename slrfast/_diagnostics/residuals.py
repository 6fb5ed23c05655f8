"""Residuals and influence statistics for each row, and the quartiles of the residuals."""

import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slrfast import _kernel as kernel
from slrfast._data.batches import Batch
from slrfast._data.request import Request
from slrfast._engine import second_pass
from slrfast._engine.run import run
from slrfast._engine.second_pass import SecondPassReducer, SpanPass, Sums
from slrfast._inference.model import Line
from slrfast._util import parallel
from slrfast._util.types import Array, Floats

MAX_EXACT_ROWS = 10_000_000
_MAX_SAMPLE_SIZE = 2_000_000  # Above MAX_EXACT_ROWS, the quartiles come from a sample.
_BRACKET_SAMPLE_SIZE = 1 << 16
_BRACKET_STDERRS = 4  # This is a bracket's half-width, in standard errors of a sample quartile.
_VALUES_PER_TASK = 1 << 17
_QUARTILE_LEVELS = np.array([0.25, 0.5, 0.75])


class Influence(NamedTuple):
    """Leverage, scaled residuals and Cook's distance for each row. Omitted rows are NaN.

    Attributes
    ----------
    leverage : array
        The row's entry on the diagonal of the hat matrix, from 0 to 1.
    standardized : array
        The residual over its standard error, as R's ``rstandard``.
    studentized : array
        `standardized` with sigma estimated from the other rows, as R's ``rstudent``.
    cooks_distance : array
        The scaled change in the fitted values if the row is deleted.

    Examples
    --------
    >>> import slrfast
    >>> x, y = [1, 2, 3, 4], [1, 3, 2, 5]
    >>> slrfast.fit(x, y).influence(x, y).cooks_distance.round(3)
    array([0.029, 0.145, 0.383, 1.037])
    """

    leverage: Floats
    standardized: Floats
    studentized: Floats
    cooks_distance: Floats


class _RowOutput:
    def __init__(self, n_fits: int, request: Request) -> None:
        self.sums = Sums(n_fits)
        self.parts: list[Floats] = []  # Each part has the shape (statistics, *series, rows).
        self.axis, self.has_table = request.axis, request.data is not None


class _RowStatisticReducer(SecondPassReducer[_RowOutput, tuple[Sums, list[Floats]]]):
    """Compute per-row statistics, each in the shape of the input."""

    needs_order = True

    def __init__(self, line: Line, name: str, statistic_codes: Sequence[int]) -> None:
        super().__init__(line, name)
        self._statistic_codes = np.array(statistic_codes, np.int32)
        self.allows_unknown_groups = name == "residuals"

    def start(self, request: Request) -> _RowOutput:
        return _RowOutput(self.n_fits, request)

    def add(self, total: _RowOutput, batch: Batch) -> None:
        if not batch.n_rows:
            return
        if not total.parts:  # The output follows the order of the input's series.
            self.set_line(self.line.align_series(batch.series))
            total.sums = Sums(self.n_fits)
        statistic_count, series_count, first_row = (
            len(self._statistic_codes),
            math.prod(batch.shape),
            batch.chunks[0].first_row,
        )
        # A grouped batch is processed one series at a time.
        output_count = series_count if batch.key_names else 1
        outputs = np.empty(
            (output_count, statistic_count, series_count // max(output_count, 1), batch.n_rows)
        )

        def write_span(span_pass: SpanPass, sums: Sums, rows: range) -> None:
            kernel.write_row_statistics(
                span_pass,
                sums.values,
                self._statistic_codes,
                outputs[span_pass.series],
                rows.start - first_row,
            )

        self.process_spans(total.sums, batch, write_span)
        total.parts.append(
            outputs.swapaxes(0, 1).reshape(statistic_count, *batch.shape, batch.n_rows)
        )
        total.axis = batch.axis

    def finalize(self, total: _RowOutput) -> tuple[Sums, list[Floats]]:
        parts = total.parts
        if not parts:
            if total.has_table and np.any(self.line.n):
                raise ValueError(second_pass.NO_ROWS_MESSAGE)
            series_shape = self.line.series_shape
            parts = [np.empty((len(self._statistic_codes), *series_shape, 0))]
        statistics = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)
        return total.sums, list(
            statistics if statistics.ndim == 2 else np.moveaxis(statistics, -1, total.axis + 1)
        )


def compute_residuals(line: Line, request: Request) -> Floats:
    return run(_RowStatisticReducer(line, "residuals", [kernel.RESIDUAL]), request)[1][0]


def compute_influence(line: Line, request: Request) -> Influence:
    statistic_codes = [
        kernel.LEVERAGE,
        kernel.STANDARDIZED,
        kernel.STUDENTIZED,
        kernel.COOKS_DISTANCE,
    ]
    reducer = _RowStatisticReducer(line, "influence", statistic_codes)
    sums, values = run(reducer, request)
    second_pass.check_identity_sums(reducer.line, sums.values)
    return Influence(*values)


class ResidualBuffer:
    """A thread-safe buffer for the `n` residuals of a fit, or a 1-in-`stride` sample of them."""

    def __init__(self, n: int) -> None:
        self.stride = 1 if n <= MAX_EXACT_ROWS else -(-n // _MAX_SAMPLE_SIZE)
        self._values = np.empty(min(n, MAX_EXACT_ROWS))
        self._count = 0
        self._lock = threading.Lock()

    def add(self, values: Floats) -> None:
        with self._lock:
            start = self._count
            # The buffer overflows only if the rows differ from the fit's, which raises later.
            self._count = stop = min(start + len(values), len(self._values))
        self._values[start:stop] = values[: stop - start]

    def compute_quartiles(self, workers: int | None) -> Floats:
        """Return the three quartiles, linearly interpolated as in R and NumPy."""
        values = self._values[: self._count]
        fractional_ranks = _QUARTILE_LEVELS * (len(values) - 1)
        ranks = np.stack([np.floor(fractional_ranks), np.ceil(fractional_ranks)]).astype(np.int64)
        order_statistics = (
            _select_in_brackets(values, ranks, workers)
            if len(values) > 4 * _BRACKET_SAMPLE_SIZE
            else None
        )
        if order_statistics is None:
            values.sort()
            order_statistics = values[ranks]
        quartiles: Floats = order_statistics[0] + (fractional_ranks - ranks[0]) * (
            order_statistics[1] - order_statistics[0]
        )
        return quartiles


def _select_in_brackets(values: Floats, ranks: Array, workers: int | None) -> Floats | None:
    """Return the order statistics at `ranks`, of shape (2, 3), without sorting all of `values`.

    Only the values in brackets around a sample's quartiles are sorted. The result is None in the
    rare case that a rank is outside its bracket.
    """
    sample = np.sort(
        values[np.random.default_rng(0).integers(len(values), size=_BRACKET_SAMPLE_SIZE)]
    )
    sample_ranks, half_width = (
        (_QUARTILE_LEVELS * _BRACKET_SAMPLE_SIZE).astype(int),
        int(_BRACKET_STDERRS * math.sqrt(_BRACKET_SAMPLE_SIZE) / 2),
    )
    lower_bounds, upper_bounds = (
        sample[sample_ranks - half_width],
        sample[sample_ranks + half_width],
    )
    parts = parallel.run_tasks(
        lambda bounds: kernel.select_in_brackets(
            values[slice(*bounds)], lower_bounds, upper_bounds
        ),
        parallel.split_range(len(values), _VALUES_PER_TASK),
        parallel.count_threads(workers, 2 * len(values)),
    )
    bracketed_values = np.concatenate([selected_values for _, selected_values in parts])
    bracketed_values.sort()
    starts, stops = (
        np.searchsorted(bracketed_values, lower_bounds),
        np.searchsorted(bracketed_values, upper_bounds, "right"),
    )
    indexes = ranks - np.sum([count_below for count_below, _ in parts], axis=0) + starts
    return bracketed_values[indexes] if ((starts <= indexes) & (indexes < stops)).all() else None
