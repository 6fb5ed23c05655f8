"""The labels in the printed diagnosis."""

import numpy as np

import slrfast


def test_breusch_pagan_is_labelled_as_koenkers_form():
    x, y = np.arange(8), np.array([1, 3, 2, 5, 3, 9, 4, 12])
    fit = slrfast.fit(x, y)
    koenker = len(x) * np.corrcoef(x, fit.residuals(x, y) ** 2)[0, 1] ** 2
    assert f"Koenker's studentized Breusch-Pagan = {koenker:.4g}," in str(fit.diagnose(x, y))
