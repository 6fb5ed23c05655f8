"""`where=`: parsing an SQL predicate, and binding it to the dtypes of its columns.

Polars parses the SQL without a schema. Its stable API can neither identify an operator nor replace
an operand, so this module infers types from the JSON form of the expression, and edits that.
"""

import copy
import io
import json
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, date, datetime, time
from typing import Any, Literal, NamedTuple

import polars as pl

from slrfast._sources.files.inputs import parse_partition_value

type _Node = dict[str, Any]  # A node of a Polars expression in JSON: {node type: contents}.

# A kind determines how a text column is parsed. A "code" is a number that is only tested for
# equality, a "value" is a number or a time, and "any" has no evidence of its type.
type Kind = Literal["text", "number", "code", "time", "value", "boolean", "any"]

_QUOTED = re.compile(r"""'(?:[^']|'')*'|"(?:[^"]|"")*"|`(?:[^`]|``)*`""")
# `pl.sql_expr` opens the files named in a subquery, so subqueries are rejected before parsing. Both
# patterns apply after `_QUOTED` empties quoted text. `_OTHER_QUOTING` matches the comment and
# string syntax that `_QUOTED` would tokenize differently from Polars.
_SUBQUERY = re.compile(r'(?i)\bselect\b|\(\s*(?:from|with)\b|(?:\bexists|read_\w+|""|``)\s*\(')
_OTHER_QUOTING = re.compile(r"""(?i)--|/[*/]|[$#]|(?:\b(?:n?q|[benrx])|&)['"]""")
_YEAR_LAST_DATE = re.compile(r"\d\d?([-/.])\d\d?\1\d{4}\b")

# Text that starts like a number or a date would sort incorrectly in alphabetical order.
_NUMERIC = re.compile(r"\s*[-+]?\.?\d")

_EQUALITY_OPERATORS = frozenset({"Eq", "NotEq", "EqValidity", "NotEqValidity", "IsIn"})
_ORDER_OPERATORS = frozenset({"Lt", "LtEq", "Gt", "GtEq", "IsBetween"})
_COMPARISON_OPERATORS = _EQUALITY_OPERATORS | _ORDER_OPERATORS
# Operators whose result has their operands' type. And, Or, Xor and Not are bitwise on integers.
_TYPE_PRESERVING_OPERATORS = frozenset(
    {"And", "Or", "Xor", "Not", "Ternary", "Coalesce", "MinHorizontal", "MaxHorizontal"}
)
_ROW_ONLY = "must depend only on each row's own values, with no aggregate, window or random number"


class PredicateColumn(NamedTuple):
    """A column name and its Kind. A column used as both text and number has two instances."""

    name: str
    kind: Kind

    @property
    def alias(self) -> str:
        return f"{self.name} (as {self.kind})"

    @property
    def is_parsed(self) -> bool:
        return self.kind not in ("text", "any")


class Conjunct(NamedTuple):
    """An operand of the predicate's outermost AND. `tree` refers to `columns` by their aliases."""

    tree: _Node
    columns: tuple[PredicateColumn, ...]


