"""Total rows are skipped if they equal the column sums. Other summary rows raise ValueError."""

import gzip
import random
import re

import numpy as np
import pytest

import slrfast
from slrfast._sources.files import header, inputs, totals

ROWS = "a,1,81/b,2,74/c,3,43/d,5,29/e,8,17"
EXPECTED = {"x": [1, 2, 3, 5, 8], "y": [81, 74, 43, 29, 17]}


def make_csv(rows, header="n,x,y"):
    return f"{header}/{rows}/".replace("/", "\n")


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize(
    "rows",
    [
        f"{ROWS}/Total,19,244",
        f"{ROWS}//Gesamtergebnis,19,244/Source: the register, 2020",
        f"{ROWS}/Итого,19,244",
        f"{ROWS}/,Total,244",
        f"{ROWS}/Total,,244",
        f"Total,19,244/{ROWS}",
        f"Total,19,244/{ROWS}/Total,19,244",
        "a,1,81/b,2,74/c,3,43/Total,19,244/d,5,29/e,8,17",
        "a,1,81/b,2,74/c,3,43/Total,6,198/d,5,29/e,8,17/Total,13,46/Total,19,244",
        "a,1,81/b,2,74/Total,3,155/c,3,43/d,5,29/e,8,17",
        "a,1,81/b,2,74/c,3,43//d,5,29/e,8,17/Subtotal,13,46",
        "a,1,81/N Total,1,81/b,2,74/c,3,43/d,5,29/e,8,17/S Total,18,163/Grand Total,19,244",
        "Sum N,6,198/a,1,81/b,2,74/c,3,43/Sum S,13,46/d,5,29/e,8,17",
        "Total,19,244/Total N,6,198/Total p,3,155/a,1,81/b,2,74/Total q,3,43/c,3,43"
        "/Total S,13,46/Total r,13,46/d,5,29/e,8,17",
        "a,1,81/p Total,1,81/N Total,1,81/b,2,74/c,3,43/q Total,5,117/d,5,29/e,8,17"
        "/r Total,13,46/S Total,18,163/Grand Total,19,244",
        "a,1,81/Total Care,2,74/c,3,43/N Total,6,198/Total Care,5,29/e,8,17/S Total,13,46",
    ],
)
def test_totals_matching_column_sums_are_skipped(read_columns, rows):
    assert read_columns(make_csv(rows)) == EXPECTED


@pytest.mark.parametrize(
    "rows",
    [
        "a,12,31/b,25,47/A Total,37,78/c,0,0/d,0,0/C Total,0,0/e,3,4/f,5,6/E Total,8,10",
        "a,12,31/b,25,47/Total,37,78/c,0,0/Total,0,0/e,3,4/f,5,6/Total,8,10",
        "a,12,31/b,25,47/A Total,37,78/c,5,9/C Total,5,9/D Total,5,9/E Total,5,9",
    ],
)
def test_subtotals_of_zeros_or_of_one_row_are_skipped(read_columns, rows):
    expected = [int(row.split(",")[1]) for row in rows.split("/") if "Total" not in row]
    assert read_columns(make_csv(rows))["x"] == expected


def test_rounded_total_is_skipped(read_columns):
    assert read_columns(make_csv("a,1.3,10.3/b,1.3,20.3/c,2.3,40.3/Total,5.0,71.0"))["x"] == [
        1.3,
        1.3,
        2.3,
    ]


