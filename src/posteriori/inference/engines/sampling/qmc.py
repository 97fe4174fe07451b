"""Randomized quasi-Monte Carlo points, and their transformation to normal scores.

The sequence is Niederreiter's in base 2, which is a Sobol' sequence on irreducible polynomials (Faure and Lemieux,
2016) and needs no table. Each replicate has an independent nested scramble, by a hash after Laine and Karras (2011).
"""

from __future__ import annotations

import math
from functools import cache, lru_cache

import numpy as np

from posteriori.utils.arrays import Array

BIT_COUNT = 32
# The number of Sobol' axes: one per irreducible polynomial up to degree 6. Higher degrees have poor two-dimensional
# projections in short sequences, so the remaining axes use a Latin hypercube.
MAX_SOBOL_DIMENSION = 23
BIT_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)
# Knots in the table of normal quantiles; enough for linear interpolation to 1e-6.
QUANTILE_KNOT_COUNT = 1 << 13
# The largest value of sqrt(-log(2 * tail probability)) in the table of normal quantiles.
MAX_TAIL_DEPTH = 9.0


def _divide_polynomials(numerator: int, divisor: int) -> tuple[int, int]:
    """Return the quotient and remainder of polynomials over GF(2), encoded as bits."""
    quotient = 0
    while (shift := numerator.bit_length() - divisor.bit_length()) >= 0:
        quotient, numerator = quotient | 1 << shift, numerator ^ divisor << shift
    return quotient, numerator


@cache
def _list_irreducible_polynomials() -> list[int]:
    """Return the irreducible polynomials over GF(2) up to degree 6."""
    polynomials: list[int] = []
    for candidate in range(2, 128):
        if all(_divide_polynomials(candidate, factor)[1] for factor in polynomials[:5]):
            polynomials.append(candidate)
    return polynomials


@cache
def _compute_direction_numbers(axis: int) -> Array:
    """Return the direction number for each bit of the index, with the first binary digit in the lowest bit."""
    polynomial = _list_irreducible_polynomials()[axis]
    degree, series = polynomial.bit_length() - 1, 1 << 2 * BIT_COUNT
    rows: list[int] = []
    while len(rows) < BIT_COUNT:
        series = _divide_polynomials(series, polynomial)[0]  # the next power of 1 / polynomial, to 2 * BIT_COUNT digits
        rows += [series << shift >> BIT_COUNT for shift in reversed(range(degree))]
    bit_indices = np.arange(BIT_COUNT, dtype=np.uint64)
    matrix = np.array(rows[:BIT_COUNT], np.uint64)[:, None] >> bit_indices[::-1] & np.uint64(1)
    return (matrix << bit_indices[:, None]).sum(0).astype(np.uint32)


@lru_cache(16)
def _generate_sobol_digits(axis_count: int, start: int, point_count: int) -> Array:
    """Return the unscrambled, bit-reversed points from index `start`, with shape (axis_count, point_count, 1)."""
    directions = np.array([_compute_direction_numbers(axis) for axis in range(axis_count)])
    index = np.arange(start, start + point_count)
    digits = np.zeros((axis_count, point_count), np.uint32)
    for bit in range((start + point_count).bit_length()):
        digits ^= directions[:, bit, None] * (index >> bit & 1).astype(np.uint32)
    return digits[..., None]


class ScrambledSobol:
    """Independent randomizations of one Sobol' sequence. Threads may generate different ranges concurrently."""

    def __init__(self, rng: np.random.Generator, dimension: int, replicate_count: int) -> None:
        self._seed, self._dimension = int(rng.integers(1 << 62)), dimension
        self._keys = rng.integers(
            1 << BIT_COUNT, size=(3, 3, min(dimension, MAX_SOBOL_DIMENSION), 1, replicate_count), dtype=np.uint32
        )

    def generate_points(self, start: int, point_count: int, replicates: slice = slice(0, None)) -> Array:
        """Return uniforms strictly between 0 and 1, with shape (dimension, point_count, replicate_count)."""
        keys, axis_count = self._keys[..., replicates], self._keys.shape[2]
        uniforms = np.empty((self._dimension, point_count, keys.shape[-1]))
        digits = _generate_sobol_digits(axis_count, start, point_count)
        for shift, odd, even in keys:  # carries run only from earlier digits to later ones
            digits = (digits + shift) * (odd | np.uint32(1))
            digits ^= digits * (even << np.uint32(1))
        uniforms[:axis_count] = (
            BIT_REVERSED_BYTES.take(digits.view(np.uint8)).view(np.uint32).byteswap() + 0.5
        ) / 2.0**BIT_COUNT
        if len(hypercube_axes := uniforms[axis_count:].swapaxes(1, 2)):
            rng = np.random.default_rng([self._seed, start, replicates.start])
            strata = rng.random(hypercube_axes.shape, np.float32).argsort()
            np.divide(rng.uniform(1e-9, 1 - 1e-9, hypercube_axes.shape) + strata, point_count, out=hypercube_axes)
        return uniforms


@cache
def _make_normal_quantile_table() -> tuple[Array, Array]:
    """Tabulate the normal quantile and its increments against sqrt(-log(2 * tail)), in which it is nearly linear."""
    scores = np.linspace(0, math.sqrt(MAX_TAIL_DEPTH), QUANTILE_KNOT_COUNT // 2) ** 2
    depths = np.sqrt(-np.log(np.fromiter(map(math.erfc, (scores / math.sqrt(2)).tolist()), float)))
    table = np.interp(np.linspace(0, MAX_TAIL_DEPTH, QUANTILE_KNOT_COUNT + 1), depths, scores)
    return table, np.diff(table)


def uniform_to_normal(uniforms: Array) -> Array:
    """Return standard normal quantiles to 1e-6. This avoids SciPy, whose import takes longer than most fits."""
    table, increments = _make_normal_quantile_table()
    position = np.sqrt(-np.log(2 * np.minimum(uniforms, 1 - uniforms))) * (QUANTILE_KNOT_COUNT / MAX_TAIL_DEPTH)
    knot = position.astype(np.intp)
    position -= knot
    return np.copysign(table.take(knot) + position * increments.take(knot), uniforms - 0.5)
