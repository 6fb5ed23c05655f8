"""`Line`: a fitted line or an array of them, with lazily computed statistics."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from slrfast import _kernel as kernel
from slrfast._columns.column import Column
from slrfast._columns.keys import KeyLookup, Keys, make_unique_name
from slrfast._columns.names import SeriesNames
from slrfast._inference import formulas
from slrfast._inference.formulas import (
    Covariance,
    Interval,
    TTest,
    check_alternative,
    compute_t_pvalue,
)
from slrfast._state.decay import to_halflife_argument
from slrfast._state.state import FIELDS, Labels, State, get_field, resolve_axis_index
from slrfast._util import parallel
from slrfast._util.time_units import get_tick_ratio
from slrfast._util.types import Array, Codes, Count, Floats, Index, Shape, Statistic, unwrap_scalar

# A table has these statistics by default, in this column order.
DEFAULT_STATISTICS = (
    *("n", "n_missing", "df_resid"),
    *("slope", "slope_stderr", "slope_t", "slope_p"),
    *("intercept", "intercept_stderr", "intercept_t", "intercept_p"),
    *("sigma", "r", "r2", "adj_r2", "f", "f_p"),
    *("ss_regression", "ss_residual", "ss_total", "loglik", "aic", "bic"),
)
# Each confidence limit maps to its parameter, and to its index in that parameter's interval.
CONFIDENCE_LIMITS = frozendict(
    slope_low=("slope", 0),
    slope_high=("slope", 1),
    intercept_low=("intercept", 0),
    intercept_high=("intercept", 1),
)
_MAX_SERIAL_VALUES = 1 << 18  # A state array up to this size is read in one kernel call.

# `kernel.read_standard_errors` returns these statistics, in this order.
_ERROR_STATISTICS = ("sigma", "df", "slope", "centre", "correlation", "intercept")


class cached_readonly[Value]:
    """A cached property whose arrays are read-only, because other statistics depend on them."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute, self._name = compute, compute.__name__

    def __get__(self, line: object, owner: type | None = None) -> Value:
        value = line.__dict__[self._name] = self._compute(line)
        if isinstance(value, np.ndarray):
            value.flags.writeable = False
        return value


class RowLabels(NamedTuple):
    labels: Any  # `labels` has one label per row, and supports indexing by an integer array.
    axis: int


def count_coefficients(intercept: object) -> int:
    if not isinstance(intercept, bool | np.bool_):
        raise TypeError(f"intercept must be True or False; got {intercept!r}")
    return 2 if intercept else 1


