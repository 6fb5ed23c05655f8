"""The sources that may read files: paths, scans, LazyFrames, and iterables of other sources.

A `Scan` detects the format of each of its `inputs`, and dispatches to one of two readers:

    text   delimited or aligned text, with `header`, `split` and `totals`
    typed  Parquet, Arrow IPC and JSON Lines

Both parse text cells in `values` and `dates`, check consistency across files in `scan_state`, and
yield the tables of `streams`. Polars is imported when the first file is read.
"""

import codecs
import functools
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Set
from contextlib import suppress
from itertools import groupby
from typing import Any

lazy import polars

from slrfast._columns.names import normalize_name
from slrfast._data.arrow import view_columns
from slrfast._data.request import (
    ColumnSpec,
    DenseTable,
    LocalRunner,
    Request,
    Source,
    SourceTable,
    match_names,
)
from slrfast._sources.files.inputs import STDIN, detect_compression, expand_paths
from slrfast._sources.files.options import Options, format_option, parse_ranges
from slrfast._sources.files.scan_state import (
    WHERE,
    ColumnFormats,
    ColumnSpecs,
    ScanState,
    SkippedLines,
    record_skipped_lines,
)
from slrfast._sources.files.streams import collect_batches, concat_small_tables, translate_errors
from slrfast._sources.tables import require_defined_order
from slrfast._util.polars_guard import require_polars
lazy from slrfast._sources.files.dates import DateFormat
lazy from slrfast._sources.files.header import HeaderFinder
lazy from slrfast._sources.files.inputs import File, infer_partition_dtypes
lazy from slrfast._sources.files.predicate import Predicate, parse_predicate
lazy from slrfast._sources.files.row_filter import select_files
lazy from slrfast._sources.files.text import read_text, validate_batched_files
lazy from slrfast._sources.files.typed import (
    is_json_lines,
    read_column_names,
    read_columnar,
    read_json_lines,
    read_key_names,
    validate_json_keys,
)

_SEPARATOR_ALIASES = frozendict(
    {"\\t": "\t", "tab": "\t", "space": " ", "spaces": " ", r"\s+": " "}
)
_COLUMNAR_MAGIC = frozendict(
    {b"PAR1": "parquet", b"ARROW1": "ipc", b"\xff\xff\xff\xff": "ipc stream"}
)
_PREFIX_BYTES = 4096


