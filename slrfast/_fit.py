"""`Fit`: one regression or many, with their inference, checks and tables."""

from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

lazy import polars as pl

from slrfast._inference.formulas import Covariance, Interval, TTest
from slrfast._inference.model import Line, WithinLine, build_line
from slrfast._sources import make_request_from_roles
from slrfast._util.types import Array, Count, Floats, PerFit, Shape
lazy from slrfast._covariance.clusters import fit_pooled, fit_within
lazy from slrfast._covariance.sandwich import fit_robust
lazy from slrfast._data.method_arguments import (
    convert_optional_floats,
    convert_to_column,
    convert_to_floats,
    fill_default_columns,
    fill_new_row_columns,
    normalize_index,
)
lazy from slrfast._diagnosis import Diagnosis
lazy from slrfast._diagnostics.checks import run_checks
lazy from slrfast._diagnostics.lack_of_fit import compute_lack_of_fit
lazy from slrfast._diagnostics.residuals import Influence, compute_influence, compute_residuals
lazy from slrfast._inference.group_models import compare_groups, compare_slopes
lazy from slrfast._inference.inverse import invert_line
lazy from slrfast._moments import Moments
lazy from slrfast._prediction import compute_fitted_means, predict_rows
lazy from slrfast._report.frames import build_table, to_pandas, to_polars
lazy from slrfast._report.layout import Report
lazy from slrfast._report.results import Comparison, InversePrediction, LackOfFit
lazy from slrfast._report.summary import build_anova, build_summary


