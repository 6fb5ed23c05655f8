"""The arguments of the command, and error messages in which parameter names become flags."""

import argparse
import math
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

import slrfast
from slrfast._cli.points import Point
from slrfast._inference.model import CONFIDENCE_LIMITS
from slrfast._report.frames import has_confidence_limit, validate_statistic_names
from slrfast._report.layout import escape_controls
from slrfast._report.summary import TIME_UNIT_NAMES
lazy from slrfast._covariance.sandwich import validate_robust_options

_EXAMPLES = """\
examples:
  slrfast fit two-columns.csv
  slrfast fit 'trial/*.parquet' -x dose -y response --by site --format csv
  slrfast fit returns.csv -x market -y AAPL -y JNJ --robust HAC
  slrfast fit today.csv -x dose -y response --save today.npz
  slrfast merge yesterday.npz today.npz --predict 10 90
"""

_TABLE_FORMATS = ("json", "csv", "parquet")
_FLAGS_BY_PARAMETER = frozendict(
    {
        name: f"--{name.replace('_', '-')}"
        for name in (
            *("by", "cache", "cluster", "compare", "date_format", "encoding", "frequencies"),
            *("lags", "sep", "skip_lines", "strip", "time_unit", "weights", "where"),
        )
    },
    kind="--robust",
    prewhiten="--[no-]prewhiten",
    times="times= (Python only)",
)
_NAME_PATTERN = "|".join(_FLAGS_BY_PARAMETER)
# The first alternative consumes quoted user text, such as a column name, which stays unchanged.
_PARAMETER_REFERENCE = rf"""(?x)
    (?<!\w) (?: '(?:[^'\\]|\\.)*' | "(?:[^"\\]|\\.)*" )
    | (?<![^\s(]) (?P<keyword>{_NAME_PATTERN}) = (?: '(?P<value>\w+)' )? (?=[\s,;.)]|$) (?!\ \(--)
    | (?: ^ | (?<=:\ ) ) (?P<subject>{_NAME_PATTERN})
      (?=\ (?:must|applies|does|is|names|needs|\(column|'))
    | (?<=omit\ ) (?P<omitted>{_NAME_PATTERN}) \b
"""


class _StoreOnceAction(argparse.Action):
    """Like argparse's store action, but reject a repeated flag, which would overwrite the value."""

    def __call__(
        self, parser: object, options: argparse.Namespace, value: object, flag: str | None = None
    ) -> None:
        if getattr(options, self.dest) is not None:
            raise argparse.ArgumentError(
                self, f"may be given only once; got {getattr(options, self.dest)!r} and {value!r}"
            )
        setattr(options, self.dest, value)


