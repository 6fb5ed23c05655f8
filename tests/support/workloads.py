"""Calls large enough to run on multiple threads, whose results must be bitwise reproducible."""

import hashlib
from functools import cache

import numpy as np

import slrfast
from support.helpers import get_bits

ROW_COUNT = 1_200_000


@cache
def make_columns():
    # The input uses only uniform random numbers and basic arithmetic, so it is the same on any CPU.
    rng = np.random.default_rng(0)
    x = 1.7e9 + np.cumsum(rng.random(ROW_COUNT))
    y = 1.000002 * x + 1e-4 * rng.random(ROW_COUNT)
    y[::100_003] += 1e3
    return (
        x,
        y,
        rng.random(ROW_COUNT),
        np.where(rng.random(ROW_COUNT) < 0.1, np.nan, y),
        rng.integers(0, 2**40, ROW_COUNT),
    )


def build_workloads():
    """Return a dict from workload name to (function, keyword arguments)."""
    x, y, w, y_with_nan, keys = make_columns()
    fit, rolling = slrfast.fit, slrfast.rolling
    wide_shape, tall_shape, prefix = (100, -1), (-1, 3), slice(300_000)
    window_arguments = {"x": x[prefix], "y": y_with_nan[prefix], "min_periods": 3}
    times = (x[prefix] * 3).astype(np.int64).astype("M8[s]")
    skewed_keys = 3000 // (1 + keys % 3000) % 700
    return {
        "single": (fit, {"x": x, "y": y}),
        "weights and NaN": (fit, {"x": x, "y": y_with_nan, "weights": w}),
        "converted": (fit, {"x": (x * 1e9).astype(np.int64), "y": w.astype("f4")}),
        "wide": (fit, {"x": x[:100], "y": y_with_nan.reshape(wide_shape)}),
        "tall": (
            fit,
            {
                "x": x.reshape(tall_shape),
                "y": y.reshape(tall_shape),
                "weights": w.reshape(tall_shape),
            },
        ),
        "along rows": (fit, {"x": x.reshape(wide_shape), "y": y.reshape(wide_shape), "axis": 1}),
        "few groups": (fit, {"x": x, "y": y, "by": keys % 7}),
        "many groups": (fit, {"x": x, "y": y_with_nan, "weights": w, "by": keys % 30_000 << 30}),
        "skewed groups": (fit, {"x": x, "y": y_with_nan + w, "weights": w, "by": skewed_keys}),
        "sparse groups": (fit, {"x": (x * 1e9).astype(np.int64), "y": w, "by": keys % 900 << 30}),
        "two keys": (fit, {"x": w, "y": y, "by": {"a": keys % 30, "b": (keys % 7).astype("S1")}}),
        "tiny groups": (fit, {"x": x, "y": y, "by": keys % 500_000}),
        "buckets": (fit, {"x": np.r_[x, w], "y": np.r_[y, x], "by": np.r_[keys, ~keys] % 90_000}),
        "sorted groups": (fit, {"x": x, "y": y, "by": np.arange(ROW_COUNT) // 70_001}),
        "short windows": (rolling, {"x": x[prefix], "y": y[prefix], "window": 20}),
        "long windows": (rolling, window_arguments | {"window": 5003, "weights": w[prefix]}),
        "time windows": (
            rolling,
            window_arguments | {"window": np.timedelta64(90, "s"), "times": times},
        ),
        "expanding": (rolling, window_arguments | {"window": None}),
        "windows by group": (rolling, window_arguments | {"window": 20, "by": keys[prefix] % 50}),
    }


def hash_workload(name, workers=None):
    function, arguments = build_workloads()[name]
    fit = function(**arguments, workers=workers)
    statistic_bits = get_bits(fit, ["n", "slope", "intercept", "sigma", "slope_stderr", "loglik"])
    return hashlib.sha256(b"".join(statistic_bits)).hexdigest()
