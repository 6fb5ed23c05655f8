"""Models across groups, their F tests, and the test of two slopes. See docs/groups.md.

`groups` is an array of states of shape (fields, groups, *fits). Empty groups have no effect.
Every sum of squares is computed from offsets, never as a difference of two RSS.
"""

import math
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import special

from slrfast import _kernel as kernel
from slrfast._columns.key_encoder import factorize_keys
from slrfast._columns.keys import NO_KEY_TYPES, count_groups
from slrfast._columns.names import format_grid_mismatch
from slrfast._inference.formulas import TTest, compute_t_pvalue, compute_t_statistic
from slrfast._inference.model import Line
from slrfast._state.state import (
    FIELDS,
    State,
    align_key_names,
    expand_fields,
    get_field,
    merge_spans,
)
from slrfast._util.types import Array, Floats, Integers, PerFit, unwrap_scalar

_MEAN_FIELD_INDICES = [
    FIELDS.index(name) for name in ("mean_x", "mean_x_low", "mean_y", "mean_y_low")
]
_EPSILON = 2.0**-52


class Offsets(NamedTuple):
    """Each group's offsets from the pooled line, of shape (groups, *fits).

    The kernel computes the differences in double-double arithmetic.
    """

    x: Floats  # `x` is the group's mean of x minus the pooled mean.
    residual: Floats  # `residual` is the group's mean residual from the pooled line.
    slope: Floats  # `slope` is the group's slope minus the pooled slope.
    other_weight: Floats  # `other_weight` is the fraction of the total weight in the other groups.
    other_sxx: Floats  # `other_sxx` is the fraction of Sxx in the other groups.
    # `determinant` is det(I - M) for the group's block M of the hat matrix. It is 0 if the other
    # groups have no defined slope.
    determinant: Floats


def compute_offsets(groups: Floats, merged_state: Floats) -> Offsets:
    return Offsets(*kernel.compute_group_offsets(groups, merged_state))


def get_group_states(line: Line, operation: str) -> Floats:
    """Return the group states of `line`, or raise ValueError naming `operation` if it has none."""
    if line.min_rows:
        raise ValueError(
            f"{operation} requires groups of disjoint rows; got rolling fits, whose windows share "
            "rows. Use slrfast.fit with by="
        )
    line.require_undiscounted(operation)
    if line.keys is None:
        raise ValueError(f"{operation} requires groups, but this fit has no groups; fit with by=")
    return to_model_states(expand_fields(line.state.values), line.has_intercept)


def to_model_states(values: Floats, intercept: bool) -> Floats:
    """Return the states `values`, taken about the origin if `intercept` is false."""
    return values if intercept else kernel.constrain_states_to_origin(values)


def to_ungrouped_state(line: Line, values: Floats) -> State:
    """Return a `State` of `values` with the labels of `line`, except its key types."""
    return State(values, line.labels._replace(key_types=NO_KEY_TYPES))


def merge_groups(groups: Floats) -> Floats:
    field_count, group_count, *shape = groups.shape
    states_by_group = np.ascontiguousarray(
        groups.reshape(field_count, group_count, math.prod(shape)).swapaxes(0, 1)
    )
    return merge_spans(states_by_group, None).reshape(field_count, *shape)


def count_nonzero_groups(groups: Floats, name: str) -> Integers:
    """Count the groups whose field `name` is nonzero: "n" for rows, or "sxx" for a slope."""
    return np.asarray(np.count_nonzero(get_field(groups, name), axis=0))


def demean_groups(groups: Floats) -> Floats:
    """Return a copy of `groups` with the means of x and y set to 0."""
    result = groups.copy()
    result[_MEAN_FIELD_INDICES] = 0
    return result


def merge_demeaned_groups(groups: Floats) -> Floats:
    """Return the state of the common slope, of shape (fields, *fits).

    The kernel detects an exact fit relative to the magnitude of the means, so mean_x and mean_y are
    set to the weighted root mean square of the group means.
    """
    merged_state, weight = merge_groups(demean_groups(groups)), get_field(groups, "weight")
    total_weight = np.where(get_field(merged_state, "n") > 0, get_field(merged_state, "weight"), 1)
    for name in ("mean_x", "mean_y"):
        means = get_field(groups, name)
        get_field(merged_state, name)[...] = np.sqrt((weight * means * means).sum(0) / total_weight)
    return merged_state


