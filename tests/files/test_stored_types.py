"""Each column type of a Parquet or Arrow file is preserved, or rejected with an error."""

import uuid
from datetime import datetime

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import slrfast

Y = [0.0, 2, 4]


def write_table(path, table):
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    else:
        create_writer = pa.ipc.new_file if path.suffix == ".arrow" else pa.ipc.new_stream
        with create_writer(path, table.schema) as writer:
            writer.write(table)
    return path


@pytest.fixture(params=["parquet", "arrow", "arrows"])
def write_files(request, tmp_path):
    """Write two files, so that batching applies."""

    def write_files(first, second=None):
        tables = map(pa.table, (first, first if second is None else second))
        return [
            write_table(tmp_path / f"{i}.{request.param}", table) for i, table in enumerate(tables)
        ]

    return write_files


def test_unused_column_with_type_unsupported_by_polars_is_ignored(write_files):
    pytest.importorskip("pyarrow")
    views = pa.array([[1], [2], []], pa.list_view(pa.int8()))
    paths = write_files({"views": views, "y": Y, "x": [0, 1, 2]})
    assert slrfast.scan(paths).column_names() == ["views", "y", "x"]
    fit = slrfast.fit("x", "y", data=paths)
    assert (fit.n, fit.slope) == (6, 2)


def test_uuid_keys_become_strings(write_files, read_columns):
    keys = [uuid.UUID(int=1), uuid.UUID(int=2**128 - 5)]
    stored = pa.array([keys[0].bytes, None, keys[1].bytes], pa.uuid())
    paths = write_files({"x": [0, 1, 2], "y": Y, "k": stored})
    assert read_columns(paths, keys=["k"])["k"] == [str(keys[0]), None, str(keys[1])] * 2


def test_timestamps_in_seconds_keep_their_unit(write_files):
    paths = write_files({"x": pa.array([-1, 0, 1], pa.timestamp("s", "UTC")), "y": Y})
    assert slrfast.fit("x", "y", data=paths, time_unit="s").slope == 2


@pytest.mark.parametrize("suffix", ["arrow", "arrows"])
def test_infinite_seconds_do_not_overflow(tmp_path, suffix):
    table = pa.table({"x": pa.array([0, 1, 2**63 - 1], pa.timestamp("s")), "y": Y})
    with pytest.raises(ValueError, match="out of bounds timestamp"):
        slrfast.fit("x", "y", data=write_table(tmp_path / f"a.{suffix}", table))


@pytest.mark.parametrize("year", [1500, 9999])
def test_int96_outside_nanosecond_range_is_rejected(tmp_path, year):
    for name, last in (("a", 2025), ("b", year)):
        times = [datetime(2024, 1, 1), datetime(last, 1, 1)]
        table = pa.table({"x": times, "y": [0, (times[1] - times[0]).days * 2]})
        path = tmp_path / f"{name}.parquet"
        pq.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=False)
    assert slrfast.fit("x", "y", data=tmp_path / "a.parquet").slope == pytest.approx(2, rel=1e-15)
    with pytest.raises(ValueError, match=r"b\.parquet, column 'x'.*INT96.*coerce_int96"):
        slrfast.fit("x", "y", data=tmp_path)
    table = pq.read_table(path, coerce_int96_timestamp_unit="us")
    assert slrfast.fit("x", "y", data=table).slope == pytest.approx(2, rel=1e-15)


def test_data_after_end_of_stream_is_rejected(tmp_path):
    path = write_table(tmp_path / "a.arrows", pa.table({"x": [0, 1, 2], "y": Y}))
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(ValueError, match="more data follows"):
        slrfast.fit("x", "y", data=path)


def test_periods_convert_to_start_times(write_files):
    def build_frame(frequency):
        periods = pd.period_range("2024-01", periods=3, freq=frequency)
        return pd.DataFrame(
            {"x": periods, "y": 2 * (periods.start_time - periods[0].start_time).days}
        )

    fit = slrfast.fit("x", "y", data=write_files(build_frame("M"), build_frame("Q")), time_unit="h")
    assert (fit.n, fit.slope) == (6, pytest.approx(2 / 24, rel=1e-15))


