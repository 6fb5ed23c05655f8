"""`Moments`: the mergeable sufficient statistics of one regression or many."""

from collections.abc import Mapping
from typing import Any, Self
lazy import json

import numpy as np

from slrfast import _kernel as kernel
from slrfast._columns.names import SeriesNames
from slrfast._data.align import reject_none
from slrfast._data.convert import reject_expression, to_numeric_column
from slrfast._data.method_arguments import (
    convert_regroup_keys,
    convert_statistic_keys,
    normalize_index,
    parse_halflife,
)
from slrfast._data.request import Request
from slrfast._data.small_updates import view_dense_table, view_small_update
from slrfast._engine.run import run
from slrfast._engine.states import compute_state
from slrfast._fit import Fit
from slrfast._inference.formulas import compute_t_pvalue
from slrfast._inference.model import build_line
from slrfast._sources import make_request, replace_columns
from slrfast._state import decay, windows
from slrfast._state.accumulator import Accumulator
from slrfast._state.state import Labels, State, make_empty_state, regroup_state
from slrfast._state.sums import read_statistic, to_states
from slrfast._state.windows import WindowRows
from slrfast._util.parallel import check_workers
from slrfast._util.time_units import check_numeric_x_unit, check_time_unit, resolve_time_unit
from slrfast._util.types import Array, PathOrFile, PerFit, Shape, has_type_attribute, is_instance
from slrfast._window.discounted import DiscountedReducer, check_halflife_arguments
from slrfast._window.window_rows import WindowReducer, parse_live_window
lazy from slrfast._sources.state_table import read_state_table
lazy from slrfast._state import serialization
lazy from slrfast._state.serialization import describe_source, read_archive, write_archive
lazy from slrfast._state.table import to_table


