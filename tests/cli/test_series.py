"""The command's output for several y columns and groups, in every output format."""

import datetime

import numpy as np
import pytest

import slrfast

pl = pytest.importorskip("polars")

TWO_SERIES_ARGUMENTS = ("fit", "sales.csv", "-x", "price", "-y", "b", "-y", "a")
READERS = {"json": pl.read_json, "csv": pl.read_csv, "parquet": pl.read_parquet}


@pytest.mark.parametrize("output_format", READERS)
def test_output_has_statistics_and_tests_per_group_and_series(cli, sales, output_format):
    fit = slrfast.fit("price", ["b", "a"], data=sales, by="site", frequencies="count")
    flags = f"--by site --frequencies count --compare --level 0.9 -o out.{output_format}"
    cli.run_successfully(*TWO_SERIES_ARGUMENTS, *flags.split())
    table = READERS[output_format](f"out.{output_format}")
    assert table.select("site", "series").rows() == [
        (site, series) for site in ("east", "west") for series in "ba"
    ]
    assert table["n"].sum() == 2 * sales["count"].sum()
    assert list(table["slope_low"]) == pytest.approx(fit.confint(level=0.9)[0].ravel())
    comparison = fit.compare()
    assert list(table["lines_statistic"]) == pytest.approx(np.tile(comparison.lines.statistic, 2))
    assert list(table["slopes_welch_df_denominator"][:2]) == pytest.approx(
        comparison.slopes_welch.df[1]
    )


@pytest.mark.parametrize("output_format", READERS)
def test_each_fit_is_inverted_at_each_y_value(cli, sales, output_format):
    fit = slrfast.fit("price", ["b", "a"], data=sales, by="site")
    cli.run_successfully(
        *TWO_SERIES_ARGUMENTS,
        *f"--by site --inverse 20 -1e1 --replicates 3 -o out.{output_format}".split(),
    )
    table = READERS[output_format](f"out.{output_format}")
    if output_format == "json":
        table = pl.DataFrame([point for row in table["inverse"] for point in row])
    expected = [
        single_fit.inverse(y, replicates=3).low
        for site in fit
        for single_fit in site
        for y in (20, -10)
    ]
    assert list(table["y"]) == [20, -10] * 4
    assert list(table["low"]) == pytest.approx(expected)


def test_text_report_includes_inverse_and_comparison(cli, sales):
    fit = slrfast.fit("price", ["b", "a"], data=sales, by="site")
    text = cli.run_successfully(
        *TWO_SERIES_ARGUMENTS, "--by", "site", "--compare", "--inverse", "20", "--predict", "3"
    )
    for section in (fit, "at price = 3", fit.inverse(20), fit.compare()):
        assert str(section) in text


def test_integer_keys_match_across_csv_and_parquet(cli, sales):
    fits = cli.run_json(
        "fit", "sales.csv", "sales.parquet", "-x", "price", "-y", "a", "--by", "month"
    )
    assert [(fit["month"], fit["n"]) for fit in fits] == [(month, 40) for month in range(1, 13)]


def test_keys_in_parquet_join_to_their_source(cli, sales):
    keyed_table = sales.with_columns(
        pl.col("site").cast(pl.Enum(["west", "east"])),
        pl.col("month").cast(pl.Int8),
        at=pl.lit(datetime.datetime(2030, 1, 1)).dt.replace_time_zone("Asia/Tokyo"),
    )
    keyed_table.write_parquet("keyed.parquet")
    flags = "-x price -y a -y b --by site --by month --by at --predict 1 -o out.parquet"
    cli.run_successfully("fit", "keyed.parquet", *flags.split())
    assert (
        keyed_table.join(pl.read_parquet("out.parquet"), on=["site", "month", "at"]).height == 480
    )


@pytest.mark.parametrize(
    ("group_flags", "expected_label"),
    [("", "b: y = "), ("--by site", "west, a: y = "), ("--by month", "12, a")],
)
def test_plot_draws_lines_for_few_fits_and_slopes_for_many(cli, sales, group_flags, expected_label):
    pytest.importorskip("matplotlib")
    cli.run_successfully(*TWO_SERIES_ARGUMENTS, *group_flags.split(), "--plot", "p.svg")
    svg = (cli.directory / "p.svg").read_text()
    assert expected_label in svg
    assert ("Slope, with its 95% interval" in svg) == ("month" in group_flags)