def test_row_with_total_label_in_a_numeric_column_is_skipped(read_columns):
    text = make_csv("2030,1,10,81/2030,2,20,74/2030,Total,30,155/2031,1,5,9", "year,month,x,y")
    assert read_columns(text)["x"] == [10, 20, 5]


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize(
    ("rows", "skip_lines"),
    [
        # The summary row equals the column sum for x or for y, but not for both.
        (f"{ROWS}/Sum,3.8,244", "7"),
        ("a,1,81/b,2,74/c,3,43/Subtotal,2,198/d,5,29/e,8,17/Subtotal,6.5,46", "5,8"),
        ("a,1,81/b,2,74/c,3,43/Total,6,66/d,5,29/e,8,17/Total,13,23", "5,8"),
        # The first Total row equals the column sums, but the second Total row does not.
        ("a,1,81/b,2,74/Total,3,155/c,3,43/d,5,29/e,8,17/Total,16,70", "8"),
        # A first or last row is labelled as a total, but is not the sum of the other rows.
        (f"{ROWS}/Total,12,150", "7"),
        (f"{ROWS}/Grand Total,3.55,51.2", "7"),
        (f"Total,4,50/{ROWS}", "2"),
        (f"{ROWS}/Min,1,17/Max,8,81/Total,19,244", "7:"),
        (f"{ROWS}/Summe,20,300", "7"),
        (f"{ROWS}/Totals,20,300", "7"),
        ("a,1,81/b,2,74/c,3,43/N Total,2,66/d,5,29/e,8,17/S Total,6.5,23/Grand Total,4,9", "5,8:9"),
        # A first or last row equals the column sums, but is not labelled as a total.
        (f"{ROWS}/World,19,244", "7:"),
        (f"{ROWS}/,19,244", "7:"),
        (f"World,19,244/{ROWS}", "2"),
        # The trailing rows contain summary statistics, such as the mean or the minimum.
        (f"{ROWS}/Mean,3.8,48.8", "7:"),
        (f"{ROWS}/n,5,5/Min,1,17/Average,3.8,48.8/SD,2.8,28", "7:"),
        (f"{ROWS}/Total,19,244/Mean,3.8,48.8/Source: us", "7:"),
        (f"{ROWS}/Total,19,244/Max,8,81/Count,5,5", "8:"),
        (f"{ROWS}/,19,244/,3.8,48.8", "7:"),
        (f"{ROWS}//Lowest,1,17/Centre,3.8,48.8", "8:"),
    ],
)
def test_unproven_summaries_raise(read_columns, rows, skip_lines):
    with pytest.raises(ValueError, match=rf"--skip-lines {skip_lines}\).*--as-is"):
        read_columns(make_csv(rows))
    assert read_columns(make_csv(rows), skip_lines=skip_lines) == EXPECTED


@pytest.mark.parametrize(
    "rows",
    [
        "a,12,31/b,25,47/c,33,72/Total,70,50/d,141,80/e,90,20/f,15,50/Total,246,50",
        "a,12,31/b,25,47/c,33,72/N Total,70,50/d,141,80/e,90,20/f,15,50/S Total,246,50",
        "a,120,31/b,-55,47/c,33,72/Subtotal,98,50/d,141,80/e,-60,30/f,15,22/Subtotal,96,44",
    ],
)
def test_subtotal_with_one_sum_raises_below_the_data_maximum(read_columns, rows):
    with pytest.raises(ValueError, match=r"only one of x and y .*--skip-lines 5,9\)"):
        read_columns(make_csv(rows))


def test_subtotals_in_the_key_column_are_skipped(read_columns):
    rows = "a,12,31/b,25,47/Subtotal,37,78/a,33,72/b,41,80/Subtotal,74,152/Total,111,230"
    assert read_columns(make_csv(rows), keys=["n"])["n"] == ["a", "b", "a", "b"]


def test_total_with_an_invalid_weight_raises(write_file):
    rows = "a,12,31,1/b,25,47,2/c,33,72,1/Total,70,150,all/d,41,80,3"
    path = write_file(make_csv(rows, "n,x,y,w"))
    with pytest.raises(ValueError, match=r"line 5, column 'w': 'all'.*--na-values all"):
        slrfast.fit("x", "y", weights="w", data=path)
    assert slrfast.fit("x", "y", weights="w", data=slrfast.scan(path, na_values="all")).n == 4


def test_total_over_unlabelled_subtotals_advises_no_lines(read_columns):
    rows = "East,37,78/a,12,31/b,25,47/West,74,152/c,33,72/d,41,80/Grand Total,111,230"
    with pytest.raises(ValueError, match=r"line 8: .* some are subtotals; [^\d]*$"):
        read_columns(make_csv(rows))


