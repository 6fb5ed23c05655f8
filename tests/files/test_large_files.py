"""Files that span many read blocks. Only the requested columns are parsed."""

import os
import threading
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from support.helpers import build_column_specs

import slrfast
from slrfast import scan
from slrfast._sources.files import inputs, split
from slrfast._sources.files.header import TOTAL_WORDS, has_total_word
from slrfast._sources.files.inputs import count_bytes

ROW_COUNT = 6000
original_read_csv = split.read_csv


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(inputs, "FIRST_BLOCK_BYTES", 500)
    monkeypatch.setattr(inputs, "BLOCK_BYTES", 3000)


def make_lines():
    return [f"r{row},{row % 13},{row % 101}.5,{row % 37}.25" for row in range(ROW_COUNT)]


def make_csv(rows, end="\n"):
    return end.join(["id,key,x,y", *rows, ""])


def assert_fit_matches(fit, rows):
    _, keys, x, y = zip(*(row.split(",") for row in rows), strict=True)
    expected = slrfast.fit(np.array(x, float), np.array(y, float), by=[k or None for k in keys])
    assert fit.groups["key"].tolist() == expected.groups["group"].tolist()
    assert fit.n.tolist() == expected.n.tolist()
    np.testing.assert_allclose(fit.intercept, expected.intercept, rtol=1e-12)


@pytest.mark.parametrize("size", [0, 1, 63, 64, 65, 66, 129, 64 * 256 + 1, 40_000])
def test_count_bytes_matches_reference_counts(size):
    alphabet = np.frombuffer(b'\n,"# \t\v\f\r\xc3+0eEa', np.uint8)
    block = np.random.default_rng(size).choice(alphabet, size).tobytes()
    assert count_bytes(block) == (
        *(block.count(byte) for byte in (b"\n", b",", b'"', b"#")),
        sum(map(block.count, b" \t\v\f")),
        block.count(b"\xc3"),
        block.count(b"\r") - block.count(b"\r\n"),
        sum(min(pair) >= ord("A") for pair in pairwise(block)),
    )


@pytest.mark.parametrize("start", [0, 1, 4095, 4096, 4097, 9000])
def test_has_total_word_matches_whole_words_in_any_case(start):
    prefix = "1" * start
    for word in TOTAL_WORDS:
        for cell in (word, word.title() + ",1", word.upper() + " x"):
            assert has_total_word((prefix + cell).encode())
        assert not has_total_word(f"{prefix}q{word},{word}q,{word[:2]}q".encode())


def test_has_total_word_in_a_large_block_of_numbers():
    numbers = b"1,2.5\n" * 200_000
    assert not has_total_word(numbers)
    assert has_total_word(numbers + "合计,1\n".encode())
    assert has_total_word(numbers + b"SUM,1\n")


@pytest.mark.parametrize("key", ["007", "+7", "-7", "7.0", "seven", "", str(2**64), str(2**64 - 1)])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_late_key_keeps_spelling(write_file, key, end):
    rows = make_lines()
    rows[4000:4003] = [f"a,{key},1,2", f"b,{key},2,3", f"c,{key},4,4"]
    assert_fit_matches(slrfast.fit("x", "y", by="key", data=write_file(make_csv(rows, end))), rows)


def test_digit_keys_are_text_in_every_function(write_file):
    path = write_file(make_csv(make_lines()))
    table = pl.read_csv(path, schema_overrides={"key": pl.String})
    fit = slrfast.fit("x", "y", by="key", data=table)
    for read in (
        lambda data: fit.residuals("x", "y", by="key", data=data),
        lambda data: slrfast.rolling("x", "y", 9, by="key", data=data).slope,
    ):
        np.testing.assert_allclose(read(path), read(table), rtol=1e-11, atol=1e-11)
    assert slrfast.fit("key", "y", by=["key", "id"], data=path).n.tolist() == [1] * ROW_COUNT


@pytest.mark.parametrize("with_short_row", [False, True])
def test_late_surplus_field_raises(write_file, with_short_row):
    rows = make_lines()
    rows[4000] = "a,1,1,5,2"
    if with_short_row:  # The short row offsets the extra field in the block's separator count.
        rows[4001] = "b,1,2"
    with pytest.raises(ValueError, match="line 4002: the row has more fields"):
        slrfast.fit("key", "x", data=write_file(make_csv(rows)))


def test_missing_and_non_ascii_cells_keep_projection(write_file, monkeypatch):
    monkeypatch.setattr(split.Splitter, "_build_cells", None)
    rows = make_lines()
    rows[4000:4003] = ["é,1,2.5,", "ü,1,,2.5", "z,1,2.5,2.5"]
    fit = slrfast.fit("x", "y", data=write_file(make_csv(rows)))
    assert (fit.n, fit.n_missing) == (ROW_COUNT - 2, 2)


