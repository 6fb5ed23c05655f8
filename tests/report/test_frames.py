"""The key columns of `to_pandas` and `to_polars` results join to the source frame's keys."""

import datetime
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support.routes import save_and_load

import slrfast
from slrfast import Moments

CODES = np.arange(12) % 4  # Code 3 selects the missing key.
ROWS = {"x": np.arange(12.0), "y": np.arange(12.0) * CODES}
DAYS = pd.to_datetime(["2024-03-31", "2023-01-01", "2024-10-27", None])
DATES = [*DAYS[:3].date, None]
DECIMALS = [Decimal("0.10"), Decimal("2.50"), Decimal("-7.00"), None]
TEXT_KEYS = ["b", "a", "é", None]
PANDAS_KEYS = {
    "int64": pd.array([2**62 + 1, 2**62, -1, None]),
    "uint8": pd.array([3, 1, 2, None], "UInt8"),
    "float32": np.array([0.1, 0.2, -3, np.nan], "f4"),
    "bool": pd.array([True, False, True, None]),
    "text": pd.array(TEXT_KEYS),
    "digits": pd.array(["10", "9", "-1", None]),
    "bytes": np.array([b"b", b"a", b"c", None]),
    "times": DAYS,
    "zoned": DAYS.tz_localize("Europe/Oslo"),
    "offset": DAYS.tz_localize("+05:30"),
    "dates": np.array(DATES),
    "durations": DAYS - DAYS[0],
    "decimals": np.array(DECIMALS),
    "uuids": np.array([*(uuid.UUID(int=n) for n in (7, 2**100, 1)), None]),
    "months": DAYS.to_period("M"),
    "weeks": DAYS.to_period("W"),
    "categories": pd.Categorical(TEXT_KEYS),
    "ordered": pd.Categorical(TEXT_KEYS, ["é", "b", "unused", "a"], ordered=True),
    "ordered numbers": pd.Categorical([1, 2, 3, None], [3, 1, 2], ordered=True),
    "cut": pd.cut([12, 7, 1, 99], [0, 5, 10, 15]),
    "qcut": pd.qcut([0.123456, 1e-9, 3.3, np.nan], 3),
    "cut times": pd.cut(
        DAYS, pd.to_datetime(["2022-01-01", "2024-01-01", "2024-06-01", "2025-01-01"])
    ),
    "cut zoned": pd.cut(DAYS.tz_localize("Europe/Oslo"), 9),
    "arrow dates": pd.array(DATES, pd.ArrowDtype(pa.date32())),
    "arrow decimals": pd.array(DECIMALS, pd.ArrowDtype(pa.decimal128(9, 2))),
    "arrow zoned": pd.array(
        DAYS.tz_localize("Asia/Tokyo"), pd.ArrowDtype(pa.timestamp("us", "Asia/Tokyo"))
    ),
}
TIMES = pl.Series([*DAYS[:3].to_pydatetime(), None])
POLARS_KEYS = {
    **{
        str(kind): pl.Series([3, 1, 2, None], dtype=kind)
        for kind in (pl.Int8, pl.UInt32, pl.Int64, pl.UInt64)
    },
    "float32": pl.Series([0.1, 0.2, -3.0, None], dtype=pl.Float32),
    "bool": pl.Series([True, False, True, None]),
    "text": pl.Series(TEXT_KEYS),
    "digits": pl.Series(["10", "9", "-1", None]),
    "binary": pl.Series(TEXT_KEYS).cast(pl.Binary),
    "categorical": pl.Series(TEXT_KEYS, dtype=pl.Categorical),
    "named categories": pl.Series(
        TEXT_KEYS, dtype=pl.Categorical(pl.Categories("a", "b", pl.UInt8))
    ),
    "enum": pl.Series(TEXT_KEYS, dtype=pl.Enum(["é", "b", "unused", "a"])),
    "dates": pl.Series(DATES),
    **{unit: TIMES.dt.cast_time_unit(unit) for unit in ("ms", "us", "ns")},
    "zoned": TIMES.dt.replace_time_zone("Europe/Oslo"),
    "durations": TIMES - datetime.datetime(2020, 1, 1),
    "decimals": pl.Series(DECIMALS, dtype=pl.Decimal(9, 2)),
    "integral decimals": pl.Series([3, 1, 2, None]).cast(pl.Decimal(9, 2)),
}


