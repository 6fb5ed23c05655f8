"""Conversion between states and sums, means and standard deviations. See `Moments`."""

from collections.abc import Callable

import numpy as np

from slrfast import _kernel as kernel
from slrfast._columns.column import Column
from slrfast._state.state import FIELDS, State, get_field
from slrfast._util.types import Floats, Statistic, unwrap_scalar

_STATISTICS: frozendict[str, Callable[[_Fields], Floats]] = frozendict(
    sum_weights=lambda fields: fields.weight.copy(),
    mean_x=lambda fields: np.where(fields.n > 0, fields.mean_x, np.nan),
    mean_y=lambda fields: np.where(fields.n > 0, fields.mean_y, np.nan),
    std_x=lambda fields: fields.compute_std(fields.sxx),
    std_y=lambda fields: fields.compute_std(fields.syy),
    sxx=lambda fields: fields.sxx.copy(),
    sxy=lambda fields: fields.sxy,
    syy=lambda fields: fields.syy,
    sum_x=lambda fields: fields.weight * fields.mean_x,
    sum_y=lambda fields: fields.weight * fields.mean_y,
    sum_xx=lambda fields: fields.sxx + fields.weight * fields.mean_x * fields.mean_x,
    sum_xy=lambda fields: fields.sxy + fields.weight * fields.mean_x * fields.mean_y,
    sum_yy=lambda fields: fields.syy + fields.weight * fields.mean_y * fields.mean_y,
)
_INCONSISTENCY_MESSAGES = frozendict(
    {
        kernel.SUMS_WITHOUT_ROWS: "all sums must be 0 where n is 0, but a sum is nonzero",
        kernel.NEGATIVE_SQUARES: "sxx and syy must be at least 0, but sxx or syy is negative",
        kernel.SINGLE_ROW_VARIANCE: "sxx and syy must be 0 if n is less than 2, but "
        "sxx or syy is nonzero",
        kernel.CORRELATION_OUT_OF_RANGE: "the implied correlation must be in [-1, 1], but is not",
    }
)


class _Fields:
    """Attribute access to the fields of an array of states."""

    def __init__(self, values: Floats) -> None:
        self._values = values

    def __getattr__(self, name: str) -> Floats:
        return get_field(self._values, name)

    @property
    def sxy(self) -> Floats:
        return self.sxx * self.slope

    @property
    def syy(self) -> Floats:
        return self.rss + self.sxy * self.slope

    def compute_std(self, sum_of_squares: Floats) -> Floats:
        return np.sqrt(sum_of_squares / self.weight * self.n / (self.n - 1))


def read_statistic(state: State, name: str) -> Statistic:
    with np.errstate(all="ignore"):
        return unwrap_scalar(_STATISTICS[name](_Fields(state.values)))


def to_states(columns: dict[str, Column], are_raw: bool) -> Floats:
    """Return the states for `columns`, which broadcast and are in the order n, x, y, xx, xy, yy."""
    components = _read_components(columns)
    if not np.isfinite(components[::2]).all():
        _fill_nulls(components, list(columns))
    values = np.empty((len(FIELDS), *components.shape[1:]))
    is_float = are_raw and columns["sum_xx"].values.dtype.kind == "f"
    error_flags = kernel.from_sums(components, are_raw, 2.0**53 if is_float else np.inf, values)
    if error_flags & kernel.INVALID_COUNT:
        n = components[0, ...]
        invalid_count = n.flat[((n < 0) | (n != np.floor(n))).argmax()]
        raise ValueError(f"n must be a non-negative integer, not {invalid_count:g}")
    if error_flags:
        cause = _INCONSISTENCY_MESSAGES[error_flags & -error_flags]
        argument_texts = [
            f"{name}={np.array2string(hi, threshold=6, formatter={'all': str})}"
            for name, hi in zip(columns, map(np.asarray, components[::2]), strict=True)
        ]
        raise ValueError(
            f"the statistics are inconsistent: {cause}; got {', '.join(argument_texts)}"
        )
    if kernel.collect_state_flags(values) & kernel.OUT_OF_RANGE:
        magnitude_texts = [
            f"|{name}| up to {np.abs(hi).max():g}"
            for name, hi in zip(columns, components[::2], strict=True)
            if name != "n"
        ]
        raise ValueError(
            "the means must be below 1e140 and the sums of squares below 1e290 in magnitude, but "
            f"these are too large; got {', '.join(magnitude_texts)}; rescale x or y"
        )
    return values


def _read_components(columns: dict[str, Column]) -> Floats:
    """Return the interleaved hi and lo of `columns`, with shape (2 * len(columns), ...)."""
    shapes = {name: column.values.shape for name, column in columns.items()}
    try:
        shape = np.broadcast_shapes(*set(shapes.values()))
    except ValueError:
        shape_list = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"the arguments must broadcast to one shape; got {shape_list}") from None
    components = np.zeros((2 * len(columns), *shape))
    flat_components = components.reshape(len(components), components.size // len(components))
    for (name, column), hi, lo in zip(
        columns.items(), flat_components[::2], flat_components[1::2], strict=True
    ):
        if column.time is not None:
            raise TypeError(f"{name} must be a number, not {column.time}")
        kernel.read_doubles(column.convert_to_mask().broadcast(shape).flatten(), hi, lo)
    return components


def _fill_nulls(components: Floats, names: list[str]) -> None:
    """Set NaN to 0 where n is 0, as an empty SQL sum is NULL. Reject other non-finite values."""
    for name, hi in zip(names, components[::2], strict=True):
        if (is_infinite := np.isinf(hi)).any():
            raise ValueError(f"{name} must be finite; got {np.extract(is_infinite, hi)[0]}")
        if (np.isnan(hi) & (components[0] != 0)).any():
            raise ValueError(
                f"{name} must be finite where n > 0; got a missing value (NaN or null)"
            )
    null_mask = np.isnan(components[::2])
    components[::2][null_mask] = components[1::2][null_mask] = 0
