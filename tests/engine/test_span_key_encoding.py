"""Key columns with enough rows that each span is encoded separately."""

from decimal import Decimal

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import importorskip
from support.cases import make_noisy_line
from support.groups import KEYS
from support.helpers import get_bits

import slrfast
from slrfast._engine import plan, reduce

ROW_COUNT = 300_000
X, Y, _ = make_noisy_line(ROW_COUNT)
ROW_INDEX = np.arange(ROW_COUNT)
# Rank 0 is absent from the first span, and only the last span has missing keys.
RANKS = np.maximum(np.random.default_rng(0).integers(0, 4, ROW_COUNT), ROW_INDEX < 100_000)
NULL_MASK = (ROW_INDEX > 250_000) & (ROW_INDEX % 7 == 0)
NUMPY_KEYS = {
    **KEYS,
    "large offset": np.array([0, 1, 5, 900]) + 2**62,
    "extreme integers": np.array([2**63 - 2, 2**63 - 1, -(2**63), 1 - 2**63]),
    "equal low bits": np.array([0, 1, 2**32, 2**32 + 1]),
    "booleans": np.array([False, True, True, False]),
    "big-endian": np.array([-1, 2, 300, 70_000], ">i4"),
    "zeros and NaN": np.array([0.0, -0.0, np.nan, -np.nan], "f4"),
    "NaT": np.array(["NaT", "2024-01-01", "2024-01-02", "2024-01-03"], "M8[ns]"),
    "short text": np.array(["", "a", "é", "ab"]),
    "big-endian text": np.array(["", "abc", "é", "ab"], ">U3"),
    "bytes": np.array([b"", b"a", b"a rather long key, 1", b"a rather long key, 2"]),
    "objects": np.array(["b", None, "a", "ü"], object),
}


def assert_same_groups(actual, expected):
    for keys, expected_keys in zip(actual.groups.values(), expected.groups.values(), strict=True):
        assert keys.dtype == expected_keys.dtype
        assert repr(keys.tolist()) == repr(expected_keys.tolist())
    assert_array_equal(actual.n, expected.n)
    assert_allclose(actual.slope, expected.slope, rtol=1e-12)
    assert_allclose(actual.sigma, expected.sigma, rtol=1e-12, atol=1e-12)