def compute_rss(values: Floats, coefficient_count: int) -> Floats:
    """Return the RSS, or 0 if the RSS is only rounding error.

    For constant x, the residuals are the deviations from the mean of y.
    """
    line_rss = kernel.read_statistic(values, kernel.SS_RESIDUAL, coefficient_count, 0)
    return np.where(get_field(values, "sxx") > 0, line_rss, get_field(values, "rss"))


def compute_rounding_rss(values: Floats) -> Floats:
    """Return the maximum RSS that rounding y to float64 gives an exact line: Σ w·(ε·y)²."""
    root_weight = np.sqrt(get_field(values, "weight"))
    mean_term = root_weight * get_field(values, "mean_y")
    slope_term = np.sqrt(get_field(values, "sxx")) * get_field(values, "slope")
    y_norm = np.hypot(mean_term, slope_term)
    # From 2⁵³ to 2⁶⁴, y is probably 64-bit integers, such as timestamps, which are read exactly.
    may_be_integer = (y_norm >= 2.0**53 * root_weight) & (y_norm <= 2.0**64 * root_weight)
    return np.where(may_be_integer, 0, np.square(_EPSILON * y_norm))


# These definitions implement the F tests across groups.


class FTest(NamedTuple):
    """The result of an F test. ``df`` is the pair (numerator df, denominator df).

    Examples
    --------
    >>> import slrfast
    >>> fit = slrfast.fit([1, 2, 3, 1, 2, 3], [1, 3, 4, 2, 5, 9], by=list("aaabbb"))
    >>> fit.compare().slopes.df
    (1, 2)
    """

    statistic: PerFit
    df: tuple[PerFit, PerFit]
    pvalue: PerFit


class SumOfSquares(NamedTuple):
    """A sum of squares, with its degrees of freedom."""

    total: Floats
    df: Array

    def add_term(self, other_term: SumOfSquares) -> SumOfSquares:
        return SumOfSquares(self.total + other_term.total, self.df + other_term.df)


def run_f_test(hypothesis: SumOfSquares, error: SumOfSquares) -> FTest:
    with np.errstate(all="ignore"):
        return _build_f_test(
            hypothesis.total / hypothesis.df / (error.total / error.df), hypothesis.df, error.df
        )


def _build_f_test(statistic: Floats, numerator_df: Array, denominator_df: Array) -> FTest:
    """Return an `FTest` with its p-value, which is NaN unless both df are positive."""
    statistic = np.where((numerator_df > 0) & (denominator_df > 0), statistic, np.nan)
    pvalue = special.fdtrc(numerator_df, denominator_df, statistic)
    df = unwrap_scalar(np.maximum(numerator_df, 0)), unwrap_scalar(np.maximum(denominator_df, 0))
    return FTest(unwrap_scalar(statistic), df, unwrap_scalar(pvalue))


def compare_groups(line: Line) -> tuple[Line, tuple[str, ...], dict[str, FTest]]:
    """Return the pooled line, the names of the key columns, and the F tests by name."""
    groups = get_group_states(line, "compare")
    line.require_classical_covariance("the comparison of lines")
    group_count, slope_count = (
        count_nonzero_groups(groups, "n"),
        count_nonzero_groups(groups, "sxx"),
    )
    if not group_count.ndim and group_count < 2:
        raise ValueError(f"compare needs at least 2 groups with rows; got {group_count}")
    with np.errstate(all="ignore"):
        merged_state, common_slope_state = merge_groups(groups), merge_demeaned_groups(groups)
        intercept_count = group_count * line.has_intercept
        n = get_field(merged_state, "n").astype(np.int64)
        # If a model fits exactly, the sums of squares of larger models are rounding error: use 0.
        rounding_rss = compute_rounding_rss(groups).sum(0)
        is_parallel_inexact, is_pooled_inexact = (
            compute_rss(model, line.coefficients) > rounding_rss
            for model in (common_slope_state, merged_state)
        )
        separate_rss = compute_rss(groups, line.coefficients).sum(0) * is_parallel_inexact
        error_term = SumOfSquares(separate_rss, n - intercept_count - slope_count)
        slope_ss = _compute_slope_ss(groups, common_slope_state) * is_parallel_inexact
        intercept_ss = (
            _compute_intercept_ss(groups, merged_state, common_slope_state) * is_pooled_inexact
        )
        # If x is constant in every group, only the pooled line has a slope, which costs 1 df.
        has_only_pooled_slope = (slope_count == 0) & (get_field(merged_state, "sxx") > 0)
        slope_term = SumOfSquares(slope_ss, np.maximum(slope_count - 1, 0))
        intercept_term = SumOfSquares(
            intercept_ss * line.has_intercept,
            np.maximum(intercept_count - 1 - has_only_pooled_slope, 0),
        )
        tests = {
            "slopes": run_f_test(slope_term, error_term),
            "intercepts": run_f_test(intercept_term, error_term.add_term(slope_term)),
            "lines": run_f_test(slope_term.add_term(intercept_term), error_term),
            "slopes_welch": _run_welch_test(groups, line.coefficients),
        }
    pooled_line = Line(to_ungrouped_state(line, merged_state), line.has_intercept)
    return pooled_line, tuple(line.keys or ()), tests


