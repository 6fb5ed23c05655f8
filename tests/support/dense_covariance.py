"""Reference HAC, AR1, Bell-McCaffrey df and Durbin-Watson p-values, from (n, n) matrices.

The centred columns come from exact fractions. Derivatives in rho are taken by a complex step.
"""

from types import SimpleNamespace

import numpy as np
from scipy import stats

from support.oracle import to_fraction

_COMPLEX_STEP = 1e-30


def fit_regression(x, y, weights=None, intercept=True):
    """Return the orthonormal `design` (n, p) and the weighted residuals `e` (n,).

    `column_norms` (p,) and `mean_x` convert coefficients of `design` to the units of `x`.
    """
    x, y = (np.array([to_fraction(value) for value in column]) for column in (x, y))
    w = np.array(
        [to_fraction(value) for value in (np.ones(len(x)) if weights is None else weights)]
    )
    mean_x, mean_y = (int(intercept) * (w @ column) / w.sum() for column in (x, y))
    dx = x - mean_x
    e = y - mean_y - dx * ((w * dx) @ y / (w @ dx**2))
    sqrt_weights = np.sqrt(w.astype(float))
    columns = np.column_stack([sqrt_weights, sqrt_weights * dx.astype(float)])[:, not intercept :]
    column_norms = np.linalg.norm(columns, axis=0)
    return SimpleNamespace(
        design=columns / column_norms,
        e=sqrt_weights * e.astype(float),
        column_norms=column_norms,
        mean_x=float(mean_x),
    )


def _build_whitening_matrix(rho, n):
    matrix = np.eye(n) - rho * np.eye(n, k=1)
    matrix[-1, -1] = np.sqrt(1 - rho**2)
    return matrix


def _compute_restricted_likelihood(rho, design, e):
    n, p = design.shape
    z, u = _build_whitening_matrix(rho, n) @ design, _build_whitening_matrix(rho, n) @ e
    residuals = u - z @ np.linalg.solve(z.T @ z, z.T @ u)
    log_likelihood = (
        np.log(1 - rho**2)
        - np.log(np.linalg.det(z.T @ z))
        - (n - p) * np.log(residuals @ residuals)
    )
    return log_likelihood, residuals @ residuals


def compute_serial_statistics(kind, **rows):
    """Return rho and the coefficients' standard errors and df, for `kind` "AR1" or "HAC"."""
    model = fit_regression(**rows)
    residual_norm = np.linalg.norm(model.e)
    design, e = model.design, model.e / residual_norm
    n, p = design.shape

    def compute_derivative(rho):
        return (
            _compute_restricted_likelihood(rho + _COMPLEX_STEP * 1j, design, e)[0].imag
            / _COMPLEX_STEP
        )

    rho = 0.0
    for iteration in range(1, 56):
        rho += np.sign(compute_derivative(rho)) * (1 - 0.1 / n) / 2**iteration
    whitening = _build_whitening_matrix(rho, n)
    g = np.linalg.solve(whitening.T, design)  # The estimation error is g.T @ innovations.
    q = g.T @ g
    g_perturbed = np.linalg.solve(_build_whitening_matrix(rho + _COMPLEX_STEP * 1j, n).T, design)
    inverse_df_rho = (
        (np.log((g_perturbed**2).sum(axis=0)).imag / _COMPLEX_STEP) ** 2
        * (1 - rho**2)
        / (2 * (n - p))
    )
    if kind == "AR1":
        cov = q * _compute_restricted_likelihood(rho, design, e)[1] / (n - p - 1)
        df = np.maximum(1 / (1 / (n - p - 1) + inverse_df_rho), 1)
    else:
        kernel = np.exp(-abs(np.subtract.outer(range(n), range(n))) / (0.8 * np.sqrt(n)))
        residual_operator = np.eye(n) - whitening @ design @ g.T
        expected = np.einsum(
            "im,ij,jm->m", g, kernel * (residual_operator @ residual_operator.T), g
        )
        scores = g * (whitening @ e)[:, None] * np.sqrt(q.diagonal() / expected)
        cov = scores.T @ kernel @ scores
        inverse_df_kernel = np.einsum("im,ij,jm->m", g**2, kernel**2, g**2) / q.diagonal() ** 2
        df = np.clip(1 / (inverse_df_kernel + inverse_df_rho), 1, n - p)
    statistics = {"rho": rho, "slope_df": df[-1]}
    statistics["slope_stderr"] = np.sqrt(cov[-1, -1]) * residual_norm / model.column_norms[-1]
    if p == 2:
        contrast = np.array([1, -model.mean_x]) / model.column_norms
        variance_terms = contrast**2 * cov.diagonal()
        statistics["intercept_stderr"] = np.sqrt(contrast @ cov @ contrast) * residual_norm
        statistics["intercept_df"] = variance_terms.sum() / (variance_terms / df).sum()
    return statistics


def compute_bell_mccaffrey_df(new_x=None, **rows):
    """Return the df of the slope or, if `new_x` is given, of the fitted value at `new_x`."""
    model = fit_regression(**rows)
    p = model.design.shape[1]
    contrast = (
        np.eye(p)[-1]
        if new_x is None
        else np.array([1, new_x - model.mean_x])[-p:] / model.column_norms
    )
    # An orthonormal basis of the residual space gives 1 - leverage without cancellation.
    basis = np.linalg.qr(model.design, mode="complete")[0][:, p:]
    loadings = model.design @ (contrast / np.linalg.norm(contrast)) / np.linalg.norm(basis, axis=1)
    quadratic_form = (basis.T * loadings**2) @ basis
    return quadratic_form.trace() ** 2 / (quadratic_form**2).sum()


def compute_durbin_watson_p(**rows):
    model = fit_regression(**rows)
    n, p = model.design.shape
    differences = np.diff(np.linalg.qr(model.design, mode="complete")[0][:, p:], axis=0)
    eigenvalues = np.linalg.eigvalsh(differences.T @ differences) / 4
    mean, variance = eigenvalues.mean(), 2 * eigenvalues.var() / (n - p + 2)
    concentration = mean * (1 - mean) / variance - 1
    distribution, d = (
        stats.beta(concentration * mean, concentration * (1 - mean)),
        (np.diff(model.e) ** 2).sum(),
    )
    return 2 * min(
        tail(d / (model.e @ model.e) / 4) for tail in (distribution.cdf, distribution.sf)
    )
