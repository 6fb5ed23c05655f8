"""Batching of small files must not change the result of any file."""

import gzip
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import polars as pl
import pytest

from slrfast._sources.files import streams, text, typed

CLEAN = "k,x,y\na,1.5,2\nb,2.5,3\n"
TEXTS = {
    "clean": CLEAN,
    "no last line end": CLEAN.rstrip(),
    "blank lines": "k,x,y\n\na,1,2\n\nb,2,3\n\n\n",
    "no rows": "k,x,y\n",
    "another order": "y,k,x\n1,a,2\n",
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "lone CR": "k,x,y\na,1,2\rb,2,3\n",
    "gzip": gzip.compress(CLEAN.encode()),
    "total": CLEAN + "Total,4,5\n",
    "units": "k,x,y\n,mg,ml\na,1,2\nb,2,3\n",
    "note": CLEAN + "Source: the register, 2020\n",
    "total and note": CLEAN + "Total,4,5\nsee above,,\n",
    "comment": "k,x,y\na,1,2\n#b,2,3\nc,3,4\n",
    "markers": "k,x,y\na,1,2\n,NA,3\nc,3\n 007 ,3,4\n",
    "second header": "k,x,y\nk,y,x\na,1,2\n",
    "decimal commas": 'k,x,y\na,"1,5",2\nb,"2,250",3\n',
    "thousands points": 'k,x,y\na,1.500,2\nb,"2.250,5",3\n',
    "quotes": 'k,x,y\n"a",1,2\n"b\nc",2,3\n5" nail,3,4\n',
    "dates": "k,x,y\na,2024-01-02,2\n",
}


def read_files_separately(read_columns, paths, **options):
    parts = [read_columns(path, **options) for path in paths]
    return {name: [cell for part in parts for cell in part[name]] for name in parts[0]}


@pytest.fixture
def unbatched_files(monkeypatch):
    """Record the files that are read outside a batch."""
    files = []
    start, select = text.FileReader.__init__, typed._read_file
    monkeypatch.setattr(text.FileReader, "__init__", lambda *a: files.append(a[1]) or start(*a))
    monkeypatch.setattr(typed, "_read_file", lambda *a, **k: files.append(a[0]) or select(*a, **k))
    return files


@pytest.mark.parametrize("first", TEXTS)
def test_batched_files_equal_single_files(read_columns, write_file, first):
    for other in TEXTS.values():
        contents = [TEXTS[first], TEXTS[first], other, TEXTS[first]]
        paths = [write_file(content, f"{i}.csv") for i, content in enumerate(contents)]
        assert read_columns(paths, keys=["k"]) == read_files_separately(
            read_columns, paths, keys=["k"]
        )


@pytest.mark.parametrize(
    ("template", "options"),
    [
        ("k,x,y\na,{0}.5,2\nb,7,{0}\n", {}),
        ('"k","x","y"\r\n"a",{0}.5,2\r\n"b",7,{0}\r\n', {}),
        ("k\tx\ty\na\t2024-01-0{0} 10:00\t2\n", {}),
        ("k;x;y\na;{0}.5;2\n", {}),
        ("k;x;y\na;{0},250;2\n", {"decimal": ","}),
        ("k,x,y\na,0{0}/02/2024,2\n", {"date_format": "%d/%m/%Y"}),
    ],
)
def test_similar_text_files_are_batched(
    read_columns, write_file, unbatched_files, monkeypatch, template, options
):
    monkeypatch.setattr(streams, "MAX_BATCH_LENGTH", 3)
    paths = [write_file(template.format(i), f"day=0{i}/part.csv") for i in range(1, 10)]
    actual = read_columns(paths, keys=["k", "day"], **options)
    assert len(unbatched_files) == 1
    assert actual == read_files_separately(read_columns, paths, keys=["k", "day"], **options)


@pytest.mark.parametrize(
    ("valid", "invalid", "message"),
    [
        (CLEAN, "k,x,y\na,1,2\nb,oops,3\nc,3,4\n", "line 3, column 'x': 'oops'"),
        (CLEAN, "k,x,y\na,1,2\nb,1,5,3\nc,3,4\n", "line 3: the row has more fields"),
        (CLEAN, 'k,x,y\na,1,2\n"b,1,5\nc,3,4\n', "line 3: a quote"),
        (CLEAN, CLEAN + "Total,40,50\n", "line 4: the row is labelled"),
        (CLEAN, b"k,x,y\na,1,2\n\xe9,1,2\nb,2,3\n", "line 3: the text is not utf-8"),
        (CLEAN, 'k,x,y\na,1,2\nb,"1,500",3\nc,3\nd,4,5\n', "line 3, column 'x': '1,500' could"),
        (CLEAN, CLEAN + "c,1,1\n,5,6\n", "line 5: the row equals the column sums"),
        ("x\ty\n1\t2\n", "x\ty\n950\t2\n1.200\t3\n", "line 3, column 'x': '1.200' could"),
        (CLEAN, CLEAN + "Mean,2,2.5\n", "line 4: the rows from here on"),
        (CLEAN, "k,x,y\na,1,2\nb;2;3\nc,3,4\n", "line 3: .* separator"),
        (CLEAN, "", "is empty"),
        ("x;y\n1.5;2\n", "x;y\n1.500;2\n", "line 2, column 'x': '1.500' could have"),
        ("x\ty\n1,5\t2\n", "x\ty\n1,500\t2\n", "line 2, column 'x': '1,500' could have"),
        ("x,y\n13/01/2024,2\n", "x,y\n02/01/2024,2\n", "line 2, column 'x': '02/01/2024' could"),
    ],
)
def test_error_names_file_and_line(read_columns, write_file, valid, invalid, message):
    paths = [
        write_file(content, f"{i}.csv") for i, content in enumerate([valid, valid, invalid, valid])
    ]
    with pytest.raises(ValueError, match=rf"2\.csv,? {message}"):
        read_columns(paths)


