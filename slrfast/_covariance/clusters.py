"""Cluster-robust covariances, and the pooled and within estimators. See docs/groups.md.

The covariances are computed in the orthonormal basis (1/√W, (x - x̄)/√Sxx). In that basis a cluster
contributes a 2×2 block M of the hat matrix and two scores, which follow from its state.
"""

from typing import Any, Self

import numpy as np

from slrfast._columns.keys import make_unique_name
from slrfast._columns.names import ClusterName, describe_column
from slrfast._data.batches import Batch
from slrfast._data.request import Request, get_argument_columns
from slrfast._engine import second_pass
from slrfast._engine.run import run
from slrfast._engine.second_pass import compute_statistics_per_fit, require_second_pass_support
from slrfast._engine.states import StateReducer
from slrfast._inference import group_models
from slrfast._inference.formulas import (
    Covariance,
    QuarticCovariance,
    compute_ratio,
    format_count_range,
    ignore_float_errors,
)
from slrfast._inference.group_models import count_nonzero_groups, merge_groups
from slrfast._inference.model import Line, WithinLine
from slrfast._sources import replace_columns
from slrfast._state.state import FIELDS, State, expand_fields, get_field
from slrfast._util.types import Count, Floats, Statistic, unwrap_scalar

KINDS = ("CR1", "CR2", "CR3")
# If det(I - M) is below this, the fit without that cluster is singular, as at a leverage of 1.
_MIN_DETERMINANT = 1e-12


def fit_pooled(line: Line, kind: str | None) -> Line:
    """Fit one line to all groups. Unless `kind` is None, cluster its errors by group."""
    kind = None if kind is None else validate_kind(kind, ", or None")
    groups = group_models.get_group_states(line, "pooled")
    # Merge the original states. The states for a fit through the origin lack the means, which
    # `Fit.moments` needs.
    merged_state = merge_groups(expand_fields(line.state.values))
    pooled_line = Line(group_models.to_ungrouped_state(line, merged_state), line.has_intercept)
    pooled_line.skipped_lines = line.skipped_lines
    pooled_line.require_line()
    if kind is None:
        return pooled_line
    fields = _compute_sandwich(groups, kind, line.has_intercept, line.coefficients)
    return pooled_line.replace_covariance(_build_covariance(fields, kind))


def fit_within(line: Line, kind: str | None) -> Line:
    """Fit a common slope with one intercept per group. Unless `kind` is None, cluster by group."""
    kind = None if kind is None else validate_kind(kind, ", or None")
    groups = group_models.get_group_states(line, "within")
    if not line.has_intercept:
        raise ValueError(
            "within requires intercept=True, but this fit is constrained through the origin; "
            "use fit.moments.fit().within(), or pooled() for a common slope through the origin"
        )
    state = group_models.to_ungrouped_state(line, group_models.merge_demeaned_groups(groups))
    within_line = WithinLine(
        state, tuple(line.keys or ()), unwrap_scalar(count_nonzero_groups(groups, "n"))
    )
    within_line.skipped_lines = line.skipped_lines
    if not within_line.shape and np.isnan(within_line.slope):
        raise ValueError(
            "x must vary within at least one group for the within slope to be defined, but does "
            "not vary within any group"
        )
    if kind is None:
        return within_line
    # The demeaned groups follow one line through the origin. The intercepts are nested in the
    # clusters, so CR1 counts only 1 intercept.
    fields = _compute_sandwich(group_models.demean_groups(groups), kind, False, 2, state.values)
    fields[0] = np.nan
    return within_line.replace_covariance(_build_covariance(fields, kind))