class Line:
    """A regression model: a state, an intercept flag, and a covariance.

    `Fit` documents the statistics. Each is computed on first access, is a scalar or has the shape
    `shape`, and is NaN where the line is undefined. `read_statistic` calls the kernel for the
    statistics that need double-double arithmetic.
    """

    row_labels: RowLabels | None = None  # `row_labels` is set for windows over labelled rows.
    row_axis = 0  # If `has_row_axis`, the windows are along `row_axis`.
    has_row_axis = False  # If true, there is one window for each entry along `row_axis`.
    # For grouped windows, `row_groups` holds the group code of each fit.
    row_groups: Array | None = None
    # Each string describes lines that were skipped in a text file.
    skipped_lines: tuple[str, ...] = ()
    # In a `WithinLine`, `absorbed` names the key columns of the fixed effects.
    absorbed: tuple[str, ...] = ()

    def __init__(
        self,
        state: State,
        intercept: bool = True,
        min_rows: int = 0,
        robust: Covariance | None = None,
    ) -> None:
        self.state = state
        self.labels: Labels = state.labels
        self.coefficients = 2 if intercept is True else count_coefficients(intercept)
        self.min_rows = min_rows  # `min_rows` is a window's minimum row count, or 0 for other fits.
        self.robust = robust

    def __reduce__(self) -> tuple[object, ...]:
        return self._stored_type, (self.state, self.has_intercept, self.min_rows, self.robust)

    @property
    def _stored_type(self) -> type[Line]:
        """The class for pickles and derived lines. It is constructed from a state, without rows."""
        return Line

    def _derive_line(self, state: State, robust: Covariance | None) -> Line:
        line = self._stored_type(state, self.has_intercept, self.min_rows, robust)
        return self._copy_skipped_lines(line)

    def _copy_skipped_lines[Derived: Line](self, line: Derived) -> Derived:
        line.skipped_lines = self.skipped_lines
        return line

    @property
    def shape(self) -> Shape:
        return self.state.shape

    @property
    def keys(self) -> Keys | None:
        return self.state.keys

    @property
    def series(self) -> SeriesNames | None:
        return self.labels.series

    @property
    def series_shape(self) -> Shape:
        """The shape of the fits without the group axis."""
        return self.shape[self.keys is not None :]

    @property
    def interleaves_groups(self) -> bool:
        """Whether the fits are windows that belong to more than one group."""
        codes = self.row_groups
        return codes is not None and codes.size > 0 and bool(codes.min() < codes.max())

    @property
    def has_intercept(self) -> bool:
        return self.coefficients == 2

    @property
    def n_coefficients(self) -> Count:
        """The number of coefficients, including absorbed intercepts."""
        return self.coefficients

    @property
    def covariance_kind(self) -> str | None:
        return None if self.robust is None else self.robust.kind

    def get_groups(self) -> dict[str, Array] | None:
        return None if self.keys is None else self.state.get_group_keys()

    @cached_readonly
    def lookup(self) -> KeyLookup:
        if self.keys is None:
            raise ValueError(
                "selecting a group by key requires a fit with by=, but this fit has no groups"
            )
        return KeyLookup(self.keys, self.labels.key_types)

    def select(self, index: Index) -> Line:
        robust = None if self.robust is None else self.robust.select(index)
        line = self._derive_line(self.state.select(index), robust)
        if self.row_groups is not None:
            line.row_groups = np.array(self.row_groups[index])
        if self.has_row_axis and self.row_axis in (0, len(self.shape) - 1):
            row_indices = resolve_axis_index(index, self.shape, self.row_axis)
            if np.ndim(row_indices):
                labels = None if self.row_labels is None else self.row_labels.labels[row_indices]
                line.set_row_axis(len(line.shape) - 1 if self.row_axis else 0, labels)
        return line

    def set_row_axis(self, axis: int, labels: Any) -> None:
        """Record that the fits along `axis` are windows. `labels` is as in `RowLabels`, or None."""
        self.has_row_axis, self.row_axis = True, axis
        self.row_labels = None if labels is None else RowLabels(labels, axis)

    def align_series(self, series: SeriesNames | None) -> Line:
        """Return the lines reordered to match `series`. A series that is absent here gets NaN.

        If no name matches, series are paired by position and `self` is returned.
        """
        if series is None or self.series is None or series == self.series:
            return self
        if not self.series.has_common_name(series):
            return self
        robust = self.robust and self.robust.select((..., self.series.match_indexes(series)))
        return self._derive_line(self.state.reindex_series(series), robust)

    def replace_covariance(self, covariance: Covariance) -> Line:
        return self._derive_line(self.state, covariance)

    def to_numeric_x(self) -> Line:
        """Return this line with x as a number of `time_unit`, instead of a time."""
        state = self.state._replace(labels=self.labels._replace(x_kind="number"))
        return self._derive_line(state, self.robust)

    def require_line(self) -> None:
        """Raise ValueError if a single regression has no slope. Arrays of fits never raise."""
        if self.shape or not math.isnan(self.slope):
            return
        if self.n < self.coefficients:
            missing_note = f" ({self.n_missing} more had missing values)" if self.n_missing else ""
            raise ValueError(
                f"too few rows for a line: n must be at least {self.coefficients}; got "
                f"{self.n}{missing_note}"
            )
        if self.labels.halflife is not None:
            raise ValueError(
                "x must vary for the slope to be defined, but x is constant over the rows with "
                "non-negligible weight"
            )
        if self.has_intercept:
            raise ValueError(
                f"x must vary for the slope to be defined, but x is constant over all {self.n} rows"
            )
        raise ValueError(
            "x must have a nonzero value for a slope with intercept=False, but x is constant at "
            "zero"
        )

    def require_classical_covariance(self, operation: str) -> None:
        if self.robust is not None:
            raise ValueError(
                f"{operation} assumes independent errors of equal variance, so it requires the "
                f"classical covariance; got a robust fit ({self.robust.kind}): use the original fit"
                + ", or kind=None in pooled or within"
                * str(self.robust.kind).startswith("CR")
            )

    def reject_within_fit(self, operation: str) -> None:
        if self.absorbed:
            raise ValueError(
                f"{operation} requires an intercept; got a within fit, which has only the common "
                f"slope of the groups by {', '.join(self.absorbed)}. Use the grouped fit or its "
                "pooled()"
            )

    def require_undiscounted(self, operation: str) -> None:
        if self.labels.halflife is not None:
            halflife = to_halflife_argument(self.labels.halflife)
            raise ValueError(
                f"{operation} requires an undiscounted fit; got a fit with halflife={halflife!r}. "
                "Fit a subset of the rows without halflife="
            )

    def get_axis_indices(self, axis: int) -> Array:
        """Return each fit's index along `axis`, as a 1-D array in C order."""
        return np.broadcast_to(np.indices(self.shape, sparse=True)[axis], self.shape).ravel()

    def get_key_column_names(self, reserved_names: Collection[str]) -> list[str]:
        """Return the name of each key in a table whose other columns are `reserved_names`."""
        keys = self.keys or {}
        names: list[str] = []
        for name in keys:
            other_names = {*reserved_names, *names, *(keys.keys() - {name})}
            if self.series is not None:
                other_names.add("series")
            names.append(make_unique_name(name, other_names))
        return names

    def build_label_columns(self, reserved_names: Collection[str]) -> dict[str, Array]:
        """Return the keys and the series name of each fit, as 1-D columns in C order."""
        columns: dict[str, Array] = {}
        if groups := self.get_groups():
            names = self.get_key_column_names(reserved_names)
            for name, values in zip(names, groups.values(), strict=True):
                columns[name] = np.repeat(values, math.prod(self.series_shape))
        if self.series is not None:
            series_names = np.array(self.series.get_display_names(), object)
            columns["series"] = np.tile(series_names, math.prod(self.shape[:-1]))
        return columns

    def build_labelled_columns(self, statistics: dict[str, Any]) -> dict[str, Array]:
        """Return 1-D columns with one row per fit: the keys, the series name, and `statistics`."""
        return self.build_label_columns(statistics) | {
            name: np.array(values).ravel() for name, values in statistics.items()
        }

    def list_default_statistics(self) -> tuple[str, ...]:
        robust = self.robust
        extra_names = () if robust is None else robust.get_extra_statistic_names(self.df_resid)
        return (*DEFAULT_STATISTICS, *extra_names)

    def to_dict(
        self, names: Sequence[str] = (), level: float = 0.95, reserved_names: Collection[str] = ()
    ) -> dict[str, Array]:
        """Return the keys, the series name and the statistics `names`, each of shape (fits,).

        A key is renamed if a statistic or one of `reserved_names` has its name. Pickled summaries
        refer to this method.
        """
        names = names or self.list_default_statistics()
        statistics = self.compute_statistics(names, level)
        table = self.build_label_columns((*names, *reserved_names))
        for name in names:  # `ravel` may copy, so `pop` frees each source array immediately.
            table[name] = statistics.pop(name).ravel()
        return table

    def compute_statistics(self, names: Sequence[str], level: float) -> dict[str, Array]:
        """Return each statistic in `names` as a new, writable array of shape `shape`.

        A name is that of an attribute, or one of `CONFIDENCE_LIMITS`, which are at `level`.
        """
        statistics, intervals = {}, {}
        for name in names:
            if name in CONFIDENCE_LIMITS:
                parameter, limit_index = CONFIDENCE_LIMITS[name]
                if parameter not in intervals:
                    intervals[parameter] = self.compute_confint(parameter, level, "two-sided")
                statistics[name] = np.asarray(intervals[parameter][limit_index])
            else:
                statistics[name] = np.array(getattr(self, name))
        return statistics

    # These methods call the kernel to read the state.

    @cached_readonly
    def _contiguous_states(self) -> tuple[Floats, Array | None]:
        """The C-contiguous state array, and the permutation that restores the fit axes, or None.

        Window states are stored with the row axis last, so this order avoids a copy.
        """
        values = self.state.values
        if values.ndim <= 2 or values.flags.c_contiguous:
            return values, None
        order = np.argsort([-stride for stride in values.strides[1:]], kind="stable")
        return np.ascontiguousarray(values.transpose(0, *(order + 1))), np.argsort(order)

    def read_statistic(self, statistic: int) -> Statistic:
        values = self.state.values
        if values.size <= _MAX_SERIAL_VALUES and (values.ndim <= 2 or values.flags.c_contiguous):
            return kernel.read_statistic(values, statistic, self.coefficients, self.min_rows)
        values, axes = self._contiguous_states
        result = np.empty(values.shape[1:])
        arguments = values, statistic, self.coefficients, self.min_rows, result.reshape(-1)
        parallel.run_over_ranges(
            lambda start, stop: kernel.read_statistics(*arguments, start, stop),
            result.size,
            parallel.STATISTIC_COST,
            None,
        )
        return result.transpose(axes) if axes is not None else result

    def compute_fitted_values(
        self, x: Column, groups: Codes | None = None, with_distances: bool = True
    ) -> tuple[Statistic, Floats]:
        """Return the fitted values at `x`, and x - mean_x (empty unless `with_distances`).

        `groups` holds the group index of each row of `x`, or -1 for an unknown group. If it is
        None, `x` broadcasts against `shape`.
        """
        self.reject_within_fit("a prediction")
        x_column = x
        if x.kind != self.labels.x_kind and not np.isnan(x.to_doubles()).all():
            raise TypeError(
                f"x must be {self.labels.x_kind} values, as in the fit, not {x.kind} values: "
                "times and numbers are not interchangeable"
            )
        line_indices = None
        if self.shape:
            line_indices, x_column = self._broadcast_lines(x, groups)
        fitted_values = np.empty(x_column.values.shape)
        distances = np.empty(fitted_values.shape if with_distances else 0)
        kernel_arguments = (
            *(self._contiguous_states[0], self.coefficients, self.min_rows),
            *(self._predictors if self.shape else None, line_indices, x_column.flatten()),
            *get_tick_ratio(x.time, self.labels.time_unit),
            *(fitted_values.reshape(-1), distances.reshape(-1) if with_distances else None),
        )

        def evaluate_range(start: int, stop: int) -> None:
            if kernel.predict_rows(*kernel_arguments, start, stop):
                raise ValueError(
                    f"x is infinite at position {np.isinf(x.to_doubles()).argmax()}; it must be "
                    "finite"
                )

        parallel.run_over_ranges(evaluate_range, fitted_values.size, parallel.PREDICTION_COST, None)
        return unwrap_scalar(fitted_values), distances

    @cached_readonly
    def _predictors(self) -> object:
        return kernel.make_predictors(self._contiguous_states[0], self.coefficients, self.min_rows)

    def _broadcast_lines(self, column: Column, groups: Codes | None) -> tuple[Array, Column]:
        """Broadcast the lines against `column`. Return the flat line indices and the column."""
        values, axes = self._contiguous_states
        line_indices = np.arange(values[0].size, dtype=np.int32).reshape(values.shape[1:])
        line_indices = line_indices if axes is None else line_indices.transpose(axes)
        if groups is not None:
            if groups.min(initial=0) < 0:
                if not self.shape[0]:
                    raise ValueError(
                        "predicting with by= requires at least 1 group, but this fit has no "
                        "groups: it was fitted to 0 rows"
                    )
                column = column.add_nulls((groups < 0).reshape(-1, *(1,) * (line_indices.ndim - 1)))
                groups = np.maximum(groups, 0)
            line_indices = groups if line_indices.ndim == 1 else line_indices[groups]
        if line_indices.shape == column.values.shape:
            return np.ascontiguousarray(line_indices).ravel(), column
        try:
            shape = np.broadcast_shapes(line_indices.shape, column.values.shape)
        except ValueError:
            raise ValueError(
                f"x must broadcast against the fit's shape {line_indices.shape}; got the shape "
                f"{column.values.shape}. To evaluate every line at every x, pass x[:, None]"
                + ("; to evaluate each x on its group's line, pass by=" if self.keys else "")
            ) from None
        return np.broadcast_to(line_indices, shape).flatten(), column.convert_to_mask().broadcast(
            shape
        )

    # These properties are the statistics that `Fit` exposes.

    @cached_readonly
    def n(self) -> Count:
        values = self.state.values
        return int(values[0]) if values.ndim == 1 else self.state.get_counts("n")

    @property
    def n_missing(self) -> Count:
        return self.state.get_counts("n_missing")

    @cached_readonly
    def df_resid(self) -> Count:
        df = self.n - self.coefficients
        if isinstance(df, int):
            return max(df, 0)
        return cast(Count, np.maximum(df, 0, out=df))

    @cached_readonly
    def covariance(self) -> Covariance:
        return self.robust or Covariance(
            None, self.read_statistic(kernel.CENTRE_STDERR), self.slope_stderr, 0.0, self.df_resid
        )

    @cached_readonly
    def slope(self) -> Statistic:
        return self.read_statistic(kernel.SLOPE)

    @cached_readonly
    def slope_stderr(self) -> Statistic:
        return (
            self.read_statistic(kernel.SLOPE_STDERR)
            if self.robust is None
            else self.robust.slope_stderr
        )

    @property
    def slope_df(self) -> Count | Statistic:
        return self.df_resid if self.robust is None else self.robust.slope_df

    @cached_readonly
    def rho(self) -> Statistic:
        rho = math.nan if self.robust is None else self.robust.rho
        return unwrap_scalar(np.broadcast_to(rho, self.shape))

    @cached_readonly
    def slope_t(self) -> Statistic:
        return formulas.compute_ratio(self.slope, self.slope_stderr)

    @cached_readonly
    def slope_p(self) -> Statistic:
        return compute_t_pvalue(self.slope_t, self.slope_df)

    @cached_readonly
    def slope_log10p(self) -> Statistic:
        return formulas.compute_log10_pvalue(self.slope_p, self.slope_t, self.slope_df)

    @cached_readonly
    def slope_q(self) -> Statistic:
        return formulas.compute_q_values(self.slope_p)

    @property
    def mean_x(self) -> Floats:
        return get_field(self.state.values, "mean_x")

    @cached_readonly
    def intercept(self) -> Statistic:
        return self.read_statistic(kernel.INTERCEPT)

    @cached_readonly
    def intercept_stderr(self) -> Statistic:
        if not self.has_intercept:
            return self.slope * np.nan
        return formulas.compute_mean_stderr(self.covariance, -self.mean_x)

    @cached_readonly
    def intercept_df(self) -> Count | Statistic:
        return self.df_resid if self.robust is None else self.robust.compute_df(-self.mean_x)

    @cached_readonly
    def intercept_t(self) -> Statistic:
        return formulas.compute_ratio(self.intercept, self.intercept_stderr)

    @cached_readonly
    def intercept_p(self) -> Statistic:
        return compute_t_pvalue(self.intercept_t, self.intercept_df)

    @cached_readonly
    def sigma(self) -> Statistic:
        return self.read_statistic(kernel.SIGMA)

    @cached_readonly
    def cov(self) -> Floats:
        return formulas.build_covariance_matrix(self.covariance, self.mean_x, self.intercept_stderr)

    @cached_readonly
    def ss_regression(self) -> Statistic:
        return self.read_statistic(kernel.SS_REGRESSION)

    @cached_readonly
    def ss_residual(self) -> Statistic:
        return self.read_statistic(kernel.SS_RESIDUAL)

    @cached_readonly
    def ss_total(self) -> Statistic:
        return self.ss_regression + self.ss_residual

    @cached_readonly
    def r2(self) -> Statistic:
        return formulas.compute_ratio(self.ss_regression, self.ss_total)

    @cached_readonly
    def r(self) -> Statistic:
        return formulas.compute_correlation(self.slope, self.r2)

    @cached_readonly
    def adj_r2(self) -> Statistic:
        return formulas.compute_adjusted_r2(self.ss_residual, self.ss_total, self.df_resid)

    @cached_readonly
    def f(self) -> Statistic:
        return formulas.compute_product(self.slope_t, self.slope_t)

    @property
    def f_p(self) -> Statistic:
        return self.slope_p

    @cached_readonly
    def loglik(self) -> Statistic:
        sum_log_weights = get_field(self.state.values, "log_weight")
        return formulas.compute_log_likelihood(self.n, self.ss_residual, sum_log_weights)

    @cached_readonly
    def aic(self) -> Statistic:
        return formulas.compute_information_criterion(self.loglik, self.n_coefficients)

    @cached_readonly
    def bic(self) -> Statistic:
        return formulas.compute_information_criterion(self.loglik, self.n_coefficients, self.n)

    # These methods compute tests and intervals.

    def _get_estimate(
        self, parameter: str, other_choices: str = ""
    ) -> tuple[Statistic, Statistic, Count | Statistic]:
        """Return the estimate, standard error and degrees of freedom of `parameter`."""
        if parameter == "slope":
            return self.slope, self.slope_stderr, self.slope_df
        if parameter == "intercept":
            return self.intercept, self.intercept_stderr, self.intercept_df
        raise ValueError(
            f"parameter must be 'slope' or 'intercept'{other_choices}; got {parameter!r}"
        )

    def compute_confint(
        self, parameter: str, level: float, alternative: str
    ) -> tuple[Statistic, Statistic]:
        if parameter == "sigma":
            self.require_classical_covariance("the interval for sigma")
            return formulas.compute_sigma_interval(self.sigma, self.df_resid, level, alternative)
        return formulas.compute_t_interval(
            *self._get_estimate(parameter, " or 'sigma'"), level, alternative
        )

    def run_t_test(self, parameter: str, value: Floats, alternative: str) -> TTest:
        check_alternative(alternative)
        estimate, stderr, df = self._get_estimate(parameter)
        estimate_lo = self.read_statistic(kernel.SLOPE_LO) if parameter == "slope" else 0.0
        t = formulas.compute_t_statistic(estimate, estimate_lo, value, stderr)
        return TTest(t, compute_t_pvalue(t, df, alternative), df)

    def compute_mean_interval(
        self, x: Column, level: float, simultaneous: bool = False, groups: Codes | None = None
    ) -> Interval:
        if not isinstance(simultaneous, bool | np.bool_):
            raise TypeError(f"simultaneous must be True or False; got {simultaneous!r}")
        estimate, centred_x = self.compute_fitted_values(x, groups)
        covariance = self.covariance if groups is None else self.covariance.select(groups)
        stderr = formulas.compute_mean_stderr(covariance, centred_x)
        df = covariance.compute_df(centred_x)
        # Through the origin only the slope varies, so the pointwise band is also simultaneous.
        if simultaneous and self.has_intercept:
            low, high = formulas.compute_working_hotelling_band(estimate, stderr, df, level)
        else:
            low, high = formulas.compute_t_interval(estimate, stderr, df, level, "two-sided")
        return Interval(estimate, low, high, stderr)

    def resolve_new_weights(self, weights: Floats | None) -> Floats:
        """Validate the `weights` of new observations. None means 1, unless the fit is weighted."""
        if weights is None:
            if self.labels.weighted:
                raise ValueError(
                    "weights is required after a weighted fit, because the variance of a new "
                    "observation is sigma**2 / weight; got None. Pass weights= for the new "
                    "observations"
                )
            return np.array(1.0)
        if (is_invalid := (weights <= 0) | np.isinf(weights)).any():
            raise ValueError(
                "weights of new observations must be positive and finite; "
                f"got {weights[is_invalid][0]}"
            )
        return weights

    def compute_prediction_interval(
        self, x: Column, level: float, weights: Floats | None, groups: Codes | None = None
    ) -> Interval:
        self.reject_within_fit("a prediction")
        self.require_classical_covariance("a prediction interval")
        weights = self.resolve_new_weights(weights)
        estimate, centred_x = self.compute_fitted_values(x, groups)
        try:
            np.broadcast_shapes(weights.shape, centred_x.shape)
        except ValueError:
            raise ValueError(
                f"weights must broadcast against the shape of x, {centred_x.shape}; "
                f"got the shape {weights.shape}"
            ) from None
        covariance, sigma = self.covariance, self.sigma
        if groups is not None:
            covariance, sigma = covariance.select(groups), np.asarray(sigma)[groups]
        mean_stderr = formulas.compute_mean_stderr(covariance, centred_x)
        stderr = formulas.compute_prediction_stderr(mean_stderr, sigma, weights)
        low, high = formulas.compute_t_interval(
            estimate, stderr, covariance.slope_df, level, "two-sided"
        )
        return Interval(estimate, low, high, stderr)