def _compute_slope_ss(groups: Floats, common_slope_state: Floats) -> Floats:
    """Return the increase in RSS from separate slopes to the slope of `common_slope_state`."""
    slope_offsets = compute_offsets(groups, common_slope_state).slope
    return np.asarray((get_field(groups, "sxx") * slope_offsets * slope_offsets).sum(0))


def _compute_intercept_ss(
    groups: Floats, merged_state: Floats, common_slope_state: Floats
) -> Floats:
    """Return the increase in RSS from parallel lines to the pooled line `merged_state`."""
    slope_offset = compute_offsets(common_slope_state[:, None], merged_state).slope[0]
    return np.asarray(
        compute_between_group_ss(groups, merged_state)
        + get_field(common_slope_state, "sxx") * slope_offset * slope_offset
    )


def compute_between_group_ss(groups: Floats, merged_state: Floats) -> Floats:
    """Return the weighted sum of squares of the groups' mean residuals from `merged_state`."""
    residual = compute_offsets(groups, merged_state).residual
    return np.asarray((get_field(groups, "weight") * residual * residual).sum(0))


def _run_welch_test(groups: Floats, coefficient_count: int) -> FTest:
    """Run Welch's test of equal slopes on the groups with a positive RSS, weighted by precision."""
    df, sxx = get_field(groups, "n") - coefficient_count, get_field(groups, "sxx")
    rss = compute_rss(groups, coefficient_count)
    has_residuals = (sxx > 0) & (df > 0) & (rss > compute_rounding_rss(groups))
    stderr = np.where(has_residuals, np.sqrt(rss / df) / np.sqrt(sxx), np.inf)
    min_stderr = stderr.min(0, initial=np.inf)
    # Scaling by `min_stderr` keeps `precision` from overflowing.
    precision = np.where(has_residuals, np.square(min_stderr / stderr), 0)
    reweighted_groups = demean_groups(groups)
    get_field(reweighted_groups, "sxx")[...], get_field(reweighted_groups, "sxx_low")[...] = (
        precision,
        0,
    )
    group_count = count_nonzero_groups(reweighted_groups, "sxx")
    standardized_offsets = (
        compute_offsets(reweighted_groups, merge_groups(reweighted_groups)).slope / stderr
    )
    squared_complements = np.square(1 - precision / precision.sum(0))
    welch_correction = np.where(has_residuals, squared_complements / df, 0).sum(0) / (
        group_count * group_count - 1
    )
    statistic = (
        np.square(standardized_offsets).sum(0)
        / (group_count - 1)
        / (1 + 2 * (group_count - 2) * welch_correction)
    )
    return _build_f_test(
        statistic, group_count - 1, np.where(group_count > 1, 1 / (3 * welch_correction), np.nan)
    )


# These functions implement the t test of the slopes of two fits.


