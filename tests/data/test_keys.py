"""Supported key types, key equality, and group lookup by key."""

import uuid
from decimal import Decimal

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from pytest import importorskip
from support.cases import make_noisy_line
from support.containers import COLUMN_CONTAINERS
from support.groups import KEYS, RANKS, X, Y, assert_groups_accurate, list_keys

import slrfast
from slrfast import Moments

CONTAINER_NAMES = [
    "masked",
    "list",
    "objects",
    "pandas nullable",
    "pandas arrow",
    "polars chunks",
    "arrow chunks",
]


@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize("container", CONTAINER_NAMES)
@pytest.mark.parametrize("has_nulls", [False, True], ids=["complete", "missing keys"])
def test_every_key_dtype_and_container_gives_accurate_groups(kind, container, has_nulls):
    null_mask = (np.arange(60) % 7 == 6) & has_nulls
    fit = slrfast.fit(
        X, Y, by=COLUMN_CONTAINERS[container](np.ma.array(KEYS[kind][RANKS], mask=null_mask))
    )
    assert list_keys(fit) == KEYS[kind].tolist() + [None] * has_nulls
    assert_groups_accurate(fit, np.where(null_mask, 4, RANKS))
    assert fit.group(KEYS[kind].tolist()[2]).slope == fit.slope[2]
    if has_nulls:
        assert fit.group(None).n == null_mask.sum()


@pytest.mark.parametrize(
    ("first_keys", "second_keys", "expected_keys"),
    [
        (np.array([1, 2], "i1"), np.array([2, 300], "i8"), [1, 2, 300]),
        (
            np.array([-1, 2**62 + 1]),
            np.array([2**62 + 1, 2**62 + 2], "u8"),
            [-1, 2**62 + 1, 2**62 + 2],
        ),
        (np.array([1, 2]), np.array([2.0, np.nan]), [1, 2, None]),
        (np.array(["a", "b"]), np.array(["b", "longer"], object), ["a", "b", "longer"]),
        (
            np.array([0, 1], "M8[D]"),
            np.array([24, 48], "M8[h]"),
            np.arange(3).astype("M8[D]").tolist(),
        ),
    ],
    ids=["widths", "signs", "integers then floats", "text", "resolutions"],
)
def test_chunks_with_different_key_types_merge_by_key(first_keys, second_keys, expected_keys):
    moments = Moments().update(X[:30], Y[:30], by=first_keys.repeat(15))
    fit = moments.update(X[30:], Y[30:], by=second_keys.repeat(15)).fit()
    assert list_keys(fit) == expected_keys
    assert_groups_accurate(fit, np.repeat([0, 1, 1, 2], 15))


def test_text_and_numbers_do_not_mix_as_keys():
    moments = Moments().update(X, Y, by=RANKS)
    with pytest.raises((TypeError, ValueError), match=r"key|by"):
        moments.update(X, Y, by=np.char.add("0", RANKS.astype(str)))
    assert_groups_accurate(moments.fit(), RANKS)


def test_boolean_keys_keep_their_dtype():
    fit = slrfast.fit(X, Y, by=X > 5)
    assert (list(fit.groups), fit.groups["group"].dtype) == (["group"], bool)
    assert_groups_accurate(fit, X > 5)
    fit_with_nulls = slrfast.fit(X, Y, by=[[False, True, None][rank % 3] for rank in RANKS])
    assert repr(list_keys(fit_with_nulls)) == "[False, True, None]"


def test_signed_zeros_are_one_key_and_nans_are_one_key():
    assert_groups_accurate(
        slrfast.fit(X, Y, by=np.array([0.0, -0.0, np.nan, -np.nan])[RANKS]), RANKS // 2
    )


@pytest.mark.parametrize("library", ["pandas", "polars", "polars enum", "pyarrow"])
def test_categorical_keys_are_grouped_by_label(library):
    keys = [["a", "b", "c", None][rank] for rank in RANKS]
    module = importorskip(library.split()[0])
    if library == "pandas":
        by = module.Series(module.Categorical(keys, categories=["a", "b", "c", "unused"]))
    elif library == "pyarrow":
        by = module.chunked_array(
            [module.array(k).dictionary_encode() for k in (keys[:9], keys[9:])]
        )
    else:
        enum = module.Enum(["a", "b", "c", "unused"])
        by = module.Series(keys, dtype=enum if "enum" in library else module.Categorical)
    fit = slrfast.fit(X, Y, by=by)
    assert list_keys(fit) == ["a", "b", "c", None]
    assert_groups_accurate(fit, RANKS)


def test_combined_range_of_key_columns_may_exceed_64_bits():
    rng = np.random.default_rng(0)
    unique_keys = rng.integers(-(2**62), 2**62, (7, 700))
    ranks = rng.permutation(np.arange(2100) % 700)
    x, y, _ = make_noisy_line(2100)
    fit = slrfast.fit(x, y, by={f"key{i}": column[ranks] for i, column in enumerate(unique_keys)})
    assert_array_equal(list(fit.groups.values()), unique_keys[:, unique_keys[0].argsort()])
    assert (fit.n == 3).all()


@pytest.mark.parametrize("key", [1, 3.5, 99, "03", None])
def test_unknown_key_raises_key_error(key):
    with pytest.raises(KeyError):
        slrfast.fit(X, Y, by=KEYS["integers"][RANKS]).group(key)


def make_decimal_array(values, scale, bit_width=128):
    pa = importorskip("pyarrow")
    arrow_type = getattr(pa, f"decimal{bit_width}")({32: 9, 64: 18, 128: 38}[bit_width], scale)
    return pa.array([None if value is None else Decimal(value) for value in values], arrow_type)


