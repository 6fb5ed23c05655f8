"""The ``slrfast`` command: its entry point and its `fit`, `merge` and `ladder` subcommands.

Each subcommand computes all results before it writes any.
"""

import argparse
import contextlib
import functools
import gc
import importlib.util
import os
import signal
import sys
from collections.abc import Callable, Sequence

import numpy as np

import slrfast
from slrfast._cli.arguments import format_error, is_robust, needs_second_pass, parse_arguments
from slrfast._cli.inputs import FileInput, get_fit_scales, merge_states, open_input
from slrfast._cli.outputs import Writer, create_writer, open_output, render_plot, validate_outputs
from slrfast._cli.results import FitResults
from slrfast._fit import get_model
from slrfast._report.layout import escape_controls
from slrfast._sources import make_cached_source
from slrfast._util.atomic_write import lock_file, stage_file

_EXIT_FAILURE = 1
_EXIT_SIGINT, _EXIT_SIGPIPE = 130, 141  # A shell reports a signal as 128 + its number.
_STDERR_FILENO = 2
_TERMINATION_SIGNALS = [
    signal_number
    for signal_number in signal.Signals
    if signal_number.name in ("SIGINT", "SIGTERM", "SIGHUP")
]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    # Imports dominate the run time for a small file. Garbage collection during imports and at exit
    # frees nothing, so raise its threshold here and freeze all objects at the end.
    gc.set_threshold(100_000)
    try:
        options = parse_arguments(sys.argv[1:] if argv is None else argv)
        if options.command != "merge":
            # Importing Polars installs a SIGINT handler that cannot interrupt a read of standard
            # input, so import Polars before `_install_signal_handlers`. The file reader reports a
            # missing Polars installation.
            with contextlib.suppress(ImportError):
                importlib.import_module("polars")
        _install_signal_handlers()
        {"fit": _run_fit, "merge": _run_merge, "ladder": _run_ladder}[options.command](options)
    except KeyboardInterrupt:
        return _EXIT_SIGINT
    except BrokenPipeError:
        if options.save:
            _print_notice(f"{options.save} was not saved, because the output was closed early")
        return _EXIT_SIGPIPE
    except Exception as error:
        print(f"slrfast: error: {escape_controls(format_error(error))}", file=sys.stderr)
        return _EXIT_FAILURE
    finally:
        gc.freeze()
    return 0


def _run_fit(options: argparse.Namespace) -> None:
    """Fit the rows of the input files."""
    with open_input(options, needs_second_pass=needs_second_pass(options)) as file_input:
        x, y, row_keywords, _ = file_input
        _transform_points(options, file_input.get_scales)
        moments = slrfast.Moments(time_unit=options.time_unit)
        data = row_keywords["data"]
        if options.cache is not None:
            data = make_cached_source(data, options.cache)
        moments.update(
            x,
            y,
            **row_keywords | {"data": data},
            frequencies=options.frequencies,
            by=options.by,
            progress=_can_show_progress(),
        )
        if options.cache is not None:
            file_noun = "file" if data.read_count == 1 else "files"
            _print_notice(
                f"cache: read {data.read_count:,} {file_noun}, reused {data.reused_count:,}"
            )
        fit = _fit_or_save_state(moments, options)
        if fit is None:
            _print_skipped_lines(file_input)
            return
        # Clear `skipped_lines`: the command prints those lines at the end of the report, with the
        # names of streams in place of their temporary files.
        get_model(fit).skipped_lines = ()
        if is_robust(options):
            fit = fit.robust(
                x,
                y,
                **row_keywords,
                by=options.by,
                kind=options.robust,
                cluster=options.cluster,
                lags=options.lags,
                prewhiten=options.prewhiten,
                df=options.df,
            )
        diagnosis = fit.diagnose(x, y, **row_keywords) if options.diagnose else None
        plot_image = None
        if options.plot:
            plot_image = render_plot(fit, {"x": x, "y": y, **row_keywords}, options)
    results = FitResults(fit, options, diagnosis)
    write_results = create_writer(
        options.format,
        lambda: results.format_text() + file_input.format_skipped_lines(),
        results.compute_columns,
    )
    _write_outputs(options, write_results, moments, plot_image)
    if options.format != "text":
        _print_skipped_lines(file_input)


