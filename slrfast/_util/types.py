"""Type aliases and type inspection shared by all layers."""

import functools
import os
import sys
from typing import IO, Any, cast

import numpy as np
lazy from numpy.typing import NDArray

type Array = NDArray[Any]
type Floats = NDArray[np.float64]
type Integers = NDArray[np.int64]
type Codes = NDArray[np.int32]  # Codes hold each row's group index.
type Shape = tuple[int, ...]
type PathOrFile = str | os.PathLike[str] | IO[bytes]

# A Statistic or Count is a Python number for one regression, and an array for many.
type Statistic = float | Floats
type Count = int | Integers
type Index = Any  # An Index is any NumPy index expression.
# PerFit stands for Statistic or Count in the public API. A fit's shape is not known statically, so
# a union would cause false type errors.
type PerFit = Any


@functools.lru_cache(maxsize=1024)
def _has_attribute(source_type: type, name: str) -> bool:
    return hasattr(source_type, name)


def has_type_attribute(source: object, name: str) -> bool:
    """Return whether the type of `source` has the attribute `name`.

    The instance is not checked, because a table may expose a column called `name` as an attribute.
    """
    return _has_attribute(type(source), name)  # type: ignore[arg-type]


def is_instance(source: object, library: str, *classes: str) -> bool:
    """Return whether `source` is of one of the named `classes`, without importing `library`."""
    module = sys.modules.get(library)
    return isinstance(source, tuple(getattr(module, name, ()) for name in classes))


def get_type_name(source_type: type) -> tuple[str, str]:
    """Return the top-level package and the class name of `source_type`."""
    return source_type.__module__.partition(".")[0], source_type.__name__


def unwrap_scalar[Value](value: Value) -> Value:
    """Convert a NumPy scalar or 0-d array to a Python number. Return other values unchanged."""
    is_scalar = isinstance(value, np.generic | np.ndarray) and not value.ndim
    return cast(Value, value.item()) if is_scalar else value  # type: ignore[attr-defined]
