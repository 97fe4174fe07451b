"""Segment reductions: `segment_ids[i]` is the index of the segment to which element i belongs."""

from __future__ import annotations

import math

import numpy as np

from posteriori.utils.arrays import Array

EPSILON = float(np.finfo(float).eps)


def sum_segments(values: Array, segment_ids: Array, segment_count: int) -> Array:
    """Sum the last axis of `values` by segment, giving shape (..., segment_count)."""
    if segment_count == 1:
        return values.sum(-1, keepdims=True)
    if values.ndim == 1:
        return np.bincount(segment_ids, values, segment_count)
    row_count = math.prod(values.shape[:-1])
    flat_ids = (segment_ids + segment_count * np.arange(row_count)[:, None]).ravel()
    return np.bincount(flat_ids, values.ravel(), row_count * segment_count).reshape(*values.shape[:-1], segment_count)


def max_segments(values: Array, segment_ids: Array, segment_count: int) -> Array:
    """Return the maximum of each segment of a vector, or minus infinity for an empty segment."""
    if segment_count == 1:
        return values.max(keepdims=True, initial=-np.inf)
    result = np.full(segment_count, -np.inf)
    np.maximum.at(result, segment_ids, values)
    return result


def zero_nonfinite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0.0)


def logsumexp_segments(log_values: Array, segment_ids: Array, segment_count: int) -> Array:
    """Return log(sum(exp(log_values))) for each segment of a vector, without overflow."""
    shift = zero_nonfinite(max_segments(log_values, segment_ids, segment_count))
    return shift + np.log(sum_segments(np.exp(log_values - shift[segment_ids]), segment_ids, segment_count))


def argmax_segments(values: Array, segment_ids: Array) -> Array:
    """Return the index of the maximum of each non-empty segment, in order of segment id."""
    if len(values) == 1:
        return np.zeros(1, np.intp)
    order = np.lexsort((-values, segment_ids))
    return order[np.flatnonzero(np.diff(segment_ids[order], prepend=-1))]


def rank_within_segments(values: Array, segment_ids: Array) -> Array:
    """Return the descending rank of each value within its segment: 0 for the maximum."""
    order = np.lexsort((-values, segment_ids))
    result = np.empty(len(order), np.intp)
    result[order] = np.arange(len(order)) - np.searchsorted(segment_ids[order], segment_ids[order])
    return result


def sorted_unique(values: Array) -> Array:
    """Return `np.unique(values)` without its import of `numpy.ma`, which takes longer than most fits."""
    sorted_values = np.sort(values, None)
    return np.append(sorted_values[:1], sorted_values[1:][sorted_values[1:] != sorted_values[:-1]])
