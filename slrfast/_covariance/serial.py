"""The two-pass covariances for autocorrelated errors, HAC and AR1. See docs/checks.md."""

import contextlib
import dataclasses
import functools
import pickle
import sys
import tempfile
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from slrfast import _kernel as kernel
from slrfast._columns.column import CategoricalChunk, Column
from slrfast._data.batches import Batch, Chunk
from slrfast._data.request import Request
from slrfast._engine import second_pass
from slrfast._engine.run import run
from slrfast._engine.second_pass import SecondPassReducer, Sums
from slrfast._inference.formulas import MIN_SERIAL_ROWS, Covariance, ignore_float_errors
from slrfast._inference.model import Line
from slrfast._util import parallel
from slrfast._util.time_units import get_tick_ratio
from slrfast._util.types import Floats, Statistic

# This is the initial TimeOrder struct of src/second_pass/time_order.pxi.
_INITIAL_TIME_ORDER = np.nan, 0, 0, 0, 0
# Above both tie limits, interleaved series inflate the type I error rate, which
# bench/rejection_rates.py measures.
_MAX_TIE_COUNT, _MAX_TIE_FRACTION = 3, 0.02


@dataclasses.dataclass(frozen=True)
class SerialCovariance(Covariance):
    centre_df: Statistic
    df_varies = True

    @ignore_float_errors
    def compute_df(self, centred_x: Statistic) -> Statistic:
        """Return the harmonic mean of `centre_df` and `slope_df`, weighted by their variances."""
        slope_term = np.multiply(centred_x, self.slope_stderr)
        centre_fraction = np.nan_to_num(1 / (1 + np.square(slope_term / self.centre_stderr)))
        return 1 / (centre_fraction / self.centre_df + (1 - centre_fraction) / self.slope_df)


class _SerialEstimate(NamedTuple):
    middle_matrix: Floats  # The shape is (fits, 3): the centre, cross and slope terms.
    centre_df: Floats
    slope_df: Floats
    rho: Floats


class _DifferenceSums(Sums):
    def append(self, later_sums: _DifferenceSums) -> None:
        kernel.merge_difference_sums(self.values, later_sums.values)


class _RecurrenceSums(Sums):
    @property
    def size(self) -> int:
        """The largest possible size, which disables per-span accumulators.

        Each span must continue from the sums of the previous span.
        """
        return sys.maxsize


class _SerialPass(SecondPassReducer[Sums, Floats]):
    """Accumulate `sums` over the rows in time order."""

    needs_order = True

    def __init__(self, line: Line, kind: str, sums: Sums) -> None:
        super().__init__(line, f"robust(kind={kind!r})")
        self.sums = sums

    def start(self, request: Request) -> Sums:
        return self.sums

    def add(self, total: Sums, batch: Batch) -> None:
        self.process_spans(
            total, batch, lambda span_pass, sums, _: kernel.add_serial_rows(span_pass, sums.values)
        )

    def finalize(self, total: Sums) -> Floats:
        second_pass.check_identity_sums(self.line, total.values)
        return total.values


class _RhoPass(_SerialPass):
    """Accumulate the sums that determine rho, validate the time order, and fill `spool`."""

    def __init__(self, line: Line, kind: str, spool: _Spool | None) -> None:
        super().__init__(line, kind, _DifferenceSums(np.size(line.n), kernel.DIFFERENCE_SUMS))
        self._order_validator, self._spool = TimeOrderValidator(line), spool

    def add(self, total: Sums, batch: Batch) -> None:
        super().add(total, batch)
        self._order_validator.check_order(batch)
        if self._spool is not None and batch.n_rows:
            self._spool.write(batch)

    def finalize(self, total: Sums) -> Floats:
        difference_sums = super().finalize(total)
        self._order_validator.check_tie_count()
        return difference_sums


def estimate_covariance(line: Line, request: Request, kind: str) -> _SerialEstimate:
    """Estimate rho in one pass, and the middle matrix and the degrees of freedom in another."""

    def run_over_fits(function: functools.partial[None]) -> None:
        parallel.run_over_ranges(
            function, len(difference_sums), parallel.SERIAL_FIT_COST, request.workers
        )

    with _open_spool(request) as spool:
        difference_sums = run(_RhoPass(line, kind, spool), request)
        sums = _RecurrenceSums(len(difference_sums), kernel.SERIAL_SUMS)
        run_over_fits(
            functools.partial(kernel.estimate_rho, difference_sums, line.has_intercept, sums.values)
        )
        recurrence_pass = _SerialPass(line, kind, sums)
        if spool is None:
            run(recurrence_pass, request)
        else:
            for batch in spool.read(request):
                recurrence_pass.add(sums, batch)
    estimates = np.empty((len(difference_sums), 5))
    is_ar1 = kind == "AR1"
    run_over_fits(
        functools.partial(
            kernel.finalize_serial_sums, sums.values, line.has_intercept, is_ar1, estimates
        )
    )
    if not is_ar1:  # A row with leverage 1 has no residual to estimate its variance from.
        estimates[difference_sums[:, kernel.N_UNIT_LEVERAGE] > 0] = np.nan
    rho = sums.values[:, kernel.RHO].copy()
    is_exact = np.ravel(line.ss_residual) == 0
    estimates[is_exact, :3], estimates[is_exact, 3:] = 0, np.ravel(line.df_resid)[is_exact, None]
    is_undefined = (np.ravel(line.n) < MIN_SERIAL_ROWS) | np.isnan(np.ravel(line.slope))
    estimates[is_undefined], rho[is_exact | is_undefined] = np.nan, np.nan
    slope_df = estimates[:, 4].copy()
    centre_df = estimates[:, 3].copy() if line.has_intercept else slope_df
    return _SerialEstimate(estimates[:, :3], centre_df, slope_df, rho)


