"""Bitwise comparisons and subprocess helpers shared by several test files."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from slrfast._data.request import ColumnSpec

ROOT = Path(__file__).parents[2]
STATE_ATTRIBUTES = ["n", "n_missing", "sum_weights", "mean_x", "mean_y", "sxx", "sxy", "syy"]
# `intercept` and `sigma` depend on the lo components of the state's double-double sums, and
# `loglik` depends on the sum of log weights.
FIT_STATISTICS = [
    "n",
    "n_missing",
    "slope",
    "intercept",
    "sigma",
    "slope_stderr",
    "slope_p",
    "loglik",
]
# The reference results from R store these model-level statistics under the same names.
MODEL_STATISTICS = [
    "sigma",
    "r2",
    "adj_r2",
    "f",
    "f_p",
    "ss_regression",
    "ss_residual",
    "loglik",
    "aic",
    "bic",
]


def get_bits(result, names=FIT_STATISTICS):
    """Return the attributes `names` of `result` as float64 bytes, with NaN canonicalized."""
    arrays = (np.asarray(getattr(result, name), float) for name in names)
    return [np.where(np.isnan(array), np.nan, array).tobytes() for array in arrays]


def assert_same_state(actual, expected):
    """Assert that two `Moments` have equal labels, and bitwise equal sums and fits."""
    for label in ("shape", "x_name", "y_name", "weighted", "x_kind", "time_unit"):
        assert getattr(actual, label) == getattr(expected, label), label
    assert (actual.groups is None) == (expected.groups is None)
    assert list(actual.groups or ()) == list(expected.groups or ())
    for name, keys in (expected.groups or {}).items():
        assert actual.groups[name].dtype == keys.dtype
        assert repr(actual.groups[name].tolist()) == repr(keys.tolist())
    assert get_bits(actual, STATE_ATTRIBUTES) == get_bits(expected, STATE_ATTRIBUTES)
    assert get_bits(actual.fit()) == get_bits(expected.fit())


def build_python_command(code, **environment):
    """Return `subprocess` arguments that run `code` in an interpreter that can import `support`."""
    tests_directory = str(ROOT / "tests")
    return {
        "args": [sys.executable, "-c", code],
        "cwd": tests_directory,
        "env": os.environ | environment,
        "text": True,
    }


def run_python(code, **environment):
    """Run `code` in a subprocess, assert exit status 0, and return its stripped stdout."""
    process = subprocess.run(
        **build_python_command(code, **environment), capture_output=True, timeout=120, check=False
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def build_column_specs(by=(), **names_by_role):
    """Return the column specifications for the keys `by` and each role's candidate column names."""
    return [
        *map(ColumnSpec, names_by_role, names_by_role.values(), strict=True),
        *(ColumnSpec("by", (key,)) for key in by),
    ]
