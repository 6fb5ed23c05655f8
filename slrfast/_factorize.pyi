from typing import Any, TypeAlias, final

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]

@final
class Table:
    def number_integers(self, keys: _Array, gaps: _Array | None, out: _Array) -> None: ...
    def number_texts(
        self, offsets: _Array, data: _Array, gaps: _Array | None, out: _Array
    ) -> None: ...
    def number_views(
        self, views: _Array, addresses: _Array, gaps: _Array | None, out: _Array
    ) -> None: ...
    def integers(self) -> _Array: ...
    def texts(self, encoding: bytes, padding: str) -> list[str]: ...

def number_dense(
    keys: _Array, gaps: _Array | None, lowest: int, seen: _Array, out: _Array
) -> bool: ...
def renumber(codes: _Array, new_codes: _Array) -> None: ...

__test__: dict[str, str]  # Cython's
