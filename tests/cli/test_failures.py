import contextlib
import errno
import itertools
import os
import signal
import subprocess
import sys

import pytest

import slrfast
from slrfast._cli.arguments import parse_arguments

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and devices")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("", "COMMAND"),
        ("fit", "FILE"),
        ("fit a.csv --level 95", "between 0 and 1"),
        ("fit a.csv --predict soon", "'soon'"),
        ("fit a.csv --predict nan", "'nan'"),
        ("fit a.csv --predict 2030-02-30", "'2030-02-30'"),
        ("fit a.csv --predict-weight 2", "needs --predict"),
        ("fit a.csv --predict-weight 2 --plot a.png --by g", "--plot of one line"),
        ("fit a.csv --lags 3", "--robust HAC"),
        ("fit a.csv --by g --diagnose", "--by"),
        ("merge a.npz --robust HC3", "--robust"),
        ("merge a.npz --rename x", "2 arguments"),
        ("merge a.npz --rename a b --rename c d", "only once"),
        ("fit a.csv --predict dose=", "must be a finite number or a date"),
        ("ladder a.csv -y a -y b", "only once"),
        ("fit a.csv -y a -y b", "-x is required"),
        ("fit a.csv -x x -y a -y a", "each column once"),
        ("fit a.csv -x x -y a -y b --diagnose", "several -y"),
        ("fit a.csv --compare", "--by"),
        ("fit a.csv --by g --compare --cluster c", "--compare"),
        ("fit a.csv --frequencies c -w w", "together"),
        ("fit a.csv --frequencies c --plot a.png", "--frequencies"),
        ("fit a.csv --frequencies c --cluster g", "--frequencies"),
        ("fit a.csv --robust AR1 --no-prewhiten", "--[no-]prewhiten applies to --robust HAC"),
        ("fit a.csv --robust HAC --prewhiten --no-prewhiten", "not allowed"),
        ("fit a.csv --robust CR1", "requires --cluster"),
        ("fit a.csv --robust HC3 --cluster c", "with --cluster, not 'HC3'"),
        ("fit a.csv --robust HC9", "--robust must be"),
        ("fit a.csv --robust HAC --lags -1", "--lags must be at least 0"),
        ("fit a.csv --cluster c --lags 1", "--lags applies to autocorrelated errors"),
        ("fit a.csv --by g --cluster g", "out of --by"),
        ("fit a.csv --df residual", "needs --robust"),
        ("fit a.csv --inverse 2030-01-01", "must be a finite number"),
        ("fit a.csv --replicates 2", "needs --inverse"),
        ("fit a.csv --inverse 1 --replicates 0", "positive integer"),
        ("fit a.csv --inverse 1 --robust HC3", "--replicates mean"),
        ("fit a.csv --inverse 1 --replicates mean --predict-weight 2", "new observations"),
        ("fit a.csv --inverse 1 --predict 1 -o a.parquet", "--format json"),
        ("merge a.npz --total --by g", "--by"),
        ("merge a.npz --total --compare", "--compare requires groups"),
    ],
)
def test_invalid_flags_print_a_one_line_error(capsys, arguments, expected_message):
    with pytest.raises(SystemExit, match="2"):
        parse_arguments(arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_message in line


@pytest.mark.parametrize(
    "flag",
    [
        *("-x a", "-w a", "--sep ;", "--decimal .", "--encoding utf-8", "--date-format %Y"),
        *("--cluster a", "--frequencies a", "--replicates 2", "--df residual"),
        *("--time-unit D", "--robust HAC", "--lags 0", "--plot a.png", "--level 0.9"),
        *("--predict-weight 1", "--save a", "--format text", "-o -"),
    ],
)
def test_repeated_single_value_flag_is_rejected(capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        parse_arguments(["fit", "a.csv", *flag.split() * 2])
    assert "may be given only once" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--time-unit Y", "--date-format %d/%m/%Y"])
def test_time_flag_is_rejected_for_numeric_x(cli, flag):
    message = cli.run_failing("fit", "data.csv", *flag.split())
    assert "holds numbers" in message
    assert flag.split()[0] in message


@pytest.mark.parametrize(
    "flag",
    [
        "--sep ,",
        "--encoding utf-8",
        "--no-header",
        "--skip-lines 2",
        "--quote none",
        "--as-is",
        "--decimal ,",
        "--strip p",
    ],
)
def test_text_flag_is_rejected_without_a_text_file(cli, flag):
    pytest.importorskip("polars").read_csv("data.csv").write_parquet("data.parquet")
    error = cli.run_failing("ladder", "data.parquet", *flag.split())
    assert "must be omitted" in error
    assert flag.split()[0] in error


def test_text_flag_is_accepted_for_mixed_formats(cli):
    pytest.importorskip("polars").read_csv("data.csv").write_parquet("data.parquet")
    assert cli.run_json("fit", "data.parquet", "data.csv", "--sep", ",")[0]["n"] == 40


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("output_format", ["text", "csv", "json", "parquet"])
def test_write_error_names_the_output_and_preserves_the_state(cli, output_format):
    cli.run_successfully("fit", "data.csv", "--save", "total.npz")
    cli.run_successfully("fit", "data.csv", "--save", "today.npz")
    for arguments in ("merge total.npz today.npz", "fit data.csv -y log(mortality)"):
        flags = f"--save total.npz --format {output_format} -o /dev/full"
        assert "/dev/full: No space left" in cli.run_failing(*arguments.split(), *flags.split())
        total_fit = slrfast.Moments.load("total.npz").fit()
        assert (total_fit.n, total_fit.y_name) == (20, "mortality")
    assert cli.list_files() == ["data.csv", "today.npz", "total.npz"]


@pytest.mark.parametrize(("failing_call_number", "name"), [(1, "state.npz"), (2, "out.txt")])
def test_full_disk_error_names_the_file_and_preserves_all_files(
    cli, monkeypatch, failing_call_number, name
):
    call_counter = itertools.count(1)

    def fail_fsync(_):
        if next(call_counter) == failing_call_number:
            raise OSError(errno.ENOSPC, "No space left on device")

    existing_files = [
        cli.directory / cli.write_file(file_name, "old") for file_name in ("state.npz", "out.txt")
    ]
    monkeypatch.setattr(os, "fsync", fail_fsync)
    message = cli.run_failing("fit", "data.csv", "--save", "state.npz", "-o", "out.txt")
    assert message == f"slrfast: error: {name}: No space left on device\n"
    assert [file.read_text() for file in existing_files] == ["old", "old"]
    assert cli.list_files() == ["data.csv", "out.txt", "state.npz"]
    call_counter = itertools.count(failing_call_number)
    with pytest.raises(OSError, match=r"No space left on device: 'state\.npz'"):
        slrfast.Moments().save("state.npz")


@posix_only
def test_signal_after_the_state_rename_is_ignored(cli, monkeypatch):
    original_replace = os.replace

    def replace_then_signal(source, target):
        original_replace(source, target)
        if target.endswith("state.npz"):
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(os, "replace", replace_then_signal)
    cli.run_successfully("fit", "data.csv", "--save", "state.npz")
    assert slrfast.Moments.load("state.npz").n == 20


@pytest.mark.parametrize(
    ("arguments", "text", "expected_message"),
    [
        ("nowhere.csv", "", "nowhere.csv"),
        ("-", "a,b,\x1b[2Jc\n1,2,3\n", r"determine them; the file has 'a', 'b', '\x1b[2Jc'"),
        ("-", "x,y\n1,2\n1,3\n", "constant"),
        ("-", 'x,y\n1,"1,234"\n2,"2,345"\n', "--decimal"),
        ("-", "x,y\n1,oops\n2,3\n4,4\n5,7\n", "line 2"),
        ("- -x x -y y --by g", "x,y,g\n", "requires rows with non-missing x and y"),
        ("data.csv --save nowhere/state.npz", "", "no such directory"),
        ("data.csv --save state.parquet", "", "use the extension .npz, not .parquet"),
        ("data.csv --save old.txt", "", "same file"),
    ],
)
def test_error_names_its_cause_and_writes_no_file(
    subprocess_cli, arguments, text, expected_message
):
    subprocess_cli.write_file("old.txt", "old")
    assert expected_message in subprocess_cli.run_failing(
        "fit", *arguments.split(), "-o", "old.txt", text=text
    )
    assert (subprocess_cli.directory / "old.txt").read_text() == "old"
    assert subprocess_cli.list_files() == ["data.csv", "old.txt"]


@posix_only
def test_input_is_not_overwritten_through_a_link_or_stdin(subprocess_cli):
    data_path = subprocess_cli.directory / "data.csv"
    original_bytes = data_path.read_bytes()
    (subprocess_cli.directory / "link").symlink_to(data_path)
    assert "input file" in subprocess_cli.run_failing("fit", "*.csv", "--save", "link")
    with data_path.open("rb") as stdin_file:
        assert "input file" in subprocess_cli.run_failing(
            "fit", "-", "-o", "data.csv", stdin=stdin_file
        )
    assert data_path.read_bytes() == original_bytes


@posix_only
def test_partial_write_preserves_the_existing_file(subprocess_cli):
    import resource

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))

    subprocess_cli.write_file("old.txt", "old")
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    message = subprocess_cli.run_failing(
        "fit", "data.csv", "-o", "old.txt", preexec_fn=limit_file_size, env=environment
    )
    assert "old.txt: File too large" in message
    assert (subprocess_cli.directory / "old.txt").read_text() == "old"
    assert subprocess_cli.list_files() == ["data.csv", "old.txt"]