def build_line(
    state: State, intercept: bool, min_rows: int = 0, robust: Covariance | None = None
) -> Line:
    """Return a `Line`, or a `DiscountedLine` if `state` has a halflife."""
    line_class = Line if state.labels.halflife is None else DiscountedLine
    return line_class(state, intercept, min_rows, robust)


_LOG_WEIGHT_INDEX = FIELDS.index("log_weight")


class DiscountedLine(Line):
    @property
    def _stored_type(self) -> type[Line]:
        return DiscountedLine

    @cached_readonly
    def _error_statistics(self) -> Floats:
        values, axes = self._contiguous_states
        errors = kernel.read_standard_errors(values, self.coefficients, self.min_rows)
        return errors if axes is None else errors.transpose(0, *(axes + 1))

    def _has_scaled_states(self) -> bool:
        tags = self.state.values[_LOG_WEIGHT_INDEX]
        return bool(tags.any() if tags.ndim else tags)

    @cached_readonly
    def _scaled_fits(self) -> tuple[Line, Array, Floats]:
        """The fits of the scaled states, which src/core/discounts.pxi defines.

        The items are an undiscounted line with the same fitted values, the mask of the scaled
        states, and their regression and residual sums of squares, with shape (2, scaled states).
        """
        is_scaled = self.state.values[_LOG_WEIGHT_INDEX] != 0
        values = self.state.values[: len(FIELDS)].copy()
        values[:, is_scaled], sums_of_squares = kernel.fit_scaled_states(
            np.ascontiguousarray(self.state.values[:, is_scaled]), self.coefficients, self.min_rows
        )
        state = self.state._replace(values=values, labels=self.labels._replace(halflife=None))
        return Line(state, self.has_intercept, self.min_rows), is_scaled, sums_of_squares

    def read_statistic(self, statistic: int) -> Statistic:
        if not self._has_scaled_states():
            return super().read_statistic(statistic)
        line, is_scaled, sums_of_squares = self._scaled_fits
        result = np.asarray(line.read_statistic(statistic))
        if statistic in (kernel.SS_REGRESSION, kernel.SS_RESIDUAL):
            result[is_scaled] = sums_of_squares[int(statistic == kernel.SS_RESIDUAL)]
        return unwrap_scalar(result)

    def compute_fitted_values(
        self, x: Column, groups: Codes | None = None, with_distances: bool = True
    ) -> tuple[Statistic, Floats]:
        if self._has_scaled_states():
            return self._scaled_fits[0].compute_fitted_values(x, groups, with_distances)
        return super().compute_fitted_values(x, groups, with_distances)

    def get_error_statistic(self, name: str) -> Statistic:
        return unwrap_scalar(self._error_statistics[_ERROR_STATISTICS.index(name), ...])

    @cached_readonly
    def df_resid(self) -> Any:
        return unwrap_scalar(np.nan_to_num(self.get_error_statistic("df")))

    @cached_readonly
    def sigma(self) -> Statistic:
        return self.get_error_statistic("sigma")

    @cached_readonly
    def slope_stderr(self) -> Statistic:
        return self.get_error_statistic("slope")

    @cached_readonly
    def intercept_stderr(self) -> Statistic:
        return self.get_error_statistic("intercept")

    @cached_readonly
    def covariance(self) -> Covariance:
        centre, correlation = (
            self.get_error_statistic("centre"),
            self.get_error_statistic("correlation"),
        )
        return Covariance(None, centre, self.slope_stderr, correlation, self.df_resid)

    @cached_readonly
    def loglik(self) -> Statistic:
        # A discounted fit has no likelihood, so return NaN in the shape of the fits.
        return formulas.compute_product(self.slope, np.nan)

    @cached_readonly
    def adj_r2(self) -> Statistic:
        return self.loglik


