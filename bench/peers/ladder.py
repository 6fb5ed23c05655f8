"""Tukey's ladder of powers in NumPy: residual sums of squares only, with no ranking or table."""

import numpy as np


def compute_centered_powers(values: np.ndarray) -> np.ndarray:
    root, inverse = np.sqrt(values), 1 / values
    powers = np.array(
        [values, np.log(values), root, inverse, values * values, 1 / root, inverse * inverse]
    )
    powers -= powers.mean(axis=1, keepdims=True)
    return powers


def compute_residual_sums(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    xs, ys = compute_centered_powers(x), compute_centered_powers(y)
    sxx, syy = (np.einsum("ij,ij->i", powers, powers) for powers in (xs, ys))
    return syy - (xs @ ys.T) ** 2 / sxx[:, None]
