"""Column names: their roles, how series match by name, and expressions such as ``log(dose)``."""

import functools
import re
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple
lazy import unicodedata

import numpy as np

from slrfast._columns.column import Column
from slrfast._util.types import Array, Floats, Index, Integers, Shape

type Name = str | int
type Names = tuple[Name, ...]
type Function = Callable[[Floats], Floats]
# Each transformation's name maps to its function and the inverse function.
FUNCTIONS: frozendict[str, tuple[Function, Function]] = frozendict(
    log=(np.log, np.exp),
    log2=(np.log2, np.exp2),
    log10=(np.log10, lambda values: 10.0**values),
    log1p=(np.log1p, np.expm1),
    sqrt=(np.sqrt, np.square),
)
_FUNCTION_PATTERN = rf"(?s)\s*({'|'.join(FUNCTIONS)})\((.+)\)\s*"
_POWER_PATTERN = r"(?s)(.+)\^\s*(\()?([-+]?(?:\d+(?:\.\d*)?|\.\d+))(?:/([1-9]\d*))?(?(2)\))\s*"
_RECIPROCAL_PATTERN = r"(?s)\s*1\s*/\s*(?:\(([^()]+)\)\s*|(.+))"
# These functions are several times faster than `np.power`.
_FAST_POWERS: frozendict[float, Function] = frozendict(
    {
        -2: lambda values: np.square(1 / values),
        -1: lambda values: 1 / values,
        -0.5: lambda values: 1 / np.sqrt(values),
        0.5: np.sqrt,
        2: np.square,
    }
)


class Role(NamedTuple):
    """The rules for reading the columns passed to one argument."""

    is_summed: bool = False  # If true, the kernel sums the column, which may be N-D or transformed.
    allows_time: bool = False
    allows_multiple: bool = False  # With `data`, the argument may be a list of series or key names.
    is_key: bool = False  # A key column may have any sortable type.


# The summed roles come first, in the kernel's order.
ROLES = frozendict(
    x=Role(is_summed=True, allows_time=True, allows_multiple=True),
    y=Role(is_summed=True, allows_multiple=True),
    weights=Role(is_summed=True),
    frequencies=Role(is_summed=True),  # `frequencies` and `weights` are mutually exclusive.
    times=Role(allows_time=True),
    by=Role(allows_time=True, allows_multiple=True, is_key=True),
)


class Unnamed(str):
    """The default name of an unnamed column. It is compatible with any name in a merge."""

    __slots__ = ()


class ClusterName(str):
    """The name of the column passed as `cluster`, which is read in the role "by"."""

    __slots__ = ()

    def __str__(self) -> str:
        return self  # Returning `self` makes `str(name)` preserve the subclass.


UNNAMED: Mapping[str, str] = frozendict(
    {role: Unnamed("group" if role_spec.is_key else role) for role, role_spec in ROLES.items()}
)


