"""Parsing of numbers, dates and group keys in text files."""

import datetime as dt

import polars as pl
import pytest
from support.helpers import build_column_specs

from slrfast import scan

pytestmark = pytest.mark.usefixtures("any_block_size")


def make_csv(cells, sep=";"):
    return f"x{sep}y\n" + "".join(f"{cell}{sep}1\n" for cell in cells)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "2", "2.5", "1e3", "-.5", "+4"], [1, 2, 2.5, 1000, -0.5, 4]),
        (["1", "1,5", "2", "1,5E2"], [1, 1.5, 2, 150]),
        (["1,234", "5", "6", "7", "2,5"], [1.234, 5, 6, 7, 2.5]),
        (["1,234", "5", "6", "7", "2.5"], [1234, 5, 6, 7, 2.5]),
        (["1.234", "5", "1.234.567"], [1234, 5, 1234567]),
        (["1.234", "0.125"], [1.234, 0.125]),
        (["1.234,5", "2.000"], [1234.5, 2000]),
        (["1,234.5", "1,23,456"], [1234.5, 123456]),
        (["1 234,5", "2\u00a0000", "\u22123"], [1234.5, 2000, -3]),
        (["1'234.5"], [1234.5]),
        (
            ["1700000000000000001", "NA", " 1700000000000000003"],
            [17 * 10**17 + 1, None, 17 * 10**17 + 3],
        ),
        (["18446744073709551615", "9007199254740993.0"], [2**64 - 1, 2**53 + 1]),
    ],
)
def test_numbers_are_parsed(read_columns, cells, values):
    assert read_columns(make_csv(cells))["x"] == values


@pytest.mark.parametrize("marker", ["", " ", "NA", "n/a", "null", "#N/A", "-", "***", ".", '""'])
def test_missing_markers_become_null(read_columns, marker):
    assert read_columns(make_csv([marker, "1.5", marker, "2"], ","))["x"] == [None, 1.5, None, 2]


def test_na_values_become_null(read_columns):
    text = make_csv(["1", "-999", "2.5", "-999.00", "n.d.", "3"], ",")
    assert read_columns(text, na_values=[-999, "n.d."])["x"] == [1, None, 2.5, None, None, 3]


def test_ambiguous_decimal_follows_table(read_columns):
    assert read_columns(make_csv(["1.234", "2.345"], ","))["x"] == [1.234, 2.345]
    assert read_columns(make_csv(["1.234", "2.345"], "\t"))["x"] == [1.234, 2.345]
    assert read_columns("x;y\n1,234;2,5\n")["x"] == [1.234]


def test_decimal_option_sets_the_separator(read_columns):
    assert read_columns(make_csv(["1,234"]), decimal=",")["x"] == [1.234]
    assert read_columns(make_csv(["1,234"]), decimal=".")["x"] == [1234]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (make_csv(["5", "1,234", "2,345"]), r"line 3, column 'x': '1,234' could .*--decimal ,"),
        (make_csv(["1.234"]), r"'1.234' could have a decimal point or a thousands point"),
        (make_csv(['"1,234"'], ","), "could have a decimal comma"),
        ("x\ty\n1.234\t2,5\n", "could have a decimal point"),
        (
            make_csv(["1.5", "2.5", "3,5"]),
            r"line 4.*'3,5' does not match this column's decimal point",
        ),
        (
            make_csv(["1,5", "2", "3.5"]),
            r"line 4.*'3.5' does not match this column's decimal comma",
        ),
        (make_csv(["1.5", "12,34,5"]), "is not a number"),
        (make_csv(["1", "1 2"]), "is not a number"),
        (make_csv(["1", "<0.5"]), r"'<0.5' has a flag.*--strip '<'"),
        (make_csv(["1", "2024-01-01"]), "is not a number"),
        (make_csv(["01/02/2024", "03/04/2024"]), r"line 2.*'01/02/2024'.*%d/%m/%Y.*%m/%d/%Y"),
        (make_csv(["13/02/2024", "02/13/2024"]), "is not a date|more than one order"),
        (make_csv(["2024-01-01", "2024-02-30"]), r"line 3.*'2024-02-30' is not a date"),
        (make_csv(["2024-01-01", "24-01-02"]), "is not a date"),
        (make_csv(["2024-01-01 10:00Z", "2024-01-01 11:00"]), "is not a date"),
        (make_csv(["12:30"]), "--date-format"),
        (make_csv(["12/31/99", "12/31/65"]), "either century"),
    ],
)
def test_invalid_cells_raise(read_columns, text, message):
    with pytest.raises(ValueError, match=message):
        read_columns(text)


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m/%d/%y"),
        *("%d %b %Y", "%B %d, %Y", "%d-%b-%y", "%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M:%SZ"),
        *("%m/%d/%Y %I:%M %p", "%d.%m.%Y %H:%M", "%Y-%m-%d %H:%M:%S.%f"),
    ],
)
def test_dates_are_parsed(read_columns, date_format):
    days = [dt.datetime(2024, 1, 1) + dt.timedelta(days) for days in (0, 1, 33, 34, 60, 90)]
    cells = [day.strftime(date_format) for day in days]
    assert read_columns(make_csv(["NA", *cells, ""]))["x"] == [None, *days, None]
    assert read_columns(make_csv(cells), date_format=date_format)["x"] == days