def test_late_invalid_cell_reports_line(write_file):
    rows = make_lines()
    rows[4000] = "a,1,oops,2"
    with pytest.raises(ValueError, match="line 4002, column 'x': 'oops'"):
        slrfast.fit("x", "y", data=write_file(make_csv(rows)))


def test_invalid_utf8_in_unused_column_raises(write_file):
    with pytest.raises(ValueError, match="line 4002: the text is not utf-8"):
        slrfast.fit(
            "x", "y", data=write_file(make_csv(make_lines()).encode().replace(b"r4000,", b"\xe9,"))
        )


def test_first_block_fixes_decimal_separator(write_file):
    rows = make_lines()
    rows[4000:] = [f'a,1,"{row},5",2' for row in range(2000)]
    with pytest.raises(ValueError, match="one decimal separator"):
        slrfast.fit("x", "y", data=write_file(make_csv(rows)))


@pytest.mark.parametrize("extra_line", ["", ",,,", " , , , ", "# a, b, c, d"])
def test_late_blank_lines_and_comments_are_skipped(write_file, extra_line):
    rows = make_lines()
    fit = slrfast.fit(
        "x", "y", by="key", data=write_file(make_csv([*rows[:4000], extra_line, *rows[4000:]]))
    )
    assert_fit_matches(fit, rows)
    assert not fit.n_missing.any()


def test_late_line_ends_and_quotes_are_parsed(write_file):
    rows = make_lines()
    quoted = ['"a\nb' + row.replace(",", '",', 1) for row in rows[2000:4000]]
    content = make_csv(rows[:2000] + quoted) + "\r".join(rows[4000:])
    assert_fit_matches(slrfast.fit("x", "y", by="key", data=write_file(content)), rows)


@pytest.mark.parametrize("label", ["Total", ""])
@pytest.mark.parametrize("blank_line_count", [0, 20_000])
def test_closing_total_is_not_fitted(write_file, label, blank_line_count):
    rows = make_lines()
    _, _, x, y = zip(*(row.split(",") for row in rows), strict=True)
    total = f"{label},,{sum(map(float, x))},{sum(map(float, y))}"
    path = write_file(make_csv(rows) + "\n" * blank_line_count + total + "\n")
    if label:
        assert slrfast.fit("x", "y", data=path).n == ROW_COUNT
    else:
        with pytest.raises(ValueError, match="equals the column sums"):
            slrfast.fit("x", "y", data=path)


def test_nan_in_total_is_an_empty_cell(write_file):
    rows = make_lines()
    total = sum(float(row.split(",")[3]) for row in rows)
    fit = slrfast.fit("x", "y", data=write_file(make_csv([*rows, f"Total,,NaN,{total}"])))
    assert (fit.n, fit.n_missing) == (ROW_COUNT, 0)


@pytest.mark.parametrize("extra_line", ["", ",,,"])
def test_short_lines_respect_cell_limit(write_file, monkeypatch, extra_line):
    sizes = []

    def read_csv(*arguments):
        frame = original_read_csv(*arguments)
        sizes.append(frame.height * frame.width)
        return frame

    monkeypatch.setattr(split, "read_csv", read_csv)
    monkeypatch.setattr(split, "_MAX_BLOCK_CELLS", 2000)
    rows = make_lines()
    spaced = [*rows[:4000], *[extra_line] * 20_000, *rows[4000:]]
    assert_fit_matches(slrfast.fit("x", "y", by="key", data=write_file(make_csv(spaced))), rows)
    assert 0 < max(sizes) <= 2000
    with pytest.raises(ValueError, match="line 26002, column 'x': 'oops'"):
        slrfast.fit("x", "y", data=write_file(make_csv([*spaced, "a,1,oops,2"])))


def test_wide_table_is_not_prefetched(write_file, monkeypatch):
    threads = set()

    def read_csv(*arguments):
        threads.add(threading.current_thread())
        return original_read_csv(*arguments)

    monkeypatch.setattr(split, "read_csv", read_csv)
    monkeypatch.setattr(split, "_MAX_PREFETCH_WIDTH", 3)
    rows = ['"' + row.replace(",", '",', 1) for row in make_lines()]
    assert_fit_matches(slrfast.fit("x", "y", by="key", data=write_file(make_csv(rows))), rows)
    assert threads == {threading.current_thread()}


@pytest.mark.skipif(os.name == "nt", reason="an open file cannot be replaced")
def test_file_replaced_during_read_gives_original_rows(write_file, monkeypatch):
    monkeypatch.setattr("slrfast._sources.files.streams._SMALL_TABLE_CELLS", 1)
    path = write_file(make_csv(make_lines()))
    tables = scan(path).tables(build_column_specs(x=("x",), y=("y",)))
    first = next(tables)
    write_file(make_csv(make_lines()[:9]), "new.csv").replace(path)
    assert sum(len(table.columns["x"]) for table in [first, *tables]) == ROW_COUNT
