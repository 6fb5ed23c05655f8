"""The lack-of-fit F test, against the pure error at repeated x values. See docs/groups.md."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from slrfast._columns.column import Column
from slrfast._columns.key_encoder import factorize_keys
from slrfast._columns.keys import count_groups
from slrfast._data.batches import Batch, Chunk, join_columns, split_into_spans
from slrfast._data.request import Request
from slrfast._engine import second_pass
from slrfast._engine.reduce import reduce_by_codes
from slrfast._engine.run import BlockAssembler, check_states, run
from slrfast._engine.second_pass import SecondPassReducer, compute_statistics_per_fit
from slrfast._engine.states import label_states
from slrfast._inference import group_models
from slrfast._inference.group_models import (
    FTest,
    SumOfSquares,
    compute_between_group_ss,
    run_f_test,
)
from slrfast._inference.model import Line
from slrfast._state.accumulator import Accumulator, merge_all_states
from slrfast._state.state import Labels, State, get_field, make_empty_state, merge_by_key
from slrfast._util.types import Floats, Index, Integers

_KEYS = ("fit", "x", "x_low")
_MAX_SPAN_VALUES = 1 << 20  # _MAX_SPAN_VALUES bounds the number of keys in memory.


def compute_lack_of_fit(line: Line, request: Request) -> tuple[FTest, SumOfSquares, SumOfSquares]:
    """Return the F test, and the sums of squares of the lack of fit and of the pure error."""
    reducer = _ReplicateReducer(line)
    line.require_classical_covariance("the test of lack of fit")
    state = run(reducer, request._replace(time_unit=line.labels.time_unit))
    values, fit_indexes = np.zeros((len(state.values), 0)), np.zeros(0, np.int64)
    if state.keys is not None:
        values, fit_indexes = state.values, state.keys["fit"].values

    def compute_sums(groups: Floats) -> Floats:
        merged_state = group_models.to_model_states(
            group_models.merge_groups(groups), line.has_intercept
        )
        ss_pure_error = get_field(groups, "rss").sum(0)
        distinct_count = group_models.count_nonzero_groups(groups, "n")
        rss = group_models.compute_rss(merged_state, line.coefficients)
        is_inexact = rss > group_models.compute_rounding_rss(merged_state)
        return np.array(
            [
                compute_between_group_ss(groups, merged_state) * is_inexact,
                ss_pure_error * is_inexact,
                distinct_count,
            ]
        )

    ss_lack_of_fit, ss_pure_error, distinct_count = compute_statistics_per_fit(
        line, values, fit_indexes, compute_sums
    )
    distinct_count = distinct_count.astype(np.int64)
    lack_of_fit = SumOfSquares(
        ss_lack_of_fit * np.sign(line.ss_residual),
        np.maximum(distinct_count - line.coefficients, 0),
    )
    pure_error = SumOfSquares(ss_pure_error, line.n - distinct_count)
    if not line.shape and not pure_error.df:
        raise ValueError(
            "lack_of_fit requires replicates for the pure error, but no value of x is repeated in "
            f"{line.n:,} rows; diagnose() has a test of curvature that requires no replicates"
        )
    if not line.shape and not lack_of_fit.df:
        raise ValueError(
            f"lack_of_fit requires at least {line.coefficients + 1} distinct x values; "
            f"got {distinct_count}"
        )
    return run_f_test(lack_of_fit, pure_error), lack_of_fit, pure_error


class _ReplicateReducer(SecondPassReducer[Accumulator, State]):
    """Reduce the rows to one state per fit and distinct x, keyed by the fit's flat index and x."""

    detects_missing = True

    def __init__(self, line: Line) -> None:
        super().__init__(line, "lack_of_fit")
        self._fit_indexes: Integers = np.arange(self.n_fits).reshape(line.shape)

    def select(self, index: tuple[slice, ...]) -> Self:
        block_reducer = super().select(index)
        full_index: Index = (..., *index)
        block_reducer._fit_indexes = self._fit_indexes[full_index]
        return block_reducer

    def start(self, request: Request) -> Accumulator:
        return Accumulator(make_empty_state(request.time_unit))

    def add(self, total: Accumulator, batch: Batch) -> None:
        if not (batch.n_rows and math.prod(batch.shape)):
            return
        batch = second_pass.reorder_series(self.line, batch)
        second_pass.check_layout(self.line, batch)
        for chunks in split_into_spans(
            batch.chunks, -(-_MAX_SPAN_VALUES // math.prod(batch.shape))
        ):
            total.add(self._reduce_batch(batch._replace(chunks=chunks)), batch.request.workers)

    def _reduce_batch(self, batch: Batch) -> State:
        workers, fit_indexes = batch.request.workers, self._fit_indexes[..., None]
        if batch.key_names:
            codes, groups = batch.factorize_keys()
            group_indexes = second_pass.find_group_indices(self.line, groups)
            second_pass.require_known_groups(group_indexes, groups)
            fit_indexes = np.moveaxis(self._fit_indexes[group_indexes[codes]], 0, -1)
        # Concatenate the series, because each may have different x values.
        flat_chunks = [
            Chunk(tuple(column.convert_to_mask().flatten() for column in chunk.columns))
            for chunk in batch.chunks
        ]
        columns, chunk_stops = (
            join_columns(flat_chunks),
            np.cumsum([chunk.n_rows for chunk in batch.chunks]),
        )
        fit_indexes = np.broadcast_to(fit_indexes, (*batch.shape, chunk_stops[-1]))
        row_fit_indexes = np.concatenate(
            np.split(fit_indexes, chunk_stops[:-1], axis=-1), axis=None
        )
        x_hi, x_lo = columns[0].to_double_double()
        keys = (
            [row_fit_indexes, x_hi, np.nan_to_num(x_lo)] if x_lo.any() else [row_fit_indexes, x_hi]
        )
        codes, distinct_keys = factorize_keys(
            _KEYS[: len(keys)], [[Column(key)] for key in keys], workers
        )
        values = reduce_by_codes([Chunk(columns)], codes, count_groups(distinct_keys), workers)
        check_states(values, batch)
        # Rekey by x in the fit's unit, which is independent of each chunk's dtype.
        nonempty_indexes = np.flatnonzero(get_field(values, "n"))
        values = label_states(values, batch).values.take(nonempty_indexes, axis=1)
        mean_x_components = (get_field(values, name) + 0.0 for name in ("mean_x", "mean_x_low"))
        distinct_keys = dict(
            zip(
                _KEYS,
                map(Column, (distinct_keys["fit"].values[nonempty_indexes], *mean_x_components)),
                strict=True,
            )
        )
        return merge_by_key(
            [State(values, Labels(batch.request.time_unit), distinct_keys)], workers
        )

    def finalize(self, total: Accumulator) -> State:
        return total.read()

    @staticmethod
    def merge(results: Sequence[State]) -> State:
        return merge_all_states(results)

    def join(self, results: Sequence[State], assemble_blocks: BlockAssembler) -> State:
        return merge_all_states(results)