@pytest.mark.parametrize("rows", ["a,1,2/b,3,3/Total,4,5/c,5,1", "a,3,4/b,5,5/Sum,8,9/c,6,9"])
def test_single_total_of_short_numbers_raises(read_columns, rows):
    with pytest.raises(ValueError, match=r"line 4: .* chance"):
        read_columns(make_csv(rows))


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize(
    "text",
    [
        make_csv("A,1990,7/Total Recall,1990,7/B,1995,6/C,1999,9"),
        make_csv("a,1,0/b,2,0/Total Care,3,0/d,4,4/e,5,6"),
        make_csv("a,1,0/b,0,1/Total,1,1/c,1,1"),
        make_csv("a,1,81/Total,7,7/b,2,74/c,3,43/Total,5,117"),
        make_csv("a,61,3,1/b,70,4,0/Total,55,9,1/c,48,2,0/d,66,5,1", "n,x,y,flag"),
        make_csv("a,1,3/b,3,5/Average,2,4/c,3,7/d,1,2/e,4,4"),
        make_csv(f"{ROWS}/N,5,5"),
        make_csv("a,1,1/b,5,2/c,4,4/Totals,6,3"),
        make_csv("a,1,70/b,2,50/c,4,20/Total,7,16/d,9,69/Total,5,78"),
        make_csv(f"{ROWS}/Sparkle Total,5,1"),
        make_csv("0,0/5,10/10,20/15,30/20,40/50,100", "x,y"),
    ],
)
def test_other_rows_are_data(read_columns, text):
    assert len(read_columns(text)["x"]) == text.count("\n") - 1


def test_clean_tables_lose_no_rows_and_rarely_raise(write_file):
    words = [*header.TOTAL_WORDS, *totals.MEAN_WORDS, "N", "Count", "Min", "SD", "# 1", "Total"]
    table_count, error_count = 600, 0
    for seed in range(table_count):
        rng = random.Random(seed)
        categories = [word.title() for word in rng.sample(words, rng.randint(1, 3))]
        categories += rng.sample(["Partial", "Good", "Oslo"], rng.randint(1, 3))
        x, y = rng.choices([(0, 1), (1, 5), (0, 9), (0, 20), (1, 100)], k=2)
        rows = [
            f"{rng.choice(categories)},{rng.randint(*x)},{rng.randint(*y)},{rng.randint(0, 1)}"
            for _ in range(rng.choice([4, 5, 6, 8, 10, 15, 30, 100]))
        ]
        path = write_file(make_csv("/".join(rows), "n,x,y,flag"))
        try:
            assert slrfast.Moments().update("x", "y", data=path).n == len(rows), seed
        except ValueError:
            error_count += 1
    assert error_count < table_count / 100


@pytest.fixture
def long_rows(monkeypatch):
    """Reduce the read block size, and return 12,000 rows that span many blocks."""
    monkeypatch.setattr(inputs, "FIRST_BLOCK_BYTES", 5000)
    monkeypatch.setattr(inputs, "BLOCK_BYTES", 10_000)
    return [("a", index % 17, index % 23) for index in range(12_000)]


def make_total(label, rows):
    return label, sum(row[1] for row in rows), sum(row[2] for row in rows)


def format_rows(rows):
    return make_csv("/".join("{},{},{}".format(*row) for row in rows))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(("index", "covered"), [(0, 12_000), (8000, 8000), (12_000, 12_000)])
def test_total_of_many_blocks_is_skipped(write_file, long_rows, compress, index, covered):
    rows = [*long_rows[:index], make_total("Total", long_rows[:covered]), *long_rows[index:]]
    source = slrfast.scan(write_file(compress(format_rows(rows).encode())))
    assert slrfast.fit("x", "y", data=source).n == len(long_rows)
    assert source.left_out == [f"{source.paths[0]}, line {index + 2}: summary"]


@pytest.mark.parametrize("step", [1, -1], ids=["below", "above"])
@pytest.mark.parametrize("has_unique_labels", [False, True])
def test_nested_subtotals_across_blocks_are_skipped(
    read_columns, long_rows, step, has_unique_labels
):
    def add_totals(rows, sizes):
        parts = [rows]
        if sizes:
            starts = range(0, len(rows), sizes[0])
            parts = [add_totals(rows[start : start + sizes[0]], sizes[1:]) for start in starts]
        label = f"Total {next(numbers)}" if has_unique_labels else "Total"
        return [*(row for part in parts for row in part), make_total(label, rows)]

    numbers = iter(range(10**6))
    rows = add_totals(long_rows, [3000, 30])[::step]
    assert read_columns(format_rows(rows))["y"] == [row[2] for row in long_rows[::step]]


def test_first_total_beyond_the_buffer_limit_raises(read_columns, long_rows, monkeypatch):
    monkeypatch.setattr(totals, "_MAX_BUFFER_BYTES", 20_000)
    with pytest.raises(ValueError, match=r"line 2: .*--skip-lines 2\)"):
        read_columns(format_rows([make_total("Total", long_rows), *long_rows]))