class Predicate:
    """The AND of `conjuncts`. `current_date` and `now()` are evaluated once, when parsed."""

    def __init__(self, text: str, conjuncts: Sequence[Conjunct]) -> None:
        self.text, self.conjuncts = text, conjuncts
        self.columns = list(dict.fromkeys(*conjunct.columns for conjunct in conjuncts))
        self.names = list(dict.fromkeys(column.name for column in self.columns))
        self._expressions: dict[tuple[pl.DataType, ...], pl.Expr] = {}

    def partition_conjuncts(self, names: Container[str]) -> tuple[Predicate, Predicate]:
        """Return the conjuncts that use only the columns in `names`, and the other conjuncts."""
        selected = [
            conjunct
            for conjunct in self.conjuncts
            if all(column.name in names for column in conjunct.columns)
        ]
        remaining = [conjunct for conjunct in self.conjuncts if conjunct not in selected]
        return Predicate(self.text, selected), Predicate(self.text, remaining)

    def bind_dtypes(self, dtypes: Sequence[pl.DataType], file_label: str) -> pl.Expr:
        """Return the type-checked expression, given the dtype of each of `columns`."""
        if (key := tuple(dtypes)) not in self._expressions:
            schema = dict(zip((column.alias for column in self.columns), dtypes, strict=True))
            with self.translate_errors(file_label):
                expressions = [
                    _bind_conjunct(copy.deepcopy(tree), schema) for tree, _ in self.conjuncts
                ]
                self._expressions[key] = pl.all_horizontal(expressions or [pl.lit(True)])
        return self._expressions[key]

    def compute_mask(
        self, columns: Sequence[pl.Series], row_count: int, file_label: str
    ) -> pl.Series:
        """Return whether each row passes, given a Series for each of `columns`."""
        expression = self.bind_dtypes([column.dtype for column in columns], file_label)
        aliased_columns = [
            series.alias(column.alias) for series, column in zip(columns, self.columns, strict=True)
        ]
        with self.translate_errors(file_label):
            frame = pl.DataFrame(aliased_columns or None, height=row_count).with_columns(
                mask=expression
            )
        return frame["mask"].fill_null(False)

    @contextmanager
    def translate_errors(self, file_label: str = "") -> Iterator[None]:
        """Re-raise an error as a one-line ValueError that quotes the predicate."""
        try:
            yield
        except (ValueError, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            reason = str(error).strip().partition("\n")[0]
            if type(error) is not ValueError:
                reason = f"must be a valid SQL predicate ({reason})"
            prefix = f"{file_label}: " if file_label else ""
            raise ValueError(f"{prefix}where {reason}; got {self.text!r}") from None


def parse_predicate(text: object) -> Predicate:
    """Parse the `where` argument of `scan`."""
    if not isinstance(text, str):
        raise TypeError(f'where must be SQL text, such as "load > 0"; got {type(text).__name__}')
    with Predicate(text, ()).translate_errors():
        unquoted = _QUOTED.sub(lambda match: match[0][0] * 2, text)
        if _SUBQUERY.search(unquoted):
            raise ValueError("must not have a subquery, and a column named select needs quotes")
        if _OTHER_QUOTING.search(unquoted):
            raise ValueError("must not have a comment, a prefixed string, or $ or # outside quotes")
        if "Alias" in (root := _to_tree(pl.sql_expr(text))):
            raise ValueError(
                "must be one predicate, with double quotes around a name that has spaces"
            )
        conjuncts = [
            Conjunct(tree, tuple(_rename_columns(tree, "boolean")))
            for tree in _split_conjuncts(root)
        ]
    return Predicate(text, conjuncts)


def _to_tree(expression: pl.Expr) -> _Node:
    tree: _Node = json.loads(expression.meta.serialize(format="json"))
    return tree


def _to_expression(node: _Node) -> pl.Expr:
    return pl.Expr.deserialize(io.StringIO(json.dumps(node)), format="json")


def _decompose_node(node: _Node) -> tuple[str, list[_Node]]:
    """Return the name of a node's operator, and its operands."""
    match node:
        case {"Column": _} | {"Literal": _}:
            return next(iter(node)), []
        case {"BinaryExpr": {"left": left, "op": operator, "right": right}}:
            return operator, [left, right]
        case {"Cast": {"expr": operand}} | {"Alias": [operand, _]}:
            return next(iter(node)), [operand]
        case {"Ternary": {"predicate": condition, "truthy": if_true, "falsy": if_false}}:
            return "Ternary", [condition, if_true, if_false]
        case {"Function": {"input": operands, "function": function}}:
            while isinstance(function, dict):
                ((name, detail),) = function.items()
                function = detail if name in ("Sql", "Binary", "Boolean") else name
            return function, operands
    raise ValueError(_ROW_ONLY)


def _split_conjuncts(node: _Node) -> list[_Node]:
    operator, operands = _decompose_node(node)
    if operator != "And":
        return [node]
    return [conjunct for operand in operands for conjunct in _split_conjuncts(operand)]


def _evaluate_literal(node: _Node) -> pl.Series:
    """Return the value of a literal, or the values of an IN list."""
    values = pl.select(_to_expression(node)).to_series()
    return values.explode() if isinstance(values.dtype, pl.List) else values


def _parse_times(values: pl.Series) -> list[date]:
    """Return `values` as dates or datetimes, or [] unless all are valid and year-first."""
    if values.dtype not in (pl.String, pl.Date):
        return []
    items = [parse_partition_value(text) for text in values.drop_nulls().cast(pl.String)]
    times = [item for item in items if isinstance(item, date)]
    return times if len(times) == len(values) else []


def _get_dtype_kind(dtype: Any) -> Kind | None:
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        return "text"
    if dtype == pl.Boolean:
        return "boolean"
    return "time" if dtype.is_temporal() else "number" if dtype.is_numeric() else None


def _infer_kind(node: _Node) -> Kind | None:
    """Return the kind of a node's result, or None if it depends on the types of the columns."""
    operator, operands = _decompose_node(node)
    if operator == "Literal":
        values = _evaluate_literal(node)
        return "time" if _parse_times(values) else _get_dtype_kind(values.dtype)
    if operator == "Cast":
        null_cast = {"Cast": node["Cast"] | {"expr": _to_tree(pl.lit(None))}}
        return _get_dtype_kind(_resolve_dtype(null_cast, {}))
    if operator in _COMPARISON_OPERATORS | {"IsNull", "IsNotNull"}:
        return "boolean"
    if operator == "StringExpr":
        return "text"
    return _infer_common_kind(operands[operator == "Ternary" :])


def _infer_common_kind(nodes: Sequence[_Node]) -> Kind | None:
    """Return the first known Kind among `nodes`, preferring non-literal nodes to literals."""
    ordered = sorted(nodes, key=lambda node: "Literal" in node)
    return next(filter(None, map(_infer_kind, ordered)), None)


def _rename_columns(node: _Node, kind: Kind) -> Iterator[PredicateColumn]:
    """Yield the columns under `node`, whose parent expects `kind`, and give them their aliases."""
    operator, operands = _decompose_node(node)
    if operator == "Column":
        column = PredicateColumn(node["Column"], kind)
        node["Column"] = column.alias
        yield column
    elif operator == "Ternary":
        yield from _rename_columns(operands.pop(0), "boolean")
    if operator in _EQUALITY_OPERATORS:
        kind = _infer_common_kind(operands) or "any"
        kind = "code" if kind == "number" else kind
    elif operator in _ORDER_OPERATORS:
        kind = _infer_common_kind(operands) or "value"
        is_explicit_text = any(
            "Literal" not in operand and _infer_kind(operand) for operand in operands
        )
        for literal in (operand for operand in operands if "Literal" in operand):
            text = str(_evaluate_literal(literal)[0])
            if _YEAR_LAST_DATE.match(text):
                raise ValueError("must have dates with the year first, as in '2030-01-31'")
            if not is_explicit_text and _infer_kind(literal) == "text" and _NUMERIC.match(text):
                raise ValueError(
                    f"must order by an unquoted number or a valid date, not the text {text!r}; "
                    "to order as text, use cast(column as text)"
                )
    elif operator in ("IsNull", "IsNotNull"):
        kind = "any"
    elif operator == "TemporalExpr":
        kind = "time"
    elif operator in ("Cast", "StringExpr"):
        kind = _infer_kind(node) or kind
    elif operands and not (operator in _TYPE_PRESERVING_OPERATORS and kind == "boolean"):
        is_inherited = operator in _TYPE_PRESERVING_OPERATORS or kind in ("number", "code")
        kind = _infer_common_kind(operands) or (kind if is_inherited else "value")
    for operand in operands:
        yield from _rename_columns(operand, kind)


def _resolve_dtype(node: _Node, schema: Mapping[str, pl.DataType]) -> pl.DataType:
    return pl.LazyFrame(schema=schema).select(_to_expression(node)).collect_schema().dtypes()[0]


def _replace_node(node: _Node, replacement: pl.Expr) -> None:
    node.clear()
    node.update(_to_tree(replacement))


def _select_cast(operator: str, dtype: pl.DataType) -> type[pl.DataType] | None:
    """Return the type to which a column of `dtype` must be cast for `operator`, if any."""
    if operator == "StringExpr" and dtype in (pl.Null, pl.Categorical, pl.Enum):
        return pl.String
    # Comparing an Enum with text that is not one of its levels would raise.
    if operator in _EQUALITY_OPERATORS and dtype == pl.Enum:
        return pl.String
    return pl.Datetime if operator == "TemporalExpr" and dtype == pl.Null else None


def _bind_conjunct(tree: _Node, schema: Mapping[str, pl.DataType]) -> pl.Expr:
    """Return the expression of a conjunct, after evaluating it on no rows to check its types."""
    _coerce_operands(tree, schema)
    expression = _to_expression(tree)
    dtype = pl.DataFrame(schema=schema).select(expression).dtypes[0]
    if dtype not in (pl.Boolean, pl.Null):
        raise ValueError(f"must be true or false for each row, not {dtype}")
    if not expression.meta.is_row_separable(schema=schema):
        raise ValueError(_ROW_ONLY)
    return expression.cast(pl.Boolean) if dtype == pl.Null else expression


def _coerce_operands(node: _Node, schema: Mapping[str, pl.DataType]) -> None:
    """Insert the conversions that need the columns' types, and reject mismatched comparisons."""
    operator, operands = _decompose_node(node)
    for operand in operands:
        _coerce_operands(operand, schema)
        if "Column" in operand and (cast := _select_cast(operator, schema[operand["Column"]])):
            _replace_node(operand, _to_expression(operand).cast(cast))
    if operator not in _COMPARISON_OPERATORS:
        return
    for dtype in [
        _resolve_dtype(operand, schema) for operand in operands if "Literal" not in operand
    ]:
        for literal in operands if dtype in (pl.Date, pl.Datetime) else ():
            if "Literal" in literal and (times := _parse_times(_evaluate_literal(literal))):
                _replace_node(literal, _build_time_literal(times, dtype, operator == "IsIn"))
    # Polars would compare a number with a date's day count, or with text as text.
    dtypes = [_resolve_dtype(operand, schema) for operand in operands]
    dtypes = [dtype.inner if isinstance(dtype, pl.List) else dtype for dtype in dtypes]  # type: ignore[misc]
    if len({dtype.time_zone is None for dtype in dtypes if isinstance(dtype, pl.Datetime)}) > 1:
        raise ValueError(
            "must compare a column that has a time zone with another such column, or with a "
            "quoted time such as '2030-01-31 12:00'"
        )
    if len(set(map(_get_dtype_kind, dtypes)) - {None, "boolean"}) > 1:
        names = [name for operand in operands for name in _to_expression(operand).meta.root_names()]
        raise ValueError(
            f"must compare values of one type, not {' with '.join(map(str, dtypes))} in "
            f"{', '.join(dict.fromkeys(names)) or 'its constants'}"
        )


def _build_time_literal(times: list[date], dtype: pl.DataType, is_list: bool) -> pl.Expr:
    """Return `times` as a literal comparable with `dtype`. Naive times use its time zone."""
    zone = getattr(dtype, "time_zone", None)

    def convert_time(value: date) -> pl.Series:
        if not isinstance(value, datetime):
            value = datetime.combine(value, time())
        if value.tzinfo is None:
            return pl.Series([value]).dt.replace_time_zone(zone)
        values = pl.Series([value.astimezone(UTC)])
        return values.dt.convert_time_zone(zone) if zone else values.dt.replace_time_zone(None)

    values = pl.concat(map(convert_time, times))
    # Polars prunes Parquet row groups only if the literal has the column's `dtype`.
    if values.cast(dtype, strict=False).cast(values.dtype).equals(values):
        values = values.cast(dtype)
    if is_list:
        return pl.lit(values.to_list(), pl.List(values.dtype))
    return pl.lit(values[0], values.dtype)