def normalize_name(name: str) -> str:
    """Return `name` in NFC and case-folded, with whitespace stripped and collapsed."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def describe_column(role: str, name: str) -> str:
    """Return the label of a column for error messages."""
    role = "cluster" if isinstance(name, ClusterName) else role
    return role if name in (role, UNNAMED["by"]) else f"{role} (column {name!r})"


class _SeriesFields(NamedTuple):
    x: Names | None
    y: Names | None


class SeriesNames(_SeriesFields):
    """The x and y names of each series along the last axis. A field is None if unnamed."""

    def __getstate__(self) -> None:
        """Omit the cached `indexes_by_name` from pickles."""

    @functools.cached_property
    def indexes_by_name(self) -> dict[str, int | None]:
        """The index of each display name, keyed by its text. None for a duplicated name."""
        indexes: dict[str, int | None] = {}
        for index, name in enumerate(map(str, self.get_display_names())):
            indexes[name] = None if name in indexes else index
        return indexes

    @property
    def size(self) -> int:
        return len(self.y or self.x or ())

    def get_display_names(self) -> list[Name]:
        """Return the y names if unique, else the x names if unique, else "y ~ x" labels."""
        if self.x is None or self.y is None:
            return list(self.y or self.x or ())
        for names in (self.y, self.x):
            if len(set(names)) == len(names) or self.x == self.y:
                return list(names)
        return [f"{y} ~ {x}" for x, y in zip(self.x, self.y, strict=True)]

    def take_series(self, index: Index) -> SeriesNames:
        return SeriesNames(*(names and tuple(np.array(names, object)[index]) for names in self))

    def find_indexes(self, names: Iterable[object]) -> list[int]:
        indexes = []
        for name in map(str, names):
            if (index := self.indexes_by_name.get(name)) is None:
                quantifier = "more than one" if name in self.indexes_by_name else "no"
                available_names = format_names(self.get_display_names())
                raise KeyError(
                    f"there is {quantifier} series {name!r}; the name must match exactly one of "
                    f"{available_names}"
                )
            indexes.append(index)
        return indexes

    def has_common_name(self, other_series: SeriesNames) -> bool:
        """Return whether `self` and `other_series` have a name in common.

        Without a common name, callers pair the series by position. Raise ValueError if names that
        differ only in case or whitespace would then be at different positions.
        """
        name_lists = [
            to_comparable_names(self_role_names, other_role_names)
            for self_role_names, other_role_names in zip(self, other_series, strict=True)
            if self_role_names and other_role_names
        ]
        if any(
            not set(self_names).isdisjoint(other_names) for self_names, other_names in name_lists
        ):
            return True
        for self_names, other_names in name_lists:
            check_positional_pairing(self_names, other_names)
        return False

    def match_indexes(self, other_series: SeriesNames) -> Integers:
        """Return the index in `self` of each series of `other_series`, or -1 if it is absent."""
        if not (self.size and other_series.size):
            return np.full(other_series.size, -1)
        name_lists = [
            to_comparable_names(self_role_names, other_role_names)
            for self_role_names, other_role_names in zip(self, other_series, strict=True)
            if self_role_names and other_role_names
        ]
        if not name_lists:
            raise ValueError(
                "series must be named by the same role to align by name; got one set named by x "
                "and the other by y"
            )
        self_names, other_names = (
            list(zip(*lists, strict=True)) for lists in zip(*name_lists, strict=True)
        )
        if self_names == other_names:
            return np.arange(len(self_names))
        index_by_name = {name: index for index, name in enumerate(self_names)}
        if len(index_by_name) < len(self_names) or len(set(other_names)) < len(other_names):
            raise ValueError(
                "series names must be unique to align by name; got "
                f"{format_names(self.get_display_names())} and "
                f"{format_names(other_series.get_display_names())}"
            )
        return np.array([index_by_name.get(name, -1) for name in other_names], np.int64)


def to_comparable_names(
    left_names: Iterable[object], right_names: Iterable[object]
) -> list[list[str]]:
    """Return both lists of names as text, so that the label 0 matches the column name "0"."""
    return [list(map(str, left_names)), list(map(str, right_names))]


def check_positional_pairing(left_names: Sequence[str], right_names: Sequence[str]) -> None:
    """Raise ValueError if a name's index differs between the lists, ignoring case and spaces."""
    names_by_normalized = {normalize_name(name): name for name in left_names}
    for paired_name, name in zip(left_names, right_names, strict=False):
        similar_name = names_by_normalized.get(normalize_name(name))
        if similar_name is not None and normalize_name(paired_name) != normalize_name(name):
            raise ValueError(
                f"the series names {format_names(left_names)} and {format_names(right_names)} do "
                f"not match exactly, and pairing by position would match {name!r} with "
                f"{paired_name!r}, not with {similar_name!r}; rename the columns, or pass "
                ".to_numpy() to pair by position"
            )


def format_names(names: Sequence[object]) -> str:
    return ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")


def to_names(labels: Iterable[Hashable]) -> Names:
    return tuple(label if type(label) is int else str(label) for label in labels)


def format_grid_mismatch(left_shape: Shape, right_shape: Shape) -> str:
    """Return the cause and advice for two unequal grid digests, given their series shapes.

    A state stores only a digest of the coordinates, so the message can name the axis only if the
    shapes differ.
    """
    difference = "a dimension's name, position or labels"
    if len(left_shape) != len(right_shape):
        difference = "the number of dimensions"
    elif left_shape != right_shape:
        difference = f"the size of series axis {np.not_equal(left_shape, right_shape).argmax()}"
    return (
        f"the DataArrays differ in dimensions or coordinates: got the series shapes {left_shape} "
        f"and {right_shape}, with a difference in {difference}; transpose and reindex one like "
        "the other, or pass .to_numpy() to pair the values by position"
    )


def format_function_hint(name: object) -> str:
    """Return the suffix for a missing-column error if `name` calls an unknown function, else ""."""
    match = isinstance(name, str) and re.fullmatch(r"(?s)\s*([\w.]+)\(.+\)\s*", name)
    if not match or match[1] in FUNCTIONS:
        return ""
    supported_functions = ", ".join(f"{function}(col)" for function in FUNCTIONS)
    return (
        f"; {match[1]!r} is not a supported function: the transformations are "
        f"{supported_functions}, 1/col and col^p"
    )


