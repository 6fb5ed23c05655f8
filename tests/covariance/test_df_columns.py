"""`to_dict` of a robust fit includes the degrees of freedom of its p-values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import slrfast

X = np.arange(40)
Y = np.random.default_rng(0).normal(size=(40, 2))
DF_COLUMNS = ["slope_df", "intercept_df"]


@pytest.mark.parametrize(
    ("options", "extra_columns"),
    [
        ({"kind": "HC1"}, []),
        ({"kind": "HC3"}, DF_COLUMNS),
        ({"kind": "HC3", "df": "residual"}, []),
        ({"kind": "HAC"}, [*DF_COLUMNS, "rho"]),
        ({"kind": "AR1", "df": "residual"}, ["rho"]),
        ({"kind": "HAC", "lags": 2}, []),
        ({"kind": "CR1", "cluster": X % 5}, DF_COLUMNS),
    ],
)
def test_p_values_match_t_and_df_columns(options, extra_columns):
    fit = slrfast.fit(X, Y)
    table = fit.robust(X, Y, **options).to_dict()
    assert list(table) == [*fit.to_dict(), *extra_columns]
    for term in ("slope", "intercept"):
        df = table.get(f"{term}_df", table["df_resid"])
        assert_allclose(table[f"{term}_p"], 2 * stats.t.sf(abs(table[f"{term}_t"]), df))
