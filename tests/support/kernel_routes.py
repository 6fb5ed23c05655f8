"""Calls that reach every driver of the kernel, with each kind of column conversion."""

import hashlib

import numpy as np

import slrfast


def iterate_results(x, y, weights, workers):
    n = len(x)
    rows = {"x": x, "y": y, "weights": weights, "workers": workers}
    row_index = np.arange(n)
    for by in None, row_index % 7, row_index % (n // 20), row_index // (n // 4):
        fit = slrfast.fit(**rows, by=by)
        yield from (fit.slope, fit.intercept, fit.sigma, fit.residuals(**rows, by=by))
        yield fit.robust(**rows, by=by, kind="HC3").slope_stderr
        yield fit.robust(**rows, by=by, kind="HAC").slope_stderr
        yield fit.robust(**rows, by=by, kind="HAC", prewhiten=True).slope_stderr
    fit = slrfast.fit(**rows)
    yield from (fit.predict(x), str(fit.influence(**rows)), str(fit.diagnose(**rows)))
    yield slrfast.Moments().update(x[:99], y[:99]).update(x[:99], y[:99]).fit().slope
    for window in 5, 100, 2000:
        yield slrfast.rolling(**rows, window=window).slope
    for width, axis in (40, 0), (40, 1), (n // 4, 1):
        matrices = x.reshape(-1, width), y.reshape(-1, width)
        yield (fit := slrfast.fit(*matrices, axis=axis, workers=workers)).slope
        yield fit.robust(*matrices, axis=axis, workers=workers, kind="HAC").slope_stderr
    try:
        slrfast.fit(x, np.r_[y[:-1], np.inf], workers=workers)
    except ValueError as error:
        yield str(error)


def hash_kernel_routes(n, workers):
    """Return the SHA-256 hash of the results of all kernel drivers on `n` rows."""
    rng = np.random.default_rng(0)
    x, y, weights = rng.random((3, n))
    large_integers = (x * 2**62).astype("i8")
    digest = hashlib.sha256()
    for columns in [
        (x, y, None),
        (x.astype("f4"), np.ma.masked_less(y.astype(">f4"), 0.01), None),
        (large_integers[::-1], large_integers + (y * 2**60).astype("i8"), weights),
    ]:
        for result in iterate_results(*columns, workers):
            digest.update(np.asarray(result).tobytes())
    return digest.hexdigest()
