from typing import Any

from numpy.typing import NDArray
from typing_extensions import disjoint_base

from slrfast._columns.column import Column
from slrfast._kernel.input import Rows

type _Array = NDArray[Any]

N_USED: int
SUM_VV: int
SUM_VU: int
SUM_UU: int
SUM_VR: int
SUM_UR: int
SUM_RR: int
IDENTITY_SUMS: int
SUM_AA: int
SUM_AB: int
SUM_BB: int
HC_SUMS: int
DIAGONAL_QUARTIC: int
LOW_QUARTIC: int
HIGH_QUARTIC: int
HIGH_DIAGONAL_QUARTIC: int
N_HIGH: int
LEVERAGE_SUMS: int
DIFFERENCES: int
N_UNIT_LEVERAGE: int
FIRST_ROW: int
LAST_ROW: int
DIFFERENCE_SUMS: int
RHO: int
DECAY: int
INNOVATIONS: int
PENDING_ROW: int
GAIN: int
GAIN_DERIVATIVE: int
FILTERS: int
GAIN_PRODUCTS: int
DERIVATIVE_PRODUCTS: int
SCORE_PRODUCTS: int
BIAS_SUMS: int
SERIAL_SUMS: int
LAGGED: int
LAG1_PRODUCTS: int
SQUARES: int
HAC_SUMS: int
FITTED: int
RESIDUAL: int
LEVERAGE: int
STANDARDIZED: int
STUDENTIZED: int
COOKS_DISTANCE: int
GRID_SHAPE: tuple[int, int]

@disjoint_base
class SecondPass:
    def __init__(
        self,
        states: _Array,
        has_intercept: bool,
        ratio: tuple[int, int],
        rows: Rows,
        first: int,
        stop: int,
        order: _Array | None = None,
        bounds: _Array | None = None,
        fit_indices: _Array | None = None,
    ) -> None: ...

def make_predictors(state_array: _Array, n_coefficients: float, min_rows: float) -> object: ...
def predict_rows(
    state_array: _Array,
    n_coefficients: float,
    min_rows: float,
    predictors: object,
    line_indices: _Array | None,
    column: Column,
    numerator: float,
    denominator: float,
    fitted: _Array,
    x_deviations: _Array | None,
    first: int,
    stop: int,
) -> bool: ...
def write_row_statistics(
    task: SecondPass, sums: _Array, statistics: _Array, out: _Array, offset: int
) -> None: ...
def find_mismatch(states: _Array, has_intercept: bool, sums: _Array) -> int | None: ...
def add_scores(task: SecondPass, sums: _Array, power: int) -> None: ...
def compute_leverage_quartic(sums: _Array, out: _Array) -> None: ...
def add_hac_scores(
    task: SecondPass, sums: _Array, edges: _Array, starts: _Array, max_window: int
) -> None: ...
def merge_hac_sums(
    sums: _Array, edges: _Array, later_sums: _Array, later_edges: _Array, starts: _Array
) -> None: ...
def compute_prewhitened_sums(
    sums: _Array, edges: _Array, starts: _Array, max_rho: float
) -> _Array: ...
def constrain_states_to_origin(state_array: _Array) -> _Array: ...
def compute_group_offsets(groups: _Array, merged: _Array) -> _Array: ...
def compute_identity_sums(
    state_array: _Array, has_intercept: bool, row_states: _Array
) -> _Array: ...
def invert_lines(
    state_array: _Array,
    n_coefficients: float,
    min_rows: float,
    line_indices: _Array,
    y_hi: _Array,
    y_lo: _Array,
    numerator: float,
    denominator: float,
) -> _Array: ...
def add_serial_rows(task: SecondPass, sums: _Array) -> None: ...
def merge_difference_sums(sums: _Array, later_sums: _Array) -> None: ...
def estimate_rho(
    difference_sums: _Array, has_intercept: bool, sums: _Array, first: int, stop: int
) -> None: ...
def finalize_serial_sums(
    sums: _Array, has_intercept: bool, is_ar1: bool, out: _Array, first: int, stop: int
) -> None: ...
def find_time_reversal(
    rows: Rows, ratio: tuple[int, int], groups: _Array | None, orders: _Array
) -> int | None: ...
def diagnose_rows(
    task: SecondPass, sums: _Array, first_row: int, stride: int
) -> tuple[_Array, _Array]: ...
def select_in_brackets(
    values: _Array, lows: _Array, highs: _Array
) -> tuple[tuple[int, int, int], _Array]: ...
def count_cells(
    rows: Rows,
    first: int,
    stop: int,
    x_factor: float,
    x_scale: float,
    y_scale: float,
    bounds: _Array,
    required_bounds: _Array,
    counts: _Array,
) -> tuple[int, int]: ...

__test__: dict[str, str]  # added by Cython
