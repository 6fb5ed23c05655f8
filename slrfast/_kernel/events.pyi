from collections.abc import Callable
from typing import Any, Self, final

import numpy as np
from numpy.typing import NDArray
from typing_extensions import disjoint_base

type _Array = NDArray[Any]

NO_KIND: int
NUMBER_KIND: int
DATETIME_KIND: int
TIMEDELTA_KIND: int
OTHER_KEYS: int
TEXT_KEYS: int
INTEGER_KEYS: int
UNSIGNED_KEYS: int
FLOAT_KEYS: int
BOOLEAN_KEYS: int
MAX_KEYED_BATCH_ROWS: int
MAX_SERIAL_BATCH_ROWS: int
LIVE_STATISTICS: dict[str, int]

@final
class KeyIndex:
    def __new__(cls, *arguments: Any, **options: Any) -> Self: ...

@final
class SlotTable:
    is_modified: bool
    def __new__(cls, *arguments: Any, **options: Any) -> Self: ...
    def __len__(self) -> int: ...
    def set_schema(
        self, x_kind: int, unit_length: float, time_kind: int, is_weighted: bool
    ) -> None: ...
    def find_groups(self, keys: list[Any]) -> NDArray[np.int32]: ...
    def list_keys(self, start: int) -> list[Any]: ...
    def has_rows(self) -> bool: ...
    def read_states(self, groups: _Array) -> _Array: ...
    def write_states(self, keys: list[Any], values: _Array) -> None: ...
    def read_window_rows(self, groups: _Array) -> tuple[_Array, _Array]: ...
    def add_window_rows(
        self, keys: list[Any], counts: _Array, rows: _Array, is_restore: bool
    ) -> None: ...
    def get_statistic(
        self, group: int, statistic: int, compute_pvalue: Callable[[float, float], float]
    ) -> float: ...

@disjoint_base
class Accumulator:
    table: SlotTable | None
    def __enter__(self) -> None: ...
    def __exit__(self, *error: object) -> None: ...
    def try_add_rows(
        self,
        x: object,
        y: object,
        data: object,
        weights: object,
        by: object,
        times: object,
        names: object,
        allow_missing: bool,
        is_verified: bool = False,
    ) -> bool: ...

def add_update_fast_path[Method](
    view_table: Callable[[Any, Any, Any, Any], object],
) -> Callable[[Method], Method]: ...
def add_statistic_fast_path[Method](
    compute_pvalue: Callable[[float, float], float],
) -> Callable[[Method], Method]: ...
def increment_fork_count() -> None: ...
def get_tick_length(dtype: np.dtype[Any]) -> int: ...

# Cython adds these.
__test__: dict[str, str]
