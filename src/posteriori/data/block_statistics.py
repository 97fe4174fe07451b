"""The test of whether a row labeled `Average`, `Max` or the like equals that statistic of a block of rows."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np

from posteriori.data.summary_rows import match_most_columns, match_rounded_statistic

# Maps a pattern of a normalized label to the values that its statistic may have, under each common convention.
STATISTICS: dict[str, Callable[[np.ndarray], list[float]]] = {
    r"total": lambda x: [x.sum()],
    r"median": lambda x: [float(np.median(x))],
    r"max.*": lambda x: [x.max()],
    r"min.*": lambda x: [x.min()],
    r"count|anzahl": lambda x: [len(x)],
    r"var.*": lambda x: [x.var(), _compute_sample_variance(x)],
    r"se|sem|st.*err.*": lambda x: [(_compute_sample_variance(x) / len(x)) ** 0.5],
    r"sd|st.*": lambda x: [x.std(), _compute_sample_variance(x) ** 0.5],
    r".*": lambda x: [x.mean()],
}
# The tolerance between a block's statistic and that of its last rows, in standard deviations of those rows. The mean of
# a few hundred rows is far closer than this to the block's mean, unless the rows have a trend.
PARTIAL_BLOCK_SD_COUNT = 2.0


def _compute_sample_variance(x: np.ndarray) -> float:
    return float(x.var()) * len(x) / max(len(x) - 1, 1)


def _match_partial_block(label: str, value: float, terms: np.ndarray, statistics: list[float]) -> bool:
    """Return True if `value` may be the statistic of a block of which `terms` are the last rows."""
    if label == "total":
        return bool(abs(value) > np.abs(terms).max())
    if label.startswith(("max", "count", "anzahl")):
        return value >= statistics[0]
    if label.startswith("min"):
        return value <= statistics[0]
    scale = terms.var() if label.startswith("var") else terms.std()
    return bool(abs(value - statistics[0]) <= PARTIAL_BLOCK_SD_COUNT * scale)


def match_block_statistic(label: str, values: np.ndarray, block: np.ndarray, is_partial: bool) -> bool | None:
    """Return whether a row's `values` are the statistic that `label` names, or None if the block gives no evidence.

    `block` has shape (row_count, column_count), with NaN for missing values. If `is_partial`, it holds only the last
    rows of the block. A column in which the row repeats a constant, such as a year, is ignored.
    """
    compute_statistics = next(function for pattern, function in STATISTICS.items() if re.fullmatch(pattern, label))
    compared_values, matches = [], []
    for value, column in zip(values.tolist(), block.T):
        terms = column[np.isfinite(column)]
        if not np.isfinite(value) or (len(terms) and (terms == value).all()):
            continue
        compared_values.append(value)
        if not len(terms):
            matches.append(False)
        elif is_partial:
            matches.append(_match_partial_block(label, value, terms, compute_statistics(terms)))
        else:
            matches.append(any(match_rounded_statistic(value, statistic) for statistic in compute_statistics(terms)))
    return bool(match_most_columns(np.array(compared_values), np.array([matches]))[0]) if matches else None
