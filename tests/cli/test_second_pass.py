import os
import re
import threading

import numpy as np
import pytest

import slrfast


@pytest.fixture
def example_arguments(subprocess_cli):
    return {"x": "immunized", "y": "mortality", "data": subprocess_cli.directory / "data.csv"}


def test_stdin_is_spooled_for_the_second_pass_and_the_spool_deleted(
    subprocess_cli, example_arguments
):
    spool_directory = subprocess_cli.directory / "spool"
    spool_directory.mkdir()
    run_options = {
        "text": example_arguments["data"].read_text(),
        "env": os.environ | {"TMPDIR": str(spool_directory)},
    }
    (fit,) = subprocess_cli.run_json("fit", "-", "--diagnose", "--predict", "10", **run_options)
    assert fit["durbin_watson"] == pytest.approx(2.6789119617502144)
    run_options["text"] += "1,oops\n"
    message = subprocess_cli.run_failing("fit", "-", "--robust", "HC3", **run_options)
    assert "standard input" in message
    assert str(spool_directory) not in message
    assert not list(spool_directory.iterdir())


def test_report_combines_robust_errors_and_diagnosis(subprocess_cli):
    text = subprocess_cli.run_successfully(
        "fit", "data.csv", "--robust", "hc3", "--diagnose", "--predict", "10"
    )
    assert "Robust standard errors: HC3." in text
    assert "-2.1359     0.3498" in text
    assert "-99.979 -16.579   0.067  20.849  89.776" in text
    assert "mean_low" in text
    assert "prediction_low" not in text


def test_robust_fit_uses_lags_weights_and_groups(subprocess_cli):
    rng = np.random.default_rng(0)
    data = dict(zip("xyw", rng.random((3, 40)), strict=True)) | {"g": np.repeat([1, 2], 20)}
    text = "x,y,w,g\n" + "".join(
        f"{x},{y},{w},{g}\n" for x, y, w, g in zip(*data.values(), strict=True)
    )
    flags = "-x x -y y -w w --by g --robust HAC --lags 5"
    arguments = {"x": "x", "y": "y", "data": data, "weights": "w", "by": "g"}
    expected = slrfast.fit(**arguments).robust(**arguments, kind="HAC", lags=5).slope_stderr
    fits = subprocess_cli.run_json("fit", "-", *flags.split(), text=text)
    assert [fit["slope_stderr"] for fit in fits] == pytest.approx(expected)


def test_plot_with_diagnostics_has_five_panels(subprocess_cli):
    pytest.importorskip("matplotlib")
    subprocess_cli.run_successfully(
        "fit", "data.csv", "--diagnose", "--plot", "checks.svg", "--level", "0.9"
    )
    svg = (subprocess_cli.directory / "checks.svg").read_text()
    assert svg.count('<g id="axes_') == 5
    assert "90% confidence band" in svg
    assert ".png" in subprocess_cli.run_failing("fit", "data.csv", "--plot", "picture.doc")


def test_ladder_text_and_json_match_the_library(subprocess_cli, example_arguments):
    expected = slrfast.ladder(**example_arguments)
    assert subprocess_cli.run_successfully("ladder", "data.csv") == f"{expected}\n"
    records = subprocess_cli.run_json("ladder", "-", text=example_arguments["data"].read_text())
    assert [record["loglik"] for record in records] == list(expected.to_dict()["loglik"])


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("--robust ar1", {"kind": "AR1"}),
        ("--robust HAC", {"kind": "HAC"}),
        ("--robust HAC --prewhiten", {"kind": "HAC", "prewhiten": True}),
        ("--robust HAC --no-prewhiten --lags 3", {"kind": "HAC", "prewhiten": False, "lags": 3}),
        ("--robust HC3 --df residual", {"kind": "HC3", "df": "residual"}),
        ("--cluster month", {"cluster": "month"}),
        ("--cluster month --robust CR1", {"cluster": "month", "kind": "CR1"}),
    ],
)
def test_robust_kind_matches_the_library(cli, sales, flags, keywords):
    fit = slrfast.fit("price", ["a", "b"], data=sales, by="site").robust(data=sales, **keywords)
    fits = cli.run_json("fit", "sales.csv", *f"-x price -y a -y b --by site {flags}".split())
    for name in ("slope_stderr", "slope_p"):
        expected = getattr(fit, name).ravel()
        assert [record[name] for record in fits] == pytest.approx(expected, rel=1e-9, abs=0)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize(
    "flags",
    ["--cluster month", "--robust AR1", "--robust HAC --diagnose", "--by site --plot p.svg"],
)
def test_named_pipe_matches_file_for_second_pass_flags(cli, sales, flags):
    if "--plot" in flags:
        pytest.importorskip("matplotlib")
    arguments = f"-x price -y a {flags}".split()
    os.mkfifo("pipe")
    write_to_pipe = (cli.directory / "pipe").write_text
    threading.Thread(target=write_to_pipe, args=[sales.write_csv()], daemon=True).start()
    assert cli.run_json("fit", "pipe", *arguments) == cli.run_json("fit", "sales.csv", *arguments)


@pytest.mark.parametrize(
    ("flags", "expected_label"),
    [
        ("-w 1/price^2", "at weight 1/price^2"),
        ("-w count --predict-weight 2", "at weight 2"),
        ("-w count", None),
    ],
)
def test_weighted_plot_has_a_prediction_band_only_for_known_weights(
    cli, sales, flags, expected_label
):
    pytest.importorskip("matplotlib")
    cli.run_successfully("fit", "sales.csv", *f"-x price -y a --plot p.svg {flags}".split())
    labels = re.findall("prediction band (.*) -->", (cli.directory / "p.svg").read_text())
    assert labels == ([expected_label] if expected_label else [])
