"""Paths, pipes, encodings, limits and columnar files."""

import bz2
import datetime as dt
import gzip
import io
import lzma
import os
import subprocess
import sys
from compression import zstd

import polars as pl
import pytest
from support.helpers import build_column_specs

from slrfast import scan
from slrfast._sources.files.streams import collect_batches

XY_REQUEST = build_column_specs(x=("x",), y=("y",))
FRAME = pl.DataFrame({"X": [1, 2, None], "y": [2.5, 3.0, 4.0], "k": ["007", "b", None]})


def compress_zstd(data):
    return zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1})


COMPRESSORS = [gzip.compress, bz2.compress, lzma.compress, compress_zstd]


def set_stdin(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_standard_input_is_read_once(read_frames, monkeypatch):
    set_stdin(monkeypatch, gzip.compress(b"x,y\n1,2\n"))
    source = scan("-")
    assert source.paths == []
    assert source.column_names() == source.column_names() == ["x", "y"]
    assert pl.concat(read_frames(source, XY_REQUEST)).rows() == [(1, 2)]
    with pytest.raises(ValueError, match="only once"):
        list(source.tables(XY_REQUEST))


@pytest.mark.parametrize("piped", [False, True])
def test_last_rows_determine_decimal_separator_and_date_order(
    write_file, read_frames, monkeypatch, piped
):
    rows = 60_000
    text = "x;y;w\n" + "01/02/2024;1,234;1\n" * rows + "13/02/2024;0,5;1.5\n"
    set_stdin(monkeypatch, text.encode())
    tables = read_frames(
        scan("-" if piped else write_file(text)), XY_REQUEST + build_column_specs(weights=("w",))
    )
    frame = pl.concat(tables, how="vertical_relaxed")
    assert frame.height == rows + 1
    assert frame.unique(maintain_order=True).rows() == [
        (dt.datetime(2024, 2, 1), 1.234, 1),
        (dt.datetime(2024, 2, 13), 0.5, 1.5),
    ]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_error_names_the_line_in_a_later_block(read_columns, end):
    with pytest.raises(ValueError, match="line 200002, column 'y'"):
        read_columns(end.join(["x,y", *["1,2.5", ""] * 100_000, "1,oops"]))


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_compressed_file_is_read_unless_corrupt(read_columns, compress):
    compressed = compress(b"x,y\n1,2\n")
    assert read_columns(compressed) == {"x": [1], "y": [2]}
    for corrupt in (compressed[:-9], compressed[:12] + bytes(20) + compressed[32:]):
        with pytest.raises(ValueError, match="corrupt"):
            read_columns(corrupt)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_encoding_is_not_detected(read_columns, encoding):
    data = "x,y,k\n1,2,Köln\n".encode(encoding)
    assert read_columns(data, keys=["k"], encoding=encoding)["k"] == ["Köln"]
    with pytest.raises(ValueError, match=r"line \d: the text is not utf-8.*--encoding"):
        read_columns(data)


@pytest.mark.parametrize("sep", [b",", b" "])
def test_invalid_byte_in_later_block_is_reported_with_its_line(read_columns, sep):
    with pytest.raises(ValueError, match="line 50002: the text is not utf-8"):
        read_columns((b"x,y,k\n" + b"1,2,a\n" * 50_000 + b"1,2,\xf6\n").replace(b",", sep))


def test_line_length_and_header_search_limits_are_enforced(read_columns):
    with pytest.raises(ValueError, match="lines of at most 16 MB"):
        read_columns(b"x,y,k\n1,2," + b"a" * (17 << 20) + b"\n")
    assert read_columns(b'x,y,k\n1,2,a"' + b"a" * (1 << 20) + b"\n") == {"x": [1], "y": [2]}
    assert read_columns("title\n" * 999 + "x,y\n1,2\n") == {"x": [1], "y": [2]}
    with pytest.raises(ValueError, match="first 1,000 lines"):
        read_columns("title\n" * 1000 + "x,y\n1,2\n")


@pytest.mark.parametrize("magic", [b"PK\x03\x04", b"\xd0\xcf\x11\xe0"])
def test_workbook_is_rejected(read_columns, magic):
    with pytest.raises(ValueError, match="save the sheet as CSV"):
        read_columns(magic + bytes(100))


def test_globs_directories_and_lists_expand_to_the_same_files(read_columns, write_file, tmp_path):
    paths = [write_file(f"y,x\n{i},{i}\n", f"a [1]/part-{i}.csv") for i in (1, 2, 10)]
    for name in ("_SUCCESS", ".hidden.csv", "README.md"):
        write_file("not a table", f"a [1]/{name}")
    for source in (paths, tmp_path / "a [1]", tmp_path / "*" / "*.csv", tmp_path / "**" / "p*"):
        assert scan(source).paths == list(map(str, paths))
        assert read_columns(source)["x"] == [1, 2, 10]
    assert len(list(scan(paths).tables(XY_REQUEST))) == 1
    for missing_path in ("nothing.csv", "*.parquet"):
        with pytest.raises(FileNotFoundError, match="no "):
            scan(tmp_path / missing_path)


@pytest.mark.parametrize("writer", ["write_parquet", "write_ipc", "write_ipc_stream"])
def test_columnar_formats_are_read(read_columns, tmp_path, writer):
    path = tmp_path / "data[1]"
    getattr(FRAME, writer)(path)
    assert scan(path).column_names() == FRAME.columns
    assert read_columns(path, keys=["k"]) == {
        "x": [1, 2, None],
        "y": [2.5, 3, 4],
        "k": ["007", "b", None],
    }
    assert read_columns(path, na_values=[3])["y"] == [2.5, None, 4]
    with pytest.raises(ValueError, match="no column 'z'; its columns are 'X', 'y', 'k'"):
        read_columns(path, "z")
    with pytest.raises(ValueError, match="row 2, column 'k': 'b' is not a number"):
        read_columns(path, "k")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="cannot read"):
        read_columns(path)