@pytest.mark.parametrize("step", [1, -1])
def test_bool8_mixed_with_int8_gives_the_correct_slope(write_files, step):
    flags = pa.array([0, 5, -1], pa.int8()).cast(pa.bool8())
    integers = {"x": pa.array([0, 1, 2], pa.int8()), "y": Y}
    paths = write_files(integers, {"x": flags, "y": [0.0, 2, 2]})
    assert slrfast.fit("x", "y", data=paths[::step]).slope == pytest.approx(2, rel=1e-15)


def test_unknown_extension_type_is_rejected(write_files):
    field = pa.field("x", pa.int64(), metadata={"ARROW:extension:name": "lab.ticks"})
    table = pa.table([[0, 1, 2], Y], schema=pa.schema([field, ("y", pa.float64())]))
    with pytest.raises(TypeError, match=r"lab\.ticks"):
        slrfast.fit("x", "y", data=write_files({"x": [0, 1, 2], "y": Y}, table))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("kind", "bits"), [(pa.date32(), 31), (pa.timestamp("us"), 63)])
def test_infinite_times_are_rejected(write_files, kind, bits, sign):
    paths = write_files({"x": pa.array([0, 1, sign * (2**bits - 1)], kind), "y": Y})
    with pytest.raises(ValueError, match="infinite"):
        slrfast.fit("x", "y", data=paths)


def test_unsigned_128_bit_integers_are_read_unless_wrapped(tmp_path):
    duckdb = pytest.importorskip("duckdb")
    rows = duckdb.sql(f"select y::uhugeint * {2**126} as x, y from range(3) as t(y)")
    rows.write_parquet(str(tmp_path / "a.parquet"))
    assert slrfast.fit("x", "y", data=tmp_path / "a.parquet").slope == 2.0**-126
    wrapped = pa.table(rows)  # In the Arrow table, 2**127 overflows to a negative value.
    for name in ("b.parquet", "b.arrow"):
        with pytest.raises(ValueError, match="UHUGEINT"):
            slrfast.fit("x", "y", data=write_table(tmp_path / name, wrapped))


def test_ordered_categorical_preserves_order(write_files):
    dtype = pd.CategoricalDtype(["low", "unused", "mid", "high"], ordered=True)
    keys = pd.Series(["high", "low", None, "mid"] * 3, dtype=dtype)
    frame = pd.DataFrame({"x": range(12), "y": [0.0, 1, 5] * 4, "k": keys})
    actual = slrfast.fit("x", "y", data=write_files(frame[:5], frame[5:]), by="k").to_pandas()
    expected = slrfast.fit("x", "y", data=frame, by="k").to_pandas()
    assert actual.reset_index()["k"].dtype == dtype
    pd.testing.assert_frame_equal(actual, expected)


def build_ordered_table(indexes, levels):
    keys = pa.DictionaryArray.from_arrays(indexes * 3, levels, ordered=True)
    return {"x": sorted([0, 1, 2] * len(indexes)), "y": sorted(Y * len(indexes)), "k": keys}


@pytest.mark.parametrize("step", [1, -1])
def test_ordered_dictionary_that_grows_between_files_keeps_its_order(write_files, step):
    first = build_ordered_table([1, 0], ["low", "high"])
    second = build_ordered_table([2, 1], ["low", "mid", "high"])
    fit = slrfast.fit("x", "y", data=write_files(first, second)[::step], by="k")
    assert fit.to_polars().select("k", "n").rows() == [("low", 3), ("mid", 3), ("high", 6)]


@pytest.mark.parametrize("suffix", ["arrow", "arrows"])
@pytest.mark.parametrize("levels", [["z", None, "a"], [30, None, 10]])
def test_null_level_is_missing_key(tmp_path, suffix, levels):
    path = write_table(tmp_path / f"a.{suffix}", pa.table(build_ordered_table([2, 1, 0], levels)))
    fit = slrfast.fit("x", "y", data=path, by="k")
    assert fit.to_polars().select("k", "n").rows() == [(levels[0], 3), (levels[2], 3), (None, 3)]
