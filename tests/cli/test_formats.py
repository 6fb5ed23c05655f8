import csv
import datetime
import io
import json

import numpy as np
import pytest

pytest.importorskip("polars")

import polars as pl

from slrfast._cli import outputs


class FakeTerminal(io.BytesIO):
    def isatty(self):
        return True


def write_to_string(write, columns, file_type=io.BytesIO):
    file = file_type()
    write(file, columns, {})
    return file.getvalue().decode()


def make_object_array(*keys):
    return np.array(keys, dtype=object)


def test_floats_round_trip_in_order_across_batches():
    values = np.random.default_rng(0).standard_normal(45_000) * np.logspace(-300, 300, 45_000)
    fits = json.loads(write_to_string(outputs.write_json, {"slope": values}))
    assert [fit["slope"] for fit in fits] == values.tolist()
    _, *cells = write_to_string(outputs.write_csv, {"slope": values}).splitlines()
    assert list(map(float, cells)) == values.tolist()


@pytest.mark.parametrize("subcommand", ["fit", "ladder"])
def test_output_extension_selects_the_format(cli, subcommand):
    slopes = [row["slope"] for row in cli.run_json(subcommand, "data.csv")]
    for name, read_table in (
        ("a.CSV", pl.read_csv),
        ("a.json", pl.read_json),
        ("a.parquet", pl.read_parquet),
    ):
        cli.run_successfully(subcommand, "data.csv", "-o", name)
        assert read_table(name)["slope"].to_list() == slopes
    for flags in (["-o", "a.txt"], ["-o", "a.csv", "--format", "text"]):
        cli.run_successfully(subcommand, "data.csv", *flags)
        assert (cli.directory / flags[1]).read_text() == cli.run_successfully(
            subcommand, "data.csv"
        )


def test_parquet_has_unescaped_keys_and_native_dates(cli):
    cli.write_file("d.csv", "g,t,y\n=a,2024-01-01,0\n=a,2024-01-02,24\nb,2024-01-01,1\n")
    flags = "-x t -y y --by g --predict 2024-01-03 2024-01-01T06 --format parquet -o out"
    cli.run_successfully("fit", "d.csv", *flags.split())
    day, timestamp = datetime.datetime(2024, 1, 3), datetime.datetime(2024, 1, 1, 6)
    assert pl.read_parquet("out").select("g", "x", "estimate").rows() == [
        ("=a", day, 48),
        ("=a", timestamp, 6),
        ("b", day, None),
        ("b", timestamp, None),
    ]


def test_json_writes_non_finite_values_as_null():
    text = write_to_string(outputs.write_json, {"t": np.array([np.nan, np.inf, -np.inf])})
    assert json.loads(text) == [{"t": None}] * 3


def test_json_preserves_key_types():
    columns = {
        "id": make_object_array(2**64 - 1, None),
        "flag": make_object_array(True, None),
        "day": np.array(["2024-02-29", "NaT"], dtype="M8[s]"),
        "code": make_object_array("007", None),
    }
    assert json.loads(write_to_string(outputs.write_json, columns)) == [
        {"id": 2**64 - 1, "flag": True, "day": "2024-02-29", "code": "007"},
        dict.fromkeys(columns),
    ]


def test_csv_escapes_spreadsheet_formulas():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\tx"]
    non_formulas = ["-5", "+1.5", "a=b", 'two\nlines, "quoted"']
    text = write_to_string(
        outputs.write_csv, {"=name": make_object_array(*formulas, *non_formulas)}
    )
    cells = [cell for (cell,) in csv.reader(io.StringIO(text))]
    assert cells == [f"'{formula}" for formula in ["=name", *formulas]] + non_formulas


def test_control_characters_are_escaped_on_a_terminal():
    key = "\x1b[2J\x7f\x9b\u202e"
    columns = {key: make_object_array(key)}
    json_text = write_to_string(outputs.write_json, columns, FakeTerminal)
    assert json.loads(json_text) == [{key: key}]
    assert (
        (json_text + write_to_string(outputs.write_csv, columns, FakeTerminal))
        .replace("\n", "")
        .isprintable()
    )


@pytest.mark.parametrize("subcommand", ["fit", "ladder"])
def test_skipped_lines_go_to_stderr_unless_the_format_is_text(cli, subcommand):
    cli.write_file("t.csv", "x,y\n1,2\n2,5\n3,6\nTotal,13\n")
    status, stdout, stderr = cli.run(subcommand, "t.csv", "--format", "json")
    assert (status, stderr) == (0, "slrfast: left out: t.csv, line 5: summary\n")
    assert json.loads(stdout)
    status, stdout, stderr = cli.run(subcommand, "t.csv")
    assert (status, stderr, stdout.count("t.csv, line 5")) == (0, "", 1)


def test_skipped_lines_go_to_stderr_if_the_state_is_only_saved(cli):
    cli.write_file("t.csv", "x,y\n1,2\n# moved\n1,5\n")
    status, _, stderr = cli.run("fit", "t.csv", "--save", "state.npz")
    assert status == 0
    assert "slrfast: left out: t.csv, line 3: comment\n" in stderr
