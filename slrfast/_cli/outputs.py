"""The command's outputs: path validation, atomic files, JSON, CSV, Parquet and the --plot image."""

import argparse
import contextlib
import functools
import io
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
lazy import polars as pl
lazy from matplotlib.backend_bases import FigureCanvasBase
lazy from matplotlib.figure import Figure

import slrfast
from slrfast._cli.arguments import get_extension
from slrfast._cli.results import Columns, PointColumns
from slrfast._report.frames import DEFAULT_LEVEL, require_package
from slrfast._report.layout import CONTROL_CHARACTERS, escape_controls
from slrfast._report.summary import format_keys
from slrfast._util.atomic_write import add_path_to_errors, open_atomic
lazy from slrfast._state.serialization import find_table_suffix

type PathOrDescriptor = str | os.PathLike[str] | int
type Writer = Callable[[IO[bytes]], object]

STDIN_FILENO, _STDOUT_FILENO = 0, 1

_BATCH_ROWS = 20_000
_FORMULA_PATTERN = r"^(\s*[=+\-@]|[\t\r])"
_SIGNED_NUMBER_PATTERN = r"^[+-](\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?$"

_MAX_PLOTTED_LINES = 10  # `plot.fit` draws at most this many lines.
_MAX_FOREST_PLOT_FITS = 50  # `plot.slopes` labels each fit up to this count.
_INCHES_PER_LABEL = 0.22


def is_stream(path: str) -> bool:
    """Return whether `path` is "-", a pipe or a device, which cannot be reread or replaced."""
    file = Path(path)
    return path == "-" or (file.exists() and not file.is_file() and not file.is_dir())


def _is_stdout(path: str) -> bool:
    """Return whether `path` is standard output under any name, such as /dev/stdout.

    Standard output may be redirected to append to a log file, which must not be replaced.
    """
    return path == "-" or is_same_file_as_any(Path(path), [_STDOUT_FILENO])


def is_same_file_as_any(path: Path, candidates: Sequence[PathOrDescriptor]) -> bool:
    if not path.exists():
        return False
    file_stat = path.stat()
    return any(os.path.samestat(file_stat, os.stat(candidate)) for candidate in candidates)


def validate_outputs(options: argparse.Namespace, inputs: Sequence[PathOrDescriptor]) -> None:
    """Raise if -o, --save or --plot is not writable, or would overwrite an input or each other."""
    if options.plot:
        require_package("matplotlib", "--plot")
        if get_extension(options.plot) not in FigureCanvasBase.get_supported_filetypes():
            raise ValueError(
                f"--plot {options.plot}: the extension must be an image format, such as .png"
            )
    if options.format == "parquet" and _is_stdout(options.output) and os.isatty(_STDOUT_FILENO):
        raise ValueError(
            "--format parquet requires a file or a pipe, but standard output is a terminal; pass "
            "-o FILE"
        )
    flags_by_path = {Path(options.cache).expanduser().resolve(): "--cache"} if options.cache else {}
    for flag, path in (("-o", options.output), ("--save", options.save), ("--plot", options.plot)):
        if path is None or (flag == "-o" and is_stream(path)):
            continue
        real_path = Path(path).resolve()
        # `merge --save` may replace one of its input states, to keep a running total.
        may_replace_input = flag == "--save" and options.command == "merge"
        if is_stream(path) or real_path.is_dir() or (flag != "-o" and _is_stdout(path)):
            error_text = "the path must name a regular file"
        elif flag == "--save" and (suffix := find_table_suffix(path)):
            error_text = f"a state is an .npz archive, so use the extension .npz, not {suffix}"
        elif not real_path.parent.is_dir():
            error_text = "the parent directory must exist; no such directory"
        elif not os.access(real_path.parent, os.W_OK) or (
            real_path.exists() and not os.access(real_path, os.W_OK)
        ):
            error_text = "the path must be writable; no write permission"
        elif real_path in flags_by_path:
            error_text = (
                f"the path must be unique, but {flags_by_path[real_path]} names the same file"
            )
        elif not may_replace_input and is_same_file_as_any(real_path, inputs):
            error_text = "the path must not be an input file, which would be overwritten"
        else:
            flags_by_path[real_path] = flag
            continue
        raise ValueError(f"{flag} {path}: {error_text}")