def fit_cluster_robust(
    line: Line, request: Request, cluster: Any, kind: str, corrects_df: bool
) -> Line:
    """Return `line` with the covariance of `kind`, clustered by the column `cluster`."""
    require_second_pass_support(line, "robust")
    state = _read_clusters(line, request, cluster)
    values, fit_indexes = state.values, None
    _reject_missing_labels(state, request)
    if state.keys is None:  # The input has no rows.
        values = np.zeros((len(FIELDS), 0, *line.shape))
    elif line.keys is not None:
        fit_keys = dict([*state.keys.items()][:-1])
        fit_indexes = second_pass.find_group_indices(line, fit_keys)
        second_pass.require_known_groups(fit_indexes, fit_keys)

    def compute_fit_sandwich(groups: Floats) -> Floats:
        groups = group_models.to_model_states(groups, line.has_intercept)
        return _compute_sandwich(groups, kind, line.has_intercept, line.coefficients)

    fields = compute_statistics_per_fit(line, values, fit_indexes, compute_fit_sandwich)
    return line.replace_covariance(_build_covariance(fields, kind, corrects_df))


def _reject_missing_labels(state: State, request: Request) -> None:
    """Raise if any row that the fit used has no cluster label, which is the last key of `state`."""
    if state.keys is None:
        return
    *_, (name, labels) = state.keys.items()
    if labels.mask is None:
        return
    if row_count := int(get_field(state.values, "n")[labels.mask].sum(axis=0).max(initial=0)):
        label = "cluster" if request.data is None else describe_column("cluster", name)
        raise ValueError(
            f"{label} must be given for every fitted row, but is missing in {row_count:,} of the "
            "fit's rows; give those rows a label, or drop them and fit again"
        )


def _read_clusters(line: Line, request: Request, cluster: Any) -> State:
    """Reduce the rows to one state per combination of the fit's keys and the cluster label."""
    request = replace_columns(
        request, request.columns | {"by": _append_cluster_key(cluster, request)}
    )
    return run(_ClusterStateReducer(line), request._replace(time_unit=line.labels.time_unit))


def validate_kind(kind: object, message_suffix: str) -> str:
    """Return `kind` in upper case. `message_suffix` extends the error message."""
    if not isinstance(kind, str) or kind.upper() not in KINDS:
        raise ValueError(f"kind must be 'CR1', 'CR2' or 'CR3'{message_suffix}, not {kind!r}")
    return kind.upper()


def _append_cluster_key(cluster: Any, request: Request) -> Any:
    """Return a value for `by` that lists the fit's keys, if any, followed by `cluster`."""
    fit_keys, cluster_keys = (
        _get_key_columns(request.columns.get("by"), request),
        _get_key_columns(cluster, request),
    )
    if len(cluster_keys) != 1:
        raise ValueError(
            f"cluster must be one column, not {len(cluster_keys)}: there is no two-way clustering; "
            "for one cluster per combination of keys, pass the keys as by= and call pooled()"
        )
    ((name, column),) = cluster_keys.items()
    if request.data is None:
        return fit_keys | {ClusterName(make_unique_name("cluster", fit_keys)): column}
    if name in fit_keys:
        raise ValueError(
            f"cluster must not be one of the by= keys, but cluster={name!r} is in by=, so each "
            "group has 1 cluster; for one line through all groups, with errors clustered by group, "
            "call pooled()"
        )
    return [*fit_keys.values(), ClusterName(column) if isinstance(column, str) else column]


def _get_key_columns(keys: Any, request: Request) -> dict[Any, Any]:
    """Map each key's name to its values or, if `request.data` is set, to its column name."""
    if keys is None:
        return {}
    if request.data is None:
        keys_request = request._replace(columns={"x": request.columns["x"], "by": keys})
        return {column.name: column.source for column in get_argument_columns(keys_request)[1:]}
    names = keys if isinstance(keys, list | tuple) else [keys]
    if invalid_types := [type(name).__name__ for name in names if not isinstance(name, str | int)]:
        raise TypeError(f"with data=, cluster and by must be column names, not {invalid_types[0]}")
    return {name: name for name in names}


class _ClusterStateReducer(StateReducer):
    """Reduce the rows to states keyed by the fit's keys followed by the cluster label."""

    name = "robust"

    def __init__(self, line: Line) -> None:
        self._line, self.shape = line, line.series_shape

    def select(self, index: tuple[slice, ...]) -> Self:
        return type(self)(self._line.select((..., *index)))

    def add(self, total: Any, batch: Batch) -> None:
        if batch.n_rows:
            batch = second_pass.reorder_series(self._line, batch)
            second_pass.check_layout(self._line, batch._replace(key_names=batch.key_names[:-1]))
            super().add(total, batch)


