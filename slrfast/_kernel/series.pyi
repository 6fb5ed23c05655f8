from typing import Any

from numpy.typing import NDArray
from typing_extensions import disjoint_base

from slrfast._kernel.input import Rows
from slrfast._kernel.work_queue import WorkQueue

type _Array = NDArray[Any]

TILE_SERIES: int
SPAN_ROWS: int

@disjoint_base
class SeriesReduction:
    def __init__(self, chunks: list[Rows]) -> None: ...
    @property
    def span_states(self) -> _Array: ...
    @property
    def n_units(self) -> int: ...
    @property
    def work(self) -> int: ...
    def reduce_units(self, queue: WorkQueue) -> None: ...

def reduce_small_arrays(
    x: object, y: object, weights: object, axis: object, allow_missing: bool
) -> _Array | None: ...

# Cython adds these.
__pyx_capi__: dict[str, object]
__test__: dict[str, str]
