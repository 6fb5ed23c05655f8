"""`slrfast.sklearn` follows the scikit-learn API and matches its results."""

import pickle

import numpy as np
import pytest
from support.cases import build_accuracy_cases, make_noisy_line
from support.oracle import assert_accurate, assert_within_tolerance, fit_exact

pytest.importorskip("sklearn")

from sklearn import feature_selection
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import estimator_checks_generator

from slrfast.sklearn import SimpleLinearRegression, f_regression

x, Y, W = make_noisy_line(50)
X = x[:, None]
FEATURES = np.column_stack([np.cos(x), x, np.sin(7 * x)])


class FirstFeatureRegression(SimpleLinearRegression):
    """An estimator that uses only column 0, because most estimator checks pass several features."""

    def _require_single_feature(self, X):
        return X[:, :1]

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True
        return tags


@pytest.mark.parametrize(
    ("estimator", "check"),
    list(estimator_checks_generator(FirstFeatureRegression())),
    ids=lambda value: value.func.__name__ if callable(value) else "",
)
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("weights", [None, W, 2.0], ids=["unweighted", "weighted", "scalar"])
@pytest.mark.parametrize("y", [Y, Y[:, None], np.column_stack([Y, W])], ids=["1-D", "1", "2"])
@pytest.mark.parametrize("features", [X, np.zeros_like(X)], ids=["sloped", "constant"])
def test_estimator_matches_linear_regression(features, y, weights, fit_intercept):
    actual, expected = (
        estimator_type(fit_intercept=fit_intercept).fit(features, y, sample_weight=weights)
        for estimator_type in (SimpleLinearRegression, LinearRegression)
    )
    assert actual.coef_.shape == expected.coef_.shape
    assert actual.predict(X).shape == expected.predict(X).shape
    np.testing.assert_allclose(actual.coef_, expected.coef_, rtol=1e-11)
    np.testing.assert_allclose(actual.intercept_, expected.intercept_, rtol=1e-11)
    np.testing.assert_allclose(actual.predict(X), expected.predict(X), rtol=1e-11)


@pytest.mark.parametrize("name", ["large offset", "clock drift", "very tight"])
def test_partial_fit_within_tolerance(name):
    x, y = build_accuracy_cases(300)[name]
    model = SimpleLinearRegression().partial_fit(x[:1, None], y[:1])
    assert (model.coef_[0], model.intercept_) == (0, y[0])
    for rows in np.array_split(np.arange(1, 300), 7):
        model = pickle.loads(pickle.dumps(model)).partial_fit(x[rows, None], y[rows])
    exact = fit_exact(x, y)
    assert_accurate(model.result_, exact)
    assert (model.coef_[0], model.intercept_) == (model.result_.slope, model.result_.intercept)
    new_x = x[5]
    assert_within_tolerance("predict", model.predict([[new_x]])[0], exact.predict(new_x), 1e-13)


def test_rejected_rows_leave_model_unchanged_and_fit_resets_it():
    model = SimpleLinearRegression().fit(X, Y)
    with pytest.raises(ValueError, match="is missing"):
        model.partial_fit([[1], [2]], [1, np.nan])
    assert model.partial_fit([[1], [2]], [1, 2], [0, 0]).result_.n == 50
    assert model.fit(X[:9], Y[:9]).result_.n == 9


def test_several_features_are_rejected():
    model = SimpleLinearRegression()
    with pytest.raises(ValueError, match="takes one feature, but X has 3"):
        model.fit(FEATURES, Y)
    with pytest.raises(NotFittedError):
        model.predict(FEATURES)


def test_cross_validated_pipeline_matches_scikit_learn():
    def compute_scores(score_function, model):
        pipeline = make_pipeline(feature_selection.SelectKBest(score_function, k=1), model)
        return cross_val_score(clone(pipeline), FEATURES, Y, error_score="raise")

    expected = compute_scores(feature_selection.f_regression, LinearRegression())
    np.testing.assert_allclose(compute_scores(f_regression, SimpleLinearRegression()), expected)


@pytest.mark.parametrize("center", [True, False])
def test_f_regression_agrees_with_scikit_learn(center):
    expected = feature_selection.f_regression(FEATURES, Y, center=center)
    np.testing.assert_allclose(f_regression(FEATURES, Y, center=center), expected, rtol=1e-9)


@pytest.mark.parametrize("column", [1e12 + x, 1_700_000_000 * 10**9 + (100 * x).astype(int)])
def test_f_regression_with_large_offset_is_accurate(column):
    exact = fit_exact(column, Y)
    f, _ = f_regression(column[:, None], Y)
    assert_within_tolerance("F", f[0], (exact.slope / exact.slope_stderr) ** 2, 4e-13)


def test_f_regression_applies_force_finite_to_constant_and_collinear_columns():
    columns = np.column_stack([np.full(50, 0.1), 2 * Y])
    np.testing.assert_array_equal(f_regression(columns, Y), [[0, np.finfo(float).max], [1, 0]])
    non_finite_result = f_regression(columns, Y, force_finite=False)
    np.testing.assert_array_equal(non_finite_result, [[np.nan, np.inf], [np.nan, 0]])
    np.testing.assert_array_equal(f_regression(X, np.full(50, 0.1)), [[0], [1]])


def test_f_regression_rejects_invalid_input():
    with pytest.raises(ValueError, match="is missing"):
        f_regression(np.where(FEATURES > 9, np.nan, FEATURES), Y)
    with pytest.raises(ValueError, match="50 and 49 rows"):
        f_regression(FEATURES, Y[1:])


def test_masked_values_are_rejected():
    masked_x = np.ma.masked_greater(X, 9)
    model = SimpleLinearRegression()
    for call in (
        lambda: model.fit(masked_x, Y),
        lambda: model.fit(X, masked_x[:, 0]),
        lambda: model.fit(X, Y).predict(masked_x),
        lambda: f_regression(masked_x, Y),
    ):
        with pytest.raises(ValueError, match="masked"):
            call()


def test_dask_arrays_are_rejected():
    da = pytest.importorskip("dask.array")
    model = SimpleLinearRegression().fit(X, Y)
    for call in (
        lambda: model.predict(da.from_array(X)),
        lambda: model.partial_fit(X, Y, da.from_array(W)),
        lambda: model.fit(da.from_array(X), Y),
        lambda: f_regression(X, da.from_array(Y)),
    ):
        with pytest.raises(TypeError, match="Dask"):
            call()


@pytest.mark.parametrize("n_jobs", [1, -1, -2, -1000])
def test_n_jobs_follows_scikit_learn_convention(n_jobs):
    model = SimpleLinearRegression(n_jobs=n_jobs).fit(X, Y)
    assert model.coef_ == SimpleLinearRegression().fit(X, Y).coef_