class Scan:
    """Files and their reading options, as returned by `scan`. Pass it as `data`.

    Examples
    --------
    >>> import pathlib, tempfile, slrfast
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "trial.csv")
    ...     _ = path.write_text("dose,response\\nmg,ml\\n1,2\\n2,4\\n3,6\\n")
    ...     source = slrfast.scan(path)
    ...     source.column_names(), slrfast.fit("dose", "response", data=source).slope
    (['dose', 'response'], 2.0)
    >>> source.left_out[0].endswith("trial.csv, line 2: head")
    True
    """

    def __init__(
        self,
        paths: list[str],
        options: Options,
        has_encoding: bool = False,
        predicate: Predicate | None = None,
    ) -> None:
        self._options, self._predicate = options, predicate
        self._has_encoding = has_encoding
        self._files = [File(path, options) for path in paths]
        self._formats_by_path: dict[str, str] = {}
        # The names "1", "2", ... that `column_names` returned for a file with no header.
        self._generated_names: set[str] = set()
        self._skipped_lines = SkippedLines()
        if not self.reads_pipe:  # Detecting a pipe's format would block until it has data.
            self._validate_text_options()

    def __repr__(self) -> str:
        suffix = f" and {len(self._files) - 1} more" if len(self._files) > 1 else ""
        return f"<scan of {self._files[0].label}{suffix}>"

    @property
    def paths(self) -> list[str]:
        """The files to be read, excluding standard input."""
        return [file.path for file in self._files if file.path != STDIN]

    @property
    def reads_pipe(self) -> bool:
        """Whether some of the input can be read only once."""
        return any(file.is_pipe for file in self._files)

    @property
    def left_out(self) -> list[str]:
        """The lines that the latest pass skipped: preamble, head, comment, summary or footer."""
        return list(self._skipped_lines.format_entries())

    def column_names(self) -> list[str]:
        """Return the columns of the first file: "1", "2" and so on if it has no header."""
        require_polars()
        names = self._read_names(self._files[0])
        are_numbered = names == [str(index + 1) for index in range(len(names))]
        if are_numbered and self._get_format(self._files[0]) == "text":
            self._generated_names = set(names)
        return names

    def _read_names(self, file: File) -> list[str]:
        with translate_errors(file.label):
            file_format = self._get_format(file)
            if file_format == "json lines":
                return read_key_names(file)
            if file_format != "text":
                return read_column_names(file, file_format)
            return HeaderFinder(file, file.peek_first_block(), self._options).find_column_names()

    def _find_stored_names(self, file: File, names: Set[str]) -> Set[str]:
        """Return the subset of the normalized `names` that `file` stores as columns."""
        with suppress(ValueError):  # If `file` is selected, its reader raises the error again.
            if self._get_format(file) == "text":
                # Searching the text takes a fraction of the time of finding the header.
                text = normalize_name(file.peek_first_block().decode(errors="replace"))
                words = (rf"{name}(?<!\w{name})(?!\w)" for name in map(re.escape, names))
                if not any(re.search(word, text) for word in words):
                    return set()
            return names & set(map(normalize_name, self._read_names(file)))
        return set()

    def tables(
        self, column_specs: ColumnSpecs, formats: ColumnFormats | None = None
    ) -> Iterator[SourceTable]:
        """Yield the requested columns of every file, in row order and bounded memory.

        `formats` is shared by the scans of one fit, whose files must be consistent.
        """
        require_polars()
        return concat_small_tables(self._read_tables(column_specs, formats))

    def _read_tables(
        self, column_specs: ColumnSpecs, formats: ColumnFormats | None
    ) -> Iterator[SourceTable]:
        files, state = self._start_pass(column_specs, formats)
        yield from self._read_files(files, state)
        self._finish_pass(state)

    def _start_pass(
        self, column_specs: ColumnSpecs, formats: ColumnFormats | None = None
    ) -> tuple[list[File], ScanState]:
        """Return the files to read, and the state that they share."""
        require_polars()
        self._validate_text_options()
        for role, (name, *_) in column_specs:
            if not isinstance(name, str):
                raise TypeError(
                    f"with a file as data, {role} must be a column name as a str; got {name!r}. "
                    'A position is also a str, counted from 1: "1" is the first column'
                )
        options = self._options
        if all(candidate_names[-1] in self._generated_names for _, candidate_names in column_specs):
            options = options._replace(header=False)  # A first row "1,2" is data, not names.
        dtypes = infer_partition_dtypes(self.paths)
        state = ScanState(column_specs, options, formats or ColumnFormats(), dtypes)
        self._skipped_lines = state.skipped
        files = self._files
        if self._predicate is not None:
            files, predicate = select_files(files, self._predicate, state, self._find_stored_names)
            if predicate.conjuncts:
                state.predicate = predicate
                state.column_specs = [
                    *column_specs,
                    *(ColumnSpec(WHERE, (name,)) for name in predicate.names),
                ]
        state.unvalidated_files = list(files)
        # Validate now, because a cached fit may never call `_read_files`.
        if self._get_format(files[0]) == "json lines":
            self._validate_json_keys(state)
        return files, state

    def _read_files(self, files: list[File], state: ScanState) -> Generator[SourceTable]:
        for file_format, group in groupby(files, self._get_format):
            if file_format == "text":
                yield from read_text(group, state)
            elif file_format == "json lines":
                self._validate_json_keys(state)
                for file in group:
                    yield from read_json_lines(file, state)
            else:
                yield from read_columnar(group, file_format, state)

    def _validate_json_keys(self, state: ScanState) -> None:
        files = state.unvalidated_files.copy()  # With a cache, another thread may clear the list.
        if json_files := [file for file in files if self._get_format(file) == "json lines"]:
            validate_json_keys(json_files, state.column_specs)
        state.unvalidated_files.clear()

    def _finish_pass(self, state: ScanState) -> None:
        """Validate decimal separators, missing-value codes and options across all files."""
        if state.formats.has_both_decimals:
            validate_batched_files(state)
        state.validate_sentinels()
        self._reject_unused_options(state)

    def _get_format(self, file: File) -> str:
        if file.path not in self._formats_by_path:
            self._formats_by_path[file.path] = _detect_format(file)
        return self._formats_by_path[file.path]

    def _has_format(self, *formats: str) -> bool:
        return any(self._get_format(file) in formats for file in self._files)

    def _validate_text_options(self) -> None:
        options = self._options
        is_set = {
            "sep (--sep)": options.sep,
            "header (--no-header)": not options.header,
            "skip_lines (--skip-lines)": options.skip_lines,
            "quote (--quote)": options.quote != "auto",
            "as_is (--as-is)": options.as_is,
        }
        if self._has_encoding and not self._has_format("text", "json lines"):
            is_set["encoding (--encoding)"] = True
        if (names := [name for name in is_set if is_set[name]]) and not self._has_format("text"):
            raise ValueError(
                f"{' and '.join(names)} must be omitted, because "
                "no file is delimited or aligned text"
            )
        if options.skip_lines and self._has_format("json lines"):
            raise ValueError(
                "skip_lines (--skip-lines) must be omitted, because a file is JSON Lines"
            )

    def _reject_unused_options(self, state: ScanState) -> None:
        options, used_options = self._options, state.used_options
        if options.date_format and "date_format" not in used_options and state.has_x:
            x_name = next(
                candidate_names[-1] for role, candidate_names in state.column_specs if role == "x"
            )
            raise ValueError(
                f"{format_option('date_format', options.date_format)} does not apply: "
                f"{x_name} holds numbers or stored dates, not text in that format"
            )
        for name, value in (("decimal", options.decimal), ("strip", options.strip)):
            if value and name not in used_options and not self._has_format("text"):
                raise ValueError(
                    f"{format_option(name, value)} must be omitted, because "
                    "no column in use is text"
                )


