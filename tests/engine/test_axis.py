"""Each series of an array is fitted independently along `axis`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.oracle import assert_accurate, fit_exact
from support.strategies import draw_ill_conditioned_rows

import slrfast
from slrfast import Moments


def make_uniform(*shape, seed=0):
    return np.random.default_rng(seed).random(shape)


def assert_each_series_accurate(fit, axis, **columns):
    """Compare each series of `fit` with the exact fit of its slice of `columns` along `axis`."""
    ndim = max(column.ndim for column in columns.values())
    series = {k: c if c.ndim < ndim else np.moveaxis(c, axis, -1) for k, c in columns.items()}
    shape = np.broadcast_shapes(*(column.shape for column in series.values()))
    assert fit.shape == fit.slope.shape == shape[:-1]
    for index in np.ndindex(fit.shape):
        series_columns = {}
        for name, column in series.items():
            series_columns[name] = column[
                tuple(i % n for i, n in zip(index, column.shape[:-1], strict=False))
            ]
        exact = fit_exact(**series_columns)
        assert_accurate(fit[index], exact)
        assert fit.n_missing[index] == exact.n_missing


LAYOUTS = {
    "C": np.ascontiguousarray,
    "Fortran": np.asfortranarray,
    "permuted": lambda y_3d: y_3d.transpose(1, 2, 0).copy().transpose(2, 0, 1),
    "sliced": lambda y_3d: y_3d.repeat(2, axis=2)[::-1, 1:, ::2],
    "float32": lambda y_3d: y_3d.astype(">f4"),
    "int64": lambda y_3d: 2**62 + (100 * np.nan_to_num(y_3d)).astype(np.int64),
    "masked": lambda y_3d: np.ma.masked_greater(y_3d, 0.8),
}


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_series_of_a_3d_array_is_accurate(layout, axis):
    y_3d = make_uniform(6, 5, 7)
    y_3d[y_3d < 0.1] = np.nan
    y_3d = LAYOUTS[layout](y_3d)
    dates = (18_000 + np.arange(y_3d.shape[axis]) ** 2).astype("M8[D]")
    assert_each_series_accurate(slrfast.fit(dates, y_3d, axis=axis), axis, x=dates, y=y_3d)


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "weights_shape"),
    [
        ((9, 18), (9,), (9,)),
        ((9, 18), (9, 18), (9, 18)),
        ((9,), (9,), (9, 18)),
        ((9,), (9, 18), (9,)),
        ((9, 3, 1), (9, 1, 4), (9,)),
        ((9, 1), (9, 1), (9, 1)),
    ],
    ids=str,
)
def test_other_axes_broadcast(x_shape, y_shape, weights_shape):
    columns = {
        "x": make_uniform(*x_shape),
        "y": make_uniform(*y_shape, seed=1),
        "weights": make_uniform(*weights_shape, seed=2),
    }
    assert_each_series_accurate(slrfast.fit(**columns), 0, **columns)
    transposed_columns = {name: column.T.copy() for name, column in columns.items()}
    assert_each_series_accurate(
        slrfast.fit(**transposed_columns, axis=-1), -1, **transposed_columns
    )


@pytest.mark.parametrize("axis", [0, 1])
def test_1d_argument_follows_axis_of_square_array(axis):
    x, y = make_uniform(5), make_uniform(5, 5, seed=1)
    assert_each_series_accurate(slrfast.fit(x, y, axis=axis), axis, x=x, y=y)


@pytest.mark.parametrize(
    "shape", [(3, 15), (127, 16), (128, 17), (129, 33), (2049, 17), (5, 300)], ids=str
)
@pytest.mark.parametrize("order", "CF")
def test_shapes_at_kernel_block_boundaries_are_accurate(shape, order):
    x = 1.7e9 + np.cumsum(make_uniform(shape[0]))
    y = np.array(
        x[:, None] * (1 + make_uniform(shape[1])) + 1e-4 * make_uniform(*shape), order=order
    )
    y[::2, ::3] = np.nan
    assert_each_series_accurate(slrfast.fit(x, y), 0, x=x, y=y)


@settings(max_examples=settings.default.max_examples // 4)
@given(st.integers(2, 300), st.integers(1, 20), st.sampled_from("CF"), st.data())
def test_ill_conditioned_series_in_one_array_are_accurate(row_count, series_count, order, data):
    series = [
        data.draw(draw_ill_conditioned_rows(st.just(row_count)))
        for _ in range(min(series_count, 5))
    ]
    series = [(x, y, np.ones(row_count) if w is None else w) for x, y, w in series]
    stacked_series = np.array([series[i % len(series)] for i in range(series_count)]).transpose(
        1, 2, 0
    )
    columns = {
        k: np.array(c, order=order)
        for k, c in zip(("x", "y", "weights"), stacked_series, strict=True)
    }
    if data.draw(st.booleans()):
        del columns["weights"]
    assert_each_series_accurate(slrfast.fit(**columns), 0, **columns)


def test_missing_values_are_omitted_per_series():
    y = np.array([[1, 3, 2, 5, 4, 7], [1, 3, np.nan, 5, 4, 7], [np.nan] * 6]).T
    fit = slrfast.fit(np.arange(1, 7), y)
    assert_allclose(fit.slope, [36 / 35, 85 / 86, np.nan], rtol=1e-13)
    assert (fit.n.tolist(), fit.n_missing.tolist()) == ([6, 5, 0], [0, 1, 6])


@pytest.mark.parametrize("axis", [0, 1])
def test_chunks_accumulate_and_merge(axis):
    y_3d = np.moveaxis(make_uniform(20, 3, 4), 0, axis)
    x = 1e12 + np.arange(20)
    first_state, second_state = Moments(), Moments()
    for moments, rows in [
        (first_state, range(1)),
        (second_state, range(1, 9)),
        (first_state, range(9, 20)),
    ]:
        moments.update(x[rows], y_3d.take(rows, axis), axis=axis)
    assert_each_series_accurate((first_state + second_state).fit(), axis, x=x, y=y_3d)


def test_chunk_with_different_shape_is_rejected():
    moments = Moments().update(make_uniform(5), make_uniform(5, 3, 4))
    for shape in [(5, 4, 3), (5, 12), (5, 1, 4)]:
        with pytest.raises(ValueError, match="shape"):
            moments.update(make_uniform(5), make_uniform(*shape))
    assert (moments.n == 5).all()


def test_empty_axis_gives_empty_or_nan_statistics():
    assert slrfast.fit(make_uniform(5), make_uniform(5, 0)).slope_p.shape == (0,)
    fit = slrfast.fit(make_uniform(0), make_uniform(0, 3))
    assert (fit.n.tolist(), np.isnan(fit.slope).all()) == ([0, 0, 0], True)


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "axis"),
    [
        ((4,), (5, 4), 0),
        ((1, 4), (5, 4), 0),
        ((5, 3), (5, 4), 0),
        ((5,), (5, 4), 2),
        ((5,), (5,), 1),
    ],
)
def test_incompatible_shapes_are_rejected(x_shape, y_shape, axis):
    with pytest.raises(ValueError, match=r"axis|shape|length|rows"):
        slrfast.fit(make_uniform(*x_shape), make_uniform(*y_shape), axis=axis)


def test_pandas_frame_is_an_array_of_series():
    x, y = make_uniform(9), make_uniform(9, 3, seed=1)
    assert_each_series_accurate(
        slrfast.fit(x, pytest.importorskip("pandas").DataFrame(y)), 0, x=x, y=y
    )


@pytest.fixture
def grid_fit():
    return slrfast.fit(make_uniform(8), make_uniform(8, 3, 4, seed=1))


@pytest.mark.parametrize(
    "index",
    [1, (2, -1), np.s_[:, 1:3], np.s_[..., 0], [2, 0], make_uniform(3, 4) < 0.5, np.s_[None, 0]],
    ids=["row", "cell", "slices", "ellipsis", "list", "mask", "new axis"],
)
def test_indexing_follows_numpy(grid_fit, index):
    assert grid_fit[index].shape == grid_fit.slope[index].shape
    assert_array_equal(grid_fit[index].slope_p, grid_fit.slope_p[index])


@pytest.mark.parametrize("index", [3, (0, 0, 0)])
def test_index_out_of_range_raises_index_error(grid_fit, index):
    with pytest.raises(IndexError):
        grid_fit[index]


def test_new_x_broadcasts_against_the_shape(grid_fit):
    for x in (2.0, make_uniform(4), make_uniform(5, 1, 1)):
        assert_allclose(
            grid_fit.predict(x), grid_fit.intercept + grid_fit.slope * x, rtol=0, atol=1e-14
        )
        assert grid_fit.prediction_interval(x).high.shape == (grid_fit.slope * x).shape
    with pytest.raises(ValueError, match=r"shape|broadcast"):
        grid_fit.predict(make_uniform(3))


def test_to_dict_has_a_row_for_each_series(grid_fit):
    frame = pytest.importorskip("pandas").DataFrame(grid_fit.to_dict())
    assert_array_equal(frame["slope"], grid_fit.slope.ravel())


def test_million_fits_have_truncated_summary_and_correct_inference():
    from scipy import stats

    y = make_uniform(5, 1_000_000)
    y[0, ::3] = np.nan
    fit = slrfast.fit(np.arange(5), y)
    assert len(str(fit).splitlines()) < 40
    t, df = fit.slope_t[::997], fit.df_resid[::997]
    assert_allclose(fit.slope_p[::997], 2 * stats.t.sf(abs(t), df), rtol=1e-10)
    half_width = (fit.confint()[1] - fit.slope)[::997]
    assert_allclose(half_width, stats.t.ppf(0.975, df) * fit.slope_stderr[::997], rtol=1e-9)
