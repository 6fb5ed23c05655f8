"""Reference multi-group models, computed from the rows by definition in 120-digit decimals.

This module uses no sufficient statistics and does not import slrfast.
"""

from decimal import Context, Decimal, localcontext

import numpy as np

from support.oracle import to_fraction

DECIMAL_CONTEXT = Context(prec=120)


def use_high_precision(function):
    def call_in_context(*args, **kwargs):
        with localcontext(DECIMAL_CONTEXT):
            return function(*args, **kwargs)

    return call_in_context


@use_high_precision
def to_decimals(values):
    fractions = [to_fraction(value) for value in values]
    return np.array([Decimal(value.numerator) / value.denominator for value in fractions])


def build_identity(size):
    return np.eye(size, dtype=int).astype(object) * Decimal(1)


def invert_matrix(matrix):
    """Invert a positive definite `matrix` by Gauss-Jordan elimination."""
    size = len(matrix)
    augmented_matrix = np.hstack([matrix, build_identity(size)])
    for index in range(size):
        pivot = augmented_matrix[index] / augmented_matrix[index, index]
        augmented_matrix = augmented_matrix - np.outer(augmented_matrix[:, index], pivot)
        augmented_matrix[index] = pivot
    return augmented_matrix[:, size:]


def compute_inverse_sqrt(matrix):
    """Return the inverse square root of `matrix` by the Denman-Beavers iteration."""
    root, result = matrix, build_identity(len(matrix))
    while True:
        root, next_result = (root + invert_matrix(result)) / 2, (result + invert_matrix(root)) / 2
        if abs(next_result - result).max() < Decimal("1e-40"):
            return next_result
        result = next_result


def build_dummies(keys):
    return [(np.asarray(keys) == key).astype(int).astype(object) for key in np.unique(keys)]


class Model:
    """A weighted least squares fit of `y` (n,) on p `columns`, each of shape (n,)."""

    @use_high_precision
    def __init__(self, columns, y, weights=None):
        self.n, self.p = len(y), len(columns)
        sqrt_weights = np.array(
            [w.sqrt() for w in to_decimals([1] * self.n if weights is None else weights)]
        )
        self.design, y = np.array(columns).T * sqrt_weights[:, None], to_decimals(y) * sqrt_weights
        self.bread = invert_matrix(self.design.T @ self.design)
        self.coefficients = self.bread @ (self.design.T @ y)
        self.residuals = y - self.design @ self.coefficients
        self.rss, self.df = self.residuals @ self.residuals, self.n - self.p

    @use_high_precision
    def compute_classical_variance(self, contrast):
        return self.rss / self.df * (np.array(contrast) @ self.bread @ np.array(contrast))

    @use_high_precision
    def compute_f_test(self, full_model):
        df = self.df - full_model.df
        return float((self.rss - full_model.rss) / df / (full_model.rss / full_model.df)), (
            df,
            full_model.df,
        )

    @use_high_precision
    def compute_clustered_stderr(self, keys, kind, contrast, parameter_count=None):
        """Return the cluster-robust standard error of `contrast` (p,) and its df."""
        annihilator = build_identity(self.n) - self.design @ self.bread @ self.design.T
        influence = self.design @ self.bread @ np.array(contrast)
        vectors = []
        for key in np.unique(keys):
            rows = np.flatnonzero(np.asarray(keys) == key)
            block, vector = annihilator[np.ix_(rows, rows)], np.zeros(self.n, object)
            adjust_residuals = {
                "CR1": lambda m: build_identity(len(m)),
                "CR2": compute_inverse_sqrt,
                "CR3": invert_matrix,
            }[kind]
            vector[rows] = adjust_residuals(block) @ influence[rows]
            vectors.append(vector)
        vectors, cluster_count = np.array(vectors), len(vectors)
        variance = sum((vectors @ self.residuals) ** 2)
        if kind == "CR2":
            products = vectors @ annihilator @ vectors.T
            return float(variance.sqrt()), float(products.trace() ** 2 / (products**2).sum())
        if kind == "CR3":
            return float((variance * (cluster_count - 1) / cluster_count).sqrt()), cluster_count - 1
        df_resid = self.n - (parameter_count or self.p)
        return float(
            (variance * cluster_count / (cluster_count - 1) * (self.n - 1) / df_resid).sqrt()
        ), cluster_count - 1


def fit_line(x, y, weights=None, intercept=True):
    return Model([to_decimals([1] * len(y))] * intercept + [to_decimals(x)], y, weights)


def fit_parallel_lines(x, y, keys, weights=None):
    return Model([*build_dummies(keys), to_decimals(x)], y, weights)


@use_high_precision
def fit_separate_lines(x, y, keys, weights=None, intercept=True):
    slope_columns = [dummy * to_decimals(x) for dummy in build_dummies(keys)]
    return Model(build_dummies(keys) * intercept + slope_columns, y, weights)


@use_high_precision
def fit_demeaned(x, y, keys, weights=None):
    """Regress `y` on `x` through the origin, after subtracting the group means from both."""
    w, columns = (
        to_decimals([1] * len(y) if weights is None else weights),
        [to_decimals(x), to_decimals(y)],
    )
    for dummy in build_dummies(keys):
        columns = [
            column - dummy * (sum(dummy * w * column) / sum(dummy * w)) for column in columns
        ]
    return Model(columns[:1], columns[1], weights)


@use_high_precision
def compute_welch_test(x, y, keys, weights=None, intercept=True):
    group_masks = [dummy.astype(bool) for dummy in build_dummies(keys)]
    lines = [
        fit_line(x[mask], y[mask], None if weights is None else weights[mask], intercept)
        for mask in group_masks
    ]
    u = np.array([1 / model.compute_classical_variance([0] * intercept + [1]) for model in lines])
    slopes, group_count = np.array([model.coefficients[-1] for model in lines]), len(lines)
    correction = sum((1 - u / sum(u)) ** 2 / [model.df for model in lines]) / (group_count**2 - 1)
    between_variance = sum(u * (slopes - sum(u * slopes) / sum(u)) ** 2) / (group_count - 1)
    return float(between_variance / (1 + 2 * (group_count - 2) * correction)), (
        group_count - 1,
        float(1 / (3 * correction)),
    )


@use_high_precision
def compute_fieller_interval(x, y, weights, intercept, y_observed, t, observation_weight):
    """Return the estimate of x and the roots of r² = t²·var(r), where r = y_observed - a - b·x."""
    model, t2 = fit_line(x, y, weights, intercept), Decimal(t) ** 2
    variance = model.rss / model.df
    a, b = model.coefficients if intercept else (0, model.coefficients[0])
    (v00, v01), (_, v11) = model.bread if intercept else ((0, 0), (0, model.bread[0, 0]))
    v00 += 0 if observation_weight is None else 1 / Decimal(observation_weight)
    y_offset = to_decimals([y_observed])[0] - a
    quadratic_coefficient, half_linear_coefficient = (
        b * b - t2 * variance * v11,
        b * y_offset + t2 * variance * v01,
    )
    sqrt_discriminant = (
        half_linear_coefficient * half_linear_coefficient
        - quadratic_coefficient * (y_offset * y_offset - t2 * variance * v00)
    ).sqrt()
    return (
        y_offset / b,
        (half_linear_coefficient - sqrt_discriminant) / quadratic_coefficient,
        (half_linear_coefficient + sqrt_discriminant) / quadratic_coefficient,
    )
