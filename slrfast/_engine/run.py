"""The `Reducer` interface, `run` (the only loop over a request's batches), and row validation."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np
lazy from tqdm.auto import tqdm

from slrfast import _kernel as kernel
from slrfast._columns.names import describe_column
from slrfast._data.batches import TARGET_BATCH_ROWS, Batch, Chunk, read_batches
from slrfast._data.request import Request
from slrfast._util import parallel
from slrfast._util.parallel import get_default_workers
from slrfast._util.types import Array, Floats, Shape

INVALID_VALUE_FLAGS = kernel.INFINITE | kernel.NEGATIVE
_MIN_PARALLEL_VALUES = 1 << 20
_RESCALE_ADVICE = "rescale so that |value| and |value| * sqrt(weight) lie within 1e-100 to 1e100"
_MESSAGE_TEMPLATES: dict[int, str] = {
    kernel.MISSING: "{} is missing (NaN or null) at position {}, and nan_policy is 'raise', "
    "which requires a value in every row",
    kernel.INFINITE: "{} is infinite at position {}; it must be finite",
    kernel.NEGATIVE: "{} is negative at position {}; it must be at least 0, not {!r}",
    kernel.TOO_LARGE: "{} is too large at position {}: got {!r}; " + _RESCALE_ADVICE,
    kernel.TOO_SMALL: "{} is too small at position {}: got {!r}; " + _RESCALE_ADVICE,
}
_NO_PROGRESS_BAR = contextlib.nullcontext()

# A BlockAssembler joins per-block arrays of shape (fields, *series) according to the grid of series
# blocks.
type BlockAssembler = Callable[[Sequence[Floats]], Floats]


class Reducer[Total, Result]:
    """A reduction that adds batches to a total in row order, then converts the total to a result.

    For partitioned input, each partition produces a result, and `merge` combines them. The reducer
    and its results must be picklable; totals are never pickled.
    """

    name: str  # `name` is the public call that error messages cite.
    needs_order = False  # If true, the reducer runs in one process and needs no `merge`.
    detects_missing = False  # If true, the reducer enforces nan_policy="raise" itself.
    accepts_per_column = False  # If true, `add` supports `Chunk.per_column`.
    # In a second pass, `shape` is the series shape of the fit that the rows are compared with.
    shape: Shape | None = None

    def start(self, request: Request) -> Total:
        raise NotImplementedError

    def add(self, total: Total, batch: Batch) -> None:
        """Add `batch` to `total`, or raise for an invalid row.

        The source may overwrite the batch's buffers after this returns.
        """
        raise NotImplementedError

    def try_add_arrays(
        self, total: Total, x: Array, y: Array | None = None, weights: Array | None = None
    ) -> bool:
        """Add the arrays of a `DenseTable` without building a batch, or return False."""
        return False

    def finalize(self, total: Total) -> Result:
        raise NotImplementedError

    @staticmethod
    def merge(results: Sequence[Result]) -> Result:
        """Combine the results of consecutive row partitions."""
        raise NotImplementedError

    def select(self, index: tuple[slice, ...]) -> Self:
        """Return the reducer for the series block at `index`. Only used if `shape` is set."""
        return self

    def join(self, results: Sequence[Result], assemble_blocks: BlockAssembler) -> Result:
        """Combine the results of all blocks of series. Only multi-series reducers need this."""
        raise NotImplementedError

    def validate_result(self, result: Result) -> None:
        """Raise for errors that are detectable only in the result for all rows."""

    def get_target_batch_rows(self, total: Total) -> int:
        """Return the row count up to which small tables are buffered into one batch."""
        return TARGET_BATCH_ROWS


def run[Total, Result](reducer: Reducer[Total, Result], request: Request) -> Result:
    """Reduce all rows of `request`, on the backend of its source."""
    if reducer.needs_order:
        by = request.columns.get("by") if request.data is not None else None
        keys = by if isinstance(by, list | tuple) else [by]
        request.source.require_order(reducer.name, {key for key in keys if isinstance(key, str)})
    result: Result = request.source.reduce_rows(run_locally, reducer, request)
    reducer.validate_result(result)
    return result


def run_locally[Total, Result](reducer: Reducer[Total, Result], request: Request) -> Result:
    """Reduce the rows of `request`, which may be one partition, in this process."""
    # Leave half of the CPUs to the reader threads, to avoid oversubscription.
    if request.source.reads_on_threads:
        max_workers = max(1, get_default_workers() // 2)
        request = request._replace(workers=min(request.workers or max_workers, max_workers))
    checks_missing = request.nan_policy == "raise" and not reducer.detects_missing
    total = reducer.start(request)
    with open_progress_bar() if request.progress else _NO_PROGRESS_BAR as update_progress:
        get_target_rows = functools.partial(reducer.get_target_batch_rows, total)
        try_add_arrays = functools.partial(reducer.try_add_arrays, total)
        per_column = reducer.accepts_per_column
        for batch in read_batches(request, get_target_rows, per_column, try_add_arrays):
            reducer.add(total, batch)
            if checks_missing and (error := find_invalid_value(batch, kernel.MISSING)):
                raise error
            if update_progress:
                update_progress(batch.n_rows)
    return reducer.finalize(total)


@contextlib.contextmanager
def open_progress_bar() -> Iterator[Callable[[int], object] | None]:
    try:
        make_bar = tqdm  # This access triggers the lazy import.
    except ImportError:
        raise ImportError(
            "progress=True requires tqdm, which is not installed: pip install tqdm"
        ) from None
    with make_bar(unit=" rows", unit_scale=True) as bar:
        yield bar.update


# These functions locate and report invalid rows.


def find_invalid_value(batch: Batch, flags: int) -> ValueError | None:
    """Return the error for the first row that matches the bit mask `flags`, or None."""
    for chunk in batch.chunks:
        # Prediction input has no y, which the kernel requires, so x is passed twice. The kernel
        # checks x before y, so the error names x.
        if "y" not in batch.names:
            chunk = chunk._replace(columns=(chunk.columns[0], *chunk.columns))
        if match := kernel.find_invalid_value(kernel.Rows(*chunk.columns), flags):
            flag, column_index, series, row = match
            return make_invalid_value_error(
                batch, chunk, _MESSAGE_TEMPLATES[flag], column_index, series, row
            )
    return None


def make_invalid_value_error(
    batch: Batch, chunk: Chunk, template: str, column_index: int, series: int, row: int
) -> ValueError:
    """Return the error for a value in x, y or the weights (`column_index` 0, 1 or 2).

    `template` is formatted with the column's label, the value's position and the value.
    """
    role = ("x", "y", "frequencies" if "frequencies" in batch.names else "weights")[column_index]
    label = describe_column(role, batch.get_series_names(series)[role])
    is_named = (
        batch.series is not None and column_index < 2 and batch.series[column_index] is not None
    )
    position = _compute_position(chunk, column_index, series, row, batch.axis)
    if is_named and len(chunk.shape) == 1:
        position = chunk.first_row + row
    row_values = chunk.columns[column_index].slice_rows(row, row + 1).to_doubles()
    value = float(np.broadcast_to(row_values, (*chunk.shape, 1)).flat[series])
    return ValueError(template.format(label, position, value))


def _compute_position(chunk: Chunk, column_index: int, series: int, row: int, axis: int) -> object:
    """Return the value's index in the input: an integer for one series, otherwise a tuple."""
    row += chunk.first_row
    # The column has one series, possibly broadcast.
    if not any(chunk.columns[column_index].values.strides[:-1]):
        return row
    index = [int(axis_index) for axis_index in np.unravel_index(series, chunk.shape)]
    return (*index[:axis], row, *index[axis:])


def check_states(values: Floats, batch: Batch) -> None:
    """Raise `ValueError` if the states in `values` indicate an invalid row in `batch`."""
    if values.size < _MIN_PARALLEL_VALUES:
        flags = kernel.collect_state_flags(values)
    else:
        collect_range_flags = functools.partial(kernel.collect_state_flags, values)
        range_flags = parallel.run_over_ranges(
            collect_range_flags, values[0].size, parallel.STATE_CHECK_COST, batch.request.workers
        )
        flags = functools.reduce(operator.or_, range_flags)
    error = None
    if flags & kernel.OUT_OF_RANGE:
        error = (
            find_invalid_value(batch, INVALID_VALUE_FLAGS)
            or find_invalid_value(batch, kernel.TOO_LARGE)
            or ValueError(
                "the sums of squares overflow: they must be below 1e290, so rescale x, y or the "
                "weights"
            )
        )
    elif flags & kernel.HAS_MISSING and batch.request.nan_policy == "raise":
        error = find_invalid_value(batch, kernel.MISSING)
    elif flags & kernel.NEAR_ZERO:
        error = find_invalid_value(batch, kernel.TOO_SMALL)
    if error is not None:
        raise error
