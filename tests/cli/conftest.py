"""Fixtures that run the command, in a subprocess or in the test process."""

import gc
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from slrfast._cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"


class SubprocessRunner:
    """Runs the command as a subprocess whose working directory is `directory`."""

    def __init__(self, directory):
        self.directory = directory

    def start(self, *arguments, **popen_options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        argv = [sys.executable, "-W", "error", "-m", "slrfast", *map(str, arguments)]
        return subprocess.Popen(argv, cwd=self.directory, **pipes | popen_options)

    def run(self, *arguments, text="", **popen_options):
        """Return the exit status, stdout and stderr of a run with `text` as stdin."""
        with self.start(*arguments, **popen_options) as process:
            stdout, stderr = process.communicate(text.encode(), timeout=120)
        return process.returncode, (stdout or b"").decode(), (stderr or b"").decode()

    def run_successfully(self, *arguments, **options):
        """Assert success, with only notices of skipped lines on stderr, and return stdout."""
        status, stdout, stderr = self.run(*arguments, **options)
        assert status == 0, stderr
        assert all(line.startswith("slrfast: left out: ") for line in stderr.splitlines())
        return stdout

    def run_json(self, *arguments, **options):
        """Assert success with --format json, and return the parsed output."""
        stdout = self.run_successfully(*arguments, "--format", "json", **options)
        return json.loads(stdout, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))

    def run_failing(self, *arguments, **options):
        """Assert failure with a one-line error and empty stdout, and return stderr."""
        status, stdout, stderr = self.run(*arguments, **options)
        assert status in (1, 2)
        assert stdout == ""
        assert stderr.startswith("slrfast: error: ")
        assert stderr.count("\n") == 1
        return stderr

    def write_file(self, name, text):
        (self.directory / name).write_text(text, encoding="utf-8", newline="")
        return name

    def list_files(self):
        return sorted(path.name for path in self.directory.iterdir())


class InProcessRunner(SubprocessRunner):
    """Calls `main` directly, which is faster, for tests that need no pipe or signal."""

    def __init__(self, directory, capfd):
        super().__init__(directory)
        self._capfd = capfd

    def run(self, *arguments):
        handlers = {
            signal_number: signal.getsignal(signal_number)
            for signal_number in signal.Signals
            if signal_number.name in ("SIGINT", "SIGTERM", "SIGHUP")
        }
        gc_thresholds = gc.get_threshold()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as system_exit:
            status = system_exit.code
        finally:
            gc.unfreeze()
            gc.set_threshold(*gc_thresholds)
            for signal_number, handler in handlers.items():
                # getsignal returns None for a handler installed by native code, such as Polars.
                signal.signal(signal_number, signal.SIG_DFL if handler is None else handler)
        return status, *self._capfd.readouterr()


@pytest.fixture
def subprocess_cli(tmp_path):
    """A runner in a temporary directory that holds the immunization example as data.csv."""
    pytest.importorskip("polars")
    shutil.copy(EXAMPLES / "immunization.csv", tmp_path / "data.csv")
    return SubprocessRunner(tmp_path)


@pytest.fixture
def cli(subprocess_cli, capfd, monkeypatch):
    """An in-process runner in the same directory, which becomes the working directory."""
    monkeypatch.chdir(subprocess_cli.directory)
    return InProcessRunner(subprocess_cli.directory, capfd)


@pytest.fixture
def sales(cli):
    """A table with two responses and two keys, also written as sales.csv and sales.parquet."""
    pl = pytest.importorskip("polars")

    rng = np.random.default_rng(0)
    row, x = np.arange(240), rng.uniform(1, 9, 240)
    table = pl.DataFrame(
        {
            "price": x,
            "a": 5 + 2 * x + rng.normal(size=240),
            "b": 30 - x * (1 + row % 2) + rng.normal(size=240),
            "site": np.array(["east", "west"])[row % 2],
            "month": 12 - row // 20,
            "count": rng.integers(1, 5, 240),
            "day": np.datetime64("2030-01-01") + row.astype("m8[D]"),
        }
    )
    table.write_csv(cli.directory / "sales.csv")
    table.write_parquet(cli.directory / "sales.parquet")
    return table