@posix_only
def test_broken_pipe_reports_that_the_state_was_not_saved(subprocess_cli):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    status, _, stderr = subprocess_cli.run(
        "fit", "data.csv", "--save", "state.npz", stdout=write_fd
    )
    os.close(write_fd)
    assert status == 141
    assert stderr == "slrfast: state.npz was not saved, because the output was closed early\n"
    assert subprocess_cli.list_files() == ["data.csv"]


@posix_only
def test_sigint_exits_without_a_traceback(subprocess_cli):
    def allow_interrupts():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Background jobs inherit SIG_IGN.

    with subprocess_cli.start("fit", "-", "-o", "out.txt", preexec_fn=allow_interrupts) as process:
        # The input exceeds the pipe buffer, so the write returns after the command starts reading.
        process.stdin.write(b"x,y\n" + b"1,2\n3,5\n" * 100_000)
        process.stdin.flush()
        for _ in range(
            10
        ):  # Resend SIGINT: a signal that arrives between reads does not interrupt the next read.
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout=2)
        assert process.returncode in (130, -signal.SIGINT)
        assert process.stderr.read() == b""
    assert subprocess_cli.list_files() == ["data.csv"]


@posix_only
def test_progress_bar_is_shown_on_a_terminal(subprocess_cli):
    import termios

    pytest.importorskip("tqdm")
    controller_fd, terminal_fd = os.openpty()
    termios.tcsetwinsize(terminal_fd, (24, 80))
    status, _, _ = subprocess_cli.run(
        "fit", "data.csv", stdout=subprocess.DEVNULL, stderr=terminal_fd
    )
    os.close(terminal_fd)
    terminal_output = b""
    with contextlib.suppress(OSError):
        terminal_output = os.read(controller_fd, 10_000)
    os.close(controller_fd)
    assert status == 0
    assert b"rows" in terminal_output


@posix_only
def test_dev_stdout_appends_to_a_redirected_log(subprocess_cli):
    log = subprocess_cli.directory / subprocess_cli.write_file("log.txt", "earlier\n")
    with log.open("ab") as log_file:
        subprocess_cli.run_successfully("fit", "data.csv", "-o", "/dev/stdout", stdout=log_file)
    assert log.read_text().startswith("earlier\nLinear regression")
