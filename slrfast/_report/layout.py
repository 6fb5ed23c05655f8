"""Paragraphs and tables that render as text and HTML, with R's number formatting."""

import html
import math
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from slrfast._util.types import Statistic

# This pattern matches C0 and C1 controls, line separators, bidirectional overrides and lone
# surrogates.
CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SIGNIFICANCE_CODES = ((0.001, "***"), (0.01, "**"), (0.05, "*"), (0.1, "."))
SIGNIFICANCE_LEGEND = "Signif. codes:  0 '***' 0.001 '**' 0.01 '*' 0.05 '.' 0.1 ' ' 1"


def escape_controls(text: str) -> str:
    """Escape control characters, so that input text cannot inject terminal commands."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def format_numbers(values: Iterable[float], digits: int = 4) -> list[str]:
    """Format `values` in one notation with `digits` significant digits each, as R's ``format``."""
    numbers = [float(value) + 0.0 for value in values]  # Adding zero drops the sign of -0.0.
    finite_numbers = [number for number in numbers if math.isfinite(number)]
    significant_digits, decimals = 1, 0
    for number in finite_numbers:
        mantissa, exponent = f"{abs(number):.{digits - 1}e}".split("e")
        required_digits = max(1, len(mantissa.replace(".", "").rstrip("0")))
        significant_digits = max(significant_digits, required_digits)
        decimals = max(decimals, required_digits - 1 - int(exponent))
    notation = min(
        (f".{decimals}f", f".{significant_digits - 1}e"),
        key=lambda spec: max((len(format(number, spec)) for number in finite_numbers), default=0),
    )
    non_finite_labels = {"nan": "NaN", "inf": "Inf", "-inf": "-Inf"}
    return [
        non_finite_labels.get(text, text)
        for text in (format(number, notation) for number in numbers)
    ]


def format_number(value: Statistic, digits: int = 4) -> str:
    """Format one `value` with `digits` significant digits, as `format_numbers` does."""
    return format_numbers([float(value)], digits)[0]


def format_p_values(values: Iterable[float], digits: int = 4) -> list[str]:
    """Format p-values as R's ``format.pval``: those below machine epsilon become an upper bound."""
    numbers = [float(value) for value in values]
    epsilon = sys.float_info.epsilon
    large_texts = iter(format_numbers((p for p in numbers if not p < 1e-4), digits))
    small_texts = iter(format_numbers((p for p in numbers if epsilon <= p < 1e-4), digits))
    bound_text = "< " + format_number(epsilon, max(1, digits - 2))
    return [
        bound_text if p < epsilon else next(small_texts if p < 1e-4 else large_texts)
        for p in numbers
    ]


def format_df(df: Any) -> str:
    return f"{df:,.2f}".removesuffix(".00") if math.isfinite(df) else format_number(df)


def format_p_value(value: Statistic, digits: int = 4) -> str:
    """Format one p-value."""
    return format_p_values([float(value)], digits)[0]


def get_significance_code(p_value: float) -> str:
    """Return R's significance code for `p_value`."""
    return next((code for limit, code in _SIGNIFICANCE_CODES if p_value <= limit), "")


def _escape_html(text: str) -> str:
    return html.escape(escape_controls(text))


def _measure_width(text: str) -> int:
    """Count terminal cells: 2 per wide East Asian character, and 0 per combining character."""
    return sum(
        (unicodedata.east_asian_width(character) in "WF") + (not unicodedata.combining(character))
        for character in text
    )


class Paragraph:
    """Lines of text. Each argument is one line, and its control characters are escaped."""

    def __init__(self, *lines: str) -> None:
        self.lines = lines

    def text(self) -> str:
        """Render the lines as plain text."""
        return "\n".join(map(escape_controls, self.lines))

    def html(self) -> str:
        """Render the lines as HTML."""
        return f"<p>{'<br>'.join(map(_escape_html, self.lines))}</p>"


