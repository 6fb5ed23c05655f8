"""Files with titles, units, totals and notes, read by the command."""

import json

import pytest

CSV_TEXT = "Title\nx,y\nmg,ml\n1,2\n# moved\n2,5\n3,6\n4,9\nTotal,22\nSource: us\n"
KIND_BY_LINE = {1: "preamble", 3: "head", 5: "comment", 9: "summary", 10: "footer"}
SKIPPED_LINE_MESSAGES = [
    f"standard input, line {line}: {kind}" for line, kind in KIND_BY_LINE.items()
]


@pytest.mark.parametrize("directory", ["rows", "untidy"])
def test_reference_files_give_the_expected_fit_or_error(cli, reference_dir, directory):
    cases = json.loads((reference_dir / directory / "expected.json").read_text())
    for name, case in cases.items():
        arguments = ["fit", reference_dir / directory / name, *case["args"]]
        if case.get("error"):
            assert ", line " in cli.run_failing(*arguments)
            continue
        option = case.get("may_ask_for", [])
        status, _, error = cli.run(*arguments)
        if status:
            assert option and option[0] in error
        (fit,) = cli.run_json(*arguments, *(option if status else []))
        assert (name, fit["n"], fit["slope"]) == (name, case["n"], pytest.approx(case["slope"]))


@pytest.mark.parametrize("arguments", [["fit", "--robust", "HC0"], ["ladder"]])
def test_text_report_lists_skipped_lines_once(subprocess_cli, arguments):
    report = subprocess_cli.run_successfully(*arguments, "-", text=CSV_TEXT)
    assert report.endswith(
        "\nLeft out:\n" + "".join(f"  {entry}\n" for entry in SKIPPED_LINE_MESSAGES)
    )
    assert report.count("Left out:") == 1


def test_other_formats_list_skipped_lines_on_stderr(subprocess_cli):
    status, _, error = subprocess_cli.run("fit", "-", "--format", "csv", text=CSV_TEXT)
    assert (status, error) == (
        0,
        "".join(f"slrfast: left out: {entry}\n" for entry in SKIPPED_LINE_MESSAGES),
    )


def test_as_is_flag_keeps_the_total_row(cli):
    cli.write_file("t.csv", "n,x,y\na,1,2\nb,2,5\nTotal,3,7\n")
    arguments = "fit", "t.csv", "-x", "x", "-y", "y"
    assert [cli.run_json(*arguments, *flags)[0]["n"] for flags in ([], ["--as-is"])] == [2, 3]


def test_unknown_function_error_lists_functions(cli):
    error = cli.run_failing("fit", "data.csv", "-x", "exp(immunized)", "-y", "mortality")
    assert "log2(col)" in error
