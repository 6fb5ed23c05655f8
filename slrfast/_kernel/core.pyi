from typing import Any

from numpy.typing import NDArray

from slrfast._util.types import Statistic

type _Array = NDArray[Any]

SHORT_FIELDS: dict[bool, int]
DISCOUNTED_FIELDS: int
MAX_UNSCALED_AGE: int
TIMED_FIELDS: int
HAS_MISSING: int
OUT_OF_RANGE: int
NEAR_ZERO: int
INVALID_COUNT: int
SUMS_WITHOUT_ROWS: int
NEGATIVE_SQUARES: int
SINGLE_ROW_VARIANCE: int
CORRELATION_OUT_OF_RANGE: int
SLOPE: int
SLOPE_LO: int
INTERCEPT: int
SS_RESIDUAL: int
SS_REGRESSION: int
SIGMA: int
SLOPE_STDERR: int
CENTRE_STDERR: int
ROWS_USED: int

def read_standard_errors(array: _Array, n_coefficients: float, min_rows: float) -> _Array: ...
def fit_scaled_states(
    array: _Array, n_coefficients: float, min_rows: float
) -> tuple[_Array, _Array]: ...
def merge_discounted_at(
    target: _Array, target_indices: _Array, source: _Array, halflife: float, is_timed: bool
) -> None: ...
def rescale_discounted(array: _Array, numerator: float, denominator: float) -> None: ...
def to_nanoseconds(ticks: _Array, numerator: float, denominator: float) -> _Array: ...
def merge_pair(first: _Array, second: _Array) -> _Array: ...
def merge_parts(parts: _Array, result: _Array, first: int, stop: int) -> None: ...
def merge_at(
    target: _Array,
    target_indices: _Array,
    source: _Array,
    is_target_empty: bool,
    first: int,
    stop: int,
) -> None: ...
def merge_by_code(target: _Array, codes: _Array, source: _Array, first: int, stop: int) -> None: ...
def from_sums(sums: _Array, are_raw: bool, exact_limit: float, result: _Array) -> int: ...
def rescale_x(state_array: _Array, numerator: float, denominator: float) -> None: ...
def collect_state_flags(state_array: _Array, first: int = 0, stop: int = -1) -> int: ...
def read_statistic(
    state_array: _Array, statistic: int, n_coefficients: float, min_rows: float
) -> Statistic: ...
def read_statistics(
    state_array: _Array,
    statistic: int,
    n_coefficients: float,
    min_rows: float,
    out: _Array,
    first: int,
    stop: int,
) -> None: ...

# Cython adds these.
__pyx_capi__: dict[str, object]
__test__: dict[str, str]