def test_long_integers_stay_exact_next_to_floats(read_columns, write_file):
    cells = ["0.5", "1.5", str(2**60 + 1)]
    paths = [write_file(f"x,y\n{cell},1\n", f"{i}.csv") for i, cell in enumerate(cells)]
    assert read_columns(paths)["x"] == [0.5, 1.5, 2**60 + 1]


def test_partition_key_is_stripped(read_columns, write_file):
    paths = [write_file("x,y\n1,2\n", "k=a%20/0.csv"), write_file("x,y\n1, 2\n", "k=a%20/1.csv")]
    assert read_columns(paths, keys=["k"])["k"] == ["a", "a"]


def write_parquet_files(write_file, tables):
    paths = [write_file(b"", f"day={i // 2}/{i}.parquet") for i in range(len(tables))]
    for path, table in zip(paths, tables, strict=True):
        pl.DataFrame(table).write_parquet(path)
    return paths


@pytest.mark.parametrize("x", [1.5, datetime(2024, 1, 1)])
def test_similar_parquet_files_share_a_query(read_columns, write_file, unbatched_files, x):
    paths = write_parquet_files(write_file, [{"X": [x] * i, "y": [i] * i} for i in range(1, 6)])
    actual = read_columns(paths, keys=["day"])
    assert not unbatched_files
    assert actual == read_files_separately(read_columns, paths, keys=["day"])


@pytest.mark.parametrize(
    ("first", "other"),
    [
        ({"x": [1.5], "y": [2]}, {"y": [3], "x": [4.5]}),
        ({"x": [1.5], "y": [2]}, {"x": [2**60 + 1], "y": [2.5]}),
        ({"X": [1.5], "y": [2]}, {"X": [1.5], "y": [2], "x": [7.0]}),
        ({"x": [1.5], "y": [2]}, {"x": [1.5], "y": [2], "day": [7]}),
        ({"x": ["1.5"], "y": [2]}, {"x": ["1,5"], "y": [2]}),
        (
            {"x": [datetime(2024, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo"))], "y": [2]},
            {"x": [datetime(2024, 1, 2, tzinfo=UTC)], "y": [2]},
        ),
    ],
)
def test_parquet_files_may_have_different_schemas(read_columns, write_file, first, other):
    paths = write_parquet_files(write_file, [first, other, first])
    assert read_columns(paths, keys=["day"]) == read_files_separately(
        read_columns, paths, keys=["day"]
    )


def test_parquet_batch_above_cell_limit_is_read_completely(read_columns, write_file, monkeypatch):
    monkeypatch.setattr(typed, "_MAX_BATCH_CELLS", 8)
    assert (
        read_columns(write_parquet_files(write_file, [{"x": [1, 2], "y": [3, 4]}] * 3))["x"]
        == [1, 2] * 3
    )


def test_corrupt_parquet_error_names_file(read_columns, write_file):
    paths = write_parquet_files(write_file, [{"x": [1], "y": [3]}] * 3)
    paths[1].write_bytes(paths[1].read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"cannot read .*1\.parquet"):
        read_columns(paths)


def test_spreadsheet_error_gets_no_date_advice(read_columns):
    with pytest.raises(ValueError, match=r"'#DIV/0!' is not a number; if it marks a missing"):
        read_columns("x,y\n1,2\n#DIV/0!,3\n")


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("suffixes", [("csv", "csv"), ("csv", "parquet"), ("parquet", "parquet")])
def test_mixed_zoned_and_naive_files_raise(read_columns, write_file, suffixes, step):
    paths = [
        write_file(b"", f"{name}.{suffix}") for name, suffix in zip("ab", suffixes, strict=True)
    ]
    for path, zone in zip(paths, (UTC, None), strict=True):
        frame = pl.DataFrame({"x": [datetime(2024, 1, 1, tzinfo=zone)], "y": [1]})
        getattr(frame, f"write_{path.suffix[1:]}")(path)
    with pytest.raises(ValueError, match=r"offset or zone in \S*a\.\w+, .* a zone in \S*b\."):
        read_columns(paths[::step])


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("options", [{}, {"na_values": ["?"]}])
@pytest.mark.parametrize(
    ("unambiguous", "ambiguous", "decimal"),
    [("1.001,0\t1", "1.003\t2", ","), ("1,001.0\t1", "1,003\t2,5", ".")],
)
def test_guessed_decimal_must_match_other_files(
    read_columns, write_file, unambiguous, ambiguous, decimal, options, step
):
    paths = [
        write_file(f"x\ty\n{unambiguous}\n", "a.tsv"),
        write_file(f"x\ty\n{ambiguous}\n", "b.tsv"),
    ]
    with pytest.raises(ValueError, match=rf"b\.tsv, column 'x'.*a\.tsv.*--decimal \{decimal}"):
        read_columns(paths[::step], **options)
    assert read_columns(paths[::step], y="x", decimal=decimal)["x"] == [1001, 1003][::step]


@pytest.mark.parametrize("sep", ",\t")
def test_ambiguous_file_does_not_inherit_decimal_from_batch(read_columns, write_file, sep):
    cells = ["1.5", "2.5", "1.500", '"2,5"']
    paths = [write_file(f"x{sep}y\n{cell}{sep}1\n", f"{i}.csv") for i, cell in enumerate(cells)]
    with pytest.raises(ValueError, match=r"2\.csv, column 'x': '\.' could be"):
        read_columns(paths)