@contextlib.contextmanager
def open_output(path: str) -> Iterator[IO[bytes]]:
    """Open `path` for writing: atomically if it is a regular file, directly if it is a stream."""
    if _is_stdout(path):
        # Bypass sys.stdout, whose flush at exit would retry a failed write and print a traceback.
        with (
            add_path_to_errors("standard output"),
            open(_STDOUT_FILENO, "wb", closefd=False) as stream,
        ):
            yield stream
    else:
        with open_atomic(path) as file:
            yield file


# Polars writes the table formats, because there may be millions of fits.


def create_writer(
    output_format: str,
    format_text: Callable[[], str],
    compute_columns: Callable[[], tuple[Columns, PointColumns]],
) -> Writer:
    """Compute the results that `output_format` needs, and return a function that writes them."""
    if output_format == "text":
        content = format_text().encode()
        return lambda file: file.write(content)
    require_package("polars", f"--format {output_format}")
    columns, points = compute_columns()
    write_table = {"json": write_json, "csv": write_csv, "parquet": write_parquet}[output_format]
    return functools.partial(write_table, columns=columns, points=points)


def write_json(file: IO[bytes], columns: Columns, points: PointColumns) -> None:
    """Write an array with one object per fit and per line. Points are nested arrays."""
    frame = _build_frame(columns)
    for name, columns_by_point in points.items():
        structs = [_build_frame(point_columns).to_struct() for point_columns in columns_by_point]
        frame = frame.with_columns(pl.concat_list(structs).alias(name))
    file.write(b"[")
    for batch_index, batch in enumerate(frame.iter_slices(_BATCH_ROWS)):
        lines = batch.write_ndjson().rstrip("\n")  # NaN and infinity become null.
        if not lines.isascii() or "\x7f" in lines:
            # Polars does not escape DEL or non-ASCII control characters, which a terminal would
            # interpret.
            lines = "\n".join(
                CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", line)
                for line in lines.split("\n")
            )
        file.write(((",\n" if batch_index else "\n") + lines.replace("\n", ",\n")).encode())
    file.write(b"\n]\n")


def write_csv(file: IO[bytes], columns: Columns, points: PointColumns) -> None:
    """Write one row per fit or, with points, one row per fit and point."""
    frame = _build_long_frame(columns, points, keep_time_types=False)
    is_terminal = file.isatty()
    header = _escape_cells(pl.Series(frame.columns, dtype=pl.String), is_terminal)
    frame = frame.with_columns(
        _escape_cells(column, is_terminal) for column in frame if column.dtype == pl.String
    )
    if frame.width:
        file.write(
            pl.DataFrame([header.to_list()], orient="row").write_csv(include_header=False).encode()
        )
    for batch in frame.iter_slices(_BATCH_ROWS):
        file.write(batch.write_csv(include_header=False).encode())


def write_parquet(file: IO[bytes], columns: Columns, points: PointColumns) -> None:
    """Write the same rows as `write_csv`, with native date and duration types."""
    buffer = io.BytesIO()  # Writing to `file` directly would wrap an OSError in a Polars error.
    _build_long_frame(columns, points, keep_time_types=True).write_parquet(buffer)
    file.write(buffer.getbuffer())


