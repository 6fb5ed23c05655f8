"""The command's inputs: data files for `fit` and `ladder`, and saved states for `merge`."""

import argparse
import contextlib
import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
lazy import tempfile

from slrfast import Fit, Moments, Scan, scan
from slrfast._cli.outputs import STDIN_FILENO, is_same_file_as_any, is_stream, validate_outputs
from slrfast._cli.points import quote_argument
from slrfast._columns.names import format_function_hint, list_candidate_names, normalize_name
from slrfast._fit import get_model
from slrfast._report.layout import escape_controls
from slrfast._util.atomic_write import add_path_to_errors

_MAX_LISTED_COLUMNS = 20
_KEEP_NAME = "-"  # This value of --rename leaves a name unchanged.


class FileInput(NamedTuple):
    """The arguments that pass the input files' rows to a function of the library."""

    x: str
    y: str | list[str]
    keywords: dict[str, Any]  # `keywords` holds the arguments `data` and `weights`.
    # `stream_names` maps the path of each temporary file to the name of its spooled stream.
    stream_names: Mapping[str, str]

    def list_skipped_lines(self) -> list[str]:
        """Return the reader's entries for its skipped lines, such as "a.csv, line 7: ..."."""
        entries = list(self.keywords["data"].left_out)
        for spool_path, stream_name in self.stream_names.items():
            entries = [entry.replace(spool_path, stream_name) for entry in entries]
        return entries

    def format_skipped_lines(self) -> str:
        """Return the last paragraph of a text report, or "" if no line was skipped."""
        entries = "".join(f"  {escape_controls(entry)}\n" for entry in self.list_skipped_lines())
        return f"\nLeft out:\n{entries}" if entries else ""

    def get_scales(self, role: str) -> list[Sequence[str]]:
        """Return the scales of each series of `role` ("x" or "y"); see `Point.to_fit_scale`."""
        names = self.x if role == "x" else self.y
        return list(map(self._get_series_scales, [names] if isinstance(names, str) else names))

    def _get_series_scales(self, name: str) -> Sequence[str]:
        """Return `name` and its nested arguments, such as "log(a)" and "a", up to a file column."""
        scales = list_candidate_names(name)
        # Skip numbered columns: column_names() would parse a header of "1,2" as a data row.
        if len(scales) > 1 and not scales[-1].isdecimal():
            with contextlib.suppress(ValueError):  # The first pass reports an unreadable file.
                column_names = set(map(normalize_name, self.keywords["data"].column_names()))
                for depth, scale in enumerate(scales, 1):
                    if normalize_name(scale) in column_names:
                        return scales[:depth]
        return scales


@contextlib.contextmanager
def open_input(options: argparse.Namespace, *, needs_second_pass: bool) -> Iterator[FileInput]:
    """Resolve the input files and columns, and validate the output paths against the inputs."""
    paths = options.files
    source = _scan_files(paths, options)
    validate_outputs(options, [*source.paths, *([STDIN_FILENO] if "-" in paths else [])])
    with contextlib.ExitStack() as spool_stack:
        # With --cache, a pipe is not spooled, so that the first pass rejects it.
        if needs_second_pass and options.cache is None and any(map(is_stream, paths)):
            paths = [
                spool_stack.enter_context(_spool_stream(path)) if is_stream(path) else path
                for path in paths
            ]
            source = _scan_files(paths, options)
        stream_names = {
            path: _format_stream_name(original_path)
            for path, original_path in zip(paths, options.files, strict=True)
            if path != original_path
        }
        x, y = options.x, options.y
        if y is not None and len(y) == 1:
            (y,) = y  # A list of one name would add a series axis to the fit.
        if x is None or y is None:
            x, y = _infer_columns(source.column_names(), x, y)
        yield FileInput(x, y, {"data": source, "weights": options.weights}, stream_names)


def _scan_files(paths: list[str], options: argparse.Namespace) -> Scan:
    return scan(
        paths,
        where=options.where,
        sep=options.sep,
        decimal=options.decimal,
        encoding=options.encoding,
        na_values=options.na_values,
        date_format=options.date_format,
        header=not options.no_header,
        skip_lines=options.skip_lines or (),
        strip=options.strip or "",
        quote=None if options.quote == "none" else options.quote or "auto",
        as_is=options.as_is,
    )


@contextlib.contextmanager
def _spool_stream(path: str) -> Iterator[str]:
    """Copy standard input or a pipe to a private temporary file, and yield that file's path."""
    with tempfile.TemporaryDirectory(prefix="slrfast-") as directory:
        spool_path = os.path.join(directory, "rows")
        with (
            contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as stream,
            add_path_to_errors(spool_path),
            Path(spool_path).open("wb") as spool_file,
        ):
            shutil.copyfileobj(stream, spool_file)
        try:
            yield spool_path
        except ValueError as error:
            raise ValueError(str(error).replace(spool_path, _format_stream_name(path))) from error


def _format_stream_name(path: str) -> str:
    return "standard input" if path == "-" else path


