"""Regenerate the manual's plots as PNG files under docs/."""

import contextlib
import io
import re
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import slrfast

DOCS = Path(__file__).resolve().parent


def save_figure(figure: Figure, name: str) -> None:
    png = io.BytesIO()
    figure.savefig(png, dpi=110)
    quantize_png(png, DOCS / name)


def quantize_png(png: io.BytesIO | Path, target: Path) -> None:
    """Write `png` to `target` with a 256-colour palette, which cuts the size to a third."""
    Image.open(png).convert("RGB").quantize(256).save(target, optimize=True)


def plot_example() -> None:
    path = DOCS.parent / "examples" / "immunization.csv"
    rows = {"x": "immunized", "y": "mortality", "data": path}
    fit = slrfast.fit(**rows)
    figure = Figure((7, 4.2), layout="constrained")
    slrfast.plot.fit(fit, **rows, ax=figure.subplots())
    save_figure(figure, "fit.png")
    figure = Figure((8, 6), layout="constrained")
    slrfast.plot.diagnostics(fit, **rows, ax=figure.subplots(2, 2))
    save_figure(figure, "diagnostics.png")


def plot_groups_and_slopes() -> None:
    rng = np.random.default_rng(1)
    site, dose = rng.integers(3, size=75), rng.uniform(1, 10, 75)
    response = 2 + site + (0.4 + 0.5 * site) * dose + rng.normal(size=75)
    names = np.array(["east", "north", "south"])
    trial = {"dose": dose, "response": response, "site": names[site]}
    fit = slrfast.fit("dose", "response", data=trial, by="site")
    figure = Figure((7, 4.2), layout="constrained")
    slrfast.plot.fit(fit, data=trial, ax=figure.subplots())
    save_figure(figure, "groups.png")

    days = np.datetime64("2022-01-01") + np.arange(1000).astype("m8[D]")
    market = rng.normal(size=1000)
    stock = np.where(np.arange(1000) < 550, 0.8, 1.5) * market + 0.7 * rng.normal(size=1000)
    figure = Figure((9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[2, 1])
    slrfast.plot.slopes(slrfast.rolling(market, stock, 120), times=days, label="rolling", ax=left)
    slrfast.plot.slopes(slrfast.ewm(market, stock, 20), times=days, label="ewm", ax=left)
    slrfast.plot.slopes(fit, ax=right)
    save_figure(figure, "slopes.png")


def plot_density(n: int = 10_000_000) -> None:
    time = np.datetime64("2020-01-01", "s") + np.arange(n) * np.timedelta64(15, "s")
    years = np.arange(n) * 15 / (365.25 * 86_400)
    reading = 20 + 1.5 * years + np.sin(2 * np.pi * years) + np.random.default_rng(0).normal(size=n)
    reading[[n // 3, n // 2, 9 * n // 10]] = 33, 12, 15
    rows = {"x": "time", "y": "reading", "data": {"time": time, "reading": reading}}
    figure = Figure((7, 4.2), layout="constrained")
    slrfast.plot.fit(slrfast.fit(**rows), **rows, ax=figure.subplots())
    save_figure(figure, "density.png")


def plot_guides() -> None:
    """Run each guide's examples, and store the PNG files that they write beside the guide."""
    for page in sorted(DOCS.glob("guides/*.md")):
        code = re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text(encoding="utf-8"))
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            exec("\n".join(code), {})
            for png in Path(directory).glob("*.png"):
                quantize_png(png, page.with_name(png.name))


if __name__ == "__main__":
    plot_guides()
    plot_example()
    plot_groups_and_slopes()
    plot_density()