class Moments:
    """The sufficient statistics of the rows seen so far.

    Add rows with `update`, merge with ``+``, and read the regression with `fit`. However the rows
    are chunked, ordered or merged, the fit agrees to 13 digits. It is thread-safe.

    Parameters
    ----------
    time_unit : {"ns", "us", "ms", "s", "m", "h", "D", "W", "Y"}, optional
        The unit of x if it is a time; by default, days. A year has 365.25 days. With a unit, adding
        numeric x raises ValueError.
    halflife : float or duration, optional
        Discount older rows as `slrfast.ewm` does, to 11 digits. With a duration, rows and states
        may be in any order. With a row count, rows must be in order, and states cannot be merged.
    window : int or duration, optional
        Keep only each fit's latest rows, as in the last window of `slrfast.rolling`. With a
        duration, rows may be in any order, and a row that is older than its group's window is
        dropped. A state with a window cannot be merged or regrouped; its ``fit().moments`` can.

    Examples
    --------
    >>> import slrfast
    >>> monday = slrfast.Moments().update([1, 2], [1, 3])
    >>> tuesday = slrfast.Moments().update([3, 4], [2, 5])
    >>> round((monday + tuesday).fit().slope, 12)
    1.1
    """

    __slots__ = ("__weakref__", "_explicit_time_unit", "_metadata", "_skipped_lines", "_total")
    # `_explicit_time_unit` is the `time_unit` argument. The labels cannot distinguish an explicit
    # "D" from the default.
    _explicit_time_unit: str | None
    _metadata: str | None  # The metadata is stored as JSON text.
    _skipped_lines: tuple[str, ...]  # The summary lists these skipped lines. They are not saved.

    def __init__(
        self, *, time_unit: str | None = None, halflife: Any = None, window: Any = None
    ) -> None:
        self._explicit_time_unit, time_unit = time_unit, resolve_time_unit(time_unit)
        check_time_unit(time_unit)
        if halflife is not None and window is not None:
            raise ValueError(
                f"halflife and window cannot be given together; got halflife={halflife!r} and "
                f"window={window!r}"
            )
        self._metadata, self._skipped_lines = None, ()
        self._total = Accumulator(
            make_empty_state(time_unit, None if halflife is None else parse_halflife(halflife)),
            None if window is None else windows.make_empty_rows(parse_live_window(window)),
        )

    @classmethod
    def _from_state(cls, state: State, window_rows: WindowRows | None = None) -> Self:
        moments = cls()
        moments._total = Accumulator(state, window_rows)
        return moments

    def _derive_moments(self, state: State, window_rows: WindowRows | None = None) -> Self:
        """Return a new `Moments` of `state`, with the skipped lines and time unit of `self`."""
        moments = self._from_state(state, window_rows)
        moments._skipped_lines = self._skipped_lines
        moments._explicit_time_unit = self._explicit_time_unit
        return moments

    def _get_state(self) -> State:
        return self._total.read()

    def _check_x_kind(self, state: State) -> None:
        """Raise ValueError if `state` has rows of numeric x and `time_unit` was specified."""
        if self._explicit_time_unit and state.labels.x_kind == "number" and state.has_rows():
            check_numeric_x_unit(self._explicit_time_unit)

    def _reject_window(self, operation: str, advice: str = "use fit().moments") -> None:
        if self.window is not None:
            raise ValueError(
                f"a state with window={self.window!r} cannot be {operation}, which requires "
                f"window=None; {advice}, which holds the sums of the rows in the current windows"
            )

    @kernel.add_update_fast_path(view_dense_table)
    def update(
        self,
        x: Any,
        y: Any,
        *,
        data: Any = None,
        weights: Any = None,
        frequencies: Any = None,
        by: Any = None,
        times: Any = None,
        axis: int = 0,
        nan_policy: str = "omit",
        workers: int | None = None,
        progress: bool = False,
    ) -> Self:
        """Add rows, or one event of scalars. If this raises, the state is unchanged.

        In an event, x and `times` are numbers, dates or durations, and `by` is one key or a dict of
        keys. `data` may be one record: a mapping of scalars. An event or a small batch takes the
        same time however many groups the state has.

        On a state of many series, a scalar x with one y per series adds one row to each series.

        Parameters
        ----------
        x, y, data, weights, frequencies, by, axis, nan_policy, workers, progress
            As for `slrfast.fit`.
        times : array_like or column name, optional
            For a `halflife` or `window` that is a duration: each row's time. By default, x.

        Returns
        -------
        Moments
            This object.

        Examples
        --------
        >>> import slrfast
        >>> slrfast.Moments().update([1, 2, 3], [1, 3, 2]).update(4, 5).n
        4
        """
        accumulator = self._total
        read_options = axis, nan_policy, workers, progress, accumulator.time_unit
        request = make_request(
            x, y, data, *read_options, weights=weights, frequencies=frequencies, times=times, by=by
        )
        # The kernel would accept numeric x after a first chunk whose x is all missing.
        awaits_time_x = self._explicit_time_unit and accumulator.labels.x_kind == "number"
        small_update = (
            None if awaits_time_x else view_small_update(request, bool(accumulator.series_shape))
        )
        if small_update is None or not accumulator.try_add_update(small_update):
            state, window_rows = _reduce_update(accumulator, request)
            self._check_x_kind(state)
            accumulator.add(state, workers, window_rows, small_update)
            self._skipped_lines += request.source.skipped_lines
        return self

    @kernel.add_statistic_fast_path(compute_t_pvalue)
    def get_statistic(self, name: str, key: Any = None) -> float:
        """Return one statistic of one fit, in constant time and without creating a `Fit`.

        Parameters
        ----------
        name : {"n", "slope", "intercept", "slope_stderr", "slope_t", "slope_p", "sigma", "r2"}
            As for `Fit`.
        key : scalar or tuple, optional
            For a state with groups, as for `group`.

        Returns
        -------
        float
            The statistic of ``group(key).fit()``. If that call would raise for too few rows or
            constant x, every statistic except `n` is NaN.

        Raises
        ------
        KeyError
            If `key` is not a group of the state.

        Examples
        --------
        >>> import slrfast
        >>> state = slrfast.Moments().update(1, 1, by="a").update(3, 2, by="a")
        >>> state.get_statistic("slope", "a")
        0.5
        """
        if not isinstance(name, str) or name not in kernel.LIVE_STATISTICS:
            raise ValueError(
                f"name must be one of {', '.join(kernel.LIVE_STATISTICS)}; got {name!r}; "
                "for any other statistic, use fit()"
            )
        if shape := self._total.series_shape:
            raise ValueError(
                f"get_statistic requires one series; this state's series have the shape {shape}; "
                "use fit(), or group(key).fit() for one group"
            )
        return self._total.read_statistic(kernel.LIVE_STATISTICS[name], key, compute_t_pvalue)

    def fit(self, *, intercept: bool = True) -> Fit:
        """Fit the rows seen so far. Later updates do not change the result.

        Parameters
        ----------
        intercept : bool
            If false, the line passes through the origin.

        Returns
        -------
        Fit

        Raises
        ------
        ValueError
            If a single regression has too few rows, or constant x. In an array, that fit is NaN.

        Examples
        --------
        >>> import slrfast
        >>> slrfast.Moments().update([1, 2], [3, 6]).fit(intercept=False).slope
        3.0
        """
        line = build_line(self._get_state(), intercept)
        line.require_line()
        line.skipped_lines = self._skipped_lines
        return Fit(line)

    def copy(self) -> Self:
        """Return an independent copy.

        Examples
        --------
        >>> import slrfast
        >>> moments = slrfast.Moments().update([1, 2], [1, 3])
        >>> moments.copy().update(3, 2).n, moments.n
        (3, 2)
        """
        duplicate = type(self)()
        duplicate._total, duplicate._skipped_lines = self._total.copy(), self._skipped_lines
        duplicate._metadata, duplicate._explicit_time_unit = (
            self._metadata,
            self._explicit_time_unit,
        )
        return duplicate

    def rename(self, *, x: str | None = None, y: str | None = None) -> Self:
        """Return a copy with new names. States with different names cannot be merged.

        Parameters
        ----------
        x, y : str, optional
            The new names. An omitted name is unchanged.

        Examples
        --------
        >>> import slrfast
        >>> slrfast.Moments().update([1, 2], [1, 3]).rename(y="kwh").y_name
        'kwh'
        """
        names = {"x_name": x, "y_name": y}
        for parameter, name in (("x", x), ("y", y)):
            if not isinstance(name, str | None):
                raise TypeError(f"{parameter} must be text or None; got {type(name).__name__}")
        state, window_rows = self._total.read_checkpoint()
        for parameter, series_names, name in zip(
            "xy", state.labels.series or (), (x, y), strict=False
        ):
            if series_names and name is not None:
                raise ValueError(
                    f"{parameter} must be None for a state with several {parameter} series, which "
                    f"cannot share one name; got {name!r}; select one series first"
                )
        label_updates: dict[str, Any] = {
            label: name for label, name in names.items() if name is not None
        }
        label_updates["from_table"] = state.labels.from_table or x is not None
        labels = state.labels._replace(**label_updates)
        return self._derive_moments(state._replace(labels=labels), window_rows)

    def regroup(self, by: Any = None, *, workers: int | None = None) -> Self:
        """Merge groups, as if the rows had been grouped by other keys.

        Parameters
        ----------
        by : key name, list of names or mapping, optional
            The keys to keep. A mapping gives new names to columns with one entry per group, in the
            order of `groups`, or to the state's own keys. None merges all the groups.
        workers : int, optional
            The maximum number of threads.

        Examples
        --------
        >>> import slrfast
        >>> keys = {"store": list("aabb"), "day": [1, 2, 1, 2]}
        >>> daily = slrfast.Moments().update([1, 2, 1, 2], [1, 3, 2, 5], by=keys)
        >>> daily.regroup("store").fit().slope
        array([2., 3.])
        >>> daily.regroup({"first": daily.groups["day"] == 1}).n
        array([2, 2])
        """
        if workers is not None:
            check_workers(workers)
        self._reject_window("regrouped")
        state = self._total.read(workers)
        return self._derive_moments(regroup_state(state, convert_regroup_keys(state, by), workers))

    def __getitem__(self, index: Any) -> Self:
        """Select states as NumPy selects from an array of shape `shape`, or series by name."""
        state, window_rows = self._total.read_checkpoint()
        if not state.shape:
            raise TypeError(
                "a Moments of shape () cannot be indexed; indexing requires an array of fits"
            )
        index = normalize_index(index, state.shape, state.keys, state.labels.series)
        if window_rows is not None:
            window_rows = windows.take_fits(window_rows, windows.tag_fits(state).select(index))
        return self._derive_moments(state.select(index), window_rows)

    def group(self, key: Any) -> Self:
        """Return a copy of the state of one group, in time independent of the number of groups.

        Parameters
        ----------
        key : scalar or tuple
            A tuple if there are several key columns. None stands for a missing key. For keys with
            a time zone, text with no offset is a local time, and a datetime64 is in UTC.

        Examples
        --------
        >>> import slrfast
        >>> slrfast.Moments().update([1, 2, 3], [1, 3, 2], by=list("aab")).group("a").n
        2
        """
        return self._derive_moments(*self._total.read_group(key))

    def __add__(self, other: Moments) -> Self:
        if not isinstance(other, Moments):
            return NotImplemented
        return self.copy().__iadd__(other)

    def __radd__(self, other: int) -> Self:
        """Return a copy for ``0 + self``, so that the built-in `sum` works."""
        if type(other) is not int or other != 0:
            return NotImplemented
        total = self.copy()
        total._metadata = None
        return total

    def __iadd__(self, other: Moments) -> Self:
        if not isinstance(other, Moments):
            return NotImplemented
        for operand in (self, other):
            operand._reject_window("merged")
        decay.require_mergeable(self._total.halflife)
        self._check_x_kind(state := other._get_state())
        self._total.add(state)
        self._skipped_lines += other._skipped_lines
        self._metadata = None
        return self

    def __repr__(self) -> str:
        shape_suffix = f", shape {self.shape}" if self.shape else ""
        return f"<Moments of {np.sum(self.n):,} rows{shape_suffix}>"

    @property
    def shape(self) -> Shape:
        """``()`` for one regression, ``(g,)`` for groups, or the shape of the array of fits."""
        return self._total.shape

    @property
    def groups(self) -> dict[str, Array] | None:
        """Each key column's name and values, or None without groups.

        A missing key is NaN among floats, NaT among times, and otherwise None.
        """
        return self._get_state().get_group_keys()

    @property
    def series(self) -> list[str | int] | None:
        """The names of the series along the last axis, or None if they have none."""
        series = self._total.labels.series
        return None if series is None else series.get_display_names()

    @property
    def x_name(self) -> str:
        """The name of the x column, or ``"x"``."""
        return str(self._total.labels.x_name)

    @property
    def y_name(self) -> str:
        """The name of the y column, or ``"y"``."""
        return str(self._total.labels.y_name)

    @property
    def x_kind(self) -> str:
        """``"number"``, ``"datetime"`` or ``"timedelta"``."""
        return self._total.labels.x_kind

    @property
    def time_unit(self) -> str:
        """The unit of x, if it is a time."""
        return self._total.labels.time_unit

    @property
    def halflife(self) -> float | str | None:
        """A number of rows, a duration such as ``"90D"``, or None if no row is discounted."""
        return decay.to_halflife_argument(self._total.halflife)

    @property
    def window(self) -> int | str | None:
        """A number of rows, a duration such as ``"30m"``, or None if no row leaves the state."""
        return windows.to_window_argument(self._total.window)

    @property
    def last_time(self) -> Any:
        """Each fit's latest time, if `window` or `halflife` is a duration; otherwise None.

        It is a datetime64, in UTC for aware times, or a timedelta64; NaT for a fit with no rows.
        ``state[state.last_time > cutoff]`` drops idle groups.
        """
        state, window_rows = self._total.read_checkpoint()
        window_or_halflife = state.labels.halflife if window_rows is None else window_rows.window
        if window_or_halflife is None or not decay.is_timed(window_or_halflife):
            return None
        if window_rows is None:
            has_rows = state.values[0] + state.values[1] > 0
            nanoseconds = np.where(has_rows, state.values[kernel.DISCOUNTED_FIELDS :], np.nan)
        else:
            nanoseconds = windows.get_latest_times(window_rows).reshape(2, *state.shape)
        return decay.to_times(nanoseconds, decay.has_elapsed_times(window_or_halflife))[()]

    @property
    def weighted(self) -> bool:
        """Whether any rows were added with weights."""
        return self._total.labels.weighted

    # The means and sums below are weighted if the rows have weights.

    @property
    def n(self) -> PerFit:
        """The number of rows used."""
        return self._get_state().get_counts("n")

    @property
    def n_missing(self) -> PerFit:
        """The number of rows omitted because x, y or the weight was missing."""
        return self._get_state().get_counts("n_missing")

    @property
    def sum_weights(self) -> PerFit:
        """The sum of the weights, which equals `n` if the rows are unweighted."""
        return read_statistic(self._get_state(), "sum_weights")

    @property
    def mean_x(self) -> PerFit:
        """The mean of x, in `time_unit` if x is a time."""
        return read_statistic(self._get_state(), "mean_x")

    @property
    def mean_y(self) -> PerFit:
        """The mean of y."""
        return read_statistic(self._get_state(), "mean_y")

    @property
    def std_x(self) -> PerFit:
        """The sample standard deviation of x, with any weights scaled to a mean of 1."""
        return read_statistic(self._get_state(), "std_x")

    @property
    def std_y(self) -> PerFit:
        """The sample standard deviation of y, with any weights scaled to a mean of 1."""
        return read_statistic(self._get_state(), "std_y")

    @property
    def sxx(self) -> PerFit:
        """The sum of squares of x about its mean."""
        return read_statistic(self._get_state(), "sxx")

    @property
    def sxy(self) -> PerFit:
        """The sum of products of x and y about their means."""
        return read_statistic(self._get_state(), "sxy")

    @property
    def syy(self) -> PerFit:
        """The sum of squares of y about its mean."""
        return read_statistic(self._get_state(), "syy")

    @property
    def sum_x(self) -> PerFit:
        """The sum of x."""
        return read_statistic(self._get_state(), "sum_x")

    @property
    def sum_y(self) -> PerFit:
        """The sum of y."""
        return read_statistic(self._get_state(), "sum_y")

    @property
    def sum_xx(self) -> PerFit:
        """The sum of x²."""
        return read_statistic(self._get_state(), "sum_xx")

    @property
    def sum_xy(self) -> PerFit:
        """The sum of xy."""
        return read_statistic(self._get_state(), "sum_xy")

    @property
    def sum_yy(self) -> PerFit:
        """The sum of y²."""
        return read_statistic(self._get_state(), "sum_yy")

    @classmethod
    def from_sums(
        cls,
        *,
        n: Any,
        sum_x: Any,
        sum_y: Any,
        sum_xx: Any,
        sum_xy: Any,
        sum_yy: Any,
        by: Any = None,
    ) -> Self:
        """Create a state from raw, uncentred sums.

        The result is only as accurate as these sums. A residual sum of squares that is negative
        by rounding error counts as 0; inconsistent sums raise ValueError.

        Parameters
        ----------
        n, sum_x, sum_y, sum_xx, sum_xy, sum_yy : scalar or array_like
            The number of rows, and the sums of x, y, x², xy and y². Where `n` is 0, the sums may
            be missing.
        by : array_like, mapping or table, optional
            The keys of each entry along the first axis, as from SQL's ``GROUP BY``. Entries with
            equal keys merge. For scalar statistics, a key may be a scalar.

        Examples
        --------
        >>> import slrfast
        >>> moments = slrfast.Moments.from_sums(
        ...     n=4, sum_x=10, sum_y=11, sum_xx=30, sum_xy=33, sum_yy=39
        ... )
        >>> moments.fit().slope
        1.1
        """
        sums = {
            "sum_x": sum_x,
            "sum_y": sum_y,
            "sum_xx": sum_xx,
            "sum_xy": sum_xy,
            "sum_yy": sum_yy,
        }
        return cls._from_statistics({"n": n} | sums, by, are_raw=True)

    @classmethod
    def from_centered(
        cls, *, n: Any, mean_x: Any, mean_y: Any, sxx: Any, sxy: Any, syy: Any, by: Any = None
    ) -> Self:
        """Create a state from means and centred sums, as SQL's ``regr_*`` functions return.

        The result is only as accurate as these statistics, as with `from_sums`.

        Parameters
        ----------
        n, mean_x, mean_y, sxx, sxy, syy : scalar or array_like
            The number of rows, the means, and the sums of squares and products about the means:
            ``regr_count``, ``regr_avgx``, ``regr_avgy``, ``regr_sxx``, ``regr_sxy`` and
            ``regr_syy``. Where `n` is 0, the others may be missing.
        by : array_like, mapping or table, optional
            As for `from_sums`.

        Examples
        --------
        >>> import slrfast
        >>> moments = slrfast.Moments.from_centered(
        ...     n=4, mean_x=2.5, mean_y=2.75, sxx=5, sxy=5.5, syy=8.75
        ... )
        >>> moments.fit().slope
        1.1
        >>> daily = slrfast.Moments.from_centered(
        ...     n=2, mean_x=[1.5, 3.5], mean_y=[2, 3.5], sxx=0.5, sxy=[1, 1.5], syy=[2, 4.5],
        ...     by={"day": [1, 2]},
        ... )
        >>> daily.group(2).fit().slope, round(daily.regroup().fit().slope, 12)
        (3.0, 1.1)
        """
        statistics = {
            "n": n,
            "mean_x": mean_x,
            "mean_y": mean_y,
            "sxx": sxx,
            "sxy": sxy,
            "syy": syy,
        }
        return cls._from_statistics(statistics, by, are_raw=False)

    @classmethod
    def _from_statistics(cls, statistics: dict[str, Any], by: Any, are_raw: bool) -> Self:
        columns = {name: to_numeric_column(values, name) for name, values in statistics.items()}
        state = State(to_states(columns, are_raw), Labels("D"))
        if by is not None:
            keys = convert_statistic_keys(by, statistics, state.shape)
            values = state.values if state.shape else state.values[:, None]
            state = regroup_state(state._replace(values=values), keys, None)
        return cls._from_state(state)

    def to_dict(self) -> dict[str, Array]:
        """Return the state as 1-D columns, one row per fit, for a Parquet file or a database.

        `from_dict` reads them back. For the statistics of the fits, see `Fit.to_dict`.

        Examples
        --------
        >>> import slrfast
        >>> table = slrfast.Moments().update([1, 2, 3], [1, 3, 2], by=list("aab")).to_dict()
        >>> table["group"].tolist(), table["n"].tolist()
        (['a', 'b'], [2.0, 1.0])
        """
        self._reject_window("converted to a table", "use save() to keep its rows, or fit().moments")
        return to_table(self._get_state())

    @classmethod
    def from_dict(cls, table: Any) -> Self:
        """Read the columns of `to_dict` back, bit for bit. Rows with the same key merge.

        Parameters
        ----------
        table : table, stream or path
            As `data` is for `slrfast.fit`, but not on Dask or Spark. It may hold any of the rows
            of one or more states, in any order. The case of its column names is ignored.

        Raises
        ------
        ValueError
            If the table is empty, corrupt, not a state, or from a newer slrfast.

        Examples
        --------
        >>> import slrfast
        >>> table = slrfast.Moments().update([1, 2], [1, 3]).to_dict()
        >>> slrfast.Moments.from_dict([table, table]).n
        4
        """
        return cls._from_state(read_state_table(table))

    def save(self, target: PathOrFile, *, metadata: Mapping[str, Any] | None = None) -> None:
        """Write the state, bit for bit, as an ``.npz`` archive with no pickled object.

        Parameters
        ----------
        target : path or binary file object
            A path is used as given, and a crash leaves any existing file intact. A file object
            need not be seekable. It is flushed, and stays open.
        metadata : mapping, optional
            JSON values with `str` keys, such as a stream's offset, to write atomically with the
            state. The `metadata` of an earlier checkpoint is written only if it is passed here.

        Raises
        ------
        ValueError
            If the path has the suffix of a table, such as ``.parquet``. For a table, use `to_dict`.

        Examples
        --------
        >>> import slrfast, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     slrfast.Moments().update([1, 2], [1, 3]).save(f"{directory}/monday.npz")
        """
        write_archive(self._to_arrays(serialization.encode_metadata(metadata)), target)

    @classmethod
    def load(cls, source: PathOrFile) -> Self:
        """Read a state that `save` wrote.

        Parameters
        ----------
        source : path or binary file object
            A file object is read from its current position to its end, and need not be seekable.

        Raises
        ------
        ValueError
            If the file is truncated, corrupt, not a state, or from a newer slrfast.

        Examples
        --------
        >>> import io, slrfast
        >>> file = io.BytesIO()
        >>> slrfast.Moments().update([1, 2], [1, 3]).save(file, metadata={"offset": 2})
        >>> state = slrfast.Moments.load(io.BytesIO(file.getvalue()))
        >>> state.n, state.metadata
        (2, {'offset': 2})
        """
        moments = cls()
        moments._restore_arrays(read_archive(source), describe_source(source))
        return moments

    @property
    def metadata(self) -> dict[str, Any] | None:
        """A copy of the mapping that was saved with this state, or None.

        Updates, copies and pickles keep it. The result of a merge or a selection has no metadata.
        """
        return None if self._metadata is None else json.loads(self._metadata)

    def _to_arrays(self, metadata: str | None) -> dict[str, Array]:
        checkpoint = serialization.Checkpoint(*self._total.read_checkpoint(), metadata)
        return serialization.to_arrays(checkpoint)

    def _restore_arrays(self, arrays: Mapping[str, Array], source: str) -> None:
        state, window_rows, self._metadata = serialization.from_arrays(arrays, source)
        self._total, self._skipped_lines = Accumulator(state, window_rows), ()
        self._explicit_time_unit = None

    def __getstate__(self) -> dict[str, Array]:
        return self._to_arrays(self._metadata)

    def __setstate__(self, arrays: dict[str, Array]) -> None:
        self._restore_arrays(arrays, "this pickle")


