"""Applying a `where=` predicate to rows, `key=value` directories and Polars queries."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import polars as pl

from slrfast._columns.names import normalize_name
from slrfast._sources.files.header import MISSING_PATTERN
from slrfast._sources.files.inputs import File, convert_partition_dates
from slrfast._sources.files.predicate import Predicate, PredicateColumn
from slrfast._sources.files.scan_state import WHERE, Match, ScanState, format_cell
from slrfast._sources.files.values import ColumnParser, mask_na_values, parse_keys
from slrfast._util.types import Array

type RowNumbers = Array | pl.Series | range

_TEXT_DTYPES = pl.String, pl.Categorical, pl.Enum
_BOOLEANS = frozendict(
    dict.fromkeys(["true", "t", "yes", "1"], True) | dict.fromkeys(["false", "f", "no", "0"], False)
)
_TRAILING_ZEROS = r"^([-+]?\d+)[.,]0*$|^([-+]?\d+[.,]\d*?)0+$"


class RowFilter:
    """Evaluates a predicate on the rows of one file, and parses the columns that are text.

    `partition_keys` maps the predicate's partition column names to their directory keys.
    `is_untyped` is true for a text file, in which a marker such as "NA" may be a missing value.
    """

    def __init__(
        self,
        predicate: Predicate,
        file_label: str,
        state: ScanState,
        row_noun: str,
        partition_keys: Mapping[str, str],
        is_untyped: bool = False,
    ) -> None:
        self._predicate, self._state, self._is_untyped = predicate, state, is_untyped
        self._file_label, self._row_noun = file_label, row_noun
        self._partition_dtypes = {
            name: state.partition_dtypes[key] for name, key in partition_keys.items()
        }
        self.parsers = {
            column: ColumnParser(
                column.name, column.kind in ("time", "value"), file_label, state, row_noun
            )
            for column in predicate.columns
            if column.is_parsed and column.kind != "boolean"
        }
        # The parsed columns from the last call to `compute_mask`.
        self.values: dict[PredicateColumn, pl.Series] = {}

    def compute_mask(
        self,
        cells: Mapping[str, pl.Series],
        row_numbers: RowNumbers,
        iter_lookahead: Callable[[str], Iterable[pl.Series]] = lambda _: (),
        validate: bool = True,
    ) -> pl.Series:
        """Return the predicate's row mask. `cells` and `iter_lookahead` are keyed by column name.

        An invalid cell is null. If `validate`, it is an error unless the conjuncts on the other
        columns exclude its row.
        """
        invalid_rows = {}
        for column in self._predicate.columns:
            parsed = self._parse_column(column, cells[column.name], row_numbers, iter_lookahead)
            self.values[column], invalid_rows[column] = parsed

        def evaluate_predicate(predicate: Predicate) -> pl.Series:
            columns = [self.values[column] for column in predicate.columns]
            return predicate.compute_mask(columns, len(row_numbers), self._file_label)

        for column, rows in invalid_rows.items():
            if rows and validate:
                # Ignore conjuncts on any column that is invalid in `rows`: its nulls would exclude
                # the rows and hide the error.
                names = {
                    name
                    for (name, _), other_rows in invalid_rows.items()
                    if not set(other_rows).isdisjoint(rows)
                }
                other_conjuncts, _ = self._predicate.partition_conjuncts(
                    set(self._predicate.names) - names
                )
                if len(
                    passing_rows := pl.Series(rows).filter(
                        evaluate_predicate(other_conjuncts).gather(rows)
                    )
                ):
                    invalid_cells = cells[column.name].gather(passing_rows).cast(pl.String)
                    raise self._make_error(column, invalid_cells, row_numbers[passing_rows[0]])
        return evaluate_predicate(self._predicate)

    def _parse_column(
        self,
        column: PredicateColumn,
        cells: pl.Series,
        row_numbers: RowNumbers,
        iter_lookahead: Callable[[str], Iterable[pl.Series]],
    ) -> tuple[pl.Series, list[int]]:
        """Return the values of `column`, and the indexes of its invalid cells."""
        options = self._state.options
        if cells.dtype not in _TEXT_DTYPES:
            return mask_na_values(cells, options), []
        cells = cells.cast(pl.String) if column.is_parsed else cells
        partition_dtype = self._partition_dtypes.get(column.name, pl.String())
        if partition_dtype.is_temporal() and column.kind in ("time", "value"):
            return convert_partition_dates(cells, partition_dtype), []
        if parser := self.parsers.get(column):
            return parser.parse_cells(cells, row_numbers, lambda: iter_lookahead(column.name))
        if self._is_untyped or column.kind == "boolean":
            cells = parse_keys(cells, options, False)
            if column.kind != "text":
                cells = cells.set(cells.str.contains(MISSING_PATTERN).fill_null(False), None)
            if column.kind == "any":  # Strip trailing zeros, so that "1.50" equals "1.5".
                cells = cells.str.replace(_TRAILING_ZEROS, "${1}${2}")
        if column.kind != "boolean":
            return cells, []
        values = cells.str.to_lowercase().replace_strict(
            _BOOLEANS, default=None, return_dtype=pl.Boolean
        )
        return values, (values.is_null() & cells.is_not_null()).arg_true().to_list()

    def _make_error(self, column: PredicateColumn, cells: pl.Series, row_number: int) -> ValueError:
        if parser := self.parsers.get(column):
            return parser.make_error(cells, row_number)
        return ValueError(
            f"{self._file_label}, {self._row_noun} {row_number}, column {column.name!r}: "
            f"{format_cell(cells[0])} must be one of {', '.join(_BOOLEANS)}, because where uses "
            "the column as a Boolean"
        )


def select_files(
    files: list[File],
    predicate: Predicate,
    state: ScanState,
    find_stored_names: Callable[[File, set[str]], Iterable[str]],
) -> tuple[list[File], Predicate]:
    """Return the files whose directories pass `predicate`, and the rest of the predicate.

    A stored column takes precedence over a directory key, so `find_stored_names` looks for the keys
    in every file. If no file passes, the first is kept with the whole predicate, for its columns.
    """
    common_keys = set.intersection(*(set(file.partitions) for file in files))
    keys_by_name = {
        name: key
        for name in predicate.names
        # An exact match sorts last, so it overwrites case-insensitive matches.
        for key in sorted(common_keys, key=name.__eq__)
        if normalize_name(key) == normalize_name(name)
    }
    cells = {
        name: pl.Series([file.partitions[key] for file in files], dtype=pl.String)
        for name, key in keys_by_name.items()
    }

    def filter_files(names: Collection[str]) -> tuple[list[File], Predicate]:
        on_directories, on_rows = predicate.partition_conjuncts(names)
        row_filter = RowFilter(on_directories, "key=value directories", state, "file", keys_by_name)
        mask = row_filter.compute_mask(cells, range(1, len(files) + 1))
        selected = [files[index] for index in mask.arg_true()]
        return (selected, on_rows) if selected else (files[:1], predicate)

    if not predicate.partition_conjuncts(keys_by_name)[0].conjuncts:
        return files, predicate
    key_names = set(map(normalize_name, keys_by_name))
    stored_names = {*find_stored_names(file, key_names) for file in files}
    return filter_files([name for name in keys_by_name if normalize_name(name) not in stored_names])


def filter_query(
    query: pl.LazyFrame,
    matches: Sequence[Match],
    dtypes: Sequence[pl.DataType],
    state: ScanState,
    file_label: str,
) -> pl.LazyFrame | None:
    """Push the predicate down into the scan `query`, or return None if it needs a `RowFilter`.

    `dtypes` are those of the stored columns, which keep their indexes in the result.
    """
    assert state.predicate is not None
    index_by_name = {name: index for role, name, index in matches if role == WHERE}
    indexes = {column: index_by_name[column.name] for column in state.predicate.columns}
    if state.options.na_values or any(
        index >= len(dtypes) or (column.is_parsed and dtypes[index] in _TEXT_DTYPES)
        for column, index in indexes.items()
    ):
        return None
    expression = state.predicate.bind_dtypes(
        [dtypes[index] for index in indexes.values()], file_label
    )
    aliases = (pl.nth(index).alias(column.alias) for column, index in indexes.items())
    return query.with_columns(aliases).filter(expression)
