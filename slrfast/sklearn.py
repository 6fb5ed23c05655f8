"""A scikit-learn regressor and feature score. Needs ``pip install scikit-learn``."""

from typing import Any, Self

import numpy as np

try:
    from joblib import effective_n_jobs  # type: ignore[import-untyped]
    from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
    from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "slrfast.sklearn needs scikit-learn (the extra 'sklearn'): pip install scikit-learn"
    ) from error

from slrfast import Fit, Moments
from slrfast._data.convert import reject_remote_data
from slrfast._util.types import Array, Floats

__all__ = ["SimpleLinearRegression", "f_regression"]

# The fit detects NaN and infinity at no extra cost, so skip scikit-learn's separate scan.
_SKIP_FINITE_CHECK = {"ensure_all_finite": False}


def _reject_unsupported_inputs(**arguments: Any) -> None:
    """Reject remote collections and masked values.

    scikit-learn's validation would load a Dask collection into memory and discard a mask.
    """
    for argument, source in arguments.items():
        reject_remote_data(source, argument)
        if isinstance(source, np.ma.MaskedArray) and source.mask.any():
            raise ValueError(
                f"{argument} must have no masked values; got {np.count_nonzero(source.mask):,}; "
                "drop or impute those rows first"
            )


class SimpleLinearRegression(MultiOutputMixin, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Least squares on one feature, with an exact `partial_fit` and full inference.

    As in scikit-learn's ``LinearRegression``, a constant feature gets the slope 0, and a missing
    value is an error.

    Parameters
    ----------
    fit_intercept : bool
        If false, the line passes through the origin.
    n_jobs : int, optional
        The maximum number of threads. None or -1 uses all available CPUs, and -2 all but one.

    Attributes
    ----------
    coef_ : ndarray of shape (1,) or (n_targets, 1)
    intercept_ : float or ndarray of shape (n_targets,)
    result_ : slrfast.Fit
        The tests and intervals, which are NaN while the feature is constant.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Only if X has column names.

    Examples
    --------
    >>> from slrfast.sklearn import SimpleLinearRegression
    >>> model = SimpleLinearRegression().fit([[1], [2], [3], [4]], [1, 3, 2, 5])
    >>> model.coef_, round(model.result_.slope_p, 4)
    (array([1.1]), 0.1685)
    """

    _fits: Fit  # `_fits` has the shape (n_targets,).
    # `_flat` is true for each target whose feature is constant. Pickles store this attribute name.
    _flat: Array

    def __init__(self, *, fit_intercept: bool = True, n_jobs: int | None = None) -> None:
        self.fit_intercept = fit_intercept
        self.n_jobs = n_jobs

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "result_")

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model to these rows, discarding any previous fit.

        Parameters
        ----------
        X : array_like of shape (n_samples, 1)
        y : array_like of shape (n_samples,) or (n_samples, n_targets)
        sample_weight : float or array_like of shape (n_samples,), optional
            The inverse of each row's variance.

        Returns
        -------
        SimpleLinearRegression
            This object.

        Examples
        --------
        >>> from slrfast.sklearn import SimpleLinearRegression
        >>> SimpleLinearRegression().fit([[0], [1], [2]], [1, 3, 9], [1, 1, 0]).coef_
        array([2.])
        """
        for name in ("result_", "coef_", "intercept_"):
            self.__dict__.pop(name, None)
        return self.partial_fit(X, y, sample_weight)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Update the model with more rows. The result is independent of the order of the rows.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`. If they are invalid, the model is unchanged.

        Returns
        -------
        SimpleLinearRegression
            This object.

        Examples
        --------
        >>> from slrfast.sklearn import SimpleLinearRegression
        >>> model = SimpleLinearRegression().partial_fit([[1], [2]], [1, 3])
        >>> model.partial_fit([[3], [4]], [2, 5]).coef_
        array([1.1])
        """
        if not isinstance(self.fit_intercept, bool | np.bool_):
            raise TypeError(f"fit_intercept must be True or False, not {self.fit_intercept!r}")
        _reject_unsupported_inputs(X=X, y=y, sample_weight=sample_weight)
        is_first_call = not self.__sklearn_is_fitted__()
        validation_options = _SKIP_FINITE_CHECK, _SKIP_FINITE_CHECK | {"ensure_2d": False}
        X, y = validate_data(
            self, X, y, reset=is_first_call, validate_separately=validation_options
        )
        if sample_weight is not None:
            sample_weight = _check_weights(sample_weight, len(X))
        # Fit even one target as an array of fits, where constant x gives NaN instead of raising.
        moments = (Moments() if is_first_call else self._fits.moments).update(
            self._require_single_feature(X)[:, 0],
            y.reshape(len(y), -1),
            weights=sample_weight,
            nan_policy="raise",
            workers=None if self.n_jobs in (None, -1) else effective_n_jobs(self.n_jobs),
        )
        if not moments.n.all():
            raise ValueError("sample_weight must have a positive value; every weight is zero")

        fits = self._fits = moments.fit(intercept=bool(self.fit_intercept))
        self._flat = np.isnan(fits.slope)
        slope = np.where(self._flat, 0.0, fits.slope)
        intercept = np.where(
            self._flat, moments.mean_y if self.fit_intercept else 0, fits.intercept
        )
        if y.ndim == 1:
            self.result_, self.coef_, self.intercept_ = fits[0], slope, intercept[0]
        else:
            self.result_, self.coef_, self.intercept_ = fits, slope[:, None], intercept
        return self

    def predict(self, X: Any) -> Floats:
        """Return the fitted mean for each row of X.

        Parameters
        ----------
        X : array_like of shape (n_samples, 1)

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)

        Examples
        --------
        >>> from slrfast.sklearn import SimpleLinearRegression
        >>> SimpleLinearRegression().fit([[0], [1]], [1, 3]).predict([[10]])
        array([21.])
        """
        check_is_fitted(self)
        _reject_unsupported_inputs(X=X)
        feature = self._require_single_feature(validate_data(self, X, reset=False))
        # X @ coef_ + intercept_ would suffer cancellation when x is far from zero.
        fitted_values: Floats = self.result_.predict(
            feature if self.result_.shape else feature[:, 0]
        )
        return (
            np.where(self._flat, self.intercept_, fitted_values)
            if self._flat.any()
            else fitted_values
        )

    def _require_single_feature(self, X: Array) -> Array:
        if X.shape[1] != 1:
            raise ValueError(
                f"{type(self).__name__} takes one feature, but X has {X.shape[1]} features; select "
                "one first, for example with SelectKBest(slrfast.sklearn.f_regression, k=1)"
            )
        return X


def _check_weights(sample_weight: Any, n_samples: int) -> Any:
    if np.isscalar(sample_weight):
        return np.broadcast_to(np.asarray(sample_weight), n_samples)
    weights = check_array(
        sample_weight, ensure_2d=False, input_name="sample_weight", **_SKIP_FINITE_CHECK
    )
    if weights.shape != (n_samples,):
        raise ValueError(f"sample_weight must have the shape {(n_samples,)}, not {weights.shape}")
    return weights


def f_regression(
    X: Any, y: Any, *, center: bool = True, force_finite: bool = True
) -> tuple[Floats, Floats]:
    """Score each feature by the F test of its simple regression, for use with ``SelectKBest``.

    It replaces ``sklearn.feature_selection.f_regression`` on dense input, and stays accurate
    when a feature is far from zero, as timestamps are.

    Parameters
    ----------
    X : array_like of shape (n_samples, n_features)
    y : array_like of shape (n_samples,)
    center : bool
        If false, the lines pass through the origin.
    force_finite : bool
        Return F = 0 and p = 1 where the test is not defined, as for a constant feature or target,
        and the largest float for the F of a perfect fit. If false, those are NaN and infinity.

    Returns
    -------
    f, p : ndarray of shape (n_features,)

    Examples
    --------
    >>> from slrfast.sklearn import f_regression
    >>> f, p = f_regression([[1, 7], [2, 7], [3, 7], [4, 7]], [1, 3, 2, 5])
    >>> f.round(3), p.round(3)
    (array([4.481, 0.   ]), array([0.168, 1.   ]))
    """
    _reject_unsupported_inputs(X=X, y=y)
    X = check_array(X, input_name="X", **_SKIP_FINITE_CHECK)
    y = column_or_1d(
        check_array(y, ensure_2d=False, input_name="y", **_SKIP_FINITE_CHECK), warn=True
    )
    fits = Moments().update(X, y, nan_policy="raise").fit(intercept=center)
    if force_finite:
        return np.nan_to_num(fits.f, nan=0.0), np.nan_to_num(fits.f_p, nan=1.0)
    return fits.f.copy(), fits.f_p.copy()
