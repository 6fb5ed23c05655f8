"""`date_format` has the semantics of Python's `strptime`."""

from datetime import UTC, datetime, timedelta, timezone

import pytest

ZONE = timezone(timedelta(hours=-3, minutes=-30))
TIMES = [
    datetime(1969, 7, 20, 20, 17, 40, 250_000, ZONE),
    datetime(2024, 2, 29, 0, 4, 5, 7, UTC),
    datetime(2068, 12, 3, 12, 59, 0, 0, ZONE),
]


def build_csv(*cells):
    return "x;y\n" + "".join(f"{cell};1\n" for cell in cells)


def parse_with_python(cell, date_format):
    time = datetime.strptime(cell, date_format)
    return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y-%m-%d %H:%M:%S,%f", "%Y%m%d%H%M%S%f", "%d %b %Y %H:%M:%S:%f %z", "%x %X.%f"),
        *("%a %b %d %I:%M:%S,%f %p %Y", "%Y%m%d%H", "%Y-%m-%d %I %p", "%Y-%m-%d %M:%S"),
        *("%d/%m/%y", "%y%m%d", "%x", "%c", "%Y %B", "%b %y", "%Y", "%Y-%m %H", "%Y%j", "%Y %j %H"),
        *("%Y %U %w", "%Y %W %a", "%G-W%V-%u", "%Y-%m-%d %z", "%A, %d %B %Y", "%Y-%m-%d 5%%"),
        *("[%Y-%m-%d (%H+%M) %S %f]", "%F %T%:z", "%D %R %:z", "%F%t%T.%f"),
    ],
)
def test_matches_strptime(read_columns, date_format):
    cells = [time.strftime(date_format) for time in TIMES]
    expected = [parse_with_python(cell, date_format) for cell in cells]
    assert read_columns(build_csv(*cells, "NA", ""), date_format=date_format)["x"] == [
        *expected,
        None,
        None,
    ]


@pytest.mark.parametrize(
    ("cell", "date_format"),
    [
        ("2024-01-02 03:04:05,25", "%Y-%m-%d %H:%M:%S,%f"),
        ("20240102030405250", "%Y%m%d%H%M%S%f"),
        ("2024-1-2  3:04:05,5", "%Y-%m-%d %H:%M:%S,%f"),
        ("2024-01-02T03:04Z", "%Y-%m-%dT%H:%M%z"),
        ("2020-01-01 00:00Z", "%Y-%m-%d %H:%M%:z"),
        ("2020-01-01 00:00-03:30", "%F %R%:z"),
        ("2020-01-0112:30", "%F%n%R"),
        ("2020-01-01 \t 12:30", "%F%t%R"),
        ("2020-01-01  12:30:01,5", "%F%n%T,%f"),
    ],
)
def test_variants_that_strptime_accepts(read_columns, cell, date_format):
    assert read_columns(build_csv(cell), date_format=date_format)["x"] == [
        parse_with_python(cell, date_format)
    ]


@pytest.mark.parametrize(
    ("cell", "date_format", "seconds"),
    [("01:02:03,5", "%H:%M:%S,%f", 3723.5), ("02:03.25", "%M:%S.%f", 123.25), ("2h", "%Hh", 7200)],
)
def test_time_without_date_is_duration(read_columns, cell, date_format, seconds):
    assert read_columns(build_csv(cell), date_format=date_format)["x"] == [
        timedelta(seconds=seconds)
    ]


@pytest.mark.parametrize(
    ("cell", "date_format", "message"),
    [
        ("2024-01-02 03:04 EST", "%Y-%m-%d %H:%M %Z", "must not have %Z"),
        ("03:04+0100", "%H:%M%z", "must have a year if it has an offset"),
        ("01/02", "%d/%m", "must have a year"),
        ("2024010225", "%Y%m%d%H", "'%Y%m%d%H'"),
    ],
)
def test_invalid_format_is_rejected(read_columns, cell, date_format, message):
    with pytest.raises(ValueError, match=message):
        read_columns(build_csv(cell), date_format=date_format)


@pytest.mark.parametrize("date_format", ["%F %R%z", "%F %R%:z"])
def test_offset_is_optional_but_cannot_be_mixed(read_columns, date_format):
    naive, aware = "2020-01-01 12:30", "2020-01-01 12:30+01:00"
    expected = parse_with_python(naive, date_format)
    assert read_columns(build_csv(naive), date_format=date_format)["x"] == [expected]
    for cells in ((naive, aware), (aware, naive)):
        with pytest.raises(ValueError, match="line 3"):
            read_columns(build_csv(*cells), date_format=date_format)
