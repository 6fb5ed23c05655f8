"""`Moments`: its statistics, merging, and construction from summary statistics."""

import copy
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from support.cases import make_noisy_line
from support.helpers import STATE_ATTRIBUTES, assert_same_state, get_bits
from support.oracle import assert_accurate, fit_exact

import slrfast
from slrfast import Moments

X, Y, W = make_noisy_line(30)
SUMS = {"n": 4, "sum_x": 10, "sum_y": 11, "sum_xx": 30, "sum_xy": 33, "sum_yy": 39}
CENTERED_SUMS = {"n": 4, "mean_x": 2.5, "mean_y": 2.75, "sxx": 5, "sxy": 5.5, "syy": 8.75}
ARGUMENTS_BY_KIND = {
    "unweighted": {"x": X, "y": Y},
    "weighted": {"x": X, "y": Y, "weights": W},
    "shaped": {"x": X, "y": np.column_stack([Y, W])},
    "keyed": {"x": X, "y": Y, "by": np.arange(30) % 3},
    "datetime": {"x": np.arange(30).astype("M8[h]"), "y": Y},
}
parametrize_kinds = pytest.mark.parametrize(
    "arguments", ARGUMENTS_BY_KIND.values(), ids=ARGUMENTS_BY_KIND
)


@pytest.mark.parametrize("weights", [None, W], ids=["unweighted", "weighted"])
def test_centered_and_raw_sums_match_their_definitions(weights):
    moments, exact = Moments().update(X, Y, weights=weights), fit_exact(X, Y, weights)
    w = np.ones(30) if weights is None else weights
    expected = {name: float(getattr(exact, name)) for name in STATE_ATTRIBUTES}
    expected |= {"sum_x": w @ X, "sum_y": w @ Y}
    expected |= {"sum_xx": w @ X**2, "sum_xy": w @ (X * Y), "sum_yy": w @ Y**2}
    assert {name: getattr(moments, name) for name in expected} == pytest.approx(expected, 1e-13, 0)
    assert (moments.shape, moments.groups, moments.weighted) == ((), None, weights is not None)


def test_standard_deviations_use_ddof_1():
    moments = Moments().update(X, Y)
    assert [moments.std_x, moments.std_y] == pytest.approx([X.std(ddof=1), Y.std(ddof=1)], 1e-13)


def test_empty_state_has_zero_counts():
    empty_state = Moments()
    assert (empty_state.n, empty_state.n_missing, empty_state.sum_weights, empty_state.shape) == (
        0,
        0,
        0,
        (),
    )
    assert (empty_state + empty_state).n == empty_state.update([], []).n == 0


def test_constant_x_has_zero_variance_after_merges():
    merged_state = sum(
        Moments().update(np.full(n, 0.1), Y[:n], weights=W[:n]) for n in (7, 1, 3, 30)
    )
    assert (merged_state.sxx, merged_state.sxy, merged_state.mean_x) == (0, 0, 0.1)


@parametrize_kinds
def test_update_is_in_place_and_matches_fit(arguments):
    moments = Moments()
    assert moments.update(**arguments) is moments
    assert_same_state(slrfast.fit(**arguments).moments, moments)


@parametrize_kinds
def test_empty_state_is_the_identity(arguments):
    moments = Moments().update(**arguments)
    for merged_state in (
        moments + Moments(),
        Moments() + moments,
        sum([moments]),
        sum([Moments(), moments]),
    ):
        assert merged_state is not moments
        assert_same_state(merged_state, moments)


@parametrize_kinds
def test_add_preserves_operands_and_iadd_is_in_place(arguments):
    left_state, right_state, original_state = (Moments().update(**arguments) for _ in range(3))
    merged_state = left_state + right_state
    assert_same_state(left_state, original_state)
    alias = left_state
    left_state += right_state
    assert left_state is alias
    assert_same_state(left_state, merged_state)
    assert_same_state(right_state, original_state)
    right_state += right_state
    assert_same_state(right_state, merged_state)
    assert np.all(merged_state.n == 2 * original_state.n)


@parametrize_kinds
@pytest.mark.parametrize(
    "copy_state",
    [Moments.copy, copy.copy, copy.deepcopy, lambda state: Moments() + state],
    ids=["method", "copy", "deepcopy", "add"],
)
def test_copies_and_fits_are_independent_of_later_updates(arguments, copy_state):
    moments = Moments().update(**arguments)
    copied_state, fit = copy_state(moments), moments.fit()
    moments.update(**arguments)
    assert_same_state(copied_state, Moments().update(**arguments))
    assert get_bits(fit) == get_bits(copied_state.fit())


