"""Hypothesis strategies for numerically difficult rows."""

import numpy as np
from hypothesis import strategies as st

X_DISTRIBUTIONS = {
    "uniform": lambda rng, n: rng.random(n),
    "even steps": lambda rng, n: np.arange(n, dtype=float),
    "increasing": lambda rng, n: np.cumsum(rng.exponential(size=n)),
    "few levels": lambda rng, n: rng.integers(0, 3, n) * 0.1,
    "piecewise constant": lambda rng, n: np.floor(np.arange(n) * 3 / n) * 0.7,
    "heavy tails": lambda rng, n: np.exp(5 * rng.standard_normal(n)),
    "decaying": lambda rng, n: np.geomspace(1, 1e-12, n) * rng.uniform(1, 2, n),
    "two far clusters": lambda rng, n: rng.random(n) + 1e9 * (np.arange(n) >= n // 2),
}
WEIGHT_DISTRIBUTIONS = {
    "none": lambda rng, n: None,
    "narrow range": lambda rng, n: rng.uniform(0.5, 2, n),
    "some zero": lambda rng, n: rng.integers(0, 4, n).astype(float),
    "wide range": lambda rng, n: 10 ** rng.uniform(-8, 8, n),
    "one dominant": lambda rng, n: np.where(np.arange(n) == rng.integers(n), 1e12, 0.3),
    "few dominant": lambda rng, n: np.where(rng.random(n) < 4 / n, 10 ** rng.uniform(0, 60), 1),
}
random_generators = st.integers(0, 2**32).map(np.random.default_rng)


def make_power_of_ten_strategy(low, high):
    return st.integers(low, high).map(lambda exponent: 10.0**exponent)


def add_default_value(strategy, default):
    return st.just(default) | strategy


@st.composite
def draw_ill_conditioned_rows(draw, sizes):
    """Draw (x, y, weights) with offsets, low noise, outliers, breaks, NaN and extreme scales."""
    n, rng = draw(sizes), draw(random_generators)
    x = X_DISTRIBUTIONS[draw(st.sampled_from(list(X_DISTRIBUTIONS)))](rng, n)
    row_indices = st.sampled_from([0, n - 1]) | st.integers(0, n - 1)
    if draw(st.booleans()):
        x[draw(row_indices)] = draw(make_power_of_ten_strategy(2, 12))
    slope = draw(st.sampled_from([2.0, 0.0, -0.7, 1e-6, 1e6]))
    y = slope * x + draw(make_power_of_ten_strategy(-14, 2)) * rng.standard_normal(n)
    anomaly = draw(st.sampled_from(["none", "outlier", "jump", "new slope"]))
    if anomaly != "none":
        start, magnitude = draw(row_indices), draw(make_power_of_ten_strategy(-6, 10))
        stop = start + 1 if anomaly == "outlier" else n
        y[start:stop] += magnitude * (x[start:] if anomaly == "new slope" else 1)
    x, y = (
        (column + 1.7 * draw(add_default_value(make_power_of_ten_strategy(0, 14), 0.0)))
        * draw(add_default_value(make_power_of_ten_strategy(-70, 70), 1.0))
        for column in (x, y)
    )
    weights = WEIGHT_DISTRIBUTIONS[
        draw(add_default_value(st.sampled_from(list(WEIGHT_DISTRIBUTIONS)), "none"))
    ](rng, n)
    missing_fraction = draw(st.sampled_from([0, 0, 0.02, 0.3]))
    for column in (x, y) if weights is None else (x, y, weights):
        column[rng.random(n) < missing_fraction / 2] = np.nan
    return x, y, weights


@st.composite
def draw_clusters_with_dominant_weight(draw):
    """Draw (x, y, weights) in consecutive clusters of nearly constant x with one large weight each.

    The noise has variance σ²/w, so the low-weight rows give each cluster a very large slope.
    """
    rng, cluster_count = draw(random_generators), draw(st.integers(3, 7))
    cluster_size = draw(st.sampled_from([2, 3, 5, 17, 40, 300]))
    cluster = np.repeat(np.arange(cluster_count), cluster_size)
    x = (
        1.7e9
        + 1e7 * cluster
        + rng.integers(0, 9, len(cluster)) * draw(make_power_of_ten_strategy(-6, 3))
    )
    weights = np.ones(len(cluster))
    heavy_rows = np.arange(0, len(cluster), cluster_size) + rng.integers(0, cluster_size)
    weights[heavy_rows] = draw(make_power_of_ten_strategy(0, 60))
    noise = (
        draw(make_power_of_ten_strategy(0, 16))
        * rng.standard_normal(len(cluster))
        / np.sqrt(weights)
    )
    return x, draw(st.sampled_from([0, 1])) * cluster + noise, weights


@st.composite
def draw_arbitrary_rows(draw):
    """Draw (x, y, weights) as 2 to 8 rows of arbitrary floats within the supported magnitudes."""
    floats = st.just(0.0) | st.floats(1e-30, 1e30) | st.floats(-1e30, -1e-30)
    rows = draw(st.lists(st.tuples(floats, floats, st.floats(1e-6, 1e6)), min_size=2, max_size=8))
    x, y, weights = np.array(rows).T.copy()
    return x, y, weights if draw(st.booleans()) else None


@st.composite
def draw_well_conditioned_rows(draw):
    """Draw (x, y) for which any numerically stable method has 10 correct digits."""
    n, rng = draw(st.integers(8, 300)), draw(random_generators)
    x = rng.normal(draw(st.floats(-5, 5)), 3, n)
    return x, draw(st.floats(-5, 5)) + draw(st.floats(-2, 2)) * x + rng.standard_normal(n)