@pytest.mark.parametrize(
    ("values", "scale", "bit_width", "expected_keys"),
    [
        (["-0.10", "0.25", "3", None], 2, 32, [-0.1, 0.25, 3, None]),
        ([-(2**53) - 1, -(2**53), 0, 2**53 + 1], 1, 64, None),
        ([-1, 12345678901234567, 12345678901234568, None], 9, 128, None),
        (["-1e20", "0.1", "0.3", "1e20"], 9, 128, [-1e20, 0.1, 0.3, 1e20]),
    ],
)
def test_decimal_keys_keep_their_values(values, scale, bit_width, expected_keys):
    fit = slrfast.fit(X, Y, by=make_decimal_array(values, scale, bit_width).take(RANKS))
    assert list_keys(fit) == (expected_keys or values)
    assert_groups_accurate(fit, RANKS)
    assert fit.group(Decimal(values[1])).slope == fit.slope[1]


def test_large_decimal_key_after_many_small_keys_is_distinct():
    ranks = np.r_[np.zeros(2**17, int), 1, 1]
    fit = slrfast.fit(ranks, ranks, by=make_decimal_array([1, 10**21], 0).take(ranks), workers=1)
    assert list_keys(fit) == [1, 1e21]
    assert_array_equal(fit.n, [2**17, 2])


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        (["12345678901234567.01", "12345678901234567.02"], 2),
        (["12345678901234567.01"], 2),  # A key in a later chunk may round to the same float64.
        ([10**37 + 10**19 + 1, 10**37 + 10**19 + 2], 0),
        ([-1, 2**63 + 5], 0),
    ],
)
def test_decimal_keys_that_would_be_rounded_are_rejected(values, scale):
    with pytest.raises(ValueError, match="more digits"):
        slrfast.fit(X[: len(values)], Y[: len(values)], by=make_decimal_array(values, scale))


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="long double is double")
def test_distinct_long_double_keys_are_not_merged():
    assert_groups_accurate(slrfast.fit(X, Y, by=RANKS.astype(np.longdouble) / 4), RANKS)
    with pytest.raises(ValueError, match="more digits"):
        slrfast.fit(X, Y, by=(RANKS + 2**60).astype(np.longdouble))


def test_group_accepts_a_bytes_key():
    fit = slrfast.fit(X, Y, by=np.array([b"a", b"b", b"c", b"d"])[RANKS])
    assert fit.group(b"c").slope == fit.slope[2]


@pytest.mark.parametrize("key", ["no date", "2024-01-03", 3])
def test_unknown_date_raises_key_error(key):
    with pytest.raises(KeyError, match="no group"):
        slrfast.fit(X, Y, by=KEYS["dates"][RANKS]).group(key)


def test_dates_without_a_common_unit_do_not_merge():
    moments = Moments().update(X, Y, by=KEYS["dates"][RANKS])
    with pytest.raises(ValueError, match="lossless common dtype"):
        moments.update(X, Y, by=RANKS.astype("M8[ns]"))


def test_interval_and_period_keys_become_strings():
    pd = pytest.importorskip("pandas")
    x, y = np.arange(6), [0, 1, 4, 6, 12, 15]
    interval_key_fit = slrfast.fit(x, y, by=pd.cut(pd.Series(x), [-1, 1, 3]))
    assert interval_key_fit.groups["group"].tolist() == ["(-1, 1]", "(1, 3]", None]
    assert_array_equal(interval_key_fit.slope, [1, 2, 3])
    months = pd.PeriodIndex(["2024-02", "2024-02", "2023-11", "2023-11", None, None], freq="M")
    period_key_fit = slrfast.fit(x, y, by=months)
    assert period_key_fit.groups["group"].tolist() == ["2023-11", "2024-02", None]
    assert_array_equal(period_key_fit.slope, [2, 1, 3])


def test_period_keys_from_arrow_and_lists_become_strings():
    pd, pa = importorskip("pandas"), importorskip("pyarrow")
    months = pd.PeriodIndex(["2024-02", "2024-02", "2023-11", "2023-11", None, None], freq="M")
    for by in (pa.array(months.array), months.tolist()):
        fits = slrfast.fit(np.arange(6), [0, 1, 4, 6, 12, 15], by=by)
        assert fits.groups["group"].tolist() == ["2023-11", "2024-02", None]
        assert_array_equal(fits.slope, [2, 1, 3])
        assert fits.group(months[2]).slope == 2


def test_uuid_keys_become_strings():
    pa = importorskip("pyarrow")
    low, high = uuid.UUID(int=7), uuid.UUID(int=2**128 - 12345)
    keys = [high, high, low, low, None, None]
    uuid_array = pa.array([None, *(key and key.bytes for key in keys)], pa.uuid())[1:]
    for by in (keys, uuid_array, pa.chunked_array([uuid_array[:0], uuid_array])):
        fits = slrfast.fit(np.arange(6), [0, 1, 4, 6, 12, 15], by=by)
        assert fits.groups["group"].tolist() == [str(low), str(high), None]
        assert_array_equal(fits.slope, [2, 1, 3])
        assert fits.group(low).slope == 2


def test_categories_stored_in_several_chunks_merge_by_label():
    pd = importorskip("pandas")
    by = pd.api.types.union_categoricals([pd.Categorical(list(p)) for p in ("bb", "aacc")])
    fits = slrfast.fit(np.arange(6), [0, 1, 4, 6, 12, 15], by=by)
    assert fits.groups["group"].tolist() == ["a", "b", "c"]
    assert_array_equal(fits.slope, [2, 1, 3])