def _run_merge(options: argparse.Namespace) -> None:
    """Merge the saved states and report the fit of the merged state."""
    validate_outputs(options, options.states)
    # Hold the lock from loading the states until the --save file is replaced, so that a concurrent
    # update of that file is not lost.
    with lock_file(options.save) if options.save else contextlib.nullcontext():
        moments = merge_states(options)
        fit = _fit_or_save_state(moments, options)
        if fit is not None:
            _transform_points(options, functools.partial(get_fit_scales, fit))
            results = FitResults(fit, options)
            write_results = create_writer(
                options.format, results.format_text, results.compute_columns
            )
            _write_outputs(options, write_results, moments)


def _run_ladder(options: argparse.Namespace) -> None:
    """Rank the power transformations of x and y."""
    with open_input(options, needs_second_pass=False) as file_input:
        ladder_report = slrfast.ladder(file_input.x, file_input.y, **file_input.keywords)
    write_results = create_writer(
        options.format,
        lambda: f"{ladder_report}\n{file_input.format_skipped_lines()}",
        lambda: (ladder_report.to_dict(), {}),
    )
    _write_outputs(options, write_results)
    if options.format != "text":
        _print_skipped_lines(file_input)


def _print_notice(message: str) -> None:
    """Write `message` to standard error. A failed write does not change the exit status."""
    with contextlib.suppress(OSError):
        os.write(_STDERR_FILENO, f"slrfast: {escape_controls(message)}\n".encode(errors="replace"))


def _print_skipped_lines(source: FileInput) -> None:
    for entry in source.list_skipped_lines():
        _print_notice(f"left out: {entry}")


def _install_signal_handlers() -> None:
    """Raise SystemExit on a termination signal, so that temporary files are deleted."""
    for signal_number in _TERMINATION_SIGNALS:
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, _exit_on_signal)


def _exit_on_signal(signal_number: int, _frame: object) -> None:
    signal.signal(signal_number, signal.SIG_DFL)  # A second signal terminates without cleanup.
    sys.exit(128 + signal_number)


def _transform_points(
    options: argparse.Namespace, get_scales: Callable[[str], Sequence[Sequence[str]]]
) -> None:
    """Transform the points of --predict and --inverse, in place, to the scale of the fit."""
    for role, points in (("x", options.predict), ("y", options.inverse)):
        if points:
            scales_by_series = get_scales(role)
            points[:] = [point.to_fit_scale(scales_by_series) for point in points]


def _can_show_progress() -> bool:
    # tqdm is optional: without it, the command runs with no progress bar.
    return sys.stderr.isatty() and importlib.util.find_spec("tqdm") is not None


def _fit_or_save_state(moments: slrfast.Moments, options: argparse.Namespace) -> slrfast.Fit | None:
    """Return the fit. If the slope is undefined and --save is given, save and return None."""
    has_rows = np.any(moments.n)
    if moments.shape and not has_rows:
        raise ValueError("fit requires rows with non-missing x and y and a positive weight; got 0")
    try:
        return moments.fit(intercept=not options.no_intercept)
    except ValueError as error:
        # A state with constant x, such as one day of a trend, is still valid input for a merge.
        if not (options.save and has_rows):
            raise
        _write_outputs(
            options, create_writer(options.format, lambda: "", lambda: ({}, {})), moments
        )
        plot_note = f", so {options.plot} was not drawn" if options.plot else ""
        _print_notice(f"saved {options.save}, but its rows alone give no line{plot_note}: {error}")
        return None


def _write_outputs(
    options: argparse.Namespace,
    write_results: Writer,
    moments: slrfast.Moments | None = None,
    plot_image: bytes | None = None,
) -> None:
    """Write the results, the plot and the state, replacing the --save file last.

    After any failure, that file is unchanged, so the command can be retried.
    """
    with contextlib.ExitStack() as pending_renames:
        if moments is not None and options.save:
            if options.command == "fit":  # `_run_merge` already holds the lock.
                pending_renames.enter_context(lock_file(options.save))
            moments.save(pending_renames.enter_context(stage_file(options.save)))
        if plot_image is not None:
            with open_output(pending_renames.enter_context(stage_file(options.plot))) as file:
                file.write(plot_image)
        with open_output(options.output) as file:
            write_results(file)
        # Ignore signals from here on, so that a run that has replaced the state always exits 0.
        for signal_number in _TERMINATION_SIGNALS:
            signal.signal(signal_number, signal.SIG_IGN)