def test_times_are_parsed(read_columns):
    assert read_columns(make_csv(["2024-01-02", "2024-01-02 03:04"]))["x"] == [
        dt.datetime(2024, 1, 2),
        dt.datetime(2024, 1, 2, 3, 4),
    ]
    assert read_columns(make_csv(["2024-01-02T03:00:00+02:00"]))["x"] == [
        dt.datetime(2024, 1, 2, 1)
    ]
    assert read_columns(make_csv(["1500-01", "1500-02"]))["x"] == [
        dt.datetime(1500, 1, 1),
        dt.datetime(1500, 2, 1),
    ]
    assert read_columns(make_csv(["20240102"]), date_format="%Y%m%d")["x"] == [
        dt.datetime(2024, 1, 2)
    ]
    assert read_columns(make_csv(["01:02:03.5"]))["x"] == [dt.timedelta(seconds=3723.5)]


def test_mismatched_date_format_raises(read_columns):
    with pytest.raises(ValueError, match="does not apply: x holds numbers"):
        read_columns(make_csv(["2.5"]), date_format="%d/%m/%Y")
    with pytest.raises(ValueError, match="'20241331' is not a date"):
        read_columns(make_csv(["20241331"]), date_format="%Y%m%d")


def test_compact_dates_are_parsed_only_for_x(read_columns):
    text = make_csv(["NA", "20301231", "20310101"])
    assert read_columns(text)["x"] == [None, dt.datetime(2030, 12, 31), dt.datetime(2031, 1, 1)]
    assert read_columns(text, as_is=True)["x"] == [None, 20301231, 20310101]
    assert read_columns(text, x="y", y="x")["x"] == [None, 20301231, 20310101]


@pytest.mark.parametrize("last", [20240132, 20241301, 7, 20240131.5])
def test_column_with_one_invalid_compact_date_is_numeric(read_columns, last):
    cells = [*range(20240101, 20240132), last]
    assert read_columns(make_csv(cells))["x"] == cells


def test_nanoseconds_are_preserved(write_file, read_frames):
    source = scan(write_file(make_csv(["1970-01-01 00:00:01.000000001"])))
    (frame,) = read_frames(source, build_column_specs(x=("x",), y=("y",)))
    assert frame["x"].dtype == pl.Datetime("ns")
    assert frame["x"].cast(pl.Int64)[0] == 1_000_000_001


def test_keys_stay_text(read_columns):
    keys = ["007", "7", "NA", "1.0", "", " a ", '"b,""c"', "Ko\u0308ln", '""']
    text = "x,y,k\n" + "".join(f"1,2,{key}\n" for key in keys)
    expected = ["007", "7", "NA", "1.0", None, "a", 'b,"c', "K\u00f6ln", None]
    assert read_columns(text, keys=["k"])["k"] == expected


def test_column_is_read_as_both_value_and_key(read_columns):
    columns = read_columns(make_csv(["01", "02", "03"]), keys=["x"])
    assert columns == {"x": [1, 2, 3], "y": [1, 1, 1], "x as a key": ["01", "02", "03"]}