def test_leading_subtotals_beyond_the_buffer_limit_raise(read_columns, long_rows, monkeypatch):
    monkeypatch.setattr(totals, "_MAX_BUFFER_BYTES", 20_000)
    sections = [long_rows[start : start + 50] for start in range(0, len(long_rows), 50)]
    rows = [row for section in sections for row in (make_total("Total", section), *section)]
    with pytest.raises(ValueError, match="line 2: totals that precede their rows"):
        read_columns(format_rows(rows))


def test_table_total_far_from_both_ends_raises(read_columns, long_rows):
    rows = [*long_rows[:8000], make_total("Total", long_rows), *long_rows[8000:]]
    with pytest.raises(ValueError, match=r"--skip-lines 8002\)"):
        read_columns(format_rows(rows))


def test_last_total_under_leading_subtotals_is_skipped(read_columns):
    rows = "Sum N,6,198/a,1,81/b,2,74/c,3,43/Sum S,13,46/d,5,29/e,8,17/Grand Total,19,244"
    assert read_columns(make_csv(rows)) == EXPECTED


def test_subtotals_after_an_unproven_subtotal_raise(read_columns):
    rows = "a,1,81/b,2,74/N Total,50,70/c,30,43/d,50,29/e,80,17/S Total,160,89"
    with pytest.raises(ValueError, match=r"--skip-lines 4,8\)"):
        read_columns(make_csv(rows))


def test_subtotals_of_short_numbers_are_never_fitted(read_columns):
    error_count = 0
    for seed in range(20):
        rng, rows, expected = random.Random(seed), [], []
        for section in range(20):
            labels = [f"Total Care {section}-{index}" for index in range(rng.choice([2, 3, 6, 25]))]
            data = [(rng.choice([s, "a"]), rng.randint(1, 9), rng.randint(1, 9)) for s in labels]
            expected += [row[2] for row in data]
            rows += [*data, make_total(f"Area {section} Total", data)]
        step = rng.choice([1, -1])
        try:
            assert read_columns(format_rows(rows[::step]))["y"] == expected[::step], seed
        except ValueError:
            error_count += 1
    assert error_count < 5


def test_late_failure_of_a_proven_label_raises(read_columns, long_rows):
    rows = [*long_rows[:50], make_total("Total", long_rows[:50]), *long_rows[50:]]
    rows.insert(9000, ("Total", 5, 5))
    with pytest.raises(ValueError, match=r"line 9002: .* unlike an earlier row"):
        read_columns(format_rows(rows))


@pytest.mark.parametrize("label", ["Total", "Total Care {}"])
def test_large_category_is_data(read_columns, long_rows, label):
    is_labelled = np.random.default_rng(0).random(len(long_rows)) < 0.5
    rows = [
        (label.format(index) if is_labelled[index] else name, x + 50, y + 50)
        for index, (name, x, y) in enumerate(long_rows)
    ]
    assert len(read_columns(format_rows(rows))["x"]) == len(rows)


@pytest.mark.parametrize("step", [1, -1], ids=["below", "above"])
def test_subtotals_among_many_distinct_labels_are_skipped(read_columns, step):
    rng, rows, data = random.Random(0), [], []
    for section in range(100):
        indexes = range(rng.choice([2, 3, 40]))
        labels = [rng.choice([f"Total Care {section}-{index}", "a"]) for index in indexes]
        members = [(label, rng.randint(1, 9000), rng.randint(1, 9000)) for label in labels]
        data += members
        rows += [*members, make_total(f"Area {section} Total", members)]
    assert read_columns(format_rows(rows[::step]))["y"] == [row[2] for row in data[::step]]


def test_skip_advice_applies_to_one_of_many_files(read_columns, write_file):
    texts = [ROWS, ROWS, f"{ROWS}/,19,244/,3.8,48.8"]
    with pytest.raises(ValueError, match=re.escape("2.csv, line 7") + ".* this file alone"):
        read_columns(
            [write_file(make_csv(text), f"{number}.csv") for number, text in enumerate(texts)]
        )


def test_partial_sum_of_two_rows_is_rejected_after_a_proven_total(read_columns):
    first_section = "a,26,153\nb,148,177\nc,197,55\nA Total,371,385\n"
    with pytest.raises(ValueError, match=r"line 8: .* only one of x and y"):
        read_columns(f"k,x,y\n{first_section}d,14,108\ne,110,33\nB Total,124,142\n")