def fit_chunks(chunks):
    states = (Moments().update("x", "y", by="key", data=chunk) for chunk in chunks)
    return save_and_load(sum(states)).fit()


@pytest.mark.parametrize("kind", PANDAS_KEYS)
def test_pandas_keys_join_to_source(kind):
    source = pd.DataFrame(ROWS | {"key": PANDAS_KEYS[kind].take(CODES)})
    joined_frame = source.merge(
        fit_chunks([source[:6], source[6:]]).to_pandas(), on="key", validate="m:1"
    )
    assert len(joined_frame) == len(source)
    if kind != "bool":
        assert joined_frame.slope.round(9).tolist() == CODES.tolist()


@pytest.mark.parametrize("kind", POLARS_KEYS)
@pytest.mark.parametrize("is_lazy", [False, True])
def test_polars_keys_join_to_source(kind, is_lazy):
    source = pl.DataFrame(ROWS | {"key": POLARS_KEYS[kind].gather(CODES)})
    result = fit_chunks(
        [chunk.lazy() if is_lazy else chunk for chunk in (source[:6], source[6:])]
    ).to_polars()
    assert result["key"].dtype == source["key"].dtype
    joined_frame = source.join(
        result, on="key", nulls_equal=True, validate="m:1", maintain_order="left"
    )
    assert len(joined_frame) == len(source)
    if kind != "bool":
        assert joined_frame["slope"].round(9).to_list() == CODES.tolist()


@pytest.mark.parametrize("kind", PANDAS_KEYS)
def test_pandas_keys_convert_to_writable_polars_frame(kind, tmp_path):
    fit = slrfast.fit(**ROWS, by=PANDAS_KEYS[kind].take(CODES))
    fit.to_polars().write_parquet(tmp_path / "fits.parquet")
    assert pl.read_parquet(tmp_path / "fits.parquet")["group"].null_count() == 1


@pytest.mark.parametrize(
    ("keys", "expected_order"),
    [
        (PANDAS_KEYS["cut"], ["(0, 5]", "(5, 10]", "(10, 15]", None]),
        (PANDAS_KEYS["ordered"], ["é", "b", "a", None]),
        (PANDAS_KEYS["ordered numbers"], [3, 1, 2, None]),
        (POLARS_KEYS["enum"], ["é", "b", "a", None]),
        (pa.array(PANDAS_KEYS["ordered"]), ["é", "b", "a", None]),
        (POLARS_KEYS["digits"], ["-1", "9", "10", None]),
        (["10", "9", "007", "7"], ["007", "10", "7", "9"]),
    ],
)
def test_group_order_is_the_same_after_update_and_merge(keys, expected_order):
    single_update = Moments().update(range(4), range(4), by=keys)
    merged_state = sum(Moments().update([0], [0], by=keys[index : index + 1]) for index in range(4))
    assert (
        single_update.groups["group"].tolist()
        == merged_state.groups["group"].tolist()
        == expected_order
    )
    two_key_state = Moments().update(range(4), range(4), by={"first": [0] * 4, "second": keys})
    assert two_key_state.groups["second"].tolist() == expected_order


def test_integer_keys_from_csv_and_parquet_select_the_same_groups(tmp_path):
    source = pl.DataFrame({"x": range(48), "y": range(48), "month": [*range(1, 13)] * 4})
    source.write_csv(tmp_path / "f.csv")
    source.write_parquet(tmp_path / "f.parquet")
    csv_fit = slrfast.fit("x", "y", by="month", data=tmp_path / "f.csv")
    assert csv_fit.groups["month"].tolist() == [str(month) for month in range(1, 13)]
    assert csv_fit.group(10).n == csv_fit.group("10").n == 4
    assert not np.isnan(csv_fit.predict(data=source)).any()
    combined_fit = slrfast.fit(
        "x", "y", by="month", data=[tmp_path / "f.csv", tmp_path / "f.parquet"]
    )
    assert (combined_fit.groups["month"].tolist(), set(combined_fit.n)) == ([*range(1, 13)], {8})


