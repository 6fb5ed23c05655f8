"""`by=` fits one regression for each distinct key."""

import datetime as dt

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pytest import importorskip
from support.cases import make_noisy_line
from support.groups import KEYS, RANKS, X, Y, assert_groups_accurate, list_keys
from support.oracle import assert_accurate, fit_exact
from support.routes import fit_chunks, save_and_load
from support.strategies import draw_ill_conditioned_rows, random_generators

import slrfast
from slrfast import Moments


@pytest.mark.parametrize("kind", KEYS)
def test_chunks_with_different_keys_merge_by_key(kind):
    null_mask = np.arange(60) > 54
    keys = np.ma.array(KEYS[kind][RANKS], mask=null_mask)
    states = [
        Moments().update(X[rows], Y[rows], by=keys[rows])
        for rows in np.split(np.arange(60), [9, 30, 55])
    ]
    for fit in (
        fit_chunks({"x": X, "y": Y, "by": keys}),
        sum(map(save_and_load, states[::-1])).fit(),
    ):
        assert list_keys(fit) == [*KEYS[kind].tolist(), None]
        assert_groups_accurate(fit, np.where(null_mask, 4, RANKS))


@pytest.mark.parametrize("input_format", ["mapping", "names", "stream"])
def test_several_key_columns_give_sorted_composite_keys(input_format):
    site = np.array(["north", "south", None], object)[np.arange(60) % 3]
    day = np.array(["2024-01-01", "2024-01-02"], "M8[D]")[RANKS // 2]
    table = {"x": X, "y": Y, "site": site, "day": day}
    if input_format == "mapping":
        fit = slrfast.fit(X, Y, by={"site": site, "day": day})
    else:
        chunks = [{k: c[rows] for k, c in table.items()} for rows in (slice(2), slice(2, None))]
        fit = slrfast.fit(
            "x", "y", by=["site", "day"], data=table if input_format == "names" else chunks
        )
    assert list(fit.groups) == list(fit.to_dict())[:2] == ["site", "day"]
    assert fit.groups["site"].tolist() == ["north", "north", "south", "south", None, None]
    assert_groups_accurate(fit, np.arange(60) % 3 * 2 + RANKS // 2)
    assert fit.group(("south", dt.date(2024, 1, 2))).slope == fit.slope[3]


@pytest.mark.parametrize("order", ["sorted", "shuffled"])
def test_groups_of_every_size_are_accurate(order):
    sizes = [1, 2, 3, 15, 16, 17, 127, 128, 129, 2047, 2048, 2049, 9000, *range(1, 40)]
    ranks = np.repeat(np.arange(len(sizes)), sizes)
    rng = np.random.default_rng(0)
    if order == "shuffled":
        rng.shuffle(ranks)
    x = 1.7e9 + rng.random(len(ranks))
    y = (1 + ranks) * x + 1e-3 * rng.standard_normal(len(ranks))
    assert_groups_accurate(slrfast.fit(x, y, by=ranks), ranks, x, y)


@pytest.mark.parametrize("group_count", [300, 100_000])
@pytest.mark.parametrize("stride", [1, 2**40], ids=["dense", "sparse"])
def test_high_cardinality_keys_give_correct_groups(group_count, stride):
    x, y, _ = make_noisy_line(600_000)
    ranks = np.random.default_rng(1).integers(0, group_count, len(x))
    fit = slrfast.fit(x, y, by=ranks * stride)
    unique_ranks, counts = np.unique(ranks, return_counts=True)
    assert_array_equal(fit.groups["group"], unique_ranks * stride)
    assert_array_equal(fit.n, counts)
    assert_allclose(
        fit.moments.sum_xy, np.bincount(ranks, x * y)[unique_ranks], rtol=1e-11, atol=1e-11
    )
    for i in range(0, len(unique_ranks), len(unique_ranks) // 10):
        assert_accurate(fit[i], fit_exact(x[ranks == unique_ranks[i]], y[ranks == unique_ranks[i]]))


@settings(max_examples=settings.default.max_examples // 2)
@given(
    st.lists(draw_ill_conditioned_rows(st.integers(1, 200)), min_size=1, max_size=5),
    random_generators,
    st.booleans(),
)
def test_interleaved_ill_conditioned_groups_are_accurate(groups, rng, is_weighted):
    ranks = np.repeat(np.arange(len(groups)), [len(x) for x, *_ in groups])
    columns = np.hstack([(x, y, np.ones(len(x)) if w is None else w) for x, y, w in groups])
    order = rng.permutation(len(ranks))
    (x, y, weights), ranks = columns[:, order], ranks[order]
    weights = weights if is_weighted else None
    assert_groups_accurate(slrfast.fit(x, y, weights=weights, by=ranks), ranks, x, y, weights)


def test_group_without_usable_rows_is_kept():
    y = np.where(RANKS == 1, np.nan, Y)
    assert_groups_accurate(slrfast.fit(X, y, by=RANKS), RANKS, y=y)


def test_scalar_updates_with_keys_are_accurate():
    moments = Moments()
    for x, y, key in zip(X, Y, KEYS["text"][RANKS].tolist(), strict=True):
        moments.update(x, y, by=key)
    assert_groups_accurate(moments.fit(), RANKS)


def test_no_rows_give_no_groups():
    assert slrfast.fit(X[:0], Y[:0], by=RANKS[:0]).slope.shape == (0,)


def test_selection_keeps_its_keys():
    fit = slrfast.fit(X, Y, by=KEYS["text"][RANKS])
    assert list_keys(fit[1:3]) == ["Zürich", "a"]
    assert fit[::-1].group("a").slope == fit.slope[2]


def test_key_named_like_a_statistic_gets_a_prefix():
    columns = slrfast.fit(X, Y, by={"n": RANKS}).to_dict()
    assert next(iter(columns)) == "key_n"
    assert_array_equal([columns["key_n"], columns["n"]], np.unique(RANKS, return_counts=True))


def test_series_key_provides_its_name_and_requires_equal_index():
    pd = importorskip("pandas")
    keys = pd.Series(RANKS, name="site")
    assert list(slrfast.fit(X, Y, by=keys).groups) == ["site"]
    with pytest.raises(ValueError, match="index"):
        slrfast.fit(pd.Series(X), pd.Series(Y), by=keys.iloc[::-1])


def test_states_keyed_by_different_columns_do_not_merge():
    with pytest.raises(ValueError, match=r"key|group"):
        Moments().update(X, Y, by={"a": RANKS}) + Moments().update(
            X, Y, by={"a": RANKS, "b": RANKS}
        )


def test_key_length_mismatch_is_rejected():
    with pytest.raises(ValueError, match="59"):
        slrfast.fit(X, Y, by=RANKS[1:])


def test_selection_that_repeats_groups_merges_every_copy():
    fit = slrfast.fit(X, Y, by=RANKS)
    group_indices = [2, 0, 2, 3, 2, 0]
    rows = np.concatenate(
        [np.arange(60), *(np.flatnonzero(rank == RANKS) for rank in group_indices)]
    )
    for merged_state in (
        fit.moments + fit[group_indices].moments,
        fit[group_indices].moments + fit.moments,
    ):
        assert_groups_accurate(merged_state.fit(), RANKS[rows], X[rows], Y[rows])