@ignore_float_errors
def _compute_sandwich(
    groups: Floats,
    kind: str,
    has_intercept: bool,
    coefficient_count: int,
    exactness_state: Floats | None = None,
) -> Floats:
    """Compute the cluster sandwich from `groups`, of shape (fields, clusters, *series).

    The result has the shape (fields, *series). Its fields are the standard errors of the centre and
    the slope, their correlation and the cluster count. CR2 appends `std_x`, if there is an
    intercept, and the coefficients of 1 / df. The scores are 0 if `exactness_state`, by default the
    merged groups, is an exact fit.
    """
    if not groups.shape[1]:  # Substitute one empty cluster, so that axis 1 can be reduced.
        groups = np.zeros((len(groups), 1, *groups.shape[2:]))
    merged_state = merge_groups(groups)
    offsets = group_models.compute_offsets(groups, merged_state)
    root_weight, root_sxx = (
        np.sqrt(get_field(merged_state, "weight")),
        np.sqrt(get_field(merged_state, "sxx")),
    )
    root_cluster_weight, root_cluster_sxx = (
        np.sqrt(get_field(groups, "weight")),
        np.sqrt(get_field(groups, "sxx")),
    )
    # A cluster is equivalent to one weighted row (v, u) at its means, plus its `x_spread` in x.
    v, u = (
        root_cluster_weight / root_weight * has_intercept,
        root_cluster_weight * offsets.x / root_sxx,
    )
    x_spread, residual = root_cluster_sxx / root_sxx, root_cluster_weight * offsets.residual
    hat_block = np.array([[v * v, v * u], [v * u, u * u + x_spread * x_spread]])
    scores = np.array([v * residual, u * residual + x_spread * root_cluster_sxx * offsets.slope])
    scores *= (
        group_models.compute_rss(
            merged_state if exactness_state is None else exactness_state, coefficient_count
        )
        > 0
    )

    determinant = offsets.determinant if has_intercept else offsets.other_sxx
    is_nonsingular = determinant >= _MIN_DETERMINANT
    n, cluster_count = get_field(merged_state, "n"), count_nonzero_groups(groups, "n")
    small_sample_factor: Statistic = 1.0
    df_terms: list[Floats] = []
    if kind == "CR1":
        # If every cluster has leverage 1, the scores are 0 regardless of the error variance.
        is_estimable = (is_nonsingular & (hat_block[1, 1] > 0)).any(0)
        small_sample_factor = np.where(
            is_estimable,
            cluster_count / (cluster_count - 1) * (n - 1) / (n - coefficient_count),
            np.nan,
        )
    else:
        other_weight = offsets.other_weight if has_intercept else np.ones_like(v)
        adjugate = np.array([[offsets.other_sxx, v * u], [v * u, other_weight]])
        determinant = np.where(is_nonsingular, determinant, np.nan)
        if kind == "CR3":
            adjustment, small_sample_factor = (
                adjugate / determinant,
                (cluster_count - 1) / cluster_count,
            )
        else:
            adjustment = _compute_inverse_sqrt(adjugate, determinant)
            quartic = _compute_df_quartic(hat_block, adjustment)
            df_terms = [root_sxx / root_weight, *quartic] if has_intercept else [quartic[-1]]
        scores = _multiply_matrices(adjustment, scores[:, None])[:, 0]

    centre_norm, slope_norm = score_norms = np.sqrt((scores * scores).sum(1))
    correlation = np.clip((scores / score_norms[:, None]).prod(0).sum(0), -1, 1)
    return np.array(
        [
            centre_norm * np.sqrt(small_sample_factor) / root_weight,
            slope_norm * np.sqrt(small_sample_factor) / root_sxx,
            np.where(score_norms.all(0), correlation, 0),
            cluster_count,
            *df_terms,
        ]
    )


