"""The --columns flag of `fit` and `merge`."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import slrfast

NAMES = ["slope_q", "n", "slope_low", "slope"]
FIT = "fit", "sales.parquet", "-x", "price", "-y", "a"


@pytest.mark.parametrize("extension", ["csv", "json", "parquet"])
def test_table_formats_match_to_polars_output(cli, sales, extension):
    flags = "--columns", *NAMES, "--level", 0.99, "-o", f"out.{extension}"
    expected = slrfast.fit("price", ["a", "b"], data=sales, by="site").to_polars(NAMES, level=0.99)
    read_table = getattr(pl, f"read_{extension}")
    for command in ((*FIT, "-y", "b", "--by", "site", "--save", "s.npz"), ("merge", "s.npz")):
        cli.run_successfully(*command, *flags)
        assert_frame_equal(read_table(f"out.{extension}"), expected, rel_tol=1e-12, abs_tol=0)


@pytest.mark.parametrize(
    "flags", [["n,slope,r2"], ["n,", "slope", "r2"], ["n", "--columns", "slope, r2"]]
)
def test_names_are_separated_by_commas_or_spaces(cli, flags):
    assert list(cli.run_json("fit", "data.csv", "--columns", *flags)[0]) == ["n", "slope", "r2"]


def test_text_of_one_fit_lists_the_selected_columns(cli):
    assert cli.run_successfully(
        "fit", "data.csv", "--columns", "n,slope,slope_low,slope_p"
    ).splitlines() == [
        "Linear regression of mortality on immunized",
        "",
        "With 95% confidence intervals:",
        " n    slope  slope_low  slope_p",
        "20 -2.13587   -2.95376 3.28e-05",
    ]


def test_truncated_text_adjusts_q_values_over_all_fits(cli):
    rng = np.random.default_rng(0)
    x, key = rng.normal(size=1000), np.arange(1000) % 100
    table = pl.DataFrame({"x": x, "y": rng.normal(size=1000) + x * (key == 0) * 3, "key": key})
    table.write_parquet("rows.parquet")
    flags = "-x", "x", "-y", "y", "--by", "key", "--columns", "slope_q"
    lines = cli.run_successfully("fit", "rows.parquet", *flags).splitlines()
    assert lines[2].split() == ["key", "slope_q"]
    assert "10 of 100 fits shown." in lines
    q_values = slrfast.fit("x", "y", data=table, by="key").slope_q
    for line in lines[3:8] + lines[9:14]:
        key_text, q_text = line.split()
        assert float(q_text) == pytest.approx(q_values[int(key_text)], rel=5e-3)


def test_other_flags_still_add_their_output(cli, sales):
    flags = "--by", "site", "--columns", "n", "--predict", 3, "--compare", "--level", 0.5
    first_record, _ = cli.run_json(*FIT, *flags)
    assert list(first_record)[:3] == ["site", "n", "slopes_statistic"]
    expected = slrfast.fit("price", "a", data=sales, by="site").mean_interval(3, level=0.5)
    assert first_record["predictions"][0]["mean_low"] == pytest.approx(expected.low[0], rel=1e-12)
    text = cli.run_successfully(*FIT, *flags)
    assert "Predictions, with 50% intervals" in text
    assert "slope_stderr" not in text
    diagnosis_text = cli.run_successfully(*FIT, "--columns", "aic", "--diagnose")
    assert "Durbin" in diagnosis_text
    assert "aic" in diagnosis_text


def test_robust_limits_match_the_library(cli, sales):
    (row,) = cli.run_json(*FIT, "--robust", "HC3", "--columns", "slope_low,slope_high")
    expected = slrfast.fit("price", "a", data=sales).robust(data=sales, kind="HC3").confint()
    assert tuple(row.values()) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "--columns", "slop"], "--columns must be among n, "),
        (["fit", "--columns", ","], "got ''"),
        (["merge", "--columns", "n", "--columns", "n"], "got 'n' twice"),
        (["fit", "--columns", "n", "--level", "0.9"], "--level 0.9 applies to no output"),
        (["ladder", "--columns", "n"], "unrecognized arguments: --columns"),
    ],
)
def test_invalid_flags_are_rejected_before_any_file_is_opened(cli, arguments, message):
    assert message in cli.run_failing(arguments[0], "absent.csv", *arguments[1:])