def assert_matches_chunked_fit(by):
    """Compare a single fit grouped by `by` with the merge of the states of three chunks."""
    actual = slrfast.fit(X, Y, by=by)
    row_slices = [
        slice(start, start + ROW_COUNT // 3) for start in range(0, ROW_COUNT, ROW_COUNT // 3)
    ]
    states = [
        slrfast.Moments().update(X[rows], Y[rows], by={k: c[rows] for k, c in by.items()})
        for rows in row_slices
    ]
    assert_same_groups(actual, sum(states).fit())


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("kind", NUMPY_KEYS)
def test_numpy_keys_match_chunked_fit(kind, is_masked):
    keys = NUMPY_KEYS[kind][RANKS]
    assert_matches_chunked_fit({"key": np.ma.array(keys, mask=NULL_MASK) if is_masked else keys})


@pytest.mark.parametrize(
    "kind", ["string", "string_view", "dictionary", "int16", "date", "decimal"]
)
def test_arrow_keys_in_chunks_match_chunked_fit(kind):
    pa = importorskip("pyarrow")
    values = {
        "int16": pa.array([-3, 0, 7, 9], pa.int16()),
        "date": pa.array([-3, 0, 7, 9], pa.date32()),
        "decimal": pa.array([Decimal("0.1"), Decimal("-2.5"), Decimal(0), Decimal(7)]),
    }.get(kind, pa.array(["", "Zürich", "a rather long key, 1", "a rather long key, 2"]))
    indices = pa.array(RANKS, mask=NULL_MASK)
    keys = values.take(indices)
    if kind == "dictionary":
        keys = pa.DictionaryArray.from_arrays(indices, values)
    elif kind == "string_view":
        keys = keys.cast(pa.string_view())
    assert_matches_chunked_fit({"key": keys})
    assert_matches_chunked_fit(
        {"key": pa.chunked_array([keys[:5], keys[5:5], keys[5:99_999], keys[99_999:]])}
    )


def test_categorical_keys_with_nulls_and_unused_categories_match_chunked_fit():
    pd = importorskip("pandas")
    codes = np.where(NULL_MASK, -1, RANKS)
    assert_matches_chunked_fit({"key": pd.Categorical.from_codes(codes, list("dcbaz"))})


@pytest.mark.parametrize("stride", [1, 300], ids=["few pairs", "many possible pairs"])
def test_three_key_columns_match_chunked_fit(stride):
    first_key = np.ma.array(RANKS * stride, mask=NULL_MASK)
    assert_matches_chunked_fit(
        {"a": first_key, "b": ROW_INDEX % 3 * stride, "c": KEYS["text"][ROW_INDEX % 4]}
    )


@pytest.mark.parametrize(
    "keys",
    [
        ROW_INDEX // 50,
        ROW_INDEX // 1000 % 7,
        np.where(ROW_INDEX < 200_000, RANKS, ROW_INDEX // 4),
        RANKS * (ROW_INDEX // 70_000) ** 20,
    ],
    ids=["short runs", "recurring long runs", "high cardinality in last rows", "growing range"],
)
def test_keys_with_unrepresentative_first_rows_match_chunked_fit(keys):
    assert_matches_chunked_fit({"key": keys})


def test_group_whose_weights_are_all_zero_is_kept():
    fit = slrfast.fit(X, Y, weights=1.0 * (RANKS != 2), by=2 * RANKS)
    assert fit.groups["group"].tolist() == [0, 2, 4, 6]
    assert_array_equal(fit.n, np.bincount(RANKS) * [1, 1, 0, 1])
    assert not fit.n_missing.any()


@pytest.mark.parametrize("kind", ["text", "dates"])
def test_incremental_span_merge_is_bitwise_identical(monkeypatch, kind):
    x, y, keys = np.tile(X, 3), np.tile(Y, 3), np.tile(KEYS[kind][RANKS], 3)
    keys = np.ma.array(keys, mask=np.tile(NULL_MASK, 3))
    expected = slrfast.fit(x, y, by=keys, workers=1)
    monkeypatch.setattr(reduce, "_MAX_PENDING_SPANS", 1)
    actual = slrfast.fit(x, y, by=keys, workers=1)
    assert_same_groups(actual, expected)
    assert get_bits(actual) == get_bits(expected)


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8", "U3"])
def test_strided_keys_and_null_mask_match_contiguous_keys(dtype):
    keys = np.ma.array(RANKS.astype(dtype).repeat(2), mask=NULL_MASK.repeat(2))[::-2]
    assert_same_groups(slrfast.fit(X, Y, by=keys), slrfast.fit(X, Y, by=keys.copy()))


@pytest.mark.parametrize("group_count", [900, 40_000])
def test_text_keys_give_the_same_bits_for_any_thread_count(group_count):
    keys = np.random.default_rng(1).integers(0, group_count, ROW_COUNT).astype("U5")
    fits = [slrfast.fit(np.exp(20 * np.sin(X)), Y, by=keys, workers=count) for count in (1, 5)]
    assert get_bits(fits[0]) == get_bits(fits[1])


@pytest.mark.parametrize("first_key", [-7, 2**63 - 50_000])
@pytest.mark.parametrize("span_rows", [1 << 16, ROW_COUNT])
def test_sorted_integer_keys_with_unused_codes_give_no_empty_groups(
    monkeypatch, span_rows, first_key
):
    monkeypatch.setattr(plan, "choose_sorted_span_size", lambda n_rows, n_groups: span_rows)
    # The last span adds new keys. If `first_key` is near 2**63, some keys overflow int64.
    offsets = 3 * np.random.default_rng(2).integers(0, 20_000, ROW_COUNT) + (ROW_INDEX > 280_000)
    keys = offsets + first_key
    distinct_keys, codes, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    fit = slrfast.fit(X, Y, by=keys)
    assert_array_equal(fit.groups["group"], distinct_keys)
    assert_array_equal(fit.n, sizes)
    for code in np.flatnonzero(sizes > 5)[::2000]:
        expected = slrfast.fit(X[codes == code], Y[codes == code])
        assert_allclose(fit.slope[code], expected.slope, rtol=1e-11)


@pytest.mark.parametrize("group_count", [100, 6000, 10_000])
def test_many_groups_have_enough_spans_for_16_threads(group_count):
    assert 16 * plan.choose_grouped_span_size(12_000_000, group_count) <= 12_000_000
