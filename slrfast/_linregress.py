"""A replacement for ``scipy.stats.linregress``."""

import functools
import itertools
from collections import namedtuple
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from slrfast import _kernel as kernel
from slrfast._data.batches import Batch, view_arrays
from slrfast._data.convert import to_numeric_column
from slrfast._data.request import Request, check_nan_policy
from slrfast._engine.reduce import reduce_series
from slrfast._engine.run import BlockAssembler, Reducer, check_states, find_invalid_value, run
from slrfast._engine.states import join_states, label_states, reduce_small_arrays
from slrfast._inference.formulas import check_alternative, compute_t_pvalue
from slrfast._inference.model import Line
from slrfast._sources import make_request
from slrfast._state.accumulator import merge_all_states
from slrfast._state.state import State, get_field, make_empty_state
from slrfast._util.types import Array, Count, Statistic


class LinregressResult(namedtuple("LinregressResult", "slope intercept rvalue pvalue stderr")):
    """The result of `linregress`: a 5-tuple, as in SciPy, plus ``intercept_stderr``.

    Examples
    --------
    >>> from slrfast import linregress
    >>> result = linregress([1, 2, 3, 4], [1, 3, 2, 5])
    >>> print(len(result), round(result.intercept_stderr, 3))
    5 1.423
    """

    intercept_stderr: Statistic

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, intercept_stderr={self.intercept_stderr!r})"

    def _asdict(self) -> dict[str, Statistic]:
        return super()._asdict() | {"intercept_stderr": self.intercept_stderr}


def linregress(
    x: Any,
    y: Any,
    alternative: str = "two-sided",
    *,
    axis: int | None = 0,
    nan_policy: str = "propagate",
    keepdims: bool = False,
    workers: int | None = None,
    progress: bool = False,
) -> LinregressResult:
    """Fit a line, with the arguments and results of ``scipy.stats.linregress``.

    Unlike SciPy's, results are always float64; shapes are as in `fit`; constant x, an infinity or
    fewer than 2 rows give NaN; 2 rows give NaN inference; and it never warns.

    Parameters
    ----------
    x, y : array_like
    alternative : {"two-sided", "less", "greater"}
        How the slope differs from zero under the alternative hypothesis.
    axis : int or None
        The axis of the rows. None flattens the input.
    nan_policy : {"propagate", "omit", "raise"}
        Whether a missing value makes its fit NaN, is omitted, or raises an error. The masked values
        of a masked array are omitted under ``"propagate"`` too, as in SciPy.
    keepdims : bool
        Keep `axis` in the results, with length 1.
    workers, progress
        As for `fit`.

    Returns
    -------
    LinregressResult
        With ``slope``, ``intercept``, ``rvalue``, ``pvalue``, ``stderr`` and ``intercept_stderr``.

    Examples
    --------
    >>> from slrfast import linregress
    >>> slope, intercept, r, p, stderr = linregress([1, 2, 3, 4], [1, 3, 2, 5])
    >>> print(slope, round(p, 4))
    1.1 0.1685
    """
    check_alternative(alternative)
    check_nan_policy(nan_policy, ("propagate", "omit", "raise"))
    reducer = _PropagatingReducer(nan_policy, (_is_masked_array(x), _is_masked_array(y)))
    kept_axes: int | tuple[int, ...] = axis or 0
    if axis is None:
        x, y = to_numeric_column(x, "x"), to_numeric_column(y, "y")
        kept_axes = tuple(range(max(x.values.ndim, y.values.ndim)))
        x, y, axis = x.flatten(), y.flatten(), 0
    # With "raise", the fast path returns None for input with missing values.
    fast_path_policy = "omit" if nan_policy == "omit" else "raise"
    request = make_request(x, y, None, axis, fast_path_policy, workers, progress)
    views = view_arrays(request)
    state = views and reduce_small_arrays(views, request)
    line = Line(state or run(reducer, request._replace(nan_policy="omit")).clear_nan_series())
    pvalue = compute_t_pvalue(line.slope_t, line.df_resid, alternative)
    statistics = [
        line.slope,
        line.intercept,
        line.r,
        pvalue,
        line.slope_stderr,
        line.intercept_stderr,
    ]
    if keepdims:
        statistics = [np.expand_dims(value, kept_axes) for value in statistics]
    *tuple_fields, intercept_stderr = (
        np.float64(value) if type(value) is float else np.array(value) for value in statistics
    )
    result = LinregressResult(*tuple_fields)
    result.intercept_stderr = intercept_stderr
    return result


def _is_masked_array(container: Any) -> bool:
    container = getattr(
        container, "_meta", container
    )  # A Dask array's `_meta` has the type of its blocks.
    return isinstance(container, np.ndarray) and hasattr(container, "mask")


class _PartialResult(NamedTuple):
    state: State
    # `is_nan` marks the series whose fit is NaN because of an infinity or a missing value.
    is_nan: Array

    def clear_nan_series(self) -> State:
        """Return `state`, with the series in `is_nan` reset to empty states."""
        if not self.is_nan.any():
            return self.state
        return self.state._replace(values=np.where(self.is_nan, 0.0, self.state.values))


class _PropagatingReducer(Reducer[list[_PartialResult], _PartialResult]):
    name = "linregress"

    def __init__(self, nan_policy: str, has_masks: tuple[bool, bool]) -> None:
        self._nan_policy, self._has_masks = nan_policy, has_masks

    def start(self, request: Request) -> list[_PartialResult]:
        return [_PartialResult(make_empty_state("D"), np.array(False))]

    def add(self, total: list[_PartialResult], batch: Batch) -> None:
        if self._nan_policy == "raise" and (error := find_invalid_value(batch, kernel.MISSING)):
            raise error
        values = reduce_series(batch.chunks, batch.request.workers)
        is_nan = np.zeros(batch.shape, bool)
        if self._nan_policy == "propagate":
            is_nan |= get_field(values, "n_missing") > _count_masked_rows(batch, self._has_masks)
        if kernel.collect_state_flags(values) & kernel.OUT_OF_RANGE and find_invalid_value(
            batch, kernel.INFINITE
        ):
            is_infinite = ~np.isfinite(values).all(axis=0)
            values = np.where(is_infinite, 0.0, values)
            is_nan |= is_infinite
        check_states(values, batch)
        total[:] = [self.merge([*total, _PartialResult(label_states(values, batch), is_nan)])]

    def finalize(self, total: list[_PartialResult]) -> _PartialResult:
        return total[0]

    @staticmethod
    def merge(results: Sequence[_PartialResult]) -> _PartialResult:
        states, nan_masks = zip(*results, strict=True)
        return _PartialResult(merge_all_states(states), functools.reduce(np.logical_or, nan_masks))

    def join(
        self, results: Sequence[_PartialResult], assemble_blocks: BlockAssembler
    ) -> _PartialResult:
        states, nan_masks = zip(*results, strict=True)
        is_nan = assemble_blocks([nan_mask[None] for nan_mask in nan_masks])[0] > 0
        return _PartialResult(join_states(states, assemble_blocks), is_nan)


def _count_masked_rows(batch: Batch, has_masks: tuple[bool, bool]) -> Count:
    """Count each series' rows that a NumPy masked array masks.

    `has_masks` says whether x and y are masked arrays. The masks of other containers denote missing
    values, and are not counted.
    """
    masked_count: Count = 0
    for chunk in batch.chunks:
        masks = [
            column.mask
            for column in itertools.compress(chunk.columns, has_masks)
            if column.mask is not None
        ]
        if masks:
            masked_count += np.count_nonzero(masks[0] | masks[-1], axis=-1)
    return masked_count
