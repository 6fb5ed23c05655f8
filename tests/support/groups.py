"""Rows in four groups, group keys of each dtype, and assertions for grouped fits."""

import numpy as np

from support.cases import make_noisy_line
from support.oracle import assert_accurate, fit_exact

X, Y, _ = make_noisy_line(60)
# RANKS is each row's index into the sorted keys. The first 10 rows share a key, so later chunks
# add groups.
RANKS = np.r_[[2] * 10, np.random.default_rng(0).integers(0, 4, 50)]
KEYS = {
    "integers": np.array([-5, 0, 3, 10]),
    "int8": np.array([-128, -1, 0, 127], "i1"),
    "sparse": np.array([-(2**63), 2**53, 2**53 + 1, 2**63 - 1]),
    "unsigned": np.array([0, 2**63, 2**64 - 2, 2**64 - 1], "u8"),
    "floats": np.array([-np.inf, -0.5, 0.1, 1e300]),
    "text": np.array(["", "Zürich", "a", "a b"]),
    "dates": np.array(["1969-12-31", "2024-01-01", "2024-01-02", "2300-01-01"], "M8[D]"),
}


def assert_groups_accurate(fit, ranks, x=X, y=Y, weights=None):
    """Assert that `fit[i]` matches the exact fit of the rows with the i-th smallest rank."""
    unique_ranks = np.unique(ranks)
    assert fit.shape == unique_ranks.shape
    for i, rank in enumerate(unique_ranks):
        group_mask = ranks == rank
        exact = fit_exact(
            x[group_mask], y[group_mask], None if weights is None else weights[group_mask]
        )
        assert_accurate(fit[i], exact)
        assert fit.n_missing[i] == exact.n_missing


def list_keys(fit):
    """Return the only key column of `fit` as Python values, with None for a missing key."""
    (keys,) = fit.groups.values()
    keys = keys.astype("M8[D]") if keys.dtype.kind == "M" else keys
    return [key if key == key else None for key in keys.tolist()]