def _infer_columns(column_names: list[str], x: str | None, y: str | None) -> tuple[str, str]:
    """Infer the omitted `x` or `y` from `column_names`, which must have two entries."""
    if len(column_names) == 2:
        specified_name = x if y is None else y
        if specified_name is None:
            return column_names[0], column_names[1]
        used_names = set(map(normalize_name, list_candidate_names(specified_name)))
        unused_names = [name for name in column_names if normalize_name(name) not in used_names]
        if len(unused_names) == 1:
            return (
                (specified_name, unused_names[0])
                if y is None
                else (unused_names[0], specified_name)
            )
    name_list = ", ".join(map(repr, column_names[:_MAX_LISTED_COLUMNS]))
    ellipsis = ", ..." if len(column_names) > _MAX_LISTED_COLUMNS else ""
    function_hint = format_function_hint(list_candidate_names(x if y is None else y)[-1])
    raise ValueError(
        "-x and -y are required unless the file has 2 columns that determine them; the file has "
        f"{name_list}{ellipsis}{function_hint}"
    )


def merge_states(options: argparse.Namespace) -> Moments:
    """Load and merge the states. Each is regrouped first, so only the --by keys must match."""
    _reject_duplicate_states(options.states)
    total, has_groups = None, False
    for path in options.states:
        state = Moments.load(path)
        key_count = len(state.groups or ())
        has_groups |= bool(key_count)
        try:
            state = _rename_state(state, options.rename)
            if options.by and not key_count:
                raise ValueError("--by requires groups, but the state has none")
            if key_count and (options.by or options.total):
                state = state.regroup(options.by)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
        drops_keys = (options.by or options.total) and key_count > len(options.by or ())
        if drops_keys and options.save and is_same_file_as_any(Path(options.save), [path]):
            raise ValueError(
                f"--save {options.save}: the output must not overwrite an input "
                "state when --by or --total drops key columns; pass a different path"
            )
        total = state if total is None else _add_state(total, state, path)
    if not has_groups and (options.total or options.compare):
        flag = "--total" if options.total else "--compare"
        raise ValueError(f"{flag} requires groups, but the states were not fitted with --by")
    assert total is not None
    return total


def get_fit_scales(fit: Fit, role: str) -> list[Sequence[str]]:
    """Return the scales of each series of `role` ("x" or "y"); see `Point.to_fit_scale`."""
    names = getattr(get_model(fit).series, role, None) or [getattr(fit, f"{role}_name")]
    return [list_candidate_names(str(name)) for name in names]


def _reject_duplicate_states(paths: Sequence[str]) -> None:
    """Raise if two paths resolve to one file, whose rows would be counted twice."""
    paths_by_identity: dict[object, str] = {}
    for path in paths:
        file_stat = os.stat(path)
        # st_ino is 0 on file systems without inode numbers.
        file_id = file_stat.st_dev, file_stat.st_ino or os.path.realpath(path)
        if file_id in paths_by_identity:
            raise ValueError(
                f"{paths_by_identity[file_id]} and {path} are the same state file, whose rows "
                "would be counted twice; list each state once"
            )
        paths_by_identity[file_id] = path


def _rename_state(state: Moments, names: Sequence[str] | None) -> Moments:
    """Return `state` with x and y renamed to `names`, or unchanged if there are none."""
    if not names:
        return state
    x, y = (None if name == _KEEP_NAME else name for name in names)
    try:
        return state.rename(x=x, y=y)
    except ValueError as error:
        raise ValueError(
            f"--rename must be {_KEEP_NAME} for an x or y that has named series, as in "
            f"--rename X {_KEEP_NAME}; got {' '.join(names)}"
        ) from error


def _add_state(total: Moments, state: Moments, path: str) -> Moments:
    try:
        total += state
    except (ValueError, TypeError) as error:
        mismatch_text = _describe_mismatch(total, state)
        raise ValueError(
            f"{path} cannot be merged with the preceding states: {mismatch_text}"
        ) from error
    return total


def _describe_mismatch(total: Moments, state: Moments) -> str:
    """Return why two states cannot be merged. Advise --rename only if renaming is sufficient."""
    x = state.x_name if total.x_name == "x" else total.x_name
    y = state.y_name if total.y_name == "y" else total.y_name
    names = [x, y]
    if bool(total.series) != bool(state.series):
        names = []
    elif total.series:
        names = [
            _KEEP_NAME if total.x_name == state.x_name else x,
            _KEEP_NAME if total.y_name == state.y_name else y,
        ]
    try:
        _rename_state(total, names) + _rename_state(state, names)
    except (ValueError, TypeError) as error:
        return str(error)
    return (
        f"this state regresses {state.y_name!r} on {state.x_name!r}, but the preceding states "
        f"regress {total.y_name!r} on {total.x_name!r}; if x and y are the same quantities on the "
        "same scales in all states, "
        f"add --rename {' '.join(map(quote_argument, names))}"
    )
