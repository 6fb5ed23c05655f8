"""Parsing of generated files with non-data rows and cells, and the options that errors suggest."""

import ast
import json
import random
import re

import pytest
from support.helpers import build_column_specs

import slrfast
from slrfast._sources.files import inputs
from slrfast._sources.files.options import parse_ranges

OPTION = re.compile(r"""(\w+)=(None|True|False|\[.*?\]|".*?") \(--""")


def follow_advice(read_columns, source, **options):
    """Retry `read_columns` until it succeeds, adding the first option that each error suggests."""
    for _ in range(6):
        try:
            return read_columns(source, **options)
        except ValueError as error:
            name, value = OPTION.search(str(error)).groups()
            options[name] = ast.literal_eval(value)
    pytest.fail("the advice does not converge")


def make_total(label, rows):
    return [label, *(round(sum(row[index] for row in rows), 2) for index in (1, 2))]


def generate_file(seed, may_be_ambiguous):
    """Return the text of a table with random features, and its expected columns."""
    rng = random.Random(seed)
    sep = rng.choice(",;\t")
    sizes = [rng.choice([3, 5, 20, 150]) for _ in range(rng.randint(1, 4))]
    groups = [
        [[f"item {g}-{i}", rng.randint(20, 90), rng.randint(1001, 9000) / 100] for i in range(n)]
        for g, n in enumerate(sizes)
    ]
    rows = [row for group in groups for row in group]
    ambiguities = ["", "code", "world", "second table", "flag", "ditto", "statistics"]
    ambiguity = rng.choice(ambiguities) if may_be_ambiguous else ""
    if rng.random() < 0.3:
        rng.choice(rows)[0] = rng.choice(["Sparkle Total", "# of visits", "########"])
    head = [["name", "x", "y"], *rng.choice([[], [["", "mg", "ml"]], [["10s", "8n", "8n"]]])]
    totals = rng.choice(["", "first", "last", "above sections", "below sections"])
    totals = "" if ambiguity in ("world", "code", "statistics") else totals
    lines = [*rng.choice([[], [["A title"], []], [["% a comment"]]]), *head]
    lines += [make_total("Total", rows)] if totals == "first" else []
    for number, group in enumerate(groups):
        subtotal = make_total(f"Totals for area {number}", group)
        lines += rng.choice([[], head, [["# a comment"]], [[]]]) if number else []
        lines += [subtotal] * (totals == "above sections") + group
        lines += [subtotal] * (totals == "below sections")
    if totals in ("last", "below sections"):
        lines += [make_total("Grand total", rows), *rng.choice([[], [["Source: the register"]]])]
    expected = {"x": [row[1] for row in rows], "y": [row[2] for row in rows]}
    match ambiguity:
        case "code":
            index = rng.randrange(len(rows))
            rows[index][2], expected["y"][index] = rng.choice([-999, -99.99, 99999, 1e20]), None
        case "world":
            lines.append(make_total("World", rows))
        case "statistics":
            means = [round(total / len(rows), 3) for total in make_total("", rows)[1:]]
            lines += [["n", len(rows), len(rows)], ["Mean", *means], ["Spread", 1.5, 2.5]]
        case "second table":
            lines += [[], ["By year"], head[0], ["2031", 30, 4]]
        case "flag":
            rows[-1][1] = f"{rows[-1][1]} p"
        case "ditto":
            rows[1][0] = rows[2][0] = '"'
    template = rng.choice(["{}", "${}"] + ["{}%"] * (ambiguity not in ("code", "statistics")))

    def format_cell(cell):
        if not isinstance(cell, float):
            return str(cell)
        return template.format(cell).replace(".", "," if sep == ";" else ".")

    return "".join(sep.join(map(format_cell, line)) + "\n" for line in lines), expected


@pytest.fixture
def vary_block_size(monkeypatch, seed):
    if seed % 2:
        monkeypatch.setattr(inputs, "FIRST_BLOCK_LINES", 40)
        monkeypatch.setattr(inputs, "FIRST_BLOCK_BYTES", 700)
        monkeypatch.setattr(inputs, "BLOCK_BYTES", 700)
        monkeypatch.setattr("slrfast._sources.files.totals._MIN_BUFFER_ROWS", 40)


@pytest.mark.usefixtures("vary_block_size")
@pytest.mark.parametrize("seed", range(80))
def test_generated_file_gives_its_rows(read_columns, write_file, seed):
    text, expected = generate_file(seed, may_be_ambiguous=True)
    assert follow_advice(read_columns, write_file(text)) == expected


