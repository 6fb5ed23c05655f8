"""The commands, each compared with an equivalent script."""

from dataclasses import replace
from functools import partial

import numpy as np

import slrfast
from bench.commands import prepare_command, prepare_fit_command, prepare_script, run_python
from bench.datafiles import make_file_job
from bench.jobs import make_line_job
from bench.parts.sweep.quick import LARGE_SIZE, SMALL_SIZE, compare_in_min_rounds
from bench.peers.formulas import compute_products
from bench.results import Cases, Result, Run

DAY_COUNT = 30
MERGE_SCRIPT = """
import sys
import numpy as np
from scipy.special import stdtr
n, x, y, xx, xy, yy = sum(map(np.load, sys.argv[1:]))
sxx, sxy, syy = xx - x * x / n, xy - x * y / n, yy - y * y / n
slope = sxy / sxx
stderr = ((syy / sxx - slope**2) / (n - 2)) ** 0.5
p = 2 * stdtr(n - 2, -abs(slope / stderr))
print(slope, (y - slope * x) / n, stderr)
"""
LADDER_SCRIPT = """
import sys
import polars as pl
from bench.peers.ladder import compute_residual_sums
print(*compute_residual_sums(*pl.read_csv(sys.argv[1], columns=["x", "y"]).to_numpy().T).ravel())
"""


def measure_fit(run: Run, row_count: int) -> Result:
    path = make_file_job(run, row_count, "csv").path
    return compare_in_min_rounds(prepare_fit_command(run, path), [prepare_script(run, path)])


def measure_merge(run: Run) -> Result:
    job = make_line_job(DAY_COUNT * SMALL_SIZE)
    state_paths, sum_paths = (
        [run.directory / f"{day}.{suffix}" for day in range(DAY_COUNT)] for suffix in ("npz", "npy")
    )
    for x, y, state_path, sum_path in zip(
        *(np.split(column, DAY_COUNT) for column in (job.x, job.y)),
        state_paths,
        sum_paths,
        strict=True,
    ):
        slrfast.Moments().update(x, y).save(state_path)
        np.save(sum_path, [len(x), *map(np.sum, compute_products(x, y).values())])
    peer_script = prepare_script(run, *sum_paths, source=MERGE_SCRIPT, tools="NumPy")
    return compare_in_min_rounds(prepare_command(run, "merge", *state_paths), [peer_script])


def measure_ladder(run: Run, row_count: int) -> Result:
    import polars as pl

    path = run.directory / "positive.csv"
    pl.DataFrame(
        {"x": make_line_job(row_count).x + 1, "y": make_line_job(row_count).y + 10}
    ).write_csv(path, float_precision=6)
    peer_script = prepare_script(run, path, source=LADDER_SCRIPT, tools="Polars and NumPy")
    slrfast_call = partial(run_python, run, "-m", "slrfast", "ladder", path)
    return compare_in_min_rounds(slrfast_call, [replace(peer_script, is_checked=False)])


def generate_cases(run: Run) -> Cases:
    yield "Large: the command `slrfast fit`", partial(measure_fit, run, run.scale_size(LARGE_SIZE))
    yield "Small: the command `slrfast merge`", partial(measure_merge, run)
    yield (
        "Large: the command `slrfast ladder`",
        partial(measure_ladder, run, run.scale_size(LARGE_SIZE)),
    )
