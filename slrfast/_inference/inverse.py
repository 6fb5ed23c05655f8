"""Inverse prediction: the x at which a line has a given y, with Fieller's interval."""

import math
from typing import Any, NamedTuple

import numpy as np

from slrfast import _kernel as kernel
from slrfast._columns.column import Column
from slrfast._inference import formulas
from slrfast._inference.model import Line
from slrfast._util.time_units import NANOSECONDS
from slrfast._util.types import Array, Floats, Statistic

_MAX_TICKS = 2.0**63 - 4096  # The margin below the int64 maximum allows for the lo component.
_BISECTION_STEPS = 52


class Crossings(NamedTuple):
    """The results of inverse prediction, as arrays of one shape."""

    fits: Array  # `fits` holds the flat index of each result's line.
    y: Floats
    estimate: Array
    low: Array
    high: Array


def invert_line(
    line: Line, y: Column, level: float, replicates: Floats | None, weights: Floats | None
) -> Crossings:
    line.reject_within_fit("inverse prediction")
    tail_area = formulas.compute_tail_area(level)
    if y.time is not None:
        raise TypeError(f"y must be numbers; got {y.time}. To compute y from x, use predict()")
    weight = _compute_observation_weight(line, replicates, weights)
    line_indices, (y_hi, y_lo) = _broadcast_targets(line, y, weight)
    if np.isinf(y_hi).any():
        raise ValueError(
            f"y is infinite at position {np.isinf(y.to_doubles()).argmax()}; it must be finite"
        )

    x_kind, time_unit = line.labels.x_kind, line.labels.time_unit
    # An int64 spans ±292,000 years in microseconds, but only ±292 years in nanoseconds.
    tick_unit = "ns" if time_unit == "ns" else "us"
    tick_ratio = (1, 1) if x_kind == "number" else (NANOSECONDS[time_unit], NANOSECONDS[tick_unit])
    model_arguments = np.ascontiguousarray(line.state.values), line.coefficients, line.min_rows
    fields = kernel.invert_lines(
        *model_arguments, line_indices.flatten(), y_hi.flatten(), y_lo.flatten(), *tick_ratio
    )
    estimate_hi, estimate_lo, centred_x = fields.reshape(3, *line_indices.shape)
    with np.errstate(all="ignore"):
        y_stderr = 0.0 if weight is None else line.sigma / np.sqrt(weight)
        if line.covariance.df_varies:
            low_offset, high_offset = (
                _bisect_bound(line, centred_x, direction, tail_area) for direction in (-1, 1)
            )
        else:
            low_offset, high_offset = _compute_fieller_offsets(line, centred_x, y_stderr, tail_area)
        # With a slope of 0, the estimate is undefined and the interval is unbounded.
        is_flat = (line.slope == 0) & (y_hi == y_hi) & (line.slope_stderr >= 0)
        is_unbounded = is_flat | np.isinf(high_offset)
        scale = tick_ratio[0] / tick_ratio[1]
        lo_components = [
            estimate_lo,
            estimate_lo + low_offset * scale,
            estimate_lo + high_offset * scale,
        ]
        if x_kind != "number":
            dtype = np.dtype(f"{x_kind}64[{tick_unit}]")
            times = (_to_times(estimate_hi, lo, dtype) for lo in lo_components)
            return Crossings(line_indices, y_hi, *times)
        estimate, low, high = (estimate_hi + lo for lo in lo_components)
    low, high = np.where(is_unbounded, -np.inf, low), np.where(is_unbounded, np.inf, high)
    return Crossings(line_indices, y_hi, np.asarray(estimate), low, high)


def _compute_observation_weight(
    line: Line, replicates: Floats | None, weights: Floats | None
) -> Floats | None:
    """Return w such that y has the variance sigma² / w, or None if y is the true mean."""
    if replicates is None:
        if weights is not None:
            raise ValueError(
                "weights applies only to new observations, so it must be omitted with "
                "replicates=None"
            )
        return None
    line.require_classical_covariance("the interval for new observations (unless replicates=None)")
    is_valid = (replicates >= 1) & (replicates == np.floor(replicates)) & np.isfinite(replicates)
    if not is_valid.all():
        raise ValueError(
            "replicates must be a whole number >= 1, or None for the mean of y; "
            f"got {replicates[~is_valid][0]}"
        )
    new_weights = line.resolve_new_weights(weights)
    _broadcast_named_shapes(replicates=replicates.shape, weights=new_weights.shape)
    return replicates * new_weights


