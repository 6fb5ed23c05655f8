"""Detection of total rows: a certain total is skipped, and an ambiguous one raises ValueError.

A "label" is a text cell outside x and y, and a "total word" is one of `header.TOTAL_WORDS`. A
"candidate" is a row with a total word in a label. It "matches" if its x and y equal the sums of a
"section": the rows since the start of the table, a blank line or an earlier total. Otherwise it is
a "mismatch", and its label becomes a "category", whose rows are data. The "evidence" of a match is
its number of significant digits, because short numbers often match by coincidence.

An array of "sums" has the shape (..., 2, columns): the sum and the count of the finite values in
each x and y column.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import polars as pl

from slrfast._sources.files.header import (
    TOTAL_LABEL_PATTERN,
    TOTAL_WORD_PATTERN,
    TableLayout,
    is_word,
)
from slrfast._sources.files.inputs import File
from slrfast._sources.files.scan_state import ScanState
from slrfast._sources.files.split import ParsedBlock
from slrfast._util.types import Array

_MIN_EVIDENCE = 1.3  # Matches are treated as data if their summed evidence is below this.
_MIN_PARTIAL_EVIDENCE = 1.5  # The minimum evidence for a match of only x or only y.
_CONCLUSIVE_EVIDENCE = 2.5  # Matches with a lower summed evidence are ambiguous and raise.

_MIN_BUFFER_ROWS = 100
_MAX_BUFFER_BYTES = 96 << 20  # The limit on buffered text while `_TotalMatcher.is_pending`.
# After this many consecutive mismatches with no evidence of totals, labels must match
# TOTAL_LABEL_PATTERN instead of TOTAL_WORD_PATTERN.
_MAX_MISMATCHES = 200
_MAX_SUBSECTIONS = 500  # The number of recent section starts that `_add_total` always keeps.
_MAX_LEADING_ROWS = 5  # The maximum number of nested totals at the top of a table.
_MAX_FOOTER_ROWS = 20
_SCALES = 10.0 ** np.arange(10)

MEAN_WORDS = ["average", "avg", "mean", "mittelwert", "durchschnitt", "moyenne", "promedio"]
_MEAN_WORD_PATTERN = re.compile(rf"(?i)\b(?:{'|'.join(MEAN_WORDS)})\b")
_STATISTIC_PATTERN = re.compile(
    r"(?i)^\W*(?:n|count|anzahl|observations|m(?:in|ax)(?:imum)?|median|mode|range|variance|var|"
    r"s\.?[de]|sem|cv|rsd|iqr|q[13]|skew(?:ness)?|kurtosis|\d\d?%|all|overall|"
    r"(?:standard|std?)\.? ?(?:dev(?:iation)?|err(?:or)?)?(?:\.[sp])?)\W*$"
)
_ENGLISH_TOTAL_PATTERN = re.compile(r"(?i)^\W*(?:total|(grand) totals?)\W*$")
_SUBTOTAL_PATTERN = re.compile(r"(?i)\b(?:sub-?total|zwischensumme)")
_LOW_EVIDENCE_REASON = "its values have so few digits that they may equal the sums by chance"


class _Reader(Protocol):
    """The members of `text.FileReader` that this module uses."""

    file: File
    state: ScanState
    layout: TableLayout
    summed_indexes: list[int]

    def skip_rows(self, rows: ParsedBlock, kind: str, lines: list[int]) -> ParsedBlock: ...


def skip_totals(blocks: Iterable[ParsedBlock], reader: _Reader) -> Iterator[ParsedBlock]:
    """Yield `blocks` without their totals. Blocks are buffered while a candidate is undecided."""

    def pop_block() -> ParsedBlock:
        block = buffer.pop(0)
        lines = block.cells.lines.tolist() if matcher.totals else ()
        return reader.skip_rows(
            block, "summary", [line for line in lines if matcher.totals.pop(line, None)]
        )

    matcher, buffer, first_block = _TotalMatcher(reader), list[ParsedBlock](), None
    for block in blocks:
        buffer.append(block)
        first_block = first_block or block
        matcher.add_block(block)
        while sum(map(len, buffer[1:])) >= _MIN_BUFFER_ROWS:
            if (
                matcher.is_pending
                and sum(len(block.cells.text) for block in buffer) < _MAX_BUFFER_BYTES
            ):
                break
            if matcher.leading_evidence >= _CONCLUSIVE_EVIDENCE:
                raise ValueError(
                    f"{reader.file.label}, line {matcher.mismatches[0].line}: totals that precede "
                    f"their rows require a file of at most {_MAX_BUFFER_BYTES >> 20} MB; "
                    "remove them"
                )
            matcher.validate_totals()
            yield pop_block()
    if first_block:
        first_buffered_line = buffer[0].cells.first_line
        matcher.match_table_sums(first_buffered_line)
        if matcher.may_have_leading_totals and any(block is first_block for block in buffer):
            reverse_matcher = _TotalMatcher(reader, step=-1)
            for block in reversed(buffer):
                reverse_matcher.add_block(block)
            reverse_matcher.match_table_sums(first_buffered_line)
            matcher = max(matcher, reverse_matcher, key=lambda matcher: matcher.evidence)
        matcher.validate_totals()
        _EdgeValidator(reader, matcher, first_block, buffer).validate_edges()
    while buffer:
        yield pop_block()


class _Candidate(NamedTuple):
    """A row with a total word in a label that is not a category. Arrays have shape (columns,)."""

    line: int
    label: str
    values: Array
    resolution: Array
    digits: Array

    def count_summed_rows(self, sections: Array) -> int:
        """Return the row count of the longest section whose sums equal `values`, or 0.

        `sections` has the shape (n, 2, columns).
        """
        has_sum = _is_sum(self.values, self.resolution, sections)
        is_match = (has_sum | np.isnan(self.values)).all(axis=1) & has_sum.any(axis=1)
        return int(sections[is_match, 1].max(initial=0))


class _TotalMatcher:
    """One pass that compares each candidate with the sums of the rows before it.

    `step` is 1 for the file's order, or -1 for the reverse, which finds totals above their rows.
    """

    def __init__(self, reader: _Reader, step: int = 1) -> None:
        self._reader, self._step, self._last_line = reader, step, 0
        # (candidate, evidence) by line number, for the totals in buffered blocks.
        self.totals: dict[int, tuple[_Candidate, float]] = {}
        self.mismatches: list[_Candidate] = []
        self.label_counts = Counter[str]()  # Counts above 1 are lower bounds for categories.
        self.evidence = 0.0  # The sum of the evidence of all totals.
        # The evidence that one of `_leading_rows` equals the sums of the rows below it, or -1.
        self.leading_evidence = -1.0
        # Maps the line number of each ambiguous total to the reason in its error message.
        self._ambiguities: dict[int, str] = {}
        self._categories: set[str] = set()
        self._total_counts = Counter[str]()
        self._leading_rows: list[tuple[_Candidate, Array]] = []
        self._consecutive_mismatches = 0
        # Cumulative sums from the start of the pass, including total rows.
        zero_sums = np.zeros((2, len(reader.summed_indexes)))
        self._sums = self._break_sums = self._last_total_sums = self._last_mismatch_sums = zero_sums
        self._skipped_sums = zero_sums
        self._section_starts = zero_sums[None]  # `data_sums` at the start of each section.

    @property
    def data_sums(self) -> Array:
        """The sums of the rows so far, without the totals."""
        return self._sums - self._skipped_sums

    @property
    def may_have_leading_totals(self) -> bool:
        is_undecided = any(row.label not in self._categories for row, _ in self._leading_rows[:1])
        return is_undecided or self.leading_evidence >= 0

    @property
    def is_pending(self) -> bool:
        """Whether later rows may change the result for the buffered rows."""
        evidence = next(reversed(self.totals.values()))[1] if self.totals else _CONCLUSIVE_EVIDENCE
        return (
            bool(self._ambiguities)
            or self.may_have_leading_totals
            or evidence < _CONCLUSIVE_EVIDENCE
        )

    @property
    def _label_pattern(self) -> re.Pattern[str]:
        has_many_mismatches = self._consecutive_mismatches >= _MAX_MISMATCHES and not self.evidence
        return TOTAL_LABEL_PATTERN if has_many_mismatches else TOTAL_WORD_PATTERN

    @np.errstate(all="ignore")
    def add_block(self, block: ParsedBlock) -> None:
        """Add `block` to the cumulative sums, and classify its candidates."""
        if not len(block):
            return
        indexes, lines = self._reader.summed_indexes, block.cells.line_numbers[:: self._step]
        previous_line, self._last_line = self._last_line or lines[0] - self._step, lines[-1]
        labels = self._find_labels(block)
        if labels is None and abs(lines[-1] - previous_line) == len(block):
            self._sums = self._sums + np.transpose(
                [_sum_column(block.values[index]) for index in indexes]
            )
            return
        lines, values = block.cells.lines[:: self._step], _get_values(block, indexes)[:: self._step]
        cumulative_sums = np.concatenate([self._sums[None], _to_sums(values)]).cumsum(axis=0)
        # A blank or skipped line is a break, which starts a section.
        break_rows = np.flatnonzero(np.abs(np.diff(lines, prepend=previous_line)) > 1)
        break_sums = np.concatenate([self._break_sums[None], cumulative_sums[break_rows]])
        for rows, texts in self._iter_label_chunks(labels):
            resolution, digits = _get_resolution(values[rows]), _count_digits(values[rows])
            for index, (row, label) in enumerate(zip(rows, texts, strict=True)):
                if label in self._categories or (line := int(lines[row])) in self.totals:
                    continue
                self._sums = cumulative_sums[row]
                self._break_sums = break_sums[break_rows.searchsorted(row)]
                candidate = _Candidate(line, label, values[row], resolution[index], digits[index])
                self._classify_candidate(candidate)
        self._sums, self._break_sums = cumulative_sums[-1].copy(), break_sums[-1]

    def _find_labels(self, block: ParsedBlock) -> pl.DataFrame | None:
        """Return the row index and label of each candidate, in the order of the pass."""
        layout, frames = self._reader.layout, list[pl.DataFrame]()
        for index, cells in block.cells.columns.items() if block.cells.may_have_labels else ():
            if index in block.values or index >= len(layout.names):
                continue
            labels = cells.unique()
            labels = labels.filter(labels.str.contains(self._label_pattern.pattern))
            if all(map(self._is_repeated_category, labels)):
                continue
            frame = cells[:: self._step].to_frame("label").with_row_index("row")
            frames.append(frame := frame.filter(pl.col("label").is_in(labels.implode())))
            for label, count in frame["label"].value_counts().iter_rows():
                self.label_counts[label.strip()] += count
                is_group = count > 1 and index in layout.get_indexes("by")
                if is_group and not (self._total_counts[label] or _SUBTOTAL_PATTERN.search(label)):
                    self._categories.add(label)
        return pl.concat(frames).sort("row") if frames[1:] else next(iter(frames), None)

    def _is_repeated_category(self, label: str) -> bool:
        return label in self._categories and self.label_counts[label.strip()] > 1

    def _iter_label_chunks(self, labels: pl.DataFrame | None) -> Iterator[list[list[Any]]]:
        """Yield the columns of `labels` in growing chunks, without the categories found so far."""
        chunk_size = 16
        while labels is not None and labels.height:
            yield [column.to_list() for column in labels.head(chunk_size)]
            is_candidate = ~pl.col("label").is_in(list(self._categories))
            if self._label_pattern is TOTAL_LABEL_PATTERN:
                is_candidate &= pl.col("label").str.contains(TOTAL_LABEL_PATTERN.pattern)
            labels, chunk_size = labels[chunk_size:].filter(is_candidate), 2 * chunk_size

    def _classify_candidate(self, row: _Candidate) -> None:
        """Record `row` as a total, an ambiguous total or data. `_sums` excludes `row`."""
        for leading_row, start_sums in self._leading_rows:
            if leading_row.count_summed_rows((self._sums - start_sums)[None]):
                self.leading_evidence = max(self.leading_evidence, leading_row.digits.sum())
        # Correct for multiple comparisons: each mismatch was another trial that could have matched.
        discount = np.log10(1 + self._consecutive_mismatches)
        evidence = max(row.digits.sum() - discount, 0)
        start_sums = max(self._break_sums, self._last_total_sums, key=lambda sums: sums[1].sum())
        sections = np.concatenate(
            [self.data_sums - self._section_starts, [self._sums - start_sums]]
        )
        row_count = row.count_summed_rows(sections)
        if row_count := self._retest_last_total(row, bool(row_count)) or row_count:
            self._add_total(row, evidence if row_count > 1 else 0)
            return
        if self._total_counts[row.label] and self.evidence >= _MIN_EVIDENCE:
            reason = "unlike an earlier row with that label, it is not the sum of other rows"
            self._add_total(row, evidence, reason)
            return
        sections = sections[[0, -2, -1]]
        has_sum = _is_sum(row.values, row.resolution, sections) & ~_is_zero_or_unit(row.values)
        min_rows = 2 if self._ambiguities or self.evidence >= _CONCLUSIVE_EVIDENCE else 3
        has_sum = (has_sum & (sections[:, 1] >= min_rows)).any(axis=0)
        sums_since_mismatch = (self._sums - self._last_mismatch_sums)[None]
        if evidence < _MIN_PARTIAL_EVIDENCE or np.isnan(row.values).any():
            self._add_mismatch(row)
        elif has_sum.any():
            evidence = max(row.digits[has_sum].sum() - discount, 0)
            self._add_total(row, evidence, "only one of x and y is the sum of other rows")
        elif evidence >= _CONCLUSIVE_EVIDENCE and row.count_summed_rows(sums_since_mismatch) > 1:
            self._ambiguities[self.mismatches[-1].line] = (
                "unlike a later row with a total label, it is not the sum of other rows"
            )
            self._add_total(
                row, evidence, "it sums only the rows after the previous row labelled as a total"
            )
        else:
            self._add_mismatch(row)

    def _retest_last_total(self, row: _Candidate, is_match: bool) -> int:
        """Return the row count of a section that `row` matches if the last total is data, or 0.

        On such a match, the last total is retracted or marked as ambiguous.
        """
        last_row, evidence = next(reversed(self.totals.values()), (row, _CONCLUSIVE_EVIDENCE))
        is_repeated = self._total_counts[last_row.label] + (row.label == last_row.label) > 1
        if evidence >= _CONCLUSIVE_EVIDENCE or is_repeated or last_row.line in self._ambiguities:
            return 0
        # An all-zero `last_row` gives the same sums whether it is a total or data.
        if is_match and not last_row.values.any():
            return 0
        sections = self.data_sums + _to_sums(last_row.values) - self._section_starts[:-1]
        if (row_count := row.count_summed_rows(sections)) < 2:
            return 0
        # `row` matches both with and without `last_row`, so `last_row` is ambiguous.
        if is_match and self.evidence >= _MIN_EVIDENCE:
            self._ambiguities[last_row.line] = _LOW_EVIDENCE_REASON
        else:
            self._retract_last_total()
        return row_count

    def _add_total(self, row: _Candidate, evidence: float, reason: str = "") -> None:
        self.totals[row.line] = row, evidence
        if reason:
            self._ambiguities[row.line] = reason
        self.evidence += evidence
        self._total_counts[row.label] += 1
        starts = self._section_starts
        if len(starts) > 2 * _MAX_SUBSECTIONS:
            starts = np.delete(starts, slice(2, -_MAX_SUBSECTIONS), axis=0)
        self._section_starts = np.concatenate([starts, [self.data_sums]])
        row_sums = _to_sums(row.values)
        self._skipped_sums = self._skipped_sums + row_sums
        self._last_total_sums, self._consecutive_mismatches = self._sums + row_sums, 0

    def _retract_last_total(self) -> None:
        line, (row, evidence) = self.totals.popitem()
        self._ambiguities.pop(line, None)
        self.evidence = max(self.evidence - evidence, 0)
        self._total_counts[row.label] -= 1
        self._section_starts = self._section_starts[:-1]
        self._skipped_sums = self._skipped_sums - _to_sums(row.values)

    def _retract_label(self, label: str) -> None:
        """Reclassify as data the totals with `label`, and all totals after the first of them."""
        while self._total_counts[label] and self.totals:
            self._retract_last_total()

    def _add_mismatch(self, row: _Candidate) -> None:
        """Record a mismatch. Its label becomes a category, unless `row` may sum the rows below."""
        self._retract_label(row.label)
        self._consecutive_mismatches += 1
        self._last_mismatch_sums = self._sums + _to_sums(row.values)
        self.mismatches[_MAX_MISMATCHES:] = [row]
        if self._sums[1].max() <= len(self._leading_rows) < _MAX_LEADING_ROWS and not self.totals:
            self._leading_rows.append((row, self._last_mismatch_sums))
            self._section_starts = np.concatenate(
                [self._section_starts, [self._last_mismatch_sums]]
            )
        else:
            self._categories.add(row.label)

    @np.errstate(all="ignore")
    def match_table_sums(self, first_buffered_line: int) -> None:
        """After the last block, test the candidates that may sum the whole table."""
        for row, _ in list(self.totals.values())[-1:]:
            if (
                not _is_zero_or_unit(row.values).any()
                and row.count_summed_rows(self.data_sums[None]) > 1
            ):
                # A match with the whole table is a single comparison, so it suffices as evidence.
                self.evidence += _CONCLUSIVE_EVIDENCE
        for row in self.mismatches:
            if row.label in self._categories and not self.is_unique_total_label(row.label):
                continue
            if _is_table_sum(row.values, self.data_sums):
                reason = (
                    "too many rows follow it to skip it automatically"
                    if row.line < first_buffered_line
                    else ""
                )
                self._add_total(row, row.digits.sum() + _CONCLUSIVE_EVIDENCE, reason)
            elif self._total_counts[row.label] and self.evidence >= _CONCLUSIVE_EVIDENCE:
                self._ambiguities[row.line] = (
                    "unlike a later row with that label, it is not the sum of other rows"
                )
            else:
                self._retract_label(row.label)

    def is_unique_total_label(self, label: str) -> bool:
        """Return whether `label` matches TOTAL_LABEL_PATTERN and occurs once in the file."""
        return self.label_counts[label.strip()] == 1 and bool(TOTAL_LABEL_PATTERN.match(label))

    def validate_totals(self) -> None:
        """Raise for ambiguous totals. Retract all totals if `evidence` < _MIN_EVIDENCE."""
        if self.evidence < _MIN_EVIDENCE and not self._ambiguities:
            while self.totals:
                self._retract_last_total()
        if self.evidence < _CONCLUSIVE_EVIDENCE and not self._ambiguities:
            self._ambiguities = dict.fromkeys(self.totals, _LOW_EVIDENCE_REASON)
        if lines := sorted(self._ambiguities):
            reason = f"the row is labelled as a total, but {self._ambiguities[lines[0]]}"
            raise self.make_error(lines, reason)

    def make_error(self, lines: Sequence[int], reason: str, to_end: bool = False) -> ValueError:
        """Build the error for the ambiguous `lines`, or for `lines[0]` onwards if `to_end`."""
        state, file_label = self._reader.state, self._reader.file.label
        total_lines = self.totals.keys() - lines
        return ValueError(
            f"{file_label}, line {lines[0]}: {reason}; if it is a summary row, give "
            f"{state.options.format_skip_advice(*lines[:1000], to_end=to_end)}, with the lines of "
            "any other subtotals; if it is a data row, give "
            f"{state.format_as_is_advice(file_label, total_lines)}"
        )


class _EdgeValidator:
    """Rejects a table whose first or last rows look like a summary of the others."""

    def __init__(
        self,
        reader: _Reader,
        matcher: _TotalMatcher,
        first_block: ParsedBlock,
        last_blocks: list[ParsedBlock],
    ) -> None:
        self._reader, self._matcher, self._blocks = reader, matcher, [first_block, *last_blocks]
        self._has_unique_total = any(map(matcher.is_unique_total_label, matcher.label_counts))

    @np.errstate(all="ignore")
    def validate_edges(self) -> None:
        lines, values = self._read_rows(self._blocks[1:], slice(-_MAX_FOOTER_ROWS, None))
        self._validate_footer(lines, values)
        for index in np.flatnonzero(~np.isnan(values).any(axis=1))[-1:].tolist():
            self._validate_row(lines[index], values, index, step=-1)
        lines, values = self._read_rows(self._blocks[:1], slice(_MAX_FOOTER_ROWS))
        self._validate_row(lines[0], values, 0, step=1)

    def _read_rows(self, blocks: list[ParsedBlock], rows: slice) -> tuple[list[int], Array]:
        """Return the lines of `rows`, and their values (rows, columns), with NaN for totals."""
        lines = [int(line) for block in blocks for line in block.cells.line_numbers[rows]][rows]
        indexes = self._reader.summed_indexes
        values = np.concatenate([_get_values(block, indexes, rows) for block in blocks])[rows]
        values[[line in self._matcher.totals for line in lines]] = np.nan
        return lines, values

    def _validate_row(self, line: int, values: Array, index: int, step: int) -> None:
        """Check the first or last row, `values[index]`. The table continues at `line + step`."""
        matcher, row = self._matcher, values[index]
        has_sums = _is_table_sum(row, matcher.data_sums)
        if np.isnan(row).any() or not (has_sums or self._has_unique_total):
            return
        is_largest = ((np.abs(values) >= np.abs(row)).sum(axis=0) == 1).all()
        labels = self._get_labels(line)
        for label in filter(matcher.is_unique_total_label, labels):
            match = _ENGLISH_TOTAL_PATTERN.match(label)
            if not (match or (is_largest and _count_digits(row).sum() >= _CONCLUSIVE_EVIDENCE)):
                continue
            lines = {line}
            if match and match[1]:  # A grand total implies that the other candidates are subtotals.
                lines |= {mismatch.line for mismatch in matcher.mismatches} - matcher.totals.keys()
            if len(lines) == 1 and _is_table_sum(
                2 * row, matcher.data_sums + np.outer([1, 0], row)
            ):
                raise ValueError(
                    f"{self._reader.file.label}, line {line}: the row is labelled as a total, and "
                    "the other rows sum to twice its values, so some are subtotals; remove the "
                    "total and subtotal rows, or list their lines in skip_lines (--skip-lines)"
                )
            reason = "the row is labelled as a total, but is not the sum of the other rows"
            raise matcher.make_error(sorted(lines), reason)
        fields, adjacent_fields = self._get_fields(line), self._get_fields(line, step)
        if has_sums and (labels or not adjacent_fields or (adjacent_fields[0] and not fields[0])):
            reason = "the row equals the column sums of the other rows"
            raise matcher.make_error([line], reason, to_end=step < 0 and index == len(values) - 1)

    def _validate_footer(self, lines: list[int], values: Array) -> None:
        """Raise for a footer of statistics that includes the means or sums, or follows a total."""
        matcher = self._matcher
        is_mean = _find_footer_means(values, matcher.data_sums)
        has_sums = _is_sum(
            values, _get_resolution(values), _sum_rows_above(values, matcher.data_sums)
        )
        has_sums = np.triu(has_sums.all(axis=-1), 1) & self._has_unique_total
        if not (is_mean.any() or has_sums.any() or matcher.totals.keys() & lines[:-1]):
            return
        labels = list(map(self._get_labels, lines))
        counts = Counter(label for row in labels for label in row)
        labels = [[label for label in row if counts[label] == 1] for row in labels]
        is_mean_label, is_total_label, is_statistic = (
            np.array([any(map(pattern.search, row)) for row in labels])
            for pattern in (_MEAN_WORD_PATTERN, TOTAL_LABEL_PATTERN, _STATISTIC_PATTERN)
        )
        is_statistic |= is_mean_label | is_total_label
        has_first_cell = np.array([any(self._get_fields(line)[:1]) for line in lines])
        is_footer_row = is_statistic | (~has_first_cell & has_first_cell[0])
        is_mean &= is_mean_label | (_count_digits(values).sum(axis=1) >= _CONCLUSIVE_EVIDENCE)
        for start, line in enumerate(lines[1:], 1):
            is_footer_start = (
                is_footer_row[start:].mean() >= 0.5 and (is_footer_row | is_mean[start])[start]
            )
            has_means = is_mean[start].any() and (is_footer_start or not self._get_fields(line, -1))
            has_total = lines[start - 1] in matcher.totals or any(has_sums[start] & is_total_label)
            has_total &= bool(is_statistic[start:].all()) and not np.isnan(values[start]).any()
            if has_means or has_total:
                reason = "the rows from here on look like statistics of the other rows"
                raise matcher.make_error([line], reason, to_end=True)

    def _get_fields(self, line: int, offset: int = 0) -> tuple[str, ...]:
        """Return the fields `offset` lines from the row on `line`."""
        cells = next(block.cells for block in self._blocks if line in block.cells.line_numbers)
        return cells.get_fields(line + offset)

    def _get_labels(self, line: int) -> list[str]:
        fields, indexes = enumerate(self._get_fields(line)), self._reader.summed_indexes
        return [cell for index, cell in fields if index not in indexes and is_word(cell)]


@np.errstate(all="ignore")
def find_suspect_tables(values: Array, starts: Array, stops: Array) -> Array:
    """Return whether each table `values[start:stop]` may have a row of units, sums or notes."""
    table_sums = np.add.reduceat(_to_sums(values), starts)
    footer_rows = stops[:, None] + np.arange(-min(_MAX_FOOTER_ROWS, max(stops - starts)), 0)
    footers = values[footer_rows.clip(0)]
    footers[footer_rows < starts[:, None]] = np.nan
    edge_rows = np.concatenate([values[starts, None], footers[:, -2:]], axis=1)
    may_have_units = np.isnan(edge_rows[:, 0]).all(axis=1)
    may_have_note = np.isnan(edge_rows[:, -1, 0])
    has_means = _find_footer_means(footers, table_sums).any(axis=(1, 2))
    has_sums = _is_table_sum(edge_rows, table_sums[:, None]).any(axis=1)
    return may_have_units | may_have_note | has_means | has_sums


def to_floats(column: pl.Series) -> Array:
    """Convert to float64, with NaN for missing values. Times become infinite, and match no sum."""
    if column.dtype.is_numeric():
        return column.cast(pl.Float64).to_numpy()
    return np.where(column.is_null().to_numpy(), np.nan, np.inf)


def _get_values(block: ParsedBlock, indexes: list[int], rows: slice = slice(None)) -> Array:
    """Return the columns at `indexes` as floats of shape (rows, columns)."""
    return np.column_stack([to_floats(block.values[index][rows]) for index in indexes])


def _to_sums(values: Array) -> Array:
    """Return the sums (..., 2, columns) of each single row of `values` (..., columns)."""
    is_finite = np.isfinite(values)
    return np.stack([np.where(is_finite, values, 0), is_finite], axis=-2)


def _sum_column(column: pl.Series) -> tuple[float, int]:
    """Return the sum and count of the values, without copying a float64 column."""
    if not column.dtype.is_numeric():
        return 0.0, 0
    column = column if column.dtype == pl.Float64 else column.cast(pl.Float64)
    if np.isnan(total := float(column.sum())):
        return _sum_column(column.filter(column.is_finite()))
    return total, column.count()


def _get_resolution(values: Array) -> Array:
    """Return each value's resolution: 0.01 for 1.25, 1 for integers, 0 beyond nine decimals."""
    scales = _SCALES.reshape(-1, *[1] * values.ndim)
    return ((np.rint(values * scales) / scales == values) / scales).max(axis=0)


