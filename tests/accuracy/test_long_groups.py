"""The accuracy guarantee for large groups, whose rows are sorted and reduced span by span."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.oracle import assert_accurate, fit_exact
from support.strategies import draw_ill_conditioned_rows, random_generators

import slrfast

ROW_COUNT = 300_000  # The rows cover several spans, whose keys are encoded separately.
RNG = np.random.default_rng(0)
U, Z, ROW = RNG.random(ROW_COUNT), RNG.standard_normal(ROW_COUNT), np.arange(ROW_COUNT)
NANOSECONDS = 17 * 10**17 + 1001 * ROW + ROW**2 % 7
CASES = {
    "well-conditioned": (U, 2 * U + 1 + Z),
    "very tight": (U, 2 * U + 1 + 1e-13 * Z),
    "exact": (U, np.pi * U),
    "constant x": (np.full(ROW_COUNT, 0.1), Z),
    "constant y": (U, np.full(ROW_COUNT, 0.1)),
    "slope changes midway": (U, np.where(ROW < 0.4 * ROW_COUNT, 2, -1e6) * U + 1e-6 * Z),
    "last rows jump": (U, 2 * U + 1e-9 * Z + (ROW >= ROW_COUNT - 50)),
    "outliers in y in every run": (U, 2 * U + 1e-8 * Z + 1e7 * (ROW % 61 == 0)),
    "rare outliers in x": (U + 1e9 * (ROW % 5003 == 0), U + Z),
    "heavy tails": (np.exp(5 * Z), 3 * np.exp(5 * Z) + U),
    "clock drift": (1.7e9 + ROW, 1.7e9 + 1.000002 * ROW + 1e-5 * Z),
    "nanoseconds": (NANOSECONDS.astype("M8[ns]"), 1e-4 * ROW + Z),
    "nanoseconds with a jump of 9 years": (NANOSECONDS + 2**58 * (ROW > 50_000), 1e-4 * ROW + Z),
    "nanoseconds with NaT": (
        np.where(ROW % 7500 == 1, np.datetime64("NaT", "ns"), NANOSECONDS.astype("M8[ns]")),
        1e-4 * ROW + Z,
    ),
    "small integers after large ones": (np.where(ROW % 64 < 2, NANOSECONDS + 1, ROW), Z),
    "large integers after small ones": (np.where(ROW < 5000, ROW, NANOSECONDS), Z),
    "large integers": (NANOSECONDS, NANOSECONDS + 3 * ROW + ROW * 7919 % 1000 * 2**12),
    "sparse": (Z * (U < 0.01), Z[::-1] * (U > 0.99)),
    "missing values": (np.where(U < 0.1, np.nan, U), np.where(Z > 1, np.nan, U + Z)),
}
KEYS = {
    "uniform": RNG.integers(0, 60, ROW_COUNT),
    "skewed": (1000 ** RNG.random(ROW_COUNT)).astype(int),
    "round robin": ROW % 64,
}


def assert_groups_accurate(x, y, keys, weights=None, group_indices=None):
    fit = slrfast.fit(x, y, weights=weights, by=keys)
    unique_keys = np.unique(keys)
    for key in unique_keys if group_indices is None else unique_keys[group_indices]:
        group_mask = keys == key
        group_weights = None if weights is None else weights[group_mask]
        exact, group = fit_exact(x[group_mask], y[group_mask], group_weights), fit.group(key)
        new_x = x[group_mask][~np.isnan(x[group_mask])][-1:] if x.dtype.kind != "M" else ()
        assert_accurate(group, exact, new_x=new_x)
        assert group.n_missing == exact.n_missing


@pytest.mark.parametrize("keys", KEYS)
@pytest.mark.parametrize("case", CASES)
def test_long_groups_are_accurate(case, keys):
    assert_groups_accurate(*CASES[case], KEYS[keys], group_indices=[2, 11, 59, -1])


@pytest.mark.parametrize("case", CASES)
def test_weighted_long_groups_are_accurate(case):
    weights = np.where(ROW % 11 == 0, 0, 10 ** (4 * U[::-1] - 2))
    weights[ROW % 101 == 0] = np.nan
    assert_groups_accurate(*CASES[case], KEYS["skewed"], weights, group_indices=[4, 59, -1])


@pytest.mark.parametrize("noise_scale", [1e5, 1e12])
@pytest.mark.parametrize("is_x_scaled", [False, True])
def test_low_weight_rows_do_not_perturb_high_weight_rows(noise_scale, is_x_scaled):
    scale = np.where(ROW < 10_000, noise_scale, 1)[:20_000]
    x = U[:20_000] * (scale if is_x_scaled else 1)
    assert_groups_accurate(
        x, 1 + 2 * x + scale * Z[:20_000], KEYS["uniform"][:20_000] % 8, scale**-2
    )


def test_repeated_small_weights_do_not_accumulate_rounding_error():
    rng, n = np.random.default_rng(16), 260_000
    keys, (x, e) = rng.integers(0, 500, n), rng.normal(size=(2, n))
    weights = np.where(rng.random(n) < 0.01, 1, 1e-4)
    assert_groups_accurate(x, e / weights**0.5, keys, weights)


@pytest.mark.parametrize("n_rows", [100, 260])
def test_repeated_small_weights_in_a_single_block_are_accurate(n_rows):
    rng = np.random.default_rng(n_rows)
    x, e = rng.normal(size=(2, 100_000 // n_rows, n_rows))
    is_heavy = rng.random(x.shape) < 2.6 / n_rows
    y, weights = 50 * x + np.where(is_heavy, 1, 100) * e, np.where(is_heavy, 1.001, 0.0011)
    for rows in zip(x, y, weights, strict=True):
        assert_accurate(slrfast.fit(*rows[:2], weights=rows[2]), fit_exact(*rows))


def test_slope_determined_by_one_row_per_group_is_accurate():
    keys, x = ROW % 500, np.where((ROW // 500 == 200), 1.0, 0.0)
    assert_groups_accurate(x, Z + 55 * x, keys)


@settings(max_examples=settings.default.max_examples // 2)
@given(
    st.lists(draw_ill_conditioned_rows(st.integers(2100, 5000)), min_size=2, max_size=3),
    random_generators,
)
def test_interleaved_ill_conditioned_groups_are_accurate(groups, rng):
    keys = rng.permutation(np.repeat(np.arange(len(groups)), [len(x) for x, *_ in groups]))
    columns = np.empty((3, len(keys)))
    for key, (x, y, weights) in enumerate(groups):
        columns[:, keys == key] = x, y, np.ones(len(x)) if weights is None else weights
    assert_groups_accurate(*columns[:2], keys, None if groups[0][2] is None else columns[2])


@pytest.mark.parametrize("period", [3, 8])
@pytest.mark.parametrize("run_length", [1, 500])
@pytest.mark.parametrize("offset", [0, 1.7e9])
def test_periodic_rows_do_not_accumulate_rounding_error(period, run_length, offset):
    # The slope and the mean are nearly 0, so the tolerance is relative to their standard errors.
    t = np.repeat((np.arange(period) - (period - 1) / 2) / 8, run_length)
    x, y = t + offset, 0.1 * t * t - np.mean(0.1 * t * t)
    repeat_count = 1_200_000 // len(t)
    fit = slrfast.fit(
        *(np.tile(c, repeat_count).repeat(2) for c in (x, y)), by=np.arange(2_400_000) % 2
    )
    exact = fit_exact(x, y)
    assert abs(fit.slope - float(exact.slope)).max() <= 1e-13 * fit.slope_stderr.min()
    mean_error = fit.predict(offset) - float(exact.predict(offset))
    assert abs(mean_error).max() <= 1e-13 * fit.sigma.min() / np.sqrt(fit.n[0])


@pytest.mark.parametrize("case", ["clock drift", "large integers", "missing values"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_two_pass_sort_of_high_cardinality_keys_gives_accurate_fits(case, is_weighted):
    x, y = (np.tile(column, 8) for column in CASES[case])
    keys = np.random.default_rng(1).integers(0, 50_000, 8 * ROW_COUNT)
    keys[::997] = 49_990
    assert_groups_accurate(
        x, y, keys, np.tile(U, 8) if is_weighted else None, group_indices=[0, 511, 512, -10, -1]
    )


@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
def test_loglik_includes_every_weight(scale):
    x, y = CASES["missing values"]
    weights, keys = scale * np.where(ROW % 11 == 0, 0, 0.1 + U[::-1]), KEYS["uniform"]
    fit = slrfast.fit(x, y, weights=weights, by=keys)
    single_fit = slrfast.fit(x[keys == 5], y[keys == 5], weights=weights[keys == 5])
    assert fit.loglik[5] == pytest.approx(single_fit.loglik, rel=1e-12)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        (0, np.inf, "infinite"),
        (1, 1e200, "too large"),
        (2, -1, "negative"),
        (2, np.inf, "infinite"),
    ],
)
def test_error_reports_index_of_invalid_row(column, value, message):
    columns = np.array([U, Z, np.ones(ROW_COUNT)])
    columns[column, 200_001] = value
    with pytest.raises(ValueError, match=f"{message} at position 200001"):
        slrfast.fit(*columns[:2], weights=columns[2], by=KEYS["uniform"])


@pytest.mark.parametrize("index", [0, 200_001])
@pytest.mark.parametrize("value", [np.inf, -np.inf])
def test_infinite_long_double_x_is_not_counted_as_missing(index, value):
    x = 1 + ROW.astype(np.longdouble) * 2.0**-60
    x[index] = value
    with pytest.raises(ValueError, match=f"x is infinite at position {index}"):
        slrfast.fit(x, Z, by=KEYS["uniform"])
