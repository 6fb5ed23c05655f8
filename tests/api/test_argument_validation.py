"""An argument with an invalid type, length or value raises an error that names it."""

import numpy as np
import pytest
from support.cases import make_fit_arguments

import slrfast

parametrize_arguments = pytest.mark.parametrize("argument", make_fit_arguments())


class GpuArrayStub:
    """A stub that, like a CuPy array, rejects implicit conversion to NumPy."""

    shape, ndim, dtype = (12,), 1, np.dtype(float)

    @property
    def __cuda_array_interface__(self):
        return {"shape": self.shape, "typestr": "<f8", "data": (0, False), "version": 3}

    def __len__(self):
        return 12

    def __dlpack_device__(self):
        return 2, 0

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")


CALLS = {
    "fit": slrfast.fit,
    "update": lambda **arguments: slrfast.Moments().update(**arguments),
    "groups": lambda **arguments: slrfast.fit(**arguments, by=np.arange(12) % 2),
    "rolling": lambda **arguments: slrfast.rolling(**arguments, window=4),
}
parametrize_calls = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@parametrize_calls
@parametrize_arguments
@pytest.mark.parametrize(
    ("column", "type_pattern"),
    [
        (["1.5"] * 12, r"str|text|<U"),
        (np.array(["1.5"] * 12, object), r"str|text|object"),
        (np.array([b"1"] * 12), r"bytes|text|S1"),
        (np.ones(12, complex), "complex"),
        ([1j] * 12, "complex"),
        (GpuArrayStub(), "GpuArrayStub"),
    ],
    ids=["text", "objects", "bytes", "complex", "complex list", "gpu"],
)
def test_invalid_type_is_rejected(call, argument, column, type_pattern):
    with pytest.raises(TypeError, match=rf"\b{argument}\b") as exc_info:
        call(**make_fit_arguments() | {argument: column})
    exc_info.match(type_pattern)


@parametrize_calls
@parametrize_arguments
@pytest.mark.parametrize("length", [1, 11])
def test_length_mismatch_is_rejected(call, argument, length):
    with pytest.raises(ValueError, match="12"):
        call(**make_fit_arguments() | {argument: np.ones(length)})


@parametrize_calls
@parametrize_arguments
def test_index_mismatch_is_rejected(call, argument):
    pd = pytest.importorskip("pandas")
    arguments = {name: pd.Series(column) for name, column in make_fit_arguments().items()}
    call(**arguments)
    with pytest.raises(ValueError, match="index"):
        call(**arguments | {argument: arguments[argument].iloc[::-1]})


@parametrize_calls
@pytest.mark.parametrize(("option", "value"), [("nan_policy", "drop"), ("workers", 0)])
def test_invalid_option_is_rejected(call, option, value):
    with pytest.raises(ValueError, match=option):
        call(**make_fit_arguments(), **{option: value})


@parametrize_calls
def test_input_is_not_mutated(call):
    arguments = make_fit_arguments()
    arguments["y"][3] = np.nan
    original_bytes = [column.tobytes() for column in arguments.values()]
    call(**arguments)
    assert [column.tobytes() for column in arguments.values()] == original_bytes
