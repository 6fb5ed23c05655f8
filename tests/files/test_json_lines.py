"""JSON Lines files give the same result as a frame of their records."""

import codecs
import gc
import gzip
import io
import json
import subprocess
import sys
from compression import zstd
from datetime import datetime

import polars as pl
import pytest
from support.helpers import build_column_specs

import slrfast
from slrfast._sources.files import inputs

LOG = b'{"x": 1, "y": 8}\n{"x": 2, "y": 7}\n{"x": 3, "y": 4}\n{"x": 4, "y": 2}\n'
HEAD_ROWS = 6000  # HEAD_ROWS exceeds the row count of the first block.


def dump_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstd.compress])
def test_format_is_detected_by_content(write_file, monkeypatch, compress, piped):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(compress(LOG))))
    source = slrfast.scan("-" if piped else write_file(compress(LOG), "log.txt"))
    assert source.column_names() == ["x", "y"]
    fit = slrfast.fit("x", "y", data=source)
    assert (fit.n, fit.slope) == (4, pytest.approx(-2.1, rel=1e-15))


def test_command_reads_standard_input():
    command = [sys.executable, "-m", "slrfast", "fit", "-", "--format", "json"]
    result = subprocess.run(command, input=zstd.compress(LOG), capture_output=True, check=True)
    assert b'"slope":-2.1' in result.stdout.replace(b" ", b"")


def test_bom_and_blank_lines_are_skipped_and_nulls_are_missing(read_columns):
    lines = b'{"x":1,"y":2}\r\n\r\n \t\n{"y":3,"x":null}\n{}\n{"x":4,"y":5}'
    assert read_columns(codecs.BOM_UTF8 + lines) == {"x": [1, None, None, 4], "y": [2, 3, None, 5]}


def test_unused_keys_may_have_any_types(read_columns):
    records = [{"x": 1, "y": 2, "extra": value} for value in (1, "a", [1, {}], {"x": 7})]
    assert read_columns(dump_lines(records)) == {"x": [1] * 4, "y": [2] * 4}


@pytest.mark.parametrize("early", [{}, {"x": None, "k": None}])
@pytest.mark.parametrize(("x", "slope"), [([1, 2, 3], 2), ([0.5, 1, 1.5], 4), (None, 2)])
def test_keys_that_first_appear_late_are_read(write_file, early, x, slope):
    x = x or ["2026-01-01", "2026-01-02", "2026-01-03"]
    trailing_records = [{"x": value, "y": 2 * index, "k": "a"} for index, value in enumerate(x)]
    path = write_file(dump_lines([{"y": 100_000, **early}] * HEAD_ROWS + trailing_records))
    actual = slrfast.fit("x", "y", data=path, by="k").to_polars()
    assert actual.select("k", "n", "n_missing").rows() == [("a", 3, 0), (None, 0, HEAD_ROWS)]
    assert actual["slope"][0] == pytest.approx(slope, rel=1e-15)


def test_key_may_be_absent_from_some_files(read_columns, write_file):
    paths = [write_file('{"y": 1}\n', "a.jsonl"), write_file('{"x": 2, "y": 3}\n', "b.jsonl")]
    assert read_columns(paths) == {"x": [None, 2], "y": [1, 3]}
    with pytest.raises(ValueError, match=r"1 more: no line has the key 'X'; .* 'x', 'y'"):
        read_columns(paths, "X")


@pytest.mark.parametrize("file_count", [1, 3])
def test_unknown_predicate_key_is_rejected_before_any_row(write_file, monkeypatch, file_count):
    monkeypatch.setattr("slrfast._sources.files.read_json_lines", pytest.fail)
    paths = [write_file(LOG * HEAD_ROWS, f"{index}.jsonl") for index in range(file_count)]
    with pytest.raises(ValueError, match=r"no line has the key 'status'; .* 'x', 'y'$"):
        slrfast.fit("x", "y", data=slrfast.scan(paths, where="status = 'ok'"))


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize(("value", "where"), [(5, "k = 5"), (True, "k"), ("a", "k = 'a'")])
def test_predicate_key_may_first_appear_late(write_file, monkeypatch, piped, value, where):
    data = LOG * HEAD_ROWS + dump_lines({"x": x, "y": 2 * x, "k": value} for x in range(3)).encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    fit = slrfast.fit("x", "y", data=slrfast.scan("-" if piped else write_file(data), where=where))
    assert (fit.n, fit.slope) == (3, 2)