class Transform(NamedTuple):
    label: str
    column: str
    function: Function
    inverse: Function  # For an even power, `inverse` gives the non-negative root.

    def _has_overflow(self, values: Floats) -> bool:
        """Distinguish an overflow from a pole such as log1p(-1), which is also infinite."""
        try:
            with np.errstate(all="ignore", over="raise"):
                self.function(values)
        except FloatingPointError:
            return True
        return False

    def transform_column(
        self, column: Column, first_row: int, fit_columns: Sequence[Column]
    ) -> Column:
        """Return the transformed `column`. Raise ValueError for a value outside the domain.

        `fit_columns` holds x, y and optionally the weights. Rows that they exclude from the fit are
        not validated. `first_row` is the row offset for error messages.
        """
        if column.time is not None:
            raise TypeError(
                f"{self.label} requires numbers, but {self.column!r} has dtype {column.time}"
            )
        values = column.map_arrays(np.ravel).to_doubles()
        with np.errstate(all="ignore"):
            result = self.function(values)
        is_invalid = ~(np.isfinite(result) & np.isfinite(values)) & ~np.isnan(values)
        if is_invalid.any():
            result[is_invalid] = 1
            is_invalid &= _compute_used_mask(fit_columns, column.values.shape)
        if is_invalid.any():
            index = int(is_invalid.argmax())
            has_overflow = self._has_overflow(values[index : index + 1])
            raise ValueError(
                f"{self.label} {'overflows' if has_overflow else 'is not defined'} for the value "
                f"{values[index]:.15g} of {self.column!r} at position "
                f"{first_row + index % column.n_rows}; it must be finite for every fitted row"
            )
        result[np.isnan(values)] = np.nan  # NaN**0 is 1, but a missing value must stay missing.
        return Column(result.reshape(column.values.shape))


def _compute_used_mask(fit_columns: Sequence[Column], shape: tuple[int, ...]) -> Array:
    """Return a flat mask over an array of `shape`: true where any series uses the row."""
    x, y, *weights = (column.to_doubles() for column in fit_columns)
    is_used = ~(np.isnan(x) | np.isnan(y)) & (np.abs(weights[0]) > 0 if weights else True)
    is_used = np.broadcast_to(is_used, np.broadcast_shapes(is_used.shape, shape))
    padded_shape = (1,) * (is_used.ndim - len(shape)) + shape
    return is_used.any(
        axis=tuple(axis for axis in range(is_used.ndim) if padded_shape[axis] == 1)
    ).ravel()


def parse_transform(name: object) -> Transform | None:
    if not isinstance(name, str) or not ("(" in name or "^" in name or "/" in name):
        return None
    # Powers are tested first, because log(a)^(2) also matches _FUNCTION_PATTERN.
    if match := re.fullmatch(_POWER_PATTERN, name):
        power = float(match[3]) / int(match[4] or 1)
        function = _FAST_POWERS.get(power, lambda values: values**power)
        return Transform(
            name, match[1].strip(), function, lambda values: _compute_root(values, power)
        )
    if match := re.fullmatch(_FUNCTION_PATTERN, name):
        return Transform(name, match[2].strip(), *FUNCTIONS[match[1]])
    if match := re.fullmatch(_RECIPROCAL_PATTERN, name):
        return Transform(name, (match[1] or match[2]).strip(), _FAST_POWERS[-1], _FAST_POWERS[-1])
    return None


def _compute_root(values: Floats, power: float) -> Floats:
    """Invert ``values**power``, keeping the sign. The power 0 has no inverse, and gives NaN."""
    return np.copysign(np.abs(values) ** (1 / power), values) if power else values * np.nan


def list_candidate_names(name: Any) -> tuple[Any, ...]:
    """Return the column names that `name` may refer to, in order of precedence."""
    names = [name]
    while transform := parse_transform(names[-1]):
        names.append(transform.column)
    return tuple(names)


def resolve_transform(name: Any, columns: Container[object]) -> Transform | None:
    """Return the transform that computes `name` from `columns`, or None if none is required."""
    outer_transform = None if name in columns else parse_transform(name)
    inner_transform = outer_transform and resolve_transform(outer_transform.column, columns)
    if outer_transform is None or inner_transform is None:
        return outer_transform
    return Transform(
        name,
        inner_transform.column,
        lambda values: outer_transform.function(_apply_inner_transform(inner_transform, values)),
        lambda values: inner_transform.inverse(outer_transform.inverse(values)),
    )


def _apply_inner_transform(transform: Transform, values: Floats) -> Floats:
    """Apply `transform`, replacing infinities by NaN: a negative power would map them to 0."""
    result = transform.function(values)
    return np.where(np.isinf(result), np.nan, result)