class TimeOrderValidator:
    """Validate that `times`, or else a temporal x, is monotonic across the batches of one pass."""

    def __init__(self, line: Line) -> None:
        self._line = line
        n_groups = 1 if line.keys is None else line.shape[0]
        # The shape is (*series, groups, 5). Series with the same times share an entry.
        self._orders = np.tile(_INITIAL_TIME_ORDER, (n_groups, 1))
        self._label = ""

    def check_order(self, batch: Batch) -> None:
        role = "times" if "times" in batch.chunks[0].other_columns else "x"
        if not batch.n_rows or (role == "x" and batch.x.time is None):
            return
        name = batch.names[role]
        self._label = role if name == role else repr(name)
        batch, group_indexes = second_pass.reorder_series(self._line, batch), None
        if batch.key_names:
            codes, keys = batch.factorize_keys()
            group_indexes = second_pass.find_group_indices(self._line, keys)[codes]
        for chunk in batch.chunks:
            times = chunk.other_columns.get("times", chunk.columns[0]).collapse_broadcast_axes()
            series_shape = np.broadcast_shapes(times.values.shape[:-1], self._orders.shape[:-2])
            entry_shape = self._orders.shape[-2:]
            if series_shape != self._orders.shape[:-2]:
                self._orders = np.broadcast_to(self._orders, (*series_shape, *entry_shape)).copy()
            start = chunk.first_row - batch.chunks[0].first_row
            reversal_index = kernel.find_time_reversal(
                kernel.Rows(times.broadcast((*series_shape, chunk.n_rows))),
                get_tick_ratio(times.time, "ns"),
                None if group_indexes is None else group_indexes[start : start + chunk.n_rows],
                self._orders.reshape(-1, *entry_shape),
            )
            if reversal_index is not None:
                raise _make_order_error(batch, self._label, chunk.first_row + reversal_index)

    def check_tie_count(self) -> None:
        """Raise if times repeat often, which indicates several series interleaved by time."""
        n_times, n_ties = self._orders.reshape(-1, len(_INITIAL_TIME_ORDER)).T[-2:]
        is_interleaved = n_ties > np.maximum(_MAX_TIE_COUNT, _MAX_TIE_FRACTION * n_times)
        if is_interleaved.any():
            index = is_interleaved.argmax()
            raise ValueError(
                f"HAC and AR1 errors need one row for each time, but {self._label} repeats in "
                f"{n_ties[index]:,.0f} of {n_times[index]:,.0f} rows"
                f"{' of one group' * (self._line.keys is not None)}. If the rows hold several "
                "series, fit each with by=, or average them at each time, or pass the series "
                "label as cluster= instead of kind=. If they are one correctly ordered series, "
                "pass higher-resolution times, or the row indexes, as times="
            )


def _make_order_error(batch: Batch, label: str, row: int) -> ValueError:
    return ValueError(
        f"the rows{' of each group' * bool(batch.key_names)} must be in time order, ascending or "
        f"descending, but {label} reverses direction at position {row}; sort the rows by time"
    )


class _Spool:
    """Batches buffered in an anonymous temporary file, which no process can open by name."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._n_batches = file, 0

    def write(self, batch: Batch) -> None:
        """Append the x, y, weights and keys of `batch` to the file."""
        keys: list[CategoricalChunk] = []
        # Encode the keys, because a pickled string slice includes its parent's whole buffers.
        if batch.key_names:
            codes, distinct_keys = batch.factorize_keys()
            keys = [CategoricalChunk(Column(codes), column) for column in distinct_keys.values()]
        chunks, start = [], 0
        for chunk in batch.chunks:
            chunk_keys = tuple(key.slice_rows(start, start + chunk.n_rows) for key in keys)
            columns = tuple(
                column.convert_to_mask().collapse_broadcast_axes() for column in chunk.columns
            )
            chunks.append(Chunk(columns, chunk.first_row, chunk_keys))
            start += chunk.n_rows
        record = batch._replace(chunks=chunks, request=Request({})), batch.shape
        try:
            pickle.dump(record, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            error.add_note(
                f"The rows are buffered in {tempfile.gettempdir()} for a second pass. Set TMPDIR "
                "to a directory with more free space, or pass the rows as a file."
            )
            raise
        self._n_batches += 1

    def read(self, request: Request) -> Iterator[Batch]:
        self._file.seek(0)
        for _ in range(self._n_batches):
            batch, shape = pickle.load(self._file)
            chunks = [
                chunk._replace(
                    columns=tuple(
                        column.broadcast((*shape, column.n_rows)) for column in chunk.columns
                    )
                )
                for chunk in batch.chunks
            ]
            yield batch._replace(chunks=chunks, request=request)


@contextlib.contextmanager
def _open_spool(request: Request) -> Iterator[_Spool | None]:
    """Yield a `_Spool`, or None if the source of `request` can be read twice."""
    if request.source.can_be_read_twice:
        yield None
        return
    with tempfile.TemporaryFile(prefix="slrfast-") as file:
        yield _Spool(file)
