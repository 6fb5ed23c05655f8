from typing import Any, final

from numpy.typing import NDArray

from slrfast._columns.column import Column

type _Array = NDArray[Any]

MISSING: int
INFINITE: int
NEGATIVE: int
TOO_LARGE: int
TOO_SMALL: int

@final
class Rows:
    def __init__(self, *columns: Column, first_row: int = 0) -> None: ...

def copy_and_assess(
    source: _Array, target: _Array, allow_negative: bool, first: int, stop: int
) -> int: ...
def collect_column_flags(column: Column, allow_negative: bool) -> int: ...
def read_doubles(column: Column, hi: _Array, lo: _Array | None = None) -> bool: ...
def read_list(items: list[Any]) -> _Array | None: ...
def find_invalid_value(rows: Rows, requested_flags: int) -> tuple[int, int, int, int] | None: ...
def count_bytes(text: bytes, separator: int, n_skipped: int) -> list[int]: ...
def has_uniform_separator_count(text: bytes, separator: int, expected_count: int) -> bool: ...
def has_word(text: bytes, words: list[bytes]) -> bool: ...

# Cython adds these.
__pyx_capi__: dict[str, object]
__test__: dict[str, str]