class _ExtendNamesAction(argparse.Action):
    """Like argparse's extend action, but also split each value at commas."""

    def __call__(
        self, parser: object, options: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        names = ",".join(values).replace(",", " ").split() or [""]
        setattr(options, self.dest, [*(getattr(options, self.dest) or ()), *names])


class _ArgumentParser(argparse.ArgumentParser):
    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.register("action", None, _StoreOnceAction)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"slrfast: error: {escape_controls(message)} (see '{self.prog} --help')\n")


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Parse and validate `argv`. If invalid, print a one-line error and exit with status 2."""
    parser = _ArgumentParser(
        prog="slrfast",
        description="Simple linear regression on files of any size.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"slrfast {slrfast.__version__}")
    parser.set_defaults(save=None, plot=None, cache=None)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_subcommand(name: str, description: str) -> argparse.ArgumentParser:
        return subparsers.add_parser(
            name, help=description, description=description, allow_abbrev=False
        )

    fit_parser = add_subcommand("fit", "Fit a line to the rows of one or more files.")
    _add_file_arguments(fit_parser, multiple_y=True)
    _add_model_arguments(fit_parser)
    _add_second_pass_arguments(fit_parser)
    _add_inference_arguments(fit_parser)
    _add_output_arguments(fit_parser, has_columns=True)
    merge_parser = add_subcommand("merge", "Fit a line to all the rows of saved states.")
    _add_state_arguments(merge_parser)
    _add_inference_arguments(merge_parser)
    _add_output_arguments(merge_parser, has_columns=True)
    ladder_parser = add_subcommand(
        "ladder", "Rank powers and logarithms of x and y by how well a line fits."
    )
    _add_file_arguments(ladder_parser, multiple_y=False)
    _add_output_arguments(ladder_parser, has_columns=False)

    options, unknown_arguments = parser.parse_known_args(argv)
    if options.output is None:
        options.output = "-"
    if options.format is None:
        output_extension = get_extension(options.output)
        options.format = output_extension if output_extension in _TABLE_FORMATS else "text"
    error_message = (
        f"unrecognized arguments: {' '.join(unknown_arguments)}"
        if unknown_arguments
        else _find_conflict(options)
    )
    if error_message:
        subparsers.choices[options.command].error(error_message)
    return options


def _find_conflict(options: argparse.Namespace) -> str:
    """Return the error message for the first invalid combination of flags, or ""."""
    if options.command == "ladder":
        return ""
    iter_command_conflicts = (
        _iter_fit_conflicts if options.command == "fit" else _iter_merge_conflicts
    )
    return next(chain(iter_command_conflicts(options), _iter_inference_conflicts(options)), "")


def _iter_merge_conflicts(options: argparse.Namespace) -> Iterator[str]:
    if not all(options.rename or ()):
        yield (f"--rename needs two non-empty names; got {options.rename}")
    if options.total and options.by:
        yield "--total merges all the groups, and cannot be used with --by"
    if options.total and options.compare:
        yield ("--compare requires groups, and cannot be used with --total")


def _iter_fit_conflicts(options: argparse.Namespace) -> Iterator[str]:
    has_multiple_y = len(options.y or ()) > 1
    if has_multiple_y and options.x is None:
        yield ("-x is required with several -y")
    if has_multiple_y and len(set(options.y)) < len(options.y):
        yield (f"-y must name each column once; got {options.y}")
    if options.diagnose and (options.by or has_multiple_y):
        yield "--diagnose applies to one regression, and cannot be used with --by or several -y"
    if options.cache is not None and "-" in options.files:
        yield "--cache applies only to regular files, and cannot be used with standard input"
    if options.compare and not options.by:
        yield "--compare requires --by"
    if options.frequencies is not None:
        if options.weights is not None:
            yield "--frequencies and --weights cannot be used together"
        if needs_second_pass(options):
            yield (
                "--diagnose, --robust, --cluster and --plot need individual rows, "
                "and cannot be used with --frequencies"
            )
    if options.cluster in (options.by or ()):
        yield (
            "--cluster and --by name the same column, which leaves each group one cluster; "
            "for one line with clustered errors, leave it out of --by"
        )
    robust_options = {name: getattr(options, name) for name in ("lags", "prewhiten", "df")}
    if not is_robust(options):
        if any(value is not None for value in robust_options.values()):
            yield "--lags and --[no-]prewhiten need --robust HAC; --df needs --robust or --cluster"
    else:
        try:
            validate_robust_options(options.robust, cluster=options.cluster, **robust_options)
        except ValueError as error:
            yield format_error(error)
        if options.compare:
            yield (
                "--compare uses classical and Welch F tests, and cannot be used with --robust or "
                "--cluster"
            )
        if options.predict_weight:
            yield (
                "--predict-weight cannot be used with --robust or --cluster, which give no "
                "prediction interval"
            )
        if options.inverse and options.replicates != "mean":
            yield (
                "--inverse has no interval for a new observation with --robust or --cluster; add "
                "--replicates mean to invert the mean of y"
            )


def _iter_inference_conflicts(options: argparse.Namespace) -> Iterator[str]:
    if options.columns is not None:
        try:
            validate_statistic_names(options.columns, "--columns")
        except ValueError as error:
            yield str(error)
        has_intervals = options.predict or options.inverse or options.plot
        if options.level and not (has_intervals or has_confidence_limit(options.columns)):
            yield (
                f"--level {options.level} applies to no output: add one of "
                f"{', '.join(CONFIDENCE_LIMITS)} to --columns, or omit --level"
            )
    inverts_observations = options.inverse and options.replicates != "mean"
    draws_prediction_band = options.plot and not options.by and len(options.y or ()) <= 1
    if options.predict_weight and not (
        options.predict or inverts_observations or draws_prediction_band
    ):
        yield (
            "--predict-weight needs --predict, --inverse of new observations, or --plot of one line"
        )
    if options.replicates and not options.inverse:
        yield "--replicates needs --inverse"
    if options.predict and options.inverse and options.format in ("csv", "parquet"):
        yield (
            f"--format {options.format} cannot hold both --predict and --inverse; pass one, or use "
            "--format json"
        )


def get_extension(path: str) -> str:
    """Return the last suffix of `path`, in lower case and without the dot."""
    return Path(path).suffix.lower().removeprefix(".")


def is_robust(options: argparse.Namespace) -> bool:
    """Return whether the flags of `fit` request sandwich standard errors."""
    return options.robust is not None or options.cluster is not None


def needs_second_pass(options: argparse.Namespace) -> bool:
    """Return whether the flags of `fit` need a second pass over the rows."""
    return is_robust(options) or options.diagnose or options.plot is not None


def _parse_positive_float(text: str, upper_bound: float, requirement: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < upper_bound:
        raise argparse.ArgumentTypeError(f"must be {requirement}; got {text!r}")
    return value


def _parse_replicates(text: str) -> int | str:
    if text == "mean":
        return text
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive integer or 'mean'; got {text!r}")
    return int(text)


def _add_state_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("states", nargs="+", metavar="STATE", help="a file written by --save")
    add_argument = parser.add_argument_group("states").add_argument
    add_argument(
        "--rename",
        nargs=2,
        type=str.strip,
        metavar=("X", "Y"),
        help="give every state these names, if they hold the same quantities under other names; "
        "- leaves a name unchanged",
    )
    add_argument(
        "--by", action="append", metavar="KEY", help="roll up to this key; repeat for several"
    )
    add_argument("--total", action="store_true", help="merge all the groups into one fit")


def _add_file_arguments(parser: argparse.ArgumentParser, *, multiple_y: bool) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="CSV or other delimited text, Parquet or Arrow; a glob; or - for standard input",
    )
    add_argument = parser.add_argument_group(
        "columns", "A file of two columns needs no -x or -y."
    ).add_argument
    add_argument(
        "-x", metavar="COL", help="the predictor, as a name or such as 'log(dose)' or 'dose^2'"
    )
    if multiple_y:
        add_argument(
            "-y", action="append", metavar="COL", help="the response; repeat for several series"
        )
    else:
        add_argument("-y", nargs=1, metavar="COL", help="the response")
    add_argument(
        "-w", "--weights", metavar="COL", help="weights, as 1/variance: a name, or such as '1/dose'"
    )
    parser.add_argument_group("rows").add_argument(
        "--where",
        metavar="SQL",
        help="use only the rows that pass this predicate, such as \"status = 'ok' and load > 0\"",
    )
    add_argument = parser.add_argument_group("reading text").add_argument
    add_argument(
        "--sep",
        metavar="CHAR",
        help="the separator: a character, 'tab' or 'space' (default: as in the header)",
    )
    add_argument(
        "--decimal", choices=[".", ","], metavar="MARK", help="the decimal separator, '.' or ','"
    )
    add_argument("--encoding", metavar="NAME", help="such as cp1252 (default: utf-8)")
    add_argument(
        "--na-values",
        nargs="+",
        action="extend",
        type=str.strip,
        default=[],
        metavar="TEXT",
        help="additional missing-value markers, separated by spaces",
    )
    add_argument("--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y")
    add_argument(
        "--no-header", action="store_true", help="there is no header: columns are 1, 2, ..."
    )
    add_argument(
        "--skip-lines", metavar="LINES", help="lines to skip in each file, such as 2,5:7,40:"
    )
    add_argument(
        "--strip",
        metavar="CHARS",
        help="characters to drop from the ends of numbers, such as flags",
    )
    add_argument(
        "--quote",
        choices=["none", '"'],
        metavar="MARK",
        help="'none' if quotes are ordinary characters, or '\"' to let a cell span full rows",
    )
    add_argument(
        "--as-is", action="store_true", help="look for no totals and no missing-value codes"
    )


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument_group("model").add_argument
    add_argument(
        "--by", action="append", metavar="COL", help="fit each group; repeat for several keys"
    )
    add_argument(
        "--frequencies", metavar="COL", help="integer counts: how many times each row occurs"
    )
    add_argument(
        "--time-unit",
        choices=list(TIME_UNIT_NAMES),
        metavar="U",
        help=f"the unit of a time in x: {', '.join(TIME_UNIT_NAMES)} (default: D, days)",
    )
    add_argument(
        "--cache",
        metavar="PATH",
        help="keep each file's state in this SQLite file, and read only new and changed files",
    )


def _add_second_pass_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("checks", "These need a second pass over the rows.")
    add_argument = group.add_argument
    add_argument("--diagnose", action="store_true", help="check the residuals")
    add_argument(
        "--robust",
        type=str.upper,
        metavar="KIND",
        help="sandwich standard errors: HC0 to HC3; HAC or AR1 for rows in time order; "
        "CR1 to CR3 with --cluster",
    )
    add_argument(
        "--cluster", metavar="COL", help="cluster the errors by this column (default kind: CR2)"
    )
    add_argument("--lags", type=int, metavar="N", help="with HAC: Newey-West, with N lags")
    add_exclusive_argument = group.add_mutually_exclusive_group().add_argument
    for flag, value, preposition in (
        ("--prewhiten", True, "after"),
        ("--no-prewhiten", False, "without"),
    ):
        description = f"with HAC: Newey-West, {preposition} an AR(1) filter"
        add_exclusive_argument(
            flag, dest="prewhiten", action="store_const", const=value, help=description
        )
    add_argument(
        "--df", choices=["residual"], help="test on n - 2, or clusters - 1, not on corrected df"
    )
    add_argument("--plot", metavar="FILE", help="draw the fit in a .png, .svg or .pdf file")


def _add_inference_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument_group("inference").add_argument
    add_argument("--no-intercept", action="store_true", help="force the line through the origin")
    add_argument(
        "--level",
        type=lambda text: _parse_positive_float(text, 1, "a level between 0 and 1, such as 0.95"),
        metavar="L",
        help="the confidence level of intervals (default: 0.95)",
    )
    add_argument(
        "--predict",
        nargs="+",
        action="extend",
        type=Point,
        default=[],
        metavar="X",
        help="predict at these numbers, or at ISO dates when x holds dates; "
        "if x is transformed, name the scale: dose=50 or 'log(dose)=3.9'",
    )
    add_argument(
        "--inverse",
        nargs="+",
        action="extend",
        type=lambda text: Point(text, "y"),
        default=[],
        metavar="Y",
        help="estimate x from these observations of y; if y is transformed, name the scale",
    )
    add_argument(
        "--replicates",
        type=_parse_replicates,
        metavar="N",
        help="the number of observations averaged in each Y (default: 1), "
        "or 'mean' to invert the true mean",
    )
    add_argument(
        "--predict-weight",
        type=lambda text: _parse_positive_float(text, math.inf, "a positive number"),
        metavar="W",
        help="the weight of a new row or observation, for its interval after a weighted fit",
    )
    add_argument(
        "--compare", action="store_true", help="test whether the groups share a slope or a line"
    )
    add_argument("--save", metavar="STATE", help="save the state, for 'slrfast merge'")


def _add_output_arguments(parser: argparse.ArgumentParser, *, has_columns: bool) -> None:
    add_argument = parser.add_argument_group("output").add_argument
    if has_columns:
        add_argument(
            "--columns",
            nargs="+",
            action=_ExtendNamesAction,
            metavar="NAME",
            help="report only these statistics, separated by spaces or commas, such as "
            "n,slope,slope_low,slope_high,slope_q",
        )
    add_argument(
        "--format",
        choices=["text", *_TABLE_FORMATS],
        help="(default: from the extension of -o, or else text)",
    )
    add_argument("-o", "--output", metavar="FILE", help="(default: standard output)")


def format_error(error: Exception) -> str:
    """Return the message that the command prints for `error`."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, ValueError | TypeError):
        return re.sub(_PARAMETER_REFERENCE, _format_flag, str(error))
    if isinstance(error, OSError | ImportError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def _format_flag(match: re.Match[str]) -> str:
    """Rewrite ``by=`` or ``by`` as ``--by``, and ``kind='HAC'`` as ``--robust HAC``."""
    parameter = match["keyword"] or match["subject"] or match["omitted"]
    if parameter is None:
        return match[0]
    flag = _FLAGS_BY_PARAMETER[parameter]
    return f"{flag} {match['value']}" if match["value"] else flag