@pytest.mark.parametrize("seed", range(3))
def test_many_generated_files_give_their_rows(read_columns, write_file, seed):
    files = [generate_file(1000 * seed + i, may_be_ambiguous=False) for i in range(1000, 1040)]
    files = [(text, rows) for text, rows in files if not re.search(r"\d%", text)]
    files.sort(key=lambda file: file[0][:12])  # Adjacent files can then be batched.
    paths = [write_file(text, f"{number}.csv") for number, (text, _) in enumerate(files)]
    assert read_columns(paths) == {
        name: [v for _, rows in files for v in rows[name]] for name in "xy"
    }


@pytest.mark.usefixtures("vary_block_size")
@pytest.mark.parametrize("seed", range(60))
def test_used_missing_and_reported_lines_add_up(write_file, seed):
    text, expected = generate_file(seed, may_be_ambiguous=False)
    lines, sep = text.splitlines(), re.search(r"name(.)x", text)[1]
    items = [index for index, line in enumerate(lines) if line.startswith("item")]
    lines.insert(random.Random(seed).choice(items[1:]), f"no values{sep}NA{sep}")
    fit = slrfast.fit("x", "y", data=write_file("\n".join(lines)))
    ranges = re.findall(r"data\.csv, lines? ([\d,:]+): \w+", str(fit))
    reported = [line for text in ranges for span in parse_ranges(text) for line in span]
    assert (fit.n, fit.n_missing) == (len(expected["x"]), 1)
    assert len(set(reported)) == len(reported)
    assert not any(lines[line - 1].startswith("item") for line in reported)
    assert 1 + fit.n + fit.n_missing + len(reported) == len(list(filter(None, lines)))


def test_every_route_reports_skipped_lines(write_file):
    text = "Title\nx,y\nmg,ml\n1,2\n2,5\n3,6\n4,9\n"
    # Files 1 and 2 are read as one batch.
    paths = [write_file(text, f"{number}.csv") for number in range(3)]
    entries = [f"  {p}, line {end}" for p in paths for end in ("1: preamble", "3: head")]
    fit = slrfast.fit("x", "y", data=paths)
    for result in (
        fit,
        fit.robust("x", "y", data=paths),
        slrfast.fit("x", "y", data=iter(paths)),
        slrfast.rolling("x", "y", 3, data=paths),
        slrfast.Moments().update("x", "y", data=paths).fit(),
    ):
        assert str(result).endswith("\n".join(["\n\nLeft out:", *entries]))


def test_lines_beyond_the_report_limit_are_counted(write_file):
    source = slrfast.scan(write_file("x,y\n" + "".join(f"{i},1\n# note\n" for i in range(80))))
    slrfast.fit("x", "y", data=source)
    assert source.left_out[1:] == ["and 30 more lines"]


def test_as_is_skips_only_blank_lines(read_columns):
    text = "n,x,y\n#a,1,2\n\nb,2,-999\nTotal,3,-997\nSource: us\n"
    assert read_columns(text, as_is=True) == {"x": [1, 2, 3, None], "y": [2, -999, -997, None]}
    for line in ("mg,ml", "x,y", "# note", "Total,5"):
        with pytest.raises(ValueError, match="line 3, column 'x'"):
            read_columns(f"x,y\n1,2\n{line}\n1,2\n", as_is=True)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("x,y\nmg,ml\n1,2\n# note\n2,3\n3,-999\nSource: us\n", 3),
        ("x,y\n20301231,2\n20310101,3\n20310102,-999\n", 3),
        ("n,x,y\n,mg,ml\na,10,20\nb,20,30\nSubtotal,30,50\nc,5,5\nTotal,9,9\n", 4),
    ],
)
def test_as_is_advice_keeps_the_other_rules(read_columns, text, count):
    with pytest.raises(ValueError, match="as_is") as error:
        read_columns(text)
    advice = str(error.value)[str(error.value).index("as_is") :]
    options = {name: ast.literal_eval(value) for name, value in OPTION.findall(advice)}
    x = read_columns(text, **options)["x"]
    assert len(x) == count
    assert 20301231 not in x


