"""Tukey's ladder of powers, which ranks power transformations of x and y by likelihood."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slrfast import _kernel as kernel
from slrfast._columns.column import Column, pack_double_double
from slrfast._columns.names import parse_transform
from slrfast._data.batches import Batch, Chunk, join_columns, split_into_spans
from slrfast._data.request import Request
from slrfast._engine.reduce import reduce_series
from slrfast._engine.run import Reducer, check_states, run
from slrfast._engine.states import label_states
from slrfast._inference.model import Line
from slrfast._state.accumulator import merge_all_states
from slrfast._state.state import FIELDS, State, expand_fields, make_empty_state, merge_spans
from slrfast._util import parallel
from slrfast._util.types import Array, Floats

# Each power maps to the template of its column name. Power 0 is the logarithm. Ties in likelihood
# are ranked in this order.
_TEMPLATES_BY_POWER = {
    1: "{}",
    0: "log({})",
    0.5: "sqrt({})",
    -1: "{}^-1",
    2: "{}^2",
    -0.5: "{}^-0.5",
    -2: "{}^-2",
}
_POWERS = np.array(list(_TEMPLATES_BY_POWER))
_NAME_TEMPLATES = list(_TEMPLATES_BY_POWER.values())
_FUNCTIONS = [
    transform.function
    for name in _NAME_TEMPLATES
    if (transform := parse_transform(name.format("x")))
]
_LOG_INDEX = list(_TEMPLATES_BY_POWER).index(0)
_SPAN_ROWS = 1 << 14  # The 14 transformed columns of a span fit in the cache.
_SPANS_PER_MERGE = 256
_MAX_LOG10_MAGNITUDE = 100  # A fit supports magnitudes from 1e-100 to 1e100.


class _Extent(NamedTuple):
    """The range of the usable rows, and the Σ log y that the Jacobian requires."""

    minimum: Floats  # Both bounds have the shape (2,): x, then y.
    maximum: Floats
    sum_log_y: float


def rank_power_pairs(request: Request) -> tuple[Line, dict[str, Array], list[str]]:
    """Return the untransformed line, the pairs' statistics, best first, and notes on exclusions."""
    state, extent = run(_LadderReducer(), request)
    untransformed_line = Line(state if state.is_empty() else state.select((0, 0)))
    untransformed_line.require_line()
    if untransformed_line.n < 3:
        raise ValueError(f"ladder requires at least 3 usable rows; got {untransformed_line.n}")
    if extent.minimum[1] == extent.maximum[1]:
        raise ValueError(
            f"ladder requires 2 or more distinct y values, but {untransformed_line.labels.y_name} "
            f"is constant at {extent.minimum[1]:g}"
        )
    x_mask, x_notes = _select_valid_powers(untransformed_line, extent, 0)
    y_mask, y_notes = _select_valid_powers(untransformed_line, extent, 1)
    statistics = _rank_by_likelihood(Line(state), np.outer(x_mask, y_mask), extent.sum_log_y)
    return untransformed_line, statistics, [*y_notes, *x_notes]


# A result is the states, of shape (x powers, y powers), and the extent of their rows.
_LadderResult = tuple[State, _Extent]


class _LadderReducer(Reducer[list[_LadderResult], _LadderResult]):
    name = "ladder"
    detects_missing = True

    def start(self, request: Request) -> list[_LadderResult]:
        return [(make_empty_state("D"), _Extent(np.full(2, np.inf), np.full(2, -np.inf), 0.0))]

    def add(self, total: list[_LadderResult], batch: Batch) -> None:
        if batch.shape:
            raise ValueError(
                f"ladder requires x and y with one axis; got series of shape {batch.shape}"
            )
        workers = batch.request.workers
        for chunks in split_into_spans(batch.chunks, _SPAN_ROWS * _SPANS_PER_MERGE):
            sub_batch = batch._replace(chunks=chunks)
            thread_count = parallel.count_threads(
                workers, sub_batch.n_rows * parallel.LADDER_ROW_COST
            )
            span_results = parallel.run_tasks(
                _reduce_span, split_into_spans(chunks, _SPAN_ROWS), thread_count
            )
            states, extents = zip(*span_results, strict=True)
            values = merge_spans(np.reshape(states, (len(span_results), len(FIELDS), -1)), workers)
            check_states(values[:, 0].copy(), sub_batch)
            state = label_states(values.reshape(states[0].shape), sub_batch)
            total[0] = (
                merge_all_states([total[0][0], state]),
                _merge_extents([total[0][1], *extents]),
            )

    def finalize(self, total: list[_LadderResult]) -> _LadderResult:
        return total[0]

    @staticmethod
    def merge(results: Sequence[_LadderResult]) -> _LadderResult:
        states, extents = zip(*results, strict=True)
        return merge_all_states(states), _merge_extents(extents)


def _merge_extents(extents: Sequence[_Extent]) -> _Extent:
    minima, maxima, log_sums = zip(*extents, strict=True)
    return _Extent(np.min(minima, 0), np.max(maxima, 0), sum(log_sums))