def _detect_format(file: File) -> str:
    """Return "text", "json lines", "parquet", "ipc" or "ipc stream", by the file's content."""
    if not file.is_pipe:
        with open(file.path, "rb", buffering=0) as stream:
            prefix = stream.read(_PREFIX_BYTES)
        for magic, file_format in _COLUMNAR_MAGIC.items():
            if prefix.startswith(magic):
                return file_format
        if b"{" not in prefix and not detect_compression(prefix):
            return "text"
    require_polars()
    return "json lines" if is_json_lines(file.peek_first_block()) else "text"


def scan(
    path: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    where: str | None = None,
    sep: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    na_values: str | float | Iterable[str | float] = (),
    date_format: str | None = None,
    header: bool = True,
    skip_lines: str | Iterable[int] = (),
    strip: str = "",
    quote: str | None = "auto",
    as_is: bool = False,
) -> Scan:
    """Return a source of rows from files, with options for reading them.

    A bare path works as `data` too; `scan` is for files that need an option. No row is read
    until the result is used, and it can be used again unless it reads a pipe.

    Parameters
    ----------
    path : str, path or a list of them
        A file, a glob, a directory, or "-" for standard input. Files are Parquet, Arrow IPC,
        JSON Lines, or delimited or space-aligned text. JSON Lines and text may be compressed
        with gzip, bzip2, xz or Zstandard.
    where : str, optional
        An SQL predicate, such as "status = 'ok' and load > 0", on columns of the files or of their
        ``key=value`` directories. Rows that fail it count in neither `n` nor `n_missing`.
    sep : str, optional
        The character between fields; " " means any run of spaces and tabs. By default, the
        comma, semicolon, tab, bar or spaces that the header has.
    decimal : {".", ","}, optional
        The decimal separator. By default it is inferred from each column's values.
    encoding : str, optional
        The encoding of text and JSON Lines files, if it is not UTF-8.
    na_values : list of str or numbers, optional
        Cells to treat as missing, in addition to empty ones and the usual markers.
    date_format : str, optional
        The format of dates in `strptime` directives, such as "%d/%m/%Y".
    header : bool, default True
        If False, text files have no header, and their columns are "1", "2" and so on.
    skip_lines : str or list of int, optional
        Lines to skip in each text file, counted from 1: "2,5:7,40:" is lines 2, 5, 6, 7,
        and those from 40 on.
    strip : str, optional
        Characters to drop from the ends of a number, such as the flags in "12.5 p".
    quote : {"auto", '"', None}, default "auto"
        None makes quotes ordinary characters. By default they enclose cells, but a cell that
        spans full rows is an error; '"' accepts it.
    as_is : bool, default False
        If True, skip nothing under the header of a text file but blank lines, detect no
        missing-value codes, and read YYYYMMDD as a number.

    Returns
    -------
    Scan
        A source to pass as `data`.

    Examples
    --------
    >>> import pathlib, tempfile, slrfast
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "trial.csv")
    ...     _ = path.write_text("dose;response\\n1;2,5\\n2;-999\\n3;3,5\\n5;4,5\\n")
    ...     fit = slrfast.fit("dose", "response", data=slrfast.scan(path, na_values=[-999]))
    >>> fit.slope, fit.n_missing
    (0.5, 1)
    """
    if sep is not None:
        sep = _SEPARATOR_ALIASES.get(sep, sep)
        if len(sep) != 1 or not sep.isascii() or sep in '"\r\n':
            raise ValueError(
                f"sep must be one ASCII character, not a quote or newline; got {sep!r}"
            )
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ','; got {decimal!r}")
    for name, flag in (("header", header), ("as_is", as_is)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False; got {flag!r}")
    if quote not in ("auto", '"', None):
        raise ValueError(f"quote must be 'auto', '\"' or None; got {quote!r}")
    if not isinstance(strip, str) or re.search(r"[-\d.,\u2212]", strip):
        raise ValueError(f"strip must be text with no digit, minus, point or comma; got {strip!r}")
    if isinstance(skip_lines, int):
        raise TypeError(
            f"skip_lines must be text or a list: '{skip_lines}' for that line, "
            f"or ':{skip_lines}' for all lines up to it; got {skip_lines}"
        )
    line_ranges = skip_lines if isinstance(skip_lines, str) else ",".join(map(str, skip_lines))
    codec = "utf-8" if encoding is None else encoding
    try:
        "".encode(codec)  # Unlike `codecs.lookup`, `str.encode` rejects binary codecs.
    except LookupError:
        raise ValueError(f"encoding must name a text encoding; got {encoding!r}") from None
    markers = [na_values] if isinstance(na_values, (str, int, float)) else na_values
    options = Options(
        sep=sep,
        decimal=decimal,
        encoding=codecs.lookup(codec).name,
        na_values=tuple(str(marker).strip() for marker in markers),
        date_format=None if date_format is None else DateFormat(date_format).text,
        header=header,
        skip_lines=parse_ranges(line_ranges) if line_ranges else (),
        strip=strip,
        quote=quote,
        as_is=as_is,
        has_many_files=False,
    )
    predicate = None
    if where is not None:
        require_polars()
        predicate = parse_predicate(where)
    patterns = [path] if isinstance(path, (str, os.PathLike)) else list(path)
    if not patterns:
        raise ValueError("path must name at least one file; got an empty list")
    paths = expand_paths(list(map(os.fsdecode, patterns)))
    options = options._replace(has_many_files=len(paths) > 1)
    return Scan(paths, options, encoding is not None, predicate)


class _TextSource(Source):
    """A source that may read text files, and so records the lines that it skips."""

    def read_tables(
        self, specs: Sequence[ColumnSpec], column_formats: ColumnFormats | None = None
    ) -> Iterator[SourceTable]:
        """Return tables of the columns in `specs`, checking each file against `column_formats`."""
        raise NotImplementedError

    def reduce_rows(self, run_locally: LocalRunner, reducer: Any, request: Request) -> Any:
        with record_skipped_lines() as record:
            result = run_locally(reducer, request)
        self.skipped_lines = record.format_entries()
        return result


class FileSource(_TextSource):
    """A path, a list of paths or a `Scan`."""

    reads_on_threads = True

    @functools.cached_property
    def _scan(self) -> Scan:
        return self.data if isinstance(self.data, Scan) else scan(self.data)

    @property
    def can_be_read_twice(self) -> bool:
        return not self._scan.reads_pipe

    def read_tables(
        self, specs: Sequence[ColumnSpec], column_formats: ColumnFormats | None = None
    ) -> Iterator[SourceTable]:
        return self._scan.tables(specs, column_formats)


class IterableSource(_TextSource):
    """An iterable, each of whose items is a source of consecutive rows."""

    def __init__(self, data: Any, resolve_item: Callable[[Any], Source]) -> None:
        super().__init__(data)
        self._resolve_item = resolve_item
        self._is_sequence = isinstance(data, list | tuple)
        self._order_requirement: tuple[str, Set[str]] | None = None

    @property
    def can_be_read_twice(self) -> bool:
        return self._is_sequence and all(
            self._resolve_item(item).can_be_read_twice for item in self.data
        )

    def require_order(self, call_name: str, key_names: Set[str]) -> None:
        """Store `call_name` and `key_names`, so that `_read_item` checks each item's row order."""
        self._order_requirement = call_name, key_names

    def read_tables(
        self, specs: Sequence[ColumnSpec], column_formats: ColumnFormats | None = None
    ) -> Iterator[SourceTable]:
        column_formats = column_formats or ColumnFormats()
        for item in self.data:
            yield from self._read_item(item, specs, column_formats)

    def read_dense_tables(self, specs: Sequence[ColumnSpec]) -> Iterator[SourceTable | DenseTable]:
        names, column_formats = [spec.spellings[0] for spec in specs], ColumnFormats()
        for item in self.data:
            if arrays := view_columns(item, names):
                yield DenseTable(arrays, self._is_sequence)
            else:
                yield from self._read_item(item, specs, column_formats)

    def _read_item(
        self, item: Any, specs: Sequence[ColumnSpec], column_formats: ColumnFormats
    ) -> Iterator[SourceTable]:
        source = self._resolve_item(item)
        if self._order_requirement is not None:
            source.require_order(*self._order_requirement)
        if isinstance(source, _TextSource):
            tables = source.read_tables(specs, column_formats)
        else:
            tables = source.read_tables(specs)
        for table in tables:
            # An iterator may reuse an item's buffers for the next item.
            yield table if self._is_sequence else table._replace(owns_buffers=False)


class LazyFrameSource(Source):
    """A Polars query. It can run twice, but may then yield its rows in another order."""

    reads_on_threads = True

    def require_order(self, call_name: str, key_names: Set[str]) -> None:
        require_defined_order(self.data, call_name, key_names)

    def read_tables(self, specs: Sequence[ColumnSpec]) -> Iterator[SourceTable]:
        names = match_names(specs, self.data.collect_schema().names())
        return map(_to_table, collect_batches(self.data.select(map(_select_column, names))))


def _select_column(name: str) -> Any:
    # `polars.col` treats "*" and "^...$" as patterns, so these names are escaped.
    escaped = "".join(char if char.isalnum() else f"\\x{{{ord(char):x}}}" for char in name)
    return polars.col(f"^{escaped}$" if name == "*" or name.startswith("^") else name)


def _to_table(frame: Any) -> SourceTable:
    # Arrow cannot export a name that holds NUL.
    columns = {
        series.name: series.alias("") if "\0" in series.name else series
        for series in frame.get_columns()
    }
    return SourceTable(columns, columns, True)
