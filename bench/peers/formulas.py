"""Textbook formulas that compute statistics from sums given as scalars, arrays or expressions."""

from collections.abc import Mapping
from typing import Any

from bench.jobs import Job


def from_centered(n: Any, mean_x: Any, mean_y: Any, sxx: Any, sxy: Any, syy: Any) -> tuple:
    """Return slope, intercept and slope stderr. sxx, sxy and syy may share any scale factor."""
    slope = sxy / sxx
    return slope, mean_y - slope * mean_x, (abs(syy / sxx - slope * slope) / (n - 2)) ** 0.5


def compute_products(x: Any, y: Any, w: Any = None) -> dict[str, Any]:
    """Return the terms whose sums `from_sums` takes."""
    wx, wy = (x, y) if w is None else (w * x, w * y)
    terms = {"x": wx, "y": wy, "xx": wx * x, "xy": wx * y, "yy": wy * y}
    return terms if w is None else terms | {"w": w}


def from_sums(n: Any, sums: Mapping[str, Any]) -> tuple:
    """Return slope, intercept and slope stderr from raw `sums`, which is fast but inaccurate."""
    sum_weights = sums.get("w", n)
    mean_x, mean_y = sums["x"] / sum_weights, sums["y"] / sum_weights
    sxx, sxy = sums["xx"] - mean_x * sums["x"], sums["xy"] - mean_x * sums["y"]
    return from_centered(n, mean_x, mean_y, sxx, sxy, sums["yy"] - mean_y * sums["y"])


def append_p_value(job: Job, statistics: tuple) -> tuple:
    """Return `statistics`, followed by the slope's p-value if `job.p_value` is set."""
    if not job.p_value:
        return statistics
    from scipy.special import stdtr

    return (*statistics, 2 * stdtr(len(job.x) - 2, -abs(statistics[0] / statistics[2])))