class TableColumn:
    """A heading and formatted cells, which are right-aligned unless ``left`` is true."""

    def __init__(self, heading: str, cells: Iterable[str], *, left: bool = False) -> None:
        self.texts = [escape_controls(text) for text in (heading, *cells)]
        self.left = left

    def to_padded_cells(self) -> list[str]:
        """Return the heading and the cells, padded to equal width."""
        max_width = max(map(_measure_width, self.texts))
        paddings = [" " * (max_width - _measure_width(text)) for text in self.texts]
        pairs = zip(self.texts, paddings, strict=True)
        return [text + padding if self.left else padding + text for text, padding in pairs]

    def to_html_cells(self) -> list[str]:
        """Return the heading and the cells as HTML elements."""
        style = f'style="text-align: {"left" if self.left else "right"}"'
        heading, *cells = map(html.escape, self.texts)
        return [f"<th {style}>{heading}</th>", *(f"<td {style}>{cell}</td>" for cell in cells)]


class Table:
    """Columns of equal length, with an optional title and optional footnotes.

    ``figures`` is a callable that returns the unrounded values by column name. Only `to_dict`
    calls it, so a truncated table does not compute its hidden rows for display.

    Examples
    --------
    >>> import slrfast
    >>> slrfast.fit([1, 2, 3, 4], [1, 3, 2, 5]).summary().tables[0].title
    'Coefficients:'
    """

    def __init__(
        self,
        columns: Sequence[TableColumn],
        *,
        figures: Callable[[], dict[str, Any]] = dict,
        title: str = "",
        notes: Sequence[str] = (),
    ) -> None:
        self.columns = columns
        self.title = title
        self.notes = notes
        self._figures = figures

    def to_dict(self) -> dict[str, Any]:
        """Return the values at full precision, by column."""
        return self._figures()

    def text(self) -> str:
        """Render the table as plain text."""
        rows = zip(*(column.to_padded_cells() for column in self.columns), strict=True)
        title = [self.title] if self.title else []
        return Paragraph(*title, *(" ".join(row).rstrip() for row in rows), *self.notes).text()

    def html(self) -> str:
        """Render the table as HTML."""
        rows = zip(*(column.to_html_cells() for column in self.columns), strict=True)
        header_row, *body_rows = (f"<tr>{''.join(row)}</tr>" for row in rows)
        caption = f"<caption>{_escape_html(self.title)}</caption>" if self.title else ""
        notes = Paragraph(*self.notes).html() if self.notes else ""
        body_html = "".join(body_rows)
        return (
            f"<table>{caption}<thead>{header_row}</thead><tbody>{body_html}</tbody></table>{notes}"
        )


class Report:
    """Paragraphs and tables that print as text, and as HTML in a notebook.

    ``first + second`` concatenates two reports.

    Examples
    --------
    >>> import slrfast
    >>> report = slrfast.fit([1, 2, 3, 4], [1, 3, 2, 5]).anova()
    >>> report.to_dict()["df"]
    [1, 2]
    """

    def __init__(self, *blocks: Paragraph | Table) -> None:
        self.blocks = blocks

    def __add__(self, other: Report) -> Report:
        return Report(*self.blocks, *other.blocks)

    @property
    def tables(self) -> list[Table]:
        """The tables, in the order printed."""
        return [block for block in self.blocks if isinstance(block, Table)]

    def to_dict(self) -> dict[str, Any]:
        """Return the columns of the last table, untruncated and at full precision.

        Examples
        --------
        >>> import slrfast
        >>> slrfast.fit([1, 2, 3, 4], [1, 3, 2, 5]).summary().to_dict()["term"]
        ['(Intercept)', 'x']
        """
        return self.tables[-1].to_dict() if self.tables else {}

    def __repr__(self) -> str:
        return "\n\n".join(block.text() for block in self.blocks)

    def _repr_html_(self) -> str:
        # The CSS classes stop MathJax from parsing "$" in a column name as a math delimiter.
        content = "\n".join(block.html() for block in self.blocks)
        return f'<div class="slrfast tex2jax_ignore mathjax_ignore">\n{content}\n</div>'
