"""Sparklines: bars and histograms drawn with Unicode block characters."""

from __future__ import annotations

import numpy as np

from posteriori.inference.queries.marginal import MarginalBase
from posteriori.inference.queries.scalar_marginal import ScalarMarginal

BLOCK_CHARACTERS = " ▁▂▃▄▅▆▇█"
TO_ASCII = str.maketrans(BLOCK_CHARACTERS, " _.-:=+*#")
# Width of a sparkline, in characters.
SPARKLINE_WIDTH = 12
# Height, relative to the tallest bin, below which a bin is blank; small, so that blanks mark gaps between modes.
MIN_VISIBLE_HEIGHT = 1e-3


def render_bar(probability: float) -> str:
    return BLOCK_CHARACTERS[-1] * round(SPARKLINE_WIDTH * probability) if 0 <= probability <= 1 else ""


def render_histogram(masses: np.ndarray) -> str:
    """Render one character per bin, or an empty string if `masses` are not finite or are all zero."""
    if not (np.isfinite(masses).all() and masses.max() > 0):
        return ""
    relative_masses = masses / masses.max()
    heights = np.where(
        relative_masses < MIN_VISIBLE_HEIGHT, 0, np.rint(relative_masses * (len(BLOCK_CHARACTERS) - 1)).clip(1)
    )
    return "".join(BLOCK_CHARACTERS[int(height)] for height in heights)


def render_sparklines(
    marginal: MarginalBase, lower: np.ndarray, upper: np.ndarray, is_integer: np.ndarray
) -> list[str]:
    """Render a histogram from `lower` to `upper` for each element.

    For an integer-valued element, every bin covers the same number of integers.
    """
    integer_count = upper - lower + 1
    bin_width = np.where(is_integer, np.ceil(integer_count / SPARKLINE_WIDTH), (upper - lower) / SPARKLINE_WIDTH)
    bin_counts = np.where(is_integer, np.ceil(integer_count / bin_width), SPARKLINE_WIDTH)
    edge_indices = np.minimum(np.arange(SPARKLINE_WIDTH + 1)[:, None], bin_counts)
    edges = lower - 0.5 * is_integer + bin_width * edge_indices
    edges[0] -= 1e-6 * bin_width  # includes a point mass at the lower bound
    cdf_values = marginal.evaluate_at(
        ScalarMarginal.approximate_cdf, edges.reshape(len(edges), *marginal.shape)
    ).reshape(edges.shape)
    return [
        render_histogram(masses[: int(bin_count)])
        for masses, bin_count in zip(np.diff(cdf_values, axis=0).T, bin_counts)
    ]
