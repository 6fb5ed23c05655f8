"""Benchmarks of whole processes: the `slrfast` command and equivalent Python scripts."""

import compileall
import importlib.machinery
import importlib.util
import json
import os
import pkgutil
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

import slrfast
from bench.comparison import Candidate
from bench.results import Run
from bench.timing import Call
from slrfast import _kernel as kernel

STATSMODELS_SCRIPT = """
import sys
import pandas as pd
from statsmodels.regression.linear_model import OLS
rows = pd.read_csv(sys.argv[1])
result = OLS(rows.y, rows.assign(one=1.0)[["one", "x"]]).fit()
print(result.params.x, result.params.one, result.bse.x)
"""


@cache
def copy_installed_package(run: Run) -> Path:
    """Return a directory that contains the package as a wheel would install it.

    An editable install runs the build tool at every import, which would distort the timing.
    """
    package = run.directory / "installed" / "slrfast"
    shutil.copytree(Path(slrfast.__file__).parent, package)
    for parent, directory in ((slrfast, package), (kernel, package / "_kernel")):
        for module in pkgutil.iter_modules(parent.__path__, f"{parent.__name__}."):
            origin = Path(importlib.util.find_spec(module.name).origin or "")
            if origin.name.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)):
                target = directory / kernel.ISA if origin.parent.name == kernel.ISA else directory
                target.mkdir(exist_ok=True)
                shutil.copy(origin, target)
    compileall.compile_dir(package, quiet=1)
    return package.parent


def run_python(run: Run, *arguments: Any) -> str:
    """Run Python on the installed copy, without the editable import hook, and return stdout."""
    path = os.pathsep.join([str(copy_installed_package(run)), *sys.path])
    return subprocess.run(
        [sys.executable, "-S", "-P", *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout


def prepare_command(run: Run, *arguments: Any) -> Call:
    """Return a call that runs `slrfast` with `arguments` and parses its single fit."""
    copy_installed_package(run)

    def run_command() -> tuple:
        (fit,) = json.loads(run_python(run, "-m", "slrfast", *arguments, "--format", "json"))
        return fit["slope"], fit["intercept"], fit["slope_stderr"]

    return run_command


def prepare_fit_command(run: Run, path: Path) -> Call:
    return prepare_command(run, "fit", path, "-x", "x", "-y", "y")


def prepare_script(
    run: Run, *paths: Path, source: str = STATSMODELS_SCRIPT, tools: str = "pandas and statsmodels"
) -> Candidate:
    def run_script() -> list[float]:
        return [float(field) for field in run_python(run, "-c", source, *paths).split()]

    return Candidate(f"a {tools} script", run_script)