Moments.__module__ = "slrfast"  # Pickles store this public path, so that `_moments` can be renamed.


def _reduce_update(accumulator: Accumulator, request: Request) -> tuple[State, WindowRows | None]:
    """Return the state of the rows of `request`, and their window rows or None."""
    halflife, window = accumulator.halflife, accumulator.window
    if window is None:
        check_halflife_arguments(request, halflife)
    if request.data is None and _is_scalar(request.columns["x"]):
        request = _to_single_row_request(request, accumulator)
    if window is not None:
        return run(WindowReducer(request, window), request)
    if halflife is not None:
        return run(DiscountedReducer(halflife), request), None
    return compute_state(request), None


def _to_single_row_request(request: Request, accumulator: Accumulator) -> Request:
    """Convert a scalar x with one y per series to a request for one row of all series."""
    y, shape = request.columns["y"], accumulator.series_shape
    reject_expression(request.columns["x"], "x")
    if isinstance(by := request.columns.get("by"), tuple | list) and len(by) > 1:
        raise ValueError(
            "by must be one key or a dict of keys for a single event; got a "
            f"{type(by).__name__} of {len(by)} keys. Pass several keys by name, as in "
            "by={'site': 'north', 'sensor': 1}"
        )
    if not shape:
        if accumulator.is_empty() and has_type_attribute(y, "__len__") and np.size(y) > 1:
            reject_none(request.columns["x"], "x")
            raise ValueError(
                "x and y must have equal lengths on an empty state, where y could be many series "
                f"or many rows; got a scalar x and y of size {np.size(y)}; for one row of many "
                "series, start with update([x], [row]), or for a pandas row update([x], "
                "row.to_frame().T); for many rows of one series, repeat x"
            )
        return request
    if is_instance(y, "pandas", "Series") and _is_unlabelled_index(
        y.index, accumulator.labels.series
    ):
        y = y.to_numpy(na_value=np.nan)
    if (
        not (has_type_attribute(y, "iloc") or has_type_attribute(y, "expand_dims"))
        and np.shape(y) != shape
    ):
        return request
    if request.axis != 0:
        raise ValueError(
            f"axis must be 0 for a scalar x with one y per series; got {request.axis!r}"
        )
    columns = {
        role: column if role == "by" else _add_row_axis(column)
        for role, column in (request.columns | {"y": y}).items()
    }
    return replace_columns(request, columns)


def _is_unlabelled_index(index: Any, series: SeriesNames | None) -> bool:
    """Return whether `index` is pandas' default RangeIndex while all `series` names are text."""
    is_default_range = is_instance(index, "pandas", "RangeIndex") and (index.start, index.step) == (
        0,
        1,
    )
    return (
        is_default_range
        and series is not None
        and all(isinstance(name, str) for name in series.get_display_names())
    )


def _is_scalar(value: Any) -> bool:
    return not has_type_attribute(value, "__len__") or getattr(value, "ndim", 1) == 0


def _add_row_axis(column: Any) -> Any:
    """Return `column` with a new leading axis of length 1. A scalar is returned unchanged."""
    if _is_scalar(column):
        return column
    if has_type_attribute(column, "iloc"):  # The pandas index holds the series names.
        return column.to_frame().T.reset_index(drop=True) if column.ndim == 1 else column
    if has_type_attribute(column, "expand_dims"):  # The xarray coordinates hold the series names.
        return column.expand_dims("slrfast_row_axis")
    return [column] if isinstance(column, list | tuple) else np.asanyarray(column)[None]
