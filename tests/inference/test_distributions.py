"""Quantiles at extreme degrees of freedom and levels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from slrfast._inference import formulas

# Each case is df, a tail probability, and the lower and upper chi-square quantiles for it. The
# quantiles come from integrating the density with mpmath at 40 digits.
CHI_SQUARE_CASES = [
    (100000, 5e-07, 97827.65752144814, 102202.91312991249),
    (200001, 5.551115123125783e-17, 194801.5224138803, 205290.82786559613),
    (10000000, 0.999999999, 10026846.328531737, 9973200.303049589),
    (10000000000, 5e-07, 9999308233.137897, 10000691797.43294),
    (10000000000000, 0.025, 9999991234776.488, 10000008765227.3),
]


@pytest.mark.parametrize(
    ("df", "tail_probability", "lower_quantile", "upper_quantile"), CHI_SQUARE_CASES
)
def test_chi_square_quantiles_are_accurate_for_scalar_and_array_df(
    df, tail_probability, lower_quantile, upper_quantile
):
    for compute_quantile, expected in [
        (formulas.compute_lower_chi2_quantile, lower_quantile),
        (formulas.compute_upper_chi2_quantile, upper_quantile),
    ]:
        assert_allclose(compute_quantile(tail_probability, df), expected, rtol=1e-15)
        array_result = compute_quantile(tail_probability, np.array([df, 3, 0]))
        assert_allclose(
            array_result, [expected, compute_quantile(tail_probability, 3), np.nan], rtol=1e-15
        )


@pytest.mark.parametrize("df", [1.0, 3.3677527, 250.5])
def test_quantiles_are_accurate_for_fractional_df(df):
    for compute_quantile, expected in [
        (formulas.compute_upper_t_quantile, stats.t.isf(0.025, df)),
        (formulas.compute_upper_f2_quantile, stats.f.isf(0.025, 2, df)),
        (formulas.compute_upper_chi2_quantile, stats.chi2.isf(0.025, df)),
    ]:
        assert_allclose(compute_quantile(0.025, df), expected, rtol=1e-10)
        assert_allclose(compute_quantile(0.025, np.array([df, df])), [expected] * 2, rtol=1e-10)
        array_result = compute_quantile(0.025, np.array([[df, np.nan, 0]]))
        assert_allclose(array_result, [[expected, np.nan, np.nan]], rtol=1e-10)
        assert np.isnan(compute_quantile(0.025, np.nan))
