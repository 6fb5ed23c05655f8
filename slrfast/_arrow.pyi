from typing import Any, Self, final

import numpy as np
from numpy.typing import NDArray
from typing_extensions import disjoint_base

type _Array = NDArray[Any]

NUMERIC_DTYPES: dict[str, np.dtype[Any]]

@final
class Field:
    format: str
    name: str
    children: list[Field]
    dictionary: Field | None
    is_ordered: bool
    extension: str | None
    extension_metadata: bytes

@final
class Array:
    field: Field
    length: int
    offset: int
    n_buffers: int
    has_nulls: bool
    def view_buffer(self, index: int, dtype: np.dtype[Any], first: int, count: int) -> _Array: ...
    def get_child(self, index: int) -> Array: ...
    def get_dictionary(self) -> Array: ...

@final
class Stream:
    field: Field
    def __init__(self, source: object) -> None: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> Array: ...

def import_array(source: object) -> Array: ...
def view_array(source: object) -> _Array | None: ...
def view_stream(source: object) -> _Array | None: ...
def view_child(batch: Array, index: int) -> _Array | None: ...
def compute_cumulative_lengths(arrays: list[Array]) -> _Array: ...
def gather_items(
    arrays: list[Array], n_skipped: int, count: int, dtype: np.dtype[Any]
) -> tuple[_Array, _Array | None]: ...

@disjoint_base
class BufferView: ...

__test__: dict[str, str]  # added by Cython
