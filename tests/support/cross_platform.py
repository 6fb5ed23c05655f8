"""Record results on one CPU architecture and compare them on another, for `make cpus`.

    python -m support.cross_platform record|compare FILE

The inputs use only uniform random numbers and basic arithmetic, so they are platform-independent.
"""

import hashlib
import pickle
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

import slrfast
from support import kernel_routes
from support.cases import build_hard_cases
from support.helpers import STATE_ATTRIBUTES
from support.routes import ROUTES
from support.second_pass import ALL_ROBUST_OPTIONS, INFLUENCE_STATISTICS
from support.workloads import build_workloads, make_columns

BITWISE_STATISTICS = ["n", "n_missing", "slope", "intercept", "sigma", "r2", "r", "f", "cov"]
BITWISE_STATISTICS += ["slope_stderr", "intercept_stderr"]
APPROXIMATE_STATISTICS = ["slope_p", "intercept_p", "loglik"]
TOLERANCE = 1e-12


class Approximate(NamedTuple):
    """A result of logarithms or distribution functions, whose rounding depends on the library."""

    values: object


def iterate_statistics(name, fit):
    for statistic in BITWISE_STATISTICS:
        yield f"{name}: {statistic}", getattr(fit, statistic)
    for statistic in APPROXIMATE_STATISTICS:
        yield f"{name}: {statistic}", Approximate(getattr(fit, statistic))


def get_leading_rows():
    return (column[:20_000] for column in make_columns())


def run_workloads():
    for name, (function, arguments) in build_workloads().items():
        yield from iterate_statistics(name, function(**arguments, workers=2))


def run_hard_cases():
    for route in ROUTES:
        for name, (x, y, _, weights) in build_hard_cases().items():
            label, uneven_weights = (
                f"{route.fit_rows.__name__}, {name}",
                0.1 + np.arange(len(x)) * 7 % 5,
            )
            fit = route.fit(x, y, weights)
            yield from iterate_statistics(label, fit)
            yield f"{label}: predictions", fit.predict(x[:2])
            yield f"{label}: prediction stderr", fit.mean_interval(x[:2]).stderr
            yield from iterate_statistics(
                f"{label}, origin", route.fit(x, y, uneven_weights, intercept=False)
            )


def run_kernel_drivers():
    x, y, weights, y_with_nan, keys = get_leading_rows()
    nanoseconds = (x * 1e9).astype("i8")
    for name, columns in {
        "unweighted": (x, y, None),
        "weights and NaN": (x, y_with_nan, weights),
        "masked": (weights.astype("f4"), np.ma.masked_less((y % 1).astype(">f4"), 0.01), None),
        "wide integers": (nanoseconds[::-1], nanoseconds + keys, weights),
        "narrow integers": (keys.astype("i1"), keys.astype("u2"), 1 + keys % 3),
        "times": (nanoseconds.astype("M8[ns]"), y_with_nan, None),
    }.items():
        for index, result in enumerate(kernel_routes.iterate_results(*columns, workers=2)):
            yield f"kernel route {index}, {name}", result


def run_discounted_fits():
    x, _, _, y, keys = get_leading_rows()
    times, nanoseconds = (x * 3).astype("i8").astype("M8[s]"), (x * 1e9).astype("i8").view("M8[ns]")
    for name, options in {
        "by rows": {"halflife": 30.5},
        "by time": {"halflife": np.timedelta64(90, "s"), "times": times},
        "at uneven times": {"halflife": np.timedelta64(2, "s"), "times": nanoseconds},
        "in groups": {"halflife": 7, "by": keys % 50},
    }.items():
        fit = slrfast.ewm(x, y, **options)
        for statistic in "slope", "intercept", "sigma", "slope_stderr":
            yield f"discounted {name}: {statistic}", getattr(fit, statistic)


def run_second_passes():
    x, _, weights, y, keys = get_leading_rows()
    table = {"x": x, "y": y, "weights": weights}
    for name, layout in {
        "single": {"x": x, "y": y},
        "groups": table | {"by": keys % 30},
        "series": {"x": x[:500], "y": y.reshape(500, -1)},
    }.items():
        fit = slrfast.fit(**layout)
        influence = fit.influence(**layout)
        for statistic in INFLUENCE_STATISTICS:
            yield f"{name}: {statistic}", getattr(influence, statistic)
        for options in ALL_ROBUST_OPTIONS:
            yield from iterate_statistics(f"{name}, {options}", fit.robust(**layout, **options))
    for statistic, value in slrfast.fit(**table).diagnose(**table).to_dict().items():
        yield f"diagnosis: {statistic}", Approximate(value) if isinstance(value, float) else value


def run_group_models():
    x, _, weights, y, keys = get_leading_rows()
    fits = slrfast.fit(x, y, weights=weights, by=keys % 30)
    for statistic in STATE_ATTRIBUTES:
        yield f"groups: {statistic}", getattr(fits.moments, statistic)
    for kind in None, "CR1", "CR2", "CR3":
        yield from iterate_statistics(f"pooled {kind}", fits.pooled(kind))
        within_fit = fits.within(kind)
        yield f"within {kind}", [within_fit.slope, within_fit.slope_stderr]


def compute_fingerprint(result):
    """Return a hash of the bits of `result`, or up to 1,000 of its values if it is approximate."""
    if isinstance(result, Approximate):
        values = np.ravel(result.values)
        return values[:: 1 + len(values) // 1000].copy()
    values = np.asarray(result)
    if values.dtype.kind == "f":
        values = np.where(np.isnan(values), np.nan, values)  # The sign of NaN varies by CPU.
    content = repr(result).encode() if values.dtype.hasobject else values.tobytes()
    return hashlib.sha256(content).hexdigest()


def compute_fingerprints():
    return {
        name: compute_fingerprint(result)
        for run_suite in (
            run_workloads,
            run_hard_cases,
            run_kernel_drivers,
            run_discounted_fits,
            run_second_passes,
            run_group_models,
        )
        for name, result in run_suite()
    }


def is_equivalent(actual, expected):
    if isinstance(actual, str):
        return actual == expected
    return np.allclose(actual, expected, rtol=TOLERANCE, atol=sys.float_info.min, equal_nan=True)


def record_results(path):
    path.write_bytes(pickle.dumps(compute_fingerprints()))


def compare_results(path):
    actual, expected = compute_fingerprints(), pickle.loads(path.read_bytes())
    assert actual.keys() == expected.keys()
    if mismatches := [name for name in actual if not is_equivalent(actual[name], expected[name])]:
        sys.exit("\n".join(["These results differ:", *mismatches]))
    bitwise_count = sum(isinstance(value, str) for value in actual.values())
    approximate_count = len(actual) - bitwise_count
    print(f"{bitwise_count} results are bitwise equal; {approximate_count} agree to {TOLERANCE}.")


if __name__ == "__main__":
    {"record": record_results, "compare": compare_results}[sys.argv[1]](Path(sys.argv[2]))