@pytest.mark.parametrize(
    ("first_key", "second_key"),
    [
        (pl.Series([Decimal("1.5")]), pl.Series([Decimal("1.21"), Decimal("1.24")])),
        (pl.Series([Decimal("1.5")]), [1.21, 1.24]),
        (DAYS[:1].to_period("M"), DAYS[:1].to_period("D")),
        (DAYS[:1].to_period("M"), ["total"]),
        (DATES[:1], [datetime.datetime(2024, 3, 31, 12)]),
        (pd.cut([1], [0, 5]), pd.cut([1], [0, 5], right=False)),
        (pd.cut([1], [0, 5]), pd.cut([1], [0.5, 5])),
        (pd.Categorical(["1"], ["1", "x"], ordered=True), [2]),
    ],
)
def test_keys_of_different_types_remain_distinct(first_key, second_key):
    states = (
        Moments().update([0] * len(keys), [0] * len(keys), by=keys)
        for keys in (first_key, second_key)
    )
    fit = sum(states).fit()
    expected = len(first_key) + len(second_key)
    assert fit.to_pandas()["group"].nunique() == fit.to_polars()["group"].n_unique() == expected


@pytest.mark.parametrize("unit", ["15m", "h", "2D", "W", "3M", "Y", "10s", "250ms", "5ns", "ps"])
@pytest.mark.parametrize("kind", ["M8", "m8"])
def test_time_keys_in_unsupported_units_join_back(kind, unit):
    keys = np.array([7000, 1000, 2000, "NaT"], f"m8[{unit}]").view(f"{kind}[{unit}]")[CODES]
    state = Moments.from_dict(Moments().update(**ROWS, by=keys).to_dict())
    frame_unit = "ns" if unit in ("5ns", "ps") else "ms"
    source = pd.DataFrame({"group": keys.astype(f"{kind}[{frame_unit}]")})
    for frame in (state.fit().to_pandas(), state.fit().to_polars().to_pandas()):
        assert source.merge(frame, on="group").slope.round(9).tolist() == CODES.tolist()
    is_first = pd.Series(CODES[:4] == 0, source["group"][:4])
    assert state[is_first].fit().slope.tolist() == [0]
    assert state.regroup({"is_first": is_first}).n.tolist() == [9, 3]


@pytest.mark.parametrize("method", ["to_pandas", "to_polars"])
@pytest.mark.parametrize("keys", [np.array([1, 2], "M8[ps]"), np.array([1, 2**62], "m8[h]")])
def test_time_keys_that_a_frame_cannot_represent_are_rejected(method, keys):
    with pytest.raises(ValueError, match=r"exactly representable.*to_dict\(\)"):
        getattr(slrfast.fit([0, 1], [0, 1], by=keys), method)()


def test_named_polars_categories_are_preserved_by_file_and_merge_with_text(tmp_path):
    source = pl.DataFrame(ROWS | {"key": POLARS_KEYS["named categories"].gather(CODES)})
    source.write_parquet(tmp_path / "rows.parquet")
    state = Moments().update("x", "y", by="key", data=tmp_path / "rows.parquet")
    for keys in (["new"], pd.Categorical(["new"])):
        merged_state = Moments().update([0], [0], by={"key": keys}) + state
        result = Moments.from_dict(merged_state.to_dict()).fit().to_polars()
        assert result["key"].dtype == source["key"].dtype


@pytest.mark.parametrize(("key_count", "is_named"), [(255, True), (256, False)])
def test_named_polars_categories_are_dropped_if_merged_keys_overflow_them(key_count, is_named):
    dtype = pl.Categorical(pl.Categories.random(physical=pl.UInt8))
    keys = [f"key {index:03}" for index in range(key_count)]
    state = Moments().update([0], [0], by=pl.Series(keys[:1], dtype=dtype))
    result = state.update(range(key_count), range(key_count), by=keys).fit().to_polars()["group"]
    assert (result.to_list(), result.dtype == dtype) == (keys, is_named)