class Fit:
    """A fitted line with its inference, or an array of them.

    `slrfast.fit`, `slrfast.rolling`, `slrfast.ewm` and `Moments.fit` create one. It is immutable.
    Each statistic is computed on first access: a float for one regression, else a read-only array
    of shape `shape`.

    Examples
    --------
    >>> import slrfast
    >>> fit = slrfast.fit([1, 2, 3, 4], [1, 3, 2, 5])
    >>> fit.slope, round(fit.slope_p, 4)
    (1.1, 0.1685)
    """

    __slots__ = ("__weakref__", "_line")

    def __init__(self, line: Line) -> None:
        self._line = line

    def __reduce__(self) -> tuple[object, ...]:
        line = self._line
        if isinstance(line, WithinLine):
            moments = Moments._from_state(line.state)  # `Moments` has a stable pickle format.
            return _unpickle_within, (moments, line.absorbed, line.n_groups, line.robust)
        unpickle_arguments = self.moments, line.has_intercept, line.min_rows, line.robust
        if line.has_row_axis:
            row_labels = None if line.row_labels is None else line.row_labels.labels
            return _unpickle, (*unpickle_arguments, line.row_groups, line.row_axis, row_labels)
        return _unpickle, unpickle_arguments if line.row_groups is None else (
            *unpickle_arguments,
            line.row_groups,
        )

    @property
    def shape(self) -> Shape:
        """``()`` for one regression, ``(g,)`` for groups, or the shape of the array of fits."""
        return self._line.shape

    @property
    def groups(self) -> dict[str, Array] | None:
        """Each key column's name and values, or None without groups.

        A missing key is NaN among floats, NaT among times, and otherwise None.
        """
        return self._line.get_groups()

    @property
    def series(self) -> list[str | int] | None:
        """The names of the series along the last axis, or None if they have none."""
        series = self._line.series
        return None if series is None else series.get_display_names()

    @property
    def x_name(self) -> str:
        """The name of the x column, or ``"x"``."""
        return str(self._line.labels.x_name)

    @property
    def y_name(self) -> str:
        """The name of the y column, or ``"y"``."""
        return str(self._line.labels.y_name)

    @property
    def x_kind(self) -> str:
        """``"number"``, ``"datetime"`` or ``"timedelta"``."""
        return self._line.labels.x_kind

    @property
    def time_unit(self) -> str:
        """The unit of x, if it is a time."""
        return self._line.labels.time_unit

    @property
    def weighted(self) -> bool:
        """Whether any rows had weights."""
        return self._line.labels.weighted

    @property
    def has_intercept(self) -> bool:
        """False for a line through the origin."""
        return self._line.has_intercept

    @property
    def covariance_kind(self) -> str | None:
        """The kind of robust covariance, or None for the classical covariance."""
        return self._line.covariance_kind

    @property
    def moments(self) -> Moments:
        """A new `Moments` with the sufficient statistics of this fit."""
        self._line.reject_within_fit("moments")
        return Moments._from_state(self._line.state)

    @property
    def n(self) -> PerFit:
        """The number of rows used."""
        return self._line.n

    @property
    def n_missing(self) -> PerFit:
        """The number of rows omitted because x, y or the weight was missing."""
        return self._line.n_missing

    @property
    def df_resid(self) -> PerFit:
        """The residual degrees of freedom: n minus the number of coefficients, at least 0."""
        return self._line.df_resid

    @property
    def slope(self) -> PerFit:
        """The change in y for one unit of x."""
        return self._line.slope

    @property
    def slope_stderr(self) -> PerFit:
        """The standard error of the slope."""
        return self._line.slope_stderr

    @property
    def slope_df(self) -> PerFit:
        """The degrees of freedom of the slope's tests: `df_resid`, unless `robust` adjusts it."""
        return self._line.slope_df

    @property
    def slope_t(self) -> PerFit:
        """The slope divided by its standard error."""
        return self._line.slope_t

    @property
    def slope_p(self) -> PerFit:
        """The two-sided p-value for a slope of zero."""
        return self._line.slope_p

    @property
    def slope_log10p(self) -> PerFit:
        """The base-10 logarithm of `slope_p`, accurate even where `slope_p` underflows to 0."""
        return self._line.slope_log10p

    @property
    def slope_q(self) -> PerFit:
        """The Benjamini-Hochberg adjusted `slope_p`, over all fits where it is not NaN."""
        return self._line.slope_q

    @property
    def intercept(self) -> PerFit:
        """The fitted y at x = 0, which for dates is 1970-01-01 UTC."""
        return self._line.intercept

    @property
    def intercept_stderr(self) -> PerFit:
        """The standard error of the intercept; NaN for a line through the origin."""
        return self._line.intercept_stderr

    @property
    def intercept_df(self) -> PerFit:
        """The degrees of freedom of the intercept's tests, which may be fractional."""
        return self._line.intercept_df

    @property
    def intercept_t(self) -> PerFit:
        """The intercept divided by its standard error."""
        return self._line.intercept_t

    @property
    def intercept_p(self) -> PerFit:
        """The two-sided p-value for an intercept of zero."""
        return self._line.intercept_p

    @property
    def rho(self) -> PerFit:
        """The errors' autocorrelation, as the robust kinds HAC and AR1 estimate it, or NaN."""
        return self._line.rho

    @property
    def sigma(self) -> PerFit:
        """The residual standard error; in a weighted fit, for a row of weight 1."""
        return self._line.sigma

    @property
    def cov(self) -> Floats:
        """The covariance of the intercept and the slope, of shape ``(*shape, 2, 2)``."""
        return self._line.cov

    @property
    def ss_regression(self) -> PerFit:
        """The sum of squares that the line explains."""
        return self._line.ss_regression

    @property
    def ss_residual(self) -> PerFit:
        """The sum of squared residuals."""
        return self._line.ss_residual

    @property
    def ss_total(self) -> PerFit:
        """The sum of squares of y about its mean or, through the origin, about zero."""
        return self._line.ss_total

    @property
    def r2(self) -> PerFit:
        """The fraction of `ss_total` that the line explains."""
        return self._line.r2

    @property
    def r(self) -> PerFit:
        """Pearson's correlation: the square root of `r2`, with the sign of the slope."""
        return self._line.r

    @property
    def adj_r2(self) -> PerFit:
        """`r2`, adjusted for the degrees of freedom."""
        return self._line.adj_r2

    @property
    def f(self) -> PerFit:
        """The F statistic, on 1 and `df_resid` degrees of freedom: the square of `slope_t`."""
        return self._line.f

    @property
    def f_p(self) -> PerFit:
        """The p-value of the F statistic, which equals `slope_p`."""
        return self._line.f_p

    @property
    def loglik(self) -> PerFit:
        """The normal log-likelihood at its maximum, as R's ``logLik`` gives it."""
        return self._line.loglik

    @property
    def aic(self) -> PerFit:
        """Akaike's information criterion. As in R, sigma counts as a parameter."""
        return self._line.aic

    @property
    def bic(self) -> PerFit:
        """The Bayesian information criterion. As in R, sigma counts as a parameter."""
        return self._line.bic

    def confint(
        self, parameter: str = "slope", *, level: float = 0.95, alternative: str = "two-sided"
    ) -> tuple[PerFit, PerFit]:
        """Return a confidence interval for the slope, the intercept or sigma.

        Parameters
        ----------
        parameter : {"slope", "intercept", "sigma"}
        level : float
            The confidence level, between 0 and 1.
        alternative : {"two-sided", "less", "greater"}
            ``"less"`` bounds the parameter from above only, and ``"greater"`` from below.

        Returns
        -------
        low, high : float or array

        Examples
        --------
        >>> import slrfast
        >>> low, high = slrfast.fit([1, 2, 3, 4], [1, 3, 2, 5]).confint(level=0.9)
        >>> round(low, 3), round(high, 3)
        (-0.417, 2.617)
        """
        return self._line.compute_confint(parameter, level, alternative)

    def test(
        self, parameter: str = "slope", value: Any = 0, *, alternative: str = "two-sided"
    ) -> TTest:
        """Test whether the slope or the intercept equals a value.

        Parameters
        ----------
        parameter : {"slope", "intercept"}
        value : float or array
            The parameter's value under the null hypothesis.
        alternative : {"two-sided", "less", "greater"}
            How the parameter differs from `value` under the alternative.

        Returns
        -------
        TTest
            With ``statistic``, ``pvalue`` and ``df``.

        Examples
        --------
        >>> import slrfast
        >>> fit = slrfast.fit([1, 2, 3, 4], [1, 3, 2, 5])
        >>> round(fit.test("slope", 2, alternative="less").pvalue, 4)
        0.1127
        """
        return self._line.run_t_test(
            parameter, convert_to_floats(self._line, value, "value"), alternative
        )

    def compare_slopes(self, other: Fit) -> TTest:
        """Test whether this fit and an independent fit have equal slopes, by Welch's t test.

        The test uses each fit's `slope_stderr` and `slope_df`, so either may be robust. It is not
        valid for fits that share rows.

        Parameters
        ----------
        other : Fit
            Its groups are matched by key, and its named series by name. If it has no groups, or
            only one series, it is compared with every group or series of this fit.

        Returns
        -------
        TTest
            In the shape of this fit, with NaN where `other` lacks the key or the series. The
            ``statistic`` is positive where this fit's slope is greater, and ``pvalue`` is
            two-sided.

        Examples
        --------
        >>> import slrfast
        >>> before = slrfast.fit([1, 2, 3, 4], [1, 3, 2, 5])
        >>> after = slrfast.fit([1, 2, 3, 4], [2, 5, 9, 12])
        >>> round(after.compare_slopes(before).statistic, 3)
        4.271
        """
        if not isinstance(other, Fit):
            raise TypeError(
                f"other must be a Fit, as Moments.fit() returns; got {type(other).__name__}"
            )
        return compare_slopes(self._line, other._line)

    def predict(
        self,
        x: Any = None,
        *,
        data: Any = None,
        by: Any = None,
        nan_policy: str = "omit",
        workers: int | None = None,
        progress: bool = False,
    ) -> PerFit:
        """Return the fitted mean of y at x.

        Parameters
        ----------
        x : scalar or array_like
            Numbers, or times if the fit's x is a time. Without `data` or `by`, x broadcasts against
            `shape`. For a fit from `rolling` or `ewm`, a Series or DataFrame aligns by its index.
        data : table, stream or path, optional
            New rows. x and `by` then name its columns, by default as in the fit, whose
            transformation of x applies.
        by : array_like, mapping, column name or list of names, optional
            The group key of each row. A key that is not in the fit gives NaN.
        nan_policy, workers, progress
            As for `slrfast.fit`.

        Returns
        -------
        float or array
            With `data` or `by`, axis 0 has one entry per row, and further axes index the series.

        Examples
        --------
        >>> import slrfast
        >>> slrfast.fit([1, 2, 3, 4], [1, 3, 2, 5]).predict([5, 10]).round(6)
        array([ 5.5, 11. ])
        """
        (fitted_values,) = predict_rows(
            self._line,
            compute_fitted_means,
            (data, 0, nan_policy, workers, progress),
            x=x,
            by=by,
        )
        return fitted_values

    def mean_interval(
        self,
        x: Any = None,
        *,
        level: float = 0.95,
        simultaneous: bool = False,
        data: Any = None,
        by: Any = None,
        nan_policy: str = "omit",
        workers: int | None = None,
        progress: bool = False,
    ) -> Interval:
        """Return a confidence interval for the mean of y at x.

        Parameters
        ----------
        x, data, by, nan_policy, workers, progress
            As for `predict`.
        level : float
            The confidence level, between 0 and 1.
        simultaneous : bool
            If true, return the Working-Hotelling band, which holds at every x at once.

        Returns
        -------
        Interval
            With ``estimate``, ``low``, ``high`` and ``stderr``.

        Examples
        --------
        >>> import slrfast
        >>> interval = slrfast.fit([1, 2, 3, 4], [1, 3, 2, 5]).mean_interval(2.5)
        >>> round(interval.low, 3), round(interval.high, 3)
        (0.25, 5.25)
        """
        statistics = predict_rows(
            self._line,
            lambda line, x, _, groups: line.compute_mean_interval(x, level, simultaneous, groups),
            (data, 0, nan_policy, workers, progress),
            x=x,
            by=by,
        )
        return Interval(*statistics)

    def prediction_interval(
        self,
        x: Any = None,
        *,
        level: float = 0.95,
        weights: Any = None,
        data: Any = None,
        by: Any = None,
        nan_policy: str = "omit",
        workers: int | None = None,
        progress: bool = False,
    ) -> Interval:
        """Return an interval for a new observation at x.

        Parameters
        ----------
        x, data, by, nan_policy, workers, progress
            As for `predict`.
        level : float
            The fraction of new observations that the interval covers, between 0 and 1.
        weights : scalar, array_like or column name, optional
            The weights of the new observations. Required after a weighted fit, unless `data` has
            the fit's weights column.

        Returns
        -------
        Interval
            With ``estimate``, ``low``, ``high`` and ``stderr``.

        Examples
        --------
        >>> import slrfast
        >>> interval = slrfast.fit([1, 2, 3, 4], [1, 3, 2, 5]).prediction_interval(2.5)
        >>> round(interval.low, 3), round(interval.high, 3)
        (-2.839, 8.339)
        """
        statistics = predict_rows(
            self._line,
            lambda line, x, weights, groups: line.compute_prediction_interval(
                x, level, weights, groups
            ),
            (data, 0, nan_policy, workers, progress),
            x=x,
            weights=weights,
            by=by,
        )
        return Interval(*statistics)

    def inverse(
        self, y: Any, *, level: float = 0.95, replicates: Any = 1, weights: Any = None
    ) -> InversePrediction:
        """Return the x at which the line has the value y, with Fieller's interval.

        Parameters
        ----------
        y : scalar or array_like
            A new observation, or the mean of several. It broadcasts against `shape`.
        level : float
            The confidence level, between 0 and 1.
        replicates : int, array_like or None
            The number of observations that y is the mean of. None treats y as the true mean.
        weights : scalar or array_like, optional
            The weight of each new observation. Required after a weighted fit, unless `replicates`
            is None.

        Returns
        -------
        InversePrediction
            With ``estimate``, ``low`` and ``high``, which are times if the fit's x is a time.

        Examples
        --------
        >>> import slrfast
        >>> result = slrfast.fit([0, 1, 2, 3, 4], [0.1, 1.9, 4.1, 5.9, 8.0]).inverse(5)
        >>> round(result.estimate, 3)
        2.505
        """
        line = self._line
        crossings = invert_line(
            line,
            convert_to_column(line, y, "y"),
            level,
            convert_optional_floats(line, replicates, "replicates"),
            convert_optional_floats(line, weights, "weights"),
        )
        return InversePrediction(line, crossings, level, replicates is None)

    # `compare`, `within` and `pooled` need only the group states, not the rows.

    def compare(self) -> Comparison:
        """Test whether the groups share a slope, an intercept or a whole line.

        Returns
        -------
        Comparison
            With the F tests ``slopes``, ``intercepts``, ``lines`` and ``slopes_welch``.

        Examples
        --------
        >>> import slrfast
        >>> fit = slrfast.fit([1, 2, 3, 1, 2, 3], [1, 3, 4, 2, 5, 9], by=list("aaabbb"))
        >>> round(fit.compare().slopes.statistic, 3)
        24.0
        """
        return Comparison(*compare_groups(self._line))

    def within(self, kind: str | None = "CR2") -> Fit:
        """Fit the slope that the groups share, where each has its own intercept (fixed effects).

        Parameters
        ----------
        kind : {"CR1", "CR2", "CR3"} or None
            The covariance estimator, clustered by group. None gives the classical covariance.

        Returns
        -------
        Fit
            Its intercept is NaN. Methods that use the intercept, like `predict`, raise ValueError.

        Examples
        --------
        >>> import slrfast
        >>> fit = slrfast.fit([1, 2, 3, 1, 2, 3], [1, 3, 4, 2, 5, 9], by=list("aaabbb"))
        >>> fit.within().slope, fit.within().df_resid
        (2.5, 3)
        """
        return Fit(fit_within(self._line, kind))

    def pooled(self, kind: str | None = "CR2") -> Fit:
        """Fit one line through the rows of all groups, with errors clustered by group.

        Parameters
        ----------
        kind : {"CR1", "CR2", "CR3"} or None
            The covariance estimator. None gives the classical covariance.

        Returns
        -------
        Fit

        Examples
        --------
        >>> import slrfast
        >>> fit = slrfast.fit([1, 2, 3, 1, 2, 3], [1, 3, 4, 2, 5, 9], by=list("aaabbb"))
        >>> fit.pooled().slope, fit.pooled().covariance_kind
        (2.5, 'CR2 (2 clusters)')
        """
        return Fit(fit_pooled(self._line, kind))

    # The methods from `residuals` to `robust` make a second pass over the rows.

    def residuals(
        self,
        x: Any = None,
        y: Any = None,
        *,
        data: Any = None,
        weights: Any = None,
        by: Any = None,
        axis: int = 0,
        nan_policy: str = "omit",
        workers: int | None = None,
        progress: bool = False,
    ) -> Floats:
        """Return y minus the fitted y for each row, which need not be a row of the fit.

        Parameters
        ----------
        x, y, data, weights, by, axis, nan_policy, workers, progress
            As for `slrfast.fit`. With `data`, the columns default to those of the fit. The
            residuals are not multiplied by the weights.

        Returns
        -------
        array
            In the rows' order and the shape of the input; NaN at rows omitted, and in a group
            or series that the fit lacks.

        Examples
        --------
        >>> import slrfast
        >>> x, y = [1, 2, 3, 4], [1, 3, 2, 5]
        >>> slrfast.fit(x, y).residuals(x, y)
        array([-0.1,  0.8, -1.3,  0.6])
        """
        columns = fill_new_row_columns(self._line, data, x, y, weights, by)
        request = make_request_from_roles(columns, data, axis, nan_policy, workers, progress)
        return compute_residuals(self._line, request)

    def influence(
        self,
        x: Any = None,
        y: Any = None,
        *,
        data: Any = None,
        weights: Any = None,
        by: Any = None,
        axis: int = 0,
        nan_policy: str = "omit",
        workers: int | None = None,
        progress: bool = False,
    ) -> Influence:
        """Return the leverage, scaled residuals and Cook's distance of each row.

        Parameters
        ----------
        x, y, data, weights, by, axis, nan_policy, workers, progress
            The rows of this fit, as for `slrfast.fit`. With `data`, the columns default to the
            fit's columns. Other rows raise ValueError.

        Returns
        -------
        Influence
            With ``leverage``, ``standardized``, ``studentized`` and ``cooks_distance``, each with
            the shape of `residuals`.

        Examples
        --------
        >>> import slrfast
        >>> x, y = [1, 2, 3, 4], [1, 3, 2, 5]
        >>> slrfast.fit(x, y).influence(x, y).leverage
        array([0.7, 0.3, 0.3, 0.7])
        """
        columns = fill_default_columns(self._line, data, x=x, y=y, weights=weights, by=by)
        request = make_request_from_roles(columns, data, axis, nan_policy, workers, progress)
        return compute_influence(self._line, request)

    def diagnose(
        self,
        x: Any = None,
        y: Any = None,
        *,
        data: Any = None,
        weights: Any = None,
        by: Any = None,
        axis: int = 0,
        nan_policy: str = "omit",
        workers: int | None = None,
        progress: bool = False,
    ) -> Diagnosis:
        """Check the assumptions of one regression, in one pass and bounded memory.

        Parameters
        ----------
        x, y, data, weights, by, axis, nan_policy, workers, progress
            The rows of this fit, as for `slrfast.fit`. With `data`, the columns default to the
            fit's columns. Other rows raise ValueError, and so does a fit of many regressions.

        Returns
        -------
        Diagnosis
            With ``residual_quantiles``, ``durbin_watson``, ``breusch_pagan``, ``jarque_bera``,
            ``curvature``, ``influential`` and ``flags``. Printing it interprets each check.

        Examples
        --------
        >>> import slrfast
        >>> x, y = [1, 2, 3, 4], [1, 3, 2, 5]
        >>> round(slrfast.fit(x, y).diagnose(x, y).durbin_watson, 3)
        3.27
        """
        columns = fill_default_columns(self._line, data, x=x, y=y, weights=weights, by=by)
        request = make_request_from_roles(columns, data, axis, nan_policy, workers, progress)
        return Diagnosis(**vars(run_checks(self._line, request)), fit=self)

    def lack_of_fit(
        self,
        x: Any = None,
        y: Any = None,
        *,
        data: Any = None,
        weights: Any = None,
        by: Any = None,
        axis: int = 0,
        nan_policy: str = "omit",
        workers: int | None = None,
        progress: bool = False,
    ) -> LackOfFit:
        """Test for lack of fit, against the pure error among rows with equal x.

        Parameters
        ----------
        x, y, data, weights, by, axis, nan_policy, workers, progress
            The rows of this fit, as for `slrfast.fit`. With `data`, the columns default to the
            fit's columns. Other rows raise ValueError.

        Returns
        -------
        LackOfFit
            With ``statistic``, ``df`` and ``pvalue``.

        Examples
        --------
        >>> import slrfast
        >>> x, y = [1, 1, 2, 2, 3, 3], [1, 2, 6, 7, 7, 8]
        >>> round(slrfast.fit(x, y).lack_of_fit(x, y).pvalue, 4)
        0.0469
        """
        columns = fill_default_columns(self._line, data, x=x, y=y, weights=weights, by=by)
        request = make_request_from_roles(columns, data, axis, nan_policy, workers, progress)
        return LackOfFit(self._line, *compute_lack_of_fit(self._line, request))

    def robust(
        self,
        x: Any = None,
        y: Any = None,
        *,
        kind: str | None = None,
        cluster: Any = None,
        df: str | None = None,
        lags: int | None = None,
        prewhiten: bool | None = None,
        times: Any = None,
        data: Any = None,
        weights: Any = None,
        by: Any = None,
        axis: int = 0,
        nan_policy: str = "omit",
        workers: int | None = None,
        progress: bool = False,
    ) -> Fit:
        """Return the same line, with errors that allow for unequal variance or autocorrelation.

        Parameters
        ----------
        x, y, data, weights, by, axis, nan_policy, workers, progress
            The rows of this fit, as for `slrfast.fit`. With `data`, the columns default to the
            fit's columns. Other rows raise ValueError.
        kind : {"HC0", "HC1", "HC2", "HC3", "HAC", "AR1", "CR1", "CR2", "CR3"}
            By default HC3 or, with `cluster`, CR2.
            The HC kinds allow for unequal variance. HAC allows for autocorrelation too, and AR1
            for first-order autocorrelation alone. Both take the rows of each series or group to be
            in time order, and need at least 6 of them.
        cluster : array_like or str, optional
            For the CR kinds: each row's cluster, within which errors may be correlated.
        lags : int, optional
            With HAC, selects the Newey-West estimator with this number of lags.
        prewhiten : bool, optional
            With HAC, selects the Newey-West estimator, with or without an AR(1) filter. In that
            estimator, it defaults to True, and `lags` to ``floor(4 * (n / 100) ** (2 / 9))``.
        times : array-like or column name, optional
            For HAC and AR1, the rows' times; by default x, if x is a time. They must be monotonic,
            with few ties.
        df : {None, "residual"}
            HC2, HC3, HAC, AR1 and CR2 correct the degrees of freedom. "residual" gives `df_resid`
            instead, or one less than the number of clusters.

        Returns
        -------
        Fit
            Its standard errors, tests and mean intervals use the sandwich covariance.

        Examples
        --------
        >>> import slrfast
        >>> x, y = [1, 2, 3, 4], [1, 3, 2, 5]
        >>> round(slrfast.fit(x, y).robust(x, y, kind="HC0").slope_stderr, 4)
        0.2379
        """
        columns = fill_default_columns(self._line, data, x=x, y=y, weights=weights, by=by)
        columns["times"] = times
        request = make_request_from_roles(columns, data, axis, nan_policy, workers, progress)
        return Fit(fit_robust(self._line, request, kind, cluster, lags, prewhiten, df))

    def summary(self) -> Report:
        """Return a report like R's ``summary(lm())``, or a short table for many fits.

        Returns
        -------
        Report
            Prints as text, and shows as HTML in a notebook.

        Examples
        --------
        >>> import slrfast
        >>> print(slrfast.fit([1, 2, 3, 4], [1, 3, 2, 5]).summary())
        Linear regression...
        Residual standard error: 1.162 on 2 degrees of freedom...
        """
        return build_summary(self._line)

    def anova(self) -> Report:
        """Return the analysis of variance.

        Returns
        -------
        Report
            Prints as text, and shows as HTML in a notebook.

        Examples
        --------
        >>> import slrfast
        >>> "Residuals" in str(slrfast.fit([1, 2, 3, 4], [1, 3, 2, 5]).anova())
        True
        """
        self._line.require_classical_covariance("the analysis of variance")
        self._line.require_undiscounted("the analysis of variance")
        return build_anova(self._line)

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def to_dict(
        self, columns: str | Iterable[str] | None = None, *, level: float = 0.95
    ) -> dict[str, Array]:
        """Return the keys, series and statistics as columns, one row per fit, in C order.

        Parameters
        ----------
        columns : str or list of str, optional
            The statistics to compute, in column order: any attribute with one number per fit, and
            ``slope_low``, ``slope_high``, ``intercept_low`` and ``intercept_high``. By default,
            all but those limits, ``slope_log10p`` and ``slope_q``; ``slope_df``, ``intercept_df``
            and ``rho`` are then included only if a robust fit estimates them.
        level : float
            The confidence level of the limits in `columns`.

        Returns
        -------
        dict of str to array
            A key with the name of another column, such as ``n``, becomes ``key_n``.

        Raises
        ------
        ValueError
            If a name is unknown or repeated, or `level` is set without a limit like ``slope_low``.

        Examples
        --------
        >>> import slrfast
        >>> slrfast.fit([1, 2, 1, 2], [1, 3, 2, 5], by=list("aabb")).to_dict(["slope"])
        {'group': array(['a', 'b'], dtype=object), 'slope': array([2., 3.])}
        """
        return build_table(self._line, columns, level)

    def to_pandas(self, columns: str | Iterable[str] | None = None, *, level: float = 0.95) -> Any:
        """Return `to_dict` as a pandas frame, or one statistic in the shape of the fit.

        The key columns can be joined to the input's. A rolling fit keeps the input's pandas index.

        Parameters
        ----------
        columns, level
            As for `to_dict`.

        Returns
        -------
        DataFrame, Series or number
            One row per fit, unless `columns` is one name and not a list. That gives the statistic
            in the shape `shape`, labelled by the keys, the row index and the series names: a
            number, a Series or a DataFrame for 0, 1 or 2 dimensions.

        Examples
        --------
        >>> import slrfast
        >>> fits = slrfast.fit([1, 2, 1, 2], [1, 3, 2, 5], by=list("aabb"))
        >>> fits.to_pandas(["n", "slope"])
          group  n  slope
        0     a  2    2.0
        1     b  2    3.0
        >>> fits.to_pandas("slope").to_dict()
        {'a': 2.0, 'b': 3.0}
        """
        return to_pandas(self._line, columns, level)

    def to_polars(
        self, columns: str | Iterable[str] | None = None, *, level: float = 0.95
    ) -> pl.DataFrame:
        """Return `to_dict` as a Polars frame, with NaN as null and keys joinable to the input's.

        Parameters
        ----------
        columns, level
            As for `to_dict`.

        Examples
        --------
        >>> import slrfast
        >>> fits = slrfast.fit([1, 2, 1, 2], [1, 3, 2, 5], by=list("aabb"))
        >>> fits.to_polars(["slope", "sigma"]).rows()
        [('a', 2.0, None), ('b', 3.0, None)]
        """
        return to_polars(self._line, build_table(self._line, columns, level))

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "a Fit cannot be converted to an array; use to_pandas(), to_polars() or to_dict(), or "
            "one statistic, such as fit.slope"
        )

    def __getitem__(self, index: Any) -> Fit:
        """Select fits as NumPy selects from an array of shape `shape`, or series by name."""
        if not self.shape:
            raise TypeError(
                "a Fit of shape () cannot be indexed; indexing requires an array of fits"
            )
        line = self._line
        return Fit(line.select(normalize_index(index, line.shape, line.keys, line.series)))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a Fit of shape () has no length; len() requires an array of fits")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Fit]:
        return map(self.__getitem__, range(len(self)))

    def group(self, key: Any) -> Fit:
        """Return the fit of one group.

        Parameters
        ----------
        key : scalar or tuple
            A tuple if there are several key columns. None stands for a missing key.

        Returns
        -------
        Fit

        Examples
        --------
        >>> import slrfast
        >>> slrfast.fit([1, 2, 1, 2], [1, 3, 2, 5], by=list("aabb")).group("b").slope
        3.0
        """
        return self[self._line.lookup.find_group_index(key)]


def _unpickle(
    moments: Moments,
    intercept: bool,
    min_rows: int,
    robust: Covariance | None,
    row_groups: Array | None = None,
    row_axis: int | None = None,
    row_labels: Any = None,
) -> Fit:
    line = build_line(moments._get_state(), intercept, min_rows, robust)
    line.row_groups = row_groups
    if row_axis is not None:
        line.set_row_axis(row_axis, row_labels)
    return Fit(line)


def _unpickle_within(
    moments: Moments, absorbed: tuple[str, ...], n_groups: Count, robust: Covariance | None
) -> Fit:
    return Fit(WithinLine(moments._get_state(), absorbed, n_groups, robust))


def get_model(fit: Fit) -> Line:
    """Return the `Line` that `fit` wraps. Raise TypeError if `fit` is not a `Fit`."""
    if not isinstance(fit, Fit):
        raise TypeError(f"fit must be a Fit; got {type(fit).__name__}")
    return fit._line
