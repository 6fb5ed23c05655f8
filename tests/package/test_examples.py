"""The scripts in examples/ run, and recover the parameters of their simulated data."""

import re
import runpy
import sys

import pytest
from support.helpers import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    def run_example(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run_example


def extract_numbers(pattern, text):
    return [float(number.replace(",", "")) for number in re.findall(pattern, text)]


def test_every_script_has_a_test():
    for script in EXAMPLES.glob("*.py"):
        assert any(name.startswith(f"test_{script.stem}_example") for name in globals()), script


def test_stream_example_recovers_the_slope(run_example):
    stdout = run_example("stream", "100000")
    assert stdout.startswith("100,000 rows")
    assert extract_numbers(r"slope ([\d.]+),", stdout) == pytest.approx([2], abs=0.05)