def _broadcast_named_shapes(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        shape_text = ", ".join(f"{name} {shape}" for name, shape in shapes.items() if shape)
        raise ValueError(
            "the arguments must broadcast together, but these shapes do not broadcast: "
            f"{shape_text}; to invert every line at every y, pass y[:, None]"
        ) from None


def _broadcast_targets(
    line: Line, y: Column, observation_weight: Floats | None
) -> tuple[Array, list[Floats]]:
    """Return the flat line indices and the hi and lo components of `y`, broadcast together."""
    weight_shapes = (
        {} if observation_weight is None else {"replicates and weights": observation_weight.shape}
    )
    shape = _broadcast_named_shapes(fit=line.shape, y=y.values.shape, **weight_shapes)
    line_indices = np.arange(math.prod(line.shape)).reshape(line.shape)
    return np.broadcast_to(line_indices, shape), [
        np.broadcast_to(component, shape) for component in y.to_double_double()
    ]


def _compute_fieller_offsets(
    line: Line, centred_x: Floats, y_stderr: Statistic, tail_area: float
) -> tuple[Floats, Floats]:
    """Return the offsets d of both bounds from the estimate; infinite if the slope may be 0.

    The offsets solve (1 - g²)·d² - 2·k·d - h² = 0. The equation is centred on the estimate, so no
    term cancels, even for a near-exact fit or a large `centred_x`.
    """
    covariance = line.covariance
    t = formulas.compute_upper_t_quantile(tail_area, covariance.slope_df)
    t_over_slope = t / np.abs(line.slope)
    g = t_over_slope * covariance.slope_stderr
    h = t_over_slope * np.hypot(formulas.compute_mean_stderr(covariance, centred_x), y_stderr)
    k = g * (t_over_slope * covariance.correlation * covariance.centre_stderr + g * centred_x)
    leading_coefficient = (1 - g) * (1 + g)
    q = k + np.copysign(np.hypot(k, np.sqrt(leading_coefficient) * h), k)
    outer_root, inner_root = q / leading_coefficient, np.where(q == 0, 0, -h * (h / q))
    is_unbounded = (leading_coefficient <= 0) & (h == h)
    low_offset, high_offset = np.minimum(outer_root, inner_root), np.maximum(outer_root, inner_root)
    return np.where(is_unbounded, -np.inf, low_offset), np.where(is_unbounded, np.inf, high_offset)


def _bisect_bound(line: Line, centred_x: Floats, direction: int, tail_area: float) -> Floats:
    """Return the offset of the lower (`direction` = -1) or upper (1) bound, found by bisection.

    This replaces `_compute_fieller_offsets` when the degrees of freedom depend on x.
    """
    covariance = line.covariance
    step = direction * formulas.compute_mean_stderr(covariance, centred_x) / np.abs(line.slope)

    def is_accepted(fraction: Floats) -> Array:
        """Return whether the t test accepts the offset step · fraction / (1 - fraction).

        That expression maps `fraction` in [0, 1) to all offsets in `direction`.
        """
        distance = step * fraction / (1 - fraction)
        t = distance * line.slope / formulas.compute_mean_stderr(covariance, centred_x + distance)
        pvalue = formulas.compute_t_pvalue(t, covariance.compute_df(centred_x + distance))
        return np.asarray(pvalue >= 2 * tail_area)

    # With low df at mean_x, the test may accept mean_x but reject values nearer the estimate.
    mean_fraction = np.asarray(centred_x / (centred_x - step))
    accepted_fraction = np.where(
        (centred_x * direction < 0) & is_accepted(mean_fraction), mean_fraction, 0
    )
    rejected_fraction = np.ones_like(accepted_fraction)
    for _ in range(_BISECTION_STEPS):
        midpoint = (accepted_fraction + rejected_fraction) / 2
        is_midpoint_accepted = is_accepted(midpoint)
        accepted_fraction, rejected_fraction = (
            np.where(is_midpoint_accepted, midpoint, accepted_fraction),
            np.where(is_midpoint_accepted, rejected_fraction, midpoint),
        )
    is_unbounded = (line.slope_p >= 2 * tail_area) & (step == step)
    return np.where(
        is_unbounded, direction * np.inf, step * accepted_fraction / (1 - accepted_fraction)
    )


def _to_times(hi: Floats, lo: Floats, dtype: np.dtype[Any]) -> Array:
    """Round the double-double hi + lo to a tick of `dtype`, or to NaT if it is out of range."""
    rounded_hi = np.rint(hi)
    remainder = np.rint(hi - rounded_hi + lo)
    is_in_range = (np.abs(rounded_hi) + np.abs(remainder)) < _MAX_TICKS
    ticks = np.where(is_in_range, rounded_hi, 0).astype(np.int64) + np.where(
        is_in_range, remainder, 0
    ).astype(np.int64)
    return np.where(is_in_range, ticks, np.iinfo(np.int64).min).view(dtype)
