from typing import Any, final

from numpy.typing import NDArray

from slrfast._kernel.input import Rows

type _Array = NDArray[Any]

WINDOWS_PER_BLOCK: int
INTERLEAVED_WINDOW_SIZES: range
WINDOW_SLOPE: int
WINDOW_INTERCEPT: int
WINDOW_SLOPE_STDERR: int
WINDOW_INTERCEPT_STDERR: int
WINDOW_N: int
WINDOW_SS_RESIDUAL: int
WINDOW_SS_REGRESSION: int
WINDOW_SIGMA: int
WINDOW_DF: int
N_WINDOW_STATISTICS: int

@final
class WindowOutput:
    def __init__(
        self,
        arrays: list[_Array | None],
        strides: tuple[int, int],
        ratio: tuple[int, int],
        n_coefficients: float = 0,
        min_rows: float = 0,
    ) -> None: ...

@final
class RollingWindows:
    n_leaves: int
    n_blocks: int
    def __init__(self, rows: Rows, size: int, starts: _Array | None, min_rows: int) -> None: ...
    def fill_leaves(self, first: int, stop: int) -> None: ...
    def build_tree(self) -> None: ...
    def scan_blocks(self, target: WindowOutput, first: int, stop: int) -> None: ...

@final
class DiscountedWindows:
    block_states: _Array
    n_blocks: int
    def __init__(
        self,
        rows: Rows,
        halflife: tuple[float, float],
        times: _Array | None,
        block_offsets: _Array,
        starts_group: _Array,
    ) -> None: ...
    def accumulate_blocks(self, first: int, stop: int) -> None: ...
    def scan_blocks(self, target: WindowOutput | None, first: int, stop: int) -> None: ...

def copy_to_tiles(source: _Array, tiles: _Array, first: int, stop: int) -> int: ...
def fill_discounts(
    times: _Array, halflife: float, discounts: _Array, first: int, stop: int
) -> None: ...

__test__: dict[str, str]  # added by Cython