@pytest.mark.parametrize(
    "text",
    [
        "x,y\n1,2\n2,5\n4;8\n5;9\n",
        "x,y\n1,2\n1,5,2\n3,4\n",
        "x,y\n1,2\n2 b,5\n3,4\n",
        "x;y\n1.5;2\n2,5;5\n3;4\n",
    ],
)
def test_no_skip_advice_for_rows_with_values(read_columns, text):
    with pytest.raises(ValueError, match="line") as error:
        read_columns(text)
    assert "skip_lines" not in str(error.value)


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize(
    ("cells", "is_code"),
    [
        ([5, -200, 9, 7, -200], True),
        ([-888, -888, -3, 40.5], True),
        ([5, -200, 9, 7], False),
        ([5, -200, 300, -200], False),
        ([-1, 1, -1, 1], False),
        ([-1, 0, 1, -1], False),
        ([-200, -200, 5, 9, -201], False),
    ],
)
def test_repeated_negative_minimum_is_missing_only_if_it_is_a_code(read_columns, cells, is_code):
    text = "x,y\n" + "".join(f"1,{cell}\n" for cell in cells)
    expected = [None if is_code and cell == min(cells) else cell for cell in cells]
    assert follow_advice(read_columns, text)["y"] == expected
    assert read_columns(text, as_is=True)["y"] == cells


@pytest.mark.parametrize(
    ("cells", "codes"),
    [
        ([1, 2, -9.99], ["-9.99"]),
        ([1, 50, -99, 9999, -9999], ["-99", "9999", "-9999"]),
        ([1, 2, 9.969209968386869e36], ["9.969209968386869e+36"]),
        ([1, 2, -99.9899979], ["-99.9899979"]),
        ([-50, 50, -99], []),
        ([1, 20, 99], []),
    ],
)
def test_missing_value_codes_raise_with_advice(read_columns, cells, codes):
    text = "x,y\n" + "".join(f"1,{cell}\n" for cell in cells)
    if codes:
        with pytest.raises(ValueError, match=r"line 4, column 'y'.*--na-values.*--as-is"):
            read_columns(text)
    expected = [None if str(cell) in codes else cell for cell in cells]
    assert follow_advice(read_columns, text)["y"] == expected


def test_sentinel_error_reports_line_in_batched_file(read_columns, write_file):
    text = "x,y\n1,5\n2,6\n3,7\n4,8\n"
    paths = [write_file(text + "9,-999\n" * (number == 3), f"{number}.csv") for number in range(6)]
    with pytest.raises(ValueError, match=r"3\.csv, line 6.* missing-value code"):
        read_columns(paths)


@pytest.mark.usefixtures("any_block_size")
def test_skip_lines_omits_the_listed_lines(read_columns):
    text = "old,table\n" * 1500 + "x,y\n1,2\n9,oops\n3,4\n5,6\nrubbish,1,2,3\n"
    assert read_columns(text, skip_lines=":1500, 1503,1505:") == {"x": [1, 3], "y": [2, 4]}
    with pytest.raises(ValueError, match=r"line 1503, .*--skip-lines 1:1500,1503,1506\b"):
        read_columns(text, skip_lines=[*range(1, 1501), 1506])