def _compute_inverse_sqrt(adjugate: Floats, determinant: Floats) -> Floats:
    """Return A^-½ for 2×2 matrices A, given their adjugates, of shape (2, 2, ...).

    The square root of a 2×2 matrix A is (A + √det·I) / √(trace + 2√det).
    """
    sqrt_determinant, shifted_adjugate = np.sqrt(determinant), adjugate.copy()
    shifted_adjugate[[0, 1], [0, 1]] += sqrt_determinant
    return shifted_adjugate / (
        sqrt_determinant * np.sqrt(shifted_adjugate[0, 0] + shifted_adjugate[1, 1])
    )


def _multiply_matrices(left: Floats, right: Floats) -> Floats:
    """Multiply matrices of the shapes (2, 2, ...) and (2, k, ...).

    `np.einsum` is not used because it rounds differently on Arm.
    """
    return left[:, :1] * right[:1] + left[:, 1:] * right[1:]


def _compute_df_quartic(hat_block: Floats, adjustment: Floats) -> Floats:
    """Return the coefficients of 1 / df as a quartic in c, of shape (5, *series).

    `hat_block` (M) and `adjustment` ((I - M)^-½) have the shape (2, 2, clusters, *series). The
    quartic is Σ (cᵀMc)² + 2·Σ (v_g·v_h)² over h < g, where v = M·(I - M)^-½·c.

    (v_g·v_h)² is the sum of the products of their v₀², v₁² and twice v₀v₁, each of which is
    quadratic in c. The sum over pairs therefore reduces to prefix sums.
    """
    # The sum is invariant to rotations of v. On the principal axes of the cluster with maximum
    # leverage, its large v and the other clusters' nearly perpendicular v cause no cancellation.
    max_leverage_index = (hat_block[0, 0] + hat_block[1, 1]).argmax(0, keepdims=True)
    (m00, m01), (_, m11) = np.take_along_axis(hat_block, max_leverage_index[None, None], axis=2)
    angle = np.arctan2(2 * m01, m00 - m11) / 2
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    v0, v1 = _multiply_matrices(rotation, _multiply_matrices(hat_block, adjustment))
    diagonal_terms = np.array([hat_block[0, 0], 2 * hat_block[0, 1], hat_block[1, 1]])
    products = np.einsum("ig...,jg...->ij...", diagonal_terms, diagonal_terms)
    for multiplicity, a, b in ((2, v0, v0), (4, v0, v1), (2, v1, v1)):
        quadratic = np.array([a[0] * b[0], a[0] * b[1] + a[1] * b[0], a[1] * b[1]])
        prefix_sums = np.cumsum(quadratic[:, :-1], axis=1)
        products += multiplicity * np.einsum("ig...,jg...->ij...", quadratic[:, 1:], prefix_sums)
    return np.array([np.trace(products[::-1], power - 2) for power in range(5)])


def _build_covariance(fields: Floats, kind: str, corrects_df: bool = True) -> Covariance:
    """Build a `Covariance` from the result of `_compute_sandwich`."""
    centre_stderr, slope_stderr, correlation, raw_counts, *df_terms = (
        unwrap_scalar(values) for values in fields
    )
    cluster_counts = np.asarray(raw_counts, np.int64)
    label = f"{kind} ({format_count_range(cluster_counts, 'cluster')})"
    df: Count | Statistic = unwrap_scalar(np.maximum(cluster_counts - 1, 0))
    if df_terms and corrects_df:
        df_terms = [
            unwrap_scalar(np.where(np.isnan(slope_stderr), np.nan, term)) for term in df_terms
        ]
        df = compute_ratio(1.0, df_terms[-1])
        if len(df_terms) > 1:
            std_x, *quartic = df_terms
            return QuarticCovariance(
                label, centre_stderr, slope_stderr, correlation, df, std_x, tuple(quartic)
            )
    return Covariance(label, centre_stderr, slope_stderr, correlation, df)
