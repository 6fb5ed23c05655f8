"""The --predict flag with a transformed x column."""

import math
import re
import shlex

import pytest

DOSES_CSV = "dose,y\n1,1\n10,3\n100,5\n1000,7\n"  # The rows satisfy y = 1 + 2 log10(dose).


@pytest.mark.parametrize("arguments", ["fit doses.csv -x log10(dose)", "merge state.npz"])
def test_point_without_a_scale_is_rejected_with_valid_advice(cli, arguments):
    cli.run_successfully(
        "fit", cli.write_file("doses.csv", DOSES_CSV), "-x", "log10(dose)", "--save", "state.npz"
    )
    message = cli.run_failing(*arguments.split(), "--predict", "50")
    log_scale_flags, raw_scale_flags = map(
        shlex.split, re.search("; pass (.*), or (.*) if x was", message).groups()
    )
    (fit,) = cli.run_json(*arguments.split(), *raw_scale_flags, *log_scale_flags)
    assert [(point["at"], point["x"], point["estimate"]) for point in fit["predictions"]] == [
        ("dose=50", pytest.approx(math.log10(50)), pytest.approx(1 + 2 * math.log10(50))),
        ("log10(dose)=50", 50, pytest.approx(101)),
    ]
    assert cli.run_successfully(*arguments.split(), *raw_scale_flags).splitlines()[-1].split()[
        :2
    ] == [
        "dose=50",
        "4.39794",
    ]


@pytest.mark.parametrize(
    ("x", "point", "expected"),
    [("log2(dose)", "dose=8", 3), ("log1p(dose)", "dose=1", math.log(2))],
)
def test_log2_and_log1p_transform_the_point(cli, x, point, expected):
    cli.write_file("d.csv", DOSES_CSV)
    (fit,) = cli.run_json("fit", "d.csv", "-x", x, "--predict", point)
    assert fit["predictions"][0]["x"] == pytest.approx(expected)
    (fit,) = cli.run_json("fit", "d.csv", "-y", x, "--inverse", point)
    assert fit["inverse"][0]["y"] == pytest.approx(expected)


def test_predict_accepts_each_scale_of_a_nested_transformation(cli):
    points = ["Dose=100", "log10( dose )=2", "log10(dose)^2=4"]
    (fit,) = cli.run_json(
        "fit", cli.write_file("d.csv", DOSES_CSV), "-x", "log10(dose)^2", "--predict", *points
    )
    assert [point["x"] for point in fit["predictions"]] == [4, 4, 4]


@pytest.mark.parametrize(
    ("x", "point", "expected_message"),
    [
        ("log(dose)", "dose=0", "no finite value"),
        ("1/dose", "dose=0", "no finite value"),
        ("log(dose)", "dose=2030-01-01", "not dates"),
        ("log(dose)", "log10(dose)=1", "x is log(dose)"),
        ("dose", "log(dose)=1", "x is dose"),
    ],
)
def test_point_with_an_invalid_scale_or_value_is_rejected(cli, x, point, expected_message):
    assert expected_message in cli.run_failing(
        "fit", cli.write_file("d.csv", DOSES_CSV), "-x", x, "--predict", point
    )


def test_column_named_like_a_transformation_needs_no_scale(cli):
    cli.write_file("d.csv", "log(dose),y\n1,2\n2,4\n3,6\n")
    (fit,) = cli.run_json("fit", "d.csv", "--predict", "5", "log(dose)=6")
    assert [point["estimate"] for point in fit["predictions"]] == [10, 12]
    assert "x is log(dose)" in cli.run_failing("fit", "d.csv", "--predict", "dose=5")