def _reduce_span(chunks: list[Chunk]) -> tuple[Floats, _Extent]:
    """Return the states, of shape (fields, x powers, y powers), and the extent of one span."""
    x, y, *weights = join_columns(chunks)
    with np.errstate(all="ignore"):
        x_powers, y_powers = _apply_powers(x), _apply_powers(y)
        shape = len(x_powers), len(y_powers), x.n_rows
        columns = [
            Column(x_powers[:, None]),
            Column(y_powers),
            *(Column(w.to_doubles()) for w in weights),
        ]
        broadcast_columns = tuple(column.broadcast(shape) for column in columns)
        states = expand_fields(reduce_series([Chunk(broadcast_columns)], 1))
        x_y_log_y = [x_powers[0].real, y_powers[0].real, y_powers[_LOG_INDEX].real]
        if states[0, 0, 0] < x.n_rows:
            is_usable = ~(np.isnan(x_y_log_y[0]) | np.isnan(x_y_log_y[1]))
            if weights:
                is_usable &= columns[2].values > 0
            x_y_log_y = [values[is_usable] for values in x_y_log_y]
        minimum = np.array([values.min(initial=np.inf) for values in x_y_log_y[:2]])
        maximum = np.array([values.max(initial=-np.inf) for values in x_y_log_y[:2]])
        return states, _Extent(minimum, maximum, float(x_y_log_y[2].sum()))


def _apply_powers(column: Column) -> Array:
    """Return every power of `column`, of shape (powers, rows).

    Undefined values are not masked: `_select_valid_powers` excludes their powers afterwards.
    """
    powers = np.empty((len(_TEMPLATES_BY_POWER), column.n_rows))
    has_lo = kernel.read_doubles(column, powers[0])
    for output, function in zip(powers[1:], _FUNCTIONS, strict=True):
        output[:] = function(powers[0])
    if not has_lo:
        return powers
    lo = np.zeros_like(powers)
    lo[0] = column.to_double_double()[1]
    return pack_double_double(powers, lo)


def _select_valid_powers(
    untransformed_line: Line, extent: _Extent, variable_index: int
) -> tuple[Array, list[str]]:
    """Return a mask of the valid powers of x (`variable_index` 0) or y (1), and exclusion notes."""
    name = (untransformed_line.labels.x_name, untransformed_line.labels.y_name)[variable_index]
    bounds = np.array([extent.minimum[variable_index], extent.maximum[variable_index]])
    if variable_index == 0 and untransformed_line.labels.x_kind != "number":
        return _POWERS == 1, [f"{name} is time, counted in days, so it is not transformed."]
    if bounds[0] > 0:
        is_defined = np.full(len(_POWERS), True)
    # The Jacobian is 0 or infinite at y = 0, and y² is not monotonic across 0.
    elif variable_index == 1:
        is_defined = _POWERS == 1
    else:
        is_defined = _POWERS >= 1 if bounds[0] < 0 else _POWERS > 0
    with np.errstate(all="ignore"):
        log10_magnitudes = np.max(np.outer(_POWERS, np.log10(np.abs(bounds))), axis=1)
    is_in_range = (np.abs(log10_magnitudes) <= _MAX_LOG10_MAGNITUDE) | np.isin(_POWERS, (0, 1))
    reasons = {
        f"{name} has {'negative values' if bounds[0] < 0 else 'zeros'}": ~is_defined,
        "their magnitude is not between 1e-100 and 1e100": is_defined & ~is_in_range,
    }
    notes = [
        f"Left out because {reason}: "
        + ", ".join(
            _NAME_TEMPLATES[index].format(name)
            for index in np.argsort(_POWERS)
            if is_excluded[index]
        )
        for reason, is_excluded in reasons.items()
        if is_excluded.any()
    ]
    return is_defined & is_in_range, notes


def _rank_by_likelihood(fits: Line, pair_mask: Array, sum_log_y: float) -> dict[str, Array]:
    """Return the statistics of the pairs in `pair_mask`, by decreasing log-likelihood of y."""
    # A power can round a nearly constant column to a constant, whose r² is NaN.
    x_indexes, y_indexes = np.nonzero(pair_mask & ~np.isnan(fits.r2))
    power = _POWERS[y_indexes]
    # The derivative of y^p is p y^(p-1), and that of log(y) is 1/y.
    jacobian = np.asarray(fits.n)[0, 0] * np.log(np.abs(np.where(power == 0, 1, power)))
    jacobian += (power - 1) * np.where(power == 1, 0, sum_log_y)
    loglik = np.asarray(fits.loglik)[x_indexes, y_indexes] + jacobian
    order = np.argsort(-loglik, kind="stable")
    x_indexes, y_indexes, loglik = x_indexes[order], y_indexes[order], loglik[order]
    return {
        "x": np.array(
            [_NAME_TEMPLATES[index].format(fits.labels.x_name) for index in x_indexes], object
        ),
        "y": np.array(
            [_NAME_TEMPLATES[index].format(fits.labels.y_name) for index in y_indexes], object
        ),
        "x_power": _POWERS[x_indexes],
        "y_power": _POWERS[y_indexes],
        "loglik": loglik,
        "behind": np.subtract(loglik[0], loglik, np.zeros(len(order)), where=loglik < loglik[0]),
        **{
            name: getattr(fits, name)[x_indexes, y_indexes] for name in ("intercept", "slope", "r2")
        },
    }
