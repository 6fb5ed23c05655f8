import numpy as np
import pytest

import slrfast

pl = pytest.importorskip("polars")


def run_inverse(cli, flags, file="sales.csv"):
    (fit,) = cli.run_json("fit", file, *flags.split())
    return fit["inverse"]


def test_inverse_of_transformed_y_requires_a_scale(cli, sales):
    arguments = "fit", "sales.csv", "-x", "price", "-y", "log(a)", "--inverse", "12"
    assert "--inverse a=12" in cli.run_failing(*arguments)
    assert "one series at a time" in cli.run_failing(*arguments, "-y", "b")
    expected = slrfast.fit("price", "log(a)", data=sales).inverse([np.log(12), 2.5]).estimate
    points = run_inverse(cli, "-x price -y log(a) --inverse a=12 log(a)=2.5")
    assert [point["at"] for point in points] == ["a=12", "log(a)=2.5"]
    assert [point["estimate"] for point in points] == pytest.approx(expected)


def test_weighted_inverse_requires_predict_weight(cli, sales):
    flags = "-x price -y a -w count --inverse 12"
    assert "--predict-weight" in cli.run_failing("fit", "sales.csv", *flags.split())
    fit = slrfast.fit("price", "a", data=sales, weights="count")
    for extra_flags, expected in (
        ("--predict-weight 4 --level 0.8", fit.inverse(12, weights=4, level=0.8)),
        ("--replicates mean --predict 1 --predict-weight 4", fit.inverse(12, replicates=None)),
        ("--replicates mean --robust HC3", fit.robust(data=sales).inverse(12, replicates=None)),
    ):
        assert run_inverse(cli, f"{flags} {extra_flags}")[0]["high"] == pytest.approx(expected.high)


def test_inverse_returns_dates_or_counts_of_the_time_unit(cli):
    days = np.arange(4)
    table = {
        "day": np.datetime64("2030-01-01") + days.astype("m8[D]"),
        "age": days * np.timedelta64(86400000, "ms"),
    }
    pl.DataFrame(table | {"y": 2 * days}).write_parquet("t.parquet")
    assert run_inverse(cli, "-x day -y y --inverse 20", "t.parquet")[0]["estimate"] == "2030-01-11"
    assert (
        run_inverse(cli, "-x age -y y --inverse 20 --time-unit h", "t.parquet")[0]["estimate"]
        == 240
    )
    cli.run_successfully(
        "fit", "t.parquet", "-x", "day", "-y", "y", "--inverse", "21", "-o", "o.parquet"
    )
    assert str(pl.read_parquet("o.parquet")["estimate"][0]) == "2030-01-11 12:00:00"