def test_unweighted_rows_merge_with_weight_one():
    merged_state = Moments().update(X[:10], Y[:10]) + Moments().update(
        X[10:], Y[10:], weights=W[10:]
    )
    assert merged_state.weighted
    assert_accurate(merged_state.fit(), fit_exact(X, Y, np.r_[np.ones(10), W[10:]]))


@pytest.mark.parametrize("other_kind", ["shaped", "keyed", "datetime"])
def test_states_of_different_kinds_do_not_merge(other_kind):
    for first_kind, second_kind in [("unweighted", other_kind), (other_kind, "unweighted")]:
        moments = Moments().update(**ARGUMENTS_BY_KIND[first_kind])
        with pytest.raises((ValueError, TypeError), match=r"shape|group|key|time"):
            moments += Moments().update(**ARGUMENTS_BY_KIND[second_kind])
        with pytest.raises((ValueError, TypeError), match=r"shape|group|key|time"):
            moments.update(**ARGUMENTS_BY_KIND[second_kind])
        with pytest.raises((ValueError, TypeError), match=r"shape|group|key|time"):
            Moments().update(**ARGUMENTS_BY_KIND[other_kind]).update(1.0, 2.0)
        assert_same_state(moments, Moments().update(**ARGUMENTS_BY_KIND[first_kind]))


def test_only_states_can_be_added():
    with pytest.raises(TypeError):
        Moments().update(X, Y) + 1


@pytest.mark.parametrize(
    "scalar_type", [int, float, np.float32, np.int8, np.uint64, np.array, Decimal]
)
def test_scalar_updates_are_accurate(scalar_type):
    x, y, weights = [1, 2, 4, 7], [3, 1, 8, 9], [1, 2, 3, 1]
    moments = Moments()
    for row_count, row in enumerate(zip(x, y, weights, strict=True), 1):
        moments.update(scalar_type(row[0]), scalar_type(row[1]), weights=scalar_type(row[2]))
        assert moments.n == row_count
    assert_accurate(moments.fit(), fit_exact(x, y, weights))


def test_python_integers_stay_exact_one_row_at_a_time():
    x = [2**62 + step for step in (1, 2, 4, 7)]
    moments = Moments()
    for row in zip(x, Y.tolist(), strict=False):
        moments.update(*row)
    assert_accurate(moments.fit(), fit_exact(x, Y[:4]), new_x=x)


@pytest.mark.parametrize("missing_value", [None, float("nan"), np.ma.masked])
def test_missing_scalar_is_counted_as_missing(missing_value):
    moments = Moments().update(1.0, missing_value).update(missing_value, 1.0).update(1.0, 2.0)
    assert (moments.n, moments.n_missing) == (1, 2)


def test_scalar_and_array_updates_can_be_combined():
    moments = Moments().update(X[0], Y[0]).update(X[1:29], Y[1:29]).update(X[29], Y[29])
    assert_accurate(moments.fit(), fit_exact(X, Y))


def test_counts_exceed_32_bits():
    x, y = np.r_[X, 1], np.r_[Y, np.nan]
    moments, exact, copy_count = Moments().update(x, y), fit_exact(x, y), 2**33
    for _ in range(33):
        moments += moments
    fit = moments.update(1.0, np.nan).fit()
    assert (fit.n, fit.n_missing, fit.df_resid) == (
        30 * copy_count,
        copy_count + 1,
        30 * copy_count - 2,
    )
    variance = exact.ss_residual / exact.sxx / Fraction(fit.df_resid)
    assert [fit.slope, fit.slope_stderr**2] == pytest.approx([exact.slope, variance], 1e-13, 0)
    assert moments.update(1.0, 2.0).update(X, Y).n == 30 * copy_count + 31


@pytest.mark.parametrize(
    ("constructor_name", "statistics"), [("from_sums", SUMS), ("from_centered", CENTERED_SUMS)]
)
def test_construction_from_summary_statistics_is_accurate(constructor_name, statistics):
    moments = getattr(Moments, constructor_name)(**statistics)
    assert {name: getattr(moments, name) for name in statistics} == pytest.approx(statistics, 1e-14)
    assert_accurate(moments.fit(), fit_exact([1, 2, 3, 4], [1, 3, 2, 5]))
    moments.update([5, 6], [4, 9])
    assert_accurate(moments.fit(), fit_exact([1, 2, 3, 4, 5, 6], [1, 3, 2, 5, 4, 9]))


