from typing import Any

from numpy.typing import NDArray

type _Array = NDArray[Any]

def partition_rows(
    codes: _Array, first: int, stop: int, covers_all_codes: bool
) -> tuple[_Array, _Array]: ...
def rank_rows(codes: _Array, n_groups: int) -> tuple[_Array, _Array]: ...
def find_time_windows(
    times: _Array, bounds: _Array, width: int, starts: _Array, ends: _Array
) -> None: ...

__test__: dict[str, str]  # added by Cython
