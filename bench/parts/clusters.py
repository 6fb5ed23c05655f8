"""Cluster-robust standard errors and the within-group slope, timed from the input rows.

slrfast gives its default, CR2 with its degrees of freedom. The peers give CR1, which costs less,
and with so many clusters agrees to three digits.
"""

from functools import partial

import numpy as np

import slrfast
from bench.comparison import compare_times, prepare_peer, target_speedup
from bench.jobs import Job, make_grouped_job
from bench.peers import Peer
from bench.peers.models import build_design_matrix, build_linear_model
from bench.results import Cases, Result, Run
from bench.timing import Call


def prepare_pyfixest(is_within: bool, job: Job) -> Call:
    import pandas as pd
    import pyfixest

    frame, formula = pd.DataFrame(job.get_columns()), "y ~ x | key" if is_within else "y ~ x"
    options = {"vcov": {"CRV1": "key"}, "copy_data": False, "lean": True}

    def run_fit() -> tuple:
        fit = pyfixest.feols(formula, frame, **options)
        return fit.coef()["x"], fit.se()["x"]

    return run_fit


def prepare_statsmodels(is_within: bool, job: Job) -> Call:
    """Return a statsmodels call. If `is_within`, NumPy first subtracts the group means."""
    from statsmodels.regression.linear_model import OLS

    design_matrix, keys = build_design_matrix(job.x), job.keys

    def run_fit() -> tuple:
        if is_within:
            counts = np.maximum(np.bincount(keys), 1)
            x, y = (
                column - (np.bincount(keys, column) / counts)[keys] for column in (job.x, job.y)
            )
            model = OLS(y, x, hasconst=False)
        else:
            model = build_linear_model(job.y, design_matrix)
        result = model.fit(cov_type="cluster", cov_kwds={"groups": keys})
        return result.params[-1], result.bse[-1]

    return run_fit


def measure_clustered(is_within: bool, row_count: int, cluster_count: int) -> Result:
    job = make_grouped_job(row_count, cluster_count)

    def run_slrfast() -> tuple:
        groups = slrfast.fit(job.x, job.y, by=job.keys)
        fit = groups.within() if is_within else groups.pooled()
        return fit.slope, fit.slope_stderr

    peers = {"pyfixest": prepare_pyfixest, "statsmodels": prepare_statsmodels}
    candidates = [
        prepare_peer(Peer(name, partial(peer, is_within)), job) for name, peer in peers.items()
    ]
    return compare_times(
        run_slrfast, candidates, target_speedup(10, 30), time_budget=2, row_count=row_count
    )


def generate_cases(run: Run) -> Cases:
    for name, is_within in (("Clustered errors", False), ("The within slope, clustered", True)):
        measure = partial(measure_clustered, is_within, run.scale_size(10_000_000), 10_000)
        yield f"{name}: 10 million rows, 10,000 clusters", measure
