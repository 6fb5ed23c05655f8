"""Merged ordered categoricals keep their level order, or become unordered if it is ambiguous."""

import itertools
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import slrfast
from slrfast import Moments

LEVELS = ["low", "mid", "high"]


def build_state(levels):
    keys = pd.Categorical(levels, levels, ordered=True)
    return Moments().update(range(len(levels)), range(len(levels)), by={"size": keys})


def select_groups(state, *keys):
    return Moments.from_dict(pl.DataFrame(state.to_dict()).filter(pl.col("size").is_in(keys)))


def assert_order(state, expected, *, is_ordered):
    assert state.groups["size"].tolist() == expected
    dtype = state.fit().to_pandas()["size"].dtype
    assert (list(dtype.categories), dtype.ordered) == (expected, is_ordered)
    polars_dtype = pl.Enum(expected) if is_ordered else pl.Categorical
    assert state.fit().to_polars()["size"].dtype == polars_dtype


@pytest.mark.parametrize(
    "round_trip",
    [
        lambda state: state,
        lambda state: pickle.loads(pickle.dumps(state)),
        lambda state: Moments.from_dict(state.to_dict()),
    ],
    ids=["memory", "pickle", "table"],
)
def test_filtered_tables_merge_in_true_order(round_trip):
    state = build_state(LEVELS)
    for partition in ([["mid"], ["low", "high"]], [["low"], ["mid"], ["high"]], [["mid"], LEVELS]):
        for subsets in itertools.permutations(partition):
            merged_state = sum(round_trip(select_groups(state, *keys)) for keys in subsets)
            assert_order(round_trip(merged_state), LEVELS, is_ordered=True)


def test_filtered_tables_of_different_categoricals_are_unordered():
    merged_state = select_groups(build_state(LEVELS), "mid") + select_groups(
        build_state(["z", "b", "a"]), "a"
    )
    assert_order(merged_state, ["a", "mid"], is_ordered=False)


def test_filtered_row_with_missing_key_keeps_the_order():
    keys = pd.Categorical([*LEVELS, None], LEVELS, ordered=True)
    state = Moments().update(range(4), range(4), by={"size": keys})
    merged_state = (
        select_groups(state, "") + select_groups(state, "high") + select_groups(state, "low", "mid")
    )
    assert merged_state.groups["size"].tolist() == [*LEVELS, None]


@pytest.mark.parametrize(
    ("level_lists", "is_ordered"),
    [
        ([["low"], ["low", "mid"], LEVELS], True),
        ([["mid", "high"], ["low", "mid"]], True),
        ([["low", "high"], ["mid"], LEVELS], True),
        ([["low", "high"], ["mid"]], False),
        ([["low", "mid"], ["low", "high"]], False),
        ([["low"], ["mid"], ["high"]], False),
        ([LEVELS, LEVELS, ["mid", "low"]], False),
    ],
)
def test_partial_orders_merge_in_any_sequence(level_lists, is_ordered):
    expected = LEVELS if is_ordered else sorted(LEVELS)
    for sequence in itertools.permutations(level_lists):
        states = list(map(build_state, sequence))
        assert_order(sum(states), expected, is_ordered=is_ordered)
        merged_state = Moments.from_dict([states[0].to_dict(), sum(states[1:]).to_dict()])
        assert_order(merged_state, expected, is_ordered=is_ordered)


def test_string_key_keeps_the_order_only_if_it_is_a_level():
    state = build_state(LEVELS)
    assert_order(state.copy().update([0], [0], by={"size": ["mid"]}), LEVELS, is_ordered=True)
    state.update([0], [0], by={"size": ["all"]})
    assert_order(state, ["all", "high", "low", "mid"], is_ordered=False)


ARROW_SOURCES = {
    "table": lambda table: table,
    "stream": lambda table: table.to_reader(),
    "batches": lambda table: table.to_batches(),
    "pandas": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
}


def build_arrow_table(dictionaries, is_ordered=True):
    """Return a table with a chunk for each dictionary, and a row for each of its entries."""
    chunks = [
        pa.DictionaryArray.from_arrays(
            pa.array(range(len(entries)), pa.int8()),
            pa.array(entries, pa.string()),
            ordered=is_ordered,
        )
        for entries in dictionaries
    ]
    rows = np.arange(sum(map(len, chunks)))
    return pa.table({"x": rows, "y": rows, "size": pa.chunked_array(chunks)})


@pytest.mark.parametrize("source", ARROW_SOURCES)
@pytest.mark.parametrize(
    "dictionaries",
    [
        [["low"], ["low", "mid"], LEVELS],
        [[], ["high"], ["low", "high"], LEVELS],
        [["low", "mid"], ["mid", "high"]],
    ],
)
def test_growing_arrow_dictionaries_keep_their_order(source, dictionaries):
    data = ARROW_SOURCES[source](build_arrow_table(dictionaries))
    assert_order(Moments().update("x", "y", by="size", data=data), LEVELS, is_ordered=True)


@pytest.mark.parametrize("source", ARROW_SOURCES)
@pytest.mark.parametrize("is_ordered", [True, False])
def test_null_level_is_a_missing_key(source, is_ordered):
    table = build_arrow_table([[None], ["low", None, "mid"], [*LEVELS, None]], is_ordered)
    fit = slrfast.fit("x", "y", by="size", data=ARROW_SOURCES[source](table))
    expected = LEVELS if is_ordered else sorted(LEVELS)
    assert (fit.groups["size"].tolist(), fit.group(None).n) == ([*expected, None], 3)
    assert list(fit.to_pandas()["size"].cat.categories) == expected
