"""Render the README's figure from simulated data: python docs/images/make.py"""

import io
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from posteriori import Model

OUTPUT_PATH = Path(__file__).with_name("posterior.png")
PALETTE_SIZE = 128  # Fewer colors give a smaller file and coarser antialiasing.


def plot_coin_posterior(ax):
    model = Model.parse("bias ~ Beta(2, 2); heads ~ Binomial(10, bias)")
    model.posterior({"heads": 8})["bias"].plot(ax=ax)


def plot_cooling_curve(ax):
    model = Model.parse("""
        start ~ Normal(60, 30)
        rate ~ HalfNormal(1)
        noise ~ HalfNormal(5)
        temperature ~ Normal(20 + start * exp(-rate * hours), noise)
    """)
    rng = np.random.default_rng(3)
    hours = np.linspace(0, 8, 16)
    data = {"hours": hours, "temperature": rng.normal(20 + 65 * np.exp(-0.45 * hours), 4)}
    model.posterior(data).plot("temperature", ax=ax)


def save_palette_png(figure, path):
    """Save `figure` as a PNG that is quantized to `PALETTE_SIZE` colors."""
    buffer = io.BytesIO()
    figure.savefig(buffer, dpi=130)
    image = Image.open(buffer).convert("RGB")
    image.quantize(PALETTE_SIZE, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(path, optimize=True)


def main():
    figure = Figure((9.2, 3.3), layout="constrained")
    left_ax, right_ax = figure.subplots(1, 2)
    plot_coin_posterior(left_ax)
    plot_cooling_curve(right_ax)
    save_palette_png(figure, OUTPUT_PATH)


if __name__ == "__main__":
    main()
