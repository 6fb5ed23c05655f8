"""Fits are within tolerance for every dtype, layout, and column, table or stream container."""

from collections import UserList, deque
from decimal import Decimal
from functools import cache

import numpy as np
import pytest
from support.cases import make_noisy_line
from support.containers import COLUMN_CONTAINERS, STREAM_CONTAINERS, TABLE_CONTAINERS
from support.oracle import ROLLING_TOLERANCE, assert_accurate, fit_exact
from support.routes import parametrize_routes, take_rows

import slrfast

ROW_COUNT = 2500
DTYPES = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"]
COLUMN_NAMES = {"x": "x", "y": "y", "weights": "weights"}


def make_dtype_values(dtype, row_count, seed):
    """Return random values of `dtype`; for integers, they include its minimum and maximum."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(row_count) < 0.5
    if dtype.kind == "f":
        return rng.normal(0, 100, row_count).astype(dtype)
    limits = np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, row_count, dtype, endpoint=True)
    values[:2] = limits.min, limits.max
    return values


@cache
def make_sample(kind):
    """Return masked columns whose fit is sensitive to rounding and to use of a masked value."""
    rng = np.random.default_rng(0)
    steps = np.cumsum(rng.integers(1, 9, ROW_COUNT))
    noise = rng.integers(-3, 4, ROW_COUNT)
    x, y, weights = {
        "float64": (1.7e12 + 1.1 * steps, 0.3 * steps + 1e-7 * noise, rng.random(ROW_COUNT)),
        "float32": tuple(np.float32([2000 + steps / 12, steps / 7 + noise, rng.random(ROW_COUNT)])),
        "int64": (1_700_000_000 * 10**9 + steps, -(2**62) + 3 * steps + noise, 3 + noise),
        "narrow": (noise > 0, (steps % 200).astype("u1"), (4 + noise).astype("i2")),
    }[kind.removesuffix(" with nulls")]
    null_fraction = 0.05 * kind.endswith("nulls")
    columns = zip(COLUMN_NAMES, (x, y, weights), strict=True)
    return {
        name: np.ma.array(column, mask=rng.random(ROW_COUNT) < null_fraction)
        for name, column in columns
    }


@cache
def fit_exact_sample(kind, start=0, step=1):
    return fit_exact(**take_rows(make_sample(kind), slice(start, None, step)))


parametrize_samples = pytest.mark.parametrize(
    "kind",
    ["float64", "int64", *(f"{k} with nulls" for k in ("float64", "float32", "int64", "narrow"))],
)


def assert_sample_accurate(fit, kind):
    assert_accurate(fit, fit_exact_sample(kind))
    assert fit.n_missing == fit_exact_sample(kind).n_missing


def assert_last_window_accurate(fit, kind):
    assert_accurate(fit[-1], fit_exact_sample(kind, ROW_COUNT - 300), ROLLING_TOLERANCE)


@parametrize_routes
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_accurate(route, dtype):
    x, y, weights = (make_dtype_values(dtype, 150, seed) for seed in range(3))
    weights = np.where(weights < 0, weights.dtype.type(1), weights)
    route.fit_and_verify(x, y, new_x=[x[1]])
    route.fit_and_verify(x, make_noisy_line(150)[1], weights)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["swapped bytes", "strided", "reversed", "unaligned"])
def test_dtype_in_any_layout_is_accurate(dtype, layout):
    x, y = (make_dtype_values(dtype, ROW_COUNT, seed) for seed in range(2))
    converted_columns = [COLUMN_CONTAINERS[layout](np.ma.array(column)).data for column in (x, y)]
    assert_accurate(slrfast.fit(*converted_columns), fit_exact(x, y))


def test_float16_extremes_are_accurate_and_infinity_is_rejected():
    x = np.array([6e-8, 3e-6, -6e-5, 0, -0.0, np.nan, 1e-3], "f2")
    y = np.array([65504, -65504, 1, 2, 3, 4, 6e-8], "f2")
    assert_accurate(slrfast.fit(x, y), fit_exact(x, y))
    with pytest.raises(ValueError, match=r"\bx\b"):
        slrfast.fit(np.array([1, 2, np.inf], "f2"), [1, 2, 4])


def test_long_double_is_accurate():
    x, y, _ = make_noisy_line(30)
    assert_accurate(slrfast.fit(x.astype(np.longdouble), y.astype(np.longdouble)), fit_exact(x, y))


def test_memory_mapped_array_is_accurate(tmp_path):
    x, y, _ = make_noisy_line(ROW_COUNT)
    np.save(tmp_path / "rows.npy", np.column_stack([x, y]))
    memory_map = np.load(tmp_path / "rows.npy", mmap_mode="r")
    assert_accurate(slrfast.fit(memory_map[:, 0], memory_map[:, 1]), fit_exact(x, y))


@parametrize_samples
@pytest.mark.parametrize("container", COLUMN_CONTAINERS)
def test_every_column_container_is_accurate(container, kind):
    converted_columns = {
        name: COLUMN_CONTAINERS[container](column) for name, column in make_sample(kind).items()
    }
    fit = slrfast.fit(**converted_columns)
    assert_sample_accurate(fit, kind)
    assert_accurate(
        slrfast.fit(**converted_columns, by=np.arange(ROW_COUNT) % 3).group(1),
        fit_exact_sample(kind, 1, 3),
    )
    assert_last_window_accurate(
        slrfast.rolling(**converted_columns, window=300, min_periods=2), kind
    )
    np.testing.assert_allclose(
        fit.predict(converted_columns["x"]), fit.predict(make_sample(kind)["x"]), rtol=1e-13
    )


def test_columns_from_different_libraries_can_be_combined():
    kind = "int64 with nulls"
    containers = {"x": "arrow chunks", "y": "polars chunks", "weights": "pandas nullable"}
    assert_sample_accurate(
        slrfast.fit(
            **{k: COLUMN_CONTAINERS[containers[k]](c) for k, c in make_sample(kind).items()}
        ),
        kind,
    )


@parametrize_samples
@pytest.mark.parametrize("container", TABLE_CONTAINERS | STREAM_CONTAINERS)
def test_every_table_and_stream_container_is_accurate(container, kind):
    columns = make_sample(kind) | {"site": np.ma.array(np.arange(ROW_COUNT) % 3, mask=False)}
    make_container = (TABLE_CONTAINERS | STREAM_CONTAINERS)[container]
    with make_container(columns) as data:
        assert_sample_accurate(slrfast.fit(**COLUMN_NAMES, data=data), kind)
    with make_container(columns) as data:
        assert_accurate(
            slrfast.fit(**COLUMN_NAMES, by="site", data=data).group(1), fit_exact_sample(kind, 1, 3)
        )
    with make_container(columns) as data:
        assert_last_window_accurate(
            slrfast.rolling(**COLUMN_NAMES, window=300, min_periods=2, data=data), kind
        )


@pytest.mark.parametrize("container", ["list", "pandas", "arrow", "polars", "duckdb"])
@pytest.mark.parametrize("offset", [0, 10**17], ids=["small", "20 digits"])
def test_sql_decimals_are_read_exactly(container, offset):
    x = [offset + Decimal(i * i) / 100 for i in range(20)]
    y = [Decimal(3 * i * i) / 10 + Decimal(i * 7 % 5) / 10**9 for i in range(19)] + [None]
    data = {"x": x, "y": y}
    if container in ("pandas", "polars"):
        data = pytest.importorskip(container).DataFrame(data)
    elif container != "list":
        data = pytest.importorskip("pyarrow").table(data)
    if container == "duckdb":
        data = pytest.importorskip("duckdb").from_arrow(data)
    assert_accurate(slrfast.fit("x", "y", data=data), fit_exact(x, y))


@pytest.mark.parametrize(
    "x",
    [
        range(5),
        [2**63 + step for step in (1, 2, 4, 7, 8)],
        [2**62 + 1, 2**62 + 2, float("nan"), 2**62 + 7, 2**62 + 8],
        [-1, 2**63 + 1, 5, 2**64 - 1, 0],
        [True, 2, 3.5, Decimal("4.1"), None],
    ],
    ids=["range", "above int64", "integers with a nan", "signed and unsigned", "mixed"],
)
def test_python_sequences_are_accurate(x):
    y = [1, 3, 2, 5, 4]
    assert_accurate(slrfast.fit(x, y), fit_exact(list(x), y))


@pytest.mark.parametrize("container", ["pandas nullable", "polars", "arrow"])
def test_nan_and_null_are_both_missing(container):
    y = np.ma.array([1, np.nan, 2, 5, 4, 7], mask=[0, 0, 0, 1, 0, 0])
    fit = slrfast.fit(np.arange(6), COLUMN_CONTAINERS[container](y))
    assert_accurate(fit, fit_exact(np.arange(6), y))
    assert fit.n_missing == 2


@pytest.mark.parametrize("container", ["pandas nullable", "pandas arrow", "polars", "arrow"])
def test_text_column_is_rejected(container):
    text = COLUMN_CONTAINERS[container](np.ma.array(list("123456"), mask=False))
    with pytest.raises(TypeError, match=r"\by\b"):
        slrfast.fit(np.arange(6), text)


LARGE_INTEGERS = 2**60 + np.arange(6) ** 2
Y = np.array([1.0, 3, 2, 5, 4, 7])


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_table_with_mixed_dtypes_keeps_integers_exact(library):
    module = pytest.importorskip(library)
    make_table = module.table if library == "pyarrow" else module.DataFrame
    fits = slrfast.fit(make_table({"ticks": LARGE_INTEGERS, "level": Y**2}), Y)
    assert_accurate(fits[0], fit_exact(LARGE_INTEGERS, Y))
    assert_accurate(fits[1], fit_exact(Y**2, Y))


def test_table_of_series_keeps_integers_with_nulls_exact():
    table = pytest.importorskip("polars").DataFrame({"ticks": [*LARGE_INTEGERS[:5].tolist(), None]})
    assert_accurate(slrfast.fit(table, Y)[0], fit_exact(LARGE_INTEGERS[:5], Y[:5]))


@pytest.mark.parametrize(
    "make_container", [deque, UserList, lambda items: dict(enumerate(items)).values()]
)
def test_other_collections_are_as_exact_as_lists(make_container):
    mixed_type_values = [float(LARGE_INTEGERS[0]), *LARGE_INTEGERS[1:].tolist()]
    assert_accurate(slrfast.fit(make_container(mixed_type_values), Y), fit_exact(LARGE_INTEGERS, Y))


def test_arrow_bool8_is_read_as_zero_or_one():
    pa = pytest.importorskip("pyarrow")
    x = pa.ExtensionArray.from_storage(pa.bool8(), pa.array([0, 1, 7, -3], pa.int8()))
    assert slrfast.fit(x, [1, 3, 3, 3]).slope == 2
    assert slrfast.fit([1, 2, 3, 4], [1, 2, 3, 4], by=x).groups["group"].tolist() == [False, True]


@pytest.mark.parametrize("storage", ["int64", "string"])
def test_unknown_arrow_extension_is_rejected_only_if_selected(storage):
    pa = pytest.importorskip("pyarrow")
    extension_field = pa.field(
        "odd", storage, metadata={"a": "", "ARROW:extension:name": "lab.code"}
    )
    schema = pa.schema([extension_field, ("y", "int64")])
    table = pa.table([pa.array([1, 2, 3]).cast(storage), [2, 4, 6]], schema=schema)
    assert slrfast.fit("y", "y", data=table.to_reader()).slope == 1
    with pytest.raises(TypeError, match=r"'odd'.* extension type 'lab.code'"):
        slrfast.fit("odd", "y", data=table.to_reader())


def test_opaque_arrow_extension_with_numeric_storage_is_rejected():
    pa = pytest.importorskip("pyarrow")
    x = pa.ExtensionArray.from_storage(pa.opaque(pa.int64(), "code", "lab"), pa.array([1, 2, 3]))
    with pytest.raises(TypeError, match="extension type 'lab code'"):
        slrfast.fit(x, [2, 4, 6])