def test_key_beyond_the_look_ahead_of_a_pipe_advises_a_file(read_columns, monkeypatch):
    monkeypatch.setattr(inputs, "PIPE_LOOKAHEAD_BLOCKS", 1)
    data = LOG * HEAD_ROWS + b'{"k": 7}\n'
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    with pytest.raises(ValueError, match=r"no line has the key 'k'.* save it to a file"):
        read_columns(["-"], keys=["k"])
    gc.collect()  # The unfinished reader must be finalized while its stream is open.
    assert read_columns(data, keys=["k"])["k"][-1] == 7


@pytest.mark.parametrize(
    ("early", "late_value"),
    [(1, 1.5), (1, 2**64 - 1), (2**60 + 1, -(2**60) - 1), (True, False)],
)
def test_late_values_are_exact(read_columns, early, late_value):
    actual = read_columns(
        dump_lines([{"x": early, "y": 0}] * HEAD_ROWS + [{"x": late_value, "y": 0}])
    )
    assert actual["x"] == [early] * HEAD_ROWS + [late_value]


def test_large_integers_stay_exact(read_columns, write_file):
    path = write_file(dump_lines({"x": 2**62 + index, "y": 3 * index} for index in range(3)))
    assert slrfast.fit("x", "y", data=path).slope == 3
    records = [{"x": 10**30, "y": 1, "k": 10**30 + 1}]
    assert read_columns(dump_lines(records), keys=["k"]) == {
        "x": [1e30],
        "y": [1],
        "k": [str(10**30 + 1)],
    }


def test_strings_are_parsed(read_columns):
    records = [{"x": "2026-01-02T03:04:05+01:00", "y": "2.5"}, {"x": None, "y": "?"}]
    expected = {"x": [datetime(2026, 1, 2, 2, 4, 5), None], "y": [2.5, None]}
    assert read_columns(dump_lines(records), na_values=["?"]) == expected


@pytest.mark.parametrize("keys", [[7, 10], ["007", "7"], [False, True], [0.5, 1.5]])
def test_keys_preserve_their_type(write_file, keys):
    frame = pl.DataFrame({"x": [0, 0, 1, 1, 2, 2], "y": [0, 1, 2, 5, 3, 4], "k": keys * 3})
    actual = slrfast.fit("x", "y", data=write_file(frame.write_ndjson()), by="k").to_polars()
    assert actual.equals(slrfast.fit("x", "y", data=frame, by="k").to_polars())


@pytest.mark.parametrize("row_count", [2, HEAD_ROWS])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"x": 1, "y":', "expected one JSON object"),
        (b'{"x": 1}{"x": 2}', "expected one JSON object"),
        (b"[1, 2]", "expected one JSON object"),
        (b"null", "expected one JSON object"),
        (b'{"x": 1, "k": "\xff"}', "in UTF-8"),
        (b'{"x": NaN}', "write null"),
        (b'{"x": "abc"}', "'abc' is not a number"),
        (b'{"x": {"a": "b"}}', "is not a number"),
    ],
)
def test_error_names_the_line(read_columns, line, message, row_count):
    valid = b'{"x": 1, "y": 2}\n\n'
    with pytest.raises(ValueError, match=rf"line {2 * row_count + 1}\b.*{message}"):
        read_columns(valid * row_count + line + b"\n" + valid)


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        *({"sep": ","}, {"header": False}, {"skip_lines": "1"}, {"quote": None}, {"as_is": True}),
        *({"decimal": ","}, {"strip": "p"}, {"date_format": "%Y"}),
    ],
    ids=str,
)
def test_inapplicable_option_is_rejected(read_columns, monkeypatch, options, piped):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(LOG)))
    with pytest.raises(ValueError, match=next(iter(options))):
        read_columns(["-"] if piped else LOG, **options)


def test_skip_lines_is_rejected_next_to_csv(read_columns, write_file):
    with pytest.raises(ValueError, match=r"skip_lines.*JSON Lines"):
        read_columns([write_file("x,y\n1,2\n3,4\n"), write_file(LOG, "a.jsonl")], skip_lines="2")


def test_encoding_applies(read_columns):
    data = '{"x": 1, "y": 2, "k": "Köln"}\n'.encode("utf-16")
    assert read_columns(data, keys=["k"], encoding="utf-16")["k"] == ["Köln"]


def test_file_is_read_in_blocks(write_file, monkeypatch):
    monkeypatch.setattr(inputs, "BLOCK_BYTES", 1 << 16)
    tables = slrfast.scan(write_file(LOG * 50_000)).tables(build_column_specs(x=("x",), y=("y",)))
    row_counts = [len(table.columns["x"]) for table in tables]
    assert sum(row_counts) == 200_000
    assert max(row_counts) <= 50_000
