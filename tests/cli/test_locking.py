"""Concurrent runs that save to one state file."""

import contextlib
import os
import subprocess
import sys

import pytest

import slrfast
from slrfast._util.atomic_write import lock_file

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX links and pipes")


def save_rows(path, row_count):
    slrfast.Moments().update(range(row_count), range(row_count)).save(path)


def test_concurrent_merges_lose_no_update(subprocess_cli):
    save_rows(subprocess_cli.directory / "total.npz", 2)
    (subprocess_cli.directory / "link.npz").symlink_to("total.npz")
    with contextlib.ExitStack() as stack:
        processes = []
        for row_count, total_path in ((4, "total.npz"), (8, "link.npz"), (16, "./total.npz")):
            save_rows(subprocess_cli.directory / f"{row_count}.npz", row_count)
            process = subprocess_cli.start(
                "merge", total_path, f"{row_count}.npz", "--save", total_path
            )
            processes.append(stack.enter_context(process))
        assert [process.wait(timeout=120) for process in processes] == [0, 0, 0]
    assert slrfast.Moments.load(subprocess_cli.directory / "total.npz").n == 30
    assert not list(subprocess_cli.directory.glob(".*"))


@pytest.mark.parametrize(
    ("arguments", "expected_rows"), [("merge total.npz today.npz", 12), ("fit data.csv", 20)]
)
def test_run_waits_for_the_lock_holder(subprocess_cli, arguments, expected_rows):
    total_path = subprocess_cli.directory / "total.npz"
    save_rows(total_path, 2)
    save_rows(subprocess_cli.directory / "today.npz", 4)
    with lock_file(total_path):
        process = subprocess_cli.start(*arguments.split(), "--save", "total.npz")
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(timeout=2)
        save_rows(total_path, 8)
    process.communicate(timeout=120)
    assert (process.returncode, slrfast.Moments.load(total_path).n) == (0, expected_rows)


def test_killed_run_leaves_no_stale_lock(subprocess_cli):
    save_rows(subprocess_cli.directory / "total.npz", 2)
    save_rows(subprocess_cli.directory / "today.npz", 4)
    os.mkfifo(subprocess_cli.directory / "pipe")
    # open() blocks until the subprocess holds the lock and opens the pipe as a state file.
    with (
        subprocess_cli.start("merge", "total.npz", "pipe", "--save", "total.npz") as process,
        (subprocess_cli.directory / "pipe").open("wb"),
    ):
        assert (subprocess_cli.directory / ".total.npz.lock").exists()
        process.kill()
    (fit,) = subprocess_cli.run_json("merge", "total.npz", "today.npz", "--save", "total.npz")
    assert fit["n"] == 6
    assert not list(subprocess_cli.directory.glob(".*"))