def test_small_parquet_file_with_many_rows_is_streamed(read_frames, tmp_path):
    pl.select(x=pl.int_range(1_200_000) // 1000, y=1).write_parquet(tmp_path / "a.parquet")
    parts = read_frames(scan(tmp_path), XY_REQUEST)
    assert max(frame.height for frame in parts) < 1_000_000
    assert pl.concat(parts)["x"].equals(pl.int_range(1_200_000, eager=True) // 1000)


@pytest.mark.parametrize(("writer", "years"), [("parquet", [9, 10]), ("csv", ["9", "10"])])
def test_partition_directories_become_columns(read_columns, tmp_path, writer, years):
    for directory, y in (("site=007/year=9", 1), ("site=a%20b/year=10", 2.5)):
        (tmp_path / directory).mkdir(parents=True)
        getattr(pl.DataFrame({"y": [y]}), f"write_{writer}")(tmp_path / directory / f"0.{writer}")
    assert read_columns(tmp_path, "year", keys=["site", "year"]) == {
        "year": [9, 10],
        "y": [1, 2.5],
        "site": ["007", "a b"],
        "year as a key": years,
    }


def test_lazy_frame_error_is_value_error():
    with pytest.raises(ValueError, match="cannot read the LazyFrame"):
        list(collect_batches(FRAME.lazy().select(pl.col("k").cast(pl.Int64))))


@pytest.mark.parametrize(
    "options", [{"sep": "ab"}, {"decimal": ";"}, {"encoding": "hex"}, {"date_format": "dmy"}]
)
def test_invalid_options_are_rejected(options):
    with pytest.raises(ValueError, match=repr(*options.values())):
        scan(os.devnull, **options)


def test_missing_polars_raises_import_error(read_columns, monkeypatch):
    monkeypatch.setitem(sys.modules, "polars", None)
    with pytest.raises(ImportError, match="pip install polars"):
        read_columns("x,y\n1,2\n")


def test_import_does_not_load_polars():
    code = "import sys, slrfast._sources.files; sys.exit('polars' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
@pytest.mark.parametrize("padding", [0, 4, 200_000])
def test_concatenated_compressed_streams_are_all_read(read_columns, module, padding):
    empty, first, second = map(module.compress, (b"", b"x,y\n1,2\n", b"3,4\n" * 50_000))
    separator = bytes(padding)
    assert read_columns(separator.join([empty, first, second, b""]))["x"] == [1] + [3] * 50_000
    for corrupt in (b"?" + second[1:], second[:12] + b"?" * 20 + second[32:], second[:-9]):
        with pytest.raises(ValueError, match="corrupt"):
            read_columns(first + separator + corrupt)


@pytest.mark.parametrize("piped", [False, True])
def test_zstd_frames_are_all_read(read_columns, monkeypatch, piped):
    skippable = b"\x5e\x2a\x4d\x18\x03\0\0\0abc"
    frames = map(compress_zstd, (b"", b"x,y\n1,", b"2\n" + b"3,4\n" * 50_000))
    data = skippable.join([b"", *frames, b""])
    set_stdin(monkeypatch, data)
    assert read_columns(["-"] if piped else data)["x"] == [1] + [3] * 50_000


def test_zstd_truncated_or_corrupt_later_frame_is_rejected(read_columns):
    first, second = compress_zstd(b"x,y\n1,2\n"), compress_zstd(b"3,4\n5,6\n")
    truncated = [second[:length] for length in range(1, len(second))]
    corrupt = [b"?" + second[1:], second.replace(b"5,6", b"5,7"), bytes(len(second))]
    for tail in [*truncated, *corrupt, b"\x50\x2a\x4d\x18\x09\0\0\0abc"]:
        with pytest.raises(ValueError, match="corrupt"):
            read_columns(first + tail)


def test_zstd_long_window_is_decompressed(read_columns):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    data = compressor.compress(b"x,y\n1,2\n") + compressor.flush()
    assert read_columns(data) == {"x": [1], "y": [2]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n {"x": 1, "y": 2}\n]', "is JSON; .*polars.read_json"),
        (b"SQLite format 3\0\x10\0\xff", "is an SQLite database; .*sqlite3.connect"),
    ],
    ids=["array", "SQLite"],
)
def test_unsupported_format_is_identified(read_columns, content, message):
    with pytest.raises(ValueError, match=message):
        read_columns(content)


def test_json_line_above_csv_header_is_skipped(read_columns):
    assert read_columns('{"run": 7}\nx,y\n1,2\n') == {"x": [1], "y": [2]}


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and requires thread names")
@pytest.mark.parametrize(
    ("before", "outcome"),
    [("fit_slope(path)", "spawn"), ("polars.read_csv(path)", "spawn"), ("", "2.0")],
)
def test_forked_process_does_not_deadlock(write_file, before, outcome):
    code = f"""
import multiprocessing, sys, polars, slrfast
def fit_slope(path):
    return slrfast.fit("x", "y", data=path).slope
path = sys.argv[1]
{before}
with multiprocessing.get_context("fork").Pool(1) as pool:
    try:
        print(pool.apply_async(fit_slope, [path]).get(60))
    except RuntimeError as error:
        print(error)
"""
    command = [sys.executable, "-c", code, write_file("x,y\n0,0\n1,2\n2,4\n")]
    assert outcome in subprocess.run(command, capture_output=True, text=True, check=True).stdout
