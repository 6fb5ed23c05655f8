"""Errors from the library must name the command's flags, not Python parameters."""

import pytest

import slrfast
from slrfast._cli.arguments import format_error


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-x price --frequencies price", "--frequencies (column 'price') is not an integer"),
        ("-x price --frequencies price", "use --weights"),
        ("-x price --sep ab", "--sep must be"),
        ("-x price --strip 1", "--strip must be"),
        ("-x price --encoding nosuch", "--encoding must"),
        ("-x price --skip-lines 0", "(--skip-lines) must be"),
        ("-x day --date-format nosuch", "--date-format must"),
        ("-x day --date-format %Y%Z", "--date-format must not have %Z"),
        ("-x price --by site --by site", "--by must name each column once"),
        ("-x price --robust HAC --lags 999", "--lags must be less than"),
        ("-x price --time-unit h", "--time-unit h applies to dates"),
        ("-x price --time-unit h", "omit --time-unit"),
    ],
)
def test_fit_error_names_the_flag(cli, sales, flags, expected):
    assert expected in cli.run_failing("fit", "sales.csv", "-y", "a", *flags.split())


def test_advice_for_repeated_times_works_as_printed(cli):
    rows = (f"2030-01-{10 + row // 3},{row * row % 7},{row % 3}\n" for row in range(30))
    cli.write_file("panel.csv", "day,y,site\n" + "".join(rows))
    arguments = "fit", "panel.csv", "-x", "day", "-y", "y"
    message = cli.run_failing(*arguments, "--robust", "HAC")
    for expected_text in ("with --by", "--cluster instead of --robust", "times= (Python only)"):
        assert expected_text in message
    assert len(cli.run_json(*arguments, "--robust", "HAC", "--by", "site")) == 3
    assert cli.run_json(*arguments, "--cluster", "site")[0]["n"] == 30


def test_merge_error_names_the_flag(cli):
    slrfast.Moments().update([1, 2], [1, 3]).save("ungrouped.npz")
    slrfast.Moments().update([1, 2], [1, 3], by=[7, 7]).save("grouped.npz")
    assert "groups (--by)" in cli.run_failing("merge", "ungrouped.npz", "grouped.npz")
    assert "--compare needs at least 2 groups" in cli.run_failing(
        "merge", "grouped.npz", "--compare"
    )
    assert "--by must name each key once" in cli.run_failing(
        "merge", "grouped.npz", *["--by", "group"] * 2
    )


@pytest.mark.parametrize(
    "message",
    [
        "the fit's file has no column 'use by= date'",
        """no column "it's by=, weights must" here""",
        "kind=red/by=/a.csv, line 2: bad row",
        "--predict weights=50: x is dose",
        "give sep=':' (--sep :)",
    ],
)
def test_user_text_is_not_rewritten(message):
    assert format_error(ValueError(message)) == message


def test_unknown_function_error_lists_supported_functions(cli):
    assert "log2(col)" in cli.run_failing("fit", "data.csv", "-x", "exp(immunized)")
