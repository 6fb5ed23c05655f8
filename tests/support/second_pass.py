"""Reference residuals, influence and sandwich covariances, from 120-digit textbook formulas."""

from decimal import Decimal, localcontext
from types import SimpleNamespace

import numpy as np

from support.oracle import to_fraction

INFLUENCE_STATISTICS = ["leverage", "standardized", "studentized", "cooks_distance"]
TEXTBOOK_ROBUST_OPTIONS = [
    *({"kind": f"HC{hc_variant}"} for hc_variant in range(4)),
    {"kind": "HAC", "prewhiten": True},
    {"kind": "HAC", "lags": 0},
    {"kind": "HAC", "lags": 4, "prewhiten": False},
]
ALL_ROBUST_OPTIONS = [*TEXTBOOK_ROBUST_OPTIONS, {"kind": "HAC"}, {"kind": "AR1"}]

ROW = np.arange(40)
NOISE = np.cos(3 * ROW) + np.sin(ROW / 3)
LINE = 2 * ROW + NOISE
HARD_CASES = {
    "well-conditioned": (ROW * 1.1, LINE),
    "offset": (1.7e12 + ROW * 1.1 + NOISE / 3, LINE),
    "integers": (1_700_000_000 * 10**9 + ROW * 1001, LINE),
    "integer y": (ROW, 1_700_000_000 * 10**9 + (1000 * LINE).astype(int)),
    "nanoseconds": ((1_700_000_000 * 10**9 + ROW * 1001).astype("M8[ns]"), LINE),
    "tight": (ROW * 1.1, 1 + 2.2 * ROW + 1e-11 * NOISE),
    "float32": ((2000 + ROW / 12).astype("f4"), (288 + LINE / 100).astype(">f4")),
    "large": (1e100 * ROW, 1e100 * LINE),
    "small": (1e-100 * ROW, 1e-100 * LINE),
    "mixed scales": (1e100 * ROW, 1e-20 * LINE),
    "smooth": (ROW * 1.0, np.sin(ROW / 13) + (ROW / 20) ** 8),
}


def make_autocorrelated_rows(n, seed=0):
    """Return `n` rows with autocorrelated, heteroscedastic errors, NaN in y and zero weights."""
    rng = np.random.default_rng(seed)
    x = np.linspace(1, 9, n) + rng.normal(size=n)
    y = 2 * x + np.convolve(rng.normal(size=n + 3), [1, 0.8, 0.5, 0.2], "valid") * (1 + x / 5)
    weights = rng.uniform(0.5, 3, n)
    y[3::11], weights[5::13] = np.nan, 0
    return {"x": x, "y": y, "weights": weights}


def select_valid_rows(rows):
    is_valid = ~np.isnan(rows["y"]) & (rows["weights"] is None or rows["weights"] > 0)
    return {name: column[is_valid] for name, column in rows.items() if column is not None}


def get_robust_statistics(fit):
    stderrs = [fit.slope_stderr, fit.intercept_stderr, fit.cov[..., 0, 1]]
    return np.array([*stderrs, fit.slope_df, fit.intercept_df, fit.rho])


def _to_decimals(column):
    fractions = [to_fraction(value) for value in column]
    return np.array([Decimal(f.numerator) / Decimal(f.denominator) for f in fractions])


def compute_textbook_statistics(
    x, y, weights=None, intercept=True, kind="HC3", lags=None, prewhiten=True
):
    """Return the second-pass statistics of 1-D columns with no missing value or zero weight."""
    with localcontext(prec=120):
        x, y = _to_decimals(x), _to_decimals(y)
        w = _to_decimals(np.ones(len(x)) if weights is None else weights)
        n, p = len(x), 1 + intercept
        mean_x, mean_y = (intercept * (w @ column) / w.sum() for column in (x, y))
        dx = x - mean_x
        sxx = w @ dx**2
        e = y - mean_y - dx * ((w * dx) @ y / sxx)
        h = w * (intercept / w.sum() + dx**2 / sxx)
        rss = w @ e**2
        standardized_residuals = e * np.sqrt(w / (1 - h) * (n - p) / rss)
        deleted_rss = rss - w * e**2 / (1 - h)

        scores = np.array([intercept * w * e / w.sum(), w * e * dx / sxx])
        if kind == "HAC":
            meat = _compute_newey_west_meat(scores, lags, prewhiten) * n / (n - p)
        else:
            factor = {"HC0": 1, "HC1": Decimal(n) / (n - p), "HC2": 1 / (1 - h)}
            meat = scores * factor.get(kind, 1 / (1 - h) ** 2) @ scores.T
        intercept_contrast = np.array([1, -mean_x])
        statistics = {
            "residuals": e,
            "leverage": h,
            "standardized": standardized_residuals,
            "studentized": e * np.sqrt(w / (1 - h) * (n - p - 1) / deleted_rss),
            "cooks_distance": standardized_residuals**2 * h / (1 - h) / p,
            "durbin_watson": np.sum(np.diff(e * np.sqrt(w)) ** 2) / rss,
            "robust": [
                meat[1, 1].sqrt(),
                (intercept_contrast @ meat @ intercept_contrast).sqrt() if intercept else np.nan,
                (intercept_contrast @ meat)[1] if intercept else np.nan,
            ],
        }
    return SimpleNamespace(**{name: np.array(value, float) for name, value in statistics.items()})


def _compute_newey_west_meat(scores, lags, prewhiten):
    lags = int(4 * (scores.shape[1] / 100) ** (2 / 9)) if lags is None else lags
    rho = np.array([Decimal(0)] * 2)
    if prewhiten:
        max_rho = Decimal("0.97")
        for index, score in enumerate(scores):
            if score.any():
                rho[index] = min(
                    max(score[1:] @ score[:-1] / (score[:-1] @ score[:-1]), -max_rho), max_rho
                )
        scores = scores[:, 1:] - rho[:, None] * scores[:, :-1]
    meat = scores @ scores.T
    for lag in range(1, lags + 1):
        products = scores[:, lag:] @ scores[:, :-lag].T
        meat += (products + products.T) * (1 - Decimal(lag) / (lags + 1))
    return meat / np.outer(1 - rho, 1 - rho)
