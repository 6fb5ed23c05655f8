"""Dates in Hive partition directories (`key=value`) are parsed to the same keys as in Polars."""

from urllib.parse import quote

import polars as pl
import pytest

import slrfast

ROWS = pl.DataFrame({"x": [0.0, 1, 2], "y": [0.0, 2, 4]})


@pytest.fixture(params=["csv", "parquet", "ipc", "ndjson"])
def file_format(request):
    return request.param


def write_partitions(root, values, file_format):
    for value in values:
        directory = root / f"day={quote(value, safe='')}"
        directory.mkdir(parents=True)
        for name in "ab":
            getattr(ROWS, f"write_{file_format}")(directory / f"{name}.{file_format}")
    return root


@pytest.mark.parametrize(
    "values",
    [
        ["2026-01-01"],
        ["2026-01-10", "2026-1-2", "2026-01-03", "__HIVE_DEFAULT_PARTITION__"],
        ["2026/01/01", "2026/02/01"],
        ["2026-01-01 10:00:00", "2026-01-01 10:00:00.250000"],
        ["2026-01-01T10:00", "2026-01-01T11:00"],
        ["2026-01-01T10:00:00Z", "2026-01-01 10:00:00.000000+01:00"],
        ["2026-01-01", "latest"],
        ["2026-01-01", "2026-02-30"],
        ["2026-01-01", "2026-01-01 10:00:00"],
        ["2026-01", "2026-02"],
    ],
    ids=str,
)
def test_keys_match_polars(tmp_path, file_format, values):
    query = pl.scan_parquet(write_partitions(tmp_path / "expected", values, "parquet"))
    expected = slrfast.fit("x", "y", data=query, by="day")
    root = write_partitions(tmp_path / "actual", values, file_format)
    actual = slrfast.fit("x", "y", data=root, by="day")
    actual_keys, expected_keys = actual.to_polars()["day"], expected.to_polars()["day"]
    assert actual_keys.dtype == query.collect_schema()["day"]
    assert actual_keys.to_list() == expected_keys.to_list()
    assert (actual.moments + expected.moments).fit().n.tolist() == [12] * len(values)


def test_day_first_dates_stay_text(tmp_path, file_format):
    root = write_partitions(tmp_path, ["01-02-2026"], file_format)
    assert slrfast.fit("x", "y", data=root, by="day").to_polars()["day"].to_list() == ["01-02-2026"]


@pytest.mark.parametrize(("date_format", "slope"), [(None, 1), ("%Y-%d-%m", 1 / 31)])
def test_date_partition_is_accepted_as_x(write_file, tmp_path, file_format, date_format, slope):
    for day in (1, 2):
        path = write_file(b"", f"day=2026-01-0{day}/a.{file_format}")
        getattr(pl.DataFrame({"y": [day, day]}), f"write_{file_format}")(path)
    fit = slrfast.fit("day", "y", data=slrfast.scan(tmp_path, date_format=date_format))
    assert (fit.n, fit.slope) == (4, pytest.approx(slope, rel=1e-14))


def test_stored_column_takes_precedence(write_file, read_columns, file_format):
    path = write_file(b"", f"day=2026-01-01/a.{file_format}")
    getattr(ROWS.with_columns(day=pl.lit("Monday")), f"write_{file_format}")(path)
    assert read_columns(path, keys=["day"])["day"] == ["Monday"] * 3