def _count_digits(values: Array) -> Array:
    """Return each value's significant digits, as log10(|value| / resolution)."""
    ratios = np.abs(values) / np.maximum(_get_resolution(values), 1e-9)
    return np.log10(np.maximum(np.nan_to_num(ratios, posinf=1), 1))


def _is_zero_or_unit(values: Array) -> Array:
    return (values == 0) | (np.abs(values) == 1)


def _is_sum(values: Array, resolution: Array, sums: Array) -> Array:
    """Return whether each value equals its sum in `sums`, within the rounding of the terms.

    The tolerance is half of `resolution` per term, capped at 0.5% of the value, or at up to 5% for
    a value so short that half of `resolution` exceeds that.
    """
    half_unit, magnitude = resolution / 2, np.abs(values)
    max_error = np.maximum(0.005 * magnitude, np.minimum(half_unit, 0.05 * magnitude))
    tolerance = np.minimum(half_unit * (sums[..., 1, :] + 1), max_error) + 1e-9 * magnitude
    return (np.abs(values - sums[..., 0, :]) <= tolerance) & np.isfinite(values)


def _is_table_sum(values: Array, table_sums: Array) -> Array:
    """Test if the row `values` is the sum of at least 3 other rows. `table_sums` include it."""
    other_sums = table_sums - _to_sums(values)
    has_sum = _is_sum(values, _get_resolution(values), other_sums)
    return (has_sum & (other_sums[..., 1, :] >= 3) & ~_is_zero_or_unit(values)).all(axis=-1)


def _sum_rows_above(values: Array, table_sums: Array) -> Array:
    """Return the sums (..., rows, 1, 2, columns) above each of a table's last rows, `values`."""
    sums_below = np.flip(np.flip(_to_sums(values), -3).cumsum(axis=-3), -3)
    return (table_sums[..., None, :, :] - sums_below)[..., None, :, :]


def _find_footer_means(values: Array, table_sums: Array) -> Array:
    """Return a mask whose [..., i, j] tests whether row j >= i is the mean of all rows above i."""
    sums, rows = _sum_rows_above(values, table_sums), values[..., None, :, :]
    tolerance = np.minimum(_get_resolution(rows) / 2, 0.02 * np.abs(rows)) + 1e-9 * np.abs(rows)
    is_mean = np.abs(rows - sums[..., 0, :] / sums[..., 1, :]) <= tolerance
    is_mean &= (sums[..., 1, :] >= 2) & np.isfinite(rows)
    return np.triu(is_mean.all(axis=-1) & ~_is_zero_or_unit(rows).all(axis=-1))
