import csv
import io
import json
import os
from pathlib import Path

import numpy as np
import pytest

import slrfast

EXPECTED_SLOPE = -2.1358693607254398  # All expected values for the immunization data come from R.
SITES_CSV = (
    "site,x,y,w\nb,1,1,1\nb,2,3,2\nb,3,2,1\nb,4,5,3\n007,1,2,1\n007,2,1,1\n007,4,7,2\nc,1,1,1\n"
)
BY_SITE_ARGUMENTS = ("-", "-x", "x", "-y", "y", "--by", "site")


def test_two_column_file_needs_no_flags(subprocess_cli):
    lines = subprocess_cli.run_successfully("fit", "data.csv", "--predict", "10").splitlines()
    assert lines[0] == "Linear regression of mortality on immunized"
    assert "immunized    -2.1359     0.3893  -5.486 3.28e-05 ***" in lines
    assert "immunized   -2.95376 -1.31798" in lines
    assert lines[-1].split() == ["10", "202.958", "144.696", "261.220", "100.459", "305.456"]


def test_json_matches_to_dict_at_full_precision(subprocess_cli):
    fit = slrfast.fit("log(mortality)", "immunized", data=subprocess_cli.directory / "data.csv")
    expected = {name: np.ravel(values)[0] for name, values in fit.to_dict().items()}
    assert subprocess_cli.run_json("fit", "data.csv", "-x", "log(Mortality)") == [expected]


def test_level_and_no_intercept_flags_are_applied(subprocess_cli):
    (fit,) = subprocess_cli.run_json("fit", "data.csv", "--no-intercept", "--level", "0.99")
    assert (fit["intercept"], fit["intercept_p"], fit["conf_level"]) == (0, None, 0.99)
    assert [fit["slope_low"], fit["slope_high"]] == pytest.approx([-0.0794012736, 1.1315761199])


def test_multiple_files_and_stdin_are_concatenated(subprocess_cli):
    header, *rows = (subprocess_cli.directory / "data.csv").read_text().splitlines(keepends=True)
    subprocess_cli.write_file("part1.csv", "".join([header, *rows[:5]]))
    subprocess_cli.write_file("part2.csv", "".join([header, *rows[5:12]]))
    (fit,) = subprocess_cli.run_json("fit", "part*.csv", "-", text="".join([header, *rows[12:]]))
    assert (fit["n"], fit["slope"]) == (20, pytest.approx(EXPECTED_SLOPE))


def test_reader_flags_are_passed_to_scan(subprocess_cli):
    text = "é\t01/02/2024\t1,000\né\t02/02/2024\t-9e9\né\t03/02/2024\t2,000\n"
    (subprocess_cli.directory / "odd.txt").write_bytes(text.encode("cp1252"))
    flags = "--no-header -x 2 -y 3 --by 1 --sep tab --decimal , --encoding cp1252"
    flags += " --date-format %d/%m/%Y --na-values -9e9 --time-unit W"
    (fit,) = subprocess_cli.run_json("fit", "odd.txt", *flags.split())
    assert (fit["1"], fit["n_missing"], fit["slope"]) == ("é", 1, pytest.approx(3.5))


def test_each_group_is_predicted_at_each_point(subprocess_cli):
    stdout = subprocess_cli.run_successfully(
        "fit", *BY_SITE_ARGUMENTS, "--predict", "-1e1", "2.5", "--format", "csv", text=SITES_CSV
    )
    rows = list(csv.DictReader(io.StringIO(stdout)))
    assert [(row["site"], float(row["x"])) for row in rows] == [
        (site, x) for site in ("007", "b", "c") for x in (-10, 2.5)
    ]
    expected = slrfast.fit([1, 2, 3, 4], [1, 3, 2, 5]).prediction_interval(-10)
    assert float(rows[2]["prediction_low"]) == pytest.approx(expected.low)
    assert rows[-1]["estimate"] == ""


def test_weighted_prediction_interval_requires_predict_weight(subprocess_cli):
    arguments = ("fit", *BY_SITE_ARGUMENTS, "-w", "w", "--predict", "3")
    expected = slrfast.fit([1, 2, 3, 4], [1, 3, 2, 5], weights=[1, 2, 1, 3])
    text = subprocess_cli.run_successfully(*arguments, text=SITES_CSV)
    assert f"{expected.mean_interval(3).low:.5g}" in text
    assert "prediction_low" not in text
    assert "--predict-weight" in text
    (point,) = subprocess_cli.run_json(*arguments, "--predict-weight", "4", text=SITES_CSV)[1][
        "predictions"
    ]
    assert point["prediction_low"] == pytest.approx(expected.prediction_interval(3, weights=4).low)


def test_predict_accepts_iso_dates(subprocess_cli):
    subprocess_cli.write_file("days.csv", "day,y\n2024-01-01,0\n2024-01-02,24\n2024-01-04,72\n")
    (fit,) = subprocess_cli.run_json(
        "fit", "days.csv", "--predict", "2025", "2024-01-01T12:00+02:00"
    )
    assert [(point["x"], point["estimate"]) for point in fit["predictions"]] == [
        ("2025-01-01", pytest.approx(366 * 24)),
        ("2024-01-01T10:00:00", pytest.approx(10)),
    ]
    assert "day holds dates" in subprocess_cli.run_failing("fit", "days.csv", "--predict", "1.5")


def test_key_that_collides_with_a_statistic_is_prefixed(subprocess_cli):
    text = SITES_CSV.replace("site", "estimate")
    arguments = ("-", "-x", "x", "-y", "y", "--by", "estimate", "--predict", "1")
    assert subprocess_cli.run_json("fit", *arguments, text=text)[0]["key_estimate"] == "007"


def test_narrow_intervals_are_printed_with_enough_digits(subprocess_cli):
    text = "x,y\n" + "".join(f"{i},{1.7e9 + i + i % 3 / 100}\n" for i in range(30))
    *_, intercept, slope = subprocess_cli.run_successfully("fit", "-", text=text).splitlines()
    for line, true_value in ((intercept, 1.7e9 + 0.01), (slope, 1)):
        low, high = map(float, line.split()[1:])
        assert low < true_value < high


@pytest.mark.parametrize(
    "name", ["co2_mm_mlo.csv", "co2_annmean_mlo.txt", "gistemp.csv", "worldbank_fertility.csv"]
)
def test_reference_files_need_only_column_names(subprocess_cli, name):
    if not os.environ.get("SLRFAST_REFERENCE_DIR"):
        pytest.skip("SLRFAST_REFERENCE_DIR is not set")
    directory = Path(os.environ["SLRFAST_REFERENCE_DIR"]).resolve() / "files"
    expected = json.loads((directory / "expected.json").read_text())[name]
    (fit,) = subprocess_cli.run_json(
        "fit", directory / name, "-x", expected["x"], "-y", expected["y"]
    )
    for statistic in ("n", "slope", "intercept"):
        assert fit[statistic] == pytest.approx(expected[statistic], rel=1e-11)
