"""Fit a stream of chunks in constant memory: python examples/stream.py [ROWS]."""

import argparse
import time

import numpy as np

import slrfast

CHUNK_ROWS = 2_000_000


def generate_chunks(row_count):
    """Yield noisy points about the line y = 1 + 2x."""
    rng = np.random.default_rng(0)
    for start in range(0, row_count, CHUNK_ROWS):
        x = rng.random(min(CHUNK_ROWS, row_count - start))
        yield x, 1 + 2 * x + rng.standard_normal(x.size)


def main():
    """Fit the generated rows, timing only the fit."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="?", type=int, default=50_000_000)
    row_count = parser.parse_args().rows
    if row_count < 3:
        parser.error(f"rows must be at least 3 for a slope and its standard error; got {row_count}")

    moments = slrfast.Moments()
    seconds = 0.0
    for x, y in generate_chunks(row_count):
        start = time.perf_counter()
        moments.update(x, y)
        seconds += time.perf_counter() - start
    fit = moments.fit()

    print(f"{fit.n:,} rows about y = 1 + 2x, in chunks of up to {CHUNK_ROWS:,}")
    print(f"slope {fit.slope:.6f}, standard error {fit.slope_stderr:.6f}")
    print(f"fitted in {seconds:.3g} s: {row_count / seconds / 1e6:,.0f} million rows a second")


if __name__ == "__main__":
    main()