@pytest.mark.parametrize(
    "options",
    [{"skip_lines": bad} for bad in ("0", "3:2", "2-4", "1 2", "1,,2", 3)]
    + [{"strip": "-"}, {"quote": "'"}, {"as_is": "yes"}],
)
def test_invalid_options_are_rejected(write_file, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        slrfast.scan(write_file("x,y\n"), **options)


def test_explicit_quote_allows_multiline_cell(read_columns):
    assert read_columns('x,y,n\n1,2,"a\n5,5,b"\n', quote='"') == {"x": [1], "y": [2]}


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize("cells", [["1.250"] * 40 + ["950"], ["950"] * 40 + ["1.250"]])
def test_later_rows_that_contradict_decimal_point_raise(read_columns, cells):
    text = "x\ty\n" + "".join(f"1\t{cell}\n" for cell in cells)
    with pytest.raises(ValueError, match="thousands point"):
        read_columns(text)
    assert set(read_columns(text, decimal=",")["y"]) == {950, 1250}


@pytest.mark.parametrize("cells", [["$1", "€2"], ["12%", "15%", "0.5"], ["1", "2", "3", "4%"]])
def test_mixed_units_raise(read_columns, cells):
    with pytest.raises(ValueError, match=rf"line {len(cells) + 1}, column 'y'"):
        read_columns("x,y\n" + "".join(f"1,{cell}\n" for cell in cells))


@pytest.mark.parametrize("cell", ["2 b", "y", "1 2", "Source 2020"])
def test_no_marker_advice_for_numbers_or_names(read_columns, cell):
    with pytest.raises(ValueError, match="line 3") as error:
        read_columns(f"x,y\n1,2\n{cell},3\n4,5\n")
    assert "--na-values" not in str(error.value)


@pytest.mark.parametrize(
    ("cells", "date_format", "seconds"),
    [(["100:00:00.5", "-1:00:00"], None, [360_000.5, -3600]), (["75:30"], "%M:%S", [4530])],
)
def test_durations_are_parsed(read_columns, cells, date_format, seconds):
    text = "x,y\n" + "".join(f"{cell},1\n" for cell in cells)
    assert [
        duration.total_seconds() for duration in read_columns(text, date_format=date_format)["x"]
    ] == seconds


def test_positions_select_columns_unless_header_is_ambiguous(read_columns):
    assert read_columns("a,b,b\nmg,ml,ml\n7,2,3\n1,5,3\n", "1", "3") == {"1": [7, 1], "3": [3, 3]}
    with pytest.raises(ValueError, match="could be column names or data"):
        read_columns("a,b\n1,2\n3,4\n", "1", "2")
    assert read_columns("a,b\n1,2\n3,4\n", "1", "2", header=False) == {"1": [1, 3], "2": [2, 4]}
    assert read_columns("a,1,b\n7,8,9\n", "1", "b") == {"1": [8], "b": [9]}


def test_missing_first_row_is_data(write_file, read_frames):
    (frame,) = read_frames(
        slrfast.scan(write_file("n,x,y\na,,\nb,1,2\n")), build_column_specs(x=("x",), y=("y",))
    )
    assert frame.rows() == [(None, None), (1, 2)]


@pytest.mark.parametrize("directory", ["rows", "untidy"])
def test_reference_files_raise_or_give_expected_fit(reference_dir, directory):
    cases = json.loads((reference_dir / directory / "expected.json").read_text())
    for name, case in cases.items():
        path = reference_dir / directory / name
        flags = dict(zip(case["args"][::2], case["args"][1::2], strict=True))

        def fit_file(path, flags=flags, **options):
            source = slrfast.scan(path, date_format=flags.get("--date-format"), **options)
            unit = flags.get("--time-unit")
            return slrfast.fit(flags["-x"], flags["-y"], data=source, time_unit=unit)

        if case.get("error"):
            with pytest.raises(ValueError, match=r"line \d"):
                fit_file(path)
            continue
        # The error suggests both decimal separators.
        if case.get("may_ask_for") == ["--decimal", ","]:
            fit = fit_file(path, decimal=",")
        else:
            fit = follow_advice(fit_file, path) if "may_ask_for" in case else fit_file(path)
        assert (name, fit.n, fit.slope) == (name, case["n"], pytest.approx(case["slope"]))


def test_flagged_row_after_total_raises(read_columns):
    with pytest.raises(ValueError, match=r"line 5, column 'y': '4 p' has a flag"):
        read_columns("x,y\n1,2\n2,3\nTotal,5\n3,4 p\n")


def test_header_of_years_is_recognized(read_columns):
    text = "n,2019,2020\na,1,81\nb,2,74\n"
    assert read_columns(text, "2", "3")["3"] == [81, 74]
    text += "\nn,2021,2022\nz,100,4\n"
    with pytest.raises(ValueError, match="line 5: another table"):
        read_columns(text, "2019", "2020")
    assert read_columns(text, "2019", "2020", skip_lines="5:")["2020"] == [81, 74]


def test_second_table_under_comments_is_rejected(read_columns):
    text = "x,y\n1,81\n2,74\n\n# Start date: 20230101\nx,y\n0,500\n"
    with pytest.raises(ValueError, match="line 5: another table"):
        read_columns(text)
    assert follow_advice(read_columns, text) == {"x": [1, 2], "y": [81, 74]}


@pytest.mark.parametrize("step", [1, -1])
def test_mixed_percentages_and_fractions_raise(read_columns, write_file, step):
    cells = ["81%", "74%", "0.43", "0.29"][::step]
    paths = [write_file(f"x,y\n1,{cell}\n", f"{number}.csv") for number, cell in enumerate(cells)]
    with pytest.raises(ValueError, match="one unit in all files"):
        read_columns(paths)


def test_currency_dash_is_zero(read_columns):
    assert read_columns("x,y\n1, $81.00 \n2, $-   \n3,-\n")["y"] == [81, 0, None]


@pytest.mark.parametrize(
    ("rows", "advice"),
    [
        ("1,900/2,1.2K", "a multiplier or a limit, convert"),
        ("998,2/999,3/1000,5/1002,999", "also drops that number from column 'x'"),
        ("900,2/950,3/999,5/970,999", "remove it from the file, because it is data in column 'x'"),
    ],
)
def test_advice_states_its_limits(read_columns, rows, advice):
    with pytest.raises(ValueError, match=advice):
        read_columns(f"x,y/{rows}/".replace("/", "\n"))


def test_unnamed_last_column_requires_no_header_option(read_columns):
    text = "x\ty\n1\t81\tA\n2\t74\tA\n"
    with pytest.raises(ValueError, match="--no-header"):
        read_columns(text)
    assert read_columns(text, "1", "2", header=False) == {"1": [1, 2], "2": [81, 74]}


def test_decimals_are_not_row_names(read_columns):
    with pytest.raises(ValueError, match="--no-header"):
        read_columns("x y\n1.5 81 0.1\n2.5 74 0.2\n")


def test_euro_point_is_ambiguous_in_csv(read_columns):
    with pytest.raises(ValueError, match="thousands point"):
        read_columns("x,y\n1,1.200 €\n2,950 €\n")


def test_row_names_with_empty_last_column_do_not_shift_columns(read_columns):
    assert read_columns("x,y,z\na,1,81,\nb,2,74,\n") == {"x": [1, 2], "y": [81, 74]}


@pytest.mark.parametrize("note", ["```\n", "\nSource: the shops\n# end\nSee the site"])
@pytest.mark.parametrize("file_count", [1, 5])
def test_footer_is_not_counted_as_missing_row(read_columns, write_file, note, file_count):
    paths = [
        write_file(f"shop,x,y\na,1,2\nb,4,3\nc,,\n{note}", f"{n}.csv") for n in range(file_count)
    ]
    assert read_columns(paths) == {"x": [1, 4, None] * file_count, "y": [2, 3, None] * file_count}
    assert read_columns(paths, keys=["shop"])["shop"] == list("abc") * file_count


def test_function_of_compact_dates_advises_as_is(write_file):
    path = write_file("x,y\n20240130,1\n20240131,2\n20240201,3\n")
    with pytest.raises(
        ValueError, match=r"log\(x\) requires numbers.* give as_is=True \(--as-is\)$"
    ):
        slrfast.fit("log(x)", "y", data=path)
    assert slrfast.fit("log(x)", "y", data=slrfast.scan(path, as_is=True)).n == 3


@pytest.mark.parametrize("row_count", [2, 500])
@pytest.mark.parametrize(
    "row", ["d;4;$7", "d;4;7%", "d;4;7 €", "d\t4\t$7", "d;4;NA", "d|NA|7", "d;$4;$7", "d 4 $7"]
)
def test_rows_with_another_separator_are_rejected(read_columns, row, row_count):
    with pytest.raises(ValueError, match=r"line 5: .* does not have the table's separator"):
        read_columns("n,x,y\na,1,$2\nb,2,$3\nc,3,$5\n" + f"{row}\n" * row_count)


@pytest.mark.parametrize("cell", ["#DIV/0!", "#VALUE!", "ERR", "Err:502"])
def test_spreadsheet_errors_are_not_units_or_notes(read_columns, cell):
    rows = "b,1,2\nc,2,3\nd,3,5\n"
    with pytest.raises(ValueError, match="line 2, column 'x'"):
        read_columns(f"n,x,y\na,{cell},\n{rows}")
    with pytest.raises(ValueError, match="line 5, column 'x'"):
        read_columns(f"n,x,y\n{rows}" + f"e,{cell},{cell}\n" * 30)


def test_na_values_is_not_advised_for_a_column_without_values(read_columns):
    text = "x,y,b\n1,2,true\n2,3,false\n3,5,true\n"
    for options in ({"where": "b = 1"}, {"y": "b"}):
        with pytest.raises(ValueError, match="'true' is not a number") as error:
            read_columns(text, **options)
        assert "--na-values" not in str(error.value)


@pytest.mark.parametrize("arguments", [{"x": 1}, {"y": 2}, {"weights": 2.0}, {"by": 3}])
def test_column_name_must_be_a_string(write_file, arguments):
    path = write_file("x,y,k\n3,6,a\n4,8,a\n5,10,a\n")
    with pytest.raises(TypeError, match=f"{next(iter(arguments))} must be a column name"):
        slrfast.fit(**{"x": "x", "y": "y"} | arguments, data=path)
    assert slrfast.fit("1", "2", data=path).slope == 2
