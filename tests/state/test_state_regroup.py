"""Indexing and regrouping of `Moments`."""

import numpy as np
import pandas as pd
import pytest
from support.cases import build_accuracy_cases
from support.helpers import assert_same_state
from support.oracle import assert_accurate, fit_exact
from support.states import FIXTURE_ARGUMENTS, make_labelled_arguments

import slrfast
from slrfast import Moments
from slrfast._state.state import expand_fields
from slrfast._util import parallel

STATISTICS = "n", "n_missing", "slope", "intercept", "slope_stderr", "loglik"


def assert_fits_close(actual, expected):
    assert (actual.shape, actual.series) == (expected.shape, expected.series)
    for name in STATISTICS:
        np.testing.assert_allclose(*(getattr(m.fit(), name) for m in (actual, expected)), 1e-12)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("name", build_accuracy_cases())
def test_regroup_error_within_tolerance(name, is_weighted):
    x, y = (column[:: 1 + len(column) // 1500] for column in build_accuracy_cases()[name])
    rng = np.random.default_rng(0)
    weights = rng.uniform(0.1, 10, len(x)) if is_weighted else None
    keys = {"major": rng.integers(3, size=len(x)), "minor": rng.integers(200, size=len(x))}
    fine_state = Moments().update(x, y, weights=weights, by=dict(reversed(keys.items())))
    assert_accurate(fine_state.regroup().fit(), fit_exact(x, y, weights))
    for key in range(3):
        group_mask = keys["major"] == key
        exact = fit_exact(
            x[group_mask], y[group_mask], weights[group_mask] if is_weighted else None
        )
        assert_accurate(fine_state.regroup("major").group(key).fit(), exact)


@pytest.mark.parametrize("group_count", [1, 15, 16, 17, 33, 500, 20_011, 140_000])
@pytest.mark.parametrize("layout", ["sorted", "random", "skewed", "pairs"])
def test_regroup_matches_direct_grouping(group_count, layout, monkeypatch):
    rng, fine_keys = np.random.default_rng(1), np.arange(group_count)
    coarse_keys = {
        "sorted": fine_keys // 37,
        "random": rng.integers(50, size=group_count),
        "skewed": rng.geometric(0.6, group_count),
        "pairs": rng.permutation(group_count) // 2,
    }[layout]
    keys = fine_keys.repeat(4)
    x = np.tile([1.0, 2, 4, 8], group_count) + rng.random(len(keys))
    y = 1000 + 50 * x + rng.normal(size=len(x)) + np.tile([3, -3, 0, 3], group_count)
    y[7::29] = np.nan
    fine_state = Moments().update(x, y, by=keys)
    regrouped_state = fine_state.regroup({"coarse": coarse_keys}, workers=1)
    direct_state = Moments().update(x, y, by={"coarse": coarse_keys[keys]})
    np.testing.assert_array_equal(regrouped_state.groups["coarse"], direct_state.groups["coarse"])
    for name in ("n", "n_missing", "mean_x", "mean_y", "sxx", "sxy", "syy"):
        np.testing.assert_allclose(
            getattr(regrouped_state, name), getattr(direct_state, name), 1e-13
        )
    monkeypatch.setattr(parallel, "WORK_PER_THREAD", 1000)
    assert_same_state(fine_state.regroup({"coarse": coarse_keys}, workers=3), regrouped_state)


def test_one_to_one_regroup_is_bitwise_exact():
    rng = np.random.default_rng(2)
    x, y, weights = rng.random((3, 3000))
    state = Moments().update(x, y, weights=weights, by=rng.integers(300, size=3000))
    regrouped_state = state.regroup({"group": -state.groups["group"]})[::-1]
    assert (
        regrouped_state._get_state().values.tobytes()
        == expand_fields(state._get_state().values).tobytes()
    )


@pytest.mark.parametrize("by", ["size", "day", ["day", "size"], None])
def test_regroup_preserves_series_and_key_types(by):
    regrouped_state, direct_arguments = (
        Moments().update(**make_labelled_arguments()).regroup(by),
        make_labelled_arguments() | {"by": by},
    )
    assert (
        regrouped_state._get_state().labels
        == Moments().update(**direct_arguments)._get_state().labels
    )
    columns = [*(regrouped_state.groups or ()), "series", "n", "n_missing", "slope"]
    pd.testing.assert_frame_equal(
        regrouped_state.fit().to_pandas()[columns],
        slrfast.fit(**direct_arguments).to_pandas()[columns],
        rtol=1e-12,
    )


def test_mapping_combines_new_and_existing_keys():
    state = Moments().update(**make_labelled_arguments())
    period_keys = pd.Categorical(["late", "early"] * 2, ["late", "early"], ordered=True)
    frame = state.regroup({"kind": "size", "half": period_keys}).fit()["b"].to_pandas()
    assert frame["kind"].tolist() == ["small", "small", "large", "large"]
    assert frame["half"].tolist() == ["late", "early"] * 2


@pytest.mark.parametrize("name", ["site", "batch", "day"])
def test_missing_keys_remain_a_group(name):
    rows = FIXTURE_ARGUMENTS["keyed"]
    direct_state = Moments().update(**rows | {"by": {name: rows["by"][name]}})
    regrouped_state = Moments().update(**rows).regroup(name)
    assert repr(regrouped_state.groups) == repr(direct_state.groups)
    np.testing.assert_allclose(regrouped_state.sxy, direct_state.sxy, 1e-13)


def test_discounted_regroup_requires_time_halflife():
    times = (np.arange(24) ** 2).astype("M8[h]")
    rows = make_labelled_arguments() | {"weights": None, "times": "t"}
    rows["data"] |= {"t": times, "x": np.sin(np.arange(24)), "b": np.cos(np.arange(24))}
    regrouped_state = Moments(halflife="90h").update(**rows).regroup("size")
    assert regrouped_state.halflife == "90h"
    assert_fits_close(regrouped_state, Moments(halflife="90h").update(**rows | {"by": "size"}))
    with pytest.raises(ValueError, match="halflife counts rows"):
        Moments(halflife=5).update(**rows | {"times": None}).regroup("size")


def test_regroup_preserves_other_axes():
    rng = np.random.default_rng(3)
    x = rng.random(90)
    y, keys = 5 + 9 * x[:, None, None] + rng.random((90, 2, 3)), np.arange(90) % 9
    state = Moments().update(x, y, by=keys)
    assert_fits_close(state.regroup(), Moments().update(x, y))
    assert_fits_close(state.regroup({"k": np.arange(9) % 3}), Moments().update(x, y, by=keys % 3))
    assert state[:0].regroup("group").shape == (0, 2, 3)


@pytest.mark.parametrize(
    ("by", "error", "message"),
    [
        ("store", ValueError, "by must name keys .*; got 'store'"),
        (["day", "day"], ValueError, "each key once"),
        ({"region": [1, 2]}, ValueError, "one entry for each of the 4 groups"),
        ({"region": np.ones((4, 4))}, ValueError, "one entry for each"),
        ([1, 2, 1, 2], TypeError, "a mapping of new names"),
    ],
)
def test_invalid_keys_are_rejected(by, error, message):
    with pytest.raises(error, match=message):
        Moments().update(**make_labelled_arguments()).regroup(by)


def test_state_indexing_matches_fit_indexing():
    state = Moments().update(**make_labelled_arguments())
    for index in (1, slice(1, 3), [3, 0], "b", ["b", "a"], (..., 0), state.n[:, 0] > 5):
        actual, expected = state[index].fit(), state.fit()[index]
        pd.testing.assert_frame_equal(actual.to_pandas(), expected.to_pandas(), check_exact=True)
    assert state["b"].y_name == "b"


def test_selection_returns_copy_and_includes_new_groups():
    state = Moments().update([1, 2, 3], [1, 3, 2], by=list("bbc"))
    assert state.group("b").update(5, 5).n == 3
    assert state.group("b").n == 2
    assert state.update(1, 1, by="a").group("c").mean_x == 3
    with pytest.raises(KeyError, match="no group 'z'"):
        state.group("z")


def test_scalar_state_rejects_selection():
    state = Moments().update([1, 2], [1, 3])
    with pytest.raises(TypeError, match="cannot be indexed"):
        state[0]
    for call in (state.regroup, lambda: state.group(1)):
        with pytest.raises(ValueError, match="no groups"):
            call()


def make_store_state():
    rows = {"x": [1, 2, 3] * 4, "y": [1, 2, 3, 3, 2, 1] * 2, "z": [2, 4, 6] * 4}
    by = {"store": list("nnnsss") * 2, "day": [1] * 6 + [2] * 6}
    return Moments().update("x", ["y", "z"], data=rows | by, by=list(by))


def test_pandas_lookup_table_aligns_by_index():
    regions = pd.Series({"w": "West", "s": "South", "n": "North"})
    store_day_state = make_store_state()
    for state, table in (
        (store_day_state.regroup("store"), regions),
        (store_day_state, regions.rename_axis("store")),
    ):
        assert state.regroup({"region": table}).fit().group("North")["y"].slope == 1
    with pytest.raises(ValueError, match="must contain each store exactly once"):
        store_day_state.regroup("store").regroup({"region": regions.drop("n")})
    positional_state = store_day_state.regroup(
        {"region": pd.Series(["North", "North", "South", "South"])}
    )
    assert positional_state.fit().group("South")["y"].slope == -1


@pytest.mark.parametrize("convert", [Moments.copy, Moments.fit])
def test_pandas_mask_aligns_by_index(convert):
    store_day_state = convert(make_store_state())
    store_state = convert(make_store_state().regroup("store"))
    assert store_state[pd.Series({"s": True, "n": False})].groups["store"].tolist() == ["s"]
    assert store_state[:, pd.Series({"z": True, "y": False})].series == ["z"]
    mask = pd.Series({("s", 2): True, ("s", 1): False, ("n", 2): False, ("n", 1): False})
    assert {name: key.tolist() for name, key in store_day_state[mask].groups.items()} == {
        "store": ["s"],
        "day": [2],
    }


def test_state_round_trips_through_records():
    state = make_store_state()
    records = pd.DataFrame(state.to_dict()).to_dict("records")
    assert_same_state(Moments.from_dict(records), state)
    assert_fits_close(Moments.from_dict(iter(records)), state)