def compare_slopes(line: Line, other_line: Line) -> TTest:
    """Test whether `line` and `other_line` have equal slopes, for each fit of `line`."""
    slope, slope_lo, stderr, df = _read_slopes(line)
    # A fit without rows has no reliable x_kind.
    if line.state.has_rows() and other_line.state.has_rows():
        _require_same_unit(line, other_line)
    other_slope, other_slope_lo, other_stderr, other_df = _read_aligned_slopes(line, other_line)
    with np.errstate(all="ignore"):
        total_stderr = np.hypot(stderr, other_stderr)
        t = compute_t_statistic(slope, slope_lo - other_slope_lo, other_slope, total_stderr)
        # This is the Welch-Satterthwaite formula, on ratios that cannot overflow.
        welch_df = 1 / (
            (stderr / total_stderr) ** 4 / df + (other_stderr / total_stderr) ** 4 / other_df
        )
    # Two exact lines have no df, but if their slopes differ, t is infinite and p is 0 for any df.
    pvalue = np.where(np.isinf(t), 0.0, compute_t_pvalue(t, welch_df))
    return TTest(*(unwrap_scalar(np.asarray(values)) for values in (t, pvalue, welch_df)))


def _read_slopes(line: Line) -> Floats:
    """Return the slope's hi and lo, standard error and df, with shape (4, *line.shape)."""
    statistics: tuple[Any, ...] = (
        *(line.slope, line.read_statistic(kernel.SLOPE_LO)),
        *(line.slope_stderr, line.slope_df),
    )
    return np.array(np.broadcast_arrays(*statistics), np.float64)


def _require_same_unit(line: Line, other_line: Line) -> None:
    labels, other_labels = line.labels, other_line.labels
    if (labels.x_kind == "number") != (other_labels.x_kind == "number"):
        raise TypeError(
            f"other must have {labels.x_kind} values as x, as this fit has; got "
            f"{other_labels.x_kind} values"
        )
    if labels.time_unit != other_labels.time_unit:
        raise ValueError(
            f"other must have this fit's time_unit, {labels.time_unit!r}; got "
            f"{other_labels.time_unit!r}"
        )


def _read_aligned_slopes(line: Line, other_line: Line) -> Floats:
    """Return `_read_slopes(other_line)` for each fit of `line`, or NaN if it has no match.

    Each of the 4 statistics broadcasts to `line.shape`.
    """
    slopes = _read_slopes(other_line)
    if line.labels.grid and other_line.labels.grid and line.labels.grid != other_line.labels.grid:
        mismatch_text = format_grid_mismatch(line.series_shape, other_line.series_shape)
        raise ValueError(f"other must have this fit's coordinates, but {mismatch_text}")
    if other_line.keys is not None:
        if line.keys is None:
            raise ValueError(
                f"other must have no groups, as this fit has none; got groups by "
                f"{list(other_line.keys)}. To compare each group with this fit, swap the two fits"
            )
        slopes = _take_or_nan(slopes, _match_groups(line, other_line), axis=1)
    if line.series is not None and other_line.series is not None:
        slopes = _take_or_nan(slopes, other_line.series.match_indexes(line.series), axis=-1)
    series_shape = slopes.shape[1 + (other_line.keys is not None) :]
    if series_shape not in ((), line.series_shape):
        raise ValueError(
            f"other must have one series, or this fit's shape of series, {line.series_shape}; "
            f"got {series_shape}"
        )
    if other_line.keys is not None and not series_shape:
        return slopes.reshape(*slopes.shape, *(1,) * len(line.series_shape))
    return slopes


def _match_groups(line: Line, other_line: Line) -> Integers:
    """Return the index in `other_line` of each group of `line`, or -1 if it is absent."""
    try:
        state, other_state = align_key_names(line.state, other_line.state)
    except ValueError:
        raise ValueError(
            f"other must be grouped by {list(line.keys or ())}, as this fit is; got "
            f"{list(other_line.keys or ())}"
        ) from None
    assert state.keys is not None and other_state.keys is not None
    columns = list(zip(state.keys.values(), other_state.keys.values(), strict=True))
    codes, all_keys = factorize_keys(list(state.keys), columns, None)
    index_by_code = np.full(count_groups(all_keys), -1)
    index_by_code[codes[line.shape[0] :]] = np.arange(other_line.shape[0])
    return index_by_code[codes[: line.shape[0]]]


def _take_or_nan(values: Floats, indexes: Integers, axis: int) -> Floats:
    """Take `indexes` along `axis`. The index -1 gives NaN."""
    padding = [(0, 0)] * values.ndim
    padding[axis] = (0, 1)
    return np.pad(values, padding, constant_values=np.nan).take(indexes, axis)