class WithinLine(Line):
    """A fixed-effects model. Its rows are demeaned by group, so it has no intercept."""

    def __init__(
        self,
        state: State,
        absorbed: tuple[str, ...],
        n_groups: Count,
        robust: Covariance | None = None,
    ) -> None:
        super().__init__(state, True, 0, robust)
        self.absorbed, self.n_groups = absorbed, n_groups

    def __reduce__(self) -> tuple[object, ...]:
        return WithinLine, (self.state, self.absorbed, self.n_groups, self.robust)

    def select(self, index: Index) -> WithinLine:
        selected_line, n_groups = (
            super().select(index),
            unwrap_scalar(np.asarray(self.n_groups)[index]),
        )
        return self._copy_skipped_lines(
            WithinLine(selected_line.state, self.absorbed, n_groups, selected_line.robust)
        )

    def replace_covariance(self, covariance: Covariance) -> WithinLine:
        return self._copy_skipped_lines(
            WithinLine(self.state, self.absorbed, self.n_groups, covariance)
        )

    def read_statistic(self, statistic: int) -> Statistic:
        """Read `statistic`, corrected for `n_groups` intercepts. The kernel assumes 1 intercept."""
        if statistic in (kernel.INTERCEPT, kernel.CENTRE_STDERR):
            return self.slope * np.nan
        if statistic in (kernel.SIGMA, kernel.SLOPE_STDERR):
            df = np.where(self.df_resid > 0, self.df_resid, np.nan)
            return formulas.compute_product(
                super().read_statistic(statistic), np.sqrt((self.n - 2) / df)
            )
        return super().read_statistic(statistic)

    @cached_readonly
    def df_resid(self) -> Count:
        return cast(Count, unwrap_scalar(np.maximum(self.n - self.n_groups - 1, 0)))

    @property
    def n_coefficients(self) -> Count:
        return self.n_groups + 1
