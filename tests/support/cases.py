"""Numerically difficult inputs and edge cases, for the tests and the benchmarks."""

from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    """1-D input columns, and the `expected` statistics of their fit from exact arithmetic."""

    x: np.ndarray
    y: np.ndarray
    expected: dict
    weights: np.ndarray | None = None


def build_hard_cases():
    """Return a dict from case name to a `Case` of at most 20 rows."""
    i = np.arange(20)
    noise = (i * 7 % 5 - 2) / 4
    y = 2 * i + noise
    big_endian = i.astype(">f8")
    big_endian.flags.writeable = False
    ramp = np.arange(1.0, 7.0)
    days = np.arange("2024-02-27", "2024-03-03", dtype="M8[D]")
    return {
        "timestamps": Case(
            1.7e9 + i, y, {"slope": 2.0075187969924812, "slope_stderr": 0.014342760829899244}
        ),
        "irregular timestamps": Case(
            1.7e12 + i * 1.1 + noise / 3,
            y,
            {"slope": 1.8212689936684375, "slope_stderr": 0.0051122083943668609},
        ),
        "integers past 2**53": Case(
            1_700_000_000 * 10**9 + i * 1001, y, {"slope": 0.0020055132837087724}
        ),
        "nearly perfect fit": Case(
            i, 1 + 2 * i + 1e-8 * noise, {"slope_stderr": 1.4342760478229326e-10}
        ),
        "float32": Case(
            (2000 + i / 12).astype("f4"),
            (288 + i / 100 + noise / 10).astype("f4"),
            {"slope": 0.12901911725178249},
        ),
        "big-endian and read-only": Case(big_endian, y, {"slope": 2.0075187969924812}),
        "large scale": Case(1e100 * i, 1e100 * y, {"r2": 0.99908204808386297}),
        "small scale": Case(1e-100 * i, 1e-100 * y, {"r2": 0.99908204808386297}),
        "constant y": Case(
            np.sqrt(i[:7]), np.full(7, 0.1), {"slope": 0.0, "intercept": 0.1, "sigma": 0.0}
        ),
        "missing on one side": Case(
            np.array([1, 2, 30, 4, 5]), np.array([1, 3, np.nan, 5, 4]), {"slope": 0.8, "n": 4}
        ),
        "mask over a sentinel": Case(
            ramp, np.ma.masked_equal([1, 3, -999, 5, 4, 7], -999), {"slope": 85 / 86}
        ),
        "zero weights": Case(
            ramp,
            np.array([1, 3, 2, 5, 4, 9]),
            {"slope": 1.1, "df_resid": 2},
            np.array([1, 1, 1, 1, 0, 0]),
        ),
        **{
            f"dates stored in {unit}": Case(days.astype(f"M8[{unit}]"), 2.0 * i[:5], {"slope": 2.0})
            for unit in ("D", "s", "ns")
        },
    }


def build_rolling_cases():
    """Return cases that are ill-conditioned for a 5-row window.

    `Case.expected` contains the statistics of the last window.
    """
    j = np.arange(40)
    u = j * 1.1 + np.sin(j) / 3
    v = 2 * u + np.cos(3 * j)
    last_window_expected = {"slope": 1.9366445256085611}
    is_in_segment = (j >= 10) & (j < 20)
    return {
        "spike of 1e6": Case(np.where(j == 7, 1e6, u), v, last_window_expected),
        "spike of 1e9": Case(np.where(j == 7, 1e9, u), v, last_window_expected),
        "decaying scale": Case(u * 0.5**j, v * 0.5**j, {"slope": 1.9948475190639184}),
        "constant segment": Case(np.where(is_in_segment, 0.1, u), v, last_window_expected),
        "missing segment": Case(np.where(is_in_segment, np.nan, u), v, last_window_expected),
    }


def build_accuracy_cases(n=102_400):
    """Return the accuracy benchmark's cases as a dict from name to (x, y), each of shape (n,)."""
    rng = np.random.default_rng(0)
    u, z, i = rng.random(n), rng.standard_normal(n), np.arange(n, dtype=float)
    x_with_outlier = np.where(i == 0, 1e9, u)
    lognormal_values = np.exp(5 * z)
    steps = np.floor(i / 5000)
    return {
        "well-conditioned": (u, 2 * u + 1 + z),
        "no relation": (u, z),
        "epoch seconds": (1.7e9 + i, 20 + 1e-4 * i + z),
        "large offset": (1e12 + 100 * u, 3 * u + z),
        "tight": (u, 2 * u + 1 + 1e-6 * z),
        "very tight": (u, 2 * u + 1 + 1e-10 * z),
        "clock drift": (1.7e9 + i, 1.7e9 + 1.000002 * i + 0.25 + 1e-6 * z),
        "outlier in first row": (x_with_outlier, 2 * x_with_outlier + z),
        "heavy tails": (lognormal_values, 3 * lognormal_values + u),
        "steps": (steps, 0.7 * steps + 1e-7 * z),
        "curved": (i, i**2),
    }


def make_noisy_line(n, seed=0):
    """Return well-conditioned (x, y, weights), each of shape (n,)."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 10, n)
    return x, 1 + 2 * x + rng.standard_normal(n), rng.uniform(0.5, 2, n)


def make_fit_arguments():
    """Return the keyword arguments `x`, `y` and `weights` for 12 well-conditioned rows."""
    return dict(zip(("x", "y", "weights"), make_noisy_line(12), strict=True))
