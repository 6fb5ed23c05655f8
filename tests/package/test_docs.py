"""The examples in the manual run, and every public name is documented."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest
from support.helpers import ROOT

import slrfast

CODE_BLOCK_PATTERN = re.compile(
    r"^```(python|console)\n(.*?)^```(?:\n\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL
)
COMMAND_PATTERN = re.compile(r"^\$ (slrfast\b(?:.*\\\n)*.*)", re.MULTILINE)
OPTIONAL_MODULES = {
    "dask",
    "distributed",
    "duckdb",
    "matplotlib",
    "pandas",
    "polars",
    "pyarrow",
    "sklearn",
    "tqdm",
    "xarray",
}
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if CODE_BLOCK_PATTERN.search(page.read_text(encoding="utf-8"))
]


@pytest.fixture
def _example_directory(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.setenv("MPLBACKEND", "agg")
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


def run_command(command):
    process = subprocess.run(
        command,
        shell=True,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert process.returncode == 0, f"{command}\n{process.stderr}"


@pytest.mark.usefixtures("_example_directory")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_examples_run(page, capsys):
    """A `text` block directly after a `python` block is its expected stdout."""
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in CODE_BLOCK_PATTERN.finditer(text):
        language, code, expected_output = block.groups()
        if language == "console":
            for command in COMMAND_PATTERN.findall(code):
                run_command(command)
            continue
        # Leading newlines make the line numbers of a traceback match those of `page`.
        padding = "\n" * text.count("\n", 0, block.start(2))
        capsys.readouterr()
        try:
            exec(compile(padding + code, page, "exec"), namespace)
        except ModuleNotFoundError as error:
            if error.name in OPTIONAL_MODULES:
                pytest.skip(f"needs {error.name}")
            raise
        if expected_output is not None:
            assert capsys.readouterr().out == expected_output


def get_public_members():
    names = {name: getattr(slrfast, name) for name in slrfast.__all__ if name != "__version__"}
    for public_class in (slrfast.Fit, slrfast.Moments):
        members = (name for name in dir(public_class) if not name.startswith("_"))
        names |= {
            f"{public_class.__name__}.{name}": getattr(public_class, name) for name in members
        }
    return names


@pytest.mark.parametrize("name", get_public_members())
def test_public_name_is_documented(name):
    member = get_public_members()[name]
    assert member.__doc__
    assert member.__doc__ != type(member).__doc__
    if callable(member):
        assert ">>>" in member.__doc__, "the docstring has no example"


def test_every_public_name_is_in_the_api_reference():
    documented_names = re.findall(
        r"^::: slrfast\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE
    )
    assert set(slrfast.__all__) <= set(documented_names)