def _build_long_frame(
    columns: Columns, points: PointColumns, *, keep_time_types: bool
) -> pl.DataFrame:
    """Return one row per fit and point, ordered by fit, with NaN as null."""
    frame = _build_frame(columns, keep_time_types)
    # `points` has at most one entry, for --predict or --inverse.
    for columns_by_point in points.values():
        point_frames = [
            _build_frame(point_columns, keep_time_types) for point_columns in columns_by_point
        ]
        point_rows = pl.concat(point_frames, how="vertical_relaxed")
        order = np.arange(point_rows.height).reshape(len(point_frames), frame.height).T.ravel()
        frame = frame[order % max(frame.height, 1)].hstack(point_rows[order])
    return frame.fill_nan(None)


def _escape_cells(cells: pl.Series, is_terminal: bool) -> pl.Series:
    """Prefix spreadsheet formulas with an apostrophe. For a terminal, escape control characters."""
    is_formula = cells.str.contains(_FORMULA_PATTERN) & ~cells.str.contains(_SIGNED_NUMBER_PATTERN)
    cells = ("'" + cells).zip_with(is_formula.fill_null(False), cells).alias(cells.name)
    return cells.map_elements(escape_controls, pl.String) if is_terminal else cells


def _build_frame(columns: Columns, keep_time_types: bool = False) -> pl.DataFrame:
    return pl.DataFrame(
        {name: _build_series(values, keep_time_types) for name, values in columns.items()}
    )


def _build_series(values: Any, keep_time_types: bool) -> pl.Series:
    """Flatten `values`. Dates and durations become strings unless `keep_time_types` is true."""
    if isinstance(values, pl.Series):
        return values
    if isinstance(values, list | tuple):
        return pl.Series(values, strict=False)
    array = np.ravel(values)
    if array.dtype.kind in "mM" and keep_time_types:
        unit, _ = np.datetime_data(array.dtype)
        if array.dtype.kind == "M" and unit in ("Y", "M", "W", "D"):
            unit = "D"
        elif unit in ("Y", "M", "W", "D", "h", "m", "s"):
            unit = "ms"  # Milliseconds are Parquet's coarsest time unit.
        return pl.Series(array.astype(f"{array.dtype.kind}8[{unit}]"))
    if array.dtype.kind in "mM":
        return pl.Series(format_keys(array), dtype=pl.String).set(pl.Series(np.isnat(array)), None)
    return pl.Series(array.tolist() if array.dtype == object else array, strict=False)


def render_plot(
    fit: slrfast.Fit, row_arguments: dict[str, Any], options: argparse.Namespace
) -> bytes:
    """Return the image of `plot.fit`, or of `plot.slopes` above `_MAX_PLOTTED_LINES` lines.

    `row_arguments` holds the `x`, `y`, `data` and `weights` of the fit.
    """
    fit_count, level = math.prod(fit.shape), options.level or DEFAULT_LEVEL
    figure_size = (9, 12) if options.diagnose else (8, 5.0)
    if _MAX_PLOTTED_LINES < fit_count <= _MAX_FOREST_PLOT_FITS:
        figure_size = 8, 1.2 + _INCHES_PER_LABEL * fit_count
    # Unlike pyplot.figure, the Figure constructor needs no display.
    figure = Figure(figsize=figure_size, dpi=150, layout="constrained")
    main_ax, *diagnostic_axes = figure.subplot_mosaic(
        "AA;BC;DE" if options.diagnose else "A"
    ).values()
    if fit_count > _MAX_PLOTTED_LINES:
        slrfast.plot.slopes(fit, level=level, ax=main_ax)
    elif fit_count == 1 and options.predict_weight:
        # With x and y omitted, `plot.fit` reads the rows with the fit's weights column.
        data, weight = row_arguments["data"], options.predict_weight
        slrfast.plot.fit(fit, data=data, weights=weight, level=level, ax=main_ax)
    else:
        slrfast.plot.fit(fit, **row_arguments, level=level, ax=main_ax)
    if options.diagnose:
        slrfast.plot.diagnostics(fit, **row_arguments, ax=diagnostic_axes)
    buffer = io.BytesIO()
    figure.savefig(buffer, format=get_extension(options.plot))
    return buffer.getvalue()