def test_negative_residual_within_rounding_error_is_clamped_to_zero():
    fit = Moments.from_centered(**CENTERED_SUMS | {"sxx": 1, "sxy": 2, "syy": 4 - 1e-15}).fit()
    assert (fit.slope, fit.sigma) == (2, 0)


@pytest.mark.parametrize("seed", range(10))
def test_rounded_sums_of_an_exact_line_are_accepted(seed):
    x = 100 + make_noisy_line(50, seed)[0]
    y = 0.3 * x + 7
    fit = Moments.from_sums(
        n=50, sum_x=x.sum(), sum_y=y.sum(), sum_xx=x @ x, sum_xy=x @ y, sum_yy=y @ y
    ).fit()
    assert fit.slope == pytest.approx(0.3, rel=1e-10)
    assert 0 <= fit.sigma < 1e-5


@pytest.mark.parametrize(
    "overrides",
    [
        {"n": -1},
        {"n": 2.5},
        {"n": 1},
        {"sxx": -1},
        {"syy": -1},
        {"sxy": 7},
        {"sxx": 0},
        {"mean_x": np.inf},
        {"sxy": np.nan},
        {"sum_xx": 24},
        {"sum_yy": 30},
        {"sum_xy": 40},
    ],
    ids=str,
)
def test_inconsistent_statistics_are_rejected(overrides):
    is_raw_sum = next(iter(overrides)).startswith("sum")
    constructor, statistics = (
        (Moments.from_sums, SUMS) if is_raw_sum else (Moments.from_centered, CENTERED_SUMS)
    )
    with pytest.raises(ValueError, match=r"\w"):
        constructor(**statistics | overrides)


def test_sql_nulls_are_accepted_for_an_empty_group():
    statistics = {name: [value, None] for name, value in CENTERED_SUMS.items()} | {"n": [4, 0]}
    fits = Moments.from_centered(**statistics).fit()
    assert (fits.slope[0], fits.n.tolist()) == (1.1, [4, 0])
    with pytest.raises(ValueError, match="mean_x must be finite"):
        Moments.from_centered(**statistics | {"n": 4})


def test_broadcast_error_names_the_statistics():
    with pytest.raises(ValueError, match=r"n \(2,\), sum_x \(3,\)"):
        Moments.from_sums(**SUMS | {"n": [4, 4], "sum_x": [10, 10, 10]})


@pytest.mark.parametrize(
    ("left_names", "right_names"),
    [(("t", "kwh"), ("t", "log(kwh)")), (("t", "kwh"), ("kwh", "t")), (("x", "y"), ("y", "x"))],
)
def test_states_of_different_columns_do_not_merge(left_names, right_names):
    table = dict.fromkeys(("t", "x"), (1, 2, 3)) | dict.fromkeys(("kwh", "y"), (2, 4, 7))
    left_state, right_state = (
        Moments().update(*names, data=table) for names in (left_names, right_names)
    )
    with pytest.raises(ValueError, match="rename"):
        left_state + right_state
    with pytest.raises(ValueError, match="rename"):
        left_state.update(*right_names, data=table)
    assert (left_state + right_state.rename(x=left_names[0], y=left_names[1])).n == 6
    assert (left_state.n, right_state.y_name) == (3, right_names[1])


def test_merge_ignores_case_whitespace_and_absent_names():
    unnamed_state = Moments().update([1, 2], [1, 3])
    merged_state = (
        unnamed_state + unnamed_state.rename(x="t", y="kWh") + unnamed_state.rename(y=" KWH")
    )
    assert (merged_state.n, merged_state.x_name, merged_state.y_name) == (6, "t", "kWh")


@pytest.mark.parametrize("other_name", ["log(y)", "kwh"])
def test_column_named_y_is_not_treated_as_unnamed(other_name):
    table = {"x": [1, 2, 3], "y": [2, 4, 7], "kwh": [1, 5, 2]}
    with pytest.raises(ValueError, match="rename"):
        Moments().update("x", "y", data=table).update("x", other_name, data=table)


def test_empty_state_keeps_its_names():
    assert Moments().rename(y="kwh").update([1, 2], [3, 5]).y_name == "kwh"


def test_names_match_across_unicode_normalization_forms():
    nfc_state, nfd_state = (
        Moments().update(name, "y", data={name: [1, 2], "y": [1, 3]})
        for name in ("caf\xe9", "cafe\u0301")
    )
    assert (nfc_state + nfd_state).n == 4
